"""`ReplayBuffer`."""

import gc
import pickle
import random
import signal
import threading
import tracemalloc
import weakref
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.callers import Interrupted, run_concurrently
from support.waiting import count_waiters, wait_until

import tfqueues as tfq
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    OutOfRangeError,
    ProducerError,
)

parametrize_prioritized = pytest.mark.parametrize("prioritized", [False, True])
parametrize_width = pytest.mark.parametrize("width", [3, 40_000])


def make_int_buffer(capacity, **options):
    return tfq.ReplayBuffer(capacity, "int64", [()], **options)


def make_proportional_buffer(capacity):
    """Return a prioritized buffer whose sampling weights equal its priorities."""
    return make_int_buffer(capacity, prioritized=True, alpha=1, epsilon=0, seed=0)


def measure_frequencies(buffer, count):
    return np.bincount(buffer.sample(count, min_size=1).elements) / count


def test_uniform_sampling_covers_newest_elements_and_removes_none():
    buffer = make_int_buffer(5, seed=0)
    assert [buffer.add(value) for value in range(3)] == [0, 1, 2]
    assert buffer.add_many(np.arange(3, 8)).tolist() == [3, 4, 5, 6, 7]
    assert_allclose(measure_frequencies(buffer, 100_000), [0] * 3 + [0.2] * 5, rtol=0.03)
    assert buffer.sample(2).weights.tolist() == [1, 1]
    statistics = buffer.statistics()
    assert (statistics.nbytes, statistics.added, statistics.evicted, statistics.sampled) == (
        40,
        8,
        3,
        100_002,
    )


def test_probabilities_and_weights_follow_alpha_and_beta():
    buffer = make_int_buffer(3, prioritized=True, alpha=0.5, epsilon=1, seed=0)
    buffer.add_many(np.array([0, 1, 2]), [0, 3, 24])
    assert_allclose(measure_frequencies(buffer, 100_000), [1 / 8, 2 / 8, 5 / 8], rtol=0.03)
    elements, _, weights = buffer.sample(50, beta=0.5)
    assert_allclose(weights, np.array([1, 2, 5])[elements] ** -0.5, rtol=1e-6)


@pytest.mark.parametrize("capacity", range(1, 10))
def test_prioritized_buffer_matches_reference_model(capacity):
    rng = random.Random(capacity)
    for _ in range(15):
        methods = rng.choices(["add", "add_many", "default", "update"], k=rng.randrange(13))
        operations = [
            (method, rng.choices(range(1, 10), k=rng.randrange(13))) for method in methods
        ]
        check_prioritized_operations(capacity, operations)


def check_prioritized_operations(capacity, operations):
    buffer, model, max_priority = make_proportional_buffer(capacity), [], 1
    for method, values in operations:
        keys = list(range(len(model), len(model) + len(values)))
        if method == "update":
            keys = list(range(len(model)))[::-2][: len(values)]
            stored_updates = {
                key: value
                for key, value in zip(keys, values, strict=False)
                if key >= len(model) - capacity
            }
            assert buffer.update_priorities(keys, values[: len(keys)]) == len(stored_updates)
            model = [stored_updates.get(key, value) for key, value in enumerate(model)]
        elif method == "add":
            assert list(map(buffer.add, keys, values)) == keys
            model += values
        else:
            buffer.add_many(np.array(keys, int), None if method == "default" else values)
            model += [max_priority] * len(keys) if method == "default" else values
        max_priority = max([max_priority, *model])
        if model:
            elements, keys, weights = buffer.sample(2000, min_size=1, beta=1)
            assert_array_equal(elements, keys)
            assert set(keys.tolist()) == set(range(len(model))[-capacity:])
            assert_allclose(weights, min(model[-capacity:]) / np.array(model)[keys], rtol=1e-6)


