"""Keys that are equal for elements that a queue would store as the same values."""

from collections.abc import Hashable
from typing import Any

from tfqueues._specs.conversion import Array
from tfqueues._specs.element import ElementSpec
from tfqueues._specs.structure import get_single_component


def make_result_keys(spec: ElementSpec, elements: list[Any]) -> list[Hashable]:
    """Return a key for each of `elements`, which are results of `dequeue`."""
    is_bare = spec.structure.container is None
    return [make_keys(spec, [element] if is_bare else element, False)[0] for element in elements]


def make_keys(spec: ElementSpec, values: Any, is_batch: bool) -> list[Hashable]:
    """Return a key for each element of the argument of `enqueue` or `enqueue_many`."""
    if spec.structure.container is None:
        values = get_single_component(values, spec.display_name)
    leaves = spec.structure.flatten(values, spec.display_name)
    columns = [
        component.convert_rows(leaf) if is_batch else component.convert(leaf)[None]
        for component, leaf in zip(spec.components, leaves, strict=True)
    ]
    return [
        tuple(_make_array_key(column[index, ...]) for column in columns)
        for index in range(min(map(len, columns)))
    ]


def _make_array_key(array: Array) -> Hashable:
    if array.dtype.hasobject:
        return tuple(map(_hash_object, array.flat))
    data = array.tobytes()
    return data if len(data) <= 64 else hash(data)


def _hash_object(value: Any) -> int:
    try:
        return hash(value)
    except TypeError:
        return id(value)
