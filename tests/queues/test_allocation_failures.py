"""A queue call that raises MemoryError changes nothing, whichever allocation fails."""

import numpy as np
import pytest
from support.allocation_faults import check_allocation_failures

import tfqueues as tfq
from tfqueues.resources.queues._kernels.packing import Packer, enqueue_packed

# One component for each storage type: inline, slab row, reference and boxed array.
DTYPES = ["int64", "float32", "string", "int32"]
SHAPES = [(), (32, 16), (), (None,)]
FIXED_SHAPES = [*SHAPES[:3], (2,)]
QUEUE_FACTORIES = {
    "fifo": lambda: tfq.FIFOQueue(16, DTYPES, FIXED_SHAPES),
    "drop_oldest": lambda: tfq.FIFOQueue(4, DTYPES, FIXED_SHAPES, overflow="drop_oldest"),
    "padding": lambda: tfq.PaddingFIFOQueue(16, DTYPES, SHAPES),
    "priority": lambda: tfq.PriorityQueue(16, DTYPES[1:], SHAPES[1:]),
    "shuffle": lambda: tfq.RandomShuffleQueue(16, 0, DTYPES, SHAPES, seed=1),
}


def create_rows(count):
    """Return `count` rows whose slab component is not contiguous."""
    images = np.arange(count * 512, dtype=np.float32).reshape(count, 16, 32).transpose(0, 2, 1)
    names = np.array([b"row %d" % index for index in range(count)], object)
    return np.arange(count) % 3, images, names, np.ones((count, 2), np.int32)


def create_queue(queue_type, row_count=4):
    queue = QUEUE_FACTORIES[queue_type]()
    queue.enqueue_many(create_rows(row_count))
    return queue


def get_state(queue):
    statistics = queue.statistics()
    counts = {name: value for name, value in vars(statistics).items() if isinstance(value, int)}
    return queue.state_dict(), counts, queue.is_closed()


def write_reservation(queue):
    with queue.reserve(shapes=FIXED_SHAPES) as slot:
        slot[0] = 7


ROWS = create_rows(3)
ELEMENT = tuple(component[1] for component in ROWS)
CALLS = {
    "enqueue": lambda queue: queue.enqueue(ELEMENT),
    "enqueue_many": lambda queue: queue.enqueue_many(ROWS),
    "dequeue": lambda queue: queue.dequeue(),
    "dequeue_many": lambda queue: queue.dequeue_many(3, return_lengths=True),
    "dequeue_up_to": lambda queue: queue.dequeue_up_to(4),
    "dequeue_batch": lambda queue: queue.dequeue_batch(8),
    "batches": lambda queue: next(queue.batches(2)),
    "read_leased": lambda queue: queue.batches(1).read_leased(None, True)[0],
    "requeue": lambda queue: queue._requeue([ELEMENT]),
    "close": lambda queue: queue.close(),
    "cancel": lambda queue: queue.close(True),
    "fail": lambda queue: queue.fail(KeyError()),
    "state_dict": lambda queue: queue.state_dict(),
}


# The other calls run the same code for every queue type.
ORDER_DEPENDENT_CALLS = ("enqueue", "enqueue_many", "dequeue", "dequeue_many", "state_dict")


@pytest.mark.parametrize(
    ("call_name", "queue_type"),
    [
        (call_name, queue_type)
        for call_name in CALLS
        for queue_type in QUEUE_FACTORIES
        if queue_type == "fifo" or call_name in ORDER_DEPENDENT_CALLS
    ],
)
def test_call_is_atomic(call_name, queue_type):
    check_allocation_failures(lambda: create_queue(queue_type), CALLS[call_name], get_state)


@pytest.mark.parametrize("queue_type", ["fifo", "padding", "priority", "shuffle"])
def test_reserve_is_atomic(queue_type):
    assert check_allocation_failures(lambda: create_queue(queue_type), write_reservation, get_state)


def test_failed_reserve_drops_no_element():
    def enter_reservation(resources):
        resources[1] = resources[0].reserve()
        resources[1].__enter__()

    assert check_allocation_failures(
        lambda: [create_queue("drop_oldest"), None],
        enter_reservation,
        lambda resources: get_state(resources[0]),
    )


@pytest.mark.parametrize("queue_type", ["fifo", "priority", "shuffle"])
def test_load_state_dict_is_atomic(queue_type):
    state = create_queue(queue_type, row_count=2).state_dict()
    assert check_allocation_failures(
        lambda: create_queue(queue_type), lambda queue: queue.load_state_dict(state), get_state
    )


@pytest.mark.parametrize("queue_type", ["drop_oldest", "padding"])
def test_enqueue_packed_is_atomic(queue_type):
    packer = Packer(QUEUE_FACTORIES[queue_type]()._spec, None)
    packer.add_many(ROWS)
    packed = packer.get_elements(3)
    assert check_allocation_failures(
        lambda: create_queue(queue_type),
        lambda queue: enqueue_packed(queue._store, packed, None),
        get_state,
    )


def test_packing_is_atomic():
    spec = QUEUE_FACTORIES["padding"]()._spec

    def create_packer():
        packer = Packer(spec, None)
        packer.add(ELEMENT)
        return packer

    assert check_allocation_failures(
        create_packer,
        lambda packer: packer.add_many(ROWS),
        lambda packer: (packer.nbytes, packer.get_elements(packer.count).columns),
    )


def test_timed_out_wait_leaves_no_waiter():
    def dequeue_with_timeout(queue):
        try:
            queue.dequeue_many(8, timeout=1e-4)
        except TimeoutError:
            return

    assert check_allocation_failures(lambda: create_queue("fifo"), dequeue_with_timeout, get_state)
