"""`RayEndpoint`: connects to an actor by its local socket, by TCP, or else through Ray's calls."""

import math
import os
import secrets
import socket
import threading
import weakref
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues.errors import OpError, PermissionDeniedError, UnavailableError
from tfqueues.remote._client.call_runner import make_ping
from tfqueues.remote._client.connection import Connection, Endpoint
from tfqueues.remote._protocol import PENDING, RESULT
from tfqueues.remote._ray._cluster import ActorAddress, get_node_id
from tfqueues.remote._ray._futures import call_actor, start_remote_call
from tfqueues.remote._ray._tunnel import open_tunnel
from tfqueues.remote._tcp_sockets import HandshakeTimeoutError, TcpAddress, connect_tcp_socket

# After a connection attempt has timed out, this process avoids the address for this long.
_RETRY_INTERVAL_SECONDS = 60.0
_retry_times: dict[TcpAddress, float] = {}


class RayEndpoint(Endpoint):
    """An `OwnerActor`, which the endpoint keeps alive."""

    def __init__(self, actor: Any, address: ActorAddress) -> None:
        super().__init__()
        self.actor, self.address = actor, address

    def open_connection(self, connection: Connection) -> None:
        if get_node_id() == self.address.node_id:
            # The actor may run in another container, or as another user.
            with suppress(UnavailableError, PermissionDeniedError):
                return connection.open_unix_socket(self.address.socket_address)
        threading.Thread(
            target=_open_remote_connection,
            args=(connection, self.actor, self.address),
            name="handle-connect",
            daemon=True,
        ).start()

    def __reduce__(self) -> Any:
        return get_ray_endpoint, (self.actor, self.address)


_endpoints_by_address: weakref.WeakValueDictionary[str, RayEndpoint] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_endpoints_by_address.clear)


def get_ray_endpoint(actor: Any, address: ActorAddress) -> RayEndpoint:
    new_endpoint = RayEndpoint(actor, address)
    endpoint = _endpoints_by_address.setdefault(address.socket_address, new_endpoint)
    if endpoint is new_endpoint and address.is_named:
        holder_id = secrets.token_hex(8)
        actor.release_handle.remote(holder_id, [actor.hold_handle.remote(holder_id, [actor])])
        weakref.finalize(endpoint, _release_handle, actor, holder_id, os.getpid()).atexit = False
    return endpoint


def _release_handle(actor: Any, holder_id: str, process_id: int) -> None:
    with suppress(Exception):  # The actor may be in a cluster that this process has left.
        if os.getpid() == process_id:
            start_remote_call(actor.release_handle, holder_id, [])


def _open_remote_connection(connection: Connection, actor: Any, address: ActorAddress) -> None:
    try:
        peer = _connect_directly(actor, address)
        if isinstance(peer, str):
            peer = open_tunnel(actor, connection, f"{address.display_name} through Ray, as {peer}")
        connection.stream.attach(peer.detach())
        with make_ping(connection) as ping:
            while ping.state == PENDING:
                ping.wait(math.inf)
        if ping.state == RESULT:
            _monitor_connection(connection, actor)
    except Exception as error:
        connection.close(str(error))


def _connect_directly(actor: Any, address: ActorAddress) -> socket.socket | str:
    """Return a TCP socket, or the reason why there is none."""
    tcp_address = address.tcp_address
    if isinstance(tcp_address, str):
        return tcp_address
    reason = f"{tcp_address.host} port {tcp_address.port} is unreachable"
    if get_time() < _retry_times.get(tcp_address, 0):
        return reason
    try:
        with suppress(HandshakeTimeoutError):
            return connect_tcp_socket(tcp_address)
        call_actor(actor.is_empty)  # The actor may have been busy or suspended.
        return connect_tcp_socket(tcp_address)
    except (OSError, OpError) as error:
        if isinstance(error, TimeoutError):
            _retry_times[tcp_address] = get_time() + _RETRY_INTERVAL_SECONDS
        return f"{reason}: {error}"


def _monitor_connection(connection: Connection, actor: Any) -> None:
    """Make each end close the connection when Ray finds that the other end has died."""
    reference = start_remote_call(actor.wait_for_disconnection, connection.identity)
    start_remote_call(actor.monitor_client, connection.identity, [reference])
    reference.future().add_done_callback(partial(_close_if_failed, weakref.ref(connection)))


def _close_if_failed(reference: "weakref.ref[Connection]", future: Future[None]) -> None:
    if (error := future.exception()) and (connection := reference()):
        connection.close(str(error))
