"""Cancellable synchronization primitives: `Event`, `Semaphore` and `sleep`.

Unlike those of `threading` and `time`, they wait through `Call.run`. A wait therefore raises
`CancelledError` when its worker thread is stopped, and the async interface can await it.
"""

import cython
from cython.cimports.libc.math import INFINITY
from cython.cimports.tfqueues._kernels.waiting.resource import Call, Resource, check_process
from cython.cimports.tfqueues._kernels.waiting.sleeper import (
    ThreadSleeper,
    get_thread_sleeper,
    get_time,
)


@cython.cclass
class PermitCounter(Resource):
    """A count of permits that calls wait for. It is the base class of `Event` and `Semaphore`."""

    permit_count: cython.Py_ssize_t
    permits_per_call: cython.Py_ssize_t  # How many permits a successful wait removes: 0 or 1.

    @property
    def _store(self) -> object:
        return self

    def close(self) -> None:
        """Make the current waits, and all later ones, raise `CancelledError`."""
        self.close_immediately(None)

    @cython.cfunc
    def wait_for_permit(self, timeout: object) -> object:
        check_process(self)
        call: PermitCall = PermitCall.__new__(PermitCall)
        call.resource = call.counter = self
        call.wait_queue = self.consumers
        return call.run(timeout)


@cython.final
@cython.cclass
class PermitCall(Call):
    """Waits until its counter has a permit or is closed."""

    counter: PermitCounter
    is_granted: cython.bint

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        return 0 if self.counter.closed or self.counter.permit_count > 0 else INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return self.counter.closed or self.counter.permits_per_call == 0

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        if not self.counter.closed:
            self.counter.permit_count -= self.counter.permits_per_call
            self.is_granted = True
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def withdraw(self) -> cython.void:
        """Return the permit if an exception interrupted the call after its commit."""
        if self.is_granted:
            self.is_granted = False
            self.counter.permit_count += self.counter.permits_per_call
            if type(self.counter) is Event:
                self.counter.permit_count = min(self.counter.permit_count, 1)
        self.leave_wait_queue()

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return "for set()" if type(self.counter) is Event else "for release()"

    @cython.ccall
    def result(self) -> object:
        if not self.is_granted:
            raise self.counter.make_closed_error()


@cython.final
@cython.cclass
class Event(PermitCounter):
    """A flag that calls can wait for.

    With `auto_reset`, each successful `wait` clears the flag, so one `set` releases one waiter.
    """

    def __init__(self, auto_reset: cython.bint = False) -> None:
        Resource.__init__(self, "Event")
        self.permits_per_call = auto_reset

    def set(self) -> None:
        """Set the flag, and wake the waiters."""
        with cython.critical_section(self.lock):
            self.permit_count = 1
            self.notify()
        self.send_wakeups()

    def clear(self) -> None:
        """Clear the flag. A waiter that was woken but has not run yet continues to wait."""
        with cython.critical_section(self.lock):
            self.permit_count = 0

    def is_set(self) -> bool:
        return self.permit_count > 0

    def wait(self, timeout: object = None) -> object:
        """Wait until the flag is set. Raise `DeadlineExceededError` after `timeout` seconds."""
        return self.wait_for_permit(timeout)


@cython.final
@cython.cclass
class Semaphore(PermitCounter):
    """A counting semaphore that starts with `value` permits."""

    def __init__(self, value: cython.Py_ssize_t) -> None:
        Resource.__init__(self, "Semaphore")
        self.permit_count = value
        self.permits_per_call = 1

    @property
    def value(self) -> int:
        """The number of free permits."""
        return self.permit_count

    def acquire(self, timeout: object = None) -> object:
        """Wait for a permit and take it. Raise `DeadlineExceededError` after `timeout` seconds."""
        return self.wait_for_permit(timeout)

    def release(self) -> None:
        """Add a permit."""
        with cython.critical_section(self.lock):
            self.permit_count += 1
            self.notify()
        self.send_wakeups()

    def __enter__(self) -> None:
        self.wait_for_permit(None)

    def __exit__(self, *exception_info: object) -> None:
        self.release()


def sleep(seconds: cython.double) -> None:
    """Sleep for `seconds`, or raise `CancelledError` as soon as the worker thread is stopped."""
    deadline: cython.double = get_time() + seconds
    sleeper: ThreadSleeper = get_thread_sleeper()
    while get_time() < deadline:
        sleeper.sleep(deadline, False)


def call_with_lock(lock: object, function: object, *args: object) -> object:
    """Return `function(*args)`, called while `lock` is held.

    CPython 3.14 can run a signal handler between a `with` statement's acquisition and its block,
    so that Ctrl-C leaves the lock held. Compiled code runs no handler there.
    """
    with lock:
        return function(*args)


def run_blocking(coroutine: object) -> object:
    """Return the result of a coroutine that blocks its thread, and never suspends.

    In a Python function, Ctrl-C could precede the first step, and cause a "never awaited" warning.
    """
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("The coroutine has suspended.")
