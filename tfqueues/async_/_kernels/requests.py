"""The requests of a `Batcher`, and the delivery of each response to its thread or task."""

from asyncio import AbstractEventLoop

import cython
import cython.cimports.numpy as cnp
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.storage.memory import new_array
from cython.cimports.tfqueues._kernels.waiting.gil import (
    BackoffState,
    acquire_gil,
    record_attempt,
    release_gil,
    should_attempt,
    spin_for_gil,
)
from cython.cimports.tfqueues._kernels.waiting.resource import to_timeout_seconds
from cython.cimports.tfqueues._kernels.waiting.sleeper import (
    ThreadSleeper,
    get_thread_sleeper,
    get_time,
)
from cython.cimports.tfqueues.resources.batching._kernels.backlog import COMPLETED, FAILED, Backlog
from cython.cimports.tfqueues.resources.batching._kernels.formats import RequestToken

from tfqueues.errors import AbortedError, DeadlineExceededError

cnp.import_array()


@cython.cclass
class Request(RequestToken):
    """One caller's request. It keeps the first response that it receives."""

    def __init__(self, backlog: Backlog, loop: object, timeout: object) -> None:
        self.backlog = backlog
        self.loop = loop
        self.deadline = to_timeout_seconds(timeout)
        if timeout is not None:
            self.deadline += get_time()

    @cython.ccall
    def submit(self, value: object, key: object, priority: object, timeout: object) -> object:
        """Add the request to the backlog. The result is that of `Backlog.submit`."""
        return self.backlog.submit(self, value, key, priority, timeout)

    def submit_and_wait(
        self, value: object, key: object, priority: object, timeout: object
    ) -> object:
        """Submit `value`, and block the calling thread until the response arrives."""
        sleeper: ThreadSleeper = get_thread_sleeper()
        self.wake = cython.cast(object, sleeper).wake
        try:
            self.submit(value, key, priority, timeout)
            while not self.has_response and get_time() < self.deadline:
                sleeper.sleep(self.deadline, False)
            return self.get_response()
        except BaseException:
            self.withdraw()
            raise

    def is_completed(self) -> bool:
        with cython.critical_section(self):
            return self.has_response

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def set_response(self, value: object, error: object, traceback: object) -> cython.bint:
        """Store the response and return True, unless there is an earlier one."""
        with cython.critical_section(self):
            if self.has_response:
                return False
            self.value, self.error, self.traceback = value, error, traceback
            self.has_response = True
        return True

    @cython.ccall
    def wake_caller(self) -> object:
        """Wake the caller. If the caller is a task, this method runs on its event loop."""
        wake, self.wake = self.wake, None
        return None if wake is None else wake()

    @cython.ccall
    def withdraw(self) -> object:
        """Remove the request from the backlog, unless its batch has started."""
        self.wake = None
        self.backlog.withdraw(self)

    @cython.ccall
    def get_response(self) -> object:
        """Return or raise the response, or raise `DeadlineExceededError` if there is none."""
        if not self.has_response:
            self.withdraw()
            raise DeadlineExceededError(
                f"{self.backlog.display_name}: timed out waiting for the response."
            )
        if self.error is not None:
            # Several callers may raise one exception, whose traceback would otherwise grow.
            raise self.error.with_traceback(self.traceback)
        if type(self.value) is SharedOutput:
            return _copy_row(cython.cast(SharedOutput, self.value).array, self.row_index)
        return self.value


@cython.final
@cython.cclass
class SharedOutput:
    """A private copy of a small, numeric output, from which each caller copies its own row.

    A row that one thread both allocates and frees costs much less.
    """

    array: cnp.ndarray

    def __init__(self, array: cnp.ndarray) -> None:
        self.array = cnp.PyArray_NewCopy(array, cnp.NPY_CORDER)


