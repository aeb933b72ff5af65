"""Gathering, scattering, partitioning and stitching of rows by index.

Every array is contiguous and aligned, and holds no references. Indices are int32 or int64. The
copies run without the GIL, so they check each of the caller's indices as they use it, in case
another thread has changed it.
"""

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.libc.stdint import int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from cython.cimports.libc.string import memchr, memset
from cython.cimports.tfqueues._kernels.capi import prefetch
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large
from cython.cimports.tfqueues.array_ops._kernels.runtime import (
    IndexArray,
    WorkRange,
    allocate_empty,
    as_index_array,
    copy_row,
    get_index,
    multiply_dims,
    prefetch_row,
    run_parallel,
)

cnp.import_array()

# Signed integers wrap as unsigned ones do, and a complex number is two floats.
Addend = cython.fused_type(uint8_t, uint16_t, uint32_t, uint64_t, cython.float, cython.double)
ScatterJob = cython.struct(
    target=cython.p_char,
    source=cython.p_char,
    flat_indices=cython.pointer[int64_t],
    count=cython.Py_ssize_t,
    row_bytes=cython.Py_ssize_t,
)
# Each batch has `table_count` tables of `limit` rows, and `indices.count` indices into each table.
GatherJob = cython.struct(
    target=cython.p_char,
    source=cython.p_char,
    indices=IndexArray,
    table_count=cython.Py_ssize_t,
    limit=cython.Py_ssize_t,
    row_bytes=cython.Py_ssize_t,
)

PREFETCH_ROWS = cython.declare(cython.Py_ssize_t, 32)
CACHE_BYTES = cython.declare(cython.Py_ssize_t, 1 << 20)
INT64 = cython.declare(cnp.dtype, np.dtype(np.int64))


def flatten_indices(indices: cnp.ndarray, count: cython.Py_ssize_t, sizes: tuple) -> object:
    """Return the C-order offsets of `count` coordinates, or None if one is outside `sizes`."""
    limits = cython.declare(uint64_t[64])
    depth: cython.Py_ssize_t = min(len(sizes), 64)
    for axis in range(depth):
        limits[axis] = sizes[axis]
    flat_indices: cnp.ndarray = allocate_empty((count,), INT64)
    offsets = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(flat_indices))
    index_array: IndexArray = as_index_array(indices)
    is_out_of_range: cython.bint = False
    thread_state: cython.p_void = release_gil_if_large(8 * count)
    if depth == 1:
        for position in range(count):
            index: uint64_t = get_index(index_array, position)
            is_out_of_range |= index >= limits[0]
            offsets[position] = index
    else:
        for position in range(count):
            offset: uint64_t = 0
            for axis in range(depth):
                index = get_index(index_array, position * depth + axis)
                is_out_of_range |= index >= limits[axis]
                offset = offset * limits[axis] + index
            offsets[position] = offset
    reacquire_gil(thread_state)
    return None if is_out_of_range else flat_indices


def gather_rows(
    params: cnp.ndarray, indices: cnp.ndarray, batch_dims: cython.int, axis: cython.int
) -> object:
    """Return the result of `gather`, or None if an index is out of range.

    If the result is empty, the indices are not checked.
    """
    shape: tuple = cython.cast(object, params).shape
    index_shape: tuple = cython.cast(object, indices).shape[batch_dims:]
    result: cnp.ndarray = allocate_empty(
        shape[:axis] + index_shape + shape[axis + 1 :], params.descr
    )
    total_bytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(result)
    table_count: cython.Py_ssize_t = multiply_dims(params, batch_dims, axis)
    limit: cython.Py_ssize_t = cnp.PyArray_DIM(params, axis)
    row_bytes: cython.Py_ssize_t = multiply_dims(params, axis + 1, len(shape))
    row_bytes *= cnp.PyArray_ITEMSIZE(params)
    index_array: IndexArray = as_index_array(indices)
    index_array.count = multiply_dims(indices, batch_dims, cnp.PyArray_NDIM(indices))
    target: cython.p_char = cnp.PyArray_BYTES(result)
    job: GatherJob = GatherJob(
        target, cnp.PyArray_BYTES(params), index_array, table_count, limit, row_bytes
    )
    row_count: cython.Py_ssize_t = total_bytes // max(row_bytes, 1)
    return (
        result if run_parallel(_gather_range, cython.address(job), row_count, total_bytes) else None
    )


