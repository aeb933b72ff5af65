"""Binary search in sorted rows, and inversion of permutations."""

from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues.array_ops._fill import make_filled_array
from tfqueues.array_ops._kernels.indexing import put_rows
from tfqueues.array_ops._kernels.runtime import allocate_empty
from tfqueues.array_ops._kernels.sequences import search_rows
from tfqueues.array_ops._kernels.strided import as_contiguous
from tfqueues.array_ops._operands import (
    as_index_dtype,
    as_indices,
    as_tensor,
    convert_comparable,
    infer_dtype,
)
from tfqueues.array_ops._validation import check_rank, check_shape, compute_flat_indices
from tfqueues.errors import InvalidArgumentError

_KERNEL_SEARCH_DTYPES = frozenset(map(np.dtype, "ilLfd"))


def lower_bound(sorted_inputs: Any, values: Any, out_type: Any = np.int32) -> Array:
    """For each value, find the first index in its sorted row whose item is not less than it.

    Args:
        sorted_inputs: A matrix whose rows are sorted in ascending order. The order is not checked.
        values: A matrix of values to search for, with as many rows as `sorted_inputs`.
        out_type: The dtype of the result, int32 or int64.

    Returns:
        The indices, with the shape of `values`. If no item qualifies, the index is the row length.

    Raises:
        InvalidArgumentError: An operand is not a matrix, or the row counts differ.
        TypeError: `out_type` is unsupported, or `values` cannot be converted to the dtype of
            `sorted_inputs`.
    """
    return _search_sorted(sorted_inputs, values, out_type, False, "lower_bound")


def upper_bound(sorted_inputs: Any, values: Any, out_type: Any = np.int32) -> Array:
    """For each value, find the first index in its sorted row whose item is greater than it.

    Args:
        sorted_inputs: A matrix whose rows are sorted in ascending order. The order is not checked.
        values: A matrix of values to search for, with as many rows as `sorted_inputs`.
        out_type: The dtype of the result, int32 or int64.

    Returns:
        The indices, with the shape of `values`. If no item qualifies, the index is the row length.

    Raises:
        InvalidArgumentError: An operand is not a matrix, or the row counts differ.
        TypeError: `out_type` is unsupported, or `values` cannot be converted to the dtype of
            `sorted_inputs`.
    """
    return _search_sorted(sorted_inputs, values, out_type, True, "upper_bound")


def _search_sorted(
    sorted_inputs: Any, values: Any, out_type: Any, is_upper_bound: bool, op_name: str
) -> Array:
    rows = as_tensor(sorted_inputs, op_name, "sorted_inputs")
    queries = convert_comparable(values, rows, op_name, "values")
    check_rank(rows, 2, 2, op_name, "sorted_inputs")
    check_rank(queries, 2, 2, op_name, "values")
    check_shape(queries, (len(rows), queries.shape[1]), op_name, "values")
    result = allocate_empty(
        queries.shape, as_index_dtype(out_type, rows.shape[1], op_name, "out_type")
    )
    if rows.dtype not in _KERNEL_SEARCH_DTYPES and np.can_cast(rows.dtype, np.float64):
        rows, queries = rows.astype(np.float64), queries.astype(np.float64)
    if rows.dtype in _KERNEL_SEARCH_DTYPES and rows.size and queries.size:
        search_rows(as_contiguous(rows), as_contiguous(queries), result, is_upper_bound)
    elif queries.size:
        for row_index, row in enumerate(rows):
            result[row_index] = row.searchsorted(
                queries[row_index], "right" if is_upper_bound else "left"
            )
    return result


def invert_permutation(x: Any) -> Array:
    """Compute the inverse of a permutation.

    Args:
        x: A vector that holds each integer in `[0, len(x))` once.

    Returns:
        An int32 or int64 vector `y` with `y[x[i]] == i`.

    Raises:
        InvalidArgumentError: `x` is not a vector, or a value is repeated or out of range.
    """
    op_name = "invert_permutation"
    permutation = as_indices(x, op_name, "x")
    check_rank(permutation, 1, 1, op_name, "x")
    count, dtype = len(permutation), permutation.dtype
    if type(x) is not np.ndarray and infer_dtype(x, op_name, "x") == np.int32:
        dtype = np.dtype(np.int32)  # `as_indices` widens lists and tensors.
    flat_indices = compute_flat_indices(permutation, count, op_name, "x")
    result = make_filled_array((count,), np.array(-1, dtype))
    put_rows(result, flat_indices, np.arange(count, dtype=dtype))
    if count and result[result.argmin()] < 0:
        raise InvalidArgumentError(
            f"{op_name}: {np.bincount(flat_indices).argmax()} is repeated in x."
        )
    return result
