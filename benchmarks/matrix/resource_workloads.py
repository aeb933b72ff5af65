"""The matrix's workloads for other resources: the calls of one caller, and their baseline."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tfqueues as tfq


def copy_array(x):
    return np.array(x, np.float32)


class BaselineResource:
    """A minimal baseline that is thread-safe, copies its arguments and can wake a waiter."""

    def __init__(self):
        self.changed = threading.Condition()
        self.items, self.table, self.ring = deque(), {}, []
        self.total, self.count = None, 0

    def push(self, x):
        x = copy_array(x)
        with self.changed:
            self.items.append(x)
            self.changed.notify()

    def pop(self):
        with self.changed:
            self.changed.wait_for(self.items.__len__)
            return self.items.pop()

    def write(self, key, x):
        x = copy_array(x)
        with self.changed:
            self.table[key] = x
            self.changed.notify_all()

    def read(self, key):
        with self.changed:
            self.changed.wait_for(lambda: key in self.table)
            return self.table.pop(key)

    def insert_many(self, component, keys, rows):
        rows = copy_array(rows)
        with self.changed:
            for key, row in zip(keys, rows, strict=True):
                parts = self.table.setdefault(key, {})
                parts[component] = row
                if len(parts) == 2:
                    self.items.append((key, self.table.pop(key)))
            self.changed.notify()

    def take_many(self, count):
        with self.changed:
            self.changed.wait_for(lambda: len(self.items) >= count)
            keys, parts = zip(*[self.items.popleft() for _ in range(count)], strict=True)
        return np.array(keys, object), [
            np.array([components[n] for components in parts]) for n in range(2)
        ]

    def apply_grad(self, x):
        with self.changed:
            if self.total is None:
                self.total = copy_array(x)
            else:
                self.total += x
            self.count += 1
            self.changed.notify()

    def take_grad(self, count):
        with self.changed:
            self.changed.wait_for(lambda: self.count >= count)
            total, count, self.total, self.count = self.total, self.count, None, 0
        total /= count
        return total

    def apply_rows(self, indices, rows):
        rows = copy_array(rows)
        with self.changed:
            self.items.append((np.array(indices), rows))
            self.changed.notify()

    def take_rows(self, count):
        with self.changed:
            self.changed.wait_for(lambda: len(self.items) >= count)
            gradients, self.items = self.items, deque()
        indices, counts = np.unique(np.concatenate([i for i, _ in gradients]), return_counts=True)
        total = np.zeros((len(indices), gradients[0][1].shape[1]), np.float32)
        for gradient_indices, rows in gradients:
            total[np.searchsorted(indices, gradient_indices)] += rows
        total /= counts[:, None]
        return indices, total

    def add(self, x):
        with self.changed:
            if not self.count:
                self.ring, self.rng = np.empty((50, *x.shape), np.float32), np.random.default_rng()
            self.ring[self.count % 50] = x
            self.count += 1
            self.changed.notify()

    def sample(self, count):
        with self.changed:
            self.changed.wait_for(lambda: self.count >= count)
            return self.ring[self.rng.integers(min(self.count, 50), size=count)]

    def publish(self, x):
        x = copy_array(x)
        x.flags.writeable = False
        with self.changed:
            self.total, self.count = x, self.count + 1
            self.changed.notify_all()

    def get(self):
        with self.changed:
            self.changed.wait_for(lambda: self.count)
            return self.count, self.total


class ResourceWorkload(NamedTuple):
    make: Callable
    tfqueues_script: Callable
    """Maps an input and an iteration index to a list of method names and arguments."""
    baseline_script: Callable | None = None


def list_keyed_calls(x, n):
    return [("write", (n, x)), ("read", (n,))]


def list_stack_calls(x, n):
    return [("push", (x,)), ("pop", ())]


def make_sparse_script(apply, take):
    return lambda x, n: [
        *[(apply, (np.arange(len(x)) * (k + 1), x)) for k in range(3)],
        (take, (3,)),
    ]


RESOURCE_WORKLOADS = {
    "StagingArea": ResourceWorkload(
        lambda x: tfq.StagingArea(["float32"], [x.shape]),
        lambda x, n: [("put", ([x],)), ("get", ())],
        list_stack_calls,
    ),
    "MapStagingArea": ResourceWorkload(
        lambda x: tfq.MapStagingArea(["float32"], [x.shape]),
        lambda x, n: [("put", (n, [x], [0])), ("get", (n,))],
        list_keyed_calls,
    ),
    "Barrier": ResourceWorkload(
        lambda x: tfq.Barrier(["float32"] * 2, [x.shape[1:]] * 2),
        lambda x, n: [
            *[("insert_many", (part, [b"%d" % k for k in range(len(x))], x)) for part in range(2)],
            ("take_many", (len(x),)),
        ],
    ),
    "ConditionalAccumulator": ResourceWorkload(
        lambda x: tfq.ConditionalAccumulator("float32", x.shape),
        lambda x, n: [*[("apply_grad", (x,))] * 3, ("take_grad", (3,))],
    ),
    "SparseConditionalAccumulator": ResourceWorkload(
        lambda x: tfq.SparseConditionalAccumulator("float32", (None, x.shape[1])),
        make_sparse_script("apply_grad", "take_grad"),
        make_sparse_script("apply_rows", "take_rows"),
    ),
    "TensorArray": ResourceWorkload(
        lambda x: tfq.TensorArray("float32", 0, dynamic_size=True), list_keyed_calls
    ),
    "Stack": ResourceWorkload(lambda x: tfq.Stack(-1, "float32"), list_stack_calls),
    "ReplayBuffer": ResourceWorkload(
        lambda x: tfq.ReplayBuffer(50, "float32", [x.shape]),
        lambda x, n: [*[("add", (x,))] * 5, ("sample", (5,))],
    ),
    "Latest": ResourceWorkload(
        lambda x: tfq.Latest(), lambda x, n: [("publish", (x,)), ("get", ())]
    ),
}
