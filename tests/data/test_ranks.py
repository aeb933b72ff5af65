"""Random numbers, epochs and states of datasets in a job of several ranks."""

import io
import itertools

import numpy as np
import pytest
from support.datasets import collect_outcomes

from tfqueues._utils.ranks import detect_rank
from tfqueues.data import Dataset
from tfqueues.errors import InvalidArgumentError


@pytest.fixture
def set_rank(monkeypatch):
    def set_environment(rank, world_size=2):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))

    return set_environment


def draw_number(element, rng):
    return rng.random()


def make_inner_numbers(element):
    return Dataset.range(3).map(draw_number, seed=0)


def make_shuffled_shard(index):
    return Dataset.range(60).shuffle(60, seed=1).shard(2, index).batch(3).prefetch(20)


@pytest.mark.parametrize(
    ("rank", "world_size", "expected"), [(2, 4, (2, 4)), ("", 4, (0, 1)), (-1, 4, (0, 1))]
)
def test_rank_is_read_from_environment(set_rank, rank, world_size, expected):
    set_rank(rank, world_size)
    assert detect_rank() == expected


@pytest.mark.parametrize(
    "add_stage",
    [
        lambda dataset: dataset.map(draw_number, seed=0),
        lambda dataset: dataset.flat_map(make_inner_numbers),
    ],
)
def test_random_numbers_differ_between_shards(add_stage):
    first, second = (list(add_stage(Dataset.range(40).shard(2, index))) for index in range(2))
    assert first != second
    assert first == list(add_stage(Dataset.range(40).shard(2, 0)))


def test_random_numbers_differ_between_file_shards(tmp_path):
    for name in "abcd":
        (tmp_path / name).touch()
    names = Dataset.list_files(tmp_path / "*", shuffle=False)
    shards = [names.map(draw_number, seed=0).auto_shard(2, index) for index in range(2)]
    assert len({*shards[0], *shards[1]}) == 4
    assert shards[0].is_sharded
    assert names.auto_shard(2, 0).named("names").is_sharded
    assert not names.is_sharded


def test_unsharded_ranks_have_same_order_and_different_random_values(set_rank):
    def read_rank(rank):
        set_rank(rank)
        shuffled = Dataset.range(20).shuffle(20, seed=0)
        kept = shuffled.map(lambda n, rng: (n, rng.random()), seed=0).filter(lambda n, x: x < 0.5)
        values = list(kept.map(lambda n, x, rng: (n, rng.random()), seed=0))
        return *zip(*values, strict=True), list(Dataset.range(2).flat_map(make_inner_numbers))

    first, second = read_rank(0), read_rank(1)
    assert first[0] == second[0]
    assert not {*first[1], *first[2]} & {*second[1], *second[2]}


def test_stages_before_shard_do_not_depend_on_rank(set_rank):
    numbers = Dataset.range(4).flat_map(make_inner_numbers)
    expected = list(numbers)
    set_rank(1)
    assert list(numbers.shard(2, 1)) == expected[1::2]


def test_set_epoch_selects_order_of_that_iteration():
    dataset, restarted = make_shuffled_shard(0), make_shuffled_shard(0)
    epochs = [collect_outcomes(iter(dataset)) for _ in range(4)]
    peek = iter(restarted)
    restarted.set_epoch(2)
    peek.close()
    assert [collect_outcomes(iter(restarted)) for _ in range(2)] == epochs[2:]
    with pytest.raises(InvalidArgumentError, match="epoch"):
        dataset.set_epoch(-1)


@pytest.mark.parametrize(
    "peek",
    [
        lambda dataset: next(iter(dataset)),
        lambda dataset: list(dataset.take(1)),
        lambda dataset: list(itertools.islice(dataset, 5)),
        lambda dataset: (iterator := iter(dataset), next(iterator)),
        iter,
    ],
)
def test_peek_on_one_rank_keeps_shards_disjoint(peek):
    shards, orders = [make_shuffled_shard(index) for index in range(2)], []
    for _ in range(2):
        results = [peek(shards[0]), peek(shards[0])]
        orders.append(np.concatenate([*shards[0], *shards[1]]).tolist())
        assert sorted(orders[-1]) == list(range(60))
        del results
    assert orders[0] != orders[1]


def test_abandoned_epoch_of_shard_is_reshuffled():
    shard = Dataset.range(60).shuffle(60, seed=1).shard(2, 0)
    assert list(itertools.islice(shard, 9)) != list(itertools.islice(shard, 9))


def test_state_never_gives_two_ranks_same_samples(set_rank):
    set_rank(0)
    unseeded_state = iter(Dataset.range(9).shuffle(9)).state_dict()
    shard_state = iter(make_shuffled_shard(0)).state_dict()
    iter(Dataset.range(9).shuffle(9)).load_state_dict(unseeded_state)
    set_rank(1)
    with pytest.raises(InvalidArgumentError, match="state of rank 0 on rank 1"):
        iter(Dataset.range(9).shuffle(9)).load_state_dict(unseeded_state)
    with pytest.raises(InvalidArgumentError, match="another pipeline"):
        iter(make_shuffled_shard(1)).load_state_dict(shard_state)


def test_state_without_salts_keeps_its_random_numbers():
    def make_dataset():
        return Dataset.range(8).shard(2, 1).map(draw_number, seed=0)

    state = iter(make_dataset()).state_dict()
    del state["rank"], state["is_salted"]
    for _ in range(2):
        resumed = iter(make_dataset())
        resumed.load_state_dict(state)
        state = resumed.state_dict()
    assert list(resumed) == list(Dataset.range(4).map(draw_number, seed=0))


def test_torch_loads_state_with_defaults():
    torch = pytest.importorskip("torch")
    record = np.zeros(2, [("a", ">i2"), ("b", "f4", 2)])
    values = [b"", np.float32(2), np.zeros((0, 3)), np.str_("a\0"), np.bytes_(b""), record]
    values += [record[0], np.arange(6).reshape(2, 3).T, np.datetime64(5, "s"), np.array(True)]

    def make_dataset():
        return Dataset.range(5).map(lambda n: (n, *values)).shuffle(5, seed=0)

    iterator, resumed, file = iter(make_dataset()), iter(make_dataset()), io.BytesIO()
    next(iterator)
    torch.save(iterator.state_dict(), file)
    file.seek(0)
    resumed.load_state_dict(torch.load(file))
    assert repr(list(resumed)) == repr(list(iterator))
