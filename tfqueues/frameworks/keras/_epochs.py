"""The iterations over a dataset or loader, with the batches that Keras has not yet trained on."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from tfqueues.data._dataset import Dataset
from tfqueues.frameworks._loaders import set_sampler_epoch
from tfqueues.runners._leases import LeaseScope, TrackedLease, can_lease, close_source


class EpochReader:
    """One iteration over a source. TensorFlow reads it from its own threads.

    When the reader is dropped, the buffered batches return to the queue that they came from.

    Args:
        iterator: The source's iterator.
        batch_count: The length of the iteration, or None if it is unknown.
        start_index: The index of the first batch, which is 0 unless a state was loaded.
        batches: The batches that precede those of `iterator`.
    """

    def __init__(
        self,
        iterator: Iterator[Any],
        batch_count: int | None,
        start_index: int = 0,
        batches: Iterable[Any] = (),
    ) -> None:
        self.iterator = iterator
        self.lock = threading.RLock()
        # The index of `buffer[0]`, which is the first batch that has not been released.
        self.start_index = start_index
        self.buffer = deque(batches)
        self._next_index = start_index
        self._batch_count = batch_count
        self._is_exhausted = False
        self._leases = LeaseScope()
        self._leases_by_index: dict[int, list[TrackedLease]] = {}
        weakref.finalize(self, _restore_leases, self._leases, iterator)

    def has_batch(self, index: int) -> bool:
        """Read up to the batch at `index`, and return whether it exists."""
        with self.lock:
            while not self._is_exhausted and index >= self.start_index + len(self.buffer):
                self._read_batch()
            return index < self.start_index + len(self.buffer)

    def _read_batch(self) -> None:
        read = self._leases.read_next if can_lease(self.iterator) else next
        try:
            batch = read(self.iterator)
        except Exception as error:
            self._leases.deliver(self._leases.pop_arrived())
            if not isinstance(error, StopIteration):
                raise
            self._is_exhausted = True
        else:
            self._leases_by_index[self.start_index + len(self.buffer)] = self._leases.pop_arrived()
            self.buffer.append(batch)

    def peek_batches(self) -> Iterator[Any]:
        """Yield the batches that have not been released, without consuming them."""
        for offset in count():
            with self.lock:
                if not self.has_batch(self.start_index + offset):
                    return
                batch = self.buffer[offset]
            yield batch

    def read_batches(self, retains_batches: bool) -> Iterator[Any]:
        """Yield each batch once. With `retains_batches`, it stays buffered until its release."""
        while True:
            with self.lock:
                if not self.has_batch(self._next_index):
                    return
                batch = self.buffer[self._next_index - self.start_index]
                self._next_index += 1
                if not retains_batches:
                    self.release_batches(1)
                if self._next_index == self._batch_count:
                    # Keras reads no further, and a cache is stored only at the end of its input.
                    self.has_batch(self._next_index)
            yield batch

    def release_batches(self, max_count: int) -> None:
        """Drop the first `max_count` batches that `read_batches` has yielded."""
        with self.lock:
            for _ in range(min(max_count, self._next_index - self.start_index)):
                self.buffer.popleft()
                self._leases.deliver(self._leases_by_index.pop(self.start_index, []))
                self.start_index += 1


def _restore_leases(leases: LeaseScope, iterator: Iterator[Any]) -> None:
    if leases.registry.is_used:
        # The iterator restores its own read-ahead first, which is newer.
        close_source(iterator)
        leases.close()
        leases.registry.restore_abandoned()


class EpochSource:
    """Opens one `EpochReader` for each epoch of a dataset or loader.

    Args:
        source: A `Dataset`, `Loader` or `DataLoader` that yields batches.

    Attributes:
        batch_count: The length of an epoch, or None if it is unknown or infinite.
        retains_batches: Whether batches stay buffered until `release_batches`, so that a state
            includes those that Keras has read ahead.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        try:
            self.batch_count: int | None = len(source)
        except TypeError:
            self.batch_count = None
        self.retains_batches = False
        self._next_epoch = 0
        # Opened by a peek or by a loaded state, and used for the next epoch.
        self._next_reader: EpochReader | None = None
        # Kept only with `retains_batches`, so that workers stop when Keras drops its iterator.
        self._reader: EpochReader | None = None

    @property
    def start_index(self) -> int:
        """The index of the batch with which the next epoch begins."""
        return 0 if self._next_reader is None else self._next_reader.start_index

    def _get_next_reader(self) -> EpochReader:
        if self._next_reader is None:
            if not isinstance(self._source, Dataset):
                set_sampler_epoch(self._source, self._next_epoch)
            self._next_reader = EpochReader(iter(self._source), self.batch_count)
            self._next_epoch += 1
        return self._next_reader

    def peek_batches(self) -> Iterator[Any]:
        """Yield the batches of the next epoch, which yields them again."""
        yield from self._get_next_reader().peek_batches()

    def read_epoch(self) -> Iterator[Any]:
        """Yield the batches of the next epoch. The epoch begins only when a batch is requested."""
        reader, self._next_reader = self._get_next_reader(), None
        if self.retains_batches:
            self._reader = reader
        yield from reader.read_batches(self.retains_batches)

    def release_batches(self, max_count: int) -> None:
        """Record that Keras has trained on the next `max_count` batches of the current epoch."""
        if self._reader is not None:
            self._reader.release_batches(max_count)

    def start_retaining(self) -> None:
        self.retains_batches, self._reader = True, None

    def stop_retaining(self) -> None:
        self.retains_batches, self._reader = False, None

    def is_epoch_finished(self) -> bool:
        """Return whether all batches of the current epoch have been released."""
        return self._reader is None or not self._reader.has_batch(self._reader.start_index)

    def state_dict(self) -> dict[str, Any]:
        """Return the state after the last released batch."""
        reader = self._reader or self._get_next_reader()
        stateful = reader.iterator if isinstance(self._source, Dataset) else self._source
        with reader.lock:
            # After this, an empty buffer means that the epoch is finished.
            reader.has_batch(reader.start_index)
            return {
                "next_epoch": self._next_epoch,
                "start_index": reader.start_index,
                "batches": list(reader.buffer),
                "source": stateful.state_dict(),  # type: ignore[union-attr]
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a result of `state_dict`."""
        self._next_reader = self._reader = None
        iterator: Any
        if isinstance(self._source, Dataset):
            iterator = iter(self._source)
            iterator.load_state_dict(state["source"])
        else:
            self._source.load_state_dict(state["source"])
            iterator = iter(self._source if state["batches"] else ())
        self._next_epoch = state["next_epoch"]
        if state["batches"]:
            self._next_reader = EpochReader(
                iterator, self.batch_count, state["start_index"], state["batches"]
            )
