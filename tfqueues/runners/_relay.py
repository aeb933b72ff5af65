"""A feed whose destination is not a local queue fills a small one, which a relay thread drains."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tfqueues._specs.element import ElementSpec
from tfqueues._specs.padding import make_padding
from tfqueues._specs.queue_options import QueueOrder, make_queue_options
from tfqueues.errors import CancelledError, OpError, OutOfRangeError, ProducerError
from tfqueues.resources import QueueBase
from tfqueues.runners._leases import LeaseRegistry

_MAX_BUFFER_ELEMENTS = 256
_MAX_BUFFER_BYTES = 4 << 20
# The capacity if the elements vary in size.
_VARIABLE_SIZE_CAPACITY = 16


def make_stopped_error(display_name: str) -> CancelledError:
    return CancelledError(f"{display_name} was stopped before its source ended.")


class FeedRelay:
    """Forwards the elements of `queue`, and then its closure or failure, to `destination`."""

    def __init__(
        self, destination: Any, spec: ElementSpec, closes: bool, memory_limit: int | None = None
    ) -> None:
        capacity = _VARIABLE_SIZE_CAPACITY
        if element_bytes := spec.fixed_bytes:
            capacity = min(_MAX_BUFFER_ELEMENTS, _MAX_BUFFER_BYTES // element_bytes + 1)
        options = make_queue_options(spec.display_name, QueueOrder.ARRIVAL, capacity, memory_limit)
        self.queue = QueueBase(spec, make_padding(spec), options, "relay", None)
        self.error: BaseException | None = None
        self._destination = destination
        self._closes_destination = closes
        # The number of elements whose source items must not be restored.
        self.forwarded_count = 0

    def count_enqueued(self) -> int:
        """Return the number of elements that the local queue has accepted."""
        return int(self.queue._store.get_counts()["enqueued"])

    def work(self, registry: LeaseRegistry | None, on_exit: Callable[[], None]) -> None:
        """Forward elements until the local queue ends, and then call `on_exit`."""
        try:
            self._forward_elements_and_end(registry)
        finally:
            on_exit()

    def _forward_elements(self, registry: LeaseRegistry | None) -> None:
        """Drain `queue` into the destination, and return when it has ended or failed."""
        raise NotImplementedError

    def _forward_elements_and_end(self, registry: LeaseRegistry | None) -> None:
        store, is_complete = self.queue._store, False
        try:
            self._forward_elements(registry)
            is_complete = store.failure is None and not store.cancelled
            if self._closes_destination and is_complete:
                self._destination.close()
        except Exception as error:
            self.error = error
        failure = store.failure
        # `CancelledError` means that the feed's block was left or the destination was closed.
        if failure is None and not isinstance(self.error, CancelledError):
            failure = self.error
        self.queue.close(cancel_pending_enqueues=True)
        with suppress(OpError):
            if failure is not None:
                self._destination.fail(failure)
            elif self._closes_destination:  # This fails a queue only if it is still open.
                stopped_error = make_stopped_error(f"The feed of {store.display_name}")
                self._destination._exit(None if is_complete else stopped_error)


class ReplayRelay(FeedRelay):
    """The relay of a `ReplayBuffer` or its handle."""

    def _forward_elements(self, registry: LeaseRegistry | None) -> None:
        queue, spec = self.queue, self.queue._spec
        has_fixed_size = spec.fixed_bytes is not None
        with suppress(OutOfRangeError, ProducerError):
            while has_fixed_size:
                keys = self._destination.add_many(queue.dequeue_batch(queue.capacity or 1))
                self.forwarded_count += len(keys)
            while True:  # A batch would pad the elements.
                element = queue.dequeue()
                self._destination.add((element,) if spec.structure.container is None else element)
                self.forwarded_count += 1


def make_relay(destination: Any, closes: bool) -> FeedRelay | None:
    """Return the relay for a queue handle or a replay buffer, and None for anything else."""
    if hasattr(destination, "_get_element_spec"):
        return ReplayRelay(destination, destination._get_element_spec(), closes)
    return destination._make_relay(closes) if hasattr(destination, "_make_relay") else None
