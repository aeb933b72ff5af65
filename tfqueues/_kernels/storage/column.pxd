cimport numpy as cnp
from tfqueues._kernels.storage.memory cimport MemoryBlock, BlockPool
from tfqueues._kernels.storage.structs cimport MAX_DIMS, Cell, Record, Storage

cdef cnp.ndarray cast_list(list values, cnp.dtype dtype)
cdef cnp.ndarray cast_array(cnp.ndarray source, cnp.dtype dtype)
cdef bint can_narrow_floats(cnp.ndarray source, cnp.dtype dtype) noexcept
cdef void narrow_floats(char* target, cnp.ndarray source) noexcept

cdef class Column:
    cdef readonly object component
    cdef Storage storage
    cdef Py_ssize_t offset  # Byte offset of the inline data or the cell in a record.
    cdef cnp.dtype dtype
    cdef Py_ssize_t itemsize
    cdef int type_number
    cdef object scalar_type  # The NumPy scalar type of `dtype` if it is a number of up to 8 bytes.
    cdef bint holds_references
    cdef bint is_opaque
    cdef object string_type  # bytes, str or None.
    cdef int rank  # -1 if the shape is undeclared.
    cdef cnp.npy_intp dims[MAX_DIMS]  # -1 where unknown.
    cdef bint has_fixed_shape
    # The exact size, if the shape is fixed and the items are not strings.
    cdef Py_ssize_t min_bytes
    cdef Py_ssize_t max_bytes  # A larger value is rejected before it is copied.
    cdef cnp.ndarray fill_value
    cdef Py_ssize_t pad_multiple

    cdef BlockPool slab_pool
    cdef BlockPool batch_pool
    cdef MemoryBlock slab  # The slab from which rows are currently claimed.
    cdef Py_ssize_t next_row
    cdef Py_ssize_t end_row

    cdef Cell* get_cell(self, Record* record) noexcept
    cdef Py_ssize_t round_up_size(self, Py_ssize_t size) noexcept
    cdef bint matches_shape(self, cnp.ndarray array, int leading_axes) noexcept
    cdef bint can_narrow(self, object value) noexcept
    cdef bint is_matching_array(self, object value, int leading_axes) noexcept
    cpdef cnp.ndarray as_array(self, object value)
    cdef cnp.ndarray as_rows(self, object value)
    cdef Py_ssize_t count_bytes(self, char* data, Py_ssize_t count) noexcept
    cdef Py_ssize_t write(self, Record* record, object value) except? -1
    cdef void adopt(self, Record* record, cnp.ndarray array) noexcept
    cdef int write_row(self, Record* record, cnp.ndarray rows, Py_ssize_t index) except? -1
    cdef int claim_row(self, Record* record, Py_ssize_t slab_rows, Py_ssize_t preceding_count) except? -1
    cdef void return_row(self, Record* record) noexcept
    cdef void release_unused_slab(self) noexcept
    cdef int retire(self) except? -1

cdef bint try_store_inline(Column column, Record* record, object value) except -1
cdef int write_components(tuple columns, Record* record, tuple values) except? -1
