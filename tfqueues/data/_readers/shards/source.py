"""The base stage and the resumable cursor of the Parquet, JSON Lines and tar sources.

A format reads a range of a file as a sequence of tasks. Creating the tasks is sequential, and
running them is not. Each task returns chunks of elements, with the position at which reading can
resume after each chunk.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeAlias

from tfqueues.data._arguments import get_worker_count
from tfqueues.data._pipeline.blocks import BLOCK_LENGTH, ElementBlock, copy_element
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.partitions import split_ranges
from tfqueues.data._pipeline.stage import Cursor, OwningCursor, ReadResult, Stage
from tfqueues.data._readers.shards.patterns import list_shard_files
from tfqueues.data._readers.shards.tasks import run_tasks
from tfqueues.errors import InvalidArgumentError
from tfqueues.records._files import Patterns, StorageOptions, get_file_stamp

# A state contains the rest of the last block that the cursor returned.
_BLOCK_BYTES = 1 << 16
_METADATA_THREAD_COUNT = 8


class FileRange(NamedTuple):
    """The elements of a file that start in `[start, stop)`, in the format's unit."""

    path: str
    start: int = 0
    stop: int | None = None


class Chunk(NamedTuple):
    """Consecutive elements and errors of one file."""

    results: Iterable[ElementBlock | Exception]
    end: Any
    """The position after the chunk, as plain data, or None if the range has ended."""
    byte_count: int = 0
    """The approximate size of the elements."""
    element_count: int = 0
    is_failure: bool = False
    """Whether the only result is an error that replaces an unknown number of elements."""


_LAST_CHUNK = Chunk((), None)
Task: TypeAlias = Callable[[], Iterable[Chunk]]


def make_failure_chunk(error: Exception, end: Any) -> Chunk:
    return Chunk([error], end, is_failure=True)


def make_completed_task(*chunks: Chunk) -> Task:
    """Return a task for chunks that are already read."""
    return partial(list, chunks)


def merge_errors(
    elements: list[Any], errors: Iterable[tuple[int, Exception]]
) -> list[ElementBlock | Exception]:
    """Return blocks and errors in order. Each error is paired with its count of prior elements."""
    results: list[ElementBlock | Exception] = []
    start = 0
    for stop, error in errors:
        results += elements[start:stop], error
        start = stop
    return [*results, elements[start:]]


@dataclass(frozen=True, eq=False)
class ShardSource(Stage):
    """Base class of the sources that yield a dict for each row or sample of their files."""

    tuning_fields: ClassVar[tuple[str, ...]] = ("storage_options", "workers", "file_sizes")
    ranges: tuple[FileRange, ...]
    columns: tuple[str, ...] | None
    defaults: dict[str, Any]
    storage_options: StorageOptions
    workers: int
    is_concurrent: bool = False
    """Whether this is one of many parts that are read at once, and so must buffer little."""
    file_sizes: dict[str, int | None] = field(default_factory=dict)
    """The cached results of `measure_file`, which the parts and shards of a source share."""

    def iter_tasks(self, file_range: FileRange, position: Any) -> Iterator[Task]:
        """Yield the tasks from `position`, which is the `end` of a chunk, or None for the start."""
        raise NotImplementedError

    def measure_file(self, path: str) -> int | None:
        """Return the size of the file in the unit of its ranges, or None if it is unknown."""
        raise NotImplementedError

    def can_split_file(self, path: str) -> bool:
        """Return whether a range can be read without the preceding ones, without file access."""
        return True

    def list_file_sizes(self) -> list[int | None]:
        paths = self.list_input_files()
        if unmeasured_paths := [path for path in paths if path not in self.file_sizes]:
            with ThreadPoolExecutor(_METADATA_THREAD_COUNT, "tfqueues-metadata") as pool:
                sizes = pool.map(self.measure_file, unmeasured_paths)
                self.file_sizes.update(zip(unmeasured_paths, sizes, strict=True))
        return [self.file_sizes[path] for path in paths]

    def open(self, context: Context) -> Cursor:
        return ShardCursor(self, context)

    def get_read_ahead_count(self) -> int:
        return BLOCK_LENGTH

    def get_settings(self) -> dict[str, Any]:
        stamps = [get_file_stamp(path, self.storage_options) for path in self.list_input_files()]
        return super().get_settings() | {"sizes and times": stamps}

    def list_input_files(self) -> list[str]:
        return [file_range.path for file_range in self.ranges]

    def shard_files(self, count: int, index: int) -> Stage | None:
        if len(self.ranges) < count:
            return None
        return self.with_attributes(ranges=self.ranges[index::count])

    def partition(self, count: int, index: int) -> Stage | None:
        paths = self.list_input_files()
        has_whole_files = self.ranges == tuple(map(FileRange, paths))
        if not (has_whole_files and all(map(self.can_split_file, paths))):
            return None
        # One part reads a file of unknown size, and reports its error if it has one.
        sizes = [1 if size is None else size for size in self.list_file_sizes()]
        ranges = tuple(
            FileRange(paths[file_index], start, None if stop == sizes[file_index] else stop)
            for file_index, start, stop in split_ranges(sizes, count, index)
        )
        return self.with_attributes(ranges=ranges, is_concurrent=True)

    def scale_to_partition(self, count: int) -> Stage:
        return self.with_attributes(is_concurrent=True)

    def select_fields(self, element: dict[str, Any]) -> dict[str, Any]:
        """Apply `defaults` and `columns`. Raise `KeyError` if a column is missing."""
        for name, default in self.defaults.items():
            if element.get(name) is None:
                element[name] = copy_element(default)
        return element if self.columns is None else {name: element[name] for name in self.columns}


