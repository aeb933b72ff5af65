"""The padded and packed layouts of a ragged column, and conversions between them and rows."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tfqueues._specs.component import Component
from tfqueues._specs.conversion import Array, as_host_array, is_tensor
from tfqueues.errors import InvalidArgumentError


class PaddedRows(NamedTuple):
    """Ragged rows as one array, in which each row is padded at its end."""

    values: Any
    """An array with one row for each sample."""
    lengths: Any
    """Each row's size in the unknown dimension, or a column of sizes for each of several."""


class PackedRows(NamedTuple):
    """Ragged rows that are concatenated along their first dimension."""

    values: Any
    """The rows, end to end."""
    offsets: Any
    """Starts at 0, and has one item more than there are rows. Row `i` ends at `offsets[i + 1]`."""


def list_rows(component: Component, value: Any) -> Sequence[Any]:
    """Return the rows of a ragged column's value, in any layout, without converting them."""
    if isinstance(value, PaddedRows):
        return _unpad_rows(component, *value)
    if isinstance(value, PackedRows):
        values, offsets = _as_array(component, value.values), _as_sizes(component, value.offsets)
        bounds = offsets.tolist() if offsets.ndim == 1 else []
        if bounds[:1] != [0] or bounds[-1] != len(values) or bounds != sorted(bounds):
            problem = f"offsets must rise from 0 to {len(values)}, got {offsets}"
            raise InvalidArgumentError(component.format_error(problem))
        return [values[start:end] for start, end in pairwise(bounds)]
    if getattr(value, "is_nested", False):  # A nested tensor of PyTorch.
        return list(value.unbind())
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return value
    return list(_as_array(component, value))


def _as_array(component: Component, value: Any) -> Array:
    if isinstance(value, list):
        return np.array(value)
    if not is_tensor(value) or not (array := as_host_array(value)).ndim:
        problem = f"expected a list of rows of {component}, got {type(value).__name__}"
        raise TypeError(component.format_error(problem))
    return array


def _as_sizes(component: Component, value: Any) -> Array:
    label = f"{component.label} (its lengths or offsets)"
    return Component(component.display_name, label, np.dtype(np.int64), None).convert(value)


def _unpad_rows(component: Component, values: Any, lengths: Any) -> list[Array]:
    array, sizes, axes = (
        _as_array(component, values),
        _as_sizes(component, lengths),
        component.unknown_axes,
    )
    sizes = sizes[:, None] if sizes.ndim == 1 else sizes
    if (
        array.ndim != len(component.shape or ()) + 1
        or sizes.shape != (len(array), len(axes))
        or ((sizes < 0) | (sizes > [array.shape[axis + 1] for axis in axes])).any()
    ):
        problem = f"lengths must fit padded rows of shape {list(array.shape)}, got {lengths}"
        raise InvalidArgumentError(component.format_error(problem))
    slices, rows = [slice(None)] * (array.ndim - 1), []
    for row, row_sizes in zip(array, sizes.tolist(), strict=True):
        for axis, size in zip(axes, row_sizes, strict=True):
            slices[axis] = slice(size)
        rows.append(row[tuple(slices)])
    return rows


def pad_rows(component: Component, rows: list[Array], fill: Array, multiple: int) -> PaddedRows:
    """Pad each unknown dimension with `fill`, to its largest size rounded up to `multiple`."""
    shape, axes = [size or 0 for size in component.shape or ()], list(component.unknown_axes)
    lengths = np.array([row.shape for row in rows], np.int64).reshape(-1, len(shape))[:, axes]
    for axis, size in zip(axes, lengths.max(axis=0, initial=0).tolist(), strict=True):
        shape[axis] = -(-size // multiple) * multiple
    values = np.full([len(rows), *shape], fill, component.dtype)
    if axes == [0]:
        for index, row in enumerate(rows):
            values[index, : len(row)] = row
    else:
        for index, row in enumerate(rows):
            values[index][tuple(slice(size) for size in row.shape)] = row
    return PaddedRows(values, np.ascontiguousarray(lengths[:, 0] if len(axes) == 1 else lengths))


def concatenate_rows(component: Component, block: Any) -> PackedRows:
    """Return the packed layout of a block, which shares its memory if it is packed already."""
    if isinstance(block, tuple):
        [values], shapes = block
        lengths = shapes[:, 0]
    else:
        values = np.concatenate(block) if block else np.empty(0, component.dtype)
        lengths = [len(row) for row in block]
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return PackedRows(values.reshape(offsets[-1], *(component.shape or ())[1:]), offsets)


def select_rows(rows: Any, indices: list[int]) -> Any:
    """Return some of the rows of an array or a list."""
    return [rows[index] for index in indices] if isinstance(rows, list) else rows[indices]
