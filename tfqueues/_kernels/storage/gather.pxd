from tfqueues._kernels.storage.column cimport Column
from tfqueues._kernels.storage.layout cimport TreeLayout
from tfqueues._kernels.storage.structs cimport Record

cdef enum ResultForm:
    ELEMENT
    BATCH
    BATCH_AND_LENGTHS

cdef object assemble_result(TreeLayout tree, tuple columns, Record** records, Py_ssize_t count, ResultForm form)
cdef object assemble_result_copy(TreeLayout tree, tuple columns, Record** records, Py_ssize_t count, ResultForm form)
cdef object assemble_scattered_result(TreeLayout tree, tuple columns, Record** records, Py_ssize_t count, ResultForm form)
cdef object read_component(Column column, Record* record)
cdef object gather_component(Column column, Record** records, Py_ssize_t count)
cdef Py_ssize_t find_shape_mismatch(Column column, Record** records, Py_ssize_t count) noexcept
