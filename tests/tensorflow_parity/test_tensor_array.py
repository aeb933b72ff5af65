"""Random sequences of calls on TensorArrays and stacks match TensorFlow's kernels."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tfqueues as tfq

tf = pytest.importorskip("tensorflow")
raw_ops = tf.raw_ops

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
SHAPE = (2, 3)
index = st.integers(0, 5)
indices = st.lists(index, min_size=1, max_size=3)
calls = st.one_of(
    st.tuples(st.sampled_from(["write", "write", "read"]), index),
    st.tuples(st.sampled_from(["scatter", "gather"]), indices),
    st.tuples(st.just("concat"), st.none()),
)
sources = map(str, itertools.count())


def get_outcome(call, *args):
    try:
        return call(*args)
    except (tf.errors.OpError, tfq.errors.OpError) as error:
        return type(error).__name__


def call_tensorflow(handle, method, selection, value):
    common = {"handle": handle, "flow_in": 0.0}
    if method == "write":
        raw_ops.TensorArrayWriteV3(index=selection, value=value, **common)
    elif method == "scatter":
        raw_ops.TensorArrayScatterV3(indices=selection, value=value, **common)
    elif method == "read":
        return raw_ops.TensorArrayReadV3(index=selection, dtype=tf.float32, **common).numpy()
    elif method == "gather":
        return raw_ops.TensorArrayGatherV3(indices=selection, dtype=tf.float32, **common).numpy()
    else:
        return raw_ops.TensorArrayConcatV3(dtype=tf.float32, **common).value.numpy()


def call_tfqueues(array, method, selection, value):
    if method in ("write", "scatter"):
        getattr(array, method)(selection, value)
        return None
    return array.concat() if method == "concat" else getattr(array, method)(selection)


def compare_calls(array, handle, sequence, prefix=()):
    """Compare each call, until one on several slots fails: TensorFlow then changes some of them."""
    for call_index, (method, selection) in enumerate(sequence):
        shape = (*np.shape(selection), *prefix, *SHAPE)
        value = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + call_index
        expected = get_outcome(call_tensorflow, handle, method, selection, value)
        assert_array_equal(
            get_outcome(call_tfqueues, array, method, selection, value), expected, strict=True
        )
        if isinstance(expected, str) and method not in ("read", "write"):
            return False
        assert array.size() == raw_ops.TensorArraySizeV3(handle=handle, flow_in=0.0)
    return True


def make_array_pair(size, **options):
    options["element_shape"] = SHAPE
    handle, _ = raw_ops.TensorArrayV3(size=size, dtype=tf.float32, **options)
    return tfq.TensorArray("float32", size, **options), handle


@seeded
@given(st.integers(1, 6), st.booleans(), st.booleans(), st.lists(calls, min_size=4, max_size=15))
def test_tensor_arrays(size, dynamic, clears, sequence):
    compare_calls(*make_array_pair(size, dynamic_size=dynamic, clear_after_read=clears), sequence)


@seeded
@given(st.sets(index), st.sampled_from([(), (2,)]), st.lists(calls, min_size=4, max_size=15))
def test_gradient_arrays(written, prefix, sequence):
    array, handle = make_array_pair(6)
    compare_calls(array, handle, [("write", selection) for selection in written])
    # TensorFlow crashes on a concat of unwritten gradient slots.
    sequence = [call for call in sequence if call[0] != "concat"]
    source = next(sources)
    gradient, _ = raw_ops.TensorArrayGradWithShape(
        handle=handle, flow_in=0.0, shape_to_prepend=np.array(prefix, np.int32), source=source
    )
    compare_calls(array.grad_with_shape(source, prefix), gradient, sequence, prefix)


@seeded
@given(st.integers(-1, 3), st.lists(st.none() | st.lists(index, max_size=3), max_size=15))
def test_stacks(max_size, sequence):
    stack = tfq.Stack(max_size, "int32")
    handle = raw_ops.StackV2(max_size=max_size, elem_type=tf.int32)

    def call_tensorflow_stack(value):
        if value is None:
            return raw_ops.StackPopV2(handle=handle, elem_type=tf.int32).numpy()
        return raw_ops.StackPushV2(handle=handle, elem=value).numpy()

    for items in sequence:
        value = None if items is None else np.array(items, np.int32)
        actual = get_outcome(stack.pop) if value is None else get_outcome(stack.push, value)
        assert_array_equal(actual, get_outcome(call_tensorflow_stack, value), strict=True)
