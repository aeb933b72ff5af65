"""Builds PyTorch's loader and the two of tfqueues with equal arguments, and compares them."""

import multiprocessing
import statistics
import time
from contextlib import contextmanager
from operator import truediv

import pytest

import tfqueues as tfq

torch = pytest.importorskip("torch")

BATCH_SIZE = 64
PEER, NO_LOADER = "PyTorch", "no loader"


def make_loaders(dataset, worker_count, **options):
    """Return a loader of each class, by the name of its implementation."""
    from tfqueues.torch import DataLoader

    arguments = {"batch_size": BATCH_SIZE, "shuffle": True, **options}
    loaders = {
        PEER: torch.utils.data.DataLoader(dataset, num_workers=worker_count, **arguments),
        "DataLoader": DataLoader(dataset, num_workers=worker_count, **arguments),
    }
    if "persistent_workers" not in options:
        loaders["Loader"] = tfq.Loader(dataset, workers=worker_count, **arguments)
    return loaders


def measure_in_turns(functions, round_count):
    """Return a typical result of each function, from rounds in which they take turns.

    That is the median for the first function. For the others, it is that median times their median
    ratio to the first in a round, so that a slowdown of the machine cancels out.
    """
    samples = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            samples[name].append(function())
    references = next(iter(samples.values()))
    return {
        name: statistics.median(references) * statistics.median(map(truediv, values, references))
        for name, values in samples.items()
    }


def time_epoch(loader):
    started_at = time.perf_counter()
    assert sum(1 for _ in loader) == len(loader)
    return time.perf_counter() - started_at


def time_without_loader(function, indices):
    """Return the seconds in which two forked processes call `function` and discard its results."""

    def run_share(share):
        for index in share:
            function(index)

    context, started_at = multiprocessing.get_context("fork"), time.perf_counter()
    processes = [context.Process(target=run_share, args=[indices[n::2]]) for n in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    return time.perf_counter() - started_at


def format_row(label, peer_figure, seconds, target=None, peer=PEER):
    """Return a row with the speed of both classes relative to `seconds[peer]`."""
    ratios = [seconds[peer] / seconds[name] for name in ("DataLoader", "Loader") if name in seconds]
    cells = [f"{ratio:.2f}{'' if ratio >= (target or 0) else ', missed'}" for ratio in ratios]
    cells += [""] * (2 - len(cells))
    return f"| {label} | {peer_figure} | {' | '.join(cells)} | {target or ''} |"


def add_heading(add_remark):
    add_remark("| Work | Peer | `DataLoader`'s ratio | `Loader`'s ratio | Target |")
    add_remark("|---|--:|--:|--:|--:|")


@contextmanager
def use_one_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
