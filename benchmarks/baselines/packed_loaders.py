"""Token files to packed batches with Grain, LitData and Hugging Face `datasets`.

Grain has a best-fit packer. The other two have none, so they share `pack_window`.
"""

import bisect
import itertools
from pathlib import Path

import numpy as np

LENGTH = 2048
BATCH_SIZE = 32
WINDOW_DOCUMENTS = 1000
# More bins fill the rows better, and take longer.
GRAIN_BIN_COUNT = 64


def split_document(tokens):
    return [tokens[start : start + LENGTH] for start in range(0, len(tokens), LENGTH)]


def pack_window(documents):
    """Yield batches of `documents`, packed by best fit in the order of decreasing length."""
    segments = sorted(itertools.chain(*map(split_document, documents)), key=len, reverse=True)
    free_rows, rows = [], []
    for segment in segments:
        index = bisect.bisect_left(free_rows, (len(segment),))
        if index < len(free_rows):
            free_length, row_index = free_rows.pop(index)
        else:
            free_length, row_index = LENGTH, len(rows)
            rows.append([])
        rows[row_index].append(segment)
        bisect.insort(free_rows, (free_length - len(segment), row_index))
    positions = np.arange(LENGTH)
    for first_row in range(0, len(rows), BATCH_SIZE):
        batch_rows = rows[first_row : first_row + BATCH_SIZE]
        # One array, because each tensor that a worker sends takes a shared memory segment.
        batch = np.zeros((3, len(batch_rows), LENGTH), np.int32)
        for row, input_ids, position_ids, segment_ids in zip(batch_rows, *batch, strict=True):
            start = 0
            for segment_id, segment in enumerate(row, 1):
                stop = start + len(segment)
                input_ids[start:stop] = segment
                position_ids[start:stop] = positions[: stop - start]
                segment_ids[start:stop] = segment_id
                start = stop
        yield batch


def make_torch_loader(iter_windows, worker_count):
    """Return a function that iterates over the packed windows, as dicts, in persistent workers."""
    import torch

    class PackedWindows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return itertools.chain.from_iterable(map(pack_window, iter_windows()))

    loader = torch.utils.data.DataLoader(
        PackedWindows(), None, num_workers=worker_count, persistent_workers=bool(worker_count)
    )
    names = "input_ids", "position_ids", "segment_ids"
    return lambda: (dict(zip(names, batch.numpy(), strict=True)) for batch in loader)


def make_hugging_face_loader(paths, worker_count, cache_directory, is_streaming):
    """Read Arrow tables, from the files or from the cache into which they are converted first."""
    import datasets
    import torch

    builder = "parquet" if paths[0].endswith(".parquet") else "json"
    dataset = datasets.load_dataset(
        builder, data_files=paths, split="train", streaming=is_streaming, cache_dir=cache_directory
    ).with_format("arrow")

    def iter_windows():
        shard = dataset
        if worker := torch.utils.data.get_worker_info():
            shard = dataset.shard(worker.num_workers, worker.id, contiguous=True)
        for table in shard.iter(WINDOW_DOCUMENTS):
            yield table["input_ids"].to_numpy()

    return make_torch_loader(iter_windows, worker_count)


def make_litdata_loader(paths, worker_count):
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    directory = str(Path(paths[0]).parent)
    litdata.index_parquet_dataset(directory)
    dataset = litdata.StreamingDataset(directory, item_loader=ParquetLoader(columns=["input_ids"]))

    def iter_windows():
        documents = (row["input_ids"] for row in dataset)
        while window := list(itertools.islice(documents, WINDOW_DOCUMENTS)):
            yield window

    return make_torch_loader(iter_windows, worker_count)


def make_grain_loader(paths, worker_count):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()

    class SplitDocuments(grain.experimental.FlatMapTransform):
        max_fan_out = 1000

        def flat_map(self, row):
            return [{"input_ids": segment} for segment in split_document(row["input_ids"])]

    files = grain.MapDataset.source(paths).map(grain.experimental.ParquetIterDataset)
    documents = grain.experimental.InterleaveIterDataset(files, cycle_length=1)
    batches = grain.experimental.BestFitPackIterDataset(
        grain.experimental.FlatMapIterDataset(documents, SplitDocuments()),
        length_struct={"input_ids": LENGTH},
        num_packing_bins=GRAIN_BIN_COUNT,
        shuffle_bins=False,
    ).batch(BATCH_SIZE)
    if worker_count:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(worker_count))
    return lambda: ({"segment_ids": batch["input_ids_segment_ids"]} for batch in batches)
