"""`snapshot` and `cache(filename)`."""

import contextlib
import dataclasses
import functools
import os
import signal
import sqlite3
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import comparison
from support.comparison import assert_same, make_value_of_every_type
from support.datasets import check_resumes, collect_elements_and_errors
from support.scripts import run_script

import tfqueues as tfq
from tfqueues import errors
from tfqueues.data import Dataset, SqlDataset, TFRecordDataset, list_files, read_csv
from tfqueues.data._transforms.snapshot import file as snapshot_file

SCALE = 2


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(snapshot_file, "PART_BYTES", 1000)


@pytest.fixture
def snapshot_directory(tmp_path):
    return tmp_path / "new" / "snapshots"


def add_nonce(n):
    """Return a different value on each call, so that equal results must come from a file."""
    return {"n": n, "nonce": os.urandom(8)}


def test_second_iteration_reads_snapshot(snapshot_directory):
    def make_dataset(workers=None):
        return Dataset.range(50).map(add_nonce, workers).snapshot(snapshot_directory)

    first = list(make_dataset())
    assert_same(list(make_dataset(2)), first)
    assert_same(list(make_dataset().repeat(2)), first * 2)
    assert len(os.listdir(snapshot_directory)) == 1


@pytest.mark.parametrize(
    "source",
    [
        Dataset.range(0),
        Dataset.range(3000),
        Dataset.range(100).shuffle(100).batch(7),
        Dataset.from_tensor_slices({"x": np.eye(40), "word": ["a", "b"] * 20}),
        Dataset.range(3).map(lambda _: make_value_of_every_type()),
    ],
)
def test_snapshot_preserves_elements(snapshot_directory, source):
    dataset = source.snapshot(snapshot_directory)
    first = list(dataset)
    assert_same(list(dataset), first)
    assert len(os.listdir(snapshot_directory)) == 1


def test_consumer_modification_is_not_stored(snapshot_directory):
    dataset = Dataset.range(8).batch(2).snapshot(snapshot_directory)
    for _ in range(2):
        for batch in dataset:
            batch[:] = -1
    assert np.concatenate(list(dataset)).tolist() == list(range(8))


def test_version_1_file_is_readable(monkeypatch):
    # The file records this module name for its named tuple.
    monkeypatch.setitem(sys.modules, "saved_values", comparison)
    reader = snapshot_file.SnapshotReader(Path(__file__).parents[1] / "fixtures/snapshot-v1.npz")
    with contextlib.closing(reader):
        parts = [reader.read_part(index) for index in range(len(reader.part_lengths))]
    expected = [make_value_of_every_type(), *[{"n": n} for n in np.arange(5)]]
    assert_same(
        [element for part in parts for run_pipeline in part for element in run_pipeline], expected
    )


def scale_by_global(n):
    return n * SCALE


@dataclasses.dataclass
class Scaler:
    factor: int
    lock: object = dataclasses.field(default_factory=threading.Lock)

    def __call__(self, n):
        return n * self.factor


def make_array_with_outlier(factor):
    array = np.ones(100_000, int)
    array[54_321] = factor
    return array


def make_closure_pipeline(factor):
    return Dataset.range(3).map(lambda n: n * factor)


def make_array_pipeline(factor):
    array = make_array_with_outlier(factor)
    return Dataset.range(3).map(lambda n: n * array.max())


def make_method_pipeline(factor):
    class Base:
        def get(self):
            return factor

    class Derived(Base):
        def apply(self, n):
            return n * self.get()

    return Dataset.range(3).map(Derived().apply)


