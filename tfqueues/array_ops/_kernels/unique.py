"""An open-addressing hash table that indexes unique rows in order of first occurrence."""

import secrets

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcmp, memcpy
from cython.cimports.tfqueues._kernels.capi import prefetch
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large
from cython.cimports.tfqueues.array_ops._kernels.runtime import (
    IndexArray,
    allocate_empty,
    allocate_zeros,
    as_index_array,
    multiply_dims,
    set_index,
)

cnp.import_array()

# `entry_number` is the index among the unique rows plus 1, or 0 in a free slot.
HashSlot = cython.struct(digest=uint64_t, entry_number=int64_t)
UniqueRow = cython.struct(first=int64_t, count=int64_t)
HashKeys = cython.struct(rows=cython.p_char, size=cython.Py_ssize_t, nan_mask=cython.p_char)

INT64 = cython.declare(cnp.dtype, np.dtype(np.int64))
# The seed is secret, so that no input can be constructed to cause collisions.
SEED = cython.declare(uint64_t, secrets.randbits(64))
MULTIPLIER = cython.declare(uint64_t, 0x9E3779B97F4A7C15)
PREFETCH_ROWS = cython.declare(cython.Py_ssize_t, 16)
CACHE_BITS = cython.declare(cython.int, 15)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _mix_bits(word: uint64_t) -> uint64_t:
    word *= MULTIPLIER
    return (word ^ (word >> 32)) * MULTIPLIER


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _hash_row(keys: HashKeys, position: cython.Py_ssize_t) -> uint64_t:
    """Hash one row. Rows of up to 8 bytes never collide, so they need no further comparison."""
    row: cython.p_char = keys.rows + position * keys.size
    digest: uint64_t = SEED
    word: uint64_t = 0
    half_word: uint32_t = 0
    if keys.size == 4:
        memcpy(cython.address(half_word), row, 4)
        return _mix_bits(digest ^ half_word)
    for offset in range(0, keys.size - 7, 8):
        memcpy(cython.address(word), row + offset, 8)
        digest = _mix_bits(digest ^ word)
    if keys.size & 7:
        for offset in range(keys.size & ~7, keys.size):
            word = word << 8 | cython.cast(cython.uchar, row[offset])
        digest = _mix_bits(digest ^ word)
    return digest


