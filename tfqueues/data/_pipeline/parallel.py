"""`ParallelCursor`: reads a stage ahead of its consumer and processes the blocks on workers."""

import math
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Protocol

from tfqueues._kernels.waiting.primitives import Event
from tfqueues.data._pipeline.blocks import BLOCK_LENGTH, ColumnarBlock, ElementBlock
from tfqueues.data._pipeline.context import Context, IterationCancelled, WorkerLost
from tfqueues.data._pipeline.stage import (
    Cursor,
    LeaseScopedReader,
    ReadResult,
    StageReader,
    Transform,
)
from tfqueues.data._pipeline.state_codec import EncodedState, encode_state
from tfqueues.data._pipeline.statistics import StageMeter
from tfqueues.errors import OpError, OutOfRangeError, ProducerError
from tfqueues.resources.queues._queues import PrivateQueue
from tfqueues.runners._executor import FeedExecutor, FeedOptions
from tfqueues.runners._feed import make_process_dispatcher
from tfqueues.runners._kernels.element_size import estimate_bytes
from tfqueues.runners._leases import TrackedLease

BlockFunction = Callable[[int, Iterator[Any], float], ReadResult]
"""Takes the first element's position, the elements, and the result size in bytes at which to stop.

The errors of elements are returned in the result, and are not raised.
"""
WorkItem = tuple[int, ElementBlock, int, float]
"""A position, the block at that position, its count of elements or errors, and the seconds used."""

# The target duration of a work item, which is much longer than the handoff to a worker.
_THREAD_ITEM_SECONDS = 0.002
_PROCESS_ITEM_SECONDS = 0.01
_ITEMS_PER_WORKER = 4
# Limits a work item's input and its results. A fast function would otherwise buffer gigabytes.
_MAX_ITEM_BYTES = 1 << 22
# Limits the queue elements that read-ahead keeps for results that may be much smaller.
_MAX_LEASED_BYTES = 1 << 25


@dataclass(frozen=True, kw_only=True)
class ParallelOptions:
    """The configuration of a `ParallelCursor`."""

    worker_count: int
    """With 0, the consumer's thread does the work when it reads."""
    ordered: bool = True
    processes: Any = False
    """The `processes` argument of `feed`."""
    buffer_size: int | None = None
    """The maximum number of elements to read ahead. None is enough to keep the workers busy."""
    read_permit: AbstractContextManager[Any] = field(default_factory=nullcontext)
    """Held while a worker reads the input."""
    on_result: Callable[[], None] | None = None
    """Called on the only worker after each result, and at the end of the input."""
    is_auto: bool = False
    """Whether the executor chooses the number of workers."""
    is_buffer_adaptive: bool = False
    """Whether `buffer_size` shrinks for large elements."""
    item_seconds: float = _THREAD_ITEM_SECONDS
    """The target duration of a work item on a thread."""


class BlockPipeline(Protocol):
    """Applies a cursor's function to its input, on workers that the cursor does not own."""

    def read_result(self) -> ReadResult: ...

    def list_results(self) -> list[Any]: ...


def _process_item(fn: BlockFunction | None, item: WorkItem) -> tuple[ReadResult, int, int, float]:
    position, block, count, seconds = item
    started_at = time.perf_counter()
    result = block if fn is None or not block else fn(position, iter(block), math.inf)
    return result, position, count, seconds + time.perf_counter() - started_at


def _process_item_in_subprocess(fn: BlockFunction | None, item: WorkItem) -> tuple[Any, ...]:
    """Like `_process_item`, but wrap the errors in the result, since many cannot be pickled."""
    # Imported here so that a pipeline without processes does not load the transport.
    from tfqueues._transport.exceptions import PicklableException

    result, *metadata = _process_item(fn, item)
    if isinstance(result, tuple):
        parts = [
            PicklableException(part) if isinstance(part, Exception) else part for part in result
        ]
        return tuple(parts), *metadata
    return result, *metadata


def _estimate_result_bytes(result: ReadResult | Exception) -> float:
    if isinstance(result, list):
        return estimate_bytes(result)
    if isinstance(result, ColumnarBlock):
        return estimate_bytes([result.arrays])
    return sum(map(_estimate_result_bytes, result)) if isinstance(result, tuple) else 0


def _count_fitting_elements(result: ReadResult, element_count: int) -> int:
    """Return how many elements fit in `_MAX_ITEM_BYTES`, if `result` has `element_count`."""
    return int(_MAX_ITEM_BYTES * element_count / max(1, _estimate_result_bytes(result)))


def choose_item_length(
    options: ParallelOptions, result: ReadResult | None, count: int, seconds: float
) -> int:
    """Return the next work item's length, after one of `count` elements took `seconds`."""
    target_seconds = _PROCESS_ITEM_SECONDS if options.processes else options.item_seconds
    length = min(int(target_seconds * count / max(seconds, 1e-9)), 4 * count, BLOCK_LENGTH)
    if length > 1 and result is not None:
        length = min(length, _count_fitting_elements(result, count))
    return max(1, length)


