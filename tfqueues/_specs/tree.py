"""Traversal and copying of nested structures that have no declared spec."""

import array
import copy
import operator
import sys
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tfqueues._specs.conversion import is_tensor
from tfqueues._utils.dataclass_fields import build_dataclass, get_fields, is_dataclass_instance
from tfqueues.errors import InvalidArgumentError

MAX_TREE_DEPTH = 100

LeafPredicate = Callable[[Any], bool]

_SCALAR_TYPES = frozenset([int, float, complex, bool, str, bytes, type(None)])
_LEAF_TYPES = _SCALAR_TYPES | {np.ndarray}
_SEQUENCE_TYPES = (tuple, list, deque)
_DICT_TYPES = (dict, UserDict)


def check_depth(depth: int) -> None:
    """Raise if `depth` exceeds `MAX_TREE_DEPTH`, which ends the traversal of a cyclic value."""
    if depth > MAX_TREE_DEPTH:
        raise InvalidArgumentError(
            f"The value contains itself, or is nested more than {MAX_TREE_DEPTH} levels deep."
        )


def map_leaves(fn: Callable[[Any], Any], value: Any, is_leaf: LeafPredicate | None = None) -> Any:
    """Apply `fn` to each leaf of `value`, keeping the structure. Any mapping becomes a dict.

    A container for which `is_leaf` returns true is passed to `fn` as a leaf.
    """
    return fn(value) if type(value) in _LEAF_TYPES else _map_node(fn, value, False, is_leaf, 0)


def get_leaves(value: Any) -> list[Any]:
    """Return the leaves of `value` in depth-first order."""
    leaves: list[Any] = []

    def record_leaf(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf  # The container is rebuilt, and `torch.Size` checks its items' types.

    map_leaves(record_leaf, value)
    return leaves


def unflatten_like(template: Any, leaves: Iterable[Any]) -> Any:
    """Return the structure of `template`, with `leaves` in depth-first order as its leaves."""
    leaf_iterator = iter(leaves)
    return map_leaves(lambda _: next(leaf_iterator), template)


def copy_leaf(leaf: Any) -> Any:
    """Copy a mutable array, tensor or buffer, keeping its type and device. Return others as is."""
    if type(leaf) in _SCALAR_TYPES:
        return leaf
    if isinstance(leaf, np.ndarray):
        return leaf if _is_immutable(leaf) else leaf.copy("K")
    if isinstance(leaf, np.generic):
        return leaf.copy() if isinstance(leaf, np.void) else leaf
    if isinstance(leaf, bytearray | array.array | set):
        return copy.copy(leaf)
    if isinstance(leaf, memoryview):
        return np.array(leaf).data
    if _is_instance_of(leaf, "torch", "Tensor"):
        return leaf.clone()
    if _is_instance_of(leaf, "tensorflow", "Variable"):
        return leaf.read_value()
    if _is_instance_of(leaf, "jax", "Array"):
        return leaf
    return leaf.copy() if is_tensor(leaf) and hasattr(type(leaf), "copy") else leaf


def copy_arrays(value: Any, copy_fn: Callable[[Any], Any] = copy_leaf) -> Any:
    """Copy the containers of `value`, keeping their types, and apply `copy_fn` to each leaf.

    The producer of `value` may then reuse its containers, arrays and tensors.
    """
    return (
        copy_fn(value) if type(value) in _LEAF_TYPES else _map_node(copy_fn, value, True, None, 0)
    )


def _is_instance_of(value: Any, module_name: str, class_name: str) -> bool:
    """Check the type of `value` without importing `module_name`."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _is_immutable(value: Any) -> bool:
    """Return whether the array `value` and the memory that it views are both read-only."""
    while isinstance(value, np.ndarray):
        if value.flags.writeable:
            return False
        value = value.base
    if isinstance(value, memoryview):
        return _is_immutable(value.obj)
    try:
        return value is None or memoryview(value).readonly
    except TypeError:  # The owner of the memory does not support the buffer protocol.
        return False


def _map_node(
    fn: Callable[[Any], Any],
    value: Any,
    keeps_types: bool,
    is_leaf: LeafPredicate | None,
    depth: int,
) -> Any:
    """Map one node. With `keeps_types`, a non-dict mapping, such as an HDF5 file, is a leaf."""
    if is_leaf is not None and is_leaf(value):
        return fn(value)
    if depth > MAX_TREE_DEPTH:
        check_depth(depth)
    depth += 1
    if isinstance(value, _SEQUENCE_TYPES):
        items = [
            fn(item)
            if type(item) in _LEAF_TYPES
            else _map_node(fn, item, keeps_types, is_leaf, depth)
            for item in value
        ]
        if type(value) is tuple:
            return tuple(items)
        if type(value) is list or (isinstance(value, list) and not keeps_types):
            return items
        if not isinstance(value, tuple):
            sequence = copy.copy(value)
            sequence.clear()
            sequence.extend(items)
            return sequence
        if keeps_types and all(map(operator.is_, items, value)):
            return value  # The constructor of a tuple's subclass may take other arguments.
        return getattr(value, "_make", type(value))(items)
    if type(value) is dict or isinstance(value, _DICT_TYPES if keeps_types else Mapping):
        mapped = {
            key: fn(item)
            if type(item) in _LEAF_TYPES
            else _map_node(fn, item, keeps_types, is_leaf, depth)
            for key, item in value.items()
        }
        if not keeps_types or type(value) is dict:
            return mapped
        mapping: Any = copy.copy(value)
        for key, item in mapped.items():
            mapping[key] = item
        return mapping
    # A queue's elements may be any container that was registered with optree.
    optree: Any = sys.modules.get("optree")
    if hasattr(optree, "tree_is_leaf") and not optree.tree_is_leaf(value, none_is_leaf=True):
        children, metadata, _, unflatten = optree.tree_flatten_one_level(value)
        return unflatten(
            metadata, [_map_node(fn, item, keeps_types, is_leaf, depth) for item in children]
        )
    if is_dataclass_instance(value):
        fields = get_fields(value)
        items = [_map_node(fn, item, keeps_types, is_leaf, depth) for item in fields.values()]
        return build_dataclass(type(value), fields, items)
    return fn(value)
