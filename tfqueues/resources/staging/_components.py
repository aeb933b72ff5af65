"""Limits, stored specs, and validation of the keys and component selections of staging calls."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from tfqueues._specs.component import Component
from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import BYTES
from tfqueues._specs.element import ElementSpec
from tfqueues._specs.structure import LEAF, Node
from tfqueues._utils.arguments import as_count, as_integer
from tfqueues.errors import InvalidArgumentError


class BarrierBatch(NamedTuple):
    """The result of `Barrier.take_many`, with one row for each key."""

    indices: Array
    """For each key, -2**63 plus the number of earlier inserts that added a new key."""
    keys: Array
    """The keys, as an object array of `bytes`."""
    values: list[Array]
    """An array for each component."""


@dataclass(frozen=True)
class StagingLimits:
    """The size limits of a barrier or staging area. 0 means no limit."""

    capacity: int = 0
    memory_limit: int = 0
    max_incomplete: int = 0


class DeviceStager(Protocol):
    """Copies components to a device. The records store the device tensors by reference."""

    def is_on_device(self, index: int) -> bool:
        """Return whether the component at `index` is stored on the device."""

    def copy_to_device(self, index: int, value: Any) -> tuple[Any, int]:
        """Validate `value` and copy it to the device. Return the copy and its size in bytes."""

    def get_tensor(self, tensor: Any, needs_copy: bool, /) -> Any:
        """Return a stored tensor, or a copy if `needs_copy`, for use on the calling thread."""


def make_limits(display_name: str, **limits: Any) -> StagingLimits:
    """Validate the keyword arguments as limits. None means no limit."""
    return StagingLimits(
        **{
            name: 0 if limit is None else as_count(limit, f"{display_name}: {name}")
            for name, limit in limits.items()
        }
    )


def make_record_spec(
    spec: ElementSpec, device_stager: DeviceStager | None, extra_components: tuple[Component, ...]
) -> ElementSpec:
    """Return the flat spec of the records, with an object component for each device tensor."""
    components = [
        replace(component, dtype=np.dtype(object), shape=())
        if device_stager is not None and device_stager.is_on_device(index)
        else component
        for index, component in enumerate(spec.components)
    ]
    component_count = len(components) + len(extra_components)
    structure = Node(list, tuple(range(component_count)), (LEAF,) * component_count)
    return ElementSpec(spec.display_name, structure, (*components, *extra_components))


def make_barrier_components(display_name: str) -> tuple[Component, Component]:
    """Return the index and key components, which follow the user's in a barrier's records."""
    return Component(display_name, "'index'", np.dtype(np.int64), ()), Component(
        display_name, "'key'", BYTES, ()
    )


def as_string_keys(display_name: str, keys: Any) -> list[bytes]:
    return list(make_barrier_components(display_name)[1].convert_rows(keys))


def as_integer_key(display_name: str, key: Any) -> int:
    if isinstance(key, np.int64):
        return int(key)
    return int(Component(display_name, "'key'", np.dtype(np.int64), ()).convert(key))


def as_component_index(spec: ElementSpec, component_index: Any) -> int:
    index, component_count = (
        as_integer(component_index, f"{spec.display_name}: component_index"),
        len(spec.components),
    )
    if not 0 <= index < component_count:
        raise InvalidArgumentError(
            f"{spec.display_name}: component_index must be in [0, {component_count}), got {index}."
        )
    return index


def as_component_indices(spec: ElementSpec, selection: Any) -> tuple[int, ...]:
    """Validate a list of component indices or names, and return the indices."""
    display_name, component_count = spec.display_name, len(spec.components)
    if not isinstance(selection, list | tuple):
        raise TypeError(f"{display_name}: indices must be a list or tuple, got {selection!r}.")
    if not selection:
        raise InvalidArgumentError(f"{display_name}: indices must not be empty.")
    if all(isinstance(item, str) for item in selection):
        indices = _get_indices_by_name(spec, selection)
    else:
        indices = [
            as_integer(item, f"{display_name}: unless all indices are names, each index")
            for item in selection
        ]
    if max(indices) >= component_count:
        raise IndexError(
            f"{display_name}: indices must be less than {component_count}, got {list(selection)}."
        )
    if indices[0] < 0 or any(previous >= current for previous, current in pairwise(indices)):
        raise InvalidArgumentError(
            f"{display_name}: indices must be non-negative, in component order "
            f"and without duplicates, got {list(selection)}."
        )
    return tuple(indices)


def split_put_arguments(
    spec: ElementSpec, values: Any, indices: Any
) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """Return the indices of the components that a `put` sets, and the value of each."""
    display_name, names = spec.display_name, spec.names
    if names is not None:
        if not isinstance(values, Mapping) or not values or indices is not None:
            raise InvalidArgumentError(
                f"{display_name}: expected a dict with some of the keys {names} and no indices, "
                f"got {type(values).__name__} and indices={indices!r}."
            )
        selected_indices = tuple(sorted(_get_indices_by_name(spec, list(values))))
        return selected_indices, tuple(values[names[index]] for index in selected_indices)
    if isinstance(values, Mapping):
        raise InvalidArgumentError(
            f"{display_name}: vals is a dict, but the components have no names."
        )
    if indices is None:
        raise InvalidArgumentError(
            f"{display_name}: put() requires indices, because the components have no names."
        )
    selected_indices = as_component_indices(spec, indices)
    selected_values = tuple(values) if isinstance(values, list | tuple) else (values,)
    if len(selected_values) != len(selected_indices):
        raise InvalidArgumentError(
            f"{display_name}: expected {len(selected_indices)} values, one for each index, "
            f"got {len(selected_values)}."
        )
    return selected_indices, selected_values


def _get_indices_by_name(
    spec: ElementSpec, selected_names: list[Any] | tuple[Any, ...]
) -> list[int]:
    names = spec.names or []
    if any(name not in names for name in selected_names):
        raise InvalidArgumentError(
            f"{spec.display_name}: expected component names from {names}, "
            f"got {list(selected_names)}."
        )
    return [names.index(name) for name in selected_names]
