"""Fake quantization, which rounds floats to quantization levels, and its gradients."""

from typing import Any, SupportsIndex

from tfqueues._specs.conversion import Array
from tfqueues.array_ops._kernels.quantization_params import compute_fake_quant_params
from tfqueues.array_ops._kernels.quantize import HALF_UP
from tfqueues.array_ops._kernels.strided import as_contiguous
from tfqueues.array_ops._operands import convert_operand
from tfqueues.array_ops._quantization_ranges import (
    FLOAT32,
    as_bit_count,
    as_ranges,
    quantize_kernel,
)
from tfqueues.array_ops._validation import check_rank, check_shape
from tfqueues.errors import InvalidArgumentError


def fake_quant_with_min_max_args(
    inputs: Any,
    min: float = -6.0,
    max: float = 6.0,
    num_bits: SupportsIndex = 8,
    narrow_range: bool = False,
) -> Array:
    """Simulate quantization: clip to a range, and round to its quantization levels.

    The range is first shifted so that 0 is one of the levels.

    Args:
        inputs: The values, which are converted to float32.
        min: The lower bound of the range.
        max: The upper bound of the range, greater than `min`.
        num_bits: The bit width of the quantization, from 2 to 16.
        narrow_range: Whether to omit the lowest quantization level.

    Returns:
        The rounded values, as a float32 array with the shape of `inputs`.

    Raises:
        InvalidArgumentError: A range is empty, reversed, not finite or of the wrong shape, or
            `num_bits` is out of range.
    """
    return _FakeQuantizer("args", inputs, min, max, num_bits, narrow_range).quantize()


def fake_quant_with_min_max_vars(
    inputs: Any, min: Any, max: Any, num_bits: SupportsIndex = 8, narrow_range: bool = False
) -> Array:
    """Simulate quantization like `fake_quant_with_min_max_args`, with a trainable range.

    A range from 0 to 0 is uninitialized, and produces zeros.

    Args:
        inputs: The values, which are converted to float32.
        min: The lower bound of the range, a scalar.
        max: The upper bound of the range, a scalar. It is greater than `min`, unless both are 0.
        num_bits: The bit width of the quantization, from 2 to 16.
        narrow_range: Whether to omit the lowest quantization level.

    Returns:
        The rounded values, as a float32 array with the shape of `inputs`.

    Raises:
        InvalidArgumentError: A range is empty, reversed, not finite or of the wrong shape, or
            `num_bits` is out of range.
    """
    return _FakeQuantizer("vars", inputs, min, max, num_bits, narrow_range).quantize()


def fake_quant_with_min_max_vars_per_channel(
    inputs: Any, min: Any, max: Any, num_bits: SupportsIndex = 8, narrow_range: bool = False
) -> Array:
    """Simulate quantization like `fake_quant_with_min_max_vars`, with a range per channel.

    Args:
        inputs: The values, which are converted to float32. The last axis holds the channels.
        min: The lower bound for each channel, a vector of length `inputs.shape[-1]`.
        max: The upper bound for each channel. It is greater than `min`, unless both are 0.
        num_bits: The bit width of the quantization, from 2 to 16.
        narrow_range: Whether to omit the lowest quantization level.

    Returns:
        The rounded values, as a float32 array with the shape of `inputs`.

    Raises:
        InvalidArgumentError: A range is empty, reversed, not finite or of the wrong shape, or
            `num_bits` is out of range.
    """
    return _FakeQuantizer("vars_per_channel", inputs, min, max, num_bits, narrow_range).quantize()


def fake_quant_with_min_max_args_gradient(
    gradients: Any,
    inputs: Any,
    min: float = -6.0,
    max: float = 6.0,
    num_bits: SupportsIndex = 8,
    narrow_range: bool = False,
) -> Array:
    """Compute the gradients of `fake_quant_with_min_max_args`.

    Args:
        gradients: The gradients of the op's result, with the shape of `inputs`.
        inputs: The values that were passed to the op.
        min: The lower bound of the range.
        max: The upper bound of the range, greater than `min`.
        num_bits: The bit width of the quantization, from 2 to 16.
        narrow_range: Whether to omit the lowest quantization level.

    Returns:
        A float32 copy of `gradients`, with zeros where the inputs were clipped.

    Raises:
        InvalidArgumentError: A range is empty, reversed, not finite or of the wrong shape,
            `num_bits` is out of range, or `gradients` and `inputs` differ in shape.
    """
    quantizer = _FakeQuantizer("args", inputs, min, max, num_bits, narrow_range)
    return quantizer.compute_gradients(gradients)[0]


