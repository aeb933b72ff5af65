"""`Stack`."""

import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.callers import run_concurrently

import tfqueues as tfq
from tfqueues.errors import InvalidArgumentError


def test_copies_of_any_shape_are_popped_in_reverse_order(caller):
    stack = tfq.Stack(-1, "float32")
    values = [np.ones(shape, np.float32) for shape in [(), (0,), (2, 3), (300, 400), (400, 300)]]
    for value in values:
        assert caller.call(stack, "push", value.T).shape == value.T.shape
        value += 1
    popped = [caller.call(stack, "pop") for _ in values]
    stack.push(np.zeros((300, 400), np.float32))
    for result, value in zip(popped, reversed(values), strict=True):
        assert_array_equal(result, value.T - 1, strict=True)


def test_rejected_calls_change_nothing():
    stack = tfq.Stack(1, "int32", "tape")
    with pytest.raises(InvalidArgumentError, match="Stack 'tape' is empty"):
        stack.pop()
    with pytest.raises(TypeError, match="expected int32"):
        stack.push(1.5)
    stack.push([1])
    with pytest.raises(InvalidArgumentError, match="full"):
        stack.push(2)
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(stack)
    assert repr(stack) == "<Stack 'tape' of int32[...], 1/1, open>"
    assert stack.pop().tolist() == [1]


@pytest.mark.parametrize(("dtype", "value"), [("string", b"a\0"), (str, "é"), (object, {1: 2})])
def test_strings_and_objects_round_trip(dtype, value):
    stack = tfq.Stack(None, dtype)
    stack.push(value)
    assert stack.pop() == value


def test_container_reset_closes_shared_stack():
    with tfq.container("tapes"):
        stack = tfq.Stack(None, "int32", shared_name="tape")
        tfq.Stack(None, "int32", shared_name="tape").push(1)
    assert stack.statistics().size == 1
    tfq.reset_container("tapes")
    stack.close()
    for call in stack.pop, partial(stack.push, 1):
        with pytest.raises(InvalidArgumentError, match="closed"):
            call()


@pytest.mark.parametrize("width", [1, 40_000])
@pytest.mark.usefixtures("frequent_switches")
def test_each_element_is_popped_once(width):
    stack = tfq.Stack(None, "int64")

    def push_and_pop(start):
        popped_values = []
        for value in range(start, start + 300):
            stack.push(np.full(width, value))
            popped = stack.pop()
            assert popped.min() == popped.max()
            popped_values.append(popped[0])
        return popped_values

    results = run_concurrently(*(partial(push_and_pop, 300 * index) for index in range(4)))
    assert sorted(np.concatenate(results)) == list(range(1200))