@cython.cfunc
@cython.exceptval(check=False)
def _gather_range(context: cython.p_void, work_range: WorkRange) -> cython.bint:
    job: GatherJob = cython.cast(cython.pointer[GatherJob], context)[0]
    count: cython.Py_ssize_t = job.indices.count
    is_valid: cython.bint = True
    table: cython.Py_ssize_t = work_range.start // count
    batch: cython.Py_ssize_t = table // job.table_count
    row: cython.Py_ssize_t = work_range.start
    while row < work_range.end:
        indices: IndexArray = job.indices
        indices.data += (row + (batch - table) * count) * (8 if indices.is_int64 else 4)
        indices.count = min(work_range.end, (table + 1) * count) - row
        target: cython.p_char = job.target + row * job.row_bytes
        source: cython.p_char = job.source + table * job.limit * job.row_bytes
        if job.row_bytes == 4:  # The compiler specializes the loop for the most common size.
            is_valid &= _gather_table_rows(target, source, indices, job.limit, 4)
        else:
            is_valid &= _gather_table_rows(target, source, indices, job.limit, job.row_bytes)
        row += indices.count
        table += 1
        batch += table == (batch + 1) * job.table_count
    return is_valid


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _gather_table_rows(
    target: cython.p_char,
    table: cython.p_char,
    indices: IndexArray,
    limit: uint64_t,
    row_bytes: cython.Py_ssize_t,
) -> cython.bint:
    exceeds_cache: cython.bint = cython.cast(cython.Py_ssize_t, limit) * row_bytes > CACHE_BYTES
    prefetch_end: cython.Py_ssize_t = indices.count - PREFETCH_ROWS if exceeds_cache else 0
    for position in range(indices.count):
        row: uint64_t = get_index(indices, position)
        if row >= limit:
            return False
        if position < prefetch_end:
            prefetch_row(
                table + get_index(indices, position + PREFETCH_ROWS) * row_bytes, row_bytes
            )
        copy_row(target + position * row_bytes, table + row * row_bytes, row_bytes)
    return True


@cython.cfunc
@cython.exceptval(check=False)
def _make_scatter_job(
    target: cnp.ndarray, flat_indices: cnp.ndarray, updates: cnp.ndarray
) -> ScatterJob:
    count: cython.Py_ssize_t = cnp.PyArray_SIZE(flat_indices)
    return ScatterJob(
        cnp.PyArray_BYTES(target),
        cnp.PyArray_BYTES(updates),
        cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(flat_indices)),
        count,
        cnp.PyArray_NBYTES(updates) // max(count, 1),
    )


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_target_row(job: ScatterJob, position: cython.Py_ssize_t) -> cython.p_char:
    if position + PREFETCH_ROWS < job.count:
        prefetch_row(
            job.target + job.flat_indices[position + PREFETCH_ROWS] * job.row_bytes, job.row_bytes
        )
    return job.target + job.flat_indices[position] * job.row_bytes


# Each thread reads all indices, which would take longer than its copies of shorter rows.
MIN_PARALLEL_ROW_BYTES = cython.declare(cython.Py_ssize_t, 128)


def put_rows(target: cnp.ndarray, flat_indices: cnp.ndarray, updates: cnp.ndarray) -> None:
    """Write each row of `updates` to `target`, in order, at the checked `flat_indices`."""
    job: ScatterJob = _make_scatter_job(target, flat_indices, updates)
    total_bytes: cython.Py_ssize_t = job.count * job.row_bytes
    if job.row_bytes >= MIN_PARALLEL_ROW_BYTES:
        row_count: cython.Py_ssize_t = cnp.PyArray_NBYTES(target) // job.row_bytes
        run_parallel(_put_rows_in_range, cython.address(job), row_count, total_bytes)
        return
    thread_state: cython.p_void = release_gil_if_large(total_bytes)
    for position in range(job.count):
        copy_row(
            _get_target_row(job, position), job.source + position * job.row_bytes, job.row_bytes
        )
    reacquire_gil(thread_state)


