"""The result types of accumulators, and validation of their dtypes, steps and shapes."""

from typing import Any, NamedTuple

import numpy as np

from tfqueues._specs.component import Component
from tfqueues._specs.conversion import Array, as_host_array, is_tensor
from tfqueues._specs.dtypes import DTypeFamily, get_dtype_name
from tfqueues._specs.shapes import Shape, format_shape, is_shape_compatible
from tfqueues._utils.arguments import MAX_COUNT
from tfqueues.errors import InvalidArgumentError

SUMMABLE_DTYPE_NAMES = ("float16", "bfloat16", "float32", "float64")


class IndexedSlices(NamedTuple):
    """Some rows of a dense array, where `values[i]` is the row `indices[i]`."""

    values: Any
    """The rows, as an array with one row for each index."""
    indices: Any
    """The row indices, as a 1-d integer array."""
    dense_shape: Any = None
    """The shape of the dense array, or None if it is unknown."""


class SparseGradient(NamedTuple):
    """The result of `SparseConditionalAccumulator.take_grad`."""

    indices: Array
    """The ascending row indices."""
    values: Array
    """One row for each index."""
    shape: Array
    """The shape of the dense array. It starts with -1 if the row count is undeclared."""


def check_summable(component: Component) -> None:
    """Raise an error unless the dtype of `component` is in SUMMABLE_DTYPE_NAMES."""
    if component.dtype.name not in SUMMABLE_DTYPE_NAMES:
        is_number = component.family in (
            DTypeFamily.INTEGER,
            DTypeFamily.FLOAT,
            DTypeFamily.COMPLEX,
        )
        expected = ", ".join(SUMMABLE_DTYPE_NAMES)
        problem = f"expected one of {expected}, got {get_dtype_name(component.dtype)}"
        raise (InvalidArgumentError if is_number else TypeError)(component.format_error(problem))


def as_step(value: Any, parameter_name: str) -> int:
    """Validate `value` as a step. A float is truncated, as in TensorFlow."""
    step = as_host_array(value).tolist() if is_tensor(value) else value
    if not isinstance(step, int | float):
        raise TypeError(f"{parameter_name} must be a number, got {value!r}.")
    if not -MAX_COUNT <= step <= MAX_COUNT:
        raise InvalidArgumentError(f"{parameter_name} must be within ±2**60, got {value!r}.")
    return int(step)


def check_dense_shape(display_name: str, declared_shape: Shape, grad_shape: Any) -> None:
    """Check `grad_shape` against `declared_shape`. As in TensorFlow, it may have more axes."""
    sizes = (
        Component(display_name, "grad_shape", np.dtype(np.int64), (None,))
        .convert(grad_shape)
        .tolist()
    )
    if not is_shape_compatible(declared_shape, tuple(sizes[: len(declared_shape)])):
        raise InvalidArgumentError(
            f"{display_name}: expected the grad_shape {format_shape(declared_shape)}, got {sizes}."
        )
