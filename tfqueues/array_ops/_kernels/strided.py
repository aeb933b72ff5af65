"""Copies between strided views. NumPy's copy is slow if the innermost contiguous run is short."""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.stdlib import labs
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.tfqueues.array_ops._kernels.runtime import (
    WorkRange,
    allocate_empty,
    copy_row,
    run_parallel,
)

cnp.import_array()

# An axis's length, and its strides in the two arrays.
Axis = cython.struct(length=cython.Py_ssize_t, target=cython.Py_ssize_t, source=cython.Py_ssize_t)
CopyJob = cython.struct(
    target=cython.p_char,
    source=cython.p_char,
    axes=cython.pointer[Axis],
    outer_axis=cython.int,
    size=cython.Py_ssize_t,
)
BandJob = cython.struct(
    target=cython.p_char,
    source=cython.p_char,
    rows=cython.Py_ssize_t,
    row_bytes=cython.Py_ssize_t,
    size=cython.Py_ssize_t,
    lower_count=cython.Py_ssize_t,
    upper_count=cython.Py_ssize_t,
)
FiniteCopyJob = cython.struct(target=cython.p_char, source=cython.p_char, exponent_mask=uint64_t)

SHORT_RUN_LENGTH = cython.declare(cython.Py_ssize_t, 8)
CACHE_BYTES = cython.declare(cython.Py_ssize_t, 256 << 10)


def copy_array(source: cnp.ndarray) -> cnp.ndarray:
    """Return a copy of `source` in C order."""
    result: cnp.ndarray = allocate_empty(cython.cast(object, source).shape, source.descr)
    copy_into(result, source)
    return result


def as_contiguous(array: cnp.ndarray) -> cnp.ndarray:
    """Return a contiguous, aligned view or copy of `array`, whose shape others cannot change."""
    if cnp.PyArray_ISCARRAY_RO(array):
        return cython.cast(object, array).view()
    return copy_array(array)


@cython.ccall
def copy_into(target: cnp.ndarray, source: cnp.ndarray) -> object:
    """Copy `source`, a scalar or an array of the same shape and dtype, to a disjoint `target`."""
    if cnp.PyDataType_FLAGS(target.descr) & 1:  # The dtype holds references.
        cnp.PyArray_CopyInto(target, source)
        return None
    is_scalar: cython.bint = cnp.PyArray_NDIM(source) == 0
    size: cython.Py_ssize_t = cnp.PyArray_ITEMSIZE(target)
    if cnp.PyArray_ITEMSIZE(source) != size or not (
        is_scalar or cnp.PyArray_SAMESHAPE(target, source)
    ):
        raise RuntimeError("An array changed its shape or dtype during the call.")
    total_bytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(target)
    if total_bytes == 0:
        return None
    # Axes are listed innermost first. One that is contiguous with the item, or with the previous
    # axis, is merged into the item or that axis.
    axes = cython.declare(Axis[66])
    axis_count: cython.int = 0
    for axis_index in range(cnp.PyArray_NDIM(target) - 1, -1, -1):
        axis: Axis = Axis(
            cnp.PyArray_DIM(target, axis_index), cnp.PyArray_STRIDE(target, axis_index), 0
        )
        if not is_scalar:
            axis.source = cnp.PyArray_STRIDE(source, axis_index)
        if axis.length == 1:
            continue
        if axis_count == 0 and axis.target == axis.source == size:
            size *= axis.length
        elif axis_count and _can_merge_axes(axis, axes[axis_count - 1]):
            axes[axis_count - 1].length *= axis.length
        else:
            axes[axis_count] = axis
            axis_count += 1
    if axis_count == 0:  # One block of bytes.
        axes[0], axis_count, size = Axis(size, 1, 1), 1, 1
    if axis_count > 1 and axes[0].length < min(SHORT_RUN_LENGTH, axes[1].length):
        extent_bytes: cython.Py_ssize_t = axes[1].length * max(
            labs(axes[1].target), labs(axes[1].source)
        )
        if extent_bytes <= CACHE_BYTES:
            axes[0], axes[1] = axes[1], axes[0]
    first_axis: cython.pointer[Axis] = axes
    job: CopyJob = CopyJob(
        cnp.PyArray_BYTES(target), cnp.PyArray_BYTES(source), first_axis, axis_count - 1, size
    )
    run_parallel(_copy_range, cython.address(job), axes[axis_count - 1].length, total_bytes)
    return None


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _can_merge_axes(outer: Axis, inner: Axis) -> cython.bint:
    return (
        outer.target == inner.target * inner.length and outer.source == inner.source * inner.length
    )


@cython.cfunc
@cython.exceptval(check=False)
def _copy_range(context: cython.p_void, work_range: WorkRange) -> cython.bint:
    job: CopyJob = cython.cast(cython.pointer[CopyJob], context)[0]
    axis: Axis = job.axes[job.outer_axis]
    job.target += work_range.start * axis.target
    job.source += work_range.start * axis.source
    axis.length = work_range.end - work_range.start
    if job.outer_axis:
        _copy_axes(job, axis, job.axes[0])
    elif axis.target == axis.source == job.size:
        memcpy(job.target, job.source, axis.length * job.size)
    else:
        _copy_axes(job, Axis(1, 0, 0), axis)
    return True


