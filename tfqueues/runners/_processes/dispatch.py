"""Runs the `fn` of a feed in other processes.

The workers of the feed's sequencer are then dispatch threads. Each reads a chunk of the source,
sends it to a worker process, and enqueues the packed results. Ordering, failure and closing
therefore work as in any feed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

from tfqueues._kernels.waiting.metrics import Meter
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._transport.pickling import Encoder, Pickled, find_picklable_prefix
from tfqueues._utils.arguments import as_integer
from tfqueues._utils.callables import is_async
from tfqueues.errors import CancelledError, InvalidArgumentError
from tfqueues.resources.queues._kernels.packing import PackedElements, enqueue_packed
from tfqueues.resources.queues._kernels.store import QueueStore
from tfqueues.runners._enqueue_tracker import EnqueueTracker
from tfqueues.runners._executor import FeedExecutor
from tfqueues.runners._kernels.sequencer import Worker
from tfqueues.runners._prefetch import Prefetcher
from tfqueues.runners._processes.chunking import AdaptiveChunker, snapshot_item
from tfqueues.runners._processes.pool import ProcessPool
from tfqueues.runners._processes.task import ChunkResult, WorkerTask
from tfqueues.runners._source import NONBLOCKING_SOURCE_TYPES

START_METHODS = ("fork", "forkserver", "spawn")
# A result that arrives out of order is copied twice: into the reorder buffer, and into the queue.
# From this size on, it first waits up to `REORDER_TIMEOUT_SECONDS` for its predecessors.
LARGE_RESULT_BYTES = 256 << 10
REORDER_TIMEOUT_SECONDS = 0.002


class WorkerClient(Protocol):
    """A request and response channel to a worker process, for one dispatch thread."""

    def encode(self, start_index: int, items: list[Any], /) -> Pickled:
        """Pickle a chunk, whose first item has the index `start_index` in the source."""

    def process_chunk(self, chunk: Pickled, /) -> ChunkResult:
        """Send `chunk`, and return its result, whose memory is valid until the next call.

        Raises `CancelledError` if the calling thread is stopped.
        """

    def release(self) -> None:
        """Return the channel to its pool."""


@runtime_checkable
class WorkerPool(Protocol):
    """The worker processes of this machine, or of a Ray cluster."""

    def acquire_workers(
        self, worker_count: int, clients_per_worker: int, task: WorkerTask, /
    ) -> Sequence[WorkerClient]:
        """Send `task` to `worker_count` idle or new workers, and return their clients."""

    def shutdown(self) -> None:
        """End all workers. A later `acquire_workers` starts new ones."""


def make_worker_pool(processes: object, keeps_workers: bool) -> WorkerPool:
    """Return the pool for a `processes` argument. `keeps_workers` keeps idle workers for reuse."""
    if isinstance(processes, WorkerPool):
        return processes
    if hasattr(processes, "_make_worker_pool"):
        worker_pool: WorkerPool = processes._make_worker_pool(keeps_workers)
        return worker_pool
    if processes is True or (isinstance(processes, str) and processes in START_METHODS):
        return ProcessPool(None if processes is True else processes, keeps_workers)
    raise InvalidArgumentError(
        f"processes must be True, False, RayWorkers() or one of {START_METHODS}, "
        f"got {processes!r}. Use `workers` to set the number of processes."
    )


class DispatchPlan(NamedTuple):
    """The targets of the feed's threads, and the objects through which they read the source."""

    thread_targets: list[Callable[[], None]]
    chunker: AdaptiveChunker
    prefetcher: Prefetcher | None


