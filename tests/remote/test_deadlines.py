"""Timeouts and cancellations return on time while the owner process does not respond."""

import asyncio
import ctypes
import os
import signal
import sysconfig
import threading
import time
from contextlib import contextmanager

import anyio
import numpy as np
import pytest
from support.callers import Interrupted, ThreadCaller, run_concurrently
from support.owners import run_owner_process, suspend_process
from support.queues import drain_queue, make_int_queue
from support.waiting import count_waiters, wait_until

import tfqueues as tfq
from tfqueues.async_ import Batcher, wrap
from tfqueues.errors import DeadlineExceededError, ProducerError
from tfqueues.remote._client import call_runner

# The owner stays unresponsive until the calls have ended. This exceeds any delay of a busy machine.
MAX_SECONDS = 10


@contextmanager
def assert_returns_on_time():
    started_at = time.monotonic()
    yield
    assert time.monotonic() - started_at < MAX_SECONDS


def time_out(call, *args, **kwargs):
    with pytest.raises(DeadlineExceededError) as raised:
        call(*args, timeout=0.01, **kwargs)
    return raised.value


def cancel_task(handle, method, *args):
    async def call_method():
        with anyio.move_on_after(0.01) as scope:
            await getattr(wrap(handle), method)(*args)
        assert scope.cancelled_caught

    anyio.run(call_method, backend="trio" if method == "enqueue" else "asyncio")


def cancel_thread(handle, method, *args):
    pending = ThreadCaller().start(handle, method, *args)
    pending.cancel()
    with pytest.raises(Interrupted):
        pending.result()


@pytest.mark.parametrize("is_connected", [False, True])
def test_calls_to_stopped_owner_end_on_time_and_change_nothing(is_connected):
    with run_owner_process(lambda: tfq.share(make_int_queue(None, 0, 1, 2))) as (owner, handle):
        if is_connected:
            handle.size()
        with suspend_process(owner), assert_returns_on_time():
            errors = run_concurrently(
                lambda: time_out(handle.dequeue),
                lambda: time_out(handle.enqueue, 7),
                lambda: time_out(handle.close),
                lambda: time_out(lambda timeout: handle.reserve(timeout).__enter__()),
                lambda: cancel_task(handle, "dequeue_many", 2),
                lambda: cancel_task(handle, "enqueue", 8),
                lambda: cancel_thread(handle, "dequeue"),
                lambda: cancel_thread(handle, "enqueue_many", np.arange(2)),
            )
        # A request can be revoked once the owner has mapped the connection's shared memory.
        assert [error.may_have_completed for error in errors[:2]] == [False, not is_connected]
        assert (handle.is_closed(), handle.statistics().reserved) == (False, 0)
        assert drain_queue(handle) == [0, 1, 2]


def test_requests_whose_cancellations_do_not_fit_in_socket_are_revoked():
    async def enqueue_concurrently():
        calls = [proxy.enqueue(np.zeros(4000, np.uint8), 0.01) for _ in range(1000)]
        return await asyncio.gather(*calls, return_exceptions=True)

    with run_owner_process(lambda: tfq.share(tfq.FIFOQueue(None, "uint8"))) as (owner, handle):
        proxy = wrap(handle)
        handle.size()
        with suspend_process(owner):
            errors = asyncio.run(enqueue_concurrently())
        outcomes = {(type(error), error.may_have_completed) for error in errors}
        assert (outcomes, handle.size()) == ({(DeadlineExceededError, False)}, 0)


@pytest.mark.parametrize("error_type", [DeadlineExceededError, asyncio.CancelledError])
def test_many_waiting_calls_end_without_round_trip(error_type, monkeypatch):
    async def end_calls():
        monkeypatch.setattr(call_runner, "get_time", lambda: time.monotonic() + clock_offset[0])
        tasks = [asyncio.create_task(wrap(handle).dequeue(1000)) for _ in range(1000)]
        while count_waiters(handle) < len(tasks):
            await asyncio.sleep(0.001)
        await asyncio.sleep(0)
        with suspend_process(owner):
            if error_type is asyncio.CancelledError:
                for task in tasks:
                    task.cancel()
            else:
                clock_offset[0] = 2000
                monkeypatch.setattr(asyncio.get_running_loop(), "time", call_runner.get_time)
            for _ in range(5):
                await asyncio.sleep(0)
            assert all(task.done() for task in tasks)
        return await asyncio.gather(*tasks, return_exceptions=True)

    clock_offset = [0]
    with run_owner_process(lambda: tfq.share(make_int_queue(1))) as (owner, handle):
        assert set(map(type, asyncio.run(end_calls()))) == {error_type}
        handle.enqueue(1)
        assert (count_waiters(handle), handle.dequeue()) == (0, 1)


