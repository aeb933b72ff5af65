cimport cython
from libc.stdint cimport int64_t

from tfqueues._kernels.storage.layout cimport Layout
from tfqueues._kernels.waiting.metrics cimport Meter
from tfqueues._kernels.storage.containers cimport RecordContainer, RingBuffer
from tfqueues._kernels.storage.structs cimport Record
from tfqueues._kernels.waiting.resource cimport Call, Resource

@cython.final
cdef class QueueStore(Resource):
    cdef readonly object spec
    cdef readonly Layout layout
    cdef public object feed_registry  # The feeds that a checkpoint of this queue includes, or None.
    cdef RecordContainer container
    cdef bint is_fifo
    cdef Py_ssize_t capacity
    # The number of elements that must remain while the queue is open.
    cdef Py_ssize_t min_after_dequeue
    cdef Py_ssize_t memory_limit
    cdef bint has_memory_limit
    cdef Py_ssize_t nbytes  # The size of the stored and reserved elements.
    cdef Py_ssize_t reserved  # The number of open reservations.
    cdef Py_ssize_t reserved_bytes
    cdef bint drops_oldest  # `overflow="drop_oldest"`.
    cdef bint dropped_for_memory  # `memory_limit` made the latest enqueue drop elements.
    # A saved state may share the arrays of records with a smaller serial.
    cdef int64_t shared_serial_limit
    cdef int early_acknowledgement_count  # Acknowledged enqueues whose copies a save must wait for.
    cdef int active_save_count  # While this is positive, no enqueue is acknowledged early.
    cdef RingBuffer dropped_records  # Dropped records, to be freed outside the lock.
    # A partially stored `enqueue_many`, or None. It excludes open reservations.
    cdef Call partial_enqueue
    cdef readonly bint cancelled  # The queue was closed without waiting for its producers.
    cdef int64_t enqueued
    cdef int64_t dequeued
    cdef int64_t dropped
    cdef int64_t dequeued_bytes
    cdef int64_t requested_total  # The sum of the requested batch sizes.
    cdef Meter batch_sizes
    cdef Meter latencies  # Seconds from enqueue to dequeue, for a sample of the elements.
    cdef Py_ssize_t slab_rows
    cdef double last_timestamp
    cdef bint needs_exact_timestamps  # A consumer has used `max_wait`.

    cdef Py_ssize_t count_available(self) noexcept
    cdef Py_ssize_t count_admissible(self) noexcept
    cdef Py_ssize_t count_free_bytes(self) noexcept
    cdef Py_ssize_t count_free_slots(self) noexcept
    cdef bint has_space(self, Py_ssize_t nbytes) noexcept
    cdef int allocate_slots(self, Py_ssize_t count) except? -1
    cdef void drop_until_fits(self, Py_ssize_t nbytes) noexcept
    cdef bint can_admit(self, Py_ssize_t nbytes) noexcept
    cdef bint is_memory_exhausted(self) noexcept
    cdef int check_element_size(self, Py_ssize_t nbytes) except? -1
    cdef int claim_rows(self, Record* record, Py_ssize_t extra_preceding_count) except? -1
    cdef int push(self, Record* record) except? -1
    cdef int publish(self, Record* record) except? -1
    cdef void append(self, Record* record) noexcept
    cdef void end_partial_enqueue(self) noexcept
    cdef void take(self, Record** records, Py_ssize_t count) noexcept
    cdef int restore(self, Record** records, Py_ssize_t count) except? -1
    cdef void set_expected_batch_size(self, Py_ssize_t count) noexcept
    cdef void release_unused_memory(self) noexcept

cdef int check_memory_limit(str display_name, Py_ssize_t nbytes, Py_ssize_t limit) except -1
