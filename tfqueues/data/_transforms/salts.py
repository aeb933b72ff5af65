"""Salts: the numbers that are added to seeds, so that ranks and shards get different values."""

from tfqueues.data._pipeline.context import SeedState
from tfqueues.data._pipeline.ranks import get_shard_key
from tfqueues.data._pipeline.stage import Stage
from tfqueues.data._transforms.order_analysis import get_seed_state, iter_random_order_stages


def get_pipeline_salt(pipeline: Stage, rank: int) -> tuple[int, ...]:
    """Return the salt for the shard that `pipeline` yields, or for `rank` if it is not sharded."""
    if not get_shard_key(pipeline):
        return (0, rank) if rank else ()
    return _get_shard_salt(pipeline)


def _get_shard_salt(pipeline: Stage) -> tuple[int, ...]:
    # The random numbers of a distributed pipeline depend on global indices, and not on the rank.
    keys = [stage.shard_key for stage in pipeline.walk() if stage.kind != "distribute"]
    return tuple(number for key in keys if key[:1] != (1,) for number in key)


def compute_salts(pipeline: Stage, rank: int) -> dict[SeedState, tuple[int, ...]]:
    """Return the salt of each random stage of `pipeline` that has one.

    Only stages with random values have one: that of the upstream shard selections, or that of
    `rank` if the pipeline is not sharded. In that case the consumer may shard it, so values that
    determine the order remain the same on all ranks.
    """
    stages = {
        seed_state: stage
        for stage in pipeline.walk()
        if stage.has_random_values and (seed_state := get_seed_state(stage))
    }
    if get_shard_key(pipeline):
        return {seed_state: _get_shard_salt(stage) for seed_state, stage in stages.items()}
    if not rank:
        return {}
    excluded = {*iter_random_order_stages(pipeline)}
    for stage in pipeline.walk():
        if stage.kind == "snapshot":  # All ranks read the file that one of them wrote.
            excluded.update(stage.walk())
    return {
        seed_state: get_pipeline_salt(pipeline, rank)
        for seed_state, stage in stages.items()
        if stage not in excluded
    }
