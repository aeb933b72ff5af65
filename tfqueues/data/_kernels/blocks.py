"""Loops over blocks of elements that have no NumPy equivalent: swapping, copying and comparing."""

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memcpy

from tfqueues._specs.tree import check_depth
from tfqueues._utils.dataclass_fields import get_fields, is_dataclass_instance

cnp.import_array()

# The number of representatives with which `find_representatives` compares an element.
MAX_COMPARED_COUNT = cython.declare(cython.Py_ssize_t, 8)
TIMEDELTA = cython.declare(object, np.timedelta64)
MAX_DEPTH = cython.declare(cython.int, 96)


@cython.cfunc
def _get_slot_pointer(slots: cnp.ndarray, count: cython.Py_ssize_t) -> cython.pointer[int64_t]:
    is_valid = cnp.PyArray_TYPE(slots) == cnp.NPY_INT64 and cnp.PyArray_ISCARRAY_RO(slots)
    if not is_valid or cnp.PyArray_SIZE(slots) != count:
        raise ValueError("slots must be a contiguous int64 array with one item per element.")
    return cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(slots))


def swap_rows(buffer: cnp.ndarray, slots: cnp.ndarray, rows: cnp.ndarray) -> None:
    """Swap `rows[i]` with `buffer[slots[i]]` for each i in order, skipping out-of-range slots."""
    shape: tuple = cython.cast(object, rows).shape
    if not (
        cnp.PyArray_ISCARRAY(buffer)
        and cnp.PyArray_ISCARRAY(rows)
        and buffer.dtype == rows.dtype
        and cnp.PyArray_NDIM(buffer) == cnp.PyArray_NDIM(rows) > 0
        and cython.cast(object, buffer).shape[1:] == shape[1:]
    ):
        raise ValueError("buffer and rows must be contiguous, writable and of one row type.")
    count: cython.Py_ssize_t = len(rows)
    capacity: cython.size_t = len(buffer)
    slot_indices: cython.pointer[int64_t] = _get_slot_pointer(slots, count)
    byte_count: cython.Py_ssize_t = cnp.PyArray_NBYTES(rows) // max(count, 1)
    # A swap does not change reference counts, so object pointers are moved as plain bytes.
    for index in range(count):
        if cython.cast(cython.size_t, slot_indices[index]) < capacity:
            buffer_row: cython.p_char = cnp.PyArray_BYTES(buffer) + slot_indices[index] * byte_count
            _swap_bytes(buffer_row, cnp.PyArray_BYTES(rows) + index * byte_count, byte_count)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _swap_bytes(
    first: cython.p_char, second: cython.p_char, byte_count: cython.Py_ssize_t
) -> cython.void:
    scratch = cython.declare(cython.char[1024])
    if byte_count == 8:
        memcpy(scratch, first, 8)
        memcpy(first, second, 8)
        memcpy(second, scratch, 8)
        return
    offset: cython.Py_ssize_t = 0
    while offset < byte_count:
        chunk_bytes: cython.Py_ssize_t = min(byte_count - offset, 1024)
        memcpy(scratch, first + offset, chunk_bytes)
        memcpy(first + offset, second + offset, chunk_bytes)
        memcpy(second + offset, scratch, chunk_bytes)
        offset += chunk_bytes


def swap_items(buffer: list, slots: cnp.ndarray, items: list) -> None:
    """Like `swap_rows`, for lists."""
    slot_indices: cython.pointer[int64_t] = _get_slot_pointer(slots, len(items))
    for index in range(len(items)):
        slot: cython.Py_ssize_t = slot_indices[index]
        if 0 <= slot < len(buffer):
            buffer[slot], items[index] = items[index], buffer[slot]


def copy_trees(elements: list, copy_other: object) -> list:
    """Copy the arrays, tuples and dicts in `elements`. `copy_other` copies other mutable values."""
    return _copy_items(elements, copy_other, 0)


@cython.cfunc
def _copy_items(items: object, copy_other: object, depth: cython.int) -> list:
    copies: list = []
    for item in items:
        copies.append(_copy_value(item, copy_other, depth))
    return copies


@cython.cfunc
def _copy_object_array(array: cnp.ndarray, copy_other: object, depth: cython.int) -> object:
    result: cnp.ndarray = cnp.PyArray_NewCopy(array, cnp.NPY_CORDER)
    items = cython.cast(cython.pointer[cython.p_void], cnp.PyArray_DATA(result))
    for index in range(cnp.PyArray_SIZE(result)):
        item = cython.cast(object, items[index])
        if type(item) is not bytes and type(item) is not str:
            result.reshape(-1)[index] = _copy_value(item, copy_other, depth)
    return result


