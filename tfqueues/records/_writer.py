"""`TFRecordWriter`: writing records to one file."""

import os
from typing import Self

from tfqueues._utils.context_managers import ExitMixin
from tfqueues._utils.exit_hooks import register_finalizer
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError
from tfqueues.records._compression import CompressionType, TFRecordOptions, make_compressor
from tfqueues.records._files import Path, StorageOptions
from tfqueues.records._record_file import CHUNK_BYTES, MAX_RECORD_BYTES, make_framer
from tfqueues.records._record_output import RecordOutput

_Z_SYNC_FLUSH = 2


class TFRecordWriter(ExitMixin):
    """Writes records to a TFRecord file. It is thread-safe.

    The file is completed by `close`, when the writer is garbage-collected, or at normal interpreter
    exit. If the writer's `with` block raises, the file keeps the records written so far, and
    reading past them raises `DataLossError`.

    Args:
        path: A path or URL. An existing file is replaced.
        options: "GZIP", "ZLIB", a `TFRecordOptions`, or None for no compression.
        storage_options: Keyword arguments for the fsspec file system.

    Raises:
        InvalidArgumentError: If the compression type is unknown.
        NotFoundError: If the directory of `path` does not exist.
        PermissionDeniedError: If `path` cannot be opened for writing.
    """

    def __init__(
        self,
        path: Path,
        options: TFRecordOptions | CompressionType = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        self.path = os.fsdecode(path)
        compressor = make_compressor(
            options if isinstance(options, TFRecordOptions) else TFRecordOptions(options)
        )
        self._framer = make_framer()
        self._output = RecordOutput(self.path, compressor, storage_options)
        # The user's `atexit` handlers may still write, whenever they were registered.
        register_finalizer(self, self._output.close).atexit = False

    def write(self, record: bytes | bytearray | memoryview | str) -> None:
        """Append one record.

        Args:
            record: The payload. A `str` is encoded as UTF-8.

        Raises:
            TypeError: If `record` is neither a string nor a byte buffer.
            InvalidArgumentError: If `record` has 2 GiB or more.
            FailedPreconditionError: If the writer is closed or was inherited through `fork`, or an
                earlier write failed.
            OSError: If writing fails.
        """
        output = self._output
        output.fork_guard.check_process()
        payload = record if type(record) is bytes else _as_payload(record)
        if len(payload) > MAX_RECORD_BYTES:
            raise InvalidArgumentError(
                f"A record of {len(payload)} bytes exceeds the limit of 2 GiB."
            )
        with output.lock:
            if output.is_closed or output.failure is not None:
                self._check_usable()
            framed = self._framer.frame_record(payload)
            # Counted first, so that a MemoryError leaves the record unwritten.
            output.pending_bytes += len(framed)
            output.pending.append(framed)
            if output.pending_bytes >= CHUNK_BYTES:
                try:
                    output.write_pending()
                except MemoryError:
                    del output.pending[-1:]
                    raise

    def flush(self) -> None:
        """Write all buffered records to the file system, so that readers can read them.

        Raises:
            FailedPreconditionError: If the writer is closed or was inherited through `fork`, or an
                earlier write failed.
            OSError: If writing fails.
        """
        self._output.fork_guard.check_process()
        with self._output.lock:
            self._check_usable()
            self._output.write_pending((_Z_SYNC_FLUSH,))

    def close(self) -> None:
        """Write the buffered records and close the file. A second call has no effect.

        Raises:
            FailedPreconditionError: If an earlier write failed, so that the file is incomplete, or
                if the writer was inherited through `fork`.
            OSError: If writing fails.
        """
        output = self._output
        output.fork_guard.check_process()
        with output.lock:
            try:
                if not output.is_closed:
                    self._check_usable()
            finally:
                output.close()

    def _check_usable(self) -> None:
        if self._output.is_closed:
            raise FailedPreconditionError(f"The writer of {self.path!r} is closed.")
        if self._output.failure is not None:
            raise FailedPreconditionError(
                f"An earlier write to {self.path!r} failed, so the file is incomplete."
            ) from self._output.failure

    def __enter__(self) -> Self:
        self._output.fork_guard.check_process()
        return self

    def _exit(self, error: BaseException | None) -> None:
        if error is not None:
            self._output.close(has_failed=True)
        elif not self._output.fork_guard.is_inherited:
            self.close()


def _as_payload(record: object) -> bytes:
    if isinstance(record, str):
        return record.encode()
    if isinstance(record, bytes | bytearray | memoryview):
        return bytes(memoryview(record))
    hint = " Convert a dict to bytes with serialize_example." if isinstance(record, dict) else ""
    raise TypeError(f"A record must be bytes or str, got {type(record).__name__}.{hint}")
