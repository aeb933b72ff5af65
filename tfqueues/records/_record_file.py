"""Reading one TFRecord file, a block of records at a time."""

import struct
from collections.abc import Callable
from typing import IO

from tfqueues._utils.forks import ForkGuard
from tfqueues._utils.imports import import_extra
from tfqueues.errors import DataLossError
from tfqueues.records._compression import (
    CorruptStreamError,
    DecompressingReader,
    TruncatedStreamError,
    detect_compression,
)
from tfqueues.records._files import StorageOptions, get_file_size, open_file
from tfqueues.records._kernels.framing import RecordFramer

MAX_RECORD_BYTES = 2**31 - 1
CHUNK_BYTES = 1 << 18
# Records of at least this size are read individually, which avoids one copy.
_LARGE_RECORD_BYTES = 1 << 15
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
FRAME_BYTES = _HEADER.size + _FOOTER.size
# A record header whose checksum is invalid, so that TensorFlow's readers raise there too.
INCOMPLETE_MARKER = b"<INCOMPLETE>"


def make_framer() -> RecordFramer:
    return RecordFramer(import_extra("fastcrc.crc32", "records").iscsi)


class RecordFile:
    """Reads the records of one file, and advances after every error.

    After a corrupt payload, reading continues with the next record; after any other error, the file
    has ended. The exception is the first `MemoryError` at an offset, after which the same offset is
    read again.

    Attributes:
        offset: The position of the next record in the uncompressed data.
        has_ended: Whether `read` returns no more records until `resume` succeeds.
        is_truncated: Whether the file ended within a record or a compressed stream.
    """

    def __init__(
        self, path: str, compression: str, storage_options: StorageOptions, offset: int = 0
    ) -> None:
        self.path = path
        self.offset = offset
        self.has_ended = self.is_truncated = False
        self._fork_guard = ForkGuard(f"The reader of {path!r}")
        self._compression = compression
        self._storage_options = storage_options
        self._framer = make_framer()
        self._file: IO[bytes] | None = None
        self._chunk, self._chunk_offset = b"", 0
        self._expects_large_record = False
        # The file's size when it was opened; None if it is unknown, or `resume` is impossible.
        self._initial_size: int | None = None
        self._last_footer = b""
        self._retried_offset: int | None = None

    def read(self, max_records: int) -> list[bytes]:
        """Return from 1 to `max_records` records, or an empty list at the end."""
        self._fork_guard.check_process()
        if self.has_ended:
            return []
        try:
            if self._file is None and not self._open_at(self.offset):
                raise self._end_with_error("the file ends before this offset")
            return self._read_records(max_records)
        except DataLossError:
            raise
        except CorruptStreamError as error:
            is_truncated = isinstance(error, TruncatedStreamError)
            raise self._end_with_error(str(error), is_truncated=is_truncated) from None
        except Exception as error:
            # The next read retries, but only once, or `ignore_errors` could loop forever.
            if isinstance(error, MemoryError) and self._retried_offset != self.offset:
                self._retried_offset = self.offset
                self.close()
                raise
            error.add_note(f"in {self.path!r}, at offset {self.offset}")
            self._initial_size = None
            self._mark_ended()
            raise
        except BaseException:
            # The file position may be inside a record, so the next read reopens the file.
            self.close()
            raise

    def resume(self) -> bool:
        """After the end, continue at `offset` if the file has grown. Return whether it has."""
        if self._initial_size is None or self._get_file_size() <= self._initial_size:
            return False
        initial_size, footer = self._initial_size, self._last_footer
        try:
            # A file that was replaced has another checksum before `offset`.
            is_same_file = self._open_at(self.offset - len(footer)) and (
                self._read_bytes(len(footer)) == footer
            )
        except CorruptStreamError:
            is_same_file = False
        except BaseException:
            self._initial_size = initial_size
            self.close()
            raise
        if is_same_file:
            self.has_ended = self.is_truncated = False
        else:
            self._initial_size = None
            self.close()
        return is_same_file

    def _get_file_size(self) -> int:
        return get_file_size(self.path, self._storage_options)

    def close(self) -> None:
        if self._fork_guard.is_inherited:
            return
        file, self._file = self._file, None
        self._chunk, self._chunk_offset = b"", 0
        if file is not None:
            file.close()

    def _mark_ended(self) -> None:
        self.has_ended = True
        self.close()

    def _open_at(self, offset: int) -> bool:
        """Open the file and advance to `offset`. Returns False if the data ends before it."""
        self._file = file = open_file(self.path, "rb", self._storage_options)
        self._initial_size = getattr(file, "size", None)
        self._file_size: int | None = None
        self._fetch_bytes: Callable[[int], bytes]
        if self._compression:
            self._fetch_bytes = DecompressingReader(file, self._compression).read
            position = 0
            while position < offset and (
                data := self._fetch_bytes(min(offset - position, CHUNK_BYTES))
            ):
                position += len(data)
        else:
            self._fetch_bytes, self._file_size = file.read, self._initial_size
            position = offset if self._file_size is None else min(offset, self._file_size)
            if offset:
                file.seek(position)
        return position == offset

    def _read_records(self, max_records: int) -> list[bytes]:
        if self._chunk_offset == len(self._chunk) and not self._expects_large_record:
            self._chunk, self._chunk_offset = self._fetch_bytes(CHUNK_BYTES), 0
        if self._chunk_offset < len(self._chunk):
            records, chunk_offset = self._framer.split_records(
                self._chunk, self._chunk_offset, max_records
            )
            if records:
                footer, end = (
                    self._chunk[chunk_offset - 4 : chunk_offset],
                    self.offset + chunk_offset - self._chunk_offset,
                )
                self.offset, self._chunk_offset, self._last_footer = end, chunk_offset, footer
                return records
        return self._read_single_record()

    def _read_single_record(self) -> list[bytes]:
        """Read one record that is corrupt or extends beyond the buffered chunk."""
        header = self._read_bytes(_HEADER.size)
        if not header:
            self._mark_ended()
            return []
        if len(header) < _HEADER.size:
            raise self._end_with_error("the file ends within a record's header", is_truncated=True)
        if header == INCOMPLETE_MARKER:
            raise self._end_with_error(
                "the file is incomplete, because its writer ended with an exception"
            )
        length, checksum = _HEADER.unpack(header)
        if checksum != self._framer.compute_checksum(header[:8]):
            raise self._end_with_error("the record's length fails its checksum")
        start, end = self.offset, self.offset + length + FRAME_BYTES
        if length > MAX_RECORD_BYTES:
            raise self._end_with_error(f"a record of {length} bytes exceeds the limit of 2 GiB")
        if self._file_size is not None and end > self._file_size:
            self._file_size = self._get_file_size()  # The file may have grown since it was opened.
        is_within_file = self._file_size is None or end <= self._file_size
        payload = self._read_bytes(length) if is_within_file else b""
        if not is_within_file or len(footer := self._read_bytes(_FOOTER.size)) < _FOOTER.size:
            raise self._end_with_error(
                f"the file ends within a record of {length} bytes", is_truncated=True
            )
        is_valid = _FOOTER.unpack(footer)[0] == self._framer.compute_checksum(payload)
        self.offset, self._expects_large_record, self._last_footer = (
            end,
            length >= _LARGE_RECORD_BYTES,
            footer,
        )
        if not is_valid:
            raise self._make_data_loss_error(start, "the record fails its checksum.")
        return [payload]

    def _read_bytes(self, byte_count: int) -> bytes:
        """Return `byte_count` bytes, or fewer at the end of the file.

        If the file size is unknown, the data is fetched in chunks, so that a corrupt length cannot
        cause a large allocation.
        """
        data = self._chunk[self._chunk_offset : self._chunk_offset + byte_count]
        self._chunk_offset += len(data)
        parts, missing_bytes = [data] if data else [], byte_count - len(data)
        max_fetch_bytes = CHUNK_BYTES if self._file_size is None else byte_count
        while missing_bytes > 0 and (
            data := self._fetch_bytes(min(missing_bytes, max_fetch_bytes))
        ):
            parts.append(data)
            missing_bytes -= len(data)
        return b"".join(parts)

    def _end_with_error(self, reason: str, *, is_truncated: bool = False) -> DataLossError:
        self.is_truncated = is_truncated
        if not is_truncated:
            self._initial_size = None
        self._mark_ended()
        return self._make_data_loss_error(
            self.offset, f"{reason}.{'' if self.offset else self._get_compression_hint()}"
        )

    def _make_data_loss_error(self, offset: int, reason: str) -> DataLossError:
        unit = " of the uncompressed data" if self._compression else ""
        return DataLossError(f"File {self.path!r}, offset {offset}{unit}: {reason}")

    def _get_compression_hint(self) -> str:
        with open_file(self.path, "rb", self._storage_options) as file:
            first_bytes = file.read(_HEADER.size)
        checksum = _FOOTER.pack(self._framer.compute_checksum(first_bytes[:8]))
        is_uncompressed = first_bytes[8:] == checksum or first_bytes == INCOMPLETE_MARKER
        detected = "" if is_uncompressed else detect_compression(first_bytes)
        if not (is_uncompressed or detected):
            return " The file may not be a TFRecord file."
        if detected == self._compression:
            return ""
        description = f"{detected}-compressed" if detected else "uncompressed"
        return f" The file appears to be {description}: pass compression_type={detected or None!r}."
