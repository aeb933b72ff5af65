"""`like` infers dtypes, shapes and the nested structure from an example element."""

import pathlib
import types
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple

import numpy as np
import optree
import pytest
from numpy.testing import assert_array_equal

from tfqueues import FIFOQueue, PaddingFIFOQueue, PriorityQueue, RandomShuffleQueue
from tfqueues.errors import InvalidArgumentError

Pair = namedtuple("Pair", "label image")
LABEL, IMAGE, LARGE = np.int64(3), np.arange(6, dtype="f4").reshape(2, 3), np.arange(600)


class DictSubclass(dict):
    pass


@pytest.fixture(params=[FIFOQueue, PaddingFIFOQueue, PriorityQueue, RandomShuffleQueue])
def create_like(request):
    min_after_dequeue_argument = [0] if request.param is RandomShuffleQueue else []
    return lambda example, **options: request.param.like(
        example, 8, *min_after_dequeue_argument, **options
    )


def assert_same_tree(result, expected):
    assert type(result) is type(expected)
    if isinstance(expected, dict):
        assert list(result) == list(expected)
    assert optree.tree_structure(result) == optree.tree_structure(expected)
    optree.tree_map(
        lambda actual_leaf, expected_leaf: assert_array_equal(
            actual_leaf, expected_leaf, strict=True
        ),
        result,
        expected,
    )


@pytest.mark.parametrize(
    "example",
    [
        LABEL,
        (LABEL,),
        (LABEL, IMAGE),
        [LABEL, LARGE],
        Pair(LABEL, IMAGE),
        {"z": LABEL, "a": IMAGE},
        {2: LABEL, "a": IMAGE, None: LARGE},
        OrderedDict(z=LABEL, a=IMAGE),
        defaultdict(list, z=LABEL, a=IMAGE),
        deque([LABEL, IMAGE]),
        ((LABEL, IMAGE),),
        {"z": Pair(LABEL, {"y": [IMAGE, LARGE], "x": (IMAGE,)}), "none": {}, "a": ()},
    ],
    ids=lambda example: type(example).__name__,
)
def test_elements_and_batches_have_structure_of_example(create_like, example):
    queue = create_like(example)
    batch = optree.tree_map(lambda leaf: np.stack([leaf, leaf]), example)
    queue.enqueue(example)
    queue.enqueue_many(batch)
    assert_same_tree(queue.dequeue(), example)
    assert_same_tree(queue.dequeue_many(2), batch)


@pytest.mark.parametrize("mapping", [UserDict, DictSubclass, types.MappingProxyType])
def test_other_mapping_types_are_batched_as_dict(create_like, mapping):
    example = mapping({"label": LABEL, "image": IMAGE})
    queue = create_like(example)
    queue.enqueue(example)
    assert_same_tree(queue.dequeue_many(1), {"label": LABEL[None], "image": IMAGE[None]})


@pytest.mark.parametrize(
    ("leaf", "dtype", "shape"),
    [
        (1, "int64", ()),
        (0.5, "float64", ()),
        (True, "bool", ()),
        (np.float16(1), "float16", ()),
        (np.ones(2, ">i2"), "int16", (2,)),
        ([1, 2, 3], "int64", (3,)),
        ([[1, 2.5]], "float64", (1, 2)),
        (list(np.ones(3, "i2")), "int16", (3,)),
        (range(3), "int64", (3,)),
        ("a", str, ()),
        (["a", "bc"], str, (2,)),
        (b"a", bytes, ()),
        (bytearray(b"a"), bytes, ()),
        (np.array([b"a"], object), bytes, (1,)),
        (np.datetime64(1, "s"), "M8[s]", ()),
        (pathlib.PurePath("a"), object, ()),
    ],
    ids=repr,
)
def test_dtype_and_shape_are_inferred_from_leaf(leaf, dtype, shape):
    queue = FIFOQueue.like({"x": leaf}, 1)
    assert (queue.dtypes, queue.shapes, queue.names) == ([np.dtype(dtype)], [shape], ["x"])
    queue.enqueue({"x": leaf})
    assert np.all(queue.dequeue()["x"] == leaf)


