"""Producer threads that compute in Python. Run it on a free-threaded interpreter."""

import sys

import pytest

import tfqueues as tfq

ELEMENT_COUNT = 4000


def compute_in_python(number):
    total = 0
    for term in range(5000):
        total += term * number % 7
    return total


@pytest.mark.skipif("t" not in sys.abiflags, reason="this interpreter has a GIL")
@pytest.mark.parametrize("workers", [1, 2])
def test_threads(measure_throughput, workers):
    def run_round():
        with tfq.feed(
            queue := tfq.FIFOQueue(256, "int64", [()]),
            range(ELEMENT_COUNT),
            compute_in_python,
            workers,
        ):
            assert sum(map(len, queue.batches(64))) == ELEMENT_COUNT

    name = "tfqueues" if workers == 2 else "1 thread"
    measure_throughput(
        "2 CPU-bound producer threads", name, lambda: run_round, ELEMENT_COUNT, 1.7, rounds=5
    )
