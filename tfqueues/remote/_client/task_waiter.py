"""`TaskWaiter`: the `ReplyWaiter` of an asyncio or trio task."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from tfqueues.async_._kernels.task_state import get_task_state, is_checkpoint_due
from tfqueues.async_._sleepers import make_task_sleeper
from tfqueues.async_._waiting import run_checkpoint
from tfqueues.remote._kernels.multiplexer import RemoteCall

# asyncio tasks whose cancellation arrived after a call had committed, and is yet to be delivered.
_tasks_with_postponed_cancellation: WeakSet[asyncio.Task[Any]] = WeakSet()


class TaskWaiter:
    """Suspends the task that creates it."""

    _shielded_cancellation: asyncio.CancelledError | None = None

    def __init__(self) -> None:
        self._task_state = get_task_state()
        self.loop = self._task_state.loop

    async def wait(self, calls: Sequence[RemoteCall], deadline: float, checks_stop: bool) -> None:
        if len(calls) == 1 and not is_checkpoint_due() and calls[0].spin():
            return
        sleeper = make_task_sleeper(self.loop)
        if not any(call.watch(sleeper.resume_task, self.loop) for call in calls):
            await sleeper.sleep(deadline)
            self._task_state.start_time_slice()

    async def wait_shielded(self, call: RemoteCall, deadline: float) -> None:
        try:
            with self._task_state.backend.create_cancel_scope(shield=True):
                await self.wait([call], deadline, False)
        except asyncio.CancelledError as error:  # A shield does not protect against `Task.cancel`.
            self._shielded_cancellation = error

    def raise_shielded_cancellation(self) -> None:
        if self._shielded_cancellation is not None:
            raise self._shielded_cancellation

    def postpone_cancellation(self, error: BaseException) -> bool:
        if self._shielded_cancellation is not None:
            _postpone_asyncio_cancellation(self._shielded_cancellation)
            self._shielded_cancellation = None
            return isinstance(error, asyncio.CancelledError)
        backend = self._task_state.backend
        if not isinstance(error, backend.cancelled_exception_class()):
            return False
        # A cancelled scope repeats its cancellation, which has a message. `Task.cancel` does not.
        is_from_scope = error.args and backend.current_effective_deadline() == -math.inf
        if isinstance(error, asyncio.CancelledError) and not is_from_scope:
            _postpone_asyncio_cancellation(error)
        return True


def _postpone_asyncio_cancellation(cancellation: asyncio.CancelledError) -> None:
    """Deliver `cancellation` to the current task after the task has received its result."""
    task = asyncio.current_task()
    assert task is not None
    cancel_request_count = task.cancelling()

    def deliver_cancellation() -> None:
        _tasks_with_postponed_cancellation.discard(task)
        # An `asyncio.timeout` whose block has ended has withdrawn its request.
        if task.cancelling() >= cancel_request_count:
            task.uncancel()
            task.cancel(*cancellation.args)

    _tasks_with_postponed_cancellation.add(task)
    task.get_loop().call_soon(deliver_cancellation)


def needs_checkpoint() -> bool:
    """Return whether the task has used its time slice or has been cancelled."""
    if _tasks_with_postponed_cancellation and asyncio._get_running_loop():
        return asyncio.current_task() in _tasks_with_postponed_cancellation or is_checkpoint_due()
    return is_checkpoint_due()


async def run_checkpoint_if_due() -> None:
    if needs_checkpoint():
        await run_checkpoint()
