"""Memory ownership, reuse and growth of queues."""

import gc
import tracemalloc
import weakref
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from support.queues import make_int_queue
from support.scripts import run_in_forked_process, run_script

import tfqueues as tfq
from tfqueues._kernels.storage import memory
from tfqueues._kernels.waiting import wait_queue
from tfqueues.errors import DeadlineExceededError

ROW_BYTES = 4096


def create_row_queue(capacity=64, width=ROW_BYTES):
    return tfq.PaddingFIFOQueue(capacity, "uint8", [(width,)])


def round_trip_batch(queue, value, count=8, width=ROW_BYTES):
    buffer = np.empty(width, np.uint8)
    for _ in range(count):
        buffer[:] = value
        queue.enqueue(buffer)
        buffer[:] = 255
    return queue.dequeue_many(count)


@contextmanager
def trace_memory():
    gc.collect()
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def export_to_torch(batch):
    return pytest.importorskip("torch").from_dlpack(batch)


def export_to_jax(batch):
    return pytest.importorskip("jax.numpy").from_dlpack(batch)


@pytest.mark.parametrize("width", [16, ROW_BYTES, None])
@pytest.mark.parametrize(
    "make_view", [lambda batch: batch[1:, ::2], memoryview, export_to_torch, export_to_jax]
)
def test_retained_view_never_changes(make_view, width):
    queue = create_row_queue(width=width)
    retained = [make_view(round_trip_batch(queue, value, width=width or 9)) for value in range(40)]
    del queue
    gc.collect()
    assert [np.unique(np.asarray(view)).tolist() for view in retained] == [[n] for n in range(40)]


def test_writing_to_result_does_not_modify_stored_elements():
    queue = create_row_queue()
    queue.batches(4)
    queue.enqueue_many(np.ones((4, ROW_BYTES), np.uint8))
    queue.dequeue_many(3)[...] = 0
    assert queue.dequeue().all()


@run_in_forked_process
def test_slab_batch_is_returned_without_allocation():
    queue = create_row_queue()
    batches = queue.batches(32)
    queue.enqueue_many(np.ones((32, ROW_BYTES), np.uint8))
    with trace_memory() as get_allocated_bytes:
        batch = next(batches)
        assert get_allocated_bytes() < ROW_BYTES
    assert batch.ctypes.data % 64 == 0


@run_in_forked_process
def test_small_result_does_not_keep_large_slab_alive():
    with trace_memory() as get_allocated_bytes:
        queue = create_row_queue(1000)
        queue.batches(1000)
        queue.enqueue(np.ones(ROW_BYTES, np.uint8))
        retained = queue.dequeue()
        queue.close()
        assert get_allocated_bytes() < 50 * retained.nbytes


def test_memory_usage_is_independent_of_capacity():
    with trace_memory() as get_allocated_bytes:
        queue = create_row_queue(10**15)
        round_trip_batch(queue, 1)
        assert get_allocated_bytes() < 100 * ROW_BYTES


def test_memory_is_freed_after_burst_is_drained():
    with trace_memory() as get_allocated_bytes:
        queue = make_int_queue(None, *range(300_000))
        while len(queue):
            queue.dequeue_many(1000)
        assert get_allocated_bytes() < 1 << 20


@pytest.mark.parametrize("removal", ["dequeue", "drop", "timeout"])
def test_objects_are_released(removal):
    queue, item = tfq.FIFOQueue(1, object), {1}
    reference = weakref.ref(item)
    if removal == "timeout":
        queue.enqueue(0)
    with suppress(DeadlineExceededError):
        queue.enqueue(item, timeout=0)
    if removal == "dequeue":
        queue.dequeue_many(1)
    elif removal == "drop":
        del queue
    del item
    assert reference() is None


def test_finalizer_may_use_queue():
    queue = tfq.FIFOQueue(4, object)

    class EnqueueOnDelete:
        def __del__(self):
            queue.enqueue("echo")

    queue.enqueue(EnqueueOnDelete())
    queue.dequeue()
    assert queue.dequeue(timeout=0) == "echo"


def test_objects_allocated_under_lock_cannot_trigger_collection():
    has_gc = 1 << 14
    assert not (memory.MemoryBlock.__flags__ | wait_queue.WaiterGroup.__flags__) & has_gc


GROWTH_SCRIPT = """
    import asyncio, contextlib, resource
    import numpy as np, tfqueues as tfq

    queue = tfq.FIFOQueue(1024, ["float32", "int64", "string"], [(32,), (), ()])
    element = np.zeros(32, np.float32), 1, b"label"

    def transfer_elements(count):
        with tfq.feed(queue, (element for _ in range(count)), close=False):
            for _ in range(count // 100):
                queue.dequeue_many(100)

    def block_threads(count):
        for index in range(count):
            with contextlib.suppress(TimeoutError):
                queue.dequeue_many(2, timeout=1e-5 * (index % 2))

    async def dequeue_with_timeouts():
        for _ in range(100):
            with contextlib.suppress(TimeoutError):
                await tfq.async_.wrap(queue).dequeue(timeout=0.001)

    def block_tasks(count):
        async def main():
            await asyncio.gather(*(dequeue_with_timeouts() for _ in range(100)))
        for _ in range(count // 10_000):
            asyncio.run(main())

    {workload}({count} // 10)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    {workload}({count})
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / before)
"""


@pytest.mark.parametrize(
    ("workload", "count"),
    [("transfer_elements", 10**7), ("block_threads", 10**5), ("block_tasks", 10**5)],
)
def test_peak_memory_does_not_grow(workload, count):
    # A child process inherits its parent's peak RSS, so a small process must be the parent.
    script = GROWTH_SCRIPT.format(workload=workload, count=count)
    result = run_script(
        f"""
        import subprocess, sys, textwrap
        subprocess.run([sys.executable, "-c", textwrap.dedent({script!r})])
        """
    )
    assert float(result.stdout or "inf") < 1.05, result.stderr
