"""`distribute`: what each rank reads, its states, its errors, and ranks that wait for others."""

import functools
import gzip
import itertools
import math
import socket
import threading
from collections import Counter

import numpy as np
import pytest
from support.datasets import collect_outcomes
from support.queues import make_int_queue

import tfqueues as tfq
from tfqueues.data import Dataset, TFRecordDataset, read_jsonl, write_tfrecord
from tfqueues.data._readers.shards.jsonl import JsonLinesSource
from tfqueues.data._transforms.distribute import exchange, merge
from tfqueues.data._transforms.distribute.assignment import StepAssignment
from tfqueues.errors import DataLossError, FailedPreconditionError, InvalidArgumentError

from .distributed_ranks import open_ranks, read_steps, sort_steps

ROW_COUNT = 3000


class CallCounter:
    """A predicate that drops a quarter of the elements, and counts its calls on each rank."""

    def __init__(self):
        self.counts = Counter()

    def __call__(self, n):
        self.counts[threading.get_ident()] += 1
        return n % 4

    def make_dataset(self, world_size, rank, epoch_count=1):
        rows = Dataset.from_tensor_slices(np.arange(ROW_COUNT)).shuffle(ROW_COUNT, seed=0)
        kept = rows.filter(self).shuffle(100, seed=0).repeat(epoch_count)
        return kept.distribute(world_size, rank)


@pytest.fixture
def job_store(monkeypatch):
    store = pytest.importorskip("torch.distributed").HashStore()
    monkeypatch.setattr(merge, "get_job_store", lambda: store)
    monkeypatch.setattr(merge, "_MAX_WINDOW_LENGTH", 48)
    monkeypatch.setattr(exchange, "_CHUNK_BYTES", 500)
    return store


def add_noise(n, rng):
    return np.array([n, rng.integers(1 << 30)])


def make_augmented_rows():
    return Dataset.from_tensor_slices(np.arange(50)).shuffle(50, seed=1).map(add_noise, seed=2)


def list_numbers(elements):
    return [number for element in elements for number in np.ravel(element).tolist()]


