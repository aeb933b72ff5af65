"""From a producer on one Ray node to batches of 64 on another. Both nodes share this machine."""

import socket
import sys

import numpy as np
import pytest
from support.ray_cluster import get_node_options, start_loopback_cluster

import tfqueues as tfq
from benchmarks.harness.pipelines import BATCH_SIZE
from tfqueues.remote import RayWorkers, on_ray

ROUNDS = 5
# The element, and the number of batches in a round.
WORKLOADS = {
    "small records": ((np.ones(32, np.float32), 1), 500),
    "150 KB images": ((np.ones((224, 224, 3), np.uint8), 1), 100),
}
TARGETS = {"small records": 10, "150 KB images": 3}
NODES = {"near": "through an actor by the consumer", "far": "through an actor by the producer"}
ROUTES = *NODES.values(), "by a feed"
parametrize_workload = pytest.mark.parametrize("workload", WORKLOADS)


@pytest.fixture(scope="module")
def ray():
    with start_loopback_cluster():
        import ray

        yield ray


class Producer:
    """Keeps the queue's handle between rounds, and thus its connection, as the bare socket does."""

    def __init__(self, send_round):
        self.send_round = send_round

    def run(self):
        self.send_round()


def make_round_factory(ray, send_round, take_batch, batches):
    producer = ray.remote(Producer).options(**get_node_options("far")).remote(send_round)

    def run_round():
        sent = producer.run.remote()
        for _ in range(batches):
            assert len(take_batch()[0]) == BATCH_SIZE
        ray.get(sent)

    return lambda: run_round


def get_capacity(element):
    return 4 * BATCH_SIZE if element[0].nbytes > 1000 else 128 * BATCH_SIZE


@pytest.fixture(autouse=True)
def pickled_by_value(ray):
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@parametrize_workload
@pytest.mark.parametrize("node", NODES)
def test_writer(measure_throughput, ray, workload, node):
    element, batches = WORKLOADS[workload]
    like, capacity = tfq.FIFOQueue.like, get_capacity(element)
    queue = on_ray(like, element, capacity, ray_options=get_node_options(node))

    def send_round():
        with queue.writer() as writer:
            for _ in range(batches * BATCH_SIZE):
                writer.enqueue(element)

    prepare = make_round_factory(ray, send_round, lambda: queue.dequeue_many(BATCH_SIZE), batches)
    measure_throughput(
        f"{workload}, {NODES[node]}", "tfqueues", prepare, batches * BATCH_SIZE, rounds=ROUNDS
    )


@parametrize_workload
def test_feed(measure_throughput, ray, workload):
    element, batches = WORKLOADS[workload]
    # With more batches, the feed buffers only a small fraction of a round between rounds.
    batches = 60 if element[0].nbytes > 1000 else 40 * batches
    queue, workers = (
        tfq.FIFOQueue.like(element, 4 * BATCH_SIZE),
        RayWorkers(**get_node_options("far")),
    )

    def run_round():
        for _ in range(batches):
            queue.dequeue_many(BATCH_SIZE)

    with tfq.feed(queue, range(10**12), lambda _: element, processes=workers):
        measure_throughput(
            f"{workload}, {ROUTES[-1]}",
            "tfqueues",
            lambda: run_round,
            batches * BATCH_SIZE,
            rounds=ROUNDS,
        )


@parametrize_workload
@pytest.mark.parametrize("item", ["a stacked batch", "a reference to a stacked batch"])
def test_ray_queue(measure_throughput, ray, workload, item):
    from ray.util.queue import Queue

    element, batches = WORKLOADS[workload]
    batches = 30 if element[0].nbytes > 1000 else 60
    queue = Queue(get_capacity(element) // BATCH_SIZE, get_node_options("near"))
    by_reference = "reference" in item

    def send_round():
        for _ in range(batches):
            batch = [np.array([part] * BATCH_SIZE) for part in element]
            queue.put([ray.put(batch)] if by_reference else batch)

    take_batch = (lambda: ray.get(queue.get()[0])) if by_reference else queue.get
    prepare, workloads = (
        make_round_factory(ray, send_round, take_batch, batches),
        [f"{workload}, {route}" for route in ROUTES],
    )
    measure_throughput(
        workloads,
        f"ray.util.queue of {item}",
        prepare,
        batches * BATCH_SIZE,
        TARGETS[workload],
        rounds=ROUNDS,
    )
    queue.shutdown()


def test_bare_socket(measure_throughput, ray):
    """Measure the upper bound: ready batches over TCP, into one reused buffer."""
    workload = "150 KB images"
    (image, _), batches = WORKLOADS[workload]

    class Source:
        def __init__(self, address):
            self.peer = socket.create_connection(address)
            self.batch = np.array([image] * BATCH_SIZE)

        def send_round(self):
            for _ in range(batches):
                self.peer.sendall(self.batch)

    def run_round():
        sent = source.send_round.remote()
        for _ in range(batches):
            peer.recv_into(buffer, len(buffer), socket.MSG_WAITALL)
        ray.get(sent)

    buffer = bytearray(BATCH_SIZE * image.nbytes)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        source = (
            ray.remote(Source).options(**get_node_options("far")).remote(listener.getsockname())
        )
        with listener.accept()[0] as peer:
            workloads = [f"{workload}, {route}" for route in ROUTES]
            count = batches * BATCH_SIZE
            measure_throughput(
                workloads, "a bare TCP socket", lambda: run_round, count, 0.6, rounds=ROUNDS
            )


def test_calls_to_one_actor(ray, add_remark, benchmark):
    queue = on_ray(
        tfq.FIFOQueue,
        1,
        "int64",
        [()],
        overflow="drop_oldest",
        ray_options=get_node_options("near"),
    )

    def send_round():
        for number in range(5000):
            queue.enqueue(number)

    caller_class = ray.remote(Producer).options(**get_node_options("far"))
    callers = [caller_class.remote(send_round) for _ in range(2)]
    benchmark.pedantic(
        lambda: ray.get([caller.run.remote() for caller in callers]),
        rounds=3,
        warmup_rounds=1,
    )
    if not benchmark.disabled:
        add_remark(f"One actor answers {10_000 / benchmark.stats['median']:,.0f} calls a second.")
