"""Reversal, binary search and edit distance for each sequence of a batch.

Every array is contiguous and aligned.
"""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import int32_t, int64_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large
from cython.cimports.tfqueues.array_ops._kernels.runtime import (
    IndexArray,
    allocate_empty,
    as_index_array,
    copy_row,
    multiply_dims,
    set_index,
)

cnp.import_array()

Key = cython.fused_type(int32_t, int64_t, uint64_t, cython.float, cython.double)
SearchJob = cython.struct(
    values=cython.p_char,
    result=IndexArray,
    rows=cython.Py_ssize_t,
    length=cython.Py_ssize_t,
    is_upper_bound=cython.bint,
)


def reverse_prefixes(
    array: cnp.ndarray, lengths: cnp.ndarray, seq_axis: cython.int, batch_axis: cython.int
) -> cnp.ndarray:
    """Reverse each sequence's prefix. `lengths` is a private, bounds-checked int64 array."""
    result: cnp.ndarray = allocate_empty(cython.cast(object, array).shape, array.descr)
    total_bytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(array)
    first_axis: cython.int = min(seq_axis, batch_axis)
    second_axis: cython.int = max(seq_axis, batch_axis)
    outer_size: cython.Py_ssize_t = multiply_dims(array, 0, first_axis) if total_bytes else 0
    first_size: cython.Py_ssize_t = cnp.PyArray_DIM(array, first_axis)
    middle_size: cython.Py_ssize_t = multiply_dims(array, first_axis + 1, second_axis)
    second_size: cython.Py_ssize_t = cnp.PyArray_DIM(array, second_axis)
    size: cython.Py_ssize_t = multiply_dims(array, second_axis + 1, cnp.PyArray_NDIM(array))
    size *= cnp.PyArray_ITEMSIZE(array)
    length_data = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(lengths))
    source: cython.p_char = cnp.PyArray_BYTES(array)
    target: cython.p_char = cnp.PyArray_BYTES(result)
    thread_state: cython.p_void = release_gil_if_large(total_bytes)
    for _outer in range(outer_size):
        for index in range(first_size):
            for _middle in range(middle_size):
                if first_axis == seq_axis:
                    for sequence in range(second_size):
                        step_offset: cython.Py_ssize_t = length_data[sequence] - 1 - 2 * index
                        step_offset *= index < length_data[sequence]
                        source_row = (
                            source + (step_offset * middle_size * second_size + sequence) * size
                        )
                        copy_row(target + sequence * size, source_row, size)
                elif size == 4:  # The compiler specializes the loop for this common size.
                    _reverse_prefix(target, source, length_data[index], second_size, 4)
                else:
                    _reverse_prefix(target, source, length_data[index], second_size, size)
                source += second_size * size
                target += second_size * size
    reacquire_gil(thread_state)
    return result


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _reverse_prefix(
    target: cython.p_char,
    source: cython.p_char,
    length: cython.Py_ssize_t,
    count: cython.Py_ssize_t,
    size: cython.Py_ssize_t,
) -> cython.void:
    for step in range(length):
        copy_row(target + step * size, source + (length - 1 - step) * size, size)
    memcpy(target + length * size, source + length * size, (count - length) * size)


def search_rows(
    rows: cnp.ndarray, values: cnp.ndarray, result: cnp.ndarray, is_upper_bound: cython.bint
) -> None:
    """Write the insertion index of each value in its sorted row. No matrix may be empty."""
    job: SearchJob = SearchJob(
        cnp.PyArray_BYTES(values),
        as_index_array(result),
        cnp.PyArray_DIM(rows, 0),
        cnp.PyArray_DIM(rows, 1),
        is_upper_bound,
    )
    keys: cython.p_char = cnp.PyArray_BYTES(rows)
    is_64_bit: cython.bint = cnp.PyArray_ITEMSIZE(rows) == 8
    is_float: cython.bint = cnp.PyArray_ISFLOAT(rows)
    is_signed: cython.bint = cnp.PyArray_ISSIGNED(rows)
    thread_state: cython.p_void = release_gil_if_large(64 * job.result.count)
    if is_float and is_64_bit:
        _search_typed_rows(job, cython.cast(cython.p_double, keys))
    elif is_float:
        _search_typed_rows(job, cython.cast(cython.p_float, keys))
    elif not is_signed:
        _search_typed_rows(job, cython.cast(cython.pointer[uint64_t], keys))
    elif is_64_bit:
        _search_typed_rows(job, cython.cast(cython.pointer[int64_t], keys))
    else:
        _search_typed_rows(job, cython.cast(cython.pointer[int32_t], keys))
    reacquire_gil(thread_state)


