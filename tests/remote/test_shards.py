"""The routing of a sharded queue's calls, with shards in this process."""

from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from support.callers import Interrupted, ThreadCaller
from support.queues import drain_queue
from support.shards import combine_shards
from support.waiting import TIMEOUT_SECONDS, count_waiters, wait_until

import tfqueues as tfq
from tfqueues.async_ import wrap
from tfqueues.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    OutOfRangeError,
    ProducerError,
)
from tfqueues.remote import shards_of

thread_caller = ThreadCaller()


def make_sharded_queue(capacity, shard_count):
    return combine_shards(
        [tfq.share(tfq.FIFOQueue(capacity, "int64", [()])) for _ in range(shard_count)]
    )


def fill_shards(queue, *sizes):
    for index, (shard, size) in enumerate(zip(shards_of(queue), sizes, strict=True)):
        shard.enqueue_many(100 * index + np.arange(size))


def test_every_element_arrives_once():
    queue = make_sharded_queue(16, 3)

    def produce(start):
        for number in range(start, 400, 4):
            queue.enqueue(number)
        with queue.writer() as writer:
            writer.enqueue_many(np.arange(400 + start, 4000, 4))

    with ThreadPoolExecutor(7) as pool:
        consumers = [pool.submit(lambda: list(queue.batches(7))) for _ in range(3)]
        with queue:
            list(pool.map(produce, range(4)))
        batches = [batch for consumer in consumers for batch in consumer.result()]
    assert sorted(np.concatenate(batches)) == list(range(4000))
    assert sum(len(batch) < 7 for batch in batches) <= 3
    assert all(shard.statistics().enqueued for shard in shards_of(queue))
    assert (queue.statistics().dequeued, queue.is_closed()) == (4000, True)


def test_call_waits_at_all_shards_and_commits_in_one():
    queue = make_sharded_queue(1, 2)
    for shard in shards_of(queue):
        pending = thread_caller.start(queue, "dequeue")
        wait_until(lambda: count_waiters(queue) == 2)
        shard.enqueue(7)
        assert pending.result() == 7
        wait_until(lambda: count_waiters(queue) == 0)
    queue.enqueue(1, timeout=0)
    with queue.reserve(timeout=0) as slot:
        slot[0] = 2
    with pytest.raises(DeadlineExceededError):
        queue.enqueue(3, timeout=0.05)
    pending = thread_caller.block(queue, "enqueue", 4)
    pending.cancel()
    with pytest.raises(Interrupted):
        pending.result()
    wait_until(lambda: count_waiters(queue) == 0)
    assert len(queue) == 2
    queue.fail(OSError("disk"))
    assert {queue.dequeue(), queue.dequeue()} == {1, 2}
    with pytest.raises(ProducerError, match="disk"):
        queue.dequeue()


def test_batch_is_gathered_from_several_shards():
    queue = make_sharded_queue(64, 3)
    fill_shards(queue, 7, 7, 3)
    batches = [queue.dequeue_many(8, timeout=0), anyio.run(wrap(queue).dequeue_up_to, 8)]
    with pytest.raises(DeadlineExceededError, match=r"2 elements \(1 stored\)"):
        queue.dequeue_many(2, timeout=0.01)
    queue.close()
    with pytest.raises(OutOfRangeError, match="1 of the 2"):
        queue.dequeue_many(2)
    assert list(map(len, batches)) == [8, 8]
    received = np.concatenate([*batches, queue.dequeue_up_to(8)])
    # Each shard's elements keep their order.
    assert sorted(received, key=lambda value: value // 100) == [
        *range(7),
        *range(100, 107),
        *range(200, 203),
    ]


def test_waiting_batch_holds_nothing_and_may_exceed_total_capacity():
    queue = make_sharded_queue(2, 2)
    fill_shards(queue, 1, 2)
    pending = thread_caller.block(queue, "dequeue_many", 9)
    assert len(queue) == 3
    pending.cancel()
    with pytest.raises(Interrupted):
        pending.result()
    pending = thread_caller.start(queue, "dequeue_many", 9)
    shards_of(queue)[0].enqueue_many(np.arange(1, 7), TIMEOUT_SECONDS)
    assert sorted(pending.result()) == [*range(7), 100, 101]


def test_dequeue_batch_counts_all_shards():
    queue = make_sharded_queue(8, 2)
    pending = thread_caller.block(queue, "dequeue_batch", 4, 1000)
    fill_shards(queue, 2, 2)
    assert len(pending.result()) == 4
    pending = thread_caller.block(queue, "dequeue_batch", 4, 0.01, 2)
    fill_shards(queue, 1, 1)
    assert len(pending.result()) == 2
    fill_shards(queue, 1, 2)
    assert len(queue.dequeue_batch(4, 1000, timeout=0.01)) == 3
    with pytest.raises(InvalidArgumentError, match="min_size"):
        queue.dequeue_batch(2, min_size=3)
    fill_shards(queue, 1, 0)
    shards_of(queue)[1].fail(OSError("disk"))
    queue.close()
    with pytest.raises(ProducerError, match="disk"):
        queue.dequeue_many(2)


def test_gathered_batch_is_padded_or_rejected_as_in_one_queue():
    options = {"padding_values": -1, "pad_to_multiple": 2}
    shards = [tfq.PaddingFIFOQueue(4, "int64", [(None,)], **options) for _ in range(2)]
    for shard, length in zip(shards, [1, 3], strict=True):
        shard.enqueue(np.full(length, length))
    queue = combine_shards(list(map(tfq.share, shards)))
    batch, lengths = queue.dequeue_many(2, return_lengths=True)
    assert (sorted(batch.tolist()), sorted(lengths)) == ([[1, -1, -1, -1], [3, 3, 3, -1]], [1, 3])
    shards = [tfq.FIFOQueue(4, "int64") for _ in range(2)]
    for shard, length in zip(shards, [1, 3], strict=True):
        shard.enqueue(np.full(length, length))
    queue = combine_shards(list(map(tfq.share, shards)))
    with pytest.raises(InvalidArgumentError, match="equal shapes"):
        queue.dequeue_many(2)
    assert len(queue) == 2


def test_read_ahead_elements_return_to_their_shards():
    queue = make_sharded_queue(16, 2)
    fill_shards(queue, 7, 7)
    with tfq.Session(np.copy).stream(queue.batches(4)) as results:
        received = next(results).tolist()
        wait_until(lambda: len(queue) <= 6)
    for index, shard in enumerate(shards_of(queue)):
        expected = [value for value in range(100 * index, 100 * index + 7) if value not in received]
        assert drain_queue(shard) == expected
