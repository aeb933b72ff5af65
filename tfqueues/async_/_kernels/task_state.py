"""The cached state of the current task, and the first steps of every awaited call."""

import sys
from asyncio import AbstractEventLoop, _get_running_loop, current_task
from contextvars import ContextVar
from weakref import ref

import anyio
import cython
from anyio._backends import _asyncio as anyio_backend
from cython.cimports.cpython.contextvars import get_value
from cython.cimports.cpython.pythread import PyThread_get_thread_ident
from cython.cimports.tfqueues._kernels.waiting.resource import NonBlockingTimeout
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues.async_._kernels.task_state import get_thread_state

# A task whose calls never block yields to the event loop at this interval.
TIME_SLICE_SECONDS = cython.declare(cython.double, 0.0005)

NO_TIMEOUT = cython.declare(NonBlockingTimeout, NonBlockingTimeout(None))
_asyncio_backend = cython.declare(object, anyio_backend.backend_class)
_cached_task_state = cython.declare(object, ContextVar("tfqueues.task"))
# The keys are weak references to the asyncio tasks that are, or were, in a cancel scope. The table
# is private to anyio. If a version lacks it, this is None, and anyio is queried for every task.
_scoped_tasks = cython.declare(
    dict, getattr(getattr(anyio_backend, "_task_states", None), "data", None)
)


@cython.cfunc
@cython.exceptval(-1, check=False)
def _is_in_nested_trio_run(loop: object) -> cython.bint:
    """Return whether the caller is a trio task that runs inside the current task of `loop`."""
    in_trio_task = getattr(sys.modules.get("trio.lowlevel"), "in_trio_task", None)
    if in_trio_task is None or not in_trio_task():
        return False
    # anyio reports trio for either nesting. The innermost loop has installed its own hooks.
    return getattr(sys.get_asyncgen_hooks().firstiter, "__self__", None) is not loop


@cython.cclass
class TaskState:
    """The loop and cancellation status of a task. Querying anyio costs more than a dequeue."""

    def __init__(self) -> None:
        self.thread_id = PyThread_get_thread_ident()
        self.loop_hook = get_thread_state().async_gen_firstiter
        self.loop = _get_running_loop()
        task = None if self.loop is None else current_task(self.loop)
        if task is None or _is_in_nested_trio_run(self.loop):
            self.task_info = anyio.get_current_task()
            self.coroutine = self.task_info.coro
            token = anyio.lowlevel.current_token()
            self.loop, self.backend = token.native_token, token.backend_class
        else:
            self.coroutine, self.task_reference = task.get_coro(), ref(task)
            self.backend = _asyncio_backend
        self.is_asyncio = self.task_info is None or isinstance(self.loop, AbstractEventLoop)
        self.start_time_slice()

    @cython.ccall
    def start_time_slice(self) -> object:
        """Record that the task has just yielded to the event loop."""
        self.time_slice_end = get_time() + TIME_SLICE_SECONDS

    @cython.ccall
    @cython.exceptval(-1)
    def has_pending_cancellation(self) -> cython.bint:
        """Return whether the task, which must be the current one, has been cancelled."""
        if (
            self.task_reference is not None
            and _scoped_tasks is not None
            and self.task_reference not in _scoped_tasks
            and not self.task_reference().cancelling()
        ):
            return False
        if self.task_info is None or self.task_info.coro is not self.coroutine:
            self.task_info = self.backend.get_current_task()
        return self.task_info.has_pending_cancellation()

    @cython.cfunc
    @cython.exceptval(-1)
    def is_checkpoint_due(self) -> cython.bint:
        return get_time() > self.time_slice_end or self.has_pending_cancellation()


@cython.ccall
def get_task_state() -> TaskState:
    """Return the state of the current task."""
    state: TaskState = get_value(_cached_task_state)
    # A task inherits its parent's context, but the parent's coroutine isn't running then.
    # It is running if it started a nested event loop, which installs its own hook.
    if (
        state is None
        or state.thread_id != PyThread_get_thread_ident()
        or state.loop_hook != get_thread_state().async_gen_firstiter
        or not getattr(state.coroutine, "cr_running", False)
    ):
        state = TaskState()
        _cached_task_state.set(state)
    return state


def is_checkpoint_due() -> bool:
    """Return whether the current task has used its time slice, or has been cancelled."""
    return get_task_state().is_checkpoint_due()


def start_call(
    method: object, timeout_index: cython.Py_ssize_t, resource: object, args: tuple, kwargs: dict
) -> object:
    """Call `method` on `resource` so that it returns its `Call` instead of sleeping.

    `timeout_index` is the index of `timeout` among the arguments after `self`.
    """
    if not kwargs and len(args) == timeout_index:
        if timeout_index == 0:
            return method(resource, NO_TIMEOUT)
        if timeout_index == 1:
            return method(resource, args[0], NO_TIMEOUT)
    if not kwargs and len(args) == 1 and timeout_index > 1:
        return method(resource, args[0], timeout=NO_TIMEOUT)
    if len(args) > timeout_index:
        arguments: list = list(args)
        arguments[timeout_index] = NonBlockingTimeout(args[timeout_index])
        args = tuple(arguments)
    else:
        kwargs["timeout"] = NonBlockingTimeout(kwargs.get("timeout"))
    return method(resource, *args, **kwargs)
