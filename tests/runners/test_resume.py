"""Feeds, streams and loaders resume from a state as if they had not been interrupted."""

import itertools
import multiprocessing
import os
import runpy
import signal
import sys
import threading
import time
import weakref
from contextlib import ExitStack, redirect_stdout, suppress

import numpy as np
import pytest
from numpy.testing import assert_equal
from support.http_server import EXAMPLES_DIRECTORY
from support.queues import make_int_queue
from support.scripts import run_in_forked_process
from support.waiting import TIMEOUT_SECONDS, count_waiters, wait_until

import tfqueues as tfq
from tfqueues._kernels.waiting.metrics import Meter
from tfqueues.data import Dataset
from tfqueues.errors import (
    CancelledError,
    FailedPreconditionError,
    InvalidArgumentError,
    ProducerError,
)
from tfqueues.sessions._stream import StagedBatchSource, Stream

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")


@pytest.fixture
def round_trip(tmp_path):
    def save_and_load(state):
        tfq.save(tmp_path / "state", state)
        return tfq.load(tmp_path / "state")

    return save_and_load


def delay_unevenly(number):
    time.sleep(0.001 * (number % 5 == 0))
    return number


def add_noise(number, rng):
    return number + rng.random()


class StatefulRange:
    """An iterable whose state is that of its latest iteration."""

    def __init__(self, count):
        self.count, self.yielded_count, self.start = count, 0, 0

    def __iter__(self):
        self.yielded_count, self.start = self.start, 0
        return self._generate_numbers()

    def _generate_numbers(self):
        while self.yielded_count < self.count:
            self.yielded_count += 1
            yield self.yielded_count - 1

    def state_dict(self):
        return {"yielded_count": self.yielded_count}

    def load_state_dict(self, state):
        self.start = self.yielded_count = state["yielded_count"]


SOURCES = {
    "range": lambda: range(45),
    "array": lambda: np.arange(45),
    "dataset": lambda: Dataset.range(15).shuffle(15, seed=1).repeat(3).prefetch(2),
    "stateful": lambda: StatefulRange(45),
}


def make_shuffle_queue():
    return tfq.RandomShuffleQueue(8, 5, "int64", [()], seed=3, deterministic=True)


def collect_states_and_results(stateful, results, round_trip):
    states, outputs = [round_trip(stateful.state_dict())], []
    for result in results:
        outputs.append(result)
        states.append(round_trip(stateful.state_dict()))
    return states, outputs


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize(
    "options",
    [{}, {"workers": 3}, {"workers": "auto"}, {"workers": 2, "processes": "fork"}],
    ids=str,
)
def test_feed_resumes_from_every_position(source, options, round_trip):
    with tfq.feed(queue := make_shuffle_queue(), source(), delay_unevenly, **options) as feed:
        states, batches = collect_states_and_results(feed, queue.batches(4), round_trip)
    assert len(np.concatenate(batches)) == 45
    for consumed_count, state in enumerate(states):
        with tfq.feed(queue := make_shuffle_queue(), source(), delay_unevenly, 2, state=state):
            assert_equal(list(queue.batches(4)), batches[consumed_count:])
    for consumed_count in 0, 5, len(batches):
        with tfq.feed(queue := make_shuffle_queue(), source(), delay_unevenly, **options) as feed:
            feed.load_state_dict(states[consumed_count])
            feed.load_state_dict(round_trip(feed.state_dict()))
            assert_equal(list(queue.batches(4)), batches[consumed_count:])


def test_resumed_feed_skips_consumed_items_of_sequence():
    with tfq.feed(queue := make_int_queue(4), range(10**12)) as feed:
        queue.dequeue_many(100)
        state = feed.state_dict()
    computed_items = []
    with tfq.feed(
        queue := make_int_queue(4),
        range(10**12),
        lambda number: computed_items.append(number) or number,
        state=state,
    ):
        assert queue.dequeue_many(50).tolist() == list(range(100, 150))
    assert min(computed_items) >= 100


