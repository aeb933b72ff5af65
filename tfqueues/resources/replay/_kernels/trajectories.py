"""`TrajectoryIndex`, which links each step to the next of its episode, and owns the frames.

The trailer of a row has the distance to the key of its successor, or 0, and then the newest frame
in each pool. A successor is newer, so it is evicted later, and a link never dangles.

Frames are copied outside the lock, by readers. A freed frame is reused only after the readers that
started before it was freed have finished, which two alternating generations of readers track.
"""

from __future__ import annotations

import warnings

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.mem import PyMem_Free, PyMem_Malloc
from cython.cimports.libc.stdint import INT32_MAX, int32_t, int64_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.containers import RingBuffer
from cython.cimports.tfqueues._kernels.storage.layout import Layout
from cython.cimports.tfqueues._kernels.storage.structs import Record
from cython.cimports.tfqueues.resources.replay._kernels.containers import PackedRing
from cython.cimports.tfqueues.resources.replay._kernels.frames import FramePool
from cython.cimports.tfqueues.resources.replay._kernels.trajectories import ActorEntry

cnp.import_array()

# Fewer mismatches may all be restarts of environments.
MIN_MISMATCH_COUNT = cython.declare(int64_t, 16)


@cython.cfunc
@cython.exceptval(check=False)
def read_number(column: Column, data: cython.p_char) -> cython.double:
    """Return the float at the unaligned address `data`, or whether an integer there is nonzero."""
    float32_value: cython.float = 0
    float64_value: cython.double = 0
    if column.type_number == cnp.NPY_FLOAT:
        memcpy(cython.address(float32_value), data, 4)
        return float32_value
    if column.type_number == cnp.NPY_DOUBLE:
        memcpy(cython.address(float64_value), data, 8)
        return float64_value
    bits: cython.char = 0
    for index in range(column.itemsize):
        bits |= data[index]
    return bits != 0


@cython.cfunc
@cython.exceptval(check=False)
def _is_flag_set(column: Column | None, record: cython.pointer[Record]) -> cython.bint:
    data = cython.cast(cython.p_char, record)
    return column is not None and read_number(column, data + column.offset) != 0


@cython.cfunc
@cython.exceptval(check=False)
def _has_stored_step(entry: ActorEntry, first_key: int64_t) -> cython.bint:
    return entry.is_used and max(entry.key, ~entry.key) >= first_key


