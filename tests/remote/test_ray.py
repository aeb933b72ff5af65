"""Behaviour that is specific to Ray. The `caller` fixture runs the common contract on Ray."""

import gc
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio
import numpy as np
import psutil
import pytest
from support.callers import Interrupted, ThreadCaller
from support.queues import drain_queue, make_int_queue
from support.ray_cluster import (
    HostedResourceFactory,
    block_tcp_port,
    get_node_options,
    uses_local_socket,
)
from support.scripts import run_script
from support.shards import combine_shards
from support.waiting import TIMEOUT_SECONDS, count_waiters, wait_until

import tfqueues as tfq
from tfqueues.async_ import Batcher, wrap
from tfqueues.errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    ProducerError,
    UnavailableError,
)
from tfqueues.remote import RayWorkers, find_on_ray, on_ray, remove_from_ray, shards_of
from tfqueues.remote._ray._cluster import decode_payload, encode_payload
from tfqueues.remote._ray._endpoint import RayEndpoint
from tfqueues.runners._processes.task import WorkerTask

thread_caller = ThreadCaller()


@pytest.fixture
def ray(cluster):
    import ray

    return ray


def make_int_queue_on_ray(capacity, node="far", **options):
    return on_ray(
        tfq.FIFOQueue, capacity, "int64", [()], ray_options=get_node_options(node), **options
    )


def make_hosted_queue(host, capacity):
    """Return a new queue in a running actor, since starting an actor takes a second."""
    return HostedResourceFactory(tfq.FIFOQueue, host._endpoint)(capacity, "int64", [()])


@pytest.fixture(scope="module")
def near_host(cluster):
    return on_ray(tfq.Latest)


def test_on_ray_requires_ray_connection():
    pytest.importorskip("ray")
    result = run_script("import tfqueues as tfq; tfq.remote.on_ray(tfq.Latest)")
    assert "call ray.init()" in result.stderr


def test_object_reference_is_rejected_before_it_is_stored(ray, ray_host):
    queue = HostedResourceFactory(tfq.FIFOQueue, ray_host._endpoint)(2, object, [()])
    with pytest.raises(TypeError, match=r"Send ray.get\(reference\)"):
        queue.enqueue([{"image": ray.put(1)}])
    assert queue.size() == 0


def test_large_elements_outlive_sender_and_are_writable(ray):
    queue = on_ray(tfq.FIFOQueue.like, {"image": np.zeros(50_000, "i4")}, 100)

    @ray.remote(max_calls=1, **get_node_options("far"))
    def produce(queue):
        buffer = np.empty(50_000, "i4")
        with queue, queue.writer() as writer:
            for number in range(100):
                buffer[:] = number
                writer.enqueue({"image": buffer})

    ray.get(produce.remote(queue))
    batches = [batch["image"] for batch in queue.batches(30)]
    remove_from_ray(queue)
    assert all(batch.flags.writeable for batch in batches)
    assert (np.concatenate(batches) == np.arange(100)[:, None]).all()
    with pytest.raises(UnavailableError):
        queue.size()


def test_only_clients_on_actor_node_use_socket(ray):
    queue = on_ray(tfq.FIFOQueue, 2, "int64", [()])

    @ray.remote(**get_node_options("far"))
    def negate(queue):
        numbers = queue.dequeue_many(100)
        queue.enqueue_many(-numbers)
        return uses_local_socket(queue)

    task = negate.remote(queue)
    for number in range(100):
        queue.enqueue(number)
    wait_until(lambda: queue.statistics().producers_waiting)
    assert queue.dequeue_many(100, 60).tolist() == list(range(0, -100, -1))
    assert (ray.get(task), uses_local_socket(queue)) == (False, True)
    reader = thread_caller.block(queue, "dequeue")
    remove_from_ray(queue)
    with pytest.raises(UnavailableError):
        queue.enqueue(0)
    with pytest.raises(UnavailableError):
        reader.future.result(60)


def test_task_flushes_writer_that_it_drops(ray, near_host):
    queue = make_hosted_queue(near_host, 4)

    @ray.remote(max_calls=1, **get_node_options("far"))
    def produce(queue):
        writer = queue.writer()
        for number in range(100):
            writer.enqueue(number)
        del writer
        queue.close(cancel_pending_enqueues=True)

    task = produce.remote(queue)
    assert list(queue) == list(range(100))
    ray.get(task)


