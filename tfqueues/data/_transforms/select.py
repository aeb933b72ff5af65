"""Stages that drop elements by their position, at random, or because they failed."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from tfqueues.data._pipeline.blocks import ElementBlock, select_elements
from tfqueues.data._pipeline.context import Context, SeedState
from tfqueues.data._pipeline.stage import (
    INFINITE_CARDINALITY,
    UNKNOWN_CARDINALITY,
    Cursor,
    Stage,
    Transform,
    TransformCursor,
)
from tfqueues.data._sources.memory import Range, Reordering


@dataclass(frozen=True, eq=False)
class Stride(Reordering):
    """Selects the elements at the positions of a slice. Errors have no position, and propagate."""

    tuning_fields = ("inner_rewriter",)
    start: int = 0
    stop: int | None = None
    step: int = 1
    inner_rewriter: Callable[[Context, Stage], Stage] | None = None
    """Validates or replaces each inner dataset that an upstream stage opens."""

    def open(self, context: Context) -> Cursor:
        if self.inner_rewriter is not None:
            rewriters = context.options.get("inner_rewriters", ())
            rewrite = partial(self.inner_rewriter, context)
            context = context.with_options(inner_rewriters=(*rewriters, rewrite))
        return StrideCursor(self, context)

    def cardinality(self) -> int:
        count = self.input.cardinality()
        if count == UNKNOWN_CARDINALITY or (count == INFINITE_CARDINALITY and self.stop is None):
            return 0 if self.stop == 0 else count
        stop = min(
            bound
            for bound in (count, self.stop)
            if bound is not None and bound != INFINITE_CARDINALITY
        )
        return max(0, -((self.start - stop) // self.step))

    def fuse(self) -> Stage:
        if type(self.input) is Range:
            numbers = self.input.numbers[self.start : self.stop : self.step]
            return replace(self.input, numbers=numbers)
        return super().fuse()


class Take(Stride):
    kind = "take"


class Skip(Stride):
    kind = "skip"


class Shard(Stride):
    kind = "shard"

    def open(self, context: Context) -> Cursor:
        # The input must be the same for all shards.
        return super().open(context.with_options(inner_salt=()))

    @property
    def shard_key(self) -> tuple[int, ...]:
        return self.step, self.start


class StrideCursor(TransformCursor):
    state_attributes = ("input", "input_count")
    state_keys: ClassVar[Mapping[str, str]] = {"input_count": "seen"}

    def __init__(self, stage: Stride, context: Context) -> None:
        super().__init__(stage, context)
        self.stage = stage
        self.input_count = 0
        self.read_ahead_count = stage.get_read_ahead_count()

    def read(self, limit: int) -> ElementBlock:
        start, stop, step = self.stage.start, self.stage.stop, self.stage.step
        while stop is None or self.input_count < stop:
            skip_count = (
                start - self.input_count
                if self.input_count < start
                else (start - self.input_count) % step
            )
            read_size = min(skip_count + (limit - 1) * step + 1, max(limit, self.read_ahead_count))
            block = self.input.read(
                read_size if stop is None else min(read_size, stop - self.input_count)
            )
            if not block:
                break
            self.input_count += len(block)
            if skip_count < len(block):
                return (
                    block[skip_count:]
                    if step == 1
                    else select_elements(block, np.arange(skip_count, len(block), step))
                )
        return []


@dataclass(frozen=True, eq=False)
class Sample(Reordering):
    kind = "sample"
    shardable = True
    rate: float
    random: SeedState

    def open(self, context: Context) -> Cursor:
        return SampleCursor(self, context)


class SampleCursor(TransformCursor):
    state_attributes = ("input", "rng")

    def __init__(self, stage: Sample, context: Context) -> None:
        super().__init__(stage, context)
        self.rate = stage.rate
        self.rng = context.make_rng(stage.random)

    def read(self, limit: int) -> ElementBlock:
        while block := self.input.read(limit):
            kept_indices = np.flatnonzero(self.rng.random(len(block)) < self.rate)
            if len(kept_indices):
                return select_elements(block, kept_indices)
        return []


@dataclass(frozen=True, eq=False)
class IgnoreErrors(Transform):
    kind = "ignore_errors"
    tuning_fields = ("log_warning",)
    shardable = True
    log_warning: bool

    def open(self, context: Context) -> Cursor:
        return IgnoreErrorsCursor(self, context)

    def get_read_ahead_count(self) -> int:
        return self.input.get_read_ahead_count()


class IgnoreErrorsCursor(TransformCursor):
    def __init__(self, stage: IgnoreErrors, context: Context) -> None:
        super().__init__(stage, context)
        self.log_warning = stage.log_warning
        self.shared = context.shared

    def read(self, limit: int) -> ElementBlock:
        while True:
            try:
                return self.input.read(limit)
            except Exception as error:
                self.shared.count_ignored_error()
                # The traceback forms a reference cycle that would keep a whole block alive.
                error.with_traceback(None)
                if self.log_warning:
                    notes = "; ".join(getattr(error, "__notes__", ()))
                    logging.getLogger("tfqueues.data").warning("Ignored %r %s", error, notes)
