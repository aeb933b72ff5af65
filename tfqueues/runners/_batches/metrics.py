"""`LoaderMetrics`: the timings of a loader, as `tfqueues.observe` reads them."""

from tfqueues._kernels.waiting.metrics import Meter
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues.runners._executor import FeedStatistics


class LoaderMetrics:
    """The timings of the epochs of one loader. An item is a batch.

    Attributes:
        calls: The time spent computing batches.
        meters: The meters whose open spans `observe.stalls` lists.
    """

    relays = False

    def __init__(self, display_name: str, worker_count: int) -> None:
        self.display_name, self.worker_count = display_name, worker_count
        self.calls = Meter("fn", display_name)
        self.waits = Meter("wait for data", display_name)
        self.meters: tuple[Meter, ...] = self.calls, self.waits
        self._epoch_started_at: float | None = None
        self._earlier_seconds = 0.0

    @property
    def has_ended(self) -> bool:
        return self._epoch_started_at is None

    def start_epoch(self) -> None:
        self._earlier_seconds, self._epoch_started_at = self._get_seconds(), get_time()

    def end_epoch(self) -> None:
        self._earlier_seconds, self._epoch_started_at = self._get_seconds(), None

    def statistics(self) -> FeedStatistics:
        return FeedStatistics(
            self.worker_count,
            self.calls.count,
            seconds=self._get_seconds(),
            source_seconds=0.0,
            fn_seconds=self.calls.get_total_seconds(),
            cpu_seconds=0.0,
            source_latency=Meter().get_histogram(),
            fn_latency=self.calls.get_histogram(),
            in_processes=self.worker_count > 0,
        )

    def _get_seconds(self) -> float:
        started_at = self._epoch_started_at
        return self._earlier_seconds + (0 if started_at is None else get_time() - started_at)
