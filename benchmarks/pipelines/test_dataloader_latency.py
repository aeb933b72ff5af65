"""The time to the first batch, and the time of a step, beside PyTorch's `DataLoader`."""

import multiprocessing
import time
from contextlib import contextmanager
from functools import partial

import pytest

from benchmarks.harness.torch_loaders import (
    BATCH_SIZE,
    PEER,
    add_heading,
    format_row,
    make_loaders,
    measure_in_turns,
    torch,
    use_one_thread,
)

torch_datasets = pytest.importorskip("benchmarks.baselines.torch_datasets")
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")

# Short turns, because the machine's speed varies more within a second than the loaders differ.
TURN_COUNT, STEPS_PER_TURN = 50, 10
DATASETS = {
    "small tensors": partial(torch_datasets.SmallTensors, 48_000),
    "600 KB new tensors": partial(torch_datasets.FloatImages, 1536, True),
}


def test_heading(add_remark):
    add_heading(add_remark)


def time_first_batch(loader):
    started_at = time.perf_counter()
    iterator = iter(loader)
    next(iterator)
    return time.perf_counter() - started_at


@pytest.mark.parametrize("workload", DATASETS)
@pytest.mark.parametrize(("worker_count", "shuffle"), [(2, True), (0, True), (0, False)])
def test_first_batch(add_remark, workload, worker_count, shuffle):
    loaders = make_loaders(DATASETS[workload](), worker_count, shuffle=shuffle)
    functions = {name: partial(time_first_batch, x) for name, x in loaders.items()}
    seconds = measure_in_turns(functions, 7 if worker_count else 15 if "KB" in workload else 101)
    label = f"first batch of {workload}, {worker_count} workers{'' if shuffle else ', in order'}"
    add_remark(format_row(label, f"{seconds[PEER] * 1e3:.2f} ms", seconds, 1))


def run_step(features):
    """Run 400 small operations, which hold the GIL for most of their time."""
    for _ in range(200):
        features = torch.tanh(features * 0.5)


def time_steps(batches):
    """Return the mean seconds of a turn's steps, each with its `next`."""
    started_at = time.perf_counter()
    for _ in range(STEPS_PER_TURN):
        run_step(next(batches)[0])
    return (time.perf_counter() - started_at) / STEPS_PER_TURN


def load_on_request(dataset, step_count):
    """Load one batch for each step that the parent process reports."""
    while True:
        step_count.acquire()
        torch.utils.data.default_collate([dataset[index] for index in range(BATCH_SIZE)])


class PreloadedBatches(list):
    """Preloaded batches, beside a process that does the work of loading each of them."""

    step_count = None

    def __iter__(self):
        for batch in super().__iter__():
            self.step_count.release()
            yield batch


@contextmanager
def preload_beside_busy_process(dataset):
    context = multiprocessing.get_context("fork")
    batches = PreloadedBatches(torch.utils.data.DataLoader(dataset, BATCH_SIZE))
    batches.step_count = context.Semaphore(0)
    process = context.Process(target=load_on_request, args=(dataset, batches.step_count))
    process.start()
    try:
        yield batches
    finally:
        process.kill()
        process.join()


@pytest.mark.parametrize("worker_count", [2, 0])
def test_step_of_small_operations(add_remark, worker_count):
    dataset = torch_datasets.PurePython(TURN_COUNT * STEPS_PER_TURN * BATCH_SIZE)
    with use_one_thread(), preload_beside_busy_process(dataset) as preloaded:
        sources = {"preloaded": preloaded} if worker_count else {}
        sources |= make_loaders(dataset, worker_count)
        functions = {name: partial(time_steps, iter(source)) for name, source in sources.items()}
        seconds = measure_in_turns(functions, TURN_COUNT)
    label = f"400 small operations, {worker_count} workers"
    add_remark(format_row(label, f"{seconds[PEER] * 1e3:.2f} ms", seconds, 1))
    if worker_count:
        label, figure = "the same, beside preloaded batches", f"{seconds['preloaded'] * 1e3:.2f} ms"
        add_remark(format_row(label, figure, seconds, 0.95, "preloaded"))
