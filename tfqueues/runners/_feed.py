"""`feed`: run a function over a source on threads or processes, and enqueue the results."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from tfqueues._concurrency.threads import SHORT_GRACE_SECONDS, join_threads_blocking
from tfqueues._specs.state_dict import State
from tfqueues._utils.context_managers import ExitMixin
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources import QueueBase, ReplayBuffer
from tfqueues.runners._executor import GRACE_SECONDS, FeedExecutor, FeedOptions, FeedStatistics

if TYPE_CHECKING:
    from tfqueues.runners._processes.dispatch import ProcessDispatcher


def make_process_dispatcher(
    processes: object, seed: object, many: bool
) -> "ProcessDispatcher | None":
    """Return the dispatcher for these arguments of `feed`, or None if `processes` is False."""
    if processes is False:
        if seed is not None:
            raise InvalidArgumentError(
                f"seed={seed!r} requires worker processes, but processes=False. Worker threads "
                "share the global random generators. Pass processes=True or omit seed."
            )
        return None
    # Imported on demand, because the import is slow and works only on Linux.
    from tfqueues.runners._processes.dispatch import ProcessDispatcher

    return ProcessDispatcher.from_feed_arguments(processes, seed, many)


def get_grace_seconds(error: BaseException | None) -> float:
    """Return how long to wait for the workers of a `with` block that ends with `error`."""
    return GRACE_SECONDS if error is None else SHORT_GRACE_SECONDS


def warn_about_live_workers(thread_names: list[str], error: BaseException | None) -> None:
    if thread_names and error is None:
        warnings.warn(
            f"{', '.join(thread_names)}: still in the source or in fn after {GRACE_SECONDS:g} s. "
            "The thread continues until that call returns, and its result will be dropped.",
            RuntimeWarning,
            stacklevel=4,  # This function, `_exit`, `__exit__`, and then the `with` statement.
        )


class Feed(ExitMixin):
    """The running workers that `feed` returns. Leaving the `with` block stops and joins them."""

    def __init__(self, executor: FeedExecutor, state: Mapping[str, Any] | None = None) -> None:
        self._executor, self._is_joined = executor, False
        executor.start(state)

    def statistics(self) -> FeedStatistics:
        """Return a snapshot of the feed's counters and timings."""
        return self._executor.statistics()

    def state_dict(self) -> State:
        """Return the state of the queue and of all of its feeds.

        The call waits for the items that the workers have started, and includes their results.

        Returns:
            The queue's elements, and each feed's position in its source.

        Raises:
            FailedPreconditionError: A source cannot be resumed, the feed has failed or has left its
                `with` block, or the queue is not a local queue, has failed or was closed early.
        """
        return self._executor.get_checkpointer().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the queue and all of its feeds, and restart their workers.

        Args:
            state: A result of `state_dict`.

        Raises:
            InvalidArgumentError: `state` does not match the queue, its feed count, or a source.
            FailedPreconditionError: As for `state_dict`, or the queue is closed and no feed of it
                has `close=True`.
        """
        self._executor.get_checkpointer().load_state_dict(state)

    def join(self, timeout: float | None = None) -> None:
        """Wait until the entire source has been enqueued.

        Args:
            timeout: Maximum seconds to wait, or None for no limit.

        Raises:
            DeadlineExceededError: The timeout expired. The feed keeps running.
            ProducerError: The source or `fn` raised an exception, which is the `__cause__`.
            CancelledError: The feed was stopped, or its queue was closed, before the source ended.
        """
        executor = self._executor
        executor.fork_guard.check_process()
        executor.sequencer.join(timeout)
        join_threads_blocking(executor.threads, GRACE_SECONDS)
        self._is_joined = True
        if executor.sequencer.error is not None:
            executor.restore_source_items()
        executor.raise_if_incomplete()

    def __del__(self) -> None:
        # Without a `with` block, the queue would otherwise keep the source alive.
        if self._is_joined and not self._executor.fork_guard.is_inherited:
            self._executor.detach()

    def __enter__(self) -> Self:
        self._executor.fork_guard.check_process()
        return self

    def _exit(self, error: BaseException | None) -> None:
        executor = self._executor
        if executor.fork_guard.is_inherited:
            return
        try:
            for seconds in executor.poll_before_stop(error, get_grace_seconds(error)):
                time.sleep(seconds)
        finally:
            executor.stop(error)
        live_thread_names = join_threads_blocking(executor.threads, get_grace_seconds(error))
        executor.restore_source_items()
        warn_about_live_workers(live_thread_names, error)


def feed(
    queue: QueueBase | ReplayBuffer,
    source: Iterable[Any],
    fn: Callable[[Any], Any] | None = None,
    workers: int | Literal["auto"] = 1,
    *,
    ordered: bool = True,
    many: bool = False,
    close: bool = True,
    processes: Any = False,
    seed: int | tuple[int, ...] | None = None,
    state: Mapping[str, Any] | None = None,
) -> Feed:
    """Start workers that enqueue `fn(item)` for each item of `source`.

    If `source` or `fn` raises an exception, the queue is failed after the results of the earlier
    items. The queue is also failed if the `with` block ends before the source does, unless `close`
    is false or the queue is already closed.

    If the feed ends early and `source` reads from a queue, directly or through a generator, the
    items whose results were not enqueued return to that queue, in order. An item that raised an
    exception does not return. With `many`, items return even if some of their rows were enqueued.

    Args:
        queue: The queue or `ReplayBuffer` to fill, or a handle to one in another process.
        source: An iterable, or an object with `__len__` and `__getitem__`. One worker at a time
            reads it.
        fn: Computes an element from an item. With None, the items themselves are enqueued.
        workers: Number of threads or processes that call `fn`. With "auto", threads are added
            while the throughput rises, or there is one process for each CPU core.
        ordered: Whether the results are enqueued in the order of `source`.
        many: Whether each result is a batch of elements, as for `enqueue_many`.
        close: Whether to close the queue when the source ends.
        processes: Where `fn` runs: False for threads, True for new interpreter processes, the name
            of a `multiprocessing` start method, or a `RayWorkers`.
        seed: Seeds the random generators of the worker processes for each item, so that the results
            do not depend on scheduling. It requires `processes`.
        state: A result of `Feed.state_dict` to resume from. The feed must be the queue's only one.

    Returns:
        The running feed, which is a context manager.

    Raises:
        TypeError: `queue` is none of those, `source` is not iterable, or `fn` is not callable.
        InvalidArgumentError: `workers`, `processes`, `seed` or `state` is invalid.
        FailedPreconditionError: `state` was passed, but `source` cannot be resumed or the queue
            has another feed.
    """
    options = FeedOptions(
        fn=fn,
        workers=workers,
        ordered=ordered,
        many=many,
        close=close,
        dispatcher=make_process_dispatcher(processes, seed, many),
        is_user_feed=True,
    )
    return Feed(FeedExecutor(queue, source, options), state)
