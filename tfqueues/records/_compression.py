"""Stream compression and decompression of files, with ZLIB or GZIP."""

from dataclasses import dataclass
from typing import IO, Any

from tfqueues._utils.arguments import as_integer
from tfqueues._utils.imports import import_extra
from tfqueues.errors import InvalidArgumentError

CompressionType = str | int | None

# In the order of TensorFlow's `TFRecordCompressionType`.
_COMPRESSION_TYPES = ("", "ZLIB", "GZIP")
_WINDOW_BITS = {"ZLIB": 15, "GZIP": 31}
_READ_BYTES = 1 << 16


def as_compression(compression_type: CompressionType) -> str:
    """Normalize `compression_type` to "", "ZLIB" or "GZIP"."""
    name = compression_type.upper() if isinstance(compression_type, str) else compression_type or ""
    if type(name) is int and 0 <= name < len(_COMPRESSION_TYPES):
        return _COMPRESSION_TYPES[name]
    if name not in _COMPRESSION_TYPES:
        raise InvalidArgumentError(
            f"compression_type must be None, 'ZLIB' or 'GZIP', got {compression_type!r}."
        )
    return str(name)


def detect_compression(first_bytes: bytes) -> str:
    """Return the compression type that the `first_bytes` of a file indicate, or ""."""
    if first_bytes.startswith(b"\x1f\x8b\x08"):
        return "GZIP"
    is_zlib = (
        len(first_bytes) >= 2
        and first_bytes[0] & 0x8F == 8
        and int.from_bytes(first_bytes[:2]) % 31 == 0
    )
    return "ZLIB" if is_zlib else ""


def _import_zlib() -> Any:
    return import_extra("zlib_ng.zlib_ng", "records")


@dataclass(frozen=True)
class TFRecordOptions:
    """The compression options of a `TFRecordWriter`.

    Args:
        compression_type: "GZIP", "ZLIB", or None for no compression. TensorFlow's integer constants
            are also accepted.
        compression_level: From 0 (no compression) to 9 (smallest file), or None for zlib's default.

    Raises:
        InvalidArgumentError: If `compression_type` is unknown, or if `compression_level` is out of
            range or is set without a `compression_type`.
    """

    compression_type: CompressionType = None
    compression_level: int | None = None

    def __post_init__(self) -> None:
        compression, level = as_compression(self.compression_type), self.compression_level
        if level is not None and not 0 <= as_integer(level, "compression_level") <= 9:
            raise InvalidArgumentError(f"compression_level must be from 0 to 9, got {level}.")
        if level is not None and not compression:
            raise InvalidArgumentError(f"compression_level={level} requires a compression_type.")


def make_compressor(options: TFRecordOptions) -> Any:
    """Return a zlib compressor for `options`, or None for an uncompressed file."""
    compression, level = as_compression(options.compression_type), options.compression_level
    if not compression:
        return None
    return _import_zlib().compressobj(
        -1 if level is None else level, wbits=_WINDOW_BITS[compression]
    )


class CorruptStreamError(Exception):
    """The compressed data cannot be read any further."""


class TruncatedStreamError(CorruptStreamError):
    """The file ends before the compressed stream does."""


class DecompressingReader:
    """Reads concatenated compressed streams, and returns all data before any corruption."""

    def __init__(self, file: IO[bytes], compression: str) -> None:
        self._file = file
        self._compression = compression
        self._zlib = _import_zlib()
        # None between streams.
        self._stream: Any = None
        self._input = b""
        self._error_message: str | None = None

    def read(self, max_bytes: int) -> bytes:
        """Return from 1 to `max_bytes` bytes, or no bytes at the end of the file."""
        while self._error_message is None:
            compressed = self._input or self._file.read(_READ_BYTES)
            if not compressed and self._stream is None:
                return b""
            if data := self._decompress(compressed, max_bytes):
                return data
            if not compressed and self._stream is not None:
                raise TruncatedStreamError(f"the {self._compression} stream is truncated")
        raise CorruptStreamError(self._error_message)

    def _decompress(self, compressed: bytes, max_bytes: int) -> bytes:
        stream = self._stream or self._zlib.decompressobj(_WINDOW_BITS[self._compression])
        stream_copy = stream.copy()
        try:
            data: bytes = stream.decompress(compressed, max_bytes)
        except self._zlib.error as error:
            self._error_message = f"the {self._compression} stream is corrupt ({error})"
            return self._decompress_until_error(stream_copy, compressed)
        self._stream = None if stream.eof else stream
        self._input = stream.unused_data if stream.eof else stream.unconsumed_tail
        return data

    def _decompress_until_error(self, stream: Any, compressed: bytes) -> bytes:
        """Decompress one byte at a time, because a failed zlib call discards its output."""
        data = bytearray()
        try:
            for offset in range(len(compressed)):
                data += stream.decompress(compressed[offset : offset + 1])
        except self._zlib.error:
            pass
        return bytes(data)
