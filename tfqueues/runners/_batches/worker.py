"""The main loop of a batch worker process."""

import gc
import os
import pickle
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._transport.exceptions import SerializedException, serialize_exception
from tfqueues._transport.pickling import decode
from tfqueues.runners._batches.channel import WorkerChannel
from tfqueues.runners._batches.pickling import BatchEncoder
from tfqueues.runners._batches.segments import BatchSegment, set_worker_pool
from tfqueues.runners._batches.task import BatchTask, EpochStart, Result, WorkerExhausted
from tfqueues.runners._processes.child import flush_output

# If a group of requests takes longer, its first results are sent before the rest.
MAX_RESPONSE_SECONDS = 0.025
# A segment is evicted if it is unused for this many groups of requests beyond those in flight.
SEGMENT_RETENTION_GROUPS = 6


def serve_batches(
    peer: socket.socket,
    free_segments: list[BatchSegment],
    task: BatchTask,
    worker_id: int,
    worker_count: int,
    display_name: str,
) -> None:
    """Handle requests until the consumer disconnects."""
    # A collection would write to every inherited object, and so copy the parent's heap.
    gc.freeze()
    # An inherited handler, such as one that saves a checkpoint, is meant for the parent.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Under this policy, a request that wakes the worker does not preempt the training step.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    channel = WorkerChannel(peer, free_segments)
    _BatchServer(channel, task, worker_id, worker_count, display_name).serve_forever()


class _BatchServer:
    def __init__(
        self,
        channel: WorkerChannel,
        task: BatchTask,
        worker_id: int,
        worker_count: int,
        display_name: str,
    ) -> None:
        self._channel, self._task = channel, task
        self._error_note = f"in {display_name} worker process {worker_id}"
        self._encoder = BatchEncoder(shares_main_module=True)
        self._epoch = EpochStart(0, 0, b"")
        # None once this worker is exhausted.
        self._fetch: Callable[[Any], Any] | None = None
        # The failure of `start_worker`, and the failure that replaces the epoch's first batch.
        self._worker_failure: Result = None
        self._epoch_failure: Result = None
        set_worker_pool(channel.pool)
        try:
            task.start_worker(worker_id, worker_count)
        except Exception as error:
            self._worker_failure = self._serialize_error(error)

    def serve_forever(self) -> None:
        while True:
            message = self._channel.receive()
            assert isinstance(message, tuple)
            contents = decode(*message)
            if isinstance(contents, EpochStart):
                self._start_epoch(contents)
            else:
                self._handle_requests(contents)

    def _start_epoch(self, epoch: EpochStart) -> None:
        self._epoch, self._fetch, self._epoch_failure = epoch, None, self._worker_failure
        if self._worker_failure is None:
            try:
                self._fetch = self._task.start_epoch(pickle.loads(epoch.pickled_argument))
            except Exception as error:
                self._epoch_failure = self._serialize_error(error)

    def _handle_requests(self, requests: list[tuple[bytes, list[Any]]]) -> None:
        channel, epoch = self._channel, self._epoch
        evicted_ids = channel.pool.evict_segments(epoch.prefetch + SEGMENT_RETENTION_GROUPS)
        results: list[Result] = []
        started_at, nbytes = get_time(), 0
        for request in requests:
            results.append(result := self._compute_result(*request))
            if result is not None and not isinstance(result, SerializedException):
                nbytes += len(result[0])
                for _, start, end in result[1]:
                    nbytes += end - start
            seconds = get_time() - started_at
            if request is requests[-1] or seconds > MAX_RESPONSE_SECONDS:
                flush_output()
                channel.send_response(
                    (epoch.epoch_number, results, evicted_ids, started_at, seconds, nbytes)
                )
                results, evicted_ids, started_at, nbytes = [], [], get_time(), 0

    def _compute_result(self, data: bytes, buffers: list[Any]) -> Result:
        if self._fetch is None:
            failure, self._epoch_failure = self._epoch_failure, None
            return failure
        try:
            batch = self._fetch(pickle.loads(data, buffers=buffers))
        except WorkerExhausted:
            self._fetch = None
            return None
        except Exception as error:
            return self._serialize_error(error)
        try:
            data, buffers = self._encoder.encode(batch)
            del batch
            return data, self._channel.pool.export_buffers(buffers)
        except Exception as error:
            error.add_note("while pickling a batch")
            return self._serialize_error(error)

    def _serialize_error(self, error: Exception) -> Result:
        if isinstance(error, StopIteration):  # It would silently end the consumer's loop.
            cause, error = error, RuntimeError("Computing a batch raised StopIteration.")
            error.__cause__ = cause
        serialized = serialize_exception(error)
        lines = filter(None, [self._error_note, serialized.traceback_text])
        return serialized._replace(traceback_text="\n".join(lines))
