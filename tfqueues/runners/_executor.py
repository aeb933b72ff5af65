"""`FeedExecutor`: starts, stops and checkpoints the workers of a feed, as threads or as tasks."""

from collections.abc import AsyncIterable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from tfqueues._concurrency.threads import (
    SHORT_GRACE_SECONDS,
    Stoppable,
    WorkerThread,
    join_threads_blocking,
)
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.state_dict import State
from tfqueues._specs.statistics import (
    Histogram,
    Statistics,
    mark_cumulative,
    mark_gauge,
    register_observable,
)
from tfqueues._specs.tree import copy_arrays
from tfqueues._utils.arguments import as_count
from tfqueues._utils.callables import is_async
from tfqueues._utils.cpu_quota import get_core_count
from tfqueues._utils.forks import ForkGuard
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    OutOfRangeError,
    ProducerError,
)
from tfqueues.resources import QueueBase
from tfqueues.resources.queues._kernels.queue import QueueReader
from tfqueues.runners._autotune import MAX_TUNED_WORKERS, TUNING_INTERVAL_SECONDS, WorkerCountTuner
from tfqueues.runners._checkpoint import FeedCheckpointer
from tfqueues.runners._enqueue_tracker import EnqueueTracker
from tfqueues.runners._kernels.sequencer import Sequencer
from tfqueues.runners._kernels.worker_timer import FeedMetrics
from tfqueues.runners._leases import LeaseScope
from tfqueues.runners._leasing_source import LeasingSourceCursor
from tfqueues.runners._relay import make_relay, make_stopped_error
from tfqueues.runners._source import NONBLOCKING_SOURCE_TYPES, SourceCursor

if TYPE_CHECKING:
    from tfqueues.runners._prefetch import Prefetcher
    from tfqueues.runners._processes.dispatch import DispatchPlan, ProcessDispatcher

MAX_WORKERS = 10_000
# How long the exit from a `with` block waits for a worker that is in the source or in `fn`.
GRACE_SECONDS = 5.0
# How long that exit waits for the feed to detect that its source has no more items.
SOURCE_END_TIMEOUT_SECONDS = 0.05
SOURCE_END_POLL_INTERVAL_SECONDS = 0.0002

ThreadFactory = Callable[[Callable[[], None], Callable[[], None], str], Stoppable]


@dataclass(frozen=True)
class FeedStatistics(Statistics):
    """A snapshot of the counters of a feed."""

    workers: int = field(metadata=mark_gauge("workers"))
    """Current number of worker threads, tasks or processes."""
    items: int = field(metadata=mark_cumulative("throughput"))
    """Number of items that were read and computed. It may lag by a few while the feed runs."""
    source_seconds: float = field(
        compare=False, kw_only=True, metadata=mark_cumulative("input_wait")
    )
    """Total seconds spent reading the source."""
    fn_seconds: float = field(compare=False, kw_only=True, metadata=mark_cumulative("busy"))
    """Total seconds spent in `fn`, summed over the workers."""
    cpu_seconds: float = field(compare=False, kw_only=True, metadata=mark_cumulative())
    """CPU seconds of the worker threads that call `fn`. Tasks and processes are not measured."""
    source_latency: Histogram = field(compare=False, kw_only=True, metadata=mark_cumulative())
    """Seconds for each read of the source."""
    fn_latency: Histogram = field(compare=False, kw_only=True, metadata=mark_cumulative("latency"))
    """Seconds for each call of `fn`."""
    in_processes: bool = field(kw_only=True)
    """Whether `fn` runs in worker processes."""


@dataclass(frozen=True, kw_only=True)
class FeedOptions:
    """The configuration of a `FeedExecutor`. The first five fields are the arguments of `feed`.

    Attributes:
        dispatcher: Runs `fn` in other processes.
        feed_metrics: Where to record the timings, if several feeds share them.
        make_thread: Called like `WorkerThread` to create each thread.
        prepare_items: Takes the source's iterator and the index of its next item, and returns the
            iterator that the workers read.
        get_progress: Returns the count whose rate `workers="auto"` maximizes. The default is the
            number of calls of `fn`.
        is_user_feed: Whether the source and the queue belong to the user. Items are then copied if
            the source could overwrite one that another worker still reads. Stopping the feed early
            fails the queue, and returns the unused items to a source queue.
        allows_async: Whether the caller runs the workers as tasks if the source or `fn` is async.
    """

    fn: Callable[[Any], Any] | None = None
    workers: int | str = 1
    ordered: bool = True
    many: bool = False
    close: bool = True
    dispatcher: "ProcessDispatcher | None" = None
    feed_metrics: FeedMetrics | None = None
    make_thread: ThreadFactory = WorkerThread
    prepare_items: Callable[[Iterator[Any], int], Iterator[Any]] | None = None
    get_progress: Callable[[], int] | None = None
    is_user_feed: bool = False
    allows_async: bool = False


