"""The source types that a `Loader` reads."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from tfqueues._specs.conversion import as_host_array, is_tensor
from tfqueues.data._kernels.collate import (
    convert_number_list,
)
from tfqueues.data._loader.collation import is_torch_tensor
from tfqueues.data._pipeline.promotion import copy_to_array, promote_values
from tfqueues.errors import InvalidArgumentError

_NUMBER_TYPES = (int, float, np.number, np.bool_)


class ColumnDataset:
    """A map-style dataset of the rows of a tuple or dict of columns with equal lengths.

    Attributes:
        columns: Arrays, tensors, lists or nested instances.
        keys: The keys of the columns if they are in a dict.
    """

    def __init__(self, container: tuple[Any, ...] | Mapping[Any, Any]) -> None:
        self.keys = tuple(container) if isinstance(container, Mapping) else None
        self.make_tuple = getattr(container, "_make", tuple)
        self.columns = list(map(_as_column, _get_components(container)))
        lengths = [len(column) if _has_rows(column) else None for column in self.columns]
        if None in lengths or len(set(lengths)) > 1:
            raise InvalidArgumentError(
                "Loader: the columns in a tuple or dict must have equal lengths, got the lengths "
                f"{lengths}. To load each value as an item, pass a list."
            )

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, list):
            return self.pack_row([_select_rows(column, index) for column in self.columns])
        return self.pack_row([column[index] for column in self.columns])

    def pack_row(self, values: Sequence[Any]) -> Any:
        if self.keys is None:
            return self.make_tuple(values)
        return dict(zip(self.keys, values, strict=True))


def _select_rows(column: Any, indices: list[Any]) -> Any:
    return [column[index] for index in indices] if isinstance(column, list) else column[indices]


def _has_rows(column: Any) -> bool:
    return bool(getattr(column, "ndim", 1))


def _get_components(container: tuple[Any, ...] | Mapping[Any, Any]) -> list[Any]:
    return list(container.values() if isinstance(container, Mapping) else container)


def _is_column(value: Any) -> bool:
    return is_tensor(value) or isinstance(value, list | range) or _is_table(value)


def _is_column_container(source: Any) -> bool:
    """Return whether `source` is a tuple or dict of columns, instead of a collection of items."""
    if not isinstance(source, tuple | Mapping) or not source:
        return False
    components = _get_components(source)
    if isinstance(source, Mapping) and not any(map(is_tensor, components)):
        if all(isinstance(key, Integral) for key in source):
            return False
    elif all(isinstance(component, np.generic) for component in components):
        return False
    return any(map(_is_column, components)) and all(
        _is_column(component)
        or (isinstance(component, Mapping) and _is_column_container(component))
        for component in components
    )


def _as_column(value: Any) -> Any:
    if isinstance(value, Mapping):
        return ColumnDataset(value)
    if isinstance(value, range):
        return np.arange(value.start, value.stop, value.step)
    if isinstance(value, list):
        return _convert_list_column(value)
    if _is_table(value):
        return _convert_table(value)
    return value if is_torch_tensor(value) or type(value) is np.memmap else as_host_array(value)


def _convert_list_column(values: list[Any]) -> Any:
    """Return a rectangular list of numbers as an array, and any other list unchanged."""
    if (array := convert_number_list(values)) is not None:
        return array
    first: Any = values
    for _ in range(3):
        first = first[0] if isinstance(first, list) and first else first
    if isinstance(first, _NUMBER_TYPES):
        with suppress(ValueError):
            return copy_to_array(values)
    return values


def _get_library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_table(value: Any) -> bool:
    """Return whether `value` is a table or a column whose `[]` does not return a row's values."""
    if hasattr(type(value), "iloc"):
        return True
    is_sized = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return is_sized and _get_library(value) in ("pyarrow", "polars")


def _convert_table(table: Any) -> Any:
    """Return a column as an array or list, numeric columns as a matrix, and others as a dict."""
    if hasattr(type(table), "column_names"):
        names, series = table.column_names, table.columns
    elif hasattr(type(table), "get_columns"):
        names, series = table.columns, table.get_columns()
    elif hasattr(type(table), "columns"):
        names, series = list(table.columns), [column for _, column in table.items()]
    else:
        return _convert_series(table)
    columns = list(map(_convert_series, series))
    if not columns:
        return np.empty((len(table), 0))
    if all(is_numeric_array(column) for column in columns):
        with suppress(ValueError):  # No dtype represents every value exactly.
            return np.stack(promote_values(columns), 1)
    if len(set(names)) < len(names):
        raise InvalidArgumentError(f"Loader: the table has duplicate column names: {names}.")
    return ColumnDataset(dict(zip(names, columns, strict=True)))


def _convert_series(series: Any) -> Any:
    array = np.asarray(series)
    dtype_name = str(series.dtype if hasattr(series, "dtype") else series.type).lower()
    if array.dtype.kind == "f" and dtype_name.startswith(("int", "uint")):
        # Missing values have turned integers into floats, which may be rounded.
        values = series.to_pylist() if hasattr(series, "to_pylist") else series.to_list()
        return _convert_list_column([item if isinstance(item, int) else np.nan for item in values])
    return array


def is_numeric_array(value: Any) -> bool:
    is_array = type(value) in (np.ndarray, np.memmap)
    return is_array and value.ndim > 0 and value.dtype.kind in "biufc" and value.dtype.isnative


def as_dataset(source: Any) -> Any:
    """Validate `source`, and make the rows of a table or of several columns indexable."""
    if _is_table(source):
        return _convert_table(source)
    if _is_column_container(source):
        return ColumnDataset(source)
    if isinstance(source, np.matrix):
        return np.asarray(source)
    if not (is_map_style(source) or isinstance(source, Iterable)):
        raise TypeError(f"Loader: source must be a sequence or an iterable, got {source!r}.")
    return source


def get_torch_class(class_name: str) -> Any:
    """Return a class of `torch.utils.data`, or `()` if that module is not imported."""
    return getattr(sys.modules.get("torch.utils.data"), class_name, ())


def is_torch_data(dataset: Any) -> bool:
    """Return whether the batches of `dataset` are tensors, whatever the types of its items."""
    if isinstance(dataset, ColumnDataset):
        return any(map(is_torch_data, dataset.columns))
    return isinstance(dataset, get_torch_class("Dataset")) or is_torch_tensor(dataset)


def is_torch_iterable(source: Any) -> bool:
    return isinstance(source, get_torch_class("IterableDataset"))


def is_map_style(source: Any) -> bool:
    is_indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    # torch's iterable datasets inherit a `__getitem__` that only raises.
    return is_indexable and not is_torch_iterable(source)


def find_batch_getter(dataset: Any) -> Callable[[list[Any]], Any] | None:
    """Return `dataset.__getitems__`, unless it could bypass the dataset's `__getitem__`.

    It could if a subclass overrides only `__getitem__`, or if a wrapper forwards attributes.
    """
    if type(dataset) is get_torch_class("Subset") and find_batch_getter(dataset.dataset) is None:
        return None
    for cls in type(dataset).__mro__:
        if "__getitems__" in vars(cls):
            return getattr(dataset, "__getitems__", None)
        if "__getitem__" in vars(cls):
            break
    getter: Callable[[list[Any]], Any] | None = getattr(dataset, "__dict__", {}).get("__getitems__")
    return getter
