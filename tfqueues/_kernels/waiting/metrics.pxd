cimport cython
from libc.stdint cimport int64_t

cdef extern from *:
    Py_ssize_t fetch_add "__atomic_fetch_add" (Py_ssize_t* address, Py_ssize_t increment, int memory_order) nogil

cdef extern from "pythread.h":
    unsigned long PyThread_get_thread_ident() nogil

cdef enum:
    BUCKET_COUNT = 64

@cython.final
cdef class Meter:
    cdef readonly str activity
    cdef public str subject
    cdef public bint is_traced
    cdef readonly int64_t count
    cdef readonly double total
    cdef double minimum
    cdef double maximum
    cdef readonly Py_ssize_t open_span_count  # The number of open spans.
    cdef double open_start_sum  # The sum of the start times of the open spans.
    cdef readonly double busy_since  # When the number of open spans last rose from 0.
    cdef double busy_seconds  # Time with at least one span open, before `busy_since`.
    cdef readonly unsigned long thread_id  # The thread that opened the latest span.
    cdef int64_t buckets[BUCKET_COUNT]

    cdef void add(self, double value, int64_t weight) noexcept
    cdef void open_span(self, double start) noexcept
    cdef void close_span(self, double start, double end, long process_id, unsigned long thread_id) noexcept
    cpdef double begin(self) noexcept
    cpdef void end(self, double start, Py_ssize_t element_count=*) noexcept
