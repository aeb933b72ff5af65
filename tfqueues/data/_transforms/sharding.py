"""`shard` and `auto_shard`: disjoint subsets, even if each process builds its own pipeline."""

from collections.abc import Callable
from dataclasses import replace
from types import FunctionType

from tfqueues._utils.bytecode import get_name_usage
from tfqueues._utils.code_references import get_closure_values
from tfqueues._utils.ranks import detect_rank
from tfqueues.data._pipeline.context import Context, SeedState, WorkerLost
from tfqueues.data._pipeline.ranks import get_shard_key, get_shard_seed_state
from tfqueues.data._pipeline.stage import INFINITE_CARDINALITY, Stage
from tfqueues.data._sources.generators import GeneratorSource, QueueSource
from tfqueues.data._transforms.combine import Concatenate, SampleFromDatasets
from tfqueues.data._transforms.interleave import Interleave
from tfqueues.data._transforms.order_analysis import (
    get_seed_state,
    is_unordered,
    is_unseeded,
    iter_random_order_stages,
)
from tfqueues.data._transforms.select import IgnoreErrors, Shard
from tfqueues.errors import InvalidArgumentError


def shard_pipeline(stage: Stage, count: int, index: int) -> Stage:
    """Return the shard `index` of `count` of the output of `stage`."""
    return _shard_by_position(separate_iteration_counts(stage, count, index), count, index)


def auto_shard_pipeline(stage: Stage, count: int, index: int, policy: str) -> Stage:
    """Return the shard `index` of `count`, by file or by element according to `policy`."""
    if policy not in ("auto", "file", "data"):
        raise InvalidArgumentError(f"policy must be 'auto', 'file' or 'data', got {policy!r}.")
    stage = separate_iteration_counts(stage, count, index)
    sharded = None if policy == "data" else _shard_by_file(stage, count, index)
    if sharded is None and policy == "file":
        raise InvalidArgumentError(
            f"The pipeline cannot be sharded by file: that requires at least {count} files and "
            "no later stage, such as take or zip, that depends on seeing all of the data."
        )
    return sharded or _shard_by_element(stage, count, index)


def needs_equal_iteration_counts(pipeline: Stage) -> bool:
    """Return whether the shards of `pipeline` are disjoint only within the same iteration."""
    return any(
        stage.kind == "distribute"
        or (isinstance(stage, Shard) and stage.step > 1 and stage.list_seed_states())
        for stage in pipeline.walk()
    )


def check_state_rank(pipeline: Stage, saved_rank: int) -> None:
    """Raise `InvalidArgumentError` if a state would give this rank the samples of `saved_rank`.

    The signature of a sharded pipeline identifies its shard. Without a shard, ranks have different
    samples only if an unseeded stage selects them.
    """
    rank, world_size = detect_rank()
    if world_size == 1 or rank == saved_rank or get_shard_key(pipeline):
        return
    for stage in pipeline.walk():
        if is_unseeded(stage) and not stage.has_random_values:
            raise InvalidArgumentError(
                f"Cannot load the state of rank {saved_rank} on rank {rank}: {stage.name!r} has "
                "seed=None, so the state would give both ranks the same samples. Save a state on "
                "each rank, or use Dataset.distribute, whose states are valid on every rank."
            )


def _shard_by_file(stage: Stage, count: int, index: int) -> Stage | None:
    """Return the pipeline over a subset of its files, or None if it cannot be sharded so."""
    if not stage.inputs:
        return _select_files(stage, count, index)
    if not stage.shardable:
        return None
    (upstream,) = stage.inputs
    sharded = _shard_by_file(upstream, count, index)
    if sharded is None and isinstance(stage, Interleave):
        # Each input element of the interleave represents a file.
        file_count = upstream.cardinality()
        if file_count == INFINITE_CARDINALITY or file_count >= count:
            sharded = _shard_by_element(upstream, count, index)
    return sharded and stage.rebuild_on(sharded)


def _select_files(source: Stage, count: int, index: int) -> Stage | None:
    sharded = source.shard_files(count, index)
    # The key is not a field, so that the signatures and fingerprints of the source do not change.
    return sharded and sharded.with_attributes(file_shard_key=(*source.shard_key, count, index))


def _shard_by_element(stage: Stage, count: int, index: int) -> Stage:
    """Shard at the last stage whose output and order are the same in all workers."""
    if stage.shardable and any(
        is_unseeded(upstream) or is_unordered(upstream) for upstream in stage.walk()
    ):
        return stage.rebuild_on(_shard_by_element(stage.inputs[0], count, index))
    return _shard_by_position(stage, count, index)


