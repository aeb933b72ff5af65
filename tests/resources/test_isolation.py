"""Resources other than queues: aliasing, garbage collection, `fork` and unusual construction."""

import copy
import dataclasses
import gc
import inspect
import os
import pickle
import threading
import weakref

import numpy as np
import pytest

import tfqueues as tfq
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError

# The constructor arguments of each class, for a dtype and a shape.
ARGUMENTS = {
    tfq.Barrier: lambda dtype, shape: ([dtype], [shape]),
    tfq.StagingArea: lambda dtype, shape: ([dtype], [shape]),
    tfq.MapStagingArea: lambda dtype, shape: ([dtype], [shape]),
    tfq.ConditionalAccumulator: lambda dtype, shape: (dtype, shape),
    tfq.SparseConditionalAccumulator: lambda dtype, shape: (dtype,),
    tfq.TensorArray: lambda dtype, shape: (dtype, 1, False, False),
    tfq.Stack: lambda dtype, shape: (None, dtype),
    tfq.ReplayBuffer: lambda dtype, shape: (1, [dtype], [shape]),
    tfq.Latest: lambda dtype, shape: (),
}
# For each class: a function that stores the one row of `rows`, and one that reads that row.
OPERATIONS = {
    tfq.Barrier: (
        lambda resource, rows: resource.insert_many(0, ["a"], rows),
        lambda resource: resource.take_many(1)[2][0][0],
    ),
    tfq.StagingArea: (
        lambda resource, rows: resource.put([rows[0]]),
        lambda resource: resource.peek(0)[0],
    ),
    tfq.MapStagingArea: (
        lambda resource, rows: resource.put(0, [rows[0]], [0]),
        lambda resource: resource.peek(0)[0],
    ),
    tfq.ConditionalAccumulator: (
        lambda resource, rows: resource.apply_grad(rows[0]),
        lambda resource: resource.take_grad(1),
    ),
    tfq.SparseConditionalAccumulator: (
        lambda resource, rows: resource.apply_grad([0], rows),
        lambda resource: resource.take_grad(1).values[0],
    ),
    tfq.TensorArray: (
        lambda resource, rows: resource.unstack(rows),
        lambda resource: resource.stack()[0],
    ),
    tfq.Stack: (lambda resource, rows: resource.push(rows[0]), lambda resource: resource.pop()),
    tfq.ReplayBuffer: (
        lambda resource, rows: resource.add(rows[0]),
        lambda resource: resource.sample(1).elements[0],
    ),
    tfq.Latest: (
        lambda resource, rows: resource.publish(rows[0]),
        lambda resource: resource.get()[1],
    ),
}
OBJECT_CLASSES = [tfq.Barrier, tfq.StagingArea, tfq.MapStagingArea]
OBJECT_CLASSES += [tfq.TensorArray, tfq.Stack, tfq.ReplayBuffer]
REPEATABLE_CLASSES = [tfq.StagingArea, tfq.MapStagingArea, tfq.TensorArray, tfq.ReplayBuffer]
# Sizes that are stored in the record, in a slab, and in a pooled block.
SIZES = [3, 1000, 100_000]


def create_resource(resource_class, dtype="float32", shape=(3,)):
    return resource_class(*ARGUMENTS[resource_class](dtype, shape))


def list_method_calls(resource_class):
    """Return (name, arguments) for each public method, with placeholder arguments."""
    special_arguments = {"fail": [ValueError()], "grad": ["a"], "__exit__": [None] * 3}
    calls = []
    for name in dir(resource_class):
        method = getattr(resource_class, name)
        is_public = not name.startswith("_") or name in ("__exit__", "__len__")
        if is_public and callable(method) and name != "like":
            parameters = list(inspect.signature(method).parameters.values())[1:]
            arguments = [0 for parameter in parameters if parameter.default is parameter.empty]
            calls.append((name, special_arguments.get(name, arguments)))
    return calls


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("resource_class", ARGUMENTS)
def test_result_is_independent_of_input_and_saved_state(resource_class, size):
    resource = create_resource(resource_class, shape=(size,))
    store_row, read_row = OPERATIONS[resource_class]
    rows = np.ones((1, size), np.float32)
    store_row(resource, rows)
    rows += 1
    state = resource.state_dict()
    result = read_row(resource)
    assert (result == 1).all()
    assert not np.shares_memory(result, rows)
    if result.flags.writeable:
        result += 5
    if resource_class in REPEATABLE_CLASSES:
        assert (read_row(resource) == 1).all()
    for _ in range(2):
        restored = create_resource(resource_class, shape=(size,))
        restored.load_state_dict(state)
        result = read_row(restored)
        assert (result == 1).all()
        if result.flags.writeable:
            result += 5


