"""A 2 ms step fed by producers, against the same step on preloaded batches."""

import time
from functools import partial

import numpy as np
import pytest

import tfqueues as tfq
from benchmarks.harness.pipelines import BATCH_SIZE

STEPS = 200
STEP_SECONDS = 0.002
SHAPE = (32, 32, 3)
IMAGES = np.ones((BATCH_SIZE, *SHAPE), "uint8")
LABELS = np.arange(BATCH_SIZE)


def run_step(images, labels):
    """Waits without the GIL, as for an accelerator."""
    time.sleep(STEP_SECONDS)
    return labels[0]


def decode_natively(index):
    """Return a batch of rows from one NumPy call, which releases the GIL."""
    return np.multiply(IMAGES, np.float32(1 / 255)), LABELS


def decode_in_python(index):
    return IMAGES[0], sum(n * n for n in range(300))


PRODUCERS = {
    "producers that release the GIL": (decode_natively, "float32", True, 0.97),
    "pure-Python producers": (decode_in_python, "uint8", False, None),
}
parametrize_producers = pytest.mark.parametrize("producers", PRODUCERS)


def run_with_feed(decode, dtype, many):
    queue = tfq.FIFOQueue(4 * BATCH_SIZE, [dtype, "int64"], [SHAPE, ()])
    source = range(STEPS if many else STEPS * BATCH_SIZE)
    with tfq.feed(queue, source, decode, 2, many=many), tfq.Session(run_step) as session:
        assert sum(1 for _ in session.stream(queue.batches(BATCH_SIZE))) == STEPS


def run_preloaded(batches):
    for batch in batches:
        run_step(*batch)


@parametrize_producers
def test_tfqueues(measure_throughput, producers):
    run_round = partial(run_with_feed, *PRODUCERS[producers][:3])
    measure_throughput(
        f"2 ms steps, {producers}", "tfqueues", lambda: run_round, STEPS * BATCH_SIZE
    )


@parametrize_producers
def test_preloaded(measure_throughput, producers):
    run_round, target = (
        partial(run_preloaded, [decode_natively(0)] * STEPS),
        PRODUCERS[producers][3],
    )
    measure_throughput(
        f"2 ms steps, {producers}",
        "preloaded batches",
        lambda: run_round,
        STEPS * BATCH_SIZE,
        target,
    )
