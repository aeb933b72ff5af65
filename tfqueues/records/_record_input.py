"""`RecordInput`: an endless stream of shuffled batches of records."""

import math
import os
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._utils.arguments import as_count, as_integer
from tfqueues._utils.context_managers import ExitMixin
from tfqueues._utils.forks import ForkGuard
from tfqueues.errors import CancelledError, OutOfRangeError, ProducerError
from tfqueues.records._compression import CompressionType, as_compression
from tfqueues.records._files import Patterns, StorageOptions, as_patterns, matching_files
from tfqueues.records._record_file import RecordFile
from tfqueues.resources import RandomShuffleQueue
from tfqueues.resources.queues._queues import PrivateQueue
from tfqueues.runners._executor import FeedExecutor, FeedOptions
from tfqueues.runners._prefetch import Prefetcher

_BLOCK_RECORDS = 1024
_PREFETCHED_BLOCKS = 2


@dataclass(frozen=True)
class _EpochReader:
    """Yields blocks of shuffled records, epoch after epoch.

    The parallel readers are consumed in round-robin order, so the output does not depend on timing.
    """

    patterns: list[str]
    compression: str
    storage_options: StorageOptions
    buffer_size: int
    parallelism: int
    shift_ratio: float
    rng: np.random.Generator

    def __iter__(self) -> Iterator[Array]:
        while True:
            is_empty = True
            for block in self._iter_epoch():
                is_empty = False
                yield block
            if is_empty:
                raise OutOfRangeError(f"The files {self.patterns} contain no records.")

    def _iter_epoch(self) -> Iterator[Array]:
        paths = matching_files(self.patterns, self.storage_options)
        shift = math.floor(self.shift_ratio * len(paths)) if 0 <= self.shift_ratio < 1 else 0
        paths = [paths[index] for index in np.roll(self.rng.permutation(len(paths)), -shift)]
        seed = int(self.rng.integers(2**62))
        buffer = RandomShuffleQueue(
            None, self.buffer_size - 1, object, [()], seed=seed, deterministic=True
        )
        read_error = None
        try:
            for block in self._interleave_files(paths):
                buffer.enqueue_many(block)
                if len(buffer) >= self.buffer_size:
                    yield buffer.dequeue_many(len(buffer) - self.buffer_size + 1)
        except CancelledError:
            raise
        except Exception as error:  # Raised after the buffered records have been yielded.
            read_error = error
        buffer.close()
        yield from buffer.batches(_BLOCK_RECORDS)
        if read_error is not None:
            raise read_error

    def _interleave_files(self, paths: list[str]) -> Iterator[Array]:
        with ExitStack() as readers:
            iterators: deque[Iterator[Array]] = deque()
            for reader_index in range(min(self.parallelism, len(paths))):
                blocks = self._read_blocks(paths[reader_index :: self.parallelism])
                prefetcher = Prefetcher(blocks, _PREFETCHED_BLOCKS, name="record_reader")
                iterators.append(readers.enter_context(prefetcher.start()))
            while iterators:
                if (block := next(iterator := iterators.popleft(), None)) is not None:
                    iterators.append(iterator)
                    yield block

    def _read_blocks(self, paths: list[str]) -> Iterator[Array]:
        for path in paths:
            with closing(RecordFile(path, self.compression, self.storage_options)) as file:
                while records := file.read(_BLOCK_RECORDS):
                    yield np.fromiter(records, object, len(records))


class RecordInput(ExitMixin):
    """An endless iterator over batches of shuffled records. Each epoch has every record once.

    Closing or garbage-collecting the object stops its threads.

    Args:
        file_pattern: A list of paths, globs or URLs, or a comma-separated string of them. The
            patterns are matched again in each epoch.
        batch_size: The number of records in a batch.
        buffer_size: The number of records in the shuffle buffer.
        parallelism: The number of reader threads.
        shift_ratio: The fraction of the shuffled file list by which the list is rotated. A value
            outside [0, 1) has no effect.
        seed: The seed of the file order and the record order, or None for a random seed.
        name: The name in error messages and reports.
        batches: If not None, each call returns a list of this many batches.
        compression_type: "GZIP", "ZLIB", or None for uncompressed files.
        storage_options: Keyword arguments for the fsspec file system.

    Raises:
        NotFoundError: If a pattern matches no file.
        InvalidArgumentError: If a count is out of range, or `compression_type` is unknown.
    """

    def __init__(
        self,
        file_pattern: Patterns,
        batch_size: int = 1,
        buffer_size: int = 1,
        parallelism: int = 1,
        shift_ratio: float = 0,
        seed: int | None = None,
        name: str | None = None,
        batches: int | None = None,
        compression_type: CompressionType = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        self._batch_count = None if batches is None else as_count(batches, "batches", 1)
        self._records_per_call = as_count(batch_size, "batch_size") * (self._batch_count or 1)
        if isinstance(file_pattern, str) and not os.path.isfile(file_pattern):
            file_pattern = [part for part in file_pattern.split(",") if part]
        epoch_reader = _EpochReader(
            as_patterns(file_pattern),
            as_compression(compression_type),
            storage_options,
            as_count(buffer_size, "buffer_size", 1),
            as_count(parallelism, "parallelism", 1),
            float(shift_ratio),
            np.random.default_rng(None if seed is None else as_integer(seed, "seed") % 2**64),
        )
        # Raises now if a pattern has no match.
        matching_files(epoch_reader.patterns, storage_options)
        self._queue = PrivateQueue(
            max(2 * self._records_per_call, 1), object, [()], name=name or "record_input"
        )
        executor = FeedExecutor(self._queue, epoch_reader, FeedOptions(many=True))
        executor.start()
        self._fork_guard = ForkGuard(f"RecordInput {self._queue.name!r}")
        self._finalizer = weakref.finalize(self, executor.cancel)

    def get_yield_op(self, timeout: float | None = None) -> Any:
        """Return the next batch.

        Args:
            timeout: The maximum wait in seconds, or None to wait indefinitely.

        Returns:
            An object array of `batch_size` byte strings. If `batches` was set, a list of that many
            arrays, to which the records are assigned in round-robin order.

        Raises:
            DeadlineExceededError: If `timeout` expires.
            DataLossError: If a file is corrupt. Every later call raises the error too.
            OutOfRangeError: If the files contain no records.
            CancelledError: If the object is closed.
            FailedPreconditionError: If the object was inherited through `fork`.
        """
        self._fork_guard.check_process()
        if not self._finalizer.alive:
            raise self._make_closed_error()
        try:
            records = self._queue.dequeue_many(self._records_per_call, timeout)
        except ProducerError as error:
            raise (error.__cause__ or error).with_traceback(None) from None
        except OutOfRangeError:
            raise self._make_closed_error() from None
        if self._batch_count is None:
            return records
        return [records[start :: self._batch_count] for start in range(self._batch_count)]

    def _make_closed_error(self) -> CancelledError:
        return CancelledError(f"RecordInput {self._queue.name!r} is closed.")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.get_yield_op()

    def close(self) -> None:
        """Stop the reader threads. A second call has no effect.

        Raises:
            FailedPreconditionError: If the object was inherited through `fork`.
        """
        self._fork_guard.check_process()
        self._finalizer()

    def __enter__(self) -> Self:
        self._fork_guard.check_process()
        return self

    def _exit(self, error: BaseException | None) -> None:
        self._finalizer()
