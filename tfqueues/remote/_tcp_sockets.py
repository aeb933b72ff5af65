"""Both ends of opening a TCP connection, in which each proves that it knows a shared secret.

The owner sends a nonce. The client replies with its own nonce and an HMAC of both, and the owner
with another HMAC. Until then, each side reads only these fixed-size messages.
"""

import hmac
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from tfqueues._transport.channel import close_in_forked_children
from tfqueues.errors import UnauthenticatedError

NONCE_BYTES = 32
_PROOF_BYTES = 32
CONNECT_TIMEOUT_SECONDS = 2.0
# An unauthenticated peer is disconnected after this time, or when this many newer ones exist.
HANDSHAKE_TIMEOUT_SECONDS = 3.0
MAX_HANDSHAKES = 128
# An idle connection is lost after this many unanswered probes. `TCP_USER_TIMEOUT` would also end
# the connection to a process that is only suspended.
_PROBE_COUNT = 10
_PROBE_INTERVAL_SECONDS = 2
# The kernel queues only this much beyond the data in flight, which limits a small call's delay.
_MAX_UNSENT_BYTES = 1 << 20
# From linux/tcp.h. A Python that was built with old headers, as conda's is, lacks the name.
_TCP_NOTSENT_LOWAT = 25
_ACCEPT_RETRY_SECONDS = 0.05


@dataclass(frozen=True)
class TcpAddress:
    host: str
    port: int
    secret: bytes = field(repr=False)


def _make_proof(secret: bytes, role: bytes, owner_nonce: bytes, client_nonce: bytes) -> bytes:
    return hmac.digest(secret, role + owner_nonce + client_nonce, "sha256")


def _make_socket(host: str) -> socket.socket:
    """Return a socket whose options its accepted connections inherit."""
    peer = close_in_forked_children(
        socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    )
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in [
        (socket.TCP_NODELAY, 1),
        (_TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES),
        (socket.TCP_KEEPIDLE, _PROBE_INTERVAL_SECONDS),
        (socket.TCP_KEEPINTVL, _PROBE_INTERVAL_SECONDS),
        (socket.TCP_KEEPCNT, _PROBE_COUNT),
    ]:
        peer.setsockopt(socket.IPPROTO_TCP, option, value)
    return peer


class HandshakeTimeoutError(TimeoutError):
    """The address accepted the connection, but its process did not respond."""


def _receive_exactly(peer: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        peer.settimeout(max(deadline - time.monotonic(), 0.001))
        try:
            chunk = peer.recv(size - len(data))
        except TimeoutError:
            raise HandshakeTimeoutError("the handshake timed out") from None
        if not chunk:
            raise ConnectionResetError("the peer closed the connection during the handshake")
        data += chunk
    return data


def connect_tcp_socket(address: TcpAddress) -> socket.socket:
    """Return an authenticated socket. Raise `OSError` or `UnauthenticatedError` on failure."""
    peer = _make_socket(address.host)
    try:
        peer.settimeout(CONNECT_TIMEOUT_SECONDS)
        peer.connect((address.host, address.port))
        deadline = time.monotonic() + HANDSHAKE_TIMEOUT_SECONDS
        nonces = _receive_exactly(peer, NONCE_BYTES, deadline), secrets.token_bytes(NONCE_BYTES)
        peer.sendall(
            nonces[1] + _make_proof(address.secret, b"client", *nonces), socket.MSG_NOSIGNAL
        )
        proof = _receive_exactly(peer, _PROOF_BYTES, deadline)
        if not hmac.compare_digest(proof, _make_proof(address.secret, b"owner", *nonces)):
            raise UnauthenticatedError("the peer does not know the secret")
        return peer
    except BaseException:
        peer.close()
        raise


@dataclass
class _Handshake:
    nonce: bytes
    deadline: float
    received: bytes = b""


class TcpListener:
    """Listens on a free port of `host`, and passes each authenticated socket to `serve`."""

    def __init__(self, host: str, serve: Callable[[socket.socket], None]) -> None:
        self._serve = serve
        self._socket = _make_socket(host)
        self._socket.setblocking(False)
        self._socket.bind((host, 0))
        self._socket.listen(socket.SOMAXCONN)
        self.address = TcpAddress(host, self._socket.getsockname()[1], secrets.token_bytes(32))
        self._selector = selectors.PollSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._handshakes: dict[socket.socket, _Handshake] = {}  # Oldest first.
        threading.Thread(target=self._run, name="share-tcp", daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                self._handle_events()
            except (OSError, RuntimeError, MemoryError):  # Descriptors or threads ran out.
                time.sleep(_ACCEPT_RETRY_SECONDS)

    def _handle_events(self) -> None:
        while self._handshakes:
            peer, oldest = next(iter(self._handshakes.items()))
            if oldest.deadline > time.monotonic() and len(self._handshakes) <= MAX_HANDSHAKES:
                break
            self._end_handshake(peer).close()
        timeout = oldest.deadline - time.monotonic() if self._handshakes else None
        ready = {key.fileobj for key, _ in self._selector.select(timeout)}
        for peer in [peer for peer in self._handshakes if peer in ready]:
            self._continue_handshake(peer)
        if self._socket in ready:
            peer = close_in_forked_children(self._socket.accept()[0])
            peer.setblocking(False)
            nonce = secrets.token_bytes(NONCE_BYTES)
            self._selector.register(peer, selectors.EVENT_READ)
            self._handshakes[peer] = _Handshake(nonce, time.monotonic() + HANDSHAKE_TIMEOUT_SECONDS)
            with suppress(OSError):
                peer.send(nonce, socket.MSG_NOSIGNAL)

    def _continue_handshake(self, peer: socket.socket) -> None:
        handshake, size, chunk = self._handshakes[peer], NONCE_BYTES + _PROOF_BYTES, b""
        with suppress(OSError):
            chunk = peer.recv(size - len(handshake.received))
        handshake.received += chunk
        if chunk and len(handshake.received) < size:
            return
        nonces = handshake.nonce, handshake.received[:NONCE_BYTES]
        expected_proof = _make_proof(self.address.secret, b"client", *nonces)
        with self._end_handshake(peer), suppress(ConnectionError):
            if hmac.compare_digest(handshake.received[NONCE_BYTES:], expected_proof):
                peer.send(_make_proof(self.address.secret, b"owner", *nonces), socket.MSG_NOSIGNAL)
                self._serve(peer)

    def _end_handshake(self, peer: socket.socket) -> socket.socket:
        self._selector.unregister(peer)
        del self._handshakes[peer]
        return peer
