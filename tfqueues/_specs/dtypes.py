"""Conversion of declared dtypes to NumPy dtypes, and their classification into families."""

import enum
import importlib
from typing import Any, TypeAlias

import numpy as np

from tfqueues.errors import InvalidArgumentError

DType: TypeAlias = np.dtype[Any]

BYTES: DType = np.dtype(bytes)
TEXT: DType = np.dtype(str)


class DTypeFamily(enum.Enum):
    """A group of dtypes that share conversion rules."""

    BOOL = "bool"
    INTEGER = "integer"
    FLOAT = "float"
    COMPLEX = "complex"
    BYTES = "bytes"
    TEXT = "str"
    OBJECT = "object"
    OTHER = "other"  # Dates, durations, records and fixed-width strings.


_FAMILY_BY_KIND = {
    "b": DTypeFamily.BOOL,
    "i": DTypeFamily.INTEGER,
    "u": DTypeFamily.INTEGER,
    "f": DTypeFamily.FLOAT,
    "c": DTypeFamily.COMPLEX,
    "O": DTypeFamily.OBJECT,
}
_ML_DTYPES_PREFIXES = ("bfloat", "bcomplex", "float", "complex", "int", "uint")


def as_dtype(declared: Any) -> DType:
    """Convert a NumPy, `ml_dtypes`, torch, JAX or TensorFlow dtype to native-order NumPy."""
    if declared is None:
        raise TypeError("A dtype cannot be None.")
    library = type(declared).__module__.partition(".")[0]
    if library == "torch":
        declared = str(declared).removeprefix("torch.")
    elif library == "tensorflow":
        declared = declared.name
    if isinstance(declared, str):
        if declared == "string":
            return BYTES
        if declared not in np.sctypeDict and declared.startswith(_ML_DTYPES_PREFIXES):
            _register_ml_dtypes(declared)
    dtype: DType = np.dtype(declared)
    if dtype.kind == "T":
        return TEXT
    if dtype.subdtype is not None:
        raise InvalidArgumentError(f"The dtype {dtype} has a shape; pass the shape in `shapes`.")
    if dtype.hasobject and dtype.kind != "O":
        raise InvalidArgumentError(
            f"The record dtype {dtype} holds objects; declare each field as a component."
        )
    if dtype.kind in "mM" and np.datetime_data(dtype)[0] == "generic":
        raise InvalidArgumentError(f"The dtype {dtype} needs a unit, as in '{dtype}[ns]'.")
    if dtype.kind == "V" and dtype.itemsize == 0:
        raise InvalidArgumentError(f"The dtype {dtype} has no size.")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _register_ml_dtypes(name: str) -> None:
    try:
        importlib.import_module("ml_dtypes")
    except ImportError:
        raise TypeError(f"NumPy has no dtype {name!r}, and ml_dtypes is not installed.") from None


def is_from_ml_dtypes(dtype: DType) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def get_dtype_family(dtype: DType) -> DTypeFamily:
    if is_from_ml_dtypes(dtype):
        # For these dtypes, only the name identifies the family: `kind` is arbitrary.
        name = dtype.name
        if "complex" in name:
            return DTypeFamily.COMPLEX
        return DTypeFamily.FLOAT if "float" in name else DTypeFamily.INTEGER
    if dtype.itemsize == 0 and dtype.kind in "SU":
        return DTypeFamily.BYTES if dtype.kind == "S" else DTypeFamily.TEXT
    return _FAMILY_BY_KIND.get(dtype.kind, DTypeFamily.OTHER)


def get_integer_range(dtype: DType) -> tuple[int, int]:
    library = importlib.import_module("ml_dtypes") if is_from_ml_dtypes(dtype) else np
    limits = library.iinfo(dtype)
    return int(limits.min), int(limits.max)


def get_max_float(dtype: DType) -> float:
    library = importlib.import_module("ml_dtypes") if is_from_ml_dtypes(dtype) else np
    return float(library.finfo(dtype).max)


def get_dtype_name(dtype: DType) -> str:
    if dtype.itemsize == 0 and dtype.kind in "SU":
        return get_dtype_family(dtype).value
    return str(dtype)
