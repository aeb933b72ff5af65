"""`Channel`: messages over a private socket, with large arrays in reusable shared memory.

The two ends send alternately, so the memory of a message is free once its response has arrived.
"""

import array
import enum
import os
import pickle
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Final
from weakref import WeakSet

from tfqueues._specs.conversion import Array
from tfqueues._transport.pickling import Encoder, Pickled, decode
from tfqueues._transport.shared_memory import Extent, SharedSegment, map_segment, write_message

MAX_PACKET_BYTES = 16 << 10
# A segment that grew beyond this size for one message is not reused for the next.
MAX_REUSED_SEGMENT_BYTES = 256 << 20

# A slot identifies a segment of the sender. Slots from 1 on hold arrays that are filled in place.
_MESSAGE_SLOT, _SHARED_MESSAGE_SLOT = 0, -1
_MAX_SLOTS = 4
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(_MAX_SLOTS * array.array("i").itemsize)
# Plain numbers, because combining the enumeration's members takes a microsecond.
_CLOSE_ON_EXEC, _TRUNCATED = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)
_NO_SIGNAL, NONBLOCKING = int(socket.MSG_NOSIGNAL), int(socket.MSG_DONTWAIT)
# The first byte of a packet identifies its type. Any other packet is a pickle.
_EXTENT_PACKET, _WAKEUP_PACKET = b"p", b"n"


class Signal(enum.Enum):
    WAKEUP = enum.auto()


WAKEUP: Final = Signal.WAKEUP


class ConnectionClosedError(Exception):
    """The peer has closed the connection, or its process has exited."""


class SharedMessage:
    """A value that is written once for many processes, which map it copy-on-write."""

    def __init__(self, pickled: Pickled) -> None:
        self.extent = write_message(pickled, {}, _SHARED_MESSAGE_SLOT, self._allocate)

    def _allocate(self, nbytes: int) -> Array:
        self.segment = SharedSegment(nbytes)
        return self.segment.bytes


_process_local_sockets: WeakSet[socket.socket] = WeakSet()


def close_in_forked_children(peer: socket.socket) -> socket.socket:
    """Return `peer`. An inherited copy would hide this process's exit from the other end."""
    _process_local_sockets.add(peer)
    return peer


def _close_inherited_sockets() -> None:
    for peer in list(_process_local_sockets):
        peer.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)


def _get_descriptors(ancillary_data: list[Any]) -> Any:
    return array.array("i", ancillary_data[0][2] if ancillary_data else b"")


