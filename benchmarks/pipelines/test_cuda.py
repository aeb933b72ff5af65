"""600 KB images onto a GPU, in batches of 64."""

from functools import partial

import numpy as np
import pytest

import tfqueues as tfq
from benchmarks.harness.pipelines import BATCH_SIZE

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU."),
]

SHAPE = (224, 224, 3)
BATCHES = 64
ELEMENT_COUNT = BATCHES * BATCH_SIZE
IMAGES = [np.full(SHAPE, n, "float32") for n in range(4)] * (ELEMENT_COUNT // 4)
WORKERS = 8


def consume_batches(batches):
    for _ in batches:
        pass
    torch.cuda.synchronize()


def test_transfer(measure_throughput):
    """Measure from batches that are already filled, to exclude the producers' speed."""
    queue = tfq.FIFOQueue(4 * BATCH_SIZE, "float32", [SHAPE])
    with tfq.feed(queue, IMAGES[: 4 * BATCH_SIZE]):
        batches = list(queue.batches(BATCH_SIZE)) * (BATCHES // 4)

    def run_round():
        consume_batches(tfq.prefetch_to_device(batches, "cuda", "torch"))

    measure_throughput("slabs to a GPU", "tfqueues", lambda: run_round, ELEMENT_COUNT)


def test_pinned_copy(measure_throughput):
    host = torch.ones(BATCH_SIZE, *SHAPE).pin_memory()
    device = host.cuda()

    def run_round():
        consume_batches(device.copy_(host, non_blocking=True) for _ in range(BATCHES))

    measure_throughput("slabs to a GPU", "pinned copy", lambda: run_round, ELEMENT_COUNT, 0.9)


def test_tfqueues(measure_throughput):
    queue = tfq.FIFOQueue(4 * BATCH_SIZE, "float32", [SHAPE])

    def run_round():
        with (
            tfq.feed(queue, IMAGES, np.asarray, WORKERS, close=False),
            tfq.prefetch_to_device(queue.batches(BATCH_SIZE), "cuda", "torch") as batches,
        ):
            consume_batches(next(batches) for _ in range(BATCHES))

    measure_throughput("images to a GPU", "tfqueues", lambda: run_round, ELEMENT_COUNT)


def test_loader(measure_throughput):
    options = {"workers": WORKERS, "processes": False, "device": "cuda", "engine": "torch"}
    loader = tfq.Loader(IMAGES, None, BATCH_SIZE, **options)
    measure_throughput(
        "a Loader's images to a GPU",
        "tfqueues",
        lambda: partial(consume_batches, loader),
        ELEMENT_COUNT,
    )


@pytest.mark.parametrize("workers", [0, 4, WORKERS, 14])
def test_data_loader(measure_throughput, workers):
    loader = torch.utils.data.DataLoader(
        IMAGES, BATCH_SIZE, num_workers=workers, pin_memory=True, persistent_workers=workers > 0
    )

    def run_round():
        consume_batches(batch.to("cuda", non_blocking=True) for batch in loader)

    workloads = ["images to a GPU", "a Loader's images to a GPU"]
    measure_throughput(
        workloads,
        f"DataLoader(pin_memory=True), {workers} workers",
        lambda: run_round,
        ELEMENT_COUNT,
        1,
        5,
    )


def test_jax(measure_throughput):
    pytest.importorskip("jax")
    queue = tfq.FIFOQueue(4 * BATCH_SIZE, "float32", [SHAPE])
    with tfq.feed(queue, IMAGES[: 4 * BATCH_SIZE]):
        slabs = list(queue.batches(BATCH_SIZE)) * (BATCHES // 4)

    def run_round():
        consume_batches(tfq.prefetch_to_device(slabs, "cuda", "jax"))

    measure_throughput("slabs to a GPU, JAX", "tfqueues", lambda: run_round, ELEMENT_COUNT)


def test_jax_device_put(measure_throughput):
    jax = pytest.importorskip("jax")
    batches = [np.array(IMAGES[:BATCH_SIZE]) for _ in range(4)] * (BATCHES // 4)

    def run_round():
        consume_batches(jax.device_put(batch).block_until_ready() for batch in batches)

    measure_throughput("slabs to a GPU, JAX", "device_put", lambda: run_round, ELEMENT_COUNT)
