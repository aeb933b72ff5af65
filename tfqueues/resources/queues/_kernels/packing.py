"""Column-wise packing of elements, for transfer between processes and for saved states.

A packed chunk crosses a process boundary as a few arrays. Saving a queue does not copy large
elements.
"""

from __future__ import annotations

import time
from functools import partial

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.mem import PyMem_Malloc
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.storage.column import Column, narrow_floats
from cython.cimports.tfqueues._kernels.storage.containers import (
    PriorityHeap,
    RecordContainer,
    RingBuffer,
    ShuffleBuffer,
)
from cython.cimports.tfqueues._kernels.storage.gather import gather_component
from cython.cimports.tfqueues._kernels.storage.layout import Layout
from cython.cimports.tfqueues._kernels.storage.memory import copy_array
from cython.cimports.tfqueues._kernels.storage.structs import (
    BOXED,
    INLINE,
    REFERENCE,
    SLAB,
    Cell,
    Record,
)
from cython.cimports.tfqueues.resources.queues._kernels.enqueue import EnqueueManyCall
from cython.cimports.tfqueues.resources.queues._kernels.lease import Lease
from cython.cimports.tfqueues.resources.queues._kernels.store import QueueStore, check_memory_limit

from tfqueues._specs.element import ElementSpec
from tfqueues._specs.padding import make_padding
from tfqueues._specs.queue_options import QueueOrder, make_queue_options
from tfqueues._utils.arguments import UNBOUNDED
from tfqueues.resources.queues._kernels.queue import COPY_POLL_INTERVAL_SECONDS

cnp.import_array()

ALIGNMENT = 64


@cython.final
@cython.cclass
class PackedElements:
    """`count` elements, stored as one column for each component.

    A column is an array of rows, a list of references, or the result of `join_arrays`.
    """

    def __init__(self, count: int, columns: list) -> None:
        self.count, self.columns = count, columns

    def __reduce__(self) -> tuple:
        return PackedElements, (self.count, self.columns)

    def copy(self) -> PackedElements:
        """Return a copy with its own arrays of rows. An enqueue copies the other columns anyway."""
        columns: list = []
        for column in self.columns:
            columns.append(column.copy() if isinstance(column, np.ndarray) else column)
        return PackedElements(self.count, columns)


