"""Detection and copying of the leaves of a step's result that share memory with its input."""

import array
import copy
import gc
import operator
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tfqueues._specs.conversion import is_tensor
from tfqueues._specs.tree import copy_leaf, get_leaves

_ARRAY_TYPES = frozenset([np.ndarray])
_HOST_BUFFER_TYPES = (np.ndarray, memoryview, bytearray, array.array)
_SCALAR_TYPES = (np.number, int, float, type(None), str, bytes, np.bool_)
_UNSEARCHED_TYPES = (*_SCALAR_TYPES, np.generic, type, ModuleType, FunctionType)
# The number of references from a data frame to the array of one of its columns.
_MAX_SEARCH_DEPTH = 7


def list_leaves(value: Any) -> Sequence[Any]:
    """As `get_leaves`, but without a traversal for an array or a flat container of arrays."""
    value_type = type(value)
    if value_type is np.ndarray:
        return (value,)
    if value_type is tuple or value_type is list or value_type is dict:
        items = tuple(value.values() if value_type is dict else value)
        if _ARRAY_TYPES.issuperset(map(type, items)):
            return items
    return get_leaves(value)


def copy_aliased_leaves(result: Any, input_leaves: Sequence[Any]) -> Any:
    """Return `result`, or an equal structure if a leaf shares memory with `input_leaves`.

    List `input_leaves` before the step runs, because a step may modify its input's containers.
    """
    if type(result) is not np.ndarray and isinstance(result, _SCALAR_TYPES):
        return result
    # An array that owns its memory overlaps only itself and its views, so its identity suffices.
    input_array_ids = set()
    for leaf in input_leaves:
        while isinstance(leaf, np.ndarray):
            input_array_ids.add(id(leaf))
            leaf = leaf.base
    if type(result) is np.ndarray and result.base is None:
        return result.copy("K") if id(result) in input_array_ids else result
    leaves = list_leaves(result)
    for leaf in leaves:
        if type(leaf) is not np.ndarray or leaf.base is not None or id(leaf) in input_array_ids:
            input_memory = _InputMemory(input_leaves, input_array_ids)
            return _replace_objects(result, leaves, list(map(input_memory.copy_if_aliased, leaves)))
    return result


class _InputMemory:
    """The memory of a step's inputs. Its address ranges are computed on first use."""

    __slots__ = ("_address_ranges", "_array_ids", "_leaves")

    def __init__(self, leaves: Sequence[Any], array_ids: set[int]) -> None:
        self._leaves, self._array_ids = leaves, array_ids
        self._address_ranges: list[tuple[int, int]] | None = None

    def copy_if_aliased(self, leaf: Any) -> Any:
        if type(leaf) is np.ndarray and leaf.base is None:
            return leaf.copy("K") if id(leaf) in self._array_ids else leaf
        if isinstance(leaf, _SCALAR_TYPES):
            return leaf
        if isinstance(leaf, np.void):  # A structured scalar is a view of its array.
            return leaf.copy()
        if type(leaf) is np.ndarray:
            return leaf.copy("K") if self._is_aliased(leaf) else leaf
        buffers = list(_iter_buffers(leaf, _MAX_SEARCH_DEPTH, set()))
        replacements = [
            _copy_buffer(buffer) if self._is_aliased(buffer) else buffer for buffer in buffers
        ]
        return _replace_objects(leaf, buffers, replacements)

    def _is_aliased(self, buffer: Any) -> bool:
        if self._address_ranges is None:
            self._address_ranges = [
                _get_address_range(input_buffer)
                for leaf in self._leaves
                if isinstance(leaf, _HOST_BUFFER_TYPES) or is_tensor(leaf)
                for input_buffer in _iter_buffers(leaf, _MAX_SEARCH_DEPTH, set())
            ]
        start, end = _get_address_range(buffer)
        return any(start < upper and lower < end for lower, upper in self._address_ranges)


def _replace_objects(value: Any, originals: Sequence[Any], replacements: list[Any]) -> Any:
    """Return a copy of `value` with `originals` replaced, or `value` if no replacement differs."""
    if all(map(operator.is_, originals, replacements)):
        return value
    return copy.deepcopy(value, dict(zip(map(id, originals), replacements, strict=True)))


def _copy_buffer(buffer: Any) -> Any:
    return buffer.copy("K") if isinstance(buffer, np.ndarray) else copy_leaf(buffer)


def _iter_buffers(value: Any, max_depth: int, seen_ids: set[int]) -> Iterator[Any]:
    """Yield `value` if it is a mutable array or tensor, and otherwise those that it refers to."""
    if isinstance(value, (_HOST_BUFFER_TYPES, getattr(sys.modules.get("torch"), "Tensor", ()))):
        yield value
    elif max_depth and not isinstance(value, _UNSEARCHED_TYPES) and id(value) not in seen_ids:
        seen_ids.add(id(value))
        for referent in gc.get_referents(value):
            yield from _iter_buffers(referent, max_depth - 1, seen_ids)


def _get_address_range(buffer: Any) -> tuple[int, int]:
    """Return the start and end addresses. CUDA and host addresses never coincide."""
    if isinstance(buffer, _HOST_BUFFER_TYPES):
        return byte_bounds(np.asarray(buffer))
    try:
        storage = buffer.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    except RuntimeError:  # A sparse or distributed tensor overlaps only itself.
        return id(buffer), id(buffer) + 1
