"""Queues with `overflow="drop_oldest"`."""

import weakref
from functools import partial

import numpy as np
import pytest
from support.callers import run_concurrently
from support.queues import drain_queue, make_int_queue

import tfqueues as tfq
from tfqueues.errors import DeadlineExceededError, InvalidArgumentError, ResourceExhaustedError

DROP_OLDEST = {"overflow": "drop_oldest"}


@pytest.mark.parametrize("limits", [{"capacity": 3}, {"capacity": None, "memory_limit": 24}])
def test_oldest_elements_are_dropped_and_counted(limits):
    queue = make_int_queue(**limits, **DROP_OLDEST)
    queue.enqueue_many(np.arange(5000), timeout=0)
    queue.enqueue(-1, timeout=0)
    with queue.reserve(timeout=0) as slot:
        slot[0] = -2
    statistics = queue.statistics()
    assert (statistics.enqueued, statistics.dropped) == (5002, 4999)
    assert drain_queue(queue) == [4999, -1, -2]


def test_nothing_is_dropped_while_larger_batch_is_waiting(caller):
    queue = make_int_queue(2, **DROP_OLDEST)
    batch = caller.block(queue, "dequeue_many", 5)
    queue.enqueue_many(np.arange(5))
    assert batch.result().tolist() == list(range(5))


def test_batch_raises_when_memory_limit_forces_drops(caller):
    queue = tfq.FIFOQueue(None, "string", [()], memory_limit=100, **DROP_OLDEST)
    batch = caller.block(queue, "dequeue_many", 3)
    queue.enqueue_many([[b"x" * 20] * 3])
    with pytest.raises(ResourceExhaustedError):
        batch.result()


def test_reservation_is_never_dropped():
    queue = make_int_queue(1, **DROP_OLDEST)
    with queue.reserve(), pytest.raises(DeadlineExceededError):
        queue.enqueue(1, timeout=0)


def test_rejected_element_drops_nothing_and_dropped_element_is_released():
    queue, item = tfq.FIFOQueue(1, [object, "int64"], **DROP_OLDEST), {1}
    reference = weakref.ref(item)
    queue.enqueue((item, 0))
    del item
    with pytest.raises(TypeError):
        queue.enqueue((None, 0.5))
    assert reference() is not None
    queue.enqueue((None, 1))
    assert reference() is None
    with pytest.raises(InvalidArgumentError, match="overflow"):
        make_int_queue(1, overflow="drop")


@pytest.mark.usefixtures("frequent_switches")
def test_every_element_is_delivered_intact_or_counted_as_dropped():
    queue = tfq.FIFOQueue(2, "int64", [(20_000,)], **DROP_OLDEST)

    def produce(start):
        for value in range(start, start + 1000):
            queue.enqueue(np.full(20_000, value))

    def produce_all():
        with queue:
            run_concurrently(
                *(partial(produce, 1000 * producer_index) for producer_index in range(4))
            )

    _, received = run_concurrently(produce_all, lambda: [set(row[::999]) for row in queue])
    assert all(len(values) == 1 for values in received)
    assert len(set().union(*received)) == len(received) == 4000 - queue.statistics().dropped