@cython.final
@cython.cclass
class Packer:
    """Validates and copies elements as their queue would. It is not thread-safe.

    `allocate(nbytes)` returns the buffer for the fixed-shape components.
    """

    def __init__(self, spec: ElementSpec, memory_limit: object, allocate: object = None) -> None:
        self.layout = Layout(spec, make_padding(spec), object())
        self.allocate = allocate or (lambda nbytes: np.empty(nbytes, np.uint8))
        self.display_name = spec.display_name
        self.memory_limit = memory_limit or UNBOUNDED
        self.columns = []
        column: Column
        for column in self.layout.columns:
            self.columns.append([])
            column.max_bytes = min(self.memory_limit, column.max_bytes)
            self.row_bytes += column.min_bytes if _is_fixed(column) else 0
        self.reserve(1)

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def reserve(self, row_count: cython.Py_ssize_t) -> cython.int:
        """Grow the capacity to at least `row_count` elements."""
        if row_count <= self.capacity:
            return 0
        memory = self.allocate(row_count * self.row_bytes + ALIGNMENT * len(self.columns))
        offset: cython.Py_ssize_t = 0
        columns: list = self.columns[:]
        column: Column
        for index, column in enumerate(self.layout.columns):
            if _is_fixed(column):
                shape = (row_count, *column.component.shape)
                columns[index] = np.ndarray(shape, column.dtype, memory, offset)
                offset += row_count * column.min_bytes
                offset += -offset & (ALIGNMENT - 1)
        # Copy the last column first, because the new buffer may overlap the old one.
        for index in range(len(columns) - 1 if self.count else -1, -1, -1):
            columns[index][: self.count] = self.columns[index][: self.count]
        self.columns, self.capacity = columns, row_count
        return 0

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def add(self, element: object) -> cython.int:
        """Append one element. If the call raises, nothing was added."""
        record: cython.pointer[Record] = self.layout.capture(element)
        try:
            return self.pack(record)
        finally:
            self.layout.recycle(cython.address(record), 1)

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def add_many(self, rows: object) -> cython.int:
        """Append the rows of a batch. If the call raises, nothing was added."""
        arrays: list = self.layout.split_rows(rows)
        count, nbytes = self.count, self.nbytes
        added_count: cython.Py_ssize_t = len(arrays[0])
        if count + added_count > self.capacity:
            self.reserve(max(count + added_count, 2 * self.capacity))
        record: cython.pointer[Record] = self.layout.new_record()
        column: Column
        try:
            for row in range(added_count):
                record.nbytes = 0
                for index in range(len(arrays)):
                    column = cython.cast(Column, self.layout.columns[index])
                    record.nbytes += _write_row(column, record, arrays[index], row)
                self.pack(record)
        except BaseException:
            self.count, self.nbytes = count, nbytes
            raise
        finally:
            self.layout.recycle(cython.address(record), 1)
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def pack(self, record: cython.pointer[Record]) -> cython.int:
        check_memory_limit(self.display_name, record.nbytes, self.memory_limit)
        if self.count == self.capacity:
            self.reserve(2 * self.capacity)
        column: Column
        cell: cython.pointer[Cell]
        for index in range(len(self.columns)):
            column = cython.cast(Column, self.layout.columns[index])
            cell = column.get_cell(record)
            if not _is_fixed(column):
                values: list = self.columns[index]
                if len(values) > self.count:
                    del values[self.count :]  # Left by a call that raised.
                values.append(cython.cast(object, cell.owner))
                continue
            row: cython.p_char = cnp.PyArray_BYTES(self.columns[index])
            row += self.count * column.min_bytes
            if column.storage == INLINE:
                memcpy(row, cell, column.min_bytes)
            elif column.can_narrow(cython.cast(object, cell.source)):
                narrow_floats(row, cython.cast(cnp.ndarray, cell.source))
            else:
                source = column.as_array(cython.cast(object, cell.source))
                copy_array(row, source, column.dtype)
        self.count += 1
        self.nbytes += record.nbytes
        return 0

    def clear(self) -> None:
        self.count = self.nbytes = 0
        for values in self.columns:
            if type(values) is list:
                values.clear()

    def get_elements(self, count: cython.Py_ssize_t) -> PackedElements:
        """Return the first `count` elements, in memory that is reused after `clear`."""
        count = min(count, self.count)
        columns: list = []
        column: Column
        for index, column in enumerate(self.layout.columns):
            values = self.columns[index][:count]
            columns.append(join_arrays(values, column) if column.storage == BOXED else values)
        return PackedElements(count, columns)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_fixed(column: Column) -> cython.bint:
    return column.storage == INLINE or column.storage == SLAB


@cython.cfunc
@cython.exceptval(-1, check=False)
def _write_row(
    column: Column, record: cython.pointer[Record], rows: object, index: cython.Py_ssize_t
) -> cython.Py_ssize_t:
    if not _is_fixed(column):
        return column.write(
            record, rows[index] if column.storage == REFERENCE else rows[index, ...]
        )
    column.write_row(record, rows, index)
    return column.min_bytes


@cython.cfunc
def join_arrays(arrays: list, column: Column) -> tuple:
    """Return all values as one vector, and a flat list of each array's rank and dimensions."""
    array: cnp.ndarray
    shapes: list = []
    for array in arrays:
        shapes.append(cnp.PyArray_NDIM(array))
        for axis in range(cnp.PyArray_NDIM(array)):
            shapes.append(cnp.PyArray_DIM(array, axis))
    return np.concatenate(arrays or [np.empty(0, column.dtype)], axis=None), shapes


@cython.cfunc
def _split_arrays(values: cnp.ndarray, shapes: list) -> list:
    arrays: list = []
    start: cython.Py_ssize_t = 0
    offset: cython.Py_ssize_t = 0
    while offset < len(shapes):
        rank: cython.Py_ssize_t = shapes[offset]
        if not 0 <= rank < len(shapes) - offset:
            raise ValueError(f"the packed shapes are corrupt: rank {rank} at offset {offset}")
        shape: list = shapes[offset + 1 : offset + 1 + rank]
        size: cython.Py_ssize_t = 1
        for length in shape:
            size *= length
        flat = values[start : start + size]
        if len(flat) != size:
            raise ValueError(f"the packed values are truncated: expected {size}, got {len(flat)}")
        arrays.append(flat if rank == 1 else flat.reshape(shape))
        start += size
        offset += rank + 1
    return arrays


