"""Comparison of tfqueues' results with TensorFlow's, or with NumPy values that stand for them."""

import ml_dtypes
import numpy as np

import tfqueues as tfq


def as_numpy(tensor):
    if not hasattr(tensor, "numpy"):
        return np.asarray(tensor, object if type(tensor) is bytes else None)
    return np.asarray(tensor.numpy(), object if tensor.dtype == "string" else None)


def zip_leaves(actual, expected):
    """Yield the pairs of corresponding leaves, and assert that the structures are equal."""
    if isinstance(actual, tfq.records.SparseTensor) and hasattr(expected, "dense_shape"):
        expected = expected.indices, expected.values, expected.dense_shape
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            yield from zip_leaves(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple)
        for pair in zip(actual, expected, strict=True):
            yield from zip_leaves(*pair)
    else:
        yield actual, expected


def assert_same_values(actual, expected, **tolerance):
    """Assert equal structures, shapes and values, and equal dtypes where `actual` has one."""
    for actual_leaf, expected_leaf in zip_leaves(actual, expected):
        expected_array = as_numpy(expected_leaf)
        if expected_array.dtype.names:  # TensorFlow's quantized dtypes are records of one integer.
            expected_array = expected_array[expected_array.dtype.names[0]]
        if isinstance(actual_leaf, np.ndarray | np.generic):
            assert actual_leaf.dtype == expected_array.dtype
        is_object = expected_array.dtype.hasobject
        arrays = [np.asarray(actual_leaf, object if is_object else None), expected_array]
        assert arrays[0].shape == arrays[1].shape
        if expected_array.dtype == ml_dtypes.bfloat16:
            arrays = [array.astype("f4") for array in arrays]
        if tolerance and arrays[1].dtype.kind == "f":
            np.testing.assert_allclose(*(array.astype("f8") for array in arrays), **tolerance)
        else:
            np.testing.assert_array_equal(*arrays)


def assert_same_arrays(actual, expected, **tolerance):
    """Also assert that each leaf of `actual` is an array, even if its rank is 0."""
    assert all(type(leaf) is np.ndarray for leaf, _ in zip_leaves(actual, expected))
    assert_same_values(actual, expected, **tolerance)


def assert_same_features(actual, expected):
    """Also assert that each leaf of `actual` has the type that `Tensor.numpy` returns."""
    for leaf, other in zip_leaves(actual, expected):
        assert type(leaf) is type(other.numpy() if hasattr(other, "numpy") else other)
    assert_same_values(actual, expected)
