"""A `MemoryError` in a method of a resource other than a queue changes nothing."""

import dataclasses
import math

import numpy as np
import pytest
from support.allocation_faults import check_allocation_failures

import tfqueues as tfq
from tfqueues._specs.collation import make_batch_limits
from tfqueues.resources.batching._kernels.backlog import Backlog
from tfqueues.resources.batching._kernels.formats import RequestToken
from tfqueues.resources.batching._options import BatchOptions, FormatFactory

# One component for each storage type: inline, in a slab, and in its own array.
DTYPES, SHAPES = ["int64", "float32", "int32"], [(), (600,), (None,)]
ELEMENT = (7, np.arange(600, dtype=np.float32), np.arange(3, dtype=np.int32))
ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)
STRIDED_ROWS = np.asfortranarray(ROWS)
KEYS = [b"%d" % index for index in range(12)]
SCALARS, VECTORS = np.arange(12), np.ones((12, 600), np.float32)
# CPython allocates an int from 257 on, so a method that returns one can fail in its last step.
LARGE_COUNT = 300


def get_state(resource):
    statistics = dataclasses.asdict(resource.statistics())
    counts = {name: value for name, value in statistics.items() if isinstance(value, int)}
    return resource.state_dict(), resource.is_closed(), counts


def create_barrier():
    barrier = tfq.Barrier(["int64", "float32"], [(), (600,)])
    barrier.insert_many(0, KEYS[:5], SCALARS[:5])
    barrier.insert_many(1, KEYS[4::-2], VECTORS[:3])
    return barrier


def create_single_component_barrier():
    return tfq.Barrier(["int64"])


def create_staging_area():
    area = tfq.StagingArea(DTYPES, SHAPES)
    area.put(ELEMENT)
    area.put(ELEMENT)
    return area


def create_map(ordered=False):
    area = tfq.MapStagingArea(DTYPES, SHAPES, ordered=ordered)
    for key in range(4):
        area.put(1000 - key, ELEMENT, [0, 1, 2])
    area.put(2000, ELEMENT[:2], [0, 1])
    return area


def create_ordered_map():
    return create_map(ordered=True)


def create_dense_accumulator():
    accumulator = tfq.ConditionalAccumulator("float32")
    accumulator.apply_grad(ROWS)
    accumulator.apply_grad(ROWS)
    return accumulator


def create_nested_accumulator():
    accumulator = tfq.ConditionalAccumulator.like({"a": ROWS, "b": np.float16(1)})
    for _ in range(2):
        accumulator.apply_grad({"a": ROWS, "b": 3})
    return accumulator


def create_sparse_accumulator():
    accumulator = tfq.SparseConditionalAccumulator("float32")
    accumulator.apply_grad([5, 1, 3], ROWS)
    return accumulator


def create_closed_sparse_accumulator():
    accumulator = create_sparse_accumulator()
    accumulator.close()
    return accumulator


def create_empty_array():
    return tfq.TensorArray("float32", LARGE_COUNT, dynamic_size=True)


def create_ragged_array():
    return tfq.TensorArray("float32", 0, dynamic_size=True, infer_shape=False)


def create_full_array():
    return tfq.TensorArray("float32", 3).unstack(ROWS)


def create_full_ragged_array():
    return create_ragged_array().split(ROWS, [1, 2])


def create_array_with_gradient():
    array = create_full_array()
    array.grad("loss").write(1, ROWS[0])
    return array


def create_stack():
    stack = tfq.Stack(None, "float32")
    stack.push(ROWS)
    stack.push(3)
    return stack


def create_replay_buffer():
    buffer = tfq.ReplayBuffer(4, DTYPES, SHAPES, prioritized=True, seed=1)
    for index in range(3):
        buffer.add((index, *ELEMENT[1:]), priority=index)
    return buffer


