"""Which part of the data a rank reads, in a job of several ranks."""

from typing import Any, NamedTuple

from tfqueues._utils.ranks import JobRank, detect_rank
from tfqueues.data._dataset import Dataset
from tfqueues.data._iterator import DatasetIterator
from tfqueues.data._pipeline.ranks import get_shard_key
from tfqueues.errors import InvalidArgumentError

# The names that the samplers and datasets of PyTorch, Accelerate and Hugging Face use.
_COUNT_ATTRIBUTES = "num_replicas", "world_size", "num_processes"
_INDEX_ATTRIBUTES = "rank", "process_index"
_INNER_ATTRIBUTES = "sampler", "batch_sampler", "_distributed"
_MAX_WRAPPER_DEPTH = 4


class LoaderShard(NamedTuple):
    """The part of the data that one `Loader` reads.

    Attributes:
        key: Pairs of a shard count and a shard index, or `()` for the only reader of the data.
        partition: The rank whose part the `Loader` itself selects, or None.
        is_disjoint: Whether the other ranks are known to read other items.
    """

    key: tuple[int, ...] = ()
    partition: JobRank | None = None
    is_disjoint: bool = False


def find_shard(shard: bool | None, iterable: Any, sampler: Any) -> LoaderShard | None:
    """Return this rank's shard, or None if the job has several ranks and `shard` is required.

    `iterable` is the source, or None if that is map-style.
    """
    if key := _find_declared_key(sampler) or _find_declared_key(iterable):
        return LoaderShard(key, None, True)
    rank = detect_rank()
    if rank.world_size == 1:
        return LoaderShard()
    if shard is None:
        return None
    return LoaderShard((rank.world_size, rank.rank), rank if shard else None, shard)


def make_unsharded_error() -> InvalidArgumentError:
    rank, world_size = detect_rank()
    return InvalidArgumentError(
        f"Loader: this process is rank {rank} of {world_size}, and neither the source nor the "
        "sampler shows that it is sharded, so every rank would read the same items. Pass "
        "shard=True to divide the items among the ranks, or shard=False to read all of them."
    )


def _find_declared_key(value: Any, depth: int = 0) -> tuple[int, ...]:
    """Return the shard counts and indices that a sampler or an iterable source shows."""
    if value is None or depth > _MAX_WRAPPER_DEPTH:
        return ()
    if isinstance(value, Dataset | DatasetIterator):
        key = get_shard_key(value.stage if isinstance(value, Dataset) else value._pipeline)
        return key if max(key[::2], default=1) > 1 else ()
    if hasattr(type(value), "_find_shard"):
        inner_shard: LoaderShard | None = value._find_shard()
        return inner_shard.key if inner_shard else ()
    count, index = _get_integer(value, _COUNT_ATTRIBUTES), _get_integer(value, _INDEX_ATTRIBUTES)
    if count is not None and index is not None and 0 <= index < count:
        return (count, index) if count > 1 else ()
    attributes = getattr(value, "__dict__", {})
    stages = attributes.get("pipeline")
    if isinstance(stages, list) and "split_by_node" in [_get_name(stage) for stage in stages]:
        rank, world_size = detect_rank()  # This is a WebDataset.
        return (world_size, rank) if world_size > 1 else ()
    inner_keys = (_find_declared_key(attributes.get(name), depth + 1) for name in _INNER_ATTRIBUTES)
    return next(filter(None, inner_keys), ())


def _get_integer(value: Any, names: tuple[str, ...]) -> int | None:
    candidates = (getattr(value, name, None) for name in names)
    return next((candidate for candidate in candidates if type(candidate) is int), None)


def _get_name(function: Any) -> Any:
    return getattr(function, "__name__", None)
