"""The `edit_distance` op, which RapidFuzz computes."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._utils.imports import import_extra
from tfqueues.array_ops._kernels.runtime import allocate_zeros
from tfqueues.array_ops._kernels.sequences import fill_distances, is_sorted
from tfqueues.array_ops._operands import (
    ArgumentTypeError,
    as_indices,
    as_ints,
    as_tensor,
    convert_comparable,
)
from tfqueues.array_ops._sets import index_unique_rows
from tfqueues.array_ops._validation import check_shape, compute_flat_indices
from tfqueues.errors import InvalidArgumentError

_DISTANCE_DTYPE = np.dtype(np.float32)
_CODE_DTYPE = np.dtype(np.int32)


def edit_distance(hypothesis: Any, truth: Any, normalize: bool | None = True) -> Array:
    """Compute the Levenshtein distances between the sequences of two sparse tensors.

    Args:
        hypothesis: A triple `(indices, values, dense_shape)`, or an object with those attributes.
            Its rank is at least 2, and its last axis holds the sequences.
        truth: The reference sequences, in the same format and of the same rank.
        normalize: Whether to divide each distance by the length of its reference sequence. A
            non-empty hypothesis with an empty reference then has an infinite distance.

    Returns:
        A float32 array. Its shape is the elementwise maximum of the two dense shapes, without the
        last axis.

    Raises:
        InvalidArgumentError: A sparse tensor is malformed, an index is outside its `dense_shape`,
            or the ranks differ.
        NotFoundError: The `array-ops` extra is not installed.
        TypeError: The values of `truth` cannot be converted to the dtype of `hypothesis`.
    """
    hypothesis_indices, hypothesis_values, hypothesis_shape = _read_sparse_tensor(
        hypothesis, "edit_distance, hypothesis"
    )
    truth_indices, truth_values, truth_shape = _read_sparse_tensor(truth, "edit_distance, truth")
    shape = tuple(map(max, hypothesis_shape, truth_shape))
    if len(hypothesis_shape) != len(truth_shape) or math.prod(filter(None, shape)) >> 63:
        raise InvalidArgumentError(
            f"edit_distance: the shapes {list(hypothesis_shape)} and {list(truth_shape)} must have "
            "the same rank, and fewer than 2**63 elements."
        )
    result = allocate_zeros(shape[:-1], _DISTANCE_DTYPE)
    truth_values = convert_comparable(
        truth_values, hypothesis_values, "edit_distance, truth", "values"
    )
    hypothesis_offsets, hypothesis_values = _sort_by_offset(
        hypothesis_indices, hypothesis_values, hypothesis_shape, shape, "hypothesis"
    )
    truth_offsets, truth_values = _sort_by_offset(
        truth_indices, truth_values, truth_shape, shape, "truth"
    )
    tokens = _encode_tokens(
        np.concatenate([hypothesis_values, truth_values])
        if hypothesis_values.size
        else truth_values
    )
    normalize = normalize is None or normalize
    fill_distances(
        result,
        _import_distance_function(),
        tokens,
        hypothesis_offsets,
        truth_offsets,
        shape[-1],
        normalize,
    )
    return result


@functools.cache
def _import_distance_function() -> Any:
    return import_extra("rapidfuzz.distance.Levenshtein", "array-ops").distance


def _read_sparse_tensor(sparse: Any, error_prefix: str) -> tuple[Array, Array, tuple[int, ...]]:
    if hasattr(sparse, "dense_shape"):
        sparse = sparse.indices, sparse.values, sparse.dense_shape
    if not isinstance(sparse, tuple | list) or len(sparse) != 3:
        raise ArgumentTypeError(f"{error_prefix}: expected (indices, values, dense_shape).")
    shape = as_ints(sparse[2], error_prefix, "dense_shape")
    if len(shape) < 2 or min(shape) < 0:
        raise InvalidArgumentError(
            f"{error_prefix}: dense_shape must be 2 or more non-negative sizes, got {list(shape)}."
        )
    indices = as_indices(sparse[0], error_prefix, "indices")
    values = as_tensor(sparse[1], error_prefix, "values")
    if indices.shape == (0,):
        indices = indices.reshape(0, len(shape))
    check_shape(values, (values.size,), error_prefix, "values")
    check_shape(indices, (values.size, len(shape)), error_prefix, "indices")
    return indices, values, shape


def _sort_by_offset(
    indices: Array,
    values: Array,
    dense_shape: tuple[int, ...],
    common_shape: tuple[int, ...],
    parameter_name: str,
) -> tuple[Array, Array]:
    """Return the sorted C-order offsets of `indices` in `common_shape`, and their `values`."""
    offsets = compute_flat_indices(indices, dense_shape, "edit_distance", parameter_name)
    if dense_shape[1:] != common_shape[1:]:
        offsets = compute_flat_indices(indices, common_shape, "edit_distance", parameter_name)
    if is_sorted(offsets):
        return offsets, values
    order = offsets.argsort(kind="stable")
    return offsets[order], values[order]


def _encode_tokens(tokens: Array) -> Sequence[Any]:
    """Encode each distinct token as one character, because RapidFuzz reads a string fastest."""
    codes = tokens
    is_integer = tokens.dtype.kind in "iu" and tokens.size
    if not (is_integer and int(tokens.min()) >= 0 and int(tokens.max()) <= sys.maxunicode):
        codes, first_indices, _ = index_unique_rows(tokens, _CODE_DTYPE)
        if len(first_indices) > sys.maxunicode:
            code_list: list[int] = codes.tolist()
            return code_list
    return str(np.ascontiguousarray(codes, "<u4").data, "utf-32-le", "surrogatepass")
