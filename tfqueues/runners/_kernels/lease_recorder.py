"""`LeaseRecorder`: observes the queue calls of a user's iterator.

Advancing such an iterator cannot be undone. So its first dequeue marks the scope as on demand, and
the stages then advance it only for a result that their consumer is waiting for.

An item can still remain undelivered, as in a shuffle buffer. The dequeues of its read are then
restored, except for the elements that the iterator has enqueued again itself.
"""

import weakref
from types import GeneratorType

import cython
from cython.cimports.tfqueues.runners._kernels.lease_scope import LeaseScopeCore, TrackedLease

from tfqueues.errors import FailedPreconditionError
from tfqueues.resources.queues._kernels.recording import RecordingIterator
from tfqueues.runners._element_keys import make_keys, make_result_keys
from tfqueues.runners._kernels.lease_scope import can_lease

# An iterator that discards most of its input, such as a filter, could otherwise keep all of it.
# The leases of an unfinished item are released once they exceed both limits.
MAX_LEASES_PER_ITEM = cython.declare(cython.Py_ssize_t, 4096)
MAX_LEASED_BYTES_PER_ITEM = cython.declare(cython.Py_ssize_t, 256 << 20)
LEASE_OVERHEAD_BYTES = cython.declare(cython.Py_ssize_t, 512)
# How many recent dequeues an enqueue is compared with.
MAX_HISTORY_LENGTH = cython.declare(cython.Py_ssize_t, 64)

# The generators that were closed because their variables referred to restored elements.
_invalidated_generators = weakref.WeakSet()


@cython.final
@cython.cclass
class RecordedDequeue:
    """The lease of one dequeue, with a key for each of its elements once they are needed."""

    tracked: TrackedLease
    queue_key: object
    keys: list

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def discard_element(self, spec: object, key: object) -> cython.bint:
        """Stop leasing the element with `key`. Return False if the lease has no such element."""
        tracked: TrackedLease = self.tracked
        if self.keys is None:
            self.keys = make_result_keys(spec, tracked.lease.get_elements())
        if key not in self.keys:
            return False
        index = self.keys.index(key)
        del self.keys[index]
        with tracked.scope.registry.lock:
            tracked.lease = tracked.lease.discard_element(index)
        return True


