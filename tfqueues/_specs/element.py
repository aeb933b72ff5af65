"""The spec of an element, declared with TensorFlow's parallel lists or inferred from an example."""

import datetime
import math
import numbers
from collections.abc import Iterator, KeysView, Sequence, ValuesView
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np

from tfqueues._specs.component import Component
from tfqueues._specs.conversion import as_host_array, is_tensor
from tfqueues._specs.dtypes import BYTES, TEXT, DType, DTypeFamily, as_dtype
from tfqueues._specs.opaque_fields import OPAQUE_FIELD
from tfqueues._specs.shapes import Shape
from tfqueues._specs.structure import Node, Path, infer_structure, make_flat_structure
from tfqueues.errors import InvalidArgumentError

# A reference to a value of one of these types is equivalent to a copy.
_IMMUTABLE_TYPES = (
    PurePath,
    Enum,
    UUID,
    numbers.Number,
    frozenset,
    datetime.date,
    datetime.time,
    datetime.timedelta,
)


@dataclass(frozen=True)
class ElementSpec:
    """The nested structure of an element, and its components in depth-first order."""

    display_name: str
    structure: Node
    components: tuple[Component, ...]

    def __str__(self) -> str:
        return self.structure.format(map(str, self.components))

    @property
    def names(self) -> list[Any] | None:
        """The component names if the element is a flat dict, and otherwise None."""
        structure = self.structure
        if structure.container is dict and all(
            child.container is None for child in structure.children
        ):
            return list(structure.keys)
        return None

    @property
    def holds_objects(self) -> bool:
        """Whether a component has the dtype object, and so may hold a value of any type."""
        return any(component.family is DTypeFamily.OBJECT for component in self.components)

    @property
    def fixed_bytes(self) -> int | None:
        """The size of an element in bytes, or None if elements can differ in size."""
        total = 0
        for component in self.components:
            if component.shape is None or component.unknown_axes or component.holds_references:
                return None
            total += math.prod(size or 0 for size in component.shape) * component.dtype.itemsize
        return total

    def with_shapes(self, shapes: Sequence[Shape | None]) -> "ElementSpec":
        check_length(self.display_name, "shapes", shapes, len(self.components))
        pairs = zip(self.components, shapes, strict=True)
        return replace(
            self, components=tuple(replace(component, shape=shape) for component, shape in pairs)
        )


def as_list(declared: Any) -> list[Any]:
    """Return the items of a list, tuple or dict view. Any other value becomes a one-item list."""
    is_list = isinstance(declared, list | tuple | KeysView | ValuesView)
    return list(declared) if is_list else [declared]


