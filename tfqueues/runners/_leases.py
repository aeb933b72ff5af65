"""Leases, which return to a queue the elements that were read ahead and never delivered.

An iterator that reads ahead dequeues under a lease, and the lease follows the element through the
pipeline. It is released when the consumer receives the result, and restored to the queue when the
stage that holds it is closed.

Each stage that buffers elements gives its input a `LeaseScope`. Leases collect in that scope as
the input is read, and the stage forwards them to the parent scope with the output that they belong
to. A stage that does not buffer shares its consumer's scope, and needs no code for leases.
"""

import itertools
import threading
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from tfqueues.runners._kernels.lease_scope import LeaseScopeCore, TrackedLease, can_lease

__all__ = ["LeaseRegistry", "LeaseScope", "TrackedLease", "ValueLease", "can_lease", "close_source"]


class ValueLease(NamedTuple):
    """A lease on elements of a queue in another process, which are sent back by value.

    The queue restores each element to the position that its entry in `serials` identifies.
    """

    requeue: Callable[[list[Any], list[Any]], None]
    get_elements: Callable[[], list[Any]]
    serials: list[Any]

    def discard_element(self, index: int) -> "ValueLease":
        """Return a lease on the other elements."""
        elements, serials = self.get_elements(), self.serials.copy()
        del elements[index], serials[index]
        return ValueLease(self.requeue, elements.copy, serials)


class LeaseRegistry:
    """The outstanding leases of one iterator, shared by all of its scopes.

    Attributes:
        is_used: Whether the iterator has a queue among the sources that it has opened.
        copies_values: Whether user code may write to an element before its lease is released.
        is_closed: Whether the iterator is closed, so that no lease can be released.
    """

    def __init__(self) -> None:
        self.leases: set[TrackedLease] = set()
        self.lock = threading.RLock()
        self.is_used = self.copies_values = self.is_closed = False

    def restore_abandoned(self) -> None:
        """Return the elements that closed scopes hold to their queues, newest first."""
        with self.lock:
            abandoned = [tracked for tracked in self.leases.copy() if tracked.scope.is_abandoned]
            self.leases.difference_update(abandoned)
            abandoned.sort(key=attrgetter("serial_number"), reverse=True)
            leases = map(attrgetter("lease"), abandoned)
            for requeue, group in itertools.groupby(leases, _get_requeue):
                if requeue is None:
                    for lease in group:
                        lease.restore()
                else:
                    oldest_first = list(group)[::-1]
                    requeue(
                        [element for lease in oldest_first for element in lease.get_elements()],
                        [serial for lease in oldest_first for serial in lease.serials],
                    )

    def close(self) -> None:
        """Abandon every lease. Call `restore_abandoned` once the readers have stopped."""
        with self.lock:
            self.is_closed = True


def _get_requeue(lease: Any) -> Callable[..., None] | None:
    return lease.requeue if isinstance(lease, ValueLease) else None


def close_source(iterator: Any) -> None:
    """Close an iterator for which `can_lease` is true. A queue's reader holds nothing to close."""
    if hasattr(iterator, "close"):
        iterator.close()


class LeaseScope(LeaseScopeCore):
    """Holds the leases of the elements that one stage has read. One thread adds at a time.

    Attributes:
        arrived: The leases that were added since the last `pop_arrived`.
        allows_blocks: Whether all elements of one read belong to the same output. Otherwise a
            source yields one leased element for each read.
        consumer: For a root scope, the scope of the iterator that is reading this one, if any.
        is_on_demand: Whether the input comes from a user's iterator that dequeues. The stage then
            reads only what its consumer is waiting for.
        is_dequeuing: Whether that iterator is in a dequeue, which may wait indefinitely.
    """

    __slots__ = ()

    def __init__(self, parent: "LeaseScope | None" = None, allows_blocks: bool = False) -> None:
        registry = LeaseRegistry() if parent is None else parent.registry
        super().__init__(parent, registry, allows_blocks)

    def adopt_leases(self, leases: list[TrackedLease]) -> None:
        """Add the leases that another iterator has delivered."""
        for tracked in leases:
            tracked.scope = self
        self.registry.is_used = True
        self.registry.leases.update(leases)
        self.arrived.extend(leases)
        if self.is_abandoned:  # Another thread closed it during the read.
            self.registry.restore_abandoned()

    def call_with_consumer(self, consumer: "LeaseScope", read: Callable[[], Any]) -> Any:
        """Return `read()`, during which this root scope delivers its leases to `consumer`."""
        self.registry.copies_values |= consumer.registry.copies_values
        self.consumer = consumer
        try:
            return read()
        finally:
            self.consumer = None
