"""Authentication, cut and partitioned connections, and clients that break the protocol."""

import shutil
import socket
import subprocess
import sys
import textwrap
import weakref
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from fuzzing.frame_properties import HEADER, INLINE_BUFFER, SHARED_BUFFER, encode_messages
from support.callers import ThreadCaller
from support.queues import drain_queue, make_int_queue
from support.tcp_faults import REPLIES, REQUESTS, connect_as_client, get_tcp_address, share_over_tcp
from support.waiting import TIMEOUT_SECONDS, count_waiters, wait_until

import tfqueues as tfq
from tfqueues.errors import DeadlineExceededError, UnauthenticatedError, UnavailableError
from tfqueues.remote import _tcp_sockets
from tfqueues.remote._client.connection import Connection
from tfqueues.remote._kernels.multiplexer import RemoteCall
from tfqueues.remote._protocol import CALL, CANCEL, HELLO, RELEASE
from tfqueues.remote._tcp_sockets import NONCE_BYTES, TcpAddress, connect_tcp_socket

WIDTH = 1600


def make_row_queue(count, width=WIDTH):
    queue = tfq.FIFOQueue(None, "int64", [(width,)])
    queue.enqueue_many(np.repeat(np.arange(count)[:, None], width, 1))
    return queue


def list_offsets(size):
    """Return every offset near the frame boundaries of a message, and some in its array."""
    return [*range(30), *range(30, size - 140, 3000), *range(size - 140, size)]


def read_until_closed(peer):
    peer.settimeout(TIMEOUT_SECONDS)
    data = b""
    with peer, suppress(ConnectionResetError):
        while chunk := peer.recv(1 << 16):
            data += chunk
    return data


def test_reply_cut_at_any_byte_leaves_elements_in_order():
    queue = make_row_queue(3)
    handle = share_over_tcp(queue)
    for offset in list_offsets(len(encode_messages(np.arange(WIDTH)))):
        handle.size()
        handle._endpoint.inject_fault(REPLIES, offset)
        with pytest.raises(UnavailableError) as raised:
            handle.dequeue()
        assert (len(handle), raised.value.may_have_completed) == (3, False)
    assert handle.dequeue_many(3)[:, -1].tolist() == [0, 1, 2]


def test_request_cut_at_any_byte_stores_nothing():
    queue, element = make_row_queue(0), np.arange(WIDTH)
    handle = share_over_tcp(queue)
    request = handle._token, "enqueue", (element, None), {}
    for offset in list_offsets(len(encode_messages(request))):
        handle.size()
        handle._endpoint.inject_fault(REQUESTS, offset)
        with pytest.raises(UnavailableError):
            handle.enqueue(element)
        assert len(handle) == 0


@pytest.mark.parametrize(("direction", "offset"), [(REQUESTS, 30), (REPLIES, 1), (REPLIES, 5000)])
def test_partition_ends_call_on_time_and_loses_nothing(direction, offset):
    queue = make_row_queue(2)
    handle = share_over_tcp(queue)
    blocked = ThreadCaller().block(handle, "dequeue_many", 3)
    handle._endpoint.inject_fault(direction, offset, is_partition=True)
    with pytest.raises(DeadlineExceededError, match="owner process to respond"):
        handle.dequeue(timeout=0)
    handle._endpoint.end_partition()
    with pytest.raises(UnavailableError):
        blocked.result()
    assert (len(handle), count_waiters(queue)) == (2, 0)
    assert handle.dequeue_many(2)[:, -1].tolist() == [0, 1]


def test_element_overwritten_after_cancellation_during_send_is_not_stored():
    queue, element, padding = tfq.FIFOQueue(1, "uint8"), np.ones(4 << 20, np.uint8), np.ones(WIDTH)
    connection, (sender, receiver) = Connection(None, lambda: None), socket.socketpair()
    request = tfq.share(queue)._token, "enqueue", (element, None), {}
    with receiver, RemoteCall(connection, request, 0, False, None) as call:
        # The stream frees `padding` during a flush, in which it cannot withdraw the request.
        connection.stream.send(RELEASE, 0, padding)
        weakref.finalize(padding, call.cancel, 0)
        del padding
        call.send()
        connection.stream.attach(sender.detach())
        element[:], data = 2, b""
        while not data.endswith(HEADER.pack(CANCEL, 0, 0, call.call_id, 0)):
            connection.stream.flush()
            data += receiver.recv(1 << 20)
    with connect_tcp_socket(get_tcp_address()) as peer:
        peer.setblocking(True)
        peer.sendall(data[: -HEADER.size])  # `CANCEL` is still in transit.
        peer.shutdown(socket.SHUT_WR)
        read_until_closed(peer)
    assert len(queue) == 0


