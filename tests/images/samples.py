"""Sample images, and Pillow's version of what `decode_images` computes."""

import functools
import importlib.util
import io
from pathlib import Path

import numpy as np
import pytest

from tfqueues.data import Dataset

pytest.importorskip("cykooz_resizer")
pytest.importorskip("simplejpeg")
Image = pytest.importorskip("PIL.Image")


@functools.cache
def load_photograph(name="china"):
    """Return a 640x427 photograph of scikit-learn's, without the time to import the package."""
    if (spec := importlib.util.find_spec("sklearn")) is None:
        pytest.skip("scikit-learn is not installed")
    return Image.open(Path(spec.origin).parent / f"datasets/images/{name}.jpg").convert("RGB")


def make_noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, image_format, **options
    )
    return file.getvalue()


def make_dataset(files):
    return Dataset.from_list([{"image": data, "label": index} for index, data in enumerate(files)])


def decode_file(data, size, **options):
    [element] = make_dataset([data]).decode_images(size, workers=0, **options)
    return element["image"]


def crop_with_pillow(image, size, resize=None):
    """Resize the shorter side to `resize`, and crop the central square, as torchvision does."""
    if isinstance(image, bytes):
        image = Image.open(io.BytesIO(image)).convert("RGB")
    width, height = (int((resize or size) * length / min(image.size)) for length in image.size)
    top, left = round((height - size) / 2), round((width - size) / 2)
    resized = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    return resized[top : top + size, left : left + size]


def compute_errors(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, np.uint8)
    return np.abs(actual.astype(int) - expected)


def write_files(directory, files):
    """Write the dict `files` of relative paths and contents, and return `directory`."""
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


def write_classes(directory, count, height=20, width=24):
    """Write `count` different JPEGs, each in a class of its own."""
    files = {
        f"{index:03}/image.jpg": encode_image(make_noise(height, width, index), "JPEG")
        for index in range(count)
    }
    return write_files(directory, files)
