cimport numpy as cnp
from cpython.object cimport PyObject

from tfqueues._kernels.storage.free_lists cimport FreeList

cdef class BlockPool(FreeList)

cdef class MemoryBlock:
    cdef BlockPool pool
    cdef cnp.ndarray buffer
    cdef char* data
    cdef Py_ssize_t size

cdef class BlockPool(FreeList):
    # Linked lists of owned buffers. The first bytes of a free buffer point to the next one.
    cdef PyObject* free_buffers  # The most recently used buffer is first.
    cdef PyObject* evicted  # Removed under the lock, to be freed outside it.
    cdef Py_ssize_t free_count
    cdef Py_ssize_t free_bytes

    cdef MemoryBlock take(self, Py_ssize_t size)
    cdef void release(self, cnp.ndarray buffer) noexcept
    cdef void free_evicted(self) noexcept

cdef cnp.ndarray new_array(cnp.dtype dtype, int rank, cnp.npy_intp* dims)
cdef cnp.ndarray make_view(object owner, char* data, cnp.dtype dtype, int rank, cnp.npy_intp* dims)
cdef bint is_plain_copy(cnp.ndarray source, cnp.dtype dtype) noexcept
cdef int copy_array(char* target, cnp.ndarray source, cnp.dtype dtype) except? -1
