cimport cython
from tfqueues.resources.queues._kernels.store cimport QueueStore
from tfqueues._kernels.storage.structs cimport Record
from tfqueues._kernels.waiting.resource cimport Call

cdef class ProducerCall(Call):
    cdef QueueStore store
    cdef bint is_rejected

    cdef void bind_store(self, QueueStore store) noexcept

@cython.final
cdef class EnqueueCall(ProducerCall):
    cdef Record* record  # Owned by the call until it is stored.
    cdef Record* unfilled_record  # A stored record whose slab rows are not copied yet.

cdef EnqueueCall make_enqueue_call(QueueStore store, Record* record)
cdef EnqueueCall try_enqueue(QueueStore store, object element)

cdef class EnqueueManyCall(ProducerCall):
    cdef list arrays  # The rows of each component.
    cdef Py_ssize_t count
    cdef Py_ssize_t enqueued_count
    cdef Py_ssize_t non_string_bytes  # The size of a row's components, other than strings.
    cdef Py_ssize_t total_bytes
    cdef bint has_strings
    # The last commit stored `records[:committed_count]`. The call owns
    # `records[committed_count:built_count]`.
    cdef Record** records
    cdef Py_ssize_t committed_count
    cdef Py_ssize_t built_count
    cdef Py_ssize_t built_bytes
    cdef Py_ssize_t allocated

    cdef int snapshot(self) except? -1
    cdef Py_ssize_t count_row_bytes(self, Py_ssize_t index) noexcept
    cdef bint was_skipped(self) noexcept

@cython.final
cdef class CloseCall(ProducerCall):
    pass