@cython.final
@cython.cclass
class EnqueuePackedCall(EnqueueManyCall):
    """Enqueues `PackedElements`. A chunk is small, so all records are built at once."""

    def __init__(self, store: QueueStore, packed: PackedElements) -> None:
        self.bind_store(store)
        layout: Layout = store.layout
        column: Column
        columns: list = []
        for column, values in zip(layout.columns, packed.columns, strict=True):
            if column.storage == BOXED:
                flat, shapes = values
                values = _split_arrays(np.asarray(flat), list(shapes))
            elif _is_fixed(column):
                values = column.as_rows(values)
            if len(values) != packed.count:
                problem = f"expected {packed.count} packed rows, got {len(values)}"
                raise ValueError(column.component.format_error(problem))
            columns.append(values)
        self.records = cython.cast(
            cython.pointer[cython.pointer[Record]],
            PyMem_Malloc((packed.count + 1) * cython.sizeof(cython.p_void)),
        )
        if self.records == cython.NULL:
            raise MemoryError
        self.count = packed.count
        for row in range(packed.count):
            record: cython.pointer[Record] = layout.new_record()
            self.records[row] = record
            self.built_count += 1
            for index in range(len(columns)):
                column = cython.cast(Column, layout.columns[index])
                if column.storage == BOXED:
                    record.nbytes += column.write(record, columns[index][row])
                else:
                    record.nbytes += _write_row(column, record, columns[index], row)
            store.check_element_size(record.nbytes)
            self.total_bytes += record.nbytes
        self.built_bytes = self.total_bytes
        self.requested_size = self.records[0].nbytes if packed.count else 0

    @cython.cfunc
    @cython.exceptval(-1)
    def prepare(self) -> cython.int:
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def count_row_bytes(self, index: cython.Py_ssize_t) -> cython.Py_ssize_t:
        return self.records[self.committed_count + index - self.enqueued_count].nbytes


def enqueue_packed(
    store: QueueStore, packed: PackedElements, timeout: object, is_from_feed: cython.bint = False
) -> object:
    """Enqueue the elements of `packed`, as `enqueue_many` does."""
    call: EnqueuePackedCall = EnqueuePackedCall(store, packed)
    call.is_from_feed = is_from_feed
    return call.run(timeout)


# A chunk ends at a slab boundary, so that it is a view, unless it would be smaller than this.
MIN_CHUNK_BYTES = cython.declare(cython.Py_ssize_t, 128 << 10)


@cython.cfunc
@cython.exceptval(-1)
def clone_records(layout: Layout, container: RecordContainer, clones: RingBuffer) -> cython.int:
    """Append clones of the records of `container` to `clones`. Called under the lock.

    A record that is still being filled is skipped, because its enqueue has not returned.
    """
    clones.reserve_capacity(container.size)
    for index in range(container.size):
        if not container.get_record(index).is_filling:
            clones.push(layout.clone(container.get_record(index)))
    return 0


@cython.cfunc
def pack_records(layout: Layout, clones: RingBuffer) -> list:
    """Return `clones` as chunks, each the pair `(count, columns)` of a `PackedElements`.

    `clones` must be contiguous: no record may have been popped from it.
    """
    records: cython.pointer[cython.pointer[Record]] = clones.slots
    slab_column: Column = layout.slab_columns[0] if layout.has_slabs else None
    chunks: list = []
    start: cython.Py_ssize_t = 0
    for end in range(1, clones.size + 1):
        if end == clones.size or (
            slab_column is not None
            and slab_column.get_cell(records[end]).owner
            != slab_column.get_cell(records[end - 1]).owner
            and (end - start) * layout.slab_bytes >= MIN_CHUNK_BYTES
        ):
            columns: list = []
            for column in layout.columns:
                columns.append(_pack_column(column, records + start, end - start))
            chunks.append((end - start, columns))
            start = end
    return chunks


@cython.cfunc
def _pack_column(
    column: Column, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
) -> object:
    if column.storage != BOXED and column.storage != REFERENCE:
        rows = gather_component(column, records, count)
        rows.setflags(write=False)
        return rows
    values: list = []
    for row in range(count):
        values.append(cython.cast(object, column.get_cell(records[row]).owner))
    if column.is_opaque:
        return list(map(column.component.copy_object, values))
    return join_arrays(values, column) if column.storage == BOXED else values


