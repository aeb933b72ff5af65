"""Reading a CSV file into NumPy batches, timed from opening the file to its last row."""

import csv

import numpy as np
import pytest

from tfqueues.data import CsvDataset, read_csv

BATCH_SIZE = 256
ROUNDS = 3


def make_numeric_columns(rng, count):
    columns = {f"x{n}": rng.normal(size=count).round(5) for n in range(8)}
    return columns | {"label": rng.integers(10, size=count)}


def make_mixed_columns(rng, count):
    cities = ["Oslo", "Paris, TX", 'the "Hub"', "São Paulo"]
    return {
        "id": np.arange(count),
        "price": np.where(
            rng.random(count) < 0.05, "", rng.uniform(0, 999, count).round(2).astype(str)
        ),
        "city": rng.choice(cities, count),
        "user": np.char.add("user-", rng.integers(10**6, size=count).astype(str)),
        "label": rng.integers(10, size=count),
    }


@pytest.fixture(
    scope="module",
    params=[
        ("numbers", make_numeric_columns, [0.0] * 8 + [0]),
        ("mixed", make_mixed_columns, [0, 0.0, "", "", 0]),
    ],
    ids=["numbers", "mixed"],
)
def table(request, tmp_path_factory):
    label, make_columns, defaults = request.param
    path, count = tmp_path_factory.mktemp("csv") / "table.csv", 400_000
    columns = make_columns(np.random.default_rng(0), count)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(zip(*[values.tolist() for values in columns.values()], strict=True))
    return f"CSV to batches, {label}", str(path), defaults, count


def measure_epoch(measure_throughput, table, name, iterate_batches, target=None, rounds=ROUNDS):
    workload, _, _, count = table

    def run_round():
        assert sum(len(batch[-1]) for batch in iterate_batches()) == count

    measure_throughput(workload, name, lambda: run_round, count, target, rounds)


def test_tfqueues(measure_throughput, table):
    _, path, defaults, _ = table
    measure_epoch(
        measure_throughput,
        table,
        "tfqueues",
        lambda: CsvDataset(path, defaults, header=True).batch(BATCH_SIZE),
        rounds=7,
    )


def test_read_csv(measure_throughput, table):
    def iterate_batches():
        return ([batch["label"]] for batch in read_csv(table[1]).batch(BATCH_SIZE))

    measure_epoch(
        measure_throughput, table, "our read_csv, which also infers dtypes", iterate_batches
    )


@pytest.mark.parametrize("idiom", ["CsvDataset", "parallel decode_csv"])
def test_tf_data(measure_throughput, table, idiom):
    tf = pytest.importorskip("tensorflow")
    _, path, defaults, _ = table
    if idiom == "CsvDataset":
        batches = tf.data.experimental.CsvDataset(path, defaults, header=True).batch(BATCH_SIZE)
    else:
        lines = tf.data.TextLineDataset(path, buffer_size=1 << 20).skip(1).batch(BATCH_SIZE)
        batches = lines.map(lambda rows: tf.io.decode_csv(rows, defaults), tf.data.AUTOTUNE)
    measure_epoch(
        measure_throughput,
        table,
        f"tf.data, {idiom}",
        batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator,
        2,
    )


def test_grain(measure_throughput, table):
    """Grain has no CSV source. Its fastest idiom slices a table that Arrow has loaded."""
    grain = pytest.importorskip("grain")
    from pyarrow import csv as arrow_csv

    _, path, _, count = table

    def iterate_batches():
        columns = [column.to_numpy() for column in arrow_csv.read_csv(path).columns]
        starts = grain.MapDataset.range(0, count, BATCH_SIZE)
        batches = starts.map(
            lambda start: [column[start : start + BATCH_SIZE] for column in columns]
        )
        return batches.to_iter_dataset(grain.ReadOptions(0, 0))

    measure_epoch(
        measure_throughput,
        table,
        "Grain over a table that Arrow has loaded whole",
        iterate_batches,
        2,
    )
