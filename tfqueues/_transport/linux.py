"""Linux sockets and shared memory, neither of which has a file system entry."""

import ctypes
import fcntl
import mmap
import os
import secrets
import signal
import socket
import struct
import sys
from io import FileIO

from tfqueues.errors import UnimplementedError

if sys.platform != "linux":
    raise UnimplementedError("Worker processes and shared resources need Linux.")

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_libc = ctypes.CDLL(None, use_errno=True)
# conda's Pythons are built without `os.memfd_create`.
_memfd_create = _libc.memfd_create
_MFD_FLAGS = 3  # MFD_CLOEXEC | MFD_ALLOW_SEALING
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MADV_POPULATE_WRITE = 23


def make_socket_address() -> str:
    """Return an abstract address. It has no permissions, so both ends must call `is_same_user`."""
    return f"\0tfqueues-{os.getpid()}-{secrets.token_hex(8)}"


def make_packet_socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def is_same_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def set_receive_timeout(peer: socket.socket, seconds: float) -> None:
    """Make a receive raise `BlockingIOError` after `seconds` (below 1), without a `poll` call."""
    peer.settimeout(None)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, int(seconds * 1e6)))


def create_anonymous_file(size: int, name: str = "tfqueues") -> FileIO:
    """Return shared memory outside /dev/shm, whose exhaustion would cause a bus error."""
    # No bytecode runs between the two calls, so Ctrl-C cannot leak the descriptor.
    try:
        [file] = map(FileIO, map(_memfd_create, [name.encode()], [_MFD_FLAGS]))
    except ValueError:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno())) from None
    os.ftruncate(file.fileno(), size)
    return file


class SharedMapping:
    """A writable mapping of a whole file. Unlike `mmap.mmap`, it keeps no file descriptor."""

    address = -1
    flags = mmap.MAP_SHARED
    _unmap = _libc.munmap  # The module's globals may be gone when the interpreter exits.

    def __init__(self, descriptor: int) -> None:
        self.size = os.fstat(descriptor).st_size
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        self.address = _libc.mmap(None, self.size, protection, self.flags, descriptor, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def populate_pages(self, nbytes: int) -> None:
        """Fault in the first `nbytes` at once. Before Linux 5.14, this has no effect."""
        _libc.madvise(self.address, nbytes, _MADV_POPULATE_WRITE)

    def __del__(self) -> None:
        if self.address != -1:
            self._unmap(self.address, self.size)


def kill_on_parent_exit(parent_socket: socket.socket) -> None:
    """Make the kernel send SIGKILL to this process when the peer of `parent_socket` closes.

    A monitoring thread could not do this while another thread holds the GIL.
    """
    fcntl.fcntl(parent_socket, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent_socket, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent_socket, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
