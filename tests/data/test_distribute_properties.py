"""Generated pipelines have one global order, on any world size and across resumes."""

import gzip
import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
from support.datasets import assert_plain

from tfqueues import data
from tfqueues.data import Dataset
from tfqueues.data._transforms.distribute import merge, shared_input

from .distributed_ranks import open_ranks, read_steps, sort_steps

pq = pytest.importorskip("pyarrow.parquet")
pa = pytest.importorskip("pyarrow")

CASE_COUNT = 20
# The number of positions that are compared in an infinite order.
MAX_COMPARED_COUNT = 200
FILE_LENGTHS = {"one": [70], "unequal": [3, 40, 1, 25], "many": [4, 2, 3] * 9}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Has files of each format for each entry of `FILE_LENGTHS`, with distinct numbers."""
    directory = tmp_path_factory.mktemp("inputs")
    for name, lengths in FILE_LENGTHS.items():
        numbers = itertools.count()
        for index, length in enumerate(lengths):
            rows, stem = list(itertools.islice(numbers, length)), directory / f"{name}-{index:02}"
            lines = "".join(json.dumps({"n": n}) + "\n" for n in rows).encode()
            stem.with_suffix(".jsonl").write_bytes(lines)
            stem.with_suffix(".jsonl.gz").write_bytes(gzip.compress(lines))
            stem.with_suffix(".csv").write_text("n\n" + "".join(f"{n}\n" for n in rows))
            pq.write_table(pa.table({"n": rows}), stem.with_suffix(".parquet"), row_group_size=16)
            data.write_tfrecord(map(str, rows), stem.with_suffix(".tfrecord"))
    return directory


def get_number(row):
    return np.int64(row["n"] if isinstance(row, dict) else int(row))


def make_source(rng, directory):
    pattern = str(directory / f"{rng.choice(list(FILE_LENGTHS))}-*")
    length, seed = rng.choice([0, 5, 48, 101]), rng.randrange(9)

    def list_records():
        return data.list_files(f"{pattern}.tfrecord", seed=seed)

    return rng.choice(
        [
            lambda: Dataset.range(length),
            lambda: Dataset.from_tensor_slices(np.arange(length)).shuffle(50, seed),
            lambda: Dataset.from_list([{"n": n} for n in range(length)]).map(get_number),
            lambda: Dataset.from_generator(range, args=(length,), replay=True).map(get_number),
            lambda: data.read_parquet(f"{pattern}.parquet").map(get_number),
            lambda: data.read_jsonl(f"{pattern}.jsonl").map(get_number),
            lambda: data.read_jsonl(f"{pattern}.jsonl.gz").map(get_number),
            lambda: data.read_csv(f"{pattern}.csv").map(get_number),
            lambda: data.TFRecordDataset(f"{pattern}.tfrecord").map(get_number),
            lambda: data.TFRecordDataset(list_records().repeat(2)).map(get_number),
            lambda: list_records().interleave(data.TFRecordDataset, 3).map(get_number),
        ]
    )()


def is_kept(n):
    return n % 3


def reject_some(n):
    if n % 7 == 3:
        raise ValueError(n)
    return n


def add_noise(n, rng):
    return n, rng.integers(1 << 30)


def make_document(n):
    return np.full(n % 5 + 1, n + 1)


def add_stage(rng, dataset, directory, workers):
    """Add a stage whose elements are numbers."""
    seed = rng.randrange(9)

    def make_other():
        return make_source(rng, directory).map(lambda n: n + 1000)

    return rng.choice(
        [
            lambda: dataset.shuffle(40, seed),
            lambda: dataset.filter(is_kept),
            lambda: dataset.filter(lambda n: n > 30),
            lambda: dataset.map(reject_some, workers=workers).ignore_errors(),
            lambda: dataset.map(abs, workers=workers).prefetch(2 if workers else 0),
            lambda: dataset.repeat(2),
            lambda: dataset.cache(),
            lambda: dataset.batch(4).unbatch(),
            lambda: dataset.batch(4, drop_remainder=True).unbatch(),
            lambda: dataset.flat_map(lambda n: Dataset.range(n, n + n % 3).shuffle(2)),
            lambda: dataset.concatenate(make_other()),
            lambda: Dataset.sample_from_datasets([dataset, make_other()], [0.7, 0.3], seed),
            lambda: dataset.enumerate().map(lambda index, n: n + 100 * index),
            lambda: dataset.skip(3),
        ]
    )()


def make_pipeline(case, directory, workers):
    """Return a dataset, and the dataset of its samples if they are numbers and finite."""
    rng = random.Random(case)
    dataset = make_source(rng, directory)
    for _ in range(rng.randrange(4)):
        dataset = add_stage(rng, dataset, directory, workers)
    samples = dataset
    ending = rng.choice(["plain", "plain", "repeat", "pack", "batch", "noise", "errors"])
    if ending == "repeat":
        repeated = dataset.concatenate(Dataset.range(1, 3)).repeat()
        return repeated.map(add_noise, workers=workers, seed=0).filter(lambda n, _: n % 3), None
    if ending == "pack":
        return dataset.map(make_document, workers=workers).pack_sequences(8), None
    if ending == "noise":
        return dataset.map(add_noise, workers=workers, seed=0), None
    if ending == "errors":
        return dataset.map(reject_some).shuffle(5, seed=0), None
    return dataset.batch(3) if ending == "batch" else dataset, samples


def remove_notes(outcomes):
    """An error's note has the element's index on its rank."""
    return [outcome[:2] if is_error_outcome(outcome) else outcome for outcome in outcomes]


def is_error_outcome(outcome):
    return isinstance(outcome, tuple) and outcome[0] is ValueError


@pytest.mark.parametrize("case", range(CASE_COUNT))
def test_order_is_independent_of_world_size_and_resumes(case, directory, monkeypatch):
    rng = random.Random(-case)
    partitions, has_store = rng.choice([6, 6, 12, 24]), case % 2
    if case % 5 == 0:
        monkeypatch.setattr(shared_input, "_MAX_RETAINED_BYTES", 100)

    def make_dataset(world_size, rank):
        dataset, _ = make_pipeline(case, directory, workers=world_size % 3)
        distributed = dataset.distribute(world_size, rank, partitions=partitions)
        return distributed.prefetch(5) if world_size % 2 else distributed

    def start_job(world_size, state=None):
        if has_store:
            store = pytest.importorskip("torch.distributed").HashStore()
            monkeypatch.setattr(merge, "get_job_store", lambda: store)
            monkeypatch.setattr(merge, "PEER_TIMEOUT_SECONDS", 1000)
            monkeypatch.setattr(merge, "SNAPSHOT_INTERVAL_SECONDS", 0)
        return open_ranks(make_dataset, world_size, state)

    expected = remove_notes(read_steps(start_job(1), MAX_COMPARED_COUNT))
    is_finite = len(expected) < MAX_COMPARED_COUNT
    if (samples := make_pipeline(case, directory, 0)[1]) is not None:
        actual = Counter(n for element in make_dataset(1, 0) for n in np.ravel(element).tolist())
        assert actual == Counter(map(int, samples))

    position, state = 0, None
    for is_last in False, False, True:
        world_size = rng.choice([1, 2, 2, 3, 4, 5, 7])
        iterators = start_job(world_size, state)
        remaining_count = (len(expected) - position) // world_size
        step_count = remaining_count if is_last else rng.randint(0, remaining_count)
        reads_to_end = is_last and is_finite
        outcomes = read_steps(iterators, None if reads_to_end else step_count, has_store)
        expected_steps = sort_steps(expected[position:], world_size)[:step_count]
        assert sort_steps(remove_notes(outcomes), world_size) == expected_steps
        position += len(outcomes)
        states = [iterator.state_dict() for iterator in iterators]
        assert_plain(states)
        state = rng.choice([states, states[0], states[-1]])
        for iterator in iterators:
            iterator.close()
