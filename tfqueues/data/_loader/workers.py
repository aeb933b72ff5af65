"""Runs the `BatchBuilder` of an epoch in the caller's thread, or on its workers."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import thread_time
from typing import TYPE_CHECKING, Any, Protocol

from tfqueues._concurrency.executor import CancellableExecutor
from tfqueues._concurrency.threads import SHORT_GRACE_SECONDS, join_threads_blocking
from tfqueues._kernels.waiting.metrics import Meter
from tfqueues._utils.arguments import as_count
from tfqueues._utils.cpu_quota import get_core_count
from tfqueues.data._loader.builder import BatchBuilder, BatchRequest, BatchResult
from tfqueues.data._loader.metrics import EpochMetrics
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources.queues._queues import PrivateQueue
from tfqueues.runners._batches.task import NO_REQUEST
from tfqueues.runners._executor import MAX_WORKERS, FeedExecutor, FeedOptions
from tfqueues.sessions._engines._detection import find_step_engines

if TYPE_CHECKING:
    from tfqueues.runners._batches.workers import BatchWorkers
    from tfqueues.runners._processes.dispatch import WorkerPool

_START_METHODS = ("fork", "forkserver", "spawn")
# The runtimes of these engines deadlock in a forked process.
_FORK_UNSAFE_ENGINES = {"jax", "tensorflow"}


class BatchResults(Protocol):
    """The results of an epoch's requests, in order. Reading them submits further requests.

    The iterator of requests may yield `NO_REQUEST` while a request is in progress.
    """

    def __next__(self) -> BatchResult: ...
    def close(self) -> None: ...


def build_locally(
    builder: BatchBuilder, meter: Meter, cpu_meter: Meter, request: BatchRequest
) -> BatchResult:
    """Return the result of `request`, and record its duration in this process."""
    started_at, cpu_seconds, item_count = meter.begin(), thread_time(), 0
    try:
        result = builder.build_batch(request)
        item_count = result.item_count
        return result
    finally:
        meter.end(started_at, item_count)
        cpu_meter.record(thread_time() - cpu_seconds)


@dataclass
class _CallerResults:
    requests: Iterator[BatchRequest]
    builder: BatchBuilder
    metrics: EpochMetrics

    def __next__(self) -> BatchResult:
        return build_locally(
            self.builder, self.metrics.calls, self.metrics.cpu, next(self.requests)
        )

    def close(self) -> None:
        self.requests = iter(())


class _FeedResults:
    """Results that the threads, or the remote workers, of a feed compute."""

    def __init__(
        self,
        requests: Iterator[Any],
        options: FeedOptions,
        prefetch: int,
        metrics: EpochMetrics,
        convert: Callable[[Any], BatchResult] | None,
    ) -> None:
        self._requests: Iterator[Any] | None = requests
        self._prefetch, self._metrics, self._convert = prefetch, metrics, convert
        self._pending_count = 0
        self._source_error: Exception | None = None
        self._inputs = PrivateQueue(None, "object", name="loader requests")
        self._outputs = PrivateQueue(None, "object", name="loader")
        self._executor = FeedExecutor(self._outputs, self._inputs, options)
        self._executor.sequencer.annotates_errors = False
        self._executor.start()

    def __next__(self) -> BatchResult:
        self._submit_requests()
        if not self._pending_count:
            raise self._source_error or StopIteration
        result = self._outputs.dequeue()
        self._pending_count -= 1
        self._submit_requests()
        return result if self._convert is None else self._convert(result)

    def _submit_requests(self) -> None:
        worker_count = self._metrics.worker_count = self._executor.worker_count
        while self._requests is not None and self._pending_count < self._prefetch * worker_count:
            try:
                request = next(self._requests)
            except Exception as error:
                self._requests = None
                self._source_error = None if isinstance(error, StopIteration) else error
                return
            if request is NO_REQUEST:
                return
            self._inputs.enqueue((request,))
            self._pending_count += 1

    def close(self) -> None:
        self._requests = None
        self._executor.cancel()


class LoaderWorkers:
    """The workers of a `Loader`, as `workers`, `processes` and `prefetch` define them.

    Attributes:
        count: The number of workers, or "auto" if that of threads is tuned.
        start_method: How local worker processes start, or None if the workers are of another type.
        are_threads: Whether there are workers, and they are threads.
    """

    def __init__(self, workers: Any, processes: Any, prefetch: int, user_code: list[Any]) -> None:
        self.prefetch = as_count(prefetch, "prefetch", 1)
        if workers is None:
            workers = int(processes is not None and processes is not False)
        if not (isinstance(workers, str) and workers == "auto"):
            if (workers := as_count(workers, "workers")) > MAX_WORKERS:
                raise InvalidArgumentError(f"workers must be at most {MAX_WORKERS}, got {workers}.")
        elif processes is not False:
            workers = get_core_count()
        self.count = workers
        self.are_threads = bool(workers) and processes is False
        self.start_method: str | None = None
        self._remote_pool: WorkerPool | None = None
        self._kept_processes: BatchWorkers | None = None
        self._executor = CancellableExecutor("loader")
        if isinstance(processes, str) and processes in _START_METHODS:
            self.start_method = processes
        elif processes is None or processes is True:
            if workers and _uses_fork_unsafe_engine(user_code):
                self._remote_pool = _make_interpreter_pool()
            else:
                self.start_method = "fork"
        elif processes is not False:
            self._remote_pool = _make_remote_pool(processes)
        if not workers:
            self.start_method = self._remote_pool = None

    @property
    def are_processes(self) -> bool:
        return bool(self.count) and not self.are_threads

    def start_epoch(
        self, builder: BatchBuilder, requests: Iterator[Any], metrics: EpochMetrics
    ) -> BatchResults:
        """Return the results of `requests`, which only the reader of the results iterates."""
        if not self.count:
            return _CallerResults(requests, builder, metrics)
        metrics.in_processes = self.are_processes
        if self.are_threads:
            options = FeedOptions(
                fn=lambda request: (build_locally(builder, metrics.calls, metrics.cpu, request),),
                workers=self.count,
                make_thread=self._executor.make_thread,
            )
            return _FeedResults(requests, options, self.prefetch, metrics, None)
        # Imported on demand, because the import is slow and works only on Linux.
        from tfqueues.data._loader import processes

        metrics.worker_count = self.count
        if self._remote_pool is not None:
            options = processes.make_feed_options(
                builder, self.count, self._remote_pool, self._executor.make_thread
            )
            convert = processes.make_result_decoder(metrics)
            return _FeedResults(requests, options, self.prefetch, metrics, convert)
        assert self.start_method is not None
        results = processes.ProcessResults(
            builder, requests, self.count, self.start_method, self.prefetch, metrics,
            self._kept_processes,
        )  # fmt: skip
        # A pool of forks is not reused, but its shared memory is for as long as it exists.
        self._kept_processes = results.pool
        return results

    def close(self) -> None:
        """End the workers that are kept between epochs."""
        join_threads_blocking(self._executor.stop_threads(), SHORT_GRACE_SECONDS)
        if self._kept_processes is not None:
            self._kept_processes.close()
        if self._remote_pool is not None:
            self._remote_pool.shutdown()


def _make_interpreter_pool() -> "WorkerPool":
    from tfqueues.runners._batches.workers import GRACEFUL_EXIT_TIMEOUT_SECONDS
    from tfqueues.runners._processes.pool import ProcessPool

    return ProcessPool(None, keeps_workers=True, exit_timeout=GRACEFUL_EXIT_TIMEOUT_SECONDS)


def _make_remote_pool(processes: object) -> "WorkerPool":
    from tfqueues.runners._processes.dispatch import make_worker_pool

    return make_worker_pool(processes, keeps_workers=True)


def _uses_fork_unsafe_engine(user_code: list[Any]) -> bool:
    if not any(map(sys.modules.get, _FORK_UNSAFE_ENGINES)):
        return False
    engines = set().union(*map(find_step_engines, filter(callable, user_code)))
    return not _FORK_UNSAFE_ENGINES.isdisjoint(engines)
