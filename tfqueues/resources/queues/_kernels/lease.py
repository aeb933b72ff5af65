"""Dequeued records that can be returned to their queue until a consumer has received them."""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.containers import RecordContainer, RingBuffer
from cython.cimports.tfqueues._kernels.storage.gather import ELEMENT, assemble_result
from cython.cimports.tfqueues._kernels.storage.layout import free_record
from cython.cimports.tfqueues._kernels.storage.memory import MemoryBlock, make_view
from cython.cimports.tfqueues._kernels.storage.structs import BOXED, SLAB, Cell, Record
from cython.cimports.tfqueues._kernels.waiting.resource import check_process
from cython.cimports.tfqueues.resources.queues._kernels.store import QueueStore

from tfqueues.resources.queues._spill import SpilledArray

cnp.import_array()

# A lease whose value is a copy keeps memory that no buffer size accounts for. Beyond this total in
# a process, such leases move their arrays to a temporary file.
MAX_LEASED_BYTES = 256 << 20
MIN_SPILLED_BYTES = cython.declare(cython.Py_ssize_t, 2048)

_leased_bytes = cython.declare(cython.Py_ssize_t, 0)
_leased_bytes_lock = cython.declare(object, object())


@cython.cfunc
@cython.exceptval(check=False)
def _add_leased_bytes(nbytes: cython.Py_ssize_t) -> cython.Py_ssize_t:
    global _leased_bytes
    with cython.critical_section(_leased_bytes_lock):
        _leased_bytes += nbytes
        return _leased_bytes


@cython.cclass
class Lease:
    """Owns the records of one dequeue. Dropping the lease frees them.

    It is thread-safe, except that no other call may overlap with `discard_element` or
    `split_elements`.
    """

    def __cinit__(self, store: QueueStore, copy: cython.bint) -> None:
        self.store, self.records, self.copy = store, RingBuffer(), copy

    def __dealloc__(self) -> None:
        if self.counted_bytes:
            _add_leased_bytes(-self.counted_bytes)

    def restore(self) -> None:
        """Return the records to the queue, even if it is full, closed or failed."""
        check_process(self.store)
        self.load_spilled()
        with cython.critical_section(self.store.lock):
            if self.is_rebuilt:
                _assign_lowest_serials(self.records, self.store.container)
            self.store.restore(self.records.slots + self.records.head, self.records.size)
            self.records.size = 0
            self.store.notify()
        self.store.send_wakeups()

    def get_elements(self) -> list:
        """Return the leased elements, oldest first. They may share memory with the records."""
        clones: RingBuffer = self.clone_records()
        layout = self.store.layout
        elements: list = []
        for index in range(clones.size):
            elements.append(
                assemble_result(layout.tree, layout.columns, clones.get_slot(index), 1, ELEMENT)
            )
        return elements

    def discard_element(self, index: cython.Py_ssize_t) -> object:
        """Free the element at `index`, unless the lease has been restored. Return the lease."""
        records: RingBuffer = self.records
        with cython.critical_section(self.store.lock):
            if not 0 <= index < records.size:
                return self
            record: cython.pointer[Record] = records.get_record(index)
            records.size -= 1
            for later_index in range(index, records.size):
                records.get_slot(later_index)[0] = records.get_record(later_index + 1)
        free_record(record)
        return self

    def split_elements(self) -> list:
        """Move each element to a lease of its own, and return those leases, oldest first."""
        count: cython.Py_ssize_t = self.records.size
        parts: list = []
        part: Lease
        for _ in range(count):
            part = Lease(self.store, self.copy)
            part.records.reserve_capacity(1)
            parts.append(part)
        for index in range(count):
            part = parts[index]
            part.adopt(self.records.get_slot(index), 1)
            part.is_spilled = self.is_spilled
            part.counted_bytes = part.nbytes if self.counted_bytes else 0
        self.records.size = self.counted_bytes = 0
        return parts

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def adopt(
        self, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
    ) -> cython.int:
        """Take ownership of all `count` records, or of none if this raises."""
        self.records.reserve_capacity(count)
        for index in range(count):
            self.records.push(records[index])
            self.nbytes += records[index].nbytes
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def limit_memory(self) -> cython.int:
        """Count or spill the records of a new lease. If this raises, they were restored."""
        if not self.copy or self.store.layout.is_inline or self.nbytes < MIN_SPILLED_BYTES:
            return 0
        self.counted_bytes = self.nbytes
        max_bytes: cython.Py_ssize_t = MAX_LEASED_BYTES  # A Python comparison would allocate.
        if _add_leased_bytes(self.nbytes) <= max_bytes:
            return 0
        self.is_spilled = True
        try:
            for index in range(self.records.size):
                for column in self.store.layout.columns:
                    _spill_cell(column, self.records.get_record(index))
        except (OSError, MemoryError):
            return 0  # The disk is full or read-only, so the arrays stay in memory.
        except BaseException:
            self.restore()
            raise
        self.counted_bytes = 0
        _add_leased_bytes(-self.nbytes)
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def load_spilled(self) -> cython.int:
        """Move the spilled arrays back to their records."""
        if self.is_spilled:
            for index in range(self.records.size):
                for column in self.store.layout.columns:
                    _load_cell(self, column, index)
            self.is_spilled = False
        return 0

    @cython.cfunc
    def clone_records(self) -> RingBuffer:
        """Return new records that share their arrays with the leased ones."""
        self.load_spilled()
        clones: RingBuffer = RingBuffer()
        with cython.critical_section(self.store.lock):
            clones.reserve_capacity(self.records.size)
            for index in range(self.records.size):
                clones.push(self.store.layout.clone(self.records.get_record(index)))
        return clones