def test_seeded_workers_draw_same_numbers_after_resume():
    def start_pipeline(**options):
        queue, draw = tfq.FIFOQueue(4, "float64", [()]), lambda _: np.random.rand()
        return queue, tfq.feed(queue, range(60), draw, 2, processes="fork", seed=0, **options)

    queue, feed = start_pipeline()
    with feed:
        queue.dequeue_many(9)
        state, expected = feed.state_dict(), list(queue)
    queue, feed = start_pipeline(state=state)
    with feed:
        assert list(queue) == expected


def test_unordered_feeds_with_many_resume_exactly_once(round_trip):
    def run_pipeline(state, count):
        queue = make_int_queue(5, memory_limit=40)
        with ExitStack() as stack:
            for start in 0, 600:
                source, rows = (
                    range(start, start + 600, 3),
                    lambda number: delay_unevenly(number) + np.arange(3),
                )
                options = {"ordered": False, "many": True, "close": False}
                feed = stack.enter_context(tfq.feed(queue, source, rows, 3, **options))
            if state:
                feed.load_state_dict(state)
            dequeued = [queue.dequeue(TIMEOUT_SECONDS) for _ in range(count)]
            return dequeued, round_trip(feed.state_dict())

    state, numbers = None, []
    for _ in range(12):
        dequeued, state = run_pipeline(state, 100)
        numbers += dequeued
    assert sorted(numbers) == list(range(1200))


@pytest.mark.parametrize("processes", [False, "fork"])
def test_frequent_checkpoints_do_not_grow_queue(processes):
    source, sizes = Dataset.counter(), []
    with tfq.feed(queue := make_int_queue(4), source, abs, 3, processes=processes) as feed:
        for number in range(60):
            assert queue.dequeue() == number
            feed.state_dict()
            sizes.append(len(queue))
    # A checkpoint admits the items in progress. No more start until the queue is within its limit.
    assert all(after == before - 1 for before, after in itertools.pairwise(sizes) if before > 5)


