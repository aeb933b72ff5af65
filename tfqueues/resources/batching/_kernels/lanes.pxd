cimport cython

from tfqueues.resources.batching._kernels.formats cimport RequestFormat, RequestToken

@cython.final
cdef class RequestHeap:
    cdef list items  # The unused slots hold None, so that a removal never reallocates.
    cdef Py_ssize_t start  # The slot of the first request. It is 0 unless `is_sorted`.
    cdef Py_ssize_t count
    cdef bint is_sorted

    cdef RequestToken get_token(self, Py_ssize_t index)
    cdef int push(self, RequestToken token) except -1
    cdef void remove(self, RequestToken token) noexcept
    cdef void compact(self) noexcept
    cdef void sift(self, RequestToken token, Py_ssize_t index) noexcept

@cython.final
cdef class RequestLane:
    cdef object key
    cdef RequestFormat format  # None for the lane of the requests that await preprocessing.
    cdef Py_ssize_t bucket_index
    cdef list heaps            # A `RequestHeap` for each length class.
    cdef RequestToken head     # The most urgent request, or None.
    cdef Py_ssize_t count
    cdef Py_ssize_t work       # The sum of `get_work` over the requests.
    cdef Py_ssize_t max_length # An upper bound on the length of the longest request.
    cdef double oldest_time    # A lower bound on the submission time of the oldest request.
    cdef bint is_active        # The lane is in `Backlog.active_lanes`.

    cdef Py_ssize_t get_length_class(self, RequestToken token) noexcept
    cdef int reserve_heap(self, RequestToken token) except -1
    cdef int add(self, RequestToken token) except -1
    cdef void remove(self, RequestToken token) noexcept
    cdef void update_head(self) noexcept
    cdef void update_bounds(self) noexcept
    cdef bint is_full(self) noexcept
    cdef Py_ssize_t count_work_before(self, RequestToken token) noexcept
    cdef int list_tokens(self, list tokens) except -1
    cdef RequestToken find_neighbor(self, Py_ssize_t length_class, int step)
    cdef int pop_batch(
        self, list tokens, list expired, Py_ssize_t max_count, Py_ssize_t max_work, double expiry
    ) except -1

cdef inline bint precedes(RequestToken first, RequestToken second) noexcept:
    if first.priority != second.priority:
        return first.priority < second.priority
    if first.order != second.order:
        return first.order < second.order
    return first.serial < second.serial

# The unit of a request's cost is a token, or the request itself if it has no length.
cdef inline Py_ssize_t get_work(RequestToken token) noexcept:
    return token.size if token.size else 1