@cython.cfunc
@cython.exceptval(check=False)
def _copy_axes(job: CopyJob, outer: Axis, run: Axis) -> cython.void:
    target: cython.p_char = job.target
    source: cython.p_char = job.source
    size: cython.Py_ssize_t = job.size
    for _ in range(outer.length):
        if job.outer_axis > 1:
            inner: CopyJob = CopyJob(target, source, job.axes, job.outer_axis - 1, size)
            _copy_axes(inner, job.axes[inner.outer_axis], run)
        elif size == 4:  # The compiler specializes the loop for each constant size.
            _copy_run(target, source, run, 4)
        elif size == 1:
            _copy_run(target, source, run, 1)
        elif size == 2:
            _copy_run(target, source, run, 2)
        elif size == 8:
            _copy_run(target, source, run, 8)
        else:
            for index in range(run.length):
                copy_row(target + index * run.target, source + index * run.source, size)
        target += outer.target
        source += outer.source


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _copy_run(
    target: cython.p_char, source: cython.p_char, run: Axis, size: cython.Py_ssize_t
) -> cython.void:
    item: cython.longlong = 0
    if run.source == 0 and run.target == size:
        memcpy(cython.address(item), source, size)
        if item == 0:
            memset(target, 0, run.length * size)
            return
        for index in range(run.length):
            memcpy(target + index * size, cython.address(item), size)
    else:
        for index in range(run.length):
            memcpy(target + index * run.target, source + index * run.source, size)


def copy_band(
    matrices: cnp.ndarray, lower_count: cython.Py_ssize_t, upper_count: cython.Py_ssize_t
) -> cnp.ndarray:
    """Copy a band of diagonals from contiguous `matrices`, and zero the other entries."""
    result: cnp.ndarray = allocate_empty(cython.cast(object, matrices).shape, matrices.descr)
    rank: cython.int = cnp.PyArray_NDIM(matrices)
    rows: cython.Py_ssize_t = cnp.PyArray_DIM(matrices, rank - 2)
    size: cython.Py_ssize_t = cnp.PyArray_ITEMSIZE(matrices)
    row_bytes: cython.Py_ssize_t = cnp.PyArray_DIM(matrices, rank - 1) * size
    target: cython.p_char = cnp.PyArray_BYTES(result)
    job: BandJob = BandJob(
        target, cnp.PyArray_BYTES(matrices), rows, row_bytes, size, lower_count, upper_count
    )
    total_bytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(result)
    run_parallel(
        _copy_band_range, cython.address(job), total_bytes // max(row_bytes, 1), total_bytes
    )
    return result


@cython.cfunc
@cython.exceptval(check=False)
def _copy_band_range(context: cython.p_void, work_range: WorkRange) -> cython.bint:
    job: BandJob = cython.cast(cython.pointer[BandJob], context)[0]
    row: cython.Py_ssize_t = work_range.start % job.rows
    for row_index in range(work_range.start, work_range.end):
        row_offset: cython.Py_ssize_t = row_index * job.row_bytes
        start: cython.Py_ssize_t = min(max(row - job.lower_count, 0) * job.size, job.row_bytes)
        end: cython.Py_ssize_t = min((row + job.upper_count + 1) * job.size, job.row_bytes)
        memset(job.target + row_offset, 0, job.row_bytes)
        copy_row(job.target + row_offset + start, job.source + row_offset + start, end - start)
        row = row + 1 if row + 1 < job.rows else 0
    return True


def copy_if_finite(source: cnp.ndarray, exponent_mask: uint64_t) -> cnp.ndarray:
    """Return a copy of contiguous IEEE floats, or None if one is a NaN or an infinity.

    `exponent_mask` has the exponent bits of each float in a 64-bit word.
    """
    result: cnp.ndarray = allocate_empty(cython.cast(object, source).shape, source.descr)
    total_bytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(result)
    job: FiniteCopyJob = FiniteCopyJob(
        cnp.PyArray_BYTES(result), cnp.PyArray_BYTES(source), exponent_mask
    )
    if not run_parallel(_copy_finite_words, cython.address(job), total_bytes // 8, total_bytes):
        return None
    tail_bytes: cython.Py_ssize_t = total_bytes % 8
    tail: uint64_t = 0
    memcpy(cython.address(tail), job.source + total_bytes - tail_bytes, tail_bytes)
    memcpy(job.target + total_bytes - tail_bytes, cython.address(tail), tail_bytes)
    return None if _find_full_exponents(tail, exponent_mask) else result


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _find_full_exponents(word: uint64_t, exponent_mask: uint64_t) -> uint64_t:
    """Add 1 to each exponent in `word`, and return the carries into the sign bits."""
    lowest_bits: uint64_t = exponent_mask & ~(exponent_mask << 1)
    return ((word & exponent_mask) + lowest_bits) & ~exponent_mask


@cython.cfunc
@cython.exceptval(check=False)
def _copy_finite_words(context: cython.p_void, work_range: WorkRange) -> cython.bint:
    job: FiniteCopyJob = cython.cast(cython.pointer[FiniteCopyJob], context)[0]
    word: uint64_t = 0
    carries: uint64_t = 0
    for index in range(work_range.start, work_range.end):
        memcpy(cython.address(word), job.source + 8 * index, 8)
        memcpy(job.target + 8 * index, cython.address(word), 8)
        carries |= _find_full_exponents(word, job.exponent_mask)
    return carries == 0
