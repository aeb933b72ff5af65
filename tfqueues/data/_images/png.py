"""The chunks of a PNG file: their checksums, and a faster way to open a thumbnail with Pillow."""

import struct
import zlib
from collections.abc import Iterator

from PIL import Image

from tfqueues.errors import DataLossError

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEADER = struct.Struct(">I4s")
_FILE_PREFIX = _SIGNATURE + _CHUNK_HEADER.pack(13, b"IHDR")
# The width, the height, and the five bytes of the pixel format.
_IMAGE_HEADER = struct.Struct(f">{len(_FILE_PREFIX)}xII5s")
# Pillow's mode for each color type with 8 bits per value, no palette and no interlacing.
_MODES = {
    bytes([8, color_type, 0, 0, 0]): mode
    for color_type, mode in {0: "L", 2: "RGB", 4: "LA", 6: "RGBA"}.items()
}
# Transparency, orientation and animation.
_PIXEL_METADATA_TYPES = (b"tRNS", b"eXIf", b"acTL")
_EXIF_TEXT_PREFIX = b"exif\0"
_MAX_THUMBNAIL_PIXELS = 1 << 16


def iter_png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each chunk's type and data. Check the pixels' checksums, which `Image.load` does not.

    Raises:
        DataLossError: `data` is truncated, or its header or pixels have an incorrect checksum.
    """
    offset, view = len(_SIGNATURE), memoryview(data)
    while (start := offset + _CHUNK_HEADER.size) <= len(data):
        length, chunk_type = _CHUNK_HEADER.unpack_from(data, offset)
        if chunk_type == b"IEND":
            return
        end = start + length
        if end + 4 > len(data):
            break
        is_checked = chunk_type in (b"IHDR", b"IDAT")
        if is_checked and zlib.crc32(view[offset + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise DataLossError(f"the PNG chunk at offset {offset} has an incorrect checksum")
        yield chunk_type, view[start:end]
        offset = end + 4
    raise DataLossError("the PNG data is truncated")


def load_png_thumbnail(data: bytes, max_pixels: int) -> Image.Image | None:
    """Decode a small PNG whose metadata does not affect its pixels. Return None for other files.

    The decoder is that of `Image.open`, whose parser takes longer than decoding a thumbnail.
    """
    if not data.startswith(_FILE_PREFIX) or len(data) < _IMAGE_HEADER.size:
        return None
    width, height, pixel_format = _IMAGE_HEADER.unpack_from(data)
    mode = _MODES.get(pixel_format)
    if mode is None or not 0 < width * height <= min(max_pixels, _MAX_THUMBNAIL_PIXELS):
        return None
    parts = []
    for chunk_type, chunk in iter_png_chunks(data):
        if chunk_type == b"IDAT":
            parts.append(chunk)
        elif chunk_type in _PIXEL_METADATA_TYPES or chunk[:5] == _EXIF_TEXT_PREFIX:
            return None
    return Image.frombytes(mode, (width, height), b"".join(parts), "zip", mode)
