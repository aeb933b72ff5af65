"""The parameters that each quantization mode derives from a range, for `quantize_values`.

A channel's parameters are a row of the seven numbers in

    (round((clip(x, low, high) - shift) * scale + bias) + offset) * step

`ranges` is a contiguous array with a `(min, max)` row for each channel, and is float32 unless
stated otherwise. `quantized_min` and `quantized_max` bound the integers. The rounding of a tie
depends on the last bit of the parameters, so each is computed in TensorFlow's precision.
"""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.libc.float import DBL_MAX, FLT_MAX
from cython.cimports.libc.math import INFINITY, fabsf, floorf, isfinite, roundf
from cython.cimports.tfqueues.array_ops._kernels.runtime import allocate_empty

cnp.import_array()

Real = cython.fused_type(cython.float, cython.double)
FloatRange = cython.struct(low=cython.float, high=cython.float)
QuantizationParams = cython.struct(
    low=cython.float,
    high=cython.float,
    shift=cython.float,
    scale=cython.float,
    bias=cython.float,
    offset=cython.float,
    step=cython.float,
)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_range(ranges: cnp.ndarray, channel: cython.Py_ssize_t) -> cython.pointer[FloatRange]:
    return cython.cast(cython.pointer[FloatRange], cnp.PyArray_DATA(ranges)) + channel


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_params(
    params: cnp.ndarray, channel: cython.Py_ssize_t
) -> cython.pointer[QuantizationParams]:
    return cython.cast(cython.pointer[QuantizationParams], cnp.PyArray_DATA(params)) + channel


@cython.cfunc
def _allocate_params(ranges: cnp.ndarray) -> cnp.ndarray:
    return allocate_empty((len(ranges), 7), ranges.descr)


def find_invalid_range(ranges: cnp.ndarray) -> int:
    """Return the first channel whose range is reversed or not finite, or -1. Accepts float64."""
    floats = cython.cast(cython.p_float, cnp.PyArray_DATA(ranges))
    doubles = cython.cast(cython.p_double, cnp.PyArray_DATA(ranges))
    is_float64: cython.bint = cnp.PyArray_ITEMSIZE(ranges) == 8
    for channel in range(len(ranges)):
        low: cython.double = doubles[2 * channel] if is_float64 else floats[2 * channel]
        high: cython.double = doubles[2 * channel + 1] if is_float64 else floats[2 * channel + 1]
        if not (isfinite(low) and isfinite(high) and low <= high):
            return channel
    return -1


def widen_ranges(ranges: cnp.ndarray, min_fraction: cython.float) -> None:
    """Extend each range to include 0, and to a width of `min_fraction * max(magnitude, 1)`."""
    for channel in range(len(ranges)):
        bounds: FloatRange = _get_range(ranges, channel)[0]
        magnitude: cython.float = max(fabsf(bounds.low), fabsf(bounds.high), 1)
        low: cython.float = min(bounds.low, 0)
        _get_range(ranges, channel)[0] = FloatRange(
            low, max(bounds.high, low + magnitude * min_fraction, 0)
        )


def compute_min_combined_params(
    ranges: cnp.ndarray,
    quantized_min: cython.double,
    quantized_max: cython.double,
    inverse: cython.bint,
) -> cnp.ndarray:
    params: cnp.ndarray = _allocate_params(ranges)
    for channel in range(len(ranges)):
        bounds: FloatRange = _get_range(ranges, channel)[0]
        width: cython.float = bounds.high - bounds.low
        if inverse:
            step: cython.float = width / cython.cast(cython.float, quantized_max - quantized_min)
            entry: QuantizationParams = QuantizationParams(
                -INFINITY, INFINITY, quantized_min, step, bounds.low, 0, 1
            )
        else:
            entry = QuantizationParams(
                bounds.low,
                bounds.high,
                bounds.low,
                (quantized_max - quantized_min) / width,
                quantized_min,
                0,
                1,
            )
        _get_params(params, channel)[0] = entry
    return params


def compute_min_first_params(
    ranges: cnp.ndarray,
    quantized_min: cython.double,
    quantized_max: cython.double,
    inverse: cython.bint,
) -> cnp.ndarray:
    params: cnp.ndarray = _allocate_params(ranges)
    for channel in range(len(ranges)):
        bounds: FloatRange = _get_range(ranges, channel)[0]
        width: cython.float = bounds.high - bounds.low
        if inverse:
            step: cython.float = width / (quantized_max - quantized_min)
            start: cython.float = roundf(bounds.low / step) * step if width else bounds.low
            start -= cython.cast(cython.float, quantized_min) * step
            entry: QuantizationParams = QuantizationParams(
                -INFINITY, INFINITY, 0, step, start, 0, 1
            )
        else:
            scale: cython.float = (quantized_max - quantized_min) / width if width else 0
            entry = QuantizationParams(
                -FLT_MAX, FLT_MAX, 0, scale, 0, quantized_min - roundf(bounds.low * scale), 1
            )
        _get_params(params, channel)[0] = entry
    return params


