"""Memory is reused only after the asynchronous copies and steps that read it have finished."""

import itertools
import mmap
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.waiting import wait_until

import tfqueues as tfq
from tfqueues._specs.tensors import make_aligned_copy
from tfqueues.sessions._engines._base import DeviceCopier, Engine
from tfqueues.sessions._placement import Placement
from tfqueues.sessions._transfer.cuda import PINNED_MEMORY, PinnedMemoryRegistry
from tfqueues.sessions._transfer.host_arrays import find_memory_block

ROW_SIZE = 1 << 16
BATCH_COUNT = 24


def make_numbered_queue():
    queue = tfq.FIFOQueue(8, "float32", [(ROW_SIZE,)])
    return queue, tfq.feed(
        queue, range(4 * BATCH_COUNT), lambda index: np.full(ROW_SIZE, index // 4, "float32")
    )


def submit_delayed(executor, fn):
    return executor.submit(lambda: time.sleep(0.003) or fn())


class SimulatedGpuCopier(DeviceCopier):
    """Like a GPU, works asynchronously by address, and reuses memory with no recorded use."""

    def __init__(self, device):
        super().__init__(device)
        self.copy_executor, self.step_executor = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.free_blocks, self.pending_frees = [], []
        self.used_block_ids, self.using_threads = set(), set()

    def put_array(self, array):
        while self.pending_frees:
            self.step_executor.submit(self.free_blocks.append, self.pending_frees.pop())
        memory = self.free_blocks.pop() if self.free_blocks else np.empty_like(array)
        source = weakref.proxy(find_memory_block(array).get_pages()[0])
        start = array.ctypes.data - source.ctypes.data
        shape, dtype, size = array.shape, array.dtype, array.nbytes
        # This view does not keep the memory block alive.
        slab = source[start : start + size].view(dtype).reshape(shape)
        submit_delayed(self.copy_executor, lambda: np.copyto(memory, slab))
        tensor = memory.view()
        weakref.finalize(tensor, self.free_block, memory).atexit = False
        return tensor

    def free_block(self, memory):
        if id(memory) in self.used_block_ids:
            self.used_block_ids.remove(id(memory))
            # A finalizer may run inside `submit`, which is not reentrant.
            self.pending_frees.append(memory)
        else:
            self.free_blocks.append(memory)

    def make_fence(self, tensors):
        return self.copy_executor.submit(int).result

    def record_use(self, tensor):
        self.used_block_ids.add(id(tensor.base))
        self.using_threads.add(threading.current_thread())

    def run_step(self, tensor):
        memory = tensor.base
        return submit_delayed(
            self.step_executor, lambda: time.sleep(0.005) or np.unique(memory).tolist()
        )


def make_placement(copier):
    class SimulatedEngine(Engine):
        def make_copier(self, device):
            return copier

    return Placement(SimulatedEngine(), [copier.device], False)


def stream_through_copier(copier):
    queue, feed = make_numbered_queue()
    with feed, copier.copy_executor, copier.step_executor:
        futures = list(make_placement(copier).stream(queue.batches(4), 2, copier.run_step))
        return [future.result() for future in futures]


@pytest.mark.parametrize("workers", [0, 1])
def test_loader_copies_the_next_batch_ahead_without_moving_its_state(workers):
    def fill_row(index):
        return np.full(1 << 15, index // 4, np.float32)

    copier = SimulatedGpuCopier(tfq.Device("simulated"))
    loader = tfq.Loader(range(24), fill_row, 4, workers=workers, processes=False)
    loader._placement = make_placement(copier)
    with loader, copier.copy_executor, copier.step_executor:
        futures = list(map(copier.run_step, itertools.islice(loader, 3)))
        loader.load_state_dict(loader.state_dict())
        futures += map(copier.run_step, loader)
        assert [future.result() for future in futures] == [[index] for index in range(6)]


def test_delayed_copies_and_steps_read_the_enqueued_values():
    copier = SimulatedGpuCopier(tfq.Device("simulated"))
    assert stream_through_copier(copier) == [[index] for index in range(BATCH_COUNT)]
    assert copier.using_threads == {threading.current_thread()}


def test_closed_stream_keeps_slabs_until_their_copies_finish():
    copier, copied_tensors = SimulatedGpuCopier(tfq.Device("simulated")), []
    queue, feed = make_numbered_queue()
    make_fence = copier.make_fence
    copier.make_fence = lambda tensors: copied_tensors.extend(tensors) or make_fence(tensors)
    with feed, copier.copy_executor:
        with make_placement(copier).stream(queue.batches(4), 2) as stream:
            next(stream)
        for _ in queue:
            pass
    assert [np.unique(tensor).tolist() for tensor in copied_tensors] == [
        [index] for index in range(len(copied_tensors))
    ]


@pytest.mark.parametrize("method_name", ["make_fence", "record_use"])
def test_simulated_gpu_detects_missing_synchronization(method_name):
    copier = SimulatedGpuCopier(tfq.Device("simulated"))
    setattr(copier, method_name, lambda tensors: int)
    assert stream_through_copier(copier) != [[index] for index in range(BATCH_COUNT)]


@pytest.mark.parametrize("source", ["queue", "reused buffer"])
def test_jax_batch_stays_valid_during_asynchronous_dispatch(source):
    jax = pytest.importorskip("jax")

    @jax.jit
    def slow_step(x):
        delay = jax.lax.fori_loop(0, 10, lambda _, y: jax.numpy.sin(y), x)
        return (x + (delay > 2)).max()

    def reuse_buffer(batches):
        buffer = make_aligned_copy(np.empty((4, ROW_SIZE), "float32"))
        for batch in batches:
            buffer[:] = batch
            yield buffer

    queue, feed = make_numbered_queue()
    batches = queue.batches(4) if source == "queue" else reuse_buffer(queue.batches(4))
    with feed, tfq.Session(slow_step, "cpu", prefetch=0, keep_on_device=True) as session:
        results = [(result, result.is_ready()) for result in session.stream(batches)]
    assert not all(was_ready for _, was_ready in results)
    assert [float(result) for result, _ in results] == list(range(BATCH_COUNT))


class FakeCudaContext:
    """Records pinned ranges, and checks the driver's alignment and overlap rules."""

    def __init__(self, can_register=True):
        self.can_register, self.ranges, self.register_count = can_register, {}, 0

    def register_memory(self, address, size):
        assert address % mmap.PAGESIZE == size % mmap.PAGESIZE == 0
        assert all(
            address + size <= start or start + length <= address
            for start, length in self.ranges.items()
        )
        self.register_count += 1
        if self.can_register:
            self.ranges[address] = size
        return self.can_register

    def unregister_memory(self, address):
        del self.ranges[address]

    def is_pinned(self, array):
        start = array.ctypes.data
        return any(
            address <= start and start + array.nbytes <= address + size
            for address, size in self.ranges.items()
        )


def make_batch(queue, row_count=4):
    queue.enqueue_many(np.zeros((row_count, *queue.shapes[0]), "uint8"))
    return queue.dequeue_many(row_count)


def make_odd_sized_queue():
    return tfq.FIFOQueue(64, "uint8", [(100_001,)])


@pytest.mark.parametrize("can_register", [True, False])
def test_slab_is_pinned_once_and_unpinned_when_freed(can_register):
    queue = make_odd_sized_queue()
    registry, context = PinnedMemoryRegistry(1 << 30), FakeCudaContext(can_register)
    for _ in range(30):
        batch = make_batch(queue)
        registry.pin_array(batch[1:], context)
        assert context.is_pinned(batch) == can_register
    assert context.register_count <= 4
    queue.close()
    assert context.is_pinned(batch) == can_register
    del batch
    assert (context.ranges, registry.pinned_bytes) == ({}, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_unpins_slabs_until_their_next_use():
    batch, context = make_batch(make_odd_sized_queue()), FakeCudaContext()
    pinned_counts = []
    context.synchronize = lambda: pinned_counts.append(len(context.ranges))
    assert PINNED_MEMORY.start_copy(context.is_pinned, batch, context)
    if not (child_pid := os.fork()):
        os._exit(len(context.ranges))
    assert (os.waitpid(child_pid, 0)[1], context.ranges, PINNED_MEMORY.pinned_bytes) == (0, {}, 0)
    assert pinned_counts == [1]
    PINNED_MEMORY.pin_array(batch, context)
    assert context.is_pinned(batch)


def test_non_slab_memory_and_slabs_over_the_limit_stay_pageable():
    queue = make_odd_sized_queue()
    registry, context = PinnedMemoryRegistry(1 << 20), FakeCudaContext()
    make_batch(queue)
    arrays = [np.zeros(1 << 19, "uint8"), *(make_batch(queue) for _ in range(4))]
    for array in arrays:
        registry.pin_array(array, context)
    assert list(map(context.is_pinned, arrays)) == [False, True, True, False, False]


def test_evicted_buffer_is_freed_after_the_evicting_call():
    queue = tfq.PaddingFIFOQueue(1, "uint8", [(None,)])
    queue.enqueue(np.zeros(1 << 18, "uint8"))
    buffer = weakref.ref(find_memory_block(queue.dequeue_many(1)).get_pages()[0])
    queue.enqueue(np.zeros(1 << 20, "uint8"))
    larger_batch = queue.dequeue_many(1)
    assert buffer() is not None
    del larger_batch
    wait_until(lambda: buffer() is None)
