"""`read_parquet`: types, nulls, schemas, row groups and corrupt data."""

import datetime
import decimal

import numpy as np
import pytest
from support.datasets import check_resumes, collect_outcomes, to_comparable
from support.shard_files import collect_partitions, read_results, write_parquet

from tfqueues.data import UNKNOWN_CARDINALITY, Dataset, read_parquet
from tfqueues.data._readers.shards import parquet, parquet_file
from tfqueues.errors import DataLossError, InvalidArgumentError

pytest.importorskip("fsspec")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

MOMENT = datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.UTC)
IMAGE = {"bytes": b"\0x", "path": None}
# The Arrow type, a value to write, and the value that is read.
TYPE_CASES = {
    "bool": (pa.bool_(), True, np.True_),
    "int": (pa.int64(), 2**63 - 1, np.int64(2**63 - 1)),
    "uint": (pa.uint8(), 200, np.uint8(200)),
    "float": (pa.float32(), 0.5, np.float32(0.5)),
    "string": (pa.string(), "é", "é"),
    "large_string": (pa.large_string(), "", ""),
    "string_view": (pa.string_view(), "a", "a"),
    "half": (pa.float16(), np.float16(2), np.float16(2)),
    "duration": (pa.duration("s"), 3, np.timedelta64(3, "s")),
    "extension": (pa.uuid(), bytes(16), bytes(16)),
    "null": (pa.null(), None, None),
    "categories": (pa.list_(pa.dictionary(pa.int8(), pa.string())), ["a"], ["a"]),
    "binary": (pa.binary(), b"\xff\0", b"\xff\0"),
    "fixed_binary": (pa.binary(2), b"a\0", b"a\0"),
    "dictionary": (pa.dictionary(pa.int8(), pa.string()), "cat", "cat"),
    "decimal": (pa.decimal128(30, 2), decimal.Decimal("0.10"), decimal.Decimal("0.10")),
    "date": (pa.date32(), MOMENT.date(), np.datetime64("2024-01-02")),
    "time": (pa.time32("ms"), datetime.time(0, 0, 2), np.timedelta64(2000, "ms")),
    "timestamp": (pa.timestamp("us", "Asia/Tokyo"), MOMENT, np.datetime64("2024-01-02T03", "us")),
    "tokens": (pa.list_(pa.uint16()), [1, 2], np.array([1, 2], np.uint16)),
    "empty": (pa.large_list(pa.int32()), [], np.array([], np.int32)),
    "vector": (pa.list_(pa.float32(), 2), [1, 2], np.array([1, 2], np.float32)),
    "words": (pa.list_(pa.string()), ["a", None], ["a", None]),
    "matrix": (pa.list_(pa.list_(pa.int8())), [[1, 2], [3, 4]], np.int8([[1, 2], [3, 4]])),
    "boxes": (pa.list_(pa.list_(pa.float32(), 2)), [[1, 2]], np.float32([[1, 2]])),
    "ragged": (pa.list_(pa.list_(pa.int64())), [[1], []], [np.array([1]), np.array([], int)]),
    "image": (pa.struct({"bytes": pa.binary(), "path": pa.string()}), IMAGE, IMAGE),
    "turns": (pa.list_(pa.struct({"id": pa.int8()})), [{"id": 1}], [{"id": np.int8(1)}]),
    "map": (pa.map_(pa.string(), pa.int8()), [("a", 1), ("b", None)], {"a": np.int8(1), "b": None}),
}


@pytest.fixture(params=["whole groups", "streamed groups"])
def batch_bytes(request, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 40)
    monkeypatch.setattr(parquet_file, "BATCH_BYTES", 40)
    if request.param == "streamed groups":
        monkeypatch.setattr(parquet, "MAX_TASK_BYTES", 0)


@pytest.mark.parametrize("type_name", TYPE_CASES)
def test_values_and_batches_do_not_depend_on_row_groups(tmp_path, type_name):
    arrow_type, value, expected = TYPE_CASES[type_name]
    is_present = [True, True, False, True, True, True]
    column = pa.array([value if flag else None for flag in is_present], arrow_type)
    rows = [{"x": expected if flag else None} for flag in is_present]
    batches = []
    for row_group_size in (1, 2, 6):
        path = write_parquet(tmp_path / "a", {"x": column}, row_group_size=row_group_size)
        assert to_comparable(list(read_parquet(path))) == to_comparable(rows)
        batches.append(collect_outcomes(iter(read_parquet(path).batch(2))))
    assert batches[0] == batches[1] == batches[2]


def test_null_item_affects_only_its_own_list(tmp_path):
    column = pa.array([[1, 2], [3, None], []], pa.list_(pa.int32()))
    rows = [row["x"] for row in read_parquet(write_parquet(tmp_path / "a", {"x": column}))]
    expected = [np.array([1, 2], np.int32), [np.int32(3), None], np.array([], np.int32)]
    assert to_comparable(rows) == to_comparable(expected)


def test_arrays_are_writable_and_rows_own_their_memory(tmp_path):
    path = write_parquet(tmp_path / "a", {"id": [0, 1], "tokens": [[1], [2, 3]]})
    (batch,) = read_parquet(path, ["id"]).batch(2)
    assert batch["id"].flags.writeable
    assert all(row["tokens"].flags.owndata for row in read_parquet(path))


