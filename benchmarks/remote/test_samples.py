"""A `SampleStore` beside TransferQueue, and with ten times the stored rows or waiting takers."""

import importlib.util
import multiprocessing
import signal
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from support.ray_cluster import get_node_options
from support.waiting import wait_until

import tfqueues as tfq
from benchmarks.baselines.sample_queue import make_transfer_queue_cycle, start_transfer_queue
from tfqueues.errors import OutOfRangeError
from tfqueues.remote import on_ray, remove_from_ray

GROUP_SIZE = 8
COLUMNS = {
    "response": ("int64", (None,)),
    "image": ("uint8", (592, 592, 3)),
    "patches": ("uint8", (None, 1024)),
    "reward": ("float32", ()),
}
# The columns of a put, and the target.
WORKLOADS = {
    "ragged tokens": (["response"], 20),
    "1 MB images": (["response", "image"], 3),
    "1 MB ragged images": (["response", "patches"], 3),
}
LOCATIONS = "in another process", "on another Ray node"


def make_columns(names, row_count):
    rng = np.random.default_rng(0)
    makers = {
        "response": lambda: [np.arange(size) for size in rng.integers(64, 1025, row_count)],
        "image": lambda: np.ones((row_count, *COLUMNS["image"][1]), np.uint8),
        "patches": lambda: [
            np.ones((n, 1024), np.uint8) for n in rng.integers(768, 1281, row_count)
        ],
    }
    return {name: makers[name]() for name in names}


def make_arguments(names):
    columns = {name: COLUMNS[name] for name in (*names, "reward")}
    return {
        "capacity": 200_000,
        "columns": columns,
        "tasks": {"score": names, "train": list(columns)},
        "group_size": {"train": GROUP_SIZE},
        "max_staleness": 1,
    }


def make_store(names):
    return tfq.SampleStore(**make_arguments(names))


def make_cycle(store, columns):
    row_count = len(columns["response"])
    groups = [f"prompt-{index // GROUP_SIZE}" for index in range(row_count)]
    rewards = np.ones(row_count, np.float32)

    def run_cycle():
        store.put_samples(columns, groups)
        with store.take_samples("score", row_count) as batch:
            assert all(len(batch[name]) == row_count for name in columns)
            store.update_samples(batch.keys, {"reward": rewards})
        with store.take_samples("train", row_count) as batch:
            assert all(len(batch[name]) == row_count for name in (*columns, "reward"))

    return run_cycle


def repeat_call(function, count):
    def run_round():
        for _ in range(count):
            function()

    return lambda: run_round


# The targets of the next two tests are log(n) / log(10 n).
@pytest.mark.parametrize("stored_count", [10_000, 100_000])
@pytest.mark.parametrize("turn", range(5))
def test_stored_rows(measure_throughput, turn, stored_count):
    store, columns = make_store(["response"]), {"response": np.ones((GROUP_SIZE, 64), int)}
    for index in range(stored_count // GROUP_SIZE):
        store.put_samples(columns, index)
    name = "tfqueues" if stored_count == 100_000 else "10,000 rows"
    prepare = repeat_call(make_cycle(store, columns), 500)
    measure_throughput("100,000 stored rows", name, prepare, 500 * GROUP_SIZE, 0.8, rounds=2)


@pytest.mark.parametrize("interface", ["threads", "threads with a handle"])
@pytest.mark.parametrize("taker_count", [10, 100])
@pytest.mark.parametrize("turn", range(3))
def test_waiting_takers(measure_throughput, turn, interface, taker_count):
    """Each put wakes one of the waiting takers, and the producer waits for that one's update."""
    store, columns = make_store(["response"]), make_columns(["response"], GROUP_SIZE)
    handle, rewards = store if interface == "threads" else tfq.share(store), np.ones(GROUP_SIZE)

    def score_batches():
        with suppress(OutOfRangeError):
            while True:
                with handle.take_samples("score") as batch:
                    handle.update_samples(batch.keys, {"reward": rewards})

    def run_cycle():
        store.put_samples(columns)
        store.take_samples("train").finish()

    takers = [threading.Thread(target=score_batches) for _ in range(taker_count)]
    with store:
        for taker in takers:
            taker.start()
        wait_until(lambda: store.statistics().consumers_waiting == taker_count)
        name = "tfqueues" if taker_count == 100 else "10 takers"
        label, prepare = f"100 waiting takers, {interface}", repeat_call(run_cycle, 300)
        measure_throughput(label, name, prepare, 300 * GROUP_SIZE, 0.5, rounds=2)
    for taker in takers:
        taker.join()


def serve_store(names, sender):
    sender.send(handle := tfq.share(make_store(names)))
    while handle:
        signal.pause()


@contextmanager
def open_store(location, names):
    if location == "on another Ray node":
        options = get_node_options("far")
        yield (store := on_ray(tfq.SampleStore, **make_arguments(names), ray_options=options))
        remove_from_ray(store)
        return
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    owner = context.Process(target=serve_store, args=(names, sender), daemon=True)
    owner.start()
    yield receiver.recv()
    owner.kill()
    owner.join()


@pytest.fixture(scope="module")
def transfer_queue():
    if not importlib.util.find_spec("transfer_queue"):
        pytest.skip("TransferQueue is not installed")
    with start_transfer_queue() as client:
        yield client


@pytest.mark.parametrize("implementation", [LOCATIONS[0], "TransferQueue", LOCATIONS[1]])
@pytest.mark.parametrize("row_count", [8, 256])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_cycle(measure_throughput, transfer_queue, workload, row_count, implementation):
    """TransferQueue uses TCP wherever its storage is, so one measurement serves both locations."""
    (names, target), cycle_count = WORKLOADS[workload], 4 if row_count == 8 else 1
    columns, rounds = make_columns(names, row_count), 7 if workload == "ragged tokens" else 3
    labels = {location: f"{workload}, {row_count} a call, {location}" for location in LOCATIONS}
    if implementation == "TransferQueue":
        prepare = repeat_call(make_transfer_queue_cycle(transfer_queue, columns), cycle_count)
        count = cycle_count * row_count
        measure_throughput([*labels.values()], implementation, prepare, count, target, rounds)
        return
    cycle_count *= 10 if workload == "ragged tokens" else 1
    with open_store(implementation, names) as store:
        prepare, count = (
            repeat_call(make_cycle(store, columns), cycle_count),
            cycle_count * row_count,
        )
        measure_throughput(labels[implementation], "tfqueues", prepare, count, rounds=rounds)
