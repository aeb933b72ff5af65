"""`ProcessPool`: starts, reuses and ends the worker processes on this machine."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tfqueues._kernels.waiting.sleeper import SIGNAL_CHECK_SECONDS, get_thread_sleeper, get_time
from tfqueues._transport import linux
from tfqueues._transport.channel import Channel, ConnectionClosedError, SharedMessage
from tfqueues._transport.pickling import Pickled, decode
from tfqueues.runners._processes.child import EXIT_TIMEOUT_SECONDS, ChildProcess
from tfqueues.runners._processes.task import ChunkResult, WorkerTask
from tfqueues.runners._processes.thread_limits import find_thread_pools
from tfqueues.runners._processes.worker import serve_chunks


class _ChunkChannel(Channel):
    has_pending_response = False  # A chunk was sent, and its response has not been read.


class _WorkerProcess(ChildProcess):
    """The parent's view of a worker process.

    Attributes:
        task_number: Number of tasks sent so far. Each chunk carries the number of its task.
        client_count: Number of clients that have not been released. With none, the worker is idle.
    """

    def __init__(self, start_method: str | None, channel_count: int) -> None:
        parent_sockets, child_sockets = zip(
            *(linux.make_packet_socket_pair() for _ in range(1 + channel_count)), strict=True
        )
        for peer in parent_sockets:
            linux.set_receive_timeout(peer, SIGNAL_CHECK_SECONDS)
        self._task_channel = Channel(parent_sockets[0])
        self.chunk_channels = [_ChunkChannel(peer) for peer in parent_sockets[1:]]
        for channel in self.chunk_channels:
            channel.encoder.shares_files = True
        super().__init__(start_method, serve_chunks, child_sockets)
        self.task_number = 0
        self.client_count = 0

    def send_task(self, message: SharedMessage) -> None:
        self.task_number += 1
        with suppress(ConnectionClosedError):  # The clients will report why the process exited.
            self._task_channel.send_shared_message(message)

    def request_exit(self) -> None:
        for channel in self._task_channel, *self.chunk_channels:
            channel.disconnect()

    def make_exit_error(self) -> ChildProcessError:
        """Reap the process, whose connection was lost, and describe how it ended."""
        return ChildProcessError(f"The worker process {self.process_id} {self.describe_exit()}.")


class _LocalWorkerClient:
    """Implements `WorkerClient` on one chunk channel of a worker process."""

    def __init__(
        self,
        process: _WorkerProcess,
        channel: _ChunkChannel,
        on_release: Callable[[_WorkerProcess], None],
    ) -> None:
        self._process, self._channel, self._on_release = process, channel, on_release

    def encode(self, start_index: int, items: list[Any]) -> Pickled:
        return self._channel.encoder.encode((self._process.task_number, start_index, items))

    def process_chunk(self, chunk: Pickled) -> ChunkResult:
        channel = self._channel
        try:
            if channel.has_pending_response:  # The channel's previous client was cancelled.
                self._receive_response()
            channel.has_pending_response = True
            channel.send(chunk)
            return ChunkResult(*decode(*self._receive_response()))
        except ConnectionClosedError as error:
            has_message = error.args and error.args[0]
            raise self._process.make_exit_error() from (error if has_message else None)

    def _receive_response(self) -> Pickled:
        while True:
            try:
                response = self._channel.receive()
            except BlockingIOError:
                get_thread_sleeper().raise_if_stopped()
                # A fork by another thread may keep the worker's end of the socket open.
                if not self._process.is_alive():
                    raise ConnectionClosedError from None
            else:
                assert isinstance(response, tuple)
                self._channel.has_pending_response = False
                return response

    def release(self) -> None:
        self._on_release(self._process)


class ProcessPool:
    """Implements `WorkerPool`. A process is started only if all existing ones are busy.

    Args:
        start_method: A `multiprocessing` start method, or None for a new interpreter.
        keeps_workers: Whether a worker stays alive after its last client is released.
        exit_timeout: The seconds that a worker may take to exit, before it is killed.
    """

    def __init__(
        self,
        start_method: str | None,
        keeps_workers: bool,
        exit_timeout: float = EXIT_TIMEOUT_SECONDS,
    ) -> None:
        self._start_method = start_method
        self._keeps_workers, self._exit_timeout = keeps_workers, exit_timeout
        self._processes: list[_WorkerProcess] = []
        self._lock = threading.Lock()
        weakref.finalize(self, _end_processes, self._processes, exit_timeout)

    def acquire_workers(
        self, worker_count: int, clients_per_worker: int, task: WorkerTask
    ) -> list[_LocalWorkerClient]:
        task_message = SharedMessage(task.encode_task(shares_files=True))
        if self._start_method == "fork":
            find_thread_pools()
        with self._lock:
            self._processes[:] = filter(_WorkerProcess.is_alive, self._processes)
            idle_processes = [process for process in self._processes if not process.client_count]
            acquired = idle_processes[:worker_count]
            while len(acquired) < worker_count:
                acquired.append(_WorkerProcess(self._start_method, clients_per_worker))
                self._processes.append(acquired[-1])
            for process in acquired:
                process.send_task(task_message)
                process.client_count = clients_per_worker
        return [
            _LocalWorkerClient(process, process.chunk_channels[index], self._release_client)
            for index in range(clients_per_worker)
            for process in acquired
        ]

    def _release_client(self, process: _WorkerProcess) -> None:
        with self._lock:
            process.client_count -= 1
            if process.client_count or self._keeps_workers:
                return
            self._processes[:] = [other for other in self._processes if other is not process]
        _end_processes([process], self._exit_timeout)

    def shutdown(self) -> None:
        with self._lock:
            processes, self._processes[:] = self._processes[:], []
        _end_processes(processes, self._exit_timeout)


def _end_processes(processes: list[_WorkerProcess], timeout: float) -> None:
    deadline = get_time() + timeout
    for process in processes:
        process.request_exit()
    for process in processes:
        process.join_or_kill(deadline)