@dataclass(frozen=True)
class ProcessDispatcher:
    """The configuration that sends the `fn` of a feed to `worker_pool`.

    Attributes:
        many: Whether each result of `fn` is a batch of elements.
        get_seed_key: As in `WorkerTask`.
        source_never_blocks: Whether the dispatch threads may read the source without a prefetcher.
    """

    # A worker process computes one client's chunk while the other client's chunk is in transit.
    CLIENTS_PER_WORKER: ClassVar[int] = 2

    worker_pool: WorkerPool
    _: KW_ONLY
    many: bool = False
    get_seed_key: Callable[[int, Any], object] | None = None
    source_never_blocks: bool = False

    @classmethod
    def from_feed_arguments(cls, processes: object, seed: Any, many: bool) -> Self:
        get_seed_key = None
        if seed is not None:
            seeds = [as_integer(part, "seed") for part in (seed if type(seed) is tuple else [seed])]
            get_seed_key = partial(_get_index_seed_key, seeds)
        worker_pool = make_worker_pool(processes, keeps_workers=False)
        return cls(worker_pool, many=many, get_seed_key=get_seed_key)

    def make_plan(self, executor: FeedExecutor, items: Iterator[Any] | None) -> DispatchPlan:
        """Acquire the worker processes. If `items` is None, a task will fill the prefetcher."""
        fn, queue, sequencer = executor.fn, executor.queue, executor.sequencer
        if fn is None or is_async(fn):
            raise TypeError(
                f"Worker processes need a plain function, but fn={fn!r} is a coroutine function."
            )
        thread_targets: list[Callable[[], None]] = []
        prefetcher = None
        never_blocks = (
            self.source_never_blocks or type(executor.cursor.source) in NONBLOCKING_SOURCE_TYPES
        )
        if items is None or not never_blocks:
            # With a prefetcher, no item waits for a blocked read of the next one. The buffer admits
            # only as many items as a chunk requests, so little is read ahead.
            prefetcher = Prefetcher(
                iter(()) if items is None else items,
                1,
                name="source",
                copy_item=partial(snapshot_item, Encoder()),
                feed_metrics=executor.feed_metrics,
            )
            if items is not None:
                thread_targets.append(prefetcher.make_thread_target())
            items = prefetcher
        chunker = AdaptiveChunker(items, executor.cursor.start_index)
        task = WorkerTask(fn, queue._spec, queue.memory_limit, self.many, self.get_seed_key)
        process_count = len(sequencer.workers) // self.CLIENTS_PER_WORKER
        clients = self.worker_pool.acquire_workers(process_count, self.CLIENTS_PER_WORKER, task)
        sequencer.annotates_errors = False  # Its indices count chunks, not items.
        for worker, client in zip(sequencer.workers, clients, strict=True):
            loop = DispatchLoop(
                worker,
                client,
                chunker,
                queue._store,
                executor.feed_metrics.calls,
                executor.enqueue_tracker,
                self.many,
            )
            thread_targets.append(loop.run)
        return DispatchPlan(thread_targets, chunker, prefetcher)


def _get_index_seed_key(seeds: list[int], index: int, item: Any) -> object:
    return seeds, index


@dataclass(frozen=True)
class DispatchLoop:
    """The loop of one dispatch thread."""

    worker: Worker
    client: WorkerClient
    chunker: AdaptiveChunker
    store: QueueStore
    call_meter: Meter
    enqueue_tracker: EnqueueTracker | None
    many: bool

    def run(self) -> None:
        try:
            self.worker.run_loop(self.chunker, self._compute_chunk)
        finally:
            self.chunker.close()
            self.client.release()

    def _compute_chunk(self, chunk: tuple[int, list[Any]]) -> PackedElements:
        """Return the results. If they arrive in parts, enqueue all but the last part here."""
        start_index, items = chunk
        error: BaseException | None = None
        while True:
            try:
                data, buffers = self.client.encode(start_index, items)
            except Exception:
                encode_prefix = partial(self._encode_prefix, start_index, items)
                picklable_count, error = find_picklable_prefix(len(items), encode_prefix)
                error_index = start_index + picklable_count
                error.add_note(f"while pickling item {error_index} for a worker process")
                if not picklable_count:
                    self._track_items(start_index, 0, has_failed=True)
                    raise error from None
                del items[picklable_count:]
                continue
            sent_at = get_time()
            result = self.client.process_chunk((data, buffers))
            # The clock of another machine can have any offset.
            started_at = min(max(result.started_at, sent_at), get_time() - result.seconds)
            self.call_meter.record_remote_span(
                started_at, result.seconds, result.item_count, result.process_id
            )
            bytes_per_item = (len(data) + sum(map(len, buffers))) / len(items)
            self.chunker.update_chunk_size(result, bytes_per_item)
            if result.failure is not None:
                error = result.failure.rebuild()
            if result.elements is None:
                assert error is not None
                raise error
            is_last_part = result.failure is not None or result.item_count == len(items)
            # Results are missing from `elements` if one of them could not be pickled.
            item_count = result.item_count if self.many else result.elements.count
            self._track_items(start_index, item_count, is_last_part and error is not None)
            if is_last_part:
                result.elements.error = error
                if error is None and result.nbytes >= LARGE_RESULT_BYTES:
                    self.worker.wait_for_predecessors(REORDER_TIMEOUT_SECONDS)
                return result.elements
            if not self.worker.wait_for_predecessors(math.inf):
                raise CancelledError("The feed ended before this chunk could be enqueued.")
            enqueue_packed(self.store, result.elements, None, is_from_feed=True)
            if self.enqueue_tracker is not None:
                self.enqueue_tracker.mark_enqueued(self.worker.index, None)
            start_index, items = start_index + result.item_count, items[result.item_count :]

    def _track_items(self, start_index: int, item_count: int, has_failed: bool) -> None:
        if self.enqueue_tracker is not None:
            item_indices = range(start_index, start_index + item_count)
            self.enqueue_tracker.add_chunk(self.worker.index, item_indices, has_failed)

    def _encode_prefix(self, start_index: int, items: list[Any], item_count: int) -> Pickled:
        return self.client.encode(start_index, items[:item_count])