class ParallelCursor(Cursor):
    """Applies `fn` to the blocks of the input, or only prefetches them if `fn` is None.

    The state is independent of `options`: the finished results, and then the input's state.
    """

    state_attributes = ("restored_results", "input")
    state_keys: ClassVar[Mapping[str, str]] = {"restored_results": "ready"}

    def __init__(
        self, stage: Transform, context: Context, fn: BlockFunction | None, options: ParallelOptions
    ) -> None:
        self._name = stage.name
        self._fn = fn
        self._options = options
        self._meter = context.shared.meters.get(stage) or StageMeter(stage.name, stage.kind, [])
        self._meter.worker_count = self._meter.worker_count or options.worker_count
        self._meter.in_processes = bool(options.processes)
        if options.worker_count:
            context = context.with_child_token()
        self._cancellation_token = context.cancellation_token
        reader_type = LeaseScopedReader if options.worker_count else StageReader
        self.input = reader_type(stage.input, context)
        # In a partition of `distribute`, the copies of a stage share their workers.
        self._partition_mapper: BlockPipeline | None = None
        make_mapper = context.options.get("share_workers")
        if make_mapper and fn and options.worker_count and stage in context.shared.meters:
            self._partition_mapper = make_mapper(stage, fn, options, self.input)
        self.restored_results: list[ReadResult] = []
        self._executor: FeedExecutor | None = None
        # Results that were dequeued and not yet returned, each with its input count and position.
        self._collected: deque[tuple[ReadResult, int, int]] = deque()
        # The leases of the queue elements that each block was made from, by position.
        self._leases: dict[int, list[TrackedLease]] = {}
        # The input's errors, by position. They are not sent to a worker.
        self._input_errors: dict[int, Exception] = {}
        # Held by the worker that reads the input, or by `state_dict` to pause such reads.
        self._input_lock = threading.Lock()
        # Counts of input elements. The reading worker writes the first, the consumer the others.
        self._read_count = self._collected_count = self._returned_count = 0
        self._max_item_length = 1 if stage.input.may_block() else BLOCK_LENGTH
        if options.buffer_size:
            self._max_item_length = min(self._max_item_length, max(1, options.buffer_size // 2))
        self._item_length = (
            1 if fn else min(self._max_item_length, stage.input.get_read_ahead_count())
        )
        # The limit on `_read_count - _returned_count`.
        self._capacity = options.buffer_size or _ITEMS_PER_WORKER * options.worker_count
        # The number of the latest input elements that fit in `_MAX_ITEM_BYTES`.
        self._fitting_input_count = BLOCK_LENGTH
        # The number of the latest input elements whose leases fit in `_MAX_LEASED_BYTES`.
        self._fitting_leased_count = sys.maxsize
        # The value of `_read_count` that completes the consumer's latest read.
        self._demanded_count = 0
        self._is_input_exhausted = False

    def start_workers(self) -> None:
        """Start the workers, unless there are none or they have already started."""
        options = self._options
        if self._executor is not None or not options.worker_count:
            return
        self._capacity_freed = Event(auto_reset=True)
        self._results = PrivateQueue(None, [object] * 4, name=self._name)
        process_item = _process_item_in_subprocess if options.processes else _process_item
        feed_options = FeedOptions(
            fn=partial(process_item, self._fn),
            workers="auto" if options.is_auto else options.worker_count,
            ordered=options.ordered,
            dispatcher=make_process_dispatcher(options.processes, None, False),
            feed_metrics=self._meter.feed_metrics,
            get_progress=partial(getattr, weakref.proxy(self), "_read_count"),
        )
        executor = FeedExecutor(self._results, self._iter_work_items(), feed_options)
        try:
            executor.start()
        except Exception as error:  # The error belongs to no element, and would recur at each read.
            raise WorkerLost from error
        self._executor = executor
        if self._cancellation_token.is_stopped:  # Another thread called `close` during the start.
            self.close()

    @property
    def is_ready(self) -> bool:
        """Whether a read would return without waiting for a worker."""
        if self.restored_results or self._collected or self._executor is None:
            return True
        return bool(len(self._results)) or self._is_input_exhausted

    def _wait_for_capacity(self) -> int:
        """Wait until a read of the input is worthwhile, and return the free capacity."""
        while True:
            free_capacity = self._capacity - self._read_count + self._returned_count
            if self.input.leases.is_on_demand:
                # A consumer that selects among several cursors needs a result from each.
                is_selected = self._options.on_result is not None
                stop = self._returned_count + 1 if is_selected else self._demanded_count
                if (count := min(free_capacity, stop - self._read_count)) > 0:
                    return count
            elif free_capacity >= min(self._item_length, max(1, self._capacity // 2)):
                return free_capacity
            self._capacity_freed.wait()

    def _iter_work_items(self) -> Iterator[WorkItem]:
        """Yield the blocks of the input. The workers advance this generator one at a time."""
        options = self._options
        # A `buffer_size` that the user chose is a number of elements, whatever their size.
        is_bounded_by_bytes = options.is_buffer_adaptive or not options.buffer_size
        try:
            while True:
                free_capacity = self._wait_for_capacity()
                with options.read_permit, self._input_lock:
                    position, started_at = self.input.position, time.perf_counter()
                    limit = min(free_capacity, self._item_length, self._fitting_input_count)
                    try:
                        block = self.input.read(limit)
                        if not block:
                            return
                    except Exception as error:
                        block, self._input_errors[position] = [], error
                    self._read_count += len(block) or 1
                    if self.input.leases.arrived:
                        byte_count = self.input.leases.count_arrived_bytes() or 1
                        self._fitting_leased_count = _MAX_LEASED_BYTES * len(block) // byte_count
                        self._leases[position] = self.input.leases.pop_arrived()
                if block and is_bounded_by_bytes:
                    fitting_count = max(1, _count_fitting_elements(block, len(block)))
                    self._fitting_input_count = fitting_count
                    if options.is_buffer_adaptive and options.buffer_size:
                        fitting_count = min(fitting_count, self._fitting_leased_count)
                        self._capacity = min(options.buffer_size, max(2, fitting_count))
                seconds = time.perf_counter() - started_at if self._fn is None else 0.0
                yield position, block, len(block) or 1, seconds
                # A single worker resumes here only after it has enqueued its result.
                if options.on_result is not None:
                    options.on_result()
        finally:
            self._is_input_exhausted = True
            if options.on_result is not None:
                options.on_result()

    def read(self, limit: int) -> ReadResult:
        if self.restored_results:
            return self.restored_results.pop(0)
        options = self._options
        if not options.worker_count:
            if self._fn is None:
                return self.input.read(limit)
            position, block = self.input.position, self.input.read_small_block(limit)
            if not block:
                return block
            elements = iter(block)
            result = self._fn(position, elements, _MAX_ITEM_BYTES)
            if unprocessed := [*elements]:
                self.input.unread_elements(unprocessed)
            return result
        if self._partition_mapper is not None:
            return self._partition_mapper.read_result()
        self.start_workers()
        self._demanded_count = self._returned_count + limit
        if self.input.leases.is_on_demand:
            self._capacity_freed.set()
        if not self._collected and not self._collect_result():
            self.input.leases.forward_arrived()
            return []
        result, count, position = self._collected.popleft()
        if self._leases:
            self.input.leases.forward(self._leases.pop(position, ()))
        self._returned_count += count
        if options.buffer_size is None:
            assert self._executor is not None
            self._meter.worker_count = worker_count = self._executor.worker_count
            in_flight_count = _ITEMS_PER_WORKER * worker_count * self._item_length
            next_read_count = min(limit, BLOCK_LENGTH, self._fitting_leased_count)
            self._capacity = max(in_flight_count, next_read_count)
        self._capacity_freed.set()
        return result

    def _collect_result(self) -> bool:
        """Move a result to `_collected` and adapt `_item_length`. Return False at the end."""
        try:
            result, position, count, seconds = self._results.dequeue()
        except (OutOfRangeError, ProducerError) as error:
            if self._cancellation_token.is_stopped:
                raise IterationCancelled from None
            if isinstance(error, OutOfRangeError):
                return False
            if isinstance(error.__cause__, WorkerLost):
                raise error.__cause__ from error.__cause__.__cause__
            raise WorkerLost from error
        if position in self._input_errors:
            result = (self._input_errors.pop(position),)
        self._collected.append((result, count, position))
        self._collected_count += count
        length = choose_item_length(self._options, self._fn and result, count, seconds)
        self._item_length = min(length, self._max_item_length, self._fitting_input_count)
        return True

    def state_dict(self) -> dict[str, Any]:
        with self._input_lock:
            while self._collected_count < self._read_count and self._collect_result():
                pass
            results = [*self.restored_results, *(result for result, *_ in self._collected)]
            if self._partition_mapper is not None:
                results += self._partition_mapper.list_results()
            state = {"ready": results, "input": self.input.state_dict()}
            return {key: EncodedState(encode_state(value)) for key, value in state.items()}

    def close(self) -> None:
        if self._options.worker_count:
            self._cancellation_token.stop()
        if self._executor is not None:
            # This waits only briefly for a worker that is blocked in user code.
            self._executor.cancel()
            # Free the results now, since a traceback that the caller keeps may refer to the queue.
            with suppress(OpError):
                while True:
                    self._results.dequeue(0)
        super().close()
