"""Barriers and staging areas on one thread, against TensorFlow and hand-written baselines.

The hand-written baselines copy their inputs and can block, but validate no dtype or shape.
"""

import collections
import gc
import threading

import numpy as np
import pytest
from support.eager_staging import EagerArea, EagerMap

import tfqueues as tfq

SHAPES = {"small": (32,), "large": (224, 224, 3)}
COUNTS = {"small": 16384, "large": 128}
DEPTH = 32
COMPONENT_INDICES = [0, 1]

parametrize_size = pytest.mark.parametrize("size", SHAPES)
parametrize_implementation = pytest.mark.parametrize("name", ["tfqueues", "by hand", "TensorFlow"])


class BaselineArea:
    def __init__(self):
        self.changed, self.items = threading.Condition(threading.Lock()), collections.deque()

    def put(self, values):
        element = [values[0].copy(), values[1].copy()]
        with self.changed:
            self.items.append(element)
            self.changed.notify()

    def get(self):
        with self.changed:
            while not self.items:
                self.changed.wait()
            return self.items.popleft()


class BaselineMap:
    def __init__(self):
        self.changed, self.partial, self.ready = threading.Condition(threading.Lock()), {}, {}

    def put(self, key, values, indices):
        value = values[0].copy()
        with self.changed:
            entry = self.partial.pop(key, None)
            if entry is None:
                self.partial[key] = entry = [None, None]
            else:
                self.ready[key] = entry
                self.changed.notify_all()
            entry[indices[0]] = value

    def get(self, key):
        with self.changed:
            while key not in self.ready:
                self.changed.wait()
            return key, self.ready.pop(key)


class BaselineBarrier:
    def __init__(self):
        self.changed, self.partial, self.ready = threading.Condition(threading.Lock()), {}, []

    def insert_many(self, index, keys, values):
        rows = values.copy()
        with self.changed:
            for key, row in zip(keys, rows, strict=True):
                entry = self.partial.pop(key, None)
                if entry is None:
                    self.partial[key] = entry = [None, None, key]
                else:
                    self.ready.append(entry)
                entry[index] = row
            self.changed.notify_all()

    def take_many(self, count):
        with self.changed:
            while len(self.ready) < count:
                self.changed.wait()
            entries = self.ready[:count]
            del self.ready[:count]
        first, second, keys = zip(*entries, strict=True)
        return keys, [np.array(first), np.array(second)]


def get_spec(size):
    return ["float32", "float32"], [SHAPES[size]] * 2


def import_tensorflow(size):
    if size == "large":
        pytest.skip("TensorFlow's tensors are immutable, so it stages them without a copy.")
    tf = pytest.importorskip("tensorflow")
    gc.freeze()  # Otherwise, collecting TensorFlow's objects takes longer than a round.
    return tf


def measure_staging(measure_throughput, workload, size, name, run_round, count):
    target = {"TensorFlow": 10, "by hand": 2 if size == "small" else 1}.get(name)
    measure_throughput(f"{size} {workload}", name, lambda: run_round, count, target)


def get_element_count(size, name):
    return COUNTS[size] // (64 if name == "TensorFlow" else 1)


