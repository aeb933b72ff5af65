"""A store that is sharded by group behaves like one store."""

import pickle

import pytest
from support.callers import ThreadCaller
from support.waiting import TIMEOUT_SECONDS, count_waiters, wait_until

import tfqueues as tfq
from samples.stores import (
    COLUMNS,
    TASKS,
    combine_store_shards,
    get_numbers,
    make_responses,
    make_store,
    make_train_store,
    score_all,
    take_numbers,
)
from tfqueues.async_ import wrap
from tfqueues.errors import DeadlineExceededError, FailedPreconditionError, OutOfRangeError
from tfqueues.remote import on_ray, remove_from_ray, shards_of

caller = ThreadCaller()


def make_shards(create_store, **options):
    return combine_store_shards([tfq.share(create_store(**options)) for _ in range(3)])


def check_cycle(store):
    """Pass 12 groups through `store`, whose rows arrive in separate calls."""
    training = caller.start(store, "take_samples", "train", min_size=24)
    for _ in range(2):
        keys = store.put_samples(make_responses(*range(12)), range(12))
        store.update_samples(keys[::-1], {"reward": range(11, -1, -1)})
    assert all(shard.size() for shard in shards_of(store))
    with training.result() as batch:
        assert sorted(batch.groups[::2]) == list(range(12))
        assert get_numbers(batch) == batch["reward"].tolist() == batch.groups
        assert {*keys} < {*batch.keys}
    assert (store.discard_group(5), store.size()) == (2, 22)
    score_all(store)
    statistics = store.statistics()
    assert (statistics.size, statistics.finished, statistics.discarded) == (0, 22, 2)


def test_groups_are_routed_and_batches_are_gathered():
    store = make_shards(make_store)
    check_cycle(pickle.loads(pickle.dumps(store)))
    with pytest.raises(FailedPreconditionError, match="shards_of"):
        store.state_dict()


def test_store_on_ray_is_sharded_by_group(cluster):
    store = on_ray(tfq.SampleStore, 64, COLUMNS, TASKS, group_size={"train": 2}, shards=2)
    check_cycle(store)
    remove_from_ray(store)


@pytest.mark.usefixtures("tolerate_pauses")
def test_limits_of_take_apply_to_whole_batch_and_rows_return_to_all_shards():
    store = make_shards(make_train_store, group_size=None)
    store.put_samples({"response": [[number] * 3 for number in range(9)]}, range(9))
    for limits, expected in ({"max_size": 7}, 7), ({"max_tokens": 23}, 7), ({"max_tokens": 1}, 1):
        with pytest.raises(KeyError), store.take_samples("train", **limits) as batch:
            batch["reward"]
        assert (len(batch), store.ready_size("train")) == (expected, 9)
    with pytest.raises(DeadlineExceededError, match=r"10 rows of the task 'train' \(9 ready"):
        store.take_samples("train", min_size=10, timeout=0.001)
    wait_until(lambda: count_waiters(store) == 0)


@pytest.mark.usefixtures("tolerate_pauses")
def test_put_that_times_out_at_one_shard_stores_nothing():
    store = make_shards(make_train_store, capacity=2)
    shards_of(store)[1].put_samples(make_responses(0, 0))
    with pytest.raises(DeadlineExceededError):
        store.put_samples(make_responses(*range(12)), range(12), timeout=0.001)
    assert store.size() == 2


def test_batch_may_exceed_capacity_of_shards_and_close_ends_it():
    store = make_shards(make_train_store, capacity=2)
    training = caller.block(store, "take_samples", "train", min_size=100)
    for group in range(8):
        store.put_samples(make_responses(group, group), group, timeout=TIMEOUT_SECONDS)
    store.close()
    with training.result() as batch:
        assert len(batch) == 16
    with pytest.raises(OutOfRangeError):
        store.take_samples("train")


@pytest.mark.anyio
@pytest.mark.usefixtures("tolerate_pauses")
async def test_admission_and_versions_cover_all_shards():
    store = make_shards(make_train_store, max_staleness=0, samples_per_version=8)
    proxy = wrap(store)
    for group in range(4):
        async with await proxy.admit_samples(2, timeout=0):
            await proxy.put_samples(make_responses(group, group), group)
    waiting = caller.block(store, "admit_samples", 2)
    assert len(take_numbers(store, max_size=2)) == 2
    await proxy.set_version(1)
    assert (waiting.result().version, store.statistics().stale) == (1, 6)
