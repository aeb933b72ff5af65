"""The state of a `Loader`: its stored form, its source's history, and its validity on a rank."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from tfqueues._specs.state_dict import State
from tfqueues._utils.arguments import as_count, as_integer
from tfqueues.data._dataset import Dataset
from tfqueues.data._loader.producers import is_distributed_dataset
from tfqueues.data._loader.released_states import read_released_position
from tfqueues.data._loader.sampling import (
    SamplingOptions,
    has_distributed_sampler,
    translate_position,
)
from tfqueues.data._loader.sharding import LoaderShard
from tfqueues.data._pipeline.signature import get_pipeline_signature
from tfqueues.data._pipeline.state_codec import decode_state, encode_state
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError
from tfqueues.runners._source import load_state_between_iterations

# The contents of version 0.1 have no "format".
_FORMAT = 2


@dataclass(frozen=True)
class LoaderState:
    """The contents of a state.

    Attributes:
        position: The position in `epoch`, or None at its start.
        forwarded_epoch: The last argument of `set_epoch`, if any.
        seed_details: The result of `LoaderSeed.get_state`, or None for version 0.1.
        history: What the source carries from one epoch to the next, if the epoch has not started.
        shard_key: The shard that `position` belongs to, or None if that is unknown.
        stream_key: The key of the epoch's random numbers, or None if it is `shard_key`.
        batch_size: The unit of `position`, or None if that is unknown.
    """

    epoch: int
    position: State | None
    forwarded_epoch: int | None
    seed: int
    seed_details: State | None
    history: Any
    shard_key: tuple[int, ...] | None
    stream_key: tuple[int, ...] | None
    batch_size: int | None


def encode_contents(state: LoaderState) -> State:
    """Return the contents as builtin values, unless they include an object of the user."""
    try:
        return {"format": _FORMAT, "is_encoded": True, "fields": encode_state(vars(state))}
    except FailedPreconditionError:
        return {"format": _FORMAT, "is_encoded": False, "fields": copy.deepcopy(vars(state))}


def decode_contents(contents: State, is_map_style: bool) -> LoaderState:
    if "format" in contents:
        decode = decode_state if contents["is_encoded"] else copy.deepcopy
        state = LoaderState(**decode(contents["fields"]))
    else:
        # "given" is the number of delivered items, and "told" the argument of `set_epoch`.
        position = read_released_position(
            contents, as_count(contents["given"], "given"), is_map_style
        )
        header = contents["epoch"], position, contents["told"], contents["seed"]
        stream_key = None if position is None else ()
        state = LoaderState(*header, None, contents["history"], None, stream_key, None)
    if is_map_style and state.position is not None:
        as_count(state.position["delivered_count"], "delivered_count")
    forwarded_epoch = state.forwarded_epoch
    return replace(
        state,
        epoch=as_count(state.epoch, "epoch"),
        forwarded_epoch=None if forwarded_epoch is None else as_count(forwarded_epoch, "epoch"),
        seed=as_integer(state.seed, "seed"),
        shard_key=state.shard_key and tuple(state.shard_key),
        stream_key=state.stream_key and tuple(state.stream_key),
    )


def adapt_to_shard(
    state: LoaderState,
    shard: LoaderShard,
    source: Any,
    sampling: SamplingOptions | None,
    has_same_seed: bool,
) -> LoaderState:
    """Return `state` for the reader of `shard`, which must not get the items of another shard.

    Args:
        sampling: The options of a map-style dataset, or None for an iterable.
        has_same_seed: Whether this reader is known to have used the seed in `state`.

    Raises:
        InvalidArgumentError: The position in `state` determines none in this shard.
    """
    position, saved_key = state.position, state.shard_key
    has_rank_position = (
        position is not None and sampling is not None and position["delivered_count"]
    )
    if (
        shard.partition
        and has_rank_position
        and sampling
        and state.batch_size != sampling.batch_size
    ):
        raise InvalidArgumentError(
            f"Loader: cannot load state: with shard=True, expected batch_size={sampling.batch_size}"
            f", got {state.batch_size or 'a state without shard=True'}."
        )
    if saved_key == shard.key or (saved_key is None and not shard.partition and position is None):
        return state
    adapted = replace(state, shard_key=shard.key, stream_key=None)
    if is_distributed_dataset(source):
        return adapted
    if position is None or (sampling is not None and not position["delivered_count"]):
        if state.history is not None and not isinstance(source, Dataset):
            raise _make_shard_error(saved_key, shard)
        return replace(adapted, position=None)
    if saved_key is None and not shard.partition:
        if sampling is None or not has_distributed_sampler(sampling) or not shard.key:
            return replace(state, shard_key=shard.key)
        # Version 0.1 stored no rank. The state is this rank's or, as usual, that of rank 0.
        epochs = [state.forwarded_epoch, state.epoch]
        position = translate_position(position, sampling, [shard.key[1], 0], epochs)
        adapted = replace(adapted, stream_key=())
    elif sampling is None or not saved_key or saved_key[:1] != shard.key[:1]:
        position = None
    elif sampling.sampler is not None:
        position = translate_position(
            position, sampling, [saved_key[1]], [position["sampler_epoch"]]
        )
    elif sampling.shuffle and not has_same_seed:
        position = None
    if position is None:
        raise _make_shard_error(saved_key, shard)
    return replace(adapted, position=position)


def _make_shard_error(
    saved_key: tuple[int, ...] | None, shard: LoaderShard
) -> InvalidArgumentError:
    def describe_key(key: tuple[int, ...] | None) -> str:
        if not key:
            return "another rank or sampler epoch" if key is None else "an unsharded Loader"
        return ", ".join(f"shard {key[i + 1]} of {key[i]}" for i in range(0, len(key), 2))

    return InvalidArgumentError(
        f"Loader: cannot load state: its position belongs to {describe_key(saved_key)}, but this "
        f"is {describe_key(shard.key)}. Save one state for each rank, and load each on its rank."
    )


def get_source_signature(source: Any) -> list[str] | None:
    return get_pipeline_signature(source.stage) if isinstance(source, Dataset) else None


def has_own_state(source: Any) -> bool:
    return hasattr(source, "load_state_dict")


def get_source_history(source: Any) -> Any:
    """Return the state that `source` carries from one epoch to the next."""
    if isinstance(source, Dataset):
        return [
            [seed_state.iteration_count, seed_state.entropy]
            for seed_state in source.stage.list_seed_states()
        ]
    return source.state_dict() if has_own_state(source) else None


def load_source_history(source: Any, history: Any) -> None:
    if not isinstance(source, Dataset):
        return load_state_between_iterations(source, history)
    seed_values = [(int(iteration_count), int(entropy)) for iteration_count, entropy in history]
    for seed_state, (iteration_count, entropy) in [
        *zip(source.stage.list_seed_states(), seed_values, strict=True)
    ]:
        seed_state.iteration_count, seed_state.entropy = iteration_count, entropy
