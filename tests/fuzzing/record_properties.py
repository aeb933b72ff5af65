"""Properties of record parsing that hold for any bytes, for the seeded tests and the fuzzer."""

import gzip
import struct
import zlib
from contextlib import suppress

import fsspec
import numpy as np
from support.datasets import collect_records_and_errors
from support.records import COMPRESSIONS, compute_checksum, make_header

from tfqueues import records
from tfqueues.errors import DataLossError, InvalidArgumentError

DTYPES = {"i": "int64", "f": "float32", "s": "string"}
FEATURE_FACTORIES = [
    lambda dtype: records.FixedLenFeature([], dtype),
    lambda dtype: records.FixedLenFeature([2], dtype, ["a", "b"] if dtype == "string" else [1, 2]),
    records.VarLenFeature,
    lambda dtype: records.FixedLenSequenceFeature([2], dtype, allow_missing=True),
]
SCHEMAS = [
    {name: make_feature(dtype)}
    for name, dtype in DTYPES.items()
    for make_feature in FEATURE_FACTORIES
]
SEQUENCE_SCHEMAS = [
    schema for schema in SCHEMAS if not isinstance(*schema.values(), records.FixedLenFeature)
]
ROWS = [
    {"i": [-1, 300], "f": [0.5, 2.0], "s": [b"", b"text"]},
    {"i": 1, "f": 1.0, "s": b"x", "a/longer/name": [], "": np.arange(40)},
]


def make_seed_inputs():
    examples = list(map(records.serialize_example, ROWS))
    steps = {name: [value] * 2 for name, value in ROWS[0].items()}
    file = b"".join(
        make_header(len(record)) + record + compute_checksum(record) for record in examples
    )
    sequence = records.serialize_sequence_example(ROWS[1], steps)
    return [*examples, sequence, file, gzip.compress(file, mtime=0), zlib.compress(file)]


def check_example(data):
    """Assert that `data` is either rejected, or parsed to values that round-trip."""
    for schema in SCHEMAS:
        with suppress(InvalidArgumentError):
            records.parse_example([data, data], schema)
    for schema in SEQUENCE_SCHEMAS:
        with suppress(InvalidArgumentError):
            records.parse_sequence_example([data, b"", data], None, schema)
    try:
        decoded = records.decode_example(data)
    except InvalidArgumentError:
        return None
    decoded_again = records.decode_example(records.serialize_example(decoded))
    assert to_comparable(decoded_again) == to_comparable(decoded)
    return decoded


def to_comparable(decoded):
    return {
        name: values.tolist() if values.dtype.hasobject else values.tobytes()
        for name, values in decoded.items()
    }


def check_file(data):
    """Assert that reading terminates, with the results of `iter_expected_records`."""
    fsspec.filesystem("memory").pipe("/fuzzed", data)
    for compression in COMPRESSIONS:
        actual = collect_records_and_errors(records.TFRecordReader("memory://fuzzed", compression))
        assert all(isinstance(outcome, bytes | DataLossError) for outcome in actual)
        if compression is None:
            assert [outcome if isinstance(outcome, bytes) else None for outcome in actual] == list(
                iter_expected_records(data)
            )


def iter_expected_records(data):
    """Yield each payload in `data`, or None for each error, as a reference implementation."""
    while data:
        (length,) = struct.unpack("<Q", data[:8].ljust(8))
        if data[:12] != make_header(length) or len(data) < length + 16:
            yield None
            return
        payload = data[12 : 12 + length]
        yield payload if data[12 + length : 16 + length] == compute_checksum(payload) else None
        data = data[16 + length :]


def check_file_with_valid_header(data):
    """Also check `data` with a valid first length checksum, which a fuzzer would not find."""
    check_file(data)
    check_file(data[:8] + compute_checksum(data[:8]) + data[12:])
