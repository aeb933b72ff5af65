"""`EpochProgress`: the position of one iteration. It outlives the iterator and its workers."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from tfqueues.torch._replay import ReadLog
from tfqueues.torch._worker_task import AFTER_BATCH, AT_END, WorkerPosition

# How many of the latest batches a state can exclude, because a framework has read them ahead.
MAX_PENDING_BATCHES = 256


class EpochProgress:
    """What the consumer has received in one epoch.

    Attributes:
        batch_count: The number of batches, including exceptions in place of batches.
        log: The log of the sampler, or of an iterable dataset in this process.
        base_seed: The seed from which the workers derive theirs.
        shared_seed: The seed of a DataPipe.
        has_new_workers: Whether the workers started with this epoch.
        is_finished: Whether the iterator has raised `StopIteration`.
        dataset_epochs: The dataset's `epoch` attribute at the start.
        loading_seconds: The time that computing the batches took, summed over the workers.
        positions: The position of each worker.
        next_worker_id: The worker that has the next batch of an iterable dataset.
    """

    def __init__(self, worker_count: int) -> None:
        self.batch_count = 0
        self.log: ReadLog | None = None
        self.base_seed = 0
        self.shared_seed: int | None = None
        self.has_new_workers = True
        self.is_finished = False
        self.dataset_epochs: list[int | None] = []
        self.loading_seconds = 0.0
        self.positions = [WorkerPosition()] * worker_count
        self.next_worker_id = 0
        # With `in_order=False`: the requests after the first undelivered one that were delivered.
        self._early_numbers: set[int] = set()
        # For each of the latest results: its request number or None, its worker, and that worker's
        # previous position.
        self._deliveries: deque[tuple[int | None, int, WorkerPosition]] = deque(
            maxlen=MAX_PENDING_BATCHES + worker_count
        )

    def add_result(
        self, request_number: int, worker_id: int, changes: dict[str, Any] | None, timing: int
    ) -> None:
        """Record a result of `DataLoaderTask`."""
        position = batch_count, _, snapshot, snapshot_batch_count = self.positions[worker_id]
        if timing == AT_END:
            self._deliveries.append((None, worker_id, position))
        else:
            self._deliveries.append((request_number, worker_id, position))
            if request_number != self.batch_count or self._early_numbers:
                self._early_numbers.add(request_number)
            self.batch_count += 1
            batch_count += 1
            while (
                first_missing := self.batch_count - len(self._early_numbers)
            ) in self._early_numbers:
                self._early_numbers.remove(first_missing)
        if changes is not None:
            snapshot = snapshot | changes if changes else snapshot
            if timing in (AFTER_BATCH, AT_END):
                snapshot_batch_count = batch_count
        self.positions[worker_id] = WorkerPosition(
            batch_count, timing == AT_END, snapshot, snapshot_batch_count
        )
        self.next_worker_id = worker_id + 1

    def get_state(self, pending_count: int) -> dict[str, Any]:
        """Return the position as it was before the last `pending_count` batches."""
        pending_count = min(pending_count, self.batch_count)
        positions, next_worker_id = self.positions[:], self.next_worker_id
        early_numbers = set(self._early_numbers)
        prefix_count = self.batch_count - len(early_numbers)
        pending_numbers: set[int] = set()
        for request_number, worker_id, position in reversed(self._deliveries):
            if len(pending_numbers) == pending_count:
                break
            positions[worker_id], next_worker_id = position, worker_id
            if request_number is not None:
                pending_numbers.add(request_number)
        if not positions:
            pending_numbers = set(range(prefix_count - pending_count, prefix_count))
        first_missing = min([prefix_count, *pending_numbers])
        early_numbers.update(range(first_missing, prefix_count))
        return {
            "batch_count": self.batch_count - len(pending_numbers),
            "early_numbers": sorted(early_numbers - pending_numbers),
            "log": None if self.log is None else self.log.get_state(first_missing),
            "shared_seed": self.shared_seed,
            "has_new_workers": self.has_new_workers,
            "dataset_epochs": self.dataset_epochs,
            "loading_seconds": self.loading_seconds,
            "positions": list(map(tuple, positions)),
            "next_worker_id": next_worker_id,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.batch_count, self._early_numbers = state["batch_count"], set(state["early_numbers"])
        self.has_new_workers = state["has_new_workers"]
        self.loading_seconds, self.next_worker_id = (
            state["loading_seconds"],
            state["next_worker_id"],
        )
        if state["positions"]:
            self.positions = [WorkerPosition(*position) for position in state["positions"]]
