"""The rules for converting a user's value to an array of a declared dtype.

The kernels convert the most common inputs themselves. Every validation error is raised here.
"""

import sys
from collections import UserList, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tfqueues._specs.dtypes import (
    DType,
    DTypeFamily,
    as_dtype,
    get_dtype_family,
    get_dtype_name,
    get_integer_range,
    get_max_float,
    is_from_ml_dtypes,
)
from tfqueues._specs.shapes import MAX_RANK
from tfqueues._utils.float_errors import ignore_float_errors
from tfqueues.errors import InvalidArgumentError

Array: TypeAlias = NDArray[Any]

_NUMERIC_FAMILIES = (DTypeFamily.BOOL, DTypeFamily.INTEGER, DTypeFamily.FLOAT, DTypeFamily.COMPLEX)
_CASTABLE_FAMILIES = {
    family: _NUMERIC_FAMILIES[: index + 1] for index, family in enumerate(_NUMERIC_FAMILIES)
}
_WIDEST_DTYPES = {
    DTypeFamily.INTEGER: np.int64,
    DTypeFamily.FLOAT: np.float64,
    DTypeFamily.COMPLEX: np.complex128,
}
_PLAIN_TYPES = {bool, int, float, complex, str, bytes}
_SEQUENCE_TYPES = (list, tuple, deque, UserList)
_DEPTH_ERROR_MESSAGE = f"the list contains itself, or is nested more than {MAX_RANK} levels deep"


def is_tensor(value: object) -> bool:
    """Return whether `value` has its own dtype, unlike a Python number or list."""
    return (
        hasattr(value, "__array__")
        or hasattr(value, "__array_interface__")
        or isinstance(value, memoryview)
    )


def as_host_array(tensor: Any) -> Array:
    """Convert a NumPy, torch, JAX or TensorFlow tensor to an array, without copying if possible."""
    if type(tensor) is np.ndarray:
        return tensor
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        try:
            return tensor.numpy(force=True)  # type: ignore[no-any-return]
        except TypeError:
            # torch cannot export a dtype that NumPy itself lacks, such as bfloat16.
            dtype = as_dtype(tensor.dtype)
            if dtype.isbuiltin == 1:
                raise
        raw_bits = tensor.detach().view(getattr(torch, f"int{8 * dtype.itemsize}"))
        return np.asarray(raw_bits.numpy(force=True)).view(dtype)
    if (
        type(tensor).__module__.startswith("tensorflow.")
        and hasattr(tensor, "numpy")
        and tensor.shape == ()
    ):
        # TensorFlow's own `__array__` fails for a bfloat16 scalar.
        scalar = tensor.numpy()
        return np.asarray(scalar, object if isinstance(scalar, bytes) else None)
    if hasattr(tensor, "mask") and np.ma.is_masked(tensor):
        raise ValueError("a masked array would lose its mask; pass array.filled(value)")
    if not hasattr(tensor, "__array__"):
        check_rank(tensor)
    return np.asarray(tensor)


def check_rank(value: Any) -> None:
    """Reject nested lists that contain themselves, on which NumPy takes exponential time.

    NumPy descends no deeper than the first item does, so only first items are checked.
    """
    for _ in range(MAX_RANK + 1):
        if not isinstance(value, _SEQUENCE_TYPES) or not value:
            return
        value = value[0]
    raise InvalidArgumentError(_DEPTH_ERROR_MESSAGE)


def to_array(value: Any, dtype: DType, family: DTypeFamily, rank: int | None) -> Array:
    """Convert `value` to `dtype` without checking the shape. The result may share memory.

    Raises a plain `TypeError` or `ValueError`, to whose message the caller adds context.
    """
    if family is DTypeFamily.OBJECT:
        assert rank is not None
        return _to_objects(value, rank)
    if value is None:
        raise ValueError("None is not a value")
    if family is DTypeFamily.BYTES:
        return _to_strings(value, _as_bytes)
    if family is DTypeFamily.TEXT:
        return _to_strings(value, _as_text)
    if family is DTypeFamily.OTHER:
        return _to_other(value, dtype)
    if is_tensor(value):
        array = as_host_array(value)
        if array.dtype.kind != "O":
            sources = (
                _NUMERIC_FAMILIES if family is DTypeFamily.BOOL else _CASTABLE_FAMILIES[family]
            )
            return _cast_numbers(array, dtype, family, sources)
        value = array.tolist()
    return _convert_python_numbers(value, dtype, family)


def _map_items(value: Any, convert: Callable[[Any], Any], depth: int = 0) -> Any:
    """Apply `convert` to the items of nested lists that NumPy might misinterpret."""
    if isinstance(value, Mapping):
        raise TypeError("a mapping is not an array")  # NumPy would read its keys.
    if not isinstance(value, _SEQUENCE_TYPES):
        return convert(value)
    if _PLAIN_TYPES.issuperset(map(type, value)):
        return value
    if depth > MAX_RANK:
        raise ValueError(_DEPTH_ERROR_MESSAGE)
    return [_map_items(item, convert, depth + 1) for item in value]


