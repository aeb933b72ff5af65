"""The messages between a client process and the owner process of a resource, for any transport.

Every message has a kind and a call ID. A call starts with `CALL`, and ends with one of `RESULT`,
`ERROR` and `CANCELLED`. After `WAITING`, the client waits for `WAKE` and then sends `ATTEMPT`. The
owner commits only in response to a message, so a waiting client holds only a position in a wait
queue. The owner can undo a removal until the client has sent `RELEASE`.
"""

from dataclasses import dataclass
from typing import Any

from tfqueues._specs.element import ElementSpec
from tfqueues._specs.methods import MethodSpec
from tfqueues._specs.padding import Padding
from tfqueues._transport.pickling import Encoder, decode
from tfqueues.resources.samples._schema import SampleSchema

# The kinds of the client's messages, with their values. The frame format uses the lower numbers.
HELLO = 16  # (client ID, a number that increases with each connection, process ID).
CALL = 17  # (token, method name, args, kwargs).
ATTEMPT = 18
CANCEL = 19
RELEASE = 20  # The caller has received a held result. The call ID 0 stands for all of them.
RESTORE = 21  # The caller will never receive the result.

# The kinds of the owner's messages.
WELCOME = 32  # Whether the owner has mapped the arena.
WAKE = 33
WAITING = 34  # (the maximum seconds until the next attempt, the number of rows enqueued so far).
RESULT = 35  # The return value.
RESOURCE = 36  # The `ResourceMetadata` of the returned resource, or None for the called one.
ERROR = 37  # A `SerializedException`.
CANCELLED = 38
# The owner is exiting: (the tokens of its closed and empty queues, the IDs of the held results).
EXITING = 39

# The state of a client's call is the kind of the last reply, or one of these.
PENDING = 48  # The owner has not replied to the last `CALL` or `ATTEMPT`.
LOST = 49  # The connection was closed before the final reply.

# A flag of `CALL`: the method copies its arguments, so they may be views of the arena.
ZERO_COPY = 1
# A flag of `CALL`: the owner makes the attempts itself, and sends no `WAITING`.
UNATTENDED = 2
# A flag of `CALL` for a dequeue: the result is the value and the serial number of each element.
WITH_SERIALS = 4
# A flag of `CALL`: it was cancelled while it was being sent, so its arrays may have changed.
ABANDONED = 16
# A flag of `CALL`: the socket refers to the caller's arrays, which can change after a timeout or a
# cancellation. So the owner replies `WAITING` once it has read them, and commits on an `ATTEMPT`.
SPLICED = 32
# A flag of `CANCEL`: a call that has not started makes its first attempt nevertheless.
AFTER_ATTEMPT = 1
# A flag of a final reply: the owner keeps a lease, a reservation or a block of the arena for it,
# until `RELEASE` or `RESTORE`.
HELD = 8

# The owner rejects a client's further calls while it has this many, or their arguments this size.
MAX_CALLS = 65_536
MAX_WAITING_BYTES = 1 << 30

# Method names that the server implements. `PING` and `DESCRIBE` need no token.
# Returns None, after the client's earlier messages have taken effect.
PING = "<ping>"
# Returns the `ResourceMetadata` of the resource with a name, or None.
DESCRIBE = "<describe>"
# Waits for capacity, and returns the shapes. The reservation is the call's held result.
RESERVE = "reserve"
# Takes the call ID of a reservation and the components, and enqueues the element.
PUBLISH = "<publish>"
# Takes the count and the columns of a writer's `PackedElements`, and enqueues them.
ENQUEUE_PACKED = "<packed>"
# Takes dequeued elements and their serial numbers, and returns them to the queue.
REQUEUE = "<requeue>"
# Returns the number of elements that can be dequeued, and whether the queue is closed.
COUNT_AVAILABLE = "<available>"


@dataclass(frozen=True)
class ResourceInterface:
    """The name and the method table of a resource class, in a hashable form."""

    class_name: str
    method_specs: tuple[tuple[str, MethodSpec], ...]


@dataclass(frozen=True)
class QueueMetadata:
    """The spec and limits of a queue, with which a client validates and packs elements."""

    spec: ElementSpec
    padding: Padding
    capacity: int | None
    memory_limit: int | None

    def __reduce__(self) -> Any:
        # The structure may be a named tuple class that the standard pickler cannot import.
        return _decode_queue_metadata, (Encoder().encode(vars(self))[0],)


def _decode_queue_metadata(pickled: bytes) -> QueueMetadata:
    return QueueMetadata(**decode(pickled))


@dataclass(frozen=True, kw_only=True)
class ResourceMetadata:
    """Everything that a handle stores about its resource."""

    token: str
    """The key of the resource in the registry of its owner process."""
    display_name: str
    interface: ResourceInterface
    holds_objects: bool
    is_batcher: bool
    queue: QueueMetadata | None
    sample_schema: SampleSchema | None = None
