"""Write-only file objects for `zipfile`, which write in batches and start write-back early."""

import os
import queue
import threading

_BATCH_BYTES = 1 << 21
_MAX_BATCH_BUFFERS = 512  # Below the buffer limit of one `writev` call.
_WRITE_BACK_BYTES = 1 << 24


class FileWriter:
    """A file writer that discards its buffered data once `is_abandoned` is set.

    A buffered file would flush when it is closed, for example after a fork. There is no `seek`
    method, so zipfile never modifies a page whose write-back has started.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._batch: list[bytes] = []
        self._position = self._batch_start = self._written_bytes = self._written_back_bytes = 0
        self.is_abandoned = False

    def tell(self) -> int:
        return self._position

    def write(self, data: bytes) -> int:
        self._batch.append(data)
        self._position += len(data)
        if (
            self._position - self._batch_start >= _BATCH_BYTES
            or len(self._batch) == _MAX_BATCH_BUFFERS
        ):
            batch, self._batch, self._batch_start = self._batch, [], self._position
            self._submit_batch(batch)
        return len(data)

    def flush(self) -> None:
        pass

    def finish(self) -> None:
        batch, self._batch = self._batch, []
        self._write_batch(batch)

    def _submit_batch(self, batch: list[bytes]) -> None:
        self._write_batch(batch)

    def _write_batch(self, batch: list[bytes]) -> None:
        while batch and not self.is_abandoned:
            byte_count = os.writev(self._descriptor, batch)
            self._written_bytes += byte_count
            batch = [b"".join(batch)[byte_count:]] if byte_count < sum(map(len, batch)) else []
            self._start_write_back()

    def _start_write_back(self) -> None:
        """Start the write-back of dirty pages now, so that the final `fsync` is short."""
        pending_bytes = self._written_bytes - self._written_back_bytes
        if pending_bytes >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(
                self._descriptor, self._written_back_bytes, pending_bytes, os.POSIX_FADV_DONTNEED
            )
            self._written_back_bytes = self._written_bytes


class BackgroundFileWriter(FileWriter):
    """Writes on a background thread while the caller computes the next checksum."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._batches: queue.Queue[list[bytes] | None] = queue.Queue(4)
        self._thread = threading.Thread(
            target=self._write_queued_batches, name="tfqueues-save", daemon=True
        )
        self._error: Exception | None = None

    def finish(self) -> None:
        if self._thread.is_alive():
            self._batches.put(None)
            self._thread.join()
        self._raise_write_error()
        super().finish()

    def _submit_batch(self, batch: list[bytes]) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._raise_write_error()
        self._batches.put(batch)

    def _raise_write_error(self) -> None:
        if self._error and not self.is_abandoned:
            raise self._error

    def _write_queued_batches(self) -> None:
        for batch in iter(self._batches.get, None):
            try:
                self._write_batch(batch)
            except Exception as error:
                self._error = self._error or error
