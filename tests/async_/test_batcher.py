"""`Batcher`: batch formation, output splitting, failures, cancellation and shutdown."""

import asyncio
import contextvars
import gc
import inspect
import resource
import threading
import types
import weakref
from collections import namedtuple
from functools import partial
from pathlib import Path

import anyio
import numpy as np
import pytest
from support.callers import ThreadCaller, run_concurrently
from support.scripts import run_in_forked_process, run_script
from support.waiting import TIMEOUT_SECONDS, wait_until

import tfqueues as tfq
from tfqueues.async_ import Batcher
from tfqueues.errors import (
    AbortedError,
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
)

from .batcher_calls import UNLIMITED_WAIT, RecordingModel, submit_all, wait_until_async

pytestmark = pytest.mark.anyio


def as_coroutine(fn):
    async def compute(batch):
        await anyio.lowlevel.checkpoint()
        return fn(batch)

    return compute


parametrize_fn_type = pytest.mark.parametrize(
    "adapt_fn", [lambda fn: fn, as_coroutine], ids=["sync", "async"]
)


@parametrize_fn_type
@pytest.mark.parametrize("width", [3, 1000])
async def test_each_caller_receives_its_row(adapt_fn, width):
    async with Batcher(
        adapt_fn(lambda batch: batch * 2), 8, UNLIMITED_WAIT, concurrency=2
    ) as batcher:
        rows = await submit_all(batcher, [np.full(width, index) for index in range(64)])
    assert [np.unique(row).tolist() for row in rows] == [[2 * index] for index in range(64)]
    assert (batcher.statistics().batches, batcher.statistics().batched) == (8, 64)


async def test_single_request_waits_max_wait_and_fn_runs_on_thread():
    async with Batcher(lambda _: [threading.get_ident()], 8, 0.02) as batcher:
        start_time = anyio.current_time()
        assert await batcher(1) != threading.get_ident()
        assert anyio.current_time() - start_time > 0.018


async def test_inputs_and_outputs_may_be_nested():
    Pair = namedtuple("Pair", "total words")

    def fn(batch):
        total = batch["x"].sum(1) + batch["more"][0]
        return {"pair": Pair(total, [text.split() for text in batch["more"][1]]), "none": None}

    async with Batcher(fn, 2, UNLIMITED_WAIT) as batcher:
        rows = await submit_all(
            batcher, [{"x": [number, number], "more": (1, f"a {number}")} for number in range(2)]
        )
    assert rows == [
        {"pair": Pair(2 * number + 1, ["a", str(number)]), "none": None} for number in range(2)
    ]


@pytest.mark.parametrize("output_type", [np.asarray, list])
async def test_rows_share_no_memory_with_each_other_or_fn_buffer(output_type):
    buffer = np.zeros((2, 4))
    async with Batcher(
        lambda batch: output_type(np.multiply(batch, 1, out=buffer)), 2, UNLIMITED_WAIT
    ) as batcher:
        first = await submit_all(batcher, np.ones((2, 4)))
        await submit_all(batcher, np.zeros((2, 4)))
    assert all(row.all() and row.base is None for row in first)


@pytest.mark.parametrize(
    "declaration", [{"example": np.zeros(2)}, {"dtypes": "float64", "shapes": [(2,)]}]
)
async def test_malformed_request_does_not_fail_other_requests(declaration):
    async with Batcher(RecordingModel(), 2, UNLIMITED_WAIT, **declaration) as batcher:
        first, shape, dtype, last = await submit_all(batcher, [[1.0, 2.0], [1.0], "x", [3, 4]])
        with pytest.raises(TypeError, match="priority"):
            await batcher([1.0, 2.0], priority=0.5)
    assert (first.tolist(), last.tolist(), type(dtype)) == ([1, 2], [3, 4], TypeError)
    assert "Batcher 'batcher', component 0: expected float64[2], got" in str(shape)


async def test_shape_of_failed_first_request_does_not_affect_later_requests():
    async with Batcher(lambda batch: batch @ np.ones(3), 1) as batcher:
        with pytest.raises(ValueError, match="matmul"):
            await batcher(np.ones(2))
        assert await batcher(np.ones(3)) == 3


async def test_rejected_or_timed_out_first_request_does_not_set_spec():
    async with Batcher(RecordingModel(), 2, UNLIMITED_WAIT, max_tokens=8) as batcher:
        with pytest.raises(InvalidArgumentError):
            await batcher(np.ones((9, 2)))
        with pytest.raises(DeadlineExceededError):
            await batcher(["text"], timeout=0)
        assert await submit_all(batcher, [[1], [2]]) == [1, 2]