def make_source_arguments(
    filenames: Patterns,
    columns: Iterable[str] | None,
    defaults: Mapping[str, Any] | None,
    workers: int | str,
    storage_options: StorageOptions,
) -> dict[str, Any]:
    """Validate the arguments that all readers take, and return the fields of a `ShardSource`."""
    names = None
    if columns is not None:
        names = (columns,) if isinstance(columns, str) else tuple(dict.fromkeys(columns))
        if not names or not all(isinstance(name, str) for name in names):
            raise InvalidArgumentError(f"columns must be one or more names, got {list(names)!r}.")
    if not isinstance(defaults, Mapping | None):
        raise TypeError(f"defaults must be a dict of values by column, got {defaults!r}.")
    for name in defaults or ():
        if not isinstance(name, str) or (names is not None and name not in names):
            raise InvalidArgumentError(f"defaults has the key {name!r}, which is not in columns.")
    return {
        "ranges": tuple(map(FileRange, list_shard_files(filenames, storage_options))),
        "columns": names,
        "defaults": copy_element(dict(defaults or {})),
        "storage_options": storage_options,
        "workers": get_worker_count(None, workers),
    }


def _iter_source_tasks(
    source: ShardSource, context: Context, ranges: Iterable[FileRange], position: Any
) -> Iterator[Task]:
    """Yield the tasks of all `ranges`. Each range ends with a chunk whose `end` is None."""
    for file_range in ranges:
        try:
            context.record_file_read(file_range.path, source.storage_options)
            yield from source.iter_tasks(file_range, position)
        except Exception as error:
            if file_range.path not in str(error):
                error.add_note(f"in reading {file_range.path!r}")
            yield make_completed_task(make_failure_chunk(error, None))
        else:
            yield make_completed_task(_LAST_CHUNK)
        position = None


class ShardCursor(OwningCursor):
    """The state is a position in a range, and the count of elements and errors returned since."""

    state_attributes = ("range_index", "position", "returned_count")

    def __init__(self, source: ShardSource, context: Context) -> None:
        super().__init__()
        self._source, self._context = source, context
        self.range_index = self.returned_count = 0
        self.position: Any = None
        self._task_results: Generator[Iterable[Chunk], None, None] | None = None
        self._chunks: Iterator[Chunk] = iter(())
        self._chunk = _LAST_CHUNK
        # The unreturned results of `_chunk`, and the returned length of the first of them.
        self._results: deque[ElementBlock | Exception] = deque()
        self._offset = 0

    def read_locked(self, limit: int) -> ReadResult:
        while not self._results:
            if self.range_index >= len(self._source.ranges):
                return []
            self._load_chunk()
        chunk = self._chunk
        block_length = max(1, _BLOCK_BYTES * chunk.element_count // max(1, chunk.byte_count))
        result, count = self._pop_result(min(limit, block_length))
        self.returned_count += count
        if not self._results:
            self._finish_chunk()
        return (result,)

    def _load_chunk(self) -> None:
        while (chunk := next(self._chunks, None)) is None:
            self._chunks = iter(self._get_next_chunks())
        self._chunk = chunk._replace(results=())
        try:
            self._results.extend(filter(_is_nonempty, chunk.results))
        except Exception as error:
            self._results.append(error)
        # `returned_count` is 0, except after loading a state. Then it can span several chunks.
        skip_count = 0 if chunk.is_failure else self.returned_count
        while skip_count and self._results:
            skip_count -= self._pop_result(skip_count)[1]
        if chunk.is_failure:
            self.returned_count = 0
        elif not self._results:
            self._finish_chunk()
            self.returned_count = skip_count if chunk.end is not None else 0

    def _get_next_chunks(self) -> Iterable[Chunk]:
        source = self._source
        if self._task_results is None:
            ranges = source.ranges[self.range_index :]
            self._task_results = run_tasks(
                _iter_source_tasks(source, self._context, ranges, self.position),
                source.workers,
                1 if source.is_concurrent else 2 * source.workers,
                self._context.shared,
            )
        try:
            return next(self._task_results)
        except Exception as error:  # For example, a `MemoryError`. The rest of the range is lost.
            self._task_results = None
            error.add_note(f"in reading {source.ranges[self.range_index].path!r}")
            return [make_failure_chunk(error, None)]

    def _pop_result(self, limit: int) -> tuple[ElementBlock | Exception, int]:
        result, start = self._results[0], self._offset
        if isinstance(result, Exception):
            return self._results.popleft(), 1
        self._offset = stop = min(start + limit, len(result))
        if stop == len(result):
            self._results.popleft()
            self._offset = 0
        return result[start:stop], stop - start

    def _finish_chunk(self) -> None:
        self.position, self.returned_count = self._chunk.end, 0
        if self.position is None:
            self.range_index += 1

    def release(self) -> None:
        task_results, self._task_results = self._task_results, None
        self._chunks = iter(())
        self._results.clear()
        if task_results is not None:
            task_results.close()


def _is_nonempty(result: ElementBlock | Exception) -> bool:
    return isinstance(result, Exception) or len(result) > 0
