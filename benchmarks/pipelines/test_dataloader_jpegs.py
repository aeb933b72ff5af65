"""JPEGs through Pillow: the rate and the memory, beside PyTorch's `DataLoader`."""

import multiprocessing
import re
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from benchmarks.baselines import jpeg_loaders
from benchmarks.harness.torch_loaders import (
    NO_LOADER,
    PEER,
    add_heading,
    format_row,
    make_loaders,
    measure_in_turns,
    time_epoch,
    time_without_loader,
    use_one_thread,
)
from benchmarks.pipelines.test_jpegs import directory as directory

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


def read_epoch(loader):
    for images, _ in loader:
        images.max()


def read_unshared_bytes(process):
    """Return the proportional set size of `process`, without its shared memory."""
    rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|File): +(\d+)", rollup)))


def measure_peak_bytes(loader):
    """Return the peak memory of a process that reads an epoch, together with its workers.

    Shared memory is counted for the whole system, because no process maps a batch that is in
    PyTorch's queue.
    """
    job = multiprocessing.get_context("fork").Process(target=read_epoch, args=[loader])
    initial_shared_bytes, peak_bytes = psutil.virtual_memory().shared, 0
    job.start()
    while job.is_alive():
        with suppress(psutil.Error, OSError):
            processes = job, *psutil.Process(job.pid).children()
            shared_bytes = psutil.virtual_memory().shared - initial_shared_bytes
            peak_bytes = max(peak_bytes, shared_bytes + sum(map(read_unshared_bytes, processes)))
        time.sleep(0.01)
    assert job.exitcode == 0
    return peak_bytes


@use_one_thread()
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_jpegs(add_remark, directory):
    add_heading(add_remark)
    paths = jpeg_loaders.list_paths(directory)
    loaders = make_loaders(jpeg_loaders.JpegDataset(paths), 2)
    functions = {NO_LOADER: partial(time_without_loader, jpeg_loaders.load_image, paths)}
    functions |= {name: partial(time_epoch, loaders[name]) for name in reversed(loaders)}
    seconds = measure_in_turns(functions, 7)
    for label, peer, target in [("2 workers", PEER, 1), ("beside no loader", NO_LOADER, 0.97)]:
        rate = f"{len(paths) / seconds[peer]:.0f} items/s"
        add_remark(format_row(f"JPEGs, {label}", rate, seconds, target, peer))
    # The earlier epochs have imported every module, which would otherwise count for each job.
    functions = {name: partial(measure_peak_bytes, loader) for name, loader in loaders.items()}
    peak_bytes = measure_in_turns(functions, 3)
    add_remark(format_row("JPEGs, peak memory", f"{peak_bytes[PEER] / 1e6:.0f} MB", peak_bytes, 1))
