"""`BatchIterator`: distributes the requests of an epoch, and delivers their batches.

Everything here runs in the consumer's thread, during `next`.
"""

import math
import pickle
import select
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tfqueues._kernels.waiting.sleeper import SIGNAL_CHECK_SECONDS, get_thread_sleeper, get_time
from tfqueues._transport.exceptions import SerializedException, serialize_exception
from tfqueues.errors import OpError
from tfqueues.runners._batches.connection import (
    BatchTimeoutError,
    DecodedBatch,
    WorkerConnection,
    WorkerExitError,
)
from tfqueues.runners._batches.pickling import BatchEncoder
from tfqueues.runners._batches.task import NO_REQUEST, EpochStart

if TYPE_CHECKING:
    from tfqueues.runners._batches.workers import BatchWorkers

# Requests are grouped until a group's batches reach this time or size.
TARGET_GROUP_SECONDS = 0.016
TARGET_GROUP_BYTES = 2 << 20
MAX_GROUP_SIZE = 64


class EpochOptions(NamedTuple):
    """The arguments of `BatchWorkers.start_epoch`."""

    prefetch: int
    groups_requests: bool
    timeout: float | None
    in_order: bool
    first_worker_id: int
    groupable_count: float


class BatchIterator:
    """The batches of one epoch. A failed batch raises its exception, and iteration can continue.

    Attributes:
        worker_id: The worker that computed the latest batch or exception.
        request_index: The position of that request in the epoch.
        prepare_buffers: If set, it is called with the shared arrays of a batch that has any.
    """

    def __init__(
        self,
        pool: "BatchWorkers",
        requests: Iterator[Any],
        start_message: EpochStart,
        options: EpochOptions,
    ) -> None:
        self.worker_id = self.request_index = -1
        self.prepare_buffers: Callable[[list[Any]], None] | None = None
        self._wait_meter = pool.metrics.waits
        self._is_paused = False
        # Whether the latest wait ended with Ctrl-C or a timeout, so that a worker may be hung.
        self._is_wait_interrupted = False
        self._pool: BatchWorkers | None = pool
        self._fork_guard, self._display_name = pool.fork_guard, pool.display_name
        self._requests: Iterator[Any] | None = requests
        self._start_message, self._options = start_message, options
        self._workers: list[WorkerConnection] = []
        self._encoder = BatchEncoder(shares_main_module=pool.is_forking)
        # The worker of each undelivered request, oldest first.
        self._pending: deque[WorkerConnection] = deque()
        self._request_count = 0
        self._next_worker_id = options.first_worker_id
        self._group_size = 1
        # More requests are read once at most this many are pending.
        self._refill_count = math.inf
        # What `next` raises once no request is pending.
        self._final_error: BaseException | None = None

    def start(self, worker_count: int) -> None:
        """Start the workers, each with its first request, so that the first one works meanwhile."""
        assert self._pool is not None
        for worker_id in range(worker_count):
            self._workers.append(worker := self._pool.get_worker(worker_id))
            worker.start_epoch(self._start_message)
            if (
                worker_id == self._next_worker_id
                and self._requests is not None
                and not self._is_paused
            ):
                self._submit_request(worker)
        self._submit_requests()

    def add_worker(self) -> None:
        """Start one more worker, which takes part in this epoch and in later ones."""
        if self._pool is not None:
            self._pool.worker_count += 1
            self._workers.append(worker := self._pool.get_worker(len(self._workers)))
            worker.start_epoch(self._start_message)
            self._submit_requests()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._fork_guard.check_process()
        result = None
        while result is None:
            if self._is_paused:
                self._is_paused = False
                self._refill()
            if not self._pending:
                if self._is_paused:
                    continue
                self.close()
                error, self._final_error = self._final_error, None
                if isinstance(error, OpError):
                    self._final_error = error  # The epoch is incomplete, so it never ends normally.
                raise error or StopIteration
            worker = self._pending[0]
            if not (worker.results or self._receive_results(worker)):
                started_at = self._wait_meter.begin()
                try:
                    self._is_wait_interrupted = True
                    ready_worker = self._wait_for_result()
                    self._is_wait_interrupted = False
                finally:
                    self._wait_meter.end(started_at)
                if ready_worker is None:
                    continue
                worker = ready_worker
            try:
                self._pending.remove(worker)
                result = worker.results.popleft()
                self.worker_id = worker.worker_id
                self.request_index = worker.request_indices.popleft()
                if len(self._pending) <= self._refill_count:
                    self._update_group_size(worker)
                    self._submit_requests()
            except BaseException as error:
                self._abort(error)
                raise
        if type(result) is tuple:
            return self._decode_batch(*result)
        if isinstance(result, SerializedException):
            raise result.rebuild()
        return result.batch

    def _decode_batch(self, data: bytes, buffers: list[Any]) -> Any:
        if buffers and self.prepare_buffers is not None:
            self.prepare_buffers(buffers)
        return pickle.loads(data, buffers=buffers)

    def prepare_next_batch(self, convert: Callable[[Any], Any]) -> None:
        """If the next batch has arrived, replace it with `convert(batch)`, and do not wait."""
        if not self._pending:
            return
        worker = self._pending[0]
        self._receive_results(worker)
        result: Any = worker.results[0] if worker.results else None
        if type(result) is tuple or (type(result) is DecodedBatch and not result.is_converted):
            try:
                batch = self._decode_batch(*result) if isinstance(result, tuple) else result.batch
                worker.results[0] = DecodedBatch(convert(batch), is_converted=True)
            except Exception as error:
                worker.results[0] = serialize_exception(error)

    @property
    def is_closed(self) -> bool:
        return self._pool is None

    def close(self, error: BaseException | None = None) -> None:
        """End the epoch. If it was still running, later calls of `next` raise `error`."""
        pool, self._pool = self._pool, None
        if pool is None or self._fork_guard.is_inherited:
            return
        is_complete = not self._pending
        self._final_error = error or (self._final_error if is_complete else None)
        self._requests, self._pending, self._workers = None, deque(), []
        pool.end_epoch(may_be_hung=not is_complete and self._is_wait_interrupted)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.close()

    def _abort(self, error: BaseException) -> None:
        """End the workers, because `error` may have interrupted the handling of a message."""
        if self._pool is not None:
            self._pool.close(f"was interrupted by {error!r}")

    def _refill(self) -> None:
        try:
            self._submit_requests()
        except BaseException as error:
            self._abort(error)
            raise

    def _submit_requests(self) -> None:
        """Fill the window, and send the requests."""
        workers, options = self._workers, self._options
        while self._requests is not None and not self._is_paused:
            group_size = self._group_size if self._request_count < options.groupable_count else 1
            window_size = options.prefetch * group_size
            if len(self._pending) >= window_size * len(workers):
                # Without the order, a slow worker must not keep the others from being refilled.
                is_grouped = group_size > 1 and options.in_order
                refill_count = (window_size - group_size) * len(workers)
                self._refill_count = refill_count if is_grouped else math.inf
                break
            if (worker := self._select_worker(window_size)) is None:
                break
            self._submit_request(worker)
        for worker in workers:
            if worker.unsent_requests:
                worker.send_requests()

    def _select_worker(self, window_size: int) -> WorkerConnection | None:
        workers = self._workers
        for offset in range(len(workers)):
            worker = workers[(self._next_worker_id + offset) % len(workers)]
            has_capacity = self._options.in_order or len(worker.request_indices) < window_size
            if has_capacity and not worker.is_exhausted:
                return worker
        return None

    def _submit_request(self, worker: WorkerConnection) -> None:
        assert self._requests is not None
        try:
            if (request := next(self._requests)) is NO_REQUEST:
                self._is_paused = True
            else:
                worker.add_request(self._request_count, self._encoder.encode(request))
        except Exception as error:
            self._requests = None
            self._final_error = None if isinstance(error, StopIteration) else error
        if self._requests is None or self._is_paused:
            return
        self._request_count += 1
        self._next_worker_id = worker.worker_id + 1
        self._pending.append(worker)
        if len(worker.unsent_requests) >= self._group_size:
            worker.send_requests()

    def _wait_for_result(self) -> WorkerConnection | None:
        """Return the worker whose result is next, or None if the epoch was ended meanwhile."""
        options, pending = self._options, self._pending
        deadline = math.inf if options.timeout is None else get_time() + options.timeout
        while pending is self._pending:
            candidates = [pending[0]] if options.in_order else list(dict.fromkeys(pending))
            for worker in candidates:
                if worker.results or self._receive_results(worker):
                    return worker
            self._sleep(candidates, deadline)
        return None

    def _receive_results(self, worker: WorkerConnection) -> bool:
        try:
            while not worker.results:
                if not worker.receive_results():
                    return False
        except BaseException as error:
            self._abort(error)
            raise
        return True

    def _sleep(self, candidates: list[WorkerConnection], deadline: float) -> None:
        """Wait until one of `candidates` is readable. Raise if a worker with requests has died."""
        poller = select.poll()
        for worker in candidates:
            if (descriptor := worker.channel.socket.fileno()) < 0:
                return  # Another thread has closed the pool.
            self._check_exit(worker)
            poller.register(descriptor, select.POLLIN)
        if (remaining_seconds := deadline - get_time()) <= 0:
            raise BatchTimeoutError(
                f"{self._display_name} timed out after {self._options.timeout} seconds"
            )
        if poller.poll(1000 * min(remaining_seconds, SIGNAL_CHECK_SECONDS)):
            return
        get_thread_sleeper().raise_if_stopped()
        for worker in self._workers:
            # A fork by another thread may keep the worker's end of the socket open.
            if not worker.process.is_alive() and not self._receive_results(worker):
                worker.exit_description = worker.exit_description or worker.process.describe_exit()
                self._check_exit(worker)

    def _check_exit(self, worker: WorkerConnection) -> None:
        if worker.exit_description is not None and (pool := self._pool) is not None:
            process_id = worker.process.process_id
            pool.close(f"lost its worker process {process_id}")
            raise WorkerExitError(
                f"{self._display_name} worker (pid(s) {process_id}) exited unexpectedly: "
                f"the worker process {process_id} {worker.exit_description}."
            )

    def _update_group_size(self, worker: WorkerConnection) -> None:
        """Adapt to the cost of a batch.

        Groups also help a consumer that never waits. Its step evicts this code from the CPU's
        caches, so a message costs about as much for one batch as for several.
        """
        if self._options.groups_requests and self._workers:
            delivered_count = self._request_count - len(self._pending)
            window_size = self._options.prefetch * len(self._workers)
            group_size = min(
                TARGET_GROUP_SECONDS / max(worker.batch_seconds, 1e-9),
                TARGET_GROUP_BYTES / worker.batch_bytes,
                delivered_count / window_size,  # An early `break` wastes little work.
                MAX_GROUP_SIZE,
            )
            self._group_size = max(1, int(group_size))