def fake_quant_with_min_max_vars_gradient(
    gradients: Any,
    inputs: Any,
    min: Any,
    max: Any,
    num_bits: SupportsIndex = 8,
    narrow_range: bool = False,
) -> tuple[Array, Array, Array]:
    """Compute the gradients of `fake_quant_with_min_max_vars`.

    Args:
        gradients: The gradients of the op's result, with the shape of `inputs`.
        inputs: The values that were passed to the op.
        min: The lower bound of the range, a scalar.
        max: The upper bound of the range, a scalar. It is greater than `min`, unless both are 0.
        num_bits: The bit width of the quantization, from 2 to 16.
        narrow_range: Whether to omit the lowest quantization level.

    Returns:
        The float32 gradients of `inputs`, `min` and `max`. The gradient of a clipped input is added
        to that of the bound which clipped it.

    Raises:
        InvalidArgumentError: A range is empty, reversed, not finite or of the wrong shape,
            `num_bits` is out of range, or `gradients` and `inputs` differ in shape.
    """
    quantizer = _FakeQuantizer("vars", inputs, min, max, num_bits, narrow_range)
    return quantizer.compute_gradients(gradients)


def fake_quant_with_min_max_vars_per_channel_gradient(
    gradients: Any,
    inputs: Any,
    min: Any,
    max: Any,
    num_bits: SupportsIndex = 8,
    narrow_range: bool = False,
) -> tuple[Array, Array, Array]:
    """Compute the gradients of `fake_quant_with_min_max_vars_per_channel`.

    Args:
        gradients: The gradients of the op's result, with the shape of `inputs`.
        inputs: The values that were passed to the op.
        min: The lower bound for each channel, a vector of length `inputs.shape[-1]`.
        max: The upper bound for each channel. It is greater than `min`, unless both are 0.
        num_bits: The bit width of the quantization, from 2 to 16.
        narrow_range: Whether to omit the lowest quantization level.

    Returns:
        The float32 gradients of `inputs`, `min` and `max`. The gradient of a clipped input is added
        to that of the bound which clipped it.

    Raises:
        InvalidArgumentError: A range is empty, reversed, not finite or of the wrong shape,
            `num_bits` is out of range, or `gradients` and `inputs` differ in shape.
    """
    quantizer = _FakeQuantizer("vars_per_channel", inputs, min, max, num_bits, narrow_range)
    return quantizer.compute_gradients(gradients)


class _FakeQuantizer:
    """The validated inputs of one call, and the quantization parameters of their ranges."""

    def __init__(
        self, variant: str, inputs: Any, low: Any, high: Any, num_bits: Any, narrow_range: bool
    ) -> None:
        self.op_name = op_name = "fake_quant_with_min_max_" + variant
        self.inputs = as_contiguous(convert_operand(inputs, FLOAT32, op_name, "inputs"))
        self.range_shape: tuple[int, ...] = ()
        if variant == "vars_per_channel":
            check_rank(self.inputs, 1, None, op_name, "inputs")
            self.range_shape = self.inputs.shape[-1:]
        elif variant == "args":
            low, high = -6.0 if low is None else low, 6.0 if high is None else high
        ranges = as_ranges(low, high, self.range_shape, op_name)
        quantized_max = (1 << as_bit_count(num_bits, 2, 16, op_name)) - 1
        params = compute_fake_quant_params(
            ranges, bool(narrow_range), quantized_max, variant != "args"
        )
        if params is None:
            raise InvalidArgumentError(
                f"{op_name}: min must be less than max, got min={low} and max={high}."
            )
        self.params = params

    def quantize(self) -> Array:
        return quantize_kernel.quantize_values(self.inputs, self.params, 1, HALF_UP, FLOAT32)

    def compute_gradients(self, gradients: Any) -> tuple[Array, Array, Array]:
        gradient_array = as_contiguous(
            convert_operand(gradients, FLOAT32, self.op_name, "gradients")
        )
        check_shape(gradient_array, self.inputs.shape, self.op_name, "gradients")
        input_gradients, clipped_sums = quantize_kernel.split_gradients(
            gradient_array, self.inputs, self.params
        )
        range_gradients = clipped_sums.reshape((2, *self.range_shape))
        return input_gradients, range_gradients[0, ...], range_gradients[1, ...]
