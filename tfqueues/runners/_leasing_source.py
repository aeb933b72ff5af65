"""A source cursor that keeps the leases of its items until they are delivered."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from tfqueues._specs.state_dict import State
from tfqueues._utils.exit_hooks import register_finalizer
from tfqueues.errors import OutOfRangeError
from tfqueues.resources import QueueBase
from tfqueues.resources.queues._kernels.packing import load_lease, save_lease
from tfqueues.resources.queues._kernels.queue import QueueReader
from tfqueues.resources.queues._kernels.recording import RecordingIterator
from tfqueues.runners._kernels.lease_recorder import LeaseRecorder, check_generator
from tfqueues.runners._leases import LeaseScope, TrackedLease, can_lease, close_source
from tfqueues.runners._source import SourceCursor


class LeasingSourceCursor(SourceCursor):
    """A source cursor whose `close` returns the undelivered items to their queue.

    That includes the dequeues that a generator or similar iterator makes.
    An async iterator that wraps a leasing iterator is replaced by the latter.

    Attributes:
        is_leasing: Whether the source may read from a queue. If not, read `iterator` directly.
        leases: The root scope, which holds the leases of all items that were read.
    """

    def __init__(
        self,
        source: Any,
        leases: LeaseScope,
        *,
        is_async: bool = False,
    ) -> None:
        super().__init__(source, is_async)
        if is_async and can_lease(sync_iterator := getattr(self.iterator, "sync", None)):
            self._async_iterator = self.iterator  # Dropping it could close `sync_iterator`.
            self.iterator, self.is_async = sync_iterator, False
        self.leases = leases
        self._recorder: LeaseRecorder | None = None
        if not (can_lease(self.iterator) or self._is_seekable()):
            check_generator(self.iterator)
            # The state of a source cannot hold the leases of a queue that is hidden in the source.
            takes_leases = self._get_stateful_source() is None
            on_read = partial(_finish_read, weakref.ref(self))
            self._recorder = LeaseRecorder(leases, on_read, takes_leases)
        self._single_reads: RecordingIterator | None = None
        self.is_leasing = self._recorder is not None or can_lease(self.iterator)
        self._leases_by_index: dict[int, list[TrackedLease]] = {}
        # Leases of a local queue that no scope knows yet. Most are released in that state.
        self._untracked_leases: dict[int, Any] = {}
        self._end_index: int | None = None
        self._on_first_lease: Callable[[], None] | None = None
        if self.is_leasing:
            # A queue in another process outlives this one.
            register_finalizer(self, partial(_close_at_exit, weakref.ref(self)))

    def read_item(self, index: int) -> Any:
        """Return the next item, whose index in the source is `index`."""
        if self._recorder is not None:
            if self._single_reads is None or self._single_reads.index != index:
                self._single_reads = RecordingIterator(self.iterator, self._recorder, index)
            return next(self._single_reads)
        try:
            if not can_lease(self.iterator):  # A loaded state was taken after the source's end.
                return next(self.iterator)
            return self.leases.read_next(self.iterator)
        except Exception:
            self._end_index = index
            raise
        finally:
            self._assign_leases(index)

    def dequeue_item(self, index: int, timeout: float) -> Any:
        """As `read_item`, for a queue's reader. Raises `OutOfRangeError` at the end."""
        item = self.leases.dequeue(self.iterator, timeout)
        self._assign_leases(index)
        return item

    def iterate_from(self, start_index: int) -> Iterator[Any]:
        """Return the equivalent of calling `read_item` for each index from `start_index` on."""
        if self._recorder is not None:
            return RecordingIterator(self.iterator, self._recorder, start_index)
        if isinstance(self.iterator, QueueReader):
            return self._iterate_reader(self.iterator, start_index)
        return map(self.read_item, itertools.count(start_index))

    def _iterate_reader(self, reader: QueueReader, start_index: int) -> Iterator[Any]:
        registry, leases = self.leases.registry, self._untracked_leases
        read_leased, timeout = reader.read_leased, reader.timeout
        self.leases.check_open()
        registry.is_used = True
        with suppress(OutOfRangeError):
            for index in itertools.count(start_index):
                item, leases[index] = read_leased(timeout, registry.copies_values)
                if registry.is_closed:
                    self._track_leases([index])  # This restores the lease.
                    self.leases.check_open()
                yield item
                del item

    def add_reader_lease(self, index: int, lease: Any) -> None:
        """Keep the lease of the item at `index`, which the caller read with `read_leased`."""
        self.leases.registry.is_used = True
        self._untracked_leases[index] = lease

    def _track_leases(self, indices: Iterable[int]) -> None:
        """Move the untracked leases at `indices` to the root scope."""
        with self.leases.registry.lock:
            for index in indices:
                if (lease := self._untracked_leases.pop(index, None)) is not None:
                    self.leases.add_lease(lease)
                    self._assign_leases(index)

    def call_at_first_lease(self, callback: Callable[[], None]) -> None:
        """Call `callback` once, before the first item that may have a lease is returned."""
        if self._recorder is None:
            callback()
        else:
            self._on_first_lease = callback

    def _assign_leases(self, index: int) -> None:
        if self.leases.arrived:
            if (callback := self._on_first_lease) is not None:
                self._on_first_lease = None
                callback()
            self._leases_by_index[index] = self.leases.pop_arrived()

    def deliver(self, indices: Iterable[int]) -> bool:
        """Record that the consumer receives the items at `indices`. See `LeaseScope.deliver`."""
        by_index = self._leases_by_index
        if untracked := self._untracked_leases:
            indices = list(indices)
            with self.leases.registry.lock:
                if self.leases.consumer is not None or self.leases.registry.is_closed:
                    self._track_leases(indices)
                else:
                    for index in indices:
                        untracked.pop(index, None)
                    if not by_index:
                        return True
        return self.leases.deliver_indexed(by_index, indices)

    def deliver_end(self, index: int) -> None:
        """Record that the consumer receives the source's end or error, if that is at `index`."""
        if index == self._end_index:
            self.deliver([index])

    def deliver_source_end(self) -> None:
        """Release the leases of the elements that the source discarded after its last item."""
        if self._end_index is not None:
            self.deliver([self._end_index])

    def state_dict(self, read_count: int) -> State:
        state = super().state_dict(read_count)
        self._track_leases(list(self._untracked_leases))
        if self._leases_by_index:
            pairs = list(self._leases_by_index.items())
            state["leases"] = [
                [index, save_lease(tracked.lease)] for index, leases in pairs for tracked in leases
            ]
        return state

    def load_state_dict(self, state: State) -> None:
        loaded = [
            (int(index), load_lease(_find_reader(self.source).store, saved_lease))
            for index, saved_lease in state.get("leases", ())
        ]
        super().load_state_dict(state)
        # The queue's contents were replaced, so the earlier leases have nothing to return to.
        self.leases.pop_arrived()
        self.leases.registry.leases.clear()
        self._untracked_leases.clear()
        self._leases_by_index, self._end_index, self._single_reads = {}, None, None
        for index, lease in loaded:
            self.leases.add_lease(lease)
            self._leases_by_index.setdefault(index, []).extend(self.leases.pop_arrived())

    def close(self) -> None:
        """Restore the undelivered items. Stop the thread that reads the source first."""
        if not self.is_leasing:
            return
        with self.leases.registry.lock:
            self._track_leases(list(self._untracked_leases))
            self.leases.registry.close()
        self._track_leases(list(self._untracked_leases))  # From a read that ended meanwhile.
        try:
            is_callers_iterator = self.iterator is self.source or self.iterator is getattr(
                self.source, "sync", None
            )
            if self._recorder is None:
                if not is_callers_iterator:
                    close_source(self.iterator)
            elif inspect.isgeneratorfunction(getattr(type(self.source), "__iter__", None)):
                self._recorder.close_generator(self.iterator)  # Only this cursor refers to it.
            else:
                self._recorder.detach_iterator(self.iterator)
        finally:
            self._leases_by_index, self._on_first_lease = {}, None
            self.leases.close()
            self.leases.registry.restore_abandoned()


def _find_reader(source: Any) -> Any:
    """Return a reader of the local queue under a chain of Loaders and streams, or None."""
    while hasattr(type(source), "_get_source"):
        source = source._get_source()
    return iter(source) if isinstance(source, QueueBase | QueueReader) else None


def _finish_read(
    reference: "weakref.ref[LeasingSourceCursor]", index: int, has_ended: bool
) -> None:
    if (cursor := reference()) is not None:
        cursor._assign_leases(index)
        if has_ended:
            cursor._end_index = index


def _close_at_exit(reference: "weakref.ref[LeasingSourceCursor]", has_failed: bool) -> None:
    if (cursor := reference()) is not None:
        cursor.close()
