"""Shared memory segments, and the layout of a message in them."""

import mmap
import pickle
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._transport import linux
from tfqueues._transport.pickling import Pickled

ALIGNMENT = 64
MIN_SEGMENT_BYTES = 256 << 10


class SharedSegment:
    """Shared memory that this process writes, and that other processes map by `descriptor`."""

    def __init__(self, nbytes: int) -> None:
        # Pages that are never written cost nothing, so allocate extra for larger messages.
        size = max(MIN_SEGMENT_BYTES, nbytes + nbytes // 2)
        self._file = linux.create_anonymous_file(size)
        self.descriptor = self._file.fileno()
        self.bytes = map_segment(self.descriptor)
        self.address = _get_address(self.bytes)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


def map_segment(descriptor: int, private: bool = False) -> Array:
    access = mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE
    return np.frombuffer(mmap.mmap(descriptor, 0, access=access), np.uint8)


class Extent(NamedTuple):
    """A byte range in the segment of `slot`."""

    slot: int
    start: int
    end: int


def write_message(
    pickled: Pickled,
    resident_segments: Mapping[int, SharedSegment],
    slot: int,
    allocate: Callable[[int], Array],
) -> Extent:
    """Copy a message into `allocate(nbytes)`, which is the segment of `slot`.

    Arrays that are already in one of `resident_segments` are not copied. Returns the extent of the
    message's header, which holds the pickle and the extents of the arrays.
    """
    data, buffers = pickled
    extents: list[tuple[int, int, int]] = []
    copies: list[tuple[int, Array]] = []
    end = 0
    for buffer in buffers:
        source = np.frombuffer(buffer, np.uint8)
        extent = _find_extent(source, resident_segments) if resident_segments else None
        if extent is None:
            copies.append((end, source))
            extent = slot, end, end + len(source)
            end += len(source) + -len(source) % ALIGNMENT
        extents.append(extent)
    header = pickle.dumps((data, extents), 5)
    memory = allocate(end + len(header))
    for start, source in copies:
        memory[start : start + len(source)] = source
    memory.data[end : end + len(header)] = header
    return Extent(slot, end, end + len(header))


def _find_extent(
    array: Array, segments: Mapping[int, SharedSegment]
) -> tuple[int, int, int] | None:
    address = _get_address(array)
    for slot, segment in segments.items():
        start = address - segment.address
        if 0 <= start < len(segment.bytes):
            return slot, start, start + len(array)
    return None


def _get_address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])
