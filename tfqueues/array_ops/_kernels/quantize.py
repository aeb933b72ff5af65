"""Quantization of values with per-channel parameters from `quantization_params`.

Arrays are contiguous and aligned. The channels alternate, in runs of `inner_size` elements. The
loops process branch-free blocks, with the parameters expanded for each element, so that they
vectorize whichever axis holds the channels.
"""

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.libc.math import INFINITY, copysign, copysignf, fabs, fabsf
from cython.cimports.libc.stdint import int8_t, int16_t, int32_t, uint8_t, uint16_t
from cython.cimports.libc.string import memset
from cython.cimports.tfqueues.array_ops._kernels.quantize import (
    _AWAY,
    _NONE,
    _TO_EVEN,
    _UP,
    Rounding,
)
from cython.cimports.tfqueues.array_ops._kernels.runtime import (
    MAX_THREADS,
    WorkRange,
    allocate_empty,
    allocate_zeros,
    run_parallel,
)

cnp.import_array()

Real = cython.fused_type(cython.float, cython.double)
QuantizedInteger = cython.fused_type(int8_t, uint8_t, int16_t, uint16_t, int32_t)
Operand = cython.struct(data=cython.p_char, type=cython.int, size=cython.Py_ssize_t)
# The elements form `rows` rows of `period` columns, and each column belongs to one channel. A unit
# of work is a block of 256 columns in one row. Consecutive units are in consecutive rows.
QuantizationJob = cython.struct(
    target=Operand,
    source=Operand,
    params=Operand,
    count=cython.Py_ssize_t,
    inner_size=cython.Py_ssize_t,
    channels=cython.Py_ssize_t,
    period=cython.Py_ssize_t,
    rows=cython.Py_ssize_t,
    rounding=cython.int,
    gradients=cython.p_float,
    sums=cython.p_double,
)
ColumnBlock = cython.struct(
    column=cython.Py_ssize_t, first=cython.Py_ssize_t, count=cython.Py_ssize_t
)

FLOAT64 = cython.declare(cnp.dtype, np.dtype(np.float64))
NO_ROUNDING, HALF_TO_EVEN, HALF_UP, HALF_AWAY_FROM_ZERO = _NONE, _TO_EVEN, _UP, _AWAY


@cython.cfunc
@cython.exceptval(check=False)
def _make_operand(array: cnp.ndarray) -> Operand:
    return Operand(cnp.PyArray_BYTES(array), cnp.PyArray_TYPE(array), cnp.PyArray_ITEMSIZE(array))


