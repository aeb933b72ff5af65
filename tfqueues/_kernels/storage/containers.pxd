from libc.stdint cimport int64_t, uint32_t, uint64_t

from tfqueues._kernels.storage.structs cimport HeapEntry, Record

cdef class RecordContainer:
    cdef Py_ssize_t size
    cdef Py_ssize_t allocated  # Zero or a power of two.
    cdef Py_ssize_t in_flight  # Popped records whose slots stay reserved, so `unpop` cannot fail.
    cdef object gc_marker  # Always None. An object field makes Cython enable GC support.

    cdef bint resize(self, Py_ssize_t allocated) noexcept
    cdef int reserve_capacity(self, Py_ssize_t count) except? -1
    cdef void trim(self) noexcept
    cdef Record* get_record(self, Py_ssize_t index) noexcept
    cdef void push(self, Record* record) noexcept
    cdef Record* pop(self) noexcept
    cdef void unpop(self, Record* record) noexcept
    cdef double find_oldest_timestamp(self, double threshold) noexcept

cdef class RingBuffer(RecordContainer):
    cdef Record** slots
    cdef Py_ssize_t head

    cdef Record** get_slot(self, Py_ssize_t index) noexcept

cdef class ShuffleBuffer(RingBuffer):
    cdef uint32_t seed_low
    cdef uint32_t seed_high
    cdef uint64_t draw_count
    cdef uint64_t philox_counter  # The counter that generated `random_words`.
    cdef uint32_t random_words[4]
    cdef Py_ssize_t window  # The number of oldest records to sample among, or 0 for all.

    cdef void swap_sampled_record(self) noexcept

cdef class PriorityHeap(RecordContainer):
    cdef HeapEntry* entries
    cdef Py_ssize_t priority_offset

    cdef bint precedes(self, PriorityHeap other) noexcept
