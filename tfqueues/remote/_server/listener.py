"""The local sockets on which this process accepts clients: its own, and one for each name."""

import errno
import os
import socket
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from tfqueues._transport import linux
from tfqueues._transport.channel import close_in_forked_children
from tfqueues._utils.forks import ProcessLock
from tfqueues.errors import AlreadyExistsError
from tfqueues.remote._protocol import ResourceMetadata
from tfqueues.remote._server.connection import ServerConnection, expire_sessions
from tfqueues.remote._server.registry import find_named_resource, register_name, register_resource
from tfqueues.remote._unix_sockets import make_named_address, make_unix_socket
from tfqueues.resources import QueueBase

_ACCEPT_RETRY_SECONDS = 0.05
_EXPIRY_INTERVAL_SECONDS = 5.0
# Descriptors, threads or memory are temporarily exhausted.
_EXHAUSTION_ERRORS = OSError, RuntimeError, MemoryError

# The address of each name's listener. That of the process's own listener has the key None.
_addresses: dict[str | None, str] = {}
_lock = ProcessLock()
os.register_at_fork(after_in_child=_addresses.clear)


def start_listener() -> str:
    """Start this process's own listener unless it is running, and return its address."""
    with _lock.current:
        if None not in _addresses:
            _listen(None, linux.make_socket_address())
        return _addresses[None]


def publish_name(resource: Any, name: str) -> ResourceMetadata:
    """Accept clients of `resource` under `name`. A resource that has ended gives it up."""
    register_resource(resource)
    with _lock.current:
        previous = find_named_resource(name)
        if not (previous is None or previous is resource or _has_ended(previous)):
            raise _make_name_error(name, previous._store.display_name)
        if name not in _addresses:
            _listen(name, make_named_address(name))
        return register_name(resource, name)


def _has_ended(resource: Any) -> bool:
    return bool(resource._store.closed) and not (isinstance(resource, QueueBase) and len(resource))


def _make_name_error(name: str | None, holder: str) -> AlreadyExistsError:
    return AlreadyExistsError(f"name={name!r} is already in use by {holder}.")


def _listen(name: str | None, address: str) -> None:
    with ExitStack() as stack:
        listener = stack.enter_context(make_unix_socket())
        listener.settimeout(_EXPIRY_INTERVAL_SECONDS)
        try:
            listener.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise _make_name_error(name, "another process") from None
            raise
        listener.listen(socket.SOMAXCONN)
        threading.Thread(
            target=_accept_connections, args=[listener], name="share", daemon=True
        ).start()
        _addresses[name] = address
        stack.pop_all()


def _accept_connections(listener: socket.socket) -> None:
    with _lock.current:
        pass  # `publish_name` has now registered its resource.
    while True:
        try:
            with close_in_forked_children(listener.accept()[0]) as peer:
                if linux.is_same_user(peer):
                    _start_connection(peer)
        except TimeoutError:
            expire_sessions()
        except _EXHAUSTION_ERRORS:
            time.sleep(_ACCEPT_RETRY_SECONDS)


def _start_connection(peer: socket.socket) -> None:
    """Retry until the connection has started. Meanwhile, the client enforces its deadlines."""
    while True:
        with suppress(*_EXHAUSTION_ERRORS):
            return ServerConnection().start(peer, is_local=True)
        time.sleep(_ACCEPT_RETRY_SECONDS)
