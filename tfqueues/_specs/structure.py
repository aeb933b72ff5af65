"""The nested structure of an element: the containers around its leaves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import optree

from tfqueues._specs.opaque_fields import mark_opaque_field
from tfqueues._utils.dataclass_fields import build_dataclass, get_fields, is_dataclass_instance
from tfqueues.errors import InvalidArgumentError

MAX_DEPTH = 32

_NUMBER_TYPES = (int, float, complex, np.number, np.bool_)
_STRING_TYPES = (str, bytes)
_PLAIN_CONTAINERS = (dict, list, tuple)

Path = tuple[Any, ...]


@dataclass(frozen=True)
class Node:
    """A container and its children. A node with no `container` is a leaf: one component."""

    container: type | None = None
    keys: tuple[Any, ...] = ()
    children: tuple["Node", ...] = ()
    treespec: Any = field(default=None, compare=False)
    """optree's description of this one level, for a container that is not a builtin."""

    @property
    def is_named_tuple(self) -> bool:
        return hasattr(self.container, "_fields") and issubclass(self.container or object, tuple)

    @property
    def is_dataclass(self) -> bool:
        """Whether `container` is a dataclass that is not registered with optree."""
        return self.treespec is None and hasattr(self.container, "__dataclass_fields__")

    def iter_paths(self) -> Iterator[Path]:
        """Yield the keys that lead to each component, in depth-first order."""
        if self.container is None:
            yield ()
        for key, child in zip(self.keys, self.children, strict=True):
            for path in child.iter_paths():
                yield (key, *path)

    def unpack(self, value: Any, error_prefix: str) -> Sequence[Any]:
        """Check that `value` matches this node, and return its items in the order of `keys`."""
        assert self.container is not None
        if issubclass(self.container, dict):
            if isinstance(value, Mapping) and value.keys() == set(self.keys):
                return [value[key] for key in self.keys]
            expected = f"a dict with the keys {list(self.keys)}"
        elif issubclass(self.container, list | tuple):
            if isinstance(value, list | tuple) and len(value) == len(self.keys):
                fields = getattr(value, "_fields", self.keys)
                if fields == self.keys or not self.is_named_tuple:
                    return value
            expected = f"a list or tuple of {len(self.keys)} components"
            if self.is_named_tuple:
                expected += f" {self.keys}"
        elif self.is_dataclass:
            # Compares names and not classes, because another process has its own `__main__`.
            if is_dataclass_instance(value) and (items := get_fields(value)).keys() == {*self.keys}:
                return [items[key] for key in self.keys]
            expected = f"a {self.container.__name__} with the fields {self.keys}"
        else:
            try:
                return list(self.treespec.flatten_up_to(value))
            except ValueError:
                expected = str(self.treespec)
        raise InvalidArgumentError(
            f"{error_prefix}: expected {expected}, got {_describe_value(value)}."
        )

    def pack(self, items: Sequence[Any]) -> Any:
        """Build this node's container from `items`. This is the inverse of `unpack`."""
        assert self.container is not None
        if self.container in _PLAIN_CONTAINERS:
            is_dict = self.container is dict
            return self.container(zip(self.keys, items, strict=True) if is_dict else items)
        if self.is_dataclass:
            return build_dataclass(self.container, self.keys, items)
        if issubclass(self.container, dict):
            by_key = dict(zip(self.keys, items, strict=True))
            items = [by_key[key] for key in self.treespec.entries()]
        return self.treespec.unflatten(items)

    def flatten(self, value: Any, error_prefix: str) -> Iterator[Any]:
        """Yield the item of `value` at each component of this structure, in depth-first order."""
        if self.container is None:
            yield value
            return
        for child, item in zip(self.children, self.unpack(value, error_prefix), strict=True):
            yield from child.flatten(item, error_prefix)

    def unflatten(self, leaves: Iterator[Any]) -> Any:
        """Return this structure with the next items of `leaves` as its components."""
        if self.container is None:
            return next(leaves)
        return self.pack([child.unflatten(leaves) for child in self.children])

    def format(self, leaves: Iterator[str]) -> str:
        """Return the structure as text, with the strings from `leaves` as its components."""
        if self.container is None:
            return next(leaves)
        parts = [child.format(leaves) for child in self.children]
        if self.container in (list, tuple):
            return ("[{}]" if self.container is list else "({})").format(", ".join(parts))
        pairs = ", ".join(f"{key!r}: {part}" for key, part in zip(self.keys, parts, strict=True))
        return f"{{{pairs}}}" if self.container is dict else f"{self.container.__name__}({pairs})"