FRAMES = np.arange(30, dtype=np.uint8).reshape(2, 15)
STEPS = [
    (FRAMES[:, time : time + 2], FRAMES[:, time + 1 : time + 3], 1.0, False, actor)
    for time in range(3)
    for actor in (0, 1)
]
NEW_STEPS = tuple(
    map(np.array, zip(*STEPS[4:], *[(*STEPS[0][:4], n) for n in (2, 3, 4)], strict=True))
)


def create_trajectory_buffer(step_count=4):
    roles = {"reward": 2, "terminated": 3, "truncated": 3, "actor": 4, "next_of": {1: 0}}
    buffer = tfq.ReplayBuffer.like(
        STEPS[0], 8, **roles, frame_axes={0: 1}, samples_per_insert=2, prioritized=True, seed=1
    )
    for step in STEPS[:step_count]:
        buffer.add(step)
        if len(buffer) == 2:
            buffer.sample(4, min_size=1)
    return buffer


def create_large_replay_buffer():
    buffer = tfq.ReplayBuffer(LARGE_COUNT, "int64", [()], prioritized=True, seed=1)
    buffer.add_many(np.arange(LARGE_COUNT))
    return buffer


def create_latest():
    latest = tfq.Latest()
    latest.load_state_dict({**latest.state_dict(), "contents": (LARGE_COUNT, VECTORS)})
    return latest


def expire_all(resource):
    return resource.expire(0)


def close_resource(resource):
    resource.close()


def save_state(resource):
    return resource.state_dict()


def discard_result(call):
    """Wrap a `call` that returns its resource, which differs between runs, to return None."""
    return lambda resource: call(resource) and None


