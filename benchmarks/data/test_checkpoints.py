"""Saving 1 GB of images, and many small arrays, against NumPy writing the same bytes."""

import os
import time

import numpy as np
import pytest

import tfqueues as tfq

IMAGE_COUNT = 6_650


@pytest.fixture(scope="module")
def images():
    noise = np.random.default_rng(0).integers(0, 256, (50, 224, 224, 3), np.uint8)
    return np.tile(noise, (IMAGE_COUNT // 50, 1, 1, 1))


def save_with_numpy(path, images):
    with open(path, "wb") as file:
        np.save(file, images)
        file.flush()
        os.fsync(file.fileno())


@pytest.mark.parametrize("implementation", ["tfqueues", "np.save and fsync"])
@pytest.mark.parametrize("layout", ["one array", "an array each", "in a queue"])
def test_saving_images(measure_throughput, images, tmp_path, layout, implementation):
    path = tmp_path / "images"
    state = {"images": images if layout == "one array" else list(images)}.copy
    if layout == "in a queue":
        queue = tfq.FIFOQueue.like(images[0], IMAGE_COUNT)
        for image in images:
            queue.enqueue(image)
        state = queue.state_dict

    def prepare():
        path.unlink(missing_ok=True)
        if implementation == "tfqueues":
            return lambda: tfq.save(path, state())
        return lambda: save_with_numpy(path, images)

    measure_throughput(
        f"save 1 GB of images, {layout}",
        implementation,
        prepare,
        IMAGE_COUNT,
        round(1 / 1.5, 2),
        rounds=3,
    )
    path.unlink()


def test_many_small_arrays(add_remark, tmp_path):
    state = list(np.ones((300_000, 8), np.float32))
    start = time.perf_counter()
    tfq.save(tmp_path / "small", state)
    saved = time.perf_counter()
    assert len(tfq.load(tmp_path / "small")) == len(state)
    loaded = time.perf_counter()
    add_remark(f"300,000 arrays: saved in {saved - start:.2f} s, loaded in {loaded - saved:.2f} s")
