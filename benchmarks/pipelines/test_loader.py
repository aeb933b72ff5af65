"""`Loader` in the caller's thread, over arrays, queues and items that need padding.

`test_dataloader.py` has the PyTorch datasets and the worker processes.
"""

from collections import deque

import numpy as np
import pytest

import tfqueues as tfq

torch = pytest.importorskip("torch")

BATCH_SIZE = 64
PEER = "DataLoader, 0 workers"


class ScaledDataset(torch.utils.data.Dataset):
    def __init__(self, shape, count):
        self.values, self.labels = np.ones((count, *shape), np.float32), np.arange(count)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.values[index] * 0.5, self.labels[index]


def measure_epoch(measure_throughput, workload, name, loader, target=None):
    count = len(loader.dataset)
    measure_throughput(workload, name, lambda: lambda: deque(loader, 0), count, target)


@pytest.mark.parametrize("name", ["tfqueues", PEER])
@pytest.mark.parametrize(("shape", "count"), [((32,), 20_000), ((3, 64, 64), 4000)])
def test_arrays(measure_throughput, shape, count, name):
    loader_class = tfq.Loader if name == "tfqueues" else torch.utils.data.DataLoader
    loader = loader_class(ScaledDataset(shape, count), batch_size=BATCH_SIZE, shuffle=True)
    measure_epoch(measure_throughput, f"Loader, float32{list(shape)}", name, loader, 1)


def pad_sequences(items):
    return torch.nn.utils.rnn.pad_sequence(items, batch_first=True)


@pytest.mark.parametrize("name", ["tfqueues", PEER])
def test_padding(measure_throughput, name):
    lengths = np.random.default_rng(0).integers(32, 257, 20_000)
    sequences = [torch.ones(length, dtype=torch.int64) for length in lengths]
    if name == "tfqueues":
        loader = tfq.Loader(sequences, batch_size=BATCH_SIZE, pad=True)
    else:
        loader = torch.utils.data.DataLoader(sequences, BATCH_SIZE, collate_fn=pad_sequences)
    measure_epoch(measure_throughput, "Loader, 32 to 256 tokens, padded", name, loader, 1)


@pytest.mark.parametrize("name", ["tfqueues", "queue.batches"])
def test_queue(measure_throughput, name):
    count = 200_000

    def fill_queue():
        queue = tfq.FIFOQueue(None, ["float32", "int64"], [(32,), ()])
        queue.enqueue_many([np.ones((count, 32), np.float32), np.arange(count)])
        queue.close()
        is_loader = name == "tfqueues"
        batches = tfq.Loader(queue, None, BATCH_SIZE) if is_loader else queue.batches(BATCH_SIZE)
        return lambda: deque(batches, 0)

    measure_throughput("Loader over a queue, float32[32]", name, fill_queue, count, 0.75)
