"""Blocking, timeouts, cancellation and closing behave identically through every interface."""

import time

import numpy as np
import pytest
from support.callers import Interrupted
from support.queues import drain_queue, make_int_queue
from support.waiting import count_waiters, wait_until

import tfqueues as tfq
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    OutOfRangeError,
    ProducerError,
    ResourceExhaustedError,
)

QUEUE_FACTORIES = {
    "fifo": lambda capacity: tfq.FIFOQueue(capacity, ["int64", "int64"], [(), ()]),
    "padding": lambda capacity: tfq.PaddingFIFOQueue(capacity, ["int64", "int64"], [(), ()]),
    "priority": lambda capacity: tfq.PriorityQueue(capacity, ["int64"], [()]),
    "shuffle": lambda capacity: tfq.RandomShuffleQueue(capacity, 0, ["int64", "int64"], [(), ()]),
}
for_all_queue_types = pytest.mark.parametrize(
    "create_queue", QUEUE_FACTORIES.values(), ids=QUEUE_FACTORIES
)


def make_rows(*values):
    return np.array(values, np.int64)


def make_pairs(count):
    return [np.arange(count)] * 2


def test_consumers_are_served_in_arrival_order(caller):
    queue = make_int_queue(10)
    batch = caller.block(queue, "dequeue_many", 3)
    first, second = caller.block(queue, "dequeue"), caller.block(queue, "dequeue")
    for value in range(1, 6):
        queue.enqueue(value)
    assert (batch.result().tolist(), first.result(), second.result()) == ([1, 2, 3], 4, 5)


def test_producers_are_served_in_arrival_order_and_batches_stay_contiguous(caller):
    queue = make_int_queue(1, 0)
    calls = [("enqueue", 1), ("enqueue_many", make_rows(2, 3, 4)), ("enqueue", 5)]
    pending_calls = [caller.block(queue, *call) for call in calls]
    assert [queue.dequeue() for _ in range(6)] == [0, 1, 2, 3, 4, 5]
    assert [pending.result() for pending in pending_calls] == [None] * 3


def test_running_producer_does_not_split_blocked_batch(caller):
    queue = make_int_queue(2)
    batch = caller.block(queue, "enqueue_many", make_rows(*range(6)))
    for expected in range(4):
        assert queue.dequeue() == expected
        with pytest.raises(DeadlineExceededError):
            queue.enqueue(99, timeout=0)
    batch.result()
    assert drain_queue(queue) == [4, 5]


@for_all_queue_types
@pytest.mark.parametrize("method", ["dequeue_many", "dequeue_up_to"])
@pytest.mark.parametrize("timeout", [0, 0.01])
def test_batch_dequeue_timeout_removes_nothing(caller, create_queue, method, timeout):
    queue = create_queue(10)
    queue.enqueue_many(make_pairs(3))
    with pytest.raises(TimeoutError, match=r"5 elements \(3 stored\)"):
        caller.call(queue, method, 5, timeout=timeout)
    assert (len(queue), count_waiters(queue)) == (3, 0)


@for_all_queue_types
def test_batch_size_may_exceed_capacity(caller, create_queue):
    queue = create_queue(2)
    batch = caller.block(queue, "dequeue_many", 7)
    queue.enqueue_many(make_pairs(7), timeout=20)
    assert sorted(batch.result()[0]) == list(range(7))


def test_elements_admitted_for_large_batch_remain_after_cancellation(caller):
    queue = make_int_queue(2)
    batch = caller.block(queue, "dequeue_many", 7)
    queue.enqueue_many(make_rows(*range(5)))
    batch.cancel()
    with pytest.raises(Interrupted):
        batch.result()
    with pytest.raises(DeadlineExceededError):
        queue.enqueue(5, timeout=0)
    assert drain_queue(queue) == list(range(5))


def test_next_waiter_proceeds_when_first_is_cancelled(caller):
    queue = make_int_queue(10)
    batch, single = caller.block(queue, "dequeue_many", 5), caller.block(queue, "dequeue")
    queue.enqueue(1)
    batch.cancel()
    assert single.result() == 1


