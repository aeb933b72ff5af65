"""Record containers, which own a resource's records and choose the next one to remove.

They contain no waiting code. Callers hold the resource's lock, and call `reserve_capacity` before
`push` or `unpop`.
"""

from __future__ import annotations

import cython
from cython.cimports.cpython.mem import PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cython.cimports.cpython.object import PyObject, visitproc
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.layout import free_record
from cython.cimports.tfqueues._kernels.storage.structs import HeapEntry, Record
from cython.cimports.tfqueues._kernels.storage.traversal import replace_traverse, visit_record

MIN_TRIMMED_CAPACITY = cython.declare(cython.Py_ssize_t, 4096)


@cython.cclass
class RecordContainer:
    """The interface of the containers."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def resize(self, allocated: cython.Py_ssize_t) -> cython.bint:
        """Set the capacity to `allocated`. Return False, with no change, if allocation fails."""
        return False

    @cython.final
    @cython.cfunc
    @cython.exceptval(-1)
    def reserve_capacity(self, count: cython.Py_ssize_t) -> cython.int:
        """Allocate slots for `count` more records, or raise `MemoryError`."""
        required: cython.Py_ssize_t = self.size + self.in_flight + count
        if required <= self.allocated:
            return 0
        allocated: cython.Py_ssize_t = max(self.allocated, 1)
        while allocated < required:
            allocated *= 2
        if not self.resize(allocated):
            raise MemoryError
        return 0

    @cython.final
    @cython.cfunc
    @cython.exceptval(check=False)
    def trim(self) -> cython.void:
        """Shrink the slot array if it is mostly unused after a burst."""
        allocated: cython.Py_ssize_t = self.allocated
        while allocated > MIN_TRIMMED_CAPACITY and allocated > 8 * (self.size + self.in_flight):
            allocated //= 2
        if allocated < self.allocated:
            self.resize(allocated)

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_record(self, index: cython.Py_ssize_t) -> cython.pointer[Record]:
        """Return the record at `index` in storage order, without removing it."""
        return cython.NULL

    @cython.cfunc
    @cython.exceptval(check=False)
    def push(self, record: cython.pointer[Record]) -> cython.void:
        pass

    @cython.cfunc
    @cython.exceptval(check=False)
    def pop(self) -> cython.pointer[Record]:
        return cython.NULL

    @cython.cfunc
    @cython.exceptval(check=False)
    def unpop(self, record: cython.pointer[Record]) -> cython.void:
        """Undo the last `pop`."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def find_oldest_timestamp(self, threshold: cython.double) -> cython.double:
        """Return the earliest timestamp, or the first one found that is at most `threshold`."""
        timestamp: cython.double = INFINITY
        for index in range(self.size):
            timestamp = min(timestamp, self.get_record(index).timestamp)
            if timestamp <= threshold:
                break
        return timestamp


@cython.cclass
class RingBuffer(RecordContainer):
    """Removes records in FIFO order."""

    def __dealloc__(self) -> None:
        for index in range(self.size):
            free_record(self.get_slot(index)[0])
        PyMem_Free(self.slots)

    @cython.final
    @cython.cfunc
    @cython.exceptval(check=False)
    def get_slot(self, index: cython.Py_ssize_t) -> cython.pointer[cython.pointer[Record]]:
        return self.slots + ((self.head + index) & (self.allocated - 1))

    @cython.cfunc
    @cython.exceptval(check=False)
    def resize(self, allocated: cython.Py_ssize_t) -> cython.bint:
        slots = cython.cast(
            cython.pointer[cython.pointer[Record]],
            PyMem_Malloc(allocated * cython.sizeof(cython.p_void)),
        )
        if slots == cython.NULL:
            return False
        for index in range(self.size):
            slots[index] = self.get_slot(index)[0]
        PyMem_Free(self.slots)
        self.slots, self.head, self.allocated = slots, 0, allocated
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_record(self, index: cython.Py_ssize_t) -> cython.pointer[Record]:
        return self.get_slot(index)[0]

    @cython.cfunc
    @cython.exceptval(check=False)
    def push(self, record: cython.pointer[Record]) -> cython.void:
        self.get_slot(self.size)[0] = record
        self.size += 1

    @cython.cfunc
    @cython.exceptval(check=False)
    def pop(self) -> cython.pointer[Record]:
        record: cython.pointer[Record] = self.slots[self.head]
        self.head = (self.head + 1) & (self.allocated - 1)
        self.size -= 1
        return record

    @cython.cfunc
    @cython.exceptval(check=False)
    def unpop(self, record: cython.pointer[Record]) -> cython.void:
        self.head = (self.head - 1) & (self.allocated - 1)
        self.slots[self.head] = record
        self.size += 1