@parametrize_size
@parametrize_implementation
def test_staging_area(measure_throughput, size, name):
    value, count = np.ones(SHAPES[size], "float32"), get_element_count(size, name)
    area = BaselineArea() if name == "by hand" else tfq.StagingArea(*get_spec(size))
    if name == "TensorFlow":
        tf = import_tensorflow(size)
        value = tf.constant(value)
        area = EagerArea(tf.float32)
    element = (value, value)

    def run_round():
        for _ in range(count // DEPTH):
            for _ in range(DEPTH):
                area.put(element)
            for _ in range(DEPTH):
                area.get()

    measure_staging(measure_throughput, "StagingArea", size, name, run_round, count)


def make_map_round(area, keys, value, count):
    values, first, second = [value], [0], [1]

    def run_round():
        for _ in range(count // DEPTH):
            for key in keys:
                area.put(key, values, first)
            for key in keys:
                area.put(key, values, second)
            for key in keys:
                area.get(key)

    return run_round


@parametrize_size
@parametrize_implementation
def test_map_staging_area(measure_throughput, size, name):
    value, count, keys = (
        np.ones(SHAPES[size], "float32"),
        get_element_count(size, name),
        range(DEPTH),
    )
    area = BaselineMap() if name == "by hand" else tfq.MapStagingArea(*get_spec(size))
    if name == "TensorFlow":
        tf = import_tensorflow(size)
        value, keys = tf.constant(value), [tf.constant(key, tf.int64) for key in keys]
        area = EagerMap(tf.float32)
    measure_staging(
        measure_throughput,
        "MapStagingArea",
        size,
        name,
        make_map_round(area, keys, value, count),
        count,
    )


class GraphBarrier:
    """TensorFlow's barrier, which needs a graph. Callables have the lowest session overhead."""

    def __init__(self, size):
        tf, ops = (
            import_tensorflow(size),
            pytest.importorskip("tensorflow.python.ops.data_flow_ops"),
        )
        with tf.Graph().as_default():
            session, barrier = (
                tf.compat.v1.Session(),
                ops.Barrier([tf.float32] * 2, get_spec(size)[1]),
            )
            feeds = [tf.compat.v1.placeholder(dtype) for dtype in (tf.string, tf.float32)]
            self.inserts = [
                session.make_callable(barrier.insert_many(index, *feeds), feeds)
                for index in COMPONENT_INDICES
            ]
            self.takes = {n: session.make_callable(barrier.take_many(n)) for n in (1, DEPTH)}

    def insert_many(self, index, keys, values):
        self.inserts[index](keys, values)

    def take_many(self, count):
        return self.takes[count]()


def make_barrier_round(barrier, size, batch, count):
    keys = [b"key%d" % n for n in range(batch)]
    shuffled, rows = keys[::-1], np.ones((batch, *SHAPES[size]), "float32")

    def run_round():
        for _ in range(count // batch):
            barrier.insert_many(0, keys, rows)
            barrier.insert_many(1, shuffled, rows)
            barrier.take_many(batch)

    return run_round


@parametrize_size
@parametrize_implementation
@pytest.mark.parametrize("batch", [1, DEPTH])
def test_barrier(measure_throughput, size, name, batch):
    barrier = BaselineBarrier() if name == "by hand" else tfq.Barrier(*get_spec(size))
    if name == "TensorFlow":
        barrier = GraphBarrier(size)
    count = get_element_count(size, name)
    measure_staging(
        measure_throughput,
        f"Barrier, {batch} a call",
        size,
        name,
        make_barrier_round(barrier, size, batch, count),
        count,
    )


@pytest.mark.parametrize("resource_name", ["Barrier", "MapStagingArea", "ordered MapStagingArea"])
@pytest.mark.parametrize(("name", "stored"), [("tfqueues", 100_000), ("a tenth as full", 10_000)])
def test_cost_does_not_grow(measure_throughput, resource_name, name, stored):
    value, count = np.ones(SHAPES["small"], "float32"), COUNTS["small"]
    if resource_name == "Barrier":
        barrier = tfq.Barrier(*get_spec("small"))
        barrier.insert_many(0, list(map(str, range(stored))), np.tile(value, (stored, 1)))
        run_round = make_barrier_round(barrier, "small", DEPTH, count)
    else:
        area = tfq.MapStagingArea(*get_spec("small"), ordered=resource_name.startswith("ordered"))
        for key in range(DEPTH, stored):
            area.put(key, [value, value], COMPONENT_INDICES)
        run_round = make_map_round(area, range(DEPTH), value, count)
    measure_throughput(f"{resource_name} of 100,000 keys", name, lambda: run_round, count)
