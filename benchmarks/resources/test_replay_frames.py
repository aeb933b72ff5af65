"""Transitions with frame stacks into and out of a full replay buffer."""

import functools

import pytest

from benchmarks.resources.frame_stacks import EPISODE_LENGTH, STACK_CASES, STACK_IMPLEMENTATIONS

pytestmark = pytest.mark.usefixtures("reused_heap_pages")

# The implementations alternate this many times.
TURN_COUNT = 3


@functools.lru_cache(maxsize=3)
def make_full_stack_buffer(implementation, case, capacity, **options):
    buffer = STACK_IMPLEMENTATIONS[implementation](case, capacity, **options)
    for _ in range(capacity // EPISODE_LENGTH + 1):
        buffer.add_many()
    return buffer


def measure_stack_method(measure_throughput, workloads, name, buffer, method, batch_size):
    call, call_count = getattr(buffer, method), 2048 // (batch_size or 2048)

    def run_round():
        for _ in range(call_count):
            call(batch_size) if batch_size else call()

    count = call_count * batch_size if batch_size else EPISODE_LENGTH
    measure_throughput(workloads, name, lambda: run_round, count, 2, 3 if batch_size else 1)


@pytest.mark.parametrize(
    ("implementation", "axis"), [("tfqueues", 0), ("tfqueues", -1), ("cpprb", None)]
)
@pytest.mark.parametrize(
    ("method", "batch_size", "turn"),
    [("sample", size, turn) for size in (32, 512) for turn in range(TURN_COUNT)]
    + [("add", 0, 0), ("add_many", 0, 0)],
)
@pytest.mark.parametrize("case", STACK_CASES)
def test_frame_stacks(measure_throughput, case, implementation, axis, method, batch_size, turn):
    options = {} if axis is None else {"axis": axis}
    buffer = make_full_stack_buffer(implementation, case, STACK_CASES[case][-1], **options)
    call = f"{method}({batch_size})" if batch_size else method
    workloads = [f"{case}, {call}, axis {x}" for x in (0, -1) if axis in (x, None)]
    measure_stack_method(measure_throughput, workloads, implementation, buffer, method, batch_size)


@pytest.mark.parametrize("implementation", STACK_IMPLEMENTATIONS)
@pytest.mark.parametrize("turn", range(TURN_COUNT))
@pytest.mark.parametrize("batch_size", [32, 512])
@pytest.mark.parametrize("method", ["sample", "sample_n_step"])
def test_prioritized_atari(measure_throughput, method, implementation, batch_size, turn):
    has_full_frames = (method, implementation) == ("sample_n_step", "cpprb")
    options = {"n_step": True} if has_full_frames else {}
    buffer = make_full_stack_buffer(implementation, "Atari", 10_000, prioritized=True, **options)
    workload = f"Atari, prioritized {method}({batch_size}), axis 0"
    measure_stack_method(measure_throughput, workload, implementation, buffer, method, batch_size)