async def test_failed_batch_is_released():
    references = []

    def fn(batch):
        references.append(weakref.ref(batch))
        raise MemoryError

    async with Batcher(fn, 1) as batcher:
        await submit_all(batcher, range(5))
    gc.collect()
    assert [reference() for reference in references[:-1]] == [None] * 4


async def test_bound_key_argument_is_not_overridden():
    async with Batcher(partial(lambda batch, key: batch + key, key=5), 1) as batcher:
        assert await batcher(1) == 6


async def test_requests_with_different_keys_are_batched_separately():
    def fn(batch, key):
        return [(key, batch.shape)] * len(batch)

    async with Batcher(fn, 2, UNLIMITED_WAIT, key=len) as batcher:
        rows = await submit_all(batcher, [[1], [1, 2], [3], [3, 4]])
        rows += await submit_all(batcher, ["a", "b"], key="text")
    assert rows == [(1, (2, 1)), (2, (2, 2))] * 2 + [("text", (2,))] * 2


async def test_unused_keys_are_released():
    class Key:
        pass

    references = []
    async with Batcher(RecordingModel(), 1) as batcher:
        for _ in range(1000):
            references.append(weakref.ref(key := Key()))
            await batcher(1, key=key)
        gc.collect()
        assert sum(reference() is not None for reference in references) < 300


@pytest.mark.parametrize("trim", [True, ["tokens"]])
async def test_trim_removes_padding(trim):
    def fn(batch, lengths):
        assert batch.tolist() == [[1, 2, 3, -1], [4, -1, -1, -1]]
        return {"tokens": batch} | ({} if trim is True else {"sums": lengths})

    options = {"padding_values": -1, "pad_to_multiple": 2, "trim": trim}
    async with Batcher(fn, 2, UNLIMITED_WAIT, **options) as batcher:
        rows = await submit_all(batcher, [[1, 2, 3], [4]])
    assert [row["tokens"].tolist() for row in rows] == [[1, 2, 3], [4]]
    assert trim is True or [row["sums"] for row in rows] == [3, 1]


async def test_buckets_and_max_tokens_limit_batches():
    model = RecordingModel()
    async with Batcher(model, 3, UNLIMITED_WAIT, buckets=[2], max_tokens=8) as batcher:
        rows = await submit_all(batcher, [[1] * length for length in (1, 4, 2, 9, 3, 2)])
    assert sorted(np.shape(batch) for batch in model.batches) == [(2, 4), (3, 2)]
    assert "max_tokens=8" in str(rows[3])


async def test_lower_priority_values_are_batched_first():
    model = RecordingModel(is_blocked=True)
    async with Batcher(model, 1) as batcher, anyio.create_task_group() as tasks:
        for count, priority in enumerate([9, 3, 1, 2, -5]):
            tasks.start_soon(partial(batcher, priority, priority=priority, key=priority % 2))
            await wait_until_async(lambda: model.batches and batcher.statistics().waiting == count)  # noqa: B023
        model.resume_event.set()
    assert model.batches == [[9], [-5], [1], [2], [3]]


@pytest.mark.parametrize("when_full", ["wait", "reject"])
async def test_full_backlog_waits_or_rejects(when_full):
    model = RecordingModel(is_blocked=True)
    async with (
        Batcher(model, 1, backlog=1, when_full=when_full) as batcher,
        anyio.create_task_group() as tasks,
    ):
        for count in range(2):
            tasks.start_soon(batcher, count)
            await wait_until_async(lambda: model.batches and batcher.statistics().waiting == count)  # noqa: B023
        with pytest.raises(
            DeadlineExceededError if when_full == "wait" else ResourceExhaustedError
        ):
            await batcher(2, timeout=0.01)
        if when_full == "wait":
            tasks.start_soon(batcher, 3)
            await wait_until_async(lambda: batcher.statistics().blocked)
        model.resume_event.set()
    assert model.batches == [[0], [1], [3]][: 2 + (when_full == "wait")]


async def test_concurrency_runs_batches_in_parallel():
    barrier = threading.Barrier(3)
    async with Batcher(lambda _: [barrier.wait(TIMEOUT_SECONDS)], 1, concurrency=3) as batcher:
        assert sorted(await submit_all(batcher, range(3))) == [0, 1, 2]


@parametrize_fn_type
async def test_fail_batch_raises_only_to_callers_of_that_batch(adapt_fn):
    async with Batcher(
        adapt_fn(lambda batch: [1 / int(number) for number in batch]),
        2,
        UNLIMITED_WAIT,
        on_error="fail_batch",
    ) as batcher:
        rows = await submit_all(batcher, [1, 2, 0, 1, 4, 5])
    assert rows[:2] + rows[4:] == [1, 0.5, 0.25, 0.2]
    assert [type(row) for row in rows[2:4]] == [ZeroDivisionError] * 2


