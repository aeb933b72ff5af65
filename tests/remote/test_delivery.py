"""A result that does not reach its caller stays in its resource, and calls share a connection."""

import asyncio
import os
import resource as limits
import threading
from pathlib import Path

import numpy as np
import pytest
from support.callers import ThreadCaller
from support.owners import run_owner_process
from support.queues import drain_queue, make_int_queue
from support.scripts import run_in_forked_process
from support.waiting import TIMEOUT_SECONDS, count_waiters, wait_until

import tfqueues as tfq
from tfqueues.async_ import wrap
from tfqueues.errors import ResourceExhaustedError
from tfqueues.remote import _protocol
from tfqueues.remote._kernels.multiplexer import CallGroup


class Undecodable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize("is_async", [False, True])
def test_undecodable_result_stays_in_queue_in_order(is_async):
    queue, elements = tfq.FIFOQueue(None, "object"), [0, Undecodable(), Undecodable(), 3]
    for element in elements:
        queue.enqueue(element)
    handle = tfq.share(queue)
    with pytest.raises(ValueError, match="not a number"):
        asyncio.run(wrap(handle).dequeue_many(2)) if is_async else handle.dequeue_many(2)
    assert handle.dequeue() == 0
    with pytest.raises(ValueError, match="while receiving a result from Queue"):
        handle.dequeue()
    assert queue.statistics().dequeued == 1
    assert drain_queue(queue) == elements[1:]


def fill_resource(resource, method, *arguments_list):
    for arguments in arguments_list:
        getattr(resource, method)(*arguments)
    return resource


ROWS = np.arange(12.0).reshape(4, 3)
KEYED_ROWS = [(key, [ROWS[key], key], [0, 1]) for key in (2, 0, 3, 1)]
# A function that returns a filled resource, and two calls that remove from it.
REMOVALS = {
    "queue": (lambda: make_int_queue(None, *range(5)), ("dequeue",), ("dequeue_batch", 2)),
    "priority": (
        lambda: fill_resource(
            tfq.PriorityQueue(9, "int64", [()]), "enqueue_many", [[[1] * 4, range(4)]]
        ),
        ("dequeue",),
        ("dequeue_up_to", 2),
    ),
    "area": (
        lambda: fill_resource(
            tfq.StagingArea(["float64"], names=["row"]), "put", *([{"row": row}] for row in ROWS)
        ),
        ("get",),
        ("get",),
    ),
    "map": (
        lambda: fill_resource(tfq.MapStagingArea(["float64", "int64"]), "put", *KEYED_ROWS),
        ("get",),
        ("get", 0),
    ),
    "map components": (
        lambda: fill_resource(
            tfq.MapStagingArea(["float64", "int64"], ordered=True), "put", *KEYED_ROWS
        ),
        ("get", 0, [1]),
        ("get", 0, [0]),
    ),
    "barrier": (
        lambda: fill_resource(tfq.Barrier(["float64"]), "insert_many", (0, list("abcd"), ROWS)),
        ("take_many", 2),
        ("take_many", 1),
    ),
    "stack": (
        lambda: fill_resource(tfq.Stack(None, "float64"), "push", *zip(ROWS)),
        ("pop",),
        ("pop",),
    ),
    "array": (
        lambda: fill_resource(tfq.TensorArray("float64", 4), "unstack", [ROWS]),
        ("read", 1),
        ("gather", [3, 0]),
    ),
    "array of scalars": (
        lambda: fill_resource(tfq.TensorArray("string", 2), "unstack", [[b"a", b"b"]]),
        ("read", 1),
        ("gather", [0]),
    ),
    "concatenated array": (
        lambda: fill_resource(
            tfq.TensorArray("float64", 3, infer_shape=False), "split", (ROWS, [1, 0, 3])
        ),
        ("size",),
        ("concat",),
    ),
    "accumulator": (
        lambda: fill_resource(tfq.ConditionalAccumulator("float64"), "apply_grad", *zip(ROWS)),
        ("num_accumulated",),
        ("take_grad", 4),
    ),
    "sparse accumulator": (
        lambda: fill_resource(
            tfq.SparseConditionalAccumulator("float64", reduction_type="SUM"),
            "apply_grad",
            ([0, 5], ROWS[:2]),
            ([5, 7], ROWS[2:]),
        ),
        ("num_accumulated",),
        ("take_indexed_slices_grad", 2),
    ),
}


@pytest.mark.parametrize("restores_newest_first", [False, True])
@pytest.mark.parametrize("name", REMOVALS)
def test_undelivered_results_return_to_their_positions(name, restores_newest_first):
    make_resource, *requests = REMOVALS[name]
    handle, untouched = tfq.share(make_resource()), make_resource()
    with CallGroup() as group:
        calls = [
            group.send(handle._make_call(method, tuple(args), {})) for method, *args in requests
        ]
        for call in calls:
            assert (call.wait(TIMEOUT_SECONDS), call.state) == (True, _protocol.RESULT)
        for call in calls[::-1] if restores_newest_first else calls:
            call.close(False)
    for counter in "size", "nbytes", "accumulated", "global_step":
        expected = getattr(untouched.statistics(), counter, None)
        assert getattr(handle.statistics(), counter, None) == expected
    for method, *args in requests:
        np.testing.assert_equal(getattr(handle, method)(*args), getattr(untouched, method)(*args))


