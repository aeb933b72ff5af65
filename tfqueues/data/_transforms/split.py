"""Rejects a split by position of a dataset whose order varies between iterations."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from tfqueues._utils.bytecode import reads_first_parameter
from tfqueues._utils.code_references import get_closure_values
from tfqueues.data._pipeline.context import Context, SeedState, WorkerLost
from tfqueues.data._pipeline.stage import Stage
from tfqueues.data._sources.memory import Range
from tfqueues.data._transforms.batch import Batch, Unbatch
from tfqueues.data._transforms.cache import Cache
from tfqueues.data._transforms.combine import Zip
from tfqueues.data._transforms.elementwise import Filter
from tfqueues.data._transforms.interleave import Interleave
from tfqueues.data._transforms.order_analysis import (
    get_seed_state,
    is_unordered,
    is_unseeded,
    iter_random_order_stages,
)
from tfqueues.data._transforms.repeat import Repeat
from tfqueues.data._transforms.select import Stride
from tfqueues.data._transforms.snapshot.stage import Snapshot
from tfqueues.errors import InvalidArgumentError


@dataclass
class SelectedRanges:
    """Bounds of the ranges of positions that were selected from one stage's output."""

    max_start: float = 0
    min_stop: float = math.inf

    @property
    def has_disjoint_ranges(self) -> bool:
        return self.min_stop <= self.max_start

    def add_range(self, start: float, stop: float) -> None:
        self.max_start, self.min_stop = max(self.max_start, start), min(self.min_stop, stop)


_selected_ranges: WeakKeyDictionary[SeedState | Stage, SelectedRanges] = WeakKeyDictionary()
_index_predicates: WeakKeyDictionary[SeedState | Stage, object] = WeakKeyDictionary()


def register_selection(selection: Stride) -> Stride:
    """Record the range of `selection`, and return the stage that replaces it.

    Raises `InvalidArgumentError` if `selection` and an earlier one are disjoint ranges of an order
    that varies.
    """
    if _repeats_indefinitely(selection):
        return selection
    random_stages = set(iter_random_order_stages(selection))
    # One iteration may reach a stage twice, as in `zip(dataset, dataset.skip(1))`.
    spans: dict[Stage, tuple[float, float]] = {}
    for stage, start, stop in _iter_input_ranges(selection, 0, math.inf, random_stages):
        other_start, other_stop = spans.get(stage, (start, stop))
        spans[stage] = min(start, other_start), max(stop, other_stop)
    interleave_ranges = []
    for stage, span in spans.items():
        ranges = _selected_ranges.setdefault(_get_order_key(stage), SelectedRanges())
        if isinstance(stage, Interleave) and not is_unordered(stage):
            interleave_ranges.append(ranges)
        else:
            candidate = replace(ranges)
            candidate.add_range(*span)
            if candidate.has_disjoint_ranges:
                raise _make_overlap_error(stage)
        ranges.add_range(*span)
    if not interleave_ranges:
        return selection
    return replace(selection, inner_rewriter=partial(_check_inner_order, interleave_ranges))


def register_filter(selection: Filter) -> Filter:
    """Return `selection`, and record its predicate if that tests the index of an `enumerate`.

    Raises `InvalidArgumentError` if another predicate tests the indices of an order that varies.
    """
    pairs = selection.input
    while pairs.kind == "prefetch":
        (pairs,) = pairs.inputs
    is_enumerated = isinstance(pairs, Zip) and isinstance(pairs.datasets[0], Range)
    if not is_enumerated or _repeats_indefinitely(pairs) or not reads_first_parameter(selection.fn):
        return selection
    predicate = _identify_function(selection.fn)
    for stage, *_ in _iter_input_ranges(pairs, 0, math.inf, set(iter_random_order_stages(pairs))):
        is_varying = is_unordered(stage) or not isinstance(stage, Interleave)
        if (
            is_varying
            and _index_predicates.setdefault(_get_order_key(stage), predicate) != predicate
        ):
            raise _make_overlap_error(stage, "Two filters on the index of enumerate")
    return selection


def _identify_function(fn: Callable[..., Any]) -> object:
    """Return a value that is equal for the functions that one expression creates in each epoch."""
    if isinstance(fn, partial):
        code, values = _identify_function(fn.func), [*fn.args, *fn.keywords.values()]
    elif isinstance(fn, FunctionType):
        code, values = fn.__code__, [*get_closure_values(fn).values(), *(fn.__defaults__ or ())]
    else:
        return id(getattr(fn, "__self__", fn)), getattr(fn, "__name__", None)
    return code, [value if isinstance(value, int | float | str) else id(value) for value in values]


def _repeats_indefinitely(pipeline: Stage) -> bool:
    """Return whether every element occurs in every long enough range."""
    return any(isinstance(stage, Repeat) and stage.count is None for stage in pipeline.walk())


def _get_order_key(stage: Stage) -> SeedState | Stage:
    return stage if is_unordered(stage) else get_seed_state(stage) or stage


def _iter_input_ranges(
    stage: Stage, start: float, stop: float, random_stages: set[Stage]
) -> Iterator[tuple[Stage, float, float]]:
    """Yield each stage whose order may vary, with its range that produces `[start, stop)`."""
    if start >= stop:
        return
    is_reshuffled = stage in random_stages and _varies_between_iterations(stage)
    if is_reshuffled or is_unordered(stage) or isinstance(stage, Interleave):
        yield stage, start, stop
    if isinstance(stage, Stride):
        limit = math.inf if stage.stop is None else stage.stop
        start, stop = stage.start + start * stage.step, min(limit, stage.start + stop * stage.step)
    elif isinstance(stage, Batch):
        start, stop = (bound * sum(stage.sizes) / len(stage.sizes) for bound in (start, stop))
    elif isinstance(stage, Unbatch) and isinstance(stage.input, Batch):
        stage = stage.input
    elif isinstance(stage, Cache | Snapshot):
        random_stages = set()  # The input uses the same random numbers in every iteration.
    for upstream in stage.inputs:
        yield from _iter_input_ranges(upstream, start, stop, random_stages)


def _varies_between_iterations(stage: Stage) -> bool:
    seed_state = get_seed_state(stage)
    return seed_state is not None and seed_state.varies_by_iteration


def _check_inner_order(
    interleave_ranges: list[SelectedRanges], context: Context, pipeline: Stage
) -> Stage:
    """Check the order of an inner dataset, which exists only during an iteration."""
    if not any(ranges.has_disjoint_ranges for ranges in interleave_ranges):
        return pipeline
    is_first_epoch = context.key in ((), (0,))
    unstable_stages = [*filter(is_unordered, pipeline.walk())] + [
        stage
        for stage in iter_random_order_stages(pipeline)
        if is_unseeded(stage) or (_varies_between_iterations(stage) and not is_first_epoch)
    ]
    if unstable_stages:
        raise WorkerLost from _make_overlap_error(unstable_stages[0])
    return pipeline


def _make_overlap_error(stage: Stage, subject: str = "take and skip") -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{subject} split a dataset whose order {stage.name!r} changes in each iteration, so "
        "the parts would overlap. Split before that stage, or fix the order: use "
        "shuffle(..., seed, reshuffle_each_iteration=False), list_files(..., shuffle=False) and "
        "deterministic=True."
    )
