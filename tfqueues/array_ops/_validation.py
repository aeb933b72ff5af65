"""Argument checks that several families of ops share."""

import math
from collections.abc import Collection
from typing import Any, NoReturn

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import DTypeFamily, get_dtype_family, is_from_ml_dtypes
from tfqueues.array_ops._kernels.indexing import flatten_indices
from tfqueues.errors import InvalidArgumentError


def check_choice(
    value: Any,
    choices: Collection[str],
    op_name: str,
    parameter_name: str,
    default: str | None = None,
) -> str:
    """Return the choice. As for a TensorFlow attribute, None selects the default, if any."""
    if isinstance(value, str) and value in choices:
        return value
    if value is None and default is not None:
        return default
    raise InvalidArgumentError(
        f"{op_name}: {parameter_name} must be in {list(choices)}, got {value!r}."
    )


def check_numbers(array: Array, op_name: str, *, with_bools: bool = False) -> None:
    if array.dtype.kind in ("biufc" if with_bools else "iufc") or is_from_ml_dtypes(array.dtype):
        return
    raise TypeError(f"{op_name}: expected numbers, got {array.dtype} values.")


def check_floats(array: Array, op_name: str) -> None:
    if array.dtype.kind != "f" and get_dtype_family(array.dtype) is not DTypeFamily.FLOAT:
        raise TypeError(f"{op_name}: expected floats, got {array.dtype} values.")


def check_rank(
    array: Array, min_rank: int, max_rank: int | None, op_name: str, parameter_name: str
) -> None:
    if array.ndim < min_rank or (max_rank is not None and array.ndim > max_rank):
        expected_rank = f"{min_rank}" if max_rank == min_rank else f"at least {min_rank}"
        raise InvalidArgumentError(
            f"{op_name}: {parameter_name} must have rank {expected_rank}, "
            f"got the shape {list(array.shape)}."
        )


def check_shape(array: Array, shape: tuple[int, ...], op_name: str, parameter_name: str) -> None:
    if array.shape != shape:
        raise InvalidArgumentError(
            f"{op_name}: {parameter_name} must have the shape {list(shape)}, "
            f"got {list(array.shape)}."
        )


def compute_flat_indices(
    indices: Array, sizes: int | tuple[int, ...], op_name: str, parameter_name: str
) -> Array:
    """Check the bounds of `indices`, and return their C-order offsets as a new int64 vector.

    If `sizes` is a tuple, the last axis of `indices` holds one coordinate for each size.
    """
    if isinstance(sizes, int):
        flat_indices = flatten_indices(indices, indices.size, (sizes,))
    else:
        flat_indices = flatten_indices(indices, math.prod(indices.shape[:-1]), sizes)
    if flat_indices is None:
        raise_index_error(indices, sizes, op_name, parameter_name)
    return flat_indices


def raise_index_error(
    indices: Array, limits: Any, op_name: str, parameter_name: str, min_index: int = 0
) -> NoReturn:
    """Raise for the first index that is out of range. Several limits apply along the last axis."""
    invalid_positions = np.argwhere((indices < min_index) | (indices >= np.asarray(limits)))
    if not len(invalid_positions):
        raise RuntimeError(f"{op_name}: the {parameter_name} changed during the call.")
    position = tuple(invalid_positions[0].tolist())
    limit = np.broadcast_to(limits, indices.shape)[position]
    name = f"{parameter_name}{list(position) or ''}"
    raise InvalidArgumentError(
        f"{op_name}: {name} = {indices[position]} is not in [{min_index}, {limit})."
    )
