"""Returning dequeued elements to their queue, by lease and by value."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.waiting import wait_until

import tfqueues as tfq
from tfqueues.errors import ProducerError
from tfqueues.resources.queues._kernels import lease as lease_kernel
from tfqueues.resources.queues._kernels.packing import load_lease, save_lease

ELEMENT_COUNT = 8
QUEUE_FACTORIES = {
    "fifo": lambda: tfq.FIFOQueue(8, ["int64", "int64"], [(), (600,)]),
    "padding": lambda: tfq.PaddingFIFOQueue(8, ["int64", "int64"], [(), (None,)]),
    "priority": lambda: tfq.PriorityQueue(8, ["int64"], [(None,)]),
    "shuffle": lambda: tfq.RandomShuffleQueue(8, 0, ["int64", "int64"], [(), (None,)], seed=1),
}


def create_full_queue(queue_type):
    queue = QUEUE_FACTORIES[queue_type]()
    queue.batches(4)  # Large rows are then stored in slabs that a batch of 4 shares.
    for index in range(ELEMENT_COUNT):
        queue.enqueue((index % 2, np.full(600 if queue_type == "fifo" else index + 1, index)))
    return queue


def drain_queue(queue):
    queue.close()
    return [(int(key), values.tolist()) for key, values in queue]


@pytest.mark.parametrize("queue_type", QUEUE_FACTORIES)
def test_restored_leases_undo_dequeues_whose_results_were_overwritten(queue_type):
    queue = create_full_queue(queue_type)
    statistics = queue.statistics()
    batch, batch_lease = queue.batches(4).read_leased(None, copy=True)
    element, element_lease = iter(queue).read_leased(None, copy=True)
    batch[1][...] = element[1][...] = -1
    assert len(queue) == 3
    for lease in (element_lease, batch_lease, batch_lease):
        lease.restore()
    for name in ("size", "nbytes", "enqueued", "dequeued", "dequeued_bytes"):
        assert getattr(queue.statistics(), name) == getattr(statistics, name)
    assert drain_queue(queue) == drain_queue(create_full_queue(queue_type))


@pytest.mark.parametrize("queue_type", ["fifo", "padding", "priority"])
def test_leases_restore_the_original_order_in_any_sequence(queue_type):
    queue = create_full_queue(queue_type)
    leases = [queue.batches(2).read_leased(None)[1] for _ in range(3)]
    for index in (0, 2, 1):
        leases[index].restore()
    assert drain_queue(queue) == drain_queue(create_full_queue(queue_type))


@pytest.mark.parametrize("queue_type", QUEUE_FACTORIES)
def test_requeue_returns_elements_to_the_head(queue_type):
    queue = create_full_queue(queue_type)
    elements = [queue.dequeue() for _ in range(3)]
    queue._requeue(elements[1:])
    queue._requeue(elements[:1])
    assert queue.statistics().dequeued == 0
    assert drain_queue(queue) == drain_queue(create_full_queue(queue_type))


def test_requeue_exceeds_the_limits_of_a_failed_queue():
    queue = tfq.FIFOQueue(2, "int64", [()], memory_limit=16)
    queue.enqueue_many(np.arange(2))
    batch = queue.dequeue_many(2)
    queue.enqueue_many(np.arange(2, 4))
    queue.fail(KeyError())
    queue._requeue(batch)
    assert queue.dequeue_many(4).tolist() == [0, 1, 2, 3]
    with pytest.raises(ProducerError):
        queue.dequeue()


def test_requeue_of_a_list_object_wakes_a_consumer():
    queue = tfq.FIFOQueue(1, object, [()])
    queue.enqueue([[1, 2]])
    element = queue.dequeue()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(queue.dequeue, timeout=10)
        wait_until(lambda: queue.statistics().consumers_waiting == 1)
        queue._requeue([element])
        assert future.result() is element


@pytest.mark.parametrize("queue_type", ["fifo", "padding", "priority"])
def test_saved_lease_is_restored_ahead_of_a_loaded_state(queue_type):
    queue, resumed_queue = create_full_queue(queue_type), QUEUE_FACTORIES[queue_type]()
    queue.dequeue()
    batch, lease = queue.batches(2).read_leased(None)
    saved_lease = save_lease(lease)
    batch[1][...] = -1
    resumed_queue.load_state_dict(queue.state_dict())
    load_lease(resumed_queue._store, saved_lease).restore()
    assert resumed_queue.statistics().dequeued == 0
    assert drain_queue(resumed_queue) == drain_queue(create_full_queue(queue_type))[1:]


def test_state_of_a_requeued_element_is_independent_of_its_consumer():
    queue = QUEUE_FACTORIES["fifo"]()
    queue._requeue([(0, np.ones(600, np.int64))])
    state = queue.state_dict()
    queue.dequeue()[1][...] = -1
    queue.load_state_dict(state)
    assert drain_queue(queue) == [(0, [1] * 600)]


@pytest.mark.parametrize("has_disk", [True, False])
@pytest.mark.parametrize("shape", [(1 << 15,), (None,)], ids=["slab", "separate"])
def test_leases_beyond_the_memory_limit_are_restored_from_disk(
    monkeypatch, tmp_path, shape, has_disk
):
    monkeypatch.setattr(lease_kernel, "MAX_LEASED_BYTES", 1 << 20)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path if has_disk else tmp_path / "missing"))
    queue = tfq.PaddingFIFOQueue(None, ["int64", str], [shape, ()])

    def generate_leases():
        for index in range(100):
            queue.enqueue((np.full(1 << 15, index), str(index)))
            (array, _), lease = iter(queue).read_leased(None, copy=True)
            array[...] = -1
            yield lease

    tracemalloc.start()
    try:
        leases = [lease for index, lease in enumerate(generate_leases()) if index % 2]
        assert (tracemalloc.get_traced_memory()[1] < 4 << 20) == has_disk
    finally:
        tracemalloc.stop()
    leases.append(load_lease(queue._store, save_lease(leases.pop())))
    for lease in leases:
        lease.restore()
    queue.close()
    elements = sorted((array.min(), array.max(), label) for array, label in queue)
    assert elements == [(index, index, str(index)) for index in range(1, 100, 2)]
