"""`reserve`: writing an element in place through a `Slot`."""

import gc
from collections import namedtuple

import numpy as np
import pytest
from support.queues import drain_queue, make_int_queue

import tfqueues as tfq
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
)

SLAB_WIDTH = 1024
for_all_storage_types = pytest.mark.parametrize(
    ("declared_width", "width"),
    [(4, 4), (SLAB_WIDTH, SLAB_WIDTH), (None, 9)],
    ids=["inline", "slab", "boxed"],
)


def create_vector_queue(width, capacity=8):
    return tfq.PaddingFIFOQueue(capacity, "int32", [(width,)])


def get_address(array):
    return array.__array_interface__["data"][0]


@for_all_storage_types
def test_slot_is_zero_initialized_and_published_on_exit(declared_width, width):
    queue = create_vector_queue(declared_width)
    for _ in range(3):
        queue.enqueue(np.full(width, 7))
        queue.dequeue()
        with queue.reserve(shapes=[(width,)]) as slot:
            slot[0][1] = 5
            assert len(queue) == 0
        assert queue.dequeue().tolist() == [0, 5] + [0] * (width - 2)


def test_batch_of_slots_is_not_copied():
    queue = create_vector_queue(SLAB_WIDTH)
    batches, written_addresses = queue.batches(4), []
    for value in range(4):
        with queue.reserve() as slot:
            np.add(np.zeros(SLAB_WIDTH, np.int32), value, out=slot[...])
            written_addresses.append(get_address(slot[0]))
    batch = next(batches)
    assert [get_address(row) for row in batch] == written_addresses
    assert batch[:, 0].tolist() == [0, 1, 2, 3]


@for_all_storage_types
@pytest.mark.parametrize("block_raises", [False, True])
def test_view_that_outlives_with_block_cannot_modify_elements(declared_width, width, block_raises):
    queue = create_vector_queue(declared_width)
    queue.batches(2)
    try:
        with queue.reserve(shapes=[(width,)]) as slot:
            view = memoryview(slot[0][:3])
            view[0] = 1
            if block_raises:
                raise KeyError
    except KeyError:
        queue.enqueue(np.ones(width, int))
    queue.enqueue(np.full(width, 2))
    view[0] = 99
    batch = queue.dequeue_many(2)
    view[0] = 98
    assert batch[:, 0].tolist() == [1, 2]


def test_exception_publishes_nothing_and_frees_capacity(caller):
    queue = make_int_queue(1)
    with pytest.raises(KeyError), queue.reserve() as slot:  # noqa: PT012
        slot[0] = 1
        producer = caller.block(queue, "enqueue", 2)
        raise KeyError
    producer.result()
    assert drain_queue(queue) == [2]


def test_open_reservation_does_not_delay_published_elements():
    queue = create_vector_queue(SLAB_WIDTH)
    batches = queue.batches(2, timeout=0)
    with queue.reserve() as slot:
        slot[0][:] = 3
        queue.enqueue_many(np.array([[1], [2]]).repeat(SLAB_WIDTH, 1))
        assert next(batches)[:, -1].tolist() == [1, 2]
    assert queue.dequeue()[-1] == 3


def test_reservation_counts_against_capacity_and_memory_limit():
    for queue in make_int_queue(1), make_int_queue(None, memory_limit=8):
        with queue.reserve(), pytest.raises(DeadlineExceededError), queue.reserve(timeout=0):
            pass
        assert len(queue) == 1
    with pytest.raises(ResourceExhaustedError):
        make_int_queue(None, memory_limit=7).reserve()


def test_close_waits_for_open_reservation(caller):
    queue = make_int_queue(5)
    with queue.reserve() as slot:
        slot[0] = 1
        close = caller.block(queue, "close")
    close.result()
    assert list(queue) == [1]


def test_publish_raises_after_cancel_pending_enqueues():
    queue = make_int_queue(5)
    with pytest.raises(CancelledError), queue.reserve():
        queue.close(cancel_pending_enqueues=True)
    assert (list(queue), queue.statistics().nbytes) == ([], 0)
    with pytest.raises(CancelledError), queue.reserve():
        pass


def test_reservation_is_not_published_between_rows_of_batch(caller):
    queue = make_int_queue(3)
    with queue.reserve() as slot:
        slot[0] = 99
        queue.enqueue_many(np.array([-1]))
        batch = caller.block(queue, "enqueue_many", np.arange(4))
    assert [queue.dequeue() for _ in range(6)] == [-1, 99, 0, 1, 2, 3]
    batch.result()


def test_garbage_collected_reservation_frees_capacity():
    queue = make_int_queue(1)
    queue.reserve().__enter__()
    gc.collect()
    queue.enqueue(1, timeout=0)
    assert drain_queue(queue) == [1]


def test_slot_has_nested_structure_and_accepts_strings_and_objects():
    Point = namedtuple("Point", "x y")
    queue = tfq.FIFOQueue.like({"at": Point(0.0, 0.0), "name": "", "extra": object}, 2)
    token = object()
    with queue.reserve() as slot:
        slot["at"].x = 1.5
        slot["at"][1] += 2
        slot["name"], slot["extra"] = "ab\0", token
    assert queue.dequeue() == {"at": Point(1.5, 2.0), "name": "ab\0", "extra": token}


def test_priority_written_in_place_determines_order():
    queue = tfq.PriorityQueue(5, "int64", [()])
    for priority in 2, 1, 3:
        with queue.reserve() as slot:
            slot[0] = priority
    assert queue.dequeue_many(3)[0].tolist() == [1, 2, 3]


def test_invalid_use_raises_descriptive_errors():
    queue = create_vector_queue(None)
    with pytest.raises(InvalidArgumentError, match="shapes="):
        queue.reserve()
    with pytest.raises(InvalidArgumentError, match=r"int32\[None\], got the shape \[2, 2\]"):
        queue.reserve(shapes=[(2, 2)])
    with pytest.raises(InvalidArgumentError, match="size in advance"):
        tfq.FIFOQueue(1, "string", [()], memory_limit=99).reserve()
    reservation = queue.reserve(shapes=[(2,)])
    with reservation as slot:
        with pytest.raises(InvalidArgumentError, match=r"reserved the shape \[2\], got \[1\]"):
            slot[0] = [1]
        with pytest.raises(TypeError):
            slot[0] = [0.5, 0.5]
        with pytest.raises(KeyError):
            slot[1]
    with pytest.raises(FailedPreconditionError):
        slot[0]
    with pytest.raises(FailedPreconditionError), reservation:
        pass
    assert len(queue) == 1
