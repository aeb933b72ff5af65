"""TensorArrays and their gradient arrays."""

import gc
import pickle
import signal
import subprocess
import sys
import threading
import tracemalloc
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.callers import Interrupted, run_concurrently
from support.scripts import run_in_forked_process
from support.waiting import count_waiters, wait_until

import tfqueues as tfq
from tfqueues.errors import DeadlineExceededError, InvalidArgumentError, UnimplementedError

LARGE_WIDTH = 100_000
parametrize_width = pytest.mark.parametrize("width", [3, LARGE_WIDTH])
make_float_array = partial(tfq.TensorArray, "float32")


def raises_invalid_argument(match=None):
    return pytest.raises(InvalidArgumentError, match=match)


@parametrize_width
@pytest.mark.parametrize("infer_shape", [True, False])
def test_write_modifies_array_in_place_and_copies_value(width, infer_shape):
    array = make_float_array(2, clear_after_read=False, infer_shape=infer_shape)
    value = np.ones(width, np.float32)
    assert array.write(0, value) is array.identity() is array
    array.write(1, np.arange(2 * width)[::2])
    value[:] = 7
    array.read(0)[:] = 8
    array.stack()[:] = 9
    assert_array_equal(array.stack(), [np.ones(width), np.arange(2 * width)[::2]])


@run_in_forked_process
def test_stack_of_equal_shapes_does_not_copy():
    array = make_float_array(8)
    for index in reversed(range(8)):
        array.write(index, np.full(LARGE_WIDTH, index))
    tracemalloc.start()
    stacked = array.stack()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < LARGE_WIDTH
    assert stacked[:, -1].tolist() == list(range(8))


@pytest.mark.parametrize("action", ["read", "close", "drop"])
@run_in_forked_process
def test_memory_is_freed_without_gc(action):
    gc.disable()
    tracemalloc.start()
    try:
        array = make_float_array(4).unstack(np.ones((4, LARGE_WIDTH), np.float32))
        array.grad("loss")
        if action == "read":
            assert sum(array.read(index)[0] for index in range(4)) == 4
        elif action == "close":
            array.close()
        else:
            del array
        assert tracemalloc.get_traced_memory()[0] < LARGE_WIDTH
    finally:
        tracemalloc.stop()
        gc.enable()


def test_dynamic_array_grows_across_blocks():
    array = make_float_array(0, dynamic_size=True)
    for index in range(0, 500, 2):
        array.write(index, np.full(100, index))
    assert array.size() == 499
    assert array.stack()[:, 0].tolist() == [0 if index % 2 else index for index in range(499)]


def test_stack_rejects_cleared_slot_and_scatter_rejects_extra_indices():
    array = make_float_array(2).unstack([1, 2])
    array.read(1)
    with raises_invalid_argument("slot 1 was cleared"):
        array.stack()
    assert array.read(0) == 1
    with raises_invalid_argument("expected 3 rows"):
        make_float_array(3).scatter([0, 1, 2], [1, 2])


@pytest.mark.parametrize(
    ("dtype", "empty_string", "string"), [("string", b"", b"a"), (str, "", "a")]
)
def test_unwritten_string_slot_is_empty(dtype, empty_string, string):
    assert tfq.TensorArray(dtype, 1, element_shape=()).read(0) == empty_string
    assert tfq.TensorArray(dtype, 2).write(1, ["a"]).stack().tolist() == [[empty_string], [string]]


def test_objects_are_held_by_reference_until_read():
    stored_object = threading.Event()
    reference = weakref.ref(stored_object)
    array = tfq.TensorArray(object, 1).write(0, stored_object)
    assert array.read(0) is stored_object
    del stored_object
    assert reference() is None


INVALID_CALLS = [
    ("write", 0, [1, 2]),
    ("write", -1, [1, 2]),
    ("write", 1, [1, 2, 3]),
    ("write", 1, [1.0, 2.0]),
    ("write", 1, [2**40, 1]),
    ("scatter", [1, 5, 0], np.ones((3, 2), int)),
    ("scatter", [5, 1, 1], np.ones((3, 2), int)),
    ("scatter", [[1]], np.ones((1, 2), int)),
    ("unstack", np.ones((5, 2), int)),
    ("gather", [0, 0]),
    ("gather", [0, 2]),
    ("read", 2),
    ("read", 0, -1),
    ("split", [1, 2, 3], [1, 1]),
]


