"""Column-wise reads of the datasets whose items are known to be the rows of a table."""

from typing import Any

import numpy as np
import torch
from torch.utils import data

from tfqueues._specs.conversion import Array
from tfqueues.data._kernels.collate import convert_row_indices, gather_rows
from tfqueues.data._loader.arrow_table import ArrowTable, open_arrow_table, reads_like
from tfqueues.runners._batches.tensors import NUMPY_TYPE_CODES, is_dense
from tfqueues.torch._collation import TensorFactory


class _TensorTable(TensorFactory):
    """The tensors of a `TensorDataset`."""

    def __init__(self, dataset: Any, is_worker: bool) -> None:
        super().__init__(is_worker)
        self._dataset, self._tensors = dataset, dataset.tensors
        # Unlike `Tensor.numpy`, DLPack leaves the dataset's storage resizable.
        self._arrays = list(map(np.from_dlpack, self._tensors))

    def read_batch(self, rows: Array) -> Any:
        if self._dataset.tensors is not self._tensors:  # They were replaced during the epoch.
            return None
        arrays = gather_rows(self._arrays, rows, self.allocator, len(self._arrays[0]))
        return list(map(self.as_tensor, arrays))

    def read_items(self, rows: Array) -> None:
        """Return None, since a custom collator may rely on the items being views."""


class _HuggingFaceTable(TensorFactory):
    """The numeric columns of a Hugging Face `Dataset`."""

    def __init__(self, table: ArrowTable, is_worker: bool) -> None:
        super().__init__(is_worker)
        self._table, self.read_items = table, table.read_items

    def read_batch(self, rows: Array) -> Any:
        # Without the "torch" format, `default_collate` makes a tensor of each list position.
        arrays = self._table.read_arrays(rows, self.allocator) if self._table.has_tensors else None
        return arrays and {name: self.as_tensor(array) for name, array in arrays.items()}


class Table:
    """A table, behind any number of `Subset`s.

    Attributes:
        read_batch: Takes row numbers, and returns what `default_collate` would, or None.
        read_items: Takes row numbers, and returns what `__getitems__` would, or None.
    """

    def __init__(self, columns: Any, length: int, subsets: list[Any]) -> None:
        self._length, self._subsets = length, subsets
        self.read_batch, self.read_items = columns.read_batch, columns.read_items

    def find_rows(self, indices: Any) -> Array | None:
        """Return the row numbers, or None unless each is a valid integer index."""
        for subset in self._subsets:
            indices = [subset.indices[index] for index in indices]
        if type(indices) is not list or not indices:
            return None
        return convert_row_indices(indices, self._length)


def _is_plain_column(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or not is_dense(tensor):
        return False
    # With more axes, `torch.stack` may preserve a memory format such as channels last.
    is_plain = tensor.is_contiguous() or tensor.ndim <= 3
    has_numpy_dtype = tensor.dtype in NUMPY_TYPE_CODES and not tensor.is_complex()
    return is_plain and has_numpy_dtype and not (tensor.requires_grad or tensor.is_neg())


def open_table(dataset: Any, is_worker: bool) -> Table | None:
    """Return the table of a `TensorDataset` or a Hugging Face `Dataset`, if it can be read."""
    subsets = []
    while reads_like(dataset, data.Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    columns: Any = None
    if reads_like(dataset, data.TensorDataset):
        if dataset.tensors and all(map(_is_plain_column, dataset.tensors)):
            columns = _TensorTable(dataset, is_worker)
    elif (arrow_table := open_arrow_table(dataset)) is not None:
        columns = _HuggingFaceTable(arrow_table, is_worker)
    return None if columns is None else Table(columns, len(dataset), subsets)
