"""Each kind of file decodes to what a viewer shows, or raises an error that gives the cause."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest

from images.samples import (
    Image,
    compute_errors,
    crop_with_pillow,
    decode_file,
    encode_image,
    load_photograph,
    make_dataset,
    make_noise,
)
from tfqueues.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError


def make_thumbnail(width=90, height=70):
    return load_photograph().resize((width, height))


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("mode", "image_format", "options"),
    [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"subsampling": "4:4:4"}),
        ("RGB", "JPEG", {"subsampling": "4:2:2"}),
        ("RGB", "JPEG", {"keep_rgb": True}),
        ("RGB", "JPEG", {"restart_marker_rows": 1}),
        ("RGB", "MPO", {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        *[(mode, "PNG", {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        ("RGB", "WEBP", {}),
        ("RGB", "WEBP", {"lossless": True}),
        ("P", "GIF", {"save_all": True, "append_images": [Image.new("P", (90, 70))]}),
        ("CMYK", "TIFF", {}),
        *[("RGB", name, {}) for name in ("BMP", "PPM", "TIFF", "AVIF")],
    ],
)
def test_format_matches_pillow(mode, image_format, options):
    data = encode_image(make_thumbnail().convert(mode), image_format, **options)
    assert compute_errors(decode_file(data, 48), crop_with_pillow(data, 48)).max() <= 2


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_before_cropping(orientation, image_format):
    from PIL import ImageOps

    data = encode_image(make_thumbnail(), image_format, exif=make_exif(orientation))
    upright = encode_image(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    for options in {}, {"crop": "random", "scale": (0.8, 0.9), "seed": 1}:
        assert np.array_equal(decode_file(data, 48, **options), decode_file(upright, 48, **options))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_scaled_decoding_of_oriented_image_is_not_shifted(orientation):
    from PIL import ImageOps

    # Neither side is a multiple of 8, and a shift by half a decoded pixel would change the ramps.
    rows, columns = np.mgrid[:81, :97]
    ramps = np.dstack([3 * rows, 2.5 * columns, 0 * rows]).astype(np.uint8)
    data = encode_image(ramps, "JPEG", quality=100, subsampling=0, exif=make_exif(orientation))
    expected = crop_with_pillow(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), 8, 10)
    assert compute_errors(decode_file(data, 8, resize=10), expected).max() <= 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0", b"Exif\0\0garbage", b"Exif\0\0II*\0\xff\xff\xff\x7f", make_exif(0)]
)
def test_invalid_exif_data_is_ignored(exif):
    expected = decode_file(encode_image(make_thumbnail(), "JPEG"), 48)
    assert np.array_equal(
        decode_file(encode_image(make_thumbnail(), "JPEG", exif=exif), 48), expected
    )


@pytest.mark.parametrize("image_format", ["PNG", "WEBP"])
def test_transparent_pixels_are_composited_on_white(image_format):
    pixels = np.zeros((3, 3, 4), np.uint8)
    pixels[..., 3] = [0, 128, 255]
    image = decode_file(encode_image(pixels, image_format, lossless=True), 3)
    assert image[0].tolist() == [[255] * 3, [127] * 3, [0] * 3]


@pytest.mark.parametrize(
    ("mode", "transparency"), [("P", 0), ("L", 0), ("RGB", (0, 0, 0)), ("I;16", 0)]
)
def test_transparent_color_is_white(mode, transparency):
    data = encode_image(Image.new(mode, (4, 4)), transparency=transparency)
    assert (decode_file(data, 4) == 255).all()


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
def test_16_bit_gray_is_scaled_instead_of_clipped(image_format):
    values = np.array([[0, 0x4040], [0x8080, 0xFFFF]], np.uint16)
    image = decode_file(encode_image(values, image_format), 2)
    assert image.transpose(2, 0, 1).tolist() == [[[0, 0x40], [0x80, 0xFF]]] * 3


def make_png(width, height, bit_depth, rows):
    def make_chunk(kind, data):
        return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, bit_depth, 2, 0, 0, 0)
    chunks = (b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(make_chunk(*chunk) for chunk in chunks)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
@pytest.mark.parametrize("length", [1, 33, 256])
def test_png_thumbnail_equals_the_result_of_pillows_parser(mode, length):
    from tfqueues.data._images.png import load_png_thumbnail

    noise = np.dstack([make_noise(length, 256), make_noise(length, 256, 1)[..., 0]])
    data = encode_image(Image.fromarray(noise).convert(mode), dpi=(72, 72))
    assert load_png_thumbnail(data, 1 << 20).tobytes() == Image.open(io.BytesIO(data)).tobytes()


@pytest.mark.parametrize(
    "data",
    [make_png(4, 4, 8, bytes(20)), make_png(1, 1, 8, b"\7abc"), make_png(0, 1, 8, b"")],
    ids=["incomplete row", "invalid filter", "zero width"],
)
def test_invalid_png_with_correct_checksums_raises_error(data):
    with pytest.raises(DataLossError, match="Cannot decode"):
        decode_file(data, 4)


def test_16_bit_color_is_scaled():
    data = make_png(1, 1, 16, b"\0" + struct.pack(">3H", 0x1010, 0x8080, 0xFFFF))
    assert decode_file(data, 1).tolist() == [[[0x10, 0x80, 0xFF]]]


def test_float_pixels_are_rejected():
    with pytest.raises(InvalidArgumentError, match="no defined range"):
        decode_file(encode_image(np.zeros((4, 4), np.float32), "TIFF"), 4)


JPEG = encode_image(make_noise(64, 64), "JPEG")
PROGRESSIVE_JPEG = encode_image(make_noise(64, 64), "JPEG", progressive=True)
PNG = encode_image(make_noise(64, 64))
INVALID_SCAN_JPEG = JPEG.replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0", 1)
PADDED_JPEG = JPEG.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(JPEG + b"\xff\xdaa video follows", id="trailing data"),
        pytest.param(JPEG[:-2] + bytes(500) + JPEG[-2:], id="padded scan"),
        pytest.param(PADDED_JPEG, id="padded header"),
        pytest.param(JPEG.replace(b"JFIF\0\1", b"JFIF\0\3"), id="unknown version"),
        pytest.param(INVALID_SCAN_JPEG, id="invalid scan parameters"),
    ],
)
def test_harmless_jpeg_warning_is_ignored(data):
    assert data != JPEG
    assert compute_errors(decode_file(data, 64), decode_file(JPEG, 64)).max() <= 1


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "its 0 bytes"),
        (b"<html>Not found</html>", "start with b'<html>"),
        (JPEG[:2], "no valid header"),
        (JPEG[:100], "truncated|no valid header"),
        (JPEG[:1500], "truncated"),
        (PADDED_JPEG[:1500], "truncated"),
        (INVALID_SCAN_JPEG[:1500], "truncated"),
        (PROGRESSIVE_JPEG[:1500], "truncated"),
        (JPEG[:1000] + JPEG[1500:], "premature end"),
        (JPEG[:1500] + JPEG[1000:], "extraneous bytes"),
        (PNG[:3000], "truncated"),
        (PNG[:3000] + b"\0\1" + PNG[3002:], "checksum"),
        (encode_image(make_noise(64, 64), "WEBP")[:1000], "."),
        (encode_image(make_noise(64, 64), "BMP")[:1000], "truncated"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "supported format"),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{len(value)} bytes",
)
def test_corrupt_file_raises_error_with_reason(data, reason):
    with pytest.raises(DataLossError, match=f"(?i)Cannot decode .*({reason})"):
        decode_file(data, 16)


@pytest.mark.filterwarnings("ignore")
def test_random_corruption_gives_an_image_or_a_decoding_error():
    rng, files = np.random.default_rng(0), []
    oriented = encode_image(make_noise(40, 64), "JPEG", exif=make_exif(6))
    for data in [oriented, PROGRESSIVE_JPEG, PNG] * 100:
        corrupt = np.frombuffer(data, np.uint8).copy()
        corrupt[rng.integers(700, size=2)] = rng.integers(256, size=2)
        files.append(corrupt.tobytes())
    images = iter(make_dataset(files).decode_images(8, workers=0, max_pixels=1e5))
    error_count = 0
    for _ in files:
        try:
            assert next(images)["image"].shape == (8, 8, 3)
        except (DataLossError, ResourceExhaustedError):
            error_count += 1
    assert 100 < error_count < 300


def resize_jpeg_header(data, length):
    offset = data.index(b"\xff\xc0") + 5
    return data[:offset] + struct.pack(">HH", length, length) + data[offset + 4 :]


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(resize_jpeg_header(JPEG, 60_000), id="JPEG"),
        pytest.param(
            resize_jpeg_header(encode_image(Image.new("CMYK", (8, 8)), "JPEG"), 60_000), id="CMYK"
        ),
        pytest.param(make_png(60_000, 60_000, 8, b""), id="PNG"),
    ],
)
def test_image_past_default_pixel_limit_is_rejected_before_allocation(data):
    decode_file(PNG, 8)
    tracemalloc.start()
    try:
        with pytest.raises(ResourceExhaustedError, match=r"60000x60000|3600000000 pixels"):
            decode_file(data, 8)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("data", [JPEG, PNG], ids=["JPEG", "PNG"])
def test_max_pixels_is_inclusive(data):
    assert decode_file(data, 8, max_pixels=4096).shape == (8, 8, 3)
    with pytest.raises(ResourceExhaustedError, match="64x64 pixels exceed max_pixels=4095"):
        decode_file(data, 8, max_pixels=4095)


def test_truncation_is_detected_despite_end_marker_of_thumbnail():
    data = INVALID_SCAN_JPEG[:2] + b"\xff\xfe\0\4\xff\xd9" + INVALID_SCAN_JPEG[2:]
    assert decode_file(data, 8).shape == (8, 8, 3)
    with pytest.raises(DataLossError, match="truncated"):
        decode_file(data[:1500], 8)
