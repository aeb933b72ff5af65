"""The context that an iteration passes to its stages: seeds, options and a cancellation token."""

import secrets
import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tfqueues._utils.arguments import as_integer
from tfqueues.data._pipeline.statistics import StageMeter
from tfqueues.runners._leases import LeaseScope


class SeedState:
    """The seed of one random stage, and the iteration count that makes its epochs differ.

    Attributes:
        seed: The user's seed, or None.
        varies_by_iteration: Whether each iteration and epoch uses different random numbers.
        entropy: `seed`, or a random number if `seed` is None.
        iteration_count: The number of iterations that have started.
    """

    def __init__(self, seed: int | None, varies_by_iteration: bool = True) -> None:
        self.seed = None if seed is None else as_integer(seed, "seed") % 2**64
        self.varies_by_iteration = bool(varies_by_iteration)
        self.entropy = secrets.randbits(63) if self.seed is None else self.seed
        self.iteration_count = 0

    def __repr__(self) -> str:
        # Pipeline signatures and snapshot fingerprints store this text.
        return f"seed={self.seed}" + ("" if self.varies_by_iteration else " for every pass")


class IndexMap(NamedTuple):
    """Maps a position in a stage's input to the index from which its random numbers are derived.

    Runs of `run_length` positions map to consecutive indices, and start `stride` indices apart.
    The items of `offsets` are added to consecutive runs, and repeat cyclically.
    """

    offsets: tuple[int, ...] = (0,)
    stride: int = 1
    run_length: int = 1

    def __call__(self, position: int) -> int:
        run, remainder = divmod(position, self.run_length)
        return self.offsets[run % len(self.offsets)] + run * self.stride + remainder


class IterationCancelled(BaseException):
    """Unwinds a thread of a closed iteration. Stages do not catch it as an element's error."""


class WorkerLost(BaseException):
    """Ends an iteration that cannot continue, as after a worker's death. `__cause__` is raised."""


class CancellationToken:
    """A stop flag for the stages that were opened with this token or with a descendant."""

    def __init__(self, parent: "CancellationToken | None" = None) -> None:
        self.is_stopped = False
        self._parent = parent  # Keeps the ancestors alive, so that they can stop this token.
        self._children: set[weakref.ref[CancellationToken]] = set()
        if parent is not None:
            parent._children.add(weakref.ref(self, parent._children.discard))
            if parent.is_stopped:
                self.is_stopped = True

    def stop(self) -> None:
        """Set the flag of this token and of its descendants."""
        self.is_stopped = True
        for reference in self._children.copy():
            if (child := reference()) is not None:
                child.stop()


class SharedIterationState:
    """The counters and worker pools that all stages and threads of one iteration share."""

    def __init__(self) -> None:
        self.ignored_error_count = 0
        self.meters: dict[object, StageMeter] = {}
        """The meter of each stage. An inner dataset's time counts toward the stage reading it."""
        self._lock = threading.Lock()
        self._worker_pools: dict[object, Any] = {}

    def count_ignored_error(self) -> None:
        with self._lock:
            self.ignored_error_count += 1

    def get_worker_pool(self, processes: object) -> Any:
        """Return the pool for a `processes` argument. Epochs reuse it, since startup is slow."""
        # Imported here so that a pipeline without processes does not load the transport.
        from tfqueues.runners._processes.dispatch import make_worker_pool

        worker_pool = make_worker_pool(processes, keeps_workers=True)
        if worker_pool is processes:  # The user's own pool outlives the iteration.
            return worker_pool
        return self._worker_pools.setdefault(processes, worker_pool)

    def shut_down_worker_pools(self) -> None:
        for worker_pool in list(self._worker_pools.values()):
            worker_pool.shutdown()


@dataclass(frozen=True)
class Context:
    """The environment in which a stage is opened."""

    key: tuple[int, ...]
    """The iteration index, then the index of each enclosing `repeat` epoch and inner dataset."""
    entropy: int
    """The seed of the unseeded stages of inner datasets."""
    seeds: Mapping[SeedState, tuple[int, ...]]
    cancellation_token: CancellationToken = field(default_factory=CancellationToken)
    shared: SharedIterationState = field(default_factory=SharedIterationState)
    options: Mapping[str, Any] = field(default_factory=dict)
    """Options that a stage sets for all of its upstream stages."""
    leases: LeaseScope = field(default_factory=LeaseScope)
    """Collects the leases of the queue elements that the stage reads."""

    def make_seed_sequence(self, seed_state: SeedState) -> np.random.SeedSequence:
        spawn_key = self.key if seed_state.varies_by_iteration else ()
        return np.random.SeedSequence(self.seeds[seed_state], spawn_key=spawn_key)

    def get_index_map(self, seed_state: SeedState | None) -> IndexMap:
        """Return the map from a stage's input positions to the same indices on any world size."""
        index_map: IndexMap = self.options.get("index_maps", {}).get(seed_state, IndexMap())
        return index_map

    def make_rng(self, seed_state: SeedState) -> np.random.Generator:
        """Return a generator that depends only on the stage's seed and on `key`."""
        return np.random.default_rng(self.make_seed_sequence(seed_state))

    def make_child(
        self,
        index: int,
        inner_seed_states: Iterable[SeedState] = (),
        salted_states: Iterable[SeedState] = (),
    ) -> "Context":
        """Return the context for the epoch or the inner dataset `index`.

        An inner dataset is created again when a state is loaded, so its unseeded stages take their
        seeds from `entropy`. The seeds of `salted_states` also depend on the rank or the shard.
        """
        seeds: dict[SeedState, tuple[int, ...]] = {
            state: (self.entropy, position)
            if state.seed is None and state.varies_by_iteration
            else (state.entropy,)
            for position, state in enumerate(inner_seed_states)
        }
        for state in salted_states:
            seeds[state] += self.options.get("inner_salt", ())
        seeds.update(self.seeds)
        return Context(
            (*self.key, index),
            self.entropy,
            seeds,
            self.cancellation_token,
            self.shared,
            self.options,
            self.leases,
        )

    def record_file_read(self, path: str, storage_options: Any = None) -> None:
        """Notify the downstream snapshots that the stage is about to read the file `path`."""
        for callback in self.options.get("file_callbacks", ()):
            callback(path, storage_options)

    def with_child_token(self) -> "Context":
        """Return a context whose stages can be stopped without stopping the whole iteration."""
        return replace(self, cancellation_token=CancellationToken(self.cancellation_token))

    def with_lease_scope(self, allows_blocks: bool = False) -> "Context":
        """Return the context for the input of a stage that buffers elements."""
        leases = LeaseScope(self.leases, allows_blocks)
        # This runs for each stage of each inner dataset, and `replace` takes twice as long.
        return Context(
            self.key,
            self.entropy,
            self.seeds,
            self.cancellation_token,
            self.shared,
            self.options,
            leases,
        )

    def with_options(self, **options: Any) -> "Context":
        return replace(self, options={**self.options, **options})
