"""Transitions into and out of a full replay buffer."""

import functools
import gc
from types import SimpleNamespace

import numpy as np
import pytest

import tfqueues as tfq

pytestmark = pytest.mark.usefixtures("reused_heap_pages")

BATCH_SIZE = 256
# The implementations alternate this many times.
TURN_COUNT = 3
# For each observation: its shape and dtype, the capacity, and the calls in a round.
CASES = {
    "float32[17]": ((17,), np.float32, 100_000, 40),
    "uint8[4, 84, 84]": ((4, 84, 84), np.uint8, 4096, 3),
}


@pytest.fixture(scope="module", autouse=True)
def unfreeze_objects():
    yield
    gc.unfreeze()


def make_transitions(case, *leading):
    shape, dtype, *_ = CASES[case]
    return {
        "obs": np.ones((*leading, *shape), dtype),
        "act": np.ones((*leading, 6), np.float32),
        "rew": np.ones(leading, np.float32),
        "next_obs": np.ones((*leading, *shape), dtype),
        "done": np.ones(leading, np.float32),
    }


def make_tfqueues_buffer(transition, batch, capacity, prioritized):
    buffer = tfq.ReplayBuffer.like(transition, capacity, prioritized=prioritized)
    return SimpleNamespace(
        add=lambda: buffer.add(transition),
        add_many=lambda: buffer.add_many(batch),
        sample=lambda: buffer.sample(BATCH_SIZE),
    )


def make_cpprb_buffer(transition, batch, capacity, prioritized):
    cpprb = pytest.importorskip("cpprb")
    fields = {name: {"shape": x.shape or 1, "dtype": x.dtype} for name, x in transition.items()}
    buffer = (cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer)(
        capacity, fields
    )
    return SimpleNamespace(
        add=lambda: buffer.add(**transition),
        add_many=lambda: buffer.add(**batch),
        sample=lambda: buffer.sample(BATCH_SIZE),
    )


def make_torchrl_buffer(transition, batch, capacity, prioritized):
    data = pytest.importorskip("torchrl.data")
    import torch
    from tensordict import TensorDict

    torch.set_num_threads(1)  # Torch's thread pool slows these copies on few cores.
    transition, batch = TensorDict(transition, []), TensorDict(batch, [BATCH_SIZE])
    storage = data.LazyTensorStorage(capacity)
    if prioritized:
        reason = "TorchRL's compiled segment trees were built for another torch"
        pytest.importorskip("torchrl._torchrl", reason=reason, exc_type=ImportError)
        buffer = data.PrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=storage)
    else:
        buffer = data.ReplayBuffer(storage=storage)
    return SimpleNamespace(
        add=lambda: buffer.add(transition),
        add_many=lambda: buffer.extend(batch),
        sample=lambda: buffer.sample(BATCH_SIZE),
    )


IMPLEMENTATIONS = {
    "tfqueues": make_tfqueues_buffer,
    "cpprb": make_cpprb_buffer,
    "TorchRL": make_torchrl_buffer,
}


@functools.lru_cache(maxsize=3)
def make_full_buffer(make, case, capacity, prioritized):
    buffer = make(make_transitions(case), make_transitions(case, BATCH_SIZE), capacity, prioritized)
    for _ in range(capacity // BATCH_SIZE + 2):
        buffer.add_many()
    gc.freeze()  # The collection before each round would otherwise traverse all of PyTorch.
    return buffer


def measure_method(measure_throughput, workload, name, buffer, method, calls, target=None):
    call = getattr(buffer, method)
    repeats, elements_per_call = (calls * 10, 1) if method == "add" else (calls, BATCH_SIZE)

    def run_round():
        for _ in range(repeats):
            call()

    measure_throughput(workload, name, lambda: run_round, repeats * elements_per_call, target, 2)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("turn", range(TURN_COUNT))
@pytest.mark.parametrize("method", ["add", "add_many", "sample"])
@pytest.mark.parametrize("sampling", ["uniform", "prioritized"])
@pytest.mark.parametrize("case", CASES)
def test_against_baselines(measure_throughput, case, sampling, implementation, method, turn):
    *_, capacity, calls = CASES[case]
    buffer = make_full_buffer(
        IMPLEMENTATIONS[implementation], case, capacity, sampling == "prioritized"
    )
    measure_method(
        measure_throughput,
        f"Replay {method}, {sampling}, {case}",
        implementation,
        buffer,
        method,
        calls,
        2,
    )


@pytest.mark.parametrize(("name", "capacity"), [("tfqueues", 10**5), ("10 times as many", 10**6)])
@pytest.mark.parametrize("turn", range(TURN_COUNT))
@pytest.mark.parametrize("method", ["add", "sample"])
def test_at_ten_times_the_size(measure_throughput, name, capacity, method, turn):
    buffer = make_full_buffer(make_tfqueues_buffer, "float32[17]", capacity, True)
    measure_method(
        measure_throughput,
        f"Replay {method}, prioritized, 100,000 stored",
        name,
        buffer,
        method,
        40,
    )
