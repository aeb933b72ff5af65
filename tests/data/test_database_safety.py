"""Queries whose row order changes, and LMDB files that are shorter than their page count."""

import contextlib
import datetime
import decimal
import itertools
import sqlite3

import pytest
from support.datasets import collect_elements_and_errors

from tfqueues import errors
from tfqueues.data import LMDBDataset, SqlDataset
from tfqueues.data._readers.sql_row_order import find_key_columns, update_checksum

ROW_COUNT = 30
PARTITIONS = {
    "shard": lambda rows: [rows.shard(3, index) for index in range(3)],
    "auto_shard": lambda rows: [rows.map(abs).auto_shard(2, index) for index in range(2)],
    "take and skip": lambda rows: [rows.take(10), rows.ignore_errors().skip(10)],
}


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "rows.db"
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE t (n, label)")
        connection.executemany(
            "INSERT INTO t VALUES (?, ?)", [(number, number % 2) for number in range(ROW_COUNT)]
        )
    return path


def make_connector(path, is_reversed):
    """Return a function that connects. `direction()` is -1 if the next `is_reversed` is true."""
    settings = itertools.cycle(is_reversed)

    def connect():
        connection = sqlite3.connect(path)
        direction = -1 if next(settings) else 1
        connection.create_function("direction", 0, lambda: direction)
        return connection

    return connect


@pytest.mark.parametrize("partition", PARTITIONS.values(), ids=PARTITIONS)
def test_partitions_of_ordered_query_have_each_row_once(database, partition):
    connect = make_connector(database, [False, True])
    for rows in (
        SqlDataset("sqlite", database, "SELECT n FROM t", int),
        SqlDataset("dbapi", connect, "SELECT n FROM t ORDER BY label, n DESC", int),
    ):
        assert sorted(itertools.chain(*partition(rows))) == list(range(ROW_COUNT))


@pytest.mark.parametrize("partition", PARTITIONS.values(), ids=PARTITIONS)
@pytest.mark.parametrize(
    ("query", "is_reversed", "message"),
    [
        ("SELECT n FROM t ORDER BY random()", None, "its order is random"),
        ("SELECT n FROM (SELECT n, random() r FROM t ORDER BY r)", None, "two executions"),
        ("SELECT n FROM t -- ORDER BY n", [False], "no outer ORDER BY"),
        ("SELECT n FROM t ORDER BY n * direction()", [False, True], "two executions"),
    ],
)
def test_partitioning_an_unstable_order_raises(database, partition, query, is_reversed, message):
    source = (
        ("dbapi", make_connector(database, is_reversed)) if is_reversed else ("sqlite", database)
    )
    rows = SqlDataset(*source, query, int)
    assert sorted(rows) == list(range(ROW_COUNT))
    with pytest.raises(errors.FailedPreconditionError, match=message):
        list(partition(rows)[-1])


def test_sharding_rows_with_equal_sort_keys_raises(database):
    connect = make_connector(database, [False])
    rows = SqlDataset("dbapi", connect, "SELECT * FROM t ORDER BY t.label", (int, int))
    with pytest.raises(errors.FailedPreconditionError, match=r"sort key \[0\]"):
        list(rows.shard(2, 0))


@pytest.mark.parametrize(
    ("clause", "expected"),
    [
        ('ORDER BY t."B" DESC NULLS LAST, 1 LIMIT 5', [1, 0]),
        ("order\nby a;", [0]),
        ("ORDER BY a, lower(b)", []),
        ("WHERE a IN (SELECT a FROM u ORDER BY a) AND b = 'order by a'", []),
    ],
)
def test_sort_keys_are_matched_to_columns(clause, expected):
    assert find_key_columns(f"SELECT a, b FROM t {clause}", ["a", "b"]) == expected


def test_resuming_in_another_order_raises(database):
    connect = make_connector(database, [False, False, True])
    rows = SqlDataset(
        "dbapi", connect, "SELECT n FROM t ORDER BY n * direction()", int
    ).ignore_errors()
    original, same_order, other_order = iter(rows), iter(rows), iter(rows)
    first = next(original)
    same_order.load_state_dict(original.state_dict())
    other_order.load_state_dict(original.state_dict())
    assert sorted([first, *same_order]) == list(range(ROW_COUNT))
    with pytest.raises(errors.FailedPreconditionError, match="order changed"):
        list(other_order)


def test_random_order_has_no_state(database):
    rows = iter(SqlDataset("sqlite", database, "SELECT n FROM t ORDER BY RANDOM()", int))
    with pytest.raises(errors.FailedPreconditionError, match="order is random"):
        rows.state_dict()


def test_checksum_depends_on_values_and_not_on_fetch_size():
    rows = [
        (decimal.Decimal(number), datetime.date(2024, 1, number), memoryview(b"x"))
        for number in (1, 2)
    ]
    checksum = update_checksum(0, rows)
    assert checksum == update_checksum(update_checksum(0, rows[:1]), rows[1:])
    assert checksum != update_checksum(0, rows[::-1])


def test_short_lmdb_file_is_read_unless_it_lacks_a_used_page(tmp_path):
    lmdb = pytest.importorskip("lmdb")
    items = [(b"%d" % index, b"value") for index in range(5)]
    with lmdb.open(str(tmp_path), map_size=1 << 26) as environment:
        for key, value in [(b"5", b"x" * 50_000), *items]:
            with environment.begin(write=True) as transaction:
                transaction.put(key, value)
        with environment.begin(write=True) as transaction:
            transaction.put(b"temporary", bytes(1 << 20))
            transaction.delete(b"temporary")
        page_bytes, last_page = environment.stat()["psize"], environment.info()["last_pgno"]
    path = tmp_path / "data.mdb"
    data = path.read_bytes()
    assert len(data) < last_page * page_bytes
    assert list(LMDBDataset(tmp_path)) == [*items, (b"5", b"x" * 50_000)]
    for size in (2 * page_bytes, 8 * page_bytes, len(data) - 1):
        path.write_bytes(data[:size])
        (error,) = collect_elements_and_errors(LMDBDataset(tmp_path))
        assert error.startswith("DataLossError")
