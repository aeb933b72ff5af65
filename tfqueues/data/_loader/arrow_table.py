"""Reads the numeric columns of a Hugging Face `Dataset` straight from their Arrow buffers."""

import sys
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues.data._kernels.collate import BatchAllocator

MAX_CACHED_CHUNKS = 16384
# The dtypes of the "torch" format, by the Arrow type of the values.
_FORMATTED_DTYPES = {
    "bool": np.bool_,
    **dict.fromkeys(["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"], np.int64),
    **dict.fromkeys(["float", "double"], np.float32),
}
_LIST_FEATURES = "List", "LargeList", "Sequence"
_SCALAR_FEATURES = "Value", "ClassLabel"


class _Column:
    """A column of numbers, or of lists of numbers."""

    def __init__(self, chunks: list[Any], name: str, is_list: bool, dtype: Any) -> None:
        self._chunks, self.name, self.is_list, self.dtype = chunks, name, is_list, dtype
        # The values and the list offsets of each chunk, or None if it contains a null.
        self._buffers: dict[int, tuple[Array, Any] | None] = {}

    def read_cells(self, positions: list[tuple[int, int]]) -> list[Any] | None:
        """Return the scalar or the array at each chunk number and row, or None after a null."""
        cells, cache, is_list = [], self._buffers, self.is_list
        for chunk_number, row in positions:
            if (buffers := cache.get(chunk_number) or self._open_chunk(chunk_number)) is None:
                return None
            values, offsets = buffers
            cells.append(values[offsets[row] : offsets[row + 1]] if is_list else values[row])
        return cells

    def _open_chunk(self, chunk_number: int) -> tuple[Array, Any] | None:
        values = column = self._chunks[chunk_number].column(self.name)
        offsets: Any = None
        if hasattr(column, "offsets"):
            values, offsets = column.values, column.offsets.to_numpy().data
        elif self.is_list:
            size = column.type.list_size
            values, offsets = column.flatten(), range(0, (len(column) + 1) * size, size or 1)
        if column.null_count or values.null_count or not len(values):
            return None
        buffers = values.to_numpy(zero_copy_only=False), offsets
        if len(self._buffers) < MAX_CACHED_CHUNKS:
            self._buffers[chunk_number] = buffers
        return buffers


class ArrowTable:
    """The rows of a dataset without a format, or with the "torch" format.

    Attributes:
        has_tensors: Whether the format is "torch".
    """

    def __init__(self, dataset: Any, columns: list[_Column], has_tensors: bool) -> None:
        self._columns, self.has_tensors = columns, has_tensors
        self._chunk_offsets = dataset.data._offsets
        # The mapping that `shuffle`, `select` and `filter` leave.
        self._indices, self._index_column = dataset._indices, None
        if self._indices is not None:
            name = self._indices.column_names[0]
            self._index_column = _Column(self._indices._batches, name, False, None)

    def _read_columns(self, rows: Array) -> list[Any] | None:
        if self._index_column is not None:
            positions = _locate_rows(self._indices._offsets, rows)
            rows = np.array(self._index_column.read_cells(positions), np.int64)
        positions = _locate_rows(self._chunk_offsets, rows)
        columns = [column.read_cells(positions) for column in self._columns]
        return None if None in columns else columns

    def read_arrays(self, rows: Array, allocator: BatchAllocator) -> dict[str, Array] | None:
        """Return the stacked values of each column, or None if some are null or ragged."""
        if (columns := self._read_columns(rows)) is None:
            return None
        batch = {}
        for index, (column, cells) in enumerate(zip(self._columns, columns, strict=True)):
            if column.is_list and len(set(map(len, cells))) > 1:
                return None
            shape = len(rows), *cells[0].shape
            array = allocator.allocate(index, shape, np.dtype(column.dtype))
            if column.is_list:
                np.concatenate(cells, out=array.reshape(-1))
            else:
                array[:] = cells
            batch[column.name] = array
        return batch

    def read_items(self, rows: Array) -> list[dict[str, Any]] | None:
        if (columns := self._read_columns(rows)) is None:
            return None
        names = [column.name for column in self._columns]
        converted = map(self._convert_cells, self._columns, columns)
        return [dict(zip(names, row, strict=True)) for row in zip(*converted, strict=True)]

    def _convert_cells(self, column: _Column, cells: list[Any]) -> Any:
        if not self.has_tensors:
            return [cell.tolist() for cell in cells]
        values = np.concatenate(cells) if column.is_list else np.array(cells)
        tensor = sys.modules["torch"].from_numpy(values.astype(column.dtype, copy=False))
        if not column.is_list:
            return tensor.unbind()
        return tensor.split_with_sizes(list(map(len, cells)))


def _locate_rows(chunk_offsets: Array, rows: Array) -> list[tuple[int, int]]:
    chunk_numbers = chunk_offsets.searchsorted(rows, "right") - 1
    offsets = rows - chunk_offsets[chunk_numbers]
    return list(zip(chunk_numbers.tolist(), offsets.tolist(), strict=True))


def reads_like(dataset: Any, cls: Any) -> bool:
    """Return whether `dataset` is an instance of `cls` that overrides no method for reading."""
    return (
        isinstance(dataset, cls)
        and "__getitems__" not in vars(dataset)
        and all(
            getattr(type(dataset), name, None) is getattr(cls, name, None)
            for name in ("__getitem__", "__getitems__", "_getitem")
        )
    )


def open_arrow_table(dataset: Any) -> ArrowTable | None:
    """Return the table, or None for another dataset, or if a column needs the dataset's code."""
    if not reads_like(dataset, getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", ())):
        return None
    format_type, selected_names = dataset._format_type, dataset._format_columns
    if format_type not in (None, "torch") or dataset._format_kwargs or dataset._output_all_columns:
        return None
    features, columns = dataset.info.features, []
    for field in dataset.data.schema:
        if selected_names is None or field.name in selected_names:
            feature, value_type = features[field.name], field.type
            is_list = type(feature).__name__ in _LIST_FEATURES
            if is_list and isinstance(value_type, _get_list_types()):
                feature, value_type = feature.feature, value_type.value_type
            dtype = _FORMATTED_DTYPES.get(str(value_type))
            if dtype is None or type(feature).__name__ not in _SCALAR_FEATURES:
                return None
            if dtype is np.float32 and format_type is None:
                dtype = np.float64  # The values are Python floats.
            columns.append(_Column(dataset.data._batches, field.name, is_list, dtype))
    return ArrowTable(dataset, columns, format_type == "torch") if columns else None


def _get_list_types() -> tuple[Any, ...]:
    arrow = sys.modules["pyarrow"]
    return arrow.ListType, arrow.LargeListType, arrow.FixedSizeListType