def compute_requantization_params(
    ranges: cnp.ndarray,
    target_ranges: cnp.ndarray,
    quantized_min: cython.double,
    quantized_max: cython.double,
) -> cnp.ndarray:
    """Return the parameters that map MIN_FIRST integers from `ranges` to `target_ranges`."""
    params: cnp.ndarray = compute_min_first_params(
        target_ranges, quantized_min, quantized_max, False
    )
    inverse_params: cnp.ndarray = compute_min_first_params(
        ranges, quantized_min, quantized_max, True
    )
    for channel in range(len(ranges)):
        entry: cython.pointer[QuantizationParams] = _get_params(params, channel)
        entry.bias = _get_params(inverse_params, channel).bias * entry.scale
        entry.scale *= _get_params(inverse_params, channel).scale
    return params


def compute_scaled_params(
    ranges: cnp.ndarray,
    quantized_min: cython.float,
    quantized_max: cython.float,
    inverse: cython.bint,
) -> cnp.ndarray:
    """Return the SCALED parameters. Unless `inverse`, update `ranges` to what the integers span."""
    params: cnp.ndarray = _allocate_params(ranges)
    for channel in range(len(ranges)):
        bounds: FloatRange = _get_range(ranges, channel)[0]
        if inverse:
            step: cython.float = bounds.high / quantized_max
            if quantized_min:
                step = max(step, bounds.low / quantized_min)
            entry: QuantizationParams = QuantizationParams(-INFINITY, INFINITY, 0, step, 0, 0, 1)
        else:
            scale: cython.float = (
                quantized_min / bounds.low if quantized_min * bounds.low > 0 else FLT_MAX
            )
            scale = min(scale, quantized_max / bounds.high if bounds.high > 0 else FLT_MAX)
            entry = QuantizationParams(
                quantized_min / scale, quantized_max / scale, 0, scale, 0, 0, 1
            )
            _get_range(ranges, channel)[0] = FloatRange(entry.low, entry.high)
        _get_params(params, channel)[0] = entry
    return params


def compute_fake_quant_params(
    ranges: cnp.ndarray,
    quantized_min: cython.float,
    quantized_max: cython.float,
    may_be_unset: cython.bint,
) -> object:
    """Return fake quantization parameters, with each range shifted so that 0 is a level.

    The result is None if a range is empty. If `may_be_unset`, a range from 0 to 0 gets a step of 0.
    """
    params: cnp.ndarray = _allocate_params(ranges)
    half: cython.float = 0.5
    for channel in range(len(ranges)):
        bounds: FloatRange = _get_range(ranges, channel)[0]
        entry: QuantizationParams = QuantizationParams(0, 0, 0, 0, 0, 0, 0)
        if bounds.low < bounds.high:
            entry.step = (bounds.high - bounds.low) / (quantized_max - quantized_min)
            entry.scale = (quantized_max - quantized_min) / (bounds.high - bounds.low)
            zero_point: cython.float = roundf(
                min(
                    max(quantized_min - bounds.low / entry.step, quantized_min),
                    quantized_max,
                )
            )
            entry.low = entry.shift = (quantized_min - zero_point) * entry.step
            entry.high = (quantized_max - zero_point) * entry.step
            entry.bias = -floorf(half - entry.low * entry.scale)
        elif bounds.low or not may_be_unset:
            return None
        _get_params(params, channel)[0] = entry
    return params


def compute_round_trip_params(
    ranges: cnp.ndarray,
    quantized_min: cython.double,
    quantized_max: cython.double,
    clips: cython.bint,
) -> cnp.ndarray:
    """Return parameters with the largest scale that fits each range. Accepts float64."""
    params: cnp.ndarray = _allocate_params(ranges)
    is_float64: cython.bint = cnp.PyArray_ITEMSIZE(ranges) == 8
    for channel in range(len(ranges)):
        bounds: cython.p_void = cnp.PyArray_GETPTR1(ranges, channel)
        entry: cython.p_void = cnp.PyArray_GETPTR1(params, channel)
        if is_float64:
            _fill_round_trip_params(
                cython.cast(cython.p_double, bounds),
                entry,
                quantized_min,
                quantized_max,
                clips,
            )
        else:
            _fill_round_trip_params(
                cython.cast(cython.p_float, bounds),
                entry,
                quantized_min,
                quantized_max,
                clips,
            )
    return params


@cython.cfunc
@cython.exceptval(check=False)
def _fill_round_trip_params(
    bounds: cython.pointer[Real],
    row: cython.p_void,
    quantized_min: cython.double,
    quantized_max: cython.double,
    clips: cython.bint,
) -> cython.void:
    min_level: Real = quantized_min
    max_level: Real = quantized_max
    max_float: Real = FLT_MAX if cython.sizeof(max_level) == 4 else DBL_MAX
    low_scale: Real = min_level / bounds[0] if min_level * bounds[0] > 0 else max_float
    high_scale: Real = max_level / bounds[1] if max_level * bounds[1] > 0 else max_float
    entry = cython.cast(cython.typeof(bounds), row)
    if low_scale < high_scale:
        step: Real = bounds[0] / min_level
        entry[0], entry[1], entry[3] = (
            bounds[0],
            max_level * step,
            low_scale,
        )
    else:
        step = bounds[1] / max_level
        entry[0], entry[1], entry[3] = (
            min_level * step,
            bounds[1],
            high_scale,
        )
    if not clips:
        entry[0], entry[1] = -INFINITY, INFINITY
    if entry[3] == max_float:  # 0 is the only level on the range's side of 0.
        entry[3] = step = 0
    entry[2], entry[4], entry[5], entry[6] = 0, 0, 0, step
