"""The `distribute` stage, and its expansion into the stages that one rank runs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tfqueues._utils.arguments import as_count
from tfqueues.data._pipeline.blocks import BLOCK_LENGTH
from tfqueues.data._pipeline.captured_values import list_current_values
from tfqueues.data._pipeline.context import Context, IndexMap, SeedState, WorkerLost
from tfqueues.data._pipeline.parallel import ParallelOptions
from tfqueues.data._pipeline.signature import get_pipeline_signature
from tfqueues.data._pipeline.stage import (
    INFINITE_CARDINALITY,
    UNKNOWN_CARDINALITY,
    Cursor,
    Stage,
    Transform,
)
from tfqueues.data._transforms.batch import Batch
from tfqueues.data._transforms.diagnostics import AssertNext
from tfqueues.data._transforms.distribute.analysis import (
    LengthPlaceholder,
    find_batch,
    infer_length,
    is_index_pipeline,
    split_row_lookup,
    split_suffix,
)
from tfqueues.data._transforms.distribute.assignment import StepAssignment, choose_modulus
from tfqueues.data._transforms.distribute.consumer import Consumer, is_position_known_after
from tfqueues.data._transforms.distribute.merge import MergePartitions
from tfqueues.data._transforms.distribute.partitioning import Partitioner, count_file_groups
from tfqueues.data._transforms.distribute.shared_input import SharedPart
from tfqueues.data._transforms.interleave import InterleaveInput
from tfqueues.data._transforms.map import Prefetch
from tfqueues.data._transforms.order_analysis import get_seed_state, is_unseeded
from tfqueues.data._transforms.select import Stride
from tfqueues.data._transforms.sharding import (
    check_no_queue,
    make_ordered,
    rewrite_stages,
    separate_iteration_counts,
)
from tfqueues.errors import InvalidArgumentError

_MAX_PARTITION_COUNT = 4096


@dataclass(frozen=True, eq=False)
class Distribute(Transform):
    """Describes `Dataset.distribute`. An iterator runs the result of `expand_distribute`."""

    kind = "distribute"
    tuning_fields = ("world_size", "rank", "iterations")
    world_size: int
    rank: int
    partitions: int
    iterations: SeedState = field(default_factory=partial(SeedState, 0))
    """Counts the iterations, even if no stage is random, so that ranks do not confuse two."""

    def open(self, context: Context) -> Cursor:
        raise WorkerLost from InvalidArgumentError(
            "distribute cannot be part of an inner dataset. Apply it to the outer dataset."
        )

    def cardinality(self) -> int:
        length = infer_length(self.input)
        return length if length < 0 else length // self.world_size

    @property
    def shard_key(self) -> tuple[int, ...]:
        return self.world_size, self.rank


class _PartitionPrefetch(InterleaveInput):
    """Reads all partitions of a rank on one thread, instead of a thread for each."""

    kind = "prefetch"


def make_distribute_stage(upstream: Stage, world_size: Any, rank: Any, partitions: Any) -> Stage:
    """Validate the arguments of `Dataset.distribute`, and return its stage."""
    world_size, rank = as_count(world_size, "world_size", 1), as_count(rank, "rank")
    if rank >= world_size:
        raise InvalidArgumentError(f"rank must be in [0, {world_size}), got {rank}.")
    if (partitions := as_count(partitions, "partitions", 1)) > _MAX_PARTITION_COUNT:
        raise InvalidArgumentError(
            f"partitions must be at most {_MAX_PARTITION_COUNT}, got {partitions}."
        )
    check_no_queue(upstream)
    for stage in upstream.walk():
        if stage.shard_key:
            raise InvalidArgumentError(
                f"distribute needs the same input on every rank, but {stage.name!r} is already "
                "sharded. Remove the earlier shard, auto_shard or distribute."
            )
    for stage in filter(is_unseeded, split_suffix(upstream)[0].walk()):
        name = "sample_from_datasets or random" if stage.kind == "random" else repr(stage.name)
        raise InvalidArgumentError(
            f"distribute needs the same order on every rank, but {name} has seed=None. Pass the "
            "same seed on every rank."
        )
    upstream = make_ordered(separate_iteration_counts(upstream, world_size, rank))
    return Distribute(upstream, world_size, rank, partitions)


def _normalize_stage(stage: Stage) -> Stage:
    """Remove `assert_next`, and move `take` and `skip` before the functions over indexed rows."""
    if isinstance(stage, AssertNext):
        return stage.input
    if isinstance(stage, Stride) and (upstream := stage.input).is_elementwise:
        base, suffix = split_suffix(upstream)
        if is_index_pipeline(base) and not find_batch(suffix):
            return upstream.with_inputs([_normalize_stage(stage.with_inputs(upstream.inputs))])
    return stage


def _compute_digest(head: Stage, *settings: int) -> str:
    identity = get_pipeline_signature(head), list_current_values(head), settings
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]


def expand_distribute(
    stage: Distribute, consumer: Consumer, index_maps: dict[Any, IndexMap]
) -> tuple[Stage, StepAssignment]:
    """Return the rank's stages and positions, and add the maps of the seeds to `index_maps`."""
    head, suffix = split_suffix(rewrite_stages(stage.input, _normalize_stage))
    batch = find_batch(suffix)
    run_length = 1 if batch is None else batch.sizes[0]
    partitioner = Partitioner(head, stage.partitions)
    lookup, template = split_row_lookup(head)
    get_plan, modulus = None, 1
    lengths: tuple[int, ...] = (infer_length(head),)
    if not is_index_pipeline(head) and stage.partitions > 1:
        first_part = partitioner.get_plan(head, 0)
        if not isinstance(first_part, SharedPart) or first_part.group_count > 1:
            template, get_plan = first_part, partial(partitioner.get_plan, head)
            lengths = partitioner.get_lengths(head)
            group_count = count_file_groups(template, stage.partitions)
            modulus = choose_modulus(stage.world_size, stage.partitions, group_count)
    assignment = StepAssignment(stage.world_size, stage.rank, consumer.start_position, modulus)
    result: Stage = MergePartitions(
        template,
        get_plan,
        lengths,
        run_length,
        batch is not None and batch.drop_remainder,
        assignment,
        consumer,
        partial(_compute_digest, head, stage.partitions, run_length),
        label=stage.label,
    )
    if get_plan is not None and any(map(_reads_on_thread, head.walk())):
        options = ParallelOptions(
            worker_count=1, buffer_size=4 * BLOCK_LENGTH, is_buffer_adaptive=True
        )
        result = _PartitionPrefetch(result, options)
    for later_stage in suffix if lookup is None else [lookup, *suffix]:
        consumer.may_modify_elements |= later_stage.runs_user_code
        if later_stage is batch:
            later_stage, run_length = batch.with_attributes(is_aligned=True), 1
        elif seed_state := get_seed_state(later_stage):
            index_maps[seed_state] = assignment.make_index_map(run_length)
        result = later_stage.with_inputs([result])
    return result, assignment


