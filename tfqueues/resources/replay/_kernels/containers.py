"""The containers of a replay buffer, for its elements and their sampling weights.

They contain no waiting code, and callers hold the store's lock.
"""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.cpython.mem import PyMem_Free, PyMem_Malloc
from cython.cimports.cpython.object import PyObject, visitproc
from cython.cimports.cpython.ref import Py_XINCREF
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.layout import Layout, release_cells
from cython.cimports.tfqueues._kernels.storage.memory import make_view, new_array
from cython.cimports.tfqueues._kernels.storage.structs import INLINE, Cell, Record
from cython.cimports.tfqueues._kernels.storage.traversal import replace_traverse, visit_record
from cython.cimports.tfqueues.array_ops._kernels.runtime import copy_row
from cython.cimports.tfqueues.resources.replay._kernels.containers import (
    MAX_SLAB_BYTES,
    RowField,
    get_array_row,
)

cnp.import_array()

UINT8 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_UINT8))


@cython.final
@cython.no_gc
@cython.cclass
class RowArray:
    """Uninitialized rows that never move. A row takes resident memory once it is written."""

    def __init__(self, row_bytes: int, expected_count: int) -> None:
        self.row_bytes, self.expected_count, self.slabs = row_bytes, expected_count, []
        max_row_count: object = min(expected_count // 16, MAX_SLAB_BYTES // max(row_bytes, 1))
        self.slab_shift = max(max_row_count.bit_length() - 1, 0)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def reserve_rows(self, count: cython.Py_ssize_t) -> cython.int:
        """Allocate the rows below index `count`."""
        nbytes: cnp.npy_intp = self.row_bytes << self.slab_shift
        while len(self.slabs) << self.slab_shift < count:
            if (len(self.slabs) + 1) << self.slab_shift <= self.expected_count:
                slab = new_array(UINT8, 1, cython.address(nbytes))
            else:  # This slab may stay partly unused, and a huge page would be resident in full.
                owner = PyBytes_FromStringAndSize(cython.NULL, nbytes)
                slab = make_view(owner, PyBytes_AS_STRING(owner), UINT8, 1, cython.address(nbytes))
            self.slabs.append(slab)
        return 0


@cython.final
@cython.no_gc_clear
@cython.cclass
class PackedRing:
    """The newest `capacity` records, as rows whose keys count up from 0.

    A row has the inline components of a record without padding, except those at `omitted_indices`,
    and then `trailer_bytes` for the caller. If the layout has cells, the row starts with the
    record's header and cells. A row is overwritten when it is evicted, so it is read under the
    lock.
    """

    def __init__(
        self, layout: Layout, capacity: int, omitted_indices: object, trailer_bytes: int
    ) -> None:
        self.capacity, self.record_size = capacity, layout.record_size
        self.field_count = len(layout.columns)
        memory: cython.p_void = PyMem_Malloc(self.field_count * cython.sizeof(RowField))
        if memory == cython.NULL:
            raise MemoryError
        self.fields = cython.cast(cython.pointer[RowField], memory)
        if layout.cell_count:
            self.header_bytes = cython.sizeof(Record) + layout.cell_count * cython.sizeof(Cell)
        self.trailer_offset = self.header_bytes
        for index in range(self.field_count):
            column: Column = layout.columns[index]
            self.fields[index] = RowField(column.offset, self.trailer_offset, 0)
            if index in omitted_indices:
                self.omitted_bytes += column.min_bytes
            elif column.storage == INLINE:
                self.fields[index].nbytes = column.min_bytes
                self.trailer_offset += column.min_bytes
        row_bytes: cython.Py_ssize_t = self.trailer_offset + trailer_bytes
        self.rows = RowArray(row_bytes + (-row_bytes & 7 if self.header_bytes else 0), capacity)

    def __dealloc__(self) -> None:
        for index in range(self.size if self.header_bytes else 0):
            release_cells(cython.cast(cython.pointer[Record], get_array_row(self.rows, index)))
        PyMem_Free(self.fields)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def reserve_capacity(self, count: cython.Py_ssize_t) -> cython.int:
        """Allocate the rows for `count` calls of `push`."""
        return self.rows.reserve_rows(min(self.size + count, self.capacity))

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_row(self, key: int64_t) -> cython.p_char:
        index: cython.Py_ssize_t = self.head + (key - self.first_key)
        return get_array_row(self.rows, index - self.capacity if index >= self.capacity else index)

    @cython.cfunc
    @cython.exceptval(check=False)
    def push(self, record: cython.pointer[Record]) -> cython.p_char:
        """Move the contents of `record` to the next row, and return that row.

        If this evicts a row, `record` gets its cells, which the caller releases outside the lock.
        """
        row: cython.p_char = self.get_row(self.first_key + self.size)
        data = cython.cast(cython.p_char, record)
        for index in range(self.field_count):
            field: RowField = self.fields[index]
            copy_row(row + field.row_offset, data + field.record_offset, field.nbytes)
        if self.size < self.capacity:
            memcpy(row, record, self.header_bytes)
            record.cell_count = 0
            self.size += 1
            self.nbytes += record.nbytes - self.omitted_bytes
            return row
        self.nbytes += record.nbytes
        word = cython.declare(cython.char[8])
        for offset in range(0, self.header_bytes, 8):
            memcpy(word, row + offset, 8)
            memcpy(row + offset, data + offset, 8)
            memcpy(data + offset, word, 8)
        self.nbytes -= record.nbytes
        self.head = 0 if self.head + 1 == self.capacity else self.head + 1
        self.first_key += 1
        return row

    @cython.cfunc
    @cython.exceptval(check=False)
    def copy_header(self, target: cython.p_char, row: cython.p_char) -> cython.pointer[Record]:
        """Return `target` as a record with new references to the cells of `row`.

        A record is filled before it is pushed, so no cell of a row has a `source`.
        """
        record = cython.cast(cython.pointer[Record], target)
        record.cell_count = 0
        memcpy(record, row, self.header_bytes)
        for index in range(record.cell_count):
            Py_XINCREF(cython.cast(cython.pointer[Cell], record + 1)[index].owner)
        return record

    @cython.cfunc
    def clone_record(self, key: int64_t) -> cython.pointer[Record]:
        """Return the row of `key` as a new record, whose omitted components are uninitialized."""
        data = cython.cast(cython.p_char, PyMem_Malloc(self.record_size))
        if data == cython.NULL:
            raise MemoryError
        row: cython.p_char = self.get_row(key)
        for index in range(self.field_count):
            field: RowField = self.fields[index]
            memcpy(data + field.record_offset, row + field.row_offset, field.nbytes)
        return self.copy_header(data, row)


@cython.cfunc
@cython.exceptval(-1, check=False)
def _traverse_ring(
    ring: cython.pointer[PyObject], visit: visitproc, argument: cython.p_void
) -> cython.int:
    if not cython.cast(PackedRing, ring).header_bytes:
        return 0
    for index in range(cython.cast(PackedRing, ring).size):
        row: cython.p_char = get_array_row(cython.cast(PackedRing, ring).rows, index)
        status: cython.int = visit_record(cython.cast(cython.pointer[Record], row), visit, argument)
        if status:
            return status
    return 0


replace_traverse(PackedRing, _traverse_ring)


@cython.cclass
class SumTree:
    """The sampling weights of a range of consecutive keys.

    The leaf of a key is the key modulo `leaf_count`, and an unused leaf has weight 0. A parent is
    always recomputed from its children, so rounding errors do not accumulate.
    """

    def __dealloc__(self) -> None:
        PyMem_Free(self.sums)

    @cython.cfunc
    @cython.exceptval(-1)
    def reserve_capacity(
        self, capacity: cython.Py_ssize_t, first_key: int64_t, count: cython.Py_ssize_t
    ) -> cython.int:
        """Grow to at least `capacity` leaves, keeping the `count` weights from `first_key`."""
        if capacity <= self.leaf_count:
            return 0
        leaf_count: cython.Py_ssize_t = max(self.leaf_count, 2)
        while leaf_count < capacity:
            leaf_count *= 2
        new_sums = cython.cast(
            cython.p_double, PyMem_Malloc(4 * leaf_count * cython.sizeof(cython.double))
        )
        if new_sums == cython.NULL:
            raise MemoryError
        old_sums: cython.p_double = self.sums
        old_leaf_count: cython.Py_ssize_t = self.leaf_count
        self.sums, self.minima, self.leaf_count = new_sums, new_sums + 2 * leaf_count, leaf_count
        key: int64_t
        for key in range(leaf_count):
            self.set_leaf(key, 0)
        for key in range(first_key, first_key + count):
            self.set_leaf(key, old_sums[old_leaf_count + (key & (old_leaf_count - 1))])
        PyMem_Free(old_sums)
        self.update_ancestors(0, leaf_count)
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_leaf_node(self, key: int64_t) -> cython.Py_ssize_t:
        return self.leaf_count + (key & (self.leaf_count - 1))

    @cython.cfunc
    @cython.exceptval(check=False)
    def set_leaf(self, key: int64_t, weight: cython.double) -> cython.void:
        """Set the weight of `key`. The caller must then call `update_ancestors`."""
        self.sums[self.get_leaf_node(key)] = weight
        self.minima[self.get_leaf_node(key)] = weight if weight else INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def update_ancestors(self, first_key: int64_t, count: cython.Py_ssize_t) -> cython.void:
        """Recompute the ancestors of `count <= leaf_count` keys, starting at `first_key`."""
        if count == 0:
            return
        low: cython.Py_ssize_t = self.get_leaf_node(first_key)
        high: cython.Py_ssize_t = self.get_leaf_node(first_key + count - 1)
        if high < low:
            self.update_node_range(low, 2 * self.leaf_count - 1)
            low = self.leaf_count
        self.update_node_range(low, high)

    @cython.cfunc
    @cython.exceptval(check=False)
    def update_node_range(self, low: cython.Py_ssize_t, high: cython.Py_ssize_t) -> cython.void:
        """Recompute the ancestors of the leaf nodes from `low` to `high`, inclusive."""
        sums: cython.p_double = self.sums
        minima: cython.p_double = self.minima
        node: cython.Py_ssize_t
        while low > 1:
            low >>= 1
            high >>= 1
            for node in range(low, high + 1):
                sums[node] = sums[2 * node] + sums[2 * node + 1]
                minima[node] = min(minima[2 * node], minima[2 * node + 1])

    @cython.cfunc
    @cython.exceptval(check=False)
    def find_leaves(
        self, targets: cython.p_double, nodes: cython.pointer[int64_t], count: cython.Py_ssize_t
    ) -> cython.void:
        """Set `nodes[i]` to the leaf whose prefix sum passes `targets[i]`, which is modified."""
        sums: cython.p_double = self.sums
        for index in range(count):
            nodes[index] = 1
        # Descend one level at a time and without branches, so that the cache misses overlap.
        level_size: cython.Py_ssize_t = 1
        while level_size < self.leaf_count:
            level_size *= 2
            for index in range(count):
                left_child: int64_t = 2 * nodes[index]
                # Rounding must not lead to an unused leaf.
                goes_right: cython.int = (targets[index] >= sums[left_child]) & (
                    sums[left_child + 1] > 0
                )
                targets[index] -= sums[left_child] * goes_right
                nodes[index] = left_child + goes_right