@cython.final
@cython.cclass
class ShuffleBuffer(RingBuffer):
    """Removes records uniformly at random.

    With `window=0` it samples among all records, in the same sequence as TensorFlow. Otherwise it
    samples among the oldest `window` records.
    """

    def __init__(self, seed: int, window: int) -> None:
        self.seed_high, self.seed_low = divmod(seed, 1 << 32)
        self.window = window
        self.philox_counter = cython.cast(uint64_t, -1)

    @cython.cfunc
    @cython.exceptval(check=False)
    def swap_sampled_record(self) -> cython.void:
        """Swap the record that the current draw selects with the one that `pop` removes."""
        if self.philox_counter != self.draw_count >> 2:
            self.philox_counter = self.draw_count >> 2
            _generate_philox_block(
                self.philox_counter, self.seed_low, self.seed_high, self.random_words
            )
        candidate_count: uint64_t = min(self.window, self.size) if self.window else self.size
        index: uint32_t = self.random_words[self.draw_count & 3]
        if index >= candidate_count:
            index %= cython.cast(uint32_t, candidate_count)  # Faster than a 64-bit division.
        sampled_slot = RingBuffer.get_slot(self, index)
        end_slot = RingBuffer.get_slot(self, 0 if self.window else self.size - 1)
        sampled_slot[0], end_slot[0] = end_slot[0], sampled_slot[0]

    @cython.cfunc
    @cython.exceptval(check=False)
    def pop(self) -> cython.pointer[Record]:
        self.swap_sampled_record()
        self.draw_count += 1
        if self.window:
            return RingBuffer.pop(self)
        self.size -= 1
        return RingBuffer.get_slot(self, self.size)[0]

    @cython.cfunc
    @cython.exceptval(check=False)
    def unpop(self, record: cython.pointer[Record]) -> cython.void:
        if self.window:
            RingBuffer.unpop(self, record)
        else:
            RingBuffer.push(self, record)
        self.draw_count -= 1
        self.swap_sampled_record()


@cython.cfunc
@cython.exceptval(check=False)
def _generate_philox_block(
    philox_counter: uint64_t,
    seed_low: uint32_t,
    seed_high: uint32_t,
    random_words: cython.pointer[uint32_t],
) -> cython.void:
    """Philox4x32-10 (Salmon et al., 2011), keyed as TensorFlow keys it without a global seed."""
    a: uint32_t = cython.cast(uint32_t, philox_counter)
    b: uint32_t = cython.cast(uint32_t, philox_counter >> 32)
    c: uint32_t = seed_low
    d: uint32_t = seed_high
    key_low: uint32_t = 87654321
    key_high: uint32_t = 0
    for _ in range(10):
        left: uint64_t = cython.cast(uint64_t, 0xD2511F53) * a
        right: uint64_t = cython.cast(uint64_t, 0xCD9E8D57) * c
        a = cython.cast(uint32_t, right >> 32) ^ b ^ key_low
        c = cython.cast(uint32_t, left >> 32) ^ d ^ key_high
        b = cython.cast(uint32_t, right)
        d = cython.cast(uint32_t, left)
        key_low += cython.cast(uint32_t, 0x9E3779B9)
        key_high += cython.cast(uint32_t, 0xBB67AE85)
    random_words[0], random_words[1], random_words[2], random_words[3] = a, b, c, d