@pytest.mark.parametrize("call", INVALID_CALLS, ids=str)
def test_rejected_call_changes_nothing(call):
    array = tfq.TensorArray("int32", 2, dynamic_size=True).write(0, [3, 4])
    with raises_invalid_argument():
        getattr(array, call[0])(*call[1:])
    assert array.write(1, [5, 6]).stack().tolist() == [[3, 4], [5, 6]]


@pytest.mark.parametrize("size", [None, -1])
def test_size_is_required(size):
    with raises_invalid_argument("size"):
        make_float_array(size)


def test_unequal_pieces_require_infer_shape_false_and_survive_failed_stack():
    inferring_array = make_float_array(3)
    with raises_invalid_argument("infer_shape=False"):
        inferring_array.split([1, 2, 3], [2, 0, 1])
    assert inferring_array.element_shape is None
    array = make_float_array(3, infer_shape=False).split([1, 2, 3], [2, 0, 1])
    with raises_invalid_argument("cannot be stacked"):
        array.stack()
    assert array.concat().tolist() == [1, 2, 3]


def test_empty_result_requires_known_shape():
    assert make_float_array(0, element_shape=(2, 3)).stack().shape == (0, 2, 3)
    assert make_float_array(0, element_shape=(None, 3)).concat().shape == (0, 3)
    with pytest.raises(UnimplementedError):
        make_float_array(0, element_shape=(None, 3)).stack()


def test_gradient_array_sums_writes_clears_reads_and_stops_growth():
    array = make_float_array(0, dynamic_size=True, clear_after_read=False).unstack(np.ones((3, 2)))
    array.grad("a").scatter([0, 0, 1], [[1, 2], [3, 4], [5, 6]])
    gradient = array.grad("a").write(1, [1, 1])
    assert gradient.gather([0, 1, 2, 9]).tolist() == [[4, 6], [6, 7], [0, 0], [0, 0]]
    assert not array.grad("b").stack().any()
    for call in (
        partial(array.write, 3, [1, 1]),
        partial(gradient.read, 0),
        partial(gradient.write, 2, [1, 1]),
        partial(gradient.grad, "a"),
        partial(array.grad_with_shape, "a", [2]),
    ):
        with raises_invalid_argument():
            call()


def test_gradient_slot_has_shape_of_forward_slot():
    array = make_float_array(3, infer_shape=False).write(0, [1, 2])
    gradient = array.grad_with_shape("jacobian", [4])
    array.write(1, [1, 2, 3]).read(1)
    with raises_invalid_argument(r"expected the shape \[4, 2\], got \[2\]"):
        gradient.write(0, [1, 2])
    assert_array_equal(gradient.read(1), np.zeros((4, 3)), strict=False)
    with raises_invalid_argument("unwritten"):
        gradient.read(2)


@pytest.mark.parametrize(("dtype", "value"), [(bool, True), ("string", b"a")])
def test_bool_and_string_gradients_cannot_be_added(dtype, value):
    gradient = tfq.TensorArray(dtype, 1).grad("loss").write(0, value)
    with raises_invalid_argument("cannot be added"):
        gradient.write(0, value)


def test_read_waits_only_with_timeout(caller):
    array = make_float_array(3, element_shape=())
    assert caller.call(array, "read", 0) == 0
    for timeout in 0, 0.01:
        with pytest.raises(DeadlineExceededError, match="a write to slot 1"):
            caller.call(array, "read", 1, timeout=timeout)
    with raises_invalid_argument("never be written"):
        caller.call(array, "read", 0, None)
    with raises_invalid_argument("expected an index"):
        caller.call(array, "read", 3, None)
    assert array.write(1, 5).read(1, timeout=0) == 5


def test_each_reader_waits_for_its_own_slot(caller):
    array = make_float_array(0, dynamic_size=True)
    first, second, third = (caller.block(array, "read", index, timeout=None) for index in range(3))
    array.write(2, 12)
    assert third.result() == 12
    first.cancel()
    with pytest.raises(Interrupted):
        first.result()
    array.unstack([10, 11])
    assert (second.result(), array.read(0), count_waiters(array)) == (11, 10, 0)