@cython.final
@cython.cclass
class RequestList(Request):
    """A call with several items, each of which is a `Request` in the backlog."""

    items: list
    remaining_count: cython.Py_ssize_t
    returns_exceptions: cython.bint

    def __init__(
        self, backlog: Backlog, loop: object, timeout: object, returns_exceptions: object
    ) -> None:
        Request.__init__(self, backlog, loop, timeout)
        self.items, self.returns_exceptions = [], returns_exceptions

    @cython.ccall
    def submit(self, value: object, key: object, priority: object, timeout: object) -> object:
        """Add the list `value` to the backlog. `key` is the list of the items' keys."""
        self.remaining_count = len(value)
        if not value:
            self.set_response([], None, None)
            return None
        for _ in range(self.remaining_count):
            item: Request = Request.__new__(Request)
            item.backlog, item.deadline, item.parent = self.backlog, self.deadline, self
            self.items.append(item)
        return self.backlog.submit_many(self.items, value, key, priority, timeout)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def complete_item(self, item: Request) -> cython.bint:
        """Account for the response of `item`, and return whether the list now has a response."""
        if item.error is not None and not self.returns_exceptions:
            self.set_response(None, item.error, item.traceback)
            self.withdraw_items()
            return True
        with cython.critical_section(self):
            self.remaining_count -= 1
            is_last: cython.bint = self.remaining_count == 0
        if is_last:
            items, self.items = self.items, []
            results: list = []
            for item in items:
                results.append(item.value if item.error is None else item.error)
            if results:  # Otherwise, the caller has withdrawn the list.
                self.set_response(results, None, None)
        return is_last

    @cython.cfunc
    def withdraw_items(self) -> object:
        items, self.items = self.items, []
        for item in items:
            self.backlog.withdraw(item)

    @cython.ccall
    def withdraw(self) -> object:
        self.wake = None
        self.withdraw_items()


def wait_blocking(call: object) -> object:
    """Block the calling thread until `call`, which has the interface of a `Call`, finishes."""
    sleeper: ThreadSleeper = get_thread_sleeper()
    try:
        while not call.attempt(sleeper):
            sleeper.sleep(call.wake_at, False)
        return call.result()
    except BaseException as error:
        call.abandon(error)
        raise