def test_state_dict_raises_for_unresumable_feed():
    with tfq.feed(queue := make_int_queue(2), (number for number in range(9))) as feed:
        with pytest.raises(FailedPreconditionError, match="a generator, cannot be resumed"):
            feed.state_dict()
        assert list(queue) == list(range(9))
    with tfq.feed(queue := make_int_queue(9), range(9), lambda number: 1 // (3 - number)) as feed:
        wait_until(queue.is_closed)
        with pytest.raises(FailedPreconditionError, match="ZeroDivision"):
            feed.state_dict()
    with pytest.raises(FailedPreconditionError, match="outside its block"):
        feed.state_dict()


def test_state_for_other_source_is_rejected_without_effect():
    with tfq.feed(make_int_queue(2), range(9)) as feed:
        state = feed.state_dict()
    with tfq.feed(queue := make_int_queue(2), range(20)) as feed:
        wait_until(lambda: count_waiters(queue))
        with pytest.raises(InvalidArgumentError, match="length 9, but this source has length 20"):
            feed.load_state_dict(state)
        assert list(queue) == list(range(20))


@pytest.mark.anyio
async def test_async_feed_and_stream_resume(anyio_backend):
    async def fetch(number):
        return number

    async def run_pipeline(state, count):
        queue = tfq.async_.wrap(make_int_queue(3))
        async with queue.feed(Dataset.range(30), fetch, 3, state=state) as feed:
            return (await queue.dequeue_up_to(count)).tolist(), await feed.state_dict()

    first, state = await run_pipeline(None, 11)
    assert first + (await run_pipeline(state, 99))[0] == list(range(30))
    async with tfq.async_.wrap(tfq.Session(np.negative)) as session:
        stream = session.stream(np.arange(9))
        await anext(stream)
        remainder = session.stream(np.arange(9), state=await stream.state_dict())
        assert [-result async for result in remainder] == list(range(1, 9))


@pytest.mark.parametrize("engine", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("source_type", ["queue", "dataset", "loader", "list"])
def test_stream_state_includes_upstream_sources(source_type, engine, round_trip):
    pytest.importorskip(engine)

    def start_pipeline(stack, workers):
        if source_type == "queue":
            stack.enter_context(
                tfq.feed(queue := make_shuffle_queue(), range(21), delay_unevenly, workers)
            )
            batches = queue.batches(4)
        elif source_type == "dataset":
            batches = Dataset.range(21).map(add_noise, workers, seed=0).shuffle(9, seed=0).batch(4)
        elif source_type == "loader":
            options = {"workers": workers, "processes": workers > 1, "shuffle": True, "seed": 0}
            batches = tfq.Loader(range(21), add_noise, 4, **options)
        else:
            batches = list(np.arange(24).reshape(6, 4))
        return stack.enter_context(tfq.Session(lambda x: x * 2, engine=engine)).stream(batches)

    with ExitStack() as stack:
        stream = start_pipeline(stack, 2)
        states, results = collect_states_and_results(stream, stream, round_trip)
        states.append(stream.state_dict())
    assert len(results) == 6
    for consumed_count, state in enumerate(states):
        with ExitStack() as stack:
            stream = start_pipeline(stack, 1)
            stream.load_state_dict(state)
            stream.load_state_dict(round_trip(stream.state_dict()))
            assert_equal(list(stream), results[consumed_count:])


class UnseededSampler:
    def __len__(self):
        return 10

    def __iter__(self):
        return iter(np.random.default_rng().integers(0, 4, 10).tolist())


LOADERS = {
    "indexed": lambda **options: tfq.Loader(range(10), add_noise, 4, shuffle=True, **options),
    "dropping": lambda **options: tfq.Loader(np.arange(10), None, 4, drop_last=True, **options),
    "staged": lambda **options: tfq.Loader(range(10), add_noise, 4, engine="numpy", **options),
    "iterable": lambda **options: tfq.Loader(
        Dataset.range(10).shuffle(10), add_noise, 4, shuffle=True, shuffle_buffer=3, **options
    ),
    "stateful": lambda **options: tfq.Loader(StatefulRange(10), add_noise, 4, **options),
    "staged iterable": lambda **options: tfq.Loader(
        Dataset.range(10).shuffle(10), add_noise, 4, engine="numpy", **options
    ),
}


@pytest.mark.parametrize("make_loader", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("processes", [False, "fork"])
def test_loader_resumes_from_every_position_of_every_epoch(make_loader, processes, round_trip):
    def run_pipeline(loader, save_state):
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            for batch in loader:
                batches.append((epoch, batch))
                save_state(loader)
            save_state(loader)

    states, batches = [], []
    with make_loader(workers=2 if processes else 3, processes=processes) as loader:
        run_pipeline(
            loader, lambda _: states.append((len(batches), round_trip(loader.state_dict())))
        )
    expected = batches
    for consumed_count, state in states:
        batches = []
        with make_loader(workers=2 * (consumed_count % 2), processes=False) as loader:
            loader.load_state_dict(state)
            loader.load_state_dict(loader.state_dict())
            run_pipeline(loader, id)
        assert_equal(batches, expected[consumed_count:])


@pytest.mark.parametrize("fn", [None, add_noise])
def test_state_keeps_remaining_indices_of_sampler(fn, round_trip):
    first, second = (tfq.Loader(range(4), fn, 3, sampler=UnseededSampler()) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(round_trip(first.state_dict()))
    assert_equal(list(second), list(batches))


def test_loader_keeps_position_after_break_and_rejects_mismatched_state():
    first, second = (tfq.Loader(range(6), batch_size=2) for _ in range(2))
    next(iter(first))
    second.load_state_dict(state := first.state_dict())
    assert np.concatenate(list(second)).tolist() == [2, 3, 4, 5]
    with pytest.raises(InvalidArgumentError, match=r"length.6"):
        tfq.Loader(range(7)).load_state_dict(state)
    batches = iter(loader := tfq.Loader(itertools.count()))
    next(batches)
    with pytest.raises(FailedPreconditionError, match="cannot be resumed"):
        loader.state_dict()


def test_loader_state_is_valid_between_iter_and_next():
    first, second, third = (tfq.Loader(Dataset.range(8).shuffle(8), None, 2) for _ in range(3))
    list(first)
    batches = iter(first)
    second.load_state_dict(first.state_dict())
    assert_equal(next(batches), next(iter(second)))
    second.load_state_dict(first.state_dict())
    remainder = iter(second)
    third.load_state_dict(second.state_dict())
    assert_equal([list(remainder), list(third)], [list(batches)] * 2)
    with pytest.raises(InvalidArgumentError, match="pipeline"):
        tfq.Loader(Dataset.range(9), None, 2).load_state_dict(first.state_dict())


@pytest.mark.parametrize("epoch", [None, 5])
def test_sampler_receives_only_explicit_epoch(epoch):
    first, second = (tfq.Loader(range(4), sampler=UnseededSampler()) for _ in range(2))
    second.sampler.set_epoch = (received_epochs := []).append
    if epoch:
        first.set_epoch(epoch)
    list(first)
    second.load_state_dict(first.state_dict())
    assert received_epochs == ([epoch] if epoch else [])


@pytest.mark.parametrize("order", [(False, "fork"), ("fork", False)])
def test_sampler_epoch_resumes_with_or_without_processes(order):
    first, second = (
        tfq.Loader(np.eye(6), None, 2, sampler=range(6), seed=0, processes=processes)
        for processes in order
    )
    with first, second:
        next(batches := iter(first))
        second.load_state_dict(first.state_dict())
        assert_equal(list(second), list(batches))


def test_state_rejected_by_one_of_two_feeds_loses_no_items():
    def start_pipeline(stack, count):
        queue, sources = make_int_queue(4), (Dataset.range(100), range(100, 100 + count))
        feeds = [stack.enter_context(tfq.feed(queue, source, close=False)) for source in sources]
        return queue, feeds[0]

    with ExitStack() as stack:
        queue, feed = start_pipeline(stack, 5)
        queue.dequeue_many(60)
        state = feed.state_dict()
        queue, feed = start_pipeline(stack, 6)
        with pytest.raises(InvalidArgumentError, match="length 5"):
            feed.load_state_dict(state)
        assert sorted(queue.dequeue_many(106, TIMEOUT_SECONDS)) == list(range(106))
        with pytest.raises(FailedPreconditionError, match="has a feed already"):
            tfq.feed(queue, range(5), state=state)
        queue.close()
        with pytest.raises(FailedPreconditionError, match="closed, and not by a feed"):
            feed.load_state_dict(feed.state_dict())


def test_checkpoint_suspends_limits_only_for_feeds():
    queue, has_started = make_int_queue(4), threading.Event()

    def compute_slowly(number):
        has_started.set()
        time.sleep(0.2)
        return number

    def enqueue_forever():
        with suppress(CancelledError):
            while True:
                queue.enqueue(-1)

    (producer := threading.Thread(target=enqueue_forever)).start()
    with tfq.feed(queue, range(9), compute_slowly) as feed:
        has_started.wait()
        feed.state_dict()
        assert len(queue) <= 8
    producer.join()


def test_feed_that_fills_queue_ends_after_checkpoint():
    with tfq.feed(
        queue := make_int_queue(4),
        range(4),
        lambda number: time.sleep(0.1 * (number == 3)) or number,
    ) as feed:
        wait_until(lambda: len(queue) >= 3)
        feed.state_dict()
        feed.join(TIMEOUT_SECONDS)
        assert queue.is_closed()


def test_queue_releases_joined_and_dropped_feed():
    queue, source = make_int_queue(9), np.arange(3)
    reference = weakref.ref(source)
    tfq.feed(queue, source, close=False).join()
    del source
    assert reference() is None


def test_index_error_inside_sequence_fails_feed():
    class FaultySequence:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return [0][index]

    with (
        tfq.feed(make_int_queue(9), FaultySequence()) as feed,
        pytest.raises(ProducerError, match="IndexError"),
    ):
        feed.join()


def test_stream_has_state_while_prefetching_from_idle_queue():
    queue = make_int_queue(8)
    queue.enqueue_many([np.arange(3)])
    with tfq.Session(abs) as session:
        # A session prefetches from a queue only for a GPU, so the stream is built directly.
        supply = StagedBatchSource(queue.batches(2), session._placement)
        with Stream(supply, 2, id, Meter("", "")) as stream:
            next(stream)
            wait_until(lambda: count_waiters(queue))
            state = stream.state_dict()
        assert next(session.stream(make_int_queue(8).batches(1), state=state)).tolist() == [2]


@pytest.mark.anyio
async def test_async_stream_state_includes_async_feed_or_dataset(anyio_backend):
    async def fetch(number):
        return number

    async def run_pipeline(state, count):
        queue = tfq.async_.wrap(make_int_queue(3))
        async with queue.feed(range(30), fetch, 2, state=state):
            stream = session.stream(queue.batches(2), state=state)
            return [await anext(stream) for _ in range(count)], await stream.state_dict()

    async with tfq.async_.wrap(tfq.Session(abs)) as session:
        first, state = await run_pipeline(None, 4)
        assert np.concatenate(first + (await run_pipeline(state, 11))[0]).tolist() == list(
            range(30)
        )
        await anext(stream := session.stream(Dataset.range(4)))
        remainder = session.stream(Dataset.range(4), state=await stream.state_dict())
        assert [number async for number in remainder] == [1, 2, 3]


def run_training_example(checkpoint_path, worker_count, max_save_count):
    """Run the example in this process, and kill the process after `max_save_count` checkpoints."""
    save_counts, save = itertools.count(1), tfq.save

    def save_and_count(*arguments):
        save(*arguments)
        if next(save_counts) == max_save_count:
            os.kill(os.getpid(), signal.SIGKILL)

    tfq.save, sys.argv[1:] = save_and_count, [str(checkpoint_path), f"--workers={worker_count}"]
    with (
        open(checkpoint_path.with_suffix(".log"), "w", buffering=1) as log,
        redirect_stdout(log),
    ):
        runpy.run_path(str(EXAMPLES_DIRECTORY / "resumable_training.py"))


@run_in_forked_process  # The runs share one import of scikit-learn, which later tests do not keep.
def test_killed_training_run_resumes_to_same_weights(tmp_path):
    def train(name, worker_count, max_save_count=None):
        process = multiprocessing.get_context("fork").Process(
            target=run_training_example, args=(tmp_path / name, worker_count, max_save_count)
        )
        process.start()
        process.join()
        return process.exitcode, (tmp_path / f"{name}.log").read_text()

    sys.path.insert(0, str(EXAMPLES_DIRECTORY))
    import digit_images

    (images, labels), held_out = digit_images.split_digits()
    # With 7 checkpoints, one follows the two killed runs.
    digit_images.split_digits = lambda: ((images[:380], labels[:380]), held_out)
    assert "held-out accuracy" in train("uninterrupted", 2)[1]
    for worker_count in 1, 3:
        exit_code, output = train("killed", worker_count, 3)
        assert (exit_code, output.count("saved")) == (-signal.SIGKILL, 2)
    assert "resumed at step 300" in train("killed", 2)[1]
    expected_weights = tfq.load(tmp_path / "uninterrupted")["weights"]
    assert_equal(tfq.load(tmp_path / "killed")["weights"], expected_weights)
