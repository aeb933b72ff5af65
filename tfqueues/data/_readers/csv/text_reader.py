"""Buffered, forward-only reading of a text file as UTF-8."""

import codecs
import copy
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from tfqueues._utils.imports import import_extra
from tfqueues.data._readers.shards.streams import has_compressed_suffix, open_stream
from tfqueues.errors import DataLossError, InvalidArgumentError
from tfqueues.records._compression import CorruptStreamError, DecompressingReader
from tfqueues.records._files import StorageOptions, open_file

BLOCK_BYTES = 1 << 20
MAX_ROW_BYTES = 1 << 26
_UTF16_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def make_line_error(path: str, line: int, reason: str) -> InvalidArgumentError:
    """Return an error whose message names the file and the line."""
    return InvalidArgumentError(f"{path}, line {line}: {reason}.")


def import_arrow(module: str = "") -> Any:
    """Import `pyarrow`, or its submodule `module`."""
    return import_extra(f"pyarrow.{module}".rstrip("."), "data")


class TextFileReader:
    """`data` is the buffer. It begins on `line`, at `offset` in the decompressed UTF-8 text."""

    def __init__(
        self, path: str, compression: str | None, encoding: str, storage_options: StorageOptions
    ) -> None:
        self.path, self._exit_stack = path, ExitStack()
        self._file: Any
        if compression is None and has_compressed_suffix(path):
            self._file, _ = self._exit_stack.enter_context(open_stream(path, storage_options))
        else:
            self._file = self._exit_stack.enter_context(open_file(path, "rb", storage_options))
        self._source = DecompressingReader(self._file, compression) if compression else self._file
        self._encoding, self._chunks = encoding, self._iter_chunks()
        self._is_utf8 = codecs.lookup(encoding).name == "utf-8"
        is_compressed = compression or has_compressed_suffix(path)
        self._can_seek = self._is_utf8 and not is_compressed and self._file.seekable()
        self._read_error: Exception | None = None
        self.data, self.offset, self.line, self.is_at_end = b"", 0, 1, False

    def _iter_chunks(self) -> Iterator[bytes]:
        chunk = self._source.read(BLOCK_BYTES)
        if self._is_utf8 and not self.offset and chunk[:2] in _UTF16_BYTE_ORDER_MARKS:
            self._encoding, self._is_utf8, self._can_seek = "utf-16", False, False
        decoder = codecs.getincrementaldecoder(self._encoding)()
        while chunk:
            text = decoder.decode(chunk)
            yield chunk if self._is_utf8 else text.encode()
            chunk = self._source.read(BLOCK_BYTES)
        yield decoder.decode(b"", final=True).encode()

    def close(self) -> None:
        self._exit_stack.close()

    def advance(self, offset: int, line: int) -> None:
        if offset > self.offset + len(self.data) and self._can_seek:
            self._file.seek(offset)
            self.data, self.offset, self._chunks = b"", offset, self._iter_chunks()
        while self.offset + len(self.data) < offset and not (self.is_at_end or self._read_error):
            self.data, self.offset = b"", self.offset + len(self.data)
            self.fill_buffer()
        self.data, self.offset, self.line = self.data[offset - self.offset :], offset, line

    def split_off(self, size: int, line_count: int) -> "TextFileReader":
        """Advance by `size` buffered bytes, and return a file that ends after those bytes."""
        head = copy.copy(self)
        head.data, head.is_at_end = self.data[:size], True
        self.advance(self.offset + size, self.line + line_count)
        return head

    def fill_buffer(self, min_bytes: int = 0) -> None:
        """Buffer a block, or `min_bytes` if more. A read error is deferred to `grow_buffer`."""
        chunks, missing_bytes = [self.data], max(min_bytes, BLOCK_BYTES) - len(self.data)
        while missing_bytes > 0 and not self.is_at_end and not self._read_error:
            try:
                chunk = next(self._chunks)
            except StopIteration:
                self.is_at_end = True
            except CorruptStreamError as error:
                self._read_error = DataLossError(f"{self.path}: {error}.")
            except UnicodeError as error:
                self._read_error = self._make_decode_error(error, b"".join(chunks))
            else:
                chunks.append(chunk)
                missing_bytes -= len(chunk)
        self.data = b"".join(chunks)

    def grow_buffer(self, is_required: bool) -> bool:
        """Double the buffer. If it cannot grow, raise if `is_required`, else return False."""
        if can_grow := not self._read_error and len(self.data) <= MAX_ROW_BYTES:
            self.fill_buffer(min(2 * len(self.data), MAX_ROW_BYTES + 2))
        elif is_required:
            reason = "the row is over 64 MiB long. Check for an unclosed quote"
            raise self._read_error or make_line_error(self.path, self.line, reason)
        return can_grow

    def _make_decode_error(
        self, error: UnicodeError, preceding_bytes: bytes
    ) -> InvalidArgumentError:
        if isinstance(error, UnicodeDecodeError):
            preceding_bytes += error.object[: error.start]
        line = self.line + max(preceding_bytes.count(b"\n"), preceding_bytes.count(b"\r"))
        reason = f"the data is not {self._encoding} text ({getattr(error, 'reason', error)})"
        return make_line_error(
            self.path, line, f"{reason}. Pass the file's encoding or compression_type"
        )
