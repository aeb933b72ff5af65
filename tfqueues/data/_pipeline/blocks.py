"""Blocks: consecutive elements that are passed between stages together, as a list or as columns."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from tfqueues._specs.conversion import Array, as_host_array, check_rank, is_tensor
from tfqueues._specs.element import ElementSpec
from tfqueues._specs.sparse import SparseTensor
from tfqueues._specs.structure import Node
from tfqueues._specs.tree import (
    check_depth,
    copy_arrays,
    copy_leaf,
    get_leaves,
    map_leaves,
    unflatten_like,
)
from tfqueues._utils.dataclass_fields import build_dataclass, get_fields, is_dataclass_instance
from tfqueues.data._kernels.blocks import copy_trees
from tfqueues.data._pipeline.sparse import split_sparse
from tfqueues.errors import InvalidArgumentError

# The number of elements, and of bytes, that an inexpensive stage produces before they are needed.
BLOCK_LENGTH = 1024
BLOCK_BYTES = 1 << 18
# A smaller row is copied, so that a reference to the row does not keep its whole block alive.
_MIN_VIEW_ROW_BYTES = 1 << 14


class ColumnarBlock:
    """Elements stored as their batch: a nested structure of arrays with one row per element.

    Strings are stored in object arrays. An object array contains no arrays.
    """

    __slots__ = ("arrays", "length")

    def __init__(self, arrays: Any, length: int) -> None:
        self.arrays = arrays
        self.length = length

    @classmethod
    def from_batch(cls, batch: Any) -> "ColumnarBlock":
        """Return the rows of `batch`, a nested structure of equally long tensors."""
        arrays = map_leaves(as_column, batch)
        return cls(arrays, count_rows(get_leaves(arrays)))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, rows: slice) -> "ColumnarBlock":
        length = len(range(*rows.indices(self.length)))
        return ColumnarBlock(map_leaves(itemgetter(rows), self.arrays), length)

    def __iter__(self) -> Iterator[Any]:
        return iter(_iter_rows(self.arrays, self.length))

    @property
    def row_bytes(self) -> int:
        return sum(array[:1].nbytes for array in get_leaves(self.arrays))

    def get_layout(self) -> Any:
        """Return a value that is equal for blocks whose columns can be concatenated."""
        if isinstance(self.arrays, np.ndarray):
            return self.arrays.dtype, self.arrays.shape[1:]
        row_specs = [(array.dtype, array.shape[1:]) for array in get_leaves(self.arrays)]
        return row_specs, repr(unflatten_like(self.arrays, itertools.repeat(None)))

    def with_leaves(self, leaves: Iterable[Any], length: int) -> "ColumnarBlock":
        """Return a block of the same structure, whose columns are `leaves`."""
        return ColumnarBlock(unflatten_like(self.arrays, leaves), length)


ElementBlock: TypeAlias = list[Any] | ColumnarBlock


def has_columnar_batches(spec: ElementSpec) -> bool:
    """Return whether a queue's batch equals the result of collating its dequeued elements."""
    components = spec.components
    if spec.fixed_bytes is None or any(part.dtype.kind not in "biufc" for part in components):
        return False
    return not _has_number_list(spec.structure, (len(part.shape or ()) for part in components))[0]


def _has_number_list(node: Node, ranks: Iterator[int]) -> tuple[bool, bool]:
    """Return whether `node` contains a list of numbers, and whether it is a number."""
    if node.container is None:
        return False, next(ranks) == 0
    children = [_has_number_list(child, ranks) for child in node.children]
    is_number_list = node.container is list and all(is_number for _, is_number in children)
    return is_number_list or any(has_list for has_list, _ in children), False


def count_rows(columns: Iterable[Array]) -> int:
    """Return the first dimension that all `columns` share, or raise `InvalidArgumentError`."""
    shapes = [column.shape for column in columns]
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise InvalidArgumentError(
            f"The arrays must be equally long in their first dimension, got the shapes {shapes}."
        )
    row_count: int = shapes[0][0]
    return row_count


