"""Waiting, leases, cancellation and closing behave identically through every interface."""

import pytest
from support.callers import Interrupted
from support.waiting import count_waiters, wait_until

from samples.stores import (
    get_numbers,
    make_responses,
    make_store,
    make_train_store,
    score_all,
    take_numbers,
)
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    OutOfRangeError,
    ProducerError,
)


def test_task_waits_for_its_columns_and_for_complete_groups(caller):
    store = make_store()
    training = caller.block(store, "take_samples", "train", 8)
    scoring = caller.block(store, "take_samples", "score", 8)
    keys = caller.call(store, "put_samples", make_responses(1), group="a", version=3)
    with scoring.result() as batch:
        assert (batch.keys.tolist(), batch.groups, "reward" in batch) == ([*keys], ["a"], False)
        caller.call(store, "update_samples", batch.keys, {"reward": [0.5]})
    assert (store.ready_size("train"), training.done()) == (0, False)
    caller.call(store, "put_samples", {"response": [[2, 3]], "reward": [1]}, "a", 4)
    with training.result() as batch:
        assert [row.tolist() for row in batch["response"]] == [[1], [2, 3]]
        assert (batch["reward"].tolist(), batch.versions.tolist()) == ([0.5, 1], [3, 4])
    assert (store.size(), take_numbers(store, "score"), store.size()) == (1, [2], 0)


def test_takers_are_served_in_order_and_receive_returned_rows(caller):
    store = make_train_store(group_size=None)
    first = caller.block(store, "take_samples", "train", min_size=2)
    second = caller.block(store, "take_samples", "train")
    store.put_samples(make_responses(1))
    store.put_samples(make_responses(2))
    with pytest.raises(KeyError), first.result() as batch:
        batch["reward"]
    assert get_numbers(second.result()) == [1, 2]
    assert store.statistics().returned == 2


def test_timeout_changes_nothing(caller):
    store = make_train_store(2)
    store.put_samples(make_responses(1, 2))
    with pytest.raises(DeadlineExceededError, match="capacity"):
        caller.call(store, "put_samples", make_responses(3, 4), timeout=0.001)
    with pytest.raises(DeadlineExceededError, match="admission of 2 rows"):
        caller.call(store, "admit_samples", 2, 0)
    with pytest.raises(DeadlineExceededError, match=r"4 rows of the task 'train' \(2 ready"):
        caller.call(store, "take_samples", "train", min_size=4, timeout=0.001)
    with pytest.raises(InvalidArgumentError, match="timeout"):
        caller.call(store, "take_samples", "train", timeout=-1)
    assert (take_numbers(store), store.size(), count_waiters(store)) == ([1, 2], 0, 0)


def test_cancellation_changes_nothing(caller):
    store = make_store(2)
    store.put_samples(make_responses(1, 2))
    calls = [("put_samples", make_responses(3, 4)), ("admit_samples", 2), ("take_samples", "train")]
    pending_calls = [caller.block(store, *call) for call in calls]
    for pending in pending_calls:
        pending.cancel()
    for pending in pending_calls:
        with pytest.raises(Interrupted):
            pending.result()
    wait_until(lambda: count_waiters(store) == 0)
    score_all(store)
    assert (take_numbers(store), store.size(), store.statistics().admitted) == ([1, 2], 0, 0)


def test_finishing_rows_admits_blocked_producers(caller):
    store = make_train_store(4)
    store.put_samples(make_responses(1, 2, 3, 4))
    put = caller.block(store, "put_samples", make_responses(5, 6))
    admission = caller.block(store, "admit_samples", 2)
    with store.take_samples("train"):
        assert count_waiters(store) == 2
    with admission.result():
        assert (len(put.result()), store.statistics().admitted) == (2, 2)
    assert store.statistics().admitted == 0


def test_close_lets_tasks_finish_their_rows(caller):
    store = make_store(4)
    store.put_samples(make_responses(1, 2, 3), group=["a", "a", "b"])
    producers = [
        caller.block(store, *call)
        for call in [("put_samples", make_responses(4, 5)), ("admit_samples", 2)]
    ]
    training = caller.block(store, "take_samples", "train", min_size=2)
    caller.call(store, "close")
    for producer in producers:
        with pytest.raises(CancelledError, match="closed"):
            producer.result()
    score_all(store)
    with training.result() as batch:
        assert get_numbers(batch) == [1, 2]
        successor = caller.block(store, "take_samples", "train", min_size=4)
        batch.release()
    with successor.result() as batch:
        assert get_numbers(batch) == [1, 2]
        last = caller.block(store, "take_samples", "train")
    with pytest.raises(OutOfRangeError, match="'train' has no rows left"):
        last.result()
    assert (store.is_closed(), store.statistics().discarded) == (True, 1)


def test_failure_delivers_ready_rows_and_then_its_cause(caller):
    store = make_store()
    store.put_samples(make_responses(1, 2))
    training = caller.block(store, "take_samples", "train")
    caller.call(store, "fail", LookupError("no prompts"))
    with pytest.raises(ProducerError, match="no prompts") as raised:
        training.result()
    assert isinstance(raised.value.__cause__, LookupError)
    assert take_numbers(store, "score", min_size=8) == [1, 2]
