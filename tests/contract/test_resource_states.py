"""A resource that loads a saved state behaves like the resource that saved it."""

import copy
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal
from support.callers import ThreadCaller
from support.queues import drain_queue, make_int_queue

import tfqueues as tfq
from tfqueues.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    OpError,
    UnimplementedError,
)

EXAMPLE = {"image": np.zeros(40_000, "i4"), "text": "", "tokens": np.zeros(2, "i8"), "n": 0}


def make_element(index):
    return {
        "image": np.full(40_000, index),
        "text": f"é{index}\0",
        "tokens": np.arange(index % 4),
        "n": index,
    }


def fill_queue(queue):
    batches = queue.batches(4)
    for index in range(30):
        queue.enqueue(make_element(index))
    next(batches), queue.dequeue()


def finish_queue(queue):
    queue.enqueue(make_element(99))
    return drain_queue(queue)


def fill_priorities(queue):
    queue.enqueue_many([np.arange(40) % 3, np.arange(40)])
    queue.dequeue_many(5)


def fill_map(area):
    area.put(5, [1, [1.0, 2.0]], [0, 1]), area.put(3, [2, [3.0]], [0, 1]), area.put(4, [7], [0])
    area.put(9, [3, [4.0]], [0, 1]), area.get(9, [0])


def finish_map(area):
    area.put(4, [[5.0]], [1])
    return area.get(9, [1]), area.get(), area.get(), area.get(), area.statistics().nbytes


def fill_barrier(barrier):
    barrier.insert_many(0, ["c", "b", "a", "d"], np.arange(4, dtype="i4"))
    barrier.insert_many(1, ["a", "c"], np.ones((2, 3), "f4"))
    barrier.insert_many(0, ["a"], np.array([9], "i4"))


def finish_barrier(barrier):
    barrier.insert_many(1, ["d", "a", "b", "e"], np.zeros((4, 3), "f4"))
    barrier.insert_many(0, ["e"], np.array([5], "i4"))
    return tuple(barrier.take_many(6))


def fill_dense(accumulator):
    accumulator.set_global_step(3)
    for value in 1000, 0.01, 0.01:
        accumulator.apply_grad({"w": np.full(3, value, "f2"), "b": value})


def finish_dense(accumulator):
    stale_result = accumulator.apply_grad({"w": np.ones(3), "b": 1.0}, 2)
    accumulator.apply_grad({"w": np.full(3, -1000.0), "b": 1.0}, 3)
    return stale_result, accumulator.take_grad(4)


def finish_sparse(accumulator):
    accumulator.apply_grad([2, 40, 2], np.ones((3, 2)))
    return tuple(accumulator.take_grad(3))


def fill_array(array):
    array.write(0, [1.0]).write(3, [2.0, 3.0]).write(1, [4.0]).read(0)
    array.grad("loss").write(3, [1.0, 1.0])


def finish_array(array):
    for call in lambda: array.read(0), lambda: array.write(1, [0.0]), lambda: array.write(4, [0.0]):
        with pytest.raises(InvalidArgumentError):
            call()
    gradient = array.grad("loss").write(3, [1.0, 2.0])
    return array.size(), array.read(3), gradient.read(3), gradient.read(0)


def fill_replay(buffer):
    for index in range(9):
        buffer.add(make_element(index), *[index + 1.0] * buffer.prioritized)
    buffer.sample(3)


def finish_replay(buffer):
    return buffer.add(make_element(50)), tuple(buffer.sample(20))


def make_sample_store():
    columns = {"tokens": ("int32", (None,)), "reward": ("float32", ()), "text": (str, ())}
    tasks = {"log": ["text"], "train": ["tokens", "reward"]}
    return tfq.SampleStore(9, columns, tasks, group_size={"train": 2}, max_staleness=1)


