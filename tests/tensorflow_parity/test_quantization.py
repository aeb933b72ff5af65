"""Quantization matches TensorFlow, within the tolerances that docs/array-ops.md states."""

import numpy as np
import pytest
from support.random_operands import make_generators
from support.tensorflow_results import as_numpy, assert_same_arrays

from tfqueues import array_ops as ops

tf = pytest.importorskip("tensorflow")
raw_ops = tf.raw_ops
QUANTIZED_DTYPES = [tf.quint8, tf.qint8, tf.quint16, tf.qint16, tf.qint32]
MODES = ["MIN_COMBINED", "MIN_FIRST", "SCALED"]
TOLERANCES = {"rtol": 1e-5, "atol": 1e-5}


def draw_operands(generator, by_channel, dtype="float32"):
    """Return `(values, low, high, axis)`. Some of the values are rounding ties."""
    shape = generator.shape(1, 3, empty=False)
    shape[generator.draw_int(0, len(shape) - 1)] *= generator.choice([1, 1, 30, 111])
    axis = generator.draw_int(0, len(shape) - 1) if by_channel else None
    if by_channel:
        shape[axis] += 1  # TensorFlow treats a single channel as axis=None.
    values = generator.draw_floats(shape, dtype)
    range_shape = [] if axis is None else [shape[axis]]
    low = np.asarray(generator.rng.uniform(-8, 2, range_shape), dtype)
    high = np.asarray(low + generator.rng.uniform(0.5, 12, range_shape), dtype)
    if not generator.draw_int(0, 3):
        values[...], low[...], high[...] = np.round(values * 32) / 32, -8, 127 / 16
    return values, low, high, axis


def as_quantized_tensor(levels, dtype):
    return tf.bitcast(levels, dtype)


def assert_within_one_level(actual, expected, level=1.0, max_fraction=0.002):
    """Allow a few differences of one level: a value close to a tie may round either way."""
    assert_same_arrays(actual, expected, rtol=1e-5, atol=1.001 * level)
    is_different = abs(actual.astype("f8") - as_numpy(expected)) > level / 2
    assert is_different.sum() <= 1 + max_fraction * is_different.size


@pytest.mark.parametrize("mode", MODES)
def test_quantize_and_its_inverse(mode):
    for generator in make_generators(100):
        values, low, high, axis = draw_operands(
            generator, mode != "MIN_FIRST" and generator.draw_bool()
        )
        dtype = generator.choice(QUANTIZED_DTYPES)
        options = {"mode": mode, "axis": axis, "narrow_range": generator.draw_bool()}
        rounding = (
            "HALF_TO_EVEN" if mode == "SCALED" and generator.draw_bool() else "HALF_AWAY_FROM_ZERO"
        )
        expected = tf.quantization.quantize(
            values, low, high, dtype, round_mode=rounding, **options
        )
        levels, *bounds = ops.quantize(values, low, high, dtype, round_mode=rounding, **options)
        assert_same_arrays(bounds, list(expected[1:]), **TOLERANCES)
        if dtype == tf.qint32:
            # At the top of the range TensorFlow overflows, and float32 has only 24 bits.
            is_in_range = abs(levels.astype("f8")) < 2**31 - 1024
            assert_same_arrays(levels[is_in_range], as_numpy(expected[0])[is_in_range], atol=512)
        else:
            # Where a narrow range has no level above its lowest, TensorFlow goes below that.
            min_level = levels.min() if mode == "SCALED" and options["narrow_range"] else None
            assert_within_one_level(levels, as_numpy(expected[0]).clip(min_level))
        expected = tf.quantization.dequantize(
            as_quantized_tensor(levels, dtype), *bounds, **options
        )
        assert_same_arrays(
            ops.dequantize(generator.randomize_layout(levels), *bounds, **options),
            expected,
            **TOLERANCES,
        )