class Channel:
    """One thread uses a channel at a time, but any may call `send_wakeup` or `disconnect`."""

    def __init__(self, peer: socket.socket) -> None:
        self._received_packets: list[Any] = []
        self._receive_packet = partial(peer.recvmsg, MAX_PACKET_BYTES, _DESCRIPTOR_SPACE)
        self.socket = close_in_forked_children(peer)
        self.encoder = Encoder()
        self._segments: dict[int, SharedSegment] = {}
        self._unsent_segments: dict[int, SharedSegment] = {}
        self._peer_segments: dict[int, Array] = {}

    def get_memory(self, slot: int, nbytes: int) -> Array:
        """Return the segment of `slot`, with at least `nbytes`, which the peer reads in place."""
        segment = self._segments.get(slot)
        if segment is None or len(segment.bytes) < nbytes:
            segment = self._segments[slot] = self._unsent_segments[slot] = SharedSegment(nbytes)
        return segment.bytes

    def send(self, pickled: Pickled, zero_copy: bool = False, slot: int | None = None) -> None:
        """Send a message. Raise `ConnectionClosedError` if the peer is gone.

        Args:
            pickled: The message.
            zero_copy: Whether the receiver gets views of the arrays instead of copies. The views
                are valid until the receiver responds.
            slot: The slot of a segment that may already contain some of the arrays.
        """
        data, buffers = pickled
        if not buffers and len(data) <= MAX_PACKET_BYTES:
            try:
                self.socket.send(data, socket.MSG_NOSIGNAL)
            except OSError as error:
                raise ConnectionClosedError from error
            return
        resident_segments = {slot: self._segments[slot]} if slot else {}
        extent = write_message(
            pickled, resident_segments, _MESSAGE_SLOT, partial(self.get_memory, _MESSAGE_SLOT)
        )
        unsent = self._unsent_segments
        new_segments = {
            key: unsent.pop(key) for key in (_MESSAGE_SLOT, *resident_segments) if key in unsent
        }
        self._send_extent(extent, new_segments, zero_copy)
        if extent.end > MAX_REUSED_SEGMENT_BYTES:
            del self._segments[_MESSAGE_SLOT]

    def send_shared_message(self, message: SharedMessage, flags: int = 0) -> None:
        self._send_extent(message.extent, {_SHARED_MESSAGE_SLOT: message.segment}, True, flags)

    def _send_extent(
        self,
        extent: Extent,
        new_segments: dict[int, SharedSegment],
        zero_copy: bool,
        flags: int = 0,
    ) -> None:
        packet = _EXTENT_PACKET + pickle.dumps((*extent, list(new_segments), zero_copy))
        self.send_packet(packet, [segment.descriptor for segment in new_segments.values()], flags)

    def send_packet(self, packet: bytes, descriptors: Sequence[int] = (), flags: int = 0) -> None:
        """Send a packet and file descriptors. With `MSG_DONTWAIT`, may raise `BlockingIOError`."""
        ancillary_data = []
        if descriptors:
            ancillary_data = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        try:
            self.socket.sendmsg([packet], ancillary_data, _NO_SIGNAL | flags)
        except BlockingIOError:
            raise
        except OSError as error:
            raise ConnectionClosedError from error

    def send_wakeup(self) -> bool:
        """Make the peer receive `WAKEUP`, at any time. Return False if the peer is gone."""
        try:
            self.socket.send(_WAKEUP_PACKET, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True

    def receive(self, flags: int = 0) -> Pickled | Signal:
        """Return the next message. Raise `BlockingIOError` on timeout, or with `MSG_DONTWAIT`."""
        packets = self._received_packets
        try:
            # No bytecode runs before the list owns the descriptors, so Ctrl-C cannot leak them.
            packets += map(self._receive_packet, (flags | _CLOSE_ON_EXEC,))
        except BlockingIOError:
            raise
        except OSError as error:
            raise ConnectionClosedError from error
        packet, ancillary_data, message_flags, _ = packets[-1]
        try:
            if packet.startswith(pickle.PROTO):
                return packet, []
            if packet == _WAKEUP_PACKET:
                return WAKEUP
            if not packet or message_flags & _TRUNCATED:
                raise ConnectionClosedError("too many open files" if packet else "")
            return self._read_packet(packet, _get_descriptors(ancillary_data))
        finally:
            self._close_received_descriptors()

    def _read_packet(self, packet: bytes, descriptors: Any) -> Pickled | Signal:
        """Return the message of a packet that is not a pickle. The caller closes `descriptors`."""
        return self._read_extent(descriptors, *decode(packet[1:]))

    def _close_received_descriptors(self) -> None:
        while self._received_packets:
            if ancillary_data := self._received_packets.pop()[1]:
                list(map(os.close, _get_descriptors(ancillary_data)))

    def _read_extent(
        self,
        descriptors: Any,
        slot: int,
        start: int,
        end: int,
        new_slots: list[int],
        zero_copy: bool,
    ) -> Pickled:
        peer_segments = self._peer_segments
        for new_slot, descriptor in zip(new_slots, descriptors, strict=True):
            peer_segments[new_slot] = map_segment(
                descriptor, private=new_slot == _SHARED_MESSAGE_SLOT
            )
        data, extents = pickle.loads(peer_segments[slot].data[start:end])
        views = [peer_segments[home_slot][first:last] for home_slot, first, last in extents]
        if slot == _SHARED_MESSAGE_SLOT or end > MAX_REUSED_SEGMENT_BYTES:
            del peer_segments[slot]
        return data, [(view if zero_copy else view.copy()).data for view in views]

    def disconnect(self) -> None:
        """Make `receive` raise `ConnectionClosedError`, here and at the peer."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
        self._segments, self._unsent_segments, self._peer_segments = {}, {}, {}

    def __del__(self) -> None:
        if hasattr(self, "socket"):  # Ctrl-C may have interrupted `__init__`.
            self._close_received_descriptors()
            self.socket.close()
