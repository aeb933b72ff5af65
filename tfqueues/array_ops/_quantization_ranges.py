"""Validation of the ranges, bit widths and integer dtypes of the quantization ops."""

import importlib
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import DType, as_dtype
from tfqueues.array_ops._kernels.quantization_params import find_invalid_range
from tfqueues.array_ops._kernels.runtime import allocate_empty
from tfqueues.array_ops._operands import as_axis, as_int, convert_operand
from tfqueues.array_ops._validation import check_shape
from tfqueues.errors import InvalidArgumentError

if TYPE_CHECKING:
    from tfqueues.array_ops._kernels import quantize

    quantize_kernel = quantize
else:
    _simd = np.show_config(mode="dicts")["SIMD Extensions"]
    _has_avx2 = {"AVX2", "X86_V3"} & {*_simd.get("baseline", ()), *_simd.get("found", ())}
    quantize_kernel = importlib.import_module(
        f"tfqueues.array_ops._kernels.quantize{'_avx2' if _has_avx2 else ''}"
    )

FLOAT32 = np.dtype(np.float32)
QUANTIZED_LIMITS = {
    np.dtype(integer_type): (int(np.iinfo(integer_type).min), int(np.iinfo(integer_type).max))
    for integer_type in (np.int8, np.uint8, np.int16, np.uint16, np.int32)
}
_QUANTIZED_DTYPES = {
    prefix + dtype.name: dtype for dtype in QUANTIZED_LIMITS for prefix in ("", "q")
}


def as_quantized_dtype(declared: Any, op_name: str) -> DType:
    """Return the integer dtype for `declared`. TensorFlow's `quint8` maps to uint8, and so on."""
    name = getattr(declared, "name", declared) if not isinstance(declared, np.dtype) else declared
    dtype = _QUANTIZED_DTYPES.get(name) if isinstance(name, str) else as_dtype(declared)
    if dtype is None or dtype not in QUANTIZED_LIMITS:
        raise TypeError(f"{op_name}: expected 8-bit or 16-bit integers or int32, got {declared}.")
    return dtype


def as_bit_count(value: Any, min_bits: int, max_bits: int, op_name: str) -> int:
    bits = 8 if value is None else as_int(value, op_name, "num_bits")
    if not min_bits <= bits <= max_bits:
        raise InvalidArgumentError(
            f"{op_name}: expected num_bits in [{min_bits}, {max_bits}], got {bits}."
        )
    return bits


def get_channel_layout(array: Array, axis: Any, op_name: str) -> tuple[tuple[int, ...], int]:
    """Return the required shape of a range, and the number of consecutive elements per channel."""
    if axis is None:
        return (), 1
    channel_axis = as_axis(axis, array.ndim, op_name)
    return (array.shape[channel_axis],), math.prod(array.shape[channel_axis + 1 :])


def as_ranges(
    low: Any, high: Any, shape: tuple[int, ...], op_name: str, dtype: DType = FLOAT32
) -> Array:
    """Return a new array with one validated `(min, max)` row for each channel."""
    ranges = allocate_empty((shape[0] if shape else 1, 2), dtype)
    for column, bound in enumerate((low, high)):
        if shape or not isinstance(bound, float | np.float32) or abs(float(bound)) > 1e38:
            parameter_name = ("the minimum", "the maximum")[column]
            bound = convert_operand(bound, dtype, op_name, parameter_name)
            check_shape(bound, shape, op_name, parameter_name)
        ranges[:, column] = bound
    channel = find_invalid_range(ranges)
    if channel >= 0:
        raise InvalidArgumentError(
            f"{op_name}: a range must be finite, with min <= max, got {ranges[channel].tolist()}."
        )
    return ranges
