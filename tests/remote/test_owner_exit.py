"""What a consumer sees after the owner process of a closed queue has freed it or has exited."""

import os
import pickle
import subprocess
import sys
from contextlib import contextmanager

import anyio
import numpy as np
import pytest
from support.owners import FORK, run_child_process
from support.queues import make_int_queue
from support.waiting import TIMEOUT_SECONDS, wait_until

import tfqueues as tfq
from tfqueues.errors import OutOfRangeError, UnavailableError
from tfqueues.remote._protocol import PENDING

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")


@contextmanager
def run_owner(make_queue, name=None):
    """Yield a handle, and a function that makes the owner return from its target and exit."""

    def share_queue():
        owner_end.send(tfq.share(queue := make_queue(), name))
        owner_end.recv()
        del queue

    def end_owner():
        consumer_end.send(None)
        process.join(TIMEOUT_SECONDS)
        assert process.exitcode == 0

    owner_end, consumer_end = FORK.Pipe()
    with owner_end, consumer_end, run_child_process(share_queue) as process:
        yield consumer_end.recv(), end_owner


def make_closed_queue():
    (queue := make_int_queue(2, 1, 2)).close()
    return queue


def test_consumer_ends_normally_after_owner_has_exited():
    async def collect_elements():
        return [element async for element in tfq.async_.wrap(handle)]

    with run_owner(make_closed_queue) as (handle, end_owner):
        assert handle.dequeue_many(2).tolist() == [1, 2]
        end_owner()
    assert list(iter(handle)) == list(handle.batches(2)) == anyio.run(collect_elements) == []
    with pytest.raises(OutOfRangeError, match="closed and empty"):
        handle.dequeue()
    with pytest.raises(UnavailableError):
        handle.enqueue(3)


def test_interpreter_exit_delivers_last_result_and_normal_end():
    script = """
import pickle, sys, time, numpy, tfqueues
queue = tfqueues.FIFOQueue(1, "uint8", [(2 << 20,)])
queue.enqueue(numpy.ones(2 << 20, "uint8"))
queue.close()
from tfqueues._concurrency import threads
from tfqueues.remote._server import connection
connection._EXIT_FLUSH_SECONDS = threads.SHORT_GRACE_SECONDS = 20
pickle.dump(tfqueues.share(queue), sys.stdout.buffer)
sys.stdout.flush()
while len(queue):
    time.sleep(0.001)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        handle = pickle.load(owner.stdout)
        assert np.all(handle.dequeue() == 1)
    assert list(iter(handle)) == []


@pytest.mark.parametrize("cause", ["open", "failed", "stored", "requeued", "undelivered"])
def test_consumer_gets_error_if_owner_exits_with_elements_or_without_close(cause):
    with run_owner(lambda: make_int_queue(2, 1, 2)) as (handle, end_owner):
        if cause == "failed":
            handle.fail(ValueError())
        elif cause != "open":
            handle.close()
        element = handle.dequeue()
        with handle._make_call("size" if cause == "stored" else "dequeue", (), {}) as call:
            wait_until(lambda: call.wait(TIMEOUT_SECONDS) and call.state != PENDING)
            end_owner()
            call.close(cause != "undelivered")
    if cause == "requeued":
        handle._requeue([element], [None])
    with pytest.raises(UnavailableError):
        handle.dequeue()


def test_normal_end_of_named_queue_does_not_apply_to_next_owner():
    name = f"exit-{os.getpid()}"
    with run_owner(make_closed_queue, name) as (handle, end_owner):
        handle.dequeue_many(2)
        end_owner()
    assert list(iter(handle)) == []
    with run_owner(make_closed_queue, name) as (_, end_owner):
        assert handle.dequeue() == 1
        end_owner()
    with pytest.raises(UnavailableError):
        handle.dequeue()


def test_freed_queue_ends_normally_until_an_element_is_lost():
    queue = make_closed_queue()
    handle = pickle.loads(pickle.dumps(tfq.share(queue)))
    element = handle.dequeue()
    handle.dequeue()
    del queue
    assert list(iter(handle)) == []
    handle._requeue([element], [None])
    with pytest.raises(UnavailableError, match="is gone"):
        handle.dequeue()