PIPELINES = [
    make_closure_pipeline,
    make_array_pipeline,
    make_method_pipeline,
    lambda factor: Dataset.range(0, 3 * factor, factor),
    lambda factor: Dataset.range(3).map({2: lambda n: n * 2, 3: lambda n: n * 3}[factor]),
    lambda factor: Dataset.range(3).map(lambda n, k=factor: n * k),
    lambda factor: Dataset.range(3).map(functools.partial(np.multiply, factor)),
    lambda factor: Dataset.range(3).map(Scaler(factor)),
    lambda factor: Dataset.range(3).map(functools.cache(lambda n: n * factor)),
    lambda factor: Dataset.range(3).map(np.vectorize(lambda n: n * factor)),
    lambda factor: Dataset.range(1).flat_map(lambda _, inner=make_closure_pipeline(factor): inner),  # noqa: B008
    lambda factor: Dataset.from_generator(lambda: iter([0, factor, 2 * factor])),
    lambda factor: (
        Dataset.from_tensor_slices(make_array_with_outlier(factor))
        .batch(100_000)
        .flat_map(lambda rows: Dataset.from_tensor_slices(np.arange(3) * rows.max()))
    ),
]


@pytest.mark.parametrize("make_dataset", PIPELINES)
def test_different_pipeline_has_different_snapshot(snapshot_directory, make_dataset):
    for factor in (2, 3, 2, 3):
        assert list(make_dataset(factor).snapshot(snapshot_directory)) == [0, factor, 2 * factor]
    assert len(os.listdir(snapshot_directory)) == 2


def test_changed_global_invalidates_snapshot(snapshot_directory, monkeypatch):
    dataset = Dataset.range(3).map(lambda n: scale_by_global(n)).snapshot(snapshot_directory)
    assert list(dataset) == [0, 2, 4]
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert list(dataset) == [0, 3, 6]


def test_function_that_modifies_own_state_reuses_snapshot(snapshot_directory):
    calls, rng = [], np.random.default_rng(0)
    dataset = Dataset.range(3).map(lambda n: calls.append(n) or rng.random())
    dataset = dataset.snapshot(snapshot_directory)
    assert list(dataset) == list(dataset) == list(dataset)
    assert calls == [0, 1, 2]


def test_torch_module_weights_affect_fingerprint(snapshot_directory):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(1, 1, bias=False)
    dataset = (
        Dataset.range(1).map(lambda _: model(torch.ones(1)).item()).snapshot(snapshot_directory)
    )
    for weight in (2, 3, 2):
        model.weight.data.fill_(weight)
        assert list(dataset) == [weight]
    assert len(os.listdir(snapshot_directory)) == 2


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda path: read_csv(path).map(lambda row: row["n"]),
        lambda path: read_csv(path.as_uri()).map(lambda row: row["n"]),
        lambda path: Dataset.range(1).map(lambda _: int(path.read_text()[2])),
        lambda path: Dataset.from_tensor_slices([str(path)]).map(
            lambda name: int(Path(name).read_text()[2])
        ),
        lambda path: list_files(path.as_uri()).map(lambda url: int(Path(url[7:]).read_text()[2])),
        lambda path: Dataset.from_list([path.parent]).map(
            lambda directory: int((directory / "numbers.csv").read_text()[2])
        ),
        lambda path: Dataset.from_list([str(path)[:-1]]).flat_map(
            lambda start: read_csv(start + "v").map(lambda row: row["n"])
        ),
    ],
)
def test_changed_source_file_invalidates_snapshot(tmp_path, snapshot_directory, make_dataset):
    pytest.importorskip("pyarrow")
    path = tmp_path / "numbers.csv"
    for number in (1, 2):
        path.write_text(f"n\n{number}\n")
        os.utime(path, ns=(0, 0))
        dataset = make_dataset(path).snapshot(snapshot_directory)
        assert list(dataset) == list(dataset) == [number]
        nonces = dataset.map(add_nonce).snapshot(snapshot_directory)
        assert list(nonces) == list(nonces)
    assert len(os.listdir(snapshot_directory)) == 2


def write_record(path, record):
    with tfq.records.TFRecordWriter(path) as writer:
        writer.write(record)