def fill_samples(store):
    store.set_version(2)
    rows = {"tokens": [[1], [], [2, 3], [4], [5]], "text": list("abcde"), "reward": range(5)}
    store.put_samples(rows, [7, 7, b"x", b"x", "y"], [1, 2, 2, 2, 2])
    store.take_samples("log", 1).finish(), store.take_samples("train", 2).finish()


def finish_samples(store):
    store.put_samples({"tokens": [[6]], "reward": [9]}, "y")
    log, train = store.take_samples("log"), store.take_samples("train")
    return log["text"], log.versions, train.groups, train["tokens"], train["reward"], store.version


CASES = {
    "samples": (make_sample_store, fill_samples, finish_samples),
    "fifo": (
        lambda: tfq.PaddingFIFOQueue.like(EXAMPLE, 40, shapes=SHAPES),
        fill_queue,
        finish_queue,
    ),
    "shuffle": (
        lambda: tfq.RandomShuffleQueue.like(EXAMPLE, 40, 5, shapes=SHAPES),
        fill_queue,
        finish_queue,
    ),
    "priority": (lambda: tfq.PriorityQueue(50, ["int64"], [()]), fill_priorities, drain_queue),
    "staging": (
        lambda: tfq.StagingArea(["float32", "string"], names=["x", "s"]),
        lambda area: [area.put({"x": np.ones(n), "s": b"a"}) for n in (0, 5000, 2)],
        lambda area: [area.get() for _ in range(area.size())],
    ),
    "map": (lambda: tfq.MapStagingArea(["int32", "float32"]), fill_map, finish_map),
    "ordered map": (
        lambda: tfq.MapStagingArea(["int32", "float32"], ordered=True),
        fill_map,
        finish_map,
    ),
    "barrier": (lambda: tfq.Barrier(["int32", "float32"]), fill_barrier, finish_barrier),
    "dense": (
        lambda: tfq.ConditionalAccumulator.like({"w": np.zeros(3, "f2"), "b": 0.0}),
        fill_dense,
        finish_dense,
    ),
    "sparse": (
        lambda: tfq.SparseConditionalAccumulator("float16", (50, 2)),
        lambda accumulator: [accumulator.apply_grad([7, n], np.full((2, 2), 0.1)) for n in (2, 7)],
        finish_sparse,
    ),
    "array": (
        lambda: tfq.TensorArray("float32", 0, dynamic_size=True, infer_shape=False),
        fill_array,
        finish_array,
    ),
    "stack": (
        lambda: tfq.Stack(None, "int32"),
        lambda stack: [stack.push(np.arange(n)) for n in (3, 0, 50_000)],
        lambda stack: [stack.pop() for _ in range(len(stack))],
    ),
    "latest": (
        tfq.Latest,
        lambda latest: [latest.publish({"w": np.full(3, n)}) for n in range(3)],
        lambda latest: (latest.get(), latest.publish({"w": np.ones(3, int)})),
    ),
    "replay": (
        lambda: tfq.ReplayBuffer.like(EXAMPLE, 6, shapes=SHAPES),
        fill_replay,
        finish_replay,
    ),
    "prioritized": (
        lambda: tfq.ReplayBuffer.like(EXAMPLE, 6, shapes=SHAPES, prioritized=True),
        fill_replay,
        finish_replay,
    ),
}
SHAPES = [(40_000,), (), (None,), ()]
for_all_cases = pytest.mark.parametrize(
    ("create_resource", "fill", "finish"), CASES.values(), ids=CASES
)


@for_all_cases
@pytest.mark.parametrize(
    "get_interface", [lambda resource: resource, tfq.share], ids=["local", "shared"]
)
def test_restored_resource_behaves_like_original(
    create_resource, fill, finish, get_interface, tmp_path
):
    original, restored = create_resource(), create_resource()
    get_interface(restored).load_state_dict(get_interface(original).state_dict())
    fill(original)
    state = get_interface(original).state_dict()
    expected = finish(original)
    tfq.save(tmp_path / "state", state)
    get_interface(restored).load_state_dict(tfq.load(tmp_path / "state"))
    assert_equal(finish(restored), expected)


