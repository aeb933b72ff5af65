"""What the worker processes of a `Loader` run, and the messages that they return."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import tfqueues.runners._processes.seeding  # noqa: F401  (A forked worker then need not import it.)
from tfqueues._concurrency.thread_settings import get_process_settings
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._transport.exceptions import PicklableException
from tfqueues._transport.pickling import Encoder, decode
from tfqueues.data._loader.builder import BatchBuilder, BatchRequest, BatchResult, EpochSeed
from tfqueues.data._loader.collation import DISPLAY_NAME
from tfqueues.data._loader.metrics import EpochMetrics
from tfqueues.runners._batches.epoch import BatchIterator
from tfqueues.runners._batches.workers import BatchWorkers
from tfqueues.runners._executor import FeedOptions, ThreadFactory
from tfqueues.runners._processes.dispatch import ProcessDispatcher, WorkerPool
from tfqueues.runners._processes.thread_limits import (
    find_thread_pools,
    get_thread_count_variables,
    limit_thread_pools,
)


class WorkerProgram(Protocol):
    """The work of one epoch in a worker process."""

    def start_in_worker(self, worker_id: int, worker_count: int) -> Callable[[Any], Any]:
        """Return the function that computes the response to a request."""


class _WorkerTask:
    """A `BatchTask` that runs an inherited program, or the program that each epoch sends."""

    def __init__(self, program: WorkerProgram | None) -> None:
        self._program, self._thread_count_variables = program, get_thread_count_variables()

    def start_worker(self, worker_id: int, worker_count: int) -> None:
        self._worker_id, self._worker_count = worker_id, worker_count

    def start_epoch(self, argument: Any) -> Callable[[Any], Any]:
        program = self._program
        if program is None:
            settings, program = decode(*argument)
            settings.apply_to_process()  # Again, because unpickling may have imported PyTorch.
        limit_thread_pools(self._thread_count_variables)
        return program.start_in_worker(self._worker_id, self._worker_count)


def start_program(
    program: WorkerProgram,
    requests: Iterator[Any],
    worker_count: int,
    start_method: str,
    metrics: EpochMetrics,
    kept_pool: BatchWorkers | None = None,
    **options: Any,
) -> tuple[BatchWorkers, BatchIterator]:
    """Start an epoch. Forked workers last one epoch, so each epoch sees the caller's changes."""
    is_forked = start_method == "fork"
    argument = None if is_forked else _pickle_program(program)
    if is_forked and "torch" in sys.modules:
        import tfqueues.data._loader.integer_lists
        import tfqueues.runners._batches.tensors  # noqa: F401
    if is_forked:
        find_thread_pools()
    pool = kept_pool
    if is_forked or pool is None or pool.is_busy or pool.fork_guard.is_inherited:
        task = _WorkerTask(program if is_forked else None)
        pool = BatchWorkers(task, worker_count, start_method, DISPLAY_NAME, not is_forked)
    pool.metrics = metrics.make_pool_metrics()
    return pool, pool.start_epoch(requests, argument, **options)


def _pickle_program(program: WorkerProgram) -> tuple[bytes, list[bytearray]]:
    encoder = Encoder()
    encoder.shares_files = True
    try:
        data, buffers = encoder.encode((get_process_settings(), program))
    except Exception as error:
        error.add_note("while pickling the dataset and fn for the worker processes")
        raise
    return data, list(map(bytearray, buffers))


def set_torch_worker_info(
    worker_id: int, worker_count: int, epoch_seed: EpochSeed, dataset: Any
) -> None:
    """Make `torch.utils.data.get_worker_info` describe this worker, if PyTorch is imported."""
    if "torch" in sys.modules:
        from tfqueues.runners._batches.tensors import set_worker_info

        base_seed = int.from_bytes(hashlib.shake_128(repr(epoch_seed[:3]).encode()).digest(7))
        set_worker_info(worker_id, worker_count, base_seed + worker_id, dataset)


def encode_result(result: BatchResult, seconds: float) -> tuple[Any, ...]:
    """Return `result` as a plain tuple, which pickles faster."""
    if (failure := result.failure) is not None:
        failure = failure._replace(error=PicklableException(failure.error))
    contents = result.batch, result.item_count, result.has_tensors, result.dimensions
    return seconds, *contents, result.skipped, failure


def make_result_decoder(metrics: EpochMetrics) -> Callable[[Any], BatchResult]:
    """Return the inverse of `encode_result`, which also records the duration in `metrics`."""

    def decode_result(fields: tuple[Any, ...]) -> BatchResult:
        result = BatchResult(*fields[1:])
        item_count = result.item_count or 1
        metrics.calls.record(fields[0] / item_count, item_count)
        return result

    return decode_result


@dataclass
class _BuilderProgram:
    """Builds the batch of each request."""

    builder: BatchBuilder
    is_started: bool = False

    def start_in_worker(self, worker_id: int, worker_count: int) -> Callable[[Any], Any]:
        builder = self.builder
        set_torch_worker_info(worker_id, worker_count, builder.epoch_seed, builder.dataset)
        return self.compute_response

    def compute_response(self, request: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the encoded result for the fields of a `BatchRequest`."""
        if not self.is_started:
            self.builder, self.is_started = self.builder.copy_for_worker_process(), True
        started_at = get_time()
        result = self.builder.build_batch(BatchRequest._make(request))
        return encode_result(result, get_time() - started_at)


def _as_plain_request(request: Any) -> Any:
    """Return a `BatchRequest` as a plain tuple, which pickles faster."""
    return tuple(request) if type(request) is BatchRequest else request


class ProcessResults:
    """Results that local worker processes compute.

    Attributes:
        pool: The processes, which a later epoch can reuse unless they were forked.
    """

    def __init__(
        self,
        builder: BatchBuilder,
        requests: Iterator[Any],
        worker_count: int,
        start_method: str,
        prefetch: int,
        metrics: EpochMetrics,
        kept_pool: BatchWorkers | None,
    ) -> None:
        self._decode_result = make_result_decoder(metrics)
        self.pool, self._responses = start_program(
            _BuilderProgram(builder),
            map(_as_plain_request, requests),
            worker_count,
            start_method,
            metrics,
            kept_pool,
            prefetch=prefetch,
            # The read-ahead of an iterable takes memory, and is part of a state.
            groups_requests=builder.dataset is not None,
        )

    def __next__(self) -> BatchResult:
        return self._decode_result(next(self._responses))

    def close(self) -> None:
        self._responses.close()


def make_feed_options(
    builder: BatchBuilder, worker_count: int, pool: WorkerPool, make_thread: ThreadFactory
) -> FeedOptions:
    """Return the options of a feed whose workers in `pool` return encoded results."""
    program = _BuilderProgram(builder)
    return FeedOptions(
        fn=lambda request: (program.compute_response(request),),
        workers=worker_count,
        dispatcher=ProcessDispatcher(pool),
        make_thread=make_thread,
    )
