"""Queue constructors, their properties, and the errors for invalid declarations and elements."""

import copy
import inspect
import pickle

import numpy as np
import pytest

from tfqueues import FIFOQueue, PaddingFIFOQueue, PriorityQueue, QueueBase, RandomShuffleQueue
from tfqueues.errors import InvalidArgumentError, ResourceExhaustedError

QUEUE_CLASSES = [FIFOQueue, PaddingFIFOQueue, PriorityQueue, RandomShuffleQueue]


def create_queue(queue_class, capacity=4, dtypes="int32", shapes=((),), **options):
    min_after_dequeue_argument = [0] if queue_class is RandomShuffleQueue else []
    return queue_class(capacity, *min_after_dequeue_argument, dtypes, shapes, **options)


@pytest.mark.parametrize("queue_class", QUEUE_CLASSES)
def test_positional_parameters_and_defaults_match_tensorflow(queue_class):
    def get_positional_parameters(function):
        parameters = inspect.signature(function).parameters.values()
        return [
            (parameter.name, parameter.default)
            for parameter in parameters
            if parameter.kind is not parameter.KEYWORD_ONLY
        ]

    tf = pytest.importorskip("tensorflow")
    assert get_positional_parameters(queue_class) == get_positional_parameters(
        getattr(tf.queue, queue_class.__name__)
    )


def test_properties_match_declaration():
    queue = FIFOQueue(3, ["f4", bytes], [[2], []], ["x", "id"], name="frames", memory_limit=99)
    assert queue.dtypes == [np.float32, np.dtype(bytes)]
    assert (queue.shapes, queue.names, queue.name) == ([(2,), ()], ["x", "id"], "frames")
    assert (queue.capacity, queue.memory_limit) == (3, 99)
    minimal_queue = FIFOQueue(-1, "f4")
    assert (
        minimal_queue.shapes,
        minimal_queue.names,
        minimal_queue.capacity,
        minimal_queue.memory_limit,
    ) == (None,) * 4


def test_priority_is_added_to_dtypes_and_shapes_but_not_to_names():
    queue = PriorityQueue(3, "f4", [2], names=["rank", "x"])
    assert (queue.dtypes, queue.shapes) == ([np.int64, np.float32], [(), (2,)])
    with pytest.raises(InvalidArgumentError, match="expected 2 names"):
        PriorityQueue(3, "f4", [2], names=["x"])


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [([2, 3], (2, 3)), ((), ()), ([], ()), ([[]], ()), ([(2,)], (2,)), (np.array([2, 0]), (2, 0))],
)
def test_flat_list_of_sizes_is_one_shape(shapes, expected):
    assert FIFOQueue(1, "f4", shapes).shapes == [expected]


def test_tensorflow_and_torch_shapes_are_accepted():
    tf, torch = pytest.importorskip("tensorflow"), pytest.importorskip("torch")
    queue = PaddingFIFOQueue(1, ["f4", "f4"], [tf.TensorShape([None, 2]), torch.Size([3])])
    assert queue.shapes == [(None, 2), (3,)]


def test_dict_views_are_accepted_as_lists():
    fields = {"x": "f4", "y": "i4"}
    queue = FIFOQueue(1, fields.values(), names=fields.keys())
    assert (queue.names, queue.dtypes) == (["x", "y"], [np.float32, np.int32])


