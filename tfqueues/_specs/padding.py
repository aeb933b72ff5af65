"""The values that pad the unknown dimensions of a batch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tfqueues._specs.component import Component
from tfqueues._specs.conversion import Array
from tfqueues._specs.element import ElementSpec
from tfqueues._specs.structure import Node
from tfqueues._utils.arguments import as_count
from tfqueues._utils.dataclass_fields import is_dataclass_instance
from tfqueues.errors import InvalidArgumentError


@dataclass(frozen=True)
class Padding:
    fill_values: tuple[Array, ...]
    """The padding value of each component, as a 0-d array."""
    multiple: int
    """Padded sizes are rounded up to a multiple of this."""


def make_padding(spec: ElementSpec, values: Any = None, multiple: Any = None) -> Padding:
    """Validate the user's `padding_values` and `pad_to_multiple` against `spec`."""
    has_options = values is not None or multiple is not None
    if has_options and not any(component.unknown_axes for component in spec.components):
        raise InvalidArgumentError(
            f"{spec.display_name}: padding_values and pad_to_multiple need an unknown dimension, "
            f"and {spec} has none."
        )
    component_values = broadcast_values(
        spec.structure, values, f"{spec.display_name}, padding_values"
    )
    fill_values = tuple(map(_make_fill_value, spec.components, component_values))
    parameter_name = f"{spec.display_name}: pad_to_multiple"
    return Padding(fill_values, 1 if multiple is None else as_count(multiple, parameter_name, 1))


def broadcast_values(node: Node, values: Any, error_prefix: str) -> list[Any]:
    """Return one value per component. A scalar applies to a whole subtree; a dict may omit keys."""
    if node.container is None:
        return [values[0] if isinstance(values, list | tuple) and len(values) == 1 else values]
    if isinstance(values, Mapping) and values.keys() <= set(node.keys):
        items = [values.get(key) for key in node.keys]
    elif isinstance(values, list | tuple) and len(values) == len(node.keys):
        items = list(values)
    elif isinstance(values, Mapping | list | tuple) or (
        node.is_dataclass and is_dataclass_instance(values)
    ):
        items = list(node.unpack(values, error_prefix))
    else:
        items = [values] * len(node.keys)
    pairs = zip(node.children, items, strict=True)
    return [value for child, item in pairs for value in broadcast_values(child, item, error_prefix)]


def _make_fill_value(component: Component, value: Any) -> Array:
    if value is not None and component.unknown_axes:
        label = f"{component.label} of padding_values"
        return replace(component, label=label, shape=()).convert(value).copy()
    return component.make_default_array(())
