"""Stages that yield their input unchanged, and measure, delay or validate the pipeline."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from tfqueues._kernels.waiting.primitives import sleep
from tfqueues.data._pipeline.blocks import ElementBlock, get_element_bytes
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import Cursor, Stage, Transform, TransformCursor
from tfqueues.data._pipeline.statistics import StatsAggregator
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError


@dataclass(frozen=True, eq=False)
class PassThrough(Transform):
    """Base class of the stages whose output is their input."""

    shardable = True

    def open(self, context: Context) -> Cursor:
        return PassThroughCursor(self, context)

    def cardinality(self) -> int:
        return self.input.cardinality()

    @property
    def is_elementwise(self) -> bool:
        return True


class PassThroughCursor(TransformCursor):
    def read(self, limit: int) -> ElementBlock:
        return self.input.read(limit)


@dataclass(frozen=True, eq=False)
class Sleep(PassThrough):
    kind = "sleep"
    tuning_fields = ("seconds",)
    seconds: float

    def open(self, context: Context) -> Cursor:
        return SleepCursor(self, context)


class SleepCursor(TransformCursor):
    def __init__(self, stage: Sleep, context: Context) -> None:
        super().__init__(stage, context)
        self.seconds = stage.seconds

    def read(self, limit: int) -> ElementBlock:
        sleep(self.seconds)  # Unlike `time.sleep`, this ends when the worker thread is stopped.
        return self.input.read(1)


@dataclass(frozen=True, eq=False)
class AssertNext(PassThrough):
    kind = "assert_next"
    transformations: tuple[str, ...]

    def check_downstream_stages(self, downstream_stages: Sequence[Stage]) -> None:
        matches = [
            name == stage.label or _normalize_name(name) == _normalize_name(stage.kind)
            for name, stage in zip(self.transformations, downstream_stages, strict=False)
        ]
        if sum(matches) < len(self.transformations):
            raise InvalidArgumentError(
                f"assert_next expected {list(self.transformations)}, "
                f"but the next stages are {[stage.kind for stage in downstream_stages]}."
            )


def _normalize_name(name: str) -> str:
    """Make tf.data's "FlatMap" equal to "flat_map"."""
    return name.replace("_", "").lower()


class NonSerializable(PassThrough):
    kind = "non_serializable"

    def __reduce__(self) -> NoReturn:
        raise FailedPreconditionError("The pipeline is marked as non_serializable.")

    def __copy__(self) -> "NonSerializable":
        return NonSerializable(self.input, label=self.label)


@dataclass(frozen=True, eq=False)
class SetStatsAggregator(PassThrough):
    kind = "set_stats_aggregator"
    tuning_fields = ("aggregator", "prefix")
    aggregator: StatsAggregator
    prefix: str

    def open(self, context: Context) -> Cursor:
        context = context.with_options(statistics=(self.aggregator, self.prefix))
        return PassThroughCursor(self, context)


@dataclass(frozen=True, eq=False)
class LatencyStats(PassThrough):
    kind = "latency_stats"
    tuning_fields = ("tag",)
    tag: str

    def open(self, context: Context) -> Cursor:
        if "statistics" in context.options:
            return StatsRecordingCursor(self, context)
        return PassThroughCursor(self, context)

    def measure_block(self, block: ElementBlock, seconds: float) -> list[tuple[float, int]]:
        """Return (value, element count) pairs for a `block` that took `seconds` to read."""
        return [(seconds / len(block), len(block))]


class BytesProducedStats(LatencyStats):
    kind = "bytes_produced_stats"

    def measure_block(self, block: ElementBlock, seconds: float) -> list[tuple[float, int]]:
        return [(get_element_bytes(element), 1) for element in block]


class StatsRecordingCursor(TransformCursor):
    def __init__(self, stage: LatencyStats, context: Context) -> None:
        super().__init__(stage, context)
        self.stage = stage
        self.aggregator, prefix = context.options["statistics"]
        self.tag = f"{prefix}/{stage.tag}" if prefix else stage.tag

    def read(self, limit: int) -> ElementBlock:
        started_at = time.perf_counter()
        if block := self.input.read(limit):
            for value, count in self.stage.measure_block(block, time.perf_counter() - started_at):
                self.aggregator.record(self.tag, value, count)
        return block