@pytest.mark.parametrize("queue_class", QUEUE_CLASSES)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": 0}, InvalidArgumentError, "for no limit, pass None"),
        ({"capacity": 2**64}, InvalidArgumentError, "capacity must be at most"),
        ({"capacity": 2.0}, TypeError, "capacity must be an integer"),
        ({"memory_limit": -1}, InvalidArgumentError, "memory_limit must be at least"),
        ({"memory_limit": 2**64}, InvalidArgumentError, "memory_limit must be at most"),
        ({"dtypes": []}, InvalidArgumentError, "types is empty"),
        ({"dtypes": None}, TypeError, "cannot be None"),
        ({"dtypes": "flaot32"}, TypeError, "flaot32"),
        ({"dtypes": {"x": "f4"}}, TypeError, "keys in names"),
        ({"dtypes": "2f4"}, InvalidArgumentError, "has a shape"),
        ({"dtypes": "f4,O"}, InvalidArgumentError, "holds objects"),
        ({"dtypes": "M8"}, InvalidArgumentError, "needs a unit"),
        ({"shapes": 3}, TypeError, "list of shapes"),
        ({"shapes": [(), ()]}, InvalidArgumentError, "expected 1 shapes"),
        ({"shapes": [None]}, InvalidArgumentError, "known rank"),
        ({"shapes": [(-1,)]}, InvalidArgumentError, "None if unknown"),
        ({"shapes": [(1.5,)]}, TypeError, "must be an integer"),
        ({"shapes": [(2**70,)]}, InvalidArgumentError, "at most"),
        ({"shapes": [(2**32, 2**32)]}, InvalidArgumentError, "1 TiB"),
        ({"shapes": [(2**40, 2**40, 0)]}, InvalidArgumentError, "1 TiB"),
        ({"shapes": [(1,) * 64]}, InvalidArgumentError, "63 dimensions"),
        ({"names": ["a", "b", "c"]}, InvalidArgumentError, "names"),
    ],
)
def test_invalid_declaration_error_names_queue(queue_class, options, error, message):
    with pytest.raises(error, match=f"Queue 'frames'.*{message}"):
        create_queue(queue_class, name="frames", **options)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: FIFOQueue(1, "f4", [(None,)]), "use a PaddingFIFOQueue"),
        (lambda: FIFOQueue(1, ["f4", "f4"], names=["a", "a"]), "duplicates"),
        (lambda: PaddingFIFOQueue(1, "f4", None), "needs shapes"),
        (lambda: PaddingFIFOQueue(1, "f4", ()), "known rank"),
        (lambda: PaddingFIFOQueue(1, "f4", [None, 2]), "known rank"),
        (lambda: PriorityQueue(1, "f4", [2**50]), "component 1"),
        (lambda: RandomShuffleQueue(2, 2, "f4"), "less than capacity"),
        (lambda: RandomShuffleQueue(2, -1, "f4"), "at least 0"),
    ],
)
def test_class_specific_constraints_are_validated(construct, message):
    with pytest.raises(InvalidArgumentError, match=message):
        construct()


@pytest.mark.parametrize("queue_class", QUEUE_CLASSES)
@pytest.mark.parametrize("capacity", [None, -1, 2**60])
def test_huge_capacity_is_not_preallocated(queue_class, capacity):
    queue = create_queue(queue_class, capacity, shapes=[(1000,)])
    queue.enqueue([0, np.ones(1000, int)] if queue_class is PriorityQueue else np.ones(1000, int))
    assert queue.size() == 1


@pytest.mark.parametrize("shape", [(), (1000,)])
def test_huge_batch_size_is_not_preallocated(shape):
    queue = FIFOQueue(2, "f4", [shape])
    with pytest.raises(TimeoutError):
        queue.dequeue_many(2**60, timeout=0)
    queue.enqueue(np.ones(shape))
    queue.close()
    assert queue.dequeue_up_to(2**60).shape == (1, *shape)


def test_element_larger_than_memory_limit_is_rejected_immediately():
    queue = PaddingFIFOQueue(2, "u1", [(None,)], memory_limit=8)
    with pytest.raises(ResourceExhaustedError, match=r"9 bytes.*limit is 8"):
        queue.enqueue(np.ones(9, "u1"))
    queue.enqueue(np.ones(8, "u1"))
    assert queue.statistics().nbytes == 8


@pytest.mark.parametrize(
    ("dtypes", "names", "element", "expected"),
    [
        ("i4", None, 1, 1),
        ("i4", None, (1,), 1),
        ("i4", "a", {"a": 1}, {"a": 1}),
        (["i4", "i4"], None, (1, 2), [1, 2]),
        (["i4", "i4"], ["b", "a"], {"a": 1, "b": 2}, {"b": 2, "a": 1}),
    ],
)
def test_result_is_single_value_list_or_dict_in_declared_order(dtypes, names, element, expected):
    queue = FIFOQueue(1, dtypes, names=names)
    queue.enqueue(element)
    result = queue.dequeue()
    assert result == expected
    assert names is None or list(result) == list(names)


@pytest.mark.parametrize(
    ("dtypes", "names", "element", "message"),
    [
        ("i4", None, [1, 2, 3], "expected 1 component, got a list of 3"),
        ("i4", None, [], "expected 1 component, got a list of 0"),
        ("i4", None, {"a": 1}, "no names"),
        (["i4", "i4"], None, (1,), "2 components, got a tuple of 1"),
        (["i4", "i4"], None, (1, 2, 3), "2 components, got a tuple of 3"),
        (["i4", "i4"], None, np.array([1, 2]), "2 components, got ndarray"),
        ("i4", "a", [1], r"keys \['a'\], got a list"),
        ("i4", "a", {"b": 1}, r"keys \['a'\], got a dict with the keys \['b'\]"),
        ("i4", "a", {"a": 1, "b": 1}, r"got a dict with the keys \['a', 'b'\]"),
    ],
)
@pytest.mark.parametrize("method", ["enqueue", "enqueue_many"])
def test_mismatched_components_are_rejected(method, dtypes, names, element, message):
    queue = FIFOQueue(1, dtypes, names=names, name="frames")
    with pytest.raises(InvalidArgumentError, match=f"Queue 'frames'.*{message}"):
        getattr(queue, method)(element)
    assert queue.size() == 0


