"""Throughput from a producer process, in batches of 64, in single calls and to a Batcher.

Each implementation's processes start before the timing, and wait for a request to send a round.
"""

import asyncio
import mmap
import multiprocessing
import socket
from contextlib import contextmanager

import numpy as np
import pytest

import tfqueues as tfq
from benchmarks.harness.pipelines import BATCH_SIZE, make_batch_reader

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")
FORK = multiprocessing.get_context("fork")
ROUNDS = 5
# The element, tfqueues' element count per round, the baselines' divisor of that count, and the
# capacity.
WORKLOADS = {
    "small records": ((np.ones(32, np.float32), 1), 512_000, 20, 1024),
    "150 KB images": ((np.ones((224, 224, 3), np.uint8), 1), 12_800, 4, 4 * BATCH_SIZE),
}
TARGETS = {"small records": 10, "150 KB images": 4}
parametrize_workload = pytest.mark.parametrize("workload", WORKLOADS)
PRODUCER_TYPES = "writer", "feed"


@contextmanager
def start_producer_process(send_round):
    """Yields a function that makes another process call `send_round`."""
    parent_end, child_end = FORK.Pipe()
    process = FORK.Process(target=lambda: [send_round() for _ in iter(child_end.recv, None)])
    process.start()
    try:
        yield lambda: parent_end.send(True)
    finally:
        process.kill()
        process.join()


def make_round_factory(start, take_batch, count):
    def run_round():
        start()
        for _ in range(count // BATCH_SIZE):
            take_batch()

    return lambda: run_round


@parametrize_workload
def test_writer(measure_throughput, workload):
    element, count, _, capacity = WORKLOADS[workload]
    queue = tfq.FIFOQueue.like(element, capacity)
    handle = tfq.share(queue)

    def send_round():
        with handle.writer() as writer:
            for _ in range(count):
                writer.enqueue(element)

    with start_producer_process(send_round) as start:
        prepare = make_round_factory(start, lambda: queue.dequeue_many(BATCH_SIZE), count)
        measure_throughput(f"{workload}, by a writer", "tfqueues", prepare, count, rounds=ROUNDS)


@parametrize_workload
def test_feed(measure_throughput, workload):
    element, count, _, capacity = WORKLOADS[workload]
    queue = tfq.FIFOQueue.like(element, capacity)
    # The feed buffers at most a tenth of a round between rounds.
    with tfq.feed(queue, range(10**12), lambda _: element, processes=True):
        prepare = make_round_factory(
            lambda: None, lambda: queue.dequeue_many(BATCH_SIZE), 4 * count
        )
        measure_throughput(f"{workload}, by a feed", "tfqueues", prepare, 4 * count, rounds=ROUNDS)


def measure_baseline(measure_throughput, workload, name, prepare, count, target=None):
    measure_throughput(
        [f"{workload}, by a {producer_type}" for producer_type in PRODUCER_TYPES],
        name,
        prepare,
        count,
        target,
        rounds=ROUNDS,
    )


@parametrize_workload
@pytest.mark.parametrize("rows", [1, BATCH_SIZE], ids=["put", "put_many"])
def test_faster_fifo(measure_throughput, workload, rows):
    faster_fifo = pytest.importorskip("faster_fifo")
    element, count, count_divisor, capacity = WORKLOADS[workload]
    count //= count_divisor
    queue = faster_fifo.Queue(capacity * (element[0].nbytes + 256))

    def send_round():
        for _ in range(count // rows):
            queue.put_many([element] * rows, timeout=60)

    def take_batch():
        taken = []
        while len(taken) < BATCH_SIZE:
            taken += queue.get_many(timeout=60, max_messages_to_get=BATCH_SIZE - len(taken))
        return [np.array(column) for column in zip(*taken, strict=True)]

    with start_producer_process(send_round) as start:
        name = "faster-fifo" if rows == 1 else "faster-fifo, put_many"
        measure_baseline(
            measure_throughput,
            workload,
            name,
            make_round_factory(start, take_batch, count),
            count,
            TARGETS[workload],
        )


@parametrize_workload
def test_multiprocessing_queue(measure_throughput, workload):
    element, count, count_divisor, capacity = WORKLOADS[workload]
    count //= count_divisor
    queue = FORK.Queue(capacity)
    with start_producer_process(lambda: [queue.put(element) for _ in range(count)]) as start:
        prepare = make_round_factory(start, make_batch_reader(queue.get), count)
        measure_baseline(measure_throughput, workload, "multiprocessing.Queue", prepare, count)


CALL_COUNT = 5000


@contextmanager
def start_caller_process(send_round):
    """Yield a `prepare` function for a round in which another process calls `send_round`."""
    done = FORK.Semaphore(0)
    with start_producer_process(lambda: (send_round(), done.release())) as start:
        yield lambda: lambda: (start(), done.acquire())


@parametrize_workload
def test_acknowledged_enqueue(measure_throughput, workload):
    element = WORKLOADS[workload][0]
    handle = tfq.share(tfq.FIFOQueue.like(element, BATCH_SIZE, overflow="drop_oldest"))
    with start_caller_process(
        lambda: [handle.enqueue(element) for _ in range(CALL_COUNT)]
    ) as prepare:
        measure_throughput(
            f"{workload}, each acknowledged", "tfqueues", prepare, CALL_COUNT, rounds=ROUNDS
        )


@parametrize_workload
def test_bare_round_trip(measure_throughput, workload):
    values = WORKLOADS[workload][0][0]
    ring = np.ndarray(
        (BATCH_SIZE, *values.shape), values.dtype, mmap.mmap(-1, BATCH_SIZE * values.nbytes)
    )
    parent_end, child_end = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def send_round():
        for call in range(CALL_COUNT):
            ring[call % BATCH_SIZE] = values
            child_end.send(b"?")
            child_end.recv(1)

    def send_replies():
        start()
        for _ in range(CALL_COUNT):
            parent_end.recv(1)
            parent_end.send(b"!")

    with parent_end, child_end, start_producer_process(send_round) as start:
        name = "a bare round trip and a copy"
        measure_throughput(
            f"{workload}, each acknowledged",
            name,
            lambda: send_replies,
            CALL_COUNT,
            0.7,
            rounds=ROUNDS,
        )


CALLER_COUNT, REQUESTS_PER_CALLER = 200, 200


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "local"])
def test_batcher(measure_throughput, is_shared):
    async def run_callers(predict):
        async def send_requests():
            for _ in range(REQUESTS_PER_CALLER):
                await predict(request)

        await asyncio.gather(*(send_requests() for _ in range(CALLER_COUNT)))

    request, count = WORKLOADS["small records"][0][0], CALLER_COUNT * REQUESTS_PER_CALLER
    workload = f"a shared Batcher, {CALLER_COUNT} async callers"
    with tfq.async_.Batcher(lambda batch: batch * 2, BATCH_SIZE) as batcher:
        if is_shared:
            handle = tfq.share(batcher)
            with start_caller_process(lambda: asyncio.run(run_callers(handle))) as prepare:
                measure_throughput(workload, "tfqueues", prepare, count, rounds=ROUNDS)
        else:
            measure_throughput(
                workload,
                "the Batcher in the callers' process",
                lambda: lambda: asyncio.run(run_callers(batcher)),
                count,
                0.3,
                rounds=ROUNDS,
            )