def test_changed_file_with_computed_name_invalidates_snapshot(tmp_path, snapshot_directory):
    start = str(tmp_path / "part-")
    dataset = TFRecordDataset(Dataset.range(1).map(lambda n: f"{start}{n}")).snapshot(
        snapshot_directory
    )
    for record in (b"old", b"newer"):
        write_record(f"{start}0", record)
        assert list(dataset) == list(dataset.snapshot(snapshot_directory)) == [record]


def test_new_match_of_inner_pattern_invalidates_snapshot(tmp_path, snapshot_directory):
    dataset = (
        Dataset.from_list([f"{tmp_path}/part-*"])
        .flat_map(TFRecordDataset)
        .snapshot(snapshot_directory)
    )
    for count in (1, 2):
        write_record(tmp_path / f"part-{count}", b"x")
        assert list(dataset) == [b"x"] * count


def test_stale_cache_contents_are_not_reused_for_newer_source(tmp_path, snapshot_directory):
    write_record(tmp_path / "part", b"old")
    cached = TFRecordDataset(tmp_path / "part").cache()
    list(cached)
    write_record(tmp_path / "part", b"newer")
    assert list(cached.snapshot(snapshot_directory)) == [b"old"]
    assert list(TFRecordDataset(tmp_path / "part").cache().snapshot(snapshot_directory)) == [
        b"newer"
    ]


def test_environment_variable_affects_fingerprint(snapshot_directory, monkeypatch):
    dataset = Dataset.range(1).map(lambda _: os.environ["SPLIT"]).snapshot(snapshot_directory)
    for split in ("train", "test"):
        monkeypatch.setenv("SPLIT", split)
        assert list(dataset) == [split]


def test_changed_write_ahead_log_invalidates_snapshot(tmp_path, snapshot_directory):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as connection:
        connection.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t (n)")
        dataset = SqlDataset("sqlite", tmp_path / "db", "SELECT n FROM t", int)
        for count in (1, 2):
            connection.executescript("INSERT INTO t VALUES (7)")
            assert list(dataset.snapshot(snapshot_directory)) == [7] * count
        connection_dataset = SqlDataset("dbapi", connection, "SELECT n FROM t", int)
        with pytest.raises(errors.FailedPreconditionError, match=r"database.*key="):
            list(connection_dataset.snapshot(snapshot_directory))
        assert list(connection_dataset.snapshot(snapshot_directory, key="a")) == [7, 7]
        connection.executescript("DELETE FROM t")
        assert list(connection_dataset.snapshot(snapshot_directory, key="a")) == [7, 7]
        assert list(connection_dataset.snapshot(snapshot_directory, key="b")) == []


def test_uninspectable_pipeline_is_rejected(snapshot_directory):
    numbers, queue = (n for n in range(3)), tfq.FIFOQueue.like(0, 1)
    with pytest.raises(errors.FailedPreconditionError, match=r"generator.*numbers"):
        list(Dataset.range(3).map(lambda _: next(numbers)).snapshot(snapshot_directory))
    with pytest.raises(errors.FailedPreconditionError, match="queue"):
        list(Dataset.from_queue(queue).snapshot(snapshot_directory))


SCRIPT = """
    import os, sys
    from tfqueues.data import Dataset

    def transform(n):
        import helper
        if n == 2 and os.path.exists(str(n)):
            os.kill(os.getpid(), 9)
        print("ran", end=" ")
        return helper.scale(int(n)) + (str(n) in {"a", "b", "c"})

    print(list(Dataset.range(3).map(transform).snapshot("snapshots")))
"""


