"""The path of `await batcher(x)` in an asyncio task, which needs no future and no coroutine."""

from asyncio import CancelledError, Future
from types import SimpleNamespace

import cython
from cython.cimports.cpython.contextvars import PyContext_Enter, PyContext_Exit
from cython.cimports.cpython.exc import PyErr_SetObject
from cython.cimports.cpython.object import PyObject, PyTypeObject
from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.libc.math import INFINITY
from cython.cimports.tfqueues._kernels.waiting.resource import (
    NonBlockingTimeout,
    to_timeout_seconds,
)
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues.async_._kernels.request_future import (
    PYGEN_ERROR,
    PYGEN_NEXT,
    PYGEN_RETURN,
    AsyncTypeObject,
    PySendResult,
)
from cython.cimports.tfqueues.async_._kernels.requests import Request
from cython.cimports.tfqueues.async_._kernels.task_state import TaskState, get_task_state
from cython.cimports.tfqueues.resources.batching._kernels.backlog import Backlog

# The argument of a task's callback after a success. asyncio reads its own type's result faster.
DONE_FUTURE = cython.declare(object, Future(loop=SimpleNamespace(get_debug=bool)))
DONE_FUTURE.set_result(None)
NO_TIMEOUT = cython.declare(NonBlockingTimeout, NonBlockingTimeout(None))


@cython.ccall
def try_submit_request(
    backlog: Backlog, value: object, key: object, priority: object, timeout: object
) -> object:
    """Submit `value` without waiting, and return a request that must be awaited immediately.

    Returns None if the task is not an asyncio task, is cancelled, or would have to wait.
    """
    task: TaskState = get_task_state()
    if not task.is_asyncio or task.has_pending_cancellation():
        return None
    request: RequestFuture = RequestFuture.__new__(RequestFuture)
    request.backlog, request.loop = backlog, task.loop
    seconds: cython.double = to_timeout_seconds(timeout)
    if seconds < INFINITY:
        request.deadline = get_time() + seconds
    if backlog.submit(request, value, key, priority, NO_TIMEOUT) is not None:
        return None
    if seconds < INFINITY:
        try:
            request.timer = task.loop.call_later(seconds, request.handle_timeout)
        except BaseException:
            request.withdraw()
            raise
    return request


@cython.cclass
class RequestFuture(Request):
    """A request that an asyncio task awaits directly, at a fraction of the cost of a future.

    It implements the protocol that `asyncio.isfuture` recognizes. A future would schedule another
    callback for its task. `wake_caller` already runs in a callback, so it runs the task directly.
    """

    callback: object
    context: object
    timer: object
    is_done: cython.bint
    cancellation_args: tuple
    _asyncio_future_blocking = cython.declare(cython.bint, visibility="public")

    def __await__(self) -> object:
        return self

    def __next__(self) -> object:
        if self.is_done:
            # `raise StopIteration(result)` would build a traceback. Cython compiles the bare
            # statement to `return NULL`, which keeps the exception that is set.
            result = self.get_response()
            PyErr_SetObject(StopIteration, (result,) if isinstance(result, tuple) else result)
            raise StopIteration
        self._asyncio_future_blocking = True
        return self

    @cython.cfunc
    def mark_done(self) -> object:
        """Cancel the timer, and return the callback that resumes the task."""
        self.is_done = True
        if self.timer is not None:
            self.timer.cancel()
        callback, self.callback, self.timer = self.callback, None, None
        return callback

    @cython.ccall
    def wake_caller(self) -> object:
        # There is no callback if an error ended the task's call before it awaited the request.
        if self.callback is not None:
            callback = self.mark_done()
            PyContext_Enter(self.context)
            try:
                callback(DONE_FUTURE)
            finally:
                PyContext_Exit(self.context)

    def handle_timeout(self) -> None:
        self.withdraw()
        self.wake_caller()

    def cancel(self, msg: object = None) -> bool:
        if self.is_done:
            return False
        self.cancellation_args = () if msg is None else (msg,)
        self.loop.call_soon(self.mark_done(), self, context=self.context)
        self.withdraw()
        return True

    @cython.binding(False)
    def add_done_callback(self, callback: object, *, context: object) -> None:
        self.callback = callback
        self.context = context

    def result(self) -> None:
        if self.cancellation_args is not None:
            raise CancelledError(*self.cancellation_args)

    def done(self) -> bool:
        return self.is_done

    def cancelled(self) -> bool:
        return self.cancellation_args is not None

    @property
    def _loop(self) -> object:
        # asyncio reads this attribute if there is no `get_loop` method, which costs more.
        return self.loop


