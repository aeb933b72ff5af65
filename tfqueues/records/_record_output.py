"""The output file of a `TFRecordWriter`: buffering, compression and the incomplete-file marker."""

import ctypes
import fcntl
import os
import threading
from contextlib import suppress
from typing import Any

from tfqueues._utils.forks import ForkGuard
from tfqueues.records._files import StorageOptions, get_local_path, open_file
from tfqueues.records._record_file import INCOMPLETE_MARKER

_open_outputs: set["RecordOutput"] = set()


class RecordOutput:
    """Buffers framed records in `pending`. Callers of `write_pending` must hold `lock`.

    A local file is locked with `flock` while it is open, which `has_active_writer` detects.
    """

    def __init__(self, path: str, compressor: Any, storage_options: StorageOptions) -> None:
        self.pending: list[bytes] = []
        self.pending_bytes = 0
        self.failure: BaseException | None = None
        self.is_closed = False
        self.lock = threading.RLock()  # On Python 3.14, Ctrl-C can leave the lock held.
        self.fork_guard = ForkGuard(f"TFRecordWriter {path!r}")
        self._compressor = compressor
        self._local_path = get_local_path(path)
        self._written_bytes = 0
        self._file = open_file(path, "wb", storage_options)
        if self._local_path is not None:
            with suppress(OSError):  # Not every file system supports locks.
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _open_outputs.add(self)

    def write_pending(self, flush_mode: tuple[int, ...] | None = None) -> None:
        """Write `pending`. Unless `flush_mode` is None, flush the compressor with that mode."""
        data = b"".join(self.pending)
        try:
            self.pending.clear()
            self.pending_bytes = 0
            if self._compressor is not None:
                data = self._compressor.compress(data)
                if flush_mode is not None:
                    data += self._compressor.flush(*flush_mode)
            self._file.write(data)
            self._file.flush()
            self._written_bytes += len(data)
        except BaseException as error:
            self.failure = error
            raise

    def close(self, has_failed: bool = False) -> None:
        """Close the file. If `has_failed` or a write has failed, mark the file as incomplete."""
        if self.fork_guard.is_inherited:
            return
        with self.lock:
            if self.is_closed:
                return
            self.is_closed = True
            try:
                _open_outputs.discard(self)
                if self.failure is None:
                    if has_failed:
                        self.pending.append(INCOMPLETE_MARKER)
                    self.write_pending(())
            finally:
                if self.failure is None and not self.pending:
                    self._file.close()
                else:
                    self._close_after_failure()

    def _close_after_failure(self) -> None:
        """Append an invalid record header, because a failed write can end between two records."""
        with suppress(OSError), self._file:
            if self._local_path is None:
                self._file.write(INCOMPLETE_MARKER)
        if self._local_path is not None:
            # Zeros are an invalid header too, and `truncate` adds them even on a full disk.
            with suppress(OSError):
                os.truncate(self._local_path, self._written_bytes)
                try:
                    os.truncate(self._local_path, self._written_bytes + len(INCOMPLETE_MARKER))
                except OSError:  # At the file size limit, invalidate the last record instead.
                    os.truncate(self._local_path, self._written_bytes - 1)

    def detach_after_fork(self) -> None:
        """Leak the file object, whose finalizer would flush a buffer or commit an upload."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._file))
        if self._local_path is not None:
            os.close(self._file.fileno())  # The child must not keep the parent's `flock`.


def has_active_writer(path: str) -> bool:
    """Return whether `path` is a local file that a `TFRecordWriter` of any process has open."""
    if (local_path := get_local_path(path)) is None:
        return False
    try:
        with open(local_path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _detach_inherited_outputs() -> None:
    while _open_outputs:
        _open_outputs.pop().detach_after_fork()


os.register_at_fork(after_in_child=_detach_inherited_outputs)
