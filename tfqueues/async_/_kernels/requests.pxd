from tfqueues.resources.batching._kernels.backlog cimport Backlog
from tfqueues.resources.batching._kernels.formats cimport RequestToken

cdef class Request(RequestToken):
    cdef Backlog backlog
    cdef object loop           # A task's asyncio loop or trio token. None for a thread.
    cdef public object wake
    cdef Request parent        # The `RequestList` of which this is an item, or None.
    cdef bint has_response
    cdef object value
    cdef Py_ssize_t row_index  # If `value` is a `SharedOutput`, the index of the result in it.
    cdef object error
    cdef object traceback

    cpdef object submit(self, object value, object key, object priority, object timeout)
    cdef bint set_response(self, object value, object error, object traceback) except -1
    cpdef object wake_caller(self)
    cpdef object withdraw(self)
    cpdef object get_response(self)
