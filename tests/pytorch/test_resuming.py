"""`state_dict` and `load_state_dict`."""

import io
import itertools
import multiprocessing
import os
import random

import numpy as np
import pytest

from pytorch.cases import (
    MapDataset,
    SeekableStream,
    ShardedStream,
    data,
    describe,
    draw_from_every_generator,
    make_arguments,
    seed_everything,
    torch,
    train,
)
from tfqueues.errors import InvalidArgumentError
from tfqueues.torch import DataLoader

CASE_COUNT = int(os.environ.get("TFQUEUES_CASE_COUNT", 30))


def save_and_load(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


def list_batches(record):
    return [entry if isinstance(entry, str) else entry[0] for entry in record]


@pytest.mark.parametrize("case_number", range(1000, 1000 + CASE_COUNT))
def test_generated_case_resumes_with_equal_batches(case_number):
    rng = random.Random(-case_number)
    seed_everything(case_number)
    loader = DataLoader(**make_arguments(case_number))
    train(loader, [None] * rng.randint(0, 1))
    iterator = iter(loader)
    for _ in itertools.islice(iterator, rng.choice([0, 1, 2, 3, 6, 99])):
        draw_from_every_generator()
    is_finished = loader._tracker.progress.is_finished
    state = save_and_load(loader.state_dict())
    expected = train(iterator, [] if is_finished else [None]) + train(loader, [None])

    seed_everything(1)
    resumed = DataLoader(**make_arguments(case_number))
    resumed.load_state_dict(state)
    actual = train(resumed, [None] if is_finished else [None, None])
    assert list_batches(actual) == list_batches(expected)


def flatten(batches):
    return [int(index) for batch in batches for index in batch]


def resume(make_loader, batch_count, **state_options):
    """Return the indices before a save, and those of a new loader after the load."""
    loader = make_loader()
    first_batches = list(itertools.islice(loader, batch_count))
    state, resumed = save_and_load(loader._get_state(**state_options)), make_loader()
    resumed.load_state_dict(state)
    assert describe(resumed.state_dict()) == describe(state)
    return flatten(first_batches), flatten(resumed)


@pytest.mark.parametrize("worker_count", [0, 2])
def test_map_style_dataset_does_not_read_delivered_samples(worker_count):
    read_count = multiprocessing.Value("i")

    def count_read(index):
        with read_count.get_lock():
            read_count.value += 1
        return index + 0 * random.random()

    loader = DataLoader(MapDataset(400, count_read), 2, shuffle=True, num_workers=worker_count)
    first_batches = list(itertools.islice(loader, 150))
    loader.load_state_dict(loader.state_dict())
    read_count.value = 0
    assert sorted(flatten([*first_batches, *loader])) == list(range(400))
    assert read_count.value == 100


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("dataset_class", [MapDataset, ShardedStream, SeekableStream])
@pytest.mark.parametrize("batch_count", [5, 99])
def test_state_can_exclude_batches_that_were_read_ahead(worker_count, dataset_class, batch_count):
    def make_loader():
        return DataLoader(dataset_class(24), 2, num_workers=worker_count)

    before, after = resume(make_loader, batch_count, pending_count=2)
    assert after[:4] == before[-4:]
    assert sorted(before[:-4] + after) == list(range(24))


class UnseededSampler:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(21).tolist())


@pytest.mark.parametrize("worker_count", [0, 1])
def test_sampler_that_cannot_repeat_its_order_resumes_twice(worker_count):
    loader, indices = None, []
    for batch_count in 2, 1, 99:
        previous = loader
        loader = DataLoader(range(21), 4, sampler=UnseededSampler(), num_workers=worker_count)
        loader.load_state_dict({} if previous is None else save_and_load(previous.state_dict()))
        indices += flatten(itertools.islice(loader, batch_count))
    assert sorted(indices) == list(range(21))


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("batch_count", [2, 6, 99])
def test_stateful_sampler_of_torchdata(worker_count, batch_count):
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")

    def make_loader():
        sampler = samplers.StatefulDistributedSampler(range(22), 1, 0)
        return DataLoader(range(22), 4, sampler=sampler, num_workers=worker_count)

    before, after = resume(make_loader, batch_count)
    assert sorted(after if batch_count == 99 else before + after) == list(range(22))


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_hugging_face_stream_loses_no_buffered_sample(worker_count, is_shuffled):
    datasets = pytest.importorskip("datasets")

    def make_loader():
        stream = datasets.Dataset.from_dict({"x": range(40)}).to_iterable_dataset(4)
        stream = stream.shuffle(seed=0, buffer_size=8) if is_shuffled else stream
        return DataLoader(stream, 3, num_workers=worker_count, collate_fn=select_x)

    before, after = resume(make_loader, 5)
    assert sorted(before + after) == list(range(40))


