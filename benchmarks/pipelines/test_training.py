"""Training on a GPU, end to end: ResNet-18 on JPEGs, and a small transformer.

With `--benchmark-disable`, each case runs once at a tiny size, on the CPU if there is no GPU.
"""

import time
from collections import deque
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

import tfqueues as tfq
from benchmarks.harness.torch_loaders import measure_in_turns

torch = pytest.importorskip("torch")
tfqueues_torch = pytest.importorskip("tfqueues.torch")
training = pytest.importorskip("benchmarks.harness.training")
pytestmark = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*pin_memory"),
]

PINNED_LOADER, PRELOADED = "DataLoader(pin_memory=True)", "preloaded batches"


class Size(NamedTuple):
    """The size of a workload. `extent` is the side of an image, or the length of a sequence."""

    batch_size: int
    step_count: int
    extent: int
    worker_count: int
    round_count: int

    @property
    def sample_count(self):
        return self.batch_size * self.step_count


class Trainer:
    """Trains one model in bfloat16, on sources of batches that take turns."""

    def __init__(self, model, device, size):
        self.model, self.device, self.size = model.to(device), device, size
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def time_epoch(self, make_batches):
        """Return the seconds for the batches of `make_batches()`, which itself is not timed."""
        batches, step_count = make_batches(), 0
        started_at = time.perf_counter()
        for batch in batches:
            batch = {name: x.to(self.device, non_blocking=True) for name, x in batch.items()}
            with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
                loss = self.model(**batch)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            step_count += 1
        assert step_count == self.size.step_count
        assert loss.isfinite()  # This waits for the device.
        return time.perf_counter() - started_at

    def measure_rates(self, sources):
        """Return the samples per second of each source, after an epoch that starts its workers."""
        functions = {name: partial(self.time_epoch, source) for name, source in sources.items()}
        measure_in_turns(functions, 1)
        seconds = measure_in_turns(functions, self.size.round_count)
        return {name: self.size.sample_count / value for name, value in seconds.items()}

    def make_loader_sources(self, dataset):
        """Return both loaders. PyTorch's is first, because a fork unpins the other's memory."""
        size = self.size
        options = {"shuffle": True, "num_workers": size.worker_count, "persistent_workers": True}
        peer = torch.utils.data.DataLoader(dataset, size.batch_size, pin_memory=True, **options)
        loader = tfqueues_torch.DataLoader(dataset, size.batch_size, device=self.device, **options)
        return {PINNED_LOADER: lambda: peer, "tfqueues": lambda: loader}

    def make_preloaded_source(self, dataset):
        batch = next(iter(torch.utils.data.DataLoader(dataset, self.size.batch_size)))
        batch = {name: tensor.to(self.device) for name, tensor in batch.items()}
        return lambda: [batch] * self.size.step_count


def add_rows(add_remark, workload, rate, peer_rates):
    for name in filter(peer_rates.__contains__, [PINNED_LOADER, PRELOADED]):
        ratio = rate / peer_rates[name]
        target = "" if name == PRELOADED else "1" if ratio >= 1 else "1, missed"
        figures = f"{rate / 1e3:.1f} k | {name} | {peer_rates[name] / 1e3:.1f} k | {ratio:.2f}"
        add_remark(f"| {workload} | {figures} | {target} |")


@pytest.fixture(scope="module")
def is_tiny(pytestconfig):
    return pytestconfig.getoption("benchmark_disable")


@pytest.fixture(scope="module")
def device(is_tiny):
    if not torch.cuda.is_available() and not is_tiny:
        pytest.skip("There is no GPU.")
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def resnet(device, is_tiny):
    size = Size(2, 2, 32, 2, 1) if is_tiny else Size(128, 84, 224, 14, 3)
    return Trainer(training.ResNet18(), device, size)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory, resnet):
    """JPEGs of 500 by 375 from scikit-learn's two photographs, in a directory for each class."""
    directory, rng = tmp_path_factory.mktemp("jpegs"), np.random.default_rng(0)
    photographs = load_sample_images().images
    for number in range(2 * resnet.size.batch_size):
        top, left = rng.integers((52, 140))
        path = directory / str(number % training.CLASS_COUNT) / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        pixels = photographs[number % 2][top : top + 375, left : left + 500]
        Image.fromarray(pixels).save(path, quality=90)
    return directory


def make_jpeg_dataset(directory, size, is_normalized):
    paths = sorted(directory.glob("*/*.jpg"))
    return training.JpegDataset(paths, size.sample_count, size.extent, is_normalized)


def test_heading(add_remark):
    add_remark("| Work | tfqueues | Peer | Peer's rate | Ratio | Target |")
    add_remark("|---|--:|---|--:|--:|---|")


def test_transformer(add_remark, device, is_tiny):
    size = Size(2, 2, 8, 2, 1) if is_tiny else Size(64, 24, 256, 4, 7)
    trainer = Trainer(training.LanguageModel(size.extent), device, size)
    dataset = training.TokenDataset(size.sample_count, size.extent)
    sources = trainer.make_loader_sources(dataset)
    rates = trainer.measure_rates(sources | {PRELOADED: trainer.make_preloaded_source(dataset)})
    add_rows(add_remark, "transformer", rates["tfqueues"], rates)


def test_resnet_on_float32(add_remark, resnet, image_directory):
    dataset = make_jpeg_dataset(image_directory, resnet.size, is_normalized=True)
    rates = resnet.measure_rates(resnet.make_loader_sources(dataset))
    add_rows(add_remark, "ResNet-18, float32 from the dataset", rates["tfqueues"], rates)


def test_resnet_on_uint8(add_remark, resnet, image_directory):
    dataset = make_jpeg_dataset(image_directory, resnet.size, is_normalized=False)
    sources = resnet.make_loader_sources(dataset)
    rates = resnet.measure_rates(sources | {PRELOADED: resnet.make_preloaded_source(dataset)})
    add_rows(add_remark, "ResNet-18, uint8 from the dataset", rates["tfqueues"], rates)


def test_resnet_on_decode_images(add_remark, resnet, image_directory):
    for module_name in "simplejpeg", "cykooz_resizer":
        pytest.importorskip(module_name)
    size = resnet.size
    files = tfq.data.read_image_directory(image_directory)
    images = (
        files.shuffle(len(files))
        .repeat()
        .decode_images(size.extent, "random", flip=True, workers=size.worker_count)
        .batch(size.batch_size)
    )
    dataset = make_jpeg_dataset(image_directory, size, is_normalized=False)

    def iter_epoch_batches():  # As a generator, it starts the workers while it is timed.
        epoch_images = images.take(size.step_count)
        with tfq.prefetch_to_device(epoch_images, resnet.device, "torch") as epoch_batches:
            yield from epoch_batches

    with tfq.prefetch_to_device(images, resnet.device, "torch") as batches:

        def make_continued_batches():
            # Each worker has two batches ready when the turn starts, and so has each later stage.
            deque(islice(batches, 2 * size.worker_count + 6), 0)
            return islice(batches, size.step_count)

        sources = {
            PINNED_LOADER: resnet.make_loader_sources(dataset)[PINNED_LOADER],
            "new workers for each epoch": iter_epoch_batches,
            "steady state": make_continued_batches,
            PRELOADED: resnet.make_preloaded_source(dataset),
        }
        rates = resnet.measure_rates(sources)
    for name in "steady state", "new workers for each epoch":
        add_rows(add_remark, f"ResNet-18, `decode_images`, {name}", rates[name], rates)
