"""Rounds of a few gradients and a take. The rates count gradients, or rows of sparse ones."""

import itertools
import threading
from functools import partial

import numpy as np
import pytest

import tfqueues as tfq

GRADIENTS_PER_ROUND = 8
ROWS, WIDTH = 1_000_000, 16
shared_names = (f"benchmark-{number}" for number in itertools.count())


class BaselineAccumulator:
    """A baseline that copies only the first gradient of a round, and never validates or blocks."""

    def __init__(self):
        self.lock = threading.Lock()
        self.total, self.count, self.step = None, 0, 0

    def apply_grad(self, grad, local_step):
        with self.lock:
            if local_step < self.step:
                return False
            if self.count:
                self.total += grad
            else:
                self.total = grad.copy()
            self.count += 1
            return True

    def take_grad(self, _):
        with self.lock:
            self.total /= self.count
            self.count = 0
            self.step += 1
            return self.total


class BaselineSparseAccumulator:
    """A dense-table baseline, which is fastest in NumPy if each gradient's indices are unique."""

    def __init__(self, rows):
        self.lock = threading.Lock()
        self.total, self.counts = np.zeros((rows, WIDTH), "f4"), np.zeros(rows, "f4")

    def apply_grad(self, indices, values):
        with self.lock:
            rows = self.total.take(indices, axis=0)
            rows += values
            self.total[indices] = rows
            self.counts[indices] += 1

    def take_grad(self, _):
        with self.lock:
            [indices] = self.counts.nonzero()
            values = self.total.take(indices, axis=0)
            values /= self.counts[indices, None]
            self.total[indices] = self.counts[indices] = 0
            return indices, values


def run_dense_rounds(accumulator, grad, rounds):
    apply, take = accumulator.apply_grad, accumulator.take_grad
    for _ in range(rounds):
        for _ in range(GRADIENTS_PER_ROUND):
            apply(grad, 1 << 20)
        take(GRADIENTS_PER_ROUND)


@pytest.mark.parametrize("implementation", ["tfqueues", "TensorFlow", "by hand"])
@pytest.mark.parametrize(("size", "rounds"), [(32, 2000), (1 << 20, 4)])
def test_dense(measure_throughput, implementation, size, rounds):
    grad, is_small = np.ones(size, "f4"), size == 32
    if implementation == "TensorFlow":
        tf = pytest.importorskip("tensorflow")
        accumulator = tf.compat.v1.ConditionalAccumulator("float32", [size], next(shared_names))
        grad, rounds, target = tf.constant(grad), min(rounds, 30), 10 if is_small else None
    else:
        accumulator = (
            BaselineAccumulator()
            if implementation == "by hand"
            else tfq.ConditionalAccumulator("float32", [size])
        )
        target = 2 if is_small else 1
    run_round = partial(run_dense_rounds, accumulator, grad, rounds)
    measure_throughput(
        f"accumulate float32[{size}]",
        implementation,
        lambda: run_round,
        rounds * GRADIENTS_PER_ROUND,
        target,
    )


@pytest.mark.parametrize("implementation", ["tfqueues", "np.add(out=)"])
def test_100_megabytes(measure_throughput, implementation):
    grad = np.ones(25_000_000, "f4")
    if implementation == "tfqueues":
        run_round = partial(tfq.ConditionalAccumulator("float32", grad.shape).apply_grad, grad)
    else:
        total = grad.copy()
        run_round = partial(np.add, total, grad, out=total)
    measure_throughput("accumulate 100 MB, floats", implementation, lambda: run_round, grad.size, 1)


def make_sparse_round(implementation, rows, gradients):
    if implementation != "TensorFlow":
        tfqueues_accumulator = tfq.SparseConditionalAccumulator("float32", [rows, WIDTH])
        accumulator = (
            tfqueues_accumulator
            if implementation == "tfqueues"
            else BaselineSparseAccumulator(rows)
        )

        def run_round():
            for indices, values in gradients:
                accumulator.apply_grad(indices, values)
            accumulator.take_grad(1)

        return run_round
    tf = pytest.importorskip("tensorflow")
    with tf.Graph().as_default():
        graph_accumulator = tf.compat.v1.SparseConditionalAccumulator("float32", [rows, WIDTH])
        placeholders = [tf.compat.v1.placeholder(dtype) for dtype in ("int64", "float32")]
        session = tf.compat.v1.Session()
        apply = session.make_callable(
            graph_accumulator.apply_grad(*placeholders, local_step=1 << 20), placeholders
        )
        take = session.make_callable(list(graph_accumulator.take_grad(1)))

    def run_graph_round():
        for gradient in gradients:
            apply(*gradient)
        take()

    return run_graph_round


def make_sparse_gradients(count, size, rows):
    """Return gradients whose indices are sorted and unique, as TensorFlow requires."""
    rng = np.random.default_rng(0)
    values = np.ones((size, WIDTH), "f4")
    return [(np.sort(rng.choice(rows, size, replace=False)), values) for _ in range(count)]


@pytest.mark.parametrize("implementation", ["tfqueues", "TensorFlow", "by hand"])
def test_sparse_small(measure_throughput, implementation):
    run_round = make_sparse_round(
        implementation, 1000, make_sparse_gradients(GRADIENTS_PER_ROUND, 4, 1000)
    )
    target = 10 if implementation == "TensorFlow" else 2
    measure_throughput(
        "accumulate 4 rows",
        implementation,
        lambda: lambda: [run_round() for _ in range(50)],
        200 * GRADIENTS_PER_ROUND,
        target,
    )


@pytest.mark.parametrize("implementation", ["tfqueues", "TensorFlow", "by hand"])
def test_sparse_large(measure_throughput, implementation):
    run_round = make_sparse_round(implementation, ROWS, make_sparse_gradients(4, ROWS // 4, ROWS))
    measure_throughput("accumulate 1 M rows", implementation, lambda: run_round, ROWS, 2)


@pytest.mark.parametrize("implementation", ["tfqueues", "with a tenth as many rows stored"])
def test_sparse_cost_does_not_grow(measure_throughput, implementation):
    stored = ROWS if implementation == "tfqueues" else ROWS // 10
    accumulator = tfq.SparseConditionalAccumulator("float32")
    accumulator.apply_grad(np.arange(stored), np.ones((stored, WIDTH), "f4"))
    gradients = make_sparse_gradients(1000, 4, stored) * 10

    def run_round():
        for indices, values in gradients:
            accumulator.apply_grad(indices, values)

    measure_throughput(
        "accumulate 4 rows into 1 M", implementation, lambda: run_round, 4 * len(gradients)
    )