@cython.cfunc
@cython.exceptval(check=False)
def _search_typed_rows(job: SearchJob, keys: cython.pointer[Key]) -> cython.void:
    """Bisect for 16 values in lockstep and without branches, so that their loads overlap."""
    values = cython.cast(cython.typeof(keys), job.values)
    width: cython.Py_ssize_t = job.result.count // job.rows
    starts = cython.declare(cython.Py_ssize_t[16])
    for row in range(job.rows):
        for first in range(row * width, (row + 1) * width, 16):
            lanes: cython.Py_ssize_t = min(16, (row + 1) * width - first)
            for lane in range(16):
                starts[lane] = 0
            candidate_count: cython.Py_ssize_t = job.length + 1
            while candidate_count > 1:
                half: cython.Py_ssize_t = candidate_count >> 1
                for lane in range(lanes):
                    key: Key = keys[starts[lane] + half - 1]
                    value: Key = values[first + lane]
                    advances: cython.Py_ssize_t = (
                        not value < key if job.is_upper_bound else key < value
                    )
                    starts[lane] += half & -advances
                candidate_count -= half
            for lane in range(lanes):
                set_index(job.result, first + lane, starts[lane])
        keys += job.length


# The unread tokens of one sparse tensor are `tokens[next:end]`.
TokenCursor = cython.struct(
    offsets=cython.pointer[int64_t], next=cython.Py_ssize_t, end=cython.Py_ssize_t
)


def is_sorted(offsets: cnp.ndarray) -> bool:
    offset_data = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(offsets))
    is_ascending: cython.bint = True
    for index in range(1, cnp.PyArray_SIZE(offsets)):
        is_ascending &= offset_data[index - 1] <= offset_data[index]
    return is_ascending


def fill_distances(
    result: cnp.ndarray,
    distance: object,
    tokens: object,
    hypothesis_offsets: cnp.ndarray,
    truth_offsets: cnp.ndarray,
    width: int64_t,
    normalize: cython.bint,
) -> None:
    """Write the float32 distance of each row that has any tokens.

    `tokens` holds the hypothesis tokens and then the truth tokens. Their int64 offsets are sorted,
    and refer to a dense array with rows of `width` elements.
    """
    distances = cython.cast(cython.p_float, cnp.PyArray_DATA(result))
    hypothesis_cursor: TokenCursor = _make_token_cursor(hypothesis_offsets, 0)
    truth_cursor: TokenCursor = _make_token_cursor(truth_offsets, hypothesis_cursor.end)
    while hypothesis_cursor.next < hypothesis_cursor.end or truth_cursor.next < truth_cursor.end:
        row: int64_t = min(_peek_offset(hypothesis_cursor), _peek_offset(truth_cursor)) // width
        hypothesis = _read_tokens(cython.address(hypothesis_cursor), tokens, (row + 1) * width)
        truth = _read_tokens(cython.address(truth_cursor), tokens, (row + 1) * width)
        edit_count: cython.float = distance(hypothesis, truth)
        length: cython.float = len(truth)
        distances[row] = (
            edit_count if not normalize else edit_count / length if length else INFINITY
        )


@cython.cfunc
@cython.exceptval(check=False)
def _make_token_cursor(offsets: cnp.ndarray, first: cython.Py_ssize_t) -> TokenCursor:
    offset_data = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(offsets))
    return TokenCursor(offset_data, first, first + cnp.PyArray_SIZE(offsets))


@cython.cfunc
@cython.exceptval(check=False)
def _peek_offset(cursor: TokenCursor) -> int64_t:
    return cursor.offsets[0] if cursor.next < cursor.end else 0x7FFFFFFFFFFFFFFF


@cython.cfunc
def _read_tokens(cursor: cython.pointer[TokenCursor], tokens: object, limit: int64_t) -> object:
    first: cython.Py_ssize_t = cursor.next
    while _peek_offset(cursor[0]) < limit:
        cursor.offsets += 1
        cursor.next += 1
    return tokens[first : cursor.next]