def select_x(items):
    return [item["x"] for item in items]


class UnsavableStream(SeekableStream):
    def state_dict(self):
        return {"position": object()}


@pytest.mark.parametrize("worker_count", [0, 1])
def test_stream_whose_state_is_not_plain_data_is_replayed(worker_count):
    before, after = resume(lambda: DataLoader(UnsavableStream(9), 2, num_workers=worker_count), 2)
    assert before + after == list(range(9))


def test_unordered_epoch_resumes_with_the_missing_batches():
    may_finish = multiprocessing.Event()

    def make_loader():
        dataset = MapDataset(30, lambda index: index or may_finish.wait(20) * 0)
        return DataLoader(dataset, num_workers=2, in_order=False)

    loader = make_loader()
    iterator = iter(loader)
    first_batches = list(itertools.islice(iterator, 9))
    state = save_and_load(loader.state_dict())
    may_finish.set()
    (loader := make_loader()).load_state_dict(state)
    first_batches += itertools.islice(loader, 3)
    loader.load_state_dict(loader.state_dict())
    assert sorted(flatten([*first_batches, *loader])) == list(range(30))


@pytest.mark.parametrize("worker_count", [0, 2])
def test_state_of_rank_zero_gives_another_rank_its_own_batches(worker_count):
    def make_loader(rank):
        seed_everything(0)
        dataset = MapDataset(40, lambda index: (index, torch.rand(index % 3 + 1).sum()))
        sampler = data.DistributedSampler(dataset, 2, rank)
        return DataLoader(dataset, 2, sampler=sampler, num_workers=worker_count)

    states, remainders = [], []
    for rank in 0, 1:
        (loader := make_loader(rank)).sampler.set_epoch(3)
        iterator = iter(loader)
        list(itertools.islice(iterator, 3))
        states.append(loader.state_dict())
        remainders.append(list(iterator))
    (loader := make_loader(1)).load_state_dict(states[0])
    # Without workers, the draws come from the process's own generator, which rank 0 did not save.
    columns = slice(None if worker_count else 1)
    assert describe([batch[columns] for batch in loader]) == describe(
        [batch[columns] for batch in remainders[1]]
    )


def test_ranks_with_different_seeds_never_get_one_order(monkeypatch):
    torch.manual_seed(0)
    loader = DataLoader(range(100), 10, shuffle=True)
    iterator = iter(loader)
    next(iterator)
    state = loader.state_dict()
    monkeypatch.setenv("RANK", "1")
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="the state is from rank 0"):
        loader.load_state_dict(state)
    indices = flatten(loader)
    assert len(indices) == 90
    assert indices != flatten(iterator)


def test_number_of_workers_can_change_for_a_map_style_dataset():
    worker_counts = iter([2, 0, 0, 1])
    for _ in range(2):
        before, after = resume(
            lambda: DataLoader(range(20), 2, shuffle=True, num_workers=next(worker_counts)), 3
        )
        assert sorted(before + after) == list(range(20))


def test_interrupted_batch_is_not_skipped():
    interruptions = [KeyboardInterrupt]

    def make_item(index):
        if index == 2 and interruptions:
            raise interruptions.pop()
        return index

    loader = DataLoader(MapDataset(4, make_item))
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    loader.load_state_dict(loader.state_dict())
    assert flatten(loader) == [2, 3]


@pytest.mark.parametrize("worker_count", [0, 1])
def test_replay_does_not_raise_a_delivered_exception_again(worker_count):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter([0, None, 2, 3])

    loader = DataLoader(Stream(), num_workers=worker_count)
    iterator = iter(loader)
    with pytest.raises(TypeError):
        list(iterator)
    assert next(iterator) == 2
    loader.load_state_dict(loader.state_dict())
    assert flatten(loader) == [3]


def test_invalid_state_is_rejected_and_changes_nothing():
    loader = DataLoader(range(10), 2)
    next(iter(loader))
    state, other = loader.state_dict(), DataLoader(range(10), 5)
    with pytest.raises(InvalidArgumentError, match="expected batch_size=5, got batch_size=2"):
        other.load_state_dict(state)
    with pytest.raises(InvalidArgumentError, match="expected the state of a DataLoader"):
        other.load_state_dict({"_num_yielded": 1})
    with pytest.raises(InvalidArgumentError, match="corrupt"):
        other.load_state_dict(state | {"contents": {}})
    assert flatten(other) == list(range(10))
