"""`Batcher`: no request changes the values, errors or memory of another."""

import tracemalloc
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

from tfqueues.async_ import Batcher
from tfqueues.errors import InvalidArgumentError

from .batcher_calls import UNLIMITED_WAIT, submit_all

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(
    ("invalid_indices", "max_calls"), [([17], 11), ([0, 31], 30), (range(32), 45)]
)
async def test_only_failing_requests_fail_with_their_own_exceptions(invalid_indices, max_calls):
    call_sizes = []

    def parse_numbers(texts):
        call_sizes.append(len(texts))
        return [float(text) for text in texts]

    texts = [f"text {index}" if index in invalid_indices else str(index) for index in range(32)]
    async with Batcher(parse_numbers, 32, UNLIMITED_WAIT) as batcher:
        results = await submit_all(batcher, texts)
    for index, result in enumerate(results):
        if index in invalid_indices:
            assert (str(result).endswith(f"'text {index}'"), result.__context__) == (True, None)
        else:
            assert result == index
    assert len(call_sizes) <= max_calls
    statistics = batcher.statistics()
    assert (statistics.failed, statistics.completed) == (
        len(invalid_indices),
        32 - len(invalid_indices),
    )


async def test_retry_receives_inputs_that_failed_call_did_not_modify():
    def negate_in_place(batch):
        batch *= -1
        if (batch == 0).any():
            raise ValueError("zero")
        return batch[:, 0]

    async with Batcher(negate_in_place, 3, UNLIMITED_WAIT) as batcher:
        first, error, last = await submit_all(
            batcher, np.arange(-1.0, 2).repeat(999).reshape(3, -1)
        )
    assert (first, type(error), last) == (1, ValueError, -1)


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"value": rows}])
async def test_exception_returned_as_row_is_raised_to_its_caller(wrap):
    async with Batcher(lambda _: wrap([KeyError("a"), 2]), 2, UNLIMITED_WAIT) as batcher:
        with pytest.raises(KeyError):
            await batcher.map([0, 1])
        error, result = await submit_all(batcher, [0, 1])
    assert (type(error), result) == (KeyError, wrap(2))


async def test_undeclared_request_keeps_its_dtype_and_shape():
    requests = [
        [True, False], np.array([0.25, 7]), np.ones(2, np.float16), [7e4, 2049], [1, 2], [0.5, 1],
        [1, 2, 3], 2**63, 1, 0.5, np.float32(0.1), "text", b"bytes",
    ]  # fmt: skip
    async with Batcher(lambda batch: batch, 4) as batcher:
        for ordered in (requests, requests[::-1]):
            for request, result in zip(ordered, await submit_all(batcher, ordered), strict=True):
                np.testing.assert_array_equal(result, request, strict=True)


async def test_equivalent_requests_share_batch():
    requests = [{"a": [1.0], "b": 1}, {"b": np.int64(2), "a": np.ones(1)}]
    async with Batcher(lambda batch: batch["b"], 2, UNLIMITED_WAIT) as batcher:
        assert await submit_all(batcher, requests) == [1, 2]


def make_features(feature_count, token_count):
    return {"features": np.ones(feature_count), "ids": np.ones(token_count, int)}


@pytest.mark.parametrize("pad", [["ids"], "ids", {"ids": 0}])
async def test_only_named_fields_are_padded_and_counted(pad):
    def fn(batch):
        return batch["features"].sum(1), [batch["ids"].shape] * len(batch["ids"])

    async with Batcher(
        fn, 2, UNLIMITED_WAIT, example=make_features(4, 1), max_tokens=6, pad=pad
    ) as batcher:
        sizes = [(4, 1), (2, 1), (4, 7), (4, 3)]
        first, short, long, last = await submit_all(batcher, [make_features(*s) for s in sizes])
    assert first == last == (4, (2, 3))
    assert "expected float64[4]" in str(short)
    assert "max_tokens=6" in str(long)


async def test_ambiguous_fields_are_not_padded():
    with pytest.raises(InvalidArgumentError, match="pad="):
        Batcher(len, 2, example=make_features(4, 1), max_tokens=64)
    with pytest.raises(InvalidArgumentError, match="pad names"):
        Batcher(len, 2, example=make_features(4, 1), pad=["tokens"])
    async with Batcher(lambda batch: batch["ids"].sum(1), 2, buckets=[9]) as batcher:
        error, result = await submit_all(batcher, [make_features(4, 2), make_features(3, 3)])
    assert ("pad=" in str(error), result) == (True, 3)


def put_in_object_array(view):
    column = np.empty(1, object)
    column[0] = view
    return column


@pytest.mark.parametrize(
    ("make_output", "get_array"),
    [
        (lambda view: [{"a": [view]}], lambda row: row["a"][0]),
        (lambda view: [namedtuple("Row", "a")(view)], lambda row: row.a),
        (lambda view: [SimpleNamespace(a=[view])], lambda row: row.a[0]),
        (put_in_object_array, lambda row: row),
        (lambda view: [(put_in_object_array(view),)], lambda row: row[0][0]),
    ],
)
async def test_nested_rows_are_copied(make_output, get_array):
    buffer = np.ones(3)
    async with Batcher(lambda _: make_output(buffer[:]), 1) as batcher:
        assert not np.shares_memory(get_array(await batcher(0)), buffer)


@pytest.mark.parametrize("on_error", ["retry", "fail_batch"])
@pytest.mark.parametrize("count", [1, 2, 3])
async def test_list_of_outputs_is_never_split_as_rows(count, on_error):
    async with Batcher(lambda batch: [batch] * count, 4, on_error=on_error) as batcher:
        results = await batcher.map(np.ones((count, 5)), return_exceptions=True)
    assert all("several outputs as a tuple" in str(result) for result in results)


@pytest.mark.parametrize("count", [1, 2, 3])
async def test_list_of_rows_that_resembles_outputs_is_resolved(count):
    requests = np.arange(count**2).reshape(count, count)
    async with Batcher(list, 4) as batcher:
        np.testing.assert_array_equal(await batcher.map(requests), requests)


async def test_memory_does_not_grow_with_keys():
    async with Batcher(lambda batch: batch[:, 0], 1, key=len) as batcher:
        tracemalloc.start()
        for size in range(50_000, 50_400):
            await batcher(np.ones(size, np.uint8))
        retained_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert retained_bytes < 3 << 20


@pytest.mark.parametrize(("value", "dtype", "shape"), [([], "int64", (None,)), (None, object, ())])
async def test_value_without_dtype_requires_declared_dtypes(value, dtype, shape):
    async with Batcher(np.ones_like, 2) as batcher:
        with pytest.raises(InvalidArgumentError, match=r"has no dtype; .* declare the dtypes"):
            await batcher({"value": value})
    async with Batcher(
        lambda batch: batch["value"], 2, dtypes=[dtype], shapes=[shape], names=["value"]
    ) as batcher:
        np.testing.assert_equal(await batcher({"value": value}), value)


def test_retry_does_not_let_fn_mistake_columns_for_rows():
    with Batcher(lambda pairs: [first + second for first, second in pairs], 4, 60) as batcher:
        results = batcher.call_many([(1, 2), (3, 4), (5, 6), (7, 8)], return_exceptions=True)
    assert list(map(type, results)) == [ValueError] * 4
    assert batcher.statistics().retried_batches == 1
