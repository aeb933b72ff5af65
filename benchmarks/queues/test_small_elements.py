"""Small elements, enqueued one at a time and dequeued in batches of 64.

Unless a test says otherwise, an element is a `float32[32]` and an integer label.
"""

import itertools
import queue
import random
import threading
from functools import partial

import numpy as np
import pytest

import tfqueues as tfq
from benchmarks.harness.pipelines import (
    BATCH_SIZE,
    SMALL_CAPACITY,
    make_batch_reader,
    make_consumer,
    make_round,
    make_small_elements,
    parametrize_producers,
    repeat_elements,
)

ELEMENT_COUNT = 4096 * BATCH_SIZE
MIN_AFTER_DEQUEUE = 512
SPEC = (["float32", "int64"], [(32,), ()])
# The implementations alternate after each timed round, because the host's speed varies.
parametrize_turns = pytest.mark.parametrize("turn", range(15))


def prepare_tfqueues_round(create_queue, elements, producers):
    channel = create_queue()
    consume = make_consumer(partial(channel.dequeue_many, BATCH_SIZE), len(elements))
    return make_round(channel.enqueue, consume, elements, producers)


def prepare_standard_round(create_queue, elements, producers):
    channel = create_queue()
    return make_round(
        channel.put,
        make_consumer(make_batch_reader(channel.get), len(elements)),
        elements,
        producers,
    )


@parametrize_producers
@pytest.mark.parametrize(
    ("name", "prepare_round", "create_queue", "target"),
    [
        ("tfqueues", prepare_tfqueues_round, partial(tfq.FIFOQueue, SMALL_CAPACITY, *SPEC), None),
        ("SimpleQueue + np.array", prepare_standard_round, queue.SimpleQueue, 2),
        ("Queue + np.array", prepare_standard_round, partial(queue.Queue, SMALL_CAPACITY), None),
    ],
    ids=["tfqueues", "SimpleQueue", "Queue"],
)
@parametrize_turns
def test_fifo(measure_throughput, producers, name, prepare_round, create_queue, target, turn):
    prepare = partial(
        prepare_round,
        create_queue,
        repeat_elements(make_small_elements(), ELEMENT_COUNT),
        producers,
    )
    measure_throughput(f"small FIFO, {producers}p", name, prepare, ELEMENT_COUNT, target, 1)


ELEMENT_FACTORIES = {
    "float64[4, 4], np.int32": lambda index: (np.full((4, 4), index, "f8"), np.int32(index)),
    "uint8[2, 3, 4], bool": lambda index: (np.full((2, 3, 4), index % 256, "u1"), index % 2 == 0),
    "np.float16, int": lambda index: (np.float16(index), index),
    "dict of int32[8], float": lambda index: {"x": np.full(8, index, "i4"), "y": float(index)},
}


@pytest.mark.parametrize("name", ["tfqueues", "SimpleQueue + np.array"])
@pytest.mark.parametrize("element_name", ELEMENT_FACTORIES)
@parametrize_turns
def test_fifo_with_other_dtypes_and_ranks(measure_throughput, name, element_name, turn):
    elements = repeat_elements(
        list(map(ELEMENT_FACTORIES[element_name], range(4096))), ELEMENT_COUNT
    )
    is_dict = isinstance(elements[0], dict)

    def prepare_tfqueues():
        channel = tfq.FIFOQueue.like(elements[0], SMALL_CAPACITY)
        dequeue = partial(channel.dequeue_many, BATCH_SIZE)
        take_batch = (lambda: [*dequeue().values()]) if is_dict else dequeue
        return make_round(channel.enqueue, make_consumer(take_batch, ELEMENT_COUNT), elements, 2)

    def prepare_simple_queue():
        channel = queue.SimpleQueue()
        get = channel.get

        def take_dict_batch():
            batch = [get() for _ in range(BATCH_SIZE)]
            return [np.array([element[key] for element in batch]) for key in ("x", "y")]

        take_batch = take_dict_batch if is_dict else make_batch_reader(get)
        return make_round(channel.put, make_consumer(take_batch, ELEMENT_COUNT), elements, 2)

    prepare, target = (prepare_tfqueues, None) if name == "tfqueues" else (prepare_simple_queue, 2)
    measure_throughput(f"small FIFO, 2p, {element_name}", name, prepare, ELEMENT_COUNT, target, 1)


