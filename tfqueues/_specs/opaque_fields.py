"""Selection of the dataclass fields that are opaque: stored as one component of dtype object."""

import re
from collections import deque
from enum import Enum
from typing import Any

import optree

from tfqueues._specs.conversion import is_tensor
from tfqueues._specs.tree import MAX_TREE_DEPTH
from tfqueues._utils.dataclass_fields import is_dataclass_instance

OPAQUE_FIELD = object()
"""Replaces, in an example, the value of a field that is deep-copied as one component."""

# Matches the annotation's text, because a postponed annotation may be impossible to evaluate.
_OPTIONAL_PATTERN = re.compile(r"\b(None|NoneType|Optional)\b")


def mark_opaque_field(cls: Any, name: str, value: Any) -> Any:
    """Return the example for the field `name` of the dataclass `cls`.

    That is `object` for a field that is declared to be stored by reference, `OPAQUE_FIELD` for one
    whose structure may differ among elements, and otherwise `value`.
    """
    field = cls.__dataclass_fields__.get(name)
    if value is object or (field and field.type in (object, "object")):
        return object
    is_optional = field and (field.default is None or _OPTIONAL_PATTERN.search(str(field.type)))
    return OPAQUE_FIELD if is_optional or not _has_fixed_structure(value) else value


def _has_fixed_structure(value: Any) -> bool:
    if isinstance(value, tuple | dict):
        return hasattr(value, "_fields") or _is_array_tree(value)
    if isinstance(value, list | deque | Enum):
        return False
    return (
        isinstance(value, int | float | complex | str | bytes)
        or is_tensor(value)
        or is_dataclass_instance(value)
        or not optree.tree_is_leaf(value, none_is_leaf=True)
    )


def _is_array_tree(value: Any, depth: int = 0) -> bool:
    """Return whether `value` nests only tensors, in non-empty tuples and string-keyed dicts."""
    # A subclass of tuple or dict that optree treats as a leaf cannot be rebuilt with its own type.
    if optree.tree_is_leaf(value):
        return is_tensor(value)
    if not isinstance(value, tuple | dict) or not value or depth > MAX_TREE_DEPTH:
        return False
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        return False
    items = value.values() if isinstance(value, dict) else value
    return all(_is_array_tree(item, depth + 1) for item in items)