@cython.cfunc
@cython.exceptval(check=False)
def _plan_job(
    job: cython.pointer[QuantizationJob],
    result: cnp.ndarray,
    values: cnp.ndarray,
    params: cnp.ndarray,
    inner_size: cython.Py_ssize_t,
) -> cython.Py_ssize_t:
    """Initialize `job`, and return its number of work units."""
    job.target, job.source, job.params = (
        _make_operand(result),
        _make_operand(values),
        _make_operand(params),
    )
    job.count, job.channels = cnp.PyArray_SIZE(values), cnp.PyArray_DIM(params, 0)
    if job.count == 0:
        return 0
    job.inner_size = 256 if job.channels == 1 else inner_size
    job.period = job.channels * job.inner_size
    job.period *= max(256 // job.period, 1)
    job.rows = (job.count + job.period - 1) // job.period
    return (job.period + 255) // 256 * job.rows


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_block(job: cython.pointer[QuantizationJob], unit: cython.Py_ssize_t) -> ColumnBlock:
    column: cython.Py_ssize_t = unit // job.rows * 256
    first: cython.Py_ssize_t = unit % job.rows * job.period + column
    return ColumnBlock(column, first, min(256, job.period - column, job.count - first))


@cython.cfunc
@cython.exceptval(check=False)
def _expand_params(
    table: cython.pointer[Real], job: cython.pointer[QuantizationJob], column: cython.Py_ssize_t
) -> cython.void:
    """Fill 7 rows of 256 in `table` with the parameters of the elements from `column` on."""
    params = cython.cast(cython.typeof(table), job.params.data)
    channel: cython.Py_ssize_t = column // job.inner_size % job.channels
    filled_count: cython.Py_ssize_t = 0
    end: cython.Py_ssize_t = job.inner_size - column % job.inner_size
    while filled_count < 256:
        for field in range(7):
            parameter: Real = params[7 * channel + field]
            table[256 * field + filled_count] = parameter
            for index in range(filled_count + 1, min(end, 256)):
                table[256 * field + index] = parameter
        filled_count, end = end, end + job.inner_size
        channel = channel + 1 if channel + 1 < job.channels else 0


def quantize_values(
    values: cnp.ndarray,
    params: cnp.ndarray,
    inner_size: cython.Py_ssize_t,
    rounding: cython.int,
    dtype: cnp.dtype,
) -> cnp.ndarray:
    """Apply `params` to `values`, and return the result as `dtype`.

    `values` and `dtype` have the dtype of `params`. If that is float32, either can instead be a
    `QuantizedInteger`.
    """
    result: cnp.ndarray = allocate_empty(cython.cast(object, values).shape, dtype)
    job = cython.declare(QuantizationJob)
    unit_count: cython.Py_ssize_t = _plan_job(
        cython.address(job), result, values, params, inner_size
    )
    job.rounding = rounding
    run_parallel(_quantize_range, cython.address(job), unit_count, 8 * job.count)
    return result


@cython.cfunc
@cython.exceptval(check=False)
def _quantize_range(context: cython.p_void, work_range: WorkRange) -> cython.bint:
    job = cython.cast(cython.pointer[QuantizationJob], context)
    float_table = cython.declare(cython.float[2304])
    double_table = cython.declare(cython.double[2304])
    if job.params.size == 8:
        _quantize_typed_range(cython.cast(cython.p_double, double_table), job, work_range)
    else:
        _quantize_typed_range(cython.cast(cython.p_float, float_table), job, work_range)
    return True


@cython.cfunc
@cython.exceptval(check=False)
def _quantize_typed_range(
    table: cython.pointer[Real], job: cython.pointer[QuantizationJob], work_range: WorkRange
) -> cython.void:
    """Quantize `work_range`. Two extra rows of `table` buffer conversions from and to integers."""
    for unit in range(work_range.start, work_range.end):
        block: ColumnBlock = _get_block(job, unit)
        if unit == work_range.start or block.first == block.column:
            _expand_params(table, job, block.column)
        source: cython.p_char = job.source.data + block.first * job.source.size
        target: cython.p_char = job.target.data + block.first * job.target.size
        values = cython.cast(cython.typeof(table), source)
        results = cython.cast(cython.typeof(table), target)
        if Real is cython.float and job.source.type != cnp.NPY_FLOAT32:
            values = table + 1792
            _convert_block(values, source, job.source.type, block.count, False)
        if Real is cython.float and job.target.type != cnp.NPY_FLOAT32:
            results = table + 2048
        if job.rounding == _TO_EVEN:  # The compiler specializes the loop for each mode.
            _quantize_block(results, values, table, block.count, _TO_EVEN)
        elif job.rounding == _UP:
            _quantize_block(results, values, table, block.count, _UP)
        elif job.rounding == _AWAY:
            _quantize_block(results, values, table, block.count, _AWAY)
        else:
            for index in range(block.count):
                results[index] = _apply_affine(values[index], table + index)
        if Real is cython.float and job.target.type != cnp.NPY_FLOAT32:
            _convert_block(results, target, job.target.type, block.count, True)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _quantize_block(
    results: cython.pointer[Real],
    values: cython.pointer[Real],
    table: cython.pointer[Real],
    count: cython.Py_ssize_t,
    rounding: Rounding,
) -> cython.void:
    for index in range(count):
        value: Real = table[index] if values[index] < table[index] else values[index]
        value = table[256 + index] if value > table[256 + index] else value
        value = _round_value(_apply_affine(value, table + index), rounding)
        results[index] = (value + table[1280 + index]) * table[1536 + index]


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _apply_affine(value: Real, params: cython.pointer[Real]) -> Real:
    return (value - params[512]) * params[768] + params[1024]


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _copy_sign(magnitude: Real, sign: Real) -> Real:
    if Real is cython.float:
        return copysignf(magnitude, sign)
    else:
        return copysign(magnitude, sign)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _round_value(value: Real, rounding: Rounding) -> Real:
    """Round `value`. Adding the smallest float that has no fraction bits rounds half to even."""
    if Real is cython.float:
        rounding_constant: Real = 8388608.0
        magnitude: Real = fabsf(value)
    else:
        rounding_constant = 4503599627370496.0
        magnitude = fabs(value)
    zero: Real = 0
    half: Real = 0.5
    one: Real = 1
    rounding_constant = rounding_constant if magnitude < rounding_constant else zero
    nearest: Real = (magnitude + rounding_constant) - rounding_constant
    if rounding == _AWAY:
        nearest += one if magnitude - nearest == half else zero
    nearest = _copy_sign(nearest, value)
    if rounding == _UP:
        nearest += one if value - nearest == half else zero
    return nearest


@cython.cfunc
@cython.exceptval(check=False)
def _convert_block(
    block: cython.p_float,
    integers: cython.p_void,
    type: cython.int,
    count: cython.Py_ssize_t,
    to_integers: cython.bint,
) -> cython.void:
    if type == cnp.NPY_UINT8:
        _convert_typed_block(
            block, cython.cast(cython.pointer[uint8_t], integers), count, to_integers, 0, 255
        )
    elif type == cnp.NPY_INT8:
        _convert_typed_block(
            block, cython.cast(cython.pointer[int8_t], integers), count, to_integers, -128, 127
        )
    elif type == cnp.NPY_UINT16:
        _convert_typed_block(
            block, cython.cast(cython.pointer[uint16_t], integers), count, to_integers, 0, 65535
        )
    elif type == cnp.NPY_INT16:
        _convert_typed_block(
            block, cython.cast(cython.pointer[int16_t], integers), count, to_integers, -32768, 32767
        )
    else:
        # The largest float32 that fits in int32.
        max_value: cython.float = 2147483520.0
        _convert_typed_block(
            block,
            cython.cast(cython.pointer[int32_t], integers),
            count,
            to_integers,
            -max_value - 128,
            max_value,
        )


@cython.cfunc
@cython.exceptval(check=False)
def _convert_typed_block(
    block: cython.p_float,
    integers: cython.pointer[QuantizedInteger],
    count: cython.Py_ssize_t,
    to_integers: cython.bint,
    quantized_min: cython.float,
    quantized_max: cython.float,
) -> cython.void:
    if not to_integers:
        for index in range(count):
            block[index] = integers[index]
        return
    # The first comparison also maps NaN to `quantized_min`.
    for index in range(count):
        value: cython.float = block[index] if block[index] > quantized_min else quantized_min
        integers[index] = cython.cast(int32_t, value if value < quantized_max else quantized_max)


def split_gradients(
    gradients: cnp.ndarray, inputs: cnp.ndarray, params: cnp.ndarray
) -> tuple[cnp.ndarray, cnp.ndarray]:
    """Return the gradients of unclipped inputs, and per-channel sums for inputs below and above.

    All arrays are float32, and the last axis holds the channels.
    """
    result: cnp.ndarray = allocate_empty(cython.cast(object, inputs).shape, inputs.descr)
    job = cython.declare(QuantizationJob)
    unit_count: cython.Py_ssize_t = _plan_job(cython.address(job), result, inputs, params, 1)
    sums: cnp.ndarray = allocate_zeros((MAX_THREADS, 2, job.channels), FLOAT64)
    job.gradients = cython.cast(cython.p_float, cnp.PyArray_DATA(gradients))
    job.sums = cython.cast(cython.p_double, cnp.PyArray_DATA(sums))
    run_parallel(_split_gradient_range, cython.address(job), unit_count, 8 * job.count)
    clipped_sums: cnp.ndarray = allocate_empty((2, job.channels), inputs.descr)
    for index in range(2 * job.channels):
        total: cython.double = 0
        for thread_index in range(MAX_THREADS):
            total += job.sums[2 * job.channels * thread_index + index]
        cython.cast(cython.p_float, cnp.PyArray_DATA(clipped_sums))[index] = total
    return result, clipped_sums


@cython.cfunc
@cython.exceptval(check=False)
def _split_gradient_range(context: cython.p_void, work_range: WorkRange) -> cython.bint:
    job = cython.cast(cython.pointer[QuantizationJob], context)
    sums: cython.p_double = job.sums + 2 * job.channels * work_range.thread_index
    table = cython.declare(cython.float[1792])
    # For each column, the gradient sums of inputs below and above the range, since the last flush.
    clipped = cython.declare(cython.float[512])
    memset(clipped, 0, cython.sizeof(clipped))
    zero: cython.float = 0
    for unit in range(work_range.start, work_range.end):
        block: ColumnBlock = _get_block(job, unit)
        if unit == work_range.start or block.first == block.column:
            _expand_params(cython.cast(cython.p_float, table), job, block.column)
            for index in range(256):
                if table[1536 + index] == 0:  # An unset range clips no gradient.
                    table[index], table[256 + index] = -INFINITY, INFINITY
        values = cython.cast(cython.p_float, job.source.data) + block.first
        input_gradients = cython.cast(cython.p_float, job.target.data) + block.first
        gradients: cython.p_float = job.gradients + block.first
        for index in range(block.count):
            value: cython.float = values[index]
            gradient: cython.float = gradients[index]
            masked_gradient: cython.float = gradient if value >= table[index] else zero
            clipped[index] += gradient if value < table[index] else zero
            clipped[256 + index] += gradient if value > table[256 + index] else zero
            input_gradients[index] = masked_gradient if value <= table[256 + index] else zero
        if (unit + 1) % 128 == 0 or (unit + 1) % job.rows == 0 or unit + 1 == work_range.end:
            channel: cython.Py_ssize_t = block.column % job.channels
            for index in range(256):
                sums[channel] += clipped[index]
                sums[job.channels + channel] += clipped[256 + index]
                channel = channel + 1 if channel + 1 < job.channels else 0
            memset(clipped, 0, cython.sizeof(clipped))
    return True
