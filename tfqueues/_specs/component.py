"""The spec of one array in an element, with value conversion and its error messages."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array, is_tensor, to_array
from tfqueues._specs.dtypes import DType, DTypeFamily, get_dtype_family, get_dtype_name
from tfqueues._specs.shapes import Shape, exceeds_size_limit, format_shape, is_shape_compatible
from tfqueues._utils.cached_property import cached_property
from tfqueues.errors import InvalidArgumentError


@dataclass(frozen=True)
class Component:
    """The dtype and shape of one leaf of an element."""

    display_name: str
    """The name of the resource in error messages, such as "Queue 'frames'"."""
    label: str
    """The path of the component within the element, as error messages show it."""
    dtype: DType
    shape: Shape | None
    """None allows any shape."""
    is_opaque: bool = False
    """Whether values of dtype object are deep-copied, instead of stored by reference."""

    def __post_init__(self) -> None:
        self.check_size(self.shape or ())

    def __str__(self) -> str:
        return get_dtype_name(self.dtype) + format_shape(self.shape)

    @cached_property
    def family(self) -> DTypeFamily:
        return get_dtype_family(self.dtype)

    @property
    def holds_references(self) -> bool:
        return self.family in (DTypeFamily.BYTES, DTypeFamily.TEXT, DTypeFamily.OBJECT)

    @property
    def storage_dtype(self) -> DType:
        return np.dtype(object) if self.holds_references else self.dtype

    @property
    def unknown_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.shape or ()) if size is None)

    def format_error(self, problem: str) -> str:
        """Return an error message that names the resource and this component."""
        return f"{self.display_name}, component {self.label}: {problem}."

    def make_default_array(self, shape: Shape) -> Array:
        """Return an array of `shape` that holds zeros, empty strings or None, by dtype."""
        sizes: Any = shape
        if self.holds_references:
            return np.full(
                sizes, {DTypeFamily.BYTES: b"", DTypeFamily.TEXT: ""}.get(self.family), object
            )
        return np.zeros(sizes, self.dtype)

    def check_size(self, shape: Shape) -> None:
        """Raise `InvalidArgumentError` if an array of `shape` exceeds `MAX_COMPONENT_BYTES`."""
        if exceeds_size_limit(shape, self.storage_dtype.itemsize):
            raise InvalidArgumentError(
                self.format_error(f"the shape {format_shape(shape)} exceeds the limit of 1 TiB")
            )

    def convert(self, value: Any) -> Array:
        """Convert `value` to `storage_dtype` and check its shape. The result may share memory."""
        array = self._to_array(value, 0, str(self))
        if not is_shape_compatible(self.shape, array.shape):
            raise self._make_shape_error(str(self), value, array.shape)
        return array

    def convert_rows(self, value: Any) -> Array:
        """Convert like `convert`, but expect an additional leading batch dimension."""
        expected = f"rows of {self}"
        array = self._to_array(value, 1, expected)
        if array.ndim and is_shape_compatible(self.shape, array.shape[1:]):
            return array
        if array.shape == (0,):
            return array.reshape(0, *(size or 0 for size in self.shape or ()))
        raise self._make_shape_error(expected, value, array.shape)

    def copy_object(self, value: Any) -> Any:
        """Return a deep copy of one value of an opaque component."""
        try:
            return copy.deepcopy(value)
        except (TypeError, RuntimeError, copy.Error) as error:
            problem = (
                f"a {type(value).__name__} cannot be copied ({error}). To store it by reference, "
                "annotate the field as `object`"
            )
            raise TypeError(self.format_error(problem)) from error

    def copy_rows(self, rows: Array) -> Array:
        """Return `copy_object` of each item of an object array, in an array of the same shape."""
        return np.fromiter(map(self.copy_object, rows.flat), object, rows.size).reshape(rows.shape)

    def _to_array(self, value: Any, leading_rank: int, expected: str) -> Array:
        rank = None if self.shape is None else len(self.shape) + leading_rank
        try:
            return to_array(value, self.dtype, self.family, rank)
        except (TypeError, ValueError) as error:
            error_type = TypeError if isinstance(error, TypeError) else InvalidArgumentError
            actual = _describe_value(
                value, getattr(value, "shape", None) if is_tensor(value) else None
            )
            reason = str(error).rstrip(".")
            raise error_type(
                self.format_error(f"expected {expected}, got {actual}: {reason}")
            ) from None

    def _make_shape_error(self, expected: str, value: Any, shape: Sequence[int]) -> Exception:
        return InvalidArgumentError(
            self.format_error(f"expected {expected}, got {_describe_value(value, shape)}")
        )


def _describe_value(value: Any, shape: Sequence[int] | None) -> str:
    dtype = getattr(value, "dtype", None) if is_tensor(value) else None
    name = type(value).__name__ if dtype is None else str(getattr(dtype, "name", dtype))
    return name if shape is None else name + format_shape(shape)
