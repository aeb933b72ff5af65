"""The store, calls and compiled methods of `StagingArea`."""

import cython
from cython.cimports.libc.math import INFINITY
from cython.cimports.tfqueues._kernels.storage.containers import RingBuffer
from cython.cimports.tfqueues._kernels.storage.layout import TreeLayout
from cython.cimports.tfqueues._kernels.waiting.resource import check_store, to_count
from cython.cimports.tfqueues.resources.queues._kernels.ordering import insert_by_serial
from cython.cimports.tfqueues.resources.queues._kernels.packing import clone_records
from cython.cimports.tfqueues.resources.staging._kernels.store import RecordCall, StagingStore

from tfqueues.errors import ResourceExhaustedError


@cython.final
@cython.cclass
class StagingAreaStore(StagingStore):
    """The elements of a `StagingArea`, oldest first."""

    ring: RingBuffer
    tree: TreeLayout

    def __init__(self, spec: object, limits: object, device_stager: object) -> None:
        StagingStore.__init__(self, spec, limits, device_stager)
        self.ring = RingBuffer()
        self.tree = TreeLayout(spec.structure, spec.display_name)

    @cython.cfunc
    @cython.exceptval(-1)
    def clone_all_records(self, clones: RingBuffer, keys: list) -> cython.int:
        return clone_records(self.layout, self.ring, clones)

    def requeue(self, values: tuple, serial: cython.longlong) -> None:
        """Return a removed element to the head, behind those with a lower negative `serial`."""
        staged: RingBuffer = RingBuffer()
        staged.reserve_capacity(1)
        staged.push(self.create_empty_record())
        self.write_components(staged.get_record(0), self.all_indices, values)
        with cython.critical_section(self.lock):
            self.ring.reserve_capacity(1 + self.in_flight_count)
            self.size += 1
            self.nbytes += staged.get_record(0).nbytes
            insert_by_serial(self.ring, staged.pop(), serial)
            self.notify()
        self.send_wakeups()

    def clear(self) -> None:
        self.load([])

    def load(self, saved_records: object) -> None:
        """Replace the contents with the result of `save`. If this raises, nothing has changed."""
        ring: RingBuffer = RingBuffer()
        nbytes: cython.Py_ssize_t = 0
        for _, _, values in saved_records:
            if len(values) != self.component_count:
                raise ValueError(f"expected {self.component_count} components, got {len(values)}")
            ring.reserve_capacity(1)
            ring.push(self.create_empty_record())
            self.restore_record(ring.get_record(ring.size - 1), values)
            nbytes += ring.get_record(ring.size - 1).nbytes
        with cython.critical_section(self.lock):
            ring, self.ring = self.ring, ring
            self.size, self.nbytes = self.ring.size, nbytes
            self.notify()
        self.send_wakeups()
        del ring
        self.release_unused_memory()


@cython.final
@cython.cclass
class StagingPutCall(RecordCall):
    """Waits for capacity, and appends `record`."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        store: StagingStore = self.store
        is_within_memory_limit: cython.bint = (
            store.nbytes + self.record.nbytes <= store.memory_limit
        )
        return (
            0
            if store.closed or (is_within_memory_limit and store.size < store.capacity)
            else INFINITY
        )

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        # A larger put ahead of this one may need a `get` that follows a blocked `peek`, and that
        # `peek` may need this element.
        return self.store.closed or (
            self.store.selective_readers.count > 0 and self.try_pass_waiters()
        )

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        store: StagingAreaStore = cython.cast(StagingAreaStore, self.store)
        if not store.closed:
            store.ring.reserve_capacity(1 + store.in_flight_count)
            store.ring.push(self.record)
            store.size += 1
            store.nbytes += self.record.nbytes
            self.record = cython.NULL
        return True

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return f"for capacity ({self.store.size} elements of {self.store.nbytes} bytes stored)"

    @cython.ccall
    def result(self) -> object:
        if self.record != cython.NULL:
            raise self.store.make_closed_error()


@cython.final
@cython.cclass
class StagingGetCall(RecordCall):
    """Waits for an element, and removes the oldest."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        return 0 if self.store.size or self.store.closed else INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return self.store.closed

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        store: StagingAreaStore = cython.cast(StagingAreaStore, self.store)
        if store.size:
            if store.in_flight_count == 0:
                store.ring.trim()
            self.record = store.ring.pop()
            store.in_flight_count += 1
            self.has_removed, self.needs_copy = True, store.peek_count > 0
            store.size -= 1
            store.nbytes -= self.record.nbytes
        return True

    @cython.cfunc
    @cython.exceptval(-1)
    def undo_removal(self) -> cython.int:
        store: StagingAreaStore = cython.cast(StagingAreaStore, self.store)
        store.ring.reserve_capacity(1)
        store.ring.unpop(self.record)
        store.size += 1
        store.nbytes += self.record.nbytes
        self.record = cython.NULL
        return 0

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return "for an element"

    @cython.ccall
    def result(self) -> object:
        if not self.has_removed:
            raise self.store.make_end_error("no element is stored")
        store: StagingStore = self.store
        return self.finish_call(store.get_values(self.record, store.all_indices, self.needs_copy))


