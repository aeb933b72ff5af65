"""Batches of elements with different shapes, on each of the three queue classes that pad."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tfqueues import FIFOQueue, PaddingFIFOQueue, PriorityQueue, RandomShuffleQueue
from tfqueues.errors import InvalidArgumentError, ResourceExhaustedError

for_all_padding_queues = pytest.mark.parametrize(
    "queue_class", [PaddingFIFOQueue, PriorityQueue, RandomShuffleQueue]
)


def create_filled_queue(queue_class, dtype, shape, values, **options):
    """Return a queue that holds {"i": index, "x": value} for each of `values`."""
    names = ["i", "x"]
    if queue_class is PriorityQueue:
        queue = queue_class(None, dtype, [shape], names, **options)
    elif queue_class is RandomShuffleQueue:
        queue = queue_class(None, 0, ["int64", dtype], [(), shape], names, seed=1, **options)
    else:
        queue = queue_class(None, ["int64", dtype], [(), shape], names, **options)
    for index, value in enumerate(values):
        queue.enqueue({"i": index, "x": value})
    return queue


def get_rows_in_enqueue_order(batch):
    return batch["x"][np.argsort(batch["i"])]


@st.composite
def ragged_shapes(draw):
    declared_shape = draw(st.lists(st.none() | st.integers(0, 3), max_size=5))
    declared_shape.insert(draw(st.integers(0, len(declared_shape))), None)
    sizes = [st.sampled_from([1, 2, 3, 0]) if n is None else st.just(n) for n in declared_shape]
    return declared_shape, draw(st.lists(st.tuples(*sizes), min_size=1, max_size=4))


@for_all_padding_queues
@settings(derandomize=True, database=None, deadline=None)
@given(
    ragged_shapes(),
    st.sampled_from(["u1", "f2", "i4", "c16", "S3", object]),
    st.sampled_from([0, 7]),
    st.integers(1, 3),
)
def test_padding_follows_data_on_every_axis(queue_class, case, dtype, fill, multiple):
    declared_shape, shapes = case
    values = [(np.arange(np.prod(shape)) % 99 + 8).reshape(shape).astype(dtype) for shape in shapes]
    fill = np.array(fill).astype(dtype)[()]
    queue = create_filled_queue(
        queue_class, dtype, declared_shape, values, padding_values=fill, pad_to_multiple=multiple
    )
    batch, lengths = queue.dequeue_many(len(values), return_lengths=True)

    unknown_axes = [axis for axis, size in enumerate(declared_shape) if size is None]
    padded = np.max(shapes, axis=0)
    padded[unknown_axes] += -padded[unknown_axes] % multiple
    expected = np.full((len(values), *padded), fill, dtype)
    for row, value in zip(expected, values, strict=True):
        row[tuple(map(slice, value.shape))] = value
    assert_array_equal(get_rows_in_enqueue_order(batch), expected, strict=True)
    true_sizes = np.array(shapes)[batch["i"]][
        :, unknown_axes if unknown_axes[1:] else unknown_axes[0]
    ]
    assert_array_equal(lengths["x"], true_sizes, strict=True)
    assert lengths["i"] is None


@for_all_padding_queues
@pytest.mark.parametrize(
    ("dtype", "item", "fill"),
    [
        ("int32", 5, 0),
        ("complex64", 1j, 0),
        (ml_dtypes.bfloat16, 1.5, 0),
        (bool, True, False),
        (bytes, b"a\0", b""),
        (str, "a\0", ""),
        (object, len, None),
    ],
)
def test_default_fill_is_empty_value_of_dtype(queue_class, dtype, item, fill):
    batch = create_filled_queue(
        queue_class, dtype, [None], [[item], [], [item, item]]
    ).dequeue_many(3)
    assert get_rows_in_enqueue_order(batch).tolist() == [[item, fill], [fill, fill], [item, item]]


@for_all_padding_queues
@pytest.mark.parametrize("fill", [np.nan, -0.0, -np.inf])
def test_float_fill_is_bit_exact(queue_class, fill):
    batch = create_filled_queue(
        queue_class, "f4", [None], [[], [1] * 5], padding_values=fill
    ).dequeue_many(2)
    assert get_rows_in_enqueue_order(batch)[0].tobytes() == np.full(5, fill, "f4").tobytes()


@for_all_padding_queues
def test_only_batches_are_padded_and_only_to_their_maximum_size(queue_class):
    queue = create_filled_queue(queue_class, "i4", [None], [[1] * size for size in range(1, 8)])
    element = queue.dequeue()
    assert element["x"].shape == (element["i"] + 1,)
    queue.close()
    for batch in queue.batches(2):
        assert batch["x"].shape == (2, batch["i"].max() + 1)
        assert_array_equal(batch["x"].sum(1), batch["i"] + 1)


def test_padding_overwrites_recycled_memory():
    queue = PaddingFIFOQueue(2, "i4", [(None,)])
    for short_row in ([9] * 4, [], [9]):
        queue.enqueue([[9] * 4])
        queue.enqueue([short_row])
        assert queue.dequeue_many(2).sum() == 36 + sum(short_row)


@for_all_padding_queues
def test_empty_batch_has_size_zero_in_unknown_dimensions(queue_class):
    queue = create_filled_queue(queue_class, "i4", [None, 2, None], [], pad_to_multiple=8)
    batch, lengths = queue.dequeue_many(0, return_lengths=True)
    assert (batch["x"].shape, lengths["x"].shape) == ((0, 0, 2, 0), (0, 2))


@pytest.mark.parametrize(
    "dequeue_with_lengths",
    [
        lambda queue: queue.dequeue_many(2, return_lengths=True),
        lambda queue: queue.dequeue_up_to(3, return_lengths=True),
        lambda queue: queue.dequeue_batch(3, return_lengths=True),
        lambda queue: next(queue.batches(3, return_lengths=True)),
    ],
)
def test_every_batch_method_can_return_lengths(dequeue_with_lengths):
    queue = PaddingFIFOQueue(2, "i4", [(None,)], pad_to_multiple=4)
    queue.enqueue([[1]])
    queue.enqueue([[2, 3]])
    queue.close()
    batch, lengths = dequeue_with_lengths(queue)
    assert (batch.tolist(), lengths.tolist()) == ([[1, 0, 0, 0], [2, 3, 0, 0]], [1, 2])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (-1, [-1, -1, -1]),
        ({"ids": 5}, [5, 0, 0]),
        ({"ids": 5, "pair": 6}, [5, 6, 6]),
        ({"pair": (6, 7)}, [0, 6, 7]),
        ([5, (None, 7)], [5, 0, 7]),
    ],
)
def test_padding_values_follow_nested_structure(values, expected):
    example = {"ids": [1], "pair": ([1], [1.0])}
    queue = PaddingFIFOQueue.like(example, 1, padding_values=values, pad_to_multiple=2)
    queue.enqueue(example)
    batch = queue.dequeue_many(1)
    assert [leaf[0, 1] for leaf in (batch["ids"], *batch["pair"])] == expected


@pytest.mark.parametrize("values", [["<pad>"], [None, "<pad>"], "<pad>", {"x": "<pad>"}])
def test_padding_values_may_omit_priority(values):
    queue = create_filled_queue(PriorityQueue, str, [None], [["a"], []], padding_values=values)
    assert queue.dequeue_many(2)["x"].tolist() == [["a"], ["<pad>"]]


@for_all_padding_queues
@pytest.mark.parametrize(
    ("shape", "options", "error"),
    [
        ([None], {"padding_values": -1}, InvalidArgumentError),
        ([None], {"padding_values": 0.5}, TypeError),
        ([None], {"padding_values": {"y": 1}}, InvalidArgumentError),
        ([None], {"padding_values": [1, 2, 3]}, InvalidArgumentError),
        ([None], {"padding_values": np.ones(2, int)}, InvalidArgumentError),
        ([None], {"pad_to_multiple": 0}, InvalidArgumentError),
        ([None], {"pad_to_multiple": 2.0}, TypeError),
        ([2], {"padding_values": 1}, InvalidArgumentError),
        ([2], {"pad_to_multiple": 2}, InvalidArgumentError),
    ],
)
def test_invalid_padding_options_are_rejected_at_construction(queue_class, shape, options, error):
    with pytest.raises(error, match=f"Queue .*{next(iter(options))}"):
        create_filled_queue(queue_class, "u1", shape, [], **options)


@for_all_padding_queues
@pytest.mark.parametrize("value", [[1, 2], [[1, 2, 3]], [[[1, 2]]], [[1, 2], [1]]])
def test_rank_and_fixed_sizes_are_checked_on_enqueue(queue_class, value):
    with pytest.raises(InvalidArgumentError, match=r"expected int32\[None, 2\]"):
        create_filled_queue(queue_class, "i4", [None, 2], [value])


def test_enqueue_many_rejects_ragged_rows():
    queue = PaddingFIFOQueue(4, "i4", [(None,)])
    with pytest.raises(InvalidArgumentError, match="ragged"):
        queue.enqueue_many([[[1], [1, 2]]])
    assert len(queue) == 0


@for_all_padding_queues
def test_oversized_padded_batch_removes_nothing(queue_class):
    queue = create_filled_queue(
        queue_class,
        "u1",
        [None, None],
        [np.ones(shape, "u1") for shape in [(2**21, 0), (0, 2**21)]],
    )
    with pytest.raises(ResourceExhaustedError, match="nothing was removed"):
        queue.dequeue_many(2)
    assert sorted(queue.dequeue(timeout=0)["i"] for _ in range(2)) == [0, 1]


def test_undeclared_shapes_batch_only_when_equal_and_are_never_padded():
    queue = FIFOQueue(4, "i4")
    for value in ([1], [2], [3, 4]):
        queue.enqueue([value])
    with pytest.raises(InvalidArgumentError, match=r"equal shapes, got \[1\] and \[2\]"):
        queue.dequeue_many(3)
    assert queue.dequeue_many(2).tolist() == [[1], [2]]
    assert queue.dequeue_many(1).tolist() == [[3, 4]]
