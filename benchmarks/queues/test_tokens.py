"""Sequences of 5 to 200 tokens, to padded batches of 32."""

import queue
from functools import partial

import numpy as np

import tfqueues as tfq
from benchmarks.harness.pipelines import (
    SMALL_CAPACITY,
    make_consumer,
    make_round,
    parametrize_producers,
    repeat_elements,
)

BATCH_SIZE = 32
ELEMENT_COUNT = 4096 * BATCH_SIZE


def make_sequences():
    rng = np.random.default_rng(0)
    lengths = rng.integers(5, 201, 4096)
    return repeat_elements(
        [rng.integers(0, 30_000, length, np.int32) for length in lengths], ELEMENT_COUNT
    )


@parametrize_producers
def test_tfqueues(measure_throughput, producers):
    elements = make_sequences()

    def prepare():
        channel = tfq.PaddingFIFOQueue(SMALL_CAPACITY, "int32", [(None,)])
        take_batch = partial(channel.dequeue_many, BATCH_SIZE, return_lengths=True)
        return make_round(
            channel.enqueue,
            make_consumer(take_batch, ELEMENT_COUNT, BATCH_SIZE),
            elements,
            producers,
        )

    measure_throughput(f"padded tokens, {producers}p", "tfqueues", prepare, ELEMENT_COUNT)


@parametrize_producers
def test_queue_and_numpy(measure_throughput, producers):
    elements = make_sequences()

    def prepare():
        channel = queue.Queue(SMALL_CAPACITY)
        get = channel.get

        def take_batch():
            rows = [get() for _ in range(BATCH_SIZE)]
            lengths = list(map(len, rows))
            batch = np.zeros((BATCH_SIZE, max(lengths)), np.int32)
            for index, row in enumerate(rows):
                batch[index, : lengths[index]] = row
            return batch, lengths

        return make_round(
            channel.put, make_consumer(take_batch, ELEMENT_COUNT, BATCH_SIZE), elements, producers
        )

    measure_throughput(
        f"padded tokens, {producers}p", "Queue + NumPy padding", prepare, ELEMENT_COUNT, 3
    )
