"""The cost of `distribute`: its throughput beside the same pipeline without it, and its resumes."""

import json
import pickle
import time
from collections import deque
from itertools import islice, pairwise

import numpy as np
import pytest

from tfqueues import data
from tfqueues.data import Dataset

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

ROUNDS = 3
ROW_COUNT = 200_000
DOCUMENT_COUNT = 10_000
ROW_LENGTH = 2048


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("shards"), np.random.default_rng(0)
    for index in range(4):
        lengths = rng.lognormal(5.7, 0.9, DOCUMENT_COUNT).astype(np.int32).clip(1, 8000)
        offsets = np.r_[0, lengths.cumsum()].astype(np.int32)
        tokens = rng.integers(50_000, size=offsets[-1], dtype=np.int32)
        table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})
        pq.write_table(table, directory / f"{index}.parquet", row_group_size=1000)
    documents = [tokens[start:stop].tolist() for start, stop in pairwise(offsets)]
    lines = [json.dumps({"input_ids": document}) + "\n" for document in documents]
    (directory / "0.jsonl").write_text("".join(lines))
    data.write_tfrecord([bytes(200)] * ROW_COUNT, directory / "0.tfrecord")
    return directory


def make_rows(directory):
    arrays = np.ones((ROW_COUNT, 32), np.float32), np.arange(ROW_COUNT)
    return Dataset.from_tensor_slices(arrays).shuffle(ROW_COUNT, seed=0)


def make_filtered_rows(directory):
    return make_rows(directory).filter(lambda row, label: label % 3)


def make_augmented_rows(directory):
    def add_noise(row, label, rng):
        return row + rng.random(len(row)), label

    return make_rows(directory).take(10_000).map(add_noise, seed=0).filter(lambda _, n: n % 3)


def make_records(directory):
    return data.TFRecordDataset(directory / "0.tfrecord").shuffle(10_000, seed=0)


def make_packed_rows(directory, epoch_count=1):
    sources = data.read_parquet(directory / "*.parquet"), data.read_jsonl(directory / "*.jsonl")
    shuffled = [source.shuffle(10_000, seed=0).repeat(epoch_count) for source in sources]
    mixed = Dataset.sample_from_datasets(shuffled, [0.8, 0.2], seed=0)
    return mixed.filter(lambda row: len(row["input_ids"]) > 50).pack_sequences(ROW_LENGTH)


WORKLOADS = {
    "rows of arrays, shuffled": (make_rows, 256),
    "rows of arrays, shuffled and filtered": (make_filtered_rows, 256),
    "rows of arrays, shuffled, augmented and filtered": (make_augmented_rows, 256),
    "200-byte records of one TFRecord file, shuffled": (make_records, 256),
    "rows of 2,048 tokens: Parquet and JSONL, mixed, filtered, packed": (make_packed_rows, 8),
}


@pytest.mark.parametrize("name", ["tfqueues", "without distribute"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_one_rank(measure_throughput, directory, workload, name):
    make_dataset, batch_size = WORKLOADS[workload]
    dataset = make_dataset(directory)
    batches = (dataset.distribute(1, 0) if name == "tfqueues" else dataset).batch(batch_size)
    count = sum(1 for _ in batches) * batch_size
    measure_throughput(workload, name, lambda: lambda: deque(batches, 0), count, rounds=ROUNDS)


@pytest.mark.parametrize("name", ["tfqueues", "shard"])
@pytest.mark.parametrize("world_size", [7, 8])
def test_one_of_several_ranks(measure_throughput, directory, world_size, name):
    dataset, step_count = make_packed_rows(directory, None), 250
    select = Dataset.distribute if name == "tfqueues" else Dataset.shard
    batches = iter(select(dataset, world_size, 1).batch(8))
    measure_throughput(
        f"the same packed rows, repeated, on 1 of {world_size} ranks",
        name,
        lambda: lambda: deque(islice(batches, step_count), 0),
        8 * step_count,
        rounds=ROUNDS,
    )


def test_resume(add_remark, directory):
    def open_rank(world_size, rank):
        return iter(make_packed_rows(directory, None).distribute(world_size, rank).batch(8))

    step_count, states = 1000, []
    for rank in range(2):
        deque(islice(batches := open_rank(2, rank), step_count), 0)
        started_at = time.perf_counter()
        states.append(batches.state_dict())
        save_seconds = time.perf_counter() - started_at
    resume_seconds = []
    for state in states, states[0]:
        started_at = time.perf_counter()
        (batches := open_rank(3, 0)).load_state_dict(state)
        next(batches)
        resume_seconds.append(time.perf_counter() - started_at)
    add_remark(
        f"After {16 * step_count * ROW_LENGTH / 1e6:.0f} M tokens on 2 ranks, a rank's state has "
        f"{len(pickle.dumps(states[0])) / 1e6:.0f} MB and takes {save_seconds:.2f} s. The first "
        f"batch on 3 ranks takes {resume_seconds[0]:.2f} s from both states, and "
        f"{resume_seconds[1]:.2f} s from one, with a replay from the start."
    )
