"""Rewrites a pipeline into partitions, which run independently and together yield its elements."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tfqueues.data._pipeline.blocks import ElementBlock
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import (
    INFINITE_CARDINALITY,
    UNKNOWN_CARDINALITY,
    Cursor,
    Stage,
    StageReader,
    Transform,
)
from tfqueues.data._sources.tfrecord import TFRecords
from tfqueues.data._transforms.cache import Cache
from tfqueues.data._transforms.combine import Concatenate, MultiInputStage, SampleFromDatasets, Zip
from tfqueues.data._transforms.distribute.analysis import (
    are_lengths_regular,
    infer_length,
    is_fixed_batch,
    is_index_pipeline,
    split_row_lookup,
    split_suffix,
)
from tfqueues.data._transforms.distribute.shared_input import SharedPart
from tfqueues.data._transforms.interleave import Interleave
from tfqueues.data._transforms.repeat import Repeat
from tfqueues.data._transforms.select import Take
from tfqueues.data._transforms.sharding import rewrite_stages
from tfqueues.data._transforms.snapshot.stage import Snapshot

# At the end of a finite order, every rank reads the files that remain after an equal division.
_MAX_REMAINING_FILE_FRACTION = 0.25


def make_part_context(context: Context, plan: Stage, template: Stage, index: int) -> Context:
    """Return the context for `plan`, the part `index`, which shares the meters of `template`."""
    meters = context.shared.meters
    if plan not in meters:
        for stage, template_stage in zip(plan.walk(), template.walk(), strict=True):
            meters[stage] = meters[template_stage]
    part_context: Context = context.options["shared_inputs"].salt_context(context, (index + 1,))
    return part_context


@dataclass(frozen=True, eq=False)
class RotatingRepeat(Transform):
    """Reads another part of the input in each epoch, so that small parts are not oversampled."""

    kind = "repeat"
    get_plan: Callable[[int], Stage]
    part_lengths: tuple[int, ...]
    first_index: int
    count: int | None

    def open(self, context: Context) -> Cursor:
        return RotatingRepeatCursor(self, context)

    def get_index_step(self) -> int:
        """Return how much the index of the part advances in each epoch."""
        lengths = list(self.part_lengths)
        # This step makes each epoch continue the round-robin where the previous one ended.
        return -sum(lengths) if are_lengths_regular(lengths) else 1

    def cardinality(self) -> int:
        lengths, part_count = self.part_lengths, len(self.part_lengths)
        if self.count == 0 or not any(lengths):
            return 0
        if self.count is None or INFINITE_CARDINALITY in lengths:
            return INFINITE_CARDINALITY
        if UNKNOWN_CARDINALITY in lengths:
            return UNKNOWN_CARDINALITY
        step = self.get_index_step()
        cycle = [
            lengths[(self.first_index + epoch * step) % part_count] for epoch in range(part_count)
        ]
        return self.count // part_count * sum(cycle) + sum(cycle[: self.count % part_count])

    def get_read_ahead_count(self) -> int:
        return self.input.get_read_ahead_count()


class RotatingRepeatCursor(Cursor):
    state_attributes = ("epoch", "empty_epoch_count", "input")

    def __init__(self, stage: RotatingRepeat, context: Context) -> None:
        self._stage, self._context = stage, context
        self._index_step = stage.get_index_step()
        self.empty_epoch_count = 0
        self._start_epoch(0)

    def _start_epoch(self, epoch: int) -> None:
        stage, self.epoch = self._stage, epoch
        index = (stage.first_index + epoch * self._index_step) % len(stage.part_lengths)
        plan = stage.get_plan(index)
        context = make_part_context(self._context.make_child(epoch), plan, stage.input, index)
        self.input = StageReader(plan, context)

    def read(self, limit: int) -> ElementBlock:
        stage = self._stage
        while stage.count != 0:
            if block := self.input.read(limit):
                self.empty_epoch_count = -1  # The end of this epoch increments it.
                return block
            self.empty_epoch_count += 1
            are_all_parts_empty = self.empty_epoch_count >= len(stage.part_lengths)
            if self.epoch + 1 == stage.count or (stage.count is None and are_all_parts_empty):
                break
            self._start_epoch(self.epoch + 1)
        return []

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start_epoch(state["epoch"])
        super().load_state_dict(state)


class Partitioner:
    """Creates the `count` parts of the stages of `pipeline`."""

    def __init__(self, pipeline: Stage, count: int) -> None:
        self._count = count
        self._stage_numbers = {stage: number for number, stage in enumerate(pipeline.walk())}
        self._plans: dict[tuple[Stage, int], Stage] = {}
        self._lengths: dict[Stage, tuple[int, ...]] = {}

    def get_plan(self, stage: Stage, index: int) -> Stage:
        """Return the part `index` of `stage`, ready to be opened."""
        if (stage, index) not in self._plans:
            self._plans[stage, index] = self._make_part(stage, index).build_plan()
        return self._plans[stage, index]

    def get_lengths(self, stage: Stage) -> tuple[int, ...]:
        """Return the length of each part of `stage`, as for `infer_length`."""
        if stage not in self._lengths:
            lengths = [infer_length(stage)] * self._count
            if lengths[0] >= 0:
                lengths = [
                    infer_length(self.get_plan(stage, index)) for index in range(self._count)
                ]
            self._lengths[stage] = tuple(lengths)
        return self._lengths[stage]

    def _make_part(self, stage: Stage, index: int) -> Stage:
        count = self._count
        if is_index_pipeline(split_suffix(stage)[0]):
            return self._select_elements(stage, count, index)
        group_count = max(_list_divisors(count, stage.get_max_part_count() or count))
        if (group := stage.partition(group_count, index % group_count)) is not None:
            return self._select_from_group(stage, group, group_count, index)
        if not stage.inputs:
            return self._select_files(stage, len(stage.list_input_files()), index)
        if isinstance(stage, Concatenate | SampleFromDatasets):
            return self._make_combined_part(stage, index)
        upstream = stage.inputs[0]
        if isinstance(stage, Take) and infer_length(upstream) == INFINITE_CARDINALITY:
            stop = None if stage.stop is None else (stage.stop + count - 1 - index) // count
            return replace(stage, input=self._make_part(upstream, index), stop=stop)
        if not _is_partitionable(stage):
            return self._select_elements(stage, count, index)
        if isinstance(stage, Interleave | TFRecords):
            file_count = infer_length(rewrite_stages(upstream, _remove_repeat))
            if file_count >= 0 and self._choose_group_count(file_count) < count:
                return self._select_files(stage, file_count, index)
        part = self._make_part(upstream, index)
        if isinstance(stage, Repeat):
            get_plan, lengths = partial(self.get_plan, upstream), self.get_lengths(upstream)
            return RotatingRepeat(part, get_plan, lengths, index, stage.count, label=stage.label)
        if isinstance(stage, Cache):
            return replace(stage, input=part, memory=stage.memory.get_part(count, index))
        return stage.rebuild_on(part).scale_to_partition(count)

    def _make_combined_part(self, stage: MultiInputStage, index: int) -> Stage:
        parts = []
        for upstream in stage.datasets:
            parts.append(self._make_part(upstream, index))
            # The longer parts of this input go to the partitions that are shortest so far.
            index = (index - max(0, infer_length(upstream))) % self._count
        return replace(stage, datasets=tuple(parts))

    def _choose_group_count(self, file_count: int) -> int:
        """Return the most groups of partitions among which the files divide nearly equally."""
        return max(
            count
            for count in _list_divisors(self._count, file_count)
            if file_count % count <= _MAX_REMAINING_FILE_FRACTION * file_count
        )

    def _select_files(self, stage: Stage, file_count: int, index: int) -> Stage:
        """Assign whole files to groups of partitions, and split the elements within each group.

        `stage` is a source, or reads one file for each element of its input.
        """
        group_count = self._choose_group_count(file_count)
        group_index = index % group_count
        group: Stage | None
        if group_count == 1:
            group = None
        elif stage.inputs:
            names = self._select_elements(stage.inputs[0], group_count, group_index)
            group = stage.rebuild_on(names)
        else:
            group = stage.shard_files(group_count, group_index)
        if group is None:
            return self._select_elements(stage, self._count, index)
        group = group.scale_to_partition(group_count)
        return self._select_from_group(stage, group, group_count, index)

    def _select_from_group(self, stage: Stage, group: Stage, group_count: int, index: int) -> Stage:
        """Return the part `index` of `stage`, from its share `index % group_count`, `group`."""
        part_index, group_index = divmod(index, group_count)
        if group_count == self._count:
            return group
        key, part_count = f"{self._stage_numbers[stage]}/{group_index}", self._count // group_count
        length = infer_length(group)
        return SharedPart(group, key, part_count, part_index, length, 1, group_count, group_index)

    def _select_elements(
        self, stage: Stage, count: int, index: int, length: int | None = None, run_length: int = 1
    ) -> Stage:
        """Split the output of `stage` by position, as far upstream as the positions are known.

        `length` is that of a downstream `zip`, whose inputs must be split alike.
        """
        if is_fixed_batch(stage) and length is None:
            stage, run_length = stage.with_attributes(is_aligned=True), run_length * stage.sizes[0]
        elif isinstance(stage, Zip):
            length = infer_length(stage) if length is None else length
        elif not stage.is_elementwise:
            lookup, upstream = split_row_lookup(stage)
            length = infer_length(stage) if length is None else length
            key = str(self._stage_numbers[stage])
            part = SharedPart(upstream, key, count, index, length, run_length)
            return part if lookup is None else lookup.with_inputs([part])
        parts = [
            self._select_elements(upstream, count, index, length, run_length)
            for upstream in stage.inputs
        ]
        return stage.with_inputs(parts).scale_to_partition(count)


def count_file_groups(part: Stage, partition_count: int) -> int:
    """Return the period in which the partitions repeat their sources. `part` is any partition."""
    if isinstance(part, SharedPart) and not is_index_pipeline(part.input):
        return part.group_count
    counts = [count_file_groups(upstream, partition_count) for upstream in part.inputs]
    return math.lcm(*counts) if counts else partition_count


def _list_divisors(number: int, max_divisor: int) -> list[int]:
    return [
        1,
        *(divisor for divisor in range(2, min(number, max_divisor) + 1) if not number % divisor),
    ]


def _is_partitionable(stage: Stage) -> bool:
    """Return whether a copy of `stage` on each part of its input yields the same samples."""
    if not stage.shardable or isinstance(stage, Snapshot):
        return False
    # Each copy would drop a remainder of its own.
    drops_remainder = getattr(stage, "drop_remainder", False)
    return not drops_remainder or infer_length(stage) == INFINITE_CARDINALITY


def _remove_repeat(stage: Stage) -> Stage:
    return stage.input if isinstance(stage, Repeat) else stage