def test_importance_weights_match_cpprb():
    cpprb = pytest.importorskip("cpprb")
    buffer = make_int_buffer(8, prioritized=True, epsilon=1e-4, seed=0)
    peer = cpprb.PrioritizedReplayBuffer(8, {"key": {"dtype": int}})
    priorities = np.random.default_rng(0).uniform(0.5, 2, 12)
    buffer.add_many(np.arange(8), priorities[:8])
    peer.add(key=np.arange(8), priorities=priorities[:8])
    for replay_buffer in buffer, peer:
        replay_buffer.update_priorities(np.arange(4), priorities[8:])
    expected, sample = peer.sample(1000, beta=0.7), buffer.sample(100, beta=0.7)
    _, first_rows = np.unique(expected["key"], return_index=True)
    assert_allclose(sample.weights, expected["weights"][first_rows][sample.keys], rtol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_padded_samples_and_lengths_match_reference_model(seed):
    rng, model = np.random.default_rng(seed), []
    capacity, shapes = [1, 5, 20][seed % 3], [(), (None,), (600,), (3,)]
    buffer = tfq.ReplayBuffer(capacity, ["uint8", "int64", "float32", "float64"], shapes, seed=seed)
    for _ in range(10):
        count, length = rng.integers(1, 8), rng.integers(6)
        batch = [rng.integers(1, 9, (count, *shape)) for shape in [(), (length,), *shapes[2:]]]
        # Each row of the large component is strided.
        batch[2] = np.asfortranarray(batch[2], "float32") if seed % 2 else batch[2]
        buffer.add_many(batch)
        model += zip(*batch, strict=True)
        (elements, keys, _), lengths = buffer.sample(4, min_size=1, return_lengths=True)
        expected = [[model[key][index] for key in keys] for index in range(4)]
        assert lengths[1].tolist() == list(map(len, expected[1]))
        expected[1] = [[*row, *[0] * (max(lengths[1]) - len(row))] for row in expected[1]]
        assert all(map(np.array_equal, elements, expected))
        assert buffer.statistics().nbytes == sum(
            1 + row[1].nbytes + 2400 + 24 for row in model[-capacity:]
        )


@parametrize_prioritized
def test_seed_makes_sampling_deterministic(prioritized):
    def sample_keys(seed):
        buffer = make_int_buffer(100, prioritized=prioritized, seed=seed)
        buffer.add_many(np.arange(100))
        return buffer.sample(30).keys.tolist()

    assert sample_keys(1) == sample_keys(1) != sample_keys(2)
    assert sample_keys(None) != sample_keys(None)


@parametrize_width
def test_inputs_and_samples_do_not_alias_buffer(width):
    value = np.ones(width, np.float32)
    buffer = tfq.ReplayBuffer.like(value, 1)
    buffer.add(value)
    value[:] = 2
    buffer.sample(1).elements[:] = 3
    assert (buffer.sample(1).elements == 1).all()


def test_nested_elements_support_strings_and_padding():
    example = {"state": {"tokens": np.array([1, 2])}, "task": "sum"}
    buffer = tfq.ReplayBuffer.like(example, 2, pad_axes=[0], seed=0)
    buffer.add(example)
    buffer.add_many({"state": {"tokens": [[7]]}, "task": ["copy"]})
    elements, keys, _ = buffer.sample(20)
    assert_array_equal(elements["state"]["tokens"], np.array([[1, 2], [7, 0]])[keys])
    assert elements["task"].tolist() == [["sum", "copy"][key] for key in keys]
    sample, lengths = buffer.sample(20, return_lengths=True)
    assert_array_equal(lengths["state"]["tokens"], np.array([2, 1])[sample.keys])
    assert lengths["task"] is None
    assert buffer.sample(0).keys.shape == (0,)


def test_evicted_object_is_released():
    buffer, stored_object = tfq.ReplayBuffer(1, object), threading.Event()
    reference = weakref.ref(stored_object)
    buffer.add(stored_object)
    assert buffer.sample(3).elements[2] is stored_object
    del stored_object
    buffer.add(None)
    assert reference() is None


def test_cycle_through_stored_object_is_collected():
    buffer, stored_object = tfq.ReplayBuffer(2, object), threading.Event()
    stored_object.buffer, reference = buffer, weakref.ref(stored_object)
    list(map(buffer.add, [None, None, stored_object]))
    del buffer, stored_object
    gc.collect()
    assert reference() is None


@parametrize_prioritized
@pytest.mark.parametrize(("capacity", "added_count"), [(10**12, 1000), (1000, 2000)])
def test_memory_is_proportional_to_stored_elements(prioritized, capacity, added_count):
    value = np.ones(100_000, np.uint8)
    tracemalloc.start()
    buffer = tfq.ReplayBuffer.like(value, capacity, prioritized=prioritized)
    for _ in range(added_count):
        buffer.add(value)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.3 * buffer.statistics().nbytes == 1.3e8


INVALID_CALLS = [
    ("add", np.ones(3, int)),
    ("add", 1, -1.0),
    ("add", 1, 0),
    ("add", 1, np.nan),
    ("add", 1, np.inf),
    ("add_many", np.array([1, 2]), [1]),
    ("add_many", np.array([1, 2]), [1, 1e200]),
    ("update_priorities", [0, 2], [5, 5]),
    ("update_priorities", [0, -1], [5, 5]),
    ("update_priorities", [0, 1], [5, -1]),
    ("update_priorities", [0, 1], [[5], [5]]),
    ("sample", -1),
]


@pytest.mark.parametrize("call", INVALID_CALLS, ids=str)
def test_rejected_call_changes_nothing(call):
    buffer, control_buffer = make_proportional_buffer(2), make_proportional_buffer(2)
    for replay_buffer in buffer, control_buffer:
        replay_buffer.add_many(np.array([0, 1]), [1, 2])
    with pytest.raises(InvalidArgumentError):
        getattr(buffer, call[0])(*call[1:])
    assert_array_equal(buffer.sample(50), control_buffer.sample(50))


@pytest.mark.parametrize(
    "call",
    [
        lambda: make_int_buffer(0),
        lambda: make_int_buffer(1, alpha=1),
        lambda: make_int_buffer(1, prioritized=True, alpha=-1),
        lambda: tfq.ReplayBuffer(1, "int64"),
        lambda: make_int_buffer(1).add(1, 1.0),
        lambda: make_int_buffer(1).update_priorities([], []),
        lambda: make_int_buffer(1).sample(1, beta=1),
        lambda: make_int_buffer(1).sample(1, min_size=2),
        lambda: make_proportional_buffer(1).sample(1, beta=2),
    ],
)
def test_invalid_settings_are_rejected(call):
    with pytest.raises(InvalidArgumentError, match="ReplayBuffer 'replay_buffer'"):
        call()


def test_each_sample_waits_for_its_own_min_size(caller):
    buffer = make_int_buffer(5)
    large_sample = caller.block(buffer, "sample", 1, min_size=5)
    cancelled_sample, small_sample = (
        caller.block(buffer, "sample", 3),
        caller.block(buffer, "sample", 2),
    )
    cancelled_sample.cancel()
    with pytest.raises(Interrupted):
        cancelled_sample.result()
    buffer.add_many(np.array([7, 7]))
    assert small_sample.result().elements.tolist() == [7, 7]
    with pytest.raises(DeadlineExceededError, match=r"3 elements \(2 stored\)"):
        caller.call(buffer, "sample", 3, timeout=0.01)
    assert not large_sample.done()
    buffer.add_many(np.array([7, 7, 7]))
    assert large_sample.result().elements.tolist() == [7]


@pytest.mark.usefixtures("skip_ray_callers")
def test_close_wakes_samplers_and_keeps_elements(caller):
    with make_int_buffer(5, shared_name="experience") as buffer:
        make_int_buffer(5, shared_name="experience").add(7)
        pending_sample = caller.block(buffer, "sample", 2)
    with pytest.raises(OutOfRangeError):
        pending_sample.result()
    with pytest.raises(CancelledError):
        buffer.add(8)
    assert buffer.sample(1).elements.tolist() == [7]
    assert repr(buffer) == "<ReplayBuffer 'replay_buffer' of int64[], uniform, 1/5, closed>"
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(buffer)
    tfq.reset_container()


def test_failure_reaches_every_sampler(caller):
    buffer = make_int_buffer(5)
    buffer.add(7)
    pending_sample = caller.block(buffer, "sample", 2)
    caller.call(buffer, "fail", KeyError("simulator"))
    for sample in pending_sample.result, partial(caller.call, buffer, "sample", 1):
        with pytest.raises(ProducerError, match="simulator") as error:
            sample()
        assert isinstance(error.value.__cause__, KeyError)
    with pytest.raises(CancelledError):
        buffer.add(8)
    assert buffer.size() == 1


def test_sigint_interrupts_sample():
    buffer = make_int_buffer(5)

    def send_sigint():
        wait_until(lambda: count_waiters(buffer))
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=send_sigint).start()
    with pytest.raises(KeyboardInterrupt):
        buffer.sample(1)
    assert count_waiters(buffer) == 0


