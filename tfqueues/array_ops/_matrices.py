"""Ops on the bands and diagonals of the matrices in an array's last two axes."""

from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues.array_ops._fill import (
    apply_copy_kernel,
    get_zero_value,
    make_filled_array,
    make_zero_array,
)
from tfqueues.array_ops._kernels.strided import copy_array, copy_band, copy_into
from tfqueues.array_ops._operands import as_int, as_ints, as_scalar, as_tensor, convert_operand
from tfqueues.array_ops._validation import check_choice, check_rank, check_shape
from tfqueues.errors import InvalidArgumentError

# The alignment of superdiagonals, and then of subdiagonals, within their padded rows.
_ALIGNMENTS = "RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT"


def matrix_band_part(input: Any, num_lower: SupportsIndex, num_upper: SupportsIndex) -> Array:
    """Copy a band around the main diagonal of each matrix, and set the other entries to zero.

    Args:
        input: An array of shape `[..., rows, columns]`.
        num_lower: The number of subdiagonals to keep. A negative value keeps all.
        num_upper: The number of superdiagonals to keep. A negative value keeps all.

    Returns:
        An array with the shape and dtype of `input`.

    Raises:
        InvalidArgumentError: The rank of `input` is below 2, `num_lower` exceeds `rows`, or
            `num_upper` exceeds `columns`.
    """
    op_name = "matrix_band_part"
    array = as_tensor(input, op_name, "input")
    check_rank(array, 2, None, op_name, "input")
    rows, columns = array.shape[-2:]
    lower_count = as_int(num_lower, op_name, "num_lower")
    upper_count = as_int(num_upper, op_name, "num_upper")
    if lower_count > rows or upper_count > columns:
        raise InvalidArgumentError(
            f"{op_name}: the band num_lower={lower_count}, num_upper={upper_count} "
            f"exceeds a {rows} by {columns} matrix."
        )
    return apply_copy_kernel(
        array,
        copy_band,
        rows if lower_count < 0 else lower_count,
        columns if upper_count < 0 else upper_count,
    )


def matrix_diag(
    diagonal: Any,
    *,
    k: Any = 0,
    num_rows: SupportsIndex = -1,
    num_cols: SupportsIndex = -1,
    padding_value: Any = None,
    align: str = "RIGHT_LEFT",
) -> Array:
    """Build matrices from their diagonals.

    Args:
        diagonal: An array of shape `[..., length]` for one diagonal, or of shape `[...,
            diagonal_count, length]` with the highest diagonal first.
        k: The offset of one diagonal, or the inclusive range `(low, high)` of offsets. The main
            diagonal is 0, and superdiagonals are positive.
        num_rows: The row count, or -1 for the minimum. If `num_cols` is also -1, the matrices are
            square.
        num_cols: The column count, or -1 for the minimum.
        padding_value: The value outside the diagonals. None selects zero, or an empty string.
        align: How superdiagonals, and then subdiagonals, are aligned in their padded rows:
            "RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT" or "RIGHT_RIGHT".

    Returns:
        An array of shape `[..., num_rows, num_cols]`, with the dtype of `diagonal`.

    Raises:
        InvalidArgumentError: `k` or `align` is malformed, `padding_value` is not a scalar, or the
            shape of `diagonal` does not match `k`, `num_rows` and `num_cols`.
    """
    op_name = "matrix_diag"
    values = as_tensor(diagonal, op_name, "diagonal")
    low, high, align = _read_k(k, align, op_name)
    diagonal_rank = 1 if low == high else 2
    check_rank(values, diagonal_rank, None, op_name, "diagonal")
    min_rows, min_columns = values.shape[-1] - min(high, 0), values.shape[-1] + max(low, 0)
    rows = as_int(num_rows, op_name, "num_rows")
    columns = as_int(num_cols, op_name, "num_cols")
    if rows == columns == -1:
        rows = columns = max(min_rows, min_columns)
    rows, columns = min_rows if rows == -1 else rows, min_columns if columns == -1 else columns
    if min(rows - min_rows, columns - min_columns) != 0:
        raise InvalidArgumentError(
            f"{op_name}: diagonals of length {values.shape[-1]} at k={k} do not fit a "
            f"{rows} by {columns} matrix."
        )
    batch = values.shape[:-diagonal_rank]
    check_shape(
        values, _get_diagonals_shape((*batch, rows, columns), low, high), op_name, "diagonal"
    )
    result = make_filled_array(
        (*batch, rows, columns), _get_padding_value(padding_value, values, op_name)
    )
    _write_diagonals(result, values, low, high, align)
    return result


def matrix_diag_part(
    input: Any, *, k: Any = 0, padding_value: Any = None, align: str = "RIGHT_LEFT"
) -> Array:
    """Extract diagonals from each matrix.

    Args:
        input: An array of shape `[..., rows, columns]`.
        k: The offset of one diagonal, or the inclusive range `(low, high)` of offsets. The main
            diagonal is 0, and superdiagonals are positive.
        padding_value: The value that pads shorter diagonals. None selects zero, or an empty string.
        align: How superdiagonals, and then subdiagonals, are aligned in their padded rows:
            "RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT" or "RIGHT_RIGHT".

    Returns:
        An array of shape `[..., length]` for one diagonal, or of shape `[..., diagonal_count,
        max_length]` with the highest diagonal first.

    Raises:
        InvalidArgumentError: The rank of `input` is below 2, `k` is malformed or outside the
            matrices, or `align` is unknown.
    """
    op_name = "matrix_diag_part"
    array = as_tensor(input, op_name, "input")
    low, high, align = _read_k(k, align, op_name)
    _check_band(array, low, high, op_name)
    if low == high:
        return copy_array(array.diagonal(low, -2, -1))
    result = make_filled_array(
        _get_diagonals_shape(array.shape, low, high),
        _get_padding_value(padding_value, array, op_name),
    )
    for offset, diagonal_view in _iter_diagonal_views(result, array.shape, low, high, align):
        copy_into(diagonal_view, array.diagonal(offset, -2, -1))
    return result


