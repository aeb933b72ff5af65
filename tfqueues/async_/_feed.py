"""The async `feed`. Its workers are tasks if the source or `fn` is async, and otherwise threads."""

import itertools
from collections.abc import (
    AsyncIterable,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
)
from functools import partial
from typing import Any, Literal, Self

import anyio
import anyio.abc
import anyio.lowlevel

from tfqueues._concurrency.executor import CancellableExecutor
from tfqueues._kernels.waiting.resource import Call, NonBlockingTimeout
from tfqueues._specs.state_dict import State
from tfqueues._specs.tree import copy_arrays
from tfqueues._utils.callables import is_async
from tfqueues._utils.context_managers import AsyncExitMixin
from tfqueues.async_._bridges import exit_task_group
from tfqueues.async_._kernels.task_state import is_checkpoint_due
from tfqueues.async_._proxy import AsyncResource
from tfqueues.async_._threads import join_threads, run_in_executor
from tfqueues.async_._waiting import make_async_method, run_checkpoint, wait_for_call
from tfqueues.errors import FailedPreconditionError, OutOfRangeError
from tfqueues.resources import QueueBase, ReplayBuffer
from tfqueues.resources.queues._kernels.queue import QueueReader
from tfqueues.resources.queues._kernels.recording import RecordingIterator
from tfqueues.runners._autotune import TUNING_INTERVAL_SECONDS, WorkerCountTuner
from tfqueues.runners._executor import FeedExecutor, FeedOptions, FeedStatistics
from tfqueues.runners._feed import (
    get_grace_seconds,
    make_process_dispatcher,
    warn_about_live_workers,
)
from tfqueues.runners._kernels.sequencer import Sequencer, Worker
from tfqueues.runners._source import NONBLOCKING_SOURCE_TYPES

_END = object()
_NO_TIMEOUT = NonBlockingTimeout(None)

# Returns the next item of the source, or `_END`, without blocking the event loop.
ItemReader = Callable[[], Awaitable[Any]]


class _AsyncSequencer(AsyncResource[Sequencer]):
    join = make_async_method(Sequencer.join)


