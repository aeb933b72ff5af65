cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy
from tfqueues._kernels.capi cimport prefetch

cdef extern from "pthread.h":
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t* thread, void* options, void* (*run)(void*) noexcept, void* argument)
    int pthread_join(pthread_t thread, void** result)

cdef enum:
    MAX_THREADS = 8

# The units of work in [start, end), which one thread processes.
cdef struct WorkRange:
    int thread_index
    Py_ssize_t start
    Py_ssize_t end

ctypedef bint (*WorkFunction)(void* context, WorkRange work_range) noexcept

cdef int run_parallel(
    WorkFunction function, void* context, Py_ssize_t unit_count, Py_ssize_t nbytes
) except? -1

cpdef cnp.ndarray allocate_empty(tuple shape, cnp.dtype dtype)
cpdef cnp.ndarray allocate_zeros(tuple shape, cnp.dtype dtype)

# The remaining functions are for inner loops. They are defined here so that they can be inlined.

# A contiguous int32 or int64 array.
cdef struct IndexArray:
    char* data
    Py_ssize_t count
    bint is_int64

cdef inline IndexArray as_index_array(cnp.ndarray array) noexcept:
    return IndexArray(
        cnp.PyArray_BYTES(array), cnp.PyArray_SIZE(array), cnp.PyArray_ITEMSIZE(array) == 8
    )

# The result is unsigned, so that one comparison with the limit also detects a negative index.
cdef inline uint64_t get_index(IndexArray indices, Py_ssize_t position) noexcept:
    if indices.is_int64:
        return (<int64_t*>indices.data)[position]
    return (<int32_t*>indices.data)[position]

cdef inline void set_index(IndexArray indices, Py_ssize_t position, int64_t value) noexcept:
    if indices.is_int64:
        (<int64_t*>indices.data)[position] = value
    else:
        (<int32_t*>indices.data)[position] = value

# The product of the dimensions in [start, end).
cdef inline Py_ssize_t multiply_dims(cnp.ndarray array, int start, int end) noexcept:
    cdef Py_ssize_t total = 1
    cdef int axis
    for axis in range(start, end):
        total *= cnp.PyArray_DIM(array, axis)
    return total

# Prefetches at most 256 bytes. The hardware prefetcher loads the rest of a longer row.
cdef inline void prefetch_row(char* row, Py_ssize_t size) noexcept:
    cdef Py_ssize_t offset
    for offset in range(0, min(size, 256), 64):
        prefetch(row + offset)

# Copies `size` bytes as two copies of `end_size` bytes, which may overlap.
cdef inline void _copy_overlapping_ends(
    char* target, char* source, size_t size, size_t end_size
) noexcept:
    memcpy(target, source, end_size)
    memcpy(target + size - end_size, source + size - end_size, end_size)

# A copy of a constant size is a few instructions instead of a call.
cdef inline void copy_row(char* target, char* source, size_t size) noexcept:
    if size == 4:
        memcpy(target, source, 4)
    elif size > 64:
        memcpy(target, source, size)
    elif size >= 32:
        _copy_overlapping_ends(target, source, size, 32)
    elif size >= 16:
        _copy_overlapping_ends(target, source, size, 16)
    elif size >= 8:
        _copy_overlapping_ends(target, source, size, 8)
    elif size > 4:
        _copy_overlapping_ends(target, source, size, 4)
    elif size >= 2:
        _copy_overlapping_ends(target, source, size, 2)
    elif size == 1:
        target[0] = source[0]
