# Exponential back-off for an optimization that may not help, such as a spin.
cdef struct BackoffState:
    int penalty  # The value that `remaining_skips` gets after the next failure.
    int remaining_skips

cdef bint should_attempt(BackoffState* backoff) noexcept nogil
cdef bint record_attempt(BackoffState* backoff, bint succeeded) noexcept nogil

cdef void mark_gil_held() noexcept nogil
cdef void* release_gil() noexcept
cdef bint spin_for_gil(bint* flag) noexcept nogil
cdef void acquire_gil(void* thread_state) noexcept nogil

cdef void* release_gil_if_large(Py_ssize_t nbytes) noexcept
cdef void reacquire_gil(void* thread_state) noexcept