def _reads_on_thread(stage: Stage) -> bool:
    if isinstance(stage, Prefetch):
        return bool(stage.buffer_size)
    return stage.is_elementwise and bool(getattr(stage, "workers", 0))


def find_downstream_stages(pipeline: Stage) -> tuple[list[Stage], Stage]:
    """Return the last stages that keep the global position known, and the stage before them."""
    stages = []
    while is_position_known_after(pipeline):
        stages.append(pipeline)
        pipeline = pipeline.inputs[0]
    return stages, pipeline


def check_equal_step_counts(pipeline: Stage) -> None:
    """Raise `InvalidArgumentError` if a stage after `distribute` could end earlier on one rank."""

    def replace_distribute(stage: Stage) -> Stage:
        if not isinstance(stage, Distribute):
            return stage
        is_infinite = stage.cardinality() == INFINITE_CARDINALITY
        return LengthPlaceholder(INFINITE_CARDINALITY if is_infinite else BLOCK_LENGTH)

    stage = rewrite_stages(pipeline, replace_distribute)
    if infer_length(stage) != UNKNOWN_CARDINALITY:
        return
    while unknown := [
        upstream for upstream in stage.inputs if infer_length(upstream) == UNKNOWN_CARDINALITY
    ]:
        stage = unknown[0]
    raise InvalidArgumentError(
        f"The length of {stage.name!r} depends on the data, so the ranks could take different "
        "numbers of steps. Apply distribute after that stage."
    )


def expand_pipeline(
    pipeline: Stage, start_position: int, taken_counts: Sequence[int]
) -> tuple[Stage, Consumer | None, dict[Any, IndexMap]]:
    """Return what a rank runs for a distributed `pipeline`, its consumer and its index maps.

    The consumer is None if the pipeline cannot be resumed. `taken_counts` has the number of
    elements that each `take` after `distribute` has already yielded, last first.
    """
    pipeline.build_plan()  # Runs the checks of `assert_next` on the stages as they were written.
    check_equal_step_counts(pipeline)
    index_maps: dict[Any, IndexMap] = {}
    downstream_stages, stage = find_downstream_stages(make_ordered(pipeline))
    if not isinstance(stage, Distribute):
        return _expand_unresumable_pipeline(pipeline, index_maps)[0], None, index_maps
    stages: list[Stage] = []
    consumer = Consumer(stage.world_size, start_position, stages)
    result, assignment = expand_distribute(stage, consumer, index_maps)
    remaining_counts, step_count = list(taken_counts), 1
    for later_stage in reversed(downstream_stages):
        consumer.may_modify_elements |= later_stage.runs_user_code
        if isinstance(later_stage, AssertNext):
            continue
        if isinstance(later_stage, Batch):
            later_stage = later_stage.with_attributes(is_aligned=True)
            step_count *= later_stage.sizes[0]
        elif isinstance(later_stage, Stride) and remaining_counts:
            taken_count = remaining_counts.pop()
            if later_stage.stop is not None:
                later_stage = replace(later_stage, stop=max(0, later_stage.stop - taken_count))
        elif seed_state := get_seed_state(later_stage):
            index_maps[seed_state] = assignment.make_index_map(step_count=step_count)
        stages.insert(0, result := later_stage.with_inputs([result]))
    return result, consumer, index_maps


def _expand_unresumable_pipeline(
    stage: Stage, index_maps: dict[Any, IndexMap]
) -> tuple[Stage, StepAssignment | None]:
    if isinstance(stage, Distribute):
        return expand_distribute(stage, Consumer(stage.world_size, 0, None), index_maps)
    expanded = [_expand_unresumable_pipeline(upstream, index_maps) for upstream in stage.inputs]
    assignment = next((found for _, found in expanded if found is not None), None)
    if assignment is None:
        return stage, None
    if seed_state := get_seed_state(stage):
        index_maps[seed_state] = assignment.make_index_map()
    inputs = [upstream for upstream, _ in expanded]
    return inputs[0] if isinstance(stage, AssertNext) else stage.with_inputs(inputs), assignment
