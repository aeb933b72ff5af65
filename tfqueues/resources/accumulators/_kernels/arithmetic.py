"""Floating-point sums without temporary arrays, and allocation of the arrays that hold them."""

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.libc.stdint import uint16_t, uint32_t
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.storage.memory import (
    BlockPool,
    MemoryBlock,
    make_view,
    new_array,
)
from cython.cimports.tfqueues.resources.accumulators._kernels.arithmetic import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    InnerLoop,
    Precision,
    UfuncLoop,
)

from tfqueues._utils.float_errors import ignore_float_errors

cnp.import_array()

# The system allocator already reuses the memory of smaller arrays.
MIN_POOLED_BYTES = cython.declare(cython.Py_ssize_t, 64 << 10)


@cython.cfunc
def _get_inner_loop(function: cnp.ufunc, signature: str) -> UfuncLoop:
    """Return the inner loop of a ufunc, which unlike the ufunc cannot raise on overflow."""
    loop_index: cython.Py_ssize_t = cython.cast(object, function).types.index(signature)
    return UfuncLoop(
        cython.cast(InnerLoop, function.functions[loop_index]), function.data[loop_index]
    )


ADD_FLOAT32_LOOP = cython.declare(UfuncLoop, _get_inner_loop(np.add, "ff->f"))
ADD_FLOAT64_LOOP = cython.declare(UfuncLoop, _get_inner_loop(np.add, "dd->d"))
DIVIDE_FLOAT32_LOOP = cython.declare(UfuncLoop, _get_inner_loop(np.divide, "ff->f"))
DIVIDE_FLOAT64_LOOP = cython.declare(UfuncLoop, _get_inner_loop(np.divide, "dd->d"))


@cython.cfunc
@cython.exceptval(check=False)
def get_precision(dtype: cnp.dtype) -> Precision:
    if dtype.itemsize == 2:
        return FLOAT16 if dtype.type_num == cnp.NPY_FLOAT16 else BFLOAT16
    return FLOAT32 if dtype.itemsize == 4 else FLOAT64


