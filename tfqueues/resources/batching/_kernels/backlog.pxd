cimport cython
from libc.stdint cimport int64_t

from tfqueues._kernels.waiting.metrics cimport Meter
from tfqueues._kernels.waiting.resource cimport Resource
from tfqueues._kernels.waiting.wait_queue cimport WaitQueue
from tfqueues.resources.batching._kernels.formats cimport FormatTable, RequestToken
from tfqueues.resources.batching._kernels.lanes cimport RequestLane

cdef enum Outcome:
    COMPLETED
    FAILED
    TIMED_OUT
    CANCELLED
    REJECTED

cdef enum:
    LATENCY_BUCKET_COUNT = 256

@cython.final
cdef class Backlog(Resource):
    cdef FormatTable formats
    cdef dict lanes
    cdef list active_lanes         # The lanes that may have requests, except `raw_lane`.
    cdef RequestLane last_lane
    cdef RequestLane raw_lane      # The requests that await preprocessing, or None.
    cdef WaitQueue preprocessors
    cdef Py_ssize_t pending_count
    cdef Py_ssize_t pending_work
    cdef Py_ssize_t used_capacity
    cdef Py_ssize_t capacity
    cdef Py_ssize_t max_size
    cdef Py_ssize_t output_count   # The rows that await postprocessing.
    cdef double mean_length        # A moving average, for requests that await preprocessing.
    cdef double max_wait           # In seconds.
    cdef double due_time           # Lower bound on the time of the next batch. 0 means now.
    cdef bint rejects_when_full
    cdef readonly int64_t interrupt_count
    cdef int64_t clock             # The `order` of the next call's first request.

    # The estimates of a `LatencyModel`, which are ignored after `estimate_expiry`.
    cdef public double estimate_expiry
    cdef public double seconds_per_work
    cdef public double overhead_seconds
    cdef public double batch_seconds
    cdef public double busy_until
    cdef public Py_ssize_t max_work

    cdef int64_t submitted_count
    cdef int64_t batch_count
    cdef int64_t batched_count
    cdef int64_t limited_batch_count
    cdef int64_t withdrawn_count
    cdef int64_t outcome_counts[5]
    cdef int64_t latency_counts[LATENCY_BUCKET_COUNT]
    cdef double fill_wait_seconds
    cdef Meter batch_sizes
    cdef Meter queue_times
    cdef Meter response_times

    cdef int prepare_token(self, RequestToken token, object value, object key, object priority) except -1
    cdef RequestLane get_lane(self, RequestToken token)
    cdef int add_to_lane(self, RequestToken token, RequestLane lane) except -1
    cdef int accept(self, RequestToken token, RequestLane lane) except -1
    cdef void end_pending(self, RequestToken token) noexcept
    cdef void finish(self, RequestToken token, Outcome outcome, double now) noexcept
    cdef bint misses_deadline(self, RequestToken token, Py_ssize_t work, double now) noexcept
    cdef double get_due_time(self, RequestLane lane) noexcept
    cdef RequestLane select_lane(self, double now)
    cpdef object submit(
        self, RequestToken token, object value, object key, object priority, object timeout
    )
    cpdef int withdraw(self, RequestToken token) except -1
    cdef int finish_tokens(self, list tokens, Outcome outcome) except -1
