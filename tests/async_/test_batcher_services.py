"""`Batcher`: lists, batch shapes, processing stages, deadlines and statistics."""

import threading
import time
from functools import partial

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.callers import ThreadCaller
from support.waiting import TIMEOUT_SECONDS, wait_until

import tfqueues as tfq
from tfqueues.async_ import Batcher
from tfqueues.async_._kernels.requests import Request
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    ResourceExhaustedError,
)

from .batcher_calls import RecordingModel, submit_all, wait_until_async

pytestmark = pytest.mark.anyio
parametrize_client = pytest.mark.parametrize(
    "connect", [lambda batcher: batcher, tfq.share], ids=["local", "handle"]
)


@parametrize_client
async def test_map_spreads_items_over_batches_and_keeps_their_order(connect):
    async with Batcher(np.negative, 4, backlog=8, concurrency=2) as batcher:
        client = connect(batcher)
        assert await client.map(iter(range(50))) == list(range(0, -50, -1))
        assert await client.map([]) == []
        assert await anyio.to_thread.run_sync(client.call_many, (n for n in [1, 2])) == [-1, -2]
        with pytest.raises(TypeError, match="list of requests"):
            await client.map("text")


@parametrize_client
async def test_map_is_rejected_and_cancelled_as_a_whole(connect):
    model = RecordingModel(is_blocked=True)
    async with Batcher(model, 2, backlog=6, when_full="reject", example=0) as batcher:
        client = connect(batcher)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.map, range(6))
            await wait_until_async(lambda: model.batches)
            with pytest.raises(ResourceExhaustedError):
                await client.map([7, 8, 9])
            with pytest.raises(TypeError):
                await client.map([7, "invalid"])
            with pytest.raises(DeadlineExceededError):
                await client.map([7, 8], timeout=0.05)
            tasks.cancel_scope.cancel()
        await wait_until_async(lambda: not batcher.statistics().waiting)
        model.resume_event.set()
    statistics = batcher.statistics()
    assert model.batches == [[0, 1]]
    assert (statistics.rejected, statistics.failed, statistics.completed) == (3, 1, 0)
    assert statistics.timed_out + statistics.cancelled == 9


@pytest.mark.parametrize("backlog", [None, 20])
async def test_large_map_does_not_starve_small_request(backlog):
    model = RecordingModel(is_blocked=True)
    async with Batcher(model, 4, backlog=backlog) as batcher, anyio.create_task_group() as tasks:
        tasks.start_soon(batcher.map, range(400))
        await wait_until_async(lambda: model.batches)
        tasks.start_soon(batcher, -1)
        await wait_until_async(lambda: batcher.statistics().waiting == 397)
        model.resume_event.set()
    assert -1 in model.batches[1]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=50),
    options=st.sampled_from(
        [
            {},
            {"padding_side": "left", "pad_to_multiple": 4},
            {"concatenate": True},
            {"pad_to_bucket": True, "batch_sizes": [1, 2, 8]},
            {"pad_to_bucket": True, "buckets": [8, 40], "padding_side": "left"},
        ]
    ),
)
def test_every_batch_form_returns_each_request_unchanged(lengths, options):
    shapes = []

    def fn(batch):
        shapes.append(batch["ids"].shape)
        return batch

    requests = [
        {"ids": np.arange(length) + index, "pairs": np.full((length, 2), index)}
        for index, length in enumerate(lengths)
    ]
    with Batcher(fn, 8, 0, max_tokens=128, trim=True, **options) as batcher:
        np.testing.assert_equal(batcher.call_many(requests), requests)
    assert max(map(np.prod, shapes)) <= 128
    if "batch_sizes" in options:
        assert all(rows in (1, 2, 8) and width.bit_count() == 1 for rows, width in shapes)
    if "buckets" in options:
        assert {width for _, width in shapes} <= {8, 40}


def test_left_padding_and_concatenation_have_expected_layout():
    calls = []

    def fn(batch, cumulative_lengths):
        calls.append((batch.tolist(), cumulative_lengths.tolist()))
        return np.diff(cumulative_lengths)

    for options in ({"padding_side": "left", "padding_values": -1}, {"concatenate": True}):
        with Batcher(fn, 2, **options) as batcher:
            assert batcher.call_many([[1], [2, 3]]) == [1, 2]
    assert calls == [([[-1, 1], [2, 3]], [0, 1, 3]), ([1, 2, 3], [0, 1, 3])]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.sampled_from(["submit", "urgent", "take", "withdraw"]), max_size=60))
