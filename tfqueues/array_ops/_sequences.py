"""Ops on class labels and on batches of sequences."""

from typing import Any, SupportsIndex

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import as_dtype
from tfqueues.array_ops._fill import apply_copy_kernel, get_zero_value, make_filled_array
from tfqueues.array_ops._kernels.indexing import set_one_hot
from tfqueues.array_ops._kernels.runtime import allocate_zeros
from tfqueues.array_ops._kernels.sequences import reverse_prefixes
from tfqueues.array_ops._operands import (
    as_axis,
    as_indices,
    as_scalar,
    as_size,
    as_tensor,
    infer_dtype,
)
from tfqueues.array_ops._validation import (
    check_numbers,
    check_shape,
    compute_flat_indices,
    raise_index_error,
)
from tfqueues.errors import InvalidArgumentError

_FLOAT32 = np.dtype(np.float32)
_TRUE = np.array(True)


def one_hot(
    indices: Any,
    depth: SupportsIndex,
    on_value: Any = None,
    off_value: Any = None,
    axis: SupportsIndex | None = None,
    dtype: Any = None,
) -> Array:
    """Encode indices as one-hot vectors.

    Args:
        indices: Integers in `[0, depth)`. An index of -1 produces a vector of only `off_value`.
        depth: The length of each vector.
        on_value: The scalar at the index. None selects 1.
        off_value: The scalar at every other position. None selects zero, or an empty string.
        axis: The position of the new axis in the result. None selects the last.
        dtype: The dtype of the result. None selects that of `on_value` or `off_value`, or float32.

    Returns:
        An array with the shape of `indices`, and a new axis of size `depth`.

    Raises:
        InvalidArgumentError: An index, `depth` or `axis` is out of range, or `on_value` or
            `off_value` is not a scalar.
        TypeError: `on_value` or `off_value` cannot be converted to `dtype`, or `on_value` is None
            and `dtype` is not numeric.
    """
    op_name = "one_hot"
    labels = as_indices(indices, op_name, "indices")
    class_count = as_size(depth, 0, op_name, "depth")
    new_axis = labels.ndim if axis is None else as_axis(axis, labels.ndim + 1, op_name)
    example_value = on_value if on_value is not None else off_value
    if dtype is not None:
        dtype = as_dtype(dtype)
    else:
        dtype = (
            _FLOAT32 if example_value is None else infer_dtype(example_value, op_name, "on_value")
        )
    if on_value is None:
        on_scalar = np.array(1, dtype)
        check_numbers(on_scalar, "one_hot without an on_value", with_bools=True)
    else:
        on_scalar = as_scalar(on_value, dtype, op_name, "on_value")
    off_scalar = (
        get_zero_value(on_scalar)
        if off_value is None
        else as_scalar(off_value, dtype, op_name, "off_value")
    )
    shape = (*labels.shape[:new_axis], class_count, *labels.shape[new_axis:])
    uses_mask = on_scalar.dtype.hasobject
    result = (
        allocate_zeros(shape, _TRUE.dtype) if uses_mask else make_filled_array(shape, off_scalar)
    )
    if not set_one_hot(result, labels, new_axis, _TRUE if uses_mask else on_scalar):
        raise_index_error(labels, class_count, op_name, "indices", -1)
    return np.where(result, on_scalar, off_scalar) if uses_mask else result


def reverse_sequence(
    input: Any, seq_lengths: Any, seq_axis: SupportsIndex, batch_axis: SupportsIndex | None = 0
) -> Array:
    """Reverse a prefix of each sequence in a batch, and copy the padding after it unchanged.

    Args:
        input: The padded sequences.
        seq_lengths: The length of each prefix: a vector with one item per entry of `batch_axis`.
        seq_axis: The axis to reverse along.
        batch_axis: The axis that indexes the sequences.

    Returns:
        An array with the shape and dtype of `input`.

    Raises:
        InvalidArgumentError: An axis or a length is out of range, the two axes are equal, or
            `seq_lengths` has the wrong shape.
    """
    op_name = "reverse_sequence"
    array = as_tensor(input, op_name, "input")
    sequence_dim = as_axis(seq_axis, array.ndim, op_name, "seq_axis")
    batch_dim = as_axis(0 if batch_axis is None else batch_axis, array.ndim, op_name, "batch_axis")
    if sequence_dim == batch_dim:
        raise InvalidArgumentError(f"{op_name}: seq_axis and batch_axis are both {sequence_dim}.")
    length_array = as_indices(seq_lengths, op_name, "seq_lengths")
    check_shape(length_array, (array.shape[batch_dim],), op_name, "seq_lengths")
    lengths = compute_flat_indices(
        length_array, array.shape[sequence_dim] + 1, op_name, "seq_lengths"
    )
    return apply_copy_kernel(array, reverse_prefixes, lengths, sequence_dim, batch_dim)
