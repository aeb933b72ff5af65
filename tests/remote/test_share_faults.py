"""Shared resources with killed, stopped or interrupted processes, and with other users."""

import itertools
import mmap
import os
import pickle
import random
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from support.callers import ThreadCaller
from support.owners import run_child_process
from support.queues import make_int_queue
from support.scripts import run_script
from support.waiting import TIMEOUT_SECONDS, count_waiters, wait_until

import tfqueues as tfq
from tfqueues.errors import PermissionDeniedError, UnavailableError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
WIDTH = 3000
KILL_COUNT = 60
NOBODY_USER_ID = 65534


def produce_elements(handle, producer_id, enqueue_method, acknowledged):
    with handle.writer() as writer:
        for index in itertools.count():
            element = producer_id, index, np.full(WIDTH, producer_id + index, np.int32)
            if enqueue_method == "enqueue":
                handle.enqueue(element)
            elif enqueue_method == "reserve":
                with handle.reserve() as slot:
                    slot[...] = element
            else:
                writer.enqueue(element)
                if index % 5:
                    continue
                writer.flush()
            acknowledged[producer_id] = index + 1


def test_killed_processes_cause_no_partial_duplicate_or_lost_elements():
    # A fork copies the page tables, which earlier tests have made large in this process.
    code = """
        from remote.test_share_faults import check_killed_feed_workers, check_killed_producers

        check_killed_feed_workers()
        check_killed_producers()
    """
    result = run_script(code, cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stderr


def check_killed_producers():
    queue = tfq.FIFOQueue(8, ["int64", "int64", "int32"], [(), (), (WIDTH,)])
    handle, rng, counts = tfq.share(queue), random.Random(0), [0] * (KILL_COUNT + 1)
    acknowledged = np.frombuffer(mmap.mmap(-1, 8 * len(counts)), np.int64)

    def consume_elements():
        for producer_id, index, values in queue:
            assert (index, values.min(), values.max()) == (
                counts[producer_id],
                producer_id + index,
                producer_id + index,
            )
            counts[producer_id] += 1

    consumer = ThreadCaller().start(consume_elements, "__call__")
    with run_child_process(produce_elements, handle, KILL_COUNT, "enqueue", acknowledged):
        for producer_id in range(KILL_COUNT):
            enqueue_method = ["enqueue", "reserve", "writer"][producer_id % 3]
            with run_child_process(
                produce_elements, handle, producer_id, enqueue_method, acknowledged
            ):
                wait_until(lambda: acknowledged[producer_id] or consumer.done())  # noqa: B023
                time.sleep(rng.random() / 500)  # Randomizes the time of the kill.
        previous_count = acknowledged[KILL_COUNT]
        wait_until(lambda: acknowledged[KILL_COUNT] > previous_count)
    wait_until(lambda: queue.statistics().producers_waiting == queue.statistics().nbytes == 0)
    queue.close(timeout=TIMEOUT_SECONDS)
    consumer.result()
    assert (np.array(counts) >= acknowledged).all()


def check_killed_feed_workers():
    def make_element(index):
        return os.getpid(), np.full(WIDTH, index)

    rng = random.Random(0)
    for _ in range(20):
        queue = tfq.FIFOQueue(64, ["int64", "int32"], [(), (WIDTH,)])
        kill_index = rng.randrange(300)
        with (  # noqa: PT012
            tfq.feed(queue, range(10**9), make_element, 2, processes="fork"),
            pytest.raises(tfq.errors.ProducerError, match="SIGKILL"),
        ):
            for index, (pid, values) in enumerate(queue):
                assert values.min() == values.max() == index
                if index == kill_index:
                    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_killed_or_stopped_consumer_dequeues_nothing(signal_number):
    queue = make_int_queue(4)
    with run_child_process(tfq.share(queue).dequeue) as consumer:
        wait_until(lambda: count_waiters(queue) == 1)
        os.kill(consumer.pid, signal_number)
        os.waitid(os.P_PID, consumer.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        second_consumer = ThreadCaller().start(queue, "dequeue")
        queue.enqueue(7)
        assert second_consumer.result() == 7


@contextmanager
def start_owner_process(code=""):
    """Yield a subprocess that runs `code`, and a handle of the queue that it owns."""
    script = textwrap.dedent("""
        import os, pickle, sys, time, tfqueues as tfq
        handle = tfq.share(tfq.FIFOQueue(1, "int64", [()]))
        {}
        pickle.dump(handle, sys.stdout.buffer)
        sys.stdout.flush()
        sys.stdin.read()
    """).format(code)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as owner:
        yield owner, pickle.load(owner.stdout)


def list_sockets(pid):
    return [line for line in Path("/proc/net/unix").read_text().splitlines() if f"s-{pid}-" in line]


def test_killed_owner_makes_calls_unavailable_and_leaves_no_socket():
    # A forked child outlives the owner, and must not keep the owner's sockets open.
    with start_owner_process("os.fork() or os._exit(len(sys.stdin.read()))") as (owner, handle):
        writer = handle.writer()
        writer.enqueue_many(np.arange(3))
        wait_until(lambda: count_waiters(handle) == 1)
        blocked_enqueue = ThreadCaller().block(handle, "enqueue", 1)
        assert list_sockets(owner.pid)
        owner.kill()
        for call in blocked_enqueue.result, writer.flush, handle.size, handle.dequeue:
            with pytest.raises(UnavailableError):
                call()
        wait_until(lambda: not list_sockets(owner.pid))


def test_ctrl_c_interrupts_blocked_call_without_losing_elements():
    def send_interrupt():
        wait_until(lambda: count_waiters(handle) == 1)
        os.kill(os.getpid(), signal.SIGINT)

    with start_owner_process() as (_, handle):
        ThreadCaller().start(send_interrupt, "__call__")
        with pytest.raises(KeyboardInterrupt):
            handle.dequeue()
        handle.enqueue(5)
        assert handle.dequeue(0) == 5


def test_owner_opens_only_unix_sockets():
    with start_owner_process() as (owner, handle):
        handle.size()
        link_targets = [os.readlink(path) for path in Path(f"/proc/{owner.pid}/fd").iterdir()]
        inodes = {link[8:-1] for link in link_targets if link.startswith("socket:")}
        unix_inodes = {line.split()[6] for line in Path("/proc/net/unix").read_text().splitlines()}
    assert inodes
    assert inodes <= unix_inodes


@needs_root
def test_other_user_is_rejected_by_client_and_server():
    def connect_as_other_user():
        os.setuid(NOBODY_USER_ID)
        with pytest.raises(PermissionDeniedError):
            handle.enqueue(1)
        # The server must also reject a client that skips the user check.
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as peer,
            suppress(ConnectionError),
        ):
            peer.connect(handle._endpoint.address)
            peer.send(pickle.dumps((handle._token, "enqueue", (1,), {})))
            assert peer.recv(100) == b""

    queue = make_int_queue(4)
    handle = tfq.share(queue)
    with run_child_process(connect_as_other_user) as process:
        process.join(TIMEOUT_SECONDS)
        assert (process.exitcode, len(queue)) == (0, 0)


def test_small_dev_shm_does_not_limit_element_size():
    mount_small_shm = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"',
    ]
    if not shutil.which("unshare") or subprocess.run([*mount_small_shm, "sh", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    code = """
        import numpy as np, tfqueues as tfq
        queue = tfq.FIFOQueue(None, "uint8", [(80 << 20,)])
        make_element = lambda n: np.full(80 << 20, n, np.uint8)
        tfq.share(queue).enqueue(make_element(1))
        with tfq.feed(queue, [2], make_element, processes=True):
            print([int(values[-1]) for values in tfq.share(queue)])
    """
    command = [*mount_small_shm, "sh", sys.executable, "-c", textwrap.dedent(code)]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout == "[1, 2]\n"