@cython.final
@cython.cclass
class ResponseDispatcher:
    """Completes requests, with one wake-up for each event loop however many tasks it has."""

    # Schedules a callback on an event loop, and returns False if the loop is closed.
    schedule: object
    # The requests to wake on each loop that has a scheduled `run_wakeups` callback, or spins.
    requests_by_loop: dict
    has_new_responses: cython.bint
    spin_backoff: BackoffState

    def __init__(self, schedule: object) -> None:
        self.schedule = schedule
        self.requests_by_loop = {}

    def complete_requests(self, requests: list, values: object, error: object) -> None:
        """Complete each request with its item of `values`, or all `requests` with `error`.

        `values` is a list or a `SharedOutput`. An item that is an exception is raised to its
        caller. A completed request is woken again, because `MemoryError` may have ended an earlier
        call.
        """
        if not requests:
            return
        request: Request = requests[0]
        backlog: Backlog = request.backlog
        is_shared: cython.bint = type(values) is SharedOutput
        if error is None and not is_shared:
            for index in range(len(requests)):
                if isinstance(values[index], BaseException):
                    self.complete_requests([requests[index]], None, values[index])
        backlog.finish_tokens(requests, COMPLETED if error is None else FAILED)
        if error is not None and (
            not isinstance(error, Exception) or isinstance(error, StopIteration)
        ):
            # In a caller, this exception would look like that task's own cancellation or exit.
            cause = error
            error = AbortedError(f"{backlog.display_name}: the request failed with {cause!r}.")
            error.__cause__ = cause
        traceback = None if error is None else error.__traceback__
        loop_groups: dict = {}
        group: list = None
        loop = None
        for index in range(len(requests)):
            request = requests[index]
            if not is_shared:
                value = values[index] if error is None else None
            elif request.parent is None:
                value, request.row_index = values, index
            else:
                value = _copy_row(cython.cast(SharedOutput, values).array, index)
            is_new: cython.bint = request.set_response(value, error, traceback)
            if request.parent is not None:
                parent = cython.cast(RequestList, request.parent)
                if not (parent.complete_item(request) if is_new else parent.has_response):
                    continue
                request = parent
            if group is None or request.loop is not loop:
                loop = request.loop
                group = loop_groups.setdefault(loop, [])
            group.append(request)
        self.has_new_responses = True
        for loop, group in loop_groups.items():
            if loop is None:
                _wake_callers(group)
            else:
                self.schedule_wakeups(loop, group)

    @cython.cfunc
    def schedule_wakeups(self, loop: object, requests: list) -> object:
        with cython.critical_section(self):
            scheduled_requests: list = self.requests_by_loop.setdefault(loop, requests)
            if scheduled_requests is not requests:
                scheduled_requests.extend(requests)
        if scheduled_requests is requests:
            self.schedule_callback(loop, False)

    @cython.cfunc
    def schedule_callback(self, loop: object, is_running_asyncio: cython.bint) -> object:
        is_scheduled: cython.bint = False
        try:
            if is_running_asyncio:  # This avoids three system calls.
                is_scheduled = loop.call_soon(self.run_wakeups, loop) is not None
            else:
                is_scheduled = self.schedule(loop, self.run_wakeups, loop)
        finally:
            if not is_scheduled:
                self.requests_by_loop.pop(loop, None)

    def run_wakeups(self, loop: object) -> None:
        with cython.critical_section(self):
            requests: list = self.requests_by_loop.pop(loop)
        backlog: Backlog = cython.cast(Request, requests[0]).backlog
        try:
            _wake_callers(requests)
        finally:
            if requests:  # A task that is resumed here can raise KeyboardInterrupt or SystemExit.
                self.schedule_wakeups(loop, requests[::-1])
        if backlog.due_time == 0 and should_attempt(cython.address(self.spin_backoff)):
            self.yield_to_worker(loop, [])

    @cython.cfunc
    def yield_to_worker(self, loop: object, requests: list) -> object:
        """Spin briefly without the GIL, while a worker adds the due batches to `requests`.

        Otherwise, the GIL would change threads at each system call of the loop and of the worker.
        """
        with cython.critical_section(self):
            if self.requests_by_loop.setdefault(loop, requests) is not requests:
                return
        self.has_new_responses = False
        flag: cython.pointer[cython.bint] = cython.address(self.has_new_responses)
        thread_state: cython.p_void = release_gil()
        if not spin_for_gil(flag) and flag[0]:
            spin_for_gil(flag)
        record_attempt(cython.address(self.spin_backoff), flag[0])
        acquire_gil(thread_state)
        with cython.critical_section(self):
            if not requests:
                del self.requests_by_loop[loop]
                return
        self.schedule_callback(loop, isinstance(loop, AbstractEventLoop))


@cython.cfunc
def _wake_callers(requests: list) -> object:
    """Wake the callers in order. After an exception, `requests` has the rest, in reverse."""
    requests.reverse()
    while requests:
        cython.cast(Request, requests.pop()).wake_caller()


def copy_rows(array: cnp.ndarray) -> list:
    """Return a copy of each row of an array that holds no objects."""
    rank: cython.int = cnp.PyArray_NDIM(array)
    if rank == 1 and not array.dtype.names:
        return list(array)
    rows: list = []
    if rank == 1 or not cnp.PyArray_IS_C_CONTIGUOUS(array):
        for item in array:
            rows.append(item.copy())
        return rows
    for index in range(cnp.PyArray_DIM(array, 0)):
        rows.append(_copy_row(array, index))
    return rows


@cython.cfunc
def _copy_row(array: cnp.ndarray, index: cython.Py_ssize_t) -> object:
    """Return a copy of a row of a C-ordered array. The array has no objects or scalar records."""
    rank: cython.int = cnp.PyArray_NDIM(array)
    if rank == 1:
        return cython.cast(object, array)[index]
    row: cnp.ndarray = new_array(array.descr, rank - 1, cnp.PyArray_DIMS(array) + 1)
    nbytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(row)
    memcpy(cnp.PyArray_DATA(row), cnp.PyArray_BYTES(array) + index * nbytes, nbytes)
    return row
