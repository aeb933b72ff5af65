"""The options that shape a batch, and the choice of the components to pad."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from tfqueues._specs.collation import BatchLimits
from tfqueues._specs.element import ElementSpec, infer_spec, prefix_errors
from tfqueues._specs.padding import make_padding
from tfqueues._specs.shapes import with_unknown_axes
from tfqueues._specs.structure import Node
from tfqueues._utils.arguments import UNBOUNDED, as_integer
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources.batching._kernels.formats import (
    AMBIGUOUS_FIELDS_ADVICE,
    FormatTable,
    RequestFormat,
)

PadOption: TypeAlias = (
    bool | str | Sequence[int] | Sequence[str] | Mapping[Any, int | Sequence[int]]
)

# A length-sorted batch may spend this fraction of `max_tokens` on padding. `max_tokens` is what
# saturates the device, so the fixed cost of a batch is a similar fraction of it.
_MAX_PADDING_FRACTION = 1 / 8
_MIN_PADDING_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class BatchOptions(BatchLimits):
    """The limits of a batch, and the form of its padding."""

    batch_sizes: tuple[int, ...] = ()
    """The permitted row counts in increasing order, or none if any count is permitted."""
    pads_left: bool = False
    pads_to_bucket: bool = False
    concatenates: bool = False
    sorts_by_length: bool = False
    measures_first_component: bool = False
    """Whether a request's length is that of its first padded component, instead of the longest."""

    @property
    def max_padding(self) -> int:
        """The number of padding tokens at which a batch stops growing."""
        if not self.sorts_by_length or self.batch_sizes or self.tokens == UNBOUNDED:
            return UNBOUNDED
        return max(int(self.tokens * _MAX_PADDING_FRACTION), _MIN_PADDING_TOKENS)


class FormatFactory:
    """Creates the `RequestFormat` of an example or a declared spec.

    Args:
        display_name: The name of the resource in error messages.
        options: The options of every format.
        pad: The user's `pad`. None pads axis 0 of components that have equal lengths.
        padding_values: The fill value, or one for each component.
        pad_to_multiple: Padded sizes are rounded up to a multiple of this number.
        infers_objects: Whether a leaf that cannot be copied is stored by reference.
    """

    def __init__(
        self,
        display_name: str,
        options: BatchOptions,
        pad: PadOption | None,
        padding_values: Any,
        pad_to_multiple: int | None,
        infers_objects: bool,
    ) -> None:
        self._display_name, self._options = display_name, options
        self._padding_arguments = padding_values, pad_to_multiple
        self._infers_objects, self._is_pad_implied = infers_objects, pad is None
        with prefix_errors(f"{display_name}, pad"):
            self._axes, self._axes_by_field = _parse_pad(True if pad is None else pad)
        self._formats: WeakValueDictionary[Hashable, RequestFormat] = WeakValueDictionary()

    def make_table(self, declared_spec: ElementSpec | None = None) -> FormatTable:
        """Return a table in which every request has `declared_spec`, or else its own spec."""
        declared_format = None if declared_spec is None else self._make_format(declared_spec)
        return FormatTable(self._infer_format, declared_format, self._axes, self._axes_by_field)

    def infer_declared_spec(self, example: Any) -> ElementSpec:
        """Return the padded spec of `example`, or raise if its varying components are ambiguous."""
        spec = self._infer_spec(example)
        lengths = {item.label: item.shape[0] for item in spec.components if item.shape}
        if self._is_pad_implied and len(set(lengths.values())) > 1:
            raise InvalidArgumentError(
                f"{self._display_name}: the arrays of example have different lengths: {spec}. "
                f"{AMBIGUOUS_FIELDS_ADVICE}."
            )
        return self._pad_spec(spec)

    def _infer_spec(self, example: Any) -> ElementSpec:
        return infer_spec(
            self._display_name, example, list_is_array=True, infers_objects=self._infers_objects
        )

    def _pad_spec(self, spec: ElementSpec) -> ElementSpec:
        shapes, unused_fields = [], set(self._axes_by_field)
        for component, path in zip(spec.components, spec.structure.iter_paths(), strict=True):
            axes = self._axes
            for key in path:
                axes = self._axes_by_field.get(key, axes)
            unused_fields.difference_update(path)
            shapes.append(with_unknown_axes(component.shape or (), axes))
        if unused_fields:
            raise InvalidArgumentError(
                f"{self._display_name}: pad names {sorted(unused_fields, key=repr)}, "
                f"but the request is {spec}."
            )
        return spec.with_shapes(shapes)

    def _infer_format(self, example: Any) -> RequestFormat:
        spec = self._pad_spec(self._infer_spec(example))
        leaves = ((item.dtype, item.shape, item.is_opaque) for item in spec.components)
        identity = _get_identity(spec.structure, leaves)
        return self._formats.get(identity) or self._formats.setdefault(
            identity, self._make_format(spec)
        )

    def _make_format(self, spec: ElementSpec) -> RequestFormat:
        options = self._options
        padded_axes = {component.unknown_axes for component in spec.components} - {()}
        if not padded_axes and (options.needs_lengths or options.pads_to_bucket):
            raise InvalidArgumentError(
                f"{spec.display_name}: buckets, pad_to_bucket and max_tokens require a component "
                f"to pad, got {spec}."
            )
        if options.concatenates and padded_axes != {(0,)}:
            raise InvalidArgumentError(
                f"{spec.display_name}: concatenate=True requires components that vary only in "
                f"axis 0, got {spec}."
            )
        padding = make_padding(spec, *self._padding_arguments)
        return RequestFormat(spec, padding, options, self._is_pad_implied)


def _parse_pad(pad: Any) -> tuple[tuple[int, ...], dict[Any, tuple[int, ...]]]:
    """Return the padded axes of all components, and those of the named fields."""
    if isinstance(pad, bool):
        return (0,) if pad else (), {}
    if isinstance(pad, Mapping):
        return (), {key: _as_axes(axes) for key, axes in pad.items()}
    names = [pad] if isinstance(pad, str) else pad
    if isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names):
        return (), dict.fromkeys(names, (0,))
    return _as_axes(pad), {}


def _as_axes(axes: Any) -> tuple[int, ...]:
    items = axes if hasattr(axes, "__len__") else [axes]
    return tuple(as_integer(axis, "An axis") for axis in items)


def _get_identity(node: Node, leaves: Any) -> Hashable:
    """Return a value that is equal for specs that differ only in the order of a dict's keys."""
    if node.container is None:
        leaf: Hashable = next(leaves)
        return leaf
    children = [_get_identity(child, leaves) for child in node.children]
    return node.container, frozenset(zip(node.keys, children, strict=True))
