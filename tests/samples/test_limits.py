"""Backpressure, expiry, staleness and admission."""

import math

import pytest
from support.callers import ThreadCaller, run_concurrently
from support.waiting import TIMEOUT_SECONDS, wait_until

import tfqueues as tfq
from samples.stores import (
    combine_store_shards,
    get_numbers,
    make_responses,
    make_store,
    make_train_store,
    score_all,
    take_numbers,
)
from tfqueues.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    OutOfRangeError,
    ResourceExhaustedError,
)
from tfqueues.resources.samples._kernels import writes

caller = ThreadCaller()


def is_admitted(store, count):
    try:
        store.admit_samples(count, timeout=0).release()
    except DeadlineExceededError:
        return False
    return True


def test_first_row_of_group_reserves_capacity_for_the_rest():
    store = make_train_store(4)
    store.put_samples(make_responses(1, 2, 3), ["a", "a", "b"])
    blocked = caller.block(store, "put_samples", make_responses(5), "c")
    store.put_samples(make_responses(4), "b", timeout=0)
    assert (store.size(), take_numbers(store, max_size=2)) == (4, [1, 2])
    assert len(blocked.result()) == 1


@pytest.mark.parametrize("limits", [{"capacity": 4}, {"capacity": None, "memory_limit": 32}])
def test_one_producer_can_interleave_more_groups_than_fit(limits):
    store = make_train_store(**limits)

    def produce():
        for number in [*range(10)] * 2:
            store.put_samples(make_responses(number), number)

    def consume():
        return [take_numbers(store, min_size=4, max_size=4, timeout=None) for _ in range(5)]

    assert run_concurrently(produce, consume)[1] == [[n, n, n + 1, n + 1] for n in range(0, 10, 2)]


def test_minimum_sizes_above_capacity_do_not_deadlock():
    store = make_store(4)

    def produce():
        for number in range(30):
            store.put_samples(make_responses(number), number % 15)

    def score():
        for _ in range(6):
            with store.take_samples("score", 5, min_size=5) as batch:
                store.update_samples(batch.keys, {"reward": [0] * 5})

    def train():
        return [take_numbers(store, max_size=6, min_size=6, timeout=None) for _ in range(5)]

    batches = run_concurrently(produce, score, train)[2]
    assert sorted(number for batch in batches for number in batch) == list(range(30))


def test_idle_task_does_not_lift_backpressure():
    store = make_store(4)
    store.put_samples(make_responses(1, 2, 3, 4))
    score_all(store)
    scoring = caller.block(store, "take_samples", "score", min_size=100)
    with pytest.raises(DeadlineExceededError):
        store.put_samples(make_responses(5, 6), timeout=0)
    store.close()
    assert isinstance(scoring.future.exception(TIMEOUT_SECONDS), OutOfRangeError)


def test_memory_limit_counts_updates_but_never_blocks_them():
    store = make_store(None, None, memory_limit=20)
    keys = store.put_samples(make_responses(1, 2))
    store.update_samples(keys, {"reward": [0, 0]})
    assert store.statistics().nbytes == 24
    with pytest.raises(DeadlineExceededError, match=r"24 bytes.*'score': 2, 'train': 2"):
        store.put_samples({"response": [[]]}, timeout=0)
    with pytest.raises(ResourceExhaustedError, match="memory_limit=20"):
        store.put_samples({"response": [[1, 2, 3]]})


def test_abandoned_groups_expire_and_groups_in_use_do_not():
    store = make_store(group_timeout=0.005)
    store.put_samples(make_responses(1, 2), "never scored")
    assert take_numbers(store, "score") == [1, 2]
    store.put_samples(make_responses(3, 4, 5), ["complete", "complete", "incomplete"])
    wait_until(lambda: store.statistics().expired == 3)
    assert take_numbers(store, "score") == [3, 4]


def test_expiry_ends_waits_without_another_call():
    store = make_store(2, tasks={"train": ["reward"]}, group_timeout=0.005)
    for _ in range(2):
        store.put_samples(make_responses(1, 2), timeout=TIMEOUT_SECONDS)
    store.close()
    with pytest.raises(OutOfRangeError):
        store.take_samples("train", timeout=TIMEOUT_SECONDS)
    assert store.statistics().expired == 4


def test_group_is_as_stale_as_its_oldest_row():
    store = make_train_store(max_staleness=1)
    store.put_samples(make_responses(1, 2, 3, 4), ["a", "a", "b", "b"], [1, 0, 1, 1])
    store.set_version(2)
    store.put_samples(make_responses(5, 6), version=0)
    assert (take_numbers(store), store.statistics().stale, store.version) == ([3, 4], 4, 2)
    with pytest.raises(InvalidArgumentError, match="at least the current version, 2, got 1"):
        store.set_version(1)


def test_stale_row_without_group_affects_no_other_row():
    store = make_train_store(group_size=None, max_staleness=0)
    store.put_samples(make_responses(1, 2), version=[0, 1])
    store.set_version(1)
    assert take_numbers(store) == [2]