@cython.cfunc
@cython.exceptval(check=False)
def _put_rows_in_range(context: cython.p_void, work_range: WorkRange) -> cython.bint:
    """Write the target rows in `work_range`. One thread gets all updates of a row, in order."""
    job: ScatterJob = cython.cast(cython.pointer[ScatterJob], context)[0]
    for position in range(job.count):
        upcoming_row: int64_t = job.flat_indices[min(position + PREFETCH_ROWS, job.count - 1)]
        if work_range.start <= upcoming_row < work_range.end:
            prefetch_row(job.target + upcoming_row * job.row_bytes, job.row_bytes)
        row: int64_t = job.flat_indices[position]
        if work_range.start <= row < work_range.end:
            copy_row(
                job.target + row * job.row_bytes,
                job.source + position * job.row_bytes,
                job.row_bytes,
            )
    return True


def add_rows(
    target: cnp.ndarray, flat_indices: cnp.ndarray, updates: cnp.ndarray, subtracts: cython.bint
) -> None:
    """Add or subtract rows. The dtype is an integer, or a real or complex float32 or float64."""
    job: ScatterJob = _make_scatter_job(target, flat_indices, updates)
    is_integer: cython.bint = cnp.PyArray_ISINTEGER(target)
    scalar_bytes: cython.Py_ssize_t = cnp.PyArray_ITEMSIZE(target) >> cnp.PyArray_ISCOMPLEX(target)
    thread_state: cython.p_void = release_gil_if_large(job.count * job.row_bytes)
    if not is_integer and scalar_bytes == 4:
        _accumulate_rows(job, cython.cast(cython.p_float, job.source), subtracts)
    elif not is_integer:
        _accumulate_rows(job, cython.cast(cython.p_double, job.source), subtracts)
    elif scalar_bytes == 1:
        _accumulate_rows(job, cython.cast(cython.pointer[uint8_t], job.source), subtracts)
    elif scalar_bytes == 2:
        _accumulate_rows(job, cython.cast(cython.pointer[uint16_t], job.source), subtracts)
    elif scalar_bytes == 4:
        _accumulate_rows(job, cython.cast(cython.pointer[uint32_t], job.source), subtracts)
    else:
        _accumulate_rows(job, cython.cast(cython.pointer[uint64_t], job.source), subtracts)
    reacquire_gil(thread_state)


@cython.cfunc
@cython.exceptval(check=False)
def _accumulate_rows(
    job: ScatterJob, addends: cython.pointer[Addend], subtracts: cython.bint
) -> cython.void:
    width: cython.Py_ssize_t = job.row_bytes // cython.sizeof(addends[0])
    for position in range(job.count):
        totals = cython.cast(cython.typeof(addends), _get_target_row(job, position))
        if subtracts:
            for column in range(width):
                totals[column] -= addends[column]
        else:
            for column in range(width):
                totals[column] += addends[column]
        addends += width


