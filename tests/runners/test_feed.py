"""`feed` with worker threads."""

import gc
import itertools
import random
import threading
import time
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from support.queues import drain_queue, make_int_queue
from support.waiting import TIMEOUT_SECONDS, count_waiters, list_worker_threads, wait_until

import tfqueues as tfq
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    ProducerError,
    ResourceExhaustedError,
)
from tfqueues.runners import _feed

parametrize_worker_modes = pytest.mark.parametrize(
    ("workers", "ordered"),
    [(1, True), (4, True), (4, False)],
    ids=["single", "ordered", "unordered"],
)


def add_jitter(value):
    time.sleep(random.random() / 5000)
    return value


def read_until_failure(queue):
    received = []
    with pytest.raises(ProducerError) as exception_info:
        received.extend(queue)
    return received, exception_info.value.__cause__


@parametrize_worker_modes
def test_feed_enqueues_entire_source_and_closes_queue(workers, ordered):
    queue = make_int_queue(3)
    with tfq.feed(queue, range(500), add_jitter, workers, ordered=ordered):
        received = list(queue)
    assert (received if ordered else sorted(received)) == list(range(500))
    assert not list_worker_threads()


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("width", [2, 20_000])
@pytest.mark.parametrize("many", [False, True])
def test_fn_may_reuse_its_buffer(many, width):
    queue, local = tfq.FIFOQueue(16, "int64", [(width,)]), threading.local()

    def fill_buffer(index):
        buffer = vars(local).setdefault("buffer", np.empty((3, width), np.int64))
        buffer[...] = add_jitter(index)
        return buffer[: index % 4] if many else buffer[0]

    with tfq.feed(queue, range(400), fill_buffer, workers=4, many=many):
        rows = np.concatenate(list(queue.batches(8)))
    expected = np.repeat(range(400), np.arange(400) % 4 if many else 1)
    assert (rows == expected[:, None]).all()


def test_source_may_reuse_its_buffer():
    def generate(buffer):
        for buffer[:] in range(300):
            yield buffer

    queue = tfq.FIFOQueue(2, "int64", [(1000,)])
    with tfq.feed(queue, generate(np.empty(1000, np.int64)), workers=4):
        assert [row[-1] for row in queue] == list(range(300))


def test_workers_run_concurrently():
    queue, barrier = make_int_queue(10), threading.Barrier(4)
    with tfq.feed(queue, range(4), lambda _: barrier.wait(TIMEOUT_SECONDS), workers=4):
        assert sorted(queue) == [0, 1, 2, 3]


def test_read_ahead_of_slow_item_is_bounded():
    queue, release, started_indices = make_int_queue(None), threading.Event(), []

    def compute(index):
        started_indices.append(index)
        return index if index else release.wait() and 0

    with tfq.feed(queue, range(1000), compute, workers=2):
        wait_until(lambda: len(started_indices) == 8)
        with pytest.raises(DeadlineExceededError):
            queue.dequeue(timeout=0.02)
        assert len(started_indices) == 8
        release.set()
        assert list(queue) == list(range(1000))


def test_unordered_feed_does_not_wait_for_slow_item():
    queue, release = make_int_queue(5), threading.Event()
    with tfq.feed(
        queue, range(100), lambda index: index or (release.wait() and 0), 2, ordered=False
    ):
        assert queue.dequeue_many(99).tolist() == list(range(1, 100))
        release.set()
        assert list(queue) == [0]


@parametrize_worker_modes
@pytest.mark.parametrize("error", [OSError("bad"), StopIteration(), SystemExit(), CancelledError()])
def test_failure_follows_earlier_elements(workers, ordered, error):
    def compute(index):
        if index == 50:
            raise error
        return add_jitter(index)

    queue = make_int_queue(3)
    with tfq.feed(queue, itertools.count(), compute, workers, ordered=ordered) as feed:
        received, cause = read_until_failure(queue)
        with pytest.raises(ProducerError):
            feed.join()
    assert cause is error
    assert "item 50" in error.__notes__[-1]
    assert (received if ordered else sorted(received)[:50]) == list(range(50))


def test_frozen_exception_fails_queue():
    @dataclass(frozen=True)
    class FrozenError(Exception):
        code: int

    def compute(code):
        raise FrozenError(code)

    queue = make_int_queue(1)
    with tfq.feed(queue, [7], compute):
        assert read_until_failure(queue)[1].code == 7


def test_exit_fails_queue_with_undelivered_failure():
    queue, upstream = make_int_queue(5), make_int_queue(1)
    with tfq.feed(queue, [upstream.dequeue, None], lambda call: call(), 2) as feed:
        wait_until(lambda: feed._executor.sequencer.error)
    assert type(read_until_failure(queue)[1]) is TypeError


@pytest.mark.parametrize("ordered", [True, False])
def test_failure_does_not_wait_for_later_item(ordered):
    queue, release, entered = make_int_queue(3), threading.Event(), threading.Event()

    def compute(index):
        if index == 0:
            entered.wait()
            raise OSError
        entered.set()
        return release.wait()

    with tfq.feed(queue, range(2), compute, 2, ordered=ordered):
        assert read_until_failure(queue)[0] == []
        release.set()