@pytest.mark.parametrize("action", ["close", "reset", "grad"])
def test_reader_is_woken_when_write_becomes_impossible(caller, action):
    with tfq.container("arrays"):
        array = make_float_array(0, dynamic_size=True)
    reader = caller.block(array, "read", 4, timeout=None)
    reset, grad = partial(tfq.reset_container, "arrays"), partial(array.grad, "loss")
    {"close": array.close, "reset": reset, "grad": grad}[action]()
    with raises_invalid_argument():
        reader.result()


def test_sigint_interrupts_read():
    array = make_float_array(1)

    def send_sigint():
        wait_until(lambda: count_waiters(array))
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=send_sigint).start()
    with pytest.raises(KeyboardInterrupt):
        array.read(0, timeout=None)
    assert (count_waiters(array), array.write(0, 3).read(0)) == (0, 3)


@parametrize_width
@pytest.mark.usefixtures("frequent_switches")
def test_each_slot_is_written_once_and_read_once(width):
    slot_count = 200
    array = make_float_array(0, dynamic_size=True)

    def write_slots(writer_index):
        written = []
        for index in range(slot_count):
            with suppress(InvalidArgumentError):
                array.write(index, np.full(width, writer_index, np.float32))
                written.append((index, writer_index, writer_index))
        return written

    def read_slots():
        read_values = []
        for index in range(slot_count):
            with suppress(InvalidArgumentError):
                value = array.read(index, timeout=None)
                read_values.append((index, value.min(), value.max()))
        return read_values

    results = run_concurrently(
        read_slots,
        read_slots,
        read_slots,
        *(partial(write_slots, writer_index) for writer_index in range(3)),
    )
    read_values, written = (
        sorted(item for items in group for item in items) for group in (results[:3], results[3:])
    )
    assert read_values == written
    assert [index for index, *_ in written] == list(range(slot_count))


@parametrize_width
@pytest.mark.usefixtures("frequent_switches")
def test_concurrent_gradient_writes_are_all_summed(width):
    gradient = make_float_array(2, element_shape=[width]).grad("loss")
    ones = np.ones((2, width), np.float32)

    def add_gradients(indices):
        for _ in range(100):
            gradient.scatter(indices, ones).write(0, ones[0])

    run_concurrently(*(partial(add_gradients, indices) for indices in [[0, 1], [1, 0]] * 2))
    assert_array_equal(gradient.stack(), ones * [[800], [400]])


def test_shared_name_close_and_repr():
    with make_float_array(2, shared_name="states") as array:
        make_float_array(2, shared_name="states").write(0, [1])
        with raises_invalid_argument("size 2, got 3"):
            make_float_array(3, shared_name="states")
        assert repr(array) == "<TensorArray 'tensor_array' of float32[1], 1/2, open>"
        with pytest.raises(TypeError, match="pickled"):
            pickle.dumps(array)
    assert array.size() == 2
    for call in array.stack, partial(array.write, 1, [1]), partial(array.grad, "loss"):
        with raises_invalid_argument("closed"):
            call()


def test_rnn_example_matches_pytorch():
    pytest.importorskip("torch")
    example_path = Path(__file__).parents[2] / "docs/examples/rnn.py"
    result = subprocess.run([sys.executable, example_path], capture_output=True, text=True)
    assert result.stdout.count("matches PyTorch") == 4, result.stderr


@pytest.mark.parametrize("index", [2**60 + 1, 2**63 - 10, 2**63 - 1])
def test_scatter_rejects_index_that_would_overflow(index):
    array = make_float_array(0, dynamic_size=True)
    with raises_invalid_argument("at most"):
        array.scatter([0, index], [1, 2])
    assert array.size() == 0


@pytest.mark.parametrize("infer_shape", [True, False])
def test_oversized_value_changes_nothing(infer_shape):
    array = make_float_array(0, dynamic_size=True, infer_shape=infer_shape)
    oversized_value = np.broadcast_to(np.float32(0), (2, 2**58))
    with pytest.raises(MemoryError):
        array.write(3, oversized_value[0])
    with pytest.raises(MemoryError):
        array.unstack(oversized_value)
    assert (array.size(), array.element_shape) == (0, None)
    assert array.unstack([[1], [2]]).stack().tolist() == [[1], [2]]


def test_overflowing_gradient_is_added_completely():
    gradient = tfq.TensorArray("float16", 2).grad("loss")
    rows = np.array([6e4, 1], np.float16)
    with np.errstate(all="raise"):
        gradient.unstack(rows).unstack(rows)
    assert gradient.stack().tolist() == [np.inf, 2]
