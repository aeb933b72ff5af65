"""The methods of `Dataset` that limit, check and measure a pipeline."""

from collections.abc import Sequence

from tfqueues import data
from tfqueues._utils.arguments import as_count, as_seconds
from tfqueues.data._dataset_methods.base import DatasetBase
from tfqueues.data._pipeline.statistics import StatsAggregator
from tfqueues.data._pipeline.thread_limits import ThreadPool
from tfqueues.data._transforms.diagnostics import (
    AssertNext,
    BytesProducedStats,
    LatencyStats,
    NonSerializable,
    SetStatsAggregator,
    Sleep,
)
from tfqueues.data._transforms.map import MaxIntraOpParallelism, WithThreadPool


class DiagnosticMethods(DatasetBase):
    """A base class of `Dataset`."""

    def with_thread_pool(self, pool: ThreadPool | int) -> "data.Dataset":
        """Limit the concurrent calls of the earlier threaded `map` stages.

        Args:
            pool: A pool that datasets may share, or the size of a private pool.

        Returns:
            A dataset with the same elements.

        Raises:
            InvalidArgumentError: `pool` is less than 1.
        """
        limit = pool if isinstance(pool, ThreadPool) else as_count(pool, "pool", 1)
        return data.Dataset(WithThreadPool(self.stage, limit))

    def max_intra_op_parallelism(self, threads: int) -> "data.Dataset":
        """Limit BLAS and OpenMP while the functions of the earlier `map` stages run.

        Args:
            threads: The maximum number of threads. For BLAS, it applies to the whole process.

        Returns:
            A dataset with the same elements.

        Raises:
            InvalidArgumentError: `threads` is less than 1.
        """
        return data.Dataset(MaxIntraOpParallelism(self.stage, as_count(threads, "threads", 1)))

    def sleep(self, sleep_microseconds: float) -> "data.Dataset":
        """Wait before reading each element.

        Args:
            sleep_microseconds: The delay in microseconds.

        Returns:
            A dataset with the same elements.

        Raises:
            InvalidArgumentError: `sleep_microseconds` is negative.
        """
        seconds = as_seconds(sleep_microseconds, "sleep_microseconds") / 1e6
        return data.Dataset(Sleep(self.stage, seconds))

    def assert_next(self, transformations: Sequence[str]) -> "data.Dataset":
        """Make `iter` raise `InvalidArgumentError` unless certain stages follow.

        Args:
            transformations: The methods or names of the next stages, as in `["map", "batch"]`.

        Returns:
            A dataset with the same elements.
        """
        names = [transformations] if isinstance(transformations, str) else transformations
        return data.Dataset(AssertNext(self.stage, tuple(names)))

    def non_serializable(self) -> "data.Dataset":
        """Make `serialize` raise `FailedPreconditionError` for this pipeline.

        Returns:
            A dataset with the same elements.
        """
        return data.Dataset(NonSerializable(self.stage))

    def latency_stats(self, tag: str) -> "data.Dataset":
        """Record the seconds that each element takes to arrive.

        Args:
            tag: The name of the histogram in the `StatsAggregator`.

        Returns:
            A dataset with the same elements.
        """
        return data.Dataset(LatencyStats(self.stage, tag))

    def bytes_produced_stats(self, tag: str) -> "data.Dataset":
        """Record the size of each element in bytes.

        Args:
            tag: The name of the histogram in the `StatsAggregator`.

        Returns:
            A dataset with the same elements.
        """
        return data.Dataset(BytesProducedStats(self.stage, tag))

    def set_stats_aggregator(self, aggregator: StatsAggregator, prefix: str = "") -> "data.Dataset":
        """Collect the values of the earlier `*_stats` stages, which otherwise record nothing.

        Args:
            aggregator: The aggregator that receives the values.
            prefix: If not empty, each tag becomes "prefix/tag".

        Returns:
            A dataset with the same elements.

        Raises:
            TypeError: `aggregator` is not a `StatsAggregator`.
        """
        if not isinstance(aggregator, StatsAggregator):
            raise TypeError(f"aggregator must be a StatsAggregator, got {aggregator!r}.")
        return data.Dataset(SetStatsAggregator(self.stage, aggregator, prefix))
