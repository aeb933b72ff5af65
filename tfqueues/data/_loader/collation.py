"""The default collation of a `Loader`, which depends only on the items of each batch."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfqueues._specs.component import Component
from tfqueues._specs.conversion import Array, as_host_array, is_tensor
from tfqueues._specs.element import format_label
from tfqueues._specs.opaque_fields import OPAQUE_FIELD
from tfqueues._specs.padding import broadcast_values
from tfqueues._specs.shapes import format_shape, with_unknown_axes
from tfqueues._specs.structure import infer_structure
from tfqueues._specs.tree import copy_arrays
from tfqueues._utils.arguments import as_count, as_integer
from tfqueues.data._kernels.collate import (
    BatchAllocator,
    BatchWriter,
    copy_into_rows,
    get_array_shapes,
    get_structure_key,
)
from tfqueues.data._pipeline.collation import pad_batch
from tfqueues.data._pipeline.promotion import (
    OBJECT,
    copy_to_array,
    infer_padding_dtype,
    make_object_array,
    promote_values,
)
from tfqueues.errors import InvalidArgumentError

DISPLAY_NAME = "Loader"


@dataclass(frozen=True)
class LoaderPadding:
    """The padding arguments of a `Loader`.

    Attributes:
        axes: The axes whose sizes may vary in a batch.
        are_axes_explicit: Whether the user listed the axes, instead of passing `pad=True`.
    """

    axes: tuple[int, ...] = ()
    are_axes_explicit: bool = False
    values: Any = None
    multiple: int = 1
    returns_lengths: bool = False


def make_padding_options(
    pad: Any, values: Any, multiple: int | None, returns_lengths: bool
) -> LoaderPadding:
    """Validate the arguments `pad`, `padding_values`, `pad_to_multiple` and `return_lengths`."""
    is_flag = isinstance(pad, bool | np.bool_)
    axes = [0] * bool(pad) if is_flag else list(pad) if np.iterable(pad) else [pad]
    if not axes and (values is not None or multiple is not None):
        raise InvalidArgumentError(
            f"{DISPLAY_NAME}: padding_values and pad_to_multiple require pad=True or a list of "
            f"axes, got pad={pad!r}."
        )
    return LoaderPadding(
        tuple(as_integer(axis, "An axis in pad") for axis in axes),
        not is_flag,
        values,
        1 if multiple is None else as_count(multiple, "pad_to_multiple", 1),
        bool(returns_lengths),
    )


class PaddableDimension(NamedTuple):
    """An axis of a component that `pad_to_multiple` rounds up if its size varies.

    Attributes:
        size: The size in every item of the batch, or None if the dimension is already rounded up.
        fill_value: The padding value, or None if it is invalid for the component's dtype.
    """

    column_index: int
    axis: int
    size: int | None
    fill_value: Any


class ItemLayout:
    """The structure of an item, which the other items of its batch must share.

    Attributes:
        object_columns: For each dataclass field that is stored as one object, whether it is copied.
    """

    display_name = DISPLAY_NAME

    def __init__(self, item: Any) -> None:
        leaves: list[Any] = []
        self.key = get_structure_key(item)
        self.structure = infer_structure(item, leaves.append, 1, marks_opaque_fields=True)
        self.labels = list(map(format_label, self.structure.iter_paths()))
        self.object_columns = {
            index: leaf is OPAQUE_FIELD
            for index, leaf in enumerate(leaves)
            if leaf is OPAQUE_FIELD or leaf is object
        }

    def make_error(self, column_index: int, problem: object) -> InvalidArgumentError:
        label = self.labels[column_index]
        return InvalidArgumentError(f"{DISPLAY_NAME}, component {label}: {problem}.")

    def copy_value(self, writer: BatchWriter, column_index: int, value: Any) -> Any:
        """Copy a value for which `writer` has no fast path, since its producer may overwrite it."""
        if (is_copied := self.object_columns.get(column_index)) is not None:
            component = Component(DISPLAY_NAME, self.labels[column_index], OBJECT, ())
            return component.copy_object(value) if is_copied else value
        if is_torch_tensor(value):
            writer.has_tensors = True
            # Autograd, devices, sparse layouts and some dtypes exist only in PyTorch.
            return value.clone()
        if isinstance(value, str | bytes | bytearray):
            return bytes(value) if isinstance(value, bytearray) else value
        if is_tensor(value) or isinstance(value, list | range) or type(value) is tuple:
            try:
                return copy_to_array(value)
            except ValueError as error:
                raise self.make_error(column_index, error) from None
        return value


def is_torch_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


class ItemCollator:
    """Stacks, promotes and pads items. Several threads may use one collator."""

    def __init__(self, padding: LoaderPadding, allocator: BatchAllocator) -> None:
        self.padding, self.allocator = padding, allocator
        self._cached_layout: ItemLayout | None = None

    def __reduce__(self) -> Any:
        return _rebuild_collator, (self.padding,)

    def get_layout(self, item: Any) -> ItemLayout:
        """Return the layout of a batch whose first item is `item`."""
        layout = self._cached_layout
        if layout is None or layout.key is None or layout.key != get_structure_key(item):
            layout = self._cached_layout = ItemLayout(item)
        return layout

    def finish_batch(
        self, layout: ItemLayout, writer: BatchWriter
    ) -> tuple[Any, list[PaddableDimension]]:
        """Return the batch of the items in `writer`, and its dimensions for `PaddingHistory`."""
        padding, structure = self.padding, layout.structure
        columns = writer.get_columns()
        if not (padding.axes or padding.returns_lengths or list in map(type, columns)):
            return structure.unflatten(iter(columns)), []
        fill_values = broadcast_values(structure, padding.values, f"{DISPLAY_NAME}, padding_values")
        stackers = []
        for index, column in enumerate(columns):
            if index in layout.object_columns:
                column = make_object_array(column)
            stackers.append(_ColumnStacker(layout, index, column, padding, fill_values[index]))
        # If only one component has the listed axes, the user has named its dimensions.
        is_named = padding.are_axes_explicit and sum(bool(item.axes) for item in stackers) == 1
        batch = structure.unflatten(item.stack_rows(self.allocator, is_named) for item in stackers)
        if padding.returns_lengths:
            batch = batch, structure.unflatten(item.get_lengths() for item in stackers)
        return batch, [dimension for item in stackers for dimension in item.dimensions]


def _rebuild_collator(padding: LoaderPadding) -> ItemCollator:
    return ItemCollator(padding, BatchAllocator())


class _ColumnStacker:
    """Turns one column of a `BatchWriter` into an array of the batch."""

    def __init__(
        self, layout: ItemLayout, index: int, column: Any, padding: LoaderPadding, fill_value: Any
    ) -> None:
        self._layout, self._index, self._multiple = layout, index, padding.multiple
        self._declared_fill_value = fill_value
        self.dimensions: list[PaddableDimension] = []
        # The array of all rows or the list of rows, and the shapes if the rows are in a list.
        self._rows: Any = column
        self._shapes: Array | None = None
        if type(column) is list:
            try:
                self._rows, self._shapes = _prepare_rows(column)
            except ValueError as error:
                raise layout.make_error(index, error) from None
        if self._shapes is None:
            self._max_shape = self._min_shape = list(self._rows.shape[1:])
        else:
            self._max_shape = self._shapes.max(0).tolist()
            self._min_shape = self._shapes.min(0).tolist()
        rank = len(self._max_shape)
        self.axes = [
            axis for axis in range(rank) if axis in padding.axes or axis - rank in padding.axes
        ]

    def stack_rows(self, allocator: BatchAllocator, rounds_all_axes: bool) -> Any:
        rows, shape = self._rows, self._max_shape[:]
        varying_axes = [axis for axis, size in enumerate(shape) if size != self._min_shape[axis]]
        if not set(varying_axes) <= set(self.axes):
            raise self._make_shape_error(varying_axes)
        for axis in self.axes if self._multiple > 1 else ():
            if rounds_all_axes or axis in varying_axes:
                shape[axis] += -shape[axis] % self._multiple
                self.dimensions.append(PaddableDimension(self._index, axis, None, None))
            else:
                fill_value = self._get_fill_value(is_required=False)
                self.dimensions.append(
                    PaddableDimension(self._index, axis, shape[axis], fill_value)
                )
        is_padded = shape != self._min_shape
        if self._shapes is None and not is_padded:
            return rows
        fill_value = self._get_fill_value(is_required=True) if is_padded else None
        if is_torch_tensor(rows[0]) and not is_padded:
            return sys.modules["torch"].stack(rows)
        if self._shapes is None or is_torch_tensor(rows[0]):
            return pad_rows(rows, shape, fill_value)
        batch = allocator.allocate(self._index, (len(rows), *shape), rows[0].dtype)
        if is_padded:
            batch[...] = fill_value
        copy_into_rows(batch, rows)
        return batch

    def get_lengths(self) -> Array | None:
        """Return the unpadded sizes: a vector for one axis, a matrix for several, or None."""
        if not self.axes:
            return None
        shapes = self._shapes
        if shapes is None:
            shapes = np.tile(np.array(self._max_shape, np.int64), (len(self._rows), 1))
        return np.ascontiguousarray(shapes[:, self.axes if len(self.axes) > 1 else self.axes[0]])

    def _get_fill_value(self, is_required: bool) -> Any:
        value = self._declared_fill_value
        if is_torch_tensor(self._rows[0]):
            return np.asarray(0 if value is None else value)
        dtype = infer_padding_dtype(self._rows)
        if value is None and dtype.kind in "biufc":
            return np.zeros((), dtype)
        label = f"{self._layout.labels[self._index]} of padding_values"
        component = Component(DISPLAY_NAME, label, dtype, ())
        try:
            return component.make_default_array(()) if value is None else component.convert(value)
        except (TypeError, ValueError):
            if is_required:
                raise
            return None

    def _make_shape_error(self, varying_axes: list[int]) -> InvalidArgumentError:
        assert self._shapes is not None
        fixed_sizes = np.delete(self._shapes, self.axes, 1)
        other_shape = self._shapes[(fixed_sizes != fixed_sizes[0]).any(1).argmax()].tolist()
        expected = with_unknown_axes(tuple(self._shapes[0].tolist()), self.axes)
        remedy = "pad=True" if varying_axes == [0] else f"pad={varying_axes}"
        return self._layout.make_error(
            self._index,
            f"expected the shape {format_shape(expected)} of the batch's first item, got "
            f"{format_shape(other_shape)}. To pad the items, pass {remedy}",
        )


def _prepare_rows(values: list[Any]) -> tuple[Any, Array | None]:
    """Return arrays or tensors of one dtype with their shapes, or one array of all rows."""
    if (shapes := get_array_shapes(values)) is not None:
        return values, shapes
    value_types = set(map(type, values))
    if value_types <= {str, bytes}:
        return make_object_array(values), None
    if value_types == {int, float}:
        return copy_to_array(values), None
    rows: list[Any]
    if tensors := list(filter(is_torch_tensor, values)):
        rows = _promote_tensors(values, tensors)
    else:
        rows = promote_values(values)
    if len({row.ndim for row in rows}) > 1:
        # An empty list does not show its rank.
        template = max(rows, key=lambda row: row.ndim)
        rows = [row.reshape(0, *template.shape[1:]) if row.shape == (0,) else row for row in rows]
    if (other := next((row for row in rows if row.ndim != rows[0].ndim), None)) is not None:
        raise ValueError(
            f"expected the rank of the batch's first item, with the shape {list(rows[0].shape)}, "
            f"got the shape {list(other.shape)}"
        )
    return rows, np.array([tuple(row.shape) for row in rows], np.int64)


def _promote_tensors(values: list[Any], tensors: list[Any]) -> list[Any]:
    """Return `values` as tensors of one dtype. `tensors` are those that already are tensors."""
    if len(tensors) == len(values) and len({tensor.dtype for tensor in tensors}) == 1:
        return values
    arrays = promote_values(
        [as_host_array(value) if is_torch_tensor(value) else value for value in values]
    )
    return [
        value.to(converted.dtype) if is_torch_tensor(value) else converted.to(tensors[0].device)
        for value, converted in zip(values, map(_as_torch_tensor, arrays), strict=True)
    ]


def pad_rows(rows: Any, shape: Sequence[int], fill_value: Any) -> Any:
    """Return a batch of the arrays or tensors in `rows`, each padded to `shape`."""
    if isinstance(rows, np.ndarray):
        return pad_batch(rows, shape, fill_value)
    batch = rows[0].new_full((len(rows), *shape), fill_value.item())
    for index, row in enumerate(rows):
        batch[index][tuple(map(slice, row.shape))] = row
    return batch


class PaddingHistory:
    """Rounds up the dimensions that are constant in a batch, but have varied in the epoch.

    Attributes:
        sizes: For each component and axis, its size so far, or None if that has varied.
    """

    def __init__(self, multiple: int) -> None:
        self._multiple = multiple
        self.sizes: dict[tuple[int, int], int | None] = {}

    def round_batch(self, batch: Any, dimensions: Sequence[PaddableDimension]) -> Any:
        pending: dict[int, list[PaddableDimension]] = {}
        for dimension in dimensions:
            key, size = (dimension.column_index, dimension.axis), dimension.size
            if self.sizes.setdefault(key, size) != size:
                self.sizes[key] = None
                if size is not None and size % self._multiple and dimension.fill_value is not None:
                    pending.setdefault(dimension.column_index, []).append(dimension)
        if not pending:
            return batch
        column_indices = iter(range(sys.maxsize))

        def round_column(rows: Any) -> Any:
            if (column_dimensions := pending.get(next(column_indices))) is None:
                return rows
            shape = list(rows.shape[1:])
            for dimension in column_dimensions:
                shape[dimension.axis] += -shape[dimension.axis] % self._multiple
            return pad_rows(rows, shape, column_dimensions[0].fill_value)

        return copy_arrays(batch, round_column)


def convert_to_tensors(batch: Any) -> Any:
    """Return `batch` with its numeric arrays and NumPy scalars as PyTorch tensors."""
    return copy_arrays(batch, _as_torch_tensor)


def _as_torch_tensor(value: Any) -> Any:
    if type(value) is np.ndarray:
        dtype = value.dtype
        if dtype.isbuiltin == 1 and dtype.kind in "biufc" and value.flags.carray:
            return sys.modules["torch"].from_numpy(value)
    elif not isinstance(value, np.ndarray | np.number | np.bool_):
        return value
    from tfqueues.sessions._device import CPU
    from tfqueues.sessions._engines._torch import TorchCopier

    return TorchCopier(CPU).put_array(np.asarray(value))
