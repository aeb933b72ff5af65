"""TensorArray and Stack, per call. Each element is written once and read once."""

import threading

import numpy as np
import pytest

import tfqueues as tfq

SMALL, LARGE = "float32[32]", "float32[512, 512]"
SHAPES = {SMALL: (32,), LARGE: (512, 512)}
COUNTS = {SMALL: 1000, LARGE: 64}


class BaselineTensorArray:
    def __init__(self, size):
        self.lock, self.slots = threading.Lock(), [None] * size

    def write(self, index, value):
        value = np.array(value, np.float32)
        with self.lock:
            if self.slots[index] is not None:
                raise ValueError(index)
            self.slots[index] = value
        return self

    def read(self, index):
        with self.lock:
            value, self.slots[index] = self.slots[index], None
        return value


class BaselineStack:
    def __init__(self):
        self.lock, self.items = threading.Lock(), []

    def push(self, value):
        value = np.array(value, np.float32)
        with self.lock:
            self.items.append(value)

    def pop(self):
        with self.lock:
            return self.items.pop()


def get_target(implementation, element):
    return {"by hand": 2 if element == SMALL else 1, "TensorFlow": 10}.get(implementation)


parametrize_case = pytest.mark.parametrize(
    ("implementation", "element"),
    [*((c, e) for e in SHAPES for c in ("tfqueues", "by hand")), ("TensorFlow", SMALL)],
)


def write_and_read(make, value, count):
    array = make(count)
    for index in range(count):
        array = array.write(index, value)
    for index in range(count):
        array.read(index)


@parametrize_case
def test_tensor_array(measure_throughput, implementation, element):
    value, count = np.ones(SHAPES[element], np.float32), COUNTS[element]
    make = (
        BaselineTensorArray
        if implementation == "by hand"
        else lambda size: tfq.TensorArray("float32", size)
    )
    if implementation == "TensorFlow":
        tf = pytest.importorskip("tensorflow")
        value, make = tf.constant(value), lambda size: tf.TensorArray(tf.float32, size)

    def run_round():
        write_and_read(make, value, count)

    workload = f"TensorArray write and read, {element}"
    measure_throughput(
        workload, implementation, lambda: run_round, count, get_target(implementation, element)
    )


@parametrize_case
def test_stack(measure_throughput, implementation, element):
    value, count = np.ones(SHAPES[element], np.float32), COUNTS[element]
    stack = BaselineStack() if implementation == "by hand" else tfq.Stack(None, "float32")

    def run_round():
        for _ in range(count):
            stack.push(value)
        for _ in range(count):
            stack.pop()

    if implementation == "TensorFlow":
        tf = pytest.importorskip("tensorflow")
        handle, value = tf.raw_ops.StackV2(max_size=-1, elem_type=tf.float32), tf.constant(value)

        def run_round():
            for _ in range(count):
                tf.raw_ops.StackPushV2(handle=handle, elem=value)
            for _ in range(count):
                tf.raw_ops.StackPopV2(handle=handle, elem_type=tf.float32)

    measure_throughput(
        f"Stack push and pop, {element}",
        implementation,
        lambda: run_round,
        count,
        get_target(implementation, element),
    )


@pytest.mark.parametrize(("name", "count"), [("tfqueues", 10_000), ("10 times the slots", 100_000)])
def test_tensor_array_at_ten_times_the_size(measure_throughput, name, count):
    value = np.ones(32, np.float32)

    def run_round():
        write_and_read(lambda size: tfq.TensorArray("float32", size), value, count)

    measure_throughput("TensorArray of 10,000 slots", name, lambda: run_round, count)
