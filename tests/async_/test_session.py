"""`AsyncSession` and its streams."""

import threading

import anyio
import numpy as np
import pytest
from support.queues import make_int_queue
from support.waiting import TIMEOUT_SECONDS, count_waiters

import tfqueues as tfq
from tfqueues import errors

pytestmark = pytest.mark.anyio


def list_session_threads():
    return [
        thread for thread in threading.enumerate() if thread.name.startswith(("session-", "feed-"))
    ]


async def wait_until_async(condition):
    with anyio.fail_after(TIMEOUT_SECONDS):
        while not condition():
            await anyio.sleep(0.001)


def make_async_session(step, **options):
    return tfq.async_.wrap(tfq.Session(step, **options))


async def count_async(count, error=None):
    for number in range(count):
        await anyio.lowlevel.checkpoint()
        yield number
    if error is not None:
        raise error


async def test_run_uses_thread_that_exits_with_session():
    async with make_async_session(
        lambda number: (1 // number, threading.current_thread())
    ) as session:
        result, thread = await session.run(1)
        assert (result, thread.name) == (1, "session-run")
        with pytest.raises(ZeroDivisionError):
            await session.run(0)
    assert list_session_threads() == []
    with pytest.raises(errors.FailedPreconditionError):
        await session.run(1)


async def test_dropped_session_stops_its_thread():
    assert await make_async_session(abs).run(-1) == 1
    await wait_until_async(lambda: not list_session_threads())


@pytest.mark.parametrize("prefetch", [0, 2])
async def test_stream_accepts_sync_and_async_sources(prefetch):
    queue = make_int_queue(4, 0, 1, 2)
    queue.close()
    async with make_async_session(np.negative, prefetch=prefetch) as session:
        for source in (range(3), tfq.async_.wrap(queue), count_async(3)):
            assert [result async for result in session.stream(source)] == [0, -1, -2]
        await wait_until_async(lambda: not list_session_threads())
        with pytest.raises(TypeError, match="iterable"):
            session.stream(3)


async def test_async_source_error_is_raised_after_its_batches():
    stream = make_async_session(abs).stream(count_async(2, KeyError("x")))
    assert [await anext(stream), await anext(stream)] == [0, 1]
    with pytest.raises(KeyError):
        await anext(stream)
    await stream.aclose()


async def test_run_cancelled_before_start_is_skipped():
    input_queue, step_inputs = make_int_queue(4), []
    async with make_async_session(
        lambda number: step_inputs.append(number) or input_queue.dequeue()
    ) as session:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session.run, 1)
            await wait_until_async(lambda: count_waiters(input_queue))
            with anyio.move_on_after(0.01):
                await session.run(2)
            input_queue.enqueue_many(np.array([0, 0]))
        await session.run(3)
    assert step_inputs == [1, 3]


@pytest.mark.parametrize("blocking_part", ["step", "reader", "generator"])
async def test_cancelling_anext_loses_no_result(blocking_part):
    input_queue = make_int_queue(4)
    sources = {
        "step": range(2),
        "reader": tfq.async_.wrap(input_queue),
        "generator": (number async for number in tfq.async_.wrap(input_queue)),
    }
    async with make_async_session(
        lambda number: input_queue.dequeue() if blocking_part == "step" else number
    ) as session:
        stream = session.stream(sources[blocking_part])
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(anext, stream)
            await wait_until_async(lambda: count_waiters(input_queue))
            tasks.cancel_scope.cancel()
        input_queue.enqueue_many(np.array([7, 8]))
        input_queue.close()
        assert [result async for result in stream] == [7, 8]


@pytest.mark.parametrize("close_method", ["aclose", "drop", "session"])
@pytest.mark.parametrize("source", ["reader", "generator"])
async def test_closing_or_dropping_stream_cancels_its_wait(close_method, source):
    queue, session = make_int_queue(4), make_async_session(abs)
    async_queue = tfq.async_.wrap(queue)
    stream = session.stream(
        async_queue if source == "reader" else (number async for number in async_queue)
    )
    with anyio.move_on_after(0.01):
        await anext(stream)
    await wait_until_async(lambda: count_waiters(queue))
    if close_method == "drop":
        del stream
    elif close_method == "aclose":
        await stream.aclose()
    else:
        await session.close()
        with pytest.raises(errors.CancelledError, match="session was closed"):
            await anext(stream)
    await wait_until_async(lambda: not list_session_threads() and not count_waiters(queue))
