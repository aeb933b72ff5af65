"""Saves and loads the state of a `DataLoader`.

A state holds a position, and what is needed to repeat the epoch's order. So another rank can load
it too, and gets its own samples.
"""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import data

from tfqueues._specs.state_dict import State, make_state, read_state_contents
from tfqueues._specs.statistics import register_observable
from tfqueues.errors import InvalidArgumentError
from tfqueues.runners._batches.metrics import LoaderMetrics
from tfqueues.torch._fetching import make_fetch_options
from tfqueues.torch._generators import GLOBAL_NAMES, GeneratorSet
from tfqueues.torch._progress import EpochProgress
from tfqueues.torch._sampling import get_epochs, is_predetermined, list_samplers, set_epochs
from tfqueues.torch._stateful import StatefulSource
from tfqueues.torch._worker_task import SOURCE_KEY, WorkerPosition, find_dataset_generators

_KIND = "DataLoader"
# Another rank repeats the delivered batches, for their random draws, if that takes at most so long.
MAX_OPTIONAL_REPLAY_SECONDS = 30.0


class LoaderTracker:
    """The mutable part of a `DataLoader`, which a shallow copy of its attributes shares.

    Attributes:
        progress: The progress of the latest iteration.
        loaded_state: The contents of a loaded state, until the next iteration starts.
        max_pending_count: How many batches a framework reads ahead of the position that it saves.
        segment_cache: Keeps the shared memory of one epoch's workers for those of the next.
    """

    def __init__(self) -> None:
        self.progress: EpochProgress | None = None
        self.loaded_state: State | None = None
        self.max_pending_count = 0
        self.segment_cache: object = None
        self._metrics: LoaderMetrics | None = None

    def pop_loaded_state(self) -> State | None:
        state, self.loaded_state = self.loaded_state, None
        return state

    def get_metrics(self, worker_count: int) -> LoaderMetrics:
        if self._metrics is None:
            self._metrics = LoaderMetrics(_KIND, worker_count)
            register_observable(self._metrics)
        self._metrics.worker_count = worker_count
        return self._metrics

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"progress": None, "segment_cache": None, "_metrics": None}


def find_order_generators(loader: Any) -> GeneratorSet:
    """Return the generators on which the order of the samples can depend, in this process."""
    if isinstance(loader.dataset, data.IterableDataset) and not loader.num_workers:
        return find_dataset_generators(make_fetch_options(loader))
    samplers = list_samplers(loader._index_sampler)
    if not is_predetermined(samplers[0]):
        return GeneratorSet(
            GLOBAL_NAMES, {"sampler": samplers[-1], "batch_sampler": samplers[0]}, [loader.dataset]
        )
    if (generator := getattr(samplers[-1], "generator", None)) is not None:
        return GeneratorSet((), {"sampler.generator": generator})
    is_random = isinstance(samplers[-1], _GLOBALLY_RANDOM_SAMPLERS)
    return GeneratorSet(["torch"] if is_random else (), {})


_GLOBALLY_RANDOM_SAMPLERS = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


def _find_generators(loader: Any) -> list[GeneratorSet]:
    """Return the generators of this process on which later batches can depend."""
    generator_sets = [find_order_generators(loader)]
    if loader.generator is not None:
        generator_sets.append(GeneratorSet((), {"generator": loader.generator}))
    elif loader.num_workers:
        generator_sets.append(GeneratorSet(["torch"], {}))
    if not loader.num_workers and not (fetch_options := make_fetch_options(loader)).is_pure():
        generator_sets.append(find_dataset_generators(fetch_options))
    return generator_sets


def _list_sources(loader: Any) -> list[Any]:
    return [*list_samplers(loader._index_sampler), loader.dataset]


def _get_rank(loader: Any) -> tuple[int, int]:
    """Return the rank and the world size, from the sampler or else from the job."""
    for source in _list_sources(loader):
        for names in ("rank", "num_replicas"), ("process_index", "num_processes"):
            rank, world_size = (getattr(source, "__dict__", {}).get(name) for name in names)
            if isinstance(rank, int) and isinstance(world_size, int):
                return rank, world_size
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def _get_settings(loader: Any) -> State:
    """Return the settings on which a position within an epoch depends."""
    is_iterable = isinstance(loader.dataset, data.IterableDataset)
    has_length = not is_iterable and hasattr(type(loader.dataset), "__len__")
    samplers = list_samplers(loader._index_sampler)
    batch_sizes = [getattr(sampler, "batch_size", None) for sampler in samplers]
    return {
        "len(dataset)": len(loader.dataset) if has_length else None,
        "batch_size": next((size for size in batch_sizes if type(size) is int), None),
        "world_size": _get_rank(loader)[1],
        "num_workers": loader.num_workers if is_iterable else None,
        "shuffle": type(samplers[-1]) is not data.SequentialSampler,
    }


