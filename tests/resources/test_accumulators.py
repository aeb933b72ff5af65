"""Dense and sparse accumulators."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import tracemalloc
import weakref
from collections import OrderedDict, namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.callers import Interrupted, ThreadCaller, run_concurrently
from support.scripts import run_in_forked_process
from support.waiting import count_waiters, wait_until

import tfqueues as tfq
from tfqueues import ConditionalAccumulator, SparseConditionalAccumulator
from tfqueues._specs.component import Component
from tfqueues._specs.structure import Node
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    OutOfRangeError,
    ProducerError,
)

FLOAT_DTYPES = ["float16", "bfloat16", "float32", "float64"]


class ScalarAdapter:
    """Adapts a dense or sparse accumulator to a sum of scalars."""

    def __init__(self, accumulator_class):
        self.is_sparse = accumulator_class is SparseConditionalAccumulator
        self.accumulator = accumulator_class("float64", reduction_type="SUM")

    def apply(self, value, **options):
        return self.accumulator.apply_grad(
            *([[7], [value]] if self.is_sparse else [value]), **options
        )

    def to_scalar(self, result):
        return result.values[0] if self.is_sparse else result

    def take(self, count):
        return self.to_scalar(self.accumulator.take_grad(count, timeout=0))


@pytest.fixture(
    params=[ConditionalAccumulator, SparseConditionalAccumulator], ids=["dense", "sparse"]
)
def adapter(request):
    return ScalarAdapter(request.param)


def test_take_reduces_all_gradients_and_increments_step():
    accumulator = ConditionalAccumulator("float32", (2,))
    grads = [1, 2], (3.0, 4.0), np.array([5.0, 9.0])
    assert [accumulator.apply_grad(grad) for grad in grads] == [True] * 3
    mean = accumulator.take_grad(2)
    assert (mean.tolist(), mean.dtype) == ([3, 5], np.float32)
    assert (accumulator.num_accumulated(), accumulator.global_step) == (0, 1)


def test_stale_gradients_are_dropped_and_counted(adapter):
    adapter.accumulator.set_global_step(3)
    was_added = [adapter.apply(1, local_step=step) for step in (2, 2.9, -1, 3, np.int64(9), None)]
    assert was_added == [False] * 3 + [True] * 3
    adapter.accumulator.set_global_step(-1)
    assert adapter.apply(1, local_step=-1)
    assert adapter.take(1) == 4
    statistics = adapter.accumulator.statistics()
    assert (statistics.accumulated, statistics.applied, statistics.dropped, statistics.takes) == (
        0,
        4,
        3,
        1,
    )


def test_invalid_arguments_change_nothing(adapter):
    adapter.apply(1)
    for error, call in [
        (InvalidArgumentError, lambda: adapter.take(0)),
        (TypeError, lambda: adapter.take(1.0)),
        (TypeError, lambda: adapter.apply("1")),
        (TypeError, lambda: adapter.apply(1, local_step="0")),
        (InvalidArgumentError, lambda: adapter.apply(1, local_step=float("nan"))),
        (InvalidArgumentError, lambda: adapter.apply(1, timeout=-1)),
        (InvalidArgumentError, lambda: adapter.accumulator.set_global_step(2**70)),
        (TypeError, lambda: pickle.dumps(adapter.accumulator)),
    ]:
        with pytest.raises(error):
            call()
    assert (adapter.take(1), adapter.accumulator.global_step) == (1, 1)


@pytest.mark.parametrize(
    "accumulator_class", [ConditionalAccumulator, SparseConditionalAccumulator]
)
def test_constructor_validates_dtype_and_reduction_type(accumulator_class):
    for dtype, error in ("int32", ValueError), ("complex64", ValueError), (bool, TypeError):
        with pytest.raises(error, match="float32"):
            accumulator_class(dtype)
    with pytest.raises(TypeError):
        accumulator_class("string")
    with pytest.raises(ValueError, match="reduction_type"):
        accumulator_class("float32", reduction_type="mean")
    accumulator = accumulator_class("float32", [None, 2], name="g")
    assert (accumulator.name, accumulator.dtype) == ("g", np.float32)
    assert (
        repr(accumulator)
        == f"<{accumulator_class.__name__} 'g', MEAN of float32[None, 2], 0 at step 0, open>"
    )


def test_state_is_shared_only_through_shared_name(caller):
    first, second = ConditionalAccumulator("float32"), ConditionalAccumulator("float32")
    first.apply_grad(1)
    assert second.num_accumulated() == 0
    with tfq.container("accumulators"):
        first, second = (ConditionalAccumulator("float32", shared_name="g") for _ in range(2))
        with pytest.raises(InvalidArgumentError, match="reduction_type"):
            ConditionalAccumulator("float32", shared_name="g", reduction_type="SUM")
    first.apply_grad(1)
    assert second.num_accumulated() == 1
    pending_take = caller.block(second, "take_grad", 2)
    tfq.reset_container("accumulators")
    with pytest.raises(OutOfRangeError):
        pending_take.result()


def test_first_gradient_fixes_unknown_dimensions_until_take():
    accumulator = ConditionalAccumulator("float32", [None], name="g")
    accumulator.apply_grad([1, 2])
    with pytest.raises(InvalidArgumentError, match=r"'g'.*\[2\].*\[1\]"):
        accumulator.apply_grad([1])
    assert not accumulator.apply_grad([1], local_step=-1)
    with pytest.raises(InvalidArgumentError):
        accumulator.apply_grad([[1]], local_step=-1)
    assert accumulator.take_grad(1).tolist() == [1, 2]
    accumulator.apply_grad([3])
    assert accumulator.take_grad(1).tolist() == [3]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_are_summed_in_float32(dtype):
    accumulator = ConditionalAccumulator(dtype)
    for _ in range(3000):
        accumulator.apply_grad(49152)
    mean = accumulator.take_grad(1)
    assert (type(mean), mean) == (dtype, 49152)
    all_values = np.arange(2**16, dtype=np.uint16).view(dtype)
    for grads in [all_values], [np.zeros_like(all_values), all_values]:
        accumulator = ConditionalAccumulator(dtype, reduction_type="SUM")
        for grad in grads:
            accumulator.apply_grad(grad)
        assert_array_equal(accumulator.take_grad(1).astype("f4"), all_values.astype("f4"))


@pytest.mark.parametrize("size", [0, 3, 100_000])
@pytest.mark.parametrize("reduction_type", ["MEAN", "SUM"])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_inputs_and_results_do_not_alias_the_sum(dtype, reduction_type, size):
    accumulator = ConditionalAccumulator(dtype, reduction_type=reduction_type)
    results = []
    for value in range(1, 5):
        grad = np.full((size, 4), value, dtype)
        accumulator.apply_grad(grad[:, :2].copy())
        accumulator.apply_grad(grad[:, ::2])
        grad[...] = 0
        results.append(accumulator.take_grad(2))
    for value, result in enumerate(results, 1):
        expected = np.full((size, 2), value * (2 if reduction_type == "SUM" else 1), dtype)
        assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@run_in_forked_process
def test_large_addition_allocates_no_temporary(dtype):
    accumulator, grad = ConditionalAccumulator(dtype), np.ones(1 << 20, dtype)
    accumulator.apply_grad(grad)
    tracemalloc.start()
    accumulator.apply_grad(grad)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000


def test_overflow_does_not_interrupt_addition():
    grad = [np.full(99, 3e38, "f4"), np.ones(99)]
    accumulator = ConditionalAccumulator.like(grad, reduction_type="SUM")
    with np.errstate(all="raise"):
        accumulator.apply_grad(grad)
        accumulator.apply_grad(grad)
        assert (grad[1] + grad[1] == 2).all()  # No floating-point error flag remains set.
    np.testing.assert_equal(accumulator.take_grad(2), [np.full(99, np.inf), np.full(99, 2)])


def test_nested_gradient_is_applied_atomically():
    Layer = namedtuple("Layer", "w b")

    def make_gradient(value, size=2):
        return {
            "layers": [Layer(np.full((2, 3), value, "f4"), np.full(size, value, "f2"))],
            "t": value,
        }

    accumulator = ConditionalAccumulator.like(make_gradient(0.0))
    assert accumulator.dtype == [np.float32, np.float16, np.float64]
    accumulator.apply_grad(make_gradient(1.0))
    for invalid_gradient in make_gradient(9.0, size=3), {"layers": make_gradient(9.0)["layers"]}:
        with pytest.raises(InvalidArgumentError):
            accumulator.apply_grad(invalid_gradient)
    accumulator.apply_grad(make_gradient(2.0))
    mean = accumulator.take_grad(2)
    assert type(mean["layers"][0]) is Layer
    np.testing.assert_equal(mean, make_gradient(1.5))
    with pytest.raises(InvalidArgumentError, match="'steps'"):
        ConditionalAccumulator.like({"steps": 3})


def test_torch_model_gradients_are_averaged():
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(3, 2)
    accumulator = ConditionalAccumulator.like(dict(model.named_parameters()))
    for value in 1.0, 3.0:
        model.zero_grad()
        model(torch.full((3,), value)).sum().backward()
        accumulator.apply_grad({name: weight.grad for name, weight in model.named_parameters()})
    np.testing.assert_equal(
        accumulator.take_grad(2), {"weight": np.full((2, 3), 2), "bias": np.ones(2)}
    )


def wrap_in_dict(value):
    return OrderedDict(value=value)


def patch_pack(patch, hook):
    """Run `hook` while a take builds a result with the structure of `wrap_in_dict`."""
    original_pack = Node.pack
    patch.setattr(Node, "pack", lambda *arguments: (hook(), original_pack(*arguments))[1])


def test_take_that_fails_while_building_result_keeps_sum(monkeypatch):
    accumulator = ConditionalAccumulator.like(wrap_in_dict(np.zeros(1)))
    accumulator.apply_grad(wrap_in_dict([1]))
    accumulator.apply_grad(wrap_in_dict([2]))
    with monkeypatch.context() as patch:
        patch_pack(patch, lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            accumulator.take_grad(2)
    accumulator.apply_grad(wrap_in_dict([6]), timeout=0)
    assert (accumulator.take_grad(3, timeout=0)["value"], accumulator.global_step) == (3, 1)


def test_reentrant_call_during_take_raises(monkeypatch):
    def call_reentrantly():
        assert not accumulator.apply_grad(wrap_in_dict([2]), local_step=-1)
        with pytest.raises(RuntimeError, match="signal handler"):
            accumulator.apply_grad(wrap_in_dict([2]), timeout=1)
        with pytest.raises(RuntimeError, match="signal handler"):
            accumulator.take_grad(1, timeout=1)

    accumulator = ConditionalAccumulator.like(wrap_in_dict(np.zeros(1)))
    accumulator.apply_grad(wrap_in_dict([1]))
    patch_pack(monkeypatch, call_reentrantly)
    assert (accumulator.take_grad(1)["value"], accumulator.global_step) == (1, 1)


def test_reentrant_take_during_addition_raises(monkeypatch):
    accumulator = ConditionalAccumulator("float32")
    accumulator.apply_grad([1])
    monkeypatch.setattr(Component, "format_error", lambda *_: accumulator.take_grad(1, timeout=0))
    with pytest.raises(RuntimeError, match="signal handler"):
        accumulator.apply_grad([1, 2])
    assert accumulator.take_grad(1, timeout=0) == [1]


@pytest.mark.parametrize("should_close", [False, True])
def test_apply_waits_while_take_holds_sum(caller, monkeypatch, should_close):
    accumulator = ConditionalAccumulator.like(wrap_in_dict(np.zeros(1)))
    accumulator.apply_grad(wrap_in_dict([1]))
    has_entered, may_proceed = threading.Event(), threading.Event()
    patch_pack(monkeypatch, lambda: (has_entered.set(), may_proceed.wait(20)))
    pending_take = ThreadCaller().start(accumulator, "take_grad", 1)
    assert has_entered.wait(20)
    cancelled, stale, current = (
        caller.block(accumulator, "apply_grad", wrap_in_dict([value]), step)
        for value, step in ((2, 1), (3, 0), (4, 1))
    )
    with pytest.raises(DeadlineExceededError):
        caller.call(accumulator, "apply_grad", wrap_in_dict([5]), timeout=0.01)
    cancelled.cancel()
    with pytest.raises(Interrupted):
        cancelled.result()
    if should_close:
        accumulator.close()
        for pending in stale, current:
            with pytest.raises(CancelledError):
                pending.result()
    may_proceed.set()
    assert pending_take.result()["value"] == 1
    if not should_close:
        assert (stale.result(), current.result(), accumulator.take_grad(1)["value"]) == (
            False,
            True,
            4,
        )


def test_takes_complete_in_arrival_order(caller, adapter):
    first, second = (caller.block(adapter.accumulator, "take_grad", count) for count in (2, 1))
    adapter.apply(1)
    adapter.apply(2)
    assert adapter.to_scalar(first.result()) == 3
    adapter.apply(4)
    assert adapter.to_scalar(second.result()) == 4


def test_timed_out_or_cancelled_take_changes_nothing(caller, adapter):
    first, second = (caller.block(adapter.accumulator, "take_grad", count) for count in (2, 1))
    adapter.apply(1)
    with pytest.raises(DeadlineExceededError, match=r"2 gradients \(1 accumulated"):
        caller.call(adapter.accumulator, "take_grad", 2, timeout=0.01)
    first.cancel()
    with pytest.raises(Interrupted):
        first.result()
    assert (adapter.to_scalar(second.result()), adapter.accumulator.global_step) == (1, 1)


def test_close_wakes_takes_and_keeps_partial_sum(caller, adapter):
    adapter.apply(1)
    adapter.apply(2)
    pending_take = caller.block(adapter.accumulator, "take_grad", 3)
    caller.call(adapter.accumulator, "close")
    with pytest.raises(OutOfRangeError, match="2 of the 3"):
        pending_take.result()
    with pytest.raises(CancelledError):
        adapter.apply(4)
    assert adapter.take(1) == 3
    with pytest.raises(OutOfRangeError):
        adapter.take(1)


def test_failure_raises_producer_error(caller, adapter):
    adapter.apply(1)
    pending_take = caller.block(adapter.accumulator, "take_grad", 2)
    with pytest.raises(KeyError), adapter.accumulator:
        raise KeyError
    with pytest.raises(ProducerError) as caught:
        pending_take.result()
    assert (type(caught.value.__cause__), adapter.take(1)) == (KeyError, 1)


def test_sigint_interrupts_take(adapter):
    def send_sigint():
        wait_until(lambda: count_waiters(adapter.accumulator))
        os.kill(os.getpid(), signal.SIGINT)

    adapter.apply(1)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=send_sigint).start()
        with pytest.raises(KeyboardInterrupt):
            adapter.accumulator.take_grad(2)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert (count_waiters(adapter.accumulator), adapter.take(1)) == (0, 1)


def test_unreferenced_accumulator_is_freed_without_gc(adapter):
    adapter.apply(1)
    gc.disable()
    try:
        store_reference = weakref.ref(adapter.accumulator._store)
        del adapter.accumulator
        assert store_reference() is None
    finally:
        gc.enable()


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_each_gradient_is_taken_exactly_once_and_atomically(is_sparse, size):
    ones, indices = np.ones(size), np.arange(size)
    if is_sparse:
        accumulator = SparseConditionalAccumulator("float64", reduction_type="SUM")
    else:
        accumulator = ConditionalAccumulator.like([ones, ones], reduction_type="SUM")

    def apply_gradients():
        total = 0
        for value in range(1, 2000 if size == 4 else 60):
            grad = (indices, value * ones) if is_sparse else ([value * ones] * 2,)
            total += value * accumulator.apply_grad(
                *grad, local_step=accumulator.global_step - (value % 7 == 0)
            )
        return total

    def produce():
        with accumulator:
            return sum(run_concurrently(*[apply_gradients] * 4))

    def consume(count):
        total = 0
        while True:
            try:
                result = accumulator.take_grad(count)
            except OutOfRangeError:
                return total
            values = np.asarray(result.values if is_sparse else result)
            value = values.flat[0]
            assert (values == value).all()
            total += value

    applied_total, *taken_totals = run_concurrently(produce, lambda: consume(1), lambda: consume(3))
    assert applied_total == sum(taken_totals) > 0
    statistics = accumulator.statistics()
    assert statistics.applied + statistics.dropped == 4 * (1999 if size == 4 else 59)


def test_sparse_mean_divides_each_row_by_its_gradient_count():
    accumulator = SparseConditionalAccumulator("float32", [9])
    accumulator.apply_grad([0, 2], [1, 2])
    accumulator.apply_grad([2, 5], [4, 0], [9])
    accumulator.apply_indexed_slices_grad(tfq.IndexedSlices([6], [5]))
    accumulator.apply_grad([], [])
    result = accumulator.take_indexed_slices_grad(4)
    assert_array_equal(result.indices, np.array([0, 2, 5]), strict=True)
    assert_array_equal(result.values, np.array([1, 3, 3], "f4"), strict=True)
    assert_array_equal(result.dense_shape, np.array([9]), strict=True)


def test_sparse_values_are_converted():
    accumulator = SparseConditionalAccumulator("float32")
    accumulator.apply_grad(np.array([1], "u1"), [[1, 2]])
    accumulator.apply_grad(np.array([1], "i4"), np.array([[3.0, 4.0]]))
    np.testing.assert_equal(tuple(accumulator.take_grad(2)), ([1], [[2, 3]], [-1, 2]))


def test_indices_are_sorted_and_duplicates_count_once():
    accumulator = SparseConditionalAccumulator("float32")
    accumulator.apply_grad([2, 0, 2], [1, 2, 3])
    accumulator.apply_grad([0, 2], [4, 6])
    with pytest.raises(InvalidArgumentError, match="got -1"):
        accumulator.apply_grad([0, -1], [1, 1])
    with pytest.raises(TypeError):
        accumulator.apply_grad([1.0], [1])
    np.testing.assert_equal(accumulator.take_grad(2)[:2], ([0, 2], [3, 5]))


@pytest.mark.parametrize(
    "invalid_arguments",
    [
        ([[0]], np.ones((1, 2, 3))),
        (0, np.ones((1, 2, 3))),
        ([0], 1.0),
        ([0, 1], np.ones((1, 2, 3))),
        ([0, 4], np.ones((2, 2, 3))),
        ([0], np.ones((1, 3, 3))),
        ([0], np.ones((1, 2))),
        ([0], np.ones((1, 2, 4))),
        ([0], np.ones((1, 2, 3, 1))),
        ([0], np.ones((1, 2, 3)), [5, 2, 3]),
        ([0], np.ones((1, 2, 3)), [4, 2]),
    ],
)
def test_invalid_sparse_gradient_changes_nothing(invalid_arguments):
    accumulator = SparseConditionalAccumulator("float32", [4, 2, None], name="g")
    accumulator.apply_grad([0], np.ones((1, 2, 3)))
    with pytest.raises(InvalidArgumentError, match="'g'"):
        accumulator.apply_grad(*invalid_arguments)
    assert accumulator.num_accumulated() == 1
    np.testing.assert_equal(tuple(accumulator.take_grad(1)), ([0], np.ones((1, 2, 3)), [4, 2, 3]))


def test_empty_gradient_with_oversized_shape_is_rejected():
    accumulator = SparseConditionalAccumulator("float16")
    with pytest.raises(InvalidArgumentError, match="1 TiB"):
        accumulator.apply_grad([], np.empty((0, 2**61), "f2"))
    accumulator.apply_grad([1], [2])
    assert accumulator.take_grad(1).values == [2]


@pytest.mark.parametrize("spacing", [1, 1 << 12, 1 << 48])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_sparse_sums_of_any_size_match_numpy(dtype, spacing):
    rng = np.random.default_rng(0)
    accumulator = SparseConditionalAccumulator(dtype)
    for sizes, width in ((3, 9000, 40, 30_000), 3), ((5,), 17), ((0,), 2), ((900,) * 30, 0):
        total, gradient_counts = np.zeros((20_000, width), "f8" if dtype == "float64" else "f4"), 0
        for size in sizes:
            rows, values = rng.integers(0, 20_000, size), rng.integers(0, 9, (size, width))
            accumulator.apply_grad(rows * spacing, values)
            np.add.at(total, rows, values)
            gradient_counts = gradient_counts + np.isin(np.arange(20_000), rows).astype(total.dtype)
        result, [rows] = accumulator.take_grad(1), gradient_counts.nonzero()
        assert_array_equal(result.indices, rows * spacing)
        expected = (total[rows] / gradient_counts[rows, None]).astype(dtype)
        assert_array_equal(result.values, expected, strict=True)


def test_synchronous_sgd_example_matches_single_worker():
    example_path = Path(__file__).parents[2] / "docs/examples/synchronous_sgd.py"
    result = subprocess.run(
        [sys.executable, example_path], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 0, result.stderr
    assert "match a single worker's" in result.stdout
