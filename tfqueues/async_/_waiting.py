"""The async wait loop for a `Call`, and the conversion of blocking methods to coroutine methods."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from tfqueues._kernels.waiting.resource import Call
from tfqueues._utils.callables import find_timeout_parameter
from tfqueues.async_._kernels.task_state import get_task_state, is_checkpoint_due, start_call
from tfqueues.async_._sleepers import make_task_sleeper

Parameters = ParamSpec("Parameters")
ResultT = TypeVar("ResultT")


async def run_checkpoint() -> None:
    """Yield to the event loop, raise any pending cancellation, and start a new time slice."""
    task_state = get_task_state()
    await task_state.backend.checkpoint()
    task_state.start_time_slice()


async def wait_for_call(call: Call) -> Any:
    """Return the result of a `call` that could not complete immediately.

    No checkpoint follows the commit, so a cancellation cannot discard the result.
    """
    try:
        task_state = get_task_state()
        sleeper = make_task_sleeper(task_state.loop)
        while not call.attempt(sleeper):
            if is_checkpoint_due() or not sleeper.spin():
                await sleeper.sleep(call.wake_at)
                task_state.start_time_slice()
        return call.result()
    except BaseException as error:
        call.abandon(error)
        raise


def make_async_method(
    method: Callable[Concatenate[Any, Parameters], ResultT], *, is_cleanup: bool = False
) -> Callable[Concatenate[Any, Parameters], Coroutine[Any, Any, ResultT]]:
    """Convert a resource's `method` to a coroutine method of an `AsyncResource`.

    With `is_cleanup`, the coroutine has no initial checkpoint, so it also runs in a cancelled task.
    """
    timeout_parameter = find_timeout_parameter(method)
    timeout_index, is_opt_in = timeout_parameter or (0, False)

    @functools.wraps(method, assigned=("__name__", "__doc__"), updated=())
    async def call_method(self: Any, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        if not is_cleanup and is_checkpoint_due():
            await run_checkpoint()
        if timeout_parameter is None or (
            is_opt_in and not timeout_parameter.is_passed(args, kwargs)
        ):
            return method(self.sync, *args, **kwargs)
        outcome = start_call(method, timeout_index, self.sync, args, kwargs)
        return await wait_for_call(outcome) if isinstance(outcome, Call) else outcome

    return call_method
