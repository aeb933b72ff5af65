"""A feed neither truncates its data silently nor reads an item that its source has overwritten."""

import threading

import anyio
import numpy as np
import pytest
from support.queues import make_int_queue
from support.waiting import TIMEOUT_SECONDS, wait_until

import tfqueues as tfq
from tfqueues.errors import OutOfRangeError, ProducerError

STOPPED_MESSAGE = "was stopped before its source ended"


def assert_truncated(queue):
    with pytest.raises(ProducerError, match=STOPPED_MESSAGE):
        list(queue)


@pytest.mark.parametrize("options", [{}, {"workers": 3}, {"processes": True}])
def test_stopped_feed_fails_queue(options):
    queue = make_int_queue(4)
    with tfq.feed(queue, range(1000), abs, **options):
        assert next(queue.batches(2)).tolist() == [0, 1]
    assert_truncated(queue)


def test_feed_in_closed_generator_fails_queue():
    def generate():
        with tfq.feed(queue, range(1000)):
            yield from queue

    queue, generator = make_int_queue(4), generate()
    next(generator)
    generator.close()
    assert_truncated(queue)


@pytest.mark.parametrize("item_count", [10, 100_000])
def test_stopped_feed_fails_queue_behind_handle(item_count):
    queue = make_int_queue(4)
    with tfq.feed(tfq.share(queue), range(item_count)):
        wait_until(lambda: len(queue) == 4)
    assert_truncated(queue)


@pytest.mark.anyio
async def test_stopped_async_feed_fails_queue(anyio_backend):
    queue = make_int_queue(4)
    async with tfq.async_.feed(queue, range(1000), return_async):
        assert await tfq.async_.wrap(queue).dequeue() == 0
    assert_truncated(queue)


async def return_async(item):
    await anyio.lowlevel.checkpoint()
    return item


@pytest.mark.parametrize("wrap", [lambda queue: queue, tfq.share])
def test_stopped_feed_does_not_fail_queue_that_user_closed(wrap):
    queue = make_int_queue(4)
    with tfq.feed(wrap(queue), range(100_000)):
        wait_until(lambda: len(queue) == 4)
        queue.close(cancel_pending_enqueues=True)
    assert list(queue) == [0, 1, 2, 3]


@pytest.mark.parametrize("wrap", [lambda queue: queue, tfq.share])
def test_stopped_feed_leaves_queue_open_without_close(wrap):
    queue = make_int_queue(4)
    with tfq.feed(wrap(queue), range(100_000), close=False):
        wait_until(lambda: len(queue) == 4)
    assert not queue.is_closed()


def test_feed_whose_last_element_was_consumed_closes_queue():
    is_consumed = threading.Event()

    def generate():
        yield from range(3)
        is_consumed.wait(TIMEOUT_SECONDS)

    queue = make_int_queue(4)
    with tfq.feed(queue, generate()):
        queue.dequeue_many(3)
        is_consumed.set()
    with pytest.raises(OutOfRangeError):
        queue.dequeue()


def reuse_buffer(buffer):
    item = {"buffer": buffer}
    for number in range(8):
        buffer[:] = item["number"] = number
        yield item


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_source_may_reuse_buffer_with_several_workers(library):
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def read_item(item):
        barrier.wait()  # Until the source has produced the other worker's item.
        return int(item["buffer"][0]) + item["number"]

    queue, buffer = make_int_queue(8), pytest.importorskip(library).zeros(2)
    with tfq.feed(queue, reuse_buffer(buffer), read_item, workers=2):
        assert list(queue) == list(range(0, 16, 2))


@pytest.mark.anyio
async def test_async_source_may_reuse_buffer_with_several_workers(anyio_backend):
    async def generate():
        for item in reuse_buffer(np.zeros(2, int)):
            yield item

    async def read_item(item):
        return (await return_async(item))["buffer"][0]

    queue = tfq.async_.wrap(make_int_queue(8))
    async with queue.feed(generate(), read_item, 4):
        assert [number async for number in queue] == list(range(8))