def test_backlog_keeps_order_through_any_mix_of_calls(actions):
    backlog, waiting = Batcher(abs, 1)._store, []
    for index, action in enumerate([*actions, *["take"] * len(actions)]):
        if action in ("submit", "urgent"):
            priority, request = -(action == "urgent"), Request(backlog, None, None)
            request.submit(index, None, priority, None)
            waiting = sorted([*waiting, (priority, index, request)])
        elif waiting and action == "take":
            assert backlog.take(0)[0] == [waiting.pop(0)[2]]
        elif waiting:
            waiting.pop(index % len(waiting))[2].withdraw()


def test_batches_have_little_padding_and_include_the_oldest_request():
    lengths = np.clip(np.random.default_rng(0).lognormal(3, 1, 500), 4, 256).astype(int)
    model = RecordingModel()
    with Batcher(model, 32, max_tokens=1024) as batcher:
        batcher.call_many([np.full(length, index) for index, length in enumerate(lengths)])
    assert sum(map(np.size, model.batches)) < 1.2 * lengths.sum()
    assert len(model.batches) < 45
    remaining = set(range(500))
    for batch in model.batches:
        assert batch[0][0] == min(remaining)
        remaining -= {row[0] for row in batch}


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sizes": [8]},
        {"concatenate": True, "pad_to_bucket": True},
        {"padding_side": "top"},
        {"on_error": "ignore"},
        {"latency_target": 0},
        {"stream_buffer": 0},
    ],
)
def test_invalid_option_is_named(options):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        Batcher(abs, 4, **options)


def test_preprocess_and_postprocess_overlap_with_fn():
    stage_barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def make_stage(blocking_value):
        def run_stage(value):
            if value == blocking_value:
                stage_barrier.wait()
            return value + 10

        return run_stage

    options = {"preprocess": make_stage(2), "postprocess": make_stage(20)}
    with Batcher(make_stage(11), 1, **options) as batcher:
        assert batcher.call_many(range(3)) == [30, 31, 32]


async def test_processing_error_fails_only_its_request():
    options = {"preprocess": int, "postprocess": lambda row: 6 // int(row), "processing_workers": 2}
    async with Batcher(np.negative, 4, **options) as batcher:
        results = await submit_all(batcher, ["1", "x", "0", "2"])
    assert [results[0], *map(type, results[1:3]), results[3]] == [
        -6, ValueError, ZeroDivisionError, -3,
    ]  # fmt: skip


@pytest.mark.parametrize("stage_name", ["preprocess", "postprocess"])
@pytest.mark.parametrize("aborts", [False, True])
def test_shutdown_answers_requests_in_processing_stages(stage_name, aborts):
    resume_event = threading.Event()
    batcher = Batcher(abs, 2, **{stage_name: lambda value: resume_event.wait() and value})
    batcher.__enter__()
    pending_calls = [ThreadCaller().start(batcher, "call", -number) for number in range(9)]
    wait_until(lambda: batcher.statistics().requests == 9)
    is_ready = pending_calls[0].done if aborts else lambda: batcher._store.closed
    threading.Thread(target=lambda: (wait_until(is_ready), resume_event.set())).start()
    batcher.__exit__(*((KeyError, KeyError(), None) if aborts else (None, None, None)))
    statistics = batcher.statistics()
    assert (statistics.cancelled, statistics.completed) == ((9, 0) if aborts else (0, 9))
    if aborts:
        with pytest.raises(CancelledError):
            pending_calls[-1].result()


def sleep_per_row(batch):
    time.sleep(0.002 * len(batch))
    return batch


@parametrize_client
def test_latency_target_limits_batches_and_rejects_late_requests(connect):
    with Batcher(sleep_per_row, 32, latency_target=0.02) as batcher:
        client = connect(batcher)
        client.call_many(range(64))
        earlier = batcher.statistics()
        batcher.call_many(range(40))
        assert (batcher.statistics() - earlier).batch_sizes.mean < 12
        with pytest.raises(ResourceExhaustedError, match="within its timeout"):
            client.call_many(range(1000), timeout=0.5)
        assert batcher.call(1, timeout=TIMEOUT_SECONDS) == 1
    assert (batcher.statistics().rejected, batcher.statistics().batched) == (1000, 105)


@parametrize_client
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_statistics_count_each_outcome(connect, anyio_backend):
    model = RecordingModel(is_blocked=True)
    async with Batcher(model, 1) as batcher:
        client = connect(batcher)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(client, 1, timeout=TIMEOUT_SECONDS))
            await wait_until_async(lambda: model.batches)
            tasks.cancel_scope.cancel()
        with pytest.raises(DeadlineExceededError):
            await client(2, timeout=0.1)
        await wait_until_async(lambda: not batcher.statistics().waiting)
        model.resume_event.set()
        await client(3)
        statistics = client.statistics()
    assert (statistics.cancelled, statistics.timed_out, statistics.completed) == (1, 1, 1)
    [(bound, _)] = statistics.response_latency.buckets.items()
    assert bound / 1.1 < statistics.response_latency.mean <= bound
