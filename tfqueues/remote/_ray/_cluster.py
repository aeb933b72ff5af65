"""Access to the connected Ray cluster, and the payload format of values in Ray's calls."""

from typing import Any, NamedTuple

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._transport.pickling import Pickled, decode
from tfqueues._utils.imports import import_extra
from tfqueues.errors import FailedPreconditionError
from tfqueues.remote._tcp_sockets import TcpAddress

# Ray transfers plain bytes fastest, and transfers arrays without a copy.
Payload = bytes | tuple[bytes, list[Array]]


class ActorAddress(NamedTuple):
    """How to reach an actor.

    Attributes:
        display_name: The name of the actor's first resource.
        is_named: Whether the actor has a `shared_name`.
        node_id: The node that the actor runs on.
        socket_address: The address of the actor's Unix socket on that node.
        tcp_address: The address for other nodes, or the reason why the actor has none.
    """

    display_name: str
    is_named: bool
    node_id: str
    socket_address: str
    tcp_address: TcpAddress | str


def get_connected_ray() -> Any:
    """Return the `ray` module, or raise `FailedPreconditionError` if it is not connected.

    Ray would otherwise start a single-machine cluster, which would hide the mistake.
    """
    ray = import_extra("ray", "ray")
    if not ray.is_initialized():
        raise FailedPreconditionError("This process is not connected to Ray: call ray.init().")
    return ray


def get_node_id() -> str:
    return str(get_connected_ray().get_runtime_context().get_node_id())


def encode_payload(pickled: Pickled) -> Payload:
    """Return `pickled` in the form that Ray transfers most efficiently."""
    data, buffers = pickled
    return (data, [np.frombuffer(buffer, np.uint8) for buffer in buffers]) if buffers else data


def decode_payload(payload: Payload, zero_copy: bool = False) -> Any:
    """Unpickle `payload`. With `zero_copy`, large arrays are read-only views of Ray's store."""
    if isinstance(payload, bytes):
        return decode(payload)
    data, buffers = payload
    return decode(data, buffers if zero_copy else [buffer.copy() for buffer in buffers])