CASES = {
    "barrier-insert-new": (
        create_barrier,
        lambda resource: resource.insert_many(0, KEYS[5:], SCALARS[5:]),
    ),
    "barrier-insert-mixed": (
        create_barrier,
        lambda resource: resource.insert_many(1, KEYS[1::2], VECTORS[1::2]),
    ),
    "barrier-insert-repeated": (
        create_barrier,
        lambda resource: resource.insert_many(1, [b"1", b"1", b"x"], VECTORS[:3]),
    ),
    "barrier-insert-single": (
        create_single_component_barrier,
        lambda resource: resource.insert_many(0, KEYS, SCALARS),
    ),
    "barrier-take": (create_barrier, lambda resource: resource.take_many(2)),
    "barrier-cancel": (create_barrier, lambda resource: resource.close(True)),
    "staging-put": (create_staging_area, lambda resource: resource.put(ELEMENT)),
    "staging-get": (create_staging_area, lambda resource: resource.get()),
    "staging-peek": (create_staging_area, lambda resource: resource.peek(1)),
    "staging-clear": (create_staging_area, lambda resource: resource.clear()),
    "map-put": (create_ordered_map, lambda resource: resource.put(3000, ELEMENT, [0, 1, 2])),
    "map-complete": (create_ordered_map, lambda resource: resource.put(2000, ELEMENT[2:], [2])),
    "map-get": (create_map, lambda resource: resource.get(999)),
    "map-get-smallest": (create_ordered_map, lambda resource: resource.get()),
    "map-get-ordered": (create_ordered_map, lambda resource: resource.get(998)),
    "map-get-part": (create_map, lambda resource: resource.get(999, [1])),
    "map-peek": (create_map, lambda resource: resource.peek(999)),
    "map-clear": (create_map, lambda resource: resource.clear()),
    "dense-apply": (create_dense_accumulator, lambda resource: resource.apply_grad(STRIDED_ROWS)),
    "dense-take": (create_dense_accumulator, lambda resource: resource.take_grad(2)),
    "nested-apply": (
        create_nested_accumulator,
        lambda resource: resource.apply_grad({"a": ROWS, "b": np.float16(1)}),
    ),
    "nested-take": (create_nested_accumulator, lambda resource: resource.take_grad(2)),
    "sparse-apply": (
        create_sparse_accumulator,
        lambda resource: resource.apply_grad(SCALARS, VECTORS[:, :4]),
    ),
    "sparse-take": (create_sparse_accumulator, lambda resource: resource.take_grad(1)),
    "sparse-take-closed": (
        create_closed_sparse_accumulator,
        lambda resource: resource.take_grad(1),
    ),
    "array-write": (
        create_empty_array,
        discard_result(lambda resource: resource.write(900, STRIDED_ROWS)),
    ),
    "array-unstack": (
        create_empty_array,
        discard_result(lambda resource: resource.unstack(STRIDED_ROWS)),
    ),
    "array-scatter": (
        create_empty_array,
        discard_result(lambda resource: resource.scatter([0, 5000, 9], ROWS)),
    ),
    "array-write-ragged": (
        create_ragged_array,
        discard_result(lambda resource: resource.write(900, ROWS)),
    ),
    "array-split": (
        create_ragged_array,
        discard_result(lambda resource: resource.split(ROWS, [1, 2])),
    ),
    "array-read": (create_full_array, lambda resource: resource.read(1)),
    "array-stack": (create_full_array, lambda resource: resource.stack()),
    "array-gather": (create_full_array, lambda resource: resource.gather([2, 0])),
    "array-concat": (create_full_ragged_array, lambda resource: resource.concat()),
    "array-grad": (create_ragged_array, discard_result(lambda resource: resource.grad("loss"))),
    "gradient-add": (
        create_array_with_gradient,
        discard_result(lambda resource: resource.grad("loss").write(1, ROWS[1])),
    ),
    "gradient-scatter": (
        create_array_with_gradient,
        discard_result(lambda resource: resource.grad("loss").scatter([0, 1, 0], ROWS)),
    ),
    "stack-push": (create_stack, lambda resource: resource.push(ROWS)),
    "stack-pop": (create_stack, lambda resource: resource.pop()),
    "replay-add": (create_replay_buffer, lambda resource: resource.add(ELEMENT, 5)),
    "replay-add-many": (
        create_replay_buffer,
        lambda resource: resource.add_many((SCALARS[:3], VECTORS[:3], np.ones((3, 2), np.int32))),
    ),
    "replay-sample": (create_replay_buffer, lambda resource: resource.sample(3)),
    "trajectory-add": (create_trajectory_buffer, lambda resource: resource.add(STEPS[4])),
    "trajectory-add-many": (
        create_trajectory_buffer,
        lambda resource: resource.add_many(NEW_STEPS),
    ),
    "trajectory-n-step": (
        create_trajectory_buffer,
        lambda resource: resource.sample_n_step(3, 2, 0.5),
    ),
    "trajectory-sequences": (
        create_trajectory_buffer,
        lambda resource: resource.sample_sequences(3, 2, return_lengths=True),
    ),
    "replay-add-large-key": (create_large_replay_buffer, lambda resource: resource.add(1)),
    "replay-update": (
        create_large_replay_buffer,
        lambda resource: resource.update_priorities(
            np.arange(LARGE_COUNT), np.full(LARGE_COUNT, 2.0)
        ),
    ),
    "latest-publish": (create_latest, lambda resource: resource.publish(VECTORS)),
    "latest-publish-first": (tfq.Latest, lambda resource: resource.publish(ROWS)),
    "latest-get": (create_latest, lambda resource: resource.get()),
}

# For each class, factories of a non-empty resource and of a resource that can load its state.
FACTORIES = {
    "barrier": (create_barrier, lambda: tfq.Barrier(["int64", "float32"], [(), (600,)])),
    "staging": (create_staging_area, lambda: tfq.StagingArea(DTYPES, SHAPES)),
    "map": (create_map, lambda: tfq.MapStagingArea(DTYPES, SHAPES)),
    "dense": (create_dense_accumulator, lambda: tfq.ConditionalAccumulator("float32")),
    "sparse": (create_sparse_accumulator, lambda: tfq.SparseConditionalAccumulator("float32")),
    "array": (create_full_array, lambda: tfq.TensorArray("float32", 3)),
    "stack": (create_stack, lambda: tfq.Stack(None, "float32")),
    "replay": (
        create_replay_buffer,
        lambda: tfq.ReplayBuffer(4, DTYPES, SHAPES, prioritized=True, seed=2),
    ),
    "trajectory": (create_trajectory_buffer, lambda: create_trajectory_buffer(1)),
    "latest": (create_latest, tfq.Latest),
}


