cimport numpy as cnp

from tfqueues.resources.arrays._kernels.store cimport TensorArraySlot, TensorArrayStore

cdef object read_slot(TensorArrayStore store, Py_ssize_t index)
cdef object read_slots(TensorArrayStore store, object indices, bint concatenate)
cdef cnp.ndarray get_slot_view(TensorArrayStore store, TensorArraySlot slot)

cdef cnp.ndarray convert_value(TensorArrayStore store, object value, bint as_rows)
cdef int write_slot(TensorArrayStore store, Py_ssize_t index, cnp.ndarray value) except? -1
cdef int write_slots(TensorArrayStore store, list indices, list values) except? -1
cdef int write_empty_batch(TensorArrayStore store, tuple shape) except? -1