def test_list_of_strings_and_numbers_is_several_components():
    queue = FIFOQueue.like({"x": ["a", 1]}, 1)
    queue.enqueue({"x": ["bc", 2]})
    assert queue.dequeue() == {"x": ["bc", 2]}


def test_torch_and_jax_tensors_are_accepted_as_examples():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    queue = FIFOQueue.like((torch.ones(2, requires_grad=True), jnp.ones((1, 3), "bfloat16")), 1)
    assert (queue.dtypes, queue.shapes) == ([np.float32, jnp.bfloat16], [(2,), (1, 3)])


@pytest.mark.parametrize(
    ("example", "element"),
    [
        ({"a": 1, "b": 2}, {"b": 6, "a": 5}),
        ({"a": 1, "b": 2}, OrderedDict(b=6, a=5)),
        (OrderedDict(a=1, b=2), {"b": 6, "a": 5}),
        (Pair(1, 2), (5, 6)),
        ((1, 2), Pair(5, 6)),
        ((1, 2), [5, 6]),
    ],
)
def test_equivalent_container_is_accepted(example, element):
    queue = FIFOQueue.like(example, 1)
    queue.enqueue(element)
    result = queue.dequeue()
    assert (type(result), optree.tree_leaves(result)) == (type(example), [5, 6])


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        ((1,), "in 'pair': expected a list or tuple of 2"),
        ({"label": 1, "image": IMAGE}, "in 'pair': expected a list or tuple of 2"),
        (namedtuple("Swapped", "image label")(1, IMAGE), "got a Swapped with the fields"),
        (Pair(1, IMAGE[0]), r"component 'pair'\['image'\]: expected float32"),
    ],
)
def test_validation_error_includes_component_path(create_like, inner, message):
    queue = create_like({"id": 1, "pair": Pair(1, IMAGE)})
    with pytest.raises(InvalidArgumentError, match=message):
        queue.enqueue({"id": 1, "pair": inner})
    assert len(queue) == 0


def test_defaultdict_does_not_supply_missing_component():
    queue = FIFOQueue.like({"a": 1, "b": 2}, 1)
    with pytest.raises(InvalidArgumentError, match="keys"):
        queue.enqueue(defaultdict(int, a=1, c=2))


@pytest.mark.parametrize("example", [None, (), {}, (1, None), (1, []), (1, [[1], [1, 2]])])
def test_example_without_dtype_or_shape_is_rejected(create_like, example):
    with pytest.raises(InvalidArgumentError, match="Queue 'frames'"):
        create_like(example, name="frames")


def test_cyclic_example_is_rejected():
    cyclic_example = {}
    cyclic_example["again"] = cyclic_example
    with pytest.raises(InvalidArgumentError, match="nested more than"):
        FIFOQueue.like(cyclic_example, 1)


def test_options_are_passed_to_constructor(create_like):
    queue = create_like((1, IMAGE), name="frames", memory_limit=100)
    assert (queue.name, queue.capacity, queue.memory_limit, len(queue)) == ("frames", 8, 100, 0)
    with pytest.raises(InvalidArgumentError, match="takes names from a dict"):
        create_like((1, IMAGE), names=["a", "b"])


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, (None, 3)),
        ({"pad_axes": -1}, (2, None)),
        ({"pad_axes": (0, 1)}, (None, None)),
        ({"shapes": [(), (5, None)]}, (5, None)),
    ],
)
def test_pad_axes_become_unknown_dimensions(options, shape):
    assert PaddingFIFOQueue.like((1, IMAGE), 1, **options).shapes == [(), shape]


def test_first_component_of_priority_example_is_int64_priority():
    queue = PriorityQueue.like({"z": np.int8(1), "a": 1}, 2)
    queue.enqueue_many({"a": [1, 2], "z": [2**40, -5]})
    assert queue.dequeue() == {"z": -5, "a": 2}
    for example in [(0.5, 1), (np.ones(2, int), 1)]:
        with pytest.raises(InvalidArgumentError, match="this component is the priority"):
            PriorityQueue.like(example, 1)