def _as_numbers(item: Any) -> Any:
    if not is_tensor(item):
        return item
    array = as_host_array(item)
    # A list would otherwise be promoted to the narrow dtype, rounding its other items.
    if is_from_ml_dtypes(array.dtype):
        array = array.astype(_WIDEST_DTYPES[get_dtype_family(array.dtype)])
    return array[()]


def _convert_python_numbers(value: Any, dtype: DType, family: DTypeFamily) -> Array:
    value = _map_items(value, _as_numbers)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError("the list is ragged") from None
    if array.size == 0:
        return np.empty(array.shape, dtype)
    # NumPy infers float64 or object for integers that no single integer dtype holds.
    if array.dtype.kind == "O" or (array.dtype.kind == "f" and family is DTypeFamily.INTEGER):
        items = np.asarray(value, dtype=object)
        if any(item is None for item in items.flat):
            raise ValueError("None is not a value")
        numbers = [
            item.item() if isinstance(item, np.number) and item.dtype.kind != "m" else item
            for item in items.flat
        ]
        if family is DTypeFamily.INTEGER and all(isinstance(number, int) for number in numbers):
            _check_range(min(numbers), max(numbers), dtype)
            return np.array(numbers, dtype).reshape(items.shape)
        number_types = int | float | complex if family is DTypeFamily.COMPLEX else int | float
        if DTypeFamily.FLOAT in _CASTABLE_FAMILIES[family] and all(
            isinstance(item, number_types) for item in numbers
        ):
            try:
                array = items.astype(_WIDEST_DTYPES[family])
            except OverflowError:
                raise ValueError(f"an integer is out of range for {dtype}") from None
    return _cast_numbers(array, dtype, family, _CASTABLE_FAMILIES[family])


def _cast_numbers(
    array: Array, dtype: DType, family: DTypeFamily, sources: tuple[DTypeFamily, ...]
) -> Array:
    if array.dtype == dtype:
        return array
    if array.size == 0:  # `np.array([])` defaults to float64, so its dtype is ignored.
        return np.empty(array.shape, dtype)
    source = get_dtype_family(array.dtype)
    if source not in sources:
        raise TypeError(f"{_describe_values(array)} cannot become {dtype}")
    if is_from_ml_dtypes(array.dtype) and is_from_ml_dtypes(dtype):
        array = array.astype(_WIDEST_DTYPES[source])  # Some pairs have no cast of their own.
    if family is source is DTypeFamily.INTEGER:
        _check_range(int(array.min()), int(array.max()), dtype)
    return ignore_float_errors(_cast_array, array, dtype, family)


def _cast_array(array: Array, dtype: DType, family: DTypeFamily) -> Array:
    """Cast `array`. A float that overflows a narrower float becomes infinite, as in TensorFlow."""
    cast = array.astype(dtype, order="C")
    if family is DTypeFamily.FLOAT and not np.isinf(np.array(np.inf).astype(dtype)):
        _check_finite_range(array, cast)
    return cast


def _check_finite_range(array: Array, cast: Array) -> None:
    """Reject values that a float format with no infinity would saturate or turn into NaN."""
    wide_array = array.astype(np.float64)
    is_out_of_range = (abs(wide_array) > get_max_float(cast.dtype)) | (
        np.isnan(wide_array) != np.isnan(cast)
    )
    if is_out_of_range.any():
        raise ValueError(f"{wide_array[is_out_of_range][0]} is out of range for {cast.dtype}")


def _describe_values(array: Array) -> str:
    if array.dtype.kind in "SUT":
        return "strings"
    if array.dtype.kind == "O" and array.size:
        return f"{type(array.flat[0]).__name__} objects"
    return f"{array.dtype} values"


def _check_range(minimum: int, maximum: int, dtype: DType) -> None:
    low, high = get_integer_range(dtype)
    if minimum < low or maximum > high:
        raise ValueError(f"{minimum if minimum < low else maximum} is out of range for {dtype}")


def _as_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes):
        return bytes(memoryview(item))
    raise _make_non_string_error(item)


def _as_text(item: object) -> str:
    if isinstance(item, str):
        # `str(item)` would drop the trailing NULs of a NumPy string, and name an enum member.
        return str.__str__(item)
    if isinstance(item, bytes):
        return item.decode()
    raise _make_non_string_error(item)


def _make_non_string_error(item: object) -> Exception:
    if item is None:
        return ValueError("None is not a value")
    if isinstance(item, list | tuple | np.ndarray):
        return ValueError("the list is ragged")
    return TypeError(f"{type(item).__name__} values are not strings")


def _as_strings(item: Any) -> Any:
    if isinstance(item, str | bytes):
        return item
    if isinstance(item, bytearray | memoryview):
        return bytes(item)
    return as_host_array(item).astype(object)[()] if is_tensor(item) else item