def matrix_set_diag(input: Any, diagonal: Any, *, k: Any = 0, align: str = "RIGHT_LEFT") -> Array:
    """Copy an array, and replace diagonals of each matrix in the copy.

    Args:
        input: An array of shape `[..., rows, columns]`.
        diagonal: The new values, in the layout that `matrix_diag_part` returns.
        k: The offset of one diagonal, or the inclusive range `(low, high)` of offsets. The main
            diagonal is 0, and superdiagonals are positive.
        align: How superdiagonals, and then subdiagonals, are aligned in their padded rows:
            "RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT" or "RIGHT_RIGHT".

    Returns:
        An array with the shape and dtype of `input`.

    Raises:
        InvalidArgumentError: The rank of `input` is below 2, `k` is malformed or outside the
            matrices, `align` is unknown, or `diagonal` has the wrong shape.
    """
    op_name = "matrix_set_diag"
    array = as_tensor(input, op_name, "input")
    values = convert_operand(diagonal, array.dtype, op_name, "diagonal", array)
    low, high, align = _read_k(k, align, op_name)
    _check_band(array, low, high, op_name)
    check_shape(values, _get_diagonals_shape(array.shape, low, high), op_name, "diagonal")
    result = copy_array(array)
    _write_diagonals(result, values, low, high, align)
    return result


def diag(diagonal: Any) -> Array:
    """Build a diagonal tensor of twice the rank of its input.

    Args:
        diagonal: An array of rank 1 or more.

    Returns:
        An array of shape `diagonal.shape * 2`, in which `result[i, j, ..., i, j, ...]` is
        `diagonal[i, j, ...]` and every other entry is zero.

    Raises:
        InvalidArgumentError: `diagonal` is a scalar, or the result would exceed 1 TiB.
    """
    values = as_tensor(diagonal, "diag", "diagonal")
    check_rank(values, 1, None, "diag", "diagonal")
    result = make_zero_array(values.shape * 2, values)
    copy_into(result.reshape(-1)[:: values.size + 1], values.reshape(-1))
    return result


def diag_part(input: Any) -> Array:
    """Extract the diagonal of a tensor. This inverts `diag`.

    Args:
        input: An array of even rank, whose shape consists of two equal halves.

    Returns:
        An array of half the rank, in which `result[i, j, ...]` is `input[i, j, ..., i, j, ...]`.

    Raises:
        InvalidArgumentError: The shape of `input` does not consist of two equal halves.
    """
    array = as_tensor(input, "diag_part", "input")
    check_rank(array, 2, None, "diag_part", "input")
    result_rank = array.ndim // 2
    check_shape(array, array.shape[:result_rank] * 2, "diag_part", "input")
    for remaining in range(result_rank, 0, -1):
        array = array.diagonal(0, 0, remaining)
    return copy_array(array)


def _read_k(k: Any, align: str, op_name: str) -> tuple[int, int, str]:
    align = check_choice(align, _ALIGNMENTS, op_name, "align", "RIGHT_LEFT")
    if type(k) is int:
        return k, k, align
    bounds = as_ints(k if isinstance(k, tuple | list) or np.ndim(k) else [k], op_name, "k")
    if len(bounds) not in (1, 2) or bounds[0] > bounds[-1]:
        raise InvalidArgumentError(f"{op_name}: k must be an integer or (low, high), got {k!r}.")
    return bounds[0], bounds[-1], align


def _check_band(array: Array, low: int, high: int, op_name: str) -> None:
    check_rank(array, 2, None, op_name, "input")
    rows, columns = array.shape[-2:]
    for offset in low, high:
        if offset and not -rows < offset < columns:
            raise InvalidArgumentError(
                f"{op_name}: a {rows} by {columns} matrix has no diagonal {offset}."
            )


def _get_padding_value(value: Any, reference: Array, op_name: str) -> Array:
    if value is None:
        return get_zero_value(reference)
    return as_scalar(value, reference.dtype, op_name, "padding_value", reference)


def _get_max_diagonal_length(shape: tuple[int, ...], low: int, high: int) -> int:
    return min(shape[-2] + min(high, 0), shape[-1] - max(low, 0))


def _get_diagonals_shape(shape: tuple[int, ...], low: int, high: int) -> tuple[int, ...]:
    count = () if low == high else (high - low + 1,)
    return (*shape[:-2], *count, _get_max_diagonal_length(shape, low, high))


def _iter_diagonal_views(
    diagonals: Array, shape: tuple[int, ...], low: int, high: int, align: str
) -> Iterator[tuple[int, Array]]:
    """Yield the offset of each diagonal in the matrices, and its view within `diagonals`."""
    if low == high:
        yield low, diagonals
        return
    for offset in range(max(low, 1 - shape[-2]), min(high, shape[-1] - 1) + 1):
        length = _get_max_diagonal_length(shape, offset, offset)
        is_right = align.startswith("RIGHT") if offset > 0 else align.endswith("RIGHT")
        start = diagonals.shape[-1] - length if is_right else 0
        yield offset, diagonals[..., high - offset, start : start + length]


def _write_diagonals(result: Array, diagonals: Array, low: int, high: int, align: str) -> None:
    for offset, diagonal_view in _iter_diagonal_views(diagonals, result.shape, low, high, align):
        # NumPy marks the view read-only, and `copy_into` checks that flag for object arrays.
        view = result.diagonal(offset, -2, -1)
        if result.dtype.hasobject:
            view.flags.writeable = True
        copy_into(view, diagonal_view)
