"""The accumulators, `dynamic_partition` and `dynamic_stitch` match TensorFlow."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tfqueues as tfq

tf = pytest.importorskip("tensorflow")

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
shared_names = (f"oracle-{argument}" for argument in itertools.count())
steps = st.integers(-1, 3)
calls = st.lists(
    st.tuples(st.just("apply"), steps, st.sets(st.integers(0, 6)), st.sampled_from([2, 2, 2, 3]))
    | st.tuples(st.just("take"), st.integers(0, 3))
    | st.tuples(st.just("set"), steps),
    min_size=5,
    max_size=20,
)
declarations = given(
    st.sampled_from(["float32", "float64"]),
    st.sampled_from([None, [None, None], [6, None], [None, 2]]),
    st.sampled_from(["MEAN", "SUM"]),
    calls,
)


def get_outcome(call, *arguments):
    try:
        return call(*arguments)
    except (ValueError, tf.errors.InvalidArgumentError):
        return ValueError


def assert_same(actual, expected):
    if actual is ValueError or expected is ValueError:
        assert actual is expected
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert_array_equal(actual, expected.numpy(), strict=True)


@seeded
@declarations
def test_dense_call_sequences(dtype, shape, reduction, sequence):
    tfq_accumulator = tfq.ConditionalAccumulator(dtype, shape, reduction_type=reduction)
    tf_accumulator = tf.compat.v1.ConditionalAccumulator(
        dtype, shape, next(shared_names), reduction_type=reduction
    )
    rng = np.random.default_rng(0)
    for method, argument, *gradient_options in sequence:
        if method == "apply":
            grad = rng.normal(size=(6, gradient_options[1])).astype(dtype)
            is_rejected = [
                get_outcome(accumulator.apply_grad, grad, argument) is ValueError
                for accumulator in (tfq_accumulator, tf_accumulator)
            ]
            assert is_rejected[0] == is_rejected[1]
        elif method == "set":
            tfq_accumulator.set_global_step(argument)
            tf_accumulator.set_global_step(argument)
        elif argument <= tfq_accumulator.num_accumulated():
            assert_same(
                get_outcome(tfq_accumulator.take_grad, argument),
                get_outcome(tf_accumulator.take_grad, argument),
            )
        assert tfq_accumulator.num_accumulated() == tf_accumulator.num_accumulated()


@settings(seeded, max_examples=40)
@declarations
def test_sparse_call_sequences(dtype, shape, reduction, sequence):
    tfq_accumulator = tfq.SparseConditionalAccumulator(dtype, shape, reduction_type=reduction)
    rng = np.random.default_rng(0)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf_accumulator = tf.compat.v1.SparseConditionalAccumulator(
            dtype, shape, reduction_type=reduction
        )
        n, indices, values = map(tf.compat.v1.placeholder, ("int64", "int64", dtype))
        apply = tf_accumulator.apply_grad(indices, values, local_step=n)
        take = tf_accumulator.take_grad(tf.cast(n, "int32"))
        count = tf_accumulator.num_accumulated()
        set_step = tf_accumulator.set_global_step(n)
        for method, argument, *gradient_options in sequence:
            if method == "apply":
                rows = np.array(sorted(gradient_options[0]), np.int64)
                grad = rng.normal(size=(len(rows), gradient_options[1])).astype(dtype)
                is_stale = argument < tfq_accumulator.global_step
                is_rejected = (
                    get_outcome(tfq_accumulator.apply_grad, rows, grad, None, argument)
                    is ValueError
                )
                feed = {n: argument, indices: rows, values: grad}
                # TensorFlow does not check a stale gradient.
                assert (get_outcome(session.run, apply, feed) is ValueError) == (
                    is_rejected and not is_stale
                )
            elif method == "set":
                tfq_accumulator.set_global_step(argument)
                session.run(set_step, {n: argument})
            elif 0 < argument <= tfq_accumulator.num_accumulated():
                for pair in zip(
                    tfq_accumulator.take_grad(argument),
                    session.run(take, {n: argument}),
                    strict=True,
                ):
                    assert_array_equal(*pair, strict=True)
            assert tfq_accumulator.num_accumulated() == session.run(count)


shapes = st.lists(st.integers(0, 3), max_size=2).map(tuple)


@seeded
@given(shapes, shapes, st.integers(1, 4), st.integers(0, 99))
def test_partition(index_shape, row_shape, count, seed):
    rng = np.random.default_rng(seed)
    ids, data = rng.integers(0, 3, index_shape, "i4"), rng.normal(size=index_shape + row_shape)
    if data.size or count >= 3:  # TensorFlow's check of the ids is not reached without data.
        assert_same(
            *(get_outcome(library.dynamic_partition, data, ids, count) for library in (tfq, tf))
        )


@seeded
@given(st.lists(shapes, min_size=1, max_size=3), shapes, st.integers(0, 99))
def test_stitch(index_shapes, row_shape, seed):
    rng = np.random.default_rng(seed)
    indices = [rng.integers(0, 9, index_shape, "i4") for index_shape in index_shapes]
    data = [rng.normal(size=index_shape + row_shape) for index_shape in index_shapes]
    assert_same(tfq.dynamic_stitch(indices, data), tf.dynamic_stitch(indices, data))


def test_accumulator_accepts_tensorflow_indexed_slices_and_shapes():
    table = tf.Variable(tf.ones((5, 2)))
    for shape in table.shape, tf.TensorShape(None):
        accumulator = tfq.SparseConditionalAccumulator(table.dtype, shape)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, [3, 1, 3]))
        accumulator.apply_indexed_slices_grad(tape.gradient(loss, table), tf.constant(0))
        np.testing.assert_equal(accumulator.take_grad(1)[:2], ([1, 3], [[1, 1], [2, 2]]))