def _shard_by_position(stage: Stage, count: int, index: int) -> Stage:
    """Shard the output of `stage`, or the input of an unseeded order or of `decode_images`."""
    if count == 1:
        return Shard(stage)
    check_no_queue(stage)
    if _ends_with_decoding(stage):
        return stage.rebuild_on(_shard_by_position(stage.inputs[0], count, index))
    unseeded = next(filter(is_unseeded, iter_random_order_stages(stage)), None)
    if unseeded is None:
        return Shard(make_ordered(stage), index, None, count, make_inner_reproducible)
    if stage.shardable:
        return stage.rebuild_on(_shard_by_position(stage.inputs[0], count, index))
    if isinstance(stage, Concatenate | SampleFromDatasets):
        datasets = tuple(_shard_by_position(upstream, count, index) for upstream in stage.datasets)
        return replace(stage, datasets=datasets)
    if sharded := _select_files(stage, count, index):
        return sharded
    raise InvalidArgumentError(
        f"The order of {stage.name!r} differs between workers, so their shards would overlap: "
        f"{unseeded.name!r} has seed=None. Pass the same seed in every worker."
    )


def _ends_with_decoding(stage: Stage) -> bool:
    """Return whether only elementwise stages and `ignore_errors` follow a `decode_images`."""
    while stage.kind != "decode_images":
        if not (stage.shardable and (stage.is_elementwise or isinstance(stage, IgnoreErrors))):
            return False
        (stage,) = stage.inputs
    return True


def check_no_queue(pipeline: Stage) -> None:
    if source := next(filter(_reads_queue, pipeline.walk()), None):
        raise InvalidArgumentError(
            f"{source.name!r} reads a queue, so it cannot be sharded: each shard would dequeue and "
            "discard the elements of the others. Consumers of one queue already get disjoint "
            "elements."
        )


def _reads_queue(stage: Stage) -> bool:
    """Return whether `stage` is a queue source, or a generator that names a queue to read."""
    if not isinstance(stage, GeneratorSource):
        return isinstance(stage, QueueSource)
    values = [*stage.args, getattr(stage.fn, "__self__", None)]
    if isinstance(stage.fn, FunctionType):
        usage = get_name_usage(stage.fn.__code__)
        if any(name.startswith("enqueue") for name in usage.attribute_names):
            return False
        values += [
            *get_closure_values(stage.fn).values(),
            *map(stage.fn.__globals__.get, usage.global_names),
        ]
    return any(hasattr(type(value), "dequeue_many") for value in values)


def rewrite_stages(pipeline: Stage, rewrite: Callable[[Stage], Stage]) -> Stage:
    inputs = [rewrite_stages(stage, rewrite) for stage in pipeline.inputs]
    return rewrite(pipeline.with_inputs(inputs))


def make_ordered(stage: Stage) -> Stage:
    """Return the pipeline with `deterministic=True` in every stage."""
    if not any(map(is_unordered, stage.walk())):
        return stage
    inputs = [make_ordered(upstream) for upstream in stage.inputs]
    # A rebuilt `cache` drops the elements that it has stored in another order.
    stage = stage.rebuild_on(inputs[0]) if len(inputs) == 1 else stage.with_inputs(inputs)
    return stage.with_attributes(deterministic=True) if is_unordered(stage) else stage


def separate_iteration_counts(pipeline: Stage, count: int, index: int) -> Stage:
    """Return `pipeline` with seed states that count only the iterations of this shard.

    Otherwise, the first iteration of one shard would have the order of another's second. A shard
    that is created again for each epoch continues its count.
    """

    def replace_seed_state(stage: Stage) -> Stage:
        if (seed_state := get_seed_state(stage)) is None:
            return stage
        return stage.with_attributes(random=get_shard_seed_state(seed_state, count, index))

    return rewrite_stages(pipeline, replace_seed_state)


def make_inner_reproducible(context: Context, pipeline: Stage) -> Stage:
    """Seed and order an inner dataset, which is created too late for its input to be sharded."""
    try:
        check_no_queue(pipeline)
    except InvalidArgumentError as error:
        raise WorkerLost from error
    unseeded = filter(is_unseeded, iter_random_order_stages(pipeline))
    seeds = {get_seed_state(stage): seed for seed, stage in enumerate(unseeded)}

    def set_seed(stage: Stage) -> Stage:
        seed_state = get_seed_state(stage)
        if seed_state and seed_state in seeds:
            stage = stage.with_attributes(
                random=SeedState(seeds[seed_state], seed_state.varies_by_iteration)
            )
        return stage

    return make_ordered(rewrite_stages(pipeline, set_seed))
