"""A faster `default_collate` with equal results."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils import collate

from tfqueues.data._kernels.collate import BatchAllocator, BatchWriter
from tfqueues.runners._batches.segments import allocate_array
from tfqueues.runners._batches.tensors import PendingTensor, stack_tensors

# A longer list or a deeper container is left to `default_collate`.
MAX_LIST_LENGTH = 16
MAX_DEPTH = 8
# Without DLPack's C interface, which older PyTorch lacks, `torch.stack` is faster below this size.
MIN_SLOW_EXPORT_SIZE = 1024
_HAS_EXCHANGE_API = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")

_ARRAY_TYPES = np.ndarray, np.memmap
_SCALAR_TYPES = frozenset([int, float, bool, *(np.dtype(code).type for code in "?bBhilefd")])
_WRITTEN_TYPES: list[Any] = [torch.Tensor, tuple, list, dict, *_ARRAY_TYPES, *_SCALAR_TYPES]
_STANDARD_RULES = {
    *(stack_tensors, collate.collate_tensor_fn, collate.collate_str_fn),
    *(collate.collate_numpy_array_fn, collate.collate_numpy_scalar_fn),
    *(collate.collate_float_fn, collate.collate_int_fn),
}
# The kinds of column: left to `default_collate`, written from tensors, or from other values.
_OBJECTS, _TENSORS, _NUMBERS = range(3)


def is_default_collation(collate_fn: Any) -> bool:
    """Return whether `collate_fn` is `default_collate`, with PyTorch's rules for built-in types."""
    # `set_default_device` and other modes change what PyTorch's functions return.
    if collate_fn is not collate.default_collate or torch._C._len_torch_function_stack():
        return False
    return not any(
        issubclass(cls, handled_types)
        for handled_types, rule in collate.default_collate_fn_map.items()
        if rule not in _STANDARD_RULES
        for cls in _WRITTEN_TYPES
    )


class _Node(NamedTuple):
    """A container, or a column if `container` is None, in the form that `BatchWriter` reads."""

    container: Any
    keys: tuple[Any, ...]
    children: tuple["_Node", ...]
    kind: int = _OBJECTS

    def unpack(self, value: Any, display_name: str) -> Iterable[Any]:
        """Return the children of a value whose type or size differs from the first item's."""
        if self.container is dict:
            return [value[key] for key in self.keys]
        if len(value) != len(self.children):
            raise RuntimeError("each element in list of batch should be of equal size")
        return tuple(value)

    def list_kinds(self) -> list[int]:
        if self.container is None:
            return [self.kind]
        return [kind for child in self.children for kind in child.list_kinds()]

    def build_batch(
        self, columns: Iterator[Any], finish_column: Callable[..., Any], group_type: type = list
    ) -> Any:
        """Return the batch. `default_collate` groups a column's values in a `group_type`."""
        if self.container is None:
            return finish_column(next(columns), self.kind, group_type)
        group_type = list if self.container is dict else tuple
        values = [child.build_batch(columns, finish_column, group_type) for child in self.children]
        if self.container is dict:
            return dict(zip(self.keys, values, strict=True))
        return values if self.container in (tuple, list) else self.container(*values)


_OBJECT_COLUMN, _TENSOR_COLUMN, _NUMBER_COLUMN = (_Node(None, (), (), kind) for kind in range(3))