@cython.cfunc
@cython.exceptval(PYGEN_ERROR, check=False)
def _send_to_future(
    future: object, value: object, result: cython.pointer[cython.pointer[PyObject]]
) -> PySendResult:
    """As `RequestFuture.__next__`, without a `StopIteration`. Python 3.11 prefers this slot."""
    result[0] = cython.NULL
    request = cython.cast(RequestFuture, future)
    is_done: cython.bint = request.is_done
    output = request.get_response() if is_done else next(request)
    Py_INCREF(output)
    result[0] = cython.cast(cython.pointer[PyObject], output)
    return PYGEN_RETURN if is_done else PYGEN_NEXT


cython.cast(cython.pointer[AsyncTypeObject], RequestFuture).tp_as_async.am_send = _send_to_future


@cython.final
@cython.cclass
class ReplyFuture(RequestFuture):
    """The wait for a request whose backlog and response are in another process."""

    def __init__(self, loop: object) -> None:
        self.loop = loop

    @cython.ccall
    def withdraw(self) -> object:
        return None

    @cython.ccall
    def get_response(self) -> object:
        return None


@cython.cclass
class BatcherCore:
    """The base class of `Batcher`, whose call returns a `LazyCoroutine`."""

    _backlog = cython.declare(Backlog, visibility="public")
    # Whether a single request needs neither a check of the Batcher's state nor a key function.
    _skips_checks = cython.declare(cython.bint, visibility="public")

    def __call__(
        self, request: object, *, key: object = None, priority: object = 0, timeout: object = None
    ) -> object:
        call: LazyCoroutine = LazyCoroutine.__new__(LazyCoroutine)
        call.batcher, call.request = self, request
        call.key, call.priority, call.timeout = key, priority, timeout
        return call


def inherit_call_slot(cls: type) -> type:
    """Make `instance(...)` run `BatcherCore.__call__`, although `cls` overrides that method.

    The override is the equivalent `async def`, which `inspect` and subclasses of `cls` still see.
    """
    base_type = cython.cast(cython.pointer[PyTypeObject], BatcherCore)
    cython.cast(cython.pointer[PyTypeObject], cls).tp_call = base_type.tp_call
    return cls


@cython.final
@cython.cclass
class LazyCoroutine:
    """A transparent proxy of the coroutine of `Batcher.__call__`, which it creates on first use.

    A plain `await` submits the request itself instead, if it can.
    """

    batcher: BatcherCore
    request: object
    key: object
    priority: object
    timeout: object
    coroutine: object
    is_awaited: cython.bint
    __weakref__: object

    def __await__(self) -> object:
        if self.coroutine is None and not self.is_awaited and self.batcher._skips_checks:
            self.is_awaited = True
            future = try_submit_request(
                self.batcher._backlog, self.request, self.key, self.priority, self.timeout
            )
            if future is not None:
                return future
            self.is_awaited = False
        return self.get_coroutine().__await__()

    @cython.cfunc
    def get_coroutine(self) -> object:
        if self.coroutine is None:
            self.coroutine = cython.cast(object, self.batcher).__call__(
                self.request, key=self.key, priority=self.priority, timeout=self.timeout
            )
            if self.is_awaited:
                self.coroutine.close()
        return self.coroutine

    def __iter__(self) -> object:
        return self.get_coroutine().__await__()  # For `yield from` in a `types.coroutine`.

    def __getattribute__(self, name: str) -> object:
        return getattr(self.get_coroutine(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.get_coroutine(), name, value)

    def __repr__(self) -> str:
        return repr(self.get_coroutine())

    def __del__(self) -> None:
        if not self.is_awaited and self.batcher is not None:
            self.get_coroutine()  # The coroutine warns if it was never awaited.
