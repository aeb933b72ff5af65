"""Ops that pad an array with its own reflection."""

from typing import Any

from tfqueues._specs.conversion import Array
from tfqueues.array_ops._fill import compute_padded_layout
from tfqueues.array_ops._kernels.runtime import allocate_empty
from tfqueues.array_ops._kernels.strided import copy_array, copy_into
from tfqueues.array_ops._operands import as_pairs, as_tensor
from tfqueues.array_ops._validation import check_choice, check_numbers
from tfqueues.errors import InvalidArgumentError

# The number of edge elements that the reflection excludes, by mode.
_EDGE_OFFSETS = {"REFLECT": 1, "SYMMETRIC": 0}


def mirror_pad(input: Any, paddings: Any, mode: str) -> Array:
    """Pad an array with its reflection.

    Args:
        input: The array to pad.
        paddings: A `(before, after)` pair for each axis.
        mode: "SYMMETRIC" repeats the edge element, and "REFLECT" does not.

    Returns:
        The padded array, with the dtype of `input`.

    Raises:
        InvalidArgumentError: `paddings` is malformed, `mode` is unknown, or a padding exceeds the
            size of its axis (that size minus 1, in "REFLECT" mode).
    """
    op_name = "mirror_pad"
    array = as_tensor(input, op_name, "input")
    shape, interior = compute_padded_layout(
        array, as_pairs(paddings, array.ndim, op_name, "paddings")
    )
    reflections = _compute_reflections(shape, interior, mode, op_name)
    result = allocate_empty(shape, array.dtype)
    interior_key: Any = (*interior, ...)
    copy_into(result[interior_key], array)
    for border, source in reversed(reflections):
        copy_into(result[border], result[source])
    return result


def mirror_pad_grad(input: Any, paddings: Any, mode: str) -> Array:
    """Compute the gradient of `mirror_pad`: add each border element to the one that it reflects.

    Args:
        input: The gradient of the padded array.
        paddings: The `(before, after)` pairs that were passed to `mirror_pad`.
        mode: "SYMMETRIC" or "REFLECT", as passed to `mirror_pad`.

    Returns:
        An array with the unpadded shape and the dtype of `input`.

    Raises:
        InvalidArgumentError: `paddings` is malformed or too large, or `mode` is unknown.
        TypeError: `input` is not numeric.
    """
    op_name = "mirror_pad_grad"
    array = as_tensor(input, op_name, "input")
    check_numbers(array, op_name)
    pairs = as_pairs(paddings, array.ndim, op_name, "paddings")
    interior = [
        slice(before, size - after)
        for size, (before, after) in zip(array.shape, pairs, strict=True)
    ]
    reflections = _compute_reflections(array.shape, interior, mode, op_name)
    sums = copy_array(array)
    for border, source in reflections:
        source_view = sums[source]
        source_view += sums[border]
    interior_key: Any = (*interior, ...)
    return copy_array(sums[interior_key])


def _compute_reflections(
    shape: tuple[int, ...], interior: list[slice], mode: str, op_name: str
) -> list[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Return `(border, source)` index pairs. Each spans the borders of later axes only."""
    check_choice(mode, _EDGE_OFFSETS, op_name, "mode")
    edge_offset = _EDGE_OFFSETS[mode]
    reflections = []
    for axis, bounds in enumerate(interior):
        start, stop = bounds.start, bounds.stop
        after = shape[axis] - stop
        if not (start or after):
            continue
        if max(start, after) > stop - start - edge_offset:
            raise InvalidArgumentError(
                f"{op_name}: {mode} padding of {[start, after]} is too large "
                f"for a dimension of size {stop - start}."
            )
        leading_slices = interior[:axis]
        if start:
            source = slice(start + edge_offset, 2 * start + edge_offset)
            reflections.append(
                ((*leading_slices, slice(start - 1, None, -1)), (*leading_slices, source))
            )
        if after:
            source = slice(stop - edge_offset - after, stop - edge_offset)
            reflections.append(
                ((*leading_slices, slice(None, stop - 1, -1)), (*leading_slices, source))
            )
    return reflections
