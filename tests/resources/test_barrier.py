"""Barriers."""

import gc
import pickle
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.callers import Interrupted, run_concurrently
from support.scripts import run_script
from support.waiting import count_waiters

import tfqueues as tfq
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    OutOfRangeError,
    ProducerError,
    ResourceExhaustedError,
)

FIRST_INDEX = -(2**63)


def make_barrier(ready_keys="", incomplete_keys="", **options):
    barrier = tfq.Barrier(["int64", "float32"], [(), (2,)], **options)
    barrier.insert_many(
        0, list(ready_keys + incomplete_keys), [ord(key) for key in ready_keys + incomplete_keys]
    )
    insert_second_component(barrier, ready_keys)
    return barrier


def insert_second_component(barrier, keys):
    barrier.insert_many(1, list(keys), np.ones((len(keys), 2), "float32"))


def get_keys(batch):
    assert batch.values[0].tolist() == [ord(key) for key in batch.keys]
    return b"".join(batch.keys).decode()


def test_keys_are_taken_in_first_insertion_order():
    barrier = make_barrier(incomplete_keys="abcdefgh")
    barrier.insert_many(0, ["z"], [ord("z")])
    insert_second_component(barrier, "zhgfedcb")
    batch = barrier.take_many(8)
    assert (get_keys(batch), batch.indices.tolist()) == (
        "bcdefghz",
        [FIRST_INDEX] * 7 + [FIRST_INDEX + 1],
    )


def test_completed_key_can_be_reused_within_one_insert():
    barrier = make_barrier(incomplete_keys="a")
    insert_second_component(barrier, "aa")
    barrier.insert_many(0, ["a"], [ord("a")])
    assert get_keys(barrier.take_many(2)) == "aa"
    assert barrier.statistics().nbytes == 0


@pytest.mark.parametrize(
    ("index", "keys", "values", "error_type"),
    [
        (1, ["a", "n", "n"], np.ones((3, 2)), InvalidArgumentError),
        (1, ["a", "a", "a"], np.ones((3, 2)), InvalidArgumentError),
        (0, ["n", "a"], [1, 2], InvalidArgumentError),
        (1, ["a"], np.ones((1, 3)), InvalidArgumentError),
        (1, ["a", "b"], np.ones((1, 2)), InvalidArgumentError),
        (-1, ["a"], np.ones((1, 2)), InvalidArgumentError),
        (2, ["a"], np.ones((1, 2)), InvalidArgumentError),
        (0, "n", [1], ValueError),
        (0, [1], [1], TypeError),
        (0, ["n"], [1.5], TypeError),
        (0, ["l", "m"], [1, 2], ResourceExhaustedError),
    ],
)
def test_rejected_insert_changes_nothing(index, keys, values, error_type):
    barrier = make_barrier(incomplete_keys="ab", max_incomplete=3)
    initial_statistics = barrier.statistics()
    with pytest.raises(error_type, match="Barrier 'barrier'"):
        barrier.insert_many(index, keys, values)
    assert barrier.statistics() == initial_statistics
    insert_second_component(barrier, "ab")
    assert get_keys(barrier.take_many(2)) == "ab"


def test_undeclared_shapes_are_inferred_from_first_insert():
    barrier = tfq.Barrier(["float32", "string"])
    with pytest.raises(InvalidArgumentError, match="non-empty rows"):
        barrier.insert_many(0, ["a"], np.ones((1, 0)))
    barrier.insert_many(0, ["é"], np.ones((1, 3)))
    with pytest.raises(InvalidArgumentError, match=r"\[3\].*\[4\]"):
        barrier.insert_many(0, ["b"], np.ones((1, 4)))
    barrier.insert_many(1, np.array(["é"]), ["text"])
    assert barrier.take_many(0).values[0].shape == (0, 3)
    _, keys, (numbers, text) = barrier.take_many(1)
    assert (list(keys), numbers.tolist(), list(text)) == (["é".encode()], [[1, 1, 1]], [b"text"])


@pytest.mark.parametrize("shapes", [[(None,)], [(0,)], [(), ()]])
def test_invalid_shapes_are_rejected(shapes):
    with pytest.raises(InvalidArgumentError):
        tfq.Barrier(["int32"], shapes)


@pytest.mark.parametrize("size", [2, 100_000])
def test_insert_copies_values(size):
    barrier = tfq.Barrier(["float32"] * 2, [(size,)] * 2)
    rows = np.arange(4 * size, dtype="float32").reshape(2, -1)
    expected = rows.copy()
    barrier.insert_many(1, ["a", "b"], rows[:, ::2])
    barrier.insert_many(0, ["b", "a"], rows[:, :size])
    rows[:] = -1
    first, second = barrier.take_many(2).values
    assert np.array_equal(first, expected[::-1, :size])
    assert np.array_equal(second, expected[:, ::2])


def test_timed_out_or_cancelled_take_loses_no_keys(caller):
    barrier = make_barrier("ab", "c")
    with pytest.raises(DeadlineExceededError, match="2 ready, 1 incomplete"):
        caller.call(barrier, "take_many", 3, True, timeout=0.01)
    first, second = (caller.block(barrier, "take_many", 3) for _ in range(2))
    first.cancel()
    with pytest.raises(Interrupted):
        first.result()
    insert_second_component(barrier, "c")
    assert (get_keys(second.result()), count_waiters(barrier)) == ("abc", 0)


