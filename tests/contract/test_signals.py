"""Ctrl-C during blocked calls, and programs that exit while workers are blocked."""

import asyncio
import os
import random
import signal
import threading
import time
from contextlib import suppress

import anyio
import numpy as np
import pytest
from support.callers import LOOPS, ThreadCaller
from support.queues import drain_queue, make_int_queue
from support.scripts import run_script
from support.waiting import count_waiters, wait_until

import tfqueues as tfq
from tfqueues.errors import CancelledError, OutOfRangeError

BLOCKED_CALLS = [
    ("enqueue", 1),
    ("enqueue_many", np.arange(3)),
    ("dequeue_many", 3),
    ("dequeue_batch", 3, 1000),
    ("close",),
]


def interrupt_when_blocked(queue, count, send_signal):
    send_times = []

    def interrupt():
        wait_until(lambda: count_waiters(queue) == count)
        send_times.append(time.monotonic())
        send_signal()

    threading.Thread(target=interrupt).start()
    return send_times


def interrupt_process():
    os.kill(os.getpid(), signal.SIGINT)


def interrupt_calling_thread():
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)


def measure_interrupt_delay(call, run_call, send_signal):
    queue = make_int_queue(1, 0)
    producers = [ThreadCaller().block(queue, "enqueue", 5)] if call == ("close",) else []
    send_times = interrupt_when_blocked(queue, 1 + len(producers), send_signal)
    with pytest.raises(KeyboardInterrupt):
        run_call(queue)
    delay = time.monotonic() - send_times[0]
    assert (count_waiters(queue), queue.is_closed(), queue.dequeue()) == (len(producers), False, 0)
    if not producers:
        queue.enqueue(5, timeout=0)
    assert queue.dequeue() == 5
    return delay


@pytest.mark.parametrize("send_signal", [interrupt_process, interrupt_calling_thread])
@pytest.mark.parametrize("call", BLOCKED_CALLS, ids=lambda call: call[0])
def test_ctrl_c_interrupts_blocked_thread(call, send_signal):
    def run_call(queue):
        getattr(queue, call[0])(*call[1:])

    # Accept the fastest of five attempts, since a loaded machine can delay any one of them.
    assert any(measure_interrupt_delay(call, run_call, send_signal) < 0.1 for _ in range(5))


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("call", BLOCKED_CALLS, ids=lambda call: call[0])
def test_ctrl_c_interrupts_blocked_task(call, loop):
    backend, options = LOOPS[loop]

    def run_call(queue):
        method = getattr(tfq.async_.wrap(queue), call[0])

        async def call_method():
            if loop == "asyncio":
                # asyncio installs a wake-up descriptor only with a signal handler. Without one, a
                # SIGINT that arrives just before the selector blocks does not wake the loop.
                asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, int)
            await method(*call[1:])

        anyio.run(call_method, backend=backend, backend_options=options)

    assert any(measure_interrupt_delay(call, run_call, interrupt_process) < 0.1 for _ in range(5))


def test_signal_handler_can_close_queue_with_blocked_consumer():
    def dequeue_on_event_loop(queue):
        asyncio.run(tfq.async_.wrap(queue).dequeue())

    def interrupt_until_closed(queue):
        # asyncio misses a signal that arrives just before its selector blocks, so repeat it.
        wait_until(lambda: count_waiters(queue) == 1)
        while not queue.is_closed():
            interrupt_process()
            time.sleep(0.05)

    for dequeue in tfq.FIFOQueue.dequeue, dequeue_on_event_loop:
        queue = make_int_queue(1)
        previous_handler = signal.signal(signal.SIGINT, lambda *_, queue=queue: queue.close())
        sender = threading.Thread(target=interrupt_until_closed, args=(queue,))
        sender.start()
        try:
            with pytest.raises(OutOfRangeError):
                dequeue(queue)
        finally:
            sender.join()
            signal.signal(signal.SIGINT, previous_handler)


