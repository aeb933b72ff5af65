"""The two ends of the connection between the consumer and a batch worker.

Unlike a plain `Channel`, several messages are in flight in each direction.
"""

import os
import pickle
import socket
import weakref
from collections import deque
from typing import Any

import numpy as np

from tfqueues._transport.channel import (
    MAX_PACKET_BYTES,
    NONBLOCKING,
    WAKEUP,
    Channel,
    SharedMessage,
    Signal,
)
from tfqueues._transport.pickling import Pickled
from tfqueues.runners._batches.segments import BatchSegment, SegmentPool, view_extents
from tfqueues.runners._batches.task import Response

# The packets that carry a new segment, and the extent of a response that exceeds a packet.
_SEGMENT_PACKET, _RESPONSE_PACKET = b"s", b"r"
_SOCKET_BUFFER_BYTES = 1 << 20


class WorkerChannel(Channel):
    """The worker's end. Its calls block."""

    def __init__(self, peer: socket.socket, free_segments: list[BatchSegment]) -> None:
        super().__init__(peer)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self.pool = SegmentPool(self._share_segment, free_segments)

    def _share_segment(self, segment_id: int, descriptor: int) -> None:
        self.send_packet(_SEGMENT_PACKET + pickle.dumps(segment_id), [descriptor])

    def send_response(self, response: Response) -> None:
        packet = pickle.dumps(response, 5)
        if len(packet) > MAX_PACKET_BYTES:
            extents = self.pool.write_arrays([np.frombuffer(packet, np.uint8)])
            packet = _RESPONSE_PACKET + pickle.dumps(extents)
        self.send_packet(packet)


class ConsumerChannel(Channel):
    """The consumer's end. Its calls never block, so the two ends cannot deadlock.

    Attributes:
        segments: The worker's segments by ID.
        unsent_messages: The messages for which the socket had no capacity.
    """

    def __init__(self, peer: socket.socket) -> None:
        super().__init__(peer)
        self.segments: dict[int, BatchSegment] = {}
        self.unsent_messages: deque[Pickled] = deque()
        _consumer_channels.add(self)

    def post_message(self, message: Pickled) -> None:
        """Send `message`, or keep it for `flush_messages`."""
        self.unsent_messages.append(message)
        self.flush_messages()

    def flush_messages(self) -> None:
        try:
            while self.unsent_messages:
                data, buffers = message = self.unsent_messages[0]
                if buffers or len(data) > MAX_PACKET_BYTES:
                    self.send_shared_message(SharedMessage(message), NONBLOCKING)
                else:
                    self.send_packet(data, (), NONBLOCKING)
                self.unsent_messages.popleft()
        except BlockingIOError:
            pass

    def receive_response(self) -> Response | None:
        """Return the next response, or None if none has arrived."""
        try:
            while (message := self.receive(NONBLOCKING)) is WAKEUP:
                pass
        except BlockingIOError:
            return None
        response: Response = pickle.loads(message[0])
        return response

    def _read_packet(self, packet: bytes, descriptors: Any) -> Pickled | Signal:
        contents = pickle.loads(packet[1:])
        if packet.startswith(_SEGMENT_PACKET):
            self.segments[contents] = BatchSegment(descriptors[0], contents)
            return WAKEUP
        return view_extents(contents, self.segments)[0].tobytes(), []

    def close(self) -> None:
        super().close()
        self.segments = {}


_consumer_channels: weakref.WeakSet[ConsumerChannel] = weakref.WeakSet()


def _close_inherited_channels() -> None:
    """Unmap the idle segments, whose memory a long-lived child would otherwise retain."""
    for channel in list(_consumer_channels):
        channel.close()


os.register_at_fork(after_in_child=_close_inherited_channels)