@pytest.mark.parametrize("cancel_pending_enqueues", [False, True])
def test_blocked_take_returns_small_batch_on_close(caller, cancel_pending_enqueues):
    barrier = make_barrier("ab")
    pending_take = caller.block(barrier, "take_many", 3, True)
    barrier.close(cancel_pending_enqueues)
    assert get_keys(pending_take.result()) == "ab"


def test_unsatisfiable_take_raises_after_close(caller):
    barrier = make_barrier(incomplete_keys="a")
    small_batch_take, full_batch_take = (
        caller.block(barrier, "take_many", 3, True),
        caller.block(barrier, "take_many", 3),
    )
    barrier.close()
    with pytest.raises(OutOfRangeError):
        full_batch_take.result()
    with pytest.raises(OutOfRangeError):
        barrier.take_many(1, True)
    insert_second_component(barrier, "a")
    assert get_keys(small_batch_take.result()) == "a"


def test_closed_barrier_accepts_only_incomplete_keys(caller):
    barrier = make_barrier("a", "bc")
    barrier.close()
    barrier.close()
    insert_second_component(barrier, "")
    with pytest.raises(CancelledError):
        insert_second_component(barrier, "bn")
    pending_take = caller.block(barrier, "take_many", 3)
    insert_second_component(barrier, "b")
    assert [entry.key for entry in barrier.expire(0)] == [b"c"]
    with pytest.raises(OutOfRangeError):
        pending_take.result()
    barrier.close(True)
    with pytest.raises(CancelledError):
        insert_second_component(barrier, "")
    assert get_keys(barrier.take_many(2)) == "ab"


def test_failure_raises_producer_error(caller):
    barrier = make_barrier("a", "b")
    pending_take = caller.block(barrier, "take_many", 2)
    with pytest.raises(KeyError), barrier:
        raise KeyError("lost")
    with pytest.raises(ProducerError) as raised:
        pending_take.result()
    assert isinstance(raised.value.__cause__, KeyError)
    assert (get_keys(barrier.take_many(1)), barrier.statistics().discarded) == ("a", 1)


def test_incomplete_keys_are_listed_and_expired():
    barrier = make_barrier("r", "ab")
    insert_second_component(barrier, "c")
    entries = barrier.incomplete()
    assert [(entry.key, entry.missing) for entry in entries] == [
        (b"a", [1]),
        (b"b", [1]),
        (b"c", [0]),
    ]
    assert entries[0].age > entries[2].age >= 0
    assert barrier.expire(1000) == []
    assert [entry.values.get(0) for entry in barrier.expire(0)] == [ord("a"), ord("b"), None]
    assert (barrier.incomplete_size(), barrier.ready_size()) == (0, 1)
    assert barrier.statistics().nbytes == 16


def test_stored_objects_are_released_with_barrier():
    barrier, value = tfq.Barrier([object, object]), threading.Event()
    barrier.insert_many(0, ["a", "b"], [value, value])
    barrier.insert_many(1, ["a"], [value])
    reference = weakref.ref(value)
    del value, barrier
    gc.collect()
    assert reference() is None


@pytest.mark.usefixtures("skip_ray_callers")
def test_shared_name_shares_state_until_container_reset(caller):
    with tfq.container("barriers"):
        first, second = make_barrier("a", shared_name="b"), make_barrier(shared_name="b")
        with pytest.raises(InvalidArgumentError, match="max_incomplete"):
            make_barrier(shared_name="b", max_incomplete=1)
    pending_take = caller.block(first, "take_many", 2)
    tfq.reset_container("barriers")
    with pytest.raises(OutOfRangeError):
        pending_take.result()
    assert repr(second).endswith("1 stored, closed>")
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(first)


@pytest.mark.usefixtures("frequent_switches")
def test_each_key_is_taken_exactly_once():
    barrier, key_count = tfq.Barrier(["int64"] * 3, [(), (300,), ()]), 3000

    def insert_component(index):
        for chunk in np.array_split(np.random.default_rng(index).permutation(key_count), 500):
            rows = np.repeat(chunk[:, None], 300, 1) if index == 1 else chunk
            barrier.insert_many(index, list(map(str, chunk)), rows)

    def take_batches():
        taken_keys = []
        for _ in range(key_count // 15):
            _, keys, (first, second, third) = barrier.take_many(5)
            assert (
                list(map(int, keys)) == first.tolist() == second[:, -1].tolist() == third.tolist()
            )
            taken_keys += first.tolist()
        return taken_keys

    results = run_concurrently(
        take_batches,
        take_batches,
        take_batches,
        *(lambda index=index: insert_component(index) for index in range(3)),
    )
    assert sorted(np.concatenate(results[:3])) == list(range(key_count))


def test_join_features_example_joins_items():
    example_path = Path(__file__).parents[2] / "docs/examples/join_features.py"
    result = run_script(example_path.read_text())
    assert result.stdout == "Joined 997 items; 3 images had no caption.\n", result.stderr