def test_timed_out_or_cancelled_enqueue_stores_nothing(caller):
    queue = make_int_queue(1, 0)
    with pytest.raises(DeadlineExceededError, match="fifo_queue"):
        caller.call(queue, "enqueue", 1, 0.01)
    pending = caller.block(queue, "enqueue", 2)
    pending.cancel()
    with pytest.raises(Interrupted):
        pending.result()
    assert drain_queue(queue) == [0]


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_enqueue_many_timeout_reports_stored_row_count(caller, timeout):
    queue = make_int_queue(3, 0)
    with pytest.raises(DeadlineExceededError) as raised:
        caller.call(queue, "enqueue_many", make_rows(1, 2, 3, 4), timeout=timeout)
    assert raised.value.enqueued == 2
    assert drain_queue(queue) == [0, 1, 2]


def test_cancelled_enqueue_many_reports_row_count_and_unblocks_producers(caller):
    queue = make_int_queue(2)
    batch = caller.block(queue, "enqueue_many", make_rows(1, 2, 3))
    other = caller.block(queue, "enqueue", 9)
    batch.cancel()
    with pytest.raises(Interrupted) as raised:
        batch.result()
    assert raised.value.__cause__.enqueued == 2
    assert queue.dequeue() == 1
    other.result()
    assert drain_queue(queue) == [2, 9]


def test_empty_calls_bypass_waiters_and_succeed_after_close(caller):
    queue = make_int_queue(1, 0)
    blocked = caller.block(queue, "enqueue", 1)
    for _ in range(2):
        caller.call(queue, "enqueue_many", make_rows())
        assert caller.call(queue, "dequeue_many", 0).shape == (0,)
        queue.close(True)
    with pytest.raises(CancelledError):
        blocked.result()


def test_all_rows_that_fit_are_stored_before_waiter_is_served(caller):
    queue = tfq.PriorityQueue(10, "int64", [()])
    pending = caller.block(queue, "dequeue")
    queue.enqueue_many([[3, 2, 1], [0, 0, 0]])
    assert pending.result()[0] == 1


def test_close_disables_min_after_dequeue(caller):
    queue = tfq.RandomShuffleQueue(10, 3, "int64", [()])
    queue.enqueue_many(make_rows(1, 2, 3, 4))
    pending = caller.block(queue, "dequeue_many", 2)
    queue.close()
    assert (len(pending.result()), len(queue)) == (2, 2)


def test_large_batch_is_not_starved_by_barging_calls(caller):
    queue = make_int_queue(4)
    batch = caller.block(queue, "dequeue_many", 3)
    barge_count = 0
    with pytest.raises(DeadlineExceededError):  # noqa: PT012
        for barge_count in range(10_000):
            queue.enqueue(barge_count)
            queue.dequeue(timeout=0)
    queue.enqueue_many(make_rows(-1, -2))
    assert batch.result().tolist() == [barge_count, -1, -2]


def test_reshaping_array_does_not_affect_blocked_enqueue(caller):
    queue, value = tfq.FIFOQueue(1, "int64", [(1024,)]), np.arange(1024)
    queue.enqueue(value * 0)
    pending = caller.block(queue, "enqueue", value)
    value.resize((2, 512), refcheck=False)
    queue.dequeue()
    pending.result()
    assert queue.dequeue().tolist() == list(range(1024))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (("enqueue", 1.5), TypeError),
        (("enqueue", [1, 2]), ValueError),
        (("enqueue", 1, -1), ValueError),
        (("enqueue", 1, float("nan")), ValueError),
        (("enqueue", 1, "1 second"), TypeError),
        (("enqueue_many", [[1, 2**63]]), ValueError),
        (("dequeue", -1), ValueError),
        (("dequeue_many", -1), InvalidArgumentError),
        (("dequeue_many", 1.0), TypeError),
        (("dequeue_up_to", 2**70), InvalidArgumentError),
        (("dequeue_batch", 2, -1.0), InvalidArgumentError),
        (("dequeue_batch", 2, 0, 3), InvalidArgumentError),
        (("dequeue_batch", 2, 0, 0), InvalidArgumentError),
        (("close", False, -1), InvalidArgumentError),
        (("fail", "not an exception"), TypeError),
    ],
)
def test_invalid_arguments_change_nothing(caller, call, error):
    queue = make_int_queue(5, 7)
    before = queue.statistics()
    with pytest.raises(error):
        caller.call(queue, *call)
    assert (queue.statistics(), queue.is_closed()) == (before, False)


