"""`TFRecordDataset`, `list_files` and `parse_example_dataset`."""

import os
from collections.abc import Callable
from functools import partial

from tfqueues._utils.arguments import as_count
from tfqueues.data._arguments import AUTOTUNE
from tfqueues.data._dataset import Dataset
from tfqueues.data._sources.list_files import FileNames, make_list_files_stage
from tfqueues.data._sources.tfrecord import TFRecords
from tfqueues.data._transforms.parse_example import make_parse_example_stage
from tfqueues.records._compression import CompressionType, as_compression
from tfqueues.records._example_parser import Features
from tfqueues.records._files import Path, Patterns, StorageOptions, matching_files

# A constant, because the output order depends on it and must not vary between machines.
_AUTOTUNE_PARALLEL_READS = 4


class TFRecordDataset(Dataset):
    """A dataset of the records of TFRecord files, as bytes.

    Corrupt data raises `DataLossError` during iteration, after the preceding records.

    Args:
        filenames: A path, glob or URL, an iterable of them, or a `Dataset` of paths.
        compression_type: "GZIP", "ZLIB", or None for uncompressed files.
        num_parallel_reads: The number of files that are read concurrently, whose records are
            interleaved in round-robin order. `AUTOTUNE` means 4. If None, the files are read
            sequentially.
        storage_options: Keyword arguments for the fsspec file system.

    Raises:
        NotFoundError: If a pattern matches no file.
        InvalidArgumentError: If `compression_type` or `num_parallel_reads` is invalid.
    """

    def __init__(
        self,
        filenames: Patterns | Dataset,
        compression_type: CompressionType = None,
        *,
        num_parallel_reads: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        compression = as_compression(compression_type)
        if not isinstance(filenames, Dataset):
            paths = tuple(matching_files(filenames, storage_options))
            filenames = Dataset(FileNames(paths, storage_options))
        if num_parallel_reads is None:
            super().__init__(TFRecords(filenames.stage, compression, storage_options))
            return
        parallel_reads = (
            _AUTOTUNE_PARALLEL_READS if num_parallel_reads == AUTOTUNE else num_parallel_reads
        )
        parallel_reads = as_count(parallel_reads, "num_parallel_reads", 1)
        make_dataset = partial(_make_file_dataset, compression, storage_options)
        super().__init__(
            filenames.interleave(make_dataset, parallel_reads, workers=parallel_reads).stage
        )


def _make_file_dataset(compression: str, storage_options: StorageOptions, path: Path) -> Dataset:
    names = FileNames((os.fsdecode(path),), storage_options)
    return Dataset(TFRecords(names, compression, storage_options))


def list_files(
    file_pattern: Patterns,
    shuffle: bool | None = None,
    seed: int | None = None,
    *,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Return a dataset of the paths that match `file_pattern` at the time of this call.

    Args:
        file_pattern: A path, glob or URL, or an iterable of them.
        shuffle: Whether each iteration shuffles the paths. None means True.
        seed: The seed of the shuffle, or None for a random seed.
        storage_options: Keyword arguments for the fsspec file system.

    Returns:
        A `Dataset` of distinct paths, as `str`.

    Raises:
        NotFoundError: If a pattern matches no file.
    """
    return Dataset(make_list_files_stage(file_pattern, shuffle, seed, storage_options))


def parse_example_dataset(features: Features) -> Callable[[Dataset], Dataset]:
    """Return a transformation for `Dataset.apply` that parses serialized Examples.

    Args:
        features: The feature declarations by name, as for `tfqueues.records.parse_example`.

    Returns:
        A function from a dataset of records, or of batches of records, to a dataset of dicts. It
        raises `InvalidArgumentError` if `features` is empty, and `TypeError` if `features` is
        invalid.
    """
    return lambda dataset: Dataset(make_parse_example_stage(dataset.stage, features))
