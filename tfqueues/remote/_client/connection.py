"""A process's one connection to an owner, and the endpoint that opens it again after a loss."""

import errno
import itertools
import os
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakMethod, WeakValueDictionary

from tfqueues._kernels.waiting.primitives import call_with_lock
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._utils.forks import ForkGuard, ProcessLock
from tfqueues.errors import OpError, ResourceExhaustedError
from tfqueues.remote._kernels.multiplexer import Multiplexer
from tfqueues.remote._protocol import HELLO, RELEASE
from tfqueues.remote._unix_sockets import connect_unix_socket

_EXHAUSTION_ERRORS = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS
# No number is reused, since the owner may have seen a connection whose opening was interrupted.
_connection_numbers = itertools.count()


class Connection(Multiplexer):
    """Carries all calls of this process to one owner. Calls can start before it has a socket."""

    def __init__(self, previous: "Connection | None", reconnect: Callable[[], Any]) -> None:
        super().__init__()
        self._fork_guard = ForkGuard("The connection")
        self._reconnect = reconnect
        # The stream's `progress_count` and time at the last `measure_reply_delay`, and its result.
        self._delay_sample = -1, 0.0, 0.0
        # The client's ID, and the number of this connection.
        self.identity: tuple[str, int] = secrets.token_hex(16), next(_connection_numbers)
        undelivered_ids = []
        if previous is not None and not previous._fork_guard.is_inherited:
            self.identity = previous.identity[0], self.identity[1]
            previous.close("the connection was closed")
            previous.successor = self
            self.exit_message = previous.exit_message
            undelivered_ids = sorted(previous.undelivered_ids.copy(), reverse=True)
        self.stream.send(HELLO, 0, (*self.identity, os.getpid()))
        for call_id in undelivered_ids:
            self.restore(call_id)

    def open_unix_socket(self, address: str) -> None:
        peer, self.stream.parser.arena = connect_unix_socket(address)
        self.stream.attach(peer.detach())

    def measure_reply_delay(self, max_step_seconds: float) -> float:
        """Return the seconds without progress since a reply was first found to be pending.

        Each caller that awaits a reply calls this. The time since the previous call counts for at
        most `max_step_seconds`, since this process may have been paused.
        """
        previous_count, sampled_at, seconds = self._delay_sample
        count, now = self.stream.progress_count, get_time()
        seconds = (
            seconds + min(now - sampled_at, max_step_seconds) if count == previous_count else 0
        )
        self._delay_sample = count, now, seconds
        return seconds

    def start_reader(self) -> bool:
        try:
            threading.Thread(target=self._run_reader, name="handle-reader", daemon=True).start()
        except RuntimeError:  # Threads are exhausted, or the interpreter is exiting.
            return False
        return True

    def _run_reader(self) -> None:
        while self.stream.close_reason is None:
            with suppress(MemoryError):
                self.run_reader_step()
        self.close("the connection was closed")
        # The owner keeps the undelivered results for a limited time, and no call may follow.
        if self.is_welcomed and self.undelivered_ids and (get_connection := self._reconnect()):
            with suppress(OpError):
                get_connection()


class Endpoint:
    """The picklable address of an owner process. This process's handles share one instance."""

    def __init__(self) -> None:
        self._connection: Connection | None = None

    def open_connection(self, connection: Connection) -> None:
        """Attach a socket to `connection`, or start doing so. The method must not block."""
        raise NotImplementedError

    def get_connection(self) -> Connection:
        """Return the open connection, or a new one. Raise `UnavailableError` if that fails."""
        connection = self._connection
        if connection is not None and connection.is_open():
            return connection
        return call_with_lock(_lock.current, self._replace_connection, connection)

    def has_exited_after_draining(self, token: str) -> bool:
        """Return whether the owner's queue `token` was closed and empty when it began to exit."""
        return False

    def _replace_connection(self, closed_connection: Connection | None) -> Connection:
        if self._connection is closed_connection:
            self._connection = self._make_connection()
        assert self._connection is not None
        return self._connection

    def _make_connection(self) -> Connection:
        connection = None
        try:
            connection = Connection(self._connection, WeakMethod(self.get_connection))
            self.open_connection(connection)
            return connection
        except BaseException as error:
            if connection is not None:
                connection.close("the connection could not be opened")
            if isinstance(error, OSError) and error.errno in _EXHAUSTION_ERRORS:
                message = f"Cannot connect to the owner process: {error.strerror}."
                raise ResourceExhaustedError(message) from error
            raise

    def __del__(self, release_kind: int = RELEASE) -> None:
        # At interpreter exit, this module's globals may already be None.
        if (connection := getattr(self, "_connection", None)) is not None:
            connection.stream.send(release_kind, 0)
            connection.stream.flush()
            connection.close("its last handle was freed")


class LocalEndpoint(Endpoint):
    """An owner process on this machine, or whichever process has a name."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self.address = address

    def open_connection(self, connection: Connection) -> None:
        connection.open_unix_socket(self.address)

    def has_exited_after_draining(self, token: str) -> bool:
        connection = self._connection
        if connection is None or (message := connection.exit_message) is None:
            return False
        tokens, held_ids = message.decode(False)
        # An undelivered result that the owner still held is lost with the owner.
        return token in tokens and set(held_ids).isdisjoint(connection.undelivered_ids.copy())

    def __reduce__(self) -> Any:
        return get_local_endpoint, (self.address,)


_endpoints_by_address: WeakValueDictionary[str, LocalEndpoint] = WeakValueDictionary()
_lock = ProcessLock()


def get_local_endpoint(address: str) -> LocalEndpoint:
    endpoint = LocalEndpoint(address)
    return call_with_lock(_lock.current, _endpoints_by_address.setdefault, address, endpoint)
