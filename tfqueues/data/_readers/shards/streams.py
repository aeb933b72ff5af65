"""Forward-only reading of files that may be compressed, in a format that their first bytes name."""

import bz2
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

from tfqueues._utils.imports import import_extra
from tfqueues.records._compression import (
    CorruptStreamError,
    DecompressingReader,
    TruncatedStreamError,
)
from tfqueues.records._files import StorageOptions, get_local_path, open_file

_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".tgz", ".zst", ".zstd", ".tzst", ".bz2", ".xz", ".txz")
_SIGNATURES = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    # The second form is a skippable frame, with which parallel compressors start a file.
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_BUFFER_BYTES = 1 << 17
# Small, so that most of a large read bypasses the buffer and is copied once.
_LOCAL_BUFFER_BYTES = 1 << 15
# The output of a failed decompression call is lost, so this size must not depend on the reader.
_PIECE_BYTES = 1 << 18
# The largest window that `zstd --long` writes.
_MAX_ZSTD_WINDOW_BITS = 31


def has_compressed_suffix(path: str) -> bool:
    return path.lower().endswith(_COMPRESSED_SUFFIXES)


class _FileStream(io.RawIOBase):
    """Adapts an fsspec file for `io.BufferedReader`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._file.readinto(buffer)  # type: ignore[attr-defined]
        self._offset += size
        return size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move forward from the start or the current position, by reading if necessary."""
        target = offset + (self._offset if whence == io.SEEK_CUR else 0)
        if self._file.seekable() and target != self._offset:
            with suppress(ValueError):  # A streaming HTTP file claims to be seekable.
                self._file.seek(target)
                self._offset = target
        while (missing_bytes := target - self._offset) > 0:
            if not self.readinto(bytearray(min(missing_bytes, _PIECE_BYTES))):
                break
        return self._offset


class _PieceReader(io.RawIOBase):
    """A file over `pieces`. An error is raised after all data that precedes it."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._piece = memoryview(b"")
        self._error_message: str | None = None

    def readinto(self, buffer: Any) -> int:
        size = 0
        while size < len(buffer) and (self._piece or self._load_piece()):
            count = min(len(self._piece), len(buffer) - size)
            buffer[size : size + count] = self._piece[:count]
            self._piece, size = self._piece[count:], size + count
        if not size and self._error_message is not None:
            raise CorruptStreamError(self._error_message)
        return size

    def _load_piece(self) -> bool:
        try:
            self._piece = memoryview(next(self._pieces, b""))
        except CorruptStreamError as error:
            self._error_message = str(error)
        return bool(self._piece)


def _make_decompressor_factory(compression: str) -> tuple[Callable[[], Any], type[Exception]]:
    """Return a function that creates a decompressor for one frame, and the type of its errors."""
    if compression == "bzip2":
        return bz2.BZ2Decompressor, OSError
    if compression == "xz":
        return lzma.LZMADecompressor, lzma.LZMAError
    package = "compression" if sys.version_info >= (3, 14) else "backports"
    zstd = import_extra(f"{package}.zstd", "data")
    options = {zstd.DecompressionParameter.window_log_max: _MAX_ZSTD_WINDOW_BITS}
    return partial(zstd.ZstdDecompressor, options=options), zstd.ZstdError


def _iter_decompressed_pieces(file: IO[bytes], compression: str) -> Iterator[bytes]:
    """Yield the nonempty pieces of all frames. Raise `CorruptStreamError` for invalid data."""
    if compression == "gzip":
        yield from iter(partial(DecompressingReader(file, "GZIP").read, _PIECE_BYTES), b"")
        return
    make_decompressor, error_type = _make_decompressor_factory(compression)
    compressed = b""
    while compressed := compressed or file.read(_BUFFER_BYTES):
        decompressor = make_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (
                compressed := compressed or file.read(_BUFFER_BYTES)
            ):
                raise TruncatedStreamError(f"the {compression} stream is truncated")
            try:
                piece, compressed = decompressor.decompress(compressed, _PIECE_BYTES), b""
            except error_type as error:
                raise CorruptStreamError(f"the {compression} stream is corrupt ({error})") from None
            if piece:
                yield piece
        compressed = decompressor.unused_data


@contextmanager
def open_stream(
    path: str, storage_options: StorageOptions
) -> Iterator[tuple[io.BufferedReader, bool]]:
    """Yield the decompressed contents of a file, and whether the file is compressed.

    The stream seeks only forward. Its methods raise `CorruptStreamError` for invalid data.
    """
    with open_file(path, "rb", storage_options) as file:
        is_local = get_local_path(path) is not None and file.seekable()
        stream: Any = (
            io.BufferedReader(io.FileIO(file.fileno(), closefd=False), _LOCAL_BUFFER_BYTES)
            if is_local
            else io.BufferedReader(_FileStream(file), _BUFFER_BYTES)
        )
        first_bytes = stream.peek()
        for compression, signature in _SIGNATURES.items():
            if signature.match(first_bytes):
                pieces: Any = _PieceReader(_iter_decompressed_pieces(stream, compression))
                yield io.BufferedReader(_FileStream(pieces), _BUFFER_BYTES), True
                return
        yield stream, False