def test_kernel_detects_partition_in_network_namespace():
    isolate = ["unshare", "-rn"]
    if (
        not (shutil.which("ip") and shutil.which("unshare"))
        or subprocess.run([*isolate, "true"]).returncode
    ):
        pytest.skip("needs a network namespace")
    code = """
        import subprocess, time
        from support.callers import ThreadCaller
        from support.queues import make_int_queue
        from support.tcp_faults import share_over_tcp
        from support.waiting import count_waiters, wait_until
        from tfqueues.remote import _tcp_sockets

        _tcp_sockets._PROBE_COUNT = _tcp_sockets._PROBE_INTERVAL_SECONDS = 1
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        handle = share_over_tcp(queue := make_int_queue(None, 1))
        pending = ThreadCaller().block(handle, "dequeue_many", 2)
        time.sleep(0.25)  # A delayed acknowledgement would suspend the probes.
        subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
        wait_until(lambda: not count_waiters(queue))
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        print(type(pending.future.exception(20)).__name__, handle.dequeue())
    """
    command = [*isolate, sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=60, cwd=Path(__file__).parents[1]
    )
    assert result.stdout == "UnavailableError 1\n", result.stderr


def test_client_that_stops_reading_holds_bounded_bytes():
    queue = make_row_queue(100, 1 << 16)
    request = tfq.share(queue)._token, "dequeue", (), {}
    with connect_as_client() as peer:
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        peer.sendall(encode_messages(*[request] * 100))
        wait_until(lambda: len(queue) <= 84)  # The owner buffers 8 MiB of replies.
        assert share_over_tcp(queue).size() > 60
    # Only the replies that the socket had accepted are lost.
    wait_until(lambda: len(queue) > 84)
    values = [element[0] for element in drain_queue(queue)]
    assert values == sorted(values)


def test_owner_resumes_reading_after_large_replies():
    handle = share_over_tcp(make_row_queue(40, 1 << 17))
    assert [handle.dequeue_many(10, TIMEOUT_SECONDS)[0, 0] for _ in range(4)] == [0, 10, 20, 30]


@pytest.mark.parametrize(
    "frame",
    [
        HEADER.pack(CALL, 0, 0, 1, 1 << 30),
        HEADER.pack(CALL, 0, 0, 1, -1),
        HEADER.pack(INLINE_BUFFER, 0, 0, 0, 1 << 50),
        HEADER.pack(SHARED_BUFFER, 0, 0, 0, 64),
        HEADER.pack(999, 0, 0, 1, 0),
    ],
    ids=["oversized body", "negative size", "oversized buffer", "no arena", "unknown kind"],
)
def test_invalid_frame_closes_only_its_connection(frame):
    queue = make_int_queue(None)
    handle, peer = share_over_tcp(queue), connect_as_client()
    peer.sendall(encode_messages((handle._token, "dequeue", (), {})))
    wait_until(lambda: count_waiters(queue))
    peer.sendall(frame)
    read_until_closed(peer)
    wait_until(lambda: not count_waiters(queue))
    handle.enqueue(1)
    assert handle.dequeue() == 1


def test_listener_is_bound_only_to_its_host():
    address, connections = get_tcp_address(), psutil.Process().net_connections("tcp")
    listeners = [connection.laddr for connection in connections if connection.status == "LISTEN"]
    assert [host for host, port in listeners if port == address.port] == ["127.0.0.1"]


def test_client_with_wrong_secret_is_disconnected_before_any_request():
    address, queue = get_tcp_address(), make_int_queue(None)
    with pytest.raises(ConnectionError):
        connect_tcp_socket(replace(address, secret=b"wrong"))
    peer = socket.create_connection((address.host, address.port))
    request = tfq.share(queue)._token, "enqueue", (1,), {}
    peer.sendall(encode_messages(("id", 0, 0), kind=HELLO) + encode_messages(request))
    assert (len(read_until_closed(peer)) <= NONCE_BYTES, len(queue)) == (True, 0)
    assert repr(address.secret) not in repr(address)


def test_owner_with_wrong_secret_is_rejected():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = TcpAddress(*listener.getsockname(), b"secret")
        pending = ThreadCaller().start(_tcp_sockets, "connect_tcp_socket", address)
        with listener.accept()[0] as peer:
            peer.sendall(bytes(NONCE_BYTES))
            peer.sendall(peer.recv(64, socket.MSG_WAITALL)[NONCE_BYTES:])  # The client's own proof.
            with pytest.raises(UnauthenticatedError):
                pending.result()


def test_unauthenticated_peers_are_limited_in_number_and_time(monkeypatch):
    monkeypatch.setattr(_tcp_sockets, "MAX_HANDSHAKES", 4)
    address = get_tcp_address()
    with ExitStack() as stack:
        peers = [
            stack.enter_context(socket.create_connection((address.host, address.port)))
            for _ in range(6)
        ]
        read_until_closed(peers[0])
        assert share_over_tcp(make_int_queue(None, 1)).dequeue() == 1
    monkeypatch.setattr(_tcp_sockets, "HANDSHAKE_TIMEOUT_SECONDS", 0.01)
    assert len(read_until_closed(socket.create_connection((address.host, address.port)))) == 32
