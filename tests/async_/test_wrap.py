"""Behaviour that is specific to `wrap`. The `proxy` fixture runs the common contract on it."""

import asyncio
import inspect
import random
import threading
from contextlib import suppress
from functools import partial

import anyio
import numpy as np
import pytest
import uvloop
from support.callers import LOOPS, ThreadCaller, run_concurrently
from support.queues import drain_queue, make_int_queue
from support.scripts import run_script
from support.waiting import TIMEOUT_SECONDS, count_waiters

import tfqueues as tfq
from tfqueues.async_ import wrap
from tfqueues.errors import AbortedError, DeadlineExceededError, ProducerError

parametrize_asyncio_loop = pytest.mark.parametrize(
    "new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"]
)


def test_async_package_is_imported_lazily():
    result = run_script(
        """
        import sys, tfqueues
        print(*{"anyio", "asyncio", "optree", "torch", "jax", "tensorflow"} & set(sys.modules))
        print(tfqueues.async_.wrap.__name__)
        """
    )
    assert result.stdout.split() == ["wrap"], result.stderr


def test_methods_become_coroutines_and_properties_are_forwarded():
    class DoublingQueue(tfq.FIFOQueue):
        def enqueue(self, vals, timeout=None):
            return super().enqueue(2 * vals, timeout)

    queue = DoublingQueue(3, "int64", [()])
    proxy = wrap(queue)
    assert all(
        inspect.iscoroutinefunction(getattr(proxy, name)) for name in ["dequeue", "size", "fail"]
    )
    asyncio.run(proxy.enqueue(2))
    assert (proxy.shapes, proxy.capacity, len(proxy), proxy.sync) == ([()], 3, 1, queue)
    assert (queue.dequeue(), wrap(proxy), bool(proxy)) == (4, proxy, True)
    with pytest.raises(TypeError, match="tfqueues resource"):
        wrap([])


@pytest.mark.anyio
async def test_async_iteration_and_context_manager():
    async with wrap(make_int_queue(10, *range(5))) as queue:
        with pytest.raises(DeadlineExceededError):
            await anext(queue.batches(6, timeout=0.001))
    assert [batch.tolist() async for batch in queue.batches(3, True)] == [[0, 1, 2]]
    assert [value async for value in queue] == [3, 4]
    await queue.fail(OSError())
    with pytest.raises(ProducerError):
        await anext(aiter(queue))


@pytest.mark.anyio
async def test_reserve_waits_without_blocking_event_loop():
    queue = wrap(make_int_queue(1, 0))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(queue.dequeue)
        async with queue.reserve() as slot:
            slot[0] = 7
    assert await queue.dequeue() == 7


@pytest.mark.anyio
async def test_non_blocking_call_honours_cancellation():
    queue = wrap(make_int_queue(5, 1, 2))
    await queue.dequeue()
    for call in queue.dequeue, partial(queue.enqueue, 3), aiter(queue).__anext__:
        with anyio.CancelScope() as scope:
            scope.cancel()
            await call()
        assert scope.cancelled_caught
    assert drain_queue(queue.sync) == [2]


@pytest.mark.anyio
async def test_cancelled_task_can_close_queue():
    queue = wrap(make_int_queue(5))
    with anyio.CancelScope() as scope:
        scope.cancel()
        await queue.close()
    assert queue.sync.is_closed()


@pytest.mark.anyio
async def test_child_task_does_not_reuse_parent_task_state():
    queue = wrap(make_int_queue(5, 1, 2))
    await queue.dequeue()

    async def run_child_task():
        with anyio.move_on_after(-1):
            await queue.dequeue()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_child_task)
    assert len(queue) == 1