@cython.final
@cython.cclass
class UniqueRowIndex:
    """A hash index of the unique rows of an array. Array arguments are contiguous and aligned."""

    table: cnp.ndarray
    entries: cnp.ndarray  # Its length is half the number of slots in `table`.
    source: cnp.ndarray
    bits: cython.int
    count: cython.Py_ssize_t

    def __init__(self, rows: cnp.ndarray, nan_mask: object, unique_indices: cnp.ndarray) -> None:
        """Index `rows`, and fill `unique_indices`. Rows in `nan_mask` equal no other row."""
        self.table = self.entries = allocate_empty((0, 2), INT64)
        self.source = rows
        self.bits = 4
        while self.bits < 12 and 1 << self.bits <= 2 * len(rows):
            self.bits += 1
        self._resize_table()
        self._look_up_rows(rows, nan_mask, unique_indices, True)

    def get_first_indices(self) -> object:
        """Return the index of the first occurrence of each unique row."""
        return cython.cast(object, self.entries)[: self.count, 0]

    def get_counts(self) -> object:
        return cython.cast(object, self.entries)[: self.count, 1]

    def find_rows(self, rows: cnp.ndarray, nan_mask: object, unique_indices: cnp.ndarray) -> None:
        """Fill `unique_indices` for other `rows` of the same size, with -1 for an absent row."""
        self._look_up_rows(rows, nan_mask, unique_indices, False)

    @cython.cfunc
    def _look_up_rows(
        self, rows: cnp.ndarray, nan_mask: object, unique_indices: cnp.ndarray, inserts: cython.bint
    ) -> object:
        size: cython.Py_ssize_t = multiply_dims(rows, 1, cnp.PyArray_NDIM(rows))
        size *= cnp.PyArray_ITEMSIZE(rows)
        keys: HashKeys = HashKeys(cnp.PyArray_BYTES(rows), size, cython.NULL)
        if nan_mask is not None:
            keys.nan_mask = cnp.PyArray_BYTES(nan_mask)
        processed_count: cython.Py_ssize_t = self._probe_rows(
            keys, as_index_array(unique_indices), 0, inserts
        )
        while processed_count < cnp.PyArray_SIZE(unique_indices):
            self.bits += 2 if self.bits < 20 else 1
            self._resize_table()
            processed_count = self._probe_rows(
                keys, as_index_array(unique_indices), processed_count, inserts
            )

    @cython.cfunc
    def _resize_table(self) -> object:
        """Rehash into `2**bits` slots. The table is always at most half full."""
        capacity: cython.Py_ssize_t = cython.cast(cython.Py_ssize_t, 1) << self.bits
        entries: cnp.ndarray = allocate_empty((capacity // 2, 2), INT64)
        memcpy(cnp.PyArray_DATA(entries), cnp.PyArray_DATA(self.entries), 16 * self.count)
        table: cnp.ndarray = allocate_zeros((capacity, 2), INT64)
        old_slots = cython.cast(cython.pointer[HashSlot], cnp.PyArray_DATA(self.table))
        new_slots = cython.cast(cython.pointer[HashSlot], cnp.PyArray_DATA(table))
        for index in range(cnp.PyArray_DIM(self.table, 0)):
            if old_slots[index].entry_number:
                slot_index: uint64_t = old_slots[index].digest >> (64 - self.bits)
                while new_slots[slot_index].entry_number:
                    slot_index = (slot_index + 1) & (capacity - 1)
                new_slots[slot_index] = old_slots[index]
        self.table, self.entries = table, entries

    @cython.cfunc
    @cython.exceptval(check=False)
    def _probe_rows(
        self,
        keys: HashKeys,
        unique_indices: IndexArray,
        position: cython.Py_ssize_t,
        inserts: cython.bint,
    ) -> cython.Py_ssize_t:
        """Process rows until none remains or the table is full, and return the next position."""
        slots = cython.cast(cython.pointer[HashSlot], cnp.PyArray_DATA(self.table))
        entries = cython.cast(cython.pointer[UniqueRow], cnp.PyArray_DATA(self.entries))
        source: cython.p_char = cnp.PyArray_BYTES(self.source)
        capacity: cython.Py_ssize_t = cnp.PyArray_DIM(self.entries, 0)
        count: cython.Py_ssize_t = self.count
        shift: cython.int = 64 - self.bits
        prefetch_end: cython.Py_ssize_t = (
            unique_indices.count - PREFETCH_ROWS if self.bits > CACHE_BITS else 0
        )
        thread_state: cython.p_void = release_gil_if_large(64 * (unique_indices.count - position))
        while position < unique_indices.count and not (inserts and count == capacity):
            if position < prefetch_end:
                prefetch(slots + (_hash_row(keys, position + PREFETCH_ROWS) >> shift))
            row: cython.p_char = keys.rows + position * keys.size
            unique_index: int64_t = -1
            if keys.nan_mask == cython.NULL or not keys.nan_mask[position]:
                digest: uint64_t = _hash_row(keys, position)
                slot_index: uint64_t = digest >> shift
                while slots[slot_index].entry_number:
                    if slots[slot_index].digest == digest:
                        unique_index = slots[slot_index].entry_number - 1
                        if keys.size <= 8 or not memcmp(
                            row, source + entries[unique_index].first * keys.size, keys.size
                        ):
                            break
                        unique_index = -1
                    slot_index = (slot_index + 1) & (2 * capacity - 1)
                if inserts and unique_index < 0:
                    slots[slot_index] = HashSlot(digest, count + 1)
            if inserts:
                if unique_index < 0:
                    unique_index = count
                    entries[unique_index] = UniqueRow(position, 0)
                    count += 1
                entries[unique_index].count += 1
            set_index(unique_indices, position, unique_index)
            position += 1
        reacquire_gil(thread_state)
        self.count = count
        return position
