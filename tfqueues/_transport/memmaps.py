"""Passes a memmap to another process on this machine as a reference to its file.

`memmap.filename` may have been renamed, replaced or deleted since the file was mapped, so the
file is identified by its device and inode.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tfqueues.errors import DataLossError

# Copying a smaller view is faster than finding and mapping its file.
MIN_SHARED_VIEW_BYTES = 1 << 20


def reduce_to_file(array: np.memmap[Any, Any]) -> Any:
    """Return what `__reduce__` would for a complete memmap, or None if `array` has to be copied."""
    if array.mode == "c" or not array.flags.forc:  # Copy-on-write changes are not in the file.
        return None
    with suppress(OSError):
        path, inode = _find_mapped_file(array.ctypes.data)
        status = os.stat(path)
        if status.st_ino == inode:
            mode, order = (
                "r" if array.mode == "r" else "r+",
                "C" if array.flags.c_contiguous else "F",
            )
            layout = array.dtype, mode, array.offset, array.shape, order
            return _map_file, (path, status, os.getpid(), layout)
    return None


def reduce_view_to_file(view: Any) -> Any:
    """Return what `__reduce__` would for a large view of a memmap, or None to copy `view`."""
    if view.nbytes < MIN_SHARED_VIEW_BYTES:
        return None
    root = view
    while isinstance(root.base, np.ndarray):
        root = root.base
    is_mapped = type(root) is np.memmap and isinstance(root.base, mmap.mmap)
    if not is_mapped or root is view or reduce_to_file(root) is None:
        return None
    layout = view.ctypes.data - root.ctypes.data, view.strides
    return _make_view, (root, type(view), view.shape, view.dtype, layout, view.flags.writeable)


def _make_view(
    root: Any, cls: Any, shape: tuple[int, ...], dtype: Any, layout: Any, is_writeable: bool
) -> Any:
    view = np.ndarray(shape, dtype, root, *layout).view(cls)
    view.flags.writeable = is_writeable and root.flags.writeable
    return view


def _find_mapped_file(address: int) -> tuple[str, int]:
    """Return the current path and the inode. A deleted file's path ends in " (deleted)"."""
    with open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            address_range, _, _, _, inode, *path = line.rstrip(b"\n").split(maxsplit=5)
            start, end = address_range.split(b"-")
            if path and int(start, 16) <= address < int(end, 16):
                return os.fsdecode(path[0]), int(inode)
    raise FileNotFoundError(f"No file is mapped at address {address:#x}.")


def _map_file(path: str, status: os.stat_result, sender_pid: int, layout: tuple[Any, ...]) -> Any:
    for candidate in _list_candidate_paths(path, sender_pid):
        with suppress(FileNotFoundError):
            if os.path.samestat(os.stat(candidate), status):
                with open(candidate, "rb" if layout[1] == "r" else "r+b") as file:
                    # The path may have been replaced between `stat` and `open`.
                    if os.path.samestat(os.fstat(file.fileno()), status):
                        return np.memmap(file, *layout)
    raise DataLossError(f"{path} was replaced or deleted while its memmap was sent to a worker.")


def _list_candidate_paths(path: str, sender_pid: int) -> Iterator[str | Path]:
    yield path
    # The sender's `mmap` object keeps a descriptor, which still refers to a replaced file.
    yield from Path(f"/proc/{sender_pid}/fd").iterdir()