def share_large_elements():
    queue = tfq.FIFOQueue(None, "uint8", [(64 << 20,)])
    for value in range(2):
        queue.enqueue(np.full(64 << 20, value, np.uint8))
    stack = tfq.Stack(-1, "uint8")
    stack.push(np.ones(64 << 20, np.uint8))
    return tfq.share(queue), tfq.share(stack)


@run_in_forked_process
def test_result_that_cannot_be_allocated_stays_in_queue():
    with run_owner_process(share_large_elements) as (_, (handle, stack)):
        handle.size()
        used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf(
            "SC_PAGESIZE"
        )
        limits.setrlimit(limits.RLIMIT_AS, (used_bytes + (20 << 20), limits.RLIM_INFINITY))
        with pytest.raises(MemoryError):  # The element fits in the arena, and is copied out of it.
            stack.pop()
        with pytest.raises(ResourceExhaustedError, match="not enough memory"):
            handle.dequeue_many(2)
        limits.setrlimit(limits.RLIMIT_AS, (limits.RLIM_INFINITY,) * 2)
        assert handle.dequeue_many(2)[:, -1].tolist() == [0, 1]
        assert stack.pop()[-1] == 1


def exhaust_descriptors(free_count):
    """Leave this process `free_count` descriptors, and return some that it can close."""
    limit = max(map(int, os.listdir("/proc/self/fd"))) + 20
    limits.setrlimit(limits.RLIMIT_NOFILE, (limit, limit))
    descriptors = []
    with pytest.raises(OSError, match="Too many open files"):  # noqa: PT012
        while True:
            descriptors.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(free_count):
        os.close(descriptors.pop())
    return descriptors


@run_in_forked_process
def test_client_without_descriptors_gets_cause_or_works_without_arena():
    def share_images():
        queue = tfq.FIFOQueue(None, "uint8", [(1 << 18,)])
        queue.enqueue_many(np.ones((2, 1 << 18), np.uint8))
        return tfq.share(queue)

    with run_owner_process(share_images) as (_, handle):
        descriptors = exhaust_descriptors(0)
        with pytest.raises(ResourceExhaustedError, match="Too many open files"):
            handle.dequeue()
        for _ in range(2):  # These suffice for the socket and the eventfd.
            os.close(descriptors.pop())
        assert handle.dequeue_many(2).all()
        assert handle._endpoint.get_connection().stream.arena is None
        list(map(os.close, descriptors))


def count_usage():
    return len(os.listdir("/proc/self/fd")), threading.active_count()


@run_in_forked_process
def test_calls_in_flight_need_no_threads_or_descriptors():
    async def dequeue_concurrently(call_count):
        calls = asyncio.gather(*(proxy.dequeue() for _ in range(call_count)))
        while count_waiters(queue) < call_count:
            await asyncio.sleep(0.001)
        usage = count_usage()
        queue.enqueue_many(np.arange(call_count))
        assert sorted(await calls) == list(range(call_count))
        return usage

    queue = make_int_queue(None)
    proxy = wrap(tfq.share(queue))
    few, many = (asyncio.run(dequeue_concurrently(count)) for count in (1, 2000))
    assert np.all(np.array(many) <= few)


def test_blocked_event_loop_does_not_block_other_callers_of_its_process():
    async def block_loop():
        task = asyncio.create_task(wrap(handle).dequeue())
        while not count_waiters(queue):
            await asyncio.sleep(0.001)
        pending = ThreadCaller().block(handle, "dequeue")
        queue.enqueue_many(np.arange(2))
        return pending.result(), await task

    queue = make_int_queue(None)
    handle = tfq.share(queue)
    assert asyncio.run(block_loop()) == (0, 1)


def test_owner_limits_bytes_of_waiting_calls(monkeypatch):
    monkeypatch.setattr(_protocol, "MAX_WAITING_BYTES", 100_000)
    queue, element = tfq.FIFOQueue(1, "uint8"), np.ones(200_000, np.uint8)
    handle = tfq.share(queue)
    handle.enqueue(element)
    pending = ThreadCaller().block(handle, "enqueue", element)  # One call may have any size.
    with pytest.raises(ResourceExhaustedError, match="limit of 100000 bytes"):
        handle.enqueue(element)
    assert len(handle.dequeue_many(2)) == 2
    pending.result()


def test_owner_limits_number_of_waiting_calls():
    queue = make_int_queue(None)
    handle = tfq.share(queue)
    with CallGroup() as group:
        for _ in range(_protocol.MAX_CALLS):
            group.send(handle._make_call("dequeue", (), {}, loop=UnflushedLoop))
        with pytest.raises(ResourceExhaustedError, match="65536 waiting calls"):
            handle.dequeue()
        handle._endpoint.get_connection().close("the test has ended")
    wait_until(lambda: not count_waiters(queue))


class UnflushedLoop:
    """Stands for an event loop, so that the calls share messages and a waiter group."""

    call_soon = id
