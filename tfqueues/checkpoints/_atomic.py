"""Atomic file replacement: after a crash, either the old or the new file is complete."""

import contextlib
import fcntl
import glob
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tfqueues.errors import InvalidArgumentError, NotFoundError


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block exits without an error."""
    path = Path(os.path.realpath(path))
    if not path.parent.is_dir():
        raise NotFoundError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        raise InvalidArgumentError(f"Cannot write {path}: the path is not a regular file.")
    prefix = f".{path.name[:50]}."
    _remove_abandoned_files(path.parent, prefix)
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    temporary_path, file = _create_temporary_file(
        path.parent, prefix, 0o666 if mode is None else mode
    )
    owner_process_id = os.getpid()
    try:
        with file:
            yield file
            if mode is not None:
                os.fchmod(file.fileno(), mode)  # The umask may have cleared bits of `mode`.
            os.fsync(file.fileno())
            os.replace(temporary_path, path)
    finally:
        # A forked child may finalize its copy of this generator.
        if os.getpid() == owner_process_id:
            temporary_path.unlink(missing_ok=True)
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)


def _create_temporary_file(directory: Path, prefix: str, mode: int) -> tuple[Path, BinaryIO]:
    """Create a temporary file that stays locked until its writer closes it or exits."""
    while True:
        temporary_path = directory / f"{prefix}{os.urandom(8).hex()}.partial"
        descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with contextlib.suppress(OSError):  # Without lock support, no file is removed.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if temporary_path.exists():  # Before `flock`, another process may have removed the file.
            return temporary_path, open(descriptor, "wb", buffering=0)
        os.close(descriptor)


def _remove_abandoned_files(directory: Path, prefix: str) -> None:
    """Remove the temporary files with `prefix` that no writer has locked."""
    for temporary_path in directory.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 16}.partial"):
        with contextlib.suppress(OSError), open(temporary_path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            temporary_path.unlink()
