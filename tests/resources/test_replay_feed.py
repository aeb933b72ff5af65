"""`feed` into a `ReplayBuffer`."""

import itertools
import random
from contextlib import nullcontext

import anyio
import numpy as np
import pytest
from support.waiting import wait_until

import tfqueues as tfq
from tfqueues.errors import CancelledError, FailedPreconditionError, ProducerError

parametrize_destination = pytest.mark.parametrize(
    "get_destination", [lambda buffer: buffer, tfq.share], ids=["local", "handle"]
)


def make_buffer(shape=(), **options):
    return tfq.ReplayBuffer(500, "int64", [shape], seed=0, **options)


def assert_elements_equal_keys(buffer, count):
    elements, keys, _ = buffer.sample(100, min_size=1)
    assert (buffer.size(), elements.tolist()) == (count, keys.tolist())


@pytest.mark.parametrize("caller", ["threads", "threads-shared", "threads-ray"], indirect=True)
def test_feed_adds_results_in_order_and_closes(caller):
    buffer = make_buffer()
    destination = caller.get_handle(buffer) if hasattr(caller, "get_handle") else buffer
    with tfq.feed(destination, range(60), lambda n: np.arange(5) + 5 * n, 3, many=True) as feed:
        feed.join()
        with pytest.raises(FailedPreconditionError, match="ReplayBuffer"):
            feed.state_dict()
    assert buffer.is_closed()
    assert_elements_equal_keys(buffer, 300)


@parametrize_destination
def test_async_feed_can_leave_buffer_open(get_destination):
    async def run_feed():
        proxy = tfq.async_.wrap(get_destination(buffer))
        async with tfq.async_.feed(proxy, range(20), close=False) as feed:
            await feed.join()

    buffer = make_buffer()
    anyio.run(run_feed)
    assert not buffer.is_closed()
    assert_elements_equal_keys(buffer, 20)


@pytest.mark.parametrize("seed", range(8))
def test_feed_and_failure_match_reference_model(seed):
    rng = random.Random(seed)
    batch_sizes = rng.choices(range(5), k=20)
    batches = np.split(np.arange(sum(batch_sizes)), np.cumsum(batch_sizes)[:-1])
    failing_index = rng.randrange(20) if seed % 2 else 20

    def get_batch(index):
        if index == failing_index:
            raise KeyError(index)
        return batches[index]

    buffer = make_buffer()
    with (
        pytest.raises(ProducerError) if seed % 2 else nullcontext(),
        tfq.feed(buffer, range(20), get_batch, rng.randint(1, 3), many=True) as feed,
    ):
        feed.join()
    with pytest.raises(ProducerError) if seed % 2 else nullcontext():
        assert_elements_equal_keys(buffer, sum(batch_sizes))
    assert (buffer.is_closed(), len(buffer)) == (True, sum(batch_sizes[:failing_index]))


@parametrize_destination
def test_feed_keeps_sizes_that_vary(get_destination):
    buffer = make_buffer((None,))
    with tfq.feed(get_destination(buffer), map(np.arange, range(40))) as feed:
        feed.join()
    sample, lengths = buffer.sample(40, return_lengths=True)
    assert lengths.tolist() == sample.keys.tolist()


@parametrize_destination
def test_error_in_fn_reaches_learner(get_destination):
    buffer = make_buffer()
    feed = tfq.feed(get_destination(buffer), [2, 1, 0], lambda n: 2 // n)
    with feed, pytest.raises(ProducerError, match="ZeroDivisionError"):
        buffer.sample(3)
    assert len(buffer) == 2


@parametrize_destination
def test_leaving_block_stops_rate_limited_feed_and_closes_buffer(get_destination):
    buffer = make_buffer(samples_per_insert=1, max_lead=0)
    buffer.add(0)
    buffer.sample(1)
    with tfq.feed(get_destination(buffer), itertools.count(1)):
        wait_until(lambda: buffer.statistics().producers_waiting)
    wait_until(lambda: buffer.is_closed() and not buffer.statistics().producers_waiting)
    assert_elements_equal_keys(buffer, len(buffer))


@parametrize_destination
def test_items_that_were_not_added_return_to_source_queue(get_destination):
    buffer, source = (
        make_buffer(samples_per_insert=1, max_lead=0),
        tfq.FIFOQueue(None, "int64", [()]),
    )
    source.enqueue_many(np.arange(1, 400))
    source.close()
    buffer.add(0)
    buffer.sample(1)
    with tfq.feed(get_destination(buffer), source):
        wait_until(lambda: buffer.statistics().producers_waiting)
    assert list(source) == list(range(len(buffer), 400))


def test_closing_buffer_ends_feed():
    buffer = make_buffer()
    with tfq.feed(buffer, itertools.count()) as feed:
        buffer.close()
        with pytest.raises(CancelledError, match="closed"):
            feed.join()
