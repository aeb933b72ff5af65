"""Waiting for the response to a `Batcher` request, in a task or as a non-blocking call."""

from typing import Any

import anyio
import anyio.lowlevel

from tfqueues._kernels.waiting.resource import NonBlockingTimeout
from tfqueues._kernels.waiting.sleeper import Sleeper, get_time
from tfqueues.async_._kernels.requests import Request
from tfqueues.async_._kernels.task_state import get_task_state
from tfqueues.async_._waiting import wait_for_call


async def submit_and_wait(
    request: Request, value: Any, key: Any, priority: int, timeout: float | None
) -> Any:
    """Return the response to `request`, in a task of any event loop."""
    if get_task_state().has_pending_cancellation():
        await anyio.lowlevel.checkpoint()
    try:
        if submit_call := request.submit(value, key, priority, NonBlockingTimeout(timeout)):
            await wait_for_call(submit_call)
        completed_event = anyio.Event()
        request.wake = completed_event.set
        if request.is_completed():
            await anyio.lowlevel.cancel_shielded_checkpoint()
        elif timeout is None:
            await completed_event.wait()
        else:
            with anyio.move_on_after(request.deadline - get_time()):
                await completed_event.wait()
        return request.get_response()
    except BaseException:
        request.withdraw()
        raise


class BatcherCall:
    """Waits for capacity in the backlog and then for the response, without ever sleeping."""

    def __init__(self, request: Request, value: Any, key: Any, priority: int, timeout: Any) -> None:
        self._request = request
        try:
            # None once the backlog has accepted the request.
            self._submit_call = request.submit(value, key, priority, NonBlockingTimeout(timeout))
        except BaseException:
            request.withdraw()
            raise
        self.wake_at = self._request.deadline

    def attempt(self, sleeper: Sleeper) -> bool:
        """Return whether `result` is available. If not, `sleeper` is woken when it may be."""
        self._request.wake = sleeper.wake
        if self._submit_call is not None:
            if not self._submit_call.attempt(sleeper):
                self.wake_at = self._submit_call.wake_at
                return False
            self._submit_call.result()
            self._submit_call, self.wake_at = None, self._request.deadline
        return self._request.is_completed() or get_time() >= self.wake_at

    def result(self) -> Any:
        return self._request.get_response()

    def abandon(self, error: BaseException) -> None:
        if self._submit_call is not None:
            self._submit_call.abandon(error)
        self._request.withdraw()
