"""`workers="auto"`: doubles the number of workers for as long as the throughput rises."""

import operator
import sys
from collections.abc import Callable
from typing import NamedTuple

from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._utils.cpu_quota import get_core_count
from tfqueues.resources.queues._kernels.store import QueueStore
from tfqueues.runners._kernels.sequencer import Sequencer, Worker

MAX_TUNED_WORKERS = 256
TUNING_INTERVAL_SECONDS = 0.02
# A rate is measured over at least this many seconds, and this many calls for each worker.
_MIN_WINDOW_SECONDS = 0.08
_MIN_CALLS_PER_WORKER = 3
# A trial with more workers is reverted unless it raises the throughput by this factor.
_MIN_SPEEDUP = 1.08
# The delay after a reverted trial, which doubles each time.
_INITIAL_BACKOFF_SECONDS = 1.0


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def is_gil_held(wakeup_delays: list[float]) -> bool:
    """Infer from the seconds by which sleeps overran whether Python code keeps the GIL busy.

    Only then must a thread that wakes up wait for the switch interval.
    """
    median_delay = sorted(wakeup_delays)[len(wakeup_delays) // 2] if has_gil() else 0.0
    return median_delay > sys.getswitchinterval() / 2


class _Counters(NamedTuple):
    time: float
    item_count: float
    call_count: float
    cpu_seconds: float
    blocked_seconds: float
    """Time in the source or waiting for capacity, which more workers cannot reduce."""


class _Baseline(NamedTuple):
    worker_count: int
    items_per_second: float


class WorkerCountTuner:
    """Chooses the number of workers of a feed by trials.

    Attributes:
        workers: The workers that have not been asked to stop.
    """

    def __init__(
        self, sequencer: Sequencer, store: QueueStore, get_progress: Callable[[], int]
    ) -> None:
        self._sequencer, self._store, self._get_progress = sequencer, store, get_progress
        self.workers = list(sequencer.workers)
        self._window_start = self._read_counters()
        self._updated_at = self._window_start.time
        self._wakeup_delays: list[float] = []
        self._baseline: _Baseline | None = None  # From before the current trial, if there is one.
        self._backoff_seconds, self._next_trial_at = _INITIAL_BACKOFF_SECONDS, 0.0

    def _read_counters(self) -> _Counters:
        metrics = self._sequencer.feed_metrics
        blocked_seconds = max(
            metrics.reads.get_total_seconds(), self._store.producer_waits.get_covered_seconds()
        )
        return _Counters(
            get_time(),
            self._get_progress(),
            metrics.calls.count,
            metrics.cpu.total,
            blocked_seconds,
        )

    def adjust_workers(self) -> list[Worker]:
        """Return the new workers to start. Call this every `TUNING_INTERVAL_SECONDS`."""
        counters = self._read_counters()
        wakeup_delay = counters.time - self._updated_at - TUNING_INTERVAL_SECONDS
        self._wakeup_delays[:] = *self._wakeup_delays[-8:], wakeup_delay
        self._updated_at = counters.time
        seconds, item_count, call_count, cpu_seconds, blocked_seconds = map(
            operator.sub, counters, self._window_start
        )
        worker_count = len(self.workers)
        if seconds < _MIN_WINDOW_SECONDS or call_count < _MIN_CALLS_PER_WORKER * worker_count:
            return []
        self._window_start, baseline, self._baseline = counters, self._baseline, None
        items_per_second = item_count / seconds
        if baseline is not None and items_per_second < _MIN_SPEEDUP * baseline.items_per_second:
            while len(self.workers) > baseline.worker_count:
                self.workers.pop().stop_requested = True
            self._next_trial_at = counters.time + self._backoff_seconds
            self._backoff_seconds *= 2
            return []
        busy_cores = cpu_seconds / seconds
        is_cpu_bound = busy_cores > 0.92 * get_core_count() or (
            busy_cores > 0.9 and is_gil_held(self._wakeup_delays)
        )
        if is_cpu_bound or blocked_seconds > 0.8 * seconds or counters.time < self._next_trial_at:
            return []
        scales_linearly = baseline is not None and (
            items_per_second / worker_count
            > 0.9 * baseline.items_per_second / baseline.worker_count
        )
        growth_factor = 4 if scales_linearly and busy_cores < 0.1 else 2
        target_count = min(growth_factor * worker_count, MAX_TUNED_WORKERS)
        new_workers = [self._sequencer.add_worker() for _ in range(target_count - worker_count)]
        self.workers += filter(None, new_workers)
        self._baseline = _Baseline(worker_count, items_per_second) if new_workers else None
        return self.workers[worker_count:]
