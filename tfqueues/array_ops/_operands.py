"""Conversion of the ops' arguments to the arrays and integers that the kernels require."""

import operator
from contextlib import suppress
from typing import Any

import numpy as np

from tfqueues._specs.component import Component
from tfqueues._specs.conversion import Array, as_host_array, check_rank, is_tensor
from tfqueues._specs.dtypes import BYTES, TEXT, DType, as_dtype
from tfqueues._specs.element import prefix_errors
from tfqueues._utils.arguments import MAX_COUNT
from tfqueues.array_ops._kernels.strided import as_contiguous
from tfqueues.errors import InvalidArgumentError

_INDEX_DTYPES = np.dtype(np.int32), np.dtype(np.int64)
_DEFAULT_DTYPES: dict[str, DType] = {
    "b": np.dtype(bool),
    "i": np.dtype(np.int32),
    "f": np.dtype(np.float32),
    "c": np.dtype(np.complex128),
}
# These are iterable, but their items are not the entries of a vector.
_NON_VECTOR_TYPES = frozenset([str, bytes, bytearray, dict, set, frozenset])


class ArgumentTypeError(InvalidArgumentError, TypeError):
    """A shape, axis or index of the wrong type. TensorFlow raises either base class for one."""


def as_int(value: Any, op_name: str, parameter_name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(
            f"{op_name}: {parameter_name} must be an integer, got {value!r}."
        ) from None


def as_size(value: Any, min_size: int, op_name: str, parameter_name: str) -> int:
    size = value if type(value) is int else as_int(value, op_name, parameter_name)
    if not min_size <= size <= MAX_COUNT:
        bound = f"at least {min_size}" if size < min_size else "at most 2**60"
        raise InvalidArgumentError(f"{op_name}: {parameter_name} must be {bound}, got {size}.")
    return size


def as_integers(value: Any, op_name: str, parameter_name: str) -> Array:
    """Return `value` as a contiguous int32 or int64 array, whose shape the caller cannot change."""
    if not (type(value) is np.ndarray and value.dtype in _INDEX_DTYPES):
        try:
            value = convert_operand(value, np.dtype(np.int64), op_name, parameter_name)
        except TypeError as error:
            raise ArgumentTypeError(str(error)) from None
    return as_contiguous(value)


def as_indices(value: Any, op_name: str, parameter_name: str) -> Array:
    """Convert like `as_integers`, but reject a boolean mask, which NumPy treats as a filter."""
    if type(value) is np.ndarray and value.dtype in _INDEX_DTYPES:
        return as_contiguous(value)
    indices = as_integers(value, op_name, parameter_name)
    if infer_dtype(value, op_name, parameter_name).kind == "b":
        raise ArgumentTypeError(f"{op_name}: {parameter_name} must be integers, got a mask.")
    return indices


def as_tensor(value: Any, op_name: str, parameter_name: str) -> Array:
    """Return `value` as an array in native byte order, which may share memory with `value`."""
    if type(value) is np.ndarray and value.dtype.isnative:
        return value
    dtype = infer_dtype(value, op_name, parameter_name)
    return convert_operand(
        value, dtype if dtype.isnative else dtype.newbyteorder("="), op_name, parameter_name
    )


def as_target(value: Any, op_name: str, parameter_name: str) -> Array:
    """Return `value` for modification in place. It is never converted: that would make a copy."""
    if not isinstance(value, np.ndarray):
        raise TypeError(
            f"{op_name}: {parameter_name} must be a NumPy array, got {type(value).__name__}."
        )
    if not value.flags.writeable:
        raise InvalidArgumentError(f"{op_name}: {parameter_name} is read-only.")
    return as_host_array(value)


def as_scalar(
    value: Any, dtype: DType, op_name: str, parameter_name: str, target: Array | None = None
) -> Array:
    if type(value) in (int, float) and value in (0, 1) and dtype.kind == "f":
        return np.array(value, dtype)
    scalar = convert_operand(value, dtype, op_name, parameter_name, target)
    if scalar.ndim:
        raise InvalidArgumentError(
            f"{op_name}: {parameter_name} must be a scalar, got {list(scalar.shape)}."
        )
    return scalar


def as_ints(value: Any, op_name: str, parameter_name: str) -> tuple[int, ...]:
    """Return a short vector, such as a shape, as a tuple of ints."""
    try:
        if (cls := type(value)) not in _NON_VECTOR_TYPES:
            return tuple(map(operator.index, value.tolist() if cls is np.ndarray else value))
    except TypeError:
        pass
    raise ArgumentTypeError(
        f"{op_name}: {parameter_name} must be a list of integers, got {value!r}."
    )


def as_pairs(value: Any, count: int, op_name: str, parameter_name: str) -> list[tuple[int, int]]:
    """Return the non-negative `(before, after)` amounts for each of `count` dimensions."""
    try:
        pairs = [(operator.index(before), operator.index(after)) for before, after in value]
    except (TypeError, ValueError):
        message = f"{op_name}: {parameter_name} must be pairs of integers, got {value!r}."
        raise ArgumentTypeError(message) from None
    if len(pairs) != count or min(map(min, pairs), default=0) < 0:
        raise InvalidArgumentError(
            f"{op_name}: {parameter_name} must be {count} pairs, with no value below 0; "
            f"got {pairs}."
        )
    return pairs


def as_axis(value: Any, rank: int, op_name: str, parameter_name: str = "axis") -> int:
    axis = value if type(value) is int else as_int(value, op_name, parameter_name)
    if not -rank <= axis < rank:
        raise InvalidArgumentError(
            f"{op_name}: expected {parameter_name} in [{-rank}, {rank}), got {axis}."
        )
    return axis % rank


def as_index_dtype(declared: Any, max_index: int, op_name: str, parameter_name: str) -> DType:
    """Return `declared` as int32 or int64, after checking that it can hold `max_index`."""
    dtype = _INDEX_DTYPES[0] if declared is np.int32 or declared is None else as_dtype(declared)
    if dtype not in _INDEX_DTYPES:
        raise TypeError(f"{op_name}: {parameter_name} must be int32 or int64, got {dtype}.")
    if max_index >> (8 * dtype.itemsize - 1):
        raise InvalidArgumentError(
            f"{op_name}: {max_index} is too large for {parameter_name}={dtype}."
        )
    return dtype


def convert_comparable(value: Any, reference: Array, op_name: str, parameter_name: str) -> Array:
    """Convert `value` to the dtype of `reference`, allowing strings of any length."""
    if (
        reference.dtype.kind in "OSU"
        and reference.size
        and isinstance(reference.flat[0], bytes | str)
    ):
        return convert_operand(
            value, TEXT if isinstance(reference.flat[0], str) else BYTES, op_name, parameter_name
        )
    if not reference.size:  # The dtype of `[]` is only a default.
        return as_tensor(value, op_name, parameter_name)
    return convert_operand(value, reference.dtype, op_name, parameter_name)


def convert_operand(
    value: Any, dtype: DType, op_name: str, parameter_name: str, target: Array | None = None
) -> Array:
    """Convert `value` to `dtype`. A `str` is encoded if the destination `target` holds bytes."""
    # Strings of no declared width are stored as objects, even those in an array of width 0.
    if type(value) is np.ndarray and value.dtype == dtype and (dtype.itemsize or dtype.kind == "V"):
        return value
    if dtype.hasobject:
        if target is not None and target.size and isinstance(target.flat[0], bytes):
            with suppress(TypeError, ValueError):  # An array of objects also takes non-strings.
                return convert_operand(value, BYTES, op_name, parameter_name)
        with prefix_errors(f"{op_name}, {parameter_name}"):
            check_rank(value)
            return np.asarray(as_host_array(value) if is_tensor(value) else value, dtype)
    return Component(op_name, parameter_name, dtype, None).convert(value)


def infer_dtype(value: Any, op_name: str, parameter_name: str) -> DType:
    """Return the dtype of a tensor, or the dtype that TensorFlow infers for a Python value."""
    if type(value) is np.ndarray:
        dtype: DType = value.dtype
        return dtype
    with prefix_errors(f"{op_name}, {parameter_name}"):
        array = as_host_array(value)
    is_list_of_arrays = isinstance(value, list | tuple) and value and all(map(is_tensor, value))
    if is_tensor(value) or is_list_of_arrays:
        return array.dtype
    if array.dtype.kind in "SU":
        return BYTES
    if array.dtype.kind == "i" and array.size and (array.astype(np.int32) != array).any():
        return array.dtype
    # A value that NumPy can store only as an object, such as None, then fails float conversion.
    return _DEFAULT_DTYPES.get(array.dtype.kind.replace("O", "f"), array.dtype)


def as_rows(
    data: Array, indices: Array, op_name: str, parameter_name: str, indices_name: str
) -> Array:
    """Return `data` as a contiguous array with one row for each item of `indices`."""
    if data.shape[: indices.ndim] != indices.shape:
        raise InvalidArgumentError(
            f"{op_name}: the shape of {parameter_name} must start with that of {indices_name}, "
            f"{list(indices.shape)}; got {list(data.shape)}."
        )
    return np.ascontiguousarray(data.reshape(indices.size, *data.shape[indices.ndim :]))
