from tfqueues._kernels.waiting.gil cimport BackoffState

cdef class Sleeper:
    cdef readonly object loop
    cdef public long process_id  # The caller's process ID if the call is remote, else 0.
    cdef bint is_wakeup_requested  # Cleared when an attempt of its call begins.
    cdef bint is_spinning  # The sleeper polls `is_wakeup_requested`, so it needs no `wake`.

    cdef int request_wakeup(self) except? -1
    cpdef int wake(self) except? -1

cdef class ThreadSleeper(Sleeper):
    cdef void* wakeup_lock
    cdef bint is_signaled
    cdef bint is_stopped
    cdef double max_sleep_seconds
    cdef BackoffState wakeup_spin_backoff
    cdef BackoffState gil_spin_backoff

    cpdef int wake(self) except? -1
    cdef int sleep(self, double deadline, bint is_first_waiter) except? -1

cpdef double get_time() noexcept
cpdef ThreadSleeper get_thread_sleeper()
