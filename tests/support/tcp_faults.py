"""Handles that reach this process by TCP on loopback, through a proxy that injects faults."""

import functools
import math
import os
import socket
import threading
from contextlib import suppress

from fuzzing.frame_properties import encode_messages

import tfqueues as tfq
from tfqueues.remote._client.connection import Endpoint
from tfqueues.remote._client.factory import make_handle
from tfqueues.remote._protocol import HELLO
from tfqueues.remote._server.connection import ServerConnection
from tfqueues.remote._tcp_sockets import TcpListener, connect_tcp_socket

REQUESTS, REPLIES = "requests", "replies"


@functools.cache
def get_tcp_address():
    """Return the address of a listener in this process, like that of a Ray actor."""
    return TcpListener("127.0.0.1", lambda peer: ServerConnection().start(peer)).address


def connect_as_client():
    """Return an authenticated socket, on which a test sends any frames."""
    peer = connect_tcp_socket(get_tcp_address())
    peer.setblocking(True)
    peer.sendall(encode_messages((os.urandom(8).hex(), 0, os.getpid()), kind=HELLO))
    return peer


class FaultyEndpoint(Endpoint):
    """Forwards the bytes of each connection, until the fault that `inject_fault` schedules."""

    def __init__(self):
        super().__init__()
        self._proxy = None
        self._owner_sockets = []

    def open_connection(self, connection):
        client_end, proxy_end = socket.socketpair()
        self._owner_sockets.append(owner := connect_tcp_socket(get_tcp_address()))
        self._proxy = _Proxy(proxy_end, owner)
        connection.stream.attach(client_end.detach())

    def inject_fault(self, direction, byte_count, is_partition=False):
        """Cut the current connection after `byte_count` more bytes in `direction`.

        In a partition, the owner sees nothing, and the client sees nothing until `end_partition`.
        """
        self.get_connection()
        self._proxy.is_partition = is_partition
        self._proxy.remaining_bytes[direction] = byte_count

    def end_partition(self):
        """Disconnect the client, as its partition timeout would."""
        if self._connection is not None:
            self._connection.close("the connection timed out")

    def disconnect_owner(self):
        """End the partitioned connections, whose keepalive probes the proxy's sockets answer."""
        for peer in self._owner_sockets:
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)


class _Proxy:
    def __init__(self, client, owner):
        self.is_partition = self._has_failed = False
        self.remaining_bytes = {REQUESTS: math.inf, REPLIES: math.inf}
        owner.setblocking(True)
        threading.Thread(target=self._run, args=(client, owner), daemon=True).start()

    def _run(self, client, owner):
        with client, owner, suppress(OSError):
            replies = threading.Thread(target=self._forward, args=(REPLIES, owner, client))
            replies.daemon = True
            replies.start()
            self._forward(REQUESTS, client, owner)
            replies.join()

    def _forward(self, direction, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                size = 0 if self._has_failed else min(len(data), self.remaining_bytes[direction])
                self.remaining_bytes[direction] -= size
                # A failure is final, or a later `inject_fault` would resume the stream after a gap.
                if size < len(data) or self.remaining_bytes[direction] <= 0:
                    self._has_failed = True
                target.sendall(data[:size], socket.MSG_NOSIGNAL)
                if self._has_failed and not self.is_partition:
                    break
        if self.is_partition and self._has_failed and direction == REQUESTS:
            return  # The owner learns of the loss only when the client reconnects.
        for peer in source, target:
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)


def share_over_tcp(resource):
    """Return a handle of `resource` whose `_endpoint` is a new `FaultyEndpoint`."""
    handle = make_handle(FaultyEndpoint(), tfq.share(resource)._metadata)
    handle._retained_resource = resource
    return handle
