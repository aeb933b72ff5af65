"""Queues: garbage collection, free memory, the priority key, forks and aliasing."""

import asyncio
import dataclasses
import gc
import tracemalloc
import weakref
from typing import NamedTuple

import numpy as np
import pytest
from support.scripts import run_script

import tfqueues as tfq

MIB = 1 << 20
OBJECT_QUEUE_FACTORIES = {
    "fifo": lambda shape: tfq.FIFOQueue(2, ["int64", object], [(), shape]),
    "priority": lambda shape: tfq.PriorityQueue(2, [object], [shape]),
    "shuffle": lambda shape: tfq.RandomShuffleQueue(2, 0, ["int64", object], [(), shape]),
}


class Owner:
    def __init__(self, queue):
        self.queue = queue


def count_owners():
    """Weak references are cleared even if a cycle then survives, so count the objects."""
    gc.collect()
    return sum(type(item) is Owner for item in gc.get_objects())


@pytest.mark.parametrize("queue_type", OBJECT_QUEUE_FACTORIES)
@pytest.mark.parametrize("shape", [(), (2,)])
def test_cycle_through_a_stored_object_is_collected(queue_type, shape):
    queue = OBJECT_QUEUE_FACTORIES[queue_type](shape)
    queue.enqueue((0, np.full(shape, Owner(queue)) if shape else Owner(queue)))
    gc.collect()
    element = queue.dequeue()
    reference = weakref.ref(np.ravel(element[1])[0])
    assert reference().queue is queue
    queue.enqueue(element)
    del queue, element
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("queue_type", OBJECT_QUEUE_FACTORIES)
@pytest.mark.parametrize("holder_name", ["state", "leased_value", "lease"])
def test_collection_keeps_objects_that_a_state_or_a_lease_refers_to(queue_type, holder_name):
    queue = OBJECT_QUEUE_FACTORIES[queue_type]((2,))
    owner = Owner(queue)
    reference = weakref.ref(owner)
    queue.enqueue((0, np.full(2, owner)))
    holders = {"state": queue.state_dict()}
    holders["leased_value"], holders["lease"] = iter(queue).read_leased(None)
    if holder_name != "lease":
        holders["lease"].restore()
    holder = holders[holder_name]
    del queue, owner, holders
    gc.collect()
    assert isinstance(reference().queue, tfq.QueueBase)
    del holder
    gc.collect()
    assert reference() is None


def test_cycle_through_a_stored_failure_is_collected():
    owner = Owner(tfq.FIFOQueue(1, "int64"))
    owner.queue.fail(KeyError(owner))
    del owner
    assert count_owners() == 0


@pytest.mark.parametrize("method_name", ["dequeue", "enqueue", "enqueue_many"])
def test_cycle_through_the_waiter_of_a_closed_loop_is_collected(method_name):
    async def wait_on_queue():
        owner = Owner(tfq.FIFOQueue(1, object))
        queue = tfq.async_.wrap(owner.queue)
        if method_name == "dequeue":
            await queue.dequeue()
        await queue.enqueue(None)
        value = owner if method_name == "enqueue" else [[owner, owner]]
        await getattr(queue, method_name)(value)

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    task = loop.create_task(wait_on_queue())
    loop.run_until_complete(asyncio.wait([task], timeout=0.05))
    assert not task.done()
    loop.close()
    del loop, task
    gc.collect()  # Runs the coroutine's finalizer.
    assert count_owners() == 0


def test_free_memory_has_one_limit_and_a_busy_queue_keeps_its_blocks():
    def reserve_and_dequeue(queue):
        with queue.reserve():
            pass
        queue.dequeue()

    queues = [tfq.FIFOQueue(1, "uint8", [(16 * MIB,)]) for _ in range(25)]
    tracemalloc.start()
    try:
        for queue in queues:
            reserve_and_dequeue(queue)
        retained_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        reserve_and_dequeue(queues[-1])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < 257 * MIB
    assert peak_bytes - retained_bytes < MIB


class JobTuple(NamedTuple):
    id: int
    priority: int


@dataclasses.dataclass
class JobDataclass:
    id: int
    priority: int


@pytest.mark.parametrize("create_job", [dict, JobTuple, JobDataclass])
def test_priority_field_need_not_be_first(create_job):
    queue = tfq.PriorityQueue.like(create_job(id=0, priority=0), 4)
    queue.enqueue(create_job(id=1, priority=9))
    queue.enqueue(create_job(id=2, priority=0))
    assert queue.dequeue() == create_job(id=2, priority=0)


def test_types_shapes_and_padding_values_skip_the_name_priority():
    queue = tfq.PriorityQueue(
        4, ["int32", str], [(None,), ()], ["tokens", "priority", "id"], padding_values=[-1, None]
    )
    queue.enqueue({"tokens": [1, 2], "priority": 9, "id": "late"})
    queue.enqueue({"tokens": [3], "priority": 0, "id": "early"})
    batch = {name: values.tolist() for name, values in queue.dequeue_many(2).items()}
    assert batch == {"tokens": [[3, -1], [1, 2]], "priority": [0, 9], "id": ["early", "late"]}


@pytest.mark.parametrize("shape", [(4,), (1024,), (None,)])
def test_results_share_no_memory_with_inputs(shape):
    queue = tfq.PaddingFIFOQueue(8, "float32", [shape])
    rows = np.ones((2, shape[0] or 4), np.float32)
    queue.enqueue(rows[0])
    queue.enqueue_many(rows)
    state = queue.state_dict()
    results = [queue.dequeue(), queue.dequeue_many(2)]
    queue.load_state_dict(state)
    results += [queue.dequeue(), queue.dequeue_many(2)]
    for result in results:
        assert not np.shares_memory(result, rows)
        result[...] = 0
    queue.load_state_dict(state)
    assert queue.dequeue_many(3).all()


def test_inherited_queue_reservation_slot_and_reader_raise_after_fork():
    result = run_script(
        """
        import os
        import tfqueues as tfq

        queue = tfq.FIFOQueue(4, "int64", [()])
        queue.enqueue(1)
        reader, state = queue.batches(1), queue.state_dict()
        reservation, open_reservation = queue.reserve(), queue.reserve()
        slot = open_reservation.__enter__()
        calls = [
            (queue.enqueue, 1), (queue.enqueue_many, [[1]]), (queue.dequeue,),
            (queue.dequeue_many, 1), (queue.dequeue_up_to, 1), (queue.dequeue_batch, 1),
            (queue.batches, 1), (queue.reserve,), (queue.close,), (queue.fail, KeyError()),
            (queue.size,), (queue.is_closed,), (queue.statistics,), (queue.state_dict,),
            (queue.load_state_dict, state), (queue.__enter__,), (queue.__exit__, None, None, None),
            (len, queue), (iter, queue), (iter, reader), (next, reader), (reservation.__enter__,),
            (len, slot), (iter, slot), (slot.__getitem__, 0), (slot.__setitem__, 0, 1),
            (open_reservation.__exit__, None, None, None),
        ]
        if os.fork() == 0:
            for function, *arguments in calls:
                try:
                    function(*arguments)
                    print(function, "returned")
                except tfq.errors.FailedPreconditionError:
                    pass
            print("done", flush=True)
            os._exit(0)
        os.wait()
        """
    )
    assert result.stdout == "done\n", result.stderr
