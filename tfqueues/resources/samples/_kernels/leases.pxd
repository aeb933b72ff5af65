cimport cython

from tfqueues._kernels.waiting.resource cimport Call
from tfqueues.resources.samples._kernels.table cimport SampleTable, TaskQueue

@cython.final
cdef class SampleLease:
    cdef SampleTable table
    cdef readonly object lease_id
    cdef object version  # The table's version when the lease began.
    cdef TaskQueue task  # None for an admission.
    cdef list rows       # Each unit's rows are consecutive.
    cdef Py_ssize_t unit_count
    cdef Py_ssize_t admitted_count
    # The size of the large rows, from which the server decides how to send the batch.
    cdef readonly Py_ssize_t nbytes
    cdef object __weakref__

    cdef int register(self) except -1
    cdef bint end_units(self, bint is_finished) except -1
    cpdef bint end(self, bint is_finished) except -1

cdef class LeasingCall(Call):
    cdef SampleTable table
    cdef SampleLease lease
    cdef object make_result

    cdef int bind_table(self, SampleTable table, object make_result) except -1
    cdef int acquire_lease(self) except -1
