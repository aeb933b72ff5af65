from cpython.object cimport PyObject

cdef extern from "Python.h":
    # Returns 0 if `iterator` returned `result`, and 1 if it yielded it.
    int PyIter_Send(object iterator, object value, PyObject** result) except -1

# The head of a linked list of the `RecordingIterator`s that are in `__next__` on any thread.
cdef object _latest_read

cpdef object get_recorder()

cdef inline bint has_reads() noexcept:
    return _latest_read is not None
