"""`Batcher.stream`: joining, leaving, failures and slow readers."""

import itertools
import multiprocessing
import os
import threading
import time

import anyio
import numpy as np
import pytest
from support.waiting import TIMEOUT_SECONDS, wait_until

import tfqueues as tfq
from tfqueues.async_ import END_OF_STREAM, Batcher
from tfqueues.async_._batcher import stream_dispatcher
from tfqueues.errors import (
    AbortedError,
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    ResourceExhaustedError,
)

from .batcher_calls import UNLIMITED_WAIT, gather_outcomes

ENDLESS = 10**9
FAILING_STOP = 13
parametrize_client = pytest.mark.parametrize(
    "connect", [lambda batcher: batcher, tfq.share], ids=["local", "handle"]
)


def count_without_states(stops):
    for step in itertools.count():
        if step == 2 and FAILING_STOP in stops:
            raise ValueError("failing step")
        yield [step if step < stop else END_OF_STREAM for stop in stops]


def count_with_states(stops, states):
    rows = []
    for stop, state in zip(stops, states, strict=True):
        steps = state.setdefault("steps", [])
        steps.append(len(steps))
        if steps[-1] == 2 and stop == FAILING_STOP:
            raise ValueError("failing step")
        rows.append(steps[-1] if steps[-1] < stop else END_OF_STREAM)
    yield rows


parametrize_fn = pytest.mark.parametrize("fn", [count_without_states, count_with_states])


async def count_async_without_states(stops):
    for rows in count_without_states(stops):
        yield rows


async def count_async_with_states(stops, states):
    for rows in count_with_states(stops, states):
        await anyio.lowlevel.checkpoint()
        yield rows


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("connect", "options"),
    [(lambda batcher: batcher, {}), (tfq.share, {"concurrency": 2, "latency_target": 60})],
    ids=["local", "concurrent-handle"],
)
@pytest.mark.parametrize(
    "fn",
    [count_without_states, count_with_states, count_async_without_states, count_async_with_states],
)
async def test_each_stream_receives_its_items_despite_a_failing_request(fn, connect, options):
    async def collect_items(stop):
        return [item async for item in client.stream(stop)]

    stops = [5, FAILING_STOP, 0, 200, 3, 7]
    async with Batcher(fn, 4, 0.02, batch_sizes=[1, 4], postprocess=str, **options) as batcher:
        client = connect(batcher)
        results = await gather_outcomes(*(lambda stop=stop: collect_items(stop) for stop in stops))
    assert type(results.pop(1)) is ValueError
    assert results == [list(map(str, range(stop))) for stop in stops if stop != FAILING_STOP]
    assert (batcher.statistics().completed, batcher.statistics().failed) == (5, 1)


def test_request_joins_running_batch_between_steps():
    batches, step_allowed = [], threading.Semaphore(1)

    def fn(stops, states):
        batches.append(stops.tolist())
        for rows in count_with_states(stops, states):
            assert step_allowed.acquire(timeout=TIMEOUT_SECONDS)
            yield rows

    with Batcher(fn, 4) as batcher:
        first = batcher.stream(9)
        assert next(first) == 0
        second = batcher.stream(2)
        step_allowed.release(99)
        assert (list(second), list(first)) == ([0, 1], list(range(1, 9)))
    assert [batch for batch, _ in itertools.groupby(batches)] == [[9], [2], [9, 2], [9]]


@parametrize_client
@parametrize_fn
def test_slow_reader_has_bounded_buffer_and_does_not_block_others(fn, connect, monkeypatch):
    monkeypatch.setattr(stream_dispatcher, "_MAX_STALL_SECONDS", 0.01)
    produced = []
    options = {"stream_buffer": 4, "postprocess": lambda row: produced.append(row) or row}
    with Batcher(fn, 2, UNLIMITED_WAIT, **options) as batcher:
        client = connect(batcher)
        slow, fast = client.stream(50), client.stream(40)
        assert list(fast) == list(range(40))
        assert len(produced) == 44
        assert list(slow) == list(range(50))


def test_replay_that_differs_fails_instead_of_continuing():
    def sample(stops):
        for _ in count_without_states(stops):
            yield np.random.default_rng().random(len(stops))

    with Batcher(sample, 2, UNLIMITED_WAIT) as batcher:
        healthy, failing = batcher.stream(9), batcher.stream(FAILING_STOP)
        with pytest.raises(AbortedError, match="sent_items"):
            list(healthy)
        with pytest.raises(ValueError, match="failing step"):
            list(failing)
    assert batcher.statistics().retried_batches == 1


