"""Small elements from producer threads to a task on asyncio."""

import asyncio
from functools import partial

import culsans
import janus
import numpy as np
import pytest

import tfqueues as tfq
from benchmarks.harness.pipelines import (
    BATCH_SIZE,
    SMALL_CAPACITY,
    make_round,
    make_small_elements,
    parametrize_producers,
    repeat_elements,
)

ELEMENT_COUNT = 2048 * BATCH_SIZE

parametrize_baseline = pytest.mark.parametrize(
    "baseline", [janus, culsans], ids=["janus", "culsans"]
)


def prepare_round(connect, consumer, producers):
    put, source = connect()
    elements = repeat_elements(make_small_elements(), ELEMENT_COUNT)
    return make_round(put, lambda: asyncio.run(consumer(source)), elements, producers)


def connect_tfqueues():
    channel = tfq.FIFOQueue(SMALL_CAPACITY, ["float32", "int64"], [(32,), ()])
    return channel.enqueue, tfq.async_.wrap(channel)


def connect_baseline(baseline):
    channel = baseline.Queue(SMALL_CAPACITY)
    return channel.sync_q.put, channel.async_q


async def consume_tfqueues_batches(channel):
    total = 0
    while total < ELEMENT_COUNT:
        _, labels = await channel.dequeue_many(BATCH_SIZE)
        total += len(labels)
    return total


async def consume_baseline_batches(channel):
    total = 0
    while total < ELEMENT_COUNT:
        pairs = []
        while len(pairs) < BATCH_SIZE:
            # Reading the available elements without `await` is faster, but never yields.
            ready = min(channel.qsize(), BATCH_SIZE - len(pairs))
            pairs += (
                [channel.get_nowait() for _ in range(ready)] if ready else [await channel.get()]
            )
        values, labels = zip(*pairs, strict=False)
        _, labels = np.array(values), np.array(labels)
        total += len(labels)
    return total


async def consume_tfqueues_elements(channel):
    for _ in range(ELEMENT_COUNT):
        await channel.dequeue()
    return ELEMENT_COUNT


async def consume_baseline_elements(channel):
    for _ in range(ELEMENT_COUNT):
        await channel.get()
    return ELEMENT_COUNT


@parametrize_producers
def test_batches(measure_throughput, producers):
    prepare = partial(prepare_round, connect_tfqueues, consume_tfqueues_batches, producers)
    measure_throughput(f"await batches, {producers}p", "tfqueues", prepare, ELEMENT_COUNT)


@parametrize_producers
@parametrize_baseline
def test_baseline_batches(measure_throughput, producers, baseline):
    prepare = partial(
        prepare_round, partial(connect_baseline, baseline), consume_baseline_batches, producers
    )
    measure_throughput(f"await batches, {producers}p", baseline.__name__, prepare, ELEMENT_COUNT, 8)


@parametrize_producers
def test_elements(measure_throughput, producers):
    prepare = partial(prepare_round, connect_tfqueues, consume_tfqueues_elements, producers)
    measure_throughput(f"await elements, {producers}p", "tfqueues", prepare, ELEMENT_COUNT)


@parametrize_producers
@parametrize_baseline
def test_baseline_elements(measure_throughput, producers, baseline):
    prepare = partial(
        prepare_round, partial(connect_baseline, baseline), consume_baseline_elements, producers
    )
    measure_throughput(
        f"await elements, {producers}p", baseline.__name__, prepare, ELEMENT_COUNT, 2
    )