@pytest.mark.parametrize(
    ("method", "x", "y", "message"),
    [
        ("enqueue", np.ones(3), 1, "'x': expected float32[2], got float64[3]"),
        ("enqueue", [1, 2], 0.5, "'y': expected uint8[], got float"),
        ("enqueue", [1, 2], 300, "'y': expected uint8[], got int: 300 is out of range"),
        ("enqueue_many", np.ones(2), [1], "'x': expected rows of float32[2], got float64[2]"),
        ("enqueue_many", [[1, 2]], 1, "'y': expected rows of uint8[], got int[]"),
        ("enqueue_many", [[1, 2]], [1, 2], "'y': expected 1 rows, like the first component, got 2"),
    ],
)
def test_validation_error_names_queue_component_expected_and_actual_value(method, x, y, message):
    queue = FIFOQueue(4, ["f4", "u1"], [(2,), ()], ["x", "y"], name="frames")
    with pytest.raises((TypeError, InvalidArgumentError)) as caught:
        getattr(queue, method)({"x": x, "y": y})
    assert str(caught.value).startswith(f"Queue 'frames', component {message}")


@pytest.mark.parametrize("method", ["dequeue_many", "dequeue_up_to", "dequeue_batch", "batches"])
@pytest.mark.parametrize(
    ("n", "error"), [(-1, InvalidArgumentError), (2**70, InvalidArgumentError), (1.0, TypeError)]
)
def test_invalid_batch_size_is_rejected(method, n, error):
    with pytest.raises(error, match="must be"):
        getattr(FIFOQueue(1, "i4"), method)(n, timeout=0)


def test_from_list_selects_among_queues_with_same_components():
    queues = [FIFOQueue(1, "i4"), RandomShuffleQueue(5, 1, "i4")]
    assert QueueBase.from_list(np.int32(1), queues) is queues[1]
    for index in (2, -1):
        with pytest.raises(InvalidArgumentError, match="index"):
            QueueBase.from_list(index, queues)
    for other_queues in ([FIFOQueue(1, "f4")], [FIFOQueue(1, "i4", names="a")], ["queue"]):
        with pytest.raises(TypeError):
            QueueBase.from_list(0, queues + other_queues)
    with pytest.raises(TypeError):
        QueueBase.from_list(0, [])


def test_shared_name_refers_to_one_queue_while_any_reference_is_alive():
    first, second = (FIFOQueue(2, "i4", shared_name="one queue") for _ in range(2))
    first.enqueue_many([[1, 2]])
    assert second.dequeue(timeout=0) == 1
    del first
    assert second.size() == 1
    del second
    assert FIFOQueue(3, "f4", shared_name="one queue").size() == 0


@pytest.mark.parametrize(
    "change",
    [
        {"queue_class": RandomShuffleQueue},
        {"capacity": 5},
        {"dtypes": "f4"},
        {"shapes": [(None, 2)]},
        {"names": "a"},
        {"memory_limit": 64},
        {"padding_values": 1},
        {"pad_to_multiple": 2},
    ],
    ids=lambda change: next(iter(change)),
)
def test_shared_name_cannot_be_redeclared_differently(change):
    options = {"queue_class": PaddingFIFOQueue, "shapes": [(None,)], "shared_name": str(change)}
    first = create_queue(**options)
    with pytest.raises(InvalidArgumentError, match="is in use"):
        create_queue(**options | change)
    assert not first.is_closed()


def test_repr_len_and_bool_reflect_state():
    queue = PaddingFIFOQueue(4, ["i4", str], [(None,), ()], ["ids", "text"], name="tokens")
    assert (bool(queue), len(queue), type(queue.size())) == (True, 0, int)
    queue.enqueue({"ids": [1], "text": "a"})
    assert repr(queue) == (
        "<PaddingFIFOQueue 'tokens' of {'ids': int32[None], 'text': str[]}, 1/4, open>"
    )
    queue.close()
    assert repr(queue).endswith("1/4, closed>")
    unbounded = FIFOQueue(None, "f4")
    unbounded.fail(OSError())
    assert repr(unbounded).endswith("of float32[...], 0/unbounded, failed>")


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_queue_cannot_be_pickled_or_copied(duplicate):
    with pytest.raises(TypeError, match="one process"):
        duplicate(FIFOQueue(1, "i4"))