@dataclasses.dataclass
class Transition:
    observation: np.ndarray


class Model:
    def __init__(self):
        self.weights = np.zeros(2)


def test_dataclass_is_copied():
    transition = Transition(np.zeros(2))
    buffer, latest = tfq.ReplayBuffer.like(transition, 4), tfq.Latest()
    buffer.add(transition)
    latest.publish(transition)
    transition.observation += 7
    assert buffer.sample(1).elements.observation.tolist() == [[0, 0]]
    assert latest.get()[1].observation.tolist() == [0, 0]


def test_replay_buffer_rejects_undeclared_object():
    with pytest.raises(TypeError, match="Model cannot be copied"):
        tfq.ReplayBuffer.like({"model": Model()}, 4)


@pytest.mark.parametrize("wrap_model", [lambda model: {0: model}, lambda model: np.array([model])])
def test_latest_copies_objects_for_each_reader(wrap_model):
    model, latest = Model(), tfq.Latest()
    latest.publish(wrap_model(model))
    model.weights += 1
    latest.get()[1][0].weights += 2
    assert latest.get()[1][0].weights.tolist() == [0, 0]


def test_rejected_first_value_does_not_fix_the_structure_of_latest():
    latest = tfq.Latest()
    with pytest.raises(TypeError, match="lock"):
        latest.publish({"lock": threading.Lock()})
    assert latest.publish(np.arange(3)) == 1


@pytest.mark.parametrize("resource_class", OBJECT_CLASSES)
def test_cycle_through_stored_object_is_collected(resource_class):
    model = Model()
    model.resource = create_resource(resource_class, object, ())
    OPERATIONS[resource_class][0](model.resource, np.array([model]))
    reference = weakref.ref(model)
    gc.collect()
    assert OPERATIONS[resource_class][1](model.resource) is model
    if resource_class not in REPEATABLE_CLASSES:
        OPERATIONS[resource_class][0](model.resource, np.array([model]))
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("resource_class", [tfq.Barrier, tfq.MapStagingArea])
def test_cycle_through_incomplete_entry_is_collected(resource_class):
    model = Model()
    model.resource = resource_class([object, "int64"], [(), ()])
    OPERATIONS[resource_class][0](model.resource, np.array([model]))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_every_method_raises_after_fork():
    resources = [create_resource(resource_class) for resource_class in ARGUMENTS]
    read_descriptor, write_descriptor = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            for resource in resources:
                for name, arguments in list_method_calls(type(resource)):
                    try:
                        outcome = getattr(resource, name)(*arguments)
                    except Exception as error:
                        outcome = error
                    if not isinstance(outcome, FailedPreconditionError):
                        os.write(write_descriptor, f"{type(resource).__name__}.{name} ".encode())
            os.write(write_descriptor, b"finished")
        finally:
            os._exit(0)
    os.close(write_descriptor)
    with open(read_descriptor) as output:
        assert output.read() == "finished"
    os.waitpid(pid, 0)


@pytest.mark.parametrize("resource_class", ARGUMENTS)
def test_uninitialized_resource_raises(resource_class):
    resource = resource_class.__new__(resource_class)
    for name, arguments in list_method_calls(resource_class):
        with pytest.raises((TypeError, AttributeError)):
            getattr(resource, name)(*arguments)
    for function in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises((TypeError, AttributeError)):
            function(resource)


@pytest.mark.parametrize("resource_class", ARGUMENTS)
def test_second_initialization_changes_nothing(resource_class):
    resource = create_resource(resource_class)
    empty_state = resource.state_dict()
    with pytest.raises(TypeError, match="once"):
        resource.__init__(*ARGUMENTS[resource_class]("float64", (1000,)))
    resource.load_state_dict(empty_state)
    store_row, read_row = OPERATIONS[resource_class]
    store_row(resource, np.ones((1, 3), np.float32))
    assert read_row(resource).dtype == np.float32


@pytest.mark.parametrize(
    "write", [lambda array, rows: array.unstack(rows), lambda array, rows: array.scatter([], rows)]
)
def test_write_of_no_rows_sets_element_shape(write):
    array = write(tfq.TensorArray("float32", 0, dynamic_size=True), np.zeros((0, 4)))
    assert (array.element_shape, array.stack().shape, array.concat().shape) == ((4,), (0, 4), (0,))
    with pytest.raises(InvalidArgumentError, match=r"\[4\], got \[3\]"):
        array.write(0, np.zeros(3))
    with pytest.raises(InvalidArgumentError, match=r"\[4\], got \[5\]"):
        write(array, np.zeros((0, 5)))
    ragged_array = write(tfq.TensorArray("float32", 0, infer_shape=False), np.zeros((0, 4)))
    with pytest.raises(UnimplementedError):
        ragged_array.stack()