@cython.final
@cython.cclass
class LeaseRecorder:
    """Receives the queue calls of a `RecordingIterator`, and adds their leases to `scope`.

    `on_read(index, has_ended)` is called after each read, once the iterator has used a queue.
    `takes_leases` is false for an iterator whose state includes the items that were read.
    """

    scope: LeaseScopeCore
    on_read: object
    takes_leases: cython.bint
    # The queues that the iterator has created, which are its own buffers.
    own_stores: object
    # The recent dequeues, oldest first.
    history: list
    is_closing: cython.bint
    has_dequeued_in_read: cython.bint
    has_dequeued_for_item: cython.bint
    item_bytes: cython.Py_ssize_t

    def __cinit__(
        self, scope: LeaseScopeCore, on_read: object = None, takes_leases: cython.bint = True
    ) -> None:
        self.scope, self.on_read, self.takes_leases = scope, on_read, takes_leases
        self.history = []

    def add_own_store(self, store: object) -> None:
        if self.own_stores is None:
            self.own_stores = weakref.WeakSet()
        self.own_stores.add(store)

    def accepts_queue(self, queue_key: object) -> bool:
        """Return whether a dequeue from this queue needs a lease. Raise if the scope is closed."""
        if self.is_closing:
            return False
        self.scope.raise_if_abandoned()
        if self.own_stores is not None and queue_key in self.own_stores:
            return False
        self.begin_dequeue()
        self.scope.mark_on_demand(True)
        return self.takes_leases

    def add_lease(self, queue_key: object, lease: object) -> None:
        """Keep the lease of a dequeue that `accepts_queue` accepted."""
        self.scope.mark_on_demand(False)
        self.item_bytes += getattr(lease, "nbytes", 0)
        dequeue: RecordedDequeue = RecordedDequeue.__new__(RecordedDequeue)
        dequeue.tracked, dequeue.queue_key = self.scope.track_lease(lease), queue_key
        self.scope.raise_if_abandoned()  # The iterator must not use an element that was restored.
        history: list = self.history
        history.append(dequeue)
        while history and (len(history) > MAX_HISTORY_LENGTH or not _is_outstanding(history[0])):
            del history[0]

    def record_enqueue(
        self, queue_key: object, spec: object, values: object, is_batch: object
    ) -> None:
        """Stop leasing the elements that the iterator is about to return to their queue itself."""
        dequeues: list = []
        dequeue: RecordedDequeue
        for dequeue in reversed(self.history):
            if dequeue.queue_key == queue_key and _is_outstanding(dequeue):
                dequeues.append(dequeue)
        for key in make_keys(spec, values, is_batch) if dequeues else ():
            for dequeue in dequeues:
                if dequeue.discard_element(spec, key):
                    break

    def read_next(self, iterator: object) -> object:
        """Return the next item of a tfqueues iterator, and take its leases."""
        scope = self.scope
        if self.is_closing or not (self.takes_leases and can_lease(iterator)):
            return next(RecordingIterator(iterator, None))
        self.begin_dequeue()
        scope.registry.copies_values = True
        if scope.is_on_demand:
            scope.mark_on_demand(True)
        try:
            reads = map(type(iterator)._next_into, [iterator], [scope])
            return next(RecordingIterator(reads, None))
        finally:
            if scope.is_on_demand or scope.arrived:
                scope.mark_on_demand(False)

    def record_exhaustion(self) -> None:
        """Call this before `finish_read` if the read raised `StopIteration`."""
        # The iterator was read ahead to its end, and dequeued only then, as in a `finally` clause.
        if not (self.has_dequeued_for_item or self.is_closing):
            self.scope.release_arrived()

    def finish_read(self, index: object, has_ended: object) -> None:
        if self.is_closing:
            return
        self.has_dequeued_for_item |= self.has_dequeued_in_read
        self.has_dequeued_in_read = False
        if self.scope.is_dequeuing:
            self.scope.mark_on_demand(False)
        if self.on_read is not None:
            self.on_read(index, has_ended)

    def close_generator(self, iterator: object) -> None:
        """Close `iterator` if it is a suspended generator. Call this before restoring its leases.

        A `finally` clause may enqueue a borrowed element, whose lease must then not be restored.
        """
        if _is_suspended(iterator):
            self.is_closing = True
            next(RecordingIterator(map(GeneratorType.close, [iterator]), self))

    def detach_iterator(self, iterator: object) -> None:
        """Call this instead of `close_generator` for an iterator that its owner may still use."""
        for dequeue in self.history.copy():
            if _is_outstanding(dequeue) and _is_suspended(iterator):
                _invalidated_generators.add(iterator)
                self.close_generator(iterator)

    @cython.cfunc
    def begin_dequeue(self) -> object:
        scope = self.scope
        if not self.has_dequeued_in_read:
            self.has_dequeued_in_read, self.item_bytes = True, 0
            scope.limit_discarded()
        elif (
            len(scope.arrived) >= MAX_LEASES_PER_ITEM
            and self.item_bytes >= MAX_LEASED_BYTES_PER_ITEM
        ):
            scope.release_arrived()
            self.item_bytes = 0
        self.item_bytes += LEASE_OVERHEAD_BYTES


@cython.cfunc
@cython.exceptval(-1, check=False)
def _is_outstanding(dequeue: RecordedDequeue) -> cython.bint:
    return dequeue.tracked in dequeue.tracked.scope.outstanding


@cython.cfunc
@cython.exceptval(-1, check=False)
def _is_suspended(iterator: object) -> cython.bint:
    return isinstance(iterator, GeneratorType) and iterator.gi_suspended


def check_generator(iterator: object) -> None:
    """Raise if `detach_iterator` has closed `iterator`, which would look like an empty source."""
    if isinstance(iterator, GeneratorType) and iterator in _invalidated_generators:
        raise FailedPreconditionError(
            f"The generator {iterator.__name__!r} was closed, because the elements of its "
            "undelivered items were returned to their queue. Create a new generator."
        )
