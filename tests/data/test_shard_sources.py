"""What `read_parquet`, `read_jsonl` and `read_tar` share: URLs, shards, states and memory."""

import gzip
import pickle
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support.datasets import check_resumes, collect_outcomes
from support.shard_files import make_tar, read_results, write_jsonl, write_parquet
from support.waiting import wait_until

import tfqueues
from tfqueues.data import Dataset, read_jsonl, read_parquet, read_tar
from tfqueues.data._readers.shards import parquet
from tfqueues.errors import InvalidArgumentError, NotFoundError

fsspec = pytest.importorskip("fsspec")
pa = pytest.importorskip("pyarrow")

READERS = {"parquet": read_parquet, "jsonl": read_jsonl, "tar": read_tar}
LARGE_ROW_COUNT = 1500
LARGE_ROW_BYTES = 1 << 14


@pytest.fixture(params=READERS, scope="module")
def file_format(request):
    return request.param


def write_texts(file_format, path, texts):
    """Write a file in which each element has one of `texts` under "text"."""
    if file_format == "parquet":
        options = {"row_group_size": 50, "compression": None, "write_statistics": False}
        write_parquet(path, {"text": texts}, **options)
    elif file_format == "jsonl":
        write_jsonl(path, [{"text": text} for text in texts])
    else:
        path.write_bytes(make_tar((f"{i}.text", text.encode()) for i, text in enumerate(texts)))
    return path


def list_numbers(elements):
    return [int(element["text"][:8]) for element in elements]


@pytest.fixture
def small_files(file_format, tmp_path):
    """Return a pattern of three files, which contain the numbers from 0 to 8."""
    for index in range(3):
        texts = [str(3 * index + row) for row in range(3)]
        write_texts(file_format, tmp_path / f"{index}.data", texts)
    return tmp_path / "*.data"


@pytest.fixture(scope="module")
def large_file(file_format, tmp_path_factory):
    texts = [str(row).ljust(LARGE_ROW_BYTES) for row in range(LARGE_ROW_COUNT)]
    return write_texts(file_format, tmp_path_factory.mktemp("shards") / "large", texts)


class MeteredFileSystem(fsspec.AbstractFileSystem):
    """Serves local files by range, as an object store does."""

    protocol = "metered"
    root_marker = "/"
    fetched_bytes = 0
    error = None

    def info(self, path, **options):
        return {"name": path, "size": Path(path).stat().st_size, "type": "file"}

    def _open(self, path, mode, **options):
        return MeteredFile(self, path, mode, cache_type="none")


class MeteredFile(fsspec.spec.AbstractBufferedFile):
    def _fetch_range(self, start, end):
        if MeteredFileSystem.error is not None:
            raise MeteredFileSystem.error
        with open(self.path, "rb") as file:
            file.seek(start)
            data = file.read(end - start)
        MeteredFileSystem.fetched_bytes += len(data)
        return data


@pytest.fixture
def metered_file_system():
    fsspec.register_implementation("metered", MeteredFileSystem, clobber=True)
    MeteredFileSystem.fetched_bytes, MeteredFileSystem.error = 0, None
    return MeteredFileSystem


def test_resumes_with_any_worker_count(file_format, small_files):
    read = READERS[file_format]
    assert list_numbers(read(small_files)) == list(range(9))
    check_resumes(lambda: read(small_files), lambda: read(small_files, workers=0))
    check_resumes(lambda: read(small_files).shuffle(4, seed=0).repeat(2).batch(4))


def test_state_is_saved_and_rejected_after_a_change(file_format, small_files, tmp_path):
    read = READERS[file_format]
    iterator = iter(read(small_files))
    next(iterator)
    tfqueues.save(tmp_path / "state", iterator.state_dict())
    state = tfqueues.load(tmp_path / "state")
    (resumed := iter(read(small_files))).load_state_dict(state)
    assert list_numbers(resumed) == list(range(1, 9))
    write_texts(file_format, tmp_path / "2.data", ["10"])
    with pytest.raises(InvalidArgumentError, match="another pipeline"):
        iter(read(small_files)).load_state_dict(state)


@pytest.mark.parametrize("count", [2, 5])
def test_auto_shard(file_format, small_files, count):
    dataset = READERS[file_format](small_files)
    shards = [list_numbers(dataset.auto_shard(count, index)) for index in range(count)]
    assert sorted(np.concatenate(shards)) == list(range(9))
    assert shards[1] == ([3, 4, 5] if count == 2 else [1, 6])


def test_distribute_yields_each_element_once(file_format, small_files):
    dataset = READERS[file_format](small_files).distribute(1, 0, partitions=6)
    assert sorted(list_numbers(dataset)) == list(range(9))
    check_resumes(lambda: dataset)