def as_column(value: Any) -> Array:
    """Return the tensor `value` as an array, with dtype object if it contains strings."""
    array = as_host_array(value)
    return array.astype(object) if array.dtype.kind in "SUT" else array


def _iter_rows(arrays: Any, length: int) -> Iterable[Any]:
    if isinstance(arrays, np.ndarray):
        should_copy = arrays.ndim > 1 and arrays.nbytes < length * _MIN_VIEW_ROW_BYTES
        return map(np.ndarray.copy, arrays) if should_copy else arrays
    if type(arrays) is tuple and arrays:
        return zip(*[_iter_rows(child, length) for child in arrays], strict=True)
    if type(arrays) is list and arrays:
        return map(list, _iter_rows(tuple(arrays), length))
    if type(arrays) is dict and arrays:
        values = _iter_rows(tuple(arrays.values()), length)
        return map(dict, map(zip, itertools.repeat(tuple(arrays)), values))

    def copy_row(index: int) -> Any:
        return copy_element(map_leaves(itemgetter(index), arrays))

    return map(copy_row, range(length))


def select_elements(block: ElementBlock, indices: Any) -> ElementBlock:
    """Return the elements of `block` at `indices`. Columns are copied, and list items are not."""
    if isinstance(block, list):
        return [block[index] for index in indices]

    def gather_rows(array: Array) -> Any:
        # `take` is faster than indexing, but first copies all of a non-contiguous array.
        return array.take(indices, 0) if array.flags.c_contiguous else array[indices]

    return ColumnarBlock(map_leaves(gather_rows, block.arrays), len(indices))


def concatenate_blocks(blocks: Sequence[ElementBlock]) -> ElementBlock:
    """Return one block, which is columnar if all `blocks` are columnar with the same layout."""
    first = blocks[0]
    if len(blocks) == 1:
        return first
    columnar_blocks = [block for block in blocks if isinstance(block, ColumnarBlock)]
    if isinstance(first, ColumnarBlock) and len(columnar_blocks) == len(blocks):
        layout = first.get_layout()
        if all(block.get_layout() == layout for block in columnar_blocks[1:]):
            columns = zip(*[get_leaves(block.arrays) for block in columnar_blocks], strict=True)
            return first.with_leaves(map(np.concatenate, columns), sum(map(len, blocks)))
    return list(itertools.chain.from_iterable(blocks))


