"""`read_jsonl`: values, line formats, compression, errors and limits."""

import bz2
import gzip
import json
import lzma
import random
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import check_resumes, collect_outcomes, to_comparable
from support.shard_files import collect_partitions, read_results, write_jsonl

from tfqueues.data import read_jsonl
from tfqueues.data._kernels.json_lines import parse_lines
from tfqueues.data._readers.shards import jsonl, streams
from tfqueues.errors import DataLossError, InvalidArgumentError

pytest.importorskip("fsspec")
msgspec = pytest.importorskip("msgspec")
pytest.importorskip("zlib_ng")
zstd = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

COMPRESSORS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}
MIXED_LINES = (
    b'\xef\xbb\xbf{"id": 0, "tokens": [1, 2]}\r\n\r\n{"id": 1}\r{"id": oops}\n \t\n'
    b'{"id": 2, "text": "\xc3\xa9 \\" [1] NaN"}\r\n[3]\n{"id": "\xff"}\n  {"id": 3}  '
)


@pytest.fixture(params=[1, 7, 64])
def chunk_bytes(request, monkeypatch):
    monkeypatch.setattr(jsonl, "CHUNK_BYTES", request.param)


def convert_expected(value):
    """Apply the documented rule to a result of `json.loads`."""
    if isinstance(value, dict):
        return {key: convert_expected(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    types = set(map(type, value))
    if types == {int} and all(-(2**63) <= item < 2**63 for item in value):
        return np.array(value, np.int64)
    if types in ({float}, {int, float}) and all(
        type(item) is float or abs(item) <= 2**53 for item in value
    ):
        return np.array(value, np.float64)
    items = list(map(convert_expected, value))
    if set(map(type, items)) == {np.ndarray} and len({item.shape for item in items}) == 1:
        numbers = convert_expected(np.array(value, object).ravel().tolist())
        if isinstance(numbers, np.ndarray):
            return numbers.reshape(len(items), *items[0].shape)
    return items


def parse_expected(line):
    try:
        value = json.loads(line)
    except ValueError:
        return []
    return [convert_expected(value)] if isinstance(value, dict) else []


def test_batch_of_matrices_has_the_batch_axis_first(tmp_path):
    boxes = [[[1, 2], [3.5, 4], [5, 6]], [[7, 8]]]
    path = write_jsonl(tmp_path / "boxes", [{"boxes": matrix} for matrix in boxes])
    [batch] = read_jsonl(path).padded_batch(2)
    assert batch["boxes"].tolist() == [boxes[0], [[7, 8], [0, 0], [0, 0]]]


def test_matrix_stays_a_list_if_float64_would_round_an_integer(tmp_path):
    [row] = read_jsonl(write_jsonl(tmp_path / "matrix", [{"x": [[-(2**53) - 1], [0.5]]}]))
    assert [vector.tolist() for vector in row["x"]] == [[-(2**53) - 1], [0.5]]


def test_values_depend_only_on_their_line(tmp_path):
    rows = [
        {"value": 1, "date": "2024-01-02"},
        {"value": 2.5, "nested": {"tokens": [1, -2], "tags": ["a"], "empty": []}},
        {"value": None, "matrix": [[1, 2], [3]], "flags": [True, False]},
        {"value": 2**70, "large": [2**63 - 1, -(2**63)], "larger": [2**63]},
        {"value": [1, 2.5], "inexact": [2**53 + 1, 0.5], "gap": [1, None]},
        {},
    ]
    expected = [
        rows[0],
        {"value": 2.5, "nested": {"tokens": np.array([1, -2]), "tags": ["a"], "empty": []}},
        rows[2] | {"matrix": [np.array([1, 2]), np.array([3])]},
        rows[3] | {"large": np.array([2**63 - 1, -(2**63)])},
        rows[4] | {"value": np.array([1, 2.5])},
        {},
    ]
    for step in (1, -1):
        dataset = read_jsonl(write_jsonl(tmp_path / "a.jsonl", rows[::step]))
        assert to_comparable(list(dataset)) == to_comparable(expected[::step])


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('a"\\[]{}N1, é', max_size=4),
    lambda children: (
        st.lists(children, max_size=3)
        | st.lists(st.integers(), max_size=3)
        | st.dictionaries(st.text('aN"', max_size=2), children, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(json_values, st.sampled_from([(",", ":"), (", ", ": "), (" ,\t", " : ")]))
def test_values_agree_with_the_standard_library(value, separators):
    line = json.dumps({"value": value}, separators=separators, ensure_ascii=False)
    rows, _ = parse_lines(f"{line}\n{line}".encode(), 64, msgspec.json.decode, False)
    assert repr(to_comparable(rows)) == repr(to_comparable(2 * parse_expected(line)))


def test_mutated_lines_agree_with_the_standard_library():
    rng = random.Random(0)
    template = '{"a":[1,-20, 3],"N":NaN,"b":[[0],[1e3,2]],"c":"\\\\","a":[7],"d":[-Infinity,[9]]}'
    strict_template = template.replace("NaN", "0.1").replace("-Infinity", "-0")
    fragments = [*'[]{},:"\\-0 1.eN', "", "NaN", "[5]", "9" * 19, "9" * 20, "e999", "\\ud800"]
    for _ in range(10_000):
        characters = list(rng.choice([template, strict_template]))
        for _ in range(rng.randint(1, 2)):
            characters[rng.randrange(len(characters))] = rng.choice(fragments)
        line = "".join(characters)[: rng.choice([None, None, rng.randrange(2, len(template))])]
        rows, _ = parse_lines(line.encode(), 64, msgspec.json.decode, False)
        assert repr(to_comparable(rows)) == repr(to_comparable(parse_expected(line))), line


def test_mutated_long_arrays_agree_with_the_standard_library():
    rng = random.Random(0)
    fragments = [*"[],-0 \t/:.e", "", "é", "00", "9" * 9, '],"c":[']
    for _ in range(2000):
        digit_count = rng.choice([1, 5, 8, 9])
        items = [
            rng.randrange(10 ** rng.randint(1, digit_count)) for _ in range(rng.randint(7, 90))
        ]
        separators = rng.choice([(",", ":"), (", ", ": ")])
        characters = list(json.dumps({"a": items, "b": [1, 2, 3]}, separators=separators))
        if rng.random() < 0.8:
            characters[rng.randrange(len(characters))] = rng.choice(fragments)
        line = "".join(characters)
        rows, _ = parse_lines(line.encode(), 64, msgspec.json.decode, False)
        assert to_comparable(rows) == to_comparable(parse_expected(line)), line


def test_line_endings_blank_lines_and_errors(tmp_path, chunk_bytes):
    (path := tmp_path / "a.jsonl").write_bytes(MIXED_LINES)
    results = read_results(read_jsonl(path))
    assert [row["id"] for row in results if isinstance(row, dict)] == [0, 1, 2, 3]
    assert results[3]["text"] == 'é " [1] NaN'
    for index, message in [
        (2, "line 4: Expecting value at column 8"),
        (4, "line 7: the line starts with '[3]'"),
        (5, "line 8: the line is not UTF-8"),
    ]:
        assert type(results[index]) is InvalidArgumentError
        assert str(results[index]).startswith(f"{path}, {message}")


@pytest.mark.parametrize("suffix", ["jsonl", "gz"])
def test_resumes_at_every_position(tmp_path, chunk_bytes, suffix):
    (path := tmp_path / f"a.{suffix}").write_bytes(COMPRESSORS.get(suffix, bytes)(MIXED_LINES))
    outcomes = check_resumes(
        lambda: read_jsonl([path, path]), lambda: read_jsonl([path, path], workers=0)
    )
    assert len(outcomes) == 14


def test_partitions_cover_each_line_once(tmp_path, chunk_bytes):
    (tmp_path / "a.jsonl").write_bytes(MIXED_LINES)
    (tmp_path / "b.jsonl").write_bytes(b"")
    (tmp_path / "c.jsonl").write_bytes(gzip.compress(MIXED_LINES))
    dataset = read_jsonl(tmp_path / "*", workers=0)
    expected = collect_partitions(dataset, 1)
    assert len(expected) == 14
    for count in (2, 3, 11, 300):
        assert collect_partitions(dataset, count) == expected


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_concatenated_compressed_streams(tmp_path, suffix):
    compress = COMPRESSORS[suffix]
    path = tmp_path / f"a.jsonl.{suffix}"
    path.write_bytes(compress(b'{"id": 0}\n{"id"') + compress(b"") + compress(b": 1}\n"))
    assert list(read_jsonl(path)) == [{"id": 0}, {"id": 1}]
    assert read_jsonl(path).stage.partition(2, 0) is None


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("damage", ["truncated", "corrupt"])
def test_invalid_stream_ends_only_its_file(tmp_path, monkeypatch, suffix, damage):
    monkeypatch.setattr(streams, "_PIECE_BYTES", 16)
    compress = COMPRESSORS[suffix]
    tail = compress(b'{"id": 2}\n')[:12] if damage == "truncated" else b"\x07" * 30
    (path := tmp_path / "a").write_bytes(compress(b'{"id": 0}\n{"id": 1}\n{"id"') + tail)
    write_jsonl(tmp_path / "b", [{"id": 3}])
    first, second, error, last = read_results(read_jsonl(tmp_path / "*"))
    assert [first, second, last] == [{"id": 0}, {"id": 1}, {"id": 3}]
    assert type(error) is DataLossError
    assert str(error).startswith(f"{path}, line 3: ")
    assert f"stream is {damage}" in str(error)
    check_resumes(lambda: read_jsonl(tmp_path / "*"))


def test_columns_and_defaults(tmp_path):
    rows = [{"b": 1, "a": 2, "c": 3}, {"a": 4, "b": None}, {"b": 5}, {"a": None}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    first, second, error, last = read_results(read_jsonl(path, ["a", "b"], defaults={"b": []}))
    assert list(first.items()) == [("a", 2), ("b", 1)]
    assert [second, last] == [{"a": 4, "b": []}, {"a": None, "b": []}]
    assert second["b"] is not last["b"]
    assert "line 3: the object has no key 'a', only ['b']" in str(error)


def test_line_limit(tmp_path, chunk_bytes, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_LINE_BYTES", 100)
    rows = [{"text": "x" * (size - 12)} for size in (100, 101, 20, 500, 500, 20, 101)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    path.write_bytes(path.read_bytes().rstrip())
    outcomes = check_resumes(lambda: read_jsonl(path, workers=0))
    messages = [outcome[1] for outcome in outcomes if not isinstance(outcome, dict)]
    assert len(outcomes) == len(rows)
    assert messages == [
        f"{path}, line {line}: the line is longer than 100 bytes." for line in (2, 4, 5, 7)
    ]


def test_nesting_and_digit_limits(tmp_path):
    lines = ['{"a":' * depth + "1" + "}" * depth for depth in (64, 65, 100_000)]
    lines += ['{"a": ' + "9" * 5000 + "}", lines[0]]
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    outcomes = check_resumes(lambda: read_jsonl(path))
    assert outcomes[0] == outcomes[4] == to_comparable(json.loads(lines[0]))
    assert "line 2: the object is nested 65 levels deep, and the limit is 64" in outcomes[1][1]
    assert "nested 100000 levels" in outcomes[2][1]
    assert "line 4: Exceeds the limit" in outcomes[3][1]


def test_utf16_is_one_error(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"id": 0}\n{"id": 1}\n', "utf-16")
    ((error_type, message, _),) = collect_outcomes(iter(read_jsonl(path)))
    assert error_type is InvalidArgumentError
    assert "UTF-16" in message
