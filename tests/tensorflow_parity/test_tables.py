"""`CsvDataset` and `SqlDataset` yield the same rows as tf.data's."""

import contextlib
import csv
import gzip
import random
import sqlite3
import zlib

import numpy as np
import pytest
from support.comparison import assert_same

from tfqueues.data import CsvDataset, SqlDataset

pytest.importorskip("pyarrow")
tf = pytest.importorskip("tensorflow")


def assert_same_rows(tfq_dataset, tf_dataset):
    expected = list(tf_dataset.ignore_errors().as_numpy_iterator())
    assert len(expected) > 20
    assert_same(list(tfq_dataset.ignore_errors()), expected)


def draw_row(rng, has_invalid_cell):
    row = [
        rng.randrange(-(2**31), 2**31),
        rng.randrange(-(2**63), 2**63),
        rng.choice([rng.gauss(0, 100), rng.random() * 1e-40, "1e99", "-inf", ".5", "5."]),
        rng.gauss(0, 1e30),
        "".join(rng.choices('ab ,;"\né', k=5)).strip(),
    ]
    if has_invalid_cell:
        row[rng.randrange(5)] = rng.choice(["", "?", "x", " 7 ", "+7", "2147483648", "1.0"])
    return row


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"header": True, "na_value": "?"},
        {"field_delim": ";", "compression_type": "GZIP"},
        {"select_cols": [0, 2, 4], "compression_type": "ZLIB", "buffer_size": 7},
        {"exclude_cols": [1, 4], "header": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("has_invalid_cell", [False, True])
@pytest.mark.parametrize(
    "defaults",
    [
        [tf.int32, tf.int64, tf.float32, tf.float64, tf.string],
        [-1, tf.constant([], tf.int64), [0.1], tf.constant([2.0], tf.float64), "none"],
    ],
    ids=["required", "defaults"],
)
def test_csv(tmp_path, options, has_invalid_cell, defaults):
    rng, path = random.Random(str(options)), tmp_path / "table"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=options.get("field_delim", ","))
        writer.writerows(["abcde"] * options.get("header", 0))
        writer.writerows(draw_row(rng, has_invalid_cell) for _ in range(200))
    compress = {"GZIP": gzip.compress, "ZLIB": zlib.compress}
    path.write_bytes(compress.get(options.get("compression_type"), bytes)(path.read_bytes()))
    column_indices = set(options.get("select_cols", range(5))) - set(
        options.get("exclude_cols", ())
    )
    arguments = [str(path)] * 2, [defaults[index] for index in sorted(column_indices)]
    tf_dataset = tf.data.experimental.CsvDataset(*arguments, **options)
    assert_same_rows(CsvDataset(*arguments, **options), tf_dataset)


def test_csv_without_quoting(tmp_path):
    (tmp_path / "table").write_text('"a,1\n"b"c",2\n' * 20)
    arguments = {"filenames": str(tmp_path / "table"), "record_defaults": ["", 2**40]}
    tf_dataset = tf.data.experimental.CsvDataset(**arguments, use_quote_delim=False)
    assert_same_rows(CsvDataset(**arguments, use_quote_delim=False), tf_dataset)


def test_sql(tmp_path):
    rng, path = np.random.default_rng(0), str(tmp_path / "rows.db")
    rows = [(int(n), int(n) << 40, f"é{n}", n / 3, int(n) % 3) for n in rng.integers(200, size=99)]
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE t (a, b, c, d, e)")
        connection.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?)", rows)
    types = (tf.uint8, tf.int64, tf.string, tf.float64, tf.bool)
    arguments = "sqlite", path, "SELECT * FROM t ORDER BY a", types
    assert_same_rows(SqlDataset(*arguments), tf.data.experimental.SqlDataset(*arguments))
