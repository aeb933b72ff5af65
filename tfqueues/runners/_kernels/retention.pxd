from cpython.object cimport PyObject

cdef bint is_retained(PyObject* result, object element) except? -1