def test_writer_keeps_actor_alive(ray):
    queue = on_ray(tfq.FIFOQueue, 2, "int64", [()], shared_name="written")
    pool_reference, writer = weakref.ref(queue._endpoint), queue.writer()
    del queue
    gc.collect()
    with writer:
        writer.enqueue(7)
    assert pool_reference() is not None
    assert find_on_ray("written").dequeue() == 7


def test_concurrent_local_calls_use_bounded_socket_count(near_host):
    queue, received = make_hosted_queue(near_host, 1000), []

    descriptor_count = len(os.listdir("/proc/self/fd"))

    async def dequeue_element():
        received.append(await wrap(queue).dequeue())

    async def main():
        async with anyio.create_task_group() as tasks:
            for _ in range(300):
                tasks.start_soon(dequeue_element)
            await anyio.to_thread.run_sync(wait_until, lambda: count_waiters(queue) == 300)
            assert len(os.listdir("/proc/self/fd")) < descriptor_count + 40
            await wrap(queue).enqueue_many(np.arange(300))

    anyio.run(main)
    assert sorted(received) == list(range(300))


def test_unreachable_socket_falls_back_to_ray(ray):
    queue = on_ray(tfq.FIFOQueue, 2, "int64", [()])
    address = queue._endpoint.address
    queue._endpoint.address = address._replace(
        socket_address=address.socket_address + "unreachable",
        tcp_address=replace(address.tcp_address, secret=b"wrong"),
    )
    queue.enqueue(7)
    assert queue.dequeue() == 7
    assert "Queue 'fifo_queue' through Ray, as 127.0.0.1 port" in str(tfq.observe.report())


def test_actor_of_cluster_with_tls_opens_no_port(ray):
    def make_object_queue():
        os.environ["RAY_USE_TLS"] = "1"  # Ray has already read it, so only tfqueues is affected.
        queue = tfq.FIFOQueue(2, "object")
        queue.enqueue([(os.getpid(), list_listening_ports(os.getpid()))])
        return queue

    def list_listening_ports(process_id):
        connections = psutil.Process(process_id).net_connections("tcp")
        return {connection.laddr.port for connection in connections if not connection.raddr}

    queue = on_ray(make_object_queue, ray_options=get_node_options("far"))
    process_id, ports_of_ray = queue.dequeue()
    assert list_listening_ports(process_id) == ports_of_ray
    assert "through Ray, as the cluster uses TLS" in str(tfq.observe.report())


def test_no_packet_of_cluster_with_tls_has_clear_text(pytestconfig):
    if not pytestconfig.getoption("--ray-tunnel"):
        pytest.skip("needs --ray-tunnel")
    command = ["unshare", "-rn", sys.executable, "-m", "remote.tls_capture"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stderr


def test_tunnel_carries_large_elements_timeouts_and_cancellations(ray_host):
    queue = HostedResourceFactory(tfq.FIFOQueue, ray_host._endpoint)(1, "int32")
    queue._endpoint = RayEndpoint(ray_host._endpoint.actor, ray_host._endpoint.address)
    element = np.arange(3 << 19, dtype=np.int32)
    with block_tcp_port(queue):
        cancelled = thread_caller.block(queue, "dequeue")
        cancelled.cancel()
        with pytest.raises(Interrupted):
            cancelled.result()
        queue.enqueue(element)
        with pytest.raises(DeadlineExceededError):
            queue.enqueue(element[:1], timeout=0)
        np.testing.assert_array_equal(queue.dequeue(), element)
        assert (len(queue), count_waiters(queue)) == (0, 0)
        assert "is unreachable: [Errno 111]" in str(tfq.observe.report())


def test_other_job_finds_resource_by_shared_name(ray):
    queue = make_int_queue_on_ray(5, shared_name="steps", shards=2)
    result = run_script("""
        import ray, tfqueues as tfq, threading
        from support.ray_cluster import block_tcp_port
        from support.waiting import wait_until

        ray.init()
        queue = tfq.remote.find_on_ray("steps")
        with block_tcp_port(tfq.remote.shards_of(queue)[0]) as shard:
            shard.enqueue(1)
        tfq.remote.on_ray(tfq.FIFOQueue, 5, "int64", [()], shared_name="steps", shards=2).enqueue(2)
        # The tunnel's threads must end without making Ray initialize itself again.
        ray.shutdown()
        wait_until(lambda: "handle-tunnel" not in str(threading.enumerate()))
        assert not ray.is_initialized()
    """)
    assert result.returncode == 0, result.stderr
    assert sorted(drain_queue(queue)) == [1, 2]
    with pytest.raises(InvalidArgumentError, match="capacity"):
        make_int_queue_on_ray(6, shared_name="steps", shards=2)
    with pytest.raises(AlreadyExistsError, match="2 shards"):
        make_int_queue_on_ray(5, shared_name="steps")
    with pytest.raises(NotFoundError, match="stops"):
        find_on_ray("stops")


def test_invalid_declaration_raises_original_error(ray):
    with pytest.raises(InvalidArgumentError, match="max_restarts"):
        on_ray(tfq.Latest, ray_options={"max_restarts": 1})
    with pytest.raises(TypeError, match="dtypes"):
        on_ray(tfq.FIFOQueue, 1)
    with pytest.raises(DeadlineExceededError, match="Check that a node"):
        make_int_queue_on_ray(1, "nowhere", start_timeout=0.2)


@pytest.mark.parametrize("node", ["near", "far"])
def test_actor_exits_with_last_handle(ray, node):
    class NameFinder:
        def find(self, name):
            self.queue = find_on_ray(name)

        def dequeue_later(self):
            with suppress(DeadlineExceededError):  # Ray would end the actor within this time.
                self.queue.dequeue_many(2, timeout=0.5)
            return self.queue.dequeue()

    queue = make_int_queue_on_ray(1, node, shared_name="dropped")
    queue.enqueue(1)
    # A handle that is found by name counts too, even after its process has dropped all others.
    found = ray.remote(NameFinder).options(**get_node_options("far")).remote()
    ray.get(found.find.remote("dropped"))
    del queue
    gc.collect()
    assert ray.get(found.dequeue_later.remote()) == 1
    ray.kill(found)
    wait_until(lambda: "dropped" not in str(ray.util.list_named_actors(all_namespaces=True)))


def test_batcher_batches_requests_of_concurrent_clients(ray):
    batcher = on_ray(Batcher, lambda x: x * 2, 4, max_wait=0.05)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(batcher.call, range(40))) == list(range(0, 80, 2))
    assert batcher.statistics().batches < 40