@cython.final
@cython.cclass
class StagingPeekCall(RecordCall):
    """Waits for the element at the index `requested_size`, and copies it."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        return 0 if self.store.size > self.requested_size or self.store.closed else INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return True

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        store: StagingAreaStore = cython.cast(StagingAreaStore, self.store)
        if store.size > self.requested_size:
            self.start_peek(store.ring.get_record(self.requested_size), store.all_indices)
        return True

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return f"for an element at index {self.requested_size} ({self.store.size} stored)"

    @cython.ccall
    def result(self) -> object:
        if not self.is_peeking:
            raise self.store.make_end_error(f"no element is at index {self.requested_size}")
        store: StagingStore = self.store
        return self.finish_call(store.get_values(self.record, store.all_indices, self.needs_copy))


@cython.cclass
class StagingAreaCore:
    """The compiled methods of `StagingArea`."""

    _store = cython.declare(StagingAreaStore, visibility="readonly")

    def __init__(self, store: StagingAreaStore) -> None:
        if store is None or self._store is not None:
            raise TypeError("The staging area can be initialized only once.")
        self._store = store

    def put(self, values: object, timeout: object = None) -> object:
        """Store a copy of one element, waiting for capacity. If this raises, nothing was stored.

        Args:
            values: A list or tuple with a value for each component, or a dict if the components
                have names. A single component may be passed by itself.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Raises:
            InvalidArgumentError: `values` does not match the declared components or shapes.
            TypeError: A value cannot be converted to its dtype.
            ResourceExhaustedError: The element is larger than `memory_limit`.
            DeadlineExceededError: `timeout` expired.
            CancelledError: The area is closed.
        """
        store: StagingAreaStore = _get_store(self)
        call: StagingPutCall = StagingPutCall.__new__(StagingPutCall)
        call.bind_store(store, store.producers)
        call.record = store.create_empty_record()
        store.write_components(call.record, store.all_indices, store.tree.flatten(values))
        return call.run(timeout)

    def get(self, timeout: object = None) -> object:
        """Remove and return the oldest element, waiting until there is one.

        Args:
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            A list of the components, or a dict if they have names.

        Raises:
            DeadlineExceededError: `timeout` expired.
            OutOfRangeError: The area is closed and empty.
            ProducerError: The area has failed and is empty.
        """
        store: StagingAreaStore = _get_store(self)
        call: StagingGetCall = StagingGetCall.__new__(StagingGetCall)
        call.bind_store(store, store.consumers)
        return call.run(timeout)

    def peek(self, index: object, timeout: object = None) -> object:
        """Return a copy of the element at `index`, waiting until there is one.

        Args:
            index: Position of the element. The oldest element is at 0.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            A list of the components, or a dict if they have names.

        Raises:
            InvalidArgumentError: `index` is negative.
            ResourceExhaustedError: `capacity` or `memory_limit` does not allow `index + 1`
                elements.
            DeadlineExceededError: `timeout` expired.
            OutOfRangeError: The area is closed and has no element at `index`.
            ProducerError: The area has failed and has no element at `index`.
        """
        store: StagingAreaStore = _get_store(self)
        call: StagingPeekCall = StagingPeekCall.__new__(StagingPeekCall)
        call.bind_store(store, store.selective_readers)
        call.requested_size = to_count(index, store.display_name + ": index", 0)
        element_bytes: cython.Py_ssize_t = (
            store.layout.min_bytes if store.device_stager is None else 0
        )
        if call.requested_size >= store.capacity or (
            element_bytes and call.requested_size >= store.memory_limit // element_bytes
        ):
            raise ResourceExhaustedError(
                f"{store.display_name}: peek(index={call.requested_size}) requires "
                f"{call.requested_size + 1} elements, more than capacity "
                "or memory_limit allows."
            )
        call.record = store.create_empty_record()
        return call.run(timeout)

    def size(self) -> int:
        """Count the stored elements.

        Returns:
            The number of elements.
        """
        return _get_store(self).size


@cython.cfunc
@cython.inline
def _get_store(area: StagingAreaCore) -> StagingAreaStore:
    check_store(area._store, "staging area")
    return area._store