def test_partly_sent_element_is_withdrawn():
    with run_owner_process(lambda: tfq.share(tfq.FIFOQueue(None, "uint8"))) as (owner, handle):
        # Before the owner has mapped the arena, the element passes through the socket.
        with suspend_process(owner), assert_returns_on_time():
            error = time_out(handle.enqueue, np.ones(16 << 20, np.uint8))
        handle.enqueue(np.zeros(1, np.uint8))
        assert not error.may_have_completed
        assert [element.tolist() for element in drain_queue(handle)] == [[0]]


def test_blocked_enqueue_many_reports_its_rows_without_owner():
    with run_owner_process(lambda: tfq.share(make_int_queue(2))) as (owner, handle):
        pending = ThreadCaller().block(handle, "enqueue_many", np.arange(5))
        with suspend_process(owner), assert_returns_on_time():
            pending.cancel()
            with pytest.raises(Interrupted) as raised:
                pending.result()
        cause = raised.value.__cause__
        assert (cause.enqueued, cause.may_have_completed) == (2, False)
        assert drain_queue(handle) == [0, 1]


def test_cancelled_close_takes_effect_when_owner_resumes():
    with run_owner_process(lambda: tfq.share(make_int_queue(1))) as (owner, handle):
        with suspend_process(owner), assert_returns_on_time():
            cancel_task(handle, "close")
        assert handle.is_closed()


def test_exception_leaves_block_on_time_and_fails_queue_later():
    with run_owner_process(lambda: tfq.share(make_int_queue(1))) as (owner, handle):
        with suspend_process(owner), assert_returns_on_time(), pytest.raises(KeyError), handle:
            raise KeyError
        with pytest.raises(ProducerError, match="KeyError"):
            handle.dequeue()


@pytest.mark.skipif(sysconfig.get_config_var("Py_GIL_DISABLED") == 1, reason="needs the GIL")
def test_calls_end_on_time_while_owner_holds_gil():
    def share_resources():
        def hold_gil(batch):
            ctypes.PyDLL(None).read(read_end, ctypes.create_string_buffer(1), 1)
            return batch

        batcher = Batcher(hold_gil, 1, example=0).__enter__()
        return tfq.share(batcher), tfq.share(make_int_queue(None, 0))

    read_end, write_end = os.pipe()
    with run_owner_process(share_resources) as (_, (batcher, queue)), assert_returns_on_time():
        with pytest.raises(DeadlineExceededError):
            asyncio.run(batcher(1, timeout=0.2))
        run_concurrently(lambda: time_out(queue.enqueue, 1), lambda: time_out(queue.dequeue))
        os.write(write_end, b"x")
        assert drain_queue(queue) == [0]
    for descriptor in read_end, write_end:
        os.close(descriptor)


def test_enqueue_many_that_times_out_beside_gil_holder_stores_nothing():
    def share_queue():
        queue = tfq.FIFOQueue(None, "uint8", [(150_000,)])

        def hold_gil_after_first_element():
            queue.dequeue()
            while True:
                ctypes.PyDLL(None).usleep(300_000)

        threading.Thread(target=hold_gil_after_first_element, daemon=True).start()
        return tfq.share(queue)

    rows, stored_count, uncertain_count = np.ones((8, 150_000), np.uint8), 0, 0
    with run_owner_process(share_queue) as (_, handle):
        handle.enqueue(rows[0])
        for _ in range(3):
            try:
                handle.enqueue_many(rows, timeout=0)
                stored_count += len(rows)
            except DeadlineExceededError as error:
                # Only a busy machine suspends the owner between its commit and its reply.
                uncertain_count += len(rows) * error.may_have_completed
        assert stored_count <= handle.statistics().enqueued - 1 <= stored_count + uncertain_count
        assert uncertain_count <= len(rows)


def test_signal_handler_can_call_handle_that_it_interrupts():
    queue = make_int_queue(1)
    handle = tfq.share(queue)

    def send_signal():
        wait_until(lambda: count_waiters(queue))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: handle.enqueue(5))
    try:
        ThreadCaller().start(send_signal, "__call__")
        assert handle.dequeue() == 5
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
