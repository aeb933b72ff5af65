cimport cython
from libc.stdint cimport int64_t, uint64_t

from tfqueues._kernels.storage.layout cimport Layout
from tfqueues._kernels.storage.structs cimport Record
from tfqueues._kernels.waiting.resource cimport BroadcastResource
from tfqueues.resources.replay._kernels.containers cimport PackedRing, SumTree
from tfqueues.resources.replay._kernels.trajectories cimport TrajectoryIndex

@cython.final
cdef class ReplayStore(BroadcastResource):
    cdef Layout layout
    cdef Layout element_layout  # As `layout`, but with observations instead of frame indices.
    cdef PackedRing ring
    cdef SumTree sum_tree   # None if sampling is uniform.
    cdef TrajectoryIndex trajectories  # None unless a component has a role in episodes.
    cdef object record_spec
    cdef Py_ssize_t capacity
    cdef int64_t sampled_count
    cdef double alpha
    cdef double epsilon
    cdef double max_weight  # The maximum so far, which is the default weight of a new element.
    cdef uint64_t random_state

    cdef double samples_per_insert  # 0 without a rate limit.
    cdef double max_lead  # In samples.
    cdef Py_ssize_t required_size  # The largest `min_size` that a sample has asked for.
    # The elements that count against the rate limit.
    cdef int64_t limited_insert_count
    cdef int64_t limited_sample_count

    cdef double get_lead(self) noexcept
    cdef bint is_warming_up(self) noexcept
    cdef double compute_weight(self, double priority) except? -1
    cdef int check_prioritized(self, str parameter_name) except? -1
    cdef double convert_number(self, object value, str parameter_name) except? -1
    cdef double convert_fraction(self, object value, str parameter_name) except? -1
    cdef object insert_records(
        self, Record** records, Py_ssize_t count, double* weights, list frame_sources
    )
    cdef int append_records(
        self, Record** records, Py_ssize_t count, double* weights, list frame_sources
    ) except? -1
    cdef double draw_uniform(self) noexcept
    cdef void draw_keys(self, int64_t* keys, double* ratios, Py_ssize_t count) noexcept
    cdef object update_weights(self, int64_t* keys, double* weights, Py_ssize_t count)
