"""Fast handoff of the GIL between threads that alternate at a resource.

Waking a sleeping thread takes as long as hundreds of small enqueues, and a thread that finds the
GIL held sleeps a second time. A thread that expects to run within microseconds therefore spins
until another thread reports that it has released the GIL. Each type of spin backs off exponentially
while it fails. This state is only a hint: no result depends on it, so its data races are harmless.
"""

import cython
from cython.cimports.cpython.pystate import PyThreadState
from cython.cimports.cpython.time import PyTime_MonotonicRaw
from cython.cimports.tfqueues._kernels.capi import (
    PyEval_RestoreThread,
    PyEval_SaveThread,
    sched_yield,
)
from cython.cimports.tfqueues._kernels.waiting.gil import BackoffState

SPIN_NANOSECONDS = cython.declare(cython.longlong, 200_000)
MAX_PENALTY = cython.declare(cython.int, 1023)
# A smaller copy keeps the GIL. A larger one releases it, unless reacquiring it has been slow.
MIN_RELEASE_BYTES = cython.declare(cython.Py_ssize_t, 128 << 10)
# A copy of this size takes about one switch interval, so it always releases the GIL.
ALWAYS_RELEASE_BYTES = cython.declare(cython.Py_ssize_t, 32 << 20)
SLOW_REACQUIRE_NANOSECONDS = cython.declare(cython.longlong, 2_000_000)

_is_gil_free = cython.declare(cython.bint, False)
_is_gil_kept = cython.declare(cython.bint, False)
_copy_release_backoff = cython.declare(BackoffState)
_copy_spin_backoff = cython.declare(BackoffState)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def should_attempt(backoff: cython.pointer[BackoffState]) -> cython.bint:
    """Return whether to attempt the optimization now. If not, consume one skip."""
    remaining_skips: cython.int = backoff.remaining_skips
    if remaining_skips > 0:
        backoff.remaining_skips = remaining_skips - 1
    return remaining_skips <= 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def record_attempt(backoff: cython.pointer[BackoffState], succeeded: cython.bint) -> cython.bint:
    """Update `backoff` with the outcome of an attempt, and return `succeeded`."""
    if succeeded:
        backoff.penalty //= 2
    else:
        backoff.remaining_skips = backoff.penalty
        backoff.penalty = min(2 * backoff.penalty + 1, MAX_PENALTY)
    return succeeded


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def mark_gil_held() -> cython.void:
    """Tell spinning threads that the GIL is held."""
    global _is_gil_free
    _is_gil_free = False


@cython.cfunc
@cython.exceptval(check=False)
def release_gil() -> cython.p_void:
    """Release the GIL. The caller must access no Python object until `acquire_gil`."""
    global _is_gil_free
    thread_state: cython.p_void = PyEval_SaveThread()
    _is_gil_free = True
    return thread_state


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def spin_for_gil(flag: cython.pointer[cython.bint]) -> cython.bint:
    """Spin until `flag` (if not NULL) is set and the GIL appears free. Return False on timeout."""
    deadline: cython.longlong = PyTime_MonotonicRaw() + SPIN_NANOSECONDS
    while not (_is_gil_free and (flag == cython.NULL or flag[0])):
        sched_yield()
        if PyTime_MonotonicRaw() > deadline:
            return False
    mark_gil_held()
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def acquire_gil(thread_state: cython.p_void) -> cython.void:
    PyEval_RestoreThread(cython.cast(cython.pointer[PyThreadState], thread_state))
    mark_gil_held()


def set_gil_kept(is_kept: cython.bint) -> None:
    """Set whether copies below `ALWAYS_RELEASE_BYTES` keep the GIL."""
    global _is_gil_kept
    _is_gil_kept = is_kept


@cython.cfunc
@cython.exceptval(check=False)
def release_gil_if_large(nbytes: cython.Py_ssize_t) -> cython.p_void:
    """Release the GIL if a copy of `nbytes` justifies it. Pass the result to `reacquire_gil`."""
    if nbytes >= ALWAYS_RELEASE_BYTES or (
        nbytes >= MIN_RELEASE_BYTES
        and not _is_gil_kept
        and should_attempt(cython.address(_copy_release_backoff))
    ):
        return release_gil()
    return cython.NULL


@cython.cfunc
@cython.exceptval(check=False)
def reacquire_gil(thread_state: cython.p_void) -> cython.void:
    if thread_state == cython.NULL:
        return
    started_at: cython.longlong = PyTime_MonotonicRaw()
    if should_attempt(cython.address(_copy_spin_backoff)):
        record_attempt(cython.address(_copy_spin_backoff), spin_for_gil(cython.NULL))
    acquire_gil(thread_state)
    wait_nanoseconds: cython.longlong = PyTime_MonotonicRaw() - started_at
    record_attempt(
        cython.address(_copy_release_backoff), wait_nanoseconds < SLOW_REACQUIRE_NANOSECONDS
    )
