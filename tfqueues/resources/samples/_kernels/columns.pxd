from tfqueues._kernels.storage.column cimport Column
from tfqueues.resources.staging._kernels.store cimport StagingStore

cdef enum:
    # Rows of this size are stored in pooled memory, and are sent without being gathered.
    MIN_LARGE_ROW_BYTES = 64 << 10

cpdef object convert_rows(Column column, object value)
cdef int write_rows(StagingStore store, Py_ssize_t index, object rows, list entries) except -1
cdef object gather_rows(StagingStore store, Py_ssize_t index, list entries, bint may_share)