@pytest.mark.parametrize("name", ["priority", "map", "barrier", "dense", "sparse", "array"])
def test_version_1_states_load(name):
    create_resource, fill, finish = CASES[name]
    original, restored = create_resource(), create_resource()
    fill(original)
    restored.load_state_dict(tfq.load(Path(__file__).parents[1] / "fixtures/states-v1.npz")[name])
    assert_equal(finish(restored), finish(original))


def iter_corruptions(value):
    """Yield copies of the nested structure `value`, each with one node replaced or removed."""
    yield from (None, -1, "text", [], np.ones((2, 7)))
    if isinstance(value, dict):
        for key, item in value.items():
            yield {other_key: value[other_key] for other_key in value if other_key != key}
            yield from ({**value, key: corrupt_value} for corrupt_value in iter_corruptions(item))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value[:4]):
            yield from (
                [*value[:index], corrupt_item, *value[index + 1 :]]
                for corrupt_item in iter_corruptions(item)
            )


@for_all_cases
def test_corrupt_state_is_rejected_atomically_or_loads_consistently(create_resource, fill, finish):
    fill(original := create_resource())
    state, rejected_count = original.state_dict(), 0
    for corrupt_value in iter_corruptions(state):
        resource = create_resource()
        before = copy.deepcopy(resource.state_dict())
        try:
            resource.load_state_dict(corrupt_value)
        except OpError:
            assert_equal(resource.state_dict(), before)
            rejected_count += 1
        else:
            create_resource().load_state_dict(resource.state_dict())
    assert rejected_count > 10


def test_mismatched_state_is_rejected_with_reason():
    state, queue = make_int_queue(5, 1).state_dict(), tfq.FIFOQueue(5, "int32", [()])
    with pytest.raises(InvalidArgumentError, match=r"elements.*(int64.*int32|int32.*int64)"):
        queue.load_state_dict(state)
    with pytest.raises(InvalidArgumentError, match=r"order.*first in, first out"):
        tfq.RandomShuffleQueue(5, 1, "int64", [()]).load_state_dict(state)
    with pytest.raises(InvalidArgumentError, match="state of a stack, got that of a queue"):
        tfq.Stack(5, "int64").load_state_dict(state)
    with pytest.raises(UnimplementedError, match="Upgrade"):
        make_int_queue(5).load_state_dict({**state, "version": 2})
    queue.close()
    with pytest.raises(FailedPreconditionError, match="closed"):
        queue.load_state_dict(state)


def test_load_replaces_contents_and_wakes_waiters():
    queue = make_int_queue(2, 7)
    pending = ThreadCaller().block(queue, "dequeue_many", 2)
    queue.load_state_dict(make_int_queue(5, 1, 2, 3).state_dict())
    assert (pending.result().tolist(), drain_queue(queue)) == ([1, 2], [3])


@pytest.mark.parametrize("shape", [(40_000,), (None,), (3,)])
def test_state_saved_during_concurrent_calls_has_consecutive_elements(shape, frequent_switches):
    queue, width = tfq.PaddingFIFOQueue(16, "int32", [shape]), shape[0] or 9

    def consume():
        for batch in queue.batches(4):
            batch[...] = -1

    consumer, lengths = threading.Thread(target=consume), []
    with tfq.feed(queue, range(sys.maxsize), lambda n: np.full(width, n, "i4")):
        consumer.start()
        while sum(lengths) < 1000:
            restored = tfq.PaddingFIFOQueue(16, "int32", [shape])
            restored.load_state_dict(queue.state_dict())
            rows = np.array(drain_queue(restored)).reshape(-1, width)
            assert (rows - np.arange(len(rows))[:, None] == rows[:1, :1]).all()
            lengths.append(len(rows))
        queue.close(cancel_pending_enqueues=True)
    consumer.join()
