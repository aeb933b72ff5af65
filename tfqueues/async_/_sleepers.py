"""Sleepers for asyncio and trio tasks, which any thread can wake through the task's event loop."""

import _thread
import asyncio
import math
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from tfqueues._kernels.waiting.sleeper import LOOP_CLOSED, LOOP_STOPPED, WILL_RUN, Sleeper, get_time

if TYPE_CHECKING:
    import trio

# Ctrl-C just after `__enter__` skips `__exit__`: https://github.com/python/cpython/issues/148874
_INTERRUPT_CAN_SKIP_EXIT = sys.version_info[:2] == (3, 14)


def call_soon_on(loop: Any, callback: Callable[..., object], *args: object) -> bool:
    """Schedule `callback(*args)` on an asyncio loop or a trio token. Any thread may call this.

    Returns False if the loop is known to be closed, or the trio run to have ended.
    """
    if isinstance(loop, asyncio.AbstractEventLoop):
        return _try_schedule(loop.call_soon_threadsafe, callback, *args)
    if _INTERRUPT_CAN_SKIP_EXIT and threading.current_thread() is threading.main_thread():
        # `run_sync_soon` acquires a lock, so it is called on a thread that signals don't interrupt.
        with suppress(RuntimeError):
            _thread.start_new_thread(
                partial(_try_schedule, loop.run_sync_soon, callback, *args), ()
            )
            return True
    return _try_schedule(loop.run_sync_soon, callback, *args)


def _try_schedule(schedule: Callable[..., object], *args: object) -> bool:
    try:
        schedule(*args)
    except RuntimeError:
        return False
    return True


class AsyncioSleeper(Sleeper):
    """Suspends an asyncio task on a future."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._wakeup_future = loop.create_future()

    def wake(self) -> int:
        loop = self.loop
        # Outside a task, the caller may be a signal handler while the loop blocks in its selector.
        if asyncio._get_running_loop() is loop and asyncio.current_task(loop) is not None:
            self.resume_task()
            return WILL_RUN
        if not call_soon_on(loop, self.resume_task):
            return LOOP_CLOSED
        return WILL_RUN if loop.is_running() else LOOP_STOPPED

    def resume_task(self) -> None:
        if not self._wakeup_future.done():
            self._wakeup_future.set_result(None)

    async def sleep(self, deadline: float) -> None:
        """Return after a wake-up, or at `deadline` on the `get_time` clock."""
        timer = None
        if deadline < math.inf:
            # uvloop rounds to the nearest millisecond, so a shorter delay would busy-wait.
            timer = self.loop.call_later(max(deadline - get_time(), 0.001), self.resume_task)
        try:
            await self._wakeup_future
        finally:
            if timer is not None:
                timer.cancel()
        self._wakeup_future = self.loop.create_future()


class TrioSleeper(Sleeper):
    """Suspends a trio task on an event."""

    def __init__(self, token: "trio.lowlevel.TrioToken") -> None:
        import trio  # trio is optional, and is already imported if a trio task is running.

        super().__init__(token)
        self._trio = trio
        self._thread_id = threading.get_ident()
        self._wakeup_event = trio.Event()

    def wake(self) -> int:
        if threading.get_ident() == self._thread_id and self._trio.lowlevel.in_trio_task():
            self.resume_task()
            return WILL_RUN
        return WILL_RUN if call_soon_on(self.loop, self.resume_task) else LOOP_CLOSED

    def resume_task(self) -> None:
        self._wakeup_event.set()

    async def sleep(self, deadline: float) -> None:
        """Return after a wake-up, or at `deadline` on the `get_time` clock."""
        if deadline < math.inf:
            with self._trio.move_on_after(max(deadline - get_time(), 0)):
                await self._wakeup_event.wait()
        else:
            await self._wakeup_event.wait()
        self._wakeup_event = self._trio.Event()


def make_task_sleeper(loop: Any) -> AsyncioSleeper | TrioSleeper:
    """Return a sleeper for a task of `loop`, which is an asyncio loop or a trio token."""
    if isinstance(loop, asyncio.AbstractEventLoop):
        return AsyncioSleeper(loop)
    return TrioSleeper(loop)