class AsyncFeed(AsyncExitMixin):
    """The async context manager that `feed` returns.

    Its workers start when the `async with` block is entered, and are stopped when it is left.
    """

    def __init__(self, executor: FeedExecutor, state: Mapping[str, Any] | None) -> None:
        self._executor, self._initial_state = executor, state
        self._is_entered = False
        self._task_group: anyio.abc.TaskGroup | None = None

    async def join(self, timeout: float | None = None) -> None:
        """Wait until the entire source has been enqueued.

        Args:
            timeout: Maximum seconds to wait, or None for no limit.

        Raises:
            DeadlineExceededError: If `timeout` expires. The feed continues.
            ProducerError: If the source or `fn` raised an exception, which is the `__cause__`.
            CancelledError: If the feed was stopped, or its queue closed, before the source ended.
            FailedPreconditionError: If the `async with` block has not been entered.
        """
        self._check_entered()
        await _AsyncSequencer(self._executor.sequencer).join(timeout)
        if self._executor.sequencer.error is not None:
            self._executor.restore_source_items()
        self._executor.raise_if_incomplete()

    def statistics(self) -> FeedStatistics:
        """Return a snapshot of the feed's counters.

        Raises:
            FailedPreconditionError: If the `async with` block has not been entered.
        """
        self._check_entered()
        return self._executor.statistics()

    async def state_dict(self) -> State:
        """Return the position of the source and the contents of the queue, like `Feed.state_dict`.

        Returns:
            A state. To resume, pass it to `feed` as `state`.

        Raises:
            FailedPreconditionError: If the feed is outside its block, has failed, or has a source
                or queue that cannot be resumed.
        """
        checkpointer = self._executor.get_checkpointer()
        thread_executor = CancellableExecutor("feed-state", is_serial=True)
        try:
            state: State = await run_in_executor(thread_executor, checkpointer.state_dict)
        finally:
            thread_executor.shutdown()
        return state

    def _check_entered(self) -> None:
        self._executor.fork_guard.check_process()
        if not self._is_entered:
            raise FailedPreconditionError(
                "The async feed has not started: enter its `async with` block first."
            )

    async def __aenter__(self) -> Self:
        executor = self._executor
        executor.fork_guard.check_process()
        if self._is_entered:
            raise FailedPreconditionError("A feed can be entered only once.")
        executor.open_source(self._initial_state)
        self._is_entered, self._initial_state = True, None
        if not executor.uses_tasks:
            executor.start_workers()
        elif executor.dispatcher is not None:
            await self._start_dispatch_task(self._make_item_reader())
        else:
            await self._start_worker_tasks(self._make_item_reader())
        return self

    async def _start_worker_tasks(self, read_item: ItemReader) -> None:
        executor = self._executor
        if executor.copies_items:
            read_item = partial(_read_item_copy, read_item)
        executor.start_threads([])
        self._task_group = await anyio.create_task_group().__aenter__()
        self._add_worker_tasks(executor.sequencer.workers, read_item)
        if tuner := executor.start_tuner():
            self._task_group.start_soon(self._tune_worker_count, tuner, read_item)

    def _add_worker_tasks(self, workers: Iterable[Worker], read_item: ItemReader) -> None:
        fn = self._executor.fn
        assert self._task_group is not None
        for worker in workers:
            async_fn = fn if fn is None or is_async(fn) else self._bind_to_new_thread(fn)
            self._task_group.start_soon(_run_worker, worker, read_item, async_fn)

    async def _tune_worker_count(self, tuner: WorkerCountTuner, read_item: ItemReader) -> None:
        while self._executor.sequencer.running_count:
            await anyio.sleep(TUNING_INTERVAL_SECONDS)
            self._add_worker_tasks(tuner.adjust_workers(), read_item)

    async def _start_dispatch_task(self, read_item: ItemReader) -> None:
        """Start the task that passes the items of an async source to the worker processes."""
        prefetcher = self._executor.start_async_dispatch()

        async def pack_item(item: Any) -> Any:
            return prefetcher.pack_item(item)

        self._task_group = await anyio.create_task_group().__aenter__()
        self._task_group.start_soon(_run_worker, prefetcher.worker, read_item, pack_item)

    async def _aexit(self, error: BaseException | None) -> None:
        if self._executor.fork_guard.is_inherited:
            return
        try:
            with anyio.CancelScope(shield=True):
                timeout = get_grace_seconds(error)
                for delay_seconds in self._executor.poll_before_stop(error, timeout):
                    await anyio.sleep(delay_seconds)
        finally:
            await self._stop_workers(error)

    async def _stop_workers(self, error: BaseException | None) -> None:
        executor = self._executor
        executor.stop(error)
        try:
            if self._task_group is not None:
                await exit_task_group(self._task_group, cancel=True)
        finally:
            live_thread_names = await join_threads(executor.threads, get_grace_seconds(error))
            executor.restore_source_items()
            warn_about_live_workers(live_thread_names, error)

    def _bind_to_new_thread(self, fn: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
        """Return a coroutine function that calls `fn` on a thread, which stops with the feed."""
        threads = self._executor.threads
        thread_name = f"feed-{self._executor.queue.name}-{len(threads)}"
        thread_executor = CancellableExecutor(thread_name, is_serial=True)
        threads.extend(thread_executor.threads)
        return partial(run_in_executor, thread_executor, fn)

    def _make_item_reader(self) -> ItemReader:
        cursor = self._executor.cursor
        if cursor.is_async:
            if isinstance(items := self._executor.iterate_source(), RecordingIterator):
                return partial(items.read_async, _END)
            return partial(anext, cursor.iterator, _END)
        if isinstance(cursor.iterator, QueueReader):
            return partial(_read_leased_item, cursor, itertools.count(cursor.start_index))
        iterator = self._executor.iterate_source()
        if not isinstance(cursor.source, NONBLOCKING_SOURCE_TYPES):
            return partial(self._bind_to_new_thread(partial(next, iterator)), _END)

        async def read_item() -> Any:
            return next(iterator, _END)

        return read_item


async def _read_leased_item(cursor: Any, indices: Iterator[int]) -> Any:
    """Return the next item of a local queue, or `_END`. `cursor` keeps the lease on the item."""
    if is_checkpoint_due():
        await run_checkpoint()
    reader, copies_values = cursor.iterator, cursor.leases.registry.copies_values
    try:
        outcome = reader.read_leased(NonBlockingTimeout(reader.timeout), copies_values)
        item, lease = await wait_for_call(outcome) if isinstance(outcome, Call) else outcome
    except OutOfRangeError:
        return _END
    cursor.add_reader_lease(next(indices), lease)
    return item


async def _read_item_copy(read_item: ItemReader) -> Any:
    return copy_arrays(await read_item())


async def _run_worker(
    worker: Worker, read_item: ItemReader, fn: Callable[[Any], Awaitable[Any]] | None
) -> None:
    """Run the loop of one sequencer `worker` in the current task."""
    # `Worker.run` returns a true value if the worker may read the source, and False at the end.
    may_read: object = True
    try:
        while may_read is not False:
            try:
                if is_checkpoint_due():
                    await run_checkpoint()
                while (call := worker.deliver(_NO_TIMEOUT)) is not None:
                    await wait_for_call(call)
                may_read = worker.run(_NO_TIMEOUT)
                if isinstance(may_read, Call):
                    may_read = await wait_for_call(may_read)
                if not may_read:
                    continue
                if (item := await read_item()) is _END:
                    worker.end_feed(None)
                else:
                    worker.finish_source_read()
                    worker.submit(item if fn is None else await fn(item))
            except (GeneratorExit, KeyboardInterrupt):
                raise
            except BaseException as error:
                # Unless this task is cancelled, a cancellation that escapes `fn` is a failure.
                await anyio.lowlevel.checkpoint_if_cancelled()
                worker.end_feed(error)
    finally:
        worker.mark_exited()


def feed(
    queue: QueueBase | ReplayBuffer | AsyncResource[QueueBase | ReplayBuffer],
    source: Iterable[Any] | AsyncIterable[Any],
    fn: Callable[[Any], Any] | None = None,
    workers: int | Literal["auto"] = 1,
    *,
    ordered: bool = True,
    many: bool = False,
    close: bool = True,
    processes: Any = False,
    seed: int | tuple[int, ...] | None = None,
    state: Mapping[str, Any] | None = None,
) -> AsyncFeed:
    """Return an async context manager that enqueues `fn(item)` for each item of `source`.

    This is the async form of `tfqueues.feed`. `source` and `fn` may each be async or blocking.
    Blocking code runs on threads, so that it does not block the event loop.

    Args:
        queue: The destination: a queue, a `ReplayBuffer`, or a handle or async proxy of either.
        source: Iterable or async iterable of items.
        fn: Function or coroutine function that converts an item to an element. With None, the
            items are enqueued unchanged.
        workers: Number of concurrent calls of `fn`, or "auto" to tune the number at run time.
        ordered: Whether elements are enqueued in source order, instead of completion order.
        many: Whether each result is a batch of elements, as for `enqueue_many`.
        close: Whether to close `queue` when the source ends or the block is left.
        processes: True, a multiprocessing start method or a `RayWorkers`, to run `fn` in worker
            processes. `fn` must then be a blocking function.
        seed: Seed of the global random generators in the worker processes, or None.
        state: A result of `AsyncFeed.state_dict` to resume from, or None.

    Returns:
        An `AsyncFeed`, which starts when its `async with` block is entered.

    Raises:
        TypeError: If `queue` is none of those, or `fn` is not callable.
        InvalidArgumentError: If `workers` or `processes` is invalid, or `seed` is passed without
            `processes`.
    """
    options = FeedOptions(
        fn=fn,
        workers=workers,
        ordered=ordered,
        many=many,
        close=close,
        dispatcher=make_process_dispatcher(processes, seed, many),
        is_user_feed=True,
        allows_async=True,
    )
    sync_queue = queue.sync if isinstance(queue, AsyncResource) else queue
    return AsyncFeed(FeedExecutor(sync_queue, source, options), state)
