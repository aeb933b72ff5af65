"""The Ray actor that owns resources. Ray may start the actor's calls in any order."""

import asyncio
import inspect
import os
import socket
from collections import defaultdict
from contextlib import suppress
from typing import Any

from tfqueues._transport.exceptions import SerializedException, serialize_exception
from tfqueues._utils.cached_property import cached_property
from tfqueues.async_ import Batcher
from tfqueues.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError
from tfqueues.remote._protocol import ResourceMetadata
from tfqueues.remote._ray._cluster import (
    ActorAddress,
    Payload,
    decode_payload,
    get_connected_ray,
    get_node_id,
)
from tfqueues.remote._ray._tunnel import MAX_CHUNK_BYTES, make_socket_pair
from tfqueues.remote._server.connection import ServerConnection, find_stream
from tfqueues.remote._server.listener import start_listener
from tfqueues.remote._server.registry import register_resource
from tfqueues.remote._tcp_sockets import TcpAddress, TcpListener

# The `identity` of a client's `Connection`.
ConnectionIdentity = tuple[str, int]
_DISCONNECTION_POLL_SECONDS = 0.25


class OwnerActor:
    """Owns one resource, or one shard of it, and serves it to clients on any node."""

    def __init__(self, shard_count: int) -> None:
        self._shard_count = shard_count
        self._resources: list[Any] = []
        self._is_named = False
        self._holder_events: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._held_handles: dict[str, list[Any]] = {}
        self._tunnels: dict[ConnectionIdentity, socket.socket] = {}

    async def create_resource(
        self, declaration: Payload, shared_name: str | None
    ) -> ResourceMetadata | SerializedException:
        """Create a resource. A repeated `shared_name` is only validated against the first."""
        try:
            factory, args, kwargs, shard_count = decode_payload(declaration)
            if shared_name is not None and _accepts_shared_name(factory):
                kwargs["shared_name"] = shared_name
            is_repeated = bool(shared_name and self._resources)
            if shard_count != self._shard_count or (is_repeated and "shared_name" not in kwargs):
                raise AlreadyExistsError(
                    f"shared_name={shared_name!r} already exists on Ray, with "
                    f"{self._shard_count} shards. Use find_on_ray to get its handle."
                )
            resource = factory(*args, **kwargs)
            metadata = register_resource(resource)
            if shard_count > 1 and metadata.queue is None and metadata.sample_schema is None:
                raise InvalidArgumentError(
                    f"Only a queue or a SampleStore can have shards, got shards={shard_count} "
                    f"for {metadata.display_name}."
                )
            if is_repeated:
                return register_resource(self._resources[0])
            self._resources.append(resource)
            self._is_named = shared_name is not None
            if isinstance(resource, Batcher):
                resource.__enter__()
            return metadata
        except Exception as error:
            return serialize_exception(error)

    async def get_address(self) -> ActorAddress:
        display_name = self._resources[0]._store.display_name
        return ActorAddress(
            display_name, self._is_named, get_node_id(), start_listener(), self._tcp_address
        )

    @cached_property
    def _tcp_address(self) -> TcpAddress | str:
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
            return "the cluster uses TLS"
        host = get_connected_ray().util.get_node_ip_address()
        try:
            return TcpListener(host, lambda peer: ServerConnection().start(peer)).address
        except OSError as error:
            return f"the actor cannot listen on {host}: {error}"

    async def is_empty(self) -> bool:
        return not self._resources

    async def describe_resource(self) -> tuple[ResourceMetadata, int] | SerializedException:
        """Return the metadata and the shard count of the resource."""
        if not self._resources:
            return serialize_exception(NotFoundError("The resource is still being created."))
        return register_resource(self._resources[0]), self._shard_count

    async def get_counted_handle(self, handles: list[Any]) -> list[Any]:
        """Return a handle of this actor that keeps it alive, or else `handles`.

        Ray does not count the handles that it finds by name. The actor cannot keep a counted one
        for itself, since it would then never exit, so it passes on that of a current holder.
        """
        return next(iter(self._held_handles.values()), handles)

    async def hold_handle(self, holder_id: str, handles: list[Any]) -> None:
        """Keep `handles` until `release_handle`. The holder's process owns the pending result."""
        self._held_handles[holder_id] = handles
        await self._holder_events[holder_id].wait()
        del self._held_handles[holder_id], self._holder_events[holder_id]

    async def release_handle(self, holder_id: str, references: list[Any]) -> None:
        """End `hold_handle`: at once, or when its result in `references` fails."""
        with suppress(Exception, asyncio.CancelledError):
            for reference in references:
                await reference
                return
        self._holder_events[holder_id].set()

    async def open_tunnel(self, identity: ConnectionIdentity) -> None:
        connection_end, tunnel_end = make_socket_pair()
        tunnel_end.setblocking(False)
        with connection_end:
            ServerConnection().start(connection_end)
        self._tunnels[identity] = tunnel_end

    async def write_tunnel(self, identity: ConnectionIdentity, data: bytes) -> None:
        """Pass `data` to the connection. Empty `data` is the end of the input."""
        with suppress(KeyError, OSError):
            if data:
                await asyncio.get_running_loop().sock_sendall(self._tunnels[identity], data)
            else:
                self._tunnels[identity].shutdown(socket.SHUT_WR)

    async def read_tunnel(self, identity: ConnectionIdentity) -> bytes:
        """Return the connection's next output, which is empty at its end."""
        with suppress(KeyError, OSError):
            loop = asyncio.get_running_loop()
            if data := await loop.sock_recv(self._tunnels[identity], MAX_CHUNK_BYTES):
                return data
        self._tunnels.pop(identity, None)
        return b""

    async def wait_for_disconnection(self, identity: ConnectionIdentity) -> None:
        """Return after the connection has ended. The client process owns the pending result."""
        while find_stream(*identity) is not None:
            await asyncio.sleep(_DISCONNECTION_POLL_SECONDS)
        self._tunnels.pop(identity, None)

    async def monitor_client(self, identity: ConnectionIdentity, references: list[Any]) -> None:
        """Close the connection if its client dies, because Ray then fails the results that it owns.

        The reference is wrapped in a list, so that Ray does not resolve it before the call.
        """
        with suppress(Exception, asyncio.CancelledError):
            await references[0]
        if (stream := find_stream(*identity)) is not None:
            stream.close("the client has died")


def _accepts_shared_name(factory: Any) -> bool:
    return any(
        parameter.name == "shared_name" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(factory).parameters.values()
    )
