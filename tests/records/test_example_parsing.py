"""Serializing and parsing Examples and SequenceExamples."""

import pickle
import struct
import sys

import numpy as np
import pytest
from support.tensorflow_results import assert_same_features

from tfqueues.errors import InvalidArgumentError
from tfqueues.records import (
    FixedLenFeature,
    FixedLenSequenceFeature,
    SparseTensor,
    VarLenFeature,
    decode_example,
    parse_example,
    parse_sequence_example,
    parse_single_example,
    parse_single_sequence_example,
    serialize_example,
    serialize_sequence_example,
)


def encode_field(number, *parts):
    body = b"".join(parts)
    return bytes([number << 3 | 2, len(body)]) + body


def encode_example(feature, name=b"x"):
    return encode_field(1, encode_field(1, encode_field(1, name), encode_field(2, feature)))


def make_object_array(*items):
    return np.array(items, object)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (True, np.array([1])),
        ([-(2**63), 2**63 - 1], np.array([-(2**63), 2**63 - 1])),
        (-(2**63), np.array([-(2**63)])),
        (np.arange(6, dtype=np.uint8).reshape(2, 3).T, np.array([0, 3, 1, 4, 2, 5])),
        (np.arange(4)[::2], np.array([0, 2])),
        (np.arange(2).astype(">i8"), np.array([0, 1])),
        (np.float64(0.1), np.float32([0.1])),
        ([0.1, -1e40], np.float32([0.1, -np.inf])),
        ([b"a\0", b""], make_object_array(b"a\0", b"")),
        ([1, 2.5], np.float32([1, 2.5])),
        ([np.int32(1), np.float16(2)], np.float32([1, 2])),
        (float("nan"), np.float32([np.nan])),
        ("é", make_object_array("é".encode())),
        ([b"a\0", "b", b""], make_object_array(b"a\0", b"b", b"")),
        (np.array(["a", "bc"]), make_object_array(b"a", b"bc")),
        (np.zeros(0, np.int32), np.zeros(0, np.int64)),
        ([], np.zeros(0, np.float32)),
    ],
)
def test_value_type_selects_list_kind(value, expected):
    assert_same_features(decode_example(serialize_example({"x": value})), {"x": expected})


def test_unsupported_values_are_rejected():
    cyclic_list = []
    cyclic_list.append(cyclic_list)
    too_large = 2**63, np.uint64(2**63), [-1, 2**63]
    for value in *too_large, None, 1j, [[1], [2, 3]], ["a", 1], {"a": 1}, cyclic_list:
        with pytest.raises((TypeError, InvalidArgumentError), match="Feature 'x'"):
            serialize_example({"x": value})
    with pytest.raises(TypeError, match="a str for each name"):
        serialize_example({1: 1})
    with pytest.raises(TypeError, match="expected steps"):
        serialize_sequence_example({}, {"x": "text"})


def test_batch_is_parsed_with_defaults():
    features = {
        "grid": FixedLenFeature((2, 1), "int64", default_value=[7, 8]),
        "name": FixedLenFeature((), "string", default_value="none"),
        "tags": VarLenFeature(np.float32),
        "pairs": FixedLenSequenceFeature([2], "int64", allow_missing=True, default_value=-1),
    }
    rows = [{"grid": [1, 2], "tags": [0.5, 1.5], "other": 1}, {"name": "b", "pairs": [3, 4]}]
    records = list(map(serialize_example, rows))
    parsed = parse_example(records, pickle.loads(pickle.dumps(features)))
    expected = {
        "grid": np.array([[[1], [2]], [[7], [8]]]),
        "name": make_object_array(b"none", b"b"),
        "tags": SparseTensor(np.array([[0, 0], [0, 1]]), np.float32([0.5, 1.5]), np.array([2, 2])),
        "pairs": np.array([[[-1, -1]], [[3, 4]]]),
    }
    assert_same_features(parsed, expected)
    assert parsed["tags"].to_dense(9).tolist() == [[0.5, 1.5], [9, 9]]
    assert parse_single_example(records[1], features)["name"] == b"b"
    assert parse_example([], features)["grid"].shape == (0, 2, 1)


