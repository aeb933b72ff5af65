"""`ReplayBuffer` with `samples_per_insert`."""

import random
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from support.callers import Interrupted, ThreadCaller, run_concurrently

import tfqueues as tfq
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    ResourceExhaustedError,
)


def make_buffer(ratio, max_lead=0, capacity=10):
    return tfq.ReplayBuffer(capacity, "int64", [()], samples_per_insert=ratio, max_lead=max_lead)


def try_call(method, *args, **kwargs):
    with suppress(DeadlineExceededError):
        method(*args, timeout=0, **kwargs)
        return True
    return False


@pytest.mark.parametrize("seed", range(20))
def test_limit_matches_reference_model_and_never_blocks_both_sides(seed):
    rng = random.Random(seed)
    ratio, max_lead = rng.choice([0.25, 1, 2.5, 32]), rng.choice([0, 1, 20])
    buffer = make_buffer(ratio, max_lead, 40)
    size = inserted = sampled = required_size = 0
    for _ in range(200):
        count = rng.choice([1, 1, 3, 50])
        is_warming_up = not sampled or size < required_size
        can_add = is_warming_up or inserted * ratio - sampled <= max_lead * ratio
        assert can_add or (size >= required_size and sampled <= inserted * ratio)
        if rng.random() < 0.5:
            call = (buffer.add, 0) if count == 1 else (buffer.add_many, np.arange(count))
            assert try_call(*call) == can_add
            size, inserted = size + can_add * count, inserted + count * (can_add > is_warming_up)
        else:
            min_size = rng.choice([1, 1, 1, 5, 40])
            required_size = max(required_size, min_size)
            can_sample = size >= min_size and sampled <= inserted * ratio
            assert try_call(buffer.sample, count, min_size=min_size) == can_sample
            sampled += can_sample * count
        if size >= 40 and rng.random() < 0.05:
            state, buffer = buffer.state_dict(), make_buffer(ratio, max_lead, 40)
            buffer.load_state_dict(state)


def test_adds_and_samples_wake_each_other(caller):
    buffer = make_buffer(2)
    buffer.add_many(np.arange(5))
    buffer.sample(4)
    pending_sample = caller.block(buffer, "sample", 2)
    caller.call(buffer, "add_many", np.arange(4))
    assert len(pending_sample.result().keys) == 2
    cancelled_add, pending_add = caller.block(buffer, "add", 7), caller.block(buffer, "add", 8)
    cancelled_add.cancel()
    with pytest.raises(Interrupted):
        cancelled_add.result()
    with pytest.raises(DeadlineExceededError, match=r"more samples \(samples_per_insert=2\)"):
        caller.call(buffer, "add", 9, timeout=0.001)
    with pytest.raises(TypeError, match="expected int64"):
        caller.call(buffer, "add", "text")
    caller.call(buffer, "sample", 2)
    assert pending_add.result() == 9
    pending_add = caller.block(buffer, "add_many", np.arange(2))
    buffer.close()
    with pytest.raises(CancelledError):
        pending_add.result()
    assert [len(buffer.sample(5).keys) for _ in range(3)] == [5] * 3


def test_sample_that_needs_more_elements_releases_blocked_adds():
    buffer, caller = make_buffer(1), ThreadCaller()
    buffer.add(0)
    buffer.sample(1)
    buffer.add_many(np.arange(2))
    pending_add = caller.block(buffer, "add_many", np.arange(7))
    assert len(caller.call(buffer, "sample", 10).keys) == 10
    assert len(pending_add.result()) == 7


def test_rejected_calls_do_not_count_against_limit():
    buffer = tfq.ReplayBuffer(1, "uint8", [(1 << 22,)], samples_per_insert=1)
    buffer.add(np.zeros(1 << 22, np.uint8))
    with pytest.raises(ResourceExhaustedError):
        buffer.sample(1 << 19)
    assert try_call(buffer.sample, 1)
    with pytest.raises(InvalidArgumentError):
        buffer.add(np.zeros(1, np.uint8))
    assert not try_call(buffer.sample, 1)


def test_each_step_of_sequence_counts():
    roles = {"actor": 0, "terminated": 1, "truncated": 1}
    buffer = tfq.ReplayBuffer.like((0, False), 9, **roles, samples_per_insert=2)
    buffer.add((0, False))
    buffer.sample_sequences(1, 6)
    for _ in range(3):
        assert not try_call(buffer.sample, 1)
        buffer.add((0, False))
    assert try_call(buffer.sample, 1)


@pytest.mark.usefixtures("frequent_switches")
def test_threads_keep_ratio():
    buffer = make_buffer(4, 2)
    buffer.add(0)
    buffer.sample(1)

    def add_elements(count):
        with suppress(CancelledError):
            while True:
                buffer.add_many(np.arange(count))

    def sample_elements():
        for _ in range(250):
            buffer.sample(8, min_size=1)

    def run_learners():
        with buffer:
            run_concurrently(sample_elements, sample_elements)

    run_concurrently(run_learners, partial(add_elements, 1), partial(add_elements, 3))
    assert 1000 - 2 - 3 <= buffer.statistics().added - 1 <= 1001 + 2 + 3


@pytest.mark.parametrize(
    ("ratio", "max_lead"), [(0, None), (-1, 0), (np.nan, 0), (None, 1), (1, -1)]
)
def test_invalid_limits_are_rejected(ratio, max_lead):
    with pytest.raises(InvalidArgumentError, match=r"samples_per_insert|max_lead"):
        make_buffer(ratio, max_lead)