def test_schemas_that_differ_between_files(tmp_path):
    write_parquet(tmp_path / "a", {"id": pa.array([0], pa.int32()), "score": [0.5], "extra": [1]})
    write_parquet(tmp_path / "b", {"score": [None, 1.5], "id": [1, 2]})
    missing = write_parquet(tmp_path / "c", {"id": [3]})
    write_parquet(tmp_path / "d", {"id": [4], "score": [None]})
    pattern = tmp_path / "*"
    assert [len(row) for row in read_parquet(pattern)] == [3, 2, 2, 1, 2]
    *_, error, last = read_results(read_parquet(pattern, ["id", "score"]))
    assert str(error).startswith(f"{missing}: the file has no column 'score', only ['id']")
    assert last == {"id": 4, "score": None}
    (batch,) = read_parquet(pattern, ["id", "score"], defaults={"score": -1.0}).batch(5)
    expected = {"id": np.arange(5), "score": np.array([0.5, -1, 1.5, -1, -1])}
    assert to_comparable(batch) == to_comparable(expected)


def test_defaults(tmp_path):
    columns = {"id": pa.array([None], pa.int8()), "tokens": pa.array([None], pa.list_(pa.int8()))}
    path = write_parquet(tmp_path / "a", columns)
    (row,) = read_parquet(path, defaults={"id": 7, "tokens": [], "source": "web"})
    expected = {"id": np.int8(7), "tokens": np.array([], np.int8), "source": "web"}
    assert to_comparable(row) == to_comparable(expected)
    assert list(read_parquet(path, ["source"], defaults={"source": None})) == [{"source": None}]
    for default in (300, 0.5, "text"):
        with pytest.raises(InvalidArgumentError, match="does not fit the column 'id'"):
            list(read_parquet(path, defaults={"id": default}))


def test_directory_with_hive_partitions(tmp_path):
    rows = [{"id": 0, "lang": None}, {"id": 1, "lang": "de/at"}, {"id": 2, "lang": "en"}]
    directory = tmp_path / "_table[1]"
    pq.write_to_dataset(pa.Table.from_pylist(rows), directory, partition_cols=["lang"])
    for name in ("_SUCCESS", ".part.crc", "lang=en/_committed"):
        (directory / name).touch()
    assert list(read_parquet(f"{directory}/")) == rows
    languages = read_parquet(directory, ["lang"], defaults={"lang": "?"})
    assert [row["lang"] for row in languages] == ["?", "de/at", "en"]


def test_column_names_with_dots_and_duplicates(tmp_path):
    path = write_parquet(tmp_path / "a", {"a": [{"b": 1, "c": 2}], "a.b": [3]})
    assert list(read_parquet(path, "a.b")) == [{"a.b": 3}]
    assert list(read_parquet(path)) == [{"a": {"b": 1, "c": 2}, "a.b": 3}]
    pq.write_table(pa.table([[1], [2], [3]], ["x", "x", "y"]), path)
    assert list(read_parquet(path, ["y"])) == [{"y": 3}]
    with pytest.raises(InvalidArgumentError, match="2 columns are named 'x'"):
        list(read_parquet(path))


def write_corrupt_files(directory):
    """Write 12 rows, of which row 1 and the rows 4 to 7 are invalid, and a file without footer."""
    text = pa.array([b"\xff" if index == 1 else b"text" for index in range(12)]).view(pa.string())
    options = {"row_group_size": 4, "write_page_checksum": True, "use_dictionary": False}
    path = write_parquet(directory / "a", {"id": range(12), "text": text}, **options)
    column = pq.read_metadata(path).row_group(1).column(0)
    data = bytearray(path.read_bytes())
    data[column.data_page_offset + column.total_compressed_size - 1] ^= 1
    path.write_bytes(data)
    (directory / "b").write_bytes(data[:-10])
    write_parquet(directory / "c", {"id": [12]})
    return directory / "*"


def test_errors_name_their_position_and_reading_continues(tmp_path, batch_bytes):
    pattern = write_corrupt_files(tmp_path)
    results = read_results(read_parquet(pattern))
    assert [row["id"] for row in results if isinstance(row, dict)] == [0, 2, 3, 8, 9, 10, 11, 12]
    for index, error_type, message in [
        (1, InvalidArgumentError, "a, row 1: "),
        (4, DataLossError, "a, row group 1: cannot read the rows 4 to 7"),
        (9, DataLossError, "b: cannot read the Parquet footer"),
    ]:
        assert type(results[index]) is error_type
        assert str(results[index]).startswith(f"{tmp_path}/{message}")
    assert read_parquet(pattern).cardinality() == UNKNOWN_CARDINALITY
    check_resumes(lambda: read_parquet(pattern), lambda: read_parquet(pattern, workers=0))


def test_partitions_are_exact_row_ranges(tmp_path, batch_bytes):
    write_parquet(tmp_path / "a", {"id": range(17)}, row_group_size=7)
    write_parquet(tmp_path / "b", {"id": pa.array([], pa.int64())})
    write_parquet(tmp_path / "c", {"id": range(17, 20)})
    dataset = read_parquet(tmp_path / "*")
    assert len(dataset) == 20
    assert dataset.stage.get_max_part_count() in (4, 5)  # An empty file may have a row group.
    for count in (3, 24):
        assert collect_partitions(dataset, count) == collect_outcomes(iter(dataset))
    part = Dataset(dataset.stage.partition(3, 1))
    assert len(part) == len(check_resumes(lambda: part)) == 7
