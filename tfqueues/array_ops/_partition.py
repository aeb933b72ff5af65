"""Ops that partition the rows of an array, and merge such partitions."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.shapes import exceeds_size_limit
from tfqueues.array_ops._fill import make_zero_array
from tfqueues.array_ops._kernels.indexing import partition_rows, stitch_rows
from tfqueues.array_ops._operands import (
    ArgumentTypeError,
    as_integers,
    as_rows,
    as_size,
    convert_operand,
    infer_dtype,
)
from tfqueues.errors import InvalidArgumentError

MAX_PARTITIONS = 2**24


def dynamic_partition(data: Any, partitions: Any, num_partitions: SupportsIndex) -> list[Array]:
    """Split the rows of an array into partitions, keeping their order.

    Args:
        data: An array whose shape starts with that of `partitions`.
        partitions: The partition of each row, as integers in `[0, num_partitions)` or booleans.
        num_partitions: The number of partitions, from 1 to `2**24`.

    Returns:
        A list of `num_partitions` arrays. Item `i` is a copy of `data[partitions == i]`.

    Raises:
        InvalidArgumentError: `num_partitions` or an item of `partitions` is out of range, or the
            shapes do not match.
    """
    op_name = "dynamic_partition"
    partition_count = as_size(num_partitions, 1, op_name, "num_partitions")
    if partition_count > MAX_PARTITIONS:
        raise InvalidArgumentError(
            f"{op_name}: num_partitions must be at most 2**24, got {partition_count}."
        )
    ids = as_integers(partitions, op_name, "partitions")
    array = convert_operand(data, infer_dtype(data, op_name, "data"), op_name, "data")
    rows = as_rows(array, ids, op_name, "data", "partitions")
    # References cannot be copied as bytes, so their row indices are partitioned instead.
    uses_row_indices = rows.dtype.hasobject
    parts = partition_rows(np.arange(len(rows)) if uses_row_indices else rows, ids, partition_count)
    if parts is None:
        invalid_id = ids[(ids < 0) | (ids >= partition_count)][0]
        raise InvalidArgumentError(
            f"{op_name}: expected partitions in [0, {partition_count}), got {invalid_id}."
        )
    return [rows[row_indices] for row_indices in parts] if uses_row_indices else parts


def dynamic_stitch(indices: Sequence[Any], data: Sequence[Any]) -> Array:
    """Merge the rows of several arrays by index. For a duplicate index, the last row is kept.

    Args:
        indices: A list of arrays of non-negative integers.
        data: A list of as many arrays. The shape of `data[m]` is that of `indices[m]`, followed by
            a row shape that is common to all. All are converted to the dtype of `data[0]`.

    Returns:
        An array `merged` with `merged[indices[m][i]] = data[m][i]`, whose length is the largest
        index plus 1. Rows that have no index are zeros, or empty strings.

    Raises:
        InvalidArgumentError: The lists are empty or differ in length, an index is negative, the
            shapes do not match, or the result would exceed 1 TiB.
        TypeError: An item of `data` cannot be converted to the dtype of `data[0]`.
    """
    return _stitch_arrays("dynamic_stitch", indices, data)


def parallel_dynamic_stitch(indices: Sequence[Any], data: Sequence[Any]) -> Array:
    """Merge rows exactly like `dynamic_stitch`. TensorFlow leaves duplicates unspecified here.

    Args:
        indices: A list of arrays of non-negative integers.
        data: A list of as many arrays. The shape of `data[m]` is that of `indices[m]`, followed by
            a row shape that is common to all. All are converted to the dtype of `data[0]`.

    Returns:
        An array `merged` with `merged[indices[m][i]] = data[m][i]`, whose length is the largest
        index plus 1. Rows that have no index are zeros, or empty strings.

    Raises:
        InvalidArgumentError: The lists are empty or differ in length, an index is negative, the
            shapes do not match, or the result would exceed 1 TiB.
        TypeError: An item of `data` cannot be converted to the dtype of `data[0]`.
    """
    return _stitch_arrays("parallel_dynamic_stitch", indices, data)


def _stitch_arrays(op_name: str, indices: Sequence[Any], data: Sequence[Any]) -> Array:
    for parameter_name, argument in ("indices", indices), ("data", data):
        if not isinstance(argument, list | tuple):
            raise ArgumentTypeError(
                f"{op_name}: {parameter_name} must be a list, got {type(argument).__name__}."
            )
    if not indices or len(indices) != len(data):
        raise InvalidArgumentError(
            f"{op_name}: indices and data must be non-empty lists of the same length; "
            f"got {len(indices)} and {len(data)}."
        )
    dtype = infer_dtype(data[0], op_name, "data[0]")
    index_arrays: list[Array] = []
    row_arrays: list[Array] = []
    row_count = 0
    for input_index, (input_indices, input_data) in enumerate(zip(indices, data, strict=True)):
        indices_name, parameter_name = f"indices[{input_index}]", f"data[{input_index}]"
        index_array = as_integers(input_indices, op_name, indices_name)
        array = convert_operand(
            input_data, dtype, op_name, parameter_name, row_arrays[0] if input_index else None
        )
        rows = as_rows(array, index_array, op_name, parameter_name, indices_name)
        if row_arrays and rows.shape[1:] != row_arrays[0].shape[1:]:
            raise InvalidArgumentError(
                f"{op_name}: expected rows of the shape {list(row_arrays[0].shape[1:])}, as in "
                f"data[0]; {parameter_name} has {list(rows.shape[1:])}."
            )
        if index_array.size:
            # Read as unsigned, a negative index is the largest, so one scan checks both bounds.
            unsigned = index_array.view(np.uint64 if index_array.itemsize == 8 else np.uint32)
            max_index = unsigned.item(unsigned.argmax())
            if max_index >> (8 * index_array.itemsize - 1):
                raise InvalidArgumentError(
                    f"{op_name}: {indices_name} has the negative index {index_array.min()}."
                )
            row_count = max(row_count, max_index + 1)
        index_arrays.append(index_array)
        row_arrays.append(rows)
    if exceeds_size_limit((row_count, *rows.shape[1:]), rows.itemsize):
        raise InvalidArgumentError(f"{op_name}: {row_count} rows exceed the limit of 1 TiB.")
    merge = _stitch_references if rows.dtype.hasobject else stitch_rows
    return merge(index_arrays, row_arrays, row_count)


def _stitch_references(indices: list[Array], data: list[Array], row_count: int) -> Array:
    """Stitch object arrays through their 1-based row indices, where 0 marks an unwritten row."""
    sample = next((array for array in data if array.size), data[0])
    rows = np.concatenate([make_zero_array((1, *sample.shape[1:]), sample), *data])
    index_array = np.concatenate([array.reshape(-1) for array in indices])
    return rows[stitch_rows([index_array], [np.arange(1, len(rows))], row_count)]
