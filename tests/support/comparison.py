"""Exact comparisons, and a value of every type that a checkpoint file stores."""

import collections
import dataclasses
import struct
from collections.abc import Mapping

import ml_dtypes
import numpy as np

Point = collections.namedtuple("Point", "x y")


def make_object_array(*items):
    return np.fromiter(items, object, len(items))


def make_value_of_every_type():
    """Return the contents of the version 1 fixture files. The value must not change."""
    record = np.dtype([("id", ">i2"), ("at", ml_dtypes.bfloat16, (2,))], align=True)
    return {
        "plain": [None, True, 0, -(2**200), 0.1, -0.0, float("-inf"), "é\0\ud83d\ude00", b"\0\xff"],
        7: (Point(1, [2]), (), [], {}, {2**70: 1, "1": 2, 1: 3}),
        "scalars": [np.int8(-3), np.float64(2), np.True_, np.str_("a\0"), np.bytes_(b"a\0")],
        "arrays": [
            np.arange(24, dtype=">u2").reshape(2, 3, 4).T[::2],
            np.array(2.5j),
            np.zeros((3, 0), np.float16),
            np.array(["2024-02-29", "NaT"], "M8[D]"),
            np.array(["ab", "ç"]),
            np.array(["ab", "ç\0"], np.dtypes.StringDType()),
            np.arange(3).astype(ml_dtypes.float8_e5m2),
            ml_dtypes.int4(-2),
            np.ones(2, record),
            make_object_array(b"a\0", "b", None, [np.ones(2)]).reshape(2, 2),
        ],
    }


def to_comparable(value):
    """Return a copy that is equal only for equal structures, types, dtypes, shapes and data."""
    if isinstance(value, Exception):
        return type(value), str(value), getattr(value, "__notes__", None)
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.shape, value.tolist()
    if dataclasses.is_dataclass(value):
        return type(value), to_comparable(vars(value))
    if isinstance(value, Mapping):
        return {key: to_comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [to_comparable(item) for item in value]
    return type(value), value


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.names:
            for name in expected.dtype.names:
                assert_same(actual[name], expected[name])
        elif expected.dtype.hasobject:
            assert_same(actual.tolist(), expected.tolist())
        else:
            assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected)
    else:
        assert actual == expected
