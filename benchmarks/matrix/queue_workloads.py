"""The matrix's queue workloads, in which producers and consumers run concurrently.

Each baseline has tfqueues' guarantees: it is bounded, and copies and converts each element.
"""

import itertools
import queue
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import tfqueues as tfq

BATCH_SIZE = 24


def copy_pair(pair):
    return np.array(pair[0], np.float32), int(pair[1])


def stack_pairs(pairs):
    values, labels = zip(*pairs, strict=True)
    return np.array(values), np.array(labels)


def make_fifo_queue(x, capacity):
    return tfq.FIFOQueue(capacity, ["float32", "int64"], [x.shape, ()])


@dataclass
class QueueWorkload:
    element: Callable = lambda x: (x, 1)
    make: Callable = make_fifo_queue
    snapshot: Callable = copy_pair
    collate: Callable = stack_pairs
    sizes: tuple = (BATCH_SIZE,)
    """The cycle of batch sizes."""
    rows: int = 0
    """The number of rows in each `enqueue_many`, or 0 to use `enqueue`."""
    capacity: int | None = None
    producers: int = 1
    consumers: int = 1
    has_busy_thread: bool = False
    """Whether a CPU-bound Python thread runs concurrently."""
    take: str = "dequeue_many"
    reserves: bool = False
    backend: Callable = queue.Queue

    @property
    def is_slow_to_start(self):
        """Whether a short round across processes would mostly measure connection setup."""
        return self.producers > 1 or self.has_busy_thread

    def get_capacity(self, x):
        return self.capacity or (1000 if x.nbytes < 100_000 else 100)

    def make_tfqueues_put(self, channel, x):
        element = self.element(x)
        if self.rows:
            return partial(channel.enqueue_many, stack_pairs([element] * self.rows))

        def write_in_place():
            with channel.reserve() as slot:
                slot[...] = element

        return write_in_place if self.reserves else partial(channel.enqueue, element)

    def make_baseline_put(self, put, x):
        element, snapshot = self.element(x), self.snapshot
        if not self.rows:
            return lambda: put(snapshot(element))
        columns = stack_pairs([element] * self.rows)
        return lambda: [put(row) for row in zip(*map(np.array, columns), strict=True)]


def make_nested_element(x):
    return {"inputs": {"pixels": x, "mask": x[..., 0] > 0}, "label": 1, "weight": 0.5}


def copy_nested_element(element):
    return (
        np.array(element["inputs"]["pixels"]),
        np.array(element["inputs"]["mask"]),
        element["label"],
        element["weight"],
    )


def collate_nested(rows):
    pixels, mask, label, weight = map(np.array, zip(*rows, strict=True))
    return {"inputs": {"pixels": pixels, "mask": mask}, "label": label, "weight": weight}


def collate_strings(pairs):
    texts, labels = zip(*pairs, strict=True)
    return np.array(texts, object), np.array(labels)


def pad_pairs(pairs):
    shape = len(pairs), max(len(values) for values, _ in pairs), *pairs[0][0].shape[1:]
    batch = np.zeros(shape, np.float32)
    for row, (values, _) in zip(batch, pairs, strict=True):
        row[: len(values)] = values
    return batch, np.array([label for _, label in pairs])


def as_tensor(x):
    import torch

    return torch.from_numpy(x), 1


class ShuffleQueue(queue.Queue):
    def _init(self, maxsize):
        self.queue = []

    def _get(self):
        items, index = self.queue, random.randrange(len(self.queue))
        items[index], items[-1] = items[-1], items[index]
        return items.pop()


_sequence_numbers = itertools.count()
QUEUE_WORKLOADS = {
    "pairs": QueueWorkload(),
    "nested dicts": QueueWorkload(
        make_nested_element,
        lambda x, capacity: tfq.FIFOQueue.like(make_nested_element(x), capacity),
        copy_nested_element,
        collate_nested,
    ),
    "strings": QueueWorkload(
        lambda x: (x.tobytes(), 1),
        lambda x, capacity: tfq.FIFOQueue(capacity, ["string", "int64"], [(), ()]),
        lambda pair: (bytes(pair[0]), int(pair[1])),
        collate_strings,
    ),
    "a cast": QueueWorkload(lambda x: (x.astype(np.float64), 1)),
    "strided arrays": QueueWorkload(lambda x: (np.repeat(x, 2, -1)[..., ::2], 1)),
    "torch tensors": QueueWorkload(
        as_tensor, snapshot=lambda pair: (pair[0].numpy().copy(), int(pair[1]))
    ),
    "enqueue_many": QueueWorkload(rows=12),
    "reserve": QueueWorkload(reserves=True),
    "dequeue": QueueWorkload(take="dequeue", sizes=(1,), collate=lambda pairs: pairs[0]),
    "changing batch sizes": QueueWorkload(sizes=(1, 37, 5, 53)),
    "capacity 1": QueueWorkload(capacity=1),
    "16 producers, 4 consumers": QueueWorkload(producers=16, consumers=4),
    "beside a busy thread": QueueWorkload(has_busy_thread=True),
    "padding": QueueWorkload(
        make=lambda x, n: tfq.PaddingFIFOQueue(n, ["float32", "int64"], [(None, *x.shape[1:]), ()]),
        collate=pad_pairs,
    ),
    "priority": QueueWorkload(
        lambda x: (1, x),
        lambda x, capacity: tfq.PriorityQueue(capacity, "float32", [x.shape]),
        lambda pair: (int(pair[0]), next(_sequence_numbers), np.array(pair[1], np.float32)),
        lambda rows: stack_pairs([(values, priority) for priority, _, values in rows]),
        backend=queue.PriorityQueue,
    ),
    "shuffle": QueueWorkload(
        make=lambda x, n: tfq.RandomShuffleQueue(n, 0, ["float32", "int64"], [x.shape, ()]),
        backend=ShuffleQueue,
    ),
}