@parametrize_worker_modes
def test_source_error_or_invalid_element_fails_queue(workers, ordered):
    for source, error_type in [(map(int, "12x"), ValueError), ([1, 2, 0.5], TypeError)]:
        queue = make_int_queue(3)
        with tfq.feed(queue, source, add_jitter, workers, ordered=ordered):
            received, cause = read_until_failure(queue)
        assert (sorted(received), isinstance(cause, error_type)) == ([1, 2], True)


@parametrize_worker_modes
def test_oversized_element_fails_queue(workers, ordered):
    queue = tfq.FIFOQueue(None, "string", [()], memory_limit=50)
    with tfq.feed(queue, [1, 99], bytes, workers, ordered=ordered):
        received, cause = read_until_failure(queue)
    assert (received, type(cause)) == ([b"\0"], ResourceExhaustedError)


def test_failure_propagates_through_chained_feeds():
    first, second = make_int_queue(2), make_int_queue(2)
    with tfq.feed(first, "12x", int), tfq.feed(second, first, add_jitter, 2):
        received, cause = read_until_failure(second)
    assert (received, type(cause.__cause__)) == ([1, 2], ValueError)


@parametrize_worker_modes
def test_early_exit_stops_workers_and_keeps_stored_elements(workers, ordered):
    queue = make_int_queue(2)
    with tfq.feed(queue, itertools.count(), int, workers, ordered=ordered) as feed:
        wait_until(lambda: count_waiters(queue))
    assert not list_worker_threads()
    received, cause = read_until_failure(queue)
    assert (len(received), type(cause)) == (2, CancelledError)
    with pytest.raises(CancelledError, match="stopped"):
        feed.join()


def test_exception_in_block_fails_queue():
    queue = make_int_queue(2)
    with pytest.raises(KeyError), tfq.feed(queue, itertools.count()):
        raise KeyError
    assert type(read_until_failure(queue)[1]) is KeyError


def test_exit_cancels_worker_blocked_on_other_queue():
    upstream = make_int_queue(2)
    with tfq.feed(make_int_queue(2), upstream):
        wait_until(lambda: count_waiters(upstream))
    assert (list_worker_threads(), upstream.is_closed()) == ([], False)


def test_exit_warns_about_blocked_fn_and_returns(monkeypatch):
    monkeypatch.setattr(_feed, "GRACE_SECONDS", 0.01)
    queue, entered, release = make_int_queue(2), threading.Event(), threading.Event()
    feed = tfq.feed(queue, [1], lambda _: entered.set() or release.wait(), close=False)
    with pytest.warns(RuntimeWarning, match="still in"), feed:
        entered.wait()
    release.set()
    wait_until(lambda: not list_worker_threads())
    assert len(queue) == 0


def test_feed_cancels_only_its_own_enqueues_on_shared_queue():
    queue = make_int_queue(1, -1)
    with tfq.feed(queue, range(5), close=False) as outer_feed:
        with tfq.feed(queue, itertools.count(100), close=False):
            wait_until(lambda: count_waiters(queue) == 2)
        with pytest.raises(DeadlineExceededError):
            outer_feed.join(timeout=0)
        assert queue.dequeue_many(6).tolist() == [-1, 0, 1, 2, 3, 4]
        outer_feed.join()
    assert not queue.is_closed()


def test_closing_queue_ends_feed_without_failure():
    queue = make_int_queue(1)
    with tfq.feed(queue, itertools.count(), int, 3) as feed:
        wait_until(lambda: count_waiters(queue))
        assert drain_queue(queue) == [0]
        with pytest.raises(CancelledError, match="queue was closed"):
            feed.join()
    assert list(queue) == []


def test_deterministic_shuffle_is_independent_of_timing():
    def run_shuffle(workers, batch_size):
        queue = tfq.RandomShuffleQueue(50, 10, "int64", [()], seed=3, deterministic=True)
        with tfq.feed(queue, range(300), add_jitter, workers):
            return np.concatenate(list(queue.batches(batch_size))).tolist()

    assert run_shuffle(1, 1) == run_shuffle(4, 7) != list(range(300))


def test_finished_feed_releases_queue_and_source():
    queue, source = make_int_queue(2), (index for index in itertools.count())
    references = [weakref.ref(queue._store), weakref.ref(source)]
    gc.disable()
    try:
        with tfq.feed(queue, source, int, 3):
            queue.dequeue()
        del queue, source
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_invalid_arguments_start_no_workers():
    queue = make_int_queue(1)
    for arguments in [([], [1]), (queue, 5), (queue, [1], 5), (queue, [1], int, 1.5)]:
        with pytest.raises(TypeError):
            tfq.feed(*arguments)
    for workers in 0, 10**9:
        with pytest.raises(InvalidArgumentError, match="workers"):
            tfq.feed(queue, [1], int, workers)
    assert (list_worker_threads(), queue.is_closed()) == ([], False)