@cython.final
@cython.cclass
class TrajectoryIndex:
    """A ring and its episodes. Unless a method says otherwise, callers hold the lock."""

    def __init__(
        self, spec: object, element_layout: Layout, record_layout: Layout, capacity: int
    ) -> None:
        self.spec, self.element_layout, self.record_layout = spec, element_layout, record_layout
        columns = dict(enumerate(record_layout.columns))
        self.actor, self.reward = columns.get(spec.actor), columns.get(spec.reward)
        self.terminated, self.truncated = columns.get(spec.terminated), columns.get(spec.truncated)
        max_distance: object = 1 if self.actor is None else capacity
        self.link_bytes = (max_distance.bit_length() + 7) // 8
        pools, stack_indices, omitted_indices = [], [], []
        for group in spec.frame_groups:
            pools.append(FramePool(group, element_layout, record_layout, capacity))
            stack_indices.append(np.arange(group.stack_size, dtype=np.int32))
            omitted_indices += group.component_indices
        self.pools, self.stack_indices = tuple(pools), tuple(stack_indices)
        trailer_bytes = self.link_bytes + len(pools) * cython.sizeof(int32_t)
        self.ring = PackedRing(record_layout, capacity, omitted_indices, trailer_bytes)
        self.terminated_offset = self.ring.fields[spec.terminated or 0].row_offset
        self.reward_offset = self.ring.fields[spec.reward or 0].row_offset
        last_step_indices = {spec.terminated, spec.truncated}.union(spec.next_indices)
        self.last_step_flags = bytes(map(last_step_indices.__contains__, columns))
        for index in range(len(pools)):
            cython.cast(FramePool, pools[index]).row_offset = (
                self.ring.trailer_offset + self.link_bytes + index * cython.sizeof(int32_t)
            )

    def __dealloc__(self) -> None:
        PyMem_Free(self.entries)

    @cython.cfunc
    def extract_frames(self, values: list, row_count: cython.Py_ssize_t) -> list:
        """Replace the observations in `values` with frame indices, and return their frames.

        `values` has the components of one element if `row_count` is -1, and otherwise validated
        rows. Called outside the lock.
        """
        sources: list = [None] * len(values)
        for pool_index in range(len(self.pools)):
            pool: FramePool = self.pools[pool_index]
            indices = self.stack_indices[pool_index]
            if row_count * pool.shape.size > INT32_MAX:
                raise MemoryError
            if row_count >= 0:
                indices = np.arange(row_count * pool.shape.size, dtype=np.int32)
                indices = indices.reshape(row_count, pool.shape.size)
            for side in range(pool.side_count):
                index: cython.Py_ssize_t = pool.component_indices[side]
                stacks = values[index]
                if row_count < 0:
                    stacks = cython.cast(Column, self.element_layout.columns[index]).as_array(
                        stacks
                    )
                sources[index], values[index] = pool.split_stacks(stacks), indices
        return sources

    @cython.cfunc
    @cython.exceptval(check=False)
    def read_actor(self, record: cython.pointer[Record]) -> uint64_t:
        actor: uint64_t = 0
        if self.actor is not None:
            data: cython.p_char = cython.cast(cython.p_char, record) + self.actor.offset
            memcpy(cython.address(actor), data, self.actor.itemsize)
        return actor

    @cython.cfunc
    @cython.exceptval(check=False)
    def find_entry(self, actor: uint64_t) -> cython.pointer[ActorEntry]:
        """Return the entry of `actor`, or the unused entry where it belongs."""
        multiplier = cython.cast(uint64_t, 0x9E3779B97F4A7C15)
        index: uint64_t = ((actor ^ (actor >> 32)) * multiplier) >> 32
        while True:
            entry: cython.pointer[ActorEntry] = self.entries + (index & (self.entry_capacity - 1))
            if not entry.is_used or entry.actor == actor:
                return entry
            index += 1

    @cython.cfunc
    @cython.exceptval(-1)
    def replace_newest_key(self, record: cython.pointer[Record], key: int64_t) -> int64_t:
        """Make `key` the newest step of the actor of `record`, and return its entry's old key."""
        first_key: int64_t = self.ring.first_key
        if 2 * self.entry_count >= self.entry_capacity:
            # Rehashing drops the actors that have no stored step, which bounds the table's size.
            old_entries, old_capacity = self.entries, self.entry_capacity
            live_count: cython.Py_ssize_t = 0
            for index in range(old_capacity):
                live_count += _has_stored_step(old_entries[index], first_key)
            capacity: cython.Py_ssize_t = 8
            while capacity < 4 * live_count:
                capacity *= 2
            memory: cython.p_void = PyMem_Malloc(capacity * cython.sizeof(ActorEntry))
            if memory == cython.NULL:
                raise MemoryError
            memset(memory, 0, capacity * cython.sizeof(ActorEntry))
            self.entries = cython.cast(cython.pointer[ActorEntry], memory)
            self.entry_capacity, self.entry_count = capacity, live_count
            for index in range(old_capacity):
                if _has_stored_step(old_entries[index], first_key):
                    self.find_entry(old_entries[index].actor)[0] = old_entries[index]
            PyMem_Free(old_entries)
        if _is_flag_set(self.terminated, record) or _is_flag_set(self.truncated, record):
            key = ~key
        actor: uint64_t = self.read_actor(record)
        entry: cython.pointer[ActorEntry] = self.find_entry(actor)
        old_key: int64_t = entry.key if entry.is_used else -1
        self.entry_count += not entry.is_used
        entry[0] = ActorEntry(actor, key, True)
        return old_key

    @cython.cfunc
    @cython.exceptval(check=False)
    def read_link(self, row: cython.p_char) -> cython.Py_ssize_t:
        """Return the distance from the key of `row` to that of its successor, or 0."""
        data = cython.cast(cython.p_uchar, row + self.ring.trailer_offset)
        distance: cython.Py_ssize_t = 0
        for index in range(self.link_bytes - 1, -1, -1):
            distance = distance << 8 | data[index]
        return distance

    @cython.cfunc
    @cython.exceptval(check=False)
    def write_link(self, row: cython.p_char, distance: cython.Py_ssize_t) -> cython.void:
        for index in range(self.link_bytes):
            row[self.ring.trailer_offset + index] = cython.cast(cython.char, distance >> 8 * index)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def prepare_records(
        self,
        records: cython.pointer[cython.pointer[Record]],
        count: cython.Py_ssize_t,
        sources: list,
    ) -> cython.int:
        """Find the episodes of `records`, which the caller must then `push` in order.

        If this raises, nothing has changed.
        """
        end_key: int64_t = self.ring.first_key + self.ring.size
        row: cython.Py_ssize_t = 0
        is_prepared: cython.bint = False
        try:
            while row < count:
                records[row].serial = self.replace_newest_key(records[row], end_key + row)
                row += 1
            self.plan_frames(records, count, sources)
            is_prepared = True
        finally:
            for index in range(-1 if is_prepared else row - 1, -1, -1):
                self.find_entry(self.read_actor(records[index])).key = records[index].serial
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def plan_frames(
        self,
        records: cython.pointer[cython.pointer[Record]],
        count: cython.Py_ssize_t,
        sources: list,
    ) -> cython.int:
        """Allocate the frames that `records` do not share, so that `push` cannot fail.

        The `serial` of a record is the key of the step that it may continue, or negative. This sets
        `is_filling` to whether it does.
        """
        ring: PackedRing = self.ring
        end_key: int64_t = ring.first_key + ring.size
        discontinuity_count: int64_t = 0
        mismatch_count: int64_t = 0
        pool: FramePool
        for pool in self.pools:
            pool.pending_count = 0
        for row in range(count):
            record: cython.pointer[Record] = records[row]
            key: int64_t = record.serial
            record.is_filling = key >= max(ring.first_key, end_key + row - ring.capacity)
            is_match: cython.bint = True
            if record.is_filling:
                previous = records[key - end_key] if key >= end_key else cython.NULL
                previous_row: cython.p_char = cython.NULL if key >= end_key else ring.get_row(key)
                for pool in self.pools:
                    is_match &= pool.is_continuation(sources, record, previous, previous_row)
                record.is_filling = is_match
                discontinuity_count += not is_match
            for pool in self.pools:
                is_match &= pool.mark_shared_frames(sources, record, record.is_filling)
            mismatch_count += not is_match
        for pool in self.pools:
            pool.reserve_pending_frames()
        self.discontinuity_count += discontinuity_count
        self.mismatch_count += mismatch_count
        self.step_count += count
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def push(self, record: cython.pointer[Record], sources: list) -> cython.void:
        """Push `record` to the ring after `plan_frames`, and store its link and frames."""
        ring: PackedRing = self.ring
        previous_row: cython.p_char = cython.NULL
        if record.is_filling:
            previous_row = ring.get_row(record.serial)
            self.write_link(previous_row, ring.first_key + ring.size - record.serial)
            record.is_filling = False
        pool: FramePool
        if ring.size == ring.capacity:
            oldest_row: cython.p_char = ring.get_row(ring.first_key)
            for pool in self.pools:
                pool.release_frames(oldest_row, self.read_link(oldest_row) != 0)
            self.reclaim_frames()
        row: cython.p_char = ring.push(record)  # This keeps the trailer of an evicted row.
        self.write_link(row, 0)
        for pool in self.pools:
            pool.store_frames(sources, record, row, previous_row)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def warn_about_mismatches(self, display_name: str) -> cython.int:
        """Warn once if most steps contradict the declared roles. Called outside the lock."""
        if self.has_warned or self.mismatch_count < max(self.step_count // 2, MIN_MISMATCH_COUNT):
            return 0
        self.has_warned = True
        warnings.warn(
            f"{display_name}: the observations of {self.mismatch_count} of {self.step_count} steps "
            "do not continue their episode, so they are stored in full, and n-step transitions and "
            "sequences may end early. Check that each environment has its own actor=, that next_of "
            "maps the next observation to the observation, and that frame_axes has the axis of a "
            "stack whose oldest frame is first.",
            RuntimeWarning,
            stacklevel=1,
        )
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def add_reader(self) -> cython.int:
        """Keep the current frames intact until `remove_reader` is called with the result."""
        self.reader_counts[self.generation] += 1
        return self.generation

    @cython.cfunc
    @cython.exceptval(check=False)
    def remove_reader(self, generation: cython.int) -> cython.void:
        self.reader_counts[generation] -= 1

    @cython.cfunc
    @cython.exceptval(check=False)
    def reclaim_frames(self) -> cython.void:
        """Make the free frames reusable that no reader can be copying."""
        pool: FramePool
        for _ in range(2):
            if self.reader_counts[1 - self.generation]:
                return
            self.generation = 1 - self.generation
            for pool in self.pools:
                pool.reusable_count += pool.draining_count
                pool.draining_count = pool.free_count - pool.reusable_count

    @cython.cfunc
    @cython.exceptval(check=False)
    def count_frame_bytes(self) -> cython.Py_ssize_t:
        nbytes: cython.Py_ssize_t = 0
        pool: FramePool
        for pool in self.pools:
            nbytes += (pool.end_index - pool.free_count) * pool.frames.row_bytes
        return nbytes

    @cython.cfunc
    @cython.exceptval(check=False)
    def complete_clones(self, clones: RingBuffer) -> cython.void:
        """Give the clone of each row its frame indices, and its successor's key as `serial`."""
        pool: FramePool
        for index in range(clones.size):
            key: int64_t = self.ring.first_key + index
            row: cython.p_char = self.ring.get_row(key)
            distance: cython.Py_ssize_t = self.read_link(row)
            clones.slots[index].serial = key + distance if distance else -1
            for pool in self.pools:
                for side in range(pool.side_count):
                    pool.find_frames(row, side, pool.get_indices(clones.slots[index], side))

    @cython.cfunc
    def save(self, clones: RingBuffer) -> dict:
        """Return the links and frames of complete `clones`. A reader calls it outside the lock."""
        successors: cnp.ndarray = np.empty(clones.size, np.int64)
        keys = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(successors))
        for index in range(clones.size):
            keys[index] = clones.slots[index].serial
        frames: list = []
        pool: FramePool
        for pool in self.pools:
            frames.append(pool.save(clones.slots, clones.size, self.record_layout.lock))
        return {"successors": successors, "frames": frames}

    @cython.cfunc
    def load(self, records: RingBuffer, first_key: int64_t, state: object) -> TrajectoryIndex:
        """Validate the result of `save`, and move `records` to a new index. Needs no lock."""
        loaded: TrajectoryIndex = TrajectoryIndex(
            self.spec, self.element_layout, self.record_layout, self.ring.capacity
        )
        count: cython.Py_ssize_t = records.size
        successors: list = state["successors"].tolist()
        if len(successors) != count:
            raise ValueError("the saved links do not match the elements")
        for index in range(count):
            records.slots[index].serial = -1
        for index in range(count):
            if successors[index] == -1:
                continue
            successor: int64_t = successors[index] - first_key
            end: int64_t = min(index + 2, count) if self.actor is None else count
            if not index < successor < end or records.slots[successor].serial != -1:
                raise ValueError("a saved link is out of range or repeated")
            records.slots[successor].serial = first_key + index
        sources: list = [None] * len(self.record_layout.columns)
        pool: FramePool
        for pool, saved_frames in zip(loaded.pools, state["frames"], strict=True):
            frames = pool.validate_saved_frames(records.slots, count, saved_frames)
            for side in range(pool.side_count):
                sources[pool.component_indices[side]] = frames
        loaded.ring.first_key = first_key
        loaded.ring.reserve_capacity(count)
        loaded.plan_frames(records.slots, count, sources)
        for index in range(count):
            # A restarted environment is detected only by its frames, so without frames, the
            # episodes that were in progress end here.
            if self.pools:
                loaded.replace_newest_key(records.slots[index], first_key + index)
            loaded.push(records.slots[index], sources)
        return loaded