class TestClose:
    @for_all_queue_types
    def test_close_wakes_every_consumer(self, caller, create_queue):
        queue = create_queue(5)
        calls = [("dequeue",), ("dequeue_many", 2), ("dequeue_up_to", 2), ("dequeue_batch", 2)]
        pending_calls = [caller.block(queue, *call) for call in calls]
        caller.call(queue, "close")
        for pending in pending_calls:
            with pytest.raises(OutOfRangeError):
                pending.result()

    @for_all_queue_types
    def test_unfillable_batch_leaves_elements_for_next_consumer(self, caller, create_queue):
        queue = create_queue(5)
        queue.enqueue_many(make_pairs(2))
        exact, short = (
            caller.block(queue, "dequeue_many", 3),
            caller.block(queue, "dequeue_up_to", 3),
        )
        queue.close()
        with pytest.raises(OutOfRangeError):
            exact.result()
        assert sorted(short.result()[0]) == [0, 1]

    def test_close_waits_for_earlier_producers_and_rejects_later_ones(self, caller):
        queue = make_int_queue(1, 0)
        earlier, close = caller.block(queue, "enqueue", 1), caller.block(queue, "close")
        later = caller.block(queue, "enqueue", 2)
        assert not queue.is_closed()
        assert list(queue) == [0, 1]
        assert earlier.result() is close.result() is None
        with pytest.raises(CancelledError):
            later.result()

    def test_close_timeout_leaves_queue_open(self, caller):
        queue = make_int_queue(1, 0)
        producer = caller.block(queue, "enqueue", 1)
        with pytest.raises(DeadlineExceededError):
            caller.call(queue, "close", timeout=0.01)
        assert queue.dequeue() == 0
        producer.result()
        assert not queue.is_closed()

    def test_cancel_pending_enqueues_keeps_stored_elements(self, caller):
        queue = make_int_queue(2)
        batch = caller.block(queue, "enqueue_many", make_rows(1, 2, 3))
        others = [caller.block(queue, "enqueue", 4), caller.block(queue, "close")]
        caller.call(queue, "close", True)
        for pending, enqueued in zip([batch, *others], [2, 0, 0], strict=True):
            with pytest.raises(CancelledError) as raised:
                pending.result()
            assert raised.value.enqueued == enqueued
        caller.call(queue, "close")
        assert list(queue) == [1, 2]

    def test_fail_lets_consumers_drain_then_raises_producer_error(self, caller):
        queue, cause = make_int_queue(1, 0), OSError("disk")
        producer = caller.block(queue, "enqueue", 1)
        caller.call(queue, "fail", cause)
        queue.fail(KeyError("a second failure is ignored"))
        queue.close()
        with pytest.raises(CancelledError):
            producer.result()
        assert caller.call(queue, "dequeue_up_to", 5).tolist() == [0]
        for call in [("dequeue",), ("dequeue_batch", 2)]:
            with pytest.raises(ProducerError, match="disk") as raised:
                caller.call(queue, *call)
            assert repr(raised.value.__cause__) == repr(cause)
            assert not isinstance(raised.value, OutOfRangeError)


