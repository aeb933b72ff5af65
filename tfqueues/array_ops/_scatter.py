"""Ops that write or add to the slices at a set of indices, in a new array or in place."""

from typing import Any, Literal

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import BYTES, TEXT
from tfqueues.array_ops._fill import make_filled_array
from tfqueues.array_ops._kernels.indexing import add_rows, put_rows
from tfqueues.array_ops._kernels.runtime import allocate_zeros
from tfqueues.array_ops._kernels.strided import as_contiguous, copy_array
from tfqueues.array_ops._operands import as_indices, as_ints, as_target, as_tensor, convert_operand
from tfqueues.array_ops._validation import (
    check_numbers,
    check_rank,
    check_shape,
    compute_flat_indices,
)
from tfqueues.errors import InvalidArgumentError

ScatterOperation = Literal["update", "add", "sub", "concatenate"]

_KERNEL_ADD_DTYPES = frozenset(map(np.dtype, "bBhHiIlLfdFD"))


def scatter_nd(indices: Any, updates: Any, shape: Any) -> Array:
    """Add slices to an array of zeros. Updates of duplicate indices accumulate.

    For strings, the array starts with empty strings, and duplicates are concatenated in order.

    Args:
        indices: Integers whose last axis holds coordinates into the leading dimensions of the
            result. A vector holds indices into the first dimension.
        updates: An array of shape `indices.shape[:-1] + shape[indices.shape[-1]:]`.
        shape: The shape of the result.

    Returns:
        An array of `shape`, with the dtype of `updates`. A fixed-width string dtype is widened as
        needed.

    Raises:
        InvalidArgumentError: A coordinate is out of range, the shapes do not match, or `shape` has
            a negative size or exceeds 1 TiB.
        TypeError: `updates` holds values other than numbers, booleans and strings.
    """
    op_name = "scatter_nd"
    values = as_tensor(updates, op_name, "updates")
    sizes = as_ints(shape, op_name, "shape")
    if values.dtype.kind in "OSTU":
        return _scatter_strings(indices, values, sizes, op_name)
    return _scatter_updates(allocate_zeros(sizes, values.dtype), indices, values, "add", op_name)


def _scatter_strings(indices: Any, updates: Array, shape: tuple[int, ...], op_name: str) -> Array:
    is_text = updates.dtype.kind in "TU" or (updates.size and isinstance(updates.flat[0], str))
    strings = convert_operand(updates, TEXT if is_text else BYTES, op_name, "updates")
    result = _scatter_updates(
        make_filled_array(shape, np.array("" if is_text else b"", object)),
        indices,
        strings,
        "concatenate",
        op_name,
    )
    if updates.dtype.kind in "OT":
        return result.astype(updates.dtype, copy=False)
    # A fixed-width dtype is widened to hold the longest concatenation.
    result = result.astype(updates.dtype.kind)
    return result.astype(np.promote_types(result.dtype, updates.dtype), copy=False)


def tensor_scatter_update(tensor: Any, indices: Any, updates: Any) -> Array:
    """Copy an array, and overwrite slices of the copy. For duplicates, the last update is kept.

    Args:
        tensor: The array to copy.
        indices: Integers whose last axis holds coordinates into the leading dimensions of `tensor`.
            A vector holds indices into the first dimension.
        updates: An array of shape `indices.shape[:-1] + tensor.shape[indices.shape[-1]:]`.

    Returns:
        An array with the shape and dtype of `tensor`.

    Raises:
        InvalidArgumentError: A coordinate is out of range, or the shapes do not match.
        TypeError: `updates` cannot be converted to the dtype of `tensor`.
    """
    op_name = "tensor_scatter_update"
    return _scatter_updates(
        copy_array(as_tensor(tensor, op_name, "tensor")), indices, updates, "update", op_name
    )


def tensor_scatter_add(tensor: Any, indices: Any, updates: Any) -> Array:
    """Copy an array, and add to slices of the copy. Updates of duplicate indices accumulate.

    Args:
        tensor: The array to copy.
        indices: Integers whose last axis holds coordinates into the leading dimensions of `tensor`.
            A vector holds indices into the first dimension.
        updates: An array of shape `indices.shape[:-1] + tensor.shape[indices.shape[-1]:]`.

    Returns:
        An array with the shape and dtype of `tensor`.

    Raises:
        InvalidArgumentError: A coordinate is out of range, or the shapes do not match.
        TypeError: `tensor` is not numeric, or `updates` cannot be converted to the dtype of
            `tensor`.
    """
    op_name = "tensor_scatter_add"
    return _scatter_updates(
        copy_array(as_tensor(tensor, op_name, "tensor")), indices, updates, "add", op_name
    )


def tensor_scatter_sub(tensor: Any, indices: Any, updates: Any) -> Array:
    """Copy an array, and subtract from slices of the copy. Duplicate indices accumulate.

    Args:
        tensor: The array to copy.
        indices: Integers whose last axis holds coordinates into the leading dimensions of `tensor`.
            A vector holds indices into the first dimension.
        updates: An array of shape `indices.shape[:-1] + tensor.shape[indices.shape[-1]:]`.

    Returns:
        An array with the shape and dtype of `tensor`.

    Raises:
        InvalidArgumentError: A coordinate is out of range, or the shapes do not match.
        TypeError: `tensor` is not numeric, or `updates` cannot be converted to the dtype of
            `tensor`.
    """
    op_name = "tensor_scatter_sub"
    return _scatter_updates(
        copy_array(as_tensor(tensor, op_name, "tensor")), indices, updates, "sub", op_name
    )