def set_one_hot(
    result: cnp.ndarray, indices: cnp.ndarray, axis: cython.int, value: cnp.ndarray
) -> bool:
    """Write `value` at each index along `axis`. Return whether all are in `[-1, depth)`."""
    index_array: IndexArray = as_index_array(indices)
    depth: uint64_t = cnp.PyArray_DIM(result, axis)
    inner_size: cython.Py_ssize_t = multiply_dims(result, axis + 1, cnp.PyArray_NDIM(result))
    size: cython.Py_ssize_t = cnp.PyArray_ITEMSIZE(result)
    target: cython.p_char = cnp.PyArray_BYTES(result)
    source: cython.p_char = cnp.PyArray_BYTES(value)
    is_valid: cython.bint = True
    thread_state: cython.p_void = release_gil_if_large(64 * index_array.count)
    for outer_index in range(index_array.count // max(inner_size, 1)):
        for column in range(inner_size):
            index: uint64_t = get_index(index_array, outer_index * inner_size + column)
            if index < depth:
                copy_row(
                    target + ((outer_index * depth + index) * inner_size + column) * size,
                    source,
                    size,
                )
            elif index + 1 != 0:
                is_valid = False
    reacquire_gil(thread_state)
    return is_valid


PartitionCursor = cython.struct(next=cython.p_char, end=cython.p_char)
# An input's priority is its 1-based position. `StitchOutput.priorities` holds the highest priority
# that has written each row, or 0.
StitchInput = cython.struct(indices=IndexArray, rows=cython.p_char, priority=cython.uchar)
StitchOutput = cython.struct(
    rows=cython.p_char, count=uint64_t, row_bytes=cython.Py_ssize_t, priorities=cython.p_uchar
)

STITCH_PREFETCH_ROWS = cython.declare(cython.Py_ssize_t, 64)
PREFETCH_BYTES = cython.declare(cython.Py_ssize_t, 2048)
ROUND_BYTES = cython.declare(cython.Py_ssize_t, 128 << 10)
MAX_PRIORITY = cython.declare(cython.Py_ssize_t, 255)


@cython.cfunc
@cython.exceptval(-1)
def _count_row_bytes(row_shape: tuple, dtype: cnp.dtype) -> cython.Py_ssize_t:
    total: cython.Py_ssize_t = dtype.itemsize
    for size in row_shape:
        total *= size
    return total


def partition_rows(data: cnp.ndarray, ids: cnp.ndarray, count: cython.Py_ssize_t) -> object:
    """Return the rows of `data` for each of `count` ids, or None if an id is out of range."""
    row_shape: tuple = cython.cast(object, data).shape[1:]
    row_bytes: cython.Py_ssize_t = _count_row_bytes(row_shape, data.descr)
    sizes: cnp.ndarray = np.zeros(count, np.int64)
    row_counts = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(sizes))
    index_array: IndexArray = as_index_array(ids)
    for position in range(index_array.count):
        partition_id: uint64_t = get_index(index_array, position)
        if partition_id >= cython.cast(uint64_t, count):
            return None
        row_counts[partition_id] += 1
    scratch: cnp.ndarray = np.empty((count, 2), np.intp)
    cursors = cython.cast(cython.pointer[PartitionCursor], cnp.PyArray_DATA(scratch))
    parts = []
    for part_index in range(count):
        part: cnp.ndarray = allocate_empty((row_counts[part_index], *row_shape), data.descr)
        cursors[part_index].next = cnp.PyArray_BYTES(part)
        cursors[part_index].end = cursors[part_index].next + row_counts[part_index] * row_bytes
        parts.append(part)
    if row_bytes and not _distribute_rows(
        cursors, count, index_array, cnp.PyArray_BYTES(data), row_bytes
    ):
        raise RuntimeError("dynamic_partition: the partitions changed during the call.")
    return parts


@cython.cfunc
@cython.exceptval(check=False)
def _distribute_rows(
    cursors: cython.pointer[PartitionCursor],
    count: uint64_t,
    ids: IndexArray,
    source: cython.p_char,
    row_bytes: cython.Py_ssize_t,
) -> cython.bint:
    is_consistent: cython.bint = True
    thread_state: cython.p_void = release_gil_if_large(ids.count * row_bytes)
    for position in range(ids.count):
        partition_id: uint64_t = get_index(ids, position)
        if partition_id >= count or cursors[partition_id].next == cursors[partition_id].end:
            is_consistent = False
            break
        target: cython.p_char = cursors[partition_id].next
        cursors[partition_id].next = target + row_bytes
        prefetch(source + PREFETCH_BYTES)
        prefetch(target + 512, 1)
        copy_row(target, source, row_bytes)
        source += row_bytes
    reacquire_gil(thread_state)
    return is_consistent


