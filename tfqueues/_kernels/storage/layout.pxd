cimport cython
from tfqueues._kernels.storage.free_lists cimport FreeList
from tfqueues._kernels.storage.structs cimport Record

cdef class TreeLayout:
    cdef readonly object node
    cdef readonly tuple keys
    cdef readonly tuple children
    cdef readonly Py_ssize_t first_index  # The index of this node's first component.
    cdef readonly Py_ssize_t count  # The number of components in this subtree.
    cdef object container
    cdef bint is_named_tuple
    cdef bint is_sequence  # The container is a list, a tuple or a named tuple.
    cdef bint is_flat  # No child is a container.
    cdef str error_prefix

    cdef tuple get_children(self, object value)
    cdef int collect_leaves(self, object value, tuple leaves) except? -1
    cdef tuple flatten(self, object value)
    cdef object build(self, list leaves)

@cython.final
cdef class RecordPool(FreeList):
    cdef Record** records
    cdef Py_ssize_t count
    cdef Py_ssize_t allocated  # The length of `records`. Unused slots count against the limit too.
    cdef Py_ssize_t max_count
    cdef Py_ssize_t record_size

    cdef Record* take(self) noexcept
    cdef void release(self, Record** records, Py_ssize_t count) noexcept

cdef class Layout:
    cdef readonly TreeLayout tree
    cdef readonly tuple columns
    cdef Py_ssize_t tuple_size  # The length of a tuple that needs no flattening, or -1.
    cdef object lock
    cdef tuple slab_columns
    cdef bint has_slabs
    cdef bint is_inline  # Every component is stored in the record itself.
    cdef bint has_unknown_rank  # Some component's shape is undeclared.
    cdef Py_ssize_t record_size
    cdef int cell_count
    cdef Py_ssize_t min_bytes  # The minimum size of an element.
    cdef Py_ssize_t slab_bytes  # The total size of an element's slab rows.
    cdef RecordPool record_pool

    cdef int recycle(self, Record** records, Py_ssize_t count) except? -1
    cdef Record* new_record(self)
    cdef int write(self, Record* record, object element) except? -1
    cdef Record* capture(self, object element)
    cdef Record* clone(self, Record* record)
    cdef list split_rows(self, object rows)
    cdef int pin_shapes(self, Record* record) except? -1
    cdef int claim_rows(self, Record* record, Py_ssize_t slab_rows, Py_ssize_t preceding_count) except? -1
    cdef int fill_rows(self, Record** records, Py_ssize_t count) except? -1
    cdef int fill_stored(self, Record** records, Py_ssize_t count) except? -1
    cdef int unshare(self, Record* record) except? -1
    cdef int retire(self) except? -1

cdef void release_cells(Record* record) noexcept
cdef void free_record(Record* record) noexcept