@pytest.mark.anyio
@pytest.mark.parametrize("producer", ["none", "thread"])
async def test_busy_task_yields_to_other_tasks(producer):
    queue = wrap(make_int_queue(4))
    with tfq.feed(queue.sync, iter(int, 1) if producer == "thread" else (), close=False):
        with anyio.move_on_after(0.05) as scope:
            while True:
                if producer == "none":
                    await queue.enqueue(1)
                await queue.dequeue()
        assert scope.cancelled_caught


@pytest.mark.anyio
async def test_waiting_tasks_use_no_threads():
    queue, received, thread_count = wrap(make_int_queue(None)), [], threading.active_count()

    async def dequeue_elements():
        received.append(await queue.dequeue())

    async with anyio.create_task_group() as tasks:
        for _ in range(1000):
            tasks.start_soon(dequeue_elements)
        await anyio.wait_all_tasks_blocked()
        assert count_waiters(queue.sync) == 1000
        assert threading.active_count() <= thread_count
        await queue.enqueue_many(np.arange(1000))
    assert received == list(range(1000))


@parametrize_asyncio_loop
def test_native_cancellation_and_timeouts_lose_no_element(new_loop):
    queue, received, rng = make_int_queue(4), [], random.Random(0)
    proxy = wrap(queue)

    async def dequeue_elements():
        received.extend(await proxy.dequeue_batch(3, 0.0001))

    async def consume():
        while len(received) < 3000:
            task = asyncio.ensure_future(dequeue_elements())
            for _ in range(rng.randrange(4)):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            with suppress(TimeoutError):
                received.append(await asyncio.wait_for(proxy.dequeue(), rng.random() / 1000))

    async def main():
        await asyncio.gather(*(consume() for _ in range(5)))

    with tfq.feed(queue, range(3000), close=False), asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())
    assert sorted(received) == list(range(3000))


def test_queue_serves_threads_and_event_loops_concurrently_and_outlives_them():
    queue = make_int_queue(3)
    proxy = wrap(queue)

    async def dequeue_elements(count):
        return [await proxy.dequeue() for _ in range(count)]

    consumers = [lambda: [queue.dequeue() for _ in range(500)]] + [
        partial(anyio.run, dequeue_elements, 500, backend=backend, backend_options=options)
        for backend, options in LOOPS.values()
    ]
    with tfq.feed(queue, range(4000)):
        results = run_concurrently(*consumers) + run_concurrently(*consumers)
    assert sorted(np.concatenate(results)) == list(range(4000))


