"""The calls on a queue's producer side: `enqueue`, `enqueue_many` and a graceful `close`."""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.list import PyList_GET_ITEM, PyList_GET_SIZE
from cython.cimports.cpython.mem import PyMem_Free, PyMem_Realloc
from cython.cimports.cpython.object import PyObject, traverseproc, visitproc
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.string import memmove
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.layout import Layout, free_record
from cython.cimports.tfqueues._kernels.storage.structs import Record
from cython.cimports.tfqueues._kernels.storage.traversal import (
    replace_traverse,
    visit_record,
    visit_value,
)
from cython.cimports.tfqueues._kernels.waiting.resource import Call
from cython.cimports.tfqueues.resources.queues._kernels.store import QueueStore

from tfqueues.errors import AbortedError, CancelledError

cnp.import_array()


@cython.cclass
class ProducerCall(Call):
    """Waits for capacity for the next element, whose size is `requested_size` bytes."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def bind_store(self, store: QueueStore) -> cython.void:
        self.resource = self.store = store
        self.wait_queue = store.producers

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        return (
            0
            if self.is_order_independent() or self.store.can_admit(self.requested_size)
            else INFINITY
        )

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return self.store.closed

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        store: QueueStore = self.store
        return f"for capacity ({store.container.size} elements of {store.nbytes} bytes stored)"

    @cython.ccall
    def result(self) -> object:
        if self.is_rejected:
            raise self.store.make_closed_error()


@cython.cclass
class EnqueueCall(ProducerCall):
    """A blocked `enqueue`. If it is cancelled or times out, nothing was stored."""

    def __dealloc__(self) -> None:
        if self.record != cython.NULL:
            free_record(self.record)

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        self.is_rejected = self.store.closed
        if not self.is_rejected:
            self.store.end_partial_enqueue()
            self.store.push(self.record)
            if self.store.layout.has_slabs:
                self.unfilled_record = self.record
            self.record = cython.NULL
        return True

    @cython.cfunc
    @cython.exceptval(-1)
    def after_commit(self) -> cython.int:
        record: cython.pointer[Record] = self.unfilled_record
        if record != cython.NULL:
            self.unfilled_record = cython.NULL
            self.store.layout.fill_stored(cython.address(record), 1)
        return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def _traverse_enqueue(
    call: cython.pointer[PyObject], visit: visitproc, argument: cython.p_void
) -> cython.int:
    status: cython.int = _traverse_fields(call, visit, argument)
    return status or visit_record(cython.cast(EnqueueCall, call).record, visit, argument)


_traverse_fields = cython.declare(traverseproc, replace_traverse(EnqueueCall, _traverse_enqueue))


@cython.cfunc
def make_enqueue_call(store: QueueStore, record: cython.pointer[Record]) -> EnqueueCall:
    """Return a call that will store `record`, and that owns `record` until then."""
    try:
        call: EnqueueCall = EnqueueCall.__new__(EnqueueCall)
    except MemoryError:
        free_record(record)
        raise
    call.bind_store(store)
    call.record = record
    call.requested_size = record.nbytes
    store.check_element_size(record.nbytes)
    store.layout.pin_shapes(record)
    return call


@cython.cfunc
@cython.inline
@cython.exceptval(-1)
def _try_store(store: QueueStore, record: cython.pointer[Record]) -> cython.bint:
    """Store `record` if no wait is needed, and return whether it was stored.

    If so, the caller must call `_finish_enqueue`. If this function raises, it frees `record`.
    """
    is_admitted: cython.bint = False
    is_stored: cython.bint = False
    try:
        with cython.critical_section(store.lock):
            is_admitted = (
                not store.closed
                and store.partial_enqueue is None
                and store.can_admit(record.nbytes)
                and store.producers.try_barge()
            )
            if is_admitted:
                store.push(record)
                is_stored = True
                store.notify()
    finally:
        if is_admitted and not is_stored:
            free_record(record)
    return is_stored


@cython.cfunc
@cython.inline
@cython.exceptval(-1)
def _finish_enqueue(store: QueueStore, record: cython.pointer[Record]) -> cython.int:
    """Copy the slab rows of a stored record, and wake the consumers."""
    if store.layout.has_slabs:
        store.layout.fill_stored(cython.address(record), 1)
    if store.first_to_wake is not None or store.drops_oldest:
        store.send_wakeups()
    return 0


@cython.cfunc
def try_enqueue(store: QueueStore, element: object) -> EnqueueCall:
    """Store `element` and return None, or return a call that waits to store it."""
    record: cython.pointer[Record] = store.layout.capture(element)
    if not _try_store(store, record):
        return make_enqueue_call(store, record)
    _finish_enqueue(store, record)
    return None


def try_enqueue_and_acknowledge(store: QueueStore, element: object, acknowledge: object) -> bool:
    """Store `element` if no wait is needed, and return whether it was stored.

    `acknowledge()` is called as soon as the element is in the queue, which may be before its
    arrays are copied. They must stay unchanged until this function returns.
    """
    record: cython.pointer[Record] = store.layout.capture(element)
    try:
        is_stored: cython.bint = _try_store(store, record)
    except MemoryError:
        return False
    if not is_stored:
        free_record(record)
        return False
    with cython.critical_section(store.lock):
        is_early: cython.bint = store.active_save_count == 0
        store.early_acknowledgement_count += is_early
    try:
        if is_early:
            acknowledge()
    finally:
        try:
            _finish_enqueue(store, record)
        finally:
            with cython.critical_section(store.lock):
                store.early_acknowledgement_count -= is_early
    if not is_early:
        acknowledge()
    return True


@cython.cclass
class EnqueueManyCall(ProducerCall):
    """Stores the rows of a batch, with no other producer's elements between them.

    If the call is interrupted, the stored rows remain, and `error.enqueued` counts them.
    """

    def __init__(self, store: QueueStore, rows: object) -> None:
        self.bind_store(store)
        self.arrays = store.layout.split_rows(rows)
        self.count = len(self.arrays[0])
        for index in range(len(self.arrays)):
            if cython.cast(Column, store.layout.columns[index]).string_type is not None:
                self.has_strings = True
            elif self.count:
                self.non_string_bytes += cnp.PyArray_NBYTES(self.arrays[index]) // self.count
        for index in range(self.count):
            nbytes: cython.Py_ssize_t = self.count_row_bytes(index)
            store.check_element_size(nbytes)
            self.total_bytes += nbytes
        if self.count:
            self.requested_size = self.count_row_bytes(0)

    def __dealloc__(self) -> None:
        for index in range(self.committed_count, self.built_count):
            free_record(self.records[index])
        PyMem_Free(self.records)

    @cython.cfunc
    @cython.exceptval(-1)
    def snapshot(self) -> cython.int:
        """Copy the rows, so that the producer may reuse its arrays before the call runs."""
        for index in range(len(self.arrays)):
            self.arrays[index] = cnp.PyArray_NewCopy(self.arrays[index], cnp.NPY_CORDER)
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def count_row_bytes(self, index: cython.Py_ssize_t) -> cython.Py_ssize_t:
        total: cython.Py_ssize_t = self.non_string_bytes
        for column_index in range(len(self.arrays) if self.has_strings else 0):
            column: Column = cython.cast(Column, self.store.layout.columns[column_index])
            if column.string_type is not None:
                array: cnp.ndarray = cython.cast(cnp.ndarray, self.arrays[column_index])
                items_per_row: cython.Py_ssize_t = cnp.PyArray_SIZE(array) // self.count
                row: cython.p_char = (
                    cnp.PyArray_BYTES(array) + index * items_per_row * column.itemsize
                )
                total += column.count_bytes(row, items_per_row)
        return total

    @cython.cfunc
    @cython.exceptval(check=False)
    def was_skipped(self) -> cython.bint:
        """Return whether another producer split the batch because this call's loop was inactive."""
        return 0 < self.enqueued_count < self.count and self.store.partial_enqueue is not self

    @cython.cfunc
    @cython.exceptval(-1)
    def prepare(self) -> cython.int:
        """Build records only for the rows that fit now, so that the limits also bound them."""
        store: QueueStore = self.store
        layout: Layout = store.layout
        with cython.critical_section(store.lock):
            target_count: cython.Py_ssize_t = min(
                max(store.count_admissible(), 1), self.count - self.enqueued_count
            )
            free_bytes: cython.Py_ssize_t = store.count_free_bytes()
        while self.built_count < target_count and (
            self.built_count == 0 or self.built_bytes <= free_bytes
        ):
            if self.built_count == self.allocated:
                allocated: cython.Py_ssize_t = min(target_count, max(2 * self.allocated, 1024))
                resized: cython.p_void = PyMem_Realloc(
                    self.records, allocated * cython.sizeof(cython.p_void)
                )
                if resized == cython.NULL:
                    raise MemoryError
                self.records = cython.cast(cython.pointer[cython.pointer[Record]], resized)
                self.allocated = allocated
            row: cython.Py_ssize_t = self.enqueued_count + self.built_count
            record: cython.pointer[Record] = layout.new_record()
            self.records[self.built_count] = record
            self.built_count += 1
            record.nbytes = self.count_row_bytes(row)
            self.built_bytes += record.nbytes
            for index in range(len(self.arrays)):
                cython.cast(Column, layout.columns[index]).write_row(
                    record, cython.cast(cnp.ndarray, self.arrays[index]), row
                )
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        store: QueueStore = self.store
        # An open reservation could be published between the rows, unless all are stored at once.
        if store.reserved and not self.is_order_independent():
            is_within_limit: cython.bint = self.total_bytes <= store.count_free_bytes()
            return 0 if is_within_limit and self.count <= store.count_admissible() else INFINITY
        return ProducerCall.get_ready_time(self)

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return self.count == 0 or self.store.closed or self.was_skipped()

    @cython.cfunc
    @cython.exceptval(check=False)
    def may_barge(self) -> cython.bint:
        return (
            self.enqueued_count + self.built_count == self.count
            and self.built_count <= self.store.count_admissible()
            and self.built_bytes <= self.store.count_free_bytes()
        )

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        store: QueueStore = self.store
        if self.is_order_independent():
            self.is_rejected = self.count and store.closed
            return True
        if store.reserved and not self.may_barge():
            return False  # Capacity grew after `prepare`, which the next attempt repeats.
        # Allocate for all rows first, so that a MemoryError stores none of them.
        count: cython.Py_ssize_t = min(
            self.built_count - self.committed_count, store.count_admissible()
        )
        store.allocate_slots(count)
        if store.layout.has_slabs:
            for index in range(count):
                store.claim_rows(self.records[self.committed_count + index], index)
        if store.partial_enqueue is not self:
            store.end_partial_enqueue()
        while self.committed_count < self.built_count and store.can_admit(
            self.records[self.committed_count].nbytes
        ):
            store.push(self.records[self.committed_count])
            self.built_bytes -= self.records[self.committed_count].nbytes
            self.committed_count += 1
            self.enqueued_count += 1
        if self.enqueued_count == self.count:
            store.end_partial_enqueue()
            return True
        self.requested_size = self.count_row_bytes(self.enqueued_count)
        if self.enqueued_count and store.partial_enqueue is None:
            self.acquire_exclusive_access()
            store.partial_enqueue = self
        return False

    @cython.cfunc
    @cython.exceptval(-1)
    def after_commit(self) -> cython.int:
        if self.committed_count:
            try:
                if self.store.layout.has_slabs:
                    self.store.layout.fill_stored(self.records, self.committed_count)
            finally:
                self.built_count -= self.committed_count
                size: cython.size_t = self.built_count * cython.sizeof(cython.p_void)
                memmove(self.records, self.records + self.committed_count, size)
                self.committed_count = 0
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def withdraw(self) -> cython.void:
        if self.store.partial_enqueue is self:
            self.store.end_partial_enqueue()
        self.leave_wait_queue()

    @cython.ccall
    @cython.exceptval(-1)
    def abandon(self, error: object) -> cython.int:
        try:
            self.after_commit()  # A MemoryError may have interrupted a commit.
            return Call.abandon(self, error)
        finally:
            vars(error)["enqueued"] = self.enqueued_count

    @cython.ccall
    def result(self) -> object:
        if self.enqueued_count < self.count and not self.is_rejected:
            raise AbortedError(
                f"{self.store.display_name}: other producers were admitted after "
                f"{self.enqueued_count} of {self.count} rows, because this call's event loop "
                "was not running."
            )
        return ProducerCall.result(self)


