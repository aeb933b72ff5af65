"""Decoding to upright pixels: JPEG with libjpeg-turbo through simplejpeg, the rest with Pillow."""

import io
import re
import threading
from collections import deque
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from tfqueues.data._images.png import iter_png_chunks, load_png_thumbnail
from tfqueues.errors import DataLossError, InvalidArgumentError, OpError, ResourceExhaustedError

Pixels = NDArray[np.uint8]

# Pillow has further decoders, some of which run other programs.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "TIFF", "GIF", "AVIF")
_START_OF_IMAGE, _END_OF_IMAGE, _EXIF_PREFIX = b"\xff\xd8", b"\xff\xd9", b"Exif\0\0"
# The marker and the length of an application segment or a comment.
_METADATA_SEGMENT = re.compile(rb"\xff+([\xe0-\xef\xfe])(..)", re.DOTALL)
_APP1_MARKER = b"\xe1"
_MAX_REDUCTION = 8
_MAX_BUFFER_BYTES = 16 << 20
# For a smaller image, several scaling factors give one size, and simplejpeg selects by size.
_MIN_REDUCIBLE_LENGTH = 16
# The warnings with which libjpeg reports missing or undecodable pixel data.
_DATA_LOSS_WARNING = re.compile(
    "premature end|bad huffman code|bad arithmetic code|instead of RST|inconsistent progression",
    re.IGNORECASE,
)
_UNUSED_SCAN_DATA_WARNING = re.compile(r"(\d+) extraneous bytes")
_MAX_PADDING_BYTES = 8
# For each EXIF orientation: whether to transpose the pixels, then mirror vertically, horizontally.
_ORIENTATIONS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
_UPRIGHT = (False, False, False)
_WHITE = 255


class ImageShape(NamedTuple):
    """The size of an upright image, and the largest divisor of it that the decoder supports."""

    height: int
    width: int
    max_reduction: int


class DecodedImage(NamedTuple):
    """An upright image whose sides were divided by `reduction` and rounded up."""

    pixels: Pixels
    """The shape is (height, width, 1 or 3), and the strides are arbitrary."""
    reduction: int = 1
    top: float = 0
    """The position of the image's edge in `pixels`. Mirroring moves the rounding to the start."""
    left: float = 0


class _DecodeBuffer(threading.local):
    """The memory into which each thread decodes. New memory would cost a page fault per 4 KB."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def reserve_bytes(self, byte_count: int) -> Pixels:
        """Return a vector of at least `byte_count` bytes, which the thread's next call reuses."""
        if byte_count > _MAX_BUFFER_BYTES:
            return np.empty(byte_count, np.uint8)
        if len(self._memory) < byte_count:
            self._memory = np.empty(byte_count, np.uint8)
        return self._memory


_decode_buffer = _DecodeBuffer()


