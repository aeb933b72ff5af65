"""JPEG files to augmented batches. The files show parts of scikit-learn's two photographs."""

import os
from functools import partial

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.baselines import image_pipelines

pytestmark = pytest.mark.filterwarnings("ignore:os.fork", "ignore:This DataLoader will create")

DISTINCT_FILE_COUNT = 16
# The width, height, file count and batch size of each directory.
SMALL, MEDIUM, LARGE = (500, 375, 384, 32), (1280, 960, 64, 8), (4000, 3000, 12, 2)
JPEGS, CACHED, FLOATS = "500x375 JPEGs", "500x375 JPEGs, cached", "500x375 JPEGs, to float32"
MEDIUM_JPEGS, LARGE_JPEGS = "1280x960 JPEGs", "4000x3000 JPEGs"
DATA_LOADER = "DataLoader with Pillow"
PIPELINES = {
    "tfqueues": image_pipelines.open_tfqueues,
    DATA_LOADER: image_pipelines.open_data_loader,
    "tf.data": image_pipelines.open_tf_data,
    "tf.data without antialiasing": partial(image_pipelines.open_tf_data, antialias=False),
    "SPDL": image_pipelines.open_spdl,
}
# The directory, the implementation, its options, and the target ratio for each row of the table.
SMALL_CASES = [
    (SMALL, "tfqueues", {}, {JPEGS: None}),
    (SMALL, DATA_LOADER, {}, {JPEGS: 2, CACHED: 5}),
    (SMALL, "tfqueues", {"cache_bytes": 1e9}, {CACHED: None}),
    (SMALL, "tf.data", {}, {JPEGS: 1.5, CACHED: 5}),
    (SMALL, "SPDL", {}, {JPEGS: 1.5, CACHED: 5}),
    (SMALL, "tf.data without antialiasing", {}, {JPEGS: None}),
    (SMALL, "tfqueues", {"normalizes": True}, {FLOATS: None}),
    (SMALL, DATA_LOADER, {"normalizes": True}, {FLOATS: 2}),
]
LARGER_CASES = [
    (MEDIUM, "tfqueues", {}, {MEDIUM_JPEGS: None}),
    (MEDIUM, DATA_LOADER, {}, {MEDIUM_JPEGS: 2}),
    (MEDIUM, "SPDL", {}, {MEDIUM_JPEGS: 1.5}),
    (LARGE, "tfqueues", {}, {LARGE_JPEGS: None}),
    (LARGE, DATA_LOADER, {}, {LARGE_JPEGS: 3}),
    (LARGE, "SPDL", {}, {LARGE_JPEGS: 1.5}),
]


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """The directory of each size. A large image is a mosaic, so it has a photograph's detail."""
    photographs, rng = load_sample_images().images, np.random.default_rng(0)
    mosaic = np.tile(np.concatenate(photographs, 1), (8, 4, 1))
    directories = {}
    for files in SMALL, MEDIUM, LARGE:
        width, height, file_count, _ = files
        directory = directories[files] = tmp_path_factory.mktemp("images")
        paths = [directory / f"{index % 2}/{index}.jpg" for index in range(file_count)]
        for index, path in enumerate(paths):
            path.parent.mkdir(exist_ok=True)
            if index >= DISTINCT_FILE_COUNT:
                os.link(paths[index % DISTINCT_FILE_COUNT], path)
                continue
            pixels = photographs[index % 2] if width <= 500 else mosaic
            top, left = rng.integers((52, 140))
            Image.fromarray(pixels[top : top + height, left : left + width]).save(path, quality=90)
    return directories


@pytest.mark.parametrize(
    ("files", "name", "options", "targets"), 3 * SMALL_CASES + 2 * LARGER_CASES
)
def test_pipeline(measure_throughput, directories, files, name, options, targets):
    def run_epoch():
        assert sum(map(len, iterate_batches())) == file_count

    if name == "SPDL" and not image_pipelines.has_ffmpeg():
        pytest.skip("SPDL needs FFmpeg's shared libraries")
    _, _, file_count, batch_size = files
    with PIPELINES[name](directories[files], batch_size, **options) as iterate_batches:
        measure_throughput(list(targets), name, lambda: run_epoch, file_count, targets, rounds=1)
