"""The fallback for TCP: a socket pair at each end, whose bytes travel in the actor's calls."""

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tfqueues._kernels.waiting.resource import Resource
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.statistics import Statistics, mark_cumulative, register_observable
from tfqueues._transport.channel import close_in_forked_children
from tfqueues.remote._client.connection import Connection
from tfqueues.remote._ray._futures import call_actor

MAX_CHUNK_BYTES = 4 << 20


def make_socket_pair() -> tuple[socket.socket, socket.socket]:
    first, second = map(close_in_forked_children, socket.socketpair())
    for peer in first, second:
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_CHUNK_BYTES)
    return first, second


@dataclass(frozen=True)
class TunnelStatistics(Statistics):
    """The counters of a connection that goes through Ray."""

    calls: int = field(metadata=mark_cumulative("throughput"))
    """The total number of Ray calls that have carried its data."""


class _Tunnel:
    """The client's end. `observe` reports it under `display_name`."""

    def __init__(self, actor: Any, connection: Connection, display_name: str) -> None:
        self._actor, self._connection = actor, connection
        self._store = Resource(display_name)
        self._read_count = self._write_count = 0

    def statistics(self) -> TunnelStatistics:
        call_count = self._read_count + self._write_count
        return TunnelStatistics(call_count, seconds=get_time() - self._store.created_at)

    def forward_requests(self, peer: socket.socket) -> None:
        data = b"-"
        with peer, suppress(Exception):  # `forward_replies` reports the cause.
            while data:
                data = b""
                with suppress(ConnectionError):
                    data = peer.recv(MAX_CHUNK_BYTES)
                call_actor(self._actor.write_tunnel, self._connection.identity, data)
                self._write_count += 1

    def forward_replies(self, peer: socket.socket) -> None:
        with peer:
            try:
                while data := call_actor(self._actor.read_tunnel, self._connection.identity):
                    self._read_count += 1
                    peer.sendall(data, socket.MSG_NOSIGNAL)
                peer.shutdown(socket.SHUT_RDWR)
            except Exception as error:
                self._connection.close(str(error))


def open_tunnel(actor: Any, connection: Connection, display_name: str) -> socket.socket:
    """Return the socket for `connection`. Two threads forward its bytes until it is closed."""
    call_actor(actor.open_tunnel, connection.identity)
    tunnel, (connection_end, tunnel_end) = (
        _Tunnel(actor, connection, display_name),
        make_socket_pair(),
    )
    register_observable(tunnel)
    for forward, peer in [
        (tunnel.forward_requests, close_in_forked_children(tunnel_end.dup())),
        (tunnel.forward_replies, tunnel_end),
    ]:
        threading.Thread(target=forward, args=[peer], name="handle-tunnel", daemon=True).start()
    return connection_end
