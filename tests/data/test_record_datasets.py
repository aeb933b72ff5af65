"""`TFRecordDataset`, `list_files`, `parse_example_dataset` and `write_tfrecord`."""

import os
import tracemalloc

import numpy as np
import pytest
from support.datasets import check_resumes, collect_records_and_errors
from support.records import (
    COMPRESSIONS,
    corrupt_byte,
    make_numbered_records,
    make_random_records,
    write_records,
)
from support.tensorflow_results import assert_same_features
from support.waiting import list_worker_threads, wait_until

from tfqueues import records
from tfqueues.data import (
    Dataset,
    TFRecordDataset,
    list_files,
    parse_example_dataset,
    write_tfrecord,
)
from tfqueues.errors import DataLossError, InvalidArgumentError, NotFoundError

RECORD_COUNTS = {"a": 1500, "b": 3, "c": 0, "d": 2100}
for_sequential_and_parallel_reads = pytest.mark.parametrize("parallel_reads", [None, 3])


def write_files(directory, compression=None):
    for name, size in RECORD_COUNTS.items():
        write_records(directory / name, make_numbered_records(size, name), compression)
    return str(directory / "*")


def make_all_records():
    return [
        record
        for name, size in RECORD_COUNTS.items()
        for record in make_numbered_records(size, name)
    ]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_records_of_any_size_are_read_and_batched(tmp_path, compression):
    written = make_random_records(4)
    dataset = TFRecordDataset(write_records(tmp_path / "a", written, compression), compression)
    assert list(dataset) == written
    assert [record for batch in dataset.batch(7) for record in batch] == written


@pytest.mark.parametrize("parallel_reads", [None, 1, 2, 8])
def test_record_order_matches_tensorflow(tmp_path, parallel_reads):
    tf = pytest.importorskip("tensorflow")
    pattern = write_files(tmp_path, "GZIP")
    files = tf.data.Dataset.list_files(pattern, shuffle=False)
    expected = tf.data.TFRecordDataset(files, "GZIP", num_parallel_reads=parallel_reads).batch(
        10**4
    )
    for names in pattern, list_files(pattern, shuffle=False):
        actual = TFRecordDataset(names, "GZIP", num_parallel_reads=parallel_reads).batch(10**4)
        assert_same_features(next(iter(actual)), next(iter(expected)))


def test_list_files_deduplicates_and_shuffles_paths(tmp_path):
    paths = [write_records(tmp_path / f"{number:02}", []) for number in range(20)]
    assert list(list_files([tmp_path / "*", paths[0]], shuffle=False)) == paths
    seeded = list_files(tmp_path / "*", seed=1)
    first, second = list(seeded), list(seeded)
    assert sorted(first) == sorted(second) == paths != first != second
    assert list(list_files(tmp_path / "*", seed=1)) == first
    assert len(seeded) == 20
    for source in list_files, TFRecordDataset:
        with pytest.raises(NotFoundError, match="No file matches"):
            source(tmp_path / "*.nothing")


@for_sequential_and_parallel_reads
def test_auto_shard_splits_by_file_when_possible(tmp_path, parallel_reads):
    pattern = write_files(tmp_path)

    def read_shards(count):
        names = list_files(pattern, shuffle=count == 2)
        dataset = TFRecordDataset(names, num_parallel_reads=parallel_reads)
        return [list(dataset.auto_shard(count, index)) for index in range(count)]

    assert [{record[:1] for record in shard} for shard in read_shards(2)] == [{b"a"}, {b"b", b"d"}]
    assert sorted(record for shard in read_shards(5) for record in shard) == make_all_records()


@for_sequential_and_parallel_reads
def test_ignore_errors_skips_and_counts_errors(tmp_path, parallel_reads):
    dataset = TFRecordDataset(write_files(tmp_path), num_parallel_reads=parallel_reads)
    corrupt_byte(tmp_path / "a", 21 * 10 + 14)
    os.remove(tmp_path / "b")
    (tmp_path / "c").write_text("This is not a TFRecord file.")
    corrupt_byte(tmp_path / "d", 21 * 2000)
    expected = [
        record for record in make_numbered_records(1500, "a") if record != b"a0010"
    ] + make_numbered_records(2000, "d")
    iterator = iter(dataset.ignore_errors().batch(64))
    assert sorted(record for batch in iterator for record in batch) == expected
    assert iterator.ignored_errors == 4


def test_corruption_error_follows_valid_records_and_names_stage(tmp_path):
    corrupt_byte(write_records(tmp_path / "a", make_numbered_records(5)), 3 * 20)
    *valid_records, error = collect_records_and_errors(iter(TFRecordDataset(tmp_path / "a")))
    assert valid_records == make_numbered_records(3)
    assert isinstance(error, DataLossError)
    assert "offset 60" in str(error)
    assert error.__notes__ == ["in dataset stage 'TFRecordDataset', element 3"]


