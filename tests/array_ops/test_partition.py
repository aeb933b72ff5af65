"""`dynamic_partition` and `dynamic_stitch`, and the memory pool behind their results."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.callers import run_concurrently

from tfqueues import dynamic_partition, dynamic_stitch, parallel_dynamic_stitch
from tfqueues.errors import InvalidArgumentError

parametrize_stitch = pytest.mark.parametrize("stitch", [dynamic_stitch, parallel_dynamic_stitch])


@pytest.mark.parametrize("ids_dtype", ["i4", "i8", "u1", ">i4"])
@pytest.mark.parametrize("dtype", ["u1", "f4", "c16", ">f8", "S5", "M8[s]", object])
@pytest.mark.parametrize("row_shape", [(), (0,), (2,), (16,), (3, 5)])
def test_stitch_inverts_partition(row_shape, dtype, ids_dtype):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 3, (7, 5)).astype(ids_dtype).T
    data = rng.integers(0, 99, (7, 5, *row_shape)).astype(dtype).swapaxes(0, 1)
    parts = dynamic_partition(data, ids, 4)
    assert len(parts) == 4
    for partition_id, part in enumerate(parts):
        assert_array_equal(part, data[ids == partition_id], strict=True)
    indices = dynamic_partition(np.arange(35).reshape(5, 7), ids, 4)
    assert_array_equal(dynamic_stitch(indices, parts), data.reshape(35, *row_shape), strict=True)


def test_python_values_use_tensorflow_default_dtypes():
    for data, dtype in ([1], "i4"), ([2**40], "i8"), ([1.5], "f4"), ([True], "?"), (["a"], "O"):
        assert dynamic_partition(data, [0], 1)[0].dtype == dtype
    assert dynamic_stitch([0, 1], [np.float64(1), 2]).dtype == np.float64
    with pytest.raises(TypeError, match=r"data\[1\]"):
        dynamic_stitch([0, 1], [1, 2.5])


def test_partition_accepts_scalar_and_boolean_ids():
    assert [part.shape for part in dynamic_partition([1, 2, 3], 1, 2)] == [(0, 3), (1, 3)]
    parts = dynamic_partition([1, 2, 3], np.array([True, False, True]), 2)
    assert [part.tolist() for part in parts] == [[2], [1, 3]]


@pytest.mark.parametrize(
    ("error_type", "arguments"),
    [
        (InvalidArgumentError, ([1, 2], [0, 2], 2)),
        (InvalidArgumentError, ([1, 2], [0, -1], 2)),
        (InvalidArgumentError, ([1], np.array([2**32]), 2)),
        (InvalidArgumentError, ([], [], 0)),
        (InvalidArgumentError, ([1, 2], [0], 2)),
        (InvalidArgumentError, ([[1], [2, 3]], [0, 0], 2)),
        (InvalidArgumentError, (None, 0, 2)),
        (TypeError, ([1], [0.0], 2)),
    ],
)
def test_partition_rejects_invalid_arguments(error_type, arguments):
    with pytest.raises(error_type, match="dynamic_partition"):
        dynamic_partition(*arguments)


@parametrize_stitch
def test_stitch_keeps_last_duplicate_and_zeroes_unwritten_rows(stitch):
    assert stitch([[1, 1, 4], 4, [[0]]], [[1, 2, 3], 4, [[5]]]).tolist() == [5, 2, 0, 0, 4]
    assert stitch([[2], [0, 2]], [["a"], ["b\0", "c"]]).tolist() == [b"b\0", b"", b"c"]
    assert stitch([[5]], [[1]]).tolist() == [0, 0, 0, 0, 0, 1]
    assert stitch([[]], [np.ones((0, 3))]).shape == (0, 3)


def test_strings_of_width_zero_are_stitched_as_objects():
    empty = np.ndarray(1, "S0")
    assert dynamic_stitch([[0], [1]], [[b"ab"], empty]).tolist() == [b"ab", b""]
    assert dynamic_stitch([[0], [1]], [empty, [b"ab"]]).tolist() == [b"", b"ab"]


@pytest.mark.parametrize("input_count", [3, 255, 300])
def test_large_stitch_keeps_last_duplicate(input_count):
    rng = np.random.default_rng(0)
    indices = [
        rng.integers(0, 50_000, rng.integers(200_000 // input_count)) for _ in range(input_count)
    ]
    data = [rng.random((len(indices), 4)) for indices in indices]
    last_rows = dict(zip(np.concatenate(indices).tolist(), np.concatenate(data), strict=True))
    expected = np.zeros((max(last_rows) + 1, 4))
    expected[list(last_rows)] = list(last_rows.values())
    assert_array_equal(dynamic_stitch(indices, data), expected)


@parametrize_stitch
@pytest.mark.parametrize(
    "arguments",
    [
        ([[-1]], [[1]]),
        ([[0, 1]], [[1]]),
        ([[0], [1]], [[1], [[1]]]),
        ([], []),
        ([[0]], [[1], [2]]),
        ([[2**62]], [[1]]),
    ],
)
def test_stitch_rejects_invalid_arguments(stitch, arguments):
    with pytest.raises(InvalidArgumentError, match=stitch.__name__):
        stitch(*arguments)


def test_pooled_memory_is_cleared_and_not_shared_between_results():
    def stitch_and_partition(value):
        data, parts = np.full((20_000, 16), value, "f4"), []
        for iteration in range(20):
            merged = dynamic_stitch([np.arange(20_000) * 2 + iteration % 2], [data])
            assert not merged[1 - iteration % 2 :: 2].any()
            parts.append(dynamic_partition(data, np.arange(20_000) % 2, 2)[0])
        return all((part == value).all() for part in parts)

    assert (
        run_concurrently(*[lambda value=value: stitch_and_partition(value) for value in (1, 2, 3)])
        == [True] * 3
    )


def test_memory_pool_size_is_bounded():
    data = np.ones((1, 60 << 20), "u1")
    tracemalloc.start()
    results = [dynamic_partition(data, [0], 1) for _ in range(5)]
    del results
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 161 << 20


def test_excessive_num_partitions_is_rejected():
    with pytest.raises(InvalidArgumentError, match="num_partitions"):
        dynamic_partition([1], [0], 2**40)
