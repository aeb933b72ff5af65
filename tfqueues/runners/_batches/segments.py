"""Recycled shared memory for the large arrays of a batch.

A worker writes a segment, marks it as sent, and names it in a response. The consumer views the
segment in place, and clears the mark when the last view is freed. The worker reuses a segment only
if it is unmarked, and the worker itself has no view of it.
"""

import ctypes
import itertools
import math
import mmap
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from types import SimpleNamespace
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._transport import linux
from tfqueues._transport.shared_memory import ALIGNMENT

# The consumer copies a smaller array, so that keeping it retains no other memory.
MIN_SHARED_BYTES = 32 << 10
# Beyond this count the consumer copies arrays, because Linux allows 65,530 mappings by default.
MAX_VIEWED_SEGMENTS = 16384
# How much longer a free segment is retained than a marked one, in calls of `evict_segments`.
MAX_IDLE_AGE = 64

# The ID of a segment, and a range of bytes in it.
Extent = tuple[int, int, int]


class BatchSegment(linux.SharedMapping):
    """One process's mapping of a segment. The last page holds only the mark.

    Attributes:
        last_used_at: In the worker, the clock of its pool at the latest use, or -1.
        get_view: In the worker, a weak reference to the base of its own arrays over the segment.
        mark: Whether the segment was sent, and the consumer has not released it.
        on_release: If set, the consumer calls it instead of clearing `mark`.
        pin_owner: An object that is freed just before the segment is unmapped.
    """

    on_release: "Callable[[BatchSegment], None] | None" = None

    def __init__(self, descriptor: int, segment_id: int) -> None:
        super().__init__(descriptor)
        self.segment_id = segment_id
        self.last_used_at = -1
        self.get_view: Callable[[], object] = type(None)
        self.capacity = self.size - mmap.PAGESIZE
        self.mark = ctypes.c_bool.from_address(self.address + self.capacity)
        self.interface = {
            "version": 3,
            "shape": (self.capacity,),
            "typestr": "|u1",
            "data": (self.address, False),
        }
        self.pin_owner: object = _PinOwner()

    def __del__(self) -> None:
        self.on_release = None
        self.pin_owner = None
        super().__del__()


class _PinOwner:
    pass


class _SegmentView:
    """The base of arrays over a segment. It keeps the segment mapped."""

    __slots__ = ("__array_interface__", "__weakref__", "segment")

    def __init__(self, segment: BatchSegment) -> None:
        self.segment = segment
        self.__array_interface__ = segment.interface


class ConsumerView(_SegmentView):
    """Releases its segment to the worker when the consumer's last array is freed."""

    __slots__ = ("_fork_count",)
    # A class attribute, because `__del__` may run after the module's globals are gone.
    counts = SimpleNamespace(forks=0, live_views=0)

    def __init__(self, segment: BatchSegment) -> None:
        self._fork_count = self.counts.forks
        self.counts.live_views += 1
        self.segment = segment
        self.__array_interface__ = segment.interface

    def get_pages(self) -> tuple[object, int, int]:
        """Return what `MemoryBlock.get_pages` does, so that the segment can be pinned."""
        return self.segment.pin_owner, self.segment.address, self.segment.capacity

    def __del__(self) -> None:
        self.counts.live_views -= 1
        # After a fork, the other process may still have a view, so the segment is never reused.
        if self._fork_count == self.counts.forks:
            if (segment := self.segment).on_release is None:
                segment.mark.value = False
            else:
                segment.on_release(segment)


def _count_fork() -> None:
    ConsumerView.counts.forks += 1


os.register_at_fork(before=_count_fork, after_in_parent=_count_fork, after_in_child=_count_fork)


def view_extents(extents: list[Extent], segments: Mapping[int, BatchSegment]) -> list[Array]:
    """Return the bytes of each extent. Freeing every array over a segment releases it."""
    views: dict[int, Array] = {}
    arrays = []
    for segment_id, start, end in extents:
        if (view := views.get(segment_id)) is None:
            view = views[segment_id] = np.asarray(ConsumerView(segments[segment_id]))
        arrays.append(view[start:end])
    if ConsumerView.counts.live_views > MAX_VIEWED_SEGMENTS:
        return [array.copy() for array in arrays]
    return arrays