def inplace_update(x: Array, i: Any, v: Any) -> Array:
    """Perform `x[i] = v` in place. For a duplicate index, the last row is kept.

    Args:
        x: A writable NumPy array, of rank 1 or more.
        i: A vector of row indices, in `[0, len(x))`.
        v: An array of shape `[len(i), *x.shape[1:]]`.

    Returns:
        `x` itself.

    Raises:
        InvalidArgumentError: `x` is read-only, an index is out of range, or the shapes do not
            match. `x` is then unchanged.
        TypeError: `x` is not a NumPy array, or `v` cannot be converted to its dtype.
    """
    return _update_rows_in_place(x, i, v, "update", "inplace_update")


def inplace_add(x: Array, i: Any, v: Any) -> Array:
    """Perform `x[i] += v` in place. The rows of duplicate indices accumulate.

    Args:
        x: A writable NumPy array of numbers, of rank 1 or more.
        i: A vector of row indices, in `[0, len(x))`.
        v: An array of shape `[len(i), *x.shape[1:]]`.

    Returns:
        `x` itself.

    Raises:
        InvalidArgumentError: `x` is read-only, an index is out of range, or the shapes do not
            match. `x` is then unchanged.
        TypeError: `x` is not a numeric NumPy array, or `v` cannot be converted to its dtype.
    """
    return _update_rows_in_place(x, i, v, "add", "inplace_add")


def inplace_sub(x: Array, i: Any, v: Any) -> Array:
    """Perform `x[i] -= v` in place. The rows of duplicate indices accumulate.

    Args:
        x: A writable NumPy array of numbers, of rank 1 or more.
        i: A vector of row indices, in `[0, len(x))`.
        v: An array of shape `[len(i), *x.shape[1:]]`.

    Returns:
        `x` itself.

    Raises:
        InvalidArgumentError: `x` is read-only, an index is out of range, or the shapes do not
            match. `x` is then unchanged.
        TypeError: `x` is not a numeric NumPy array, or `v` cannot be converted to its dtype.
    """
    return _update_rows_in_place(x, i, v, "sub", "inplace_sub")


def _scatter_updates(
    result: Array, indices: Any, updates: Any, operation: ScatterOperation, op_name: str
) -> Array:
    coordinates = as_indices(indices, op_name, "indices")
    check_rank(coordinates, 1, None, op_name, "indices")
    if coordinates.ndim == 1:
        coordinates = coordinates[:, None]
    depth = coordinates.shape[-1]
    if not 1 <= depth <= result.ndim:
        raise InvalidArgumentError(
            f"{op_name}: {depth} coordinates cannot index the shape {list(result.shape)}."
        )
    values = convert_operand(updates, result.dtype, op_name, "updates", result)
    check_shape(values, coordinates.shape[:-1] + result.shape[depth:], op_name, "updates")
    flat_indices = compute_flat_indices(coordinates, result.shape[:depth], op_name, "indices")
    _apply_updates(result, depth, flat_indices, values, operation, op_name)
    return result


def _update_rows_in_place(
    x: Array, i: Any, v: Any, operation: ScatterOperation, op_name: str
) -> Array:
    target = as_target(x, op_name, "x")
    check_rank(target, 1, None, op_name, "x")
    rows = as_indices(i, op_name, "i")
    check_rank(rows, 1, 1, op_name, "i")
    values = convert_operand(v, target.dtype, op_name, "v", target)
    check_shape(values, rows.shape + target.shape[1:], op_name, "v")
    flat_indices = compute_flat_indices(rows, len(target), op_name, "i")
    if np.may_share_memory(target, values):
        values = copy_array(values)
    _apply_updates(target, 1, flat_indices, values, operation, op_name)
    return x


def _apply_updates(
    target: Array,
    depth: int,
    flat_indices: Array,
    values: Array,
    operation: ScatterOperation,
    op_name: str,
) -> None:
    """Apply `values` to `target` in place. `depth` must be 1 if `target` is not contiguous."""
    if operation == "update" and target.flags.c_contiguous and not target.dtype.hasobject:
        put_rows(target, flat_indices, as_contiguous(values))
        return
    if target.flags.carray and target.dtype in _KERNEL_ADD_DTYPES:
        add_rows(target, flat_indices, as_contiguous(values), operation == "sub")
        return
    if operation in ("add", "sub"):
        check_numbers(target, op_name, with_bools=operation == "add")
    if values.size:
        rows = target.reshape(-1, *target.shape[depth:]) if depth > 1 else target
        values = values.reshape(-1, *rows.shape[1:])
        if operation == "update":
            # NumPy does not specify which update of a duplicate index is kept.
            unique_indices, reversed_positions = np.unique(flat_indices[::-1], return_index=True)
            rows[unique_indices] = values[::-1][reversed_positions]
        else:
            with np.errstate(all="ignore"):
                (np.subtract if operation == "sub" else np.add).at(rows, flat_indices, values)
