"""`read_parquet`: one dict for each row of Parquet files."""

import itertools
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tfqueues._utils.imports import import_extra
from tfqueues.data._dataset import Dataset
from tfqueues.data._pipeline.blocks import ElementBlock
from tfqueues.data._pipeline.stage import UNKNOWN_CARDINALITY
from tfqueues.data._readers.shards.arrow_values import convert_columns
from tfqueues.data._readers.shards.parquet_file import (
    BATCH_BYTES,
    ParquetReader,
    RowGroup,
    is_format_error,
)
from tfqueues.data._readers.shards.source import (
    Chunk,
    FileRange,
    ShardSource,
    Task,
    make_completed_task,
    make_failure_chunk,
    make_source_arguments,
)
from tfqueues.errors import DataLossError, InvalidArgumentError, OpError
from tfqueues.records._files import Patterns, StorageOptions

# A smaller row group is one task, so that several are decoded at once. A larger one is streamed.
MAX_TASK_BYTES = 1 << 25


def read_parquet(
    filenames: Patterns,
    columns: Iterable[str] | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
    workers: int | str = 2,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Return a dataset of the rows of Parquet files.

    Numbers keep their dtypes, a list of numbers is an array, a struct is a dict, and a null is
    None. A directory such as "lang=en" adds a column of strings. A corrupt file or row group raises
    `DataLossError` at its position in the iteration, which can continue after it.

    Args:
        filenames: A file, directory, glob or URL, or an iterable of them. Braces, as in
            "{train,test}-{000..127}", are expanded.
        columns: The top-level columns to read, which every file must have. None reads each file's
            own columns.
        defaults: The value, by column, that replaces a missing column or a null.
        workers: The number of threads that read ahead. With 0, the consumer's thread reads.
        storage_options: Keyword arguments for the fsspec file system.

    Returns:
        A `Dataset` of dicts.

    Raises:
        NotFoundError: If a pattern matches no file.
        InvalidArgumentError: If `columns`, `defaults` or `workers` is invalid.
    """
    arguments = make_source_arguments(filenames, columns, defaults, workers, storage_options)
    return Dataset(ParquetSource(**arguments))


@dataclass(frozen=True, eq=False)
class ParquetSource(ShardSource):
    """The unit of a range, and of a position, is the row."""

    kind = "read_parquet"
    tuning_fields = (*ShardSource.tuning_fields, "row_group_counts")
    row_group_counts: dict[str, int] = field(default_factory=dict)
    """The count for each file in `file_sizes` that has a valid footer."""

    def measure_file(self, path: str) -> int | None:
        try:
            metadata = ParquetReader(path, self.storage_options).metadata
        except DataLossError:
            return None
        self.row_group_counts[path] = metadata.num_row_groups
        return int(metadata.num_rows)

    def get_max_part_count(self) -> int:
        self.list_file_sizes()
        return max(1, sum(self.row_group_counts.get(path, 1) for path in self.list_input_files()))

    def cardinality(self) -> int:
        count = 0
        for (_, start, stop), size in zip(self.ranges, self.list_file_sizes(), strict=True):
            if size is None:
                return UNKNOWN_CARDINALITY
            count += (size if stop is None else stop) - start
        return count

    def iter_tasks(self, file_range: FileRange, position: Any) -> Iterator[Task]:
        reader = ParquetReader(file_range.path, self.storage_options)
        names = self._get_column_names(reader)
        start = file_range.start if position is None else position
        stop = reader.metadata.num_rows if file_range.stop is None else file_range.stop
        iter_chunks = partial(self._iter_chunks, reader, names, start, stop)
        max_task_bytes = BATCH_BYTES if self.is_concurrent else MAX_TASK_BYTES
        for groups in _combine_row_groups(reader.iter_row_groups(names, start, stop)):
            if groups[-1].byte_count <= max_task_bytes:
                yield partial(_read_ahead, iter_chunks(groups), max_task_bytes)
            else:
                yield from map(make_completed_task, iter_chunks(groups))

    def _get_column_names(self, reader: ParquetReader) -> list[str]:
        available_names = [*reader.schema.names, *reader.partition_values]
        names = list(self.columns or dict.fromkeys([*available_names, *self.defaults]))
        for name in names:
            count = len(reader.schema.get_all_field_indices(name))
            if count > 1:
                raise InvalidArgumentError(f"{reader.path}: {count} columns are named {name!r}.")
            if not count and name not in (*reader.partition_values, *self.defaults):
                raise InvalidArgumentError(
                    f"{reader.path}: the file has no column {name!r}, only "
                    f"{reprlib.repr(available_names)}. If the column is optional, pass its value "
                    "in defaults."
                )
        return names

    def _iter_chunks(
        self,
        reader: ParquetReader,
        names: list[str],
        start: int,
        stop: int,
        groups: list[RowGroup],
    ) -> Iterator[Chunk]:
        """Yield the rows of `groups` from `start` to `stop`. An error ends only its own group."""
        with reader.open_file() as file:
            for group in groups:
                row, end = max(start, group.start), min(stop, group.stop)
                try:
                    batches = file.iter_batches(
                        group.batch_row_count, [group.group_index], names, use_threads=False
                    )
                    for batch in _slice_batches(batches, row - group.start, end - group.start):
                        arrays = [self._get_column(reader, batch, name) for name in names]
                        results = _convert_rows(reader.path, names, arrays, row)
                        row += len(batch)
                        yield Chunk(results, row, batch.nbytes, len(batch))
                except Exception as error:
                    location = f"{reader.path}, row group {group.group_index}"
                    failure = error
                    if is_format_error(error) and not isinstance(error, OpError):
                        reason = f"cannot read the rows {row} to {end - 1}: {str(error).strip()}"
                        failure = DataLossError(f"{location}: {reason}")
                    elif not isinstance(error, OpError):
                        error.add_note(f"in reading {location}")
                    yield make_failure_chunk(failure, end)

    def _get_column(self, reader: ParquetReader, batch: Any, name: str) -> Any:
        """Return the column `name` of `batch`, with its default in place of nulls."""
        pa = import_extra("pyarrow", "data")
        index = batch.schema.get_field_index(name)
        if index < 0:
            array = pa.repeat(reader.partition_values.get(name), len(batch))
        else:
            array = batch.column(index)
        if (default := self.defaults.get(name)) is None:
            return array
        try:
            if pa.types.is_null(array.type):
                return pa.repeat(default, len(batch))
            if isinstance(array, pa.DictionaryArray):
                array = array.dictionary_decode()
            return array.fill_null(pa.scalar(default).cast(array.type))
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise InvalidArgumentError(
                f"{reader.path}: the default {default!r} does not fit the column {name!r}: {error}"
            ) from None


def _read_ahead(chunks: Iterator[Chunk], max_bytes: int) -> Iterator[Chunk]:
    """Read `chunks` now. If they exceed `max_bytes` despite the metadata, defer the rest."""
    head = []
    for chunk in chunks:
        head.append(chunk)
        max_bytes -= chunk.byte_count
        if max_bytes < 0:
            break
    return itertools.chain(head, chunks)


def _combine_row_groups(groups: Iterable[RowGroup]) -> Iterator[list[RowGroup]]:
    """Yield lists of consecutive `groups`, of at most `BATCH_BYTES` unless they have one item."""
    combined: list[RowGroup] = []
    byte_count = 0
    for group in groups:
        if combined and byte_count + group.byte_count > BATCH_BYTES:
            yield combined
            combined, byte_count = [], 0
        combined.append(group)
        byte_count += group.byte_count
    if combined:
        yield combined


def _slice_batches(batches: Iterator[Any], start: int, stop: int) -> Iterator[Any]:
    """Yield the nonempty parts of `batches` that contain the rows from `start` to `stop`."""
    for batch in batches:
        if start < len(batch):
            yield batch[max(0, start) : stop]
        start, stop = start - len(batch), stop - len(batch)
        if stop <= 0:
            return
    raise OSError("the row group has fewer rows than the footer states")


def _convert_rows(
    path: str, names: list[str], arrays: list[Any], first_row: int
) -> Iterator[ElementBlock | Exception]:
    """Convert `arrays`, and find by bisection the rows that have no value, such as invalid text.

    As a generator, this runs on the consumer's thread. Arrow releases the GIL in each small call,
    and a worker would have to wait for it every time.
    """
    try:
        yield convert_columns(names, arrays)
        return
    except (import_extra("pyarrow", "data").ArrowException, UnicodeError, TypeError) as error:
        if isinstance(error, MemoryError):
            raise
        if not (middle := len(arrays[0]) // 2):
            yield InvalidArgumentError(f"{path}, row {first_row}: {str(error)[:200]}")
            return
    yield from _convert_rows(path, names, [array[:middle] for array in arrays], first_row)
    yield from _convert_rows(path, names, [array[middle:] for array in arrays], first_row + middle)
