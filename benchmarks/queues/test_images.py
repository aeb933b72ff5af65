"""Labeled images to batches of 64, through a queue with a capacity of four batches."""

import queue
from functools import partial

import numpy as np
import pytest

import tfqueues as tfq
from benchmarks.harness.pipelines import (
    BATCH_SIZE,
    make_batch_reader,
    make_consumer,
    make_round,
    parametrize_producers,
    repeat_elements,
)

CAPACITY = 4 * BATCH_SIZE
ELEMENT_COUNT = 64 * BATCH_SIZE
SHAPE = (224, 224, 3)

parametrize_size = pytest.mark.parametrize(
    ("size", "dtype"), [("150 KB", "uint8"), ("600 KB", "float32")], ids=["150KB", "600KB"]
)


def make_images(dtype, count):
    """Return four images repeated, so that they are in the CPU cache like newly decoded ones."""
    return repeat_elements([(np.full(SHAPE, label, dtype), label) for label in range(4)], count)


def make_image_queue(dtype, capacity=CAPACITY):
    return tfq.FIFOQueue(capacity, [dtype, "int64"], [SHAPE, ()])


@parametrize_producers
@parametrize_size
def test_tfqueues(measure_throughput, producers, size, dtype):
    channel, elements = make_image_queue(dtype), make_images(dtype, ELEMENT_COUNT)
    consume = make_consumer(channel.batches(BATCH_SIZE).__next__, ELEMENT_COUNT)
    prepare = partial(make_round, channel.enqueue, consume, elements, producers)
    measure_throughput(f"{size} images, {producers}p", "tfqueues", prepare, ELEMENT_COUNT)


@parametrize_producers
@parametrize_size
@pytest.mark.parametrize("batches", [4, 1])
def test_one_warm_copy(measure_throughput, producers, size, dtype, batches):
    """Measure one thread that copies the images into a ring buffer, with no consumer.

    Four batches are the queue's capacity. A one-batch buffer has better cache locality than any
    queue can, because a consumer holds one batch while the next is written.
    """
    rows = repeat_elements(list(np.ones((batches * BATCH_SIZE, *SHAPE), dtype)), ELEMENT_COUNT)
    pairs = [
        (row, image)
        for row, (image, _) in zip(rows, make_images(dtype, ELEMENT_COUNT), strict=True)
    ]

    def run_round():
        for row, image in pairs:
            row[...] = image

    name = f"warm copy, {batches}-batch buffer"
    measure_throughput(f"{size} images, {producers}p", name, lambda: run_round, ELEMENT_COUNT, 0.9)


@parametrize_producers
@parametrize_size
def test_snapshotting_queue(measure_throughput, producers, size, dtype):
    elements = make_images(dtype, ELEMENT_COUNT // 2)

    def prepare():
        channel = queue.Queue(CAPACITY)
        consume = make_consumer(make_batch_reader(channel.get), len(elements))
        return make_round(
            lambda pair: channel.put((pair[0].copy(), pair[1])), consume, elements, producers
        )

    measure_throughput(
        f"{size} images, {producers}p", "Queue + copy + np.array", prepare, len(elements), 2
    )


@parametrize_size
def test_ready_batch(measure_throughput, size, dtype):
    channel = make_image_queue(dtype)
    take_batch = channel.batches(BATCH_SIZE).__next__

    def prepare():
        for element in make_images(dtype, CAPACITY):
            channel.enqueue(element)
        return make_consumer(take_batch, CAPACITY)

    measure_throughput(f"ready batch of {size} images", "tfqueues", prepare, CAPACITY)


@parametrize_size
def test_ready_batch_np_stack(measure_throughput, size, dtype):
    ready = [image.copy() for image, _ in make_images(dtype, BATCH_SIZE)]
    run_round = make_consumer(lambda: [np.stack(ready)], CAPACITY)
    measure_throughput(f"ready batch of {size} images", "np.stack", lambda: run_round, CAPACITY, 20)
