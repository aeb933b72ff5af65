"""Sleepers, which suspend and wake a blocked call, and the monotonic clock of their deadlines."""

import threading

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.cpython.pythread import (
    NOWAIT_LOCK,
    PY_LOCK_ACQUIRED,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
)
from cython.cimports.cpython.time import PyTime_MonotonicRaw
from cython.cimports.tfqueues._kernels.capi import PyThread_acquire_lock_timed
from cython.cimports.tfqueues._kernels.waiting.gil import (
    BackoffState,
    acquire_gil,
    mark_gil_held,
    record_attempt,
    release_gil,
    should_attempt,
    spin_for_gil,
)

from tfqueues.errors import CancelledError

# Results of `Sleeper.wake`.
WILL_RUN = 0
LOOP_STOPPED = 1
LOOP_CLOSED = 2

# Bounds the main thread's sleep, because a signal that arrives on another thread, or just before
# the sleep, does not interrupt it.
SIGNAL_CHECK_SECONDS = 0.05
# Bounds the other threads' sleep. It is below the maximum lock timeout of every platform.
MAX_SLEEP_SECONDS = 86400.0

_thread_local = threading.local()


@cython.ccall
@cython.exceptval(check=False)
def get_time() -> cython.double:
    """Return the value of `time.monotonic()`, without a Python call."""
    return PyTime_MonotonicRaw() * 1e-9


@cython.cclass
class Sleeper:
    """A thread or task that any thread can wake. `loop` is its event loop, or None for a thread."""

    def __init__(self, loop: object) -> None:
        self.loop = loop

    @cython.cfunc
    @cython.exceptval(-1)
    def request_wakeup(self) -> cython.int:
        """Set `is_wakeup_requested`, and call `wake` unless the sleeper is spinning."""
        mark_gil_held()
        with cython.critical_section(self):
            self.is_wakeup_requested = True
            is_spinning: cython.bint = self.is_spinning
        return 0 if is_spinning else self.wake()

    @cython.ccall
    @cython.exceptval(-1)
    def wake(self) -> cython.int:
        """End the current or next sleep. Return `WILL_RUN`, `LOOP_STOPPED` or `LOOP_CLOSED`."""
        raise NotImplementedError

    def spin(self) -> bool:
        """Spin briefly, and return whether a wake-up arrived, so the task need not suspend."""
        backoff: cython.pointer[BackoffState] = cython.address(
            get_thread_sleeper().wakeup_spin_backoff
        )
        if self.is_wakeup_requested or not should_attempt(backoff):
            return False
        with cython.critical_section(self):
            self.is_spinning = True
        flag: cython.pointer[cython.bint] = cython.address(self.is_wakeup_requested)
        thread_state: cython.p_void = release_gil()
        record_attempt(backoff, spin_for_gil(flag))
        acquire_gil(thread_state)
        with cython.critical_section(self):
            self.is_spinning = False
            return self.is_wakeup_requested


@cython.final
@cython.cclass
class ThreadSleeper(Sleeper):
    """The sleeper of one thread. It sleeps by acquiring `wakeup_lock`, which `wake` releases."""

    def __init__(self) -> None:
        self.wakeup_lock = PyThread_allocate_lock()
        if self.wakeup_lock == cython.NULL:
            raise MemoryError
        PyThread_acquire_lock(self.wakeup_lock, NOWAIT_LOCK)
        self.max_sleep_seconds = MAX_SLEEP_SECONDS

    def __dealloc__(self) -> None:
        if self.wakeup_lock != cython.NULL:
            self.wake()  # A lock must not be freed while held.
            PyThread_free_lock(self.wakeup_lock)

    def bind_to_thread(self) -> None:
        """Make this the sleeper of the calling thread."""
        _thread_local.sleeper = self
        if threading.get_ident() == threading.main_thread().ident:
            self.max_sleep_seconds = SIGNAL_CHECK_SECONDS

    def stop(self) -> None:
        """Make the thread's current wait, and all later waits, raise `CancelledError`."""
        self.is_stopped = True
        self.wake()

    def raise_if_stopped(self) -> None:
        """Raise `CancelledError` if `stop` was called. Code that blocks elsewhere polls this."""
        if self.is_stopped:
            raise CancelledError("The call was cancelled, because its worker was stopped.")

    @cython.ccall
    @cython.exceptval(-1)
    def wake(self) -> cython.int:
        with cython.critical_section(self):
            if not self.is_signaled:
                self.is_signaled = True
                PyThread_release_lock(self.wakeup_lock)
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def sleep(self, deadline: cython.double, is_first_waiter: cython.bint) -> cython.int:
        """Sleep until a wake-up or `deadline`. Spurious returns are possible."""
        if not self.is_stopped:
            wakeup_backoff: cython.pointer[BackoffState] = cython.address(self.wakeup_spin_backoff)
            gil_backoff: cython.pointer[BackoffState] = cython.address(self.gil_spin_backoff)
            flag: cython.pointer[cython.bint] = cython.address(self.is_signaled)
            thread_state: cython.p_void = release_gil()
            spin_succeeded: cython.bint = (
                is_first_waiter
                and should_attempt(wakeup_backoff)
                and record_attempt(wakeup_backoff, spin_for_gil(flag))
            )
            seconds: cython.double = max(0.0, min(deadline - get_time(), self.max_sleep_seconds))
            status: cython.int = PyThread_acquire_lock_timed(
                self.wakeup_lock, cython.cast(cython.longlong, seconds * 1e6) + 1, 1
            )
            if status == PY_LOCK_ACQUIRED and not spin_succeeded and should_attempt(gil_backoff):
                record_attempt(gil_backoff, spin_for_gil(cython.NULL))
            acquire_gil(thread_state)
            if status == PY_LOCK_ACQUIRED:
                with cython.critical_section(self):
                    self.is_signaled = False
        if self.is_stopped:
            self.raise_if_stopped()
        return PyErr_CheckSignals()


@cython.ccall
def get_thread_sleeper() -> ThreadSleeper:
    """Return the sleeper of the calling thread, creating it on first use."""
    sleeper = getattr(_thread_local, "sleeper", None)
    if sleeper is None:
        sleeper = ThreadSleeper()
        sleeper.bind_to_thread()
    return sleeper