@cython.cfunc
@cython.exceptval(check=False)
def _replace_owner(cell: cython.pointer[Cell], owner: object) -> cython.void:
    """Make `cell` refer to `owner`. The caller has its own reference to the previous owner."""
    Py_INCREF(owner)
    Py_DECREF(cython.cast(object, cell.owner))
    cell.owner = cython.cast(cython.pointer[PyObject], owner)


@cython.cfunc
@cython.exceptval(-1, check=False)
def _spill_cell(column: Column, record: cython.pointer[Record]) -> cython.int:
    if column.holds_references or not (column.storage == SLAB or column.storage == BOXED):
        return 0
    cell: cython.pointer[Cell] = column.get_cell(record)
    owner = cython.cast(object, cell.owner)
    array: cnp.ndarray = (
        make_view(owner, cell.row, column.dtype, column.rank, column.dims)
        if column.storage == SLAB
        else owner
    )
    if cnp.PyArray_NBYTES(array) >= MIN_SPILLED_BYTES:
        _replace_owner(cell, SpilledArray(array))
    return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def _load_cell(lease: Lease, column: Column, index: cython.Py_ssize_t) -> cython.int:
    if column.holds_references or not (column.storage == SLAB or column.storage == BOXED):
        return 0
    with cython.critical_section(lease.store.lock):
        if index >= lease.records.size:
            return 0
        spilled = cython.cast(object, column.get_cell(lease.records.get_record(index)).owner)
    if type(spilled) is not SpilledArray:
        return 0
    owner = array = spilled.load_array()
    row: cython.p_char = cython.NULL
    if column.storage == SLAB:
        with cython.critical_section(lease.store.lock):
            block: MemoryBlock = column.slab_pool.take(column.min_bytes)
        owner, row = block, block.data
        memcpy(row, cnp.PyArray_DATA(array), column.min_bytes)
    with cython.critical_section(lease.store.lock):
        # Another thread may have restored the lease meanwhile.
        if index < lease.records.size:
            cell: cython.pointer[Cell] = column.get_cell(lease.records.get_record(index))
            if cython.cast(object, cell.owner) is spilled:
                _replace_owner(cell, owner)
                cell.row = row
    return 0


@cython.cfunc
@cython.exceptval(check=False)
def _assign_lowest_serials(records: RingBuffer, container: RecordContainer) -> cython.void:
    """Rank `records` ahead of the records in `order` that have the same priority."""
    lowest_serial: cython.longlong = 0
    for index in range(container.size):
        lowest_serial = min(lowest_serial, container.get_record(index).serial)
    for index in range(records.size):
        records.get_record(index).serial = lowest_serial - records.size + index


def requeue_records(store: QueueStore, source: QueueStore, serials: object = None) -> None:
    """Move the records of `source`, a private FIFO store, to the head of `store`.

    With `serials`, the records have these serial numbers again, which determine their order.
    """
    lease: Lease = Lease(store, False)
    lease.records, lease.is_rebuilt = cython.cast(RingBuffer, source.container), not serials
    for index in range(min(len(serials), lease.records.size) if serials else 0):
        lease.records.get_record(index).serial = serials[index]
    lease.restore()
