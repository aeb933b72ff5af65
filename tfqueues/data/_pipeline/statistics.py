"""The timings of each stage of an iteration, and the aggregator of the `*_stats` stages."""

import threading
from dataclasses import dataclass, field
from typing import Any

from tfqueues._kernels.waiting.metrics import Meter
from tfqueues._specs.statistics import Histogram, Statistics, mark_cumulative, mark_gauge
from tfqueues._utils.arguments import as_count
from tfqueues.runners._kernels.worker_timer import FeedMetrics


@dataclass(frozen=True)
class StageStatistics(Statistics):
    """A snapshot of the counters of one stage, from `DatasetIterator.statistics`."""

    name: str
    """The stage's name in errors and reports, such as "map(decode)"."""
    kind: str
    """The name of the method that created the stage, such as "map"."""
    elements: int = field(metadata=mark_cumulative("throughput"))
    """Number of elements that the stage has produced."""
    workers: int = field(metadata=mark_gauge("workers"))
    """Current number of workers. With 0, the stage runs on the thread that reads it."""
    own_seconds: float = field(compare=False, kw_only=True, metadata=mark_cumulative("busy"))
    """Total seconds spent in the stage, excluding its inputs and summed over its workers."""
    read_seconds: float = field(compare=False, kw_only=True, metadata=mark_cumulative())
    """Total seconds that the stage's consumer waited for it."""
    cpu_seconds: float = field(compare=False, kw_only=True, metadata=mark_cumulative())
    """CPU seconds of the stage's worker threads. Processes are not measured."""
    latency: Histogram = field(compare=False, kw_only=True, metadata=mark_cumulative("latency"))
    """Seconds that the stage's consumer waited for each element."""
    in_processes: bool = field(kw_only=True)
    """Whether the workers are processes."""


class StageMeter:
    """Records the timings of one stage during one iteration."""

    def __init__(self, name: str, kind: str, input_meters: "list[StageMeter]") -> None:
        self._name, self._kind, self._input_meters = name, kind, input_meters
        display_name = f"Stage {name!r}"
        self.reads = Meter("read", display_name)
        self.feed_metrics = FeedMetrics(display_name)
        self.feed_metrics.reads.is_traced = False  # The input's meter already traces these reads.
        self.worker_count = 0
        self.in_processes = False

    def get_statistics(self, elapsed_seconds: float) -> StageStatistics:
        read_seconds = self.reads.get_total_seconds()
        if self.worker_count:
            own_seconds = self.feed_metrics.calls.get_total_seconds()
        else:
            input_seconds = sum(meter.reads.get_total_seconds() for meter in self._input_meters)
            own_seconds = max(read_seconds - input_seconds, 0)
        return StageStatistics(
            self._name,
            self._kind,
            self.reads.count,
            self.worker_count,
            seconds=elapsed_seconds,
            own_seconds=own_seconds,
            read_seconds=read_seconds,
            cpu_seconds=self.feed_metrics.cpu.total,
            latency=self.reads.get_histogram(),
            in_processes=self.in_processes,
        )


class StatsAggregator:
    """Keeps a histogram for each tag, over all iterations of the datasets that use it.

    Attach it with `Dataset.set_stats_aggregator`. Threads may share an aggregator. An unpickled
    copy is empty.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._meters: dict[str, Meter] = {}
        self._writer: Any = None
        self._write_interval = 1

    def record(self, tag: str, value: float, times: int = 1) -> None:
        """Add a value to a histogram.

        Args:
            tag: The name of the histogram, which is created on first use.
            value: The value to add.
            times: The number of times to count `value`.
        """
        with self._lock:
            meter = self._meters.get(tag) or self._meters.setdefault(tag, Meter())
            meter.record(value, times)
            mean, count = meter.total / meter.count, meter.count
        if self._writer is not None and count % self._write_interval < times:
            self._writer.add_scalar(tag, mean, count)

    def summary(self) -> dict[str, Histogram]:
        """Return a snapshot of the recorded values.

        Returns:
            The histogram of each tag. Latencies are in seconds, and sizes in bytes.
        """
        with self._lock:
            return {tag: meter.get_histogram() for tag, meter in self._meters.items()}

    def set_summary_writer(self, writer: Any, every: int = 100) -> None:
        """Send the running mean of each tag to a writer, such as TensorBoard's `SummaryWriter`.

        Args:
            writer: An object whose `add_scalar(tag, mean, count)` method is called.
            every: The number of values of a tag between two calls.

        Raises:
            TypeError: `writer` has no `add_scalar` method.
            InvalidArgumentError: `every` is less than 1.
        """
        if not hasattr(writer, "add_scalar"):
            raise TypeError(f"writer must have an add_scalar method, got {writer!r}.")
        self._write_interval, self._writer = as_count(every, "every", 1), writer

    def __reduce__(self) -> tuple[Any, ...]:
        return StatsAggregator, ()
