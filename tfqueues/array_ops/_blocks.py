"""Ops that move spatial blocks to the batch or depth axis, and back."""

import math
import operator
from typing import Any, SupportsIndex

from tfqueues._specs.conversion import Array
from tfqueues.array_ops._fill import pad_with_zeros
from tfqueues.array_ops._kernels.runtime import allocate_empty
from tfqueues.array_ops._kernels.strided import copy_array, copy_into
from tfqueues.array_ops._operands import as_ints, as_pairs, as_size, as_tensor
from tfqueues.array_ops._validation import check_choice, check_rank
from tfqueues.errors import InvalidArgumentError

_FORMATS = "NHWC", "NCHW"


def space_to_batch(input: Any, block_shape: Any, paddings: Any) -> Array:
    """Zero-pad the spatial axes, and move each position within a block to the batch axis.

    Args:
        input: An array of shape `[batch, *spatial_shape, *trailing_shape]`.
        block_shape: The block size for each spatial axis. An integer selects a square 2-d block.
        paddings: A `(before, after)` pair for each spatial axis.

    Returns:
        An array of shape `[batch * prod(block_shape), *block_counts, *trailing_shape]`, where
        `block_counts` is the padded spatial shape divided by `block_shape`.

    Raises:
        InvalidArgumentError: `block_shape` or `paddings` is malformed, the rank of `input` is too
            low, or a padded size is not a multiple of its block size.
    """
    op_name = "space_to_batch"
    array, block = _read_block(input, block_shape, op_name)
    array = pad_with_zeros(array, [(0, 0), *as_pairs(paddings, len(block), op_name, "paddings")])
    block_counts = _count_blocks(array.shape[1 : 1 + len(block)], block, op_name)
    trailing_shape = array.shape[1 + len(block) :]
    rearranged = copy_array(_make_block_major_view(array, block_counts, block))
    return rearranged.reshape((len(array) * math.prod(block), *block_counts, *trailing_shape))


def batch_to_space(input: Any, block_shape: Any, crops: Any) -> Array:
    """Move batch entries back into spatial blocks, and crop. This inverts `space_to_batch`.

    Args:
        input: An array of shape `[batch * prod(block_shape), *block_counts, *trailing_shape]`.
        block_shape: The block size for each spatial axis. An integer selects a square 2-d block.
        crops: A `(before, after)` pair to remove from each spatial axis.

    Returns:
        An array of shape `[batch, *spatial_shape, *trailing_shape]`, where `spatial_shape` is
        `block_counts` times `block_shape`, minus `crops`.

    Raises:
        InvalidArgumentError: `block_shape` or `crops` is malformed, the rank of `input` is too low,
            its first size is not a multiple of `prod(block_shape)`, or `crops` exceeds a size.
    """
    op_name = "batch_to_space"
    array, block = _read_block(input, block_shape, op_name)
    pairs = as_pairs(crops, len(block), op_name, "crops")
    (batch,) = _count_blocks(array.shape[:1], (math.prod(block),), op_name)
    block_counts, trailing_shape = array.shape[1 : 1 + len(block)], array.shape[1 + len(block) :]
    spatial_shape = [count * size for count, size in zip(block_counts, block, strict=True)]
    crop_slices = [slice(None)]
    for size, (before, after) in zip(spatial_shape, pairs, strict=True):
        if before + after > size:
            raise InvalidArgumentError(
                f"{op_name}: the crops {pairs} exceed the sizes {spatial_shape}."
            )
        crop_slices.append(slice(before, size - after))
    uncropped = allocate_empty((batch, *spatial_shape, *trailing_shape), array.dtype)
    view = _make_block_major_view(uncropped, block_counts, block)
    copy_into(view, array.reshape(view.shape))
    return copy_array(uncropped[tuple(crop_slices)]) if any(map(any, pairs)) else uncropped