def save_state(loader: Any, pending_count: int, is_finished: bool) -> State:
    """Return the state before the last `pending_count` batches, or after the present epoch."""
    tracker: LoaderTracker = loader._tracker
    if tracker.loaded_state is not None and (not is_finished or not tracker.loaded_state["epoch"]):
        return make_state(_KIND, {}, tracker.loaded_state["original"])
    progress, generator_sets = tracker.progress, _find_generators(loader)
    is_running = (
        progress is not None and not is_finished and (pending_count or not progress.is_finished)
    )
    contents: State = {
        "rank": _get_rank(loader)[0],
        "settings": _get_settings(loader),
        "worker_count": loader.num_workers,
        "seeds": {"torch": torch.initial_seed()},
        "generators": {},
        "has_started": progress is not None,
        "epochs": get_epochs(_list_sources(loader)),
        **dict.fromkeys(["epoch", "base_seed", "worker_snapshots", "sampler", "dataset"]),
    }
    for generators in generator_sets:
        contents["seeds"] |= generators.get_seeds()
        contents["generators"] |= generators.get_states()
    if progress is not None:
        if is_running:
            contents["epoch"] = progress.get_state(pending_count)
        else:
            contents["sampler"] = StatefulSource(
                list_samplers(loader._index_sampler)
            ).take_snapshot()
        if loader.num_workers and (is_running or loader.persistent_workers):
            contents["base_seed"] = progress.base_seed
            if not is_running:
                contents["worker_snapshots"] = [entry.snapshot for entry in progress.positions]
        is_iterable = isinstance(loader.dataset, data.IterableDataset)
        if not loader.num_workers and not (is_running and is_iterable):
            contents["dataset"] = StatefulSource([loader.dataset]).take_snapshot()
    return make_state(_KIND, {}, contents)


def load_state(loader: Any, state: Mapping[str, Any]) -> None:
    """Restore the generators and stateful objects, and leave the rest to the next iteration."""
    with read_state_contents(state, _KIND, {}, _KIND) as original:
        contents = dict(original)
        if contents["epoch"] is not None:
            contents["epoch"] = {**contents["epoch"], "replayed_count": 0}
            for name, expected in _get_settings(loader).items():
                if (saved := contents["settings"][name]) != expected:
                    raise InvalidArgumentError(
                        f"{_KIND}: cannot load a state from the middle of an epoch: expected "
                        f"{name}={expected!r}, got {name}={saved!r}."
                    )
        generator_sets = _find_generators(loader)
        if contents["worker_count"] != loader.num_workers:
            _drop_worker_states(contents)
        if contents["rank"] != _get_rank(loader)[0]:
            _adapt_to_rank(loader, contents, generator_sets)
        if contents["epoch"] is None and not loader.persistent_workers:
            contents["base_seed"] = contents["worker_snapshots"] = None
        StatefulSource(list_samplers(loader._index_sampler)).load_owner_state(contents["sampler"])
        StatefulSource([loader.dataset]).load_owner_state(contents["dataset"])
        set_epochs(_list_sources(loader), contents["epochs"])
        for generators in generator_sets:
            generators.set_states(contents["generators"])
    loader._tracker.progress, loader._tracker.loaded_state = None, contents | {"original": original}


def _drop_worker_states(contents: State) -> None:
    """Give the workers new random streams, so that they do not repeat the epoch's first draws."""
    contents["worker_snapshots"] = None
    if contents["epoch"] is None:
        contents["base_seed"] = None
    else:
        contents["epoch"]["positions"] = []
        offset = _SEED_STRIDE * (contents["epoch"]["batch_count"] + 1)
        contents["base_seed"] = ((contents["base_seed"] or 0) + offset) % 2**62


# An odd constant that separates derived seeds by more than any number of workers.
_SEED_STRIDE = 0x9E3779B97F4A7C15


def _adapt_to_rank(loader: Any, contents: State, generator_sets: list[GeneratorSet]) -> None:
    """Remove from another rank's state whatever would give this rank that rank's samples."""
    seeds = {"torch": torch.initial_seed()}
    for generators in generator_sets:
        seeds |= generators.get_seeds()
    # The generator of a sharding sampler is common to the ranks, whatever its seed is now.
    is_sharding = any(
        hasattr(source, "num_replicas") or hasattr(source, "num_processes")
        for source in list_samplers(loader._index_sampler)
    )
    common_names = {
        name
        for name, seed in seeds.items()
        if (seed is not None and seed == contents["seeds"].get(name))
        or (is_sharding and "sampler." in name)
    }
    contents["generators"] = {
        name: state for name, state in contents["generators"].items() if name in common_names
    }
    contents["sampler"] = contents["dataset"] = None
    epoch = contents["epoch"]
    if epoch is None:
        _drop_worker_states(contents)
        return
    if (log := epoch["log"]) is not None:
        if any(draws.keys() - common_names for draws in log["draws"].values()):
            warnings.warn(
                f"{_KIND}: the state is from rank {contents['rank']}, whose random order differs "
                "from this rank's, so the rest of this epoch may repeat samples. Save one state "
                "for each rank, or give the ranks one seed and a DistributedSampler.",
                stacklevel=4,
            )
        draws = {
            number: {name: state for name, state in states.items() if name in common_names}
            for number, states in log["draws"].items()
        }
        epoch["log"] = log = log | {"draws": draws, "snapshot": None, "history": None}
    if not loader.num_workers:
        return
    positions = [WorkerPosition(*position) for position in epoch["positions"]]
    has_draws = any(position.snapshot.keys() - {SOURCE_KEY} for position in positions)
    has_common_seed = ("torch" if loader.generator is None else "generator") in common_names
    is_replay_short = epoch["loading_seconds"] <= MAX_OPTIONAL_REPLAY_SECONDS * loader.num_workers
    is_repeatable = has_common_seed and epoch["has_new_workers"] and not epoch["early_numbers"]
    if log is None or (has_draws and is_replay_short and is_repeatable):
        epoch |= {"replayed_count": epoch["batch_count"], "batch_count": 0, "loading_seconds": 0.0}
        epoch |= {"positions": [], "next_worker_id": 0, "log": log and log | {"position": 0}}
    else:
        _drop_worker_states(contents)
    if not has_common_seed:
        contents["base_seed"] = (contents["base_seed"] + _SEED_STRIDE * seeds["torch"]) % 2**62