class JpegImage:
    """A gray or color JPEG whose header has been read."""

    def __init__(self, data: bytes, height: int, width: int, is_gray: bool) -> None:
        self._data, self._stored_size = data, (height, width)
        self._colorspace = "GRAY" if is_gray else "RGB"
        self._metadata_end, exif_data = _parse_metadata(data)
        self._orientation = _parse_orientation(exif_data)
        if self._orientation[0]:
            height, width = width, height
        is_reducible = min(height, width) >= _MIN_REDUCIBLE_LENGTH
        self.shape = ImageShape(height, width, _MAX_REDUCTION if is_reducible else 1)

    def decode(self, reduction: int) -> DecodedImage:
        """Decode at `1 / reduction` of the size, where `reduction` is a power of two.

        The result is valid until this thread decodes another image.
        """
        try:
            pixels = self._decode_pixels(reduction, strict=True)
        except ValueError as warning:
            # libjpeg reports only its first warning, so a harmless one would hide a truncation.
            if (end_offset := self._data.find(_END_OF_IMAGE, self._metadata_end)) < 0:
                raise DataLossError("the JPEG data is truncated") from warning
            if _reports_data_loss(str(warning), self._data[:end_offset]):
                raise DataLossError(str(warning)) from warning
            try:
                pixels = self._decode_pixels(reduction, strict=False)
            except ValueError as error:
                raise DataLossError(str(error)) from error
        _, mirrors_rows, mirrors_columns = self._orientation
        return DecodedImage(
            _orient_pixels(pixels, self._orientation),
            reduction,
            -self.shape.height % reduction / reduction if mirrors_rows else 0,
            -self.shape.width % reduction / reduction if mirrors_columns else 0,
        )

    def _decode_pixels(self, reduction: int, strict: bool) -> Pixels:
        height, width = (-(-length // reduction) for length in self._stored_size)
        pixels: Pixels = simplejpeg.decode_jpeg(
            self._data,
            self._colorspace,
            min_height=height if reduction > 1 else 0,
            min_width=width if reduction > 1 else 0,
            buffer=_decode_buffer.reserve_bytes(3 * height * width),
            strict=strict,
        )
        return pixels


class PillowImage:
    """An image that Pillow decodes at once, since its orientation may follow its pixels."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        try:
            self._pixels = _decode_with_pillow(data, max_pixels)
        except (OpError, MemoryError):
            raise
        except Image.DecompressionBombError as error:
            raise ResourceExhaustedError(
                f"it exceeds Pillow's limit, which PIL.Image.MAX_IMAGE_PIXELS sets: {error}"
            ) from error
        except UnidentifiedImageError as error:
            raise DataLossError(
                f"its {len(data)} bytes, which start with {data[:16]!r}, have no valid header of "
                f"a supported format ({', '.join(_PILLOW_FORMATS)})"
            ) from error
        except Exception as error:  # Pillow's parsers raise many types for corrupt data.
            raise DataLossError(str(error) or repr(error)) from error
        self.shape = ImageShape(self._pixels.shape[0], self._pixels.shape[1], 1)

    def decode(self, reduction: int) -> DecodedImage:
        return DecodedImage(self._pixels)


def open_image(data: bytes, max_pixels: int) -> JpegImage | PillowImage:
    """Identify the format of `data` by its content.

    Raises:
        DataLossError: `data` is corrupt or has an unsupported format.
        InvalidArgumentError: The pixels are 32-bit numbers.
        ResourceExhaustedError: The image has more than `max_pixels` pixels.
    """
    if data.startswith(_START_OF_IMAGE):
        try:
            height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
        except (KeyError, ValueError):  # Pillow accepts padded headers and any subsampling.
            return PillowImage(data, max_pixels)
        if colorspace not in ("CMYK", "YCCK") and min(height, width) > 0:
            _check_pixel_count(height, width, max_pixels)
            return JpegImage(data, height, width, colorspace == "Gray")
    return PillowImage(data, max_pixels)


def _check_pixel_count(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise ResourceExhaustedError(f"its {width}x{height} pixels exceed max_pixels={max_pixels}")


def _reports_data_loss(warning: str, data: bytes) -> bool:
    """Return whether a libjpeg `warning` about `data`, which lacks its end marker, affects pixels.

    Unknown header values and padding do not. Other data that remains after the last block of a scan
    means that the decoder lost synchronization.
    """
    if match := _UNUSED_SCAN_DATA_WARNING.search(warning):
        byte_count = int(match[1])
        return byte_count > _MAX_PADDING_BYTES and any(data[-byte_count:])
    return bool(_DATA_LOSS_WARNING.search(warning))


def _parse_metadata(data: bytes) -> tuple[int, bytes | None]:
    """Return the offset after a JPEG's metadata and thumbnails, and its first EXIF segment."""
    offset, exif_data = len(_START_OF_IMAGE), None
    while match := _METADATA_SEGMENT.match(data, offset):
        start, offset = match.end(), match.start(2) + max(2, int.from_bytes(match[2]))
        if match[1] == _APP1_MARKER and not exif_data and data.startswith(_EXIF_PREFIX, start):
            exif_data = data[start:offset]
    return offset, exif_data


def _parse_orientation(exif_data: bytes | None) -> tuple[bool, bool, bool]:
    if not exif_data:
        return _UPRIGHT
    exif = Image.Exif()
    try:
        exif.load(exif_data)
        return _ORIENTATIONS.get(exif.get(ExifTags.Base.Orientation, 1), _UPRIGHT)
    except Exception:  # Viewers ignore corrupt EXIF data.
        return _UPRIGHT


def _orient_pixels(pixels: Pixels, orientation: tuple[bool, bool, bool]) -> Pixels:
    if orientation is _UPRIGHT:
        return pixels
    transposes, mirrors_rows, mirrors_columns = orientation
    pixels = pixels.swapaxes(0, 1) if transposes else pixels
    return pixels[:: -1 if mirrors_rows else 1, :: -1 if mirrors_columns else 1]


def _decode_with_pillow(data: bytes, max_pixels: int) -> Pixels:
    image = load_png_thumbnail(data, max_pixels) or _load_image(data, max_pixels)
    pixels = _convert_to_uint8(image)
    orientation = _parse_orientation(image.info.get("exif"))
    return _orient_pixels(pixels.reshape(*pixels.shape[:2], -1), orientation)


def _load_image(data: bytes, max_pixels: int) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
    _check_pixel_count(image.height, image.width, max_pixels)
    if image.format == "PNG":  # `Image.verify` would need a second open to check the checksums.
        deque(iter_png_chunks(data), 0)
    image.load()  # This applies the orientation of a TIFF file.
    return image


def _convert_to_uint8(image: Image.Image) -> Pixels:
    """Return the gray or RGB pixels of `image` on a white background."""
    # `convert` would clip 16-bit values. Pillow opens a 16-bit PGM file in mode "I".
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        values = np.asarray(image)
        pixels: Pixels = (values >> 8).astype(np.uint8)
        if "transparency" in image.info:
            pixels[values == image.info["transparency"]] = _WHITE
        return pixels
    if image.mode in ("I", "F"):
        raise InvalidArgumentError(
            f"its pixels are signed, 32-bit or float numbers (Pillow mode {image.mode!r}), which "
            "have no defined range"
        )
    if image.has_transparency_data:
        foreground = image.convert("RGBA")
        image = Image.new("RGB", image.size, (_WHITE,) * 3)
        image.paste(foreground, mask=foreground)
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))
