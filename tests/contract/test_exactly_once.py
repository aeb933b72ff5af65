"""Exactly-once delivery between many threads, under random timeouts and cancellations."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
from support.callers import Interrupted, run_concurrently
from support.waiting import count_waiters, wait_until

import tfqueues as tfq
from tfqueues.errors import CancelledError, DeadlineExceededError, OutOfRangeError

DTYPES = ["int64", "int64"]
QUEUE_FACTORIES = {
    "fifo": lambda width: tfq.FIFOQueue(5, DTYPES, [(), (width,)]),
    "padding": lambda width: tfq.PaddingFIFOQueue(5, DTYPES, [(), (None,)]),
    "priority": lambda width: tfq.PriorityQueue(5, "int64", [(width,)]),
    "shuffle": lambda width: tfq.RandomShuffleQueue(5, 2, DTYPES, [(), (width,)]),
}
# A small component is inline. A large one is copied into a slab without the GIL.
WIDTHS = {"small": 3, "large": 20_000}
IDS_PER_PRODUCER = 1_000_000


class DirectCaller:
    """Makes each call on the current thread, so that calls overlap far more often."""

    def call(self, queue, method, *args, **kwargs):
        return getattr(queue, method)(*args, **kwargs)


def call_with_random_interruption(caller, rng, queue, method, *args):
    if isinstance(caller, DirectCaller) or rng.random() < 0.6:
        timeout = rng.choice([None, None, 0, rng.random() / 2000])
        return caller.call(queue, method, *args, timeout=timeout)
    pending = caller.start(queue, method, *args)
    pending.cancel()
    return pending.result()


def produce(caller, queue, width, worker_index, uncertain_ids):
    """Enqueue until the queue closes. Return the list of stored IDs of each call.

    `uncertain_ids` receives the IDs of the calls that ended while a remote owner was suspended.
    """
    rng, accepted = random.Random(worker_index), []
    ids = itertools.count(worker_index * IDS_PER_PRODUCER)
    buffer = np.empty((7, width), np.int64)
    while True:
        batch = np.array([next(ids) for _ in range(rng.choice([1, 1, 1, 2, 7]))])
        values = buffer[: len(batch)]
        values[...] = batch[:, None]
        try:
            if len(batch) > 1:
                call_with_random_interruption(caller, rng, queue, "enqueue_many", (batch, values))
            elif rng.random() < 0.8:
                call_with_random_interruption(caller, rng, queue, "enqueue", (batch[0], values[0]))
            else:
                with queue.reserve(0.001, shapes=[(), (width,)]) as slot:
                    slot[...] = batch[0], values[0]
            accepted.append(batch.tolist())
        except (CancelledError, DeadlineExceededError, Interrupted) as error:
            cause = error.__cause__ if isinstance(error, Interrupted) else error
            accepted.append(batch[: getattr(cause, "enqueued", 0)].tolist())
            if getattr(cause, "may_have_completed", False):
                uncertain_ids.update(batch[getattr(cause, "enqueued", 0) :].tolist())
            if isinstance(error, CancelledError):
                return accepted


def consume(caller, queue, worker_index):
    rng, received = random.Random(-worker_index), []
    calls = [("dequeue",), ("dequeue_many", 3), ("dequeue_up_to", 8), ("dequeue_batch", 4, 0.0005)]
    while True:
        try:
            ids, values = call_with_random_interruption(caller, rng, queue, *rng.choice(calls))
        except (DeadlineExceededError, Interrupted):
            continue
        except OutOfRangeError:
            if len(queue) == 0:
                return received
            continue
        assert (values == np.asarray(ids)[..., None]).all(), "an element was partially written"
        received += np.ravel(ids).tolist()


def check_delivery(caller, queue_type, size, consumer_count, element_count):
    queue, uncertain_ids = QUEUE_FACTORIES[queue_type](WIDTHS[size]), set()

    def close():
        try:
            # Wait in ten steps, each with its own timeout: on a loaded free-threaded build,
            # starting the thread of one call can take 100 ms.
            for step in range(1, 11):
                wait_until(
                    lambda step=step: queue.statistics().dequeued > element_count * step // 10
                )
        finally:
            queue.close(cancel_pending_enqueues=size == "large")

    _, *results = run_concurrently(
        close,
        *(
            partial(produce, caller, queue, WIDTHS[size], worker_index, uncertain_ids)
            for worker_index in range(4)
        ),
        *(
            partial(consume, caller, queue, worker_index + 1)
            for worker_index in range(consumer_count)
        ),
    )
    calls, received = sum(results[:4], []), results[4:]  # noqa: RUF017
    stored_uncertain_ids = uncertain_ids.intersection(itertools.chain(*received))
    assert sorted(itertools.chain(*received)) == sorted(
        itertools.chain(*calls, stored_uncertain_ids)
    )
    statistics = queue.statistics()
    assert (count_waiters(queue), statistics.nbytes, statistics.reserved) == (0, 0, 0)
    return calls, received


@pytest.mark.parametrize("size", WIDTHS)
@pytest.mark.parametrize("queue_type", QUEUE_FACTORIES)
def test_accepted_elements_are_delivered_exactly_once(caller, queue_type, size, request):
    # A call through Ray takes milliseconds, so nearly every one overlaps a timeout or another call.
    is_on_ray = request.node.callspec.params["caller"].endswith("-ray")
    element_count = 100 if is_on_ray else 300
    check_delivery(caller, queue_type, size, consumer_count=3, element_count=element_count)


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("size", WIDTHS)
@pytest.mark.parametrize("queue_type", QUEUE_FACTORIES)
def test_accepted_elements_are_delivered_exactly_once_under_contention(queue_type, size):
    check_delivery(DirectCaller(), queue_type, size, consumer_count=3, element_count=4000)


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("size", WIDTHS)
def test_producer_order_is_preserved_and_batches_stay_contiguous(size):
    calls, [received] = check_delivery(
        DirectCaller(), "fifo", size, consumer_count=1, element_count=4000
    )
    for worker_index in range(4):
        producer_ids = [
            element_id for element_id in received if element_id // IDS_PER_PRODUCER == worker_index
        ]
        assert producer_ids == sorted(producer_ids)
    index_by_id = {element_id: index for index, element_id in enumerate(received)}
    assert all(index_by_id[ids[-1]] - index_by_id[ids[0]] == len(ids) - 1 for ids in calls if ids)
