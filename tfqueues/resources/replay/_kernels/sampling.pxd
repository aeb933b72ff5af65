cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from tfqueues._kernels.storage.memory cimport new_array
from tfqueues._kernels.storage.structs cimport Record
from tfqueues._kernels.waiting.resource cimport ConditionWait
from tfqueues.resources.replay._kernels.store cimport ReplayStore
from tfqueues.resources.replay._kernels.trajectories cimport TrajectoryIndex

cdef enum SampleKind:
    ELEMENTS
    N_STEP_TRANSITIONS
    SEQUENCES

@cython.final
cdef class BatchReader:
    cdef ReplayStore store
    cdef TrajectoryIndex trajectories  # The index that has the frames, which `load` may replace.
    cdef int generation
    cdef Py_ssize_t count
    cdef list leaves
    cdef list copy_lists  # One for each frame pool.
    cdef cnp.ndarray memory  # `row_count` pointers, and then as many copies of a row's header.
    # The rows of the ring, which `start_reading` replaces with the copies of their headers.
    cdef char** rows
    cdef char** last_rows  # The last steps of n-step transitions, or else `rows`.
    cdef Py_ssize_t row_count  # In both.
    cdef Py_ssize_t header_count

    cdef void find_rows(self, int64_t* keys, Py_ssize_t count) noexcept
    cdef char** get_source_rows(self, Py_ssize_t position) noexcept
    cdef void start_reading(self) noexcept
    cdef list gather_leaves(self, list lengths)
    cdef void finish_reading(self) noexcept

@cython.final
cdef class ReplaySampleCall(ConditionWait):
    cdef ReplayStore store
    cdef SampleKind kind
    cdef Py_ssize_t count
    cdef Py_ssize_t window_size  # The maximum number of steps from each sampled step on.
    cdef double beta
    cdef double gamma
    cdef bint returns_lengths
    cdef int64_t charged_count  # What the rate limiter gets back if the call does not finish.

    cdef int set_window(self, SampleKind kind, Py_ssize_t size) except? -1
    cdef Py_ssize_t count_rows(self) noexcept
    cdef void find_transitions(
        self, BatchReader reader, int64_t* keys, cnp.ndarray returns, cnp.ndarray discounts
    ) noexcept
    cdef void find_sequences(self, BatchReader reader, int64_t* keys, cnp.ndarray mask) noexcept

cdef ReplaySampleCall make_sample_call(
    ReplayStore store, object n, object min_size, object beta, bint returns_lengths
)

cdef inline cnp.ndarray allocate_vector(cnp.dtype dtype, cnp.npy_intp count):
    return new_array(dtype, 1, &count)

cdef inline double* as_double_pointer(cnp.ndarray vector) noexcept:
    return <double*>cnp.PyArray_DATA(vector)

cdef inline int64_t* as_int64_pointer(cnp.ndarray vector) noexcept:
    return <int64_t*>cnp.PyArray_DATA(vector)

cdef inline Record** as_record_pointers(cnp.ndarray vector) noexcept:
    return <Record**>cnp.PyArray_DATA(vector)