def test_quantize_and_dequantize():
    for generator in make_generators(150):
        values, low, high, axis = draw_operands(
            generator, generator.draw_bool(), generator.choice(["f4", "f8"])
        )
        options = {
            "signed_input": generator.draw_bool(),
            "num_bits": generator.draw_int(2, 12),
            "range_given": generator.draw_bool(),
            "round_mode": generator.choice(["HALF_TO_EVEN", "HALF_UP"]),
            "narrow_range": generator.draw_bool(),
        }
        op = raw_ops.QuantizeAndDequantizeV2
        if axis is not None and options["range_given"]:  # V2 rejects every range here.
            op = raw_ops.QuantizeAndDequantizeV3
            del options["round_mode"]
        expected = op(
            input=values,
            input_min=low,
            input_max=high,
            axis=-1 if axis is None else axis,
            **options,
        )
        axis = axis if axis is None else generator.randomize_axis_sign(axis, values.ndim)
        result = ops.quantize_and_dequantize(values, low, high, axis=axis, **options)
        # Unsigned levels cannot represent a negative range, where TensorFlow (nearly) overflows.
        assert_same_arrays(result, np.where(np.abs(expected) < 1e30, expected, 0), **TOLERANCES)


@pytest.mark.parametrize("variant", ["args", "vars", "vars_per_channel"])
def test_fake_quantization(variant):
    name = f"fake_quant_with_min_max_{variant}"
    for generator in make_generators(100):
        values, low, high, axis = draw_operands(generator, variant == "vars_per_channel")
        if variant == "args":
            low, high = float(low), float(high)
        elif not generator.draw_int(0, 5):
            low.flat[0] = high.flat[0] = 0
        values = np.moveaxis(values, axis or 0, -1)
        arguments = values, low, high, generator.draw_int(2, 16), generator.draw_bool()
        expected = getattr(tf.quantization, name)(*arguments)
        result, expected = getattr(ops, name)(*arguments), expected.numpy()
        if variant == "vars":  # TensorFlow's own variants disagree on ties.
            is_tie = np.isclose(values, (result + expected) / 2, 1e-6, 1e-6)
            expected = np.where(is_tie, result, expected)
        assert_same_arrays(result, expected, **TOLERANCES)
        gradients = generator.array(values.shape, "float32")
        expected = getattr(tf.quantization, f"{name}_gradient")(gradients, *arguments)
        assert_same_arrays(getattr(ops, f"{name}_gradient")(gradients, *arguments), expected)


def test_quantized_concat():
    for generator in make_generators():
        shape, count = generator.shape(1, 3, empty=False), generator.draw_int(2, 4)
        axis = generator.draw_int(0, len(shape) - 1)
        parts = [
            generator.randomize_layout(generator.rng.integers(0, 256, shape, "u1"))
            for _ in range(count)
        ]
        lows = [generator.choice([-3.0, generator.rng.uniform(-3, 1)]) for _ in parts]
        highs = [generator.choice([5.0, generator.rng.uniform(2, 5)]) for _ in parts]
        tensors = [as_quantized_tensor(part, tf.quint8) for part in parts]
        expected = tf.quantization.quantized_concat(axis, tensors, lows, highs)
        levels, *bounds = ops.quantized_concat(
            generator.randomize_axis_sign(axis, len(shape)), parts, lows, highs
        )
        assert_same_arrays(bounds, list(expected[1:]))
        assert_within_one_level(levels, expected[0])


def test_quantized_instance_norm():
    for generator in make_generators():
        x = generator.randomize_layout(
            generator.rng.integers(0, 256, generator.shape(4, empty=False), "u1")
        )
        options = {"x_min": generator.rng.uniform(-3, 0), "x_max": generator.rng.uniform(1, 5)}
        options |= {
            "output_range_given": generator.draw_bool(),
            "given_y_min": -1.5,
            "given_y_max": 2.0,
        }
        expected = raw_ops.QuantizedInstanceNorm(x=as_quantized_tensor(x, tf.quint8), **options)
        levels, *bounds = ops.quantized_instance_norm(x, **options)
        assert_same_arrays(bounds, list(expected[1:]), rtol=1e-4, atol=1e-4)
        assert_same_arrays(levels, expected[0], atol=1)
