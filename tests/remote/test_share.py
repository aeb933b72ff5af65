"""Behaviour that is specific to handles. The `proxy` fixture runs the common contract on them."""

import asyncio
import gc
import multiprocessing
import os
import pickle
import random
import threading
import weakref
from collections import namedtuple
from functools import partial

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.callers import ThreadCaller, run_concurrently
from support.queues import drain_queue, make_int_queue
from support.scripts import run_in_forked_process, run_script
from support.waiting import TIMEOUT_SECONDS, count_waiters, wait_until

import tfqueues as tfq
from tfqueues.async_ import Batcher, wrap
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    ProducerError,
    UnavailableError,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")


def double_elements(source, target):
    with target, target.writer() as writer:
        for batch in source.batches(7):
            writer.enqueue_many(2 * batch)


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_handle_works_in_child_process_and_elements_outlive_child(start_method):
    source, target = make_int_queue(None, *range(100)), make_int_queue(None)
    source.close()
    handles = tfq.share(source), tfq.share(target)
    assert handles[0].size() == 100  # This opens a connection, which a fork inherits.
    process = multiprocessing.get_context(start_method).Process(
        target=double_elements, args=handles
    )
    process.start()
    process.join(TIMEOUT_SECONDS)
    assert list(target) == list(range(0, 200, 2))


def test_handle_preserves_properties_and_element_structure():
    Step = namedtuple("Step", "state reward")
    queue = tfq.FIFOQueue.like(Step(np.zeros(3), 0.0), 5, name="steps")
    handle = pickle.loads(pickle.dumps(tfq.share(queue)))
    handle.enqueue(Step(np.ones(3), 2.0))
    assert (handle.name, handle.capacity, len(handle), bool(handle)) == ("steps", 5, 1, True)
    assert (handle.statistics(), tfq.share(handle)) == (queue.statistics(), handle)
    assert type(handle.dequeue()) is Step
    assert "steps" in repr(handle)


