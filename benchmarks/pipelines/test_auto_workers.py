"""`workers="auto"` against fixed worker counts, over a complete run including startup."""

import hashlib
import time

import pytest

import tfqueues as tfq
from tfqueues.data import Dataset

BLOCK = bytes(1 << 20)


def wait_for_io(number):
    time.sleep(0.01)
    return number


def compute_natively(number):
    hashlib.sha256(BLOCK).digest()
    return number


def compute_in_python(number):
    return number + 0 * sum(term * term for term in range(10_000))


# The function, the item count of a round, and the fixed worker counts to compare.
WORKLOADS = {
    "I/O-bound": (wait_for_io, 100_000, [64, 128, 256]),
    "CPU-bound, native": (compute_natively, 6000, [1, 2, 4]),
    "CPU-bound, Python": (compute_in_python, 6000, [1, 2]),
}
CASES = [
    (workload, workers)
    for workload, (*_, fixed) in WORKLOADS.items()
    for workers in ["auto", *fixed]
]


@pytest.mark.parametrize(("workload", "workers"), CASES)
@pytest.mark.parametrize("api", ["feed", "map"])
def test_workers(measure_throughput, api, workload, workers):
    fn, count, _ = WORKLOADS[workload]

    def run_feed():
        with tfq.feed(queue := tfq.FIFOQueue(256, "int64", [()]), range(count), fn, workers):
            assert sum(map(len, queue.batches(64))) == count

    def run_map():
        assert sum(map(len, Dataset.range(count).map(fn, workers).batch(64))) == count

    name = "tfqueues" if workers == "auto" else f"workers={workers}"
    measure_throughput(
        f"{workload}, {api}",
        name,
        lambda: run_feed if api == "feed" else run_map,
        count,
        0.9,
        rounds=1,
    )