@cython.cfunc
@cython.exceptval(-1, check=False)
def _traverse_enqueue_many(
    call: cython.pointer[PyObject], visit: visitproc, argument: cython.p_void
) -> cython.int:
    status: cython.int = _traverse_batch_fields(call, visit, argument)
    for index in range(
        cython.cast(EnqueueManyCall, call).committed_count,
        cython.cast(EnqueueManyCall, call).built_count,
    ):
        record: cython.pointer[Record] = cython.cast(EnqueueManyCall, call).records[index]
        status = status or visit_record(record, visit, argument)
    arrays = cython.cast(cython.pointer[PyObject], cython.cast(EnqueueManyCall, call).arrays)
    if arrays != cython.NULL and cython.cast(object, arrays) is not None:
        # The list also visits each array, which has no effect, since arrays are untracked.
        for index in range(PyList_GET_SIZE(cython.cast(object, arrays))):
            array = PyList_GET_ITEM(cython.cast(object, arrays), index)
            status = status or visit_value(array, visit, argument)
    return status


_traverse_batch_fields = cython.declare(
    traverseproc, replace_traverse(EnqueueManyCall, _traverse_enqueue_many)
)


@cython.cclass
class CloseCall(ProducerCall):
    """Closes the queue after the earlier producers. If it is cancelled, the queue stays open."""

    def __init__(self, store: QueueStore) -> None:
        self.bind_store(store)
        self.exclusive = True

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        return 0 if self.store.closed or self.store.reserved == 0 else INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def may_barge(self) -> cython.bint:
        return self.wait_queue.count == 0

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        self.is_rejected = self.store.cancelled and self.waiter_group is not None
        self.store.end_partial_enqueue()
        self.store.closed = True
        return True

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return "for the blocked producers and open reservations; the queue is still open"

    @cython.ccall
    def result(self) -> object:
        self.store.release_unused_memory()
        if self.is_rejected:
            raise CancelledError(
                f"{self.store.display_name} was closed while this call waited, "
                "and its pending enqueues were cancelled."
            )