@pytest.mark.parametrize("node", ["near", "far"])
def test_killed_client_releases_reservations_and_waits(ray, ray_host, node):
    pids = make_hosted_queue(ray_host, 2)
    operations = "reserve", "enqueue_many", "writer", "dequeue_many"
    queues = {operation: make_hosted_queue(ray_host, 2) for operation in operations}

    @ray.remote(max_retries=0, **get_node_options(node))
    def block_forever(queues, pids):
        pids.enqueue(os.getpid())
        with queues["reserve"].reserve(), queues["writer"].writer() as writer:
            writer.enqueue_many(np.arange(9))
            threading.Thread(
                target=queues["enqueue_many"].enqueue_many, args=[np.arange(9)]
            ).start()
            queues["dequeue_many"].dequeue_many(9)

    def is_held(queue):
        return count_waiters(queue) or queue.statistics().reserved

    task = block_forever.remote(queues, pids)
    pid = pids.dequeue(60)
    wait_until(lambda: all(map(is_held, queues.values())))
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_held, queues.values())))
    for operation, queue in queues.items():
        queue.close(timeout=TIMEOUT_SECONDS)
        assert list(queue) == ([0, 1] if operation in ("enqueue_many", "writer") else [])
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(task)


def test_ctrl_c_during_send_leaves_no_waiter(ray_host):
    queue = make_hosted_queue(ray_host, 1)

    def interrupt_after_send(frame, event, _):
        if event == "call" and frame.f_code.co_name == "_complete":
            sys.setprofile(None)
            raise KeyboardInterrupt

    for _ in range(20):
        queue.size()
        sys.setprofile(interrupt_after_send)
        with pytest.raises(KeyboardInterrupt):
            queue.dequeue()
    queue.size()
    wait_until(lambda: not count_waiters(queue))


def test_lost_node_raises_error_instead_of_ending_iteration(cluster):
    cluster.add("failing")
    queue = make_int_queue_on_ray(5, "failing")
    queue.enqueue(1)
    reader = thread_caller.block(queue, "dequeue_up_to", 2)
    batch = []
    source = make_int_queue(None, 0)
    workers = RayWorkers(**get_node_options("failing"))
    with tfq.feed(output_queue := make_int_queue(1), source, abs, processes=workers):
        batch.append(output_queue.dequeue(60))
        cluster.kill("failing")
        source.enqueue(1)
        with pytest.raises(ProducerError, match="Ray worker was lost"):
            output_queue.dequeue(60)
    with pytest.raises(UnavailableError):
        reader.future.result(60)
    with pytest.raises(UnavailableError):
        list(queue.batches(2))
    with pytest.raises(UnavailableError):
        anyio.run(wrap(queue).dequeue, backend="trio")


