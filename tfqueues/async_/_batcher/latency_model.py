"""The prediction of batch times, with which a `Batcher` follows its `latency_target`."""

import math
import threading
from typing import Any

from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._utils.arguments import UNBOUNDED
from tfqueues.resources.batching._kernels.backlog import Backlog
from tfqueues.resources.batching._options import BatchOptions

# The weight of the latest batch in the moving averages.
_SMOOTHING = 0.15
# A batch counts as at most this multiple of its prediction, so that a pause rejects few requests.
_MAX_PREDICTION_RATIO = 3
# After this long without a batch, the estimates are discarded, and any request is accepted.
_ESTIMATE_LIFETIME_SECONDS = 1.0


def count_work(requests: list[Any]) -> int:
    """Return the number of tokens in `requests`. A request with no length counts as one."""
    return sum(request.size or 1 for request in requests)


class LatencyModel:
    """Fits `seconds = overhead + slope * work` to recent batches, and updates the backlog.

    Each step of a generator counts as a batch.
    """

    def __init__(
        self, backlog: Backlog, options: BatchOptions, target_seconds: float, concurrency: int
    ) -> None:
        self._backlog, self._options = backlog, options
        self._target_seconds, self._concurrency = target_seconds, concurrency
        self._lock = threading.Lock()
        self._sample_count = -1  # The first batch includes the warm-up of `fn`, and is ignored.
        self._running_count = 0
        self._mean_work = self._mean_seconds = self._mean_size = 0.0
        self._variance = self._covariance = 0.0
        self._overhead = self._slope = 0.0
        self._has_overhead_estimate = False

    def start_batch(self, work: int) -> None:
        backlog, now = self._backlog, get_time()
        with self._lock:
            self._running_count += 1
            if now >= backlog.estimate_expiry:
                self._sample_count = min(self._sample_count, 0)
            else:
                backlog.estimate_expiry = math.inf
            if self._running_count == self._concurrency:
                backlog.busy_until = now + self._predict_seconds(work) / self._concurrency

    def finish_batch(self, work: int, size: int, seconds: float) -> None:
        backlog = self._backlog
        with self._lock:
            self._running_count -= 1
            self._sample_count += 1
            backlog.busy_until = 0
            if self._sample_count > 0:
                self._add_sample(work, size, seconds)
                self._update_backlog(work, size)

    def _predict_seconds(self, work: float) -> float:
        return self._overhead + self._slope * work

    def _add_sample(self, work: int, size: int, seconds: float) -> None:
        if self._sample_count > 1:
            seconds = min(seconds, _MAX_PREDICTION_RATIO * max(self._predict_seconds(work), 1e-4))
        weight = max(_SMOOTHING, 1 / self._sample_count)
        work_error, time_error = work - self._mean_work, seconds - self._mean_seconds
        self._mean_work += weight * work_error
        self._mean_seconds += weight * time_error
        self._mean_size += weight * (size - self._mean_size)
        self._variance = (1 - weight) * (self._variance + weight * work_error**2)
        self._covariance = (1 - weight) * (self._covariance + weight * work_error * time_error)
        # Batches of nearly equal work do not determine the overhead, which is then unchanged.
        if self._variance > (0.1 * self._mean_work) ** 2:
            slope = self._covariance / self._variance
            self._overhead = self._mean_seconds - slope * self._mean_work
            self._has_overhead_estimate = True
        self._overhead = min(max(self._overhead, 0), self._mean_seconds)
        self._slope = max((self._mean_seconds - self._overhead) / self._mean_work, 1e-12)

    def _update_backlog(self, work: int, size: int) -> None:
        backlog, options, overhead = self._backlog, self._options, self._overhead
        # A request waits for the running batch and then for its own, so each gets half the target.
        # A batch that is mostly overhead is not made smaller, which would only lengthen the queue.
        max_work = max(self._target_seconds / 2 - overhead, overhead) / self._slope
        if size == 1 and not self._has_overhead_estimate:
            max_work = max(max_work, 2 * work)
        backlog.max_work = int(min(max(max_work, 1), UNBOUNDED))
        full_work = min(
            backlog.max_work, options.tokens, options.size * self._mean_work / self._mean_size
        )
        batch_work = max(self._mean_work, full_work / 2)
        backlog.seconds_per_work = (self._slope + overhead / batch_work) / self._concurrency
        backlog.overhead_seconds, backlog.batch_seconds = overhead, self._mean_seconds
        backlog.estimate_expiry = (
            math.inf if self._running_count else get_time() + _ESTIMATE_LIFETIME_SECONDS
        )
