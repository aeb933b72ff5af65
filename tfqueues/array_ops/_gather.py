"""Ops that read the slices of an array at a set of indices."""

import math
from typing import Any, SupportsIndex

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues.array_ops._kernels.indexing import gather_rows
from tfqueues.array_ops._kernels.runtime import allocate_empty
from tfqueues.array_ops._operands import as_axis, as_indices, as_int, as_tensor
from tfqueues.array_ops._validation import check_rank, compute_flat_indices
from tfqueues.errors import InvalidArgumentError


def gather(
    params: Any,
    indices: Any,
    *,
    axis: SupportsIndex | None = None,
    batch_dims: SupportsIndex | None = 0,
) -> Array:
    """Gather slices of an array along one axis.

    Args:
        params: The array to read from.
        indices: Integers in `[0, params.shape[axis])`, of any shape.
        axis: The axis of `params` to index. None selects the first axis after the batch dimensions.
        batch_dims: The number of leading dimensions that `params` and `indices` share. A negative
            value counts from the rank of `indices`.

    Returns:
        An array with the shape of `params`, in which `axis` is replaced by the dimensions of
        `indices` that follow the batch dimensions.

    Raises:
        InvalidArgumentError: An index or `axis` is out of range, `axis` is below `batch_dims`, or
            the batch dimensions differ.
    """
    op_name = "gather"
    array = as_tensor(params, op_name, "params")
    index_array = as_indices(indices, op_name, "indices")
    batch_rank = 0 if batch_dims is None else as_int(batch_dims, op_name, "batch_dims")
    if batch_rank:
        batch_rank += index_array.ndim if batch_rank < 0 else 0
        _check_batch_dims(array, index_array, batch_rank, index_array.ndim, op_name)
    gather_axis = as_axis(batch_rank if axis is None else axis, array.ndim, op_name)
    if gather_axis < batch_rank:
        raise InvalidArgumentError(
            f"gather: axis={gather_axis} must be at least batch_dims={batch_rank}."
        )
    if _is_kernel_compatible(array):
        result = gather_rows(array, index_array, batch_rank, gather_axis)
        if result is not None and result.size:
            return result
    flat_indices = compute_flat_indices(index_array, array.shape[gather_axis], op_name, "indices")
    return _gather_with_numpy(
        array, [flat_indices.reshape(index_array.shape)], index_array.shape, batch_rank, gather_axis
    )


def gather_nd(params: Any, indices: Any, *, batch_dims: SupportsIndex | None = 0) -> Array:
    """Gather slices of an array at multidimensional coordinates.

    Args:
        params: The array to read from.
        indices: Integers whose last axis holds coordinates into the dimensions of `params` that
            follow the batch dimensions.
        batch_dims: The number of leading dimensions that `params` and `indices` share.

    Returns:
        An array of shape ``indices.shape[:-1] + params.shape[batch_dims + indices.shape[-1]:]``.

    Raises:
        InvalidArgumentError: A coordinate is out of range, `params` has too few dimensions, or the
            batch dimensions differ.
    """
    op_name = "gather_nd"
    array = as_tensor(params, op_name, "params")
    index_array = as_indices(indices, op_name, "indices")
    check_rank(index_array, 1, None, op_name, "indices")
    batch_rank = 0 if batch_dims is None else as_int(batch_dims, op_name, "batch_dims")
    if batch_rank:
        _check_batch_dims(array, index_array, batch_rank, index_array.ndim - 1, op_name)
    end_axis = batch_rank + index_array.shape[-1]
    check_rank(array, max(end_axis, 1), None, op_name, "params")
    sizes, shape = array.shape[batch_rank:end_axis], index_array.shape[:-1]
    flat_indices = compute_flat_indices(index_array, sizes, op_name, "indices")
    if not _is_kernel_compatible(array):
        return _gather_with_numpy(
            array, list(np.moveaxis(index_array, -1, 0)), shape, batch_rank, batch_rank
        )
    merged = array.reshape((*array.shape[:batch_rank], math.prod(sizes), *array.shape[end_axis:]))
    result = gather_rows(merged, flat_indices.reshape(shape), batch_rank, batch_rank)
    assert result is not None
    return result


def _is_kernel_compatible(array: Array) -> bool:
    return array.flags.c_contiguous and not array.dtype.hasobject


def _check_batch_dims(
    array: Array, indices: Array, batch_rank: int, max_batch_rank: int, op_name: str
) -> None:
    if (
        not 0 <= batch_rank <= max_batch_rank
        or batch_rank >= array.ndim
        or array.shape[:batch_rank] != indices.shape[:batch_rank]
    ):
        raise InvalidArgumentError(
            f"{op_name}: params {list(array.shape)} and indices {list(indices.shape)} must share "
            f"batch_dims={batch_rank} leading dimensions, followed by a dimension to index."
        )


def _gather_with_numpy(
    array: Array, coordinates: list[Array], shape: tuple[int, ...], batch_rank: int, axis: int
) -> Array:
    """Gather by NumPy indexing, which supports objects and does not copy all of a strided array."""
    leading_shape = array.shape[:axis] + shape[batch_rank:]
    result = allocate_empty(leading_shape + array.shape[axis + len(coordinates) :], array.dtype)
    if result.size:
        broadcast_shape = shape[:batch_rank] + (1,) * (axis - batch_rank) + shape[batch_rank:]
        key = [
            *np.indices(leading_shape, sparse=True)[:axis],
            *(coordinate.reshape(broadcast_shape) for coordinate in coordinates),
        ]
        if not coordinates:
            array, key = np.expand_dims(array, axis), [*key, np.zeros(broadcast_shape, np.intp)]
        full_key: Any = (*key, ...)
        result[...] = array[full_key]
    return result
