"""Validation of the vectors of indices, keys and priorities that users pass."""

from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array, to_array
from tfqueues._specs.dtypes import DTypeFamily
from tfqueues._specs.element import prefix_errors


def as_integers(values: Any, error_prefix: str) -> Array:
    """Copy `values` to a new 1-d int64 array. A boolean mask is rejected."""
    if getattr(values, "dtype", None) is np.dtype(bool):
        raise TypeError(f"{error_prefix}: expected integers, got a mask.")
    return _as_vector(values, error_prefix, np.int64, DTypeFamily.INTEGER)


def as_floats(values: Any, error_prefix: str) -> Array:
    """Copy `values` to a new 1-d float64 array."""
    return _as_vector(values, error_prefix, np.float64, DTypeFamily.FLOAT)


def _as_vector(values: Any, error_prefix: str, dtype: type, family: DTypeFamily) -> Array:
    with prefix_errors(error_prefix):
        vector = to_array(values, np.dtype(dtype), family, 1)
        if vector.ndim != 1:
            raise ValueError(f"expected one dimension, got the shape {list(vector.shape)}.")
    return vector.copy()
