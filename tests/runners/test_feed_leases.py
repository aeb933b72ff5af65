"""A feed that ends early returns to its source queue the items that it has not enqueued."""

import threading
import time
from contextlib import suppress

import anyio.lowlevel
import numpy as np
import pytest
from support.queues import make_int_queue
from support.waiting import TIMEOUT_SECONDS, count_waiters, wait_until

import tfqueues as tfq
from tfqueues.data import Dataset
from tfqueues.errors import CancelledError, ProducerError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")

ITEMS = list(range(200))
SOURCE_FACTORIES = {
    "queue": lambda queue: queue,
    "dataset": Dataset.from_queue,
    "prefetched dataset": lambda queue: Dataset.from_queue(queue).map(int, 2).prefetch(3),
    "handle": tfq.share,
    "generator": lambda queue: (element for element in queue),
}
WORKER_OPTIONS = [{}, {"workers": 3}, {"workers": 2, "processes": "fork"}]


@pytest.fixture
def source_queue():
    queue = make_int_queue(None, *ITEMS)
    queue.close()
    return queue


def read_until_end(queue):
    elements = []
    with suppress(ProducerError):
        elements.extend(queue)
    return elements


@pytest.mark.parametrize("close", [True, False])
@pytest.mark.parametrize("options", WORKER_OPTIONS, ids=str)
@pytest.mark.parametrize("make_source", SOURCE_FACTORIES.values(), ids=SOURCE_FACTORIES)
def test_stopped_feed_restores_items_in_order(source_queue, make_source, options, close):
    target = make_int_queue(4)
    with tfq.feed(target, make_source(source_queue), int, close=close, **options):
        received = target.dequeue_many(21).tolist()
        wait_until(lambda: count_waiters(target))
    target.close()
    assert received + read_until_end(target) + list(source_queue) == ITEMS


@pytest.mark.parametrize("options", WORKER_OPTIONS, ids=str)
@pytest.mark.parametrize("received_count", [21, len(ITEMS)])
def test_feed_restores_items_that_did_not_reach_a_handle(source_queue, options, received_count):
    target = make_int_queue(4)
    with tfq.feed(tfq.share(target), source_queue, int, close=False, **options) as feed:
        received = [int(target.dequeue()) for _ in range(received_count)]
        if received_count == len(ITEMS):
            feed.join(TIMEOUT_SECONDS)
        else:
            wait_until(lambda: len(target) == 4 and not len(source_queue))
    target.close()
    assert received + list(target) + list(source_queue) == ITEMS


@pytest.mark.parametrize("options", [*WORKER_OPTIONS, {"workers": 3, "ordered": False}], ids=str)
def test_join_restores_items_after_target_is_closed(source_queue, options):
    target = make_int_queue(4)
    feed = tfq.feed(target, source_queue, int, **options)
    received = target.dequeue_many(21).tolist()
    target.close(cancel_pending_enqueues=True)
    with pytest.raises(CancelledError):
        feed.join(TIMEOUT_SECONDS)
    assert sorted(received + list(target) + list(source_queue)) == ITEMS


@pytest.mark.parametrize("options", WORKER_OPTIONS, ids=str)
def test_failed_feed_consumes_failing_item_and_restores_later_items(source_queue, options):
    target = make_int_queue(4)
    with tfq.feed(target, source_queue, lambda item: int(item) + 0 // int(item - 50), **options):
        assert read_until_end(target) == ITEMS[:50]
    assert list(source_queue) == ITEMS[51:]


def test_chunk_that_is_enqueued_in_parts_is_not_repeated(source_queue):
    def compute(item):
        time.sleep(0.04 * (item >= 20))
        return item

    target = make_int_queue(1)
    with tfq.feed(target, source_queue, compute, processes="fork"):
        received = target.dequeue_many(24).tolist()
    assert received + read_until_end(target) + list(source_queue) == ITEMS


def test_finished_feed_restores_no_filtered_items(source_queue):
    target = make_int_queue(None)
    with tfq.feed(target, Dataset.from_queue(source_queue).filter(lambda item: item < 190)):
        assert list(target) == ITEMS[:190]
    assert len(source_queue) == 0


def test_restored_item_is_unchanged_by_fn():
    source, target = tfq.FIFOQueue(1, "int64", [(2,)]), tfq.FIFOQueue(1, "int64", [(2,)])
    source.enqueue(np.array([1, 2]))
    target.enqueue(np.array([0, 0]))
    with tfq.feed(target, source, lambda row: np.negative(row, out=row)):
        wait_until(lambda: count_waiters(target))
    assert source.dequeue(0).tolist() == [1, 2]


def test_item_of_worker_blocked_in_fn_is_restored(source_queue, monkeypatch):
    monkeypatch.setattr("tfqueues.runners._feed.GRACE_SECONDS", 0.01)
    entered, release = threading.Event(), threading.Event()
    feed = tfq.feed(make_int_queue(1), source_queue, lambda _: entered.set() or release.wait())
    with pytest.warns(RuntimeWarning, match="still in"), feed:
        entered.wait()
    assert list(source_queue) == ITEMS
    release.set()
    with pytest.raises(CancelledError):
        feed.join(TIMEOUT_SECONDS)


async def convert_async(item):
    await anyio.lowlevel.checkpoint()
    return int(item)


@pytest.mark.anyio
@pytest.mark.parametrize(("fn", "workers"), [(int, 2), (convert_async, 1), (convert_async, 3)])
@pytest.mark.parametrize(
    "make_source",
    [*SOURCE_FACTORIES.values(), tfq.async_.wrap, lambda queue: tfq.async_.wrap(tfq.share(queue))],
    ids=[*SOURCE_FACTORIES, "async queue", "async handle"],
)
async def test_stopped_async_feed_restores_items_in_order(source_queue, make_source, fn, workers):
    target = tfq.async_.wrap(make_int_queue(4))
    async with target.feed(make_source(source_queue), fn, workers):
        received = (await target.dequeue_many(21)).tolist()
    assert received + read_until_end(target.sync) + list(source_queue) == ITEMS
