"""Builds rows from columns."""

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.storage.memory import new_array

cnp.import_array()

# The largest integer below which float64 represents every integer.
MAX_EXACT_FLOAT = 2**53


def split_values(values: cnp.ndarray, lengths: list) -> list:
    """Return copies of the consecutive ranges of the vector `values` that have these `lengths`.

    `ndarray.copy` would release the GIL for each range.
    """
    dtype: cnp.dtype = values.dtype
    if cnp.PyArray_NDIM(values) != 1 or not cnp.PyArray_IS_C_CONTIGUOUS(values) or dtype.hasobject:
        raise ValueError("values must be a contiguous vector without objects.")
    item_bytes: cython.Py_ssize_t = cnp.PyArray_ITEMSIZE(values)
    start: cython.Py_ssize_t = 0
    rows: list = []
    length: cnp.npy_intp
    for length in lengths:
        if not 0 <= length <= cnp.PyArray_SIZE(values) - start:
            raise ValueError(f"The length {length} is out of range.")
        row: cnp.ndarray = new_array(dtype, 1, cython.address(length))
        source: cython.p_char = cnp.PyArray_BYTES(values) + start * item_bytes
        memcpy(cnp.PyArray_DATA(row), source, length * item_bytes)
        rows.append(row)
        start += length
    return rows


def stack_arrays(items: list) -> object:
    """Return `items` as one array if they are arrays of one shape, and if that changes no number.

    `batch` would treat a list of arrays as a structure, and put the batch axis second.
    """
    if not items or not cnp.PyArray_CheckExact(items[0]):
        return items
    first: cnp.ndarray = items[0]
    has_mixed_dtypes: cython.bint = False
    is_contiguous: cython.bint = True
    for item in items:
        if not cnp.PyArray_CheckExact(item) or not cnp.PyArray_SAMESHAPE(item, first):
            return items
        has_mixed_dtypes |= not cnp.PyArray_EquivArrTypes(item, first)
        is_contiguous &= cnp.PyArray_IS_C_CONTIGUOUS(item)
    if has_mixed_dtypes:
        for item in items:
            if item.dtype.kind == "i" and max(-int(item.min()), item.max()) > MAX_EXACT_FLOAT:
                return items
    elif is_contiguous and cnp.PyArray_ISNUMBER(first) and cnp.PyArray_NDIM(first) == 1:
        return _stack_vectors(items)
    return np.array(items)


@cython.cfunc
def _stack_vectors(vectors: list) -> cnp.ndarray:
    """Like `np.array`, which takes a microsecond to infer the shape and the dtype."""
    first: cnp.ndarray = vectors[0]
    shape = cython.declare(cnp.npy_intp[2], [len(vectors), cnp.PyArray_SIZE(first)])
    matrix: cnp.ndarray = new_array(first.dtype, 2, shape)
    row_bytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(first)
    index: cython.Py_ssize_t
    for index in range(len(vectors)):
        row: cython.p_char = cnp.PyArray_BYTES(matrix) + index * row_bytes
        memcpy(row, cnp.PyArray_DATA(vectors[index]), row_bytes)
    return matrix


def zip_dicts(names: list, columns: list, row_count: cython.Py_ssize_t) -> list:
    """Return one dict for each row of `columns`, which are iterables of `row_count` values."""
    rows: list = []
    template: dict = dict.fromkeys(names)
    for _ in range(row_count):
        rows.append(template.copy())
    row: dict
    for name, column in zip(names, columns, strict=True):
        values = iter(column)
        for row in rows:
            row[name] = next(values)
    return rows
