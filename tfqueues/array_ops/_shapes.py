"""Shape computations and gradients for broadcasting, concatenating, splitting and tiling."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import DType, as_dtype
from tfqueues.array_ops._kernels.runtime import allocate_empty
from tfqueues.array_ops._kernels.strided import copy_array
from tfqueues.array_ops._operands import ArgumentTypeError, as_axis, as_ints, as_tensor
from tfqueues.array_ops._validation import check_numbers
from tfqueues.errors import InvalidArgumentError

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def broadcast_gradient_args(s0: Any, s1: Any) -> tuple[Array, Array]:
    """Find the axes over which to sum the gradient of a broadcast, for each of its two operands.

    Args:
        s0: The shape of the first operand.
        s1: The shape of the second operand.

    Returns:
        Two vectors of axes of the broadcast shape, which are empty if the shapes are equal. The
        dtype is int64 if a shape is an int64 tensor or a size requires it, and otherwise int32.

    Raises:
        InvalidArgumentError: A shape is malformed, or the shapes cannot be broadcast.
    """
    op_name = "broadcast_gradient_args"
    first, second = as_ints(s0, op_name, "s0"), as_ints(s1, op_name, "s1")
    dtype = _infer_shape_dtype((s0, s1), first + second, op_name)
    axes: tuple[list[int], list[int]] = [], []
    if first != second:
        rank_difference = len(first) - len(second)
        padded_second = (1,) * rank_difference + second
        for axis, first_size in enumerate((1,) * -rank_difference + first):
            second_size = padded_second[axis]
            if first_size == 1:
                axes[0].append(axis)
            if second_size == 1:
                axes[1].append(axis)
            elif first_size not in (1, second_size):
                raise InvalidArgumentError(
                    f"{op_name}: the shapes {first} and {second} cannot be broadcast."
                )
    return np.array(axes[0], dtype), np.array(axes[1], dtype)


def concat_offset(concat_dim: SupportsIndex, shape: Sequence[Any]) -> list[Array]:
    """Compute the offset of each input within a concatenation.

    Args:
        concat_dim: The axis of the concatenation.
        shape: The list of the inputs' shapes, which differ only along `concat_dim`.

    Returns:
        A vector of start coordinates for each input. The dtype is int64 if a shape is an int64
        tensor or a size requires it, and otherwise int32.

    Raises:
        InvalidArgumentError: `shape` is empty or malformed, `concat_dim` is out of range, or the
            shapes differ along another axis.
    """
    op_name = "concat_offset"
    try:
        shape = list(shape)
    except TypeError:
        raise ArgumentTypeError(
            f"{op_name}: shape must be a list of shapes, got {shape!r}."
        ) from None
    shapes = [as_ints(sizes, op_name, "a shape") for sizes in shape]
    if not shapes:
        raise InvalidArgumentError(f"{op_name}: shape must not be empty.")
    first = shapes[0]
    axis = as_axis(concat_dim, len(first), op_name, "concat_dim")
    starts, lengths, end = [], [], 0
    for sizes in shapes:
        is_compatible = sizes[:axis] == first[:axis] and sizes[axis + 1 :] == first[axis + 1 :]
        if len(sizes) != len(first) or not is_compatible:
            raise InvalidArgumentError(
                f"{op_name}: the shapes {first} and {sizes} cannot be concatenated "
                f"along axis {axis}."
            )
        starts.append(end)
        end += sizes[axis]
        lengths.append(sizes[axis])
    dtype = _infer_shape_dtype(shape, (*first, *lengths, end), op_name)
    offsets = []
    for start in starts:
        offset = np.zeros(len(first), dtype)
        offset[axis] = start
        offsets.append(offset)
    return offsets


def _infer_shape_dtype(shapes: Sequence[Any], sizes: tuple[int, ...], op_name: str) -> DType:
    """Return int64 if one of `shapes` is int64 or one of `sizes` requires it, and else int32."""
    combined_bits = 0
    for size in sizes:
        combined_bits |= size
    if combined_bits >> 63:
        raise InvalidArgumentError(f"{op_name}: sizes must be in [0, 2**63), got {list(sizes)}.")
    for shape in shapes:
        if hasattr(shape, "dtype") and as_dtype(shape.dtype) == _INT64:
            return _INT64
    return _INT64 if combined_bits >> 31 else _INT32


def split_v(value: Any, size_splits: Any, axis: SupportsIndex = 0) -> list[Array]:
    """Split an array into consecutive parts along one axis.

    Args:
        value: The array to split.
        size_splits: The size of each part. One size can be -1, which selects the remainder.
        axis: The axis to split along.

    Returns:
        A list with a copy of each part.

    Raises:
        InvalidArgumentError: `axis` is out of range, a size is invalid, or the sizes do not sum to
            the size of `axis`.
    """
    op_name = "split_v"
    array = as_tensor(value, op_name, "value")
    split_axis = as_axis(axis, array.ndim, op_name)
    requested_sizes = as_ints(size_splits, op_name, "size_splits")
    total, sizes = array.shape[split_axis], list(requested_sizes)
    if -1 in sizes:
        sizes[sizes.index(-1)] = total - sum(sizes) - 1
    if sum(sizes) != total or min(sizes, default=-1) < 0:
        raise InvalidArgumentError(
            f"{op_name}: cannot split size {total} into size_splits={list(requested_sizes)}."
        )
    leading_slices = (slice(None),) * split_axis
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [copy_array(array[(*leading_slices, slice(start, stop))]) for start, stop in bounds]


def tile_grad(input: Any, multiples: Any) -> Array:
    """Compute the gradient of `np.tile`, by summing the tiles.

    Args:
        input: The gradient of the tiled array.
        multiples: The number of tiles along each axis of `input`.

    Returns:
        An array with the shape of one tile and the dtype of `input`.

    Raises:
        InvalidArgumentError: `multiples` does not hold a positive divisor of each size of `input`.
        TypeError: `input` is not numeric.
    """
    op_name = "tile_grad"
    array = as_tensor(input, op_name, "input")
    check_numbers(array, op_name)
    counts = as_ints(multiples, op_name, "multiples")
    if (
        len(counts) != array.ndim
        or min(counts, default=1) < 1
        or any(map(operator.mod, array.shape, counts))
    ):
        raise InvalidArgumentError(
            f"{op_name}: the shape {list(array.shape)} is not divisible into {list(counts)} tiles."
        )
    total = array
    for axis, count in enumerate(counts):
        if count > 1 and array.shape[axis]:
            shape = total.shape
            tiles = total.reshape((*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :]))
            total = allocate_empty(tiles.shape[:axis] + tiles.shape[axis + 1 :], array.dtype)
            np.add.reduce(tiles, axis, array.dtype, out=total)
    return copy_array(array) if total is array else total
