"""Conversion of the values of one batch component to arrays of a common dtype, without loss."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array, as_host_array, check_rank, is_tensor
from tfqueues._specs.dtypes import DType, DTypeFamily, as_dtype, get_dtype_family
from tfqueues._utils.float_errors import ignore_float_errors

OBJECT = np.dtype(object)
_PYTHON_NUMBER_TYPES = (bool, int, float, complex)
_WIDEST_DTYPES: dict[DTypeFamily, DType] = {
    DTypeFamily.BOOL: np.dtype(bool),
    DTypeFamily.INTEGER: np.dtype(np.int64),
    DTypeFamily.FLOAT: np.dtype(np.float64),
    DTypeFamily.COMPLEX: np.dtype(np.complex128),
}
# Every integer up to this magnitude is a float64.
_MAX_EXACT_INTEGER = np.float64(2**53)


def copy_to_array(value: Any) -> Array:
    """Return a copy of a tensor or a nested list in native byte order. Strings become objects."""
    array = as_host_array(value) if is_tensor(value) else _convert_list(value)
    if array.dtype.kind in "SUT":
        return array.astype(object)
    return array.astype(array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype)


def _convert_list(values: Any) -> Array:
    check_rank(values)
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError("the list is ragged") from None
    if array.dtype.kind in "biufc" and not may_hold_rounded_integers(array):
        return array
    # NumPy would have rounded a large integer, or converted a number to a string.
    items = np.array(values, object)
    return np.stack(promote_values(items.ravel().tolist())).reshape(items.shape)


def may_hold_rounded_integers(array: Array) -> bool:
    """Return whether NumPy's promotion of integers to the dtype of `array` may have changed one."""
    return array.dtype.kind in "fc" and bool((abs(array) >= _MAX_EXACT_INTEGER).any())


def promote_values(values: list[Any]) -> list[Array]:
    """Return `values` as arrays of one dtype that represents all of them exactly.

    Python numbers and empty arrays adopt the dtype of the other values if they can.

    Raises:
        ValueError: No such dtype exists.
    """
    arrays = list(map(_as_array, values))
    dtypes = {array.dtype for array in arrays if array.size} or {array.dtype for array in arrays}
    if len(dtypes) == 1:
        dtype = dtypes.pop()
        return [array if array.size else np.empty(array.shape, dtype) for array in arrays]
    declared_dtypes = {
        array.dtype
        for value, array in zip(values, arrays, strict=True)
        if array.size and type(value) not in _PYTHON_NUMBER_TYPES
    }
    problem = _describe_mismatch(values, arrays)
    for dtype in _list_candidate_dtypes(declared_dtypes, dtypes):
        try:
            return [cast_exactly(array, dtype) for array in arrays]
        except ValueError as error:
            problem = f"{_describe_mismatch(values, arrays)}: {error}"
    raise ValueError(problem)


def _as_array(value: Any) -> Array:
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, (*_PYTHON_NUMBER_TYPES, np.generic)) and not isinstance(
        value, str | bytes
    ):
        return np.asarray(value)
    return make_object_array([value]).reshape(())


def make_object_array(values: list[Any]) -> Array:
    """Return a vector of references to `values`."""
    return np.fromiter(values, object, len(values))


def _list_candidate_dtypes(declared_dtypes: set[DType], dtypes: set[DType]) -> list[DType]:
    """Return the dtypes to try for values of `dtypes`, in order of preference."""
    families = set(map(get_dtype_family, dtypes))
    if not families <= _WIDEST_DTYPES.keys():
        is_time = {dtype.kind for dtype in dtypes} in ({"M"}, {"m"})
        return [np.result_type(*dtypes)] if is_time else []
    widest_family = max(families, key=list(_WIDEST_DTYPES).index)
    candidates = []
    for group in filter(None, [declared_dtypes, dtypes]):
        with suppress(TypeError):  # NumPy cannot promote some of the dtypes of `ml_dtypes`.
            candidates.append(np.result_type(*group))
    candidates.append(_WIDEST_DTYPES[widest_family])
    if widest_family is DTypeFamily.INTEGER:
        candidates.append(np.dtype(np.uint64))
    return [dtype for dtype in candidates if get_dtype_family(dtype) is widest_family]


def cast_exactly(array: Array, dtype: DType) -> Array:
    """Return `array` with `dtype`. Raise `ValueError` if that would change a value."""
    return ignore_float_errors(_cast_and_compare, array, dtype)


def _cast_and_compare(array: Array, dtype: DType) -> Array:
    if array.dtype == dtype or not array.size:
        return array if array.size else np.empty(array.shape, dtype)
    try:
        cast = array.astype(dtype)
    except (OverflowError, TypeError):
        raise ValueError(f"{array.dtype} cannot be converted to {dtype}") from None
    restored = (cast if array.dtype.kind == "c" or dtype.kind != "c" else cast.real).astype(
        array.dtype
    )
    is_changed = (restored != array) & (array == array)
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        is_changed |= (cast < 0) != (array < 0)
    if is_changed.any():
        raise ValueError(f"{dtype} cannot represent {array[is_changed][0]} exactly")
    return cast


def _describe_mismatch(values: list[Any], arrays: list[Array]) -> str:
    names: Iterable[str] = (
        type(value).__name__ if array.dtype == OBJECT and not array.ndim else str(array.dtype)
        for value, array in zip(values, arrays, strict=True)
        if array.size
    )
    return f"the batch mixes {' and '.join(dict.fromkeys(names))} values"


def infer_padding_dtype(arrays: list[Array]) -> DType:
    """Return the dtype that determines the padding value: `str` or `bytes` for strings."""
    if arrays[0].dtype != OBJECT:
        return arrays[0].dtype
    first = next((array.flat[0] for array in arrays if array.size), None)
    return as_dtype(
        str if isinstance(first, str) else bytes if isinstance(first, bytes) else object
    )
