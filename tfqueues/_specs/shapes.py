"""Parsing of declared shapes in TensorFlow's formats, and checks of values against them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from tfqueues._utils.arguments import as_count, as_integer
from tfqueues.errors import InvalidArgumentError

Shape: TypeAlias = tuple[int | None, ...]

# NumPy allows 64 dimensions, and a batch adds one.
MAX_RANK = 63
MAX_COMPONENT_BYTES = 2**40


def as_shape(declared: Any) -> Shape:
    if not _is_sequence(declared):
        raise TypeError(f"A shape must be a sequence of sizes, got {declared!r}.")
    parameter_name = "A dimension (None if unknown)"
    shape = tuple(None if size is None else as_count(size, parameter_name) for size in declared)
    if len(shape) > MAX_RANK:
        raise InvalidArgumentError(
            f"A shape can have at most {MAX_RANK} dimensions, got {len(shape)}."
        )
    return shape


def as_shapes(declared: Any, *, flat_allowed: bool = True) -> list[Shape]:
    """Return one shape per component. A flat list of sizes is the shape of a single component."""
    if not _is_sequence(declared):
        raise TypeError(f"shapes must be a list of shapes, got {declared!r}.")
    entries = list(declared)
    if entries and all(map(_is_sequence, entries)):
        return [as_shape(entry) for entry in entries]
    if not flat_allowed or any(entry is None or _is_sequence(entry) for entry in entries):
        raise InvalidArgumentError(
            "shapes must hold a shape of known rank for each component, "
            f"such as [(None,), ()]; got {declared!r}."
        )
    return [as_shape(entries)]


def _is_sequence(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | dict | set)


def with_unknown_axes(shape: Shape, axes: Any) -> Shape:
    """Set `axes` of `shape` to None. Negative axes count from the end; absent ones are ignored."""
    selected_axes = {
        as_integer(axis, "An axis") for axis in (axes if _is_sequence(axes) else [axes])
    }
    return tuple(
        None if selected_axes & {axis, axis - len(shape)} else size
        for axis, size in enumerate(shape)
    )


def exceeds_size_limit(shape: Shape, itemsize: int) -> bool:
    # NumPy rejects an overflowing shape even when another dimension makes it empty.
    return math.prod(size or 1 for size in shape) * itemsize > MAX_COMPONENT_BYTES


def is_shape_compatible(declared: Shape | None, actual: Shape) -> bool:
    if declared is None:
        return len(actual) <= MAX_RANK
    return len(declared) == len(actual) and all(
        size is None or size == actual_size
        for size, actual_size in zip(declared, actual, strict=True)
    )


def format_shape(shape: Sequence[int | None] | None) -> str:
    return "[...]" if shape is None else str(list(shape))
