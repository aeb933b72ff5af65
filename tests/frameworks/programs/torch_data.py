"""A regression task whose samples carry their index, and the loaders of both packages for it."""

import numpy as np
import torch
import torch._dynamo  # An optimizer would import it in each rank.
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import tfqueues as tfq
import tfqueues.torch
from frameworks.runs import BATCH_SIZE, SAMPLE_COUNT
from tfqueues._utils.ranks import detect_rank

FEATURES = torch.from_numpy(np.random.default_rng(0).normal(size=(SAMPLE_COUNT, 3))).float()
LOADER_CLASSES = {"torch": torch.utils.data.DataLoader, "tfqueues": tfq.torch.DataLoader}


def make_sample(index, noise_scale):
    features = FEATURES[index] + (noise_scale * torch.rand(3) if noise_scale else 0)
    return {"index": index, "features": features, "labels": FEATURES[index].sum()}


class MapSamples(Dataset):
    def __init__(self, noise_scale=0):
        self.noise_scale = noise_scale

    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        return make_sample(index, self.noise_scale)


class StreamedSamples(IterableDataset):
    """Has no length. Each worker yields its part, of this rank's part if `is_sharded`."""

    def __init__(self, noise_scale=0, is_sharded=False):
        self.noise_scale, self.epoch = noise_scale, 0
        self.shard_index, self.shard_count = detect_rank() if is_sharded else (0, 1)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def list_indices(self):
        indices = np.random.default_rng(self.epoch).permutation(SAMPLE_COUNT).tolist()
        indices, worker = indices[self.shard_index :: self.shard_count], get_worker_info()
        return indices if worker is None else indices[worker.id :: worker.num_workers]

    def __iter__(self):
        return (make_sample(index, self.noise_scale) for index in self.list_indices())


class SeekableSamples(StreamedSamples):
    """Its state is the indices that remain, which are wrong for any other rank."""

    remaining_indices = loaded_indices = None

    def __iter__(self):
        indices, self.loaded_indices = self.loaded_indices, None
        self.remaining_indices = self.list_indices() if indices is None else indices
        while self.remaining_indices:
            yield make_sample(self.remaining_indices.pop(0), self.noise_scale)
        self.remaining_indices = None

    def state_dict(self):
        indices = self.remaining_indices if self.loaded_indices is None else self.loaded_indices
        return {"indices": None if indices is None else list(indices)}

    def load_state_dict(self, state):
        self.loaded_indices = None if state["indices"] is None else list(state["indices"])


def make_dataset(kind, noise_scale=0, is_sharded=False):
    if kind == "map":
        return MapSamples(noise_scale)
    return {"stream": StreamedSamples, "seekable": SeekableSamples}[kind](noise_scale, is_sharded)


def make_loader(package, kind="map", noise_scale=0, is_sharded=False, **options):
    dataset = make_dataset(kind, noise_scale, is_sharded)
    options = {"batch_size": BATCH_SIZE, "shuffle": kind == "map", **options}
    return LOADER_CLASSES[package](dataset, **options)


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 1)

    def forward(self, index, features, labels):
        predictions = self.linear(features).squeeze(1)
        return {"loss": torch.nn.functional.mse_loss(predictions, labels), "logits": predictions}


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def list_weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