@pytest.mark.parametrize("add_stage", [lambda rows: rows, lambda rows: rows.batch(4).prefetch(2)])
@pytest.mark.parametrize("world_size", [1, 3, 5])
def test_indexed_rows_keep_their_order_and_random_numbers(add_stage, world_size):
    dataset = add_stage(make_augmented_rows())
    ranks = [dataset.distribute(world_size, rank) for rank in range(world_size)]
    assert [len(rank) for rank in ranks] == [len(dataset) // world_size] * world_size
    for _ in range(2):
        expected = collect_outcomes(iter(dataset))[: len(ranks[0]) * world_size]
        assert read_steps(list(map(iter, ranks))) == expected


def test_functions_run_only_on_rows_of_their_rank():
    calls = []
    dataset = Dataset.range(100).map(lambda n: calls.append(n) or n).skip(10).batch(3)
    assert list_numbers(dataset.distribute(5, 2)) == calls
    assert len(calls) == 18


@pytest.mark.parametrize(("modulus", "start"), [(24, 0), (24, 101), (4, 7), (1, 3)])
def test_ranks_divide_each_step_and_read_few_inputs(modulus, start):
    for world_size in *range(1, 18), 25, 64:
        ranks = [StepAssignment(world_size, rank, start, modulus) for rank in range(world_size)]
        positions = np.stack([rank.list_positions(start, 30) for rank in ranks], 1)
        assert np.sort(positions).ravel().tolist() == list(range(start, start + 30 * world_size))
        inputs = [rank.list_partitions(modulus) for rank in ranks]
        assert max(map(len, inputs)) <= math.ceil(modulus / world_size) + 1
        owners = ranks[-1].list_owners(modulus)
        assert all(index in inputs[owner] for index, owner in enumerate(owners))


@pytest.mark.parametrize(("world_size", "partition_count"), [(3, 8), (5, 6), (7, 5)])
def test_rank_reads_its_share_of_infinite_input(monkeypatch, world_size, partition_count):
    monkeypatch.setattr(merge, "_MAX_WINDOW_LENGTH", 48)
    counter = CallCounter()
    assert len(list(counter.make_dataset(world_size, 1, None).take(1200 // world_size))) > 0
    assert counter.counts.total() <= ROW_COUNT * partition_count / 24


@pytest.mark.parametrize(("world_size", "partition_count"), [(2, 12), (3, 8), (5, 6)])
def test_ranks_of_process_group_read_their_share_of_finite_input(
    job_store, monkeypatch, world_size, partition_count
):
    monkeypatch.setattr(merge, "PEER_TIMEOUT_SECONDS", 1000)
    expected = read_steps(open_ranks(CallCounter().make_dataset, 1))
    counter = CallCounter()
    outcomes = read_steps(open_ranks(counter.make_dataset, world_size), uses_threads=True)
    assert len(expected) == len(outcomes) == ROW_COUNT * 3 // 4
    assert sort_steps(outcomes, world_size) == sort_steps(expected, world_size)
    assert max(counter.counts.values()) < ROW_COUNT * (partition_count / 24 + 0.05)


@pytest.mark.parametrize(("file_count", "world_size"), [(4, 3), (3, 2), (4, 5), (5, 4)])
def test_rank_reads_few_of_the_compressed_files(tmp_path, monkeypatch, file_count, world_size):
    for index in range(file_count):
        (tmp_path / f"{index}.jsonl.gz").write_bytes(gzip.compress(b'{"n": 1}\n' * 600))
    paths, iter_tasks = [], JsonLinesSource.iter_tasks

    def record_read(source, file_range, position):
        paths.append(file_range.path)
        return iter_tasks(source, file_range, position)

    monkeypatch.setattr(JsonLinesSource, "iter_tasks", record_read)
    monkeypatch.setattr(merge, "_MAX_WINDOW_LENGTH", 48)
    for rank in range(world_size):
        paths.clear()
        rows = read_jsonl(tmp_path, workers=0).repeat().distribute(world_size, rank)
        assert len(list(rows.take(100))) == 100
        assert 1 <= len(paths) <= 2


@pytest.mark.parametrize("is_resumable", [False, True])
def test_random_numbers_do_not_depend_on_rank(is_resumable):
    def make_dataset(world_size, rank):
        rows = Dataset.range(140).filter(lambda n: n % 4).distribute(world_size, rank)
        return rows.map(add_noise, seed=0) if is_resumable else rows.map(add_noise, seed=0).skip(0)

    expected = read_steps(open_ranks(make_dataset, 1))
    assert sort_steps(read_steps(open_ranks(make_dataset, 5)), 5) == sort_steps(expected, 5)


def test_rank_that_iterates_alone_does_not_hang(job_store, monkeypatch):
    monkeypatch.setattr(merge, "PEER_TIMEOUT_SECONDS", 0.01)
    expected = read_steps(open_ranks(CallCounter().make_dataset, 1))
    first, second = open_ranks(CallCounter().make_dataset, 2)
    assert read_steps([first], 300) == expected[:600:2]
    assert read_steps([second]) == expected[1::2]
    assert read_steps([first]) == expected[600::2]


def test_states_of_all_ranks_resume_without_replay(monkeypatch):
    monkeypatch.setattr(merge, "_MAX_WINDOW_LENGTH", 48)
    counter = CallCounter()

    def make_dataset(world_size, rank):
        return counter.make_dataset(world_size, rank, None).batch(12 // world_size)

    iterators = open_ranks(make_dataset, 2)
    read_steps(iterators, 400)
    states = [iterator.state_dict() for iterator in iterators]
    expected = sorted(list_numbers(map(next, iterators)))
    for state, replays in (states, False), (states[0], True):
        counter.counts.clear()
        assert sorted(list_numbers(map(next, open_ranks(make_dataset, 3, state)))) == expected
        assert (counter.counts.total() > ROW_COUNT) == replays


def test_state_of_rank_zero_has_recent_snapshots_of_its_process_group(job_store, monkeypatch):
    monkeypatch.setattr(merge, "SNAPSHOT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(merge, "_MAX_SNAPSHOT_TIME_FRACTION", 1)
    counter = CallCounter()
    make_dataset = functools.partial(counter.make_dataset, epoch_count=None)
    iterators = open_ranks(make_dataset, 2)
    read_steps(iterators, 2400)
    state, expected = iterators[0].state_dict(), read_steps(iterators, 30)
    counter.counts.clear()
    assert read_steps(open_ranks(make_dataset, 3, state), 20) == expected
    assert counter.counts.total() < ROW_COUNT / 3


def test_exchange_sends_large_value_through_tcp_store():
    distributed = pytest.importorskip("torch.distributed")
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = distributed.TCPStore("127.0.0.1", port, 1, True, master_listen_fd=listener.detach())

    def open_exchange(epoch, rank):
        return exchange.PeerExchange(store, "job", (epoch,), rank)

    open_exchange(0, 1).publish_value("name", value := bytes(9 << 20))
    assert open_exchange(0, 0).fetch_values("name", [1, 2]) == {1: value}
    assert open_exchange(2, 0).fetch_values("name", [1, 2]) == {}


def test_stages_after_distribute_resume_exactly():
    def increment_in_place(row):
        row["n"] += 1
        return row["n"]

    def make_dataset(world_size, rank):
        rows = Dataset.range(500).map(lambda n: {"n": np.array(n)}).filter(lambda row: row["n"] % 7)
        numbers = rows.distribute(world_size, rank).map(increment_in_place, workers=2)
        return (
            numbers.map(add_noise, seed=0).batch(4).map(add_noise_row, seed=0).take(30).prefetch(9)
        )

    def add_noise_row(batch, rng):
        return batch, rng.random()

    expected, state = read_steps(open_ranks(make_dataset, 2)), None
    assert len(expected) == 60
    for start in range(0, 60, 20):
        iterators = open_ranks(make_dataset, 2, state)
        assert read_steps(iterators, 10) == expected[start : start + 20]
        state = iterators[1].state_dict()
    assert read_steps(open_ranks(make_dataset, 2, state)) == []


def test_unstorable_elements_resume_by_replay():
    def make_dataset(world_size, rank):
        ranges = Dataset.from_generator(lambda: (range(n) for n in range(90)))
        return ranges.shuffle(90, seed=0).distribute(world_size, rank).map(len)

    iterators = open_ranks(make_dataset, 2)
    outcomes = read_steps(iterators, 15)
    outcomes += read_steps(open_ranks(make_dataset, 3, iterators[0].state_dict()))
    assert sorted(length for _, length in outcomes) == list(range(90))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"workers": 1, "processes": False},
        {"workers": 2, "fn": abs, "device": "cpu", "engine": "numpy"},
    ],
)
def test_loader_resumes_on_another_world_size(options):
    def make_loader(world_size, rank):
        dataset = CallCounter().make_dataset(world_size, rank)
        return tfq.Loader(dataset, batch_size=30 // world_size, **options)

    loaders = [make_loader(2, rank) for rank in range(2)]
    iterators = list(map(iter, loaders))
    numbers = [n for batches in iterators for n in list_numbers(itertools.islice(batches, 20))]
    state = loaders[0].state_dict()
    for rank in range(3):
        (loader := make_loader(3, rank)).load_state_dict(state)
        numbers += list_numbers(loader)
    assert sorted(numbers) == [n for n in range(ROW_COUNT) if n % 4]


def test_feed_state_is_valid_only_on_its_rank():
    def start_feed(queue, rank, state=None):
        return tfq.feed(queue, Dataset.range(99).distribute(2, rank), state=state)

    with start_feed(queue := make_int_queue(4), 0) as feed:
        assert queue.dequeue() == 0
        state = feed.state_dict()
    with start_feed(queue := make_int_queue(4), 0, state):
        assert list(queue) == list(range(2, 98, 2))
    with pytest.raises(InvalidArgumentError, match=r"=\[2, 0\]"):
        start_feed(make_int_queue(4), 1, state)


def test_peek_on_one_rank_keeps_ranks_disjoint():
    ranks = [make_augmented_rows().distribute(2, rank) for rank in range(2)]
    next(iter(ranks[0]))
    assert sorted(row[0] for rank in ranks for row in rank) == list(range(50))


def test_repeat_visits_unequal_files_equally_often(tmp_path):
    for index in range(24):
        records = [f"{index}/{row}" for row in range(1 + index % 4)]
        write_tfrecord(records, tmp_path / f"{index}.gz", "GZIP")
    records = TFRecordDataset(tmp_path / "*", "GZIP").repeat().distribute(1, 0)
    counts = Counter(records.take(24 * 60))
    assert (len(counts), set(counts.values())) == (60, {24})


@pytest.mark.parametrize("processes", [False, "fork"])
def test_partitions_share_workers(processes):
    def make_dataset(workers, processes=False):
        rows = Dataset.range(200).map(add_noise, workers=workers, processes=processes, seed=0)
        return rows.filter(lambda row: row[1] % 2).distribute(2, 1)

    expected, thread_count = collect_outcomes(iter(make_dataset(0))), threading.active_count()
    with iter(make_dataset(2, processes)) as iterator:
        outcomes = read_steps([iterator], 10)
        assert threading.active_count() - thread_count < 8
        assert outcomes + collect_outcomes(iterator) == expected
        counts = {stage.name: (stage.elements, stage.workers) for stage in iterator.statistics()}
    assert counts["map(add_noise)"] == (200, 2)


def test_cache_keeps_each_partition():
    calls = []
    cached = Dataset.range(60).map(lambda n: calls.append(n) or n).cache().shuffle(60, seed=0)
    dataset = cached.distribute(2, 0)
    assert sorted(dataset) == sorted(dataset) == sorted(calls)


@pytest.mark.parametrize("is_batched_first", [False, True])
def test_error_replaces_its_step(is_batched_first):
    inverses = Dataset.range(-5, 19).map(lambda n: 1 / int(n))
    for rank in range(2):
        if is_batched_first:
            batches = inverses.batch(4).distribute(2, rank)
        else:
            batches = inverses.distribute(2, rank).batch(4)
        kinds = [outcome[0] for outcome in collect_outcomes(iter(batches))]
        assert kinds == [ZeroDivisionError if rank else "array", "array", "array"]


def test_snapshot_after_distribute_depends_on_rank(tmp_path):
    for _ in range(2):
        ranks = [Dataset.range(6).distribute(2, rank).snapshot(tmp_path) for rank in range(2)]
        assert list(map(list, ranks)) == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize("record_bytes", [0, 40, 100_000])
def test_one_tfrecord_file_is_split(tmp_path, record_bytes):
    records = [bytes(record_bytes) + b"%d" % n for n in range(48)]
    write_tfrecord(records, tmp_path / "records")
    dataset = TFRecordDataset(tmp_path / "records")
    assert sorted(dataset.distribute(1, 0)) == sorted(records)
    assert 1 <= len(list(Dataset(dataset.stage.partition(24, 7)))) <= 3


def test_corrupt_tfrecord_is_reported_once(tmp_path):
    write_tfrecord([b"<%02d>" % n for n in range(99)], path := tmp_path / "records")
    path.write_bytes(path.read_bytes().replace(b"<50>", b"<xx>"))
    outcomes = collect_outcomes(iter(TFRecordDataset(path).distribute(1, 0)))
    assert Counter(outcome[0] for outcome in outcomes) == {bytes: 98, DataLossError: 1}


def test_tfrecord_data_inside_record_is_not_split(tmp_path):
    write_tfrecord([b"inner"] * 50, inner_path := tmp_path / "inner")
    write_tfrecord([inner_path.read_bytes()] * 5, tmp_path / "outer")
    records = TFRecordDataset(tmp_path / "outer").distribute(1, 0)
    assert list(records) == [inner_path.read_bytes()] * 5


@pytest.mark.parametrize(
    ("make_dataset", "message"),
    [
        (lambda rows: rows.distribute(2, 2), r"rank must be in \[0, 2\)"),
        (lambda rows: rows.distribute(0, 0), "world_size"),
        (lambda rows: rows.distribute(2, 0, partitions=5000), "partitions must be at most"),
        (lambda rows: rows.shuffle(5).distribute(2, 0), "'shuffle' has seed=None"),
        (lambda rows: Dataset.sample_from_datasets([rows]).distribute(2, 0), "sample_from"),
        (lambda rows: rows.shard(2, 0).distribute(2, 0), "already sharded"),
        (lambda rows: Dataset.from_queue(make_int_queue(1)).distribute(2, 0), "reads a queue"),
        (lambda rows: rows.distribute(2, 0).filter(bool).batch(2), "length of 'filter"),
        (lambda rows: rows.distribute(2, 0).ignore_errors(), "length of 'ignore_errors"),
        (lambda rows: rows.flat_map(lambda _: rows.distribute(2, 0)), "inner dataset"),
    ],
)
def test_invalid_pipeline_is_rejected(make_dataset, message):
    with pytest.raises(InvalidArgumentError, match=message):
        list(make_dataset(Dataset.range(9)))


def test_reordering_after_distribute_has_no_state():
    iterator = iter(Dataset.range(9).distribute(2, 1).repeat(2).batch(8))
    assert list_numbers(iterator) == [1, 3, 5, 7] * 2
    with pytest.raises(FailedPreconditionError, match="'repeat' comes after distribute"):
        iterator.state_dict()


def test_empty_infinite_input_is_an_error():
    dataset = Dataset.range(9).filter(lambda n: False).repeat().distribute(2, 0)
    with pytest.raises(FailedPreconditionError, match="empty in every epoch"):
        next(iter(dataset))


def test_invalid_state_leaves_iterator_unchanged():
    iterator = iter(Dataset.range(9).distribute(2, 1))
    initial_state = iterator.state_dict()
    assert next(iterator) == 1
    for state, message in [
        ([initial_state, iterator.state_dict()], "same step"),
        (iter(Dataset.range(9).distribute(2, 1, partitions=6)).state_dict(), "another pipeline"),
        (iter(Dataset.range(9)).state_dict(), "not a state"),
        (initial_state | {"snapshots": [[[(0, {"start": 0})], []]]}, "corrupt"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            iterator.load_state_dict(state)
    assert list(iterator) == [3, 5, 7]
