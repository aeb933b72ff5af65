from libc.stdint cimport int64_t

from tfqueues._kernels.waiting.resource cimport Resource

cdef enum AdmissionResult:
    UNDECIDED
    ADMITTED
    STALE
    REJECTED  # The store is closed.

cdef class AccumulatorStore(Resource):
    cdef bint is_mean
    cdef readonly int64_t step
    cdef readonly Py_ssize_t count  # Gradients that are completely added to the sum.
    cdef int64_t applied_count
    cdef int64_t dropped_count
    cdef int64_t take_count
    cdef bint is_adding             # A call is adding a gradient, without the lock.
    cdef bint is_taking             # A call is reducing, saving or loading the sum.
    cdef long adding_thread_id
    cdef long taking_thread_id

    cdef int add_gradient(self, tuple gradient) except? -1
    cdef object reduce_sum(self, object result_type)
    cdef void detach_sum(self) noexcept
    cdef list copy_sum(self)
    cdef int restore_sum(self, list arrays) except? -1
    cdef int acquire_sum(self) except? -1
    cdef int release_sum(self) except? -1
    cdef int free_memory(self) except? -1

    cdef AdmissionResult admit_gradient(self, int64_t local_step) noexcept
    cdef int add_admitted(self, tuple gradient) except? -1
    cdef object finish_apply(self, AdmissionResult admission, tuple gradient)
    cdef int check_not_reentered(self) except? -1
    cdef object apply_gradient(self, tuple gradient, object local_step, object timeout)
    cdef object take_result(self, object num_required, object result_type, object timeout)
    cdef int release_unused_memory(self) except? -1

cdef class AccumulatorCore:
    cdef readonly AccumulatorStore _store

    cdef AccumulatorStore get_store(self)
