"""`Loader` in a job of several ranks, which the environment variables simulate."""

import itertools
import random

import numpy as np
import pytest

import tfqueues as tfq
from tfqueues.data import Dataset
from tfqueues.errors import InvalidArgumentError

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


@pytest.fixture
def run_ranks(monkeypatch):
    """Return a function that returns `run(rank)` for each rank of a job."""

    def run_each_rank(world_size, run):
        results = []
        for rank in range(world_size):
            with monkeypatch.context() as patch:
                patch.setenv("WORLD_SIZE", str(world_size))
                patch.setenv("RANK", str(rank))
                results.append(run(rank))
        return results

    return run_each_rank


def collect_batches(loader):
    return [batch.tolist() for batch in loader]


def flatten_batches(batches_by_rank):
    return [item for batches in batches_by_rank for batch in batches for item in batch]


def draw_number(item, rng):
    return rng.random()


class ShuffledSampler:
    """Yields indices, or batches of three, in an order from the global generator."""

    def __init__(self, count, is_batched=False):
        self.values = list(range(count))
        if is_batched:
            self.values = [self.values[start : start + 3] for start in range(0, count, 3)]

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return iter(random.sample(self.values, len(self.values)))


@pytest.mark.parametrize("source", [range(4), iter(range(4)), Dataset.range(4)])
def test_unsharded_source_requires_shard_argument(run_ranks, source):
    def start_epoch(_):
        with pytest.raises(InvalidArgumentError, match=r"of 2.*shard=True.*shard=False"):
            iter(loader)

    loader = tfq.Loader(source)
    run_ranks(2, start_epoch)
    batches = run_ranks(2, lambda _: collect_batches(tfq.Loader(range(2), shard=False)))
    assert batches == [[[0], [1]]] * 2


SHARDED_OPTIONS = {
    "sequential": lambda count, rank: {},
    "unseeded": lambda count, rank: {"shuffle": True},
    "seed of rank": lambda count, rank: {"shuffle": True, "seed": rank},
    "sampler": lambda count, rank: {"sampler": ShuffledSampler(count)},
}


@pytest.mark.parametrize("get_options", SHARDED_OPTIONS.values(), ids=SHARDED_OPTIONS)
@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_get_disjoint_items_and_equal_batch_counts(run_ranks, get_options, drop_last):
    for count, batch_size in itertools.product([0, 2, 3, 7, 12, 13, 14], [1, 2, 4]):

        def run_epoch(rank, count=count, batch_size=batch_size):
            options = get_options(count, rank) | {"drop_last": drop_last, "shard": True}
            batches = collect_batches(
                loader := tfq.Loader(range(count), None, batch_size, **options)
            )
            assert len(batches) == len(loader)
            return batches

        batches = run_ranks(3, run_epoch)
        items = flatten_batches(batches)
        assert len(set(map(len, batches))) == 1
        if drop_last:
            assert len(set(items)) == len(items) == count - count % (3 * batch_size)
        else:
            assert set(items) == set(range(count))
            assert len(items) == count or batch_size == 1 or count < 3


def test_set_epoch_changes_the_partition(run_ranks):
    def collect_partitions(_):
        loader = tfq.Loader(range(40), batch_size=20, shuffle=True, shard=True)
        epochs = [*collect_batches(loader), *collect_batches(loader)]
        loader.set_epoch(2)
        return [*epochs, *collect_batches(loader)]

    first, second, third = run_ranks(2, collect_partitions)[0]
    assert first != second
    assert set(first) == set(second) != set(third)


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: tfq.Loader(range(15), batch_sampler=ShuffledSampler(15, True), shard=True),
        lambda: tfq.Loader(iter(range(15)), batch_size=4, shard=True),
        lambda: tfq.Loader(iter(range(15)), abs, 4, shard=True, shuffle=True, workers=1),
        lambda: tfq.Loader(Dataset.range(15).shuffle(15), batch_size=4, shard=True),
    ],
)
def test_other_sources_are_divided_among_ranks(run_ranks, make_loader):
    batches = run_ranks(2, lambda _: collect_batches(make_loader()))
    assert sorted(flatten_batches(batches)) == list(range(15))
    assert len(batches[0]) == len(batches[1])


@pytest.mark.parametrize("shuffle", [False, True])
def test_drop_last_equalizes_the_batch_counts_of_an_iterable(run_ranks, shuffle):
    options = {"shard": True, "drop_last": True, "shuffle": shuffle}
    counts = run_ranks(
        2, lambda _: len(collect_batches(tfq.Loader(iter(range(7)), None, 2, **options)))
    )
    assert counts == [1, 1]


def test_source_with_a_single_shard_is_unsharded(run_ranks):
    class Stream:
        rank, world_size = 0, 1

        def __iter__(self):
            return iter(range(4))

    def run_epoch(_):
        with pytest.raises(InvalidArgumentError, match="shard=True"):
            iter(tfq.Loader(Stream()))
        return collect_batches(tfq.Loader(Stream(), batch_size=2, shard=True))

    assert run_ranks(2, run_epoch) == [[[0, 2]], [[1, 3]]]


def test_queue_cannot_be_sharded():
    with pytest.raises(InvalidArgumentError, match="pass shard=False"):
        tfq.Loader(tfq.FIFOQueue(1, "int64"), shard=True)