def space_to_depth(input: Any, block_size: SupportsIndex, *, data_format: str = "NHWC") -> Array:
    """Merge each square block of pixels into one pixel that has all of their channels.

    Args:
        input: A batch of images, of rank 4.
        block_size: The side length of a block, at least 2.
        data_format: "NHWC" for `[batch, height, width, depth]`, or "NCHW" for `[batch, depth,
            height, width]`.

    Returns:
        Images whose height and width are divided by `block_size`, and whose depth is multiplied by
        `block_size ** 2`.

    Raises:
        InvalidArgumentError: The rank of `input` is not 4, `block_size` is below 2 or does not
            divide the height and width, or `data_format` is unknown.
    """
    op_name = "space_to_depth"
    data_format = check_choice(data_format, _FORMATS, op_name, "data_format", "NHWC")
    images, size = _read_images(input, block_size, data_format, op_name)
    batch, height, width, depth = images.shape
    rows, columns = _count_blocks((height, width), (size, size), op_name)
    blocks = images.reshape(batch, rows, size, columns, size, depth)
    if data_format == "NHWC":
        return copy_array(blocks.swapaxes(2, 3)).reshape(batch, rows, columns, size * size * depth)
    rearranged = copy_array(blocks.transpose(0, 2, 4, 5, 1, 3))
    return rearranged.reshape(batch, size * size * depth, rows, columns)


def depth_to_space(input: Any, block_size: SupportsIndex, *, data_format: str = "NHWC") -> Array:
    """Split the channels of each pixel into a square block. This inverts `space_to_depth`.

    Args:
        input: A batch of images, of rank 4.
        block_size: The side length of a block, at least 2.
        data_format: "NHWC" for `[batch, height, width, depth]`, or "NCHW" for `[batch, depth,
            height, width]`.

    Returns:
        Images whose height and width are multiplied by `block_size`, and whose depth is divided by
        `block_size ** 2`.

    Raises:
        InvalidArgumentError: The rank of `input` is not 4, `block_size` is below 2, its square does
            not divide the depth, or `data_format` is unknown.
    """
    op_name = "depth_to_space"
    data_format = check_choice(data_format, _FORMATS, op_name, "data_format", "NHWC")
    images, size = _read_images(input, block_size, data_format, op_name)
    batch, rows, columns, channels = images.shape
    (depth,) = _count_blocks((channels,), (size * size,), op_name)
    blocks = images.reshape(batch, rows, columns, size, size, depth)
    if data_format == "NHWC":
        return copy_array(blocks.swapaxes(2, 3)).reshape(batch, rows * size, columns * size, depth)
    rearranged = copy_array(blocks.transpose(0, 5, 1, 3, 2, 4))
    return rearranged.reshape(batch, depth, rows * size, columns * size)


def _read_block(input: Any, block_shape: Any, op_name: str) -> tuple[Array, tuple[int, ...]]:
    """Return the validated input and block shape. A scalar `block_shape` is a square block."""
    array = as_tensor(input, op_name, "input")
    is_scalar = isinstance(block_shape, int) or getattr(block_shape, "ndim", 1) == 0
    block = as_ints([block_shape] * 2 if is_scalar else block_shape, op_name, "block_shape")
    if min(block, default=1) < 1 or math.prod(block) >> 31:
        raise InvalidArgumentError(
            f"{op_name}: block_shape must have positive sizes and fewer than 2**31 elements, "
            f"got {list(block)}."
        )
    check_rank(array, 1 + len(block), None, op_name, "input")
    return array, block


def _read_images(input: Any, block_size: Any, data_format: str, op_name: str) -> tuple[Array, int]:
    """Return an NHWC view of `input`, and the validated block size."""
    array = as_tensor(input, op_name, "input")
    check_rank(array, 4, 4, op_name, "input")
    size = as_size(block_size, 2, op_name, "block_size")
    return array if data_format == "NHWC" else array.transpose(0, 2, 3, 1), size


def _count_blocks(sizes: tuple[int, ...], block: tuple[int, ...], op_name: str) -> tuple[int, ...]:
    if any(map(operator.mod, sizes, block)):
        raise InvalidArgumentError(
            f"{op_name}: the sizes {list(sizes)} are not multiples of {list(block)}."
        )
    return tuple(map(operator.floordiv, sizes, block))


def _make_block_major_view(
    array: Array, block_counts: tuple[int, ...], block: tuple[int, ...]
) -> Array:
    """Return a view of `array` with the axes `(*block, batch, *block_counts, *trailing_shape)`."""
    end = 1 + 2 * len(block)
    shape = [len(array), *block_counts, *block, *array.shape[1 + len(block) :]]
    shape[1:end:2], shape[2:end:2] = block_counts, block
    order = (*range(2, end, 2), 0, *range(1, end, 2), *range(end, len(shape)))
    return array.reshape(shape).transpose(order)
