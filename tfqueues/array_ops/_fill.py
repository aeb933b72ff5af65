"""Allocation of filled and zero-padded results, for any dtype."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues.array_ops._kernels.runtime import allocate_empty, allocate_zeros
from tfqueues.array_ops._kernels.strided import as_contiguous, copy_into


def get_zero_value(reference: Array) -> Array:
    """Return the zero of `reference`'s dtype: 0, an empty string, or None for other objects."""
    if reference.dtype.kind != "O":
        return np.zeros((), reference.dtype)
    sample = reference.flat[0] if reference.size else b""
    return np.array(
        b"" if isinstance(sample, bytes) else "" if isinstance(sample, str) else None, object
    )


def make_zero_array(shape: tuple[int, ...], reference: Array) -> Array:
    return (
        make_filled_array(shape, get_zero_value(reference))
        if reference.dtype.hasobject
        else allocate_zeros(shape, reference.dtype)
    )


def make_filled_array(shape: tuple[int, ...], scalar: Array) -> Array:
    result = allocate_empty(shape, scalar.dtype)
    copy_into(result, scalar)
    return result


def apply_copy_kernel(array: Array, kernel: Callable[..., Array], *arguments: Any) -> Array:
    """Run `kernel`, which copies bytes and zeroes the rest, on an array of any dtype."""
    if not array.dtype.hasobject:
        return kernel(as_contiguous(array), *arguments)
    # References cannot be copied as bytes, so the kernel rearranges their 1-based indices.
    source_indices = kernel(np.arange(1, array.size + 1).reshape(array.shape), *arguments)
    return np.concatenate([get_zero_value(array)[None], array.reshape(-1)])[source_indices]


def pad_with_zeros(array: Array, pairs: Sequence[tuple[int, int]]) -> Array:
    """Pad the leading axes of `array` by `pairs`. If all are 0, return `array` itself."""
    if not any(map(any, pairs)):
        return array
    shape, interior = compute_padded_layout(array, pairs)
    result = make_zero_array(shape, array)
    copy_into(result[tuple(interior)], array)
    return result


def compute_padded_layout(
    array: Array, pairs: Sequence[tuple[int, int]]
) -> tuple[tuple[int, ...], list[slice]]:
    """Return the shape of `array` padded by `pairs`, and the slices that `array` occupies in it."""
    shape, interior = list(array.shape), []
    for axis, (before, after) in enumerate(pairs):
        interior.append(slice(before, before + shape[axis]))
        shape[axis] += before + after
    return tuple(shape), interior
