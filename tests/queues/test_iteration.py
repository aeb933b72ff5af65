"""Iteration over a queue's elements and batches."""

import pickle

import pytest
from support.queues import make_int_queue

from tfqueues.errors import DeadlineExceededError, InvalidArgumentError, ProducerError


def test_iteration_ends_at_close():
    with make_int_queue(10, 1, 2, 3) as queue:
        pass
    assert list(queue) == [1, 2, 3]


@pytest.mark.parametrize(
    ("drop_remainder", "batches", "remaining_count"),
    [(False, [[1, 2], [3]], 0), (True, [[1, 2]], 1)],
)
def test_batches_end_at_close(drop_remainder, batches, remaining_count):
    queue = make_int_queue(10, 1, 2, 3)
    queue.close()
    assert [batch.tolist() for batch in queue.batches(2, drop_remainder=drop_remainder)] == batches
    assert len(queue) == remaining_count


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_iteration_over_failed_queue_raises_producer_error(drop_remainder):
    queue = make_int_queue(10, 1, 2, 3)
    queue.fail(OSError())
    with pytest.raises(ProducerError):
        list(queue.batches(2, drop_remainder))


def test_exception_in_with_block_fails_queue():
    with pytest.raises(KeyError), make_int_queue(10) as queue:
        raise KeyError
    with pytest.raises(ProducerError):
        list(queue)


def test_iterator_continues_after_timeout():
    queue = make_int_queue(10, 1)
    batches = queue.batches(2, timeout=0)
    with pytest.raises(DeadlineExceededError):
        next(batches)
    queue.enqueue(2)
    assert next(batches).tolist() == [1, 2]


def test_batch_size_zero_is_rejected():
    with pytest.raises(InvalidArgumentError):
        make_int_queue(10).batches(0)


def test_empty_queue_is_truthy():
    assert make_int_queue(1)
    assert len(make_int_queue(1)) == 0


def test_pickling_queue_raises():
    with pytest.raises(TypeError, match="one process"):
        pickle.dumps(make_int_queue(1))
