"""`EnqueueTracker`: lets a feed return to a source queue the items that it did not enqueue."""

import threading
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from tfqueues.runners._kernels.sequencer import Sequencer
from tfqueues.runners._leasing_source import LeasingSourceCursor


class EnqueueTracker:
    """Releases the lease of each item of `cursor` when the item's result has been enqueued.

    A read index is an index of the sequencer. It identifies one item, or with `reads_chunks`, one
    chunk of a process feed. With a `relay`, a result counts as enqueued once the remote queue has
    acknowledged it.
    """

    def __init__(
        self, cursor: LeasingSourceCursor, relay: Any, *, reads_chunks: bool, many: bool
    ) -> None:
        self._cursor, self._reads_chunks, self._many = cursor, reads_chunks, many
        self._start_index = cursor.start_index
        self._chunk_indices: dict[int, range] = {}
        self._failed_item_indices: dict[int, int] = {}
        self._relay, self._lock = relay, threading.Lock()
        # For each item in the relay, the count of elements that includes it, and its index.
        self._unacknowledged: deque[tuple[int, int]] = deque()

    def attach_sequencer(self, sequencer: Sequencer) -> None:
        """Have `sequencer` call `mark_enqueued`, unless the call would be pure overhead."""
        if self._reads_chunks:
            sequencer.on_enqueued = self.mark_enqueued
        else:
            reference = weakref.ref(self)  # The cursor must not keep itself alive.
            self._cursor.call_at_first_lease(partial(_set_callback, sequencer, reference))

    def add_chunk(self, read_index: int, item_indices: range, has_failed: bool) -> None:
        """Declare the items whose results the next enqueue for `read_index` holds.

        `has_failed` means that the item after them raised an exception.
        """
        self._chunk_indices[read_index] = item_indices
        if has_failed:
            self._failed_item_indices[read_index] = item_indices.stop

    def mark_enqueued(self, read_index: int, row_count: int | None) -> None:
        """Record a complete enqueue, or an interrupted one that stored only `row_count` rows.

        With `many`, rows do not correspond to items, so an interrupted enqueue releases no lease.
        """
        if not self._cursor.leases.registry.is_used:
            self._chunk_indices.pop(read_index, None)
        elif self._reads_chunks:
            item_indices = self._chunk_indices.pop(read_index, range(0))
            if row_count is None or not self._many:
                self._deliver_items(item_indices[:row_count])
        elif row_count is None:
            self._deliver_items((self._start_index + read_index,))

    def _deliver_items(self, indices: Sequence[int]) -> None:
        if self._relay is None:
            self._cursor.deliver(indices)
            return
        with self._lock:
            count = self._relay.count_enqueued()
            for later_count, index in zip(range(len(indices))[::-1], indices, strict=True):
                self._unacknowledged.append((count - (0 if self._many else later_count), index))
        self.deliver_acknowledged()

    def deliver_acknowledged(self) -> None:
        """Release the leases of the items whose results the relay has forwarded."""
        with self._lock:
            pending, indices = self._unacknowledged, []
            while pending and pending[0][0] <= self._relay.forwarded_count:
                indices.append(pending.popleft()[1])
            if indices:
                self._cursor.deliver(indices)

    def restore_items(self, sequencer: Sequencer) -> None:
        """Close the cursor, which returns the remaining items. The workers must have stopped."""
        self.deliver_acknowledged()
        if sequencer.error is None:
            if sequencer.is_finished:
                self._cursor.deliver_source_end()
        elif not sequencer.is_rejected:
            # The item that raised the exception counts as consumed, as it does for a Loader.
            read_index = sequencer.error_index
            if not self._reads_chunks:
                self._cursor.deliver([self._start_index + read_index])
            elif read_index in self._failed_item_indices:
                self._cursor.deliver([self._failed_item_indices[read_index]])
        self._cursor.close()


def _set_callback(sequencer: Sequencer, reference: "weakref.ref[EnqueueTracker]") -> None:
    if (tracker := reference()) is not None:
        sequencer.on_enqueued = tracker.mark_enqueued
