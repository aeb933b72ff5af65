"""The async `feed`, with each combination of blocking and async sources and functions."""

import asyncio
import itertools
import random
import threading

import anyio
import numpy as np
import pytest
from support.queues import make_int_queue
from support.waiting import TIMEOUT_SECONDS, count_waiters, list_worker_threads

import tfqueues as tfq
from tfqueues.async_ import feed, wrap
from tfqueues.errors import FailedPreconditionError, ProducerError

pytestmark = pytest.mark.anyio


async def iterate_async(values):
    for value in values:
        yield value


async def to_int_async(value):
    for _ in range(random.randrange(3)):
        await anyio.lowlevel.checkpoint()
    return int(value)


parametrize_source = pytest.mark.parametrize("source", [list, iter, iterate_async])
parametrize_fn = pytest.mark.parametrize("fn", [int, to_int_async])


@parametrize_source
@parametrize_fn
@pytest.mark.parametrize("ordered", [True, False])
async def test_entire_source_is_enqueued(source, fn, ordered):
    queue = wrap(make_int_queue(3))
    async with queue.feed(source(range(200)), fn, 4, ordered=ordered) as active_feed:
        received = [value async for value in queue]
        await active_feed.join()
    assert (received if ordered else sorted(received)) == list(range(200))


@parametrize_fn
async def test_failure_is_raised_after_preceding_elements(fn):
    queue = wrap(make_int_queue(None))
    async with feed(queue, "123x5", fn, 3) as active_feed:
        with pytest.raises(ProducerError, match="'x'"):
            await active_feed.join()
        assert (await queue.dequeue_up_to(9)).tolist() == [1, 2, 3]
        with pytest.raises(ProducerError):
            await queue.dequeue()


@parametrize_fn
async def test_block_exception_propagates_unwrapped_and_stops_workers(fn):
    queue = make_int_queue(1)
    with pytest.raises(KeyError):  # noqa: PT012
        async with feed(queue, range(10**9), fn, 3):
            await wrap(queue).dequeue()
            raise KeyError
    assert (count_waiters(queue), list_worker_threads(), queue.is_closed()) == (0, [], True)


@parametrize_fn
async def test_cancellation_stops_workers(fn):
    queue = make_int_queue(1)
    with anyio.move_on_after(0.01) as scope:
        async with feed(queue, range(10**9), fn, 3, close=False):
            await anyio.sleep_forever()
    assert scope.cancelled_caught
    assert (count_waiters(queue), list_worker_threads(), queue.is_closed()) == (0, [], False)


@pytest.mark.parametrize("blocking_part", ["source", "fn"])
async def test_blocking_code_does_not_block_event_loop(blocking_part):
    queue, release_event = wrap(make_int_queue(3)), threading.Event()

    def wait_for_release(_):
        return release_event.wait(TIMEOUT_SECONDS)

    feed_arguments = (
        (map(wait_for_release, [0]), to_int_async)
        if blocking_part == "source"
        else (iterate_async([0]), wait_for_release)
    )
    async with queue.feed(*feed_arguments):
        await anyio.wait_all_tasks_blocked()
        release_event.set()
        assert [value async for value in queue] == [1]


async def test_exit_cancels_blocking_code_that_waits_on_another_queue():
    upstream = make_int_queue(1)
    async with feed(make_int_queue(1), (value for value in upstream), to_int_async):
        while not count_waiters(upstream):
            await anyio.lowlevel.checkpoint()
    assert (count_waiters(upstream), list_worker_threads()) == (0, [])


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_keyboard_interrupt_in_worker_propagates_from_block(anyio_backend):
    async def raise_interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        async with feed(make_int_queue(1), [1], raise_interrupt):
            await anyio.sleep_forever()


async def test_chained_feed_with_many_enqueues_each_row():
    first, second = make_int_queue(2), wrap(make_int_queue(2))

    async def repeat_rows(batch):
        return np.repeat(batch, 2)

    async with feed(first, range(5)), second.feed(first.batches(2), repeat_rows, 2, many=True):
        assert [value async for value in second] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancellation_raised_by_fn_fails_queue(anyio_backend):
    async def await_cancelled(_):
        future = asyncio.Future()
        future.cancel()
        await future

    queue = wrap(make_int_queue(1))
    async with queue.feed([1], await_cancelled):
        with pytest.raises(ProducerError):
            await queue.dequeue()


async def test_misuse_raises_descriptive_errors():
    queue = wrap(tfq.FIFOQueue(1, object))
    active_feed = queue.feed(itertools.count(), lambda value: to_int_async(value))
    with pytest.raises(FailedPreconditionError):
        await active_feed.join()
    async with active_feed:
        with pytest.raises(ProducerError, match="async def"):
            await queue.dequeue()
