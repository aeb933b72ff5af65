"""The interface through which a call's logic waits, and its implementation for threads.

That logic is written once, as coroutines. With a `ThreadWaiter` they block instead of suspending.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from tfqueues._concurrency.threads import WorkerThread
from tfqueues._kernels.waiting.sleeper import SIGNAL_CHECK_SECONDS, get_thread_sleeper, get_time
from tfqueues.errors import CancelledError
from tfqueues.remote._kernels.multiplexer import RemoteCall


class ReplyWaiter(Protocol):
    """Suspends one caller. `loop` is its event loop, or None for a thread."""

    loop: Any

    async def wait(self, calls: Sequence[RemoteCall], deadline: float, checks_stop: bool) -> None:
        """Return when a message for one of `calls` arrives, at `deadline`, or spuriously.

        A cancelled task raises its cancellation. So does a stopped thread, with `checks_stop`.
        """

    async def wait_shielded(self, call: RemoteCall, deadline: float) -> None:
        """As `wait`, but raise no cancellation."""

    def raise_shielded_cancellation(self) -> None:
        """Raise a cancellation that `wait_shielded` has consumed, if it would not be repeated."""

    def postpone_cancellation(self, error: BaseException) -> bool:
        """If `error` is a cancellation, leave it to the caller's next wait, and return True."""


class ThreadWaiter:
    """A `ReplyWaiter` whose coroutines block the thread."""

    loop = None

    async def wait(self, calls: Sequence[RemoteCall], deadline: float, checks_stop: bool) -> None:
        if checks_stop:
            get_thread_sleeper().raise_if_stopped()
        thread = threading.current_thread()
        # Only these threads can be interrupted. Thousands of others must not all poll.
        is_interruptible = thread is threading.main_thread() or isinstance(thread, WorkerThread)
        max_seconds = SIGNAL_CHECK_SECONDS if is_interruptible else threading.TIMEOUT_MAX / 2
        seconds = min(deadline - get_time(), max_seconds)
        if len(calls) == 1:
            calls[0].wait(seconds)
        else:
            # Ctrl-C could leave the lock of a `threading.Event` held, which would block the leader.
            wakeups: SimpleQueue[None] = SimpleQueue()
            if not any(call.watch(partial(wakeups.put, None), None) for call in calls):
                with suppress(Empty):
                    wakeups.get(timeout=max(seconds, 0))

    async def wait_shielded(self, call: RemoteCall, deadline: float) -> None:
        call.wait(deadline - get_time())

    def raise_shielded_cancellation(self) -> None:
        """A stopped thread stays stopped, so `wait_shielded` consumes nothing."""

    def postpone_cancellation(self, error: BaseException) -> bool:
        return isinstance(error, CancelledError)


THREAD_WAITER = ThreadWaiter()
