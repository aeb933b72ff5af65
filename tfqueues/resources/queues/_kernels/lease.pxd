cimport cython

from tfqueues._kernels.storage.containers cimport RingBuffer
from tfqueues.resources.queues._kernels.store cimport QueueStore
from tfqueues._kernels.storage.structs cimport Record

@cython.final
cdef class Lease:
    cdef QueueStore store
    cdef RingBuffer records  # Oldest first, and contiguous: the ring is filled once.
    cdef bint copy  # The dequeued value must share no memory with `records`.
    cdef bint is_sent  # The dequeued value is only sent, so it may contain `ScatteredRows`.
    cdef bint is_rebuilt  # `records` were built from values, so their serials are meaningless.
    cdef readonly Py_ssize_t nbytes  # The size of the elements when they were dequeued.
    cdef Py_ssize_t counted_bytes  # What counts against the limit of all leases.
    cdef bint is_spilled  # The owner of a cell may be a `SpilledArray`.

    cdef int adopt(self, Record** records, Py_ssize_t count) except -1
    cdef int limit_memory(self) except -1
    cdef int load_spilled(self) except -1
    cdef RingBuffer clone_records(self)
