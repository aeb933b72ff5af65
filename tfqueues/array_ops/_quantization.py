"""Ops that convert between floats and quantized integers over a range."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from tfqueues._specs.conversion import Array, is_tensor
from tfqueues._specs.dtypes import DType, as_dtype
from tfqueues.array_ops._kernels import quantization_params
from tfqueues.array_ops._kernels.quantize import (
    HALF_AWAY_FROM_ZERO,
    HALF_TO_EVEN,
    HALF_UP,
    NO_ROUNDING,
)
from tfqueues.array_ops._kernels.runtime import allocate_empty
from tfqueues.array_ops._kernels.strided import as_contiguous, copy_array
from tfqueues.array_ops._operands import as_axis, as_tensor, convert_operand
from tfqueues.array_ops._quantization_ranges import (
    FLOAT32,
    QUANTIZED_LIMITS,
    as_bit_count,
    as_quantized_dtype,
    as_ranges,
    get_channel_layout,
    quantize_kernel,
)
from tfqueues.array_ops._validation import check_choice, check_floats, check_rank
from tfqueues.errors import InvalidArgumentError

_PARAMS_FUNCTIONS = {
    "MIN_COMBINED": quantization_params.compute_min_combined_params,
    "MIN_FIRST": quantization_params.compute_min_first_params,
    "SCALED": quantization_params.compute_scaled_params,
}
_ROUNDINGS = {"HALF_AWAY_FROM_ZERO": HALF_AWAY_FROM_ZERO, "HALF_TO_EVEN": HALF_TO_EVEN}
_ROUND_TRIP_ROUNDINGS = {"HALF_TO_EVEN": HALF_TO_EVEN, "HALF_UP": HALF_UP}


def quantize(
    input: Any,
    min_range: Any,
    max_range: Any,
    T: Any,
    mode: str = "MIN_COMBINED",
    round_mode: str = "HALF_AWAY_FROM_ZERO",
    *,
    narrow_range: bool = False,
    axis: SupportsIndex | None = None,
    ensure_minimum_range: float = 0.01,
) -> tuple[Array, Array, Array]:
    """Quantize floats to integers.

    Args:
        input: The values, which are converted to float32.
        min_range: The lower bound of the range: a scalar, or with `axis` one value per channel.
        max_range: The upper bound of the range, with the shape of `min_range`.
        T: The dtype of the result: int8, uint8, int16, uint16 or int32, or TensorFlow's quantized
            equivalent, such as "quint8".
        mode: TensorFlow's mapping of the range to integers: "MIN_COMBINED", "MIN_FIRST" or
            "SCALED".
        round_mode: "HALF_AWAY_FROM_ZERO", or in "SCALED" mode also "HALF_TO_EVEN".
        narrow_range: Whether "SCALED" mode omits the lowest integer of `T`.
        axis: The axis whose entries (channels) each have their own range, or None for one range.
        ensure_minimum_range: The minimum width of a range, as a fraction of the larger of 1 and the
            magnitude of its bounds.

    Returns:
        A tuple `(output, output_min, output_max)` of the integers, and the float32 bounds of the
        range that they represent, which is adjusted to include 0.

    Raises:
        InvalidArgumentError: A range is reversed, not finite or of the wrong shape, `axis` is out
            of range, or `mode` or `round_mode` is invalid.
        TypeError: `T` is not a supported dtype.
    """
    op_name = "quantize"
    mode = check_choice(mode, _PARAMS_FUNCTIONS, op_name, "mode", "MIN_COMBINED")
    round_mode = check_choice(round_mode, _ROUNDINGS, op_name, "round_mode", "HALF_AWAY_FROM_ZERO")
    if round_mode == "HALF_TO_EVEN" and mode != "SCALED":
        raise InvalidArgumentError(
            f"{op_name}: round_mode='HALF_TO_EVEN' requires mode='SCALED', got {mode!r}."
        )
    dtype = as_quantized_dtype(T, op_name)
    values = as_contiguous(convert_operand(input, FLOAT32, op_name, "input"))
    shape, inner_size = get_channel_layout(values, axis, op_name)
    ranges = as_ranges(min_range, max_range, shape, op_name)
    quantization_params.widen_ranges(ranges, ensure_minimum_range)
    params = _compute_params(ranges, dtype, mode, narrow_range, inverse=False)
    result = quantize_kernel.quantize_values(
        values, params, inner_size, _ROUNDINGS[round_mode], dtype
    )
    return result, ranges[:, 0].reshape(shape).copy(), ranges[:, 1].reshape(shape).copy()


def dequantize(
    input: Any,
    min_range: Any,
    max_range: Any,
    mode: str = "MIN_COMBINED",
    *,
    axis: SupportsIndex | None = None,
    narrow_range: bool = False,
    dtype: Any = FLOAT32,
) -> Array:
    """Convert quantized integers to the floats that they represent.

    Args:
        input: An array of dtype int8, uint8, int16, uint16 or int32.
        min_range: The `output_min` that `quantize` returned.
        max_range: The `output_max` that `quantize` returned.
        mode: "MIN_COMBINED", "MIN_FIRST" or "SCALED", as passed to `quantize`.
        axis: The axis whose entries (channels) each have their own range, or None for one range.
        narrow_range: Whether "SCALED" mode omits the lowest integer of the dtype.
        dtype: The float dtype of the result. The computation is in float32.

    Returns:
        An array of `dtype`, with the shape of `input`.

    Raises:
        InvalidArgumentError: A range is reversed, not finite or of the wrong shape, `axis` is out
            of range, or `mode` is unknown.
        TypeError: `input` is not an array of a supported dtype, or `dtype` is not a float.
    """
    op_name = "dequantize"
    mode = check_choice(mode, _PARAMS_FUNCTIONS, op_name, "mode", "MIN_COMBINED")
    quantized = _as_quantized_array(input, op_name, "input")
    shape, inner_size = get_channel_layout(quantized, axis, op_name)
    ranges = as_ranges(min_range, max_range, shape, op_name)
    params = _compute_params(ranges, quantized.dtype, mode, narrow_range, inverse=True)
    result = quantize_kernel.quantize_values(quantized, params, inner_size, NO_ROUNDING, FLOAT32)
    if dtype is not FLOAT32 and dtype is not None:
        result = convert_operand(result, as_dtype(dtype), op_name, "the result")
        check_floats(result, op_name)
    return result


def quantize_and_dequantize(
    input: Any,
    input_min: Any = None,
    input_max: Any = None,
    signed_input: bool | None = True,
    num_bits: SupportsIndex = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    *,
    narrow_range: bool = False,
    axis: SupportsIndex | None = None,
) -> Array:
    """Round floats to the values that a quantization to `num_bits` can represent.

    Args:
        input: An array of floats.
        input_min: The lower bound of the range: a scalar, or with `axis` one value per channel. It
            is ignored unless `range_given` is true.
        input_max: The upper bound of the range, with the shape of `input_min`.
        signed_input: Whether the quantized integers are signed.
        num_bits: The bit width: from 2 to 61 if signed, and from 1 to 62 if unsigned.
        range_given: Whether to clip to `input_min` and `input_max`. If false, the range is the
            minimum and maximum of `input`.
        round_mode: "HALF_TO_EVEN" or "HALF_UP".
        narrow_range: Whether to omit the lowest signed integer, which makes the levels symmetric.
        axis: The axis whose entries (channels) each have their own range, or None for one range.

    Returns:
        An array with the shape and dtype of `input`.

    Raises:
        InvalidArgumentError: A range is reversed, not finite or of the wrong shape, `num_bits` or
            `axis` is out of range, or `round_mode` is unknown.
        TypeError: The dtype of `input` is not a float.
    """
    op_name = "quantize_and_dequantize"
    round_mode = check_choice(
        round_mode, _ROUND_TRIP_ROUNDINGS, op_name, "round_mode", "HALF_TO_EVEN"
    )
    signed_input = signed_input is None or signed_input
    array = as_tensor(input, op_name, "input")
    check_floats(array, op_name)
    bits = as_bit_count(num_bits, 2 if signed_input else 1, 61 if signed_input else 62, op_name)
    quantized_min = bool(narrow_range) - (1 << bits - 1) if signed_input else 0
    quantized_max = (1 << bits - bool(signed_input)) - 1
    values = as_contiguous(array.astype(FLOAT32 if array.itemsize <= 4 else np.float64, copy=False))
    shape, inner_size = get_channel_layout(values, axis, op_name)
    if not values.size:
        return copy_array(array)
    if not range_given:
        input_min, input_max = _compute_min_max(values, shape, inner_size)
    ranges = as_ranges(input_min, input_max, shape, op_name, values.dtype)
    params = quantization_params.compute_round_trip_params(
        ranges, quantized_min, quantized_max, range_given
    )
    result = quantize_kernel.quantize_values(
        values, params, inner_size, _ROUND_TRIP_ROUNDINGS[round_mode], values.dtype
    )
    return result.astype(array.dtype, copy=False)


def quantized_concat(
    concat_dim: SupportsIndex,
    values: Sequence[Any],
    input_mins: Sequence[Any],
    input_maxes: Sequence[Any],
) -> tuple[Array, Array, Array]:
    """Concatenate arrays that were quantized in "MIN_FIRST" mode over different ranges.

    Args:
        concat_dim: The axis to concatenate along.
        values: The quantized arrays, which have one dtype.
        input_mins: The lower bound of the range of each array.
        input_maxes: The upper bound of the range of each array.

    Returns:
        A tuple `(output, output_min, output_max)` of the concatenation, requantized to one range
        that includes 0 and every input range, and the bounds of that range. The range is symmetric
        if the dtype is signed.

    Raises:
        InvalidArgumentError: The lists are empty or differ in length, a range is reversed or not
            finite, `concat_dim` is out of range, or the shapes do not match.
        TypeError: The dtypes of `values` differ or are unsupported.
    """
    op_name = "quantized_concat"
    if not 0 < len(values) == len(input_mins) == len(input_maxes):
        raise InvalidArgumentError(
            f"{op_name}: values, input_mins and input_maxes must be non-empty and of the same "
            f"length, got {len(values)}, {len(input_mins)} and {len(input_maxes)}."
        )
    parts = [_as_quantized_array(part, op_name, "values") for part in values]
    dtype = parts[0].dtype
    if any(part.dtype != dtype for part in parts):
        raise TypeError(
            f"{op_name}: values must have one dtype, got {[part.dtype.name for part in parts]}."
        )
    axis = as_axis(concat_dim, parts[0].ndim, op_name, "concat_dim")
    ranges = [
        as_ranges(*bounds, (), op_name) for bounds in zip(input_mins, input_maxes, strict=True)
    ]
    bounds = [part_range.tolist()[0] for part_range in ranges]
    low, high = min(0.0, *map(min, bounds)), max(0.0, *map(max, bounds))
    if dtype.kind == "i":
        low, high = min(low, -high), max(high, -low)
    common_range = np.array([[low, high]], FLOAT32)
    for index, part_range in enumerate(ranges):
        if bounds[index] != [low, high]:
            params = quantization_params.compute_requantization_params(
                part_range, common_range, *QUANTIZED_LIMITS[dtype]
            )
            parts[index] = quantize_kernel.quantize_values(
                parts[index], params, 1, HALF_AWAY_FROM_ZERO, dtype
            )
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts if part.ndim > axis)
    try:
        result = np.concatenate(parts, axis, out=allocate_empty(tuple(shape), dtype))
    except ValueError as error:
        raise InvalidArgumentError(f"{op_name}: {error}.") from None
    return result, common_range[0, 0, ...], common_range[0, 1, ...]


def quantized_instance_norm(
    x: Any,
    x_min: Any,
    x_max: Any,
    output_range_given: bool = False,
    given_y_min: float = 0.0,
    given_y_max: float = 0.0,
    variance_epsilon: float = 1e-5,
    min_separation: float = 1e-3,
) -> tuple[Array, Array, Array]:
    """Normalize each channel of each quantized image to mean 0 and variance 1.

    Args:
        x: Images of shape `[batch, height, width, depth]`, quantized in "MIN_FIRST" mode.
        x_min: The lower bound of the range of `x`.
        x_max: The upper bound of the range of `x`.
        output_range_given: Whether the output range is `given_y_min` to `given_y_max`. If false, it
            is the minimum and maximum of the normalized values.
        given_y_min: The lower bound of the output range, if `output_range_given` is true.
        given_y_max: The upper bound of the output range, if `output_range_given` is true.
        variance_epsilon: A constant that is added to the variance, to avoid division by 0.
        min_separation: The minimum width of the output range.

    Returns:
        A tuple `(y, y_min, y_max)` of the normalized images, quantized to the dtype of `x`, and the
        bounds of their range.

    Raises:
        InvalidArgumentError: `x` is empty or its rank is not 4, its range is empty, or a range is
            reversed or not finite.
        TypeError: `x` is not an array of a supported dtype.
    """
    op_name = "quantized_instance_norm"
    quantized = _as_quantized_array(x, op_name, "x")
    check_rank(quantized, 4, 4, op_name, "x")
    ranges = as_ranges(x_min, x_max, (), op_name)
    if not quantized.size or ranges[0, 0] == ranges[0, 1]:
        raise InvalidArgumentError(
            f"{op_name}: x and its range must not be empty, "
            f"got the shape {list(quantized.shape)} and the range {ranges[0].tolist()}."
        )
    batch, height, width, depth = quantized.shape
    planes = copy_array(quantized.transpose(0, 3, 1, 2)).reshape(-1, height * width)
    planes = dequantize(planes, x_min, x_max, "MIN_FIRST")
    planes -= np.add.reduce(planes, 1, keepdims=True) / (height * width)
    variances = np.vecdot(planes, planes) / (height * width)
    planes /= np.sqrt(variances + variance_epsilon)[:, None]
    low, high = (
        (given_y_min, given_y_max) if output_range_given else _compute_min_max(planes, (), 1)
    )
    ranges = as_ranges(low, high, (), op_name)
    ranges[0, 1] = max(ranges[0, 1], ranges[0, 0] + min_separation)
    params = quantization_params.compute_min_first_params(
        ranges, *QUANTIZED_LIMITS[quantized.dtype], False
    )
    result = quantize_kernel.quantize_values(
        planes, params, 1, HALF_AWAY_FROM_ZERO, quantized.dtype
    )
    result = result.reshape(batch, depth, height, width)
    return copy_array(result.transpose(0, 2, 3, 1)), ranges[0, 0, ...], ranges[0, 1, ...]


def _as_quantized_array(value: Any, op_name: str, parameter_name: str) -> Array:
    quantized = as_tensor(value, op_name, parameter_name)
    if quantized.dtype not in QUANTIZED_LIMITS or not is_tensor(value):
        raise TypeError(
            f"{op_name}: {parameter_name} must be an array of 8-bit or 16-bit integers or int32, "
            "because the dtype determines the number of quantization levels."
        )
    return as_contiguous(quantized)


def _compute_params(
    ranges: Array, dtype: DType, mode: str, narrow_range: bool, *, inverse: bool
) -> Array:
    quantized_min, quantized_max = QUANTIZED_LIMITS[dtype]
    return _PARAMS_FUNCTIONS[mode](
        ranges, quantized_min + bool(narrow_range and mode == "SCALED"), quantized_max, inverse
    )


def _compute_min_max(values: Array, shape: tuple[int, ...], inner_size: int) -> tuple[Any, Any]:
    if not shape:
        return np.minimum.reduce(values, None), np.maximum.reduce(values, None)
    rows = copy_array(values.reshape(-1, *shape, inner_size).swapaxes(0, 1))
    return np.minimum.reduce(rows, (1, 2)), np.maximum.reduce(rows, (1, 2))
