"""Converts Arrow arrays to blocks of elements. A value depends only on its type and its own row."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._utils.imports import import_extra
from tfqueues.data._kernels.rows import split_values, stack_arrays, zip_dicts
from tfqueues.data._pipeline.blocks import ColumnarBlock, ElementBlock


def convert_columns(names: list[str], arrays: Sequence[Any]) -> ElementBlock:
    """Return one dict for each row of the equally long `arrays`."""
    blocks = list(map(_convert_array, arrays))
    columns = [block.arrays for block in blocks if isinstance(block, ColumnarBlock)]
    if len(columns) == len(blocks):
        return ColumnarBlock(dict(zip(names, columns, strict=True)), len(arrays[0]))
    return zip_dicts(names, blocks, len(arrays[0]))


def _get_plain_array(array: Any) -> Any:
    """Return `array` without dictionary encoding and extension types."""
    pa = import_extra("pyarrow", "data")
    if isinstance(array, pa.ExtensionArray):
        return _get_plain_array(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return _get_plain_array(array.dictionary_decode())
    return array


def _is_numeric(arrow_type: Any) -> bool:
    """Return whether a NumPy dtype represents `arrow_type`, which includes booleans and times."""
    types = import_extra("pyarrow", "data").types
    return bool(
        types.is_integer(arrow_type)
        or types.is_floating(arrow_type)
        or types.is_boolean(arrow_type)
        or types.is_temporal(arrow_type)
    )


def _convert_array(array: Any) -> ElementBlock:
    pa, array = import_extra("pyarrow", "data"), _get_plain_array(array)
    is_numeric = _is_numeric(array.type)
    if not is_numeric and not array.type.num_fields:
        objects = array.to_numpy(zero_copy_only=False, writable=True)
        # `batch` rejects None in a list, and would not notice it in a column.
        return objects.tolist() if array.null_count else ColumnarBlock(objects, len(array))
    if array.null_count:
        values = iter(_convert_array(array.drop_null()))
        validity = array.is_valid().to_numpy(zero_copy_only=False).tolist()
        return [next(values) if is_valid else None for is_valid in validity]
    if is_numeric:
        return ColumnarBlock(np.require(_as_numbers(array), requirements="W"), len(array))
    if isinstance(array, pa.StructArray):
        return convert_columns([field.name for field in array.type], array.flatten())
    if isinstance(array, pa.MapArray):
        entries = _convert_lists(pa.ListArray.from_arrays(array.offsets, array.values))
        return [dict(map(dict.values, row)) for row in entries]  # type: ignore[arg-type]
    return _convert_lists(array)


def _as_numbers(array: Any) -> Array:
    """Return a NumPy array, possibly read-only, for a numeric `array` without nulls."""
    if import_extra("pyarrow", "data").types.is_time(array.type):
        ticks = _as_numbers(array.view(f"int{array.type.bit_width}"))
        return ticks.astype(f"timedelta64[{array.type.unit}]")
    numbers: Array = array.to_numpy(zero_copy_only=False)
    return numbers


def _convert_lists(array: Any) -> ElementBlock:
    """Convert lists without nulls. A list of numbers that contains no null becomes an array."""
    items = _get_plain_array(array.flatten())
    is_numeric = _is_numeric(items.type)
    lengths = import_extra("pyarrow.compute", "data").list_value_length(array).to_numpy().tolist()
    if is_numeric and not items.null_count:
        if list_size := getattr(array.type, "list_size", 0):
            matrix = _as_numbers(items).reshape(len(array), list_size)
            return ColumnarBlock(np.require(matrix, requirements="W"), len(array))
        # A view would keep the whole batch alive, for example in a shuffle buffer.
        return split_values(_as_numbers(items), lengths)
    values = iter(_convert_array(items))
    rows = [list(itertools.islice(values, length)) for length in lengths]
    if not is_numeric:
        return list(map(stack_arrays, rows))
    dtype = _as_numbers(items.drop_null()).dtype
    return [row if any(item is None for item in row) else np.array(row, dtype) for row in rows]
