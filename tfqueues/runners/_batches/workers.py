"""`BatchWorkers`: a pool of processes that compute the batches of successive epochs."""

import math
import multiprocessing.util
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

import cloudpickle

from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.statistics import register_observable
from tfqueues._utils.forks import ForkGuard
from tfqueues.errors import CancelledError, FailedPreconditionError
from tfqueues.runners._batches.connection import WorkerConnection
from tfqueues.runners._batches.epoch import BatchIterator, EpochOptions
from tfqueues.runners._batches.metrics import LoaderMetrics
from tfqueues.runners._batches.segment_cache import SegmentCache, get_segment_cache
from tfqueues.runners._batches.task import BatchTask, EpochStart
from tfqueues.runners._executor import FeedStatistics
from tfqueues.runners._processes.child import EXIT_TIMEOUT_SECONDS

# How long a worker may take to finish its batch and run its finalizers, before it is killed. As in
# PyTorch, so that ending the workers does not interrupt a dataset that writes or holds a lock.
GRACEFUL_EXIT_TIMEOUT_SECONDS = 5.0


class BatchWorkers:
    """Runs `task` in `worker_count` processes, for one epoch at a time.

    Args:
        task: What each process runs.
        worker_count: The number of processes.
        context: A `multiprocessing` context or start method.
        display_name: The name of the owner in messages and reports.
        keeps_workers: Whether the processes stay alive between epochs.
        is_observed: Whether `metrics` is registered with `tfqueues.observe`.
        metrics: Where to record the timings, if they outlive the pool.

    Attributes:
        is_busy: Whether an epoch is running.
        segment_cache: An owner that replaces its pool keeps this, so that the memory is reused.
    """

    def __init__(
        self,
        task: BatchTask,
        worker_count: int,
        context: BaseContext | str = "fork",
        display_name: str = "Loader",
        keeps_workers: bool = False,
        is_observed: bool = False,
        metrics: LoaderMetrics | None = None,
    ) -> None:
        self.task, self.worker_count, self.display_name = task, worker_count, display_name
        self.fork_guard = ForkGuard(f"The {display_name}'s iterator")
        self._context, self._keeps_workers = context, keeps_workers
        start_method = context if isinstance(context, str) else context.get_start_method()
        self.is_forking = start_method == "fork"
        self._workers: list[WorkerConnection] = []
        self.metrics = metrics or LoaderMetrics(display_name, worker_count)
        self._lock = threading.RLock()
        self._get_iterator: Any = lambda: None
        self._epoch_count = 0
        self.is_busy = False
        self.segment_cache = get_segment_cache()
        self._terminator = _WorkerTerminator(self._workers, self.segment_cache)
        # At exit, this runs before `multiprocessing` terminates its daemonic children. It never
        # runs in a forked child.
        multiprocessing.util.Finalize(self, self._terminator.end_workers, exitpriority=0)
        if is_observed:
            register_observable(self.metrics)

    @property
    def process_ids(self) -> list[int]:
        return [worker.process.process_id for worker in self._workers]

    def start_epoch(
        self,
        requests: Iterator[Any],
        argument: Any = None,
        *,
        prefetch: int = 2,
        groups_requests: bool = True,
        timeout: float | None = None,
        in_order: bool = True,
        first_worker_id: int = 0,
        groupable_count: float = math.inf,
    ) -> BatchIterator:
        """End the running epoch, if any, and return the batches of a new one.

        Args:
            requests: Read and pickled in the consumer's thread, and assigned to the workers in
                round-robin order. An exhausted worker is skipped. After `NO_REQUEST`, reading
                pauses until the next call of `next`.
            argument: Sent to `task.start_epoch` in each worker.
            prefetch: The number of messages in flight for each worker.
            groups_requests: Whether a message may hold several requests if batches are cheap.
            timeout: The maximum seconds that `next` waits for a batch.
            in_order: Whether batches are delivered in the order of `requests`.
            first_worker_id: The worker of the first request.
            groupable_count: The number of leading requests that groups may read further ahead.
        """
        self.fork_guard.check_process()
        if (previous := self._get_iterator()) is not None:
            message = f"This iterator of the {self.display_name} was replaced by a newer one."
            previous.close(FailedPreconditionError(message))
        self._epoch_count += 1
        start_message = EpochStart(self._epoch_count, prefetch, cloudpickle.dumps(argument))
        options = EpochOptions(
            prefetch, groups_requests, timeout, in_order, first_worker_id, groupable_count
        )
        iterator = BatchIterator(self, iter(requests), start_message, options)
        self._get_iterator, self.is_busy = weakref.ref(iterator), True
        self.metrics.start_epoch()
        try:
            iterator.start(self.worker_count)
        except BaseException:
            self.close()
            raise
        return iterator

    def get_worker(self, worker_id: int) -> WorkerConnection:
        """Return a worker, and start it if it is the first that is not running."""
        if worker_id == len(self._workers):
            arguments = self.task, worker_id, self.worker_count, self.display_name
            free_segments = []
            if self.is_forking:
                free_segments = self.segment_cache.pop_share(self.worker_count - worker_id)
            self._workers.append(
                WorkerConnection(self._context, *arguments, self.metrics.calls, free_segments)
            )
        return self._workers[worker_id]

    def end_epoch(self, may_be_hung: bool) -> None:
        """Release the results of the epoch, and end the processes unless they are kept."""
        with self._lock:
            self.is_busy = False
            self.metrics.end_epoch()
            for worker in self._workers:
                worker.end_epoch()
            self._terminator.may_be_hung = may_be_hung
            if not self._keeps_workers:
                self._terminator.end_workers()

    def close(self, reason: str = "was closed") -> None:
        """End the processes, from any thread. A later `start_epoch` starts new ones."""
        if self.fork_guard.is_inherited:
            return
        if (iterator := self._get_iterator()) is not None:
            iterator.close(CancelledError(f"The {self.display_name} {reason} during an epoch."))
        with self._lock:
            self._terminator.end_workers()

    def statistics(self) -> FeedStatistics:
        """Return the counters of all epochs. An item is a batch."""
        self.metrics.worker_count = self.worker_count
        return self.metrics.statistics()


@dataclass
class _WorkerTerminator:
    """Ends the workers of a pool, also after the pool is freed.

    Attributes:
        may_be_hung: Whether the latest epoch ended while the consumer waited for a batch, as after
            Ctrl-C or a timeout. The workers are then killed sooner.
    """

    workers: list[WorkerConnection]
    segment_cache: SegmentCache
    may_be_hung: bool = False

    def end_workers(self) -> None:
        ending_workers, self.workers[:] = self.workers[:], []
        timeout = EXIT_TIMEOUT_SECONDS if self.may_be_hung else GRACEFUL_EXIT_TIMEOUT_SECONDS
        deadline = get_time() + timeout
        for worker in ending_workers:
            worker.channel.disconnect()
        for worker in ending_workers:
            worker.process.join_or_kill(deadline)
            self.segment_cache.add_segments(worker.channel.segments.values())
            worker.channel.close()