@pytest.mark.parametrize("size", [0, 3, 5000, 3_000_000])
@pytest.mark.parametrize("dtype", ["float32", ">i4", "datetime64[s]", "bfloat16"])
def test_arrays_are_transferred_exactly_and_are_writable(dtype, size):
    pytest.importorskip("ml_dtypes")
    handle = tfq.share(tfq.FIFOQueue(None, dtype))
    patterns = [np.arange(offset, offset + 100).astype(dtype) for offset in range(3)]
    values = [
        np.tile(pattern, size // 50 + 1)[: 2 * size].reshape(2, size).T for pattern in patterns
    ]
    for value in values:
        handle.enqueue(value)
    results = [handle.dequeue() for _ in values]
    for result, value in zip(results, values, strict=True):
        assert np.array_equal(result, value)
        assert result.flags.writeable


def test_tensor_is_sent_as_array_unless_dtype_is_object():
    torch = pytest.importorskip("torch")
    number_handle, object_handle = (
        tfq.share(tfq.FIFOQueue(1, "float32")),
        tfq.share(tfq.FIFOQueue(9, "object")),
    )
    number_handle.enqueue(torch.ones(3, requires_grad=True))
    assert number_handle.dequeue().tolist() == [1, 1, 1]
    for value in np.full(9000, 1), np.full(9000, 2), torch.ones(1), lambda: 5:
        object_handle.enqueue([value])
    assert [object_handle.dequeue()[0], object_handle.dequeue()[0]] == [1, 2]
    assert (type(object_handle.dequeue()), object_handle.dequeue()()) == (torch.Tensor, 5)


def test_unpicklable_object_stays_in_resource():
    lock = threading.Lock()
    queue, area = tfq.FIFOQueue(2, "object"), tfq.StagingArea(["object"])
    stack, map_area = tfq.Stack(None, "object"), tfq.MapStagingArea(["object"])
    barrier, array = tfq.Barrier(["object"]), tfq.TensorArray("object", 1)
    queue.enqueue(lock), area.put([lock]), stack.push(lock), map_area.put(1, [lock], [0])
    barrier.insert_many(0, ["k"], [lock]), array.write(0, lock)
    for resource, method, *args in [
        (queue, "dequeue_many", 1),
        (area, "get"),
        (stack, "pop"),
        (map_area, "get", 1),
        (barrier, "take_many", 1),
        (array, "read", 0),
    ]:
        with pytest.raises(TypeError, match="pickle"):
            getattr(tfq.share(resource), method)(*args)
        assert repr(lock) in repr(getattr(resource, method)(*args))


def test_methods_that_return_resources_return_handles():
    array = tfq.share(tfq.TensorArray("float32", 2))
    assert array.write(0, [1.0, 2.0]) is array
    for _ in range(2):
        array.grad("loss").write(0, [1.0, 1.0])
        gc.collect()
    assert array.grad("loss").read(0).tolist() == [2, 2]


def test_freed_resource_raises_unavailable_error():
    handle = pickle.loads(pickle.dumps(tfq.share(make_int_queue(1))))
    gc.collect()
    with pytest.raises(UnavailableError, match="kept neither"):
        handle.size()


def test_pickled_or_forked_resource_error_mentions_share():
    result = run_script("""
        import os, pickle, tfqueues as tfq
        queue, latest = tfq.FIFOQueue(4, "int64", [()]), tfq.Latest()
        queue.enqueue(1)
        accumulator, batcher = tfq.ConditionalAccumulator("float32"), tfq.async_.Batcher(abs, 2)
        calls = [
            (pickle.dumps, queue), (pickle.dumps, batcher), (queue.enqueue, 1), (queue.dequeue,),
            (next, iter(queue)), (queue.close,), (queue.fail, OSError()), (queue.reserve,),
            (latest.publish, 1), (accumulator.apply_grad, 1.0), (tfq.Stack(1, "int32").push, 1),
            (tfq.StagingArea(["int32"]).put, [1]), (tfq.MapStagingArea(["int32"]).put, 1, [1]),
            (tfq.Barrier(["int32"]).insert_many, 0, ["a"], [1]), (tfq.feed, queue, [1]),
            (tfq.TensorArray("int32", 1).write, 0, 1), (tfq.ReplayBuffer.like(1, 4).add, 1),
            (tfq.share, queue),
        ]
        if os.fork():
            os.wait()
        else:
            for call, *args in calls:
                try:
                    print("no error", call, call(*args))
                except Exception as error:
                    print("tfqueues.share" in str(error) or repr(error))
    """)
    assert set(result.stdout.splitlines()) == {"True"}, result.stderr


class TestReserve:
    def test_reservation_holds_capacity_and_publishes_on_exit(self):
        queue = tfq.PaddingFIFOQueue(1, ["int64", "string"], [(None,), ()])
        with tfq.share(queue).reserve(shapes=[(3,), ()]) as slot:
            slot[0][1:] = 7
            with pytest.raises(DeadlineExceededError):
                queue.enqueue([[1], b""], timeout=0)
        np.testing.assert_equal(queue.dequeue(), [[0, 7, 7], b""])

    def test_exception_releases_reserved_capacity(self):
        queue = make_int_queue(1)
        with pytest.raises(KeyError), tfq.share(queue).reserve():
            raise KeyError
        queue.enqueue(1, timeout=0)
        with pytest.raises(DeadlineExceededError), tfq.share(queue).reserve(0.01):
            pass


class TestWriter:
    @pytest.mark.parametrize("width", [2, 40_000])
    def test_elements_arrive_in_order_and_buffers_can_be_reused(self, width):
        queue, buffer = tfq.FIFOQueue(7, ["int32", "string"], [(width,), ()]), np.empty(width, "i4")
        consumer = ThreadCaller().start(lambda: list(queue.batches(50)), "__call__")
        with queue, tfq.share(queue).writer() as writer:
            for index in range(600):
                buffer[:] = index
                writer.enqueue((buffer, str(index)))
        values, names = map(np.concatenate, zip(*consumer.result(), strict=True))
        assert (values == np.arange(600)[:, None]).all()
        assert names.astype(int).tolist() == list(range(600))

    def test_element_arrives_without_flush(self):
        queue = make_int_queue(4)
        with tfq.share(queue).writer() as writer:
            writer.enqueue(5)
            assert queue.dequeue(TIMEOUT_SECONDS) == 5

    def test_invalid_input_is_rejected_without_affecting_other_elements(self):
        queue = make_int_queue(None)
        with tfq.share(queue).writer() as writer:
            writer.enqueue(1)
            for method, value in (writer.enqueue, 0.5), (writer.enqueue_many, [[2, 0.5]]):
                with pytest.raises(TypeError, match="fifo_queue"):
                    method(value)
            writer.enqueue_many([[3, 4]])
        assert drain_queue(queue) == [1, 3, 4]

    def test_flush_waits_for_capacity_and_close_reports_enqueued_count(self):
        queue = make_int_queue(2)
        writer = tfq.share(queue).writer()
        writer.enqueue_many(np.arange(5))
        with pytest.raises(DeadlineExceededError):
            writer.flush(0.01)
        wait_until(lambda: len(queue) == 2)
        queue.close(True)
        with pytest.raises(CancelledError) as exception_info:
            writer.flush()
        assert exception_info.value.enqueued == 2
        with pytest.raises(CancelledError):
            writer.enqueue(1)

    def test_exception_in_block_flushes_up_to_capacity_and_leaves_no_waiter(self):
        queue = make_int_queue(2)
        with pytest.raises(KeyError, match="0 of 5"), tfq.share(queue).writer() as writer:  # noqa: PT012
            writer.enqueue_many(np.arange(5))
            raise KeyError
        wait_until(lambda: count_waiters(queue) == 0)
        assert drain_queue(queue) == [0, 1]

    def test_threads_can_share_writer(self):
        queue = make_int_queue(None)
        with tfq.share(queue).writer() as writer:

            def enqueue_range(start):
                for number in range(start, 40_000, 4):
                    writer.enqueue(number)

            run_concurrently(*(partial(enqueue_range, start) for start in range(4)))
        assert sorted(drain_queue(queue)) == list(range(40_000))


class TestFeedIntoHandle:
    @pytest.mark.parametrize("processes", [False, "fork"])
    def test_join_returns_after_all_elements_are_enqueued(self, processes):
        queue = make_int_queue(None)
        with tfq.feed(tfq.share(queue), range(3000), abs, 2, processes=processes) as feed:
            feed.join(TIMEOUT_SECONDS)
            assert queue.is_closed()
        assert list(queue) == list(range(3000))

    def test_failure_is_raised_after_preceding_elements(self):
        queue = make_int_queue(4)
        with tfq.feed(tfq.share(queue), range(50), lambda index: 0 // (20 - index), close=False):
            assert len(queue.dequeue_many(20)) == 20
            with pytest.raises(ProducerError, match="ZeroDivision"):
                queue.dequeue()

    def test_unpicklable_element_fails_queue(self):
        queue = tfq.FIFOQueue(None, "object")
        with tfq.feed(tfq.share(queue), [1, threading.Lock()]):
            assert queue.dequeue() == 1
            with pytest.raises(ProducerError, match="pickle"):
                queue.dequeue()

    def test_leaving_early_fails_queue(self):
        queue = make_int_queue(2)
        with tfq.feed(tfq.share(queue), range(10**9)):
            wait_until(lambda: len(queue) == 2)
        assert queue.dequeue_many(2).tolist() == [0, 1]
        with pytest.raises(ProducerError, match="stopped before its source ended"):
            queue.dequeue()


@pytest.mark.anyio
async def test_async_handle_supports_iteration_reserve_writer_and_feed(anyio_backend):
    queue = make_int_queue(None)
    proxy = wrap(tfq.share(queue))
    async with proxy.reserve() as slot:
        slot[0] = 1
    async with proxy.writer() as writer:
        await writer.enqueue(2)

    async def source():
        yield 3

    async with proxy.feed(source()) as feed:
        await feed.join()
    assert await anext(aiter(proxy)) == 1
    assert [batch.tolist() async for batch in proxy.batches(5)] == [[2, 3]]


@pytest.mark.parametrize("cancellation_method", ["wait_for", "timeout", "cancel"])
def test_asyncio_cancellation_is_delivered_and_loses_no_element(cancellation_method):
    queue, rng, received = make_int_queue(3), random.Random(0), []
    proxy = wrap(tfq.share(queue))

    async def dequeue_forever():
        while True:
            received.append(await proxy.dequeue())

    async def consume():
        while len(received) < 1500:
            timeout = rng.random() / 3000
            try:
                if cancellation_method == "wait_for":
                    received.append(await asyncio.wait_for(proxy.dequeue(), timeout))
                elif cancellation_method == "timeout":
                    async with asyncio.timeout(timeout):
                        received.append(await proxy.dequeue())
                else:
                    task = asyncio.create_task(dequeue_forever())
                    await asyncio.sleep(timeout)
                    task.cancel()
                    await asyncio.wait([task])
            except TimeoutError:
                pass
            await asyncio.sleep(0)

    with tfq.feed(queue, range(10**9)):
        asyncio.run(consume())
    assert received == list(range(len(received)))


class TestBatcher:
    def test_processes_share_one_batcher(self):
        def submit_requests(handle, number, totals):
            totals.enqueue(sum(handle.call(np.full(2, number))[0] for _ in range(50)))

        totals, context = make_int_queue(None), multiprocessing.get_context("fork")
        with Batcher(lambda x: x * 2, 3, max_wait=0.05) as batcher:
            for number in range(3):
                arguments = tfq.share(batcher), number, tfq.share(totals)
                context.Process(target=submit_requests, args=arguments).start()
            assert sorted(totals.dequeue_many(3, TIMEOUT_SECONDS)) == [0, 100, 200]
        assert batcher.statistics().batches < 150

    @pytest.mark.anyio
    async def test_handle_propagates_errors_timeouts_and_cancellations(self, anyio_backend):
        async with Batcher(lambda x: [1 // int(x[0])] * len(x), 2, max_wait=1000) as batcher:
            handle = tfq.share(batcher)
            with pytest.raises(DeadlineExceededError):
                await handle(1, timeout=0.01)
            with anyio.move_on_after(0.01):
                await wrap(handle)(1)
            wait_until(lambda: batcher.statistics().waiting == 0)
            other_call = ThreadCaller().start(handle, "call", 0)
            with pytest.raises(ZeroDivisionError):
                await handle(0)
            with pytest.raises(ZeroDivisionError):
                other_call.result()


@run_in_forked_process
def test_retained_results_do_not_leak_descriptors_or_threads():
    queue = tfq.FIFOQueue(None, "int32", [(2048,)])
    handle, retained_results = tfq.share(queue), []
    for index in range(10_100):
        if index == 100:
            descriptor_count, thread_count = (
                len(os.listdir("/proc/self/fd")),
                threading.active_count(),
            )
        handle.enqueue(np.full(2048, index, np.int32))
        retained_results.append(handle.dequeue())
    assert len(os.listdir("/proc/self/fd")) <= descriptor_count
    assert threading.active_count() <= thread_count
    del handle, queue
    gc.collect()
    assert_array_equal([result[-1] for result in retained_results], range(10_100))


def test_enqueue_channel_validates_and_acknowledges_every_element():
    queue = tfq.FIFOQueue.like({"image": np.zeros((40, 40), np.float32), "label": 0}, 100)
    handle, image = tfq.share(queue), np.zeros((40, 40), np.float32)
    for label in range(100):
        image[:] = label
        handle.enqueue({"image": image, "label": label})
        assert len(queue) == label + 1
        with pytest.raises(tfq.errors.InvalidArgumentError, match="'image'"):
            handle.enqueue({"image": image[1:], "label": -1})
    blocked_enqueue = ThreadCaller().start(handle, "enqueue", {"image": image + 1, "label": 100})
    wait_until(lambda: count_waiters(queue))
    first = queue.dequeue()
    blocked_enqueue.result()
    batch = queue.dequeue_many(100)
    assert [first["label"], *batch["label"]] == list(range(101))
    assert (batch["image"] == batch["label"][:, None, None]).all()
    queue.close()
    for _ in range(2):
        with pytest.raises(tfq.errors.CancelledError):
            handle.enqueue({"image": image, "label": 0})


def test_state_dict_contains_complete_acknowledged_element():
    # The server acknowledges an element before copying it. A large element widens that interval.
    queue = tfq.FIFOQueue(1, "int32", [(1 << 20,)], overflow="drop_oldest")
    handle = tfq.share(queue)
    for number in range(60):
        handle.enqueue(np.full(1 << 20, number, np.int32))
        restored = tfq.FIFOQueue(1, "int32", [(1 << 20,)], overflow="drop_oldest")
        restored.load_state_dict(queue.state_dict())
        assert (restored.dequeue(0) == number).all()


def test_enqueue_channel_does_not_keep_queue_alive():
    queue = make_int_queue(None)
    handle = pickle.loads(pickle.dumps(tfq.share(queue)))
    for number in range(100):
        handle.enqueue(number)
    queue_reference = weakref.ref(queue)
    del queue
    wait_until(lambda: gc.collect() >= 0 and not queue_reference())
    with pytest.raises(UnavailableError, match="resource is gone"):
        handle.enqueue(0)


def test_push_returns_its_argument():
    handle, element = tfq.share(tfq.Stack(None, "float64")), np.ones(3)
    assert handle.push(element) is element
    assert anyio.run(wrap(handle).push, element) is element
    assert_array_equal([handle.pop(), handle.pop()], [element] * 2)


def test_resources_do_not_retain_transport_buffer():
    size = 20_000
    area, map_area = tfq.StagingArea(["int32"]), tfq.MapStagingArea(["int32", "int32"])
    stack, array = tfq.Stack(None, "int32"), tfq.TensorArray("int32", 2, infer_shape=False)
    barrier, replay = tfq.Barrier(["int32"] * 2), tfq.ReplayBuffer(1, "int32", [(size,)])
    dense, sparse = (
        tfq.ConditionalAccumulator("float32"),
        tfq.SparseConditionalAccumulator("float32"),
    )
    ones, other_handle = np.ones(size, np.int32), tfq.share(tfq.Stack(None, "int32"))
    for resource, method, arguments, read_value in [
        (area, "put", [[ones]], area.get),
        (map_area, "put", [0, [ones, ones], [0, 1]], lambda: map_area.get(0)[1]),
        (stack, "push", [ones], stack.pop),
        (array, "write", [0, ones], lambda: array.read(0)),
        (replay, "add", [ones], lambda: replay.sample(1)[0]),
        (replay, "add_many", [ones[None]], lambda: replay.sample(1)[0]),
        (dense, "apply_grad", [ones.astype("f4")], lambda: dense.take_grad(1)),
        (sparse, "apply_grad", [[0], ones[None].astype("f4")], lambda: sparse.take_grad(1)[1]),
        (barrier, "insert_many", [0, ["key"], ones[None]], lambda: complete_and_take(barrier)),
    ]:
        getattr(tfq.share(resource), method)(*arguments)
        other_handle.push(np.zeros(2 * size, np.int32))  # This call reuses the transport buffer.
        assert np.all(read_value()), method


def complete_and_take(barrier):
    barrier.insert_many(1, ["key"], [1])
    return barrier.take_many(1)[2][0]


def test_handle_that_outlives_its_module_globals_is_freed_without_error():
    result = run_script("""
        import os, sys, tfqueues as tfq
        os.handle = tfq.share(tfq.FIFOQueue(1, "int64", [()]))
        os.handle.size()
        # The interpreter clears the modules that are still referenced in reverse import order.
        sys.retained_modules = list(sys.modules.values())
    """)
    assert (result.returncode, result.stderr) == (0, "")