@parametrize_asyncio_loop
class TestUnresponsiveLoop:
    @pytest.fixture
    def loop(self, new_loop):
        loop = new_loop()
        loop.set_exception_handler(lambda *_: None)
        yield loop
        loop.close()

    def start_waiting_task(self, loop, coroutine):
        task = loop.create_task(coroutine)
        loop.run_until_complete(asyncio.sleep(0.002))
        assert not task.done()
        return task

    @pytest.mark.parametrize("is_loop_closed", [False, True])
    def test_waiting_consumers_do_not_block_other_callers(self, loop, is_loop_closed):
        queue = make_int_queue(2)
        tasks = [self.start_waiting_task(loop, wrap(queue).dequeue_many(size)) for size in (2, 1)]
        if is_loop_closed:
            loop.close()
        blocked_call = ThreadCaller().block(queue, "dequeue")
        queue.enqueue(0)
        assert blocked_call.result() == 0
        for value in range(10_000):
            queue.enqueue(value)
            assert queue.dequeue(timeout=0) == value
        if not is_loop_closed:
            queue.enqueue_many(np.arange(2))
            assert loop.run_until_complete(tasks[0]).tolist() == [0, 1]

    @pytest.mark.parametrize("is_loop_closed", [False, True])
    def test_waiting_producers_do_not_block_other_callers(self, loop, is_loop_closed):
        queue = make_int_queue(1, 0)
        self.start_waiting_task(loop, wrap(queue).enqueue(1))
        if is_loop_closed:
            loop.close()
        blocked_call = ThreadCaller().block(queue, "enqueue", 2)
        assert queue.dequeue() == 0
        blocked_call.result()
        queue.close(timeout=TIMEOUT_SECONDS)
        assert list(queue) == [2]

    def test_unresponsive_waiter_does_not_block_large_batch(self, loop):
        queue = make_int_queue(4)
        self.start_waiting_task(loop, wrap(queue).dequeue())
        loop.call_soon(lambda: (queue.enqueue(0), loop.stop()))
        loop.run_forever()
        if len(queue) == 0:
            queue.enqueue(0)  # uvloop runs the waiter before it stops.
        batch = ThreadCaller().block(queue, "dequeue_many", 10)
        queue.enqueue_many(np.arange(1, 10), timeout=TIMEOUT_SECONDS)
        assert batch.result().tolist() == list(range(10))

    def test_partial_enqueue_many_is_aborted_and_reports_enqueued_count(self, loop):
        queue = make_int_queue(2)
        task = self.start_waiting_task(loop, wrap(queue).enqueue_many(np.arange(5)))
        assert queue.dequeue() == 0
        queue.enqueue(9, timeout=TIMEOUT_SECONDS)
        with pytest.raises(AbortedError) as exception_info:
            loop.run_until_complete(task)
        assert (exception_info.value.enqueued, drain_queue(queue)) == (2, [1, 9])

    def test_waiter_on_busy_loop_is_skipped(self, loop):
        queue = make_int_queue(2)
        task = self.start_waiting_task(loop, wrap(queue).dequeue())

        async def block_loop():
            blocked_call = ThreadCaller().block(queue, "dequeue")
            queue.enqueue(1)
            assert blocked_call.result() == 1
            queue.enqueue(2)
            return await task

        assert loop.run_until_complete(block_loop()) == 2


@pytest.mark.parametrize("is_shared", [False, True], ids=["local", "handle"])
def test_proxy_of_a_sized_resource_has_its_length(is_shared):
    queue, stack = tfq.FIFOQueue(2, "int64", [()]), tfq.Stack(2, "int64")
    for resource, add_element in (queue, queue.enqueue), (stack, stack.push):
        proxy = tfq.async_.wrap(tfq.share(resource) if is_shared else resource)
        assert proxy
        assert len(proxy) == 0
        add_element(7)
        assert len(proxy) == 1


@parametrize_asyncio_loop
@pytest.mark.parametrize("get_interface", [lambda queue: queue, tfq.share], ids=["local", "shared"])
@pytest.mark.usefixtures("tolerate_pauses")
@pytest.mark.filterwarnings("ignore:It looks like Trio")  # uvloop also sets the wake-up descriptor.
def test_asyncio_and_trio_run_inside_each_other(new_loop, get_interface):
    async def wait_for_consumers(count):
        while count_waiters(queue) != count:
            await asyncio.sleep(0)

    async def cancel_and_wake_consumers():
        *cancelled, consumer = [asyncio.create_task(proxy.dequeue()) for _ in range(3)]
        await wait_for_consumers(3)
        for task in cancelled:
            task.cancel()
        await asyncio.wait(cancelled)
        assert all(task.cancelled() for task in cancelled)
        await proxy.enqueue(1)
        assert await consumer == 1

    async def expire_dequeue():
        with pytest.raises(DeadlineExceededError):
            await proxy.dequeue(timeout=0.002)

    def run_asyncio(function):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(function())

    async def run_asyncio_in_trio():
        await expire_dequeue()
        run_asyncio(cancel_and_wake_consumers)
        await expire_dequeue()

    async def run_trio_in_asyncio():
        await expire_dequeue()
        trio.run(expire_dequeue)
        await cancel_and_wake_consumers()

    trio = pytest.importorskip("trio")
    proxy = wrap(get_interface(queue := make_int_queue(1)))
    trio.run(run_asyncio_in_trio)
    run_asyncio(run_trio_in_asyncio)
