cimport cython
cimport numpy as cnp

from tfqueues._kernels.storage.column cimport Column
from tfqueues._kernels.storage.memory cimport MemoryBlock
from tfqueues._kernels.waiting.resource cimport BroadcastResource

@cython.final
cdef class TensorArraySlot:
    cdef Py_ssize_t index
    cdef bint is_claimed    # Only the call that has claimed the slot may change it.
    cdef bint is_written
    cdef bint was_read
    cdef MemoryBlock block  # The block that contains `row`, unless the value is in `box`.
    cdef char* row          # The address of the value.
    cdef cnp.ndarray box    # The value, if it is stored in its own array.

@cython.final
cdef class RowChunk:
    cdef MemoryBlock block
    cdef Py_ssize_t first_index       # The index of the slot that has the first row.
    cdef Py_ssize_t unused_row_count  # Rows that are not yet assigned to their slots.

@cython.final
cdef class ElementShapes:
    cdef readonly tuple common_shape  # The shape of all elements, or None until it is fully known.
    cdef dict shapes_by_index         # The shapes of the written slots, without `common_shape`.

@cython.final
cdef class TensorArrayStore(BroadcastResource):
    cdef readonly Column column
    cdef readonly ElementShapes shapes  # A gradient array shares those of its forward array.
    cdef readonly tuple shape_prefix    # The dimensions that a gradient array prepends to those.
    cdef readonly Py_ssize_t size
    cdef readonly bint is_dynamic
    cdef readonly bint is_gradient
    cdef readonly Py_ssize_t stored_count
    cdef bint clear_after_read
    cdef bint infer_shape
    # None for a slot never accessed. May be shorter than `size`.
    cdef list slots
    cdef dict gradients                 # The stores of the gradient arrays, by source name.
    cdef dict chunks                    # The chunks that have unused rows, by `first_index`.
    cdef RowChunk chunk                 # The most recently used of `chunks`.
    cdef Py_ssize_t rows_per_chunk

    cdef int check_open(self) except? -1
    cdef int check_index(self, Py_ssize_t index, bint may_be_past_end) except? -1
    cdef TensorArraySlot get_slot(self, Py_ssize_t index)
    cdef int claim_slot(self, TensorArraySlot slot) except? -1
    cdef TensorArraySlot claim_slots(self, list slots)
    cdef int release_slot(self, TensorArraySlot slot) except? -1
    cdef int release_slots(self, list slots) except? -1
    cdef tuple get_forward_shape(self, Py_ssize_t index)
    cdef int assign_row(self, TensorArraySlot slot, Py_ssize_t nbytes, Py_ssize_t size) except? -1
    cdef int reset_rows(self, list slots) except? -1
    cdef object make_error(self, str problem)
