"""A trivial model behind a batcher, with many concurrent callers and with a single caller."""

import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

import batched.aio
import numpy as np
import pytest

import tfqueues as tfq

CALLERS, CALLS_PER_CALLER = 256, 200
MAX_SIZE, MAX_WAIT = 64, 0.002
REQUEST = np.ones(32, np.float32)


def model(batch):
    return batch * 2


def open_tfqueues_batcher():
    return tfq.async_.Batcher(model, MAX_SIZE, MAX_WAIT)


@asynccontextmanager
async def open_batched_package():
    # A coroutine avoids the thread switch that tfqueues makes.
    async def compute(items):
        return list(model(np.array(items)))

    yield batched.aio.dynamically(compute, batch_size=MAX_SIZE, timeout_ms=MAX_WAIT * 1000)


@asynccontextmanager
async def open_baseline_batcher(pool=None):
    """Yield a batcher without validation, copies, limits, timeouts or cancellation."""
    loop = asyncio.get_running_loop()
    items, futures, timer = [], [], None

    def set_results(batch_futures, rows):
        for future, row in zip(batch_futures, rows, strict=False):
            future.set_result(row)

    def compute(batch, batch_futures):
        loop.call_soon_threadsafe(set_results, batch_futures, model(batch))

    def flush():
        timer.cancel()
        if pool is None:
            set_results(futures, model(np.array(items)))
        else:
            pool.submit(compute, np.array(items), futures.copy())
        items.clear()
        futures.clear()

    def submit(item):
        nonlocal timer
        if not items:
            timer = loop.call_later(MAX_WAIT, flush)
        future = loop.create_future()
        items.append(item)
        futures.append(future)
        if len(items) == MAX_SIZE:
            flush()
        return future

    yield submit


async def run_concurrent_callers(make):
    async def send_requests():
        for _ in range(CALLS_PER_CALLER):
            await predict(REQUEST)

    async with make() as predict:
        await asyncio.gather(*(send_requests() for _ in range(CALLERS)))


IMPLEMENTATIONS = {
    "tfqueues": (open_tfqueues_batcher, None),
    "hand-written, model on a thread": (partial(open_baseline_batcher, ThreadPoolExecutor(1)), 1.5),
    "hand-written, model on the loop": (open_baseline_batcher, 1),
    "batched": (open_batched_package, 3),
}


# The implementations take turns, so that a temporary slowdown affects all of them.
@pytest.mark.parametrize("name", [*list(IMPLEMENTATIONS)[:3] * 8, *IMPLEMENTATIONS])
def test_concurrent_callers(measure_throughput, name):
    make, target = IMPLEMENTATIONS[name]

    def run_round():
        asyncio.run(run_concurrent_callers(make))

    count = CALLERS * CALLS_PER_CALLER
    measure_throughput("Batcher, 256 callers", name, lambda: run_round, count, target, rounds=1)


def test_single_request_latency(add_remark):
    async def measure_milliseconds(call):
        started = time.perf_counter()
        await call()
        return 1000 * (time.perf_counter() - started)

    async def main():
        async def sleep_and_run_in_thread():
            await asyncio.sleep(MAX_WAIT)
            await asyncio.get_running_loop().run_in_executor(pool, model, REQUEST)

        with ThreadPoolExecutor(1) as pool:
            async with open_tfqueues_batcher() as predict:
                calls = partial(predict, REQUEST), sleep_and_run_in_thread
                return [[await measure_milliseconds(call) for call in calls] for _ in range(500)]

    request_ms, baseline_ms = map(statistics.median, zip(*asyncio.run(main()), strict=True))
    add_remark(
        f"A lone request takes {request_ms:.2f} ms; max_wait's sleep and a thread hop, "
        f"{baseline_ms:.2f} ms "
        f"(target: within 0.3 ms{'' if request_ms < baseline_ms + 0.3 else ', MISSED'})."
    )
