"""Reads whole batches from datasets whose items are known to be the rows of columns."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues.data._kernels.collate import BatchAllocator, convert_row_indices, gather_rows
from tfqueues.data._loader.arrow_table import open_arrow_table, reads_like
from tfqueues.data._loader.sources import ColumnDataset, get_torch_class, is_numeric_array


@dataclass(frozen=True)
class RowGatherer:
    """Reads rows without calling the dataset. Each reader may return None instead.

    Attributes:
        read_arrays: Takes row numbers and an allocator, and returns the collated rows.
        read_items: Takes row numbers, and returns the items. It is None if that gains nothing.
        has_tensors: Whether the dataset's items hold PyTorch tensors.
        index_maps: The indices of each enclosing `Subset`, from the outermost.
    """

    row_count: int
    read_arrays: Callable[[Array, BatchAllocator], Any]
    read_items: Callable[[Array], list[Any] | None] | None = None
    has_tensors: bool = False
    index_maps: tuple[Sequence[Any], ...] = ()

    def find_rows(self, indices: Sequence[Any]) -> Array | None:
        """Return the row numbers, or None unless each index is a valid integer."""
        try:
            for index_map in self.index_maps:
                indices = [index_map[index] for index in indices]
        except (IndexError, TypeError):
            return None
        return convert_row_indices(indices, self.row_count) if indices else None


def make_row_gatherer(dataset: Any) -> RowGatherer | None:
    """Return a gatherer if `dataset` consists of numeric arrays, tensors or Arrow columns."""
    if reads_like(dataset, get_torch_class("Subset")):
        gatherer = make_row_gatherer(dataset.dataset)
        return gatherer and replace(gatherer, index_maps=(dataset.indices, *gatherer.index_maps))
    if (table := open_arrow_table(dataset)) is not None:
        return RowGatherer(len(dataset), table.read_arrays, table.read_items, table.has_tensors)
    if reads_like(dataset, get_torch_class("TensorDataset")) and dataset.tensors:
        dataset = ColumnDataset(tuple(dataset.tensors))
    has_columns = isinstance(dataset, ColumnDataset)
    arrays = list(map(_view_as_array, dataset.columns if has_columns else [dataset]))
    if not all(map(is_numeric_array, arrays)):
        return None
    pack_batch, row_count = dataset.pack_row if has_columns else itemgetter(0), len(arrays[0])

    def read_arrays(rows: Array, allocator: BatchAllocator) -> Any:
        return pack_batch(gather_rows(arrays, rows, allocator, row_count))

    return RowGatherer(row_count, read_arrays)


def _view_as_array(column: Any) -> Any:
    if type(column) is getattr(sys.modules.get("torch"), "Tensor", None) and column.is_cpu:
        # These are raised for a gradient, or a dtype or layout that NumPy lacks.
        with suppress(BufferError, RuntimeError, TypeError):
            # Unlike `Tensor.numpy`, DLPack leaves the dataset's storage resizable.
            return column if column.is_neg() else np.from_dlpack(column)
    return column