class SegmentPool:
    """The segments of a worker process.

    Capacities are powers of two, since pages that are never written cost nothing.

    Args:
        share_segment: Sends the ID and the file descriptor of a new segment to the consumer.
        free_segments: Free segments that were inherited from the consumer. Their IDs start at 0.
    """

    def __init__(
        self, share_segment: Callable[[int, int], None], free_segments: list[BatchSegment]
    ) -> None:
        self.thread_id = get_ident()  # Only this thread may use the pool.
        self._share_segment = share_segment
        self._segment_ids = itertools.count(len(free_segments))
        # The least recently used segment of each capacity is last.
        self._segments_by_capacity: dict[int, list[BatchSegment]] = {}
        self._batch_segments: list[BatchSegment] = []
        self._clock = 0
        while free_segments:
            segment = free_segments.pop()
            self._segments_by_capacity.setdefault(segment.capacity, []).append(segment)

    def allocate(self, nbytes: int) -> Array:
        """Return at least `nbytes` bytes, which `export_buffers` will send without a copy."""
        segment = self._acquire_segment(nbytes)
        view = _SegmentView(segment)
        segment.get_view = weakref.ref(view)
        if segment not in self._batch_segments:
            self._batch_segments.append(segment)
        return np.asarray(view)

    def export_buffers(self, buffers: list[memoryview]) -> list[Extent]:
        """Return the extent of each buffer of a batch, and mark those segments as sent.

        This empties `buffers`, which must be the caller's last references to the batch.
        """
        batch_segments, self._batch_segments = self._batch_segments, []
        sources = [_locate_buffer(buffer, batch_segments) for buffer in buffers]
        buffers.clear()
        extents: list[Extent] = []
        copies: list[tuple[int, Array]] = []
        for index, source in enumerate(sources):
            if isinstance(source, tuple):
                segment, start, end = source
                if segment.get_view() is None:
                    segment.mark.value = True
                    extents.append((segment.segment_id, start, end))
                    continue
                # The task keeps a view, through which it could still write to the batch.
                source = np.asarray(_SegmentView(segment))[start:end]
            copies.append((index, source))
            extents.append((0, 0, 0))
        if copies:
            copied_extents = self.write_arrays([source for _, source in copies])
            for (index, _), extent in zip(copies, copied_extents, strict=True):
                extents[index] = extent
        return extents

    def write_arrays(self, arrays: Sequence[Array]) -> list[Extent]:
        """Copy arrays of bytes into one segment, mark it as sent, and return their extents."""
        sizes = (len(array) + -len(array) % ALIGNMENT for array in arrays)
        *starts, nbytes = itertools.accumulate(sizes, initial=0)
        segment = self._acquire_segment(nbytes)
        segment.mark.value = True
        memory = np.asarray(_SegmentView(segment))
        extents = []
        for start, array in zip(starts, arrays, strict=True):
            memory[start : start + len(array)] = array
            extents.append((segment.segment_id, start, start + len(array)))
        return extents

    def evict_segments(self, max_age: int) -> list[int]:
        """Remove the segments that are not needed, and return their IDs.

        A segment that is still marked after `max_age` calls holds a batch that the consumer keeps.
        """
        self._clock += 1
        evicted_ids = []
        for segments in self._segments_by_capacity.values():
            for index in range(len(segments) - 1, -1, -1):
                if (age := self._clock - segments[index].last_used_at) <= max_age:
                    break
                if segments[index].mark or age > max_age + MAX_IDLE_AGE:
                    evicted_ids.append(segments.pop(index).segment_id)
        return evicted_ids

    def _acquire_segment(self, nbytes: int) -> BatchSegment:
        capacity = 1 << (max(nbytes, MIN_SHARED_BYTES) - 1).bit_length()
        segments = self._segments_by_capacity.setdefault(capacity, [])
        for segment in segments:
            if not segment.mark and segment.get_view() is None:
                segments.remove(segment)
                break
        else:
            with linux.create_anonymous_file(capacity + mmap.PAGESIZE) as file:
                segment = BatchSegment(file.fileno(), next(self._segment_ids))
                self._share_segment(segment.segment_id, file.fileno())
        if segment.last_used_at < 0:
            segment.populate_pages(nbytes)
        segment.last_used_at = self._clock
        segments.insert(0, segment)
        return segment


def _locate_buffer(
    buffer: memoryview, segments: list[BatchSegment]
) -> tuple[BatchSegment, int, int] | Array:
    """Return the segment and the range that hold `buffer`, or else `buffer` as an array."""
    array = np.frombuffer(buffer, np.uint8)
    address = array.ctypes.data if segments else 0
    for segment in segments:
        start = address - segment.address
        if 0 <= start < segment.capacity and not start % ALIGNMENT:
            return segment, start, start + len(array)
    return array


_worker_pool: SegmentPool | None = None


def set_worker_pool(pool: SegmentPool | None = None) -> None:
    """Make `allocate_array` use `pool` in this process."""
    global _worker_pool
    _worker_pool = pool


os.register_at_fork(after_in_child=set_worker_pool)


def allocate_shared_bytes(nbytes: int) -> Array | None:
    """Return `nbytes` bytes of a segment, or None if they are few or this thread has no pool."""
    if _worker_pool is None or nbytes < MIN_SHARED_BYTES or _worker_pool.thread_id != get_ident():
        return None
    return _worker_pool.allocate(nbytes)[:nbytes]


def allocate_array(shape: Sequence[int], dtype: Any) -> Array:
    """Return an uninitialized array, which a batch worker can send without a copy."""
    dtype = np.dtype(dtype)
    memory = None if dtype.hasobject else allocate_shared_bytes(math.prod(shape) * dtype.itemsize)
    return np.empty(shape, dtype) if memory is None else np.ndarray(shape, dtype, memory)
