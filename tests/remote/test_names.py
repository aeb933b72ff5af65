"""Sharing a resource under a name, and connecting to it."""

import gc
import os
import pickle
import secrets
import socket

import pytest
from support.callers import ThreadCaller
from support.owners import run_child_process, run_owner_process
from support.queues import make_int_queue
from support.waiting import TIMEOUT_SECONDS

import tfqueues as tfq
from tfqueues.errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnavailableError,
)
from tfqueues.remote._unix_sockets import make_named_address

NOBODY_USER_ID = 65534


@pytest.fixture
def name():
    return f"test/é/{secrets.token_hex(100)}"


def test_connect_waits_for_owner_and_reconnects_after_restart(name):
    def share_queue(*elements):
        return lambda: tfq.share(make_int_queue(None, *elements), name)

    with pytest.raises(DeadlineExceededError, match="No process of this user has shared"):
        tfq.connect(name, timeout=0.01)
    connecting = ThreadCaller().start(tfq, "connect", name)
    with run_owner_process(share_queue(1)):
        handle = connecting.result()
        assert handle.dequeue() == 1
        pending = ThreadCaller().block(handle, "dequeue")
    for call in pending.result, handle.size:
        with pytest.raises(UnavailableError):
            call()
    # The second restart happens while the connection is idle.
    for value in 2, 3:
        with run_owner_process(share_queue(value)):
            assert pickle.loads(pickle.dumps(handle)).dequeue() == value
    with (
        run_owner_process(lambda: tfq.share(tfq.FIFOQueue(1, "string"), name)),
        pytest.raises(UnavailableError, match="different resource"),
    ):
        handle.enqueue(4)


def test_name_keeps_its_resource_until_that_is_closed_and_replaced(name):
    tfq.share(make_int_queue(None, 1), name=name)
    gc.collect()
    with tfq.connect(name, 0) as handle:
        assert handle.size() == 1
        with pytest.raises(AlreadyExistsError, match="in use by Queue 'fifo_queue'"):
            tfq.share(tfq.Latest(), name)
    with pytest.raises(AlreadyExistsError):
        tfq.share(tfq.Latest(), name)
    assert list(handle) == [1]
    with tfq.async_.Batcher(lambda batch: batch + 1, 1) as batcher:
        assert tfq.share(batcher, name).call(1) == tfq.share(batcher, name).call(1) == 2
        assert tfq.connect(name).call(2) == 3


def test_name_of_another_process_is_rejected(name):
    with (
        run_owner_process(lambda: tfq.share(tfq.Latest(), name)),
        pytest.raises(AlreadyExistsError, match="another process"),
    ):
        tfq.share(tfq.Latest(), name)


def test_invalid_arguments_are_rejected(name):
    with pytest.raises(TypeError, match="name must be a string"):
        tfq.connect(b"model")
    with pytest.raises(InvalidArgumentError, match="must not be empty"):
        tfq.share(tfq.Latest(), "")
    with pytest.raises(InvalidArgumentError, match="timeout"):
        tfq.connect(name, -1)
    with pytest.raises(TypeError, match="Only the owner process"):
        tfq.share(tfq.share(tfq.Latest()), name)
    with pytest.raises(TypeError, match="Only a tfqueues resource"):
        tfq.share([], name)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_other_user_can_neither_connect_nor_pose_as_owner(name):
    def connect_as_other_user():
        os.setuid(NOBODY_USER_ID)
        with pytest.raises(DeadlineExceededError):
            tfq.connect(name, 0)
        with pytest.raises(PermissionDeniedError):
            handle.size()

    def pose_as_owner():
        address = make_named_address(f"{name}-free")
        os.setuid(NOBODY_USER_ID)
        listeners.append(listener := socket.socket(socket.AF_UNIX))
        listener.bind(address)
        listener.listen()
        return True

    handle, listeners = tfq.share(make_int_queue(1), name), []
    with run_child_process(connect_as_other_user) as process:
        process.join(TIMEOUT_SECONDS)
        assert process.exitcode == 0
    with run_owner_process(pose_as_owner), pytest.raises(PermissionDeniedError):
        tfq.connect(f"{name}-free", TIMEOUT_SECONDS)
