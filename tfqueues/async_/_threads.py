"""Awaiting blocking code that runs on a `CancellableExecutor`, and joining its threads."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import anyio

from tfqueues._concurrency.executor import CallFuture, CancellableExecutor
from tfqueues._concurrency.threads import (
    SHORT_GRACE_SECONDS,
    ThreadLike,
    iter_backoff_delays,
    join_threads_blocking,
)
from tfqueues._kernels.waiting.primitives import Event
from tfqueues._utils.forks import ForkGuard
from tfqueues.async_._proxy import AsyncResource
from tfqueues.async_._waiting import make_async_method
from tfqueues.errors import CancelledError


class AsyncEvent(AsyncResource[Event]):
    """Async proxy of an `Event`."""

    __slots__ = ()
    wait = make_async_method(Event.wait)


async def wait_for_result(future: CallFuture) -> Any:
    """Return or raise the outcome of `future`. Cancelling the wait does not cancel the call."""
    await AsyncEvent(future.done).wait()
    return future.take_result()


async def run_in_executor(executor: CancellableExecutor, fn: Callable[..., Any], *args: Any) -> Any:
    """Return `fn(*args)`, computed on a thread of `executor`."""
    return await wait_for_result(executor.submit(fn, *args))


async def join_threads(threads: Sequence[ThreadLike], timeout: float) -> list[str]:
    """Wait up to `timeout` seconds, and return the names of the `threads` that are still alive.

    The wait does not block the event loop, and is shielded from cancellation.
    """
    with anyio.CancelScope(shield=True):
        for delay_seconds in iter_backoff_delays(threads, timeout):
            await anyio.sleep(delay_seconds)
    return join_threads_blocking(threads, 0)


class ThreadedAsyncIterator:
    """Base class of the async iterators that drive a blocking iterator on a dedicated thread.

    A call continues on the thread when the awaiting task is cancelled. It remains the pending call
    until a task receives its outcome, so a cancellation loses no element. A subclass implements
    `__anext__`, and lets only one task at a time wait for the pending call.
    """

    def __init__(self, fork_guard: ForkGuard) -> None:
        self._fork_guard = fork_guard
        self._executor: CancellableExecutor | None = None
        self._finalizer: weakref.finalize[..., Any] | None = None
        self._pending_call: CallFuture | None = None

    def __aiter__(self) -> Self:
        return self

    async def aclose(self) -> None:
        """Close the iterator, and wait briefly for its thread to exit."""
        self._fork_guard.check_process()
        self._stop_thread()
        await self._join_thread()

    def _start_thread(
        self,
        thread_name: str,
        close: Callable[[], object],
        *,
        on_stop: Callable[[], object] | None = None,
        closes_at_exit: bool = False,
    ) -> None:
        """Start the thread, which is stopped by `_stop_thread` or when `self` is collected.

        Args:
            thread_name: Name of the thread.
            close: Closes the blocking iterator. It is the thread's last call.
            on_stop: Called by the thread that stops the iterator. It must not block.
            closes_at_exit: Whether to stop the thread when the interpreter exits.

        Neither callback may reference `self`.
        """
        self._executor = CancellableExecutor(thread_name, is_serial=True)
        self._finalizer = weakref.finalize(
            self, _close_and_shut_down, self._executor, self._fork_guard, close, on_stop
        )
        self._finalizer.atexit = closes_at_exit

    @property
    def _is_thread_running(self) -> bool:
        return self._finalizer is not None and self._finalizer.alive

    def _submit_call(self, fn: Callable[..., Any], *args: Any) -> None:
        """Run `fn(*args)` on the thread, as the pending call."""
        assert self._executor is not None
        self._pending_call = self._executor.submit(fn, *args)

    async def _finish_pending_call(self) -> Any:
        """Return or raise the outcome of the pending call, or return None if there is none."""
        if (future := self._pending_call) is None:
            return None
        await AsyncEvent(future.done).wait()
        self._pending_call = None
        return future.take_result()

    def _stop_thread(self) -> None:
        """Stop the thread without waiting for it. Any thread may call this, repeatedly."""
        if self._finalizer is not None:
            self._finalizer()

    async def _join_thread(self) -> None:
        if self._executor is not None:
            await join_threads(self._executor.threads, SHORT_GRACE_SECONDS)


def _close_and_shut_down(
    executor: CancellableExecutor,
    fork_guard: ForkGuard,
    close: Callable[[], object],
    on_stop: Callable[[], object] | None,
) -> None:
    if fork_guard.is_inherited:
        return
    # `close` may wait for workers, so it runs on the thread. Queued calls run after a shutdown.
    with suppress(CancelledError):
        executor.submit(close)
    executor.shutdown()
    if on_stop is not None:
        on_stop()
