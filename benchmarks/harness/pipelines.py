"""Producer threads and one consumer, which run identically for every implementation."""

import itertools
import threading

import numpy as np
import pytest

BATCH_SIZE = 64
SMALL_CAPACITY = 1024

parametrize_producers = pytest.mark.parametrize("producers", [1, 4])


def make_small_elements(count=4096):
    rng = np.random.default_rng(0)
    return [(rng.random(32, np.float32), label % 10) for label in range(count)]


def repeat_elements(elements, count):
    return list(itertools.islice(itertools.cycle(elements), count))


def make_producer_threads(put, elements, producers):
    def produce(shard):
        for element in shard:
            put(element)

    shards = [elements[index::producers] for index in range(producers)]
    return [threading.Thread(target=produce, args=(shard,), daemon=True) for shard in shards]


def make_round(put, consume, elements, producers):
    """Return a round in which producers `put` all `elements`, and `consume` returns their count."""
    threads = make_producer_threads(put, elements, producers)

    def run_round():
        for thread in threads:
            thread.start()
        assert consume() == len(elements)
        for thread in threads:
            thread.join()

    return run_round


def make_consumer(take_batch, count, size=BATCH_SIZE):
    """Return a consumer that calls `take_batch` until it has received `count` labels."""
    return lambda: sum(len(take_batch()[-1]) for _ in range(count // size))


def make_batch_reader(get, size=BATCH_SIZE):
    """Return a function that batches `size` pairs from `get`.

    `np.array` is faster than `np.stack` on small arrays.
    """

    def take_batch():
        values, labels = zip(*[get() for _ in range(size)], strict=False)
        return np.array(values), np.array(labels)

    return take_batch
