"""Both ends of opening a local connection: the check of the peer's user, and the arena."""

import errno
import hashlib
import os
import socket
from contextlib import suppress

from tfqueues._transport import linux
from tfqueues._transport.channel import close_in_forked_children
from tfqueues.errors import PermissionDeniedError, ResourceExhaustedError, UnavailableError
from tfqueues.remote._kernels.arena import ARENA_BYTES, Arena

# Linux lowers this to its limit. Arrays that do not fit in the arena pass through the socket.
_SEND_BUFFER_BYTES = 1 << 20
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)


def make_named_address(name: str) -> str:
    """Return the abstract address of a name. Each user has a separate set of names."""
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"\0tfqueues-name-{os.geteuid()}-{digest}"


def make_unix_socket() -> socket.socket:
    return close_in_forked_children(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))


def connect_unix_socket(address: str) -> tuple[socket.socket, Arena | None]:
    """Return a socket, and the arena that it has offered to the owner. The call never blocks."""
    peer = make_unix_socket()
    try:
        peer.setblocking(False)
        status = peer.connect_ex(address)
        if status == errno.EAGAIN:
            raise ResourceExhaustedError("The owner process has too many unaccepted connections.")
        if status:
            raise UnavailableError("The process that owns the resource has ended.")
        # Any process can bind a free address, and the client unpickles its replies.
        if not linux.is_same_user(peer):
            raise PermissionDeniedError("The resource belongs to another user's process.")
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        with suppress(OSError), linux.create_anonymous_file(ARENA_BYTES) as file:
            arena = Arena(file.fileno(), False)
            descriptor = file.fileno().to_bytes(4, "little")
            peer.sendmsg([b"a"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptor)], _NO_SIGNAL)
            return peer, arena
        with suppress(ConnectionError):  # The stream reports that the owner has just ended.
            peer.send(b"-", _NO_SIGNAL)
        return peer, None
    except BaseException:
        peer.close()
        raise


def receive_arena(peer: socket.socket) -> Arena | None:
    """Return the arena that the client offers, or None if there is none or it cannot be mapped."""
    with suppress(OSError):
        peer.setblocking(True)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        for _, _, data in peer.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)[1]:
            if data:
                with open(int.from_bytes(data, "little"), "rb", buffering=0) as file:
                    return Arena(file.fileno(), True)
    return None
