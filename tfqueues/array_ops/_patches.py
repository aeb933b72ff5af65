"""Ops that extract the sliding windows of a convolution, each flattened into the last axis."""

import math
import operator
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues.array_ops._fill import apply_copy_kernel, pad_with_zeros
from tfqueues.array_ops._kernels.runtime import allocate_empty
from tfqueues.array_ops._kernels.strided import copy_array
from tfqueues.array_ops._operands import as_ints, as_tensor
from tfqueues.array_ops._validation import check_choice, check_rank
from tfqueues.errors import InvalidArgumentError


def extract_image_patches(images: Any, sizes: Any, strides: Any, rates: Any, padding: str) -> Array:
    """Extract sliding patches from a batch of images.

    Args:
        images: An array of shape `[batch, rows, columns, depth]`.
        sizes: The patch size, as `[1, rows, columns, 1]`.
        strides: The distance between patches, as `[1, rows, columns, 1]`.
        rates: The distance between the samples of a patch (dilation), as `[1, rows, columns, 1]`.
        padding: "VALID" extracts only patches that lie inside the input. "SAME" pads with zeros, so
            that each spatial size of the result is the input's divided by the stride, rounded up.

    Returns:
        An array of shape `[batch, output_rows, output_columns, prod(sizes) * depth]`.

    Raises:
        InvalidArgumentError: The rank of `images` is not 4, one of the lists is malformed, or
            `padding` is unknown.
    """
    op_name = "extract_image_patches"
    array = as_tensor(images, op_name, "images")
    check_rank(array, 4, 4, op_name, "images")
    window = _read_spatial_sizes(sizes, 4, op_name, "sizes")
    steps = _read_spatial_sizes(strides, 4, op_name, "strides")
    dilations = _read_spatial_sizes(rates, 4, op_name, "rates")
    return apply_copy_kernel(array, _extract_patches, window, steps, dilations, padding, op_name)


def extract_volume_patches(input: Any, ksizes: Any, strides: Any, padding: str) -> Array:
    """Extract sliding patches from a batch of volumes.

    Args:
        input: An array of shape `[batch, planes, rows, columns, depth]`.
        ksizes: The patch size, as `[1, planes, rows, columns, 1]`.
        strides: The distance between patches, as `[1, planes, rows, columns, 1]`.
        padding: "VALID" extracts only patches that lie inside the input. "SAME" pads with zeros, so
            that each spatial size of the result is the input's divided by the stride, rounded up.

    Returns:
        An array of shape `[batch, output_planes, output_rows, output_columns, prod(ksizes) *
        depth]`.

    Raises:
        InvalidArgumentError: The rank of `input` is not 5, one of the lists is malformed, or
            `padding` is unknown.
    """
    op_name = "extract_volume_patches"
    array = as_tensor(input, op_name, "input")
    check_rank(array, 5, 5, op_name, "input")
    window = _read_spatial_sizes(ksizes, 5, op_name, "ksizes")
    steps = _read_spatial_sizes(strides, 5, op_name, "strides")
    return apply_copy_kernel(array, _extract_patches, window, steps, (1, 1, 1), padding, op_name)


def _read_spatial_sizes(
    value: Any, rank: int, op_name: str, parameter_name: str
) -> tuple[int, ...]:
    sizes = as_ints(value, op_name, parameter_name)
    if len(sizes) != rank or not sizes[0] == sizes[-1] == min(sizes) == 1:
        raise InvalidArgumentError(
            f"{op_name}: {parameter_name} must be {rank} positive integers with 1 at each end, "
            f"got {value!r}."
        )
    return sizes[1:-1]


def _extract_patches(
    array: Array,
    window: tuple[int, ...],
    steps: tuple[int, ...],
    dilations: tuple[int, ...],
    padding: str,
    op_name: str,
) -> Array:
    check_choice(padding, ("VALID", "SAME"), op_name, "padding")
    patch_counts, start_offsets, pairs = [], [], [(0, 0)]
    for size, window_size, step, dilation in zip(
        array.shape[1:], window, steps, dilations, strict=False
    ):
        dilated_size = (window_size - 1) * dilation + 1
        patch_count = (
            -(-size // step) if padding == "SAME" else (size - dilated_size + step) // step
        )
        padding_size = (patch_count - 1) * step + dilated_size - size
        # If SAME windows do not cover the axis, TensorFlow centers them only for volumes.
        start_offsets.append(
            -padding_size // 2 if padding_size < 0 and padding == "SAME" and array.ndim == 5 else 0
        )
        padding_size = max(padding_size, 0)
        patch_counts.append(max(patch_count, 0))
        pairs.append((padding_size // 2, padding_size - padding_size // 2))
    batch, depth = len(array), array.shape[-1]
    shape = (batch, *patch_counts, math.prod(window) * depth)
    if 0 in shape:
        return allocate_empty(shape, array.dtype)
    array = pad_with_zeros(array, pairs)
    batch_stride, *spatial_strides, depth_stride = array.strides
    # The step of an axis with one window is unused, and could overflow a stride.
    strides = [
        min(stride * step, array.nbytes)
        for stride, step in zip(spatial_strides * 2, steps + dilations, strict=True)
    ]
    start = sum(map(operator.mul, start_offsets, spatial_strides))
    windows = np.ndarray(
        (batch, *patch_counts, *window, depth),
        array.dtype,
        array,
        start,
        (batch_stride, *strides, depth_stride),
    )
    return copy_array(windows).reshape(shape)
