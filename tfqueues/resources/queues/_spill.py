"""`SpilledArray`: an array in a temporary file, for leases that exceed their memory limit."""

import os
import tempfile
import threading
import weakref
from collections import defaultdict

import numpy as np

from tfqueues._specs.conversion import Array


class _SpillFile:
    """An unlinked file of reusable slots. It is deleted with the last array that it holds.

    Attributes:
        free_offsets: The offsets of the unused slots, by slot size.
    """

    def __init__(self) -> None:
        self.descriptor, path = tempfile.mkstemp(prefix="tfqueues-")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.unlink(path)
        self.free_offsets: defaultdict[int, list[int]] = defaultdict(list)
        self._end_offset = 0
        self._lock = threading.Lock()

    def allocate_slot(self, slot_bytes: int) -> int:
        with self._lock:
            if free_offsets := self.free_offsets[slot_bytes]:
                return free_offsets.pop()
            self._end_offset += slot_bytes
            return self._end_offset - slot_bytes


# By process ID, because a forked child must not write to its parent's file.
_files: "weakref.WeakValueDictionary[int, _SpillFile]" = weakref.WeakValueDictionary()


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


class SpilledArray:
    """A copy of a contiguous array without references. The constructor may raise `OSError`."""

    def __init__(self, array: Array) -> None:
        self._shape, self._dtype = array.shape, array.dtype
        self._file = _files.get(os.getpid()) or _files.setdefault(os.getpid(), _SpillFile())
        self._slot_bytes = 1 << (array.nbytes - 1).bit_length()
        self._offset = offset = self._file.allocate_slot(self._slot_bytes)
        remaining = _as_bytes(array)
        while remaining.size:
            byte_count = os.pwrite(self._file.descriptor, remaining.data, offset)
            remaining, offset = remaining[byte_count:], offset + byte_count

    def load_array(self) -> Array:
        array = np.empty(self._shape, self._dtype)
        remaining, offset = _as_bytes(array), self._offset
        while remaining.size:
            byte_count = os.preadv(self._file.descriptor, [remaining.data], offset)
            remaining, offset = remaining[byte_count:], offset + byte_count
        return array

    def __del__(self) -> None:
        if hasattr(self, "_offset"):
            self._file.free_offsets[self._slot_bytes].append(self._offset)
