cimport cython
from tfqueues._kernels.storage.gather cimport ResultForm
from tfqueues.resources.queues._kernels.lease cimport Lease
from tfqueues.resources.queues._kernels.store cimport QueueStore
from tfqueues._kernels.storage.structs cimport Record
from tfqueues._kernels.waiting.resource cimport Call

@cython.final
cdef class DequeueCall(Call):
    cdef QueueStore store
    cdef ResultForm form
    cdef Lease lease  # If not None, receives the records, and is returned with the result.
    cdef object recorder  # If not None, receives `lease` instead of the caller.
    cdef Py_ssize_t min_size  # The number of elements that suffices after `max_wait`.
    cdef Py_ssize_t min_size_when_closed
    cdef double max_wait
    cdef bint is_memory_limited  # `memory_limit` prevents the call from finishing.
    cdef Record** records  # Removed from the queue, and not delivered yet.
    cdef Py_ssize_t count
    # The size of the queue when the call finished without elements.
    cdef Py_ssize_t remaining_count
    # The component whose `first_array` and `other_array` differ in shape.
    cdef object mismatched_component
    cdef object first_array
    cdef object other_array

    cdef bint exceeds_memory_limit(self) noexcept
    cdef int reject_unequal_shapes(self) except? -1

cdef object dequeue_one(QueueStore store, object timeout, Lease lease)
cdef DequeueCall make_dequeue_call(QueueStore store, ResultForm form, Py_ssize_t count, bint allows_partial_batch)

cdef class QueueCore:
    cdef readonly QueueStore _store
