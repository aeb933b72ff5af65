"""The counters of one epoch of a `Loader`, which `tfqueues.observe` reports."""

from dataclasses import replace

from tfqueues._kernels.waiting.metrics import Meter
from tfqueues._specs.statistics import register_observable
from tfqueues.data._loader.collation import DISPLAY_NAME
from tfqueues.runners._batches.metrics import LoaderMetrics
from tfqueues.runners._executor import FeedStatistics


class EpochMetrics(LoaderMetrics):
    """The counters of one epoch. The time of a batch is divided among its items.

    Attributes:
        reads: The time spent reading an iterable source.
        cpu: The CPU seconds spent computing batches in this process.
        skipped_count: The items that the builder skipped.
        ignored_count: The items that a `Dataset` source skipped.
        relays: Whether the source is another observed component.
    """

    def __init__(self, relays: bool) -> None:
        super().__init__(DISPLAY_NAME, 0)
        self.reads, self.cpu = Meter("source", DISPLAY_NAME), Meter()
        self.meters += (self.reads,)
        self.relays = relays
        self.item_count = self.skipped_count = self.ignored_count = 0
        self.in_processes = False
        self.start_epoch()
        register_observable(self)

    def statistics(self) -> FeedStatistics:
        return replace(
            super().statistics(),
            items=self.item_count,
            source_seconds=self.reads.get_total_seconds(),
            cpu_seconds=self.cpu.total,
            source_latency=self.reads.get_histogram(),
            in_processes=self.in_processes,
        )

    def make_pool_metrics(self) -> LoaderMetrics:
        """Return metrics for a pool of processes, which counts batches and shares `waits`."""
        pool_metrics = LoaderMetrics(DISPLAY_NAME, 0)
        pool_metrics.waits = self.waits
        return pool_metrics