@pytest.mark.anyio
@pytest.mark.parametrize("shards", [1, 2])
async def test_cancelled_dequeues_lose_no_element(ray_host, near_host, anyio_backend, shards):
    parts = [make_hosted_queue(host, 3) for host in (ray_host, near_host)[:shards]]
    queue, rng, received = combine_shards(parts) if shards > 1 else parts[0], random.Random(0), []
    with tfq.feed(queue, range(300)), suppress(OutOfRangeError):
        while True:
            with anyio.move_on_after(rng.random() / 300):
                received.append(await wrap(queue).dequeue())
    assert (received if shards == 1 else sorted(received)) == list(range(300))


def test_lost_shard_raises_error_and_other_shards_close(cluster):
    queue = make_int_queue_on_ray(1, shards=2)
    lost_shard, live_shard = shards_of(queue)
    pending = thread_caller.block(queue, "dequeue_many", 2)
    live_shard.enqueue(1)
    remove_from_ray(lost_shard)
    for call in pending.result, queue.close, lambda: queue.dequeue_many(2):
        with pytest.raises(UnavailableError):
            call()
    assert list(live_shard) == [1]


@pytest.mark.parametrize("tasks", [False, True], ids=["actors", "tasks"])
class TestWorkers:
    def test_results_are_ordered_and_precede_failure(self, cluster, tasks):
        queue, driver_pid = tfq.FIFOQueue(8, ["int64", "bool"], [(), ()]), os.getpid()

        def fn(number):
            return number + 0 // (500 - number), os.getpid() != driver_pid

        with tfq.feed(queue, range(1000), fn, 2, processes=RayWorkers(tasks)):
            numbers, is_remote = queue.dequeue_many(500, 60)
            with pytest.raises(ProducerError) as exception_info:
                queue.dequeue()
        assert (numbers.tolist(), is_remote.all()) == (list(range(500)), True)
        assert isinstance(exception_info.value.__cause__, ZeroDivisionError)

    def test_memmap_keeps_values_after_its_file_is_deleted(self, cluster, tasks, tmp_path):
        np.save(tmp_path / "data.npy", np.arange(4))
        mapped_array, queue = np.load(tmp_path / "data.npy", mmap_mode="r"), make_int_queue(4)
        with tfq.feed(queue, range(4), mapped_array.__getitem__, processes=RayWorkers(tasks)):
            (tmp_path / "data.npy").unlink()
            assert list(queue) == [0, 1, 2, 3]

    def test_seed_produces_same_results_as_local_processes(self, cluster, tasks):
        def draw_random_number(_):
            return np.random.rand()

        def run_two_epochs(processes):
            with tfq.Loader(
                range(20), draw_random_number, 20, workers=2, processes=processes, seed=1
            ) as loader:
                return [*loader, *loader]

        np.testing.assert_equal(run_two_epochs(RayWorkers(tasks)), run_two_epochs(True))


def test_seeded_feed_restores_state_of_shared_worker(ray):
    @ray.remote(**get_node_options("far"))
    def run_feed_between_draws():
        from tfqueues.remote._ray._worker_pool import _process_chunk

        def get_state():
            return np.random.get_state()[1].tolist(), random.getstate(), dict(os.environ)

        spec, before = make_int_queue(1)._spec, get_state()
        draw = lambda _: np.random.randint(2**62)  # noqa: E731
        tasks = [WorkerTask(draw, spec, None, False, get_key) for get_key in (max, None)]
        draws = []
        for index, task in enumerate(tasks):
            references = [ray.put(encode_payload(task.encode_task()))]
            for _ in range(2):
                result = _process_chunk(str(index), references, pickle.dumps((0, [0])))
                draws.append(decode_payload(result)[0].columns[0].item())
        return get_state() == before, draws

    is_restored, draws = ray.get(run_feed_between_draws.remote())
    assert (is_restored, draws[0] == draws[1], len(set(draws))) == (True, True, 3)


def test_unschedulable_workers_do_not_block_feed(ray):
    queue, workers = make_int_queue(8), RayWorkers(resources={"far": 0.6})
    with tfq.feed(queue, range(100), abs, 3, processes=workers):
        assert list(queue) == list(range(100))
    wait_until(lambda: ray.available_resources().get("far", 0) > 0.6)
