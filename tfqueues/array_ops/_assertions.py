"""Ops that check an array and return a copy of it."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.shapes import format_shape, is_shape_compatible
from tfqueues.array_ops._kernels.strided import as_contiguous, copy_array, copy_if_finite
from tfqueues.array_ops._operands import as_ints, as_tensor
from tfqueues.array_ops._validation import check_floats
from tfqueues.errors import InvalidArgumentError

# An infinity has only its exponent bits set.
_EXPONENT_MASKS = {
    dtype: np.full(8 // dtype.itemsize, np.inf, dtype).view(np.uint64).item()
    for dtype in map(np.dtype, "efd")
}


def check_numerics(tensor: Any, message: str) -> Array:
    """Check that a tensor holds no NaN or infinity.

    Args:
        tensor: An array of floats.
        message: The prefix of the error message.

    Returns:
        A copy of `tensor`.

    Raises:
        InvalidArgumentError: `tensor` holds a NaN or an infinity.
        TypeError: The dtype of `tensor` is not a float.
    """
    array = as_tensor(tensor, "check_numerics", "tensor")
    check_floats(array, "check_numerics")
    if exponent_mask := _EXPONENT_MASKS.get(array.dtype):
        result = copy_if_finite(as_contiguous(array), exponent_mask)
    else:
        result = copy_array(array) if np.isfinite(array).all() else None
    if result is None:
        problems = [
            name
            for name, predicate in (("Inf", np.isinf), ("NaN", np.isnan))
            if predicate(array).any()
        ]
        raise InvalidArgumentError(f"{message} : Tensor had {' and '.join(problems)} values")
    return result


def ensure_shape(x: Any, shape: Any) -> Array:
    """Check that an array is compatible with a shape.

    Args:
        x: The array to check.
        shape: The expected sizes, where None or -1 matches any size. None matches any shape.

    Returns:
        A copy of `x`.

    Raises:
        InvalidArgumentError: `shape` is malformed, or the shape of `x` is incompatible with it.
    """
    array = as_tensor(x, "ensure_shape", "x")
    if shape is None or getattr(shape, "rank", 0) is None:
        return copy_array(array)
    if not isinstance(shape, (list, tuple)) and _is_single_size(shape):
        shape = [shape]
    sizes = as_ints([-1 if size is None else size for size in shape], "ensure_shape", "shape")
    expected = tuple([None if size == -1 else size for size in sizes])
    if not is_shape_compatible(expected, array.shape):
        raise InvalidArgumentError(
            f"ensure_shape: expected the shape {format_shape(expected)}, got {list(array.shape)}."
        )
    return copy_array(array)


def _is_single_size(shape: Any) -> bool:
    """TensorFlow reads one size as a shape of rank 1. `as_ints` rejects any other non-vector."""
    is_iterable = isinstance(shape, Iterable) and getattr(shape, "ndim", 1) != 0
    return not is_iterable or isinstance(shape, str | bytes | Mapping | Set)