@parametrize_fn_type
@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit])
async def test_fn_cannot_cancel_or_exit_its_callers(adapt_fn, error):
    def fn(batch):
        if batch[0]:
            raise error
        return batch

    async with Batcher(adapt_fn(fn), 1) as batcher:
        with pytest.raises(AbortedError):
            await batcher(1)
        assert await batcher(0) == 0


@pytest.mark.parametrize(
    ("fn", "trim", "message"),
    [
        (lambda batch: batch[:1], False, "1 rows for 2 requests"),
        (lambda batch: (batch, [1, 2, 3]), False, r"result\[1\] has 3 rows"),
        (np.sum, False, "a row for each request"),
        (lambda _: "ab", False, "a row for each request"),
        (lambda _: None, False, "a row for each request"),
        (lambda batch: batch.sum(1), True, "can't be trimmed"),
        (lambda batch: {"a": batch}, ["b"], "trim names"),
    ],
)
async def test_mismatched_output_raises_invalid_argument_error(fn, trim, message):
    async with Batcher(fn, 2, UNLIMITED_WAIT, trim=trim) as batcher:
        errors = await submit_all(batcher, [[1], [2]])
    for error in errors:
        with pytest.raises(InvalidArgumentError, match=message):
            raise error


async def test_cancelled_requests_are_not_computed_and_do_not_affect_later_requests():
    model = RecordingModel(is_blocked=True)
    async with (
        Batcher(model, 2, UNLIMITED_WAIT, backlog=200) as batcher,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(submit_all, batcher, [0, 1, 2])
        await wait_until_async(lambda: model.batches and batcher.statistics().waiting == 1)
        for _ in range(3):
            async with anyio.create_task_group() as cancelled_tasks:
                for _ in range(250):
                    cancelled_tasks.start_soon(batcher, -1)
                await wait_until_async(lambda: batcher.statistics().blocked == 51)
                cancelled_tasks.cancel_scope.cancel()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await batcher(-1)
        assert batcher.statistics().waiting == 1
        model.resume_event.set()
        assert await batcher(3) == 3
    assert model.batches == [[0, 1], [2, 3]]


async def test_timeout_expires_while_fn_runs():
    model = RecordingModel(is_blocked=True)
    async with Batcher(model, 1) as batcher:
        # On a loaded machine, a request can expire before its batch starts.
        while not batcher.statistics().batches:
            with pytest.raises(DeadlineExceededError):
                await batcher(0, timeout=0.02)
        with pytest.raises(DeadlineExceededError):
            await batcher(1, timeout=0.02)
        model.resume_event.set()
        assert await batcher(2, timeout=TIMEOUT_SECONDS) == 2
    assert model.batches == [[0], [2]]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_native_asyncio_cancellation_reaches_waiting_caller(anyio_backend):
    model = RecordingModel()
    async with Batcher(model, 9, UNLIMITED_WAIT) as batcher:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(batcher(1), 0.001)
        task = asyncio.create_task(batcher(2))
        await wait_until_async(lambda: batcher.statistics().waiting)
        assert "wait_for=" in repr(task)
        task.cancel("reason")
        with pytest.raises(asyncio.CancelledError, match="reason"):
            await task
    assert model.batches == []


def test_each_task_keeps_its_context_and_cancellation_when_batch_resumes_it():
    caller_index = contextvars.ContextVar("caller_index")

    async def send_requests(batcher, index):
        caller_index.set(index)
        for _ in range(20):
            assert await batcher(index) == caller_index.get()
        asyncio.current_task().cancel()
        await batcher(-1)

    async def run_callers():
        async with Batcher(model, 4) as batcher:
            calls = [send_requests(batcher, index) for index in range(16)]
            return await asyncio.gather(*calls, return_exceptions=True)

    model = RecordingModel()
    assert set(map(type, asyncio.run(run_callers()))) == {asyncio.CancelledError}
    assert min(map(min, model.batches)) == 0


def test_awaitable_returns_a_tuple_through_stop_iteration():
    @types.coroutine
    def iterate_manually(iterator):
        try:
            while True:
                yield next(iterator)
        except StopIteration as stop:
            return stop.value

    async def send_request():
        async with Batcher(lambda batch: (batch, batch), 1) as batcher:
            return await iterate_manually(type(call := batcher(1)).__await__(call))

    assert asyncio.run(send_request()) == (1, 1)


async def test_call_behaves_as_native_coroutine():
    @types.coroutine
    def delegate(call):
        return (yield from call)

    async with Batcher(lambda batch: (batch, [None] * len(batch)), 1) as batcher:
        assert inspect.iscoroutinefunction(batcher.__call__)
        call = batcher(1)
        assert batcher.statistics().requests == 0
        assert (await call, await delegate(batcher(request=2))) == ((1, None), (2, None))
        with pytest.raises(RuntimeError, match="cannot reuse"):
            await call
        call = batcher(3, priority=1)
        assert inspect.iscoroutine(call)
        assert (inspect.getcoroutinestate(call), await call) == (inspect.CORO_CREATED, (3, None))
        with pytest.warns(RuntimeWarning, match="Batcher.__call__' was never awaited"):
            batcher(4)


@parametrize_fn_type
async def test_shutdown_completes_every_accepted_request(adapt_fn):
    batcher = Batcher(adapt_fn(RecordingModel()), 9, UNLIMITED_WAIT)
    async with batcher:
        pending = ThreadCaller().start(batcher, "call", 7)
        await wait_until_async(lambda: batcher.statistics().waiting)
    assert pending.result() == 7
    with pytest.raises(CancelledError, match="closed"):
        await batcher(1)


@pytest.mark.parametrize("is_sync_fn", [True, False])
async def test_exception_in_block_fails_every_caller(is_sync_fn):
    model, pending_calls = RecordingModel(is_blocked=True), []

    async def block_forever(batch):
        model.batches.append(batch)
        await anyio.sleep_forever()

    batcher = Batcher(model if is_sync_fn else block_forever, 1, backlog=1)
    with pytest.raises(KeyError):  # noqa: PT012
        async with batcher:
            pending_calls += [
                ThreadCaller().start(batcher, "call", request) for request in range(3)
            ]
            await wait_until_async(lambda: model.batches and batcher.statistics().blocked)
            threading.Thread(
                target=lambda: (wait_until(pending_calls[0].done), model.resume_event.set())
            ).start()
            raise KeyError
    for pending in pending_calls:
        with pytest.raises(CancelledError):
            pending.result()


def test_threads_and_event_loops_share_batcher():
    async def submit_requests(batcher, start):
        return [await batcher(request) for request in range(start, start + 200)]

    with Batcher(np.negative, 4, 0.0001) as batcher:
        results = run_concurrently(
            lambda: [batcher.call(request) for request in range(200)],
            partial(anyio.run, submit_requests, batcher, 200),
            partial(anyio.run, submit_requests, batcher, 400, backend="trio"),
        )
    assert (np.concatenate(results) == -np.arange(600)).all()


def test_script_exits_without_leaving_block():
    result = run_script(
        "import tfqueues; print(tfqueues.async_.Batcher(abs, 2).__enter__().call(-1))"
    )
    assert (result.stdout, result.stderr) == ("1\n", "")


async def test_misuse_raises_descriptive_errors():
    batcher = Batcher(lambda batch: as_coroutine(abs)(batch), 1)
    with pytest.raises(FailedPreconditionError, match="`with` block"):
        await batcher(1)
    async with batcher:
        with pytest.raises(FailedPreconditionError, match="block the event loop"):
            batcher.call(1)
        with pytest.raises(TypeError, match="async def"):
            await batcher(1)
    invalid_options = [
        {"when_full": "drop"},
        {"buckets": [4, 2]},
        {"dtypes": "int64"},
        {"backlog": 0},
    ]
    for options in invalid_options:
        with pytest.raises(InvalidArgumentError, match=next(iter(options))):
            Batcher(abs, 1, **options)


async def test_session_can_be_fn():
    torch = pytest.importorskip("torch")
    with tfq.Session(lambda x, y: [torch.add(x, y), x], engine="torch") as session:
        async with Batcher(session, 2, UNLIMITED_WAIT) as batcher:
            assert await submit_all(batcher, [(1, 2), (3, 4)]) == [(3, 1), (7, 3)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")
@run_in_forked_process
def test_batch_that_cannot_be_allocated_is_retried_in_parts():
    # Padded together, the requests would take 512 MiB.
    lengths = [1 << 23] + [1] * 63
    requests = [np.ones(length, bool) for length in lengths]
    page_count = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (page_count * resource.getpagesize() + (100 << 20),) * 2)

    async def count_rows(batch):
        return np.array(list(map(np.count_nonzero, batch)))

    async def submit_requests():
        async with Batcher(count_rows, 64, max_wait=0.02, pad=True) as batcher:
            return await asyncio.gather(*map(batcher, requests))

    assert asyncio.run(submit_requests()) == lengths
    assert sum(map(len, tfq.bucket_by_length(requests, [], 64))) == 64


def test_trio_runs_inside_asyncio_task_that_has_used_batcher():
    async def run_nested_loop():
        return await batcher(1), trio.run(submit_request), await batcher(3)

    async def submit_request():
        return await batcher(2)

    trio = pytest.importorskip("trio")
    with Batcher(np.negative, 1) as batcher:
        assert asyncio.run(run_nested_loop()) == (-1, -2, -3)
