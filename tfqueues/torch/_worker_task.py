"""`DataLoaderTask`: what a worker process of a `DataLoader` runs."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from tfqueues.runners._batches.task import WorkerExhausted
from tfqueues.runners._batches.tensors import set_worker_info
from tfqueues.torch._fetching import FetchOptions, ItemGroups
from tfqueues.torch._generators import GLOBAL_NAMES, GeneratorSet, get_referenced_globals
from tfqueues.torch._sampling import get_epochs, set_epochs
from tfqueues.torch._stateful import StatefulSource, restart_if_empty

# The key of the dataset's own state in a snapshot. The other keys name generators.
SOURCE_KEY = "source"
# When a snapshot was taken: after its batch, or at the start or the end of an iterable.
AFTER_BATCH, AT_START, AT_END = range(3)


class WorkerPosition(NamedTuple):
    """The progress of one worker in an epoch.

    Attributes:
        batch_count: The number of its batches or exceptions that the consumer has received.
        has_ended: Whether its copy of an iterable dataset has ended.
        snapshot: The states of the generators that it has used, and of its dataset.
        snapshot_batch_count: The value of `batch_count` at `snapshot`.
    """

    batch_count: int = 0
    has_ended: bool = False
    snapshot: dict[str, Any] = {}  # noqa: RUF012
    snapshot_batch_count: int = 0

    def start_epoch(self) -> "WorkerPosition":
        """Return the position of a persistent worker at the start of its next epoch."""
        return WorkerPosition(snapshot=self.snapshot)


class EpochArgument(NamedTuple):
    """What each worker receives at the start of an epoch.

    Attributes:
        shared_seed: The seed of a DataPipe.
        positions: The position of each worker, if the epoch starts from a loaded state.
    """

    shared_seed: int | None
    positions: list[WorkerPosition] | None = None


def find_dataset_generators(options: FetchOptions) -> GeneratorSet:
    read = getattr(
        type(options.dataset), "__iter__" if options.is_iterable else "__getitem__", None
    )
    variables = get_referenced_globals(read) | get_referenced_globals(options.collate_fn)
    roots = {"dataset": options.dataset, "collate_fn": options.collate_fn, "globals": variables}
    return GeneratorSet(GLOBAL_NAMES, roots)


def _seed_torch(seed: int) -> None:
    """Call `torch.manual_seed` without the stack trace that it formats for each device type.

    Reading the source files of that trace would take almost half of a worker's start-up time.
    """
    previous_limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", None), 0
    try:
        torch.manual_seed(seed)
    finally:
        if previous_limit is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = previous_limit


class DataLoaderTask:
    """Implements `BatchTask`.

    A result is `(batch, changes, timing)`. `changes` updates the worker's snapshot, or is None.
    `timing` tells when that snapshot was taken. A result with `AT_END` has no batch.
    """

    def __init__(
        self,
        options: FetchOptions,
        base_seed: int,
        worker_init_fn: Callable[[int], None] | None,
    ) -> None:
        self._fetch_options, self._base_seed = options, base_seed
        self._worker_init_fn = worker_init_fn
        self.shared_seed: int | None = None  # The seed of a DataPipe in the first epoch.

    def start_worker(self, worker_id: int, worker_count: int) -> None:
        """Seed the global generators exactly as PyTorch does."""
        self._worker_id = worker_id
        torch.set_num_threads(1)
        seed = self._base_seed + worker_id
        random.seed(seed)
        _seed_torch(seed)
        np.random.seed(data._utils.worker._generate_state(self._base_seed, worker_id))
        self._seed_data_pipe(self.shared_seed)
        set_worker_info(worker_id, worker_count, seed, self._fetch_options.dataset)
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)
        self._is_pure = self._fetch_options.is_pure()
        if not self._is_pure:
            self._generators = find_dataset_generators(self._fetch_options)
            self._reported_states: dict[str, Any] = self._generators.get_states()
            self._has_fetched = False

    def _seed_data_pipe(self, seed: int | None) -> None:
        if seed is not None:
            generator = torch.Generator().manual_seed(seed)
            data.graph_settings.apply_random_seed(self._fetch_options.dataset, generator)

    def start_epoch(self, argument: EpochArgument) -> Callable[[Any], Any]:
        if argument.shared_seed != self.shared_seed:
            self._seed_data_pipe(argument.shared_seed)
        options = self._fetch_options
        if self._is_pure:
            read_batch = options.make_fetcher()
            return lambda request: (read_batch(request), None, AFTER_BATCH)
        position = argument.positions[self._worker_id] if argument.positions else WorkerPosition()
        generator_states = dict(position.snapshot)
        source_snapshot = generator_states.pop(SOURCE_KEY, None)
        self._source = StatefulSource([options.dataset])
        if options.is_iterable:
            return self._open_iterable(position, generator_states, source_snapshot)
        self._source.load_owner_state(source_snapshot)
        self._generators.set_states(generator_states)
        fetch = options.make_fetcher()

        def fetch_with_changes(request: Any) -> tuple[Any, dict[str, Any], int]:
            return fetch(request), self._get_changes(self._source.take_snapshot()), AFTER_BATCH

        return fetch_with_changes

    def _open_iterable(
        self, position: WorkerPosition, generator_states: dict[str, Any], source_snapshot: Any
    ) -> Callable[[Any], Any]:
        options, source = self._fetch_options, self._source
        make_iterator = partial(iter, options.dataset)
        items: Iterator[Any]
        start_states = None
        if position.has_ended:
            source.load_owner_state(source_snapshot)
            items = iter(())
        elif position.snapshot_batch_count:
            items = source.open_iterator(make_iterator, source_snapshot)
        else:
            self._generators.set_states(generator_states)
            generator_states, start_states = {}, self._generators.get_states()
            self._reported_states = {}
            items = self._open_from_start(make_iterator, source_snapshot)
        self._generators.set_states(generator_states)
        groups, collate = ItemGroups(items, options), options.make_collator()
        for _ in range(position.batch_count - position.snapshot_batch_count):
            # A collator may draw from the dataset's generators. An exception was delivered before.
            with suppress(Exception):
                collate(next(groups))
        has_reported_end = False

        def fetch(request: None) -> tuple[Any, dict[str, Any] | None, int]:
            nonlocal has_reported_end, start_states
            if has_reported_end:
                raise WorkerExhausted
            try:
                group = next(groups)
            except StopIteration:
                has_reported_end = True
                return None, self._get_changes(source.take_snapshot()), AT_END
            batch = collate(group)
            # After a partial batch, the dataset may have reset its state for the next epoch.
            snapshot = None if groups.has_ended else source.take_periodic_snapshot()
            changes, start_states = start_states, None
            if snapshot is None:
                return batch, changes, AT_START
            return batch, self._get_changes(snapshot), AFTER_BATCH

        return fetch

    def _open_from_start(self, make_iterator: Any, source_snapshot: Any) -> Iterator[Any]:
        """Start the epoch. `source_snapshot` is from the end of the previous one, or None."""
        open_iterator = partial(self._source.open_iterator, make_iterator)
        if source_snapshot is None:
            return open_iterator()
        epochs = get_epochs([self._fetch_options.dataset])
        self._source.load_owner_state(source_snapshot)
        set_epochs([self._fetch_options.dataset], epochs)
        return restart_if_empty(open_iterator)

    def _get_changes(self, source_snapshot: Any) -> dict[str, Any]:
        if not self._has_fetched:  # A dataset may create a generator on first use.
            self._has_fetched, self._generators = True, find_dataset_generators(self._fetch_options)
        states, reported = self._generators.get_states(), self._reported_states
        changes: dict[str, Any] = {}
        if states != reported:
            changes = {name: state for name, state in states.items() if reported.get(name) != state}
            self._reported_states = states
        if source_snapshot is not None:
            changes[SOURCE_KEY] = source_snapshot
        return changes