@contextmanager
def prefix_errors(error_prefix: str) -> Iterator[None]:
    """Re-raise a `TypeError` or `ValueError` with `error_prefix` before its message."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else InvalidArgumentError
        raise error_type(f"{error_prefix}: {error}") from None


def as_dtypes(display_name: str, declared: Any) -> list[DType]:
    if isinstance(declared, dict):
        raise TypeError(
            f"{display_name}: dtypes must be a list, with any keys in names; got {declared}."
        )
    with prefix_errors(f"{display_name}, dtypes"):
        dtypes = [as_dtype(dtype) for dtype in as_list(declared)]
    if not dtypes:
        raise InvalidArgumentError(f"{display_name}: dtypes is empty.")
    return dtypes


def make_declared_spec(
    display_name: str, dtypes: Any, shapes: Sequence[Shape | None] | None, names: Any
) -> ElementSpec:
    """Build a flat spec from the parallel lists `dtypes`, `shapes` and `names`."""
    dtypes = as_dtypes(display_name, dtypes)
    if shapes is None:
        shapes = [None] * len(dtypes)
    check_length(display_name, "shapes", shapes, len(dtypes))
    if names is not None:
        names = as_list(names)
        check_length(display_name, "names", names, len(dtypes))
        if len(set(names)) < len(names):
            raise InvalidArgumentError(f"{display_name}: names has duplicates: {names}.")
    return _make_spec(display_name, make_flat_structure(len(dtypes), names), dtypes, shapes)


def infer_spec(
    display_name: str,
    example: Any,
    *,
    list_is_array: bool = False,
    infers_objects: bool = False,
    marks_opaque_fields: bool = True,
) -> ElementSpec:
    """Infer the structure, dtypes and shapes of `example`.

    Args:
        display_name: The name of the resource in error messages.
        example: One element.
        list_is_array: Whether even a top-level list of numbers is a single component.
        infers_objects: Whether a leaf that cannot be copied is stored by reference. If false, such
            a leaf raises `TypeError`.
        marks_opaque_fields: Whether a dataclass can have opaque fields. If false, every container
            in a dataclass is a nested structure.
    """
    leaves: list[Any] = []
    with prefix_errors(display_name):
        structure = infer_structure(
            example,
            leaves.append,
            depth=int(list_is_array),
            marks_opaque_fields=marks_opaque_fields,
        )
    if not leaves:
        raise InvalidArgumentError(f"{display_name}: the example has no components.")
    dtypes_and_shapes = [
        _infer_dtype_and_shape(
            leaf, f"{display_name}, component {format_label(path)}", infers_objects
        )
        for leaf, path in zip(leaves, structure.iter_paths(), strict=True)
    ]
    spec = _make_spec(display_name, structure, *zip(*dtypes_and_shapes, strict=True))
    components = tuple(
        replace(component, is_opaque=True) if leaf is OPAQUE_FIELD else component
        for component, leaf in zip(spec.components, leaves, strict=True)
    )
    return replace(spec, components=components)


def _make_spec(
    display_name: str, structure: Node, dtypes: Sequence[DType], shapes: Sequence[Shape | None]
) -> ElementSpec:
    components = tuple(
        # An object component with no declared shape is a scalar: one reference to any value.
        Component(
            display_name,
            format_label(path),
            dtype,
            () if shape is None and dtype.kind == "O" else shape,
        )
        for path, dtype, shape in zip(structure.iter_paths(), dtypes, shapes, strict=True)
    )
    return ElementSpec(display_name, structure, components)


def format_label(path: Path) -> str:
    first, *rest = path or (0,)
    return repr(first) + "".join(f"[{key!r}]" for key in rest)


def _infer_dtype_and_shape(
    leaf: Any, error_prefix: str, infers_objects: bool
) -> tuple[DType, Shape]:
    if leaf is None or (isinstance(leaf, list) and not leaf):
        raise InvalidArgumentError(
            f"{error_prefix}: {leaf} has no dtype; pass an array instead, or declare the dtypes."
        )
    if isinstance(leaf, bytearray):
        return BYTES, ()
    if not (
        is_tensor(leaf) or isinstance(leaf, list | range | int | float | complex | str | bytes)
    ):
        if (
            infers_objects
            or leaf is object
            or leaf is OPAQUE_FIELD
            or isinstance(leaf, _IMMUTABLE_TYPES)
        ):
            return np.dtype(object), ()
        raise TypeError(
            f"{error_prefix}: a {type(leaf).__name__} cannot be copied. Convert it to arrays, "
            "or to store "
            "it by reference, declare the dtype: put `object`, or an array of dtype object, in "
            "the example."
        )
    with prefix_errors(error_prefix):
        array = as_host_array(leaf)
    dtype = array.dtype
    if dtype.kind in "SUO":
        items = array.reshape(-1).tolist()
        if dtype.kind == "S" or (items and all(isinstance(item, bytes) for item in items)):
            dtype = BYTES
        elif dtype.kind == "U" or (items and all(isinstance(item, str) for item in items)):
            dtype = TEXT
    with prefix_errors(error_prefix):
        return as_dtype(dtype), array.shape


def check_length(
    display_name: str, parameter_name: str, values: Sequence[Any], component_count: int
) -> None:
    """Raise `InvalidArgumentError` unless `values` has one item for each component."""
    if len(values) != component_count:
        raise InvalidArgumentError(
            f"{display_name}: expected {component_count} {parameter_name}, "
            f"one for each component, got {list(values)}."
        )
