"""The source of a stream, together with its batches that are staged but not yet consumed."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, Self

from tfqueues._kernels.waiting.primitives import Event
from tfqueues._specs.state_dict import State, make_state, read_state_contents
from tfqueues.errors import DeadlineExceededError, FailedPreconditionError, OutOfRangeError
from tfqueues.resources.queues._kernels.queue import QueueReader
from tfqueues.runners._checkpoint import STREAM_KIND
from tfqueues.runners._leases import LeaseScope
from tfqueues.runners._leasing_source import LeasingSourceCursor
from tfqueues.sessions._transfer.batch_transfer import BatchTransfer
from tfqueues.sessions._transfer.copy_policy import COPY_NOTHING, CopyPolicy

# A prefetch thread that waits on an empty queue releases the lock after this timeout, and sleeps
# before it retries, so that `state_dict` can acquire the lock.
_READ_TIMEOUT_SECONDS = 0.25
_RETRY_DELAY_SECONDS = 0.001
_TIMED_OUT = object()


class SupportsStaging(Protocol):
    """The methods of `Placement` that a source calls."""

    def send_batch(self, batch: Any, policy: CopyPolicy) -> BatchTransfer: ...
    def save_batch(self, transfer: BatchTransfer) -> Any: ...
    def restore_batch(self, saved_batch: Any) -> BatchTransfer: ...
    def get_state_settings(self) -> State: ...


class StagedBatchSource:
    """Resumable source of staged batches. The consumer calls `mark_consumed` for each, in order.

    Attributes:
        cursor: Reads the unstaged batches, and holds their leases.
        copy_policy: Selects the leaves that staging copies.
        step_may_write: Whether the step can write to the memory of the unstaged batches.
        is_prefetching: Whether a prefetch thread reads this source.
    """

    def __init__(self, batches: Iterable[Any], stager: SupportsStaging) -> None:
        self.cursor = LeasingSourceCursor(batches, LeaseScope())
        self.copy_policy = COPY_NOTHING
        self.step_may_write = False
        self.is_prefetching = False
        self._stager = stager
        # Batches from a loaded state, which precede those of `cursor`.
        self._restored: deque[BatchTransfer] = deque()
        self._unconsumed: deque[BatchTransfer] = deque()
        self._next_consumed_index = 0
        self._read_count = 0
        self._error_description: str | None = None
        self._request_count, self._requested = 0, Event(auto_reset=True)
        self._lock = threading.RLock()
        # Loading a state or closing increments this, which ends the existing iterators.
        self._generation = 0

    def __iter__(self) -> Iterator[BatchTransfer]:
        return _StagedBatchIterator(self, self._generation)

    def request_batch(self) -> None:
        """Record that the consumer waits for a batch, until it calls `mark_consumed`."""
        self._request_count += 1
        if self.cursor.leases.is_on_demand:
            self._requested.set()

    def stage_next_batch(self, generation: int) -> BatchTransfer | None:
        """Read and stage one batch. Return None if the read timed out and must be retried."""
        # `mark_consumed` decreases `_request_count` first, so this reads it last.
        while self.cursor.leases.is_on_demand and len(self._unconsumed) >= self._request_count:
            self._requested.wait()
        with self._lock:
            if generation != self._generation:
                raise StopIteration
            try:
                if self._restored:
                    transfer = self._restored.popleft()
                elif (batch := self._read_batch()) is _TIMED_OUT:
                    return None
                else:
                    transfer = self._stager.send_batch(batch, self.copy_policy)
                    self._read_count += 1
                    # The new copy is issued first, so that the bus is never idle between copies.
                    if self._unconsumed:
                        self._finish_previous_transfer()
            except StopIteration:
                self.cursor.has_ended = True
                raise
            except BaseException as error:
                self._error_description = repr(error)
                raise
            self._unconsumed.append(transfer)
            return transfer

    def _finish_previous_transfer(self) -> None:
        try:
            transfer = self._unconsumed[-1]
        except IndexError:  # The consumer removes batches without the lock.
            return
        transfer.finish()

    def _read_batch(self) -> Any:
        cursor = self.cursor
        iterator = cursor.iterator
        if not (cursor.is_leasing and (self.is_prefetching or cursor.leases.consumer is not None)):
            return next(iterator)
        index = cursor.start_index + self._read_count
        is_blocking_reader = isinstance(iterator, QueueReader) and iterator.timeout is None
        if not (self.is_prefetching and is_blocking_reader):
            return cursor.read_item(index)
        try:
            return cursor.dequeue_item(index, _READ_TIMEOUT_SECONDS)
        except DeadlineExceededError:
            return _TIMED_OUT
        except OutOfRangeError:
            raise StopIteration from None

    def mark_consumed(self) -> bool:
        """Record that the consumer receives the oldest batch. Return False after `close`."""
        self._request_count -= 1
        try:
            self._unconsumed.popleft()
        except IndexError:
            return False
        self._next_consumed_index += 1
        cursor = self.cursor
        return not cursor.leases.registry.is_used or cursor.deliver([self._next_consumed_index - 1])

    def mark_ended(self) -> None:
        """Record that the consumer receives the end of the batches, or an error."""
        self.cursor.deliver_end(self._next_consumed_index)

    def state_dict(self) -> State:
        self.cursor.check_resumable()
        with self._lock:
            if self._error_description:
                raise FailedPreconditionError(
                    f"Cannot save the state: the stream's source raised {self._error_description}."
                )
            batches = list(map(self._stager.save_batch, (*self._unconsumed, *self._restored)))
            contents = {"ahead": batches, "source": self.cursor.state_dict(self._read_count)}
        return make_state(STREAM_KIND, self._stager.get_state_settings(), contents)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cursor.check_resumable()
        settings = self._stager.get_state_settings()
        with self._lock, read_state_contents(state, STREAM_KIND, settings, "Stream") as contents:
            restored = deque(map(self._stager.restore_batch, contents["ahead"]))
            self.cursor.load_state_dict(contents["source"])
            self._unconsumed.clear()
            self._restored, self._read_count, self._error_description = restored, 0, None
            self._next_consumed_index = self.cursor.start_index - len(restored)
            self._generation += 1

    def close(self) -> None:
        """Release the unconsumed batches. Those that came from a queue return to that queue."""
        self._generation += 1
        self._unconsumed.clear()
        self._restored.clear()
        self.cursor.close()


class _StagedBatchIterator:
    """Yields a source's staged batches until the source is closed or loads a state."""

    def __init__(self, source: StagedBatchSource, generation: int) -> None:
        self._source, self._generation = source, generation

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BatchTransfer:
        while (transfer := self._source.stage_next_batch(self._generation)) is None:
            time.sleep(_RETRY_DELAY_SECONDS)
        return transfer