def stitch_rows(indices: list, data: list, count: cython.Py_ssize_t) -> object:
    """Return `count` rows: for each index its last row in `data`, or zeros if it has none."""
    row_shape: tuple = data[0].shape[1:]
    dtype: cnp.dtype = data[0].dtype
    row_bytes: cython.Py_ssize_t = _count_row_bytes(row_shape, dtype)
    input_row_count: cython.Py_ssize_t = 0
    for input_indices in indices:
        input_row_count += input_indices.size
    if row_bytes == 0 or count > 2 * input_row_count:
        # Most rows are unwritten, and zeroed pages that are never touched cost nothing.
        result: cnp.ndarray = np.zeros((count, *row_shape), dtype)
        priorities: cnp.ndarray = None
    else:
        result = allocate_empty((count, *row_shape), dtype)
        priorities = np.zeros(count, np.uint8)
    output: StitchOutput = StitchOutput(cnp.PyArray_BYTES(result), count, row_bytes, cython.NULL)
    input_count: cython.Py_ssize_t = len(indices)
    # Each input usually spans the result, so a round-robin order writes each region while cached.
    round_count: cython.Py_ssize_t = 1
    if priorities is not None:
        output.priorities = cython.cast(cython.p_uchar, cnp.PyArray_DATA(priorities))
        if input_count <= MAX_PRIORITY:
            round_count += min(count, count * row_bytes // ROUND_BYTES)
    scratch: cnp.ndarray = np.empty(input_count * cython.sizeof(StitchInput), np.uint8)
    inputs = cython.cast(cython.pointer[StitchInput], cnp.PyArray_DATA(scratch))
    for input_index in range(input_count):
        inputs[input_index].indices = as_index_array(indices[input_index])
        inputs[input_index].rows = cnp.PyArray_BYTES(data[input_index])
        inputs[input_index].priority = min(input_index + 1, MAX_PRIORITY)
    is_consistent: cython.bint = True
    thread_state: cython.p_void = release_gil_if_large(input_row_count * row_bytes)
    for round_index in range(round_count):
        for input_index in range(input_count):
            rows_per_round: cython.Py_ssize_t = inputs[input_index].indices.count // round_count + 1
            is_consistent &= _scatter_input(
                output,
                inputs[input_index],
                round_index * rows_per_round,
                (round_index + 1) * rows_per_round,
            )
    _zero_unwritten_rows(output)
    reacquire_gil(thread_state)
    if not is_consistent:
        raise RuntimeError("dynamic_stitch: the indices changed during the call.")
    return result


@cython.cfunc
@cython.exceptval(check=False)
def _scatter_input(
    output: StitchOutput,
    stitch_input: StitchInput,
    start: cython.Py_ssize_t,
    end: cython.Py_ssize_t,
) -> cython.bint:
    row_bytes: cython.Py_ssize_t = output.row_bytes
    for position in range(start, min(end, stitch_input.indices.count)):
        row: uint64_t = get_index(stitch_input.indices, position)
        if row >= output.count:
            return False
        if position + STITCH_PREFETCH_ROWS < stitch_input.indices.count:
            upcoming_row = (
                output.rows
                + get_index(stitch_input.indices, position + STITCH_PREFETCH_ROWS) * row_bytes
            )
            for offset in range(0, min(row_bytes, 256), 64):
                prefetch(upcoming_row + offset, 1)
        if output.priorities != cython.NULL:
            if output.priorities[row] > stitch_input.priority:
                continue
            output.priorities[row] = stitch_input.priority
        source: cython.p_char = stitch_input.rows + position * row_bytes
        prefetch(source + PREFETCH_BYTES)
        copy_row(output.rows + row * row_bytes, source, row_bytes)
    return True


@cython.cfunc
@cython.exceptval(check=False)
def _zero_unwritten_rows(output: StitchOutput) -> cython.void:
    if (
        output.priorities != cython.NULL
        and memchr(output.priorities, 0, output.count) != cython.NULL
    ):
        for row in range(output.count):
            if not output.priorities[row]:
                memset(output.rows + row * output.row_bytes, 0, output.row_bytes)
