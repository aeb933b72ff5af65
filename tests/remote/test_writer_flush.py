"""A handle's writer delivers what it accepted, even without a `with` block or `flush`."""

import gc
import multiprocessing
import pickle
import subprocess
import sys
from functools import partial

import pytest
from support.callers import ThreadCaller, run_concurrently
from support.queues import make_int_queue
from support.scripts import run_script
from support.waiting import TIMEOUT_SECONDS, count_waiters, wait_until

import tfqueues as tfq
from tfqueues.remote._client import writer_sender

ELEMENT_COUNT = 300
EXPECTED_ELEMENTS = list(range(ELEMENT_COUNT))
retained_writers = []


def write_elements(handle, retains_writer=False):
    writer = handle.writer()
    for number in EXPECTED_ELEMENTS:
        writer.enqueue(number)
    if retains_writer:
        retained_writers.append(writer)


def start_script(queue, last_line):
    code = f"""
import pickle, sys
writer = pickle.load(sys.stdin.buffer).writer()
writer.enqueue_many([{EXPECTED_ELEMENTS}])
{last_line}
"""
    process = subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    )
    process.stdin.write(pickle.dumps(tfq.share(queue)))
    process.stdin.flush()
    return process


def test_dropped_writer_flushes_before_queue_is_closed():
    queue = make_int_queue(4)

    def produce():
        write_elements(tfq.share(queue))
        queue.close(cancel_pending_enqueues=True)

    assert run_concurrently(produce, lambda: list(queue))[1] == EXPECTED_ELEMENTS


def test_dropped_writer_does_not_block_its_own_consumer(monkeypatch):
    monkeypatch.setattr(writer_sender, "SHORT_GRACE_SECONDS", 0.01)
    # The writers of earlier tests may not have been collected yet.
    queue, earlier_senders = make_int_queue(4), set(writer_sender._open_senders)
    write_elements(tfq.share(queue))
    assert queue.dequeue_many(ELEMENT_COUNT, TIMEOUT_SECONDS).tolist() == EXPECTED_ELEMENTS
    wait_until(lambda: writer_sender._open_senders <= earlier_senders)


def test_garbage_collection_of_writer_does_not_block_consumer_in_other_process():
    result = run_script("""
        import faulthandler, gc, multiprocessing
        import tfqueues as tfq
        from tfqueues.remote._client import writer_sender

        def write_and_consume():
            faulthandler.dump_traceback_later(10, exit=True)
            cycle = [handle.writer()]
            cycle.append(cycle)
            for value in range(10):
                cycle[0].enqueue(value)
            del cycle
            gc.collect()
            assert [handle.dequeue() for _ in range(10)] == list(range(10))

        writer_sender.SHORT_GRACE_SECONDS = 0.01
        handle = tfq.share(queue := tfq.FIFOQueue(2, "int64", [()]))
        process = multiprocessing.get_context("fork").Process(target=write_and_consume)
        process.start()
        process.join()
        assert process.exitcode == 0
    """)
    assert result.returncode == 0, result.stderr


def test_writer_collected_with_its_full_queue_does_not_block_collector(monkeypatch):
    monkeypatch.setattr(writer_sender, "SHORT_GRACE_SECONDS", 0.01)
    queue = make_int_queue(4)
    writer = tfq.share(queue).writer()
    writer.enqueue_many([EXPECTED_ELEMENTS])
    wait_until(partial(count_waiters, queue))
    sender, cycle = writer._sender, [queue, writer]
    cycle.append(cycle)
    del queue, writer, cycle
    try:
        ThreadCaller().call(gc, "collect")
    finally:
        sender.stop()


@pytest.mark.anyio
async def test_dropped_async_writer_flushes(anyio_backend):
    queue = make_int_queue(None)
    writer = tfq.async_.wrap(tfq.share(queue)).writer()
    for number in EXPECTED_ELEMENTS:
        await writer.enqueue(number)
    del writer
    assert len(queue) == ELEMENT_COUNT


@pytest.mark.parametrize("last_line", ["", "with writer: sys.exit(0)"])
def test_writer_waits_for_capacity_at_normal_exit(last_line):
    queue = make_int_queue(4)
    with start_script(queue, last_line) as process:
        assert [queue.dequeue(TIMEOUT_SECONDS) for _ in EXPECTED_ELEMENTS] == EXPECTED_ELEMENTS
        assert process.communicate(timeout=TIMEOUT_SECONDS)[1] == b""


@pytest.mark.parametrize("last_line", ["", "raise KeyError"])
def test_writer_warns_at_exit_about_undelivered_elements(last_line):
    queue = make_int_queue(4)
    with start_script(queue, last_line) as process:
        wait_until(lambda: len(queue) == 4)
        if not last_line:
            queue.close(cancel_pending_enqueues=True)
        assert b"of 300 elements acknowledged" in process.communicate(timeout=TIMEOUT_SECONDS)[1]


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("retains_writer", [False, True])
def test_writer_flushes_in_multiprocessing_child(retains_writer):
    queue = make_int_queue(4)
    arguments = tfq.share(queue), retains_writer
    process = multiprocessing.get_context("fork").Process(target=write_elements, args=arguments)
    process.start()
    assert [queue.dequeue(TIMEOUT_SECONDS) for _ in EXPECTED_ELEMENTS] == EXPECTED_ELEMENTS
    process.join()
    assert process.exitcode == 0