def _describe_item(value: Any, is_worker: bool, depth: int = 0) -> _Node:
    cls = type(value)
    # Outside a worker, `torch.stack` may preserve a memory format such as channels last.
    if cls is torch.Tensor:
        is_written = value.layout is torch.strided and (is_worker or value.is_contiguous())
        is_written = is_written and (_HAS_EXCHANGE_API or value.numel() >= MIN_SLOW_EXPORT_SIZE)
        return _TENSOR_COLUMN if is_written else _OBJECT_COLUMN
    if cls in _SCALAR_TYPES:
        return _NUMBER_COLUMN
    if cls in _ARRAY_TYPES:
        is_written = value.dtype.type in _SCALAR_TYPES and (is_worker or value.flags.c_contiguous)
        return _NUMBER_COLUMN if is_written else _OBJECT_COLUMN
    if depth < MAX_DEPTH:
        is_tuple = cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
        if (is_tuple or cls is list) and len(value) <= MAX_LIST_LENGTH:
            return _Node(cls, (), tuple([_describe_item(x, is_worker, depth + 1) for x in value]))
        if cls is dict and all(type(key) is str for key in value):
            children = [_describe_item(item, is_worker, depth + 1) for item in value.values()]
            return _Node(dict, tuple(value), tuple(children))
    return _OBJECT_COLUMN


class _Layout:
    """The structure of an item, in the form that `BatchWriter` reads."""

    display_name = "DataLoader"

    def __init__(self, structure: _Node) -> None:
        self.structure, kinds = structure, structure.list_kinds()
        self.object_columns = {index for index, kind in enumerate(kinds) if kind == _OBJECTS}

    def copy_value(self, writer: BatchWriter, column_index: int, value: Any) -> Any:
        return value


_get_layout = functools.lru_cache(maxsize=64)(_Layout)


class TensorFactory:
    """Allocates the arrays of a batch, and converts them to its tensors.

    With `is_worker`, the result is only for the pickler, and the consumer receives the tensor.
    """

    def __init__(self, is_worker: bool) -> None:
        self.is_worker = is_worker
        self.allocator = BatchAllocator(allocate_array if self.is_worker else None)
        self.as_tensor: Callable[[Any], Any] = PendingTensor if self.is_worker else torch.from_numpy


class DefaultCollator(TensorFactory):
    """Computes `default_collate` by copying each item straight into the batch."""

    def __call__(self, items: Any) -> Any:
        if type(items) is not list or not items:
            return collate.default_collate(items)
        return self.collate_stream(items, None, ())

    def collate_stream(self, items: list[Any], dataset: Any, indices: Sequence[Any]) -> Any:
        """Collate `items`, and then the items of `dataset` at `indices`, one at a time."""
        structure = _describe_item(items[0], self.is_worker)
        if structure is _OBJECT_COLUMN:
            return collate.default_collate(items + [dataset[index] for index in indices])
        layout = _get_layout(structure)
        writer = BatchWriter(layout, len(items) + len(indices), self.allocator)
        add_item = writer.add_item
        for item in items:
            add_item(item)
        for index in indices:
            add_item(dataset[index])
        return structure.build_batch(iter(writer.get_columns()), self._finish_column)

    def _finish_column(self, column: Any, kind: int, group_type: type) -> Any:
        if type(column) is not list:
            return self.as_tensor(column)
        # The values differ in type or shape, so PyTorch promotes them or raises its error.
        if kind == _TENSORS:
            column = [
                torch.as_tensor(value) if isinstance(value, np.ndarray | np.generic) else value
                for value in column
            ]
        return collate.default_collate(group_type(column))


def share_memory(first_item: Any, second_item: Any, depth: int = 0) -> bool:
    """Return whether two items have a common array, as if the dataset reused a buffer."""
    if type(first_item) is not type(second_item) or depth > MAX_DEPTH:
        return False
    if isinstance(first_item, torch.Tensor):
        is_strided = first_item.layout is second_item.layout is torch.strided
        return is_strided and bool(first_item.data_ptr() == second_item.data_ptr())
    if isinstance(first_item, np.ndarray):
        return bool(np.may_share_memory(first_item, second_item))
    if not isinstance(first_item, tuple | list | dict):
        return False
    children: Sequence[Any] = first_item, second_item
    if isinstance(first_item, dict):
        children = first_item.values(), second_item.values()
    pairs = itertools.islice(zip(*children, strict=False), MAX_LIST_LENGTH)
    return first_item is second_item or any(share_memory(a, b, depth + 1) for a, b in pairs)
