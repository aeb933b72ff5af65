cimport cython
from cpython.list cimport PyList_GET_ITEM
from libc.stdint cimport int64_t

from tfqueues._kernels.capi cimport get_array_data
from tfqueues._kernels.storage.layout cimport Layout
from tfqueues._kernels.storage.structs cimport Record

cdef enum:
    # Memory grows by at most this much at a time, which is enough for NumPy to ask for huge pages.
    MAX_SLAB_BYTES = 16 << 20

@cython.final
cdef class RowArray:
    cdef list slabs  # Arrays of `1 << slab_shift` rows.
    cdef int slab_shift
    cdef Py_ssize_t row_bytes
    cdef Py_ssize_t expected_count

    cdef int reserve_rows(self, Py_ssize_t count) except -1

# It is defined here so that other kernels can inline it.
cdef inline char* get_array_row(RowArray array, Py_ssize_t index) noexcept:
    cdef char* slab = get_array_data(PyList_GET_ITEM(array.slabs, index >> array.slab_shift))
    return slab + (index & ((1 << array.slab_shift) - 1)) * array.row_bytes

# The location of an inline component in a record and in a row.
cdef struct RowField:
    Py_ssize_t record_offset
    Py_ssize_t row_offset
    Py_ssize_t nbytes  # 0 if the component is not in the row.

@cython.final
cdef class PackedRing:
    cdef RowArray rows
    cdef Py_ssize_t capacity
    cdef Py_ssize_t size
    cdef Py_ssize_t head  # The index of the oldest row.
    cdef int64_t first_key  # The key of the oldest row, which equals the number evicted.
    cdef Py_ssize_t nbytes
    cdef RowField* fields  # One for each component.
    cdef Py_ssize_t field_count
    cdef Py_ssize_t record_size
    cdef Py_ssize_t header_bytes  # The size of a record's header and cells, or 0 without cells.
    cdef Py_ssize_t omitted_bytes  # The size of the components that are not stored.
    cdef Py_ssize_t trailer_offset
    cdef object gc_marker  # Always None. An object field makes Cython enable GC support.

    cdef int reserve_capacity(self, Py_ssize_t count) except -1
    cdef char* get_row(self, int64_t key) noexcept
    cdef char* push(self, Record* record) noexcept
    cdef Record* copy_header(self, char* target, char* row) noexcept
    cdef Record* clone_record(self, int64_t key)

@cython.final
cdef class SumTree:
    # Two binary trees. Node 1 is the root, and the children of node n are 2n and 2n + 1.
    cdef double* sums
    cdef double* minima
    cdef Py_ssize_t leaf_count  # Zero or a power of two.

    cdef int reserve_capacity(
        self, Py_ssize_t capacity, int64_t first_key, Py_ssize_t count
    ) except? -1
    cdef Py_ssize_t get_leaf_node(self, int64_t key) noexcept
    cdef void set_leaf(self, int64_t key, double weight) noexcept
    cdef void update_ancestors(self, int64_t first_key, Py_ssize_t count) noexcept
    cdef void update_node_range(self, Py_ssize_t low, Py_ssize_t high) noexcept
    cdef void find_leaves(self, double* targets, int64_t* nodes, Py_ssize_t count) noexcept
