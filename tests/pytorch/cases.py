"""Generated datasets and options, and the comparison of batches."""

import random
from collections import namedtuple
from collections.abc import Mapping

import numpy as np
import pytest

torch = pytest.importorskip("torch")
data = torch.utils.data

Pair = namedtuple("Pair", ["first", "second"])


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draw_from_every_generator():
    return [random.random(), float(np.random.randn()), torch.rand(()).item()]


def describe(value):
    """Return a value whose equality covers the types, dtypes, shapes and bits of a batch."""
    if isinstance(value, torch.Tensor):
        raw = value.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.shape, value.requires_grad, raw
    if isinstance(value, np.ndarray | np.number):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return type(value), [(key, describe(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(describe, value))
    return type(value), value


ITEM_MAKERS = [
    lambda index: index,
    lambda index: (torch.rand(3) + index, index, f"item {index}"),
    lambda index: {"index": np.int32(index), "draws": draw_from_every_generator()},
    lambda index: Pair(np.random.rand(70, 70) + index, np.float32(index)),
    lambda index: [torch.full((9000,), index, dtype=torch.bfloat16), index % 2 == 0],
    lambda index: (torch.rand(40, 50, 3).permute(2, 0, 1), np.arange(4).reshape(2, 2).T * index),
]


class MapDataset(data.Dataset):
    def __init__(self, length, make_item=ITEM_MAKERS[0]):
        self.length, self.make_item = length, make_item

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make_item(int(index))


class BulkDataset(MapDataset):
    def __getitems__(self, indices):
        return [self.make_item(int(index) + 1000) for index in indices]


class OwnGeneratorDataset(MapDataset):
    """Creates its generator on first use."""

    rng = None

    def __getitem__(self, index):
        if self.rng is None:
            self.rng = np.random.default_rng(5)
        return super().__getitem__(index), self.rng.random()


class ShardedStream(data.IterableDataset):
    """Has shards of unequal lengths, in a random order."""

    def __init__(self, length, make_item=ITEM_MAKERS[0]):
        self.length, self.make_item = length, make_item

    def list_indices(self):
        if (info := data.get_worker_info()) is None:
            return list(range(self.length))
        return [i for i in range(self.length) if min(i % 4, info.num_workers - 1) == info.id]

    def __iter__(self):
        indices = self.list_indices()
        while indices:
            yield self.make_item(indices.pop(random.randrange(len(indices))))


class SeekableStream(ShardedStream):
    position = 0

    def __iter__(self):
        for index in self.list_indices()[self.position :]:
            self.position += 1
            yield self.make_item(index)
        self.position = 0

    def state_dict(self):
        return {"position": np.int64(self.position)}

    def load_state_dict(self, state):
        self.position = int(state["position"])


class LazyBatchSampler:
    """Draws each batch when it is read, from a generator that the step uses too."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        indices = list(range(self.length))
        while indices:
            random.shuffle(indices)
            yield [indices.pop() for _ in range(min(len(indices), random.randint(1, 4)))]


class EagerSampler:
    """Draws its order in `iter`, and counts the calls."""

    def __init__(self, length):
        self.length, self.epoch = length, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(np.random.permutation(self.length), self.epoch))


def collate_with_noise(items):
    return {"batch": data.default_collate(items), "noise": torch.rand(9000), "count": len(items)}


def reseed_numpy(worker_id):
    np.random.seed((torch.initial_seed() + 7 * worker_id) % 2**32)


def make_arguments(case_number):
    """Return new arguments of a `DataLoader`, which depend only on `case_number`."""
    rng = random.Random(case_number)
    length, make_item = rng.choice([1, 7, 12, 23]), rng.choice(ITEM_MAKERS)
    dataset = rng.choice(
        [
            *(cls(length, make_item) for cls in [MapDataset, BulkDataset, OwnGeneratorDataset]),
            *(cls(length, make_item) for cls in [ShardedStream, SeekableStream]),
            data.TensorDataset(torch.arange(length), torch.arange(length * 3000.0).view(-1, 3000)),
            data.Subset(data.TensorDataset(torch.arange(99)), rng.sample(range(-99, 99), length)),
        ]
    )
    generator = rng.choice([None, torch.Generator().manual_seed(case_number)])
    arguments = {
        "dataset": dataset,
        "generator": generator,
        "num_workers": rng.choice([0, 0, 1, 2]),
    }
    arguments["batch_size"] = rng.choice([None, 1, 3, 4, 4])
    if arguments["batch_size"] is not None:
        arguments["drop_last"] = rng.random() < 0.3
        arguments["collate_fn"] = rng.choice([None, None, collate_with_noise])
    if arguments["num_workers"]:
        arguments["persistent_workers"] = rng.random() < 0.5
        arguments["prefetch_factor"] = rng.choice([None, None, 1, 3])
        arguments["worker_init_fn"] = rng.choice([None, reseed_numpy])
    if isinstance(dataset, data.IterableDataset):
        return arguments
    return arguments | rng.choice(
        [
            {},
            {"shuffle": True},
            {"shuffle": True},
            {"sampler": data.RandomSampler(dataset, True, 70, generator)},
            {"sampler": data.WeightedRandomSampler([1.0] * length, 9, generator=generator)},
            {"sampler": data.DistributedSampler(dataset, 2, 1)},
            {"sampler": EagerSampler(length)},
            {"batch_sampler": LazyBatchSampler(length), "batch_size": 1, "drop_last": False},
        ]
    )


def train(loader, step_counts):
    """Return the batches and the step's own draws, for epochs of at most these many steps."""
    record = []
    for step_count in step_counts:
        for step, batch in enumerate(loader, 1):
            record.append((describe(batch), draw_from_every_generator()))
            if step == step_count:
                break
        record.append("end of epoch")
    return record
