"""TFRecord files and Examples match TensorFlow's, on seeded inputs."""

import numpy as np
import pytest
from support.records import COMPRESSIONS, make_random_records, write_records
from support.tensorflow_results import assert_same_features

from tfqueues import records as tfq_records

tf = pytest.importorskip("tensorflow")
DTYPES = ["int64", "float32", "string"]


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("records", [[], make_random_records(3)], ids=len)
def test_each_library_reads_files_of_the_other(tmp_path, compression, records):
    tfq_path, tf_path = tmp_path / "tfqueues", tmp_path / "tensorflow"
    write_records(tfq_path, records, compression)
    with tf.io.TFRecordWriter(str(tf_path), compression) as writer:
        for record in records:
            writer.write(record)
    assert list(tf.data.TFRecordDataset(tfq_path, compression).as_numpy_iterator()) == records
    assert list(tfq_records.TFRecordReader(tf_path, compression)) == records
    assert compression or tfq_path.read_bytes() == tf_path.read_bytes()


def draw_values(rng, dtype, count):
    if dtype == "int64":
        return rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)
    if dtype == "float32":
        return rng.normal(size=count).astype(np.float32)
    return np.array([rng.bytes(rng.integers(200)) + b"\0" for _ in range(count)], object)


def make_feature_proto(array):
    field_name = {"i": "int64_list", "f": "float_list", "O": "bytes_list"}[array.dtype.kind]
    return tf.train.Feature(**{field_name: {"value": array.tolist()}})


def make_features_proto(row):
    return tf.train.Features(
        feature={name: make_feature_proto(array) for name, array in row.items()}
    )


def draw_row(rng):
    row = {}
    for dtype in DTYPES:
        row[f"scalar/{dtype}"] = draw_values(rng, dtype, 1)
        for name, count in ("grid", 6), ("any", rng.integers(5)), ("pairs", 2 * rng.integers(4)):
            if rng.random() < 0.7:
                row[f"{name}/{dtype}"] = draw_values(rng, dtype, count)
    return row


def make_feature_specs(library, padded=True):
    features, rng = {}, np.random.default_rng(0)
    for name in DTYPES:
        dtype, default = tf.as_dtype(name), draw_values(rng, name, 6).reshape(2, 3)
        features[f"scalar/{name}"] = library.FixedLenFeature([], dtype)
        features[f"grid/{name}"] = library.FixedLenFeature([2, 3], dtype, default)
        features[f"any/{name}"] = library.VarLenFeature(dtype)
        if padded:
            features[f"pairs/{name}"] = library.FixedLenSequenceFeature(
                [2], dtype, True, default[0, 0]
            )
    return features


@pytest.mark.parametrize("count", [0, 1, 40])
def test_example_serialization_and_parsing_match(count):
    rng = np.random.default_rng(count)
    rows = [draw_row(rng) for _ in range(count)]
    messages = [tf.train.Example(features=make_features_proto(row)) for row in rows]
    tfq_serialized = list(map(tfq_records.serialize_example, rows))
    assert list(map(tf.train.Example.FromString, tfq_serialized)) == messages
    assert list(map(len, tfq_serialized)) == [message.ByteSize() for message in messages]
    tf_serialized = [message.SerializeToString() for message in messages]
    joined = [a + b for a, b in zip(tfq_serialized, reversed(tf_serialized), strict=True)]
    for records in tfq_serialized, tf_serialized, joined:
        batch = tf.constant(records, tf.string)
        expected = tf.io.parse_example(batch, make_feature_specs(tf.io))
        assert_same_features(
            tfq_records.parse_example(batch, make_feature_specs(tfq_records)), expected
        )
    for record in tf_serialized[:5]:
        expected = tf.io.parse_single_example(record, make_feature_specs(tf.io))
        assert_same_features(
            tfq_records.parse_single_example(record, make_feature_specs(tfq_records)), expected
        )


def make_sequence_specs(library):
    lists = {}
    for name in DTYPES:
        dtype = tf.as_dtype(name)
        lists[f"dense/{name}"] = library.FixedLenSequenceFeature([2], dtype, allow_missing=True)
        lists[f"sparse/{name}"] = library.VarLenFeature(dtype)
    return make_feature_specs(library, padded=False), lists


@pytest.mark.parametrize("count", [1, 30])
def test_sequence_example_serialization_and_parsing_match(count):
    rng, records = np.random.default_rng(count), []
    for _ in range(count):
        context, lists = draw_row(rng), {}
        for name in make_sequence_specs(tfq_records)[1]:
            layout, dtype = name.split("/")
            sizes = rng.integers(0, 4, rng.integers(5))
            if rng.random() < 0.8:
                lists[name] = [
                    draw_values(rng, dtype, 2 if layout == "dense" else n) for n in sizes
                ]
        protos = {
            name: {"feature": list(map(make_feature_proto, steps))} for name, steps in lists.items()
        }
        message = tf.train.SequenceExample(
            context=make_features_proto(context), feature_lists={"feature_list": protos}
        )
        tfq_record = tfq_records.serialize_sequence_example(context, lists)
        assert tf.train.SequenceExample.FromString(tfq_record) == message
        records += [tfq_record, message.SerializeToString()]
    assert_same_features(
        tfq_records.parse_sequence_example(records, *make_sequence_specs(tfq_records)),
        tf.io.parse_sequence_example(records, *make_sequence_specs(tf.io)),
    )
    for record in records[:6]:
        assert_same_features(
            tfq_records.parse_single_sequence_example(record, *make_sequence_specs(tfq_records)),
            tf.io.parse_single_sequence_example(record, *make_sequence_specs(tf.io)),
        )


@pytest.mark.parametrize(
    "value", [[], np.zeros(0, np.int64), np.zeros(0, np.float32), 1, 1.0, [1, 2]], ids=repr
)
@pytest.mark.parametrize(
    "make_spec",
    [
        lambda library: library.FixedLenFeature([], tf.int64),
        lambda library: library.FixedLenFeature([], tf.int64, 5),
        lambda library: library.VarLenFeature(tf.int64),
        lambda library: library.FixedLenSequenceFeature([2], tf.int64, True),
    ],
)
def test_both_libraries_reject_the_same_examples(value, make_spec):
    records = [tfq_records.serialize_example({"x": value})]
    try:
        expected = tf.io.parse_example(records, {"x": make_spec(tf.io)})
    except tf.errors.InvalidArgumentError:
        with pytest.raises(ValueError, match="feature 'x'"):
            tfq_records.parse_example(records, {"x": make_spec(tfq_records)})
    else:
        assert_same_features(
            tfq_records.parse_example(records, {"x": make_spec(tfq_records)}), expected
        )
