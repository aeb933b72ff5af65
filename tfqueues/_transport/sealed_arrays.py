"""Arrays in an anonymous file, which other processes map without copying it.

A reader opens the file through `/proc`, takes a shared `flock`, and maps the file copy-on-write.
That lock lasts as long as the mapping, in forked processes too, and the owner overwrites a file
only under an exclusive lock. The kernel frees the memory when the last descriptor and the last
mapping are gone, so a killed process leaks nothing.
"""

import fcntl
import functools
import mmap
import os
import secrets
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import DType
from tfqueues._transport import linux
from tfqueues._transport.shared_memory import ALIGNMENT

# conda's Pythons are built without these constants.
_F_ADD_SEALS = 1033
_ALL_SEALS = 23  # F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE


class FileLocation(NamedTuple):
    """The `/proc` path of an open file, and its unique name, since descriptors are reused."""

    path: str
    name: str
    generation: int
    """How often the file has been overwritten. The file starts with this number, as an int64."""


class ArrayExtent:
    """The position of a C-ordered array in a file. Unlike a tuple, it is a leaf of a structure."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, offset: int) -> None:
        self.shape, self.dtype, self.offset = shape, dtype, offset


class _ArrayMapping(linux.SharedMapping):
    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self.size,), "typestr": "u1", "data": (self.address, False)}


class _PrivateMapping(_ArrayMapping):
    flags = mmap.MAP_PRIVATE


class _SealedFile(_ArrayMapping):
    """A file that only this mapping can change after its first contents."""

    def __init__(self, size: int, arrays: Mapping[int, Array]) -> None:
        """`arrays` has the first contents, by offset."""
        name = f"tfqueues-{secrets.token_hex(16)}"
        self._file = linux.create_anonymous_file(size, name)
        self.descriptor = self._file.fileno()
        for offset, array in arrays.items():
            # Unlike a copy into a mapping, a write has no page faults and clears no page.
            data = np.ravel(array).view(np.uint8)
            while len(data):
                count = os.pwrite(self.descriptor, data.data, offset)
                data, offset = data[count:], offset + count
        super().__init__(self.descriptor)
        with suppress(OSError):  # Before Linux 5.1, the last seal is unknown.
            fcntl.fcntl(self.descriptor, _F_ADD_SEALS, _ALL_SEALS)
        self.location = FileLocation(f"/proc/{os.getpid()}/fd/{self.descriptor}", name, 0)
        self.has_unlocked_reader = False

    def try_overwrite(self, arrays: Mapping[int, Array]) -> bool:
        """Replace the contents, unless any process still maps them."""
        if self.has_unlocked_reader:
            return False
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        if not self.location.generation:
            self.populate_pages(self.size)
        self.location = self.location._replace(generation=self.location.generation + 1)
        memory = np.asarray(self)
        for offset, array in {0: np.array(self.location.generation, np.int64), **arrays}.items():
            np.ndarray(array.shape, array.dtype, memory, offset)[...] = array
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return True

    def __del__(self) -> None:
        super().__del__()
        if hasattr(self, "_file"):
            self._file.close()


class SealedArrays:
    """Copies `arrays` to a file, which stays open for the lifetime of this object.

    Args:
        arrays: The arrays, by any keys.
        superseded: An instance for arrays of the same sizes, or None. Its file is reused if
            possible, since new pages take several times longer than the copy.

    Attributes:
        extents: The extent of each array, with the keys of `arrays`.
        location: The argument for `try_map_file`.
    """

    _file: _SealedFile

    def __init__(self, arrays: Mapping[int, Array], superseded: Self | None = None) -> None:
        self.extents: dict[int, ArrayExtent] = {}
        size, arrays_by_offset = ALIGNMENT, {}
        for key, array in arrays.items():
            self.extents[key] = ArrayExtent(array.shape, array.dtype, size)
            arrays_by_offset[size] = array
            size += array.nbytes + -array.nbytes % ALIGNMENT
        if superseded is not None and superseded._file.try_overwrite(arrays_by_offset):
            self._file = superseded._file
        else:
            self._file = _SealedFile(size, arrays_by_offset)
        self.location = self._file.location

    def make_views(self) -> dict[int, Array]:
        """Return the arrays as read-only views of the file, which outlive this object."""
        if (memory := try_map_file(self.location)) is None:
            self._file.has_unlocked_reader = True
            memory = np.asarray(_PrivateMapping(self._file.descriptor))
        memory.flags.writeable = False
        return {key: resolve_extent(memory, extent) for key, extent in self.extents.items()}


@functools.cache
def get_namespace_id() -> str | None:
    """Return a string that is equal in processes with the same `/proc`, or None without `/proc`."""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{boot_id} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"
    return None


def try_map_file(location: FileLocation) -> Array | None:
    """Return a file as private memory, or None if it is closed, overwritten or inaccessible."""
    with suppress(OSError), ExitStack() as stack:
        # `O_PATH` has no effect on a pipe or device that has since got the descriptor's number.
        reference = os.open(location.path, os.O_PATH)
        stack.callback(os.close, reference)
        path = f"/proc/self/fd/{reference}"
        if os.readlink(path).startswith(f"/memfd:{location.name}"):
            with open(path, "rb", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                memory = np.asarray(_PrivateMapping(file.fileno()))
            if memory[:8].view(np.int64)[0] == location.generation:
                return memory
    return None


def resolve_extent(memory: Array, leaf: Any) -> Any:
    """Return the view of `memory` that `leaf` describes, or `leaf` if it is not an extent."""
    if isinstance(leaf, ArrayExtent):
        return np.ndarray(leaf.shape, leaf.dtype, memory, leaf.offset)
    return leaf