def test_parsing_leaks_no_references():
    default = bytes(100)
    features = {"x": FixedLenFeature([2], bytes, [default, default])}
    record = serialize_example({"y": 1})
    stored_default = features["x"]._default[0]
    before = sys.getrefcount(stored_default), sys.getrefcount(record)
    parse_example([record] * 10, features)
    assert (sys.getrefcount(stored_default), sys.getrefcount(record)) == before


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (FixedLenFeature([2], "int64"), "Example 1, feature 'x': expected 2 values, got 3"),
        (VarLenFeature("float32"), "Example 0, feature 'x': expected float32, got int64"),
        (FixedLenSequenceFeature([2], "int64"), "Example 1.*a multiple of 2 values, got 3"),
        (FixedLenSequenceFeature([], "int64"), "Example 2.*missing, and allow_missing is false"),
    ],
)
def test_parse_error_names_example_and_feature(feature, message):
    records = [serialize_example(row) for row in ({"x": [1, 2]}, {"x": [1, 2, 3]}, {})]
    with pytest.raises(InvalidArgumentError, match=message):
        parse_example(records, {"x": feature})


def test_invalid_arguments_are_rejected():
    features, record = {"x": FixedLenFeature([], "int64")}, serialize_example({"x": 0})
    for call, message in [
        (lambda: FixedLenFeature([], "int32"), "float32 or int64, got int32"),
        (lambda: FixedLenFeature([None], "int64"), "use VarLenFeature"),
        (lambda: FixedLenFeature([2**50], "int64"), "under 1 TiB"),
        (lambda: FixedLenFeature([2], "int64", 0), "must have 2"),
        (lambda: FixedLenFeature([], "int64", 0.5), "default_value"),
        (lambda: parse_example([record], {}), "empty"),
        (lambda: parse_example([record], {"x": "int64"}), "FixedLenFeature"),
        (lambda: parse_example([record, 1], features), "Record 1 must be bytes"),
        (lambda: parse_example(np.array([record]), features), "dtype=object"),
        (lambda: parse_example([record, b""], features), "missing, and has no default"),
        (lambda: parse_example([record, record[:-1]], features), "Example 1: the record is not"),
        (lambda: parse_single_example([record], features), "a batch of 1"),
        (lambda: parse_sequence_example([record], None, features), "FixedLenSequenceFeature"),
    ]:
        with pytest.raises((TypeError, InvalidArgumentError), match=message):
            call()


def test_all_valid_wire_encodings_are_parsed():
    unknown = b"\x78\x05" + b"\x79" + bytes(8) + encode_field(9, b"?")
    integers = encode_field(3, b"\x08\x01", unknown, encode_field(1, b"\x02\x03")) + encode_field(
        3, b"\x08\x04"
    )
    floats = encode_field(
        2, b"\x0d" + struct.pack("<f", 1.5), encode_field(1, struct.pack("<f", 2))
    )
    value_first = encode_field(
        1, encode_field(1, encode_field(2, floats), unknown, encode_field(1, b"y"))
    )
    record = encode_example(floats) + unknown + encode_example(unknown + integers) + value_first
    assert_same_features(decode_example(record), {"x": np.arange(1, 5), "y": np.float32([1.5, 2])})


def test_many_long_feature_names_are_parsed():
    row = {f"image/object/{index}/é/bounding_box": index for index in range(3000)}
    features = dict.fromkeys(row, FixedLenFeature([], "int64"))
    assert parse_single_example(serialize_example(row), features) == row


def test_sequence_examples_are_parsed():
    records = [
        serialize_sequence_example({"id": 1}, {"xy": np.ones((2, 2)), "words": [["a"], [], "b"]}),
        serialize_sequence_example({"id": 2}, {"xy": [[2, 3], [4, 0.5], [6, 7]]}),
    ]
    sequence_features = {
        "xy": FixedLenSequenceFeature([2], "float32"),
        "words": VarLenFeature("string"),
    }
    context, parsed, lengths = parse_sequence_example(
        records, {"id": FixedLenFeature([], "int64")}, sequence_features
    )
    assert context["id"].tolist() == [1, 2]
    assert parsed["xy"].tolist() == [[[1, 1], [1, 1], [0, 0]], [[2, 3], [4, 0.5], [6, 7]]]
    assert parsed["words"].to_dense().tolist() == [[[b"a"], [b""], [b"b"]], [[b""]] * 3]
    assert_same_features(lengths, {"xy": np.array([2, 3])})
    assert parse_single_sequence_example(records[0], None, sequence_features)[1]["xy"].shape == (
        2,
        2,
    )
    records.append(serialize_sequence_example(None, {"xy": [[1.0, 2.0], [3.0]]}))
    with pytest.raises(InvalidArgumentError, match="Example 2, feature list 'xy', step 1: exp"):
        parse_sequence_example(records, None, sequence_features)
    with pytest.raises(InvalidArgumentError, match=r"Example 1, feature list 'xy'.*missing"):
        parse_sequence_example([records[0], b""], None, sequence_features)
