"""Reading and building dataclass instances, which are nested structures like named tuples."""

import dataclasses
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cached_property
from typing import Any


def is_dataclass_instance(value: Any) -> bool:
    """False for a dataclass that is also another container, a tensor, an enum or an exception."""
    cls = type(value)
    return (
        hasattr(cls, "__dataclass_fields__")
        and not issubclass(cls, Mapping | list | tuple | Enum | BaseException)
        and not hasattr(cls, "__array__")
    )


def get_fields(instance: Any) -> dict[str, Any]:
    """Return the fields that are set, followed by other attributes such as `__post_init__` sets."""
    cls = type(instance)
    names = [field.name for field in dataclasses.fields(cls)]
    names += [
        name
        for name in getattr(instance, "__dict__", ())
        if not (name.startswith("__") or isinstance(getattr(cls, name, None), cached_property))
    ]
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}


def build_dataclass(cls: type, names: Iterable[str], values: Iterable[Any]) -> Any:
    """Skip `__init__` and `__post_init__`, which expect one element and not a batch."""
    instance: Any = object.__new__(cls)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance
