"""Synchronous data-parallel SGD that doesn't wait for its slowest worker.

Each step averages the first gradients to arrive. A straggler's gradient is for weights that have
since changed, so the accumulator drops it.
"""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tfqueues as tfq

WORKER_COUNT, REQUIRED_GRADIENTS, STEP_COUNT, LEARNING_RATE, BATCH_SIZE = 4, 3, 100, 0.1, 32
STRAGGLER = 0

rng = np.random.default_rng(0)
inputs = rng.normal(size=(STEP_COUNT, WORKER_COUNT, BATCH_SIZE, 8))
targets = inputs @ np.arange(8.0) + 3
INITIAL_WEIGHTS = {"w": np.zeros(8), "b": 0.0}


def compute_gradient(weights, step, worker):
    x = inputs[step, worker]
    error = x @ weights["w"] + weights["b"] - targets[step, worker]
    return {"w": x.T @ error / BATCH_SIZE, "b": error.mean()}


def apply_gradient(weights, grad):
    return {name: weights[name] - LEARNING_RATE * grad[name] for name in weights}


def train_in_parallel():
    """Return the weights, the contributing workers of each step, and the statistics."""
    accumulator = tfq.ConditionalAccumulator.like(INITIAL_WEIGHTS)
    weight_queues = [
        tfq.FIFOQueue.like((0, INITIAL_WEIGHTS), capacity=None) for _ in range(WORKER_COUNT)
    ]
    halfway = threading.Event()
    contributors = defaultdict(list)

    def run_worker(worker):
        try:
            for step, weights in weight_queues[worker]:
                grad = compute_gradient(weights, step, worker)
                if worker == STRAGGLER:
                    halfway.wait()  # Stalls for half of the run, and then catches up.
                if accumulator.apply_grad(grad, local_step=step):
                    contributors[step].append(worker)
        except Exception as error:
            accumulator.fail(error)

    weights = INITIAL_WEIGHTS
    with accumulator, ThreadPoolExecutor(WORKER_COUNT) as pool:
        pool.map(run_worker, range(WORKER_COUNT))
        try:
            for step in range(STEP_COUNT):
                for queue in weight_queues:
                    queue.enqueue((step, weights))
                weights = apply_gradient(weights, accumulator.take_grad(REQUIRED_GRADIENTS))
                if step == STEP_COUNT // 2:
                    halfway.set()
        finally:
            halfway.set()
            for queue in weight_queues:
                queue.close()
    return weights, contributors, accumulator.statistics()


def train_serially(contributors):
    weights = INITIAL_WEIGHTS
    for step in range(STEP_COUNT):
        grads = [compute_gradient(weights, step, worker) for worker in contributors[step]]
        mean = {name: np.mean([grad[name] for grad in grads], axis=0) for name in weights}
        weights = apply_gradient(weights, mean)
    return weights


if __name__ == "__main__":
    weights, contributors, statistics = train_in_parallel()
    for name, expected in train_serially(contributors).items():
        np.testing.assert_allclose(weights[name], expected, rtol=0, atol=1e-12)
    np.testing.assert_allclose(weights["w"], np.arange(8.0), atol=0.01)
    assert statistics.dropped > STEP_COUNT // 2
    assert statistics.applied + statistics.dropped == STEP_COUNT * WORKER_COUNT
    print(f"{statistics.applied} gradients counted, and {statistics.dropped} were stale.")
    print("The weights match a single worker's on the same gradients.")