@parametrize_client
@parametrize_fn
def test_request_leaves_when_stream_is_freed_or_times_out(fn, connect):
    with Batcher(fn, 1) as batcher:
        client = connect(batcher)
        for _ in client.stream(ENDLESS):
            break
        wait_until(lambda: batcher.statistics().cancelled == 1)
        with pytest.raises(DeadlineExceededError):
            list(client.stream(ENDLESS, timeout=0.1))
        with pytest.raises(TypeError, match="priority"):
            next(client.stream(1, priority="high"))
        assert list(client.stream(2)) == [0, 1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_request_leaves_when_its_process_dies():
    def read_and_exit(handle):
        next(stream := handle.stream(ENDLESS))
        os._exit(stream is None)

    with Batcher(count_with_states, 1) as batcher:
        context = multiprocessing.get_context("fork")
        context.Process(target=read_and_exit, args=[tfq.share(batcher)]).start()
        wait_until(lambda: batcher.statistics().cancelled == 1)


@pytest.mark.anyio
async def test_cancelled_read_closes_stream():
    async with Batcher(count_with_states, 2, UNLIMITED_WAIT) as batcher:
        stream = batcher.stream(1)
        with anyio.move_on_after(0.01):
            await anext(stream)
        assert (batcher.statistics().withdrawn, [item async for item in stream]) == (1, [])


def test_shutdown_completes_short_streams_and_cancels_unread_ones(monkeypatch):
    monkeypatch.setattr(stream_dispatcher, "_SHUTDOWN_GRACE_SECONDS", 0.01)
    with Batcher(count_with_states, 2) as batcher:
        short, endless = batcher.stream(3), batcher.stream(ENDLESS)
    assert list(short) == [0, 1, 2]
    with pytest.raises(CancelledError):
        list(endless)


@pytest.mark.anyio
@pytest.mark.parametrize("aborts", [False, True])
async def test_async_generator_is_closed_when_its_request_leaves(aborts):
    closed_batches = []

    async def fn(batch):
        try:
            while True:
                yield batch
        finally:
            await anyio.lowlevel.checkpoint()
            closed_batches.append(batch.tolist())

    with pytest.raises(FailedPreconditionError, match="async with"):
        Batcher(fn, 1).__enter__()
    with anyio.CancelScope() as scope:
        async with Batcher(fn, 1) as batcher:
            stream = batcher.stream(7)
            assert await anext(stream) == 7
            (scope.cancel if aborts else stream.close)()
    assert (closed_batches, batcher.statistics().cancelled) == ([[7]], 1)


def test_concurrency_runs_steps_in_parallel():
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def fn(stops, states):
        for rows in count_with_states(stops, states):
            barrier.wait()
            yield rows

    with Batcher(fn, 1, concurrency=2) as batcher:
        streams = batcher.stream(3), batcher.stream(3)
        assert list(map(list, streams)) == [[0, 1, 2]] * 2


def test_latency_target_limits_running_streams_and_rejects_late_ones():
    row_counts = []

    def fn(stops, states):
        for rows in count_with_states(stops, states):
            row_counts.append(len(rows))
            time.sleep(0.002 * len(rows))
            yield rows

    with Batcher(fn, 16, latency_target=0.008) as batcher:
        assert list(batcher.stream(3)) == [0, 1, 2]
        streams = [batcher.stream(2) for _ in range(16)]
        with pytest.raises(ResourceExhaustedError, match="within its timeout"):
            batcher.stream(1, timeout=0.001)
        assert list(map(list, streams)) == [[0, 1]] * 16
    assert max(row_counts[:5]) < 16


def test_list_of_rows_that_resembles_outputs_is_resolved_for_single_stream():
    def fn(batch):
        yield [np.array([number]) for number in batch]

    with Batcher(fn, 2) as batcher:
        np.testing.assert_array_equal(list(batcher.stream(5)), [[5]])


def test_call_must_match_kind_of_fn():
    with Batcher(count_with_states, 1) as streaming, Batcher(abs, 1) as plain:
        with pytest.raises(FailedPreconditionError, match="must use stream"):
            streaming.call(1)
        with pytest.raises(FailedPreconditionError, match="generator function"):
            plain.stream(1)