@cython.cfunc
def get_sum_dtype(precision: Precision) -> cnp.dtype:
    """Return the dtype in which values of `precision` are summed."""
    return cnp.PyArray_DescrFromType(cnp.NPY_FLOAT64 if precision == FLOAT64 else cnp.NPY_FLOAT32)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _bits_to_float(bits: uint32_t) -> cython.float:
    value: cython.float = 0
    memcpy(cython.address(value), cython.address(bits), 4)
    return value


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _half_to_float(half: uint32_t) -> cython.float:
    """Convert float16 bits to a float, without branches (so loops vectorize) or subnormals."""
    exponent: uint32_t = half & 0x7C00
    subnormal_mask: uint32_t = -cython.cast(uint32_t, exponent == 0)
    non_finite_mask: uint32_t = -cython.cast(uint32_t, exponent == 0x7C00)
    bits: uint32_t = ((half & 0x7FFF) << 13) + (112 << 23)
    bits += (non_finite_mask & (112 << 23)) + (subnormal_mask & (1 << 23))
    magnitude: cython.float = _bits_to_float(bits) - _bits_to_float(subnormal_mask & (113 << 23))
    memcpy(cython.address(bits), cython.address(magnitude), 4)
    return _bits_to_float(bits | (half & 0x8000) << 16)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def start_sum(
    precision: Precision, total: cython.p_char, terms: cython.p_char, count: cython.Py_ssize_t
) -> cython.void:
    """Set `total` to `count` values of `terms`, converted to the dtype of the sum."""
    float32_sums = cython.cast(cython.p_float, total)
    term_bits = cython.cast(cython.pointer[uint16_t], terms)
    if precision == FLOAT16:
        for index in range(count):
            float32_sums[index] = _half_to_float(term_bits[index])
    elif precision == BFLOAT16:
        for index in range(count):
            float32_sums[index] = _bits_to_float(cython.cast(uint32_t, term_bits[index]) << 16)
    else:
        memcpy(total, terms, count * (8 if precision == FLOAT64 else 4))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def add_to_sum(
    precision: Precision, total: cython.p_char, terms: cython.p_char, count: cython.Py_ssize_t
) -> cython.void:
    """Add `count` values of `terms` to `total`."""
    float32_sums = cython.cast(cython.p_float, total)
    term_bits = cython.cast(cython.pointer[uint16_t], terms)
    if precision == FLOAT32:
        for index in range(count):
            float32_sums[index] += cython.cast(cython.p_float, terms)[index]
    elif precision == FLOAT64:
        for index in range(count):
            cython.cast(cython.p_double, total)[index] += cython.cast(cython.p_double, terms)[index]
    elif precision == FLOAT16:
        for index in range(count):
            float32_sums[index] += _half_to_float(term_bits[index])
    else:
        for index in range(count):
            float32_sums[index] += _bits_to_float(cython.cast(uint32_t, term_bits[index]) << 16)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def add_to_sum_vectorized(
    precision: Precision, total: cython.p_char, terms: cython.p_char, count: cython.Py_ssize_t
) -> cython.void:
    """Do what `add_to_sum` does, with NumPy's loop, which uses the widest SIMD instructions."""
    loop: UfuncLoop = ADD_FLOAT64_LOOP if precision == FLOAT64 else ADD_FLOAT32_LOOP
    if precision in (FLOAT16, BFLOAT16):
        add_to_sum(precision, total, terms, count)
        return
    operands = cython.declare(cython.p_char[3])
    strides = cython.declare(cnp.npy_intp[3])
    length: cnp.npy_intp = count
    operands[0], operands[1], operands[2] = total, terms, total
    strides[0] = strides[1] = strides[2] = 8 if precision == FLOAT64 else 4
    loop.function(operands, cython.address(length), strides, loop.data)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def divide_sum(
    precision: Precision,
    target: cython.p_char,
    total: cython.p_char,
    count: cython.Py_ssize_t,
    divisor: cython.Py_ssize_t,
) -> cython.void:
    """Write `total / divisor` to `target`, which has the dtype of the sum."""
    if precision == FLOAT64:
        float64_sums = cython.cast(cython.p_double, total)
        for index in range(count):
            cython.cast(cython.p_double, target)[index] = float64_sums[index] / divisor
    else:
        float32_sums = cython.cast(cython.p_float, total)
        float32_divisor = cython.cast(cython.float, divisor)
        for index in range(count):
            cython.cast(cython.p_float, target)[index] = float32_sums[index] / float32_divisor


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def divide_sum_vectorized(
    precision: Precision,
    target: cython.p_char,
    total: cython.p_char,
    count: cython.Py_ssize_t,
    divisor: cython.Py_ssize_t,
) -> cython.void:
    """Do what `divide_sum` does, with NumPy's loop, which uses the widest SIMD instructions."""
    loop: UfuncLoop = DIVIDE_FLOAT64_LOOP if precision == FLOAT64 else DIVIDE_FLOAT32_LOOP
    operands = cython.declare(cython.p_char[3])
    strides = cython.declare(cnp.npy_intp[3])
    length: cnp.npy_intp = count
    float32_divisor: cython.float = divisor
    float64_divisor: cython.double = divisor
    operands[0], operands[2] = total, target
    if precision == FLOAT64:
        operands[1] = cython.cast(cython.p_char, cython.address(float64_divisor))
    else:
        operands[1] = cython.cast(cython.p_char, cython.address(float32_divisor))
    strides[0] = strides[2] = 8 if precision == FLOAT64 else 4
    strides[1] = 0
    loop.function(operands, cython.address(length), strides, loop.data)


@cython.cfunc
def as_contiguous(array: cnp.ndarray) -> cnp.ndarray:
    """Return `array` if it is C-contiguous and aligned, and otherwise a copy that is."""
    if cnp.PyArray_ISCARRAY_RO(array):
        return array
    return cnp.PyArray_NewCopy(array, cnp.NPY_CORDER)


@cython.cfunc
def allocate_pooled_array(
    pool: BlockPool, dtype: cnp.dtype, rank: cython.int, dims: cython.pointer[cnp.npy_intp]
) -> cnp.ndarray:
    """Return an uninitialized array, from `pool` if it is large. Call without the lock."""
    nbytes: cython.Py_ssize_t = dtype.itemsize
    for axis in range(rank):
        nbytes *= dims[axis]
    if nbytes < MIN_POOLED_BYTES:
        return new_array(dtype, rank, dims)
    with cython.critical_section(pool.lock):
        block: MemoryBlock = pool.take(nbytes)
    pool.free_evicted()
    return make_view(block, block.data, dtype, rank, dims)


@cython.cfunc
def cast_sum(total: cnp.ndarray, dtype: cnp.dtype) -> cnp.ndarray:
    """Convert a finished sum to the declared `dtype`."""
    if dtype.itemsize > 2:
        return total
    return ignore_float_errors(total.astype, dtype)
