"""Set ops that keep the order of first occurrence. As with `==`, no NaN equals another."""

from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import DType, is_from_ml_dtypes
from tfqueues.array_ops._kernels.runtime import allocate_empty
from tfqueues.array_ops._kernels.strided import as_contiguous
from tfqueues.array_ops._kernels.unique import UniqueRowIndex
from tfqueues.array_ops._operands import (
    as_axis,
    as_index_dtype,
    as_ints,
    as_tensor,
    convert_comparable,
)
from tfqueues.array_ops._validation import check_rank


def unique(x: Any, out_idx: Any = np.int32, *, axis: Any = None) -> tuple[Array, Array]:
    """Find the unique values or slices of an array, in order of first occurrence.

    Args:
        x: A vector, or with `axis` an array of any rank.
        out_idx: The dtype of `idx`, int32 or int64.
        axis: The axis whose slices are compared, as an integer or a vector of at most one integer.

    Returns:
        A tuple `(y, idx)` of the unique values, and the index in `y` of each entry of `x`.

    Raises:
        InvalidArgumentError: `axis` is out of range, or it is None and `x` is not a vector.
        TypeError: `out_idx` is unsupported.
    """
    return _find_unique(x, out_idx, axis, "unique")[:2]


def unique_with_counts(
    x: Any, out_idx: Any = np.int32, *, axis: Any = None
) -> tuple[Array, Array, Array]:
    """Find the unique values or slices like `unique`, and count their occurrences.

    Args:
        x: A vector, or with `axis` an array of any rank.
        out_idx: The dtype of `idx` and `count`, int32 or int64.
        axis: The axis whose slices are compared, as an integer or a vector of at most one integer.

    Returns:
        A tuple `(y, idx, count)` of the unique values, the index in `y` of each entry of `x`, and
        the number of occurrences of each entry of `y`.

    Raises:
        InvalidArgumentError: `axis` is out of range, or it is None and `x` is not a vector.
        TypeError: `out_idx` is unsupported.
    """
    values, unique_indices, counts = _find_unique(x, out_idx, axis, "unique_with_counts")
    return values, unique_indices, counts.astype(unique_indices.dtype)


def list_diff(x: Any, y: Any, out_idx: Any = np.int32) -> tuple[Array, Array]:
    """Find the values of one vector that are absent from another.

    Args:
        x: The vector to filter.
        y: A vector of the values to exclude.
        out_idx: The dtype of `idx`, int32 or int64.

    Returns:
        A tuple `(out, idx)` of the remaining values, in order and including duplicates, and their
        indices in `x`.

    Raises:
        InvalidArgumentError: `x` or `y` is not a vector.
        TypeError: `out_idx` is unsupported, or `y` cannot be converted to the dtype of `x`.
    """
    op_name = "list_diff"
    values = as_tensor(x, op_name, "x")
    excluded = convert_comparable(y, values, op_name, "y")
    check_rank(values, 1, 1, op_name, "x")
    check_rank(excluded, 1, 1, op_name, "y")
    index_dtype = as_index_dtype(out_idx, max(len(values), len(excluded)), op_name, "out_idx")
    if _is_hashed_by_python(excluded.dtype):
        excluded_set = set(excluded.tolist())
        is_kept = ~np.fromiter(map(excluded_set.__contains__, values.tolist()), bool, len(values))
    else:
        unique_indices = allocate_empty(values.shape, index_dtype)
        UniqueRowIndex(
            *_make_hash_keys(excluded), allocate_empty(excluded.shape, index_dtype)
        ).find_rows(*_make_hash_keys(values), unique_indices)
        is_kept = unique_indices < 0
    positions = is_kept.nonzero()[0]
    return values.take(positions), positions.astype(index_dtype)


def _find_unique(x: Any, out_idx: Any, axis: Any, op_name: str) -> tuple[Array, Array, Array]:
    array = as_tensor(x, op_name, "x")
    if axis is not None and (isinstance(axis, list | tuple) or np.ndim(axis)):
        axes = as_ints(axis, op_name, "axis")  # TensorFlow's form: a vector of at most one axis.
        axis = axes if len(axes) > 1 else next(iter(axes), None)
    if axis is None:
        check_rank(array, 1, 1, op_name, "x")
    unique_axis = 0 if axis is None else as_axis(axis, array.ndim, op_name)
    rows = array.swapaxes(0, unique_axis) if unique_axis else array
    unique_indices, first_indices, counts = index_unique_rows(
        rows, as_index_dtype(out_idx, len(rows), op_name, "out_idx")
    )
    return array.take(first_indices, unique_axis), unique_indices, counts


def index_unique_rows(rows: Array, dtype: DType) -> tuple[Array, Array, Array]:
    """Return each row's index among the unique rows, and their first indices and counts."""
    if _is_hashed_by_python(rows.dtype):
        items = rows.reshape(-1).tolist()
        code_by_item: dict[Any, int] = {}
        codes = np.fromiter(
            map(code_by_item.setdefault, items, range(len(items))), np.int64, len(items)
        )
        rows = codes.reshape(rows.shape)
    unique_indices = allocate_empty((len(rows),), dtype)
    row_index = UniqueRowIndex(*_make_hash_keys(rows), unique_indices)
    return unique_indices, row_index.get_first_indices(), row_index.get_counts()


def _is_hashed_by_python(dtype: DType) -> bool:
    """Return whether `dtype` holds references, or padding bytes that may differ in equal values."""
    return dtype.hasobject or dtype.names is not None or dtype.char in "gG"


def _make_hash_keys(rows: Array) -> tuple[Array, Array | None]:
    """Return rows that can be compared as bytes, and a mask of those with a NaN or NaT."""
    if rows.dtype.kind not in "fcmM" and not is_from_ml_dtypes(rows.dtype):
        return as_contiguous(rows), None
    with np.errstate(invalid="ignore"):
        nan_mask = (rows != rows).any(tuple(range(1, rows.ndim))) if rows.ndim > 1 else rows != rows
        if rows.dtype.kind not in "mM":
            rows = rows + np.zeros((), rows.dtype)  # Turns -0.0 into 0.0.
    return as_contiguous(rows), as_contiguous(nan_mask)