@pytest.mark.parametrize("group_size", [None, 2])
@pytest.mark.parametrize(
    "get_interface",
    [lambda store: store, lambda store: combine_store_shards([tfq.share(store)])],
    ids=["local", "sharded"],
)
def test_prompts_get_their_version_with_their_responses(get_interface, group_size):
    columns = dict.fromkeys(["prompt", "response"], ("int64", (None,)))
    tasks = {"rollout": ["prompt"], "train": ["response"]}
    local_store = tfq.SampleStore(8, columns, tasks, group_size=group_size, max_staleness=1)
    store = get_interface(local_store)
    store.put_samples({"prompt": [[0]] * 8})
    store.set_version(5)
    local_store.load_state_dict(local_store.state_dict())
    for version in None, 4, 3:
        with store.take_samples("rollout", 2) as batch:
            assert batch.versions.tolist() == [5, 5]
            store.update_samples(batch.keys, make_responses(1, 2), version)
            store.update_samples(batch.keys, make_responses(3, 4), 0)
    with store.take_samples("train") as batch:
        assert batch.versions.tolist() == [5, 5, 4, 4]
    assert (store.statistics().stale, store.ready_size("rollout")) == (2, 2)
    with pytest.raises(DeadlineExceededError, match=r"any of \['response'\], 2 rows were stale"):
        local_store.take_samples("train", timeout=0)


@pytest.mark.parametrize("samples_per_version", [4, None])
@pytest.mark.parametrize("max_staleness", [0, 2])
@pytest.mark.parametrize("advances_in_block", [False, True])
def test_admission_allows_exactly_the_rows_that_will_be_trained_on(
    samples_per_version, max_staleness, advances_in_block
):
    store = make_train_store(max_staleness=max_staleness, samples_per_version=samples_per_version)
    with pytest.raises(DeadlineExceededError):
        store.take_samples("train", 4, min_size=4, timeout=0)
    for version in range(1, 6):
        while is_admitted(store, 2):
            store.put_samples(make_responses(0, 0))
        assert store.size() == 4 * (max_staleness + 1)
        with store.take_samples("train", 4, min_size=4):
            if advances_in_block:
                store.set_version(version)
        assert is_admitted(store, 2) == advances_in_block
        store.set_version(version)
    assert store.statistics().stale == 0


def test_admission_waits_for_next_version_and_open_admissions_count():
    store = make_train_store(max_staleness=0, samples_per_version=2)
    with store.admit_samples(2) as admission:
        waiting = caller.block(store, "admit_samples", 2)
        store.put_samples(make_responses(1, 2), version=admission.version)
    assert (take_numbers(store), store.statistics().producers_waiting) == ([1, 2], 1)
    store.set_version(1)
    assert waiting.result().version == 1


def test_admission_is_granted_when_every_task_waits_for_rows():
    store = make_train_store(max_staleness=0, samples_per_version=2)
    store.put_samples(make_responses(1, 2))
    waiting = caller.block(store, "admit_samples", 2)
    training = caller.start(store, "take_samples", "train", min_size=4)
    with waiting.result():
        store.put_samples(make_responses(3, 4))
    assert get_numbers(training.result()) == [1, 2, 3, 4]


def test_admission_is_granted_when_waiting_task_holds_lease():
    store = make_train_store(max_staleness=0)
    store.put_samples(make_responses(1, 2))
    with store.take_samples("train"):
        waiting = caller.block(store, "admit_samples", 2)
        training = caller.start(store, "take_samples", "train")
        with waiting.result():
            store.put_samples(make_responses(3, 4))
        assert get_numbers(training.result()) == [3, 4]


def test_admission_is_granted_when_worker_of_two_tasks_waits_for_first():
    store = make_store(max_staleness=0)
    store.put_samples(make_responses(1, 2))
    score_all(store)
    assert take_numbers(store) == [1, 2]
    waiting = caller.block(store, "admit_samples", 2)
    scoring = caller.start(store, "take_samples", "score")
    with waiting.result():
        store.put_samples(make_responses(3, 4))
    assert get_numbers(scoring.result()) == [3, 4]


def test_admission_is_granted_after_stall_when_worker_holds_batch_of_other_task(monkeypatch):
    monkeypatch.setattr(writes, "STALL_SECONDS", math.inf)
    store = make_store(max_staleness=0)
    store.put_samples(make_responses(1, 2))
    score_all(store)
    with store.take_samples("train"):
        scoring = caller.block(store, "take_samples", "score")
        assert not is_admitted(store, 2)
        monkeypatch.setattr(writes, "STALL_SECONDS", 0.02)
        with store.admit_samples(2, timeout=TIMEOUT_SECONDS):
            store.put_samples(make_responses(3, 4))
        assert get_numbers(scoring.result()) == [3, 4]


def test_admission_waits_while_another_worker_scores_trains_or_publishes():
    store = make_store(max_staleness=0, samples_per_version=2)
    store.put_samples(make_responses(1, 2))
    with store.take_samples("score") as batch:
        caller.block(store, "take_samples", "score")
        training = caller.block(store, "take_samples", "train")
        assert not is_admitted(store, 2)
        store.update_samples(batch.keys, {"reward": [0, 0]})
    with training.result():
        assert not is_admitted(store, 2)
    assert not is_admitted(store, 2)
    store.close()


def test_container_reset_ends_takes_that_wait_for_columns():
    with tfq.container("samples"):
        store, namesake = make_store(shared_name="s"), make_store(shared_name="s")
    namesake.put_samples(make_responses(1, 2))
    training = caller.block(store, "take_samples", "train")
    tfq.reset_container("samples")
    assert isinstance(training.future.exception(TIMEOUT_SECONDS), OutOfRangeError)