def _copy_leaf_to_host(leaf: Any) -> Any:
    if type(leaf) is np.ndarray and leaf.dtype.kind == "O":
        return copy_element(leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if isinstance(leaf, np.generic) or not is_tensor(leaf) or not hasattr(leaf, "shape"):
        return _copy_array_record(leaf) if _is_array_record(leaf) else copy_leaf(leaf)
    return as_host_array(leaf).copy()[()]


def _is_array_record(leaf: Any) -> bool:
    """Return whether `leaf` has array attributes, and is neither a model nor a resource owner."""
    attributes = getattr(leaf, "__dict__", None)
    if not attributes or callable(leaf) or hasattr(leaf, "__del__") or isinstance(leaf, ModuleType):
        return False
    return any(map(is_tensor, attributes.values()))


def _copy_array_record(record: Any) -> Any:
    duplicate = copy.copy(record)
    vars(duplicate).update(copy_arrays(vars(record)))
    return duplicate


_copy_tree_to_host = partial(map_leaves, _copy_leaf_to_host)


def copy_element(element: Any) -> Any:
    """Return a copy that shares no container or array with `element`. Tensors become arrays."""
    return copy_trees([element], _copy_tree_to_host)[0]


def copy_user_value(value: Any) -> Any:
    """Copy a value that user code may overwrite. A tensor stays a tensor, on its device."""
    return copy_trees([value], copy_arrays)[0]


def copy_block(block: ElementBlock) -> ElementBlock:
    """Return a copy that shares no container or array with `block`."""
    if isinstance(block, ColumnarBlock):
        return ColumnarBlock(copy_element(block.arrays), block.length)
    return copy_trees(block, _copy_tree_to_host)


def get_element_bytes(element: Any) -> int:
    """Return the total size in bytes of the arrays, strings and numbers in `element`."""
    return sum(map(_get_leaf_bytes, get_leaves(element)))


def _get_leaf_bytes(leaf: Any) -> int:
    if isinstance(leaf, str | bytes | bytearray):
        return len(leaf.encode(errors="surrogatepass") if isinstance(leaf, str) else leaf)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "O":
        return sum(map(_get_leaf_bytes, leaf.flat))
    if is_tensor(leaf) or isinstance(leaf, memoryview):
        return getattr(leaf, "nbytes", 0)
    return 8 if isinstance(leaf, int | float) else 0


def slice_batch(batch: Any, depth: int = 0) -> ElementBlock:
    """Split the nested structure `batch` along its first dimension.

    As in tf.data, a list is one component. It may be ragged, and may contain any objects.
    """
    check_depth(depth)
    if isinstance(batch, Mapping):
        return _slice_children(batch.values(), dict.fromkeys(batch, 0), depth)
    if is_dataclass_instance(batch):
        fields = get_fields(batch)
        template = build_dataclass(type(batch), fields, [0] * len(fields))
        return _slice_children(fields.values(), template, depth, _slice_field)
    if isinstance(batch, SparseTensor):
        return split_sparse(batch)
    if isinstance(batch, tuple):
        return _slice_children(batch, getattr(batch, "_make", tuple)([0] * len(batch)), depth)
    if isinstance(batch, range):
        batch = np.arange(batch.start, batch.stop, batch.step)
    if isinstance(batch, list):
        batch = as_array_if_uniform(batch)
        if isinstance(batch, list):
            return [as_array_if_uniform(item) if isinstance(item, list) else item for item in batch]
    if is_tensor(batch):
        batch = as_column(batch)
        if batch.dtype.hasobject and batch.ndim == 1 and not _are_strings(batch.tolist()):
            return slice_batch(batch.tolist()) if len(batch) else []
    return ColumnarBlock.from_batch(batch)


def _slice_field(field: Any, depth: int) -> ElementBlock:
    """Split a dataclass field. The items of an opaque field keep their types, including `list`."""
    if isinstance(field, np.ndarray) and field.dtype == object and field.ndim == 1:
        items: list[Any] = field.tolist()
        if not _are_strings(items):
            return items
    return slice_batch(field, depth)


def _are_strings(items: list[Any]) -> bool:
    return {str, bytes}.issuperset(map(type, items))


def as_array_if_uniform(items: list[Any]) -> Any:
    """Return an array if `items` is rectangular and all numbers or all strings, else `items`."""
    check_rank(items)
    first = items[0] if items else 0
    if isinstance(first, list | str | bytes | int | float | complex | np.number | np.bool_):
        while isinstance(first, list) and first:
            first = first[0]
        with suppress(ValueError):
            if isinstance(first, str | bytes):
                array = np.array(items, object)
                return array if _are_strings(array.reshape(-1).tolist()) else items
            array = np.array(items)
            return array if array.dtype.kind in "biufcmM" else items
    return items


def _slice_children(
    children: Iterable[Any],
    template: Any,
    depth: int,
    slice_child: Callable[[Any, int], ElementBlock] = slice_batch,
) -> ElementBlock:
    """Split each of a container's `children`, and zip the rows into the structure `template`."""
    blocks = [slice_child(child, depth + 1) for child in children]
    lengths = [len(block) for block in blocks]
    if len(set(lengths)) != 1:
        raise InvalidArgumentError(
            "Expected one or more components with the same first dimension, got the lengths "
            f"{lengths}."
        )
    return zip_blocks(blocks, template)


def zip_blocks(blocks: list[ElementBlock], template: Any) -> ElementBlock:
    """Combine equally long `blocks` into one. `template` has one leaf for each block."""
    columns = [block.arrays for block in blocks if isinstance(block, ColumnarBlock)]
    if len(columns) == len(blocks):
        return ColumnarBlock(unflatten_like(template, columns), len(blocks[0]))
    rows = zip(*blocks, strict=True)
    if type(template) is tuple and all(type(leaf) is int for leaf in template):
        return list(rows)
    return [unflatten_like(template, row) for row in rows]
