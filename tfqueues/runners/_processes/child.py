"""`ChildProcess`: starts and ends one worker process, which cannot outlive its parent."""

import multiprocessing
import multiprocessing.popen_fork  # A later import would invalidate `find_thread_pools`.
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.context import BaseContext
from typing import Any

from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._transport import linux
from tfqueues._transport.channel import ConnectionClosedError, close_in_forked_children
from tfqueues.runners._processes.thread_limits import get_thread_count_variables

# How long a worker may take to finish its item and exit, before it is killed.
EXIT_TIMEOUT_SECONDS = 0.5
_BOOTSTRAP_CODE = (
    "import sys; _, descriptors, *sys.path[:] = sys.argv; del sys.argv[1:]; "
    "from {0.__module__} import {0.__name__} as serve; "
    f"from {__name__} import main; main(serve, descriptors)"
)


def main(serve: Callable[..., None], descriptors: str) -> None:
    """Run a new interpreter's worker on the sockets of these comma-separated file descriptors."""
    sockets = [socket.socket(fileno=int(descriptor)) for descriptor in descriptors.split(",")]
    _run_child(serve, sockets, ())


def _run_child(
    serve: Callable[..., None], sockets: list[socket.socket], arguments: tuple[Any, ...]
) -> None:
    # Ctrl-C reaches the whole process group, and only the parent process should report it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    for peer in sockets:
        peer.set_inheritable(False)
        peer.settimeout(None)
    linux.kill_on_parent_exit(close_in_forked_children(sockets[0]))
    with suppress(ConnectionClosedError):
        serve(*sockets[1:], *arguments)


def flush_output() -> None:
    """Flush stdout, because a worker may be killed at any time after it has responded."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()


class _InterpreterProcess(subprocess.Popen[bytes]):
    """A new interpreter, with the `exitcode` and `join` of a `multiprocessing.Process`.

    Unlike `spawn`, it does not import the main module again, so a script needs no main guard.
    """

    def __init__(self, serve: Callable[..., None], sockets: list[socket.socket]) -> None:
        descriptors = [peer.fileno() for peer in sockets]
        arguments = ",".join(map(str, descriptors)), *map(str, sys.path)
        super().__init__(
            [sys.executable, "-c", _BOOTSTRAP_CODE.format(serve), *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            env=os.environ | get_thread_count_variables(),
        )

    @property
    def exitcode(self) -> int | None:
        return self.poll()

    def join(self, timeout: float | None = None) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(timeout)


class ChildProcess:
    """A process that runs `serve(*sockets, *arguments)` until its sockets are disconnected.

    Args:
        context: A `multiprocessing` context or start method. None starts a new interpreter, which
            takes no `arguments`.
        serve: A module-level function.
        sockets: The child's ends of its sockets. They are closed in this process.
        arguments: Inherited under `fork`, and otherwise pickled by `multiprocessing`.
    """

    def __init__(
        self,
        context: BaseContext | str | None,
        serve: Callable[..., None],
        sockets: Sequence[socket.socket],
        arguments: tuple[Any, ...] = (),
    ) -> None:
        parent_socket, child_socket = linux.make_packet_socket_pair()
        # The kernel kills the worker when this socket is closed.
        self._parent_socket = close_in_forked_children(parent_socket)
        self._parent_pid = os.getpid()
        self._lock = threading.RLock()
        sockets = [child_socket, *sockets]
        # The child inherits the signal mask, so SIGINT cannot reach it before it ignores SIGINT.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._process: Any
            if context is None:
                self._process = _InterpreterProcess(serve, sockets)
            else:
                factory: Any = (
                    multiprocessing.get_context(context) if isinstance(context, str) else context
                )
                self._process = factory.Process(
                    target=_run_child, args=(serve, sockets, arguments), daemon=True
                )
                self._process.start()
            self.process_id: int = self._process.pid
        except BaseException:
            parent_socket.close()
            raise
        finally:
            for peer in sockets:
                peer.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        self._exit_code: int | None = None

    def is_alive(self) -> bool:
        if self._parent_pid != os.getpid():  # After a fork, the lock may be held forever.
            return False
        with self._lock:
            return self._process is not None and self._process.exitcode is None

    def join_or_kill(self, deadline: float) -> None:
        """Reap the process and close its descriptors. Kill it if it still runs at `deadline`."""
        if self._parent_pid != os.getpid():
            return
        with self._lock:
            if (process := self._process) is None:
                return
            try:
                process.join(max(deadline - get_time(), 0))
            finally:
                process.kill()
                process.join()
                self._exit_code, self._process = process.exitcode, None
                self._parent_socket.close()

    def describe_exit(self) -> str:
        """Reap the process, whose connection was lost, and return how it ended as a predicate."""
        self.join_or_kill(get_time() + EXIT_TIMEOUT_SECONDS)
        exit_code = self._exit_code
        if exit_code is None or exit_code >= 0:
            return f"exited with status {exit_code}"
        signal_names = {member.value: member.name for member in signal.Signals}
        return f"was killed by {signal_names.get(-exit_code, f'signal {-exit_code}')}"
