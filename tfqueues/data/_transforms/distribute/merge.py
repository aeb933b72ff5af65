"""The stage that yields one rank's positions of the global order.

While every partition takes part in each round, a rank needs only its home partitions, and each
partition has one owner rank that reports on it. From the round in which the first partition is
missing, the positions shift, so every rank takes over all remaining partitions.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tfqueues._kernels.waiting.primitives import sleep
from tfqueues._specs.tree import copy_arrays
from tfqueues._utils.ranks import get_job_store
from tfqueues.data._kernels.blocks import copy_trees
from tfqueues.data._pipeline.context import Context, IterationCancelled, WorkerLost
from tfqueues.data._pipeline.stage import Cursor, ReadResult, Stage, Transform
from tfqueues.data._transforms.distribute.assignment import StepAssignment
from tfqueues.data._transforms.distribute.consumer import Consumer
from tfqueues.data._transforms.distribute.exchange import PeerExchange
from tfqueues.data._transforms.distribute.indexed_reader import unwrap_errors
from tfqueues.data._transforms.distribute.order import GlobalOrder
from tfqueues.data._transforms.distribute.partition_readers import PartitionReaders
from tfqueues.data._transforms.sharding import make_inner_reproducible

# After waiting this long for another rank, a rank reads that rank's partitions until it responds.
PEER_TIMEOUT_SECONDS = 5.0
SNAPSHOT_INTERVAL_SECONDS = 30.0
_MAX_SNAPSHOT_TIME_FRACTION = 0.01
# The limit for all ranks together, since one process holds the store.
_MAX_SHARED_SNAPSHOT_BYTES = 1 << 28
_MIN_POLL_SECONDS = 0.0002
_MAX_POLL_SECONDS = 0.02
# The targets for one read, whose overhead is proportional to the number of partitions.
_WINDOW_SECONDS = 0.05
_WINDOW_BYTES = 1 << 23
_MAX_WINDOW_LENGTH = 1 << 16


@dataclass(frozen=True, eq=False)
class MergePartitions(Transform):
    """`input` is the first partition. A step is one position of the global order on each rank."""

    kind = "distribute"
    # `get_digest` refers to the unpartitioned input, which identifies it to a snapshot.
    tuning_fields = ("input", "get_plan", "consumer")
    get_plan: Callable[[int], Stage] | None
    lengths: tuple[int, ...]
    run_length: int
    drops_remainder: bool
    assignment: StepAssignment
    consumer: Consumer
    get_digest: Callable[[], str]
    """Returns text that identifies the pipeline to other ranks."""

    def open(self, context: Context) -> Cursor:
        return MergeCursor(self, context)

    def get_read_ahead_count(self) -> int:
        return self.input.get_read_ahead_count()


class MergeCursor(Cursor):
    """Its state is taken by `get_state` instead of `state_dict`, from any thread."""

    def __init__(self, stage: MergePartitions, context: Context) -> None:
        self._stage, self._consumer = stage, stage.consumer
        self._world_size, self._rank = stage.assignment.world_size, stage.assignment.rank
        self._cancellation_token = context.cancellation_token
        self._lock = threading.Lock()
        # `get_state` holds this while it waits, so that a prefetching thread cannot starve it.
        self._state_request_lock = threading.Lock()
        self._order = order = GlobalOrder(stage.lengths, stage.run_length, stage.drops_remainder)
        self._position = self._retained_position = self._consumer.start_position
        self._window_step_count = self._max_limit = 1
        self._waiting_since: float | None = None
        self._is_replacing_peers = False
        self._has_valid_partitions = True
        self._home_partitions = stage.assignment.list_partitions(len(stage.lengths))
        self._owners = owners = stage.assignment.list_owners(len(stage.lengths))
        self._owned_partitions = [i for i in self._home_partitions if owners[i] == self._rank]
        # The owners of the partitions that this rank does not read.
        other_partitions = set(range(len(owners))).difference(self._home_partitions)
        self._peers = sorted({owners[partition] for partition in other_partitions})
        store = get_job_store() if len(set(owners)) > 1 else None
        digest = "" if store is None else f"{stage.get_digest()}/{self._world_size}"
        self._exchange = PeerExchange(store, digest, context.key, self._rank)
        # After a resume, the next state should not have to replay from the start.
        delay_seconds = 0 if self._position else SNAPSHOT_INTERVAL_SECONDS
        self._next_snapshot_time = time.monotonic() + delay_seconds
        self._published_bounds: Any = None
        # The ranks whose snapshots a takeover waits for, or None before it starts.
        self._awaited_ranks: list[int] | None = None
        rewriters = context.options.get("inner_rewriters", ())
        context = context.with_options(
            index_maps={},
            inner_salt=(),
            inner_rewriters=(*rewriters, partial(make_inner_reproducible, context)),
        )
        self._partitions = PartitionReaders(stage.input, stage.get_plan, context)
        self._partitions.first_indices = [0] * len(stage.lengths)
        self._reads_all_partitions = False
        self._partitions.shared_inputs.local_partitions = self._home_partitions
        if store is None and not order.is_regular:
            self._read_all_partitions()
        self._consumer.set_cursor(self)

    def _read_all_partitions(self) -> None:
        self._reads_all_partitions = True
        self._partitions.shared_inputs.local_partitions = self._list_local_partitions()

    @property
    def _needs_peers(self) -> bool:
        return not (self._reads_all_partitions or self._order.is_regular)

    def _list_local_partitions(self) -> Sequence[int]:
        all_partitions = range(len(self._stage.lengths))
        return all_partitions if self._reads_all_partitions else self._home_partitions

    def read(self, limit: int) -> ReadResult:
        poll_seconds = _MIN_POLL_SECONDS
        while not self._cancellation_token.is_stopped:
            with self._state_request_lock:
                pass
            with self._lock:
                # An interruption may lose elements inside a partition, which invalidates its state.
                self._has_valid_partitions = False
                try:
                    result = self._try_read(limit)
                except Exception as error:  # The error has no position in the global order.
                    raise WorkerLost from error
                self._has_valid_partitions = True
            if result is not None:
                return result
            if not self._is_replacing_peers:
                sleep(poll_seconds)
                poll_seconds = min(1.5 * poll_seconds, _MAX_POLL_SECONDS)
        raise IterationCancelled

    def _try_read(self, limit: int) -> ReadResult | None:
        """Return the next steps, or None if they depend on partitions of other ranks."""
        started_at = time.perf_counter()
        self._discard_consumed_elements()
        step_count = self._determine_steps()
        if step_count is None:
            self._replace_unresponsive_peers()
            return None
        self._waiting_since = None
        result = self._read_steps(step_count, limit, started_at) if step_count else []
        is_publisher = self._rank and self._owned_partitions and self._exchange.is_connected
        if is_publisher and not self._reads_all_partitions:
            self._publish_snapshot_if_due()
        return result

    def _publish_snapshot_if_due(self) -> None:
        """Give rank 0 a recent snapshot, so that its state alone resumes with a short replay."""
        started_at = time.monotonic()
        if started_at >= self._next_snapshot_time:
            snapshot = self._partitions.take_snapshot(self._owned_partitions)
            max_bytes = _MAX_SHARED_SNAPSHOT_BYTES // len(set(self._owners))
            self._exchange.publish_value("snapshot", snapshot, max_bytes)
            min_interval = (time.monotonic() - started_at) / _MAX_SNAPSHOT_TIME_FRACTION
            self._next_snapshot_time = started_at + max(SNAPSHOT_INTERVAL_SECONDS, min_interval)

    def _discard_consumed_elements(self) -> None:
        # One reading can be too high, while the consumer's thread unpacks a block.
        current = min(self._position, self._consumer.get_retained_position())
        position, self._retained_position = min(self._retained_position, current), current
        self._partitions.discard_elements(self._order.list_first_indices(position))

    def _determine_steps(self) -> int | None:
        """Return the number of steps to read, 0 at the end, or None to wait for other ranks."""
        order, world_size = self._order, self._world_size
        while True:
            while self._extend_bounds(self._list_local_partitions()):
                pass
            stop: float = order.known_count
            if self._needs_peers:
                self._exchange_bounds()
                stop = min(order.known_count, order.count_aligned_positions())
            if stop >= self._position + world_size:
                return min(self._window_step_count, (int(stop) - self._position) // world_size)
            if self._needs_peers:
                is_aligned = self._position + world_size <= order.count_aligned_positions()
                if is_aligned or not self._take_over_partitions():
                    return None
            elif order.is_complete:
                return 0

    def _extend_bounds(self, partitions: Sequence[int]) -> bool:
        """Read toward the end of the next windows. Return whether there is more to read."""
        order = self._order
        # The second window lets the other ranks proceed without waiting for this one.
        window_count = 2 if self._needs_peers else 1
        step_count = window_count * self._window_step_count
        length = order.get_required_length(self._position + step_count * self._world_size)
        stops = {
            partition: length
            for partition in partitions
            if not order.is_final[partition] and order.min_lengths[partition] < length
        }
        is_incomplete = self._partitions.read_toward(stops)
        readers = self._partitions.readers
        order.update_bounds(
            [(index, readers[index].stop, readers[index].has_ended) for index in stops]
        )
        return is_incomplete

    def _exchange_bounds(self) -> None:
        order, exchange, home_partitions = self._order, self._exchange, self._home_partitions
        bounds = order.list_bounds(self._owned_partitions)
        if bounds and bounds != self._published_bounds:
            exchange.publish_value("bounds", bounds)
            self._published_bounds = bounds
        if order.known_count < self._position + self._window_step_count * self._world_size:
            for peer_bounds in exchange.fetch_values("bounds", self._peers).values():
                bounds = [bound for bound in peer_bounds if bound[0] not in home_partitions]
                for partition, min_length, _ in bounds:
                    if min_length > order.min_lengths[partition] and self._awaited_ranks is None:
                        self._partitions.close_reader(partition)  # Its rank has caught up.
                order.update_bounds(bounds)
            if self._awaited_ranks is None:
                self._is_replacing_peers &= len(self._partitions.readers) > len(home_partitions)

    def _take_over_partitions(self) -> bool:
        """Exchange snapshots with the other ranks. Return whether none is missing."""
        order, partitions = self._order, self._partitions
        if self._awaited_ranks is None:
            self._awaited_ranks = self._peers
            if self._owned_partitions:
                snapshot = partitions.take_snapshot(self._owned_partitions)
                self._exchange.publish_value("takeover", snapshot)
        if not order.is_complete or self._position + self._world_size <= order.known_count:
            first_indices = order.list_first_indices(self._position)
            snapshots = self._exchange.fetch_values("takeover", self._awaited_ranks)
            partitions.load_snapshots(snapshots.values(), dict(enumerate(first_indices)))
            self._awaited_ranks = sorted({*self._awaited_ranks} - snapshots.keys())
            if self._get_awaited_indices():
                return False
        self._read_all_partitions()
        return True

    def _get_awaited_indices(self) -> dict[int, int]:
        """Return the next index of each partition that has no snapshot and is not read so far."""
        readers = self._partitions.readers
        return {
            partition: index
            for partition, index in enumerate(self._order.list_first_indices(self._position))
            if self._owners[partition] in (self._awaited_ranks or ())
            and index > 0
            and not (
                (reader := readers.get(partition)) and (reader.stop >= index or reader.has_ended)
            )
        }

    def _replace_unresponsive_peers(self) -> None:
        """If the consumer has waited too long, read a part of the other ranks' partitions."""
        now = time.monotonic()
        # A prefetching thread may be any distance ahead of the other ranks.
        if self._waiting_since is None or not self._consumer.is_waiting(self._position):
            self._waiting_since = now
        if now - self._waiting_since >= PEER_TIMEOUT_SECONDS or not self._exchange.is_connected:
            self._is_replacing_peers = True
        if self._is_replacing_peers and self._awaited_ranks is None:
            self._extend_bounds(range(len(self._stage.lengths)))
        elif self._is_replacing_peers:
            self._partitions.read_toward(self._get_awaited_indices())

    def _read_steps(self, step_count: int, limit: int, started_at: float) -> ReadResult:
        stage = self._stage
        is_full_window = step_count == self._window_step_count
        # A batch that spans two blocks would be copied again.
        self._max_limit = max(self._max_limit, limit)
        batch_step_count = max(1, self._max_limit // stage.run_length)
        if step_count > batch_step_count:
            previous_count = (self._position - self._consumer.start_position) // self._world_size
            step_count -= (previous_count + step_count) % batch_step_count
        positions = stage.assignment.list_positions(self._position, step_count)
        block = self._partitions.gather_elements(*self._order.locate_elements(positions))
        self._position += step_count * self._world_size
        if is_full_window:
            self._adapt_window(time.perf_counter() - started_at)
        has_errors = any(reader.has_errors for reader in self._partitions.readers.values())
        parts = unwrap_errors(block) if has_errors else block
        if isinstance(block, list) and self._consumer.may_modify_elements:
            # The retained elements become part of a state if the consumer has not received them.
            return tuple(
                copy_trees(part, copy_arrays) if isinstance(part, list) else part
                for part in (parts if isinstance(parts, tuple) else [parts])
            )
        return parts

    def _adapt_window(self, seconds: float) -> None:
        stage, step_count = self._stage, self._window_step_count
        sizes = [reader.element_bytes for reader in self._partitions.readers.values()]
        read_fraction = len(self._list_local_partitions()) / len(stage.lengths)
        step_length = stage.run_length * self._world_size * read_fraction
        max_length = min(_MAX_WINDOW_LENGTH, _WINDOW_BYTES / max(1, sum(sizes) / len(sizes)))
        # Reads are slow at intervals, when the stages of all partitions refill their buffers.
        growth = min(8, max(0.5, _WINDOW_SECONDS / max(seconds, 1e-6)))
        self._window_step_count = max(1, int(min(step_count * growth, max_length / step_length)))

    def get_state(self) -> dict[str, Any]:
        """Return the encoded state as of the last element that the consumer received."""
        with self._state_request_lock, self._lock:
            position: int = min(self._position, self._consumer.get_position())
            partitions = self._partitions
            partitions.discard_elements(self._order.list_first_indices(position))
            all_partitions = range(len(self._stage.lengths))
            bounds = self._order.list_bounds(all_partitions)
            is_valid = self._has_valid_partitions
            snapshots = [partitions.take_snapshot(all_partitions) if is_valid else None]
            if self._rank == 0 and not self._reads_all_partitions:
                snapshots += self._exchange.fetch_values("snapshot", self._peers).values()
            return {"position": position, "bounds": bounds, "snapshots": snapshots}

    def load_states(self, states: list[Any]) -> None:
        """Restore results of `get_state` from one or more ranks, before the first read."""
        with self._lock:
            for state in states:
                self._order.update_bounds(state["bounds"])
            first_indices = self._order.list_first_indices(self._position)
            self._partitions.discard_elements(first_indices)
            max_starts = dict(enumerate(first_indices))
            if self._position + self._world_size <= self._order.count_aligned_positions():
                max_starts = {index: max_starts[index] for index in self._list_local_partitions()}
            snapshots = [snapshot for state in states for snapshot in state["snapshots"]]
            self._partitions.load_snapshots(snapshots, max_starts)

    def close(self) -> None:
        self._partitions.close()