@cython.cfunc
def unpack_records(spec: object, chunks: object) -> RingBuffer:
    """Return the records of `chunks`, validated like any enqueued elements."""
    queue_options = make_queue_options(spec.display_name, QueueOrder.ARRIVAL, None, None)
    new_store: QueueStore = QueueStore(spec, make_padding(spec), queue_options)
    for count, columns in chunks:
        EnqueuePackedCall(new_store, PackedElements(count, list(columns))).run(None)
    return cython.cast(RingBuffer, new_store.container)


@cython.cfunc
@cython.exceptval(-1)
def _sort_by_arrival(clones: RingBuffer) -> cython.int:
    entries: list = []
    for index in range(clones.size):
        entries.append(
            (clones.slots[index].serial, cython.cast(cython.size_t, clones.slots[index]))
        )
    entries.sort()
    for index in range(clones.size):
        address: cython.size_t = entries[index][1]
        clones.slots[index] = cython.cast(cython.pointer[Record], address)
    return 0


def save_queue(store: QueueStore) -> dict:
    """Return the elements and the random generator state of `store`."""
    clones: RingBuffer = RingBuffer()
    shuffle: ShuffleBuffer = (
        cython.cast(ShuffleBuffer, store.container)
        if type(store.container) is ShuffleBuffer
        else None
    )
    seed_low: uint32_t = 0
    seed_high: uint32_t = 0
    draw_count: uint64_t = 0
    with cython.critical_section(store.lock):
        store.active_save_count += 1
    try:
        while True:
            with cython.critical_section(store.lock):
                if not store.early_acknowledgement_count:
                    clone_records(store.layout, store.container, clones)
                    if store.layout.cell_count:
                        # At least 1, since 0 means no sharing and requeued records have negative
                        # serials.
                        store.shared_serial_limit = max(store.enqueued, 1)
                    if shuffle is not None:
                        seed_low, seed_high, draw_count = (
                            shuffle.seed_low,
                            shuffle.seed_high,
                            shuffle.draw_count,
                        )
                    break
            time.sleep(COPY_POLL_INTERVAL_SECONDS)
    finally:
        with cython.critical_section(store.lock):
            store.active_save_count -= 1
    if type(store.container) is PriorityHeap:
        _sort_by_arrival(clones)
    return {"runs": pack_records(store.layout, clones), "random": [seed_low, seed_high, draw_count]}


def save_lease(lease: Lease) -> list:
    """Return copies of the elements of `lease`, as chunks."""
    clones: RingBuffer = lease.clone_records()
    chunks: list = []
    for count, columns in pack_records(lease.store.layout, clones):
        chunks.append((count, PackedElements(count, columns).copy().columns))
    return chunks


def load_lease(store: QueueStore, chunks: object) -> Lease:
    """Return a lease on the elements that `save_lease` returned. They count as dequeued."""
    lease: Lease = Lease(store, False)
    lease.records, lease.is_rebuilt = unpack_records(store.spec, chunks), True
    with cython.critical_section(store.lock):
        store.dequeued += lease.records.size
        for index in range(lease.records.size):
            store.dequeued_bytes += lease.records.get_record(index).nbytes
    return lease


def make_state_loader(store: QueueStore, state: object) -> object:
    """Validate `state`, and return a function `load(reopen)` that loads it into `store`."""
    seed_low: uint32_t
    seed_high: uint32_t
    draw_count: uint64_t
    seed_low, seed_high, draw_count = state["random"]
    return partial(
        _load_records,
        store,
        unpack_records(store.spec, state["runs"]),
        seed_low,
        seed_high,
        draw_count,
    )


def _load_records(
    store: QueueStore,
    records: RingBuffer,
    seed_low: uint32_t,
    seed_high: uint32_t,
    draw_count: uint64_t,
    reopen: cython.bint,
) -> None:
    container: RecordContainer = store.container
    with cython.critical_section(store.lock):
        container.reserve_capacity(records.size)
        store.dropped_records.reserve_capacity(container.size)
        while container.size:
            record: cython.pointer[Record] = container.pop()
            store.dropped_records.push(record)
            store.nbytes -= record.nbytes
            store.dropped += 1
        while records.size:
            record = records.pop()
            store.nbytes += record.nbytes
            store.append(record)
        if type(container) is ShuffleBuffer:
            shuffle: ShuffleBuffer = cython.cast(ShuffleBuffer, container)
            shuffle.seed_low, shuffle.seed_high, shuffle.draw_count = (
                seed_low,
                seed_high,
                draw_count,
            )
            shuffle.philox_counter = cython.cast(uint64_t, -1)
        store.closed &= not reopen
        store.notify()
    store.send_wakeups()