@pytest.mark.parametrize("shard", [None, True])
def test_sharded_dataset_is_not_divided_again(run_ranks, shard):
    def run_epoch(rank):
        return collect_batches(tfq.Loader(Dataset.range(4).shard(2, rank), None, 2, shard=shard))

    assert run_ranks(2, run_epoch) == [[[0, 2]], [[1, 3]]]


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda rank: tfq.Loader(range(4), draw_number, seed=0, shard=False),
        lambda rank: tfq.Loader(Dataset.range(8).shard(2, rank), draw_number, seed=0),
        lambda rank: tfq.Loader(
            range(4), lambda _: np.random.rand(), 2, seed=0, shard=False, workers=1
        ),
    ],
)
def test_random_numbers_differ_among_ranks(run_ranks, make_loader):
    draws = flatten_batches(run_ranks(2, lambda rank: collect_batches(make_loader(rank))))
    assert len(set(draws)) == 8


def test_set_epoch_reaches_a_dataset():
    def run_epoch(loader, epoch):
        loader.set_epoch(epoch)
        return collect_batches(loader)

    first, second = (tfq.Loader(Dataset.range(8).shuffle(8, seed=0), None, 8) for _ in range(2))
    orders = [run_epoch(first, epoch) for epoch in range(3)]
    assert run_epoch(second, 2) == orders[2] != orders[0]
    assert resume_epoch(second, first.state_dict()) == collect_batches(first) != orders[2]


def save_after_first_batch(loader, epoch=3):
    """Return the state after the first batch, and the remaining batches."""
    getattr(loader.sampler, "set_epoch", id)(epoch)
    next(batches := iter(loader))
    return loader.state_dict(), collect_batches(batches)


def resume_epoch(loader, state):
    loader.load_state_dict(state)
    return collect_batches(loader)


def make_sampler_loader(rank, world_size=2, is_batched=False):
    data = pytest.importorskip("torch.utils.data")
    sampler = data.DistributedSampler(range(24), world_size, rank)
    if is_batched:
        return tfq.Loader(range(24), batch_sampler=data.BatchSampler(sampler, 4, False))
    return tfq.Loader(range(24), lambda item, rng: item + rng.random(), 4, sampler=sampler, seed=1)


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda rank: tfq.Loader(range(9), batch_size=2, shuffle=True, shard=True),
        lambda rank: tfq.Loader(range(9), draw_number, 2, shuffle=True, seed=1, shard=True),
        lambda rank: tfq.Loader(range(9), draw_number, 2, shuffle=True, seed=1, shard=False),
        lambda rank: tfq.Loader(Dataset.range(24).distribute(2, rank), batch_size=2),
        make_sampler_loader,
        lambda rank: make_sampler_loader(rank, is_batched=True),
    ],
)
def test_state_of_rank_zero_resumes_each_ranks_own_items(run_ranks, make_loader):
    results = run_ranks(2, lambda rank: save_after_first_batch(make_loader(rank)))
    resumed = run_ranks(2, lambda rank: resume_epoch(make_loader(rank), results[0][0]))
    assert resumed == [remaining for _, remaining in results]


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda rank: tfq.Loader(range(9), shuffle=True, seed=rank, shard=True),
        lambda rank: tfq.Loader(range(9), shuffle=True, shard=False),
        lambda rank: tfq.Loader(range(9), sampler=ShuffledSampler(9), shard=True),
        lambda rank: tfq.Loader(range(9), sampler=range(rank, 9, 2), shard=False),
        lambda rank: tfq.Loader(Dataset.range(9), shard=True),
    ],
)
def test_state_that_determines_no_position_on_another_rank_is_rejected(run_ranks, make_loader):
    results = run_ranks(2, lambda rank: save_after_first_batch(make_loader(rank)))

    def resume_rank(rank):
        with pytest.raises(InvalidArgumentError, match=f"belongs to shard {1 - rank} of 2"):
            make_loader(rank).load_state_dict(results[1 - rank][0])
        assert resume_epoch(make_loader(rank), results[rank][0]) == results[rank][1]

    run_ranks(2, resume_rank)


def test_world_size_can_change_only_between_epochs(run_ranks):
    def make_loader():
        return tfq.Loader(range(12), shuffle=True, shard=True)

    def save_states(_):
        return save_after_first_batch(loader := make_loader())[0], loader.state_dict()

    def resume_rank(_):
        with pytest.raises(InvalidArgumentError, match="shard 0 of 2"):
            make_loader().load_state_dict(state_in_epoch)
        return resume_epoch(make_loader(), state_after_epoch)

    state_in_epoch, state_after_epoch = run_ranks(2, save_states)[0]
    assert sorted(flatten_batches(run_ranks(3, resume_rank))) == list(range(12))


def test_state_loaded_before_the_job_starts_is_adapted_to_the_rank(run_ranks):
    def make_loader():
        return tfq.Loader(range(12), shuffle=True, shard=True)

    results = run_ranks(2, lambda _: save_after_first_batch(make_loader()))
    loaders = [make_loader(), make_loader()]
    for loader in loaders:
        loader.load_state_dict(results[0][0])
    resumed = run_ranks(2, lambda rank: collect_batches(loaders[rank]))
    assert resumed == [remaining for _, remaining in results]


def test_version_0_1_state_of_rank_zero_resumes_each_ranks_own_indices():
    def make_loader(rank, world_size=2):
        return tfq.Loader(range(24), None, 4, sampler=make_sampler_loader(rank, world_size).sampler)

    orders = [list(make_loader(rank).sampler) for rank in range(2)]
    contents = {"epoch": 0, "given": 4, "keyed": False, "order": np.array(orders[0][4:])}
    contents |= {"iterable": None, "seed": 1, "told": None, "history": None}
    state = make_loader(0).state_dict() | {"contents": contents}
    for rank in range(2):
        assert flatten_batches([resume_epoch(make_loader(rank), state)]) == orders[rank][4:]
    with pytest.raises(InvalidArgumentError, match="another rank"):
        make_loader(0, 3).load_state_dict(state)