def test_close_in_signal_handler_does_not_wait_for_interrupted_call():
    queue = make_int_queue(1, 0)
    previous_handler = signal.signal(signal.SIGINT, lambda *_: queue.close())
    try:
        interrupt_when_blocked(queue, 1, interrupt_process)
        with pytest.raises(CancelledError):
            queue.enqueue(1)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert list(queue) == [0]


def test_coordinator_can_join_again_after_ctrl_c():
    queue, coordinator = make_int_queue(1), tfq.Coordinator()
    thread = threading.Thread(target=list, args=(queue,), daemon=True)
    thread.start()
    timer = threading.Timer(0.1, interrupt_process)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        timer.start()
        coordinator.join([thread])
    coordinator.request_stop()
    with pytest.raises(RuntimeError, match="Still running"):
        coordinator.join([thread], stop_grace_period_secs=0)
    queue.close()


@pytest.mark.parametrize("width", [2, 20_000])
def test_frequent_interrupts_lose_only_results_of_interrupted_calls(width):
    queue = tfq.FIFOQueue(4, "int64", [(width,)])
    received, interrupts, armed = [], [], []

    def interrupt(*_):
        if armed:
            interrupts.append(armed.pop())
            raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGALRM, interrupt)
    rng = random.Random(0)
    try:
        with tfq.feed(queue, range(6000), lambda index: np.full(width, index), 2):
            while len(queue) or not queue.is_closed():
                with suppress(KeyboardInterrupt, OutOfRangeError):
                    armed[:] = [True]
                    signal.setitimer(signal.ITIMER_REAL, 1e-6 + rng.random() / 5000)
                    try:
                        received.extend(queue.dequeue_many(2)[:, -1].tolist())
                    finally:
                        armed.clear()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    assert interrupts
    assert received == sorted(set(received))
    assert len(received) >= 6000 - 2 * len(interrupts)
    assert drain_queue(queue) == []


PRELUDE = """
import itertools, threading, time
import numpy as np, tfqueues as tfq
queue = tfq.FIFOQueue(2, "uint8", [(1 << 20,)])
element = np.zeros(1 << 20, np.uint8)
put = lambda: queue.enqueue(element)
"""
WORKERS = {
    "feed": "tfq.feed(queue, itertools.count(), lambda _: element, workers=3)",
    "blocked fn": "tfq.feed(queue, range(9), lambda n: element if n < 3 else time.sleep(999), 2)",
    "runner": "tfq.QueueRunner(queue, [put, put]).create_threads(start=True)",
    "coordinated": "tfq.QueueRunner(queue, [put]).create_threads(tfq.Coordinator(), start=True)",
    "user thread": (
        "threading.Thread(target=queue.enqueue_many, args=([[element] * 9],), daemon=True).start()"
    ),
}


@pytest.mark.parametrize("last_line", ["", "raise KeyError('own')"], ids=["ends", "raises"])
@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
def test_script_with_blocked_workers_exits_without_extra_tracebacks(workers, last_line):
    blocked = "while not queue.statistics().producers_waiting: time.sleep(0.001)"
    result = run_script("\n".join([PRELUDE, workers, blocked, last_line]))
    assert result.returncode == bool(last_line)
    if last_line:
        assert result.stderr.count("Traceback") == 1
        assert result.stderr.endswith("KeyError: 'own'\n")
    else:
        assert result.stderr == ""


def test_interrupted_wakeups_leave_trio_loop_reachable():
    result = run_script("""
        import signal, threading
        from anyio.from_thread import start_blocking_portal
        from tfqueues.async_._sleepers import call_soon_on
        import trio

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with start_blocking_portal("trio") as portal:
            token, reached = portal.call(trio.lowlevel.current_trio_token), threading.Event()
            for number in range(500):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 1e-4 + number * 1e-7)
                    while True:
                        call_soon_on(token, int)
                except KeyboardInterrupt:
                    pass
            threading.Thread(target=call_soon_on, args=(token, reached.set), daemon=True).start()
            assert reached.wait(20)
    """)
    assert result.returncode == 0, result.stderr