class TestDequeueBatch:
    def test_default_returns_available_elements(self, caller):
        queue = make_int_queue(10, 1, 2, 3)
        assert caller.call(queue, "dequeue_batch", 2).tolist() == [1, 2]
        assert caller.call(queue, "dequeue_batch", 2).tolist() == [3]

    def test_full_batch_does_not_wait(self, caller):
        queue = make_int_queue(2, 1)
        pending = caller.block(queue, "dequeue_batch", 3, max_wait=1000)
        queue.enqueue_many(make_rows(2, 3))
        assert pending.result().tolist() == [1, 2, 3]

    @for_all_queue_types
    def test_max_wait_starts_at_enqueue_of_oldest_element(self, caller, create_queue):
        queue = create_queue(10)
        pending = caller.block(queue, "dequeue_batch", 5, max_wait=0.05)
        started_at = time.monotonic()
        queue.enqueue_many(make_pairs(2))
        assert len(pending.result()[0]) == 2
        assert time.monotonic() - started_at >= 0.05

    @for_all_queue_types
    def test_element_older_than_max_wait_is_returned_immediately(self, caller, create_queue):
        queue = create_queue(10)
        queue.enqueue([5, 5])
        with pytest.raises(DeadlineExceededError):
            queue.dequeue_many(2, timeout=0.05)
        queue.enqueue([1, 1])
        wait_count = queue.statistics().consumer_waits.count
        caller.call(queue, "dequeue_batch", 5, max_wait=0.05)
        assert queue.statistics().consumer_waits.count == wait_count

    def test_min_size_overrides_max_wait_until_close(self, caller):
        queue = make_int_queue(10, 1)
        with pytest.raises(DeadlineExceededError):
            caller.call(queue, "dequeue_batch", 5, 0.001, 2, 0.02)
        pending = caller.block(queue, "dequeue_batch", 5, min_size=2)
        queue.close()
        assert pending.result().tolist() == [1]

    @pytest.mark.parametrize("timeout", [0, 0.01])
    def test_timeout_returns_batch_of_at_least_min_size(self, caller, timeout):
        batch = caller.call(make_int_queue(10, 1, 2), "dequeue_batch", 5, 1000, 2, timeout)
        assert batch.tolist() == [1, 2]

    def test_max_wait_does_not_busy_wait(self, caller):
        queue = make_int_queue(10, 1)
        started_at = time.process_time()
        caller.call(queue, "dequeue_batch", 5, max_wait=0.3)
        assert time.process_time() - started_at < 0.1


class TestMemoryLimit:
    def create_string_queue(self, limit):
        return tfq.FIFOQueue(None, "string", [()], memory_limit=limit)

    def test_producer_waits_for_free_bytes(self, caller):
        queue = make_int_queue(None, 1, 2, memory_limit=16)
        pending = caller.block(queue, "enqueue", 3)
        assert queue.dequeue() == 1
        pending.result()
        assert queue.statistics().nbytes == 16

    def test_element_larger_than_limit_is_rejected_immediately(self, caller):
        queue = self.create_string_queue(100)
        for call in [("enqueue", b"x" * 77), ("enqueue_many", [[b"", b"x" * 77]])]:
            with pytest.raises(ResourceExhaustedError, match="101 bytes"):
                caller.call(queue, *call)
        caller.call(queue, "enqueue", b"x" * 76)
        assert len(queue) == 1

    def test_huge_element_is_rejected_before_copy(self, caller):
        queue = tfq.PaddingFIFOQueue(2, "uint8", [(None,)], memory_limit=8)
        with pytest.raises(ResourceExhaustedError):
            caller.call(queue, "enqueue", np.broadcast_to(np.uint8(1), 2**45))

    def test_batch_larger_than_limit_is_rejected_immediately(self, caller):
        with pytest.raises(ResourceExhaustedError, match="memory_limit=16"):
            caller.call(make_int_queue(None, memory_limit=16), "dequeue_many", 3)

    def test_batch_that_exhausts_memory_raises_and_loses_nothing(self, caller):
        queue = self.create_string_queue(100)
        consumer = caller.block(queue, "dequeue_many", 2)
        queue.enqueue(b"a" * 40)
        producer = caller.start(queue, "enqueue", b"b" * 40)
        with pytest.raises(ResourceExhaustedError):
            consumer.result()
        assert caller.call(queue, "dequeue_batch", 2, 1000).tolist() == [b"a" * 40]
        producer.result()
        wait_until(lambda: len(queue) == 1)
