cdef class FreeList:
    cdef object lock  # The lock of the owning resource: a second lock would suspend it.
    # Neighbors in the eviction order, or None if the list is not registered.
    cdef FreeList previous
    cdef FreeList next
    cdef bint was_used  # The list received memory since the eviction scan last visited it.
    cdef bint is_retired

    cdef void count_bytes(self, Py_ssize_t nbytes) noexcept
    cdef void enforce_limit(self) noexcept
    cdef bint evict(self) noexcept
    cdef void retire(self) noexcept
