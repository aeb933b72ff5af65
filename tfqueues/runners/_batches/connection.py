"""`WorkerConnection`: the consumer's view of one batch worker."""

import pickle
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

from tfqueues._kernels.waiting.metrics import Meter
from tfqueues._transport import linux
from tfqueues._transport.channel import ConnectionClosedError
from tfqueues._transport.exceptions import SerializedException
from tfqueues._transport.pickling import Pickled
from tfqueues.errors import DeadlineExceededError
from tfqueues.runners._batches.channel import ConsumerChannel
from tfqueues.runners._batches.segments import BatchSegment, view_extents
from tfqueues.runners._batches.task import BatchTask, EpochStart
from tfqueues.runners._batches.worker import serve_batches
from tfqueues.runners._processes.child import ChildProcess


class WorkerExitError(ChildProcessError, RuntimeError):
    """A batch worker has exited. PyTorch raises a `RuntimeError` for that."""


class BatchTimeoutError(DeadlineExceededError, RuntimeError):
    """A batch did not arrive within the timeout. PyTorch raises a `RuntimeError` for that."""


@dataclass(slots=True)
class DecodedBatch:
    """A result that was unpickled before its delivery."""

    batch: Any
    is_converted: bool = False


class WorkerConnection:
    """A worker process, and its requests and results in the current epoch.

    Attributes:
        request_indices: The positions in the epoch of the requests that are not yet delivered.
        unsent_requests: The last of those requests, which wait for their group to fill.
        results: The results of the first of those requests. Each is a pickle with its buffers, a
            `DecodedBatch`, a `SerializedException`, or None if the worker was exhausted.
        batch_seconds: The mean time for a batch in the latest response.
        batch_bytes: The mean size of a batch in the latest response.
        exit_description: How the process ended, once its connection is lost.
    """

    def __init__(
        self,
        context: BaseContext | str,
        task: BatchTask,
        worker_id: int,
        worker_count: int,
        display_name: str,
        batch_meter: Meter,
        free_segments: list[BatchSegment],
    ) -> None:
        self.worker_id = worker_id
        self._batch_meter = batch_meter
        parent_socket, child_socket = linux.make_packet_socket_pair()
        self.channel = ConsumerChannel(parent_socket)
        for segment_id, segment in enumerate(free_segments):
            segment.segment_id, self.channel.segments[segment_id] = segment_id, segment
        arguments = free_segments, task, worker_id, worker_count, display_name
        self.process = ChildProcess(context, serve_batches, [child_socket], arguments)
        free_segments.clear()
        self.request_indices: deque[int] = deque()
        self.unsent_requests: list[tuple[bytes, list[Any]]] = []
        self.results: deque[Any] = deque()
        self.is_exhausted = False
        self.batch_seconds, self.batch_bytes = 1.0, 1.0
        self.exit_description: str | None = None
        self._epoch_number = 0
        self._has_request_buffers = False

    def start_epoch(self, epoch: EpochStart) -> None:
        self._epoch_number, self.is_exhausted = epoch.epoch_number, False
        self._post_message((pickle.dumps(epoch, 5), []))

    def end_epoch(self) -> None:
        """Discard the undelivered results, including those that are still to arrive."""
        self._epoch_number = 0
        self.request_indices.clear()
        self.unsent_requests.clear()
        self.results.clear()

    def add_request(self, request_index: int, request: Pickled) -> None:
        data, buffers = request
        if buffers:  # Copied, because the source may overwrite its arrays before they are sent.
            self._has_request_buffers = True
            request = data, [pickle.PickleBuffer(bytearray(buffer)) for buffer in buffers]  # type: ignore[misc]
        self.request_indices.append(request_index)
        self.unsent_requests.append(request)

    def send_requests(self) -> None:
        requests, self.unsent_requests = self.unsent_requests, []
        if self._has_request_buffers:
            self._post_message(self.channel.encoder.encode(requests))
        else:
            self._post_message((pickle.dumps(requests, 5), []))

    def _post_message(self, message: Pickled) -> None:
        try:
            self.channel.post_message(message)
        except ConnectionClosedError:  # `receive_results` reports it after the earlier results.
            self.channel.unsent_messages.clear()

    def receive_results(self) -> bool:
        """Read one response without blocking, and return whether there was one."""
        if self.exit_description is not None:
            return False
        channel = self.channel
        try:
            response = channel.receive_response()
            if response is None and channel.unsent_messages:
                channel.flush_messages()
        except ConnectionClosedError as error:
            reason = f" after an error in the consumer: {error}" if str(error) else ""
            self.exit_description = self.process.describe_exit() + reason
            return False
        if response is None:
            return False
        epoch_number, results, evicted_ids, started_at, seconds, nbytes = response
        is_current, batch_count = epoch_number == self._epoch_number, 0
        for result in results:
            received: Any = result
            if result is None:
                self.is_exhausted |= is_current
            elif not isinstance(result, SerializedException):
                batch_count += 1
                if result[1]:  # Viewing a stale result releases its segments.
                    received = result[0], view_extents(result[1], channel.segments)
                elif is_current and len(results) > 1:
                    # Unpickling a group at once keeps the code in the CPU's caches. An error
                    # recurs on delivery.
                    with suppress(Exception):
                        received = DecodedBatch(pickle.loads(result[0]))
            if is_current:
                self.results.append(received)
        for segment_id in evicted_ids:
            del channel.segments[segment_id]
        if batch_count:
            self.batch_seconds, self.batch_bytes = seconds / batch_count, nbytes / batch_count
        self._batch_meter.record_remote_span(
            started_at, seconds, batch_count, self.process.process_id
        )
        return True
