"""`TFRecordReader`: sequential reading of the records of several files."""

import os
import threading
import weakref
from collections import deque
from typing import Self

from tfqueues._utils.context_managers import ExitMixin
from tfqueues._utils.forks import ForkGuard
from tfqueues.errors import DataLossError
from tfqueues.records._compression import CompressionType, as_compression
from tfqueues.records._files import Patterns, StorageOptions, matching_files
from tfqueues.records._record_file import CHUNK_BYTES, RecordFile
from tfqueues.records._record_output import has_active_writer

_readers: weakref.WeakSet["TFRecordReader"] = weakref.WeakSet()


class TFRecordReader(ExitMixin):
    """An iterator over the records of TFRecord files, as `bytes`. It is thread-safe.

    Corrupt data raises `DataLossError` after the preceding records, and iteration can continue
    after the error. After the end, iterating again returns the records that have since been
    appended to the last file.

    Args:
        files: A path, glob or URL, or an iterable of them.
        compression_type: "GZIP", "ZLIB", or None for uncompressed files.
        ignore_errors: Whether to skip corrupt data instead of raising `DataLossError`.
        storage_options: Keyword arguments for the fsspec file system.

    Attributes:
        ignored_errors: The number of errors that `ignore_errors` has suppressed.

    Raises:
        NotFoundError: If a pattern matches no file.
        InvalidArgumentError: If `files` is empty, or `compression_type` is unknown.
    """

    def __init__(
        self,
        files: Patterns,
        compression_type: CompressionType = None,
        *,
        ignore_errors: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        self._compression = as_compression(compression_type)
        self._paths = deque(matching_files(files, storage_options))
        self._storage_options = storage_options
        self._ignores_errors = ignore_errors
        self._lock = threading.RLock()  # On Python 3.14, Ctrl-C can leave the lock held.
        self._file: RecordFile | None = None
        self._records: deque[bytes] = deque()
        # The error for a truncated last file, deferred while the file can still be completed.
        self._truncation_error: DataLossError | None = None
        self._fork_guard = ForkGuard(f"TFRecordReader {self._paths[0]!r}")
        self.ignored_errors = 0
        _readers.add(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        while True:
            try:
                return self._records.popleft()
            except IndexError:
                pass
            self._fork_guard.check_process()
            with self._lock:
                if not self._records:
                    self._refill_buffer()

    def _refill_buffer(self) -> None:
        try:
            if self._paths and (self._file is None or self._file.has_ended):
                self._file = RecordFile(self._paths[0], self._compression, self._storage_options)
                self._paths.popleft()
            if self._file is None or (self._file.has_ended and not self._try_resume(self._file)):
                raise StopIteration
            self._read_records(self._file)
        except DataLossError:
            if not self._ignores_errors:
                raise
            self.ignored_errors += 1

    def _read_records(self, file: RecordFile) -> None:
        offset = file.offset
        try:
            self._records.extend(file.read(CHUNK_BYTES))
        except MemoryError:
            self._records.clear()
            file.offset = offset  # The next read reopens the file at this offset.
            file.close()
            raise
        except DataLossError as error:
            if self._paths or not file.is_truncated:
                raise
            self._truncation_error = error.with_traceback(None)

    def _try_resume(self, file: RecordFile) -> bool:
        """Return whether the last file has grown. Raise if it is truncated and has no writer."""
        error = self._truncation_error
        # Checked before the size, so that a writer which closes in between counts as growth.
        is_being_written = error is not None and has_active_writer(file.path)
        if file.resume():
            self._truncation_error = None
            return True
        if error is None or is_being_written:
            return False
        self._truncation_error = None
        raise error

    def close(self) -> None:
        """Close the current file, and discard the remaining records and files.

        Raises:
            FailedPreconditionError: If the reader was inherited through `fork`.
        """
        self._fork_guard.check_process()
        with self._lock:
            self._paths.clear()
            self._records.clear()
            if self._file is not None:
                self._file.close()
            self._file = None

    def __enter__(self) -> Self:
        self._fork_guard.check_process()
        return self

    def _exit(self, error: BaseException | None) -> None:
        if not self._fork_guard.is_inherited:
            self.close()


def _clear_inherited_buffers() -> None:
    """Discard buffered records in a forked child, so that `__next__` reaches its fork check."""
    for reader in _readers:
        reader._records.clear()


os.register_at_fork(after_in_child=_clear_inherited_buffers)
