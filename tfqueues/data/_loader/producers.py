"""The producers of an epoch's results, for a map-style dataset and for an iterable."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from tfqueues._specs.state_dict import State
from tfqueues.data._dataset import Dataset
from tfqueues.data._iterator import DatasetIterator
from tfqueues.data._loader.builder import BatchBuilder, BatchResult
from tfqueues.data._loader.items import ItemReader, ReadOptions
from tfqueues.data._loader.metrics import EpochMetrics
from tfqueues.data._loader.released_states import convert_released_position
from tfqueues.data._loader.sampling import IndexSchedule
from tfqueues.data._loader.sources import is_torch_iterable
from tfqueues.data._loader.suppliers import (
    DirectSupplier,
    Supplier,
    ThreadSupplier,
    make_single_reader_state,
)
from tfqueues.data._loader.workers import BatchResults, LoaderWorkers, build_locally
from tfqueues.data._pipeline.blocks import has_columnar_batches
from tfqueues.data._pipeline.ranks import is_distributed
from tfqueues.errors import CancelledError, FailedPreconditionError
from tfqueues.resources import QueueBase
from tfqueues.resources.queues._kernels.queue import QueueReader
from tfqueues.runners._batches.task import NO_REQUEST
from tfqueues.runners._leases import LeaseScope
from tfqueues.runners._leasing_source import LeasingSourceCursor
from tfqueues.runners._source import SourceCursor


class Producer(Protocol):
    """Produces the results of one epoch, and knows the position after the delivered ones.

    Attributes:
        ready: The results that were received but not delivered, oldest first.
        queue_batches: A source queue's own batches, if they equal the results.
    """

    ready: deque[BatchResult]
    queue_batches: Any

    @property
    def can_read_ahead(self) -> bool:
        """Whether `receive` cannot wait for something that the consumer does."""

    def receive(self, may_read_ahead: bool = True) -> BatchResult:
        """Return the next result. Raise `StopIteration`, or the exception that ends the epoch."""

    def deliver(self, result: BatchResult) -> bool:
        """Record that the consumer receives `result`. Return False after `close`."""

    def deliver_failure(self, result: BatchResult) -> bool:
        """Record that the consumer receives a failure. Return whether the epoch can continue."""

    def deliver_end(self) -> None:
        """Record that the consumer receives the end, or the exception of the source."""

    def must_drain(self) -> bool:
        """Return whether `get_position` requires another `receive`, into `ready`."""

    def get_position(self, pending_batches: Sequence[Any]) -> State:
        """Return the position before `pending_batches`, which are the last delivered batches."""

    def close(self) -> None: ...


class IndexProducer:
    """Produces the batches of a map-style dataset."""

    queue_batches = None
    can_read_ahead = True

    def __init__(
        self,
        make_schedule: Callable[[int], IndexSchedule],
        builder: BatchBuilder,
        workers: LoaderWorkers,
        metrics: EpochMetrics,
    ) -> None:
        self.ready: deque[BatchResult] = deque()
        schedule = self._schedule = make_schedule(len(builder.dataset))
        self._start_workers = partial(workers.start_epoch, builder, schedule, metrics)
        self._results: BatchResults | None = None

    def receive(self, may_read_ahead: bool = True) -> BatchResult:
        if self._results is None:
            self._results = self._start_workers()
        return next(self._results)

    def deliver(self, result: BatchResult) -> bool:
        self._schedule.mark_delivered(result.item_count > 0 and result.failure is None)
        return True

    def deliver_failure(self, result: BatchResult) -> bool:
        return True

    def deliver_end(self) -> None:
        pass

    def must_drain(self) -> bool:
        return False

    def get_position(self, pending_batches: Sequence[Any]) -> State:
        return self._schedule.get_position(len(pending_batches))

    def close(self) -> None:
        if self._results is not None:
            self._results.close()


def _describe_batches(batches: Sequence[Any]) -> list[State]:
    return [describe_result(BatchResult(batch, 1)) for batch in batches]


def describe_result(result: BatchResult) -> State:
    """Return the arguments of a `BatchResult` for a state."""
    if (failure := result.failure) is not None:
        raise FailedPreconditionError(
            f"The Loader has no state, because {failure.subject} failed with {failure.error!r}."
        )
    return {
        "batch": result.batch,
        "item_count": result.item_count,
        "has_tensors": result.has_tensors,
        "skipped": list(result.skipped),
        "source_indices": list(result.source_indices),
    }


@dataclass
class _Counter:
    """A count that a source can read without a reference to the producer."""

    value: int = 0

    def get_value(self) -> int:
        return self.value


def is_read_by_workers(source: Any, workers: LoaderWorkers) -> bool:
    return workers.start_method is not None and is_torch_iterable(source)


def is_distributed_dataset(source: Any) -> bool:
    return isinstance(source, Dataset) and is_distributed(source.stage)


class IterableProducer:
    """Produces the batches of an iterable source, from `position` on if that is not None."""

    def __init__(
        self,
        source: Any,
        options: ReadOptions,
        builder: BatchBuilder,
        workers: LoaderWorkers,
        metrics: EpochMetrics,
        leases: LeaseScope,
        position: State | None,
    ) -> None:
        self.ready: deque[BatchResult] = deque()
        self.queue_batches: Any = None
        self._source, self._options, self._leases = source, options, leases
        self._builder, self._workers, self._metrics = builder, workers, metrics
        self._cursor: LeasingSourceCursor | None = None
        self._is_started, self._may_read_ahead = False, True
        self._results: BatchResults | None = None
        # The source indices of each request that the workers have.
        self._pending: deque[Sequence[int]] = deque()
        self._source_error: Exception | None = None
        self._delivered_batches = _Counter()
        self._supplier: Supplier
        if is_read_by_workers(source, workers) and not (position and position.get("released")):
            from tfqueues.data._loader.worker_iterators import WorkerSupplier

            self._supplier = WorkerSupplier(source, builder, options, workers, metrics, position)
        else:
            try:
                position = self._open_source(position)
            except BaseException:
                if self._cursor is not None:
                    self._cursor.close()
                raise
        self.ready += [BatchResult(**fields) for fields in (position["ready"] if position else ())]

    def _open_source(self, position: State | None) -> State | None:
        """Create the supplier that reads in this process, and return the converted `position`."""
        builder, workers, metrics = self._builder, self._workers, self._metrics
        has_functions = builder.fn is not None or builder.collate_fn is not None
        self._leases.registry.copies_values |= has_functions and not workers.are_processes
        cursor = self._cursor = LeasingSourceCursor(self._source, self._leases)
        if position and position.get("released"):
            position = convert_released_position(position["released"], cursor, builder, workers)
        reader = ItemReader(cursor, self._options)
        if position is not None:
            if (reader_state := position["readers"][0]) is None:
                cursor.has_ended = True
            else:
                reader.load_state(reader_state, builder.fn is not None)
        if isinstance(cursor.iterator, DatasetIterator):
            cursor.iterator._attach_consumer(
                self._delivered_batches.get_value, self._options.batch_size
            )
        is_queue = isinstance(cursor.iterator, QueueReader)
        if workers.count and (has_functions or (workers.are_threads and not is_queue)):
            depth = workers.prefetch
            self._supplier = ThreadSupplier(
                reader,
                self._leases,
                metrics.reads,
                lambda: depth * metrics.worker_count,
                is_concurrent=workers.are_threads or is_queue,
            )
            return position
        meter = metrics.calls if has_functions else metrics.reads
        build = partial(build_locally, builder, meter, metrics.cpu)
        self._supplier = DirectSupplier(reader, build, is_lazy=builder.collate_fn is None)
        if not (has_functions or reader.has_buffer or (position and position["ready"])):
            self.queue_batches = _open_queue_batches(self._source, self._options, builder)
        return position

    @property
    def can_read_ahead(self) -> bool:
        return bool(self._pending) or self._cursor is None

    def receive(self, may_read_ahead: bool = True) -> BatchResult:
        self._may_read_ahead = may_read_ahead
        if not self._is_started:
            if self._supplier.start():
                requests = self._iter_requests()
                self._results = self._workers.start_epoch(self._builder, requests, self._metrics)
            self._is_started = True
        if self._results is None:
            result: BatchResult = self._supplier.read(0, may_read_ahead)
            return result
        try:
            result = next(self._results)
        except StopIteration:
            if self._source_error is None:
                raise
        else:
            result.source_indices = self._pending.popleft()
            return result
        raise self._source_error

    def _iter_requests(self) -> Iterator[Any]:
        while not self._is_started:  # No worker may be forked while a thread reads the source.
            yield NO_REQUEST
        while True:
            try:
                request = self._supplier.read(len(self._pending), self._may_read_ahead)
            except StopIteration:
                return
            except Exception as error:
                self._source_error = _remove_consumer_frames(error)
                return
            if request is not NO_REQUEST:
                self._pending.append(request.indices)
            yield request
            del request

    def deliver(self, result: BatchResult) -> bool:
        self._delivered_batches.value += 1
        self._count_ignored_errors()
        cursor = self._cursor
        return not (cursor and self._leases.registry.is_used) or cursor.deliver(
            result.source_indices
        )

    def deliver_failure(self, result: BatchResult) -> bool:
        """End an epoch that reads a queue, so that the other items of the batch return to it."""
        if self._cursor is None or not self._leases.registry.is_used:
            return True
        if result.failure is not None and result.failure.item_index is not None:
            self._cursor.deliver([result.failure.item_index])
        return False

    def deliver_end(self) -> None:
        self._count_ignored_errors()
        if self._cursor is not None:
            self._cursor.deliver_source_end()

    def _count_ignored_errors(self) -> None:
        if self._builder.skips_errors and self._cursor is not None:
            self._metrics.ignored_count = getattr(self._cursor.iterator, "ignored_errors", 0)

    def must_drain(self) -> bool:
        if self._cursor is not None:
            self._cursor.check_resumable()
        is_busy = bool(self._pending or self._source_error) or not self._supplier.is_idle
        return is_busy and not is_distributed_dataset(self._source)

    def get_position(self, pending_batches: Sequence[Any]) -> State:
        if is_distributed_dataset(self._source):
            return self._get_distributed_position(len(pending_batches))
        ready = [*_describe_batches(pending_batches), *map(describe_result, self.ready)]
        return self._supplier.get_state() | {"ready": ready}

    def _get_distributed_position(self, pending_count: int) -> State:
        """The source's own state excludes the read-ahead, and is valid on every rank."""
        cursor: SourceCursor | None = self._cursor
        assert cursor is not None
        self._delivered_batches.value -= pending_count
        try:
            read_count = self._delivered_batches.value * self._options.batch_size
            source_state = cursor.state_dict(read_count) | {"ended": False}
        finally:
            self._delivered_batches.value += pending_count
        return make_single_reader_state({"source": source_state, "buffer": None}) | {"ready": []}

    def close(self) -> None:
        self.queue_batches = None
        try:
            self._supplier.close()
            if (results := self._results) is not None:
                self._results = _ClosedResults()  # The requests refer to this producer.
                results.close()
        finally:
            if self._cursor is not None:
                self._cursor.close()


def _remove_consumer_frames(error: Exception) -> Exception:
    """Keep only the source's frames. The others would keep a dropped iterator in a cycle."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_frame.f_code is not ItemReader.iter_items.__code__:
        traceback = traceback.tb_next
    return error.with_traceback(traceback)


class _ClosedResults:
    def __next__(self) -> BatchResult:
        raise CancelledError("The epoch was closed.")

    def close(self) -> None:
        pass


def _open_queue_batches(source: Any, options: ReadOptions, builder: BatchBuilder) -> Any:
    """Return the complete batches of a queue, if collating its elements would reproduce them."""
    padding = builder.collator.padding
    if not isinstance(source, QueueBase) or options.partition or not builder.is_batched:
        return None
    if padding.axes or padding.returns_lengths or not has_columnar_batches(source._spec):
        return None
    return source.batches(options.batch_size, drop_remainder=True)
