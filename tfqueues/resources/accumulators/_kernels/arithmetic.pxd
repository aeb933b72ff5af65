cimport numpy as cnp

from tfqueues._kernels.storage.memory cimport BlockPool

cdef enum Precision:
    FLOAT32
    FLOAT64
    FLOAT16   # Summed as FLOAT32.
    BFLOAT16  # Summed as FLOAT32.

ctypedef void (*InnerLoop)(
    char** operands, const cnp.npy_intp* length, const cnp.npy_intp* strides, void* data
) noexcept nogil

cdef struct UfuncLoop:
    InnerLoop function
    void* data

cdef Precision get_precision(cnp.dtype dtype) noexcept
cdef cnp.dtype get_sum_dtype(Precision precision)
cdef void start_sum(Precision precision, char* total, char* terms, Py_ssize_t count) noexcept nogil
cdef void add_to_sum(Precision precision, char* total, char* terms, Py_ssize_t count) noexcept nogil
cdef void add_to_sum_vectorized(
    Precision precision, char* total, char* terms, Py_ssize_t count
) noexcept nogil
cdef void divide_sum(
    Precision precision, char* target, char* total, Py_ssize_t count, Py_ssize_t divisor
) noexcept nogil
cdef void divide_sum_vectorized(
    Precision precision, char* target, char* total, Py_ssize_t count, Py_ssize_t divisor
) noexcept nogil
cdef cnp.ndarray as_contiguous(cnp.ndarray array)
cdef cnp.ndarray allocate_pooled_array(
    BlockPool pool, cnp.dtype dtype, int rank, cnp.npy_intp* dims
)
cdef cnp.ndarray cast_sum(cnp.ndarray total, cnp.dtype dtype)
