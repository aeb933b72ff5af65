"""The thread that serves one client process, and the results that outlive a lost connection."""

import functools
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from tfqueues._concurrency.threads import (
    SHORT_GRACE_SECONDS,
    WorkerThread,
    join_threads_blocking,
)
from tfqueues._kernels.storage.gather import object_validator
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._transport.channel import close_in_forked_children
from tfqueues._transport.pickling import Encoder
from tfqueues._utils.exit_hooks import register_finalizer
from tfqueues._utils.forks import ProcessLock
from tfqueues.remote._kernels.stream import Stream
from tfqueues.remote._protocol import EXITING, HELLO, WELCOME
from tfqueues.remote._server._kernels.inbox import Inbox
from tfqueues.remote._server.registry import list_drained_tokens
from tfqueues.remote._unix_sockets import receive_arena

# How long the held results of a lost connection wait for their client to reconnect.
_RETENTION_SECONDS = 60.0
_LOCAL_RETENTION_SECONDS = 1.0
# How long an exiting owner waits for a client to read its last replies, and its polling interval.
_EXIT_FLUSH_SECONDS = SHORT_GRACE_SECONDS / 2
_EXIT_FLUSH_INTERVAL_SECONDS = 0.001


class _Session:
    """What the owner keeps of one connection until its client replaces it, or it expires."""

    def __init__(self, number: int, stream: Stream) -> None:
        self.number = number
        self.stream: Stream | None = stream
        self.restorers: dict[int, Callable[[], object]] = {}
        self.expires_at = math.inf
        self.has_ended = threading.Event()

    def end(self, retention_seconds: float) -> None:
        self.stream = None
        self.expires_at = get_time() + retention_seconds if self.restorers else 0
        self.has_ended.set()
        expire_sessions()


_sessions_by_client: dict[str, _Session] = {}
_exiting_pids: set[int] = set()  # Keyed by process, because a forked child inherits the set.
_lock = ProcessLock()
os.register_at_fork(after_in_child=_sessions_by_client.clear)


def expire_sessions() -> None:
    with _lock.current:
        now = get_time()
        expired = [key for key, value in _sessions_by_client.items() if value.expires_at < now]
        sessions = [_sessions_by_client.pop(key) for key in expired]
    del sessions  # The finalizers of their results run outside the lock.


def find_stream(client_id: str, number: int) -> Stream | None:
    """Return the stream of a client's connection, unless that has ended."""
    session = _sessions_by_client.get(client_id)
    return session.stream if session is not None and session.number == number else None


def _replace_session(client_id: str, session: _Session) -> None:
    """End the client's earlier connection, and take over its held results."""
    with _lock.current:
        previous = _sessions_by_client.get(client_id)
        if previous is not None and previous.number >= session.number:
            raise ConnectionAbortedError("The client has already replaced this connection.")
        _sessions_by_client[client_id] = session
    if previous is not None:
        if (stream := previous.stream) is not None:
            stream.close("the client has reconnected")
        previous.has_ended.wait()
        session.restorers = previous.restorers


class ServerConnection:
    """The owner's end of one connection."""

    def __init__(self) -> None:
        self.stream = Stream()
        self._is_serving = self._is_stopping = False

    def start(self, peer: socket.socket, is_local: bool = False) -> None:
        """Take ownership of `peer`, which has been authenticated, and serve it on a new thread."""

        def serve() -> None:
            with owned_peer:
                self.stream.parser.arena = receive_arena(owned_peer) if is_local else None
                self.stream.attach(owned_peer.detach())
            self._serve(_LOCAL_RETENTION_SECONDS if is_local else _RETENTION_SECONDS)

        owned_peer = close_in_forked_children(socket.socket(fileno=peer.fileno()))
        try:
            _register_exit_hook(os.getpid())
            _ConnectionThread(serve, self._stop, "share-connection").start()
        except BaseException:
            owned_peer.detach()
            raise
        peer.detach()

    def close(self) -> None:
        self.stream.close("the owner process has closed the connection")

    def _stop(self) -> None:
        """Make the connection's thread send `EXITING` between two calls, and end."""
        _exiting_pids.add(os.getpid())
        self._is_stopping = True
        if self._is_serving:
            self.stream.interrupt()
        else:
            self.close()

    def _send_exit_message(self, session: _Session) -> None:
        if tokens := list_drained_tokens():
            self.stream.send(EXITING, 0, (tokens, list(session.restorers)))

    def _flush_and_close(self) -> None:
        stream, deadline = self.stream, get_time() + _EXIT_FLUSH_SECONDS
        stream.flush()
        while stream.is_blocked and stream.close_reason is None and get_time() < deadline:
            time.sleep(_EXIT_FLUSH_INTERVAL_SECONDS)
            stream.flush()
        self.close()

    def _serve(self, retention_seconds: float) -> None:
        stream = self.stream
        object_validator.set(Encoder().encode)
        # After a `MemoryError` here, not even an error reply can be sent.
        with suppress(ConnectionAbortedError, MemoryError), ExitStack() as stack:
            stack.callback(self.close)
            inbox = Inbox(stream)
            if (hello := inbox.wait_for_message()) is None or hello.kind != HELLO:
                return
            client_id, number, process_id = hello.decode(False)
            session = _Session(number, stream)
            stack.callback(session.end, retention_seconds)
            _replace_session(client_id, session)
            inbox.start(process_id, session.restorers)
            stack.callback(inbox.close)
            stack.callback(self.close)
            stream.arena = stream.parser.arena
            stream.send(WELCOME, 0, stream.arena is not None)
            if os.getpid() in _exiting_pids:  # The client has reconnected during the exit.
                self._send_exit_message(session)
            self._is_serving = True
            while inbox.handle_messages():
                if self._is_stopping and stream.close_reason is None:
                    self._send_exit_message(session)
                    self._flush_and_close()


class _ConnectionThread(WorkerThread):
    """The thread of a `ServerConnection`."""


@functools.cache
def _register_exit_hook(process_id: int) -> None:
    """Stop the connections in a `multiprocessing` child too, where `atexit` does not stop them."""
    register_finalizer(_lock, _stop_connections).atexit = False


def _stop_connections(has_failed: bool) -> None:
    threads = [thread for thread in threading.enumerate() if isinstance(thread, _ConnectionThread)]
    for thread in threads:
        thread.stop()
    join_threads_blocking(threads, SHORT_GRACE_SECONDS)