def _to_strings(value: Any, as_string: Callable[[object], object]) -> Array:
    value = _map_items(value, _as_strings)
    if isinstance(value, str | bytes):
        return _to_objects(as_string(value), 0)
    items = np.asarray(value, dtype=object)
    strings = map(as_string, items.reshape(-1).tolist())
    return np.fromiter(strings, object, items.size).reshape(items.shape)


def _to_objects(value: Any, rank: int) -> Array:
    """Unpack exactly `rank` levels of `value`, and store the items below them by reference."""
    if rank and isinstance(value, np.ndarray) and value.ndim == rank:
        # `astype(object)` would turn nanosecond dates into integers, and drop a mask.
        return np.fromiter(value.flat, object, value.size).reshape(value.shape)
    shape, items = [], [value]
    for _ in range(rank):
        levels = [level for level in map(_as_sequence, items) if level is not None]
        if len(levels) < len(items):
            break
        sizes = set(map(len, levels))
        if len(sizes) > 1:
            raise ValueError("the list is ragged")
        shape.append(sizes.pop() if sizes else 0)
        items = [inner for level in levels for inner in level]
    return np.fromiter(items, object, len(items)).reshape(shape)


def _as_sequence(item: Any) -> Sequence[Any] | Array | None:
    """Return a sequence over the first dimension of `item`, or None if `item` is a scalar."""
    if isinstance(item, Sequence):
        return None if isinstance(item, str | bytes | bytearray) else item
    if not is_tensor(item):
        return None
    # Iterating over a data frame itself would yield the names of its columns.
    array = item if isinstance(item, np.ndarray) else as_host_array(item)
    return array if array.ndim else None


def _to_other(value: Any, dtype: DType) -> Array:
    """Convert `value` to a date, duration, record or fixed-width string dtype, without loss."""
    if isinstance(value, np.ndarray | np.void) and value.dtype == dtype:
        return as_host_array(value)
    if dtype.names:
        return _to_records(value, dtype)
    if dtype.kind in "SU":
        strings = _to_strings(value, _as_bytes if dtype.kind == "S" else _as_text)
        cast = strings.astype(dtype)
        is_exact = cast.tolist() == strings.tolist()
    else:
        array = (
            as_host_array(value) if is_tensor(value) else np.asarray(_map_items(value, _as_time))
        )
        if dtype.kind in "mM" and array.dtype.kind in "OU":
            # NumPy deprecates a NaT with no unit. Years are coarsest, so other dates set the unit.
            not_a_time = np.array("NaT", "M8[Y]" if dtype.kind == "M" else dtype)[()]
            items = _map_items(array.tolist(), partial(_as_time_or_missing, not_a_time))
            times = np.array(items, object)
            array = times.astype(dtype.char)  # Infers the unit that the values need.
        if array.size == 0:
            return np.empty(array.shape, dtype)
        if array.dtype.kind != dtype.kind:
            raise TypeError(f"{_describe_values(array)} cannot become {get_dtype_name(dtype)}")
        try:
            cast = array.astype(dtype)
            is_exact = cast.astype(array.dtype).tobytes() == array.tobytes()
        except OverflowError:  # Older NumPy wraps around instead.
            is_exact = False
    if not is_exact:
        raise ValueError(f"the value does not fit {dtype} exactly")
    return cast


def _as_time_or_missing(not_a_time: Any, item: Any) -> Any:
    is_missing = item is None or (type(item) is str and item in ("", "NaT"))
    return not_a_time if is_missing else _as_time(item)


def _as_time(item: Any) -> Any:
    # NumPy reads a pandas time as a Python object, which has no nanoseconds.
    return item.to_numpy() if hasattr(item, "to_numpy") else item


def _is_record_data(value: Any, depth: int = 0) -> bool:
    """Return whether `value` is a record or lists of records. NumPy would broadcast a number."""
    if isinstance(value, list) and depth <= MAX_RANK:
        return all(_is_record_data(item, depth + 1) for item in value)
    return (
        isinstance(value, tuple)
        or getattr(getattr(value, "dtype", None), "names", None) is not None
    )


def _to_records(value: Any, dtype: DType) -> Array:
    """Convert each field of `value` by the rules of that field's dtype."""
    fields = {name: dtype[name] for name in dtype.names or ()}
    if not is_tensor(value) and _is_record_data(value):
        array = np.array(value, [(name, object, field.shape) for name, field in fields.items()])
    else:
        array = as_host_array(value)
    if array.dtype.names != dtype.names:
        raise TypeError(f"{_describe_values(array)} cannot become {dtype}")
    records = np.zeros(array.shape, dtype)
    for name, field in fields.items() if array.size else ():
        field_values = array[name].tolist() if array[name].dtype.kind == "O" else array[name]
        converted = to_array(field_values, field.base, get_dtype_family(field.base), None)
        if converted.shape != records[name].shape:
            raise ValueError(
                f"the field {name!r} has shape {list(converted.shape)}, "
                f"expected {list(records[name].shape)}"
            )
        records[name] = converted
    return records