@cython.final
@cython.cclass
class PriorityHeap(RecordContainer):
    """Removes the record with the smallest priority first, and equal priorities in FIFO order."""

    def __init__(self, priority_column: Column) -> None:
        self.priority_offset = priority_column.offset

    def __dealloc__(self) -> None:
        for index in range(self.size):
            free_record(self.entries[index].record)
        PyMem_Free(self.entries)

    @cython.cfunc
    @cython.exceptval(check=False)
    def resize(self, allocated: cython.Py_ssize_t) -> cython.bint:
        entries: cython.p_void = PyMem_Realloc(self.entries, allocated * cython.sizeof(HeapEntry))
        if entries == cython.NULL:
            return False
        self.entries, self.allocated = cython.cast(cython.pointer[HeapEntry], entries), allocated
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_record(self, index: cython.Py_ssize_t) -> cython.pointer[Record]:
        return self.entries[index].record

    @cython.cfunc
    @cython.exceptval(check=False)
    def push(self, record: cython.pointer[Record]) -> cython.void:
        field: cython.p_char = cython.cast(cython.p_char, record) + self.priority_offset
        priority: int64_t = cython.cast(cython.pointer[int64_t], field)[0]
        _sift_up(self.entries, self.size, HeapEntry(priority, record.serial, record))
        self.size += 1

    @cython.cfunc
    @cython.exceptval(check=False)
    def pop(self) -> cython.pointer[Record]:
        entries: cython.pointer[HeapEntry] = self.entries
        record: cython.pointer[Record] = entries[0].record
        self.size -= 1
        # Moving the hole down to a leaf first halves the comparisons and avoids branches.
        hole: cython.Py_ssize_t = 0
        child: cython.Py_ssize_t = 1
        while child < self.size:
            child += _precedes(entries + child + 1, entries + child)
            if child == self.size:
                break
            entries[hole] = entries[child]
            hole, child = child, 2 * child + 1
        _sift_up(entries, hole, entries[self.size])
        return record

    @cython.cfunc
    @cython.exceptval(check=False)
    def unpop(self, record: cython.pointer[Record]) -> cython.void:
        self.push(record)

    @cython.cfunc
    @cython.exceptval(check=False)
    def precedes(self, other: PriorityHeap) -> cython.bint:
        """Return whether this heap's next record precedes that of `other`. Neither is empty."""
        return _precedes(self.entries, other.entries)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _precedes(entry: cython.pointer[HeapEntry], other: cython.pointer[HeapEntry]) -> cython.int:
    return (entry.priority < other.priority) | (
        (entry.priority == other.priority) & (entry.serial < other.serial)
    )


@cython.cfunc
@cython.exceptval(check=False)
def _sift_up(
    entries: cython.pointer[HeapEntry], hole: cython.Py_ssize_t, entry: HeapEntry
) -> cython.void:
    while hole and _precedes(cython.address(entry), entries + (hole - 1) // 2):
        entries[hole] = entries[(hole - 1) // 2]
        hole = (hole - 1) // 2
    entries[hole] = entry


@cython.cfunc
@cython.exceptval(-1, check=False)
def _traverse_container(
    container: cython.pointer[PyObject], visit: visitproc, argument: cython.p_void
) -> cython.int:
    for index in range(cython.cast(RecordContainer, container).size):
        record: cython.pointer[Record] = cython.cast(RecordContainer, container).get_record(index)
        if record.cell_count == 0:  # All records of a container have the same layout.
            break
        status: cython.int = visit_record(record, visit, argument)
        if status:
            return status
    return 0


replace_traverse(RingBuffer, _traverse_container)
replace_traverse(ShuffleBuffer, _traverse_container)
replace_traverse(PriorityHeap, _traverse_container)