@for_sequential_and_parallel_reads
@pytest.mark.parametrize("compression", [None, "GZIP"])
def test_iteration_resumes_from_state(tmp_path, compression, parallel_reads):
    pattern = write_files(tmp_path, compression)

    corrupt_byte(tmp_path / "a", -30)

    def make_dataset():
        names = list_files(pattern, seed=2)
        return TFRecordDataset(names, compression, num_parallel_reads=parallel_reads).batch(300)

    assert len(check_resumes(make_dataset)) > 12


def test_resume_seeks_and_rejects_rewritten_file(tmp_path):
    path = write_records(tmp_path / "a", make_numbered_records(3000))
    iterator = iter(TFRecordDataset(path).batch(2048))
    next(iterator)
    state, file_status = iterator.state_dict(), os.stat(path)
    corrupt_byte(path, 0)  # Only a reader that restarts from offset 0 would detect this.
    os.utime(path, ns=(file_status.st_atime_ns, file_status.st_mtime_ns))
    resumed = iter(TFRecordDataset(path).batch(2048))
    resumed.load_state_dict(state)
    assert list(next(resumed)) == make_numbered_records(3000)[2048:]
    write_records(path, make_numbered_records(3000, "x"))
    with pytest.raises(InvalidArgumentError, match="another pipeline"):
        iter(TFRecordDataset(path).batch(2048)).load_state_dict(state)


@for_sequential_and_parallel_reads
def test_memory_is_bounded_and_abandoned_iterator_releases_resources(tmp_path, parallel_reads):
    path = write_records(tmp_path / "a", [bytes(100_000)] * 600)
    dataset = TFRecordDataset(path, num_parallel_reads=parallel_reads)
    descriptor_count = len(os.listdir("/dev/fd"))
    tracemalloc.start()
    try:
        assert sum(1 for _ in dataset) == 600
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    next(iter(dataset))
    wait_until(lambda: not list_worker_threads() and len(os.listdir("/dev/fd")) <= descriptor_count)


def test_parsing_works_before_and_after_batching(tmp_path):
    rows = [
        {"x": [number, -number], "name": str(number), "tags": np.arange(number % 3)}
        for number in range(50)
    ]
    assert write_tfrecord(Dataset.from_list(rows), tmp_path / "a", "GZIP") == 50
    dense = {"x": records.FixedLenFeature([2], "int64"), "name": records.FixedLenFeature([], bytes)}
    source, parse = TFRecordDataset(tmp_path / "a", "GZIP"), parse_example_dataset(dense)
    expected = [records.parse_example(batch, dense) for batch in source.batch(16)]
    rebuilt = Dataset.deserialize(source.batch(16).apply(parse).serialize())
    for dataset in rebuilt, source.apply(parse).batch(16):
        assert_same_features(tuple(dataset), expected)
    sparse = parse_example_dataset({"tags": records.VarLenFeature("int64")})
    assert [len(row["tags"].values) for row in source.apply(sparse)] == [
        number % 3 for number in range(50)
    ]


def test_parse_example_dataset_matches_tensorflow(tmp_path):
    tf = pytest.importorskip("tensorflow")
    rows = (
        {"x": np.arange(number % 4), **({"y": number / 7} if number % 3 else {})}
        for number in range(20)
    )
    write_tfrecord(rows, path := str(tmp_path / "a"))

    def make_features(library):
        return {
            "x": library.VarLenFeature(tf.int64),
            "y": library.FixedLenFeature([], "float32", 9),
        }

    actual = TFRecordDataset(path).batch(8).apply(parse_example_dataset(make_features(records)))
    expected = tf.data.TFRecordDataset(path).batch(8)
    expected = expected.map(lambda batch: tf.io.parse_example(batch, make_features(tf.io)))
    assert_same_features(list(actual), list(expected))


def test_invalid_example_does_not_affect_other_elements(tmp_path):
    write_tfrecord([{"x": 0}, b"\xff", {"x": 2}, {"y": 3}, {"x": 4}], tmp_path / "a")
    parse = parse_example_dataset({"x": records.FixedLenFeature([], "int64")})
    actual = collect_records_and_errors(iter(TFRecordDataset(tmp_path / "a").apply(parse)))
    assert actual[::2] == [{"x": 0}, {"x": 2}, {"x": 4}]
    assert actual[3].__notes__ == ["in dataset stage 'parse_example', element 3"]


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_write_tfrecord_replaces_file_atomically(tmp_path, scheme):
    path = f"{scheme}{tmp_path}/a"
    write_tfrecord(make_numbered_records(3), path)
    with pytest.raises(TypeError, match="got int"):
        write_tfrecord([b"fine", 1], path)
    assert write_tfrecord(TFRecordDataset(path).skip(1), path) == 2
    assert list(TFRecordDataset(path)) == make_numbered_records(3)[1:]
    with pytest.raises(NotFoundError):
        list_files(f"{scheme}{tmp_path}/.*")
    with pytest.raises(InvalidArgumentError, match="not a regular file"):
        write_tfrecord([], f"{scheme}{tmp_path}")