def _is_normal_exit(error: BaseException | None) -> bool:
    """Return whether a queue's `__exit__` would close the queue without a failure."""
    return error is None or isinstance(error, GeneratorExit | OutOfRangeError)


def _may_reuse_items(source: object) -> bool:
    """Return whether `source` may overwrite an item when it produces the next one."""
    is_queue = isinstance(getattr(source, "sync", source), QueueBase | QueueReader)
    return type(source) not in NONBLOCKING_SOURCE_TYPES and not is_queue


def _finish_relay(sequencer: Sequencer, tracker: EnqueueTracker | None) -> None:
    if tracker is not None:
        tracker.deliver_acknowledged()
    sequencer.add_to_running_count(-1)


class FeedExecutor:
    """Enqueues the items of `source`, which is an iterable or a `SourceCursor`, into `queue`.

    Attributes:
        cursor: The `SourceCursor`, from `open_source` until `detach`. Otherwise None.
        uses_tasks: Whether the caller must run the workers of `sequencer` as tasks.
        copies_items: Whether each item must be copied before the source is read again.
        enqueue_tracker: Set while the feed holds leases on the items of a source queue.
    """

    def __init__(self, queue: Any, source: Any, options: FeedOptions) -> None:
        fn, workers, self.closes_queue = options.fn, options.workers, options.close
        # With a relay, the workers fill a local queue, and a thread forwards the elements.
        self._relay = make_relay(queue, options.close)
        if self._relay is not None:
            queue, self.closes_queue = self._relay.queue, True
        if not isinstance(queue, QueueBase):
            raise TypeError(
                f"queue must be a tfqueues queue, a ReplayBuffer or a handle of one, got {queue!r}."
            )
        if fn is not None and not callable(fn):
            raise TypeError(f"fn must be callable, got {fn!r}.")
        self.queue, self.fn, self._source = queue, fn, source
        self.dispatcher = None if fn is None else options.dispatcher
        is_auto = isinstance(workers, str) and workers == "auto"
        if is_auto:
            worker_count = get_core_count() if self.dispatcher else 1
        elif (worker_count := as_count(workers, "workers", 1)) > MAX_WORKERS:
            raise InvalidArgumentError(f"workers must be at most {MAX_WORKERS}, got {workers}.")
        # Only `fn` runs in parallel. A single reader also lets the source reuse its buffer.
        self._initial_worker_count = 1 if fn is None else worker_count
        calls_fn_locally = fn is not None and self.dispatcher is None
        self._is_tuned = is_auto and calls_fn_locally
        # `options` is not kept, because `detach` must release `prepare_items`.
        self._is_ordered, self._enqueues_many = options.ordered, options.many
        self._make_thread, self._prepare_items = options.make_thread, options.prepare_items

        self.has_async_source = options.allows_async and isinstance(source, AsyncIterable)
        has_async_fn = options.allows_async and calls_fn_locally and is_async(fn)
        self.uses_tasks = self.has_async_source or has_async_fn
        self._is_user_feed = options.is_user_feed
        self._fails_if_stopped = options.is_user_feed and self.closes_queue and queue._is_observed
        is_concurrent = calls_fn_locally and (worker_count > 1 or is_auto)
        self.copies_items = options.is_user_feed and is_concurrent and _may_reuse_items(source)

        self.display_name = f"The feed of {queue._store.display_name}"
        self.fork_guard = ForkGuard(self.display_name)
        self.feed_metrics = options.feed_metrics or FeedMetrics(self.display_name)
        self.feed_metrics.calls_fn_locally = calls_fn_locally
        get_call_count = partial(getattr, self.feed_metrics.calls, "count")
        self._get_progress: Callable[[], int] = options.get_progress or get_call_count
        self.threads: list[Stoppable] = []
        self.cursor: Any = None
        self.enqueue_tracker: EnqueueTracker | None = None
        self._dispatch_plan: DispatchPlan | None = None
        self._reset_sequencer()

    def _reset_sequencer(self) -> None:
        worker_count, many = self._initial_worker_count, self._enqueues_many
        feed_metrics = self.feed_metrics
        if self.dispatcher is not None:
            worker_count, many = worker_count * self.dispatcher.CLIENTS_PER_WORKER, True
            # The time of a dispatch thread counts neither as source time nor as `fn` time.
            feed_metrics = FeedMetrics("")
            feed_metrics.reads.is_traced = False
        self.sequencer = Sequencer(
            self.queue._store.check_owner_process(),
            feed_metrics,
            worker_count=worker_count,
            max_worker_count=MAX_TUNED_WORKERS if self._is_tuned else worker_count,
            ordered=self._is_ordered,
            many=many,
            closes_queue=self.closes_queue,
        )
        self._tuner: WorkerCountTuner | None = None

    @property
    def worker_count(self) -> int:
        return self._initial_worker_count if self._tuner is None else len(self._tuner.workers)

    def statistics(self) -> FeedStatistics:
        self.fork_guard.check_process()
        reads, calls = self.feed_metrics.reads, self.feed_metrics.calls
        return FeedStatistics(
            self.worker_count,
            (reads if self.fn is None else calls).count,
            seconds=(self.sequencer.ended_at or get_time()) - self._started_at,
            source_seconds=reads.get_total_seconds(),
            fn_seconds=calls.get_total_seconds(),
            cpu_seconds=self.feed_metrics.cpu.total,
            source_latency=reads.get_histogram(),
            fn_latency=calls.get_histogram(),
            in_processes=self.dispatcher is not None,
        )

    # Starting

    def start(self, state: Mapping[str, Any] | None = None) -> None:
        """Open the source, at `state` if there is one, and start the worker threads."""
        self.open_source(state)
        self.start_workers()

    def open_source(self, state: Mapping[str, Any] | None = None) -> None:
        """Create `cursor`, load `state`, and register with the queue's checkpointer."""
        self.cursor, self._source, self._started_at = self._make_cursor(), None, get_time()
        if state is not None:
            self.check_resumable(is_loading=False)
            FeedCheckpointer(self.queue._store).load_initial_state(state, self.cursor)
        self._bind_sequencer_to_cursor()
        if self.queue._is_observed:
            FeedCheckpointer(self.queue._store).feeds.append(self)
            register_observable(self)

    def _make_cursor(self) -> SourceCursor:
        source, is_async_source = self._source, self.has_async_source
        if isinstance(source, SourceCursor):
            return source
        if not self._is_user_feed:
            return SourceCursor(source, is_async_source)
        leases = LeaseScope()
        leases.registry.copies_values = self.feed_metrics.calls_fn_locally
        return LeasingSourceCursor(source, leases, is_async=is_async_source)

    def _bind_sequencer_to_cursor(self) -> None:
        self.sequencer.first_index = self.cursor.start_index
        if self._is_user_feed and self.cursor.is_leasing:
            self.enqueue_tracker = EnqueueTracker(
                self.cursor,
                self._relay,
                reads_chunks=self.dispatcher is not None,
                many=self._enqueues_many,
            )
            self.enqueue_tracker.attach_sequencer(self.sequencer)

    def iterate_source(self) -> Any:
        """Return the iterator over the remaining items, which takes their leases if necessary."""
        cursor = self.cursor
        if self.enqueue_tracker is None:
            return cursor.iterator
        return cursor.iterate_from(cursor.start_index)

    def start_workers(self) -> None:
        """Start the worker threads at the position of `cursor`."""
        cursor, sequencer = self.cursor, self.sequencer
        items = self.iterate_source()
        if self._prepare_items is not None:
            items = self._prepare_items(items, cursor.start_index)
        if self.copies_items:
            items = map(copy_arrays, items)
        if self.dispatcher is None:
            self.start_threads(
                [partial(worker.run_loop, items, self.fn) for worker in sequencer.workers]
            )
        else:
            self._start_dispatch(items)
        if tuner := self.start_tuner():
            self._start_thread(partial(self._run_tuner, tuner, items), "tuner")

    def start_async_dispatch(self) -> "Prefetcher":
        """Start the worker processes. The caller's task must run the `worker` of the result."""
        prefetcher = self._start_dispatch(None).prefetcher
        assert prefetcher is not None
        return prefetcher

    def _start_dispatch(self, items: Iterator[Any] | None) -> "DispatchPlan":
        assert self.dispatcher is not None
        try:
            self._dispatch_plan = plan = self.dispatcher.make_plan(self, items)
        except BaseException:
            self.detach()
            raise
        self.start_threads(plan.thread_targets)
        return plan

    def start_tuner(self) -> WorkerCountTuner | None:
        """Return the tuner that the caller must run, or None unless `workers` is "auto"."""
        if self._is_tuned:
            self._tuner = WorkerCountTuner(self.sequencer, self.queue._store, self._get_progress)
        return self._tuner

    def _run_tuner(self, tuner: WorkerCountTuner, items: Iterator[Any]) -> None:
        sequencer = self.sequencer
        with suppress(CancelledError):
            while sequencer.running_count:
                with suppress(DeadlineExceededError):
                    sequencer.join(TUNING_INTERVAL_SECONDS)
                for worker in tuner.adjust_workers():
                    try:
                        self._start_thread(partial(worker.run_loop, items, self.fn))
                    except RuntimeError:  # The system's thread limit was reached.
                        worker.mark_exited()

    def start_threads(self, targets: list[Callable[[], None]]) -> None:
        """Start a thread for each of `targets`, and the relay thread if there is a relay."""
        if self._relay is not None:
            self.sequencer.add_to_running_count(1)
            tracker = self.enqueue_tracker
            registry = None if tracker is None else self.cursor.leases.registry
            on_exit = partial(_finish_relay, self.sequencer, tracker)
            targets = [*targets, partial(self._relay.work, registry, on_exit)]
        try:
            for target in targets:
                self._start_thread(target)
        except BaseException as error:
            self.stop(error)
            raise

    def _start_thread(self, target: Callable[[], None], name_suffix: str | None = None) -> None:
        name = f"feed-{self.queue.name}-{name_suffix or len(self.threads)}"
        self.threads.append(thread := self._make_thread(target, self.sequencer.stop, name))
        thread.start()

    # Stopping

    def raise_if_incomplete(self) -> None:
        """After the workers have exited, raise unless the entire source was enqueued."""
        sequencer = self.sequencer
        if self._relay is not None and self._relay.error is not None:
            raise self._relay.error
        if sequencer.is_rejected:
            raise CancelledError(
                f"{sequencer.display_name} ended early, because the queue was closed."
            ) from sequencer.error
        if sequencer.error is not None:
            raise ProducerError(
                f"{sequencer.display_name} failed with {sequencer.error!r}."
            ) from sequencer.error
        if not sequencer.is_finished:
            raise make_stopped_error(sequencer.display_name)

    def poll_before_stop(self, error: BaseException | None, timeout: float) -> Iterator[float]:
        """Yield the seconds to sleep before `stop`, for a block that ends with `error`."""
        yield from self._poll_source_end(error)
        is_on_demand = self.enqueue_tracker is not None and self.cursor.leases.is_on_demand
        if is_on_demand and self._relay is None:
            yield from self._poll_started_items(get_time() + timeout)

    def _poll_started_items(self, deadline: float) -> Iterator[float]:
        """Yield until the items that were read are in the queue, since a read cannot be undone."""
        checkpointer, leases = FeedCheckpointer(self.queue._store), self.cursor.leases
        active_at = get_time()
        while (now := get_time()) < deadline and not self.queue.is_closed():
            self.pause()  # Repeated, because another feed that is stopping resumes this one.
            if not leases.is_dequeuing:
                active_at = now
            if self.is_drained(blocked_read_count=now - active_at > SOURCE_END_TIMEOUT_SECONDS):
                return
            with checkpointer.admit_started_items(self):
                yield SOURCE_END_POLL_INTERVAL_SECONDS

    def _poll_source_end(self, error: BaseException | None) -> Iterator[float]:
        """Yield while the entire source may be in the queue.

        A consumer can take the last element before the feed has read the end of the source.
        """
        if not self._fails_if_stopped or not _is_normal_exit(error):
            return
        sequencer, store = self.sequencer, self.queue._store
        # Reading the end counts as one read, so a second read proves that an item remained.
        max_read_count = sequencer.read_count + 1
        deadline = get_time() + SOURCE_END_TIMEOUT_SECONDS
        while sequencer.running_count and get_time() < deadline:
            is_blocked = store.producer_waits.open_span_count and len(self.queue)
            if is_blocked or sequencer.read_count > max_read_count:
                return
            yield SOURCE_END_POLL_INTERVAL_SECONDS

    def stop(self, error: BaseException | None) -> None:
        """Stop the workers without joining them, and close or fail the queue.

        `error` is the exception that ends the feed's `with` block, if any.
        """
        sequencer = self.sequencer
        sequencer.stop()
        if sequencer.error is not None and not sequencer.is_rejected:
            self.queue.fail(sequencer.error)  # The error may still have waited for earlier items.
        # A relay fails the queue of its handle by itself.
        is_truncated = self._fails_if_stopped and self._relay is None and not sequencer.is_finished
        if is_truncated and _is_normal_exit(error) and not self.queue.is_closed():
            self.queue.fail(make_stopped_error(self.display_name))
        if self.closes_queue:
            self.queue.__exit__(None, error, None)
        for thread in self.threads:
            thread.stop()
        self.detach()

    def cancel(self) -> None:
        """Stop the workers, and wait only briefly for those that are blocked in user code."""
        if not self.fork_guard.is_inherited:
            self.stop(GeneratorExit())
            join_threads_blocking(self.threads, SHORT_GRACE_SECONDS)
            self.restore_source_items()

    def restore_source_items(self) -> None:
        """Return to a source queue the items that were not enqueued. Join the workers first."""
        tracker, self.enqueue_tracker = self.enqueue_tracker, None
        if tracker is not None:
            tracker.restore_items(self.sequencer)

    def detach(self) -> None:
        """Unregister from the queue's checkpointer, and release the source."""
        if self.cursor is not None and self.queue._is_observed:
            FeedCheckpointer(self.queue._store).feeds.remove(self)
        self.cursor = self._dispatch_plan = self._prepare_items = None

    # Checkpoints. `CheckpointedFeed` describes the methods that the checkpointer calls.

    def get_checkpointer(self) -> FeedCheckpointer:
        self.fork_guard.check_process()
        self.check_resumable(is_loading=False)
        return FeedCheckpointer(self.queue._store)

    def check_resumable(self, is_loading: bool) -> None:
        reason = None
        if self._relay is not None:
            reason = "its queue is in another process, or is a ReplayBuffer"
        elif self.cursor is None:
            reason = "it is outside its block"
        elif self.sequencer.error is not None:
            reason = f"it has failed with {self.sequencer.error!r}"
        elif is_loading and self.uses_tasks:
            reason = "it is async, and has started. Pass the state to feed() as state="
        if reason:
            raise FailedPreconditionError(f"{self.display_name} cannot be resumed: {reason}.")
        self.cursor.check_resumable()

    def _get_prefetcher(self) -> "Prefetcher | None":
        plan = self._dispatch_plan
        return None if plan is None else plan.prefetcher

    def _get_source_sequencer(self) -> Sequencer:
        """Return the sequencer of the workers that read the user's source."""
        prefetcher = self._get_prefetcher()
        return self.sequencer if prefetcher is None else prefetcher.sequencer

    def pause(self) -> None:
        self._paused_sequencer = self._get_source_sequencer()
        self._paused_sequencer.pause(self.queue._store)

    def resume(self) -> None:
        self._paused_sequencer.resume()

    def is_drained(self, blocked_read_count: int = 0) -> bool:
        sequencer, prefetcher = self.sequencer, self._get_prefetcher()
        if prefetcher is None or not sequencer.running_count:
            return sequencer.count_busy_workers() <= blocked_read_count
        # When checked in this order, each condition stays true once it is true.
        if not prefetcher.is_drained(blocked_read_count):
            return False
        # One dispatch thread remains busy, because it waits for the prefetcher.
        return sequencer.error is not None or (
            prefetcher.has_waiting_consumer() == sequencer.count_busy_workers() == 1
        )

    def get_source_state(self) -> State:
        self.cursor.has_ended |= self._get_source_sequencer().has_ended()
        plan = self._dispatch_plan
        read_count = self.sequencer.read_count if plan is None else plan.chunker.read_count
        state: State = self.cursor.state_dict(read_count)
        return state

    def reset_workers(self) -> None:
        for thread in self.threads:
            thread.stop()
        join_threads_blocking(self.threads, GRACE_SECONDS)
        self.threads.clear()
        self._reset_sequencer()
        self._bind_sequencer_to_cursor()
