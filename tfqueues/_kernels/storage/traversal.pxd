from cpython.object cimport PyObject, traverseproc, visitproc

from tfqueues._kernels.storage.structs cimport Record

cdef traverseproc replace_traverse(object cls, traverseproc traverse) noexcept
cdef int visit_value(PyObject* value, visitproc visit, void* argument) except -1
cdef int visit_record(Record* record, visitproc visit, void* argument) except -1
