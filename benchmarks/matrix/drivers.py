"""Runs each matrix workload through each interface.

An implementation is a function from an amount of work to the elapsed seconds. Each driver returns
two implementations: tfqueues and the baseline.
"""

import itertools
import multiprocessing
import queue
import threading
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from multiprocessing.managers import BaseManager

import anyio
import anyio.lowlevel
import culsans

import tfqueues as tfq
from benchmarks.matrix.resource_workloads import BaselineResource

FORK = multiprocessing.get_context("fork")
# Elements in one unit of work. Every cycle of batch sizes, and every thread count, divides it.
ELEMENTS_PER_UNIT = 384


def call_repeatedly(put, count):
    for _ in itertools.repeat(None, count):
        put()


def list_batch_sizes(workload, count):
    return workload.sizes * (count // workload.consumers // sum(workload.sizes))


@contextmanager
def run_busy_thread(is_enabled):
    def compute():
        while running:
            sum(range(100))

    running, thread = is_enabled, threading.Thread(target=compute)
    thread.start()
    yield
    running = False
    thread.join()


def time_local_queue(workload, put, consume, count):
    calls_per_producer = count // workload.producers // (workload.rows or 1)
    threads = [
        threading.Thread(target=call_repeatedly, args=(put, calls_per_producer))
        for _ in range(workload.producers)
    ]
    with run_busy_thread(workload.has_busy_thread):
        start = time.perf_counter()
        for thread in threads:
            thread.start()
        consume(list_batch_sizes(workload, count))
        for thread in threads:
            thread.join()
        return time.perf_counter() - start


def run_on_threads(count, function, sizes):
    others = [threading.Thread(target=function, args=(sizes,)) for _ in range(count - 1)]
    for thread in others:
        thread.start()
    function(sizes)
    for thread in others:
        thread.join()


def run_on_tasks(backend, count, function, sizes):
    async def main():
        async with anyio.create_task_group() as tasks:
            for _ in range(count):
                tasks.start_soon(function, sizes)

    anyio.run(main, backend=backend)


def make_local_queue_implementations(backend, workload, x):
    consumers = partial(
        partial(run_on_tasks, backend) if backend else run_on_threads, workload.consumers
    )

    def time_tfqueues(units):
        channel = workload.make(x, workload.get_capacity(x))
        take = getattr(tfq.async_.wrap(channel) if backend else channel, workload.take)
        arguments = (lambda sizes: [()] * len(sizes)) if workload.take == "dequeue" else zip

        def consume_blocking(sizes):
            for size in arguments(sizes):
                take(*size)

        async def run_async(sizes):
            for size in arguments(sizes):
                await take(*size)

        consume = partial(consumers, run_async if backend else consume_blocking)
        return time_local_queue(
            workload, workload.make_tfqueues_put(channel, x), consume, units * ELEMENTS_PER_UNIT
        )

    def time_baseline(units):
        async_classes = {queue.PriorityQueue: culsans.PriorityQueue}
        queue_class = (
            async_classes.get(workload.backend, culsans.Queue) if backend else workload.backend
        )
        channel, collate = queue_class(workload.get_capacity(x)), workload.collate
        put, get = (
            (channel.sync_q.put, channel.async_q.get) if backend else (channel.put, channel.get)
        )

        def consume_blocking(sizes):
            for size in sizes:
                collate([get() for _ in range(size)])

        async def run_async(sizes):
            for size in sizes:
                collate([await get() for _ in range(size)])

        consume = partial(consumers, run_async if backend else consume_blocking)
        return time_local_queue(
            workload, workload.make_baseline_put(put, x), consume, units * ELEMENTS_PER_UNIT
        )

    return time_tfqueues, time_baseline


def run_tfqueues_producer(workload, x, handle, count):
    with nullcontext(handle) if workload.reserves else handle.writer() as target:
        call_repeatedly(workload.make_tfqueues_put(target, x), count // (workload.rows or 1))


def make_batch_reader(workload, channel):
    return (lambda _: channel.dequeue()) if workload.take == "dequeue" else channel.dequeue_many


def time_remote_queue(start_producers, take, workload, count):
    finish = start_producers(workload.producers, count // workload.producers)
    first, *sizes = workload.sizes * (count // sum(workload.sizes))
    take(first)  # Excludes the producers' startup from the timing.
    remaining_sizes = iter(sizes)

    def consume(batch_sizes):
        for size in batch_sizes:
            take(size)

    with run_busy_thread(workload.has_busy_thread):
        start = time.perf_counter()
        run_on_threads(workload.consumers, consume, remaining_sizes)
        seconds = time.perf_counter() - start
    finish()
    return seconds


def start_forks(target, processes=1, *args):
    """Start `processes` forks simultaneously, and return a function that joins them."""
    start_event = FORK.Event()
    started = [
        FORK.Process(target=lambda: (start_event.wait(), target(*args))) for _ in range(processes)
    ]
    for process in started:
        process.start()
    start_event.set()
    return lambda: [process.join() for process in started]


def make_elementwise_reader(workload, get):
    """Return a batch reader that makes one call per element, as each reservation does."""
    return lambda size: workload.collate([get() for _ in range(size)])


def run_baseline_producer(workload, x, put, count):
    call_repeatedly(workload.make_baseline_put(put, x), count // (workload.rows or 1))


def make_process_queue_implementations(workload, x):
    import faster_fifo

    def time_tfqueues(units):
        channel = workload.make(x, workload.get_capacity(x))
        start = partial(
            start_forks, partial(run_tfqueues_producer, workload, x, tfq.share(channel))
        )
        return time_remote_queue(
            start, make_batch_reader(workload, channel), workload, units * ELEMENTS_PER_UNIT
        )

    def time_manager_queue(units):
        with FORK.Manager() as manager:
            channel = manager.Queue(workload.get_capacity(x))
            start = partial(start_forks, partial(run_baseline_producer, workload, x, channel.put))
            return time_remote_queue(
                start,
                make_elementwise_reader(workload, channel.get),
                workload,
                units * ELEMENTS_PER_UNIT,
            )

    def time_baseline(units):
        channel, ordering_queue = (
            faster_fifo.Queue(workload.get_capacity(x) * (x.nbytes + 2048)),
            workload.backend(),
        )
        reader_lock = threading.Lock()  # A concurrent reader can miss its wake-up.

        def take(size):
            taken = []
            with reader_lock:
                while len(taken) < size:
                    taken += channel.get_many(timeout=60, max_messages_to_get=size - len(taken))
            if workload.backend is not queue.Queue:
                for element in taken:
                    ordering_queue._put(element)
                taken = [ordering_queue._get() for _ in taken]
            workload.collate(taken)

        start = partial(
            start_forks,
            partial(run_baseline_producer, workload, x, partial(channel.put, timeout=60)),
        )
        return time_remote_queue(start, take, workload, units * ELEMENTS_PER_UNIT)

    return time_tfqueues, time_manager_queue if workload.reserves else time_baseline


def stack_and_put(workload, x, channel, count):
    rows = []
    put = workload.make_baseline_put(rows.append, x)
    for size in workload.sizes * (count // sum(workload.sizes)):
        call_repeatedly(put, size // (workload.rows or 1))
        channel.put(workload.collate(rows))
        rows.clear()


class RayDriver:
    """Drivers whose resource actors run on `node`, and whose callers run on the node "near".

    All cells share the actors, because starting an actor takes a second.
    """

    def __init__(self, ray, node):
        from ray.util.queue import Queue
        from support.ray_cluster import get_node_options

        class Producer:
            def run(self, produce, threads, count):
                run_on_threads(threads, produce, count)

        class Host:
            def reset_resource(self):
                self.resource = BaselineResource()

            # An actor whose calls can block must be async.
            async def call(self, method, args):
                return getattr(self.resource, method)(*args)

        self.ray = ray
        self.endpoint = tfq.remote.on_ray(tfq.Latest, ray_options=get_node_options(node))._endpoint
        self.host = ray.remote(Host).options(**get_node_options(node)).remote()
        self.producer = ray.remote(Producer).options(**get_node_options("near")).remote()
        self.queue = Queue(4, get_node_options(node))

    def create_hosted_resource(self, make, *args):
        from support.ray_cluster import HostedResourceFactory

        return HostedResourceFactory(make, self.endpoint)(*args)

    def start_producers(self, *arguments):
        return partial(self.ray.get, self.producer.run.remote(*arguments))

    def make_queue_implementations(self, workload, x):
        # An RPC for each element would make even one unit last seconds.
        unit = (
            2 * workload.sizes[0]
            if workload.reserves
            else 24
            if workload.take == "dequeue"
            else ELEMENTS_PER_UNIT
        )

        def time_tfqueues(units):
            channel = self.create_hosted_resource(workload.make, x, workload.get_capacity(x))
            start = partial(
                self.start_producers, partial(run_tfqueues_producer, workload, x, channel)
            )
            with channel:
                return time_remote_queue(
                    start, make_batch_reader(workload, channel), workload, units * unit
                )

        def time_baseline(units):
            channel = self.queue
            produce, take = partial(stack_and_put, workload, x, channel), lambda _: channel.get()
            if workload.reserves:
                produce, take = (
                    partial(run_baseline_producer, workload, x, channel.put),
                    make_elementwise_reader(workload, channel.get),
                )
            return time_remote_queue(
                partial(self.start_producers, produce), take, workload, units * unit
            )

        return time_tfqueues, time_baseline

    def make_resource_implementations(self, workload, x):
        def time_tfqueues(iteration_count):
            with self.create_hosted_resource(workload.make, x) as handle:
                return time_calls(
                    partial(getattr, handle), workload.tfqueues_script, x, iteration_count
                )

        def time_baseline(iteration_count):
            def get_method(method):
                return lambda *args: self.ray.get(self.host.call.remote(method, args))

            self.ray.get(self.host.reset_resource.remote())
            return time_calls(
                get_method, workload.baseline_script or workload.tfqueues_script, x, iteration_count
            )

        return time_tfqueues, time_baseline


def time_calls(get_method, script, x, iteration_count, backend=None):
    methods = {method: get_method(method) for method, _ in script(x, 0)}
    planned = [
        (methods[method], args) for n in range(iteration_count) for method, args in script(x, n)
    ]

    async def run_async():
        start = time.perf_counter()
        for method, args in planned:
            await method(*args)
        return time.perf_counter() - start

    if backend:
        return anyio.run(run_async, backend=backend)
    start = time.perf_counter()
    for method, args in planned:
        method(*args)
    return time.perf_counter() - start


def as_coroutine(function):
    """Wrap `function` without an async lock, because no call in these workloads blocks."""

    async def call(*args):
        await anyio.lowlevel.checkpoint_if_cancelled()
        return function(*args)

    return call


def make_local_resource_implementations(backend, workload, x):
    def time_tfqueues(iteration_count):
        resource = workload.make(x)
        get_method = partial(getattr, tfq.async_.wrap(resource) if backend else resource)
        return time_calls(get_method, workload.tfqueues_script, x, iteration_count, backend)

    def time_baseline(iteration_count):
        resource, adapt = BaselineResource(), as_coroutine if backend else lambda method: method
        script = workload.baseline_script or workload.tfqueues_script
        return time_calls(
            lambda name: adapt(getattr(resource, name)), script, x, iteration_count, backend
        )

    return time_tfqueues, time_baseline


class Manager(BaseManager):
    pass


Manager.register("BaselineResource", BaselineResource)


def make_process_resource_implementations(workload, x):
    def time_in_child(resource, script, iteration_count):
        def run():
            get_method = partial(getattr, resource)
            time_calls(get_method, lambda x, n: script(x, iteration_count + n), x, 2)  # Connects.
            seconds.value = time_calls(get_method, script, x, iteration_count)

        seconds = FORK.RawValue("d")
        start_forks(run)()
        assert seconds.value
        return seconds.value

    def time_baseline(iteration_count):
        with Manager(ctx=FORK) as manager:
            return time_in_child(
                manager.BaselineResource(),
                workload.baseline_script or workload.tfqueues_script,
                iteration_count,
            )

    return lambda iteration_count: time_in_child(
        tfq.share(workload.make(x)), workload.tfqueues_script, iteration_count
    ), time_baseline
