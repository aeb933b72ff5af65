cimport cython
cimport numpy as cnp
from tfqueues._kernels.storage.column cimport Column
from tfqueues.resources.queues._kernels.enqueue cimport EnqueueManyCall
from tfqueues._kernels.storage.layout cimport Layout
from tfqueues._kernels.storage.structs cimport Record
from tfqueues._kernels.storage.containers cimport RecordContainer, RingBuffer

@cython.final
cdef class PackedElements:
    cdef readonly Py_ssize_t count
    cdef readonly list columns
    cdef public object error  # The exception that ended the data after these elements.

@cython.final
cdef class Packer:
    cdef Layout layout
    cdef object allocate
    cdef str display_name
    cdef Py_ssize_t memory_limit
    # Per component: an array of `capacity` rows if its shape is fixed, else a list.
    cdef readonly list columns
    cdef Py_ssize_t capacity
    cdef Py_ssize_t row_bytes
    cdef readonly Py_ssize_t count
    cdef readonly Py_ssize_t nbytes

    cpdef int add(self, object element) except -1
    cpdef int add_many(self, object rows) except -1
    cpdef int reserve(self, Py_ssize_t row_count) except -1
    cdef int pack(self, Record* record) except -1

@cython.final
cdef class EnqueuePackedCall(EnqueueManyCall):
    pass

cdef tuple join_arrays(list arrays, Column column)

cdef int clone_records(Layout layout, RecordContainer container, RingBuffer clones) except? -1
cdef list pack_records(Layout layout, RingBuffer clones)
cdef RingBuffer unpack_records(object spec, object chunks)