@parametrize_producers
def test_fifo_tensorflow(measure_throughput, producers):
    tf = pytest.importorskip("tensorflow")
    # TensorFlow gets tensors, so its time excludes the conversion that tfqueues performs.
    elements = [(tf.constant(x), tf.constant(y, tf.int64)) for x, y in make_small_elements()]
    create_queue = partial(tf.queue.FIFOQueue, SMALL_CAPACITY, *SPEC)
    prepare = partial(prepare_tfqueues_round, create_queue, elements, producers)
    measure_throughput(f"small FIFO, {producers}p", "TensorFlow", prepare, len(elements), 100)


def add_priorities(count):
    rng = random.Random(0)
    return [
        (rng.randrange(1 << 20), x, y) for x, y in repeat_elements(make_small_elements(), count)
    ]


@parametrize_producers
def test_priority(measure_throughput, producers):
    create_queue = partial(tfq.PriorityQueue, SMALL_CAPACITY, *SPEC)
    prepare = partial(
        prepare_tfqueues_round, create_queue, add_priorities(ELEMENT_COUNT), producers
    )
    measure_throughput(f"priority, {producers}p", "tfqueues", prepare, ELEMENT_COUNT)


@parametrize_producers
def test_priority_queue(measure_throughput, producers):
    # The serial number prevents ties from comparing arrays. It is added outside the timing.
    serials = itertools.count()
    elements = [
        (priority, next(serials), x, y) for priority, x, y in add_priorities(ELEMENT_COUNT // 4)
    ]

    def prepare():
        channel = queue.PriorityQueue(SMALL_CAPACITY)
        get = channel.get

        def take_batch():
            priorities, _, values, labels = zip(*[get() for _ in range(BATCH_SIZE)], strict=False)
            return np.array(priorities), np.array(values), np.array(labels)

        return make_round(
            channel.put, make_consumer(take_batch, len(elements)), elements, producers
        )

    measure_throughput(
        f"priority, {producers}p", "PriorityQueue + np.array", prepare, len(elements), 4
    )


@parametrize_producers
def test_shuffle(measure_throughput, producers):
    def create_queue():
        channel = tfq.RandomShuffleQueue(SMALL_CAPACITY, MIN_AFTER_DEQUEUE, *SPEC, seed=0)
        for element in make_small_elements(MIN_AFTER_DEQUEUE):
            channel.enqueue(element)
        return channel

    prepare = partial(
        prepare_tfqueues_round,
        create_queue,
        repeat_elements(make_small_elements(), ELEMENT_COUNT),
        producers,
    )
    measure_throughput(f"shuffle, {producers}p", "tfqueues", prepare, ELEMENT_COUNT)


class LockedList:
    """A shuffle baseline that locks once per batch, and wakes a thread only when it can proceed."""

    def __init__(self):
        self.items = make_small_elements(MIN_AFTER_DEQUEUE)
        self.lock = threading.Lock()
        self.has_capacity = threading.Condition(self.lock)
        self.has_batch = threading.Condition(self.lock)

    def put(self, element):
        items = self.items
        with self.lock:
            while len(items) >= SMALL_CAPACITY:
                self.has_capacity.wait()
            items.append(element)
            if len(items) == MIN_AFTER_DEQUEUE + BATCH_SIZE:
                self.has_batch.notify()

    def take_batch(self):
        items, sampled, get_random = self.items, [], random.random
        with self.lock:
            while len(items) < MIN_AFTER_DEQUEUE + BATCH_SIZE:
                self.has_batch.wait()
            for size in range(len(items), len(items) - BATCH_SIZE, -1):
                index = int(get_random() * size)
                sampled.append(items[index])
                items[index] = items[-1]
                items.pop()
            self.has_capacity.notify_all()
        values, labels = zip(*sampled, strict=False)
        return np.array(values), np.array(labels)


@parametrize_producers
def test_shuffle_locked_list(measure_throughput, producers):
    elements = repeat_elements(make_small_elements(), ELEMENT_COUNT)

    def prepare():
        channel = LockedList()
        return make_round(
            channel.put, make_consumer(channel.take_batch, ELEMENT_COUNT), elements, producers
        )

    measure_throughput(
        f"shuffle, {producers}p", "locked list + np.array", prepare, ELEMENT_COUNT, 4
    )
