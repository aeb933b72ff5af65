"""`AsyncSession`: the async proxy of a `Session`, whose steps run on threads that it owns."""

import weakref
from collections.abc import AsyncIterable, Callable, Iterable
from functools import partial
from typing import Any, Self, cast

import anyio
import anyio.lowlevel

from tfqueues._concurrency.executor import CancellableExecutor
from tfqueues._concurrency.threads import SHORT_GRACE_SECONDS
from tfqueues._utils.context_managers import AsyncExitMixin
from tfqueues.async_._bridges import BlockingIteratorAdapter
from tfqueues.async_._proxy import AsyncResource
from tfqueues.async_._stream import AsyncStream
from tfqueues.async_._threads import join_threads, wait_for_result
from tfqueues.runners._executor import GRACE_SECONDS
from tfqueues.runners._leases import can_lease
from tfqueues.sessions import Device, Session
from tfqueues.sessions._session import SessionStatistics


class _RunThread:
    """The thread for the `run` calls of one session. All proxies of the session share it."""

    def __init__(self) -> None:
        self.executor = CancellableExecutor("session-run", is_serial=True)

    def _cancel(self) -> None:
        """Stop the thread. `Session.close` calls this."""
        self.executor.shutdown()


_run_threads: weakref.WeakKeyDictionary[Session, _RunThread] = weakref.WeakKeyDictionary()


class AsyncSession(AsyncResource[Session], AsyncExitMixin):
    """The async proxy that `wrap` returns for a `Session`. Leaving `async with` closes it."""

    __slots__ = ()

    @property
    def engine(self) -> str:
        """The name of the session's engine."""
        return self.sync.engine

    @property
    def devices(self) -> tuple[Device, ...]:
        """The devices that the session runs on."""
        return self.sync.devices

    def statistics(self) -> SessionStatistics:
        """Return a snapshot of the session's counters."""
        return self.sync.statistics()

    async def run(self, batch: Any, *, keep_on_device: bool | None = None) -> Any:
        """Run the step on one batch, like `Session.run`.

        Calls run in order on one thread. A call that is cancelled before it starts is skipped.

        Args:
            batch: The input of the step.
            keep_on_device: Whether the outputs stay on the device. None uses the session's setting.

        Returns:
            The output of the step.

        Raises:
            FailedPreconditionError: If the session is closed.
        """
        run_step = partial(self.sync.run, batch, keep_on_device=keep_on_device)
        return await self._run_on_thread(run_step)

    async def partial_run_setup(self, fetches: Any, feeds: Any = None) -> Any:
        """Start a partial run of a TensorFlow graph, like `Session.partial_run_setup`.

        Args:
            fetches: All the tensors that `partial_run` will fetch.
            feeds: All the tensors that `partial_run` will feed.

        Returns:
            The handle to pass to `partial_run`.

        Raises:
            FailedPreconditionError: If the session is closed.
        """
        return await self._run_on_thread(partial(self.sync.partial_run_setup, fetches, feeds))

    async def partial_run(self, handle: Any, fetches: Any, feed_dict: Any = None) -> Any:
        """Continue a partial run, like `Session.partial_run`.

        Args:
            handle: The result of `partial_run_setup`.
            fetches: The tensors to fetch in this call.
            feed_dict: Mapping from the tensors that this call feeds to their values.

        Returns:
            The values of `fetches`.

        Raises:
            FailedPreconditionError: If the session is closed.
        """
        return await self._run_on_thread(partial(self.sync.partial_run, handle, fetches, feed_dict))

    def stream(
        self, batches: Iterable[Any] | AsyncIterable[Any], *, state: Any = None
    ) -> AsyncStream:
        """Return an async iterator over the step's result for each batch, like `Session.stream`.

        Args:
            batches: Iterable or async iterable of batches.
            state: A result of the stream's `state_dict` to resume from, or None.

        Returns:
            An async iterator and async context manager with `state_dict` and `aclose` methods. If
            a task is cancelled while it waits for a result, the next wait returns that result.

        Raises:
            TypeError: If `batches` is not iterable.
            FailedPreconditionError: If the session is closed.
        """
        self.sync._get_open_steps()
        # A dataset is both iterable and async iterable. Only its blocking iterator has a state.
        if hasattr(batches, "as_numpy_iterator"):
            batches = cast(Iterable[Any], batches)
        elif isinstance(batches, AsyncIterable):
            iterator = aiter(batches)
            sync_iterator: Any = getattr(iterator, "sync", None)
            is_leasing = can_lease(sync_iterator)
            batches = sync_iterator if is_leasing else BlockingIteratorAdapter(iterator)
        elif not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
            raise TypeError(f"batches must be an iterable or async iterable, got {batches!r}.")
        stream = AsyncStream(self.sync, batches, state)
        self.sync._add_dependent(stream)
        return stream

    async def close(self) -> None:
        """Close the session, and wait briefly for its threads. It also runs in a cancelled task."""
        self.sync._fork_guard.check_process()
        with self.sync._lock:
            dependents = list(self.sync._dependents)
        # anyio's thread pool is not used, because all its threads may be busy.
        executor = CancellableExecutor("session-close", is_serial=True)
        close_future = executor.submit(self.sync.close)
        executor.shutdown()
        with anyio.CancelScope(shield=True):
            await wait_for_result(close_future)
        await join_threads(executor.threads, SHORT_GRACE_SECONDS)
        for dependent in dependents:
            if isinstance(dependent, AsyncStream):
                await dependent._join_thread()
            elif isinstance(dependent, _RunThread):
                await join_threads(dependent.executor.threads, GRACE_SECONDS)

    async def __aenter__(self) -> Self:
        self.sync.__enter__()
        return self

    async def _aexit(self, error: BaseException | None) -> None:
        await self.close()

    async def _run_on_thread(self, fn: Callable[[], Any]) -> Any:
        await anyio.lowlevel.checkpoint_if_cancelled()
        session = self.sync
        session._fork_guard.check_process()
        with session._lock:
            session._get_open_steps()
            if session not in _run_threads:
                _run_threads[session] = _RunThread()
                session._add_dependent(_run_threads[session])
            future = _run_threads[session].executor.submit(fn)
        try:
            return await wait_for_result(future)
        finally:
            future.cancel()
