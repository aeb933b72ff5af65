"""`tfqueues.torch.DataLoader` and `Loader` beside PyTorch's `DataLoader`, with equal arguments."""

import random
from functools import cache, partial

import pytest

from benchmarks.harness.torch_loaders import (
    NO_LOADER,
    PEER,
    add_heading,
    format_row,
    make_loaders,
    measure_in_turns,
    time_epoch,
    time_without_loader,
)

torch_datasets = pytest.importorskip("benchmarks.baselines.torch_datasets")
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")

ROUNDS = 5
# For each workload: its dataset, its other arguments, and the target with 2 workers.
WORKLOADS = {
    "TensorDataset": (partial(torch_datasets.make_tensor_dataset, 48_000), {}, 5),
    "small tensors": (partial(torch_datasets.SmallTensors, 48_000), {}, 5),
    "Hugging Face tensors": (partial(torch_datasets.make_token_dataset, 9600, True), {}, 2),
    "Hugging Face lists, padded in Python": (
        partial(torch_datasets.make_token_dataset, 4800, False),
        {"collate_fn": torch_datasets.pad_tokens},
        2,
    ),
    "600 KB views": (partial(torch_datasets.FloatImages, 1536, False), {}, 3),
    "600 KB new tensors": (partial(torch_datasets.FloatImages, 1536, True), {}, 3),
}


@cache
def get_dataset(workload):
    if "Hugging Face" in workload:
        pytest.importorskip("datasets")
    return WORKLOADS[workload][0]()


def test_heading(add_remark):
    add_heading(add_remark)


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("worker_count", [2, 0])
def test_epoch(add_remark, workload, worker_count):
    dataset, (_, options, target) = get_dataset(workload), WORKLOADS[workload]
    loaders = make_loaders(dataset, worker_count, **options)
    functions = {name: partial(time_epoch, loader) for name, loader in loaders.items()}
    if worker_count and workload == "small tensors":
        indices = random.Random(0).sample(range(len(dataset)), len(dataset))
        functions[NO_LOADER] = partial(time_without_loader, dataset.__getitem__, indices)
    seconds = measure_in_turns(functions, ROUNDS)
    rates = {name: f"{len(dataset) / value / 1e3:.1f} k items/s" for name, value in seconds.items()}
    label = f"{workload}, {worker_count} workers"
    add_remark(format_row(label, rates[PEER], seconds, target if worker_count else 1))
    if NO_LOADER in seconds:
        label = "the same, beside no loader"
        add_remark(format_row(label, rates[NO_LOADER], seconds, peer=NO_LOADER))


@pytest.mark.parametrize(
    "class_name", ["DataCollatorWithPadding", "DataCollatorForLanguageModeling"]
)
def test_transformers_collator(add_remark, class_name):
    transformers = pytest.importorskip("transformers")
    dataset = get_dataset("Hugging Face lists, padded in Python")
    collator = getattr(transformers, class_name)(torch_datasets.make_tokenizer())
    loaders = make_loaders(dataset, 2, collate_fn=collator)
    functions = {name: partial(time_epoch, loader) for name, loader in loaders.items()}
    seconds = measure_in_turns(functions, ROUNDS)
    rate = f"{len(dataset) / seconds[PEER] / 1e3:.1f} k items/s"
    add_remark(format_row(f"Hugging Face lists, `{class_name}`, 2 workers", rate, seconds, 2))


@pytest.mark.parametrize("workload", ["TensorDataset", "small tensors", "600 KB new tensors"])
def test_persistent_epoch(add_remark, workload):
    dataset, (_, options, target) = get_dataset(workload), WORKLOADS[workload]
    loaders = make_loaders(dataset, 2, persistent_workers=True, **options)
    functions = {name: partial(time_epoch, loader) for name, loader in loaders.items()}
    seconds = measure_in_turns(functions, ROUNDS)
    rate = f"{len(dataset) / seconds[PEER] / 1e3:.1f} k items/s"
    add_remark(format_row(f"{workload}, 2 persistent workers", rate, seconds, target))