def test_processes_share_snapshot_unless_writer_was_killed_or_code_changed(tmp_path):
    def run_pipeline(factor, **variables):
        (tmp_path / "helper.py").write_text(f"def scale(n): return n * {factor}")
        variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **variables}
        return run_script(SCRIPT, cwd=tmp_path, env=variables)

    (tmp_path / "2").touch()
    assert run_pipeline(2).returncode == -signal.SIGKILL
    (tmp_path / "2").unlink()
    assert run_pipeline(2, PYTHONHASHSEED="1").stdout == "ran ran ran [0, 2, 4]\n"
    assert run_pipeline(2, PYTHONHASHSEED="2").stdout == "[0, 2, 4]\n"
    assert len(os.listdir(tmp_path / "snapshots")) == 1
    assert run_pipeline(3).stdout == "ran ran ran [0, 3, 6]\n"


def fail_at_three(n):
    if n == 3:
        raise errors.UnknownError("three")
    return n


def test_incomplete_or_failed_iteration_writes_no_file(snapshot_directory):
    assert len(list(Dataset.range(99).map(add_nonce).snapshot(snapshot_directory).take(50))) == 50
    dataset = Dataset.range(5).map(fail_at_three).snapshot(snapshot_directory)
    assert (
        collect_elements_and_errors(dataset)
        == collect_elements_and_errors(dataset)
        == [0, 1, 2, "UnknownError: three", 4]
    )
    error, *elements = collect_elements_and_errors(
        Dataset.range(2).map(lambda n: {"a": {n}}).snapshot(snapshot_directory)
    )
    assert "element['a']: its type is set" in error
    assert elements == [{"a": {0}}, {"a": {1}}]
    assert os.listdir(snapshot_directory) == []


def test_two_iterations_can_write_concurrently(snapshot_directory):
    dataset = Dataset.range(40).map(scale_by_global).snapshot(snapshot_directory)
    assert list(zip(dataset, dataset, strict=True)) == [(n, n) for n in range(0, 80, 2)]
    assert list(dataset) == list(range(0, 80, 2))
    assert len(os.listdir(snapshot_directory)) == 1


def test_corrupt_snapshot_raises_data_loss_error(snapshot_directory):
    dataset = Dataset.range(40).map(add_nonce).snapshot(snapshot_directory)
    elements = list(dataset)
    (path,) = snapshot_directory.iterdir()
    path.write_bytes(path.read_bytes().replace(elements[30]["nonce"], bytes(8)))
    *valid_elements, error = collect_elements_and_errors(dataset)
    assert valid_elements == elements[: len(valid_elements)]
    assert error.startswith("DataLossError")


def test_file_cache_replaces_only_cache_files(tmp_path):
    path = tmp_path / "cache"
    for factor in (2, 3):
        dataset = make_closure_pipeline(factor).map(add_nonce).cache(path)
        assert list(dataset) == list(dataset)
        assert list(dataset)[1]["n"] == factor
    (path,) = tmp_path.iterdir()
    tfq.save(path, "weights")
    with pytest.raises(errors.InvalidArgumentError, match="is a tfqueues checkpoint"):
        list(dataset)
    assert tfq.load(path) == "weights"


def test_reading_resumes_from_every_position(snapshot_directory):
    def make_dataset():
        return Dataset.range(40).shuffle(40).map(add_nonce).snapshot(snapshot_directory)

    list(make_dataset())
    assert len(check_resumes(make_dataset)) > 5
    elements = iter(make_dataset())
    next(elements)
    state = elements.state_dict()
    next(snapshot_directory.iterdir()).unlink()
    list(make_dataset())
    with pytest.raises(errors.InvalidArgumentError, match="rewritten"):
        iter(make_dataset()).load_state_dict(state)


def test_iteration_resumed_during_write_leaves_no_partial_snapshot(snapshot_directory):
    dataset = Dataset.range(9).map(scale_by_global).snapshot(snapshot_directory)
    with iter(dataset) as first:
        next(first)
        state = first.state_dict()
    resumed = iter(dataset)
    resumed.load_state_dict(state)
    assert list(resumed) == list(range(2, 18, 2))
    assert os.listdir(snapshot_directory) == []