@pytest.mark.parametrize("case", CASES)
def test_method_is_atomic(case):
    check_allocation_failures(*CASES[case], get_state)


@pytest.mark.parametrize("call", [close_resource, save_state])
@pytest.mark.parametrize("resource_name", FACTORIES)
def test_common_method_is_atomic(resource_name, call):
    check_allocation_failures(FACTORIES[resource_name][0], call, get_state)


@pytest.mark.parametrize("resource_name", FACTORIES)
def test_load_state_dict_is_atomic(resource_name):
    create_source, create_target = FACTORIES[resource_name]
    state = create_source().state_dict()
    check_allocation_failures(
        create_target, lambda resource: resource.load_state_dict(state), get_state, (1,)
    )


@pytest.mark.parametrize("create_resource", [create_barrier, create_map])
def test_expire_is_atomic(create_resource, monkeypatch):
    # Ages differ between runs, so they are omitted from the results.
    monkeypatch.setattr(
        "tfqueues.resources.staging._base.ExpiredEntry",
        lambda key, age, *other_fields: [key, other_fields],
    )
    assert check_allocation_failures(create_resource, expire_all, get_state) > 0


def create_backlog():
    options = BatchOptions(**vars(make_batch_limits(6, "batch_size", None, [4])))
    formats = FormatFactory("backlog", options, True, None, None, False).make_table()
    formats.declare_format(np.arange(1))
    backlog = Backlog("backlog", formats, options.size, math.inf)
    tokens = [RequestToken() for _ in range(8)]
    for token, length in zip(tokens, [3, 3, 3, 3, 3, 3, 9], strict=False):
        backlog.submit(token, np.arange(length), None, 0, None)
    return backlog, tokens


@pytest.mark.parametrize(
    "call",
    [
        lambda backlog, tokens: backlog.submit(tokens[7], SCALARS, None, 0, None),
        lambda backlog, tokens: backlog.withdraw(tokens[6]),
    ],
    ids=["submit", "withdraw"],
)
def test_backlog_method_is_atomic(call):
    def get_backlog_state(backlog_and_tokens):
        backlog, _ = backlog_and_tokens
        counts = backlog.get_counts()
        return [counts[name] for name in ("waiting", "requests", "batches")], backlog.is_due()

    check_allocation_failures(create_backlog, lambda arguments: call(*arguments), get_backlog_state)


def test_backlog_take_loses_no_request():
    def count_requests(backlog):
        counts = backlog.get_counts()
        return counts["waiting"] + counts["batched"], len(backlog.list_queued()) - counts["waiting"]

    def take_batch(backlog):
        backlog.take(0)

    check_allocation_failures(lambda: create_backlog()[0], take_batch, count_requests)


def test_expire_sees_inserts_made_while_it_builds_results(monkeypatch):
    barrier = tfq.Barrier(["int64"] * 3, [()] * 3)
    barrier.insert_many(0, ["completed", "extended"], [1, 2])
    barrier.insert_many(1, ["completed"], [3])
    inserts = [(2, ["completed", "extended", "new"], [4, 5, 6])]

    def create_entry(key, age, missing, values):
        if inserts:
            barrier.insert_many(*inserts.pop())
        return key, values

    monkeypatch.setattr("tfqueues.resources.staging._base.ExpiredEntry", create_entry)
    assert barrier.expire(0) == [(b"extended", {0: 2, 2: 5})]
    assert [entry.key for entry in barrier.incomplete()] == [b"new"]
    assert np.concatenate(barrier.take_many(1).values).tolist() == [1, 3, 4]
