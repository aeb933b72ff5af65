"""`FramePool`, which stores each frame of an observation once, however many stacks contain it.

The frames of an episode form a list, in which each links to the previous one. The first links to
itself, since the first stack of an episode usually repeats it. A stored step has only the index of
its newest frame. That index is inverted if the next observation is not the observation shifted by
one frame, and so follows it in full. Frames are shared only if their bytes are equal.

A record that is being added or saved has the index of each of its frames in a separate array: the
result of `split_stacks`, or the frames of a state.
"""

import math

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.list import PyList_GET_ITEM
from cython.cimports.libc.stdint import INT32_MAX, int32_t
from cython.cimports.libc.string import memcmp, memcpy
from cython.cimports.tfqueues._kernels.capi import get_array_data, prefetch
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.layout import Layout
from cython.cimports.tfqueues._kernels.storage.memory import new_array
from cython.cimports.tfqueues._kernels.storage.structs import Record
from cython.cimports.tfqueues.resources.replay._kernels.containers import RowArray, get_array_row
from cython.cimports.tfqueues.resources.replay._kernels.frame_copies import (
    FrameCopy,
    FrameCopyList,
    StackShape,
    make_copy_list,
    split_stack,
)

cnp.import_array()

UINT8 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_UINT8))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _clear_mark(index: int32_t) -> int32_t:
    return ~index if index < 0 else index


