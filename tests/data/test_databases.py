"""`SqlDataset` and `LMDBDataset`."""

import contextlib
import sqlite3

import numpy as np
import pytest
from support.datasets import check_resumes, collect_elements_and_errors

from tfqueues import errors
from tfqueues.data import LMDBDataset, SqlDataset

ROWS = [(number, f"é{number}", number / 4, bytes([number, 0])) for number in range(12)]


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "my #1 ?.db"
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE t (n, word, x, raw)")
        connection.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", ROWS)
    return path


def test_output_types_selects_element_structure(database):
    dataset = SqlDataset("sqlite", database, "SELECT * FROM t", ("int8", str, "float32", bytes))
    assert list(dataset) == list(dataset) == ROWS
    assert [column.dtype for column in next(iter(dataset.batch(5)))] == ["i1", "O", "f4", "O"]
    dict_dataset = SqlDataset("sqlite", database, "SELECT * FROM t", {"word": bytes, "n": bool})
    assert list(dict_dataset)[2] == {"word": "é2".encode(), "n": True}
    assert list(SqlDataset("sqlite", database, "SELECT n FROM t", int)) == list(range(12))


def test_parameters_are_bound_as_values(database):
    def select_numbers(placeholder, parameters):
        query = f"SELECT n FROM t WHERE word = {placeholder}"
        return list(SqlDataset("sqlite", database, query, int, parameters))

    assert select_numbers("?", ["é3"]) == select_numbers(":word", {"word": "é3"}) == [3]
    assert select_numbers("?", ["x' OR '1'='1"]) == []


def test_sqlite_path_is_opened_read_only(database):
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        list(SqlDataset("sqlite", database, "DROP TABLE t", int))
    with pytest.raises(errors.NotFoundError):
        SqlDataset("sqlite", database.with_name("other.db"), "SELECT 1", int)


def test_unconvertible_value_raises_at_its_position(database):
    query = "VALUES (1), (NULL), (2), (300), (2.5), ('x'), (3)"
    actual = collect_elements_and_errors(SqlDataset("sqlite", database, query, np.int8))
    assert [outcome for outcome in actual if not isinstance(outcome, str)] == [1, 2, 3]
    for index, reason in {1: "is NULL", 3: "300 is out of range", 4: "float", 5: "strings"}.items():
        assert reason in actual[index]
    assert list(SqlDataset("sqlite", database, query, object))[:2] == [1, None]
    (error,) = collect_elements_and_errors(SqlDataset("sqlite", database, query, (int, int)))
    assert "output_types has 2 dtypes" in error


def test_dataset_closes_only_connections_that_it_opened(database):
    connections = []

    def connect():
        connections.append(sqlite3.connect(database))
        connections[-1].row_factory = sqlite3.Row
        return connections[-1]

    for source in (connect(), connect):
        assert next(iter(SqlDataset("dbapi", source, "SELECT n FROM t", int))) == 0
    assert connections[0].execute("SELECT 1").fetchone()[0] == 1
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        connections[1].cursor()
    with pytest.raises(errors.FailedPreconditionError, match="ORDER BY"):
        iter(SqlDataset("dbapi", connect, "SELECT n FROM t", int)).state_dict()
    connections[0].close()


def test_infinite_query_is_read_lazily(database):
    query = "WITH RECURSIVE c(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM c) SELECT n FROM c"
    dataset = SqlDataset("sqlite", database, query, int).prefetch(2)
    assert list(dataset.take(3000)) == list(range(3000))


def test_query_resumes_from_every_position(database):
    query = "SELECT NULLIF(n, 7), word FROM t"
    assert len(check_resumes(lambda: SqlDataset("sqlite", database, query, (int, str)))) > 5


ITEMS = [
    (b"a", b""),
    (b"a\0", b"\0"),
    (b"b", b"x" * 300_000),
    (b"c" * 511, b"y" * 300_000),
    (b"d", b"z"),
]


@pytest.fixture
def lmdb_directory(tmp_path):
    lmdb = pytest.importorskip("lmdb")
    for name, items in {"0-directory": ITEMS, "1-empty": [], "2-file": ITEMS}.items():
        environment = lmdb.open(str(tmp_path / name), subdir="file" not in name)
        with environment, environment.begin(write=True) as transaction:
            transaction.cursor().putmulti(reversed(items))
    return tmp_path


def test_lmdb_directories_and_files_are_read_in_key_order(lmdb_directory):
    dataset = LMDBDataset(lmdb_directory / "*")
    assert list(zip(dataset, dataset, strict=True)) == [(item, item) for item in ITEMS * 2]
    assert list(dataset.auto_shard(3, 2, policy="file")) == ITEMS
    assert list(LMDBDataset(lmdb_directory / "0-directory/*")) == ITEMS


def test_lmdb_resumes_from_every_position(lmdb_directory):
    assert len(check_resumes(lambda: LMDBDataset(lmdb_directory / "*"))) > 5


def test_lmdb_is_writable_after_iteration(lmdb_directory):
    import lmdb

    assert next(iter(LMDBDataset(lmdb_directory / "0-directory"))) == ITEMS[0]
    with lmdb.open(str(lmdb_directory / "0-directory")) as environment:
        assert environment.stat()["entries"] == len(ITEMS)


@pytest.mark.parametrize("corrupt_data", [lambda data: data[:20_000], lambda data: b"text" * 5000])
def test_corrupt_lmdb_file_raises_before_next_file_is_read(lmdb_directory, corrupt_data):
    path = lmdb_directory / "2-file"
    path.write_bytes(corrupt_data(path.read_bytes()))
    error, *rest = collect_elements_and_errors(LMDBDataset([path, lmdb_directory / "0-directory"]))
    assert error.startswith("DataLossError")
    assert rest == ITEMS