LEAF = Node()


def make_flat_structure(count: int, names: Sequence[str] | None) -> Node:
    """Return TensorFlow's structure: a dict if named, a leaf if `count` is 1, or else a list."""
    if names is not None:
        return Node(dict, tuple(names), (LEAF,) * count)
    return LEAF if count == 1 else Node(list, tuple(range(count)), (LEAF,) * count)


def get_single_component(value: Any, error_prefix: str) -> Any:
    """Return the component of a one-component element, passed bare or in a one-item list."""
    if isinstance(value, list | tuple):
        if len(value) == 1:
            return value[0]
        raise InvalidArgumentError(
            f"{error_prefix}: expected 1 component, "
            f"got {_describe_value(value)}. A list or tuple is always "
            "the list of components: pass an array, or wrap the value in another list."
        )
    if isinstance(value, dict):
        raise InvalidArgumentError(
            f"{error_prefix}: got a dict, but the components have no names. "
            "To store the dict in an object component, wrap it in a list."
        )
    return value


def infer_structure(
    example: Any,
    record_leaf: Callable[[Any], None],
    depth: int = 0,
    is_leaf: Callable[[Any], bool] = lambda _: False,
    marks_opaque_fields: bool = False,
) -> Node:
    """Return the structure of `example`, and call `record_leaf` with each leaf in order.

    If `depth` is above 0, a list of numbers or of strings is a single leaf.
    """
    if depth > MAX_DEPTH:
        raise InvalidArgumentError(
            f"The example contains itself, or is nested more than {MAX_DEPTH} levels deep."
        )
    if optree.tree_is_leaf(example) and isinstance(example, Mapping):
        # If the mapping were a leaf, its arrays would be neither copied nor batched.
        example = dict(example)
    is_array = depth and any(
        _is_list_of(item_types, example) for item_types in (_NUMBER_TYPES, _STRING_TYPES)
    )
    is_optree_node = not optree.tree_is_leaf(example, none_is_leaf=True)
    if is_array or is_leaf(example) or not (is_optree_node or is_dataclass_instance(example)):
        record_leaf(example)
        return LEAF
    if not is_optree_node:
        fields = get_fields(example)
        keys, items = tuple(fields), list(fields.values())
        if marks_opaque_fields:
            items = [mark_opaque_field(type(example), *field) for field in fields.items()]
    elif isinstance(example, dict):
        keys, items = tuple(example), list(example.values())
    else:
        items, _, entries, _ = optree.tree_flatten_one_level(example, none_is_leaf=True)
        keys = getattr(example, "_fields", entries) if isinstance(example, tuple) else entries
    children = tuple(
        infer_structure(item, record_leaf, depth + 1, is_leaf, marks_opaque_fields)
        for item in items
    )
    if not is_optree_node or type(example) in _PLAIN_CONTAINERS:
        return Node(type(example), tuple(keys), children)
    treespec = optree.tree_structure(example, lambda node: node is not example, none_is_leaf=True)
    return Node(type(example), tuple(keys), children, treespec)


def _is_list_of(item_types: tuple[type, ...], value: Any, depth: int = 0) -> bool:
    return (
        isinstance(value, list)
        and depth <= MAX_DEPTH
        and all(
            isinstance(item, item_types) or _is_list_of(item_types, item, depth + 1)
            for item in value
        )
    )


def _describe_value(value: Any) -> str:
    name = type(value).__name__
    if isinstance(value, Mapping):
        return f"a {name} with the keys {list(value)}"
    if is_dataclass_instance(value):
        return f"a {name} with the fields {tuple(get_fields(value))}"
    if hasattr(value, "_fields"):
        return f"a {name} with the fields {value._fields}"
    return f"a {name} of {len(value)}" if isinstance(value, list | tuple) else name
