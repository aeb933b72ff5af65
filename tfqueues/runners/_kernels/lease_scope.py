"""The methods of `runners._leases.LeaseScope` that run for each element."""

from __future__ import annotations

import itertools

import cython

from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    OutOfRangeError,
    ProducerError,
    ResourceExhaustedError,
)
from tfqueues.resources.queues._kernels.queue import QueueReader

# Elements that a stage discards, as `filter` does, are restored if the next output is. This limit
# on consecutive discarded elements bounds the memory that their leases keep.
MAX_DISCARDED_LEASES = cython.declare(cython.Py_ssize_t, 256)
# The serial numbers after that of a block are reserved for its elements.
MAX_BLOCK_LENGTH = 1 << 16
_serial_numbers = cython.declare(object, itertools.count(0, MAX_BLOCK_LENGTH))


@cython.cclass
class TrackedLease:
    """A queue's `Lease` or a `ValueLease`, with the scope that holds it."""


@cython.cclass
class LeaseScopeCore:
    """The compiled base class of `LeaseScope`."""

    def __init__(
        self, parent: LeaseScopeCore | None, registry: object, allows_blocks: cython.bint
    ) -> None:
        self.parent, self.registry, self.allows_blocks = parent, registry, allows_blocks
        self.outstanding = registry.leases
        self.arrived, self.held = [], []

    @property
    def is_abandoned(self) -> bool:
        return self.is_closed or self.registry.is_closed

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def raise_if_abandoned(self) -> cython.int:
        if self.is_closed or self.registry.is_closed:
            raise CancelledError("The iterator that reads from the queue was closed.")
        return 0

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def mark_on_demand(self, is_dequeuing: cython.bint) -> cython.int:
        """Set `is_on_demand` and `is_dequeuing` here and in all downstream scopes."""
        scope: LeaseScopeCore = self
        while scope is not None:
            scope.is_on_demand, scope.is_dequeuing = True, is_dequeuing
            scope = scope.consumer if scope.parent is None else scope.parent
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def limit_discarded(self) -> cython.int:
        if len(self.arrived) >= MAX_DISCARDED_LEASES:
            self.release_arrived()
        return 0

    @cython.cfunc
    def track_lease(self, lease: object) -> TrackedLease:
        tracked: TrackedLease = TrackedLease.__new__(TrackedLease)
        tracked.lease, tracked.scope, tracked.serial_number = lease, self, next(_serial_numbers)
        self.registry.is_used = True
        self.outstanding.add(tracked)
        self.arrived.append(tracked)
        if self.is_closed or self.registry.is_closed:  # Another thread closed it during the read.
            self.registry.restore_abandoned()
        return tracked

    @cython.cfunc
    def remove_arrived(self) -> list:
        leases: list = self.arrived.copy()
        self.arrived.clear()
        return leases

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def move_to_parent(self, leases: object) -> cython.int:
        parent: LeaseScopeCore = self.parent
        assert parent is not None
        parent.limit_discarded()
        tracked: TrackedLease
        for tracked in leases:
            tracked.scope = parent
            parent.arrived.append(tracked)
        return 0

    def check_open(self) -> None:
        self.raise_if_abandoned()

    def read_next(self, iterator: object) -> object:
        """Return `next(iterator)` and add its leases. `can_lease(iterator)` is true."""
        self.limit_discarded()
        if type(iterator) is not QueueReader:
            self.raise_if_abandoned()
            return iterator._next_into(self)
        try:
            return _dequeue(self, iterator, iterator.timeout)
        except OutOfRangeError:
            raise StopIteration from None

    def dequeue(self, reader: object, timeout: object) -> object:
        """Return `reader.read(timeout)` and add its lease."""
        return _dequeue(self, reader, timeout)

    def dequeue_stored(self, reader: object, count: cython.Py_ssize_t) -> list:
        """Return up to `count` values without waiting, and add their leases."""
        values: list = []
        try:
            for _ in range(count):
                values.append(_dequeue(self, reader, 0))
        except (DeadlineExceededError, OutOfRangeError, ProducerError):
            pass  # The next read raises `OutOfRangeError` or `ProducerError` again.
        return values

    def dequeue_block(self, reader: object, count: cython.Py_ssize_t) -> object:
        """Return the reader's batch of `count` elements with one lease, or None without waiting."""
        self.raise_if_abandoned()
        if len(self.arrived) * count >= MAX_DISCARDED_LEASES:
            self.release_arrived()
        try:
            batch, lease = reader.read_leased(0, self.registry.copies_values)
        except (DeadlineExceededError, OutOfRangeError, ProducerError, ResourceExhaustedError):
            return None
        self.track_lease(lease).is_block = True
        return batch

    def split_arrived(self) -> None:
        """Replace each lease of a block in `arrived` by a lease for each of its elements."""
        block: TrackedLease
        tracked: TrackedLease
        with self.registry.lock:
            for block in self.remove_arrived():
                if not (block.is_block and block in self.outstanding):
                    self.arrived.append(block)
                    continue
                serial_number: cython.longlong = block.serial_number
                for lease in block.lease.split_elements():
                    tracked = TrackedLease.__new__(TrackedLease)
                    tracked.lease, tracked.scope, tracked.serial_number = lease, self, serial_number
                    serial_number += 1
                    self.outstanding.add(tracked)
                    self.arrived.append(tracked)
                self.outstanding.discard(block)

    def add_lease(self, lease: object) -> None:
        self.track_lease(lease)

    def release_arrived(self) -> None:
        """Release `arrived`, whose elements the stage has consumed."""
        self.outstanding.difference_update(self.remove_arrived())

    def count_arrived_bytes(self) -> int:
        """Return the size of the elements in `arrived`, for the leases that report it."""
        byte_count: cython.Py_ssize_t = 0
        tracked: TrackedLease
        for tracked in self.arrived:
            byte_count += getattr(tracked.lease, "nbytes", 0)
        return byte_count

    def pop_arrived(self) -> list:
        """Remove and return `arrived`. The scope holds those leases until they are forwarded."""
        return self.remove_arrived()

    def forward(self, leases: object) -> None:
        """Pass `leases` to the parent scope, together with the output that they belong to."""
        self.move_to_parent(leases)

    def hold(self) -> None:
        """Keep `arrived` for the next `forward_held`."""
        self.held.extend(self.remove_arrived())

    def forward_held(self) -> None:
        """Forward the held leases and `arrived`."""
        leases: list = self.held + self.remove_arrived()
        self.held.clear()
        self.move_to_parent(leases)

    def forward_arrived(self) -> None:
        """Forward `arrived`, with an input's error or end. The held leases stay."""
        if self.arrived:
            self.move_to_parent(self.remove_arrived())

    def forward_failed(self, index: object) -> None:
        """Forward the lease of an element that raised, and hold those of the rest of its block.

        `index` counts from the first held element. With None, that is the first one in `arrived`.
        """
        if index is not None:
            self.arrived[:0] = self.held
            self.held.clear()
        self.split_arrived()
        if (index or 0) < len(self.arrived):
            self.move_to_parent([self.arrived.pop(index or 0)])
        self.hold()

    def deliver(self, leases: list) -> bool:
        """In a root scope, release `leases`, or move them to `consumer`.

        Returns False if the iterator is closed. The elements then go back to their queue, and the
        caller must not return them.
        """
        registry, consumer = self.registry, self.consumer
        lock = registry.lock
        lock.acquire()
        try:
            if registry.is_closed:
                return False
            for tracked in leases:
                self.outstanding.discard(tracked)
        finally:
            lock.release()
        if consumer is not None:
            if self.is_on_demand:  # The read may have ended before `consumer` was set.
                consumer.mark_on_demand(False)
            consumer.adopt_leases(leases)
        return True

    def deliver_indexed(self, leases_by_index: dict, indices: object) -> object:
        """Remove the lists of leases at `indices`, and `deliver` them."""
        leases: list = []
        for index in indices:
            leases.extend(leases_by_index.pop(index, ()))
        return self.deliver(leases)

    def close(self) -> None:
        """Abandon the leases that this scope holds, for the next `restore_abandoned`."""
        self.is_closed = True
        self.arrived.clear()
        self.held.clear()


@cython.cfunc
def _dequeue(scope: LeaseScopeCore, reader: object, timeout: object) -> object:
    scope.raise_if_abandoned()
    value, lease = reader.read_leased(timeout, scope.registry.copies_values)
    scope.track_lease(lease)
    return value


def can_lease(iterator: object) -> bool:
    """Return whether `iterator` may read from a queue, and supports `read_next`."""
    if isinstance(iterator, QueueReader):
        return True
    method = getattr(type(iterator), "_can_lease", None)
    return method is not None and method(iterator)