@cython.final
@cython.cclass
class FramePool:
    """The frames of one `FrameGroup`. Unless a method says otherwise, callers hold the lock."""

    def __init__(
        self, group: object, element_layout: Layout, record_layout: Layout, capacity: int
    ) -> None:
        self.column = element_layout.columns[group.index]
        for index in group.component_indices:
            self.component_indices[self.side_count] = index
            self.offsets[self.side_count] = cython.cast(Column, record_layout.columns[index]).offset
            self.side_count += 1
        self.shape.size = group.stack_size
        frame_bytes: cython.Py_ssize_t = self.column.min_bytes // self.shape.size
        self.shape.outer_count = math.prod(self.column.component.shape[: group.axis or 0])
        self.shape.run_bytes = frame_bytes // self.shape.outer_count
        self.frames = RowArray(frame_bytes, capacity)
        self.links = RowArray(cython.sizeof(int32_t), capacity)

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_indices(
        self, record: cython.pointer[Record], side: cython.int
    ) -> cython.pointer[int32_t]:
        address: cython.p_char = cython.cast(cython.p_char, record) + self.offsets[side]
        return cython.cast(cython.pointer[int32_t], address)

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_source(
        self,
        sources: list,
        record: cython.pointer[Record],
        side: cython.int,
        position: cython.Py_ssize_t,
    ) -> cython.p_char:
        """Return a frame of `record`. `sources` has the array of frames of each component."""
        data: cython.p_char = get_array_data(PyList_GET_ITEM(sources, self.component_indices[side]))
        return data + _clear_mark(self.get_indices(record, side)[position]) * self.frames.row_bytes

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_link(self, index: int32_t) -> cython.pointer[int32_t]:
        return cython.cast(cython.pointer[int32_t], get_array_row(self.links, index))

    @cython.cfunc
    @cython.exceptval(check=False)
    def read_newest(self, row: cython.p_char) -> int32_t:
        index: int32_t = 0
        memcpy(cython.address(index), row + self.row_offset, cython.sizeof(int32_t))
        return index

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_same_frame(self, frame: cython.p_char, other_frame: cython.p_char) -> cython.bint:
        return frame == other_frame or not memcmp(frame, other_frame, self.frames.row_bytes)

    @cython.cfunc
    @cython.exceptval(check=False)
    def find_frames(
        self, row: cython.p_char, side: cython.int, indices: cython.pointer[int32_t]
    ) -> cython.void:
        """Set `indices` to the stack of one side of the stored step `row`."""
        newest: int32_t = self.read_newest(row)
        index: int32_t = _clear_mark(newest)
        if side + 1 < self.side_count:
            for _ in range(self.shape.size if newest < 0 else 1):
                index = self.get_link(index)[0]
        for position in range(self.shape.size - 1, -1, -1):
            indices[position] = index
            index = self.get_link(index)[0]

    @cython.cfunc
    def split_stacks(self, stacks: cnp.ndarray) -> cnp.ndarray:
        """Return the bytes of validated observations, frame after frame. Needs no lock."""
        if not cnp.PyArray_IS_C_CONTIGUOUS(stacks):
            stacks = cnp.PyArray_NewCopy(stacks, cnp.NPY_CORDER)
        if self.shape.outer_count == 1:
            return stacks
        nbytes: cnp.npy_intp = cnp.PyArray_NBYTES(stacks)
        result: cnp.ndarray = new_array(UINT8, 1, cython.address(nbytes))
        for row in range(nbytes // self.column.min_bytes):
            start: cython.Py_ssize_t = row * self.column.min_bytes
            split_stack(
                cnp.PyArray_BYTES(result) + start, cnp.PyArray_BYTES(stacks) + start, self.shape
            )
        return result

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_continuation(
        self,
        sources: list,
        record: cython.pointer[Record],
        previous: cython.pointer[Record],
        previous_row: cython.p_char,
    ) -> cython.bint:
        """Return whether `record` continues `previous`, or `previous_row` if that is NULL."""
        side: cython.int = self.side_count - 1
        shift: cython.int = self.side_count == 1
        indices = cython.declare(int32_t[256])
        if previous == cython.NULL:
            self.find_frames(previous_row, side, indices)
        for position in range(shift, self.shape.size):
            expected: cython.p_char = (
                get_array_row(self.frames, indices[position])
                if previous == cython.NULL
                else self.get_source(sources, previous, side, position)
            )
            if not self.is_same_frame(
                self.get_source(sources, record, 0, position - shift), expected
            ):
                return False
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def mark_shared_frames(
        self, sources: list, record: cython.pointer[Record], is_continued: cython.bint
    ) -> cython.bint:
        """Invert the indices of the frames that need no copy, and count the others as pending.

        Return False if the next observation is not the observation shifted by one frame.
        """
        size: cython.Py_ssize_t = self.shape.size
        start: cython.Py_ssize_t = 0
        end: cython.Py_ssize_t = size - (self.side_count == 1)
        if not is_continued:
            first_frame: cython.p_char = self.get_source(sources, record, 0, 0)
            start = end = 1
            while end < size and self.is_same_frame(
                self.get_source(sources, record, 0, end), first_frame
            ):
                end += 1
        for position in range(start, end):
            self.get_indices(record, 0)[position] ^= -1
        self.pending_count += self.side_count * size - (end - start)
        if self.side_count == 1:
            return True
        for position in range(size - 1):
            if not self.is_same_frame(
                self.get_source(sources, record, 1, position),
                self.get_source(sources, record, 0, position + 1),
            ):
                return False
        for position in range(size - 1):
            self.get_indices(record, 1)[position] ^= -1
        self.pending_count -= size - 1
        return True

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def reserve_pending_frames(self) -> cython.int:
        count: cython.Py_ssize_t = self.end_index + self.pending_count - self.reusable_count
        if count > INT32_MAX:
            raise MemoryError
        self.frames.reserve_rows(count)
        return self.links.reserve_rows(count)

    @cython.cfunc
    @cython.exceptval(check=False)
    def store_frames(
        self,
        sources: list,
        record: cython.pointer[Record],
        row: cython.p_char,
        previous_row: cython.p_char,
    ) -> cython.void:
        """Copy the unmarked frames of `record` for `row`, after those of `previous_row` if any."""
        newest: int32_t = -1
        if previous_row != cython.NULL:
            newest = _clear_mark(self.read_newest(previous_row))
        for side in range(self.side_count):
            for position in range(self.shape.size):
                if self.get_indices(record, side)[position] < 0:
                    continue
                index: int32_t = self.first_free_index
                if self.reusable_count:
                    self.first_free_index = self.get_link(index)[0]
                    self.reusable_count -= 1
                    self.free_count -= 1
                else:
                    index = cython.cast(int32_t, self.end_index)
                    self.end_index += 1
                source: cython.p_char = self.get_source(sources, record, side, position)
                memcpy(get_array_row(self.frames, index), source, self.frames.row_bytes)
                self.get_link(index)[0] = index if newest < 0 else newest
                newest = index
        if self.side_count == 2 and self.get_indices(record, 1)[0] >= 0:
            newest = ~newest
        memcpy(row + self.row_offset, cython.address(newest), cython.sizeof(int32_t))

    @cython.cfunc
    @cython.exceptval(check=False)
    def release_frames(self, row: cython.p_char, has_successor: cython.bint) -> cython.void:
        """Free the frames of the oldest step, `row`, that its successor does not have."""
        newest: int32_t = self.read_newest(row)
        count: cython.Py_ssize_t = self.shape.size
        kept_count: cython.Py_ssize_t = (count - (self.side_count == 1)) if has_successor else 0
        if self.side_count == 2:
            count += count if newest < 0 else 1
        index: int32_t = _clear_mark(newest)
        for depth in range(count):
            previous_index: int32_t = self.get_link(index)[0]
            if depth >= kept_count:
                if self.free_count:
                    self.get_link(self.last_free_index)[0] = index
                else:
                    self.first_free_index = index
                self.last_free_index = index
                self.free_count += 1
            if previous_index == index:
                break
            index = previous_index

    @cython.cfunc
    @cython.exceptval(check=False)
    def list_copies(
        self,
        copy_list: FrameCopyList,
        rows: cython.pp_char,
        next_rows: cython.pp_char,
        count: cython.Py_ssize_t,
        leaves: list,
    ) -> cython.void:
        """List the copies of the stacks of `rows`, and of the next stacks of `next_rows`."""
        size: cython.Py_ssize_t = self.shape.size
        indices = cython.declare(int32_t[256])
        for index in range(count):
            prefetch(self.get_link(_clear_mark(self.read_newest(rows[index]))))
        for index in range(count):
            first_copy: cython.pointer[FrameCopy] = copy_list.copies + copy_list.count
            for side in range(self.side_count):
                self.find_frames(next_rows[index] if side else rows[index], side, indices)
                target = get_array_data(PyList_GET_ITEM(leaves, self.component_indices[side]))
                target += index * self.column.min_bytes
                # The position in the first stack from which to search for a frame of the second.
                candidate: cython.Py_ssize_t = 0 if side and self.shape.outer_count == 1 else size
                for position in range(size):
                    frame: cython.p_char = get_array_row(self.frames, indices[position])
                    while candidate < size and first_copy[candidate].source != frame:
                        candidate += 1
                    if candidate < size:
                        first_copy[candidate].second_target = target
                        candidate += 1
                    else:
                        copy_list.append(frame, target)
                    target += self.shape.run_bytes

    @cython.cfunc
    def save(
        self, clones: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t, lock: object
    ) -> cnp.ndarray:
        """Return the frames of `clones`, and make their indices refer to the rows of the result.

        Called by a reader of the frames, outside the lock.
        """
        frame_bytes: cython.Py_ssize_t = self.frames.row_bytes
        row_array: cnp.ndarray = np.full(self.end_index, -1, np.int32)
        rows = cython.cast(cython.pointer[int32_t], cnp.PyArray_DATA(row_array))
        copy_list: FrameCopyList = make_copy_list(StackShape(1, 1, frame_bytes), len(row_array))
        with cython.critical_section(lock):
            for record_index in range(count):
                for side in range(self.side_count):
                    indices = self.get_indices(clones[record_index], side)
                    for position in range(self.shape.size):
                        if rows[indices[position]] < 0:
                            rows[indices[position]] = copy_list.count
                            copy_list.append(
                                get_array_row(self.frames, indices[position]), cython.NULL
                            )
                        indices[position] = rows[indices[position]]
        frames: cnp.ndarray = np.empty((copy_list.count, frame_bytes), UINT8)
        for row in range(copy_list.count):
            copy_list.copies[row].target = cnp.PyArray_BYTES(frames) + row * frame_bytes
        copy_list.run()
        return frames

    @cython.cfunc
    def validate_saved_frames(
        self,
        records: cython.pointer[cython.pointer[Record]],
        count: cython.Py_ssize_t,
        saved_frames: object,
    ) -> cnp.ndarray:
        """Return the result of `save` as the source of the loaded `records`. Needs no lock."""
        frames: cnp.ndarray = np.ascontiguousarray(saved_frames)[...]
        if frames.dtype != UINT8 or np.shape(frames)[1:] != (self.frames.row_bytes,):
            raise ValueError("the saved frames have the wrong dtype or size")
        for record_index in range(count):
            for side in range(self.side_count):
                indices = self.get_indices(records[record_index], side)
                for position in range(self.shape.size):
                    if not 0 <= indices[position] < cnp.PyArray_DIM(frames, 0):
                        raise ValueError("a saved frame index is out of range")
        return frames