@parametrize_prioritized
@parametrize_width
@pytest.mark.usefixtures("frequent_switches")
def test_samples_are_consistent_during_concurrent_eviction(prioritized, width):
    buffer = tfq.ReplayBuffer(4, "int64", [(width,)], prioritized=prioritized)

    def add_elements(start):
        return [(buffer.add(np.full(width, value)), value) for value in range(start, start + 400)]

    def sample_elements():
        sampled_pairs = []
        for _ in range(100):
            elements, keys, _ = buffer.sample(4)
            assert (elements == elements[:, :1]).all()
            sampled_pairs += zip(keys, elements[:, 0].tolist(), strict=True)
            if prioritized:
                buffer.update_priorities(keys, keys + 1.0)
        return sampled_pairs

    *samples, first_added, second_added = run_concurrently(
        sample_elements, sample_elements, partial(add_elements, 0), partial(add_elements, 400)
    )
    assert sorted(key for key, _ in first_added + second_added) == list(range(800))
    assert set(samples[0] + samples[1]) <= set(first_added + second_added)


def test_failed_sample_is_not_counted():
    buffer = tfq.ReplayBuffer.like(np.zeros(1 << 22, np.uint8), 1)
    buffer.add(np.zeros(1 << 22, np.uint8))
    with pytest.raises(tfq.errors.ResourceExhaustedError):
        buffer.sample(1 << 19)
    assert buffer.statistics().sampled == 0
