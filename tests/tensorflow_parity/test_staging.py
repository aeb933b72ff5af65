"""Staging areas and barriers match TensorFlow, except in calls where it blocks or has a bug."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.eager_staging import EagerArea, EagerMap

import tfqueues as tfq

tf = pytest.importorskip("tensorflow")
ops = pytest.importorskip("tensorflow.python.ops.data_flow_ops")

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
SPEC = [tf.int32, tf.int32], [(), ()]


def make_script_strategy(*methods):
    step = st.tuples(
        st.sampled_from(methods), st.integers(0, 3), st.sampled_from([(0,), (1,), (0, 1)])
    )
    return st.lists(step, min_size=15, max_size=40)


def get_outcome(method, *args):
    try:
        result = method(*args)
    except (tf.errors.OpError, tfq.errors.OpError) as error:
        return error.error_code
    return tf.nest.map_structure(lambda x: np.asarray(x).tolist(), result or None)


@seeded
@given(make_script_strategy("put", "put", "put", "get", "peek", "clear"))
def test_staging_area(script):
    tfq_resource, tf_resource = tfq.StagingArea(*SPEC), EagerArea(tf.int32)
    for step_index, (method, index, _) in enumerate(script):
        args = {"put": [[tf.constant(step_index), tf.constant(-step_index)]], "peek": [index]}.get(
            method, []
        )
        if tfq_resource.size() > {"get": 0, "peek": index}.get(method, -1):
            assert get_outcome(getattr(tfq_resource, method), *args) == get_outcome(
                getattr(tf_resource, method), *args
            )
        assert tfq_resource.size() == int(tf_resource.size())


@seeded
@given(make_script_strategy("put", "put", "put", "get", "peek", "first"), st.booleans())
def test_map_staging_area(script, ordered):
    tfq_resource = tfq.MapStagingArea(*SPEC, ordered=ordered)
    tf_resource = EagerMap(tf.int32, ordered)
    partial, complete = {}, {}
    for step_index, (method, key, indices) in enumerate(script):
        if method == "put":
            if key in complete or partial.get(key, set()) & set(indices):
                continue
            args = [tf.constant(key, tf.int64), [tf.constant(2 * step_index + i) for i in indices]]
            partial[key] = partial.get(key, set()) | set(indices)
            if len(partial[key]) == 2:
                complete[key] = partial.pop(key)
        else:
            args = [tf.constant(key, tf.int64)]
            if method == "first" and ordered and complete:
                method, key, args = "get", min(complete), [None]
            if method == "first" or not complete.get(key, set()) >= set(indices):
                continue
            if method == "get":
                complete[key] -= set(indices)
                complete = {key: remaining for key, remaining in complete.items() if remaining}
        args.append(list(indices))
        assert get_outcome(getattr(tfq_resource, method), *args) == get_outcome(
            getattr(tf_resource, method), *args
        )
        assert tfq_resource.size() == int(tf_resource.size())
        assert tfq_resource.incomplete_size() == int(tf_resource.incomplete_size())


@settings(seeded, max_examples=25)
@given(
    make_script_strategy("insert", "insert", "insert", "take"), st.integers(8, 30), st.booleans()
)
def test_barrier(script, close_index, cancel):
    tfq_resource = tfq.Barrier(*SPEC)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf_resource = ops.Barrier(*SPEC)
        keys, values, count = (
            tf.compat.v1.placeholder(dtype) for dtype in (tf.string, tf.int32, tf.int32)
        )
        inserts = [tf_resource.insert_many(index, keys, values) for index in range(2)]
        takes = [tuple(tf_resource.take_many(count, small)) for small in (False, True)]
        sizes, close = (
            [tf_resource.ready_size(), tf_resource.incomplete_size()],
            tf_resource.close(cancel),
        )
        for step_index, (method, number, indices) in enumerate(script):
            index = indices[0]
            if step_index == close_index:
                tfq_resource.close(cancel)
                session.run(close)
            if method == "insert":
                feeds = {keys: [str(number)], values: [step_index]}
                expected = get_outcome(session.run, inserts[index], feeds)
                assert (
                    get_outcome(tfq_resource.insert_many, index, [str(number)], [step_index])
                    == expected
                )
            else:
                ready_count, requested_count = tfq_resource.ready_size(), number + 1
                returns_immediately = tfq_resource.is_closed() and (
                    index or ready_count + tfq_resource.incomplete_size() < requested_count
                )
                if ready_count >= requested_count or returns_immediately:
                    expected = get_outcome(session.run, takes[index], {count: requested_count})
                    assert (
                        get_outcome(tfq_resource.take_many, requested_count, bool(index))
                        == expected
                    )
            assert [tfq_resource.ready_size(), tfq_resource.incomplete_size()] == session.run(sizes)
