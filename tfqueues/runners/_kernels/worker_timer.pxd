cimport cython
from libc.stdint cimport int64_t

from tfqueues._kernels.waiting.metrics cimport Meter

@cython.final
cdef class FeedMetrics:
    cdef readonly Meter reads  # Time in the source.
    cdef readonly Meter calls  # Time in `fn`.
    cdef readonly Meter cpu    # CPU time of the worker threads.
    cdef public bint calls_fn_locally  # The workers call `fn` in this process.

@cython.final
cdef class WorkerTimer:
    cdef FeedMetrics feed_metrics
    cdef readonly Meter meter           # The meter of the open span, or None.
    cdef readonly double span_started_at          # When that span began.
    cdef readonly unsigned long thread_id  # The identifier of the thread that began that span.
    cdef int64_t item_count
    cdef double first_item_at
    cdef int remaining_skip_count  # Items to leave untimed before the next sample.
    cdef int skipped_count         # Untimed items since the last sample.
    cdef int sample_weight         # The number of items that the current sample represents.
    cdef double cpu_seconds        # The thread's CPU time at `cpu_read_at`, or -1 for a task.
    cdef double cpu_read_at

    cdef void start_item(self) noexcept
    cdef void start_call(self) noexcept
    cdef int finish_item(self, bint succeeded) except? -1
    cdef int bind_thread(self) except? -1
    cdef int flush(self) except? -1
    cdef void begin_span(self, Meter meter, double now) noexcept
    cdef double end_span(self, int weight) noexcept
    cdef int record_cpu_time(self) except? -1
