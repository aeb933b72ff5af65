"""The dequeue order of the priority and shuffle queues."""

import itertools
from collections import Counter

import numpy as np
import pytest

from tfqueues import PriorityQueue, RandomShuffleQueue
from tfqueues.errors import DeadlineExceededError, InvalidArgumentError


def create_closed_shuffle_queue(count, seed, min_after_dequeue=0, **options):
    queue = RandomShuffleQueue(None, min_after_dequeue, "i8", (), seed=seed, **options)
    queue.enqueue_many(np.arange(count))
    queue.close()
    return queue


@pytest.mark.parametrize("count", [1, 2, 3, 8, 1000, 40_000])
def test_dequeue_order_is_stable_sort_by_priority(count):
    priorities = np.random.default_rng(count).choice([-(2**63), -1, 0, 1, 2**63 - 1], count)
    queue = PriorityQueue(None, "i8", ())
    queue.enqueue_many((priorities, np.arange(count)))
    queue.close()
    order = [queue.dequeue()[1], *(i for _, batch in queue.batches(999) for i in batch)]
    assert order == np.argsort(priorities, kind="stable").tolist()


def test_equal_priorities_stay_in_fifo_order_across_dequeues():
    queue = PriorityQueue(None, "i8", ())
    order = []
    for start in range(0, 30, 3):
        queue.enqueue_many(([0] * 3, range(start, start + 3)))
        order.append(queue.dequeue()[1])
    assert order + queue.dequeue_many(20)[1].tolist() == list(range(30))


@pytest.mark.parametrize(
    ("priority", "error"), [(1.0, TypeError), ([1], ValueError), (2**63, ValueError)]
)
def test_priority_must_be_int64_scalar(priority, error):
    with pytest.raises(error, match="component 0: expected int64"):
        PriorityQueue(1, "i4").enqueue((priority, 1))


def test_only_stored_elements_are_ordered_by_priority():
    queue = PriorityQueue(2, "i4", ())
    with pytest.raises(DeadlineExceededError):
        queue.enqueue_many(([3, 2, 1], [0, 0, 0]), timeout=0)
    queue.close()
    assert queue.dequeue_up_to(3)[0].tolist() == [2, 3]


@pytest.mark.parametrize("seed", [7, np.int64(7), 7 + 2**31 - 1])
def test_seeded_order_matches_tensorflow(seed):
    assert list(create_closed_shuffle_queue(10, seed)) == [7, 1, 5, 6, 4, 3, 2, 0, 9, 8]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("seed", [0, -1, 2**100])
def test_single_and_batched_dequeues_draw_the_same_sequence(seed, deterministic):
    single_queue, batch_queue = (
        create_closed_shuffle_queue(50, seed, 9, deterministic=deterministic) for _ in range(2)
    )
    order = list(single_queue)
    assert order == np.concatenate(list(batch_queue.batches(7))).tolist()
    assert order != sorted(order) == list(range(50))


def test_unseeded_queues_have_different_orders():
    assert list(create_closed_shuffle_queue(50, None)) != list(
        create_closed_shuffle_queue(50, None)
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_every_permutation_is_equally_likely(deterministic):
    counts = Counter(
        tuple(create_closed_shuffle_queue(4, seed, 3, deterministic=deterministic))
        for seed in range(1200)
    )
    chi_square = sum(
        (counts[permutation] - 50) ** 2 / 50 for permutation in itertools.permutations(range(4))
    )
    assert chi_square < 49.7  # The 99.9th percentile for 23 degrees of freedom.


def test_min_after_dequeue_elements_remain_until_close():
    queue = RandomShuffleQueue(9, 3, "i8", ())
    queue.enqueue_many(np.arange(5))
    with pytest.raises(DeadlineExceededError, match="beyond min_after_dequeue=3"):
        queue.dequeue_many(3, timeout=0)
    first = queue.dequeue_batch(9).tolist()
    assert len(first) == 2
    queue.close()
    assert sorted(first + list(queue)) == list(range(5))


@pytest.mark.parametrize("min_after_dequeue", [0, 1, 5])
@pytest.mark.parametrize("burst_size", [1, 3, 17])
def test_deterministic_order_is_independent_of_producer_timing(min_after_dequeue, burst_size):
    queue = RandomShuffleQueue(None, min_after_dequeue, "i8", (), seed=3, deterministic=True)
    order = []
    for start in range(0, 51, burst_size):
        queue.enqueue_many(np.arange(start, start + burst_size))
        order += queue.dequeue_many(max(len(queue) - min_after_dequeue, 0)).tolist()
    queue.close()
    order += queue
    assert order == list(create_closed_shuffle_queue(51, 3, min_after_dequeue, deterministic=True))
    assert max(item - position for position, item in enumerate(order)) == min_after_dequeue


@pytest.mark.parametrize(
    "create_queue",
    [
        lambda: PriorityQueue(None, "i4"),
        lambda: RandomShuffleQueue(None, 0, ["i8", "i4"], seed=5),
        lambda: RandomShuffleQueue(None, 4, ["i8", "i4"], seed=5, deterministic=True),
    ],
)
def test_rejected_batch_does_not_change_order(create_queue):
    tested_queue, reference_queue = create_queue(), create_queue()
    for queue in (tested_queue, reference_queue):
        for size in range(20):
            queue.enqueue((size % 3, np.ones(size, "i4")))
        queue.close()
    with pytest.raises(InvalidArgumentError, match="equal shapes"):
        tested_queue.dequeue_many(11)
    assert [len(x) for _, x in tested_queue] == [len(x) for _, x in reference_queue]
