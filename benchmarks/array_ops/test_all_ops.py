"""Every array op against TensorFlow's eager raw op, whose operands are already tensors."""

import statistics
import time
from functools import partial

import numpy as np
import pytest

from benchmarks.array_ops.cases import CALLS, Operands
from tfqueues import array_ops

tf = pytest.importorskip("tensorflow")

MEAN_TARGET, MIN_TARGET = 2, 0.8
ROUNDS = 5
ROUND_SECONDS = 0.004
# A call that takes longer than SLOW_SECONDS is timed for only three rounds.
SLOW_SECONDS = 0.1


def as_operand(op, name, value):
    input_arguments = {argument.name: argument for argument in op.input_arg}
    if name not in input_arguments:
        return tf.as_dtype(value) if name in ("T", "type") else value
    if name == "ref":
        return tf.Variable(value)
    if input_arguments[name].number_attr:
        return list(map(as_tensor, value))
    return as_tensor(value)


def as_tensor(value):
    # A copy has the alignment and the pages of TensorFlow's own tensors.
    tensor = tf.raw_ops.DeepCopy(x=tf.constant(value))
    return tf.bitcast(tensor, tf.quint8) if tensor.dtype == tf.uint8 else tensor


def make_implementations(name, operands):
    op_name, arguments, renamed, extra = CALLS[name](operands)
    op = tf.Graph().op_def_for_type(op_name)
    raw_arguments = {renamed.get(key, key): value for key, value in arguments.items()} | extra
    raw_operands = {key: as_operand(op, key, value) for key, value in raw_arguments.items() if key}
    if "ref" in raw_operands:
        raw_operands["ref"] = raw_operands["ref"].handle
    return partial(getattr(array_ops, name), **arguments), partial(
        getattr(tf.raw_ops, op_name), **raw_operands
    )


def time_call(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def measure_median_seconds(calls):
    """Time `calls` alternately, so that a temporary slowdown affects all of them."""
    cold_times = [time_call(call, 1) for call in calls]
    warm_times = [
        cold_seconds if cold_seconds > SLOW_SECONDS else time_call(call, 2)
        for call, cold_seconds in zip(calls, cold_times, strict=True)
    ]
    rounds = [
        [
            time_call(call, int(ROUND_SECONDS / warm_seconds) + 1)
            for call, warm_seconds in zip(calls, warm_times, strict=True)
        ]
        for _ in range(3 if max(warm_times) > SLOW_SECONDS else ROUNDS)
    ]
    return np.median(rounds, axis=0)


def test_every_op_has_a_case():
    assert sorted(CALLS) == array_ops.__all__


@pytest.mark.timeout(300)
@pytest.mark.parametrize("size", ["one example", "10 M elements"])
def test_every_op(add_remark, size):
    operands, ratios = Operands(large=size != "one example"), {}
    add_remark(f"\n| Op, on {size} | tfqueues, µs | TensorFlow, µs | Ratio |\n|---|--:|--:|--:|")
    for name in CALLS:
        tfqueues_seconds, tensorflow_seconds = measure_median_seconds(
            make_implementations(name, operands)
        )
        ratios[name] = tensorflow_seconds / tfqueues_seconds
        times = f"{tfqueues_seconds * 1e6:,.1f} | {tensorflow_seconds * 1e6:,.1f}"
        add_remark(f"| `{name}` | {times} | {ratios[name]:.2f} |")
    slowest = min(ratios, key=ratios.get)
    for label, ratio, target in (
        ("geometric mean", statistics.geometric_mean(ratios.values()), MEAN_TARGET),
        (f"lowest, `{slowest}`", ratios[slowest], MIN_TARGET),
    ):
        add_remark(
            f"| {label} | | | {ratio:.2f}, target {target}{'' if ratio >= target else ', MISSED'} |"
        )
