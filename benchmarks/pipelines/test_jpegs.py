"""Decoding and augmenting JPEGs of 500 by 375, cut from scikit-learn's two photographs."""

import subprocess
import sys
import time
from contextlib import suppress
from itertools import product

import numpy as np
import psutil
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.baselines import jpeg_loaders

WORKLOAD = "JPEGs"
FILE_COUNT = 1536
REPETITIONS, ROUNDS = 3, 2
pytestmark = pytest.mark.filterwarnings("ignore:os.fork", "ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("jpegs"), np.random.default_rng(0)
    photographs = load_sample_images().images
    for number in range(FILE_COUNT):
        top, left = rng.integers((52, 140))
        pixels = photographs[number % 2][top : top + 375, left : left + 500]
        Image.fromarray(pixels).save(directory / f"{number}.jpg", quality=90)
    return directory


@pytest.mark.parametrize(
    ("repetition", "name"), list(product(range(REPETITIONS), jpeg_loaders.LOADERS))
)
def test_loader(measure_throughput, directory, repetition, name):
    def run_epoch():
        assert sum(len(labels) for _, labels in batches()) == FILE_COUNT

    with jpeg_loaders.LOADERS[name](jpeg_loaders.list_paths(directory)) as batches:
        target = None if "tfqueues" in name else 0.95 if "no queue" in name else 1
        measure_throughput(WORKLOAD, name, lambda: run_epoch, FILE_COUNT, target, ROUNDS)


def measure_peak_megabytes(name, directory):
    """Return the peak proportional set size in MB, which counts each shared page once."""
    job, peak = psutil.Popen([sys.executable, jpeg_loaders.__file__, name, directory]), 0
    while job.poll() is None:
        with suppress(psutil.Error):
            process_tree = job, *job.children(recursive=True)
            peak = max(peak, sum(process.memory_full_info().pss for process in process_tree))
        time.sleep(0.1)
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, name)
    return peak / 1e6


def test_memory(add_remark, directory):
    for name in "tfqueues", "tfqueues on threads", "DataLoader, 2 workers":
        megabytes = measure_peak_megabytes(name, directory)
        add_remark(f"Peak memory of all processes, {name}: {megabytes:.0f} MB")