def test_statistics_serialization_and_snapshot(file_format, small_files, tmp_path):
    dataset = READERS[file_format](small_files)
    iterator = iter(Dataset.deserialize(dataset.serialize()))
    assert list_numbers(iterator) == list(range(9))
    (statistics,) = iterator.statistics()
    assert (statistics.name, statistics.elements) == (f"read_{file_format}", 9)
    assert len(list(dataset.snapshot(tmp_path / "snapshots"))) == 9
    write_texts(file_format, tmp_path / "2.data", ["10"])
    assert list_numbers(dataset.snapshot(tmp_path / "snapshots"))[6:] == [10]


def test_url_pattern(file_format, small_files, tmp_path):
    file_system = fsspec.filesystem("memory")
    file_system.put(str(tmp_path), tmp_path.name, recursive=True)
    try:
        for suffix in ("/*.data", "/{0..2}.data", ""):
            dataset = READERS[file_format](f"memory://{tmp_path.name}{suffix}")
            assert list_numbers(dataset) == list(range(9))
    finally:
        file_system.rm(tmp_path.name, recursive=True)


def test_missing_file_ends_only_itself(file_format, small_files, tmp_path):
    dataset = READERS[file_format](small_files)
    (tmp_path / "1.data").unlink()
    error = read_results(dataset)[3]
    assert type(error) is NotFoundError
    assert "1.data" in str(error)
    assert list_numbers(iterator := iter(dataset.ignore_errors())) == [0, 1, 2, 6, 7, 8]
    assert iterator.ignored_errors == 1


def test_file_system_error_keeps_its_type(file_format, small_files, tmp_path, metered_file_system):
    dataset = READERS[file_format](f"metered://{tmp_path}/0.data")
    metered_file_system.error = OSError("The connection was lost.")
    (error,) = read_results(dataset)
    assert isinstance(error, OSError)
    assert str(error) == "The connection was lost."
    assert "0.data" in error.__notes__[0]


def test_resuming_seeks(file_format, large_file, metered_file_system):
    dataset = READERS[file_format](f"metered://{large_file}", workers=0)
    iterator = iter(dataset)
    for _ in range(LARGE_ROW_COUNT - 10):
        next(iterator)
    state = iterator.state_dict()
    assert len(pickle.dumps(state)) < 1 << 17
    metered_file_system.fetched_bytes = 0
    (resumed := iter(dataset)).load_state_dict(state)
    assert collect_outcomes(resumed) == collect_outcomes(iterator)
    assert metered_file_system.fetched_bytes < large_file.stat().st_size / 8


def measure_peak_bytes(dataset):
    """Return the largest total of Python's and Arrow's allocations during an iteration."""
    initial_bytes, arrow_bytes = pa.total_allocated_bytes(), 0
    tracemalloc.start()
    try:
        for _ in iter(dataset):
            arrow_bytes = max(arrow_bytes, pa.total_allocated_bytes() - initial_bytes)
        return arrow_bytes + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_the_file(file_format, large_file, tmp_path):
    if file_format != "parquet":
        compressed = gzip.compress(large_file.read_bytes(), 1)
        (large_file := tmp_path / "large.gz").write_bytes(compressed)
    dataset = READERS[file_format](large_file, workers=1)
    assert measure_peak_bytes(dataset) < LARGE_ROW_COUNT * LARGE_ROW_BYTES / 2


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_memory_does_not_grow_with_the_row_group(tmp_path, monkeypatch, use_dictionary):
    monkeypatch.setattr(parquet, "MAX_TASK_BYTES", 1 << 21)
    texts = pa.repeat("x" * 1000, 30_000)
    path = write_parquet(tmp_path / "a", {"text": texts}, use_dictionary=use_dictionary)
    assert measure_peak_bytes(read_parquet(path, workers=1).batch(1000)) < texts.nbytes / 2


def test_dropped_iterator_releases_its_file_and_threads(file_format, large_file):
    process = pytest.importorskip("psutil").Process()
    initial_threads = set(threading.enumerate())
    iterator = iter(READERS[file_format](large_file))
    next(iterator)
    assert set(threading.enumerate()) - initial_threads
    del iterator
    wait_until(lambda: not set(threading.enumerate()) - initial_threads)
    assert str(large_file) not in [file.path for file in process.open_files()]


def test_inner_datasets_share_their_threads(file_format, large_file):
    read = READERS[file_format]
    initial_count = threading.active_count()
    paths = Dataset.from_tensor_slices(np.array([str(large_file)] * 6))
    with iter(paths.interleave(lambda path: read(path, workers=2), 6)) as iterator:
        assert list_numbers(next(iterator) for _ in range(12)) == [0] * 6 + [1] * 6
        assert threading.active_count() <= initial_count + 2


@pytest.mark.parametrize(
    ("arguments", "error_type"),
    [
        ({"columns": []}, InvalidArgumentError),
        ({"columns": [0]}, InvalidArgumentError),
        ({"defaults": {"b": 0}, "columns": ["a"]}, InvalidArgumentError),
        ({"defaults": 0}, TypeError),
        ({"workers": -2}, InvalidArgumentError),
    ],
)
def test_invalid_arguments(arguments, error_type):
    with pytest.raises(error_type, match=next(iter(arguments))):
        read_jsonl(__file__, **arguments)
