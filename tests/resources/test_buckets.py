"""`bucket_by_length`."""

import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfqueues as tfq
from tfqueues.errors import InvalidArgumentError


@settings(derandomize=True, database=None, deadline=None)
@given(
    lengths=st.lists(st.integers(0, 20), max_size=80),
    buckets=st.sets(st.integers(0, 20), max_size=4).map(sorted),
    batch_size=st.integers(1, 9),
    max_tokens=st.none() | st.integers(24, 90),
    pad_to_multiple=st.sampled_from([1, 8]),
)
def test_each_element_is_yielded_once_within_batch_limits(
    lengths, buckets, batch_size, max_tokens, pad_to_multiple
):
    elements = [(np.full(length, index + 1), index) for index, length in enumerate(lengths)]
    options = {"max_tokens": max_tokens, "pad_to_multiple": pad_to_multiple, "return_lengths": True}
    yielded = []
    for (tokens, ids), (batch_lengths, _) in tfq.bucket_by_length(
        elements, buckets, batch_size, **options
    ):
        assert 0 < len(ids) <= batch_size
        assert tokens.size <= (max_tokens or np.inf)
        assert len(set(np.searchsorted(buckets, batch_lengths))) == 1
        assert (
            tokens == (ids + 1)[:, None] * (np.arange(tokens.shape[1]) < batch_lengths[:, None])
        ).all()
        yielded += zip(ids, batch_lengths, strict=True)
    assert sorted(yielded) == list(enumerate(lengths))


def test_partial_batches_are_yielded_last():
    batches = tfq.bucket_by_length([[1] * length for length in (1, 5, 2, 6, 1)], [3], 2)
    assert [batch.shape for batch in batches] == [(2, 2), (2, 6), (1, 1)]


def test_elements_before_failure_are_yielded():
    batches = tfq.bucket_by_length([[1], [0.5]], [3], 2)
    assert next(batches).tolist() == [[1]]
    with pytest.raises(TypeError):
        next(batches)


def test_abandoned_iterator_releases_pending_elements():
    item = {1}
    reference = weakref.ref(item)
    next(tfq.bucket_by_length([([1] * 9, item), ([1], 0), ([1], 0)], [3], 2))
    del item
    assert reference() is None


def test_elements_without_padded_axis_are_rejected():
    with pytest.raises(InvalidArgumentError, match="a component to pad"):
        next(tfq.bucket_by_length([1], [3], 2))
