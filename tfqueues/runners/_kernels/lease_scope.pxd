cimport cython

cdef class LeaseScopeCore

@cython.final
cdef class TrackedLease:
    cdef public object lease
    cdef public LeaseScopeCore scope
    cdef readonly long long serial_number
    cdef bint is_block  # Each leased element is a separate element of the pipeline.

cdef class LeaseScopeCore:
    cdef public LeaseScopeCore parent
    cdef readonly object registry
    cdef readonly bint allows_blocks
    cdef readonly list arrived
    cdef public object consumer
    cdef readonly bint is_on_demand
    cdef readonly bint is_dequeuing
    cdef list held
    cdef set outstanding  # `registry.leases`
    cdef bint is_closed

    cdef int raise_if_abandoned(self) except -1
    cpdef int mark_on_demand(self, bint is_dequeuing) except -1
    cdef int limit_discarded(self) except -1
    cdef TrackedLease track_lease(self, object lease)
    cdef list remove_arrived(self)
    cdef int move_to_parent(self, object leases) except -1