@cython.cfunc
def _copy_value(value: object, copy_other: object, depth: cython.int) -> object:
    cls = type(value)
    if cnp.PyArray_CheckExact(value):
        if cnp.PyArray_ISOBJECT(value):
            check_depth(depth)
            return _copy_object_array(value, copy_other, depth + 1)
        return cnp.PyArray_NewCopy(value, cnp.NPY_CORDER)
    if cls is int or cls is float or cls is bytes or cls is str or isinstance(value, cnp.number):
        return value
    if cls is tuple and depth < MAX_DEPTH:
        return tuple(_copy_items(value, copy_other, depth + 1))
    if cls is dict and depth < MAX_DEPTH:
        return {
            key: _copy_value(item, copy_other, depth + 1)
            for key, item in cython.cast(dict, value).items()
        }
    return copy_other(value)


def find_representatives(elements: list) -> list:
    """Return the first element of each structure, dtype and rank. Duplicates may occur."""
    representatives: list = []
    for element in elements:
        for index in range(min(len(representatives), MAX_COMPARED_COUNT)):
            if _has_same_spec(representatives[index], element, False, 0):
                break
        else:
            representatives.append(element)
    return representatives


def has_same_spec(first: object, second: object, compare_shapes: cython.bint) -> bool:
    """Return True only if the structures, dtypes and ranks (or shapes) are certainly equal."""
    return _has_same_spec(first, second, compare_shapes, 0)


@cython.cfunc
@cython.exceptval(-1)
def _has_same_spec(
    first: object, second: object, compare_shapes: cython.bint, depth: cython.int
) -> cython.int:
    cls = type(first)
    if cls is not type(second) or depth > MAX_DEPTH:
        return False
    if cnp.PyArray_CheckExact(first):
        return _has_same_array_spec(first, second, compare_shapes)
    if cls is int or cls is float or cls is bool or cls is bytes or cls is str:
        return True
    if isinstance(first, (cnp.floating, cnp.signedinteger)) and cls is not TIMEDELTA:
        return True
    if cls is not tuple and cls is not dict and cls is not list and _is_dataclass(first):
        first, second = get_fields(first), get_fields(second)
    if isinstance(first, dict):
        if list(first) != list(second):
            return False
        first, second = tuple(first.values()), tuple(second.values())
    if isinstance(first, (tuple, list)):
        if len(first) == len(second):
            for index in range(len(first)):
                if not _has_same_spec(first[index], second[index], compare_shapes, depth + 1):
                    return False
            return True
        if (
            compare_shapes
            or cls is not list
            or not first
            or not second
            or isinstance(first[0], dict)
        ):
            return False
        for item in first + second:
            if not _has_same_spec(first[0], item, compare_shapes, depth + 1):
                return False
        return True
    if cnp.PyArray_IsAnyScalar(first):
        return isinstance(first, (str, bytes, complex)) or _get_dtype(first) == _get_dtype(second)
    if _get_dtype(first) != _get_dtype(second):
        return False
    first_shape, second_shape = getattr(first, "shape", ()), getattr(second, "shape", ())
    return (
        tuple(first_shape) == tuple(second_shape)
        if compare_shapes
        else len(first_shape) == len(second_shape)
    )


@cython.cfunc
@cython.exceptval(-1)
def _is_dataclass(value: object) -> cython.int:
    return hasattr(value, "__dataclass_fields__") and is_dataclass_instance(value)


@cython.cfunc
def _get_dtype(value: object) -> object:
    return getattr(value, "dtype", None)


@cython.cfunc
@cython.exceptval(-1)
def _has_same_array_spec(
    first: cnp.ndarray, second: cnp.ndarray, compare_shapes: cython.bint
) -> cython.int:
    if cnp.PyArray_NDIM(first) != cnp.PyArray_NDIM(second):
        return False
    if compare_shapes and not cnp.PyArray_SAMESHAPE(first, second):
        return False
    if cnp.PyArray_ISOBJECT(first) and cnp.PyArray_ISOBJECT(second):
        # The padding value of an object array depends on the type of its items.
        return type(next(first.flat, None)) is type(next(second.flat, None))
    if cnp.PyArray_ISSTRING(first):
        return cnp.PyArray_TYPE(first) == cnp.PyArray_TYPE(second)
    return cnp.PyArray_EquivArrTypes(first, second)
