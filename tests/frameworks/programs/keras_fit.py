"""Keras on the PyTorch backend, which wraps the model in DDP in a job of several ranks."""

import keras
import torch

import tfqueues as tfq
from frameworks.programs.keras_model import FEATURES, LABELS, fit_model, make_model
from frameworks.programs.torch_data import LOADER_CLASSES
from frameworks.runs import BATCH_SIZE, SAMPLE_COUNT
from tfqueues.frameworks.keras import DataAdapter


class AugmentedSamples(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        return FEATURES[index], torch.from_numpy(LABELS[index]) + torch.rand(1)


def make_loader(package, worker_count):
    dataset = AugmentedSamples()
    sampler = torch.utils.data.DistributedSampler(dataset)
    return LOADER_CLASSES[package](dataset, BATCH_SIZE, sampler=sampler, num_workers=worker_count)


def compare(directory, worker_count):
    """Return the runs on PyTorch's loader and on ours, each passed to `fit` directly."""
    loaders = [make_loader(package, worker_count) for package in LOADER_CLASSES]
    return [fit_model(make_model(), loader, loader) for loader in loaders]


def resume(directory, source_kind, failing_step):
    """Return the runs without a failure, up to the failure, and after it."""

    def make_data():
        if source_kind == "DataLoader":
            return DataAdapter(make_loader("tfqueues", 1))
        if source_kind == "Loader":
            arrays = FEATURES, LABELS
            loader = tfq.Loader(arrays, batch_size=BATCH_SIZE, shuffle=True, seed=0, shard=True)
            return DataAdapter(loader)
        dataset = tfq.data.Dataset.from_tensor_slices((FEATURES, LABELS))
        return DataAdapter(dataset.shuffle(SAMPLE_COUNT, seed=0).batch(BATCH_SIZE), shard=True)

    runs = []
    for backup_directory, step in (None, None), (directory, failing_step), (directory, None):
        runs.append(fit_model(make_model(), make_data(), None, backup_directory, step))
        torch.distributed.barrier()
    return runs


def resume_after_failure_on_one_rank(directory, failing_step):
    """Return the uninterrupted run, and a resume for which rank 1 lacks the last backup."""
    dataset = tfq.data.Dataset.from_tensor_slices((FEATURES, LABELS)).batch(BATCH_SIZE)
    expected = fit_model(make_model(), DataAdapter(dataset, shard=True))
    fit_model(make_model(), DataAdapter(dataset, shard=True), None, directory, failing_step)
    if torch.distributed.get_rank() == 1:
        (directory / f"backup-{failing_step}-rank-1-of-2.npz").unlink()
    torch.distributed.barrier()
    return expected, fit_model(make_model(), DataAdapter(dataset, shard=True), None, directory)


def train_on_unsharded_dataset(directory, uses_distribution=False, batch_count=-1, **options):
    """Return the run, or the message of the error."""
    if uses_distribution:
        keras.distribution.set_distribution(keras.distribution.DataParallel())
    dataset = tfq.data.Dataset.from_tensor_slices((FEATURES, LABELS))
    dataset = dataset.shuffle(SAMPLE_COUNT, seed=0).batch(BATCH_SIZE).take(batch_count)
    try:
        return fit_model(make_model(), DataAdapter(dataset, **options))
    except tfq.errors.InvalidArgumentError as error:
        return str(error)
