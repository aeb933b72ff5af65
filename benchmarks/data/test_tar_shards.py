"""Complete epochs over tar shards, to batches of undecoded members, against WebDataset."""

import numpy as np
import pytest

from tfqueues.data import read_tar

webdataset = pytest.importorskip("webdataset")

WORKERS = 2
TARGET = 2
BATCH_SIZE = 64


@pytest.fixture(
    scope="module", params=[(110_000, 500), (2000, 2000)], ids=["110 kB samples", "2 kB samples"]
)
def tar_files(request, tmp_path_factory):
    (size, count), rng = request.param, np.random.default_rng(0)
    directory = tmp_path_factory.mktemp("tar")
    paths = [str(directory / f"{index}.tar") for index in range(4)]
    for path in paths:
        with webdataset.TarWriter(path) as writer:
            for index in range(count):
                writer.write({"__key__": f"{index:06}", "jpg": rng.bytes(size), "cls": b"7"})
    return f"tar shards, {size // 1000} kB samples", paths, count * len(paths)


def measure_epoch(measure_throughput, tar_files, name, batches, target=None, rounds=3):
    workload, _, count = tar_files

    def run_round():
        assert sum(len(images) for images, _ in batches()) == count

    measure_throughput(workload, name, lambda: run_round, count, target, rounds)


def test_tfqueues(measure_throughput, tar_files):
    dataset = read_tar(tar_files[1], workers=WORKERS).batch(BATCH_SIZE)

    def iterate_batches():
        return ((batch["jpg"], batch["cls"]) for batch in dataset)

    measure_epoch(measure_throughput, tar_files, "tfqueues", iterate_batches, rounds=9)


@pytest.mark.parametrize("worker_count", [WORKERS, 0])
def test_webdataset(measure_throughput, tar_files, worker_count):
    loader = webdataset.WebLoader(
        webdataset.WebDataset(tar_files[1], shardshuffle=False)
        .to_tuple("jpg", "cls")
        .batched(BATCH_SIZE),
        batch_size=None,
        num_workers=worker_count,
        persistent_workers=bool(worker_count),
    )
    name = "WebDataset" if worker_count else "WebDataset, no worker processes"
    measure_epoch(measure_throughput, tar_files, name, loader.__iter__, TARGET)
