"""Incomplete and growing record files, forked processes, and local paths and patterns."""

import contextlib
import glob
import os
import zlib

import pytest
from support.datasets import collect_records_and_errors
from support.records import (
    COMPRESSIONS,
    make_numbered_records,
    write_records,
)
from support.scripts import run_script

import tfqueues as tfq
from tfqueues.errors import DataLossError, NotFoundError
from tfqueues.records import TFRecordReader, TFRecordWriter, matching_files


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.tfrecord"


def write_and_raise(path, records, compression):
    with contextlib.suppress(KeyboardInterrupt), TFRecordWriter(path, compression) as writer:
        for record in records:
            writer.write(record)
        raise KeyboardInterrupt


def append_bytes(path, data):
    with open(path, "ab") as file:
        file.write(data)


def assert_ends_in_data_loss(iterator, expected_records):
    *records, error = collect_records_and_errors(iterator)
    assert records == expected_records
    assert isinstance(error, DataLossError)


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("record_count", [0, 3, 20_000])
def test_exception_in_with_block_marks_file_incomplete(path, compression, record_count):
    records = make_numbered_records(record_count)
    write_and_raise(path, records, compression)
    assert_ends_in_data_loss(TFRecordReader(path, compression), records)
    assert_ends_in_data_loss(iter(tfq.data.TFRecordDataset(path, compression)), records)
    with pytest.raises(DataLossError, match=r"writer ended with an exception\.$"):
        list(TFRecordReader(path, compression))


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("record_count", [0, 3])
def test_tensorflow_detects_incomplete_file(path, compression, record_count):
    tf = pytest.importorskip("tensorflow")
    write_and_raise(path, make_numbered_records(record_count), compression)
    for iterator in (
        tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator(),
        tf.compat.v1.io.tf_record_iterator(str(path), compression),
    ):
        assert [next(iterator) for _ in range(record_count)] == make_numbered_records(record_count)
        with pytest.raises(tf.errors.DataLossError):
            next(iterator)


def test_exception_after_close_leaves_file_complete(path):
    with contextlib.suppress(KeyError), TFRecordWriter(path) as writer:
        writer.write(b"a")
        writer.close()
        raise KeyError
    assert list(TFRecordReader(path)) == [b"a"]


def test_failed_writes_and_uncaught_exceptions_leave_incomplete_files(tmp_path):
    result = run_script(f"""
        import atexit, contextlib, os, resource
        os.chdir({str(tmp_path)!r})

        @atexit.register
        def write_after_finalizers():
            with tfq.records.TFRecordWriter("late") as writer:
                writer.write(b"late")

        import tfqueues as tfq
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        for flush_interval in 1, 3:
            with contextlib.suppress(OSError):
                with tfq.records.TFRecordWriter(f"full-{{flush_interval}}") as writer:
                    for index in range(9):
                        writer.write(f"{{index:04}}")
                        if (index + 1) % flush_interval == 0:
                            writer.flush()
        writer = tfq.records.TFRecordWriter("uncaught")
        writer.write(b"0000")
        raise KeyError
    """)
    assert result.stderr.endswith("KeyError\n")
    for name, record_count in ("full-1", 4), ("full-3", 3), ("uncaught", 1):
        assert_ends_in_data_loss(
            TFRecordReader(tmp_path / name), make_numbered_records(record_count)
        )
    assert list(TFRecordReader(tmp_path / "late")) == [b"late"]


def test_multiprocessing_child_closes_writers_at_exit(tmp_path):
    result = run_script(f"""
        import multiprocessing, os, threading, tfqueues as tfq
        os.chdir({str(tmp_path)!r})

        def write_after_main_thread():
            threading.main_thread().join()
            writer.write(b"0001")

        def write_without_closing(name):
            global writer
            writer = tfq.records.TFRecordWriter(name, "GZIP")
            writer.write(b"0000")
            threading.Thread(target=write_after_main_thread).start()
            assert name == "complete"

        for name in "complete", "failed":
            context = multiprocessing.get_context("fork")
            context.Process(target=write_without_closing, args=[name]).start()
    """)
    assert list(TFRecordReader(tmp_path / "complete", "GZIP")) == make_numbered_records(2), (
        result.stderr
    )
    assert_ends_in_data_loss(TFRecordReader(tmp_path / "failed", "GZIP"), make_numbered_records(2))


def test_inherited_objects_raise_and_child_writes_nothing(tmp_path):
    write_records(tmp_path / "input", make_numbered_records(5))
    result = run_script(f"""
        import os, sys, tfqueues as tfq
        os.chdir({str(tmp_path)!r})
        reader = tfq.records.TFRecordReader("input")
        next(reader)
        source = tfq.records.RecordInput("input")
        cached = tfq.records.TFRecordWriter("simplecache::file://uploaded")
        with tfq.records.TFRecordWriter("output", "GZIP") as writer, reader, source:
            writer.write(b"before")
            if not os.fork():
                for call in (
                    lambda: writer.write(b"child"), writer.flush, writer.close, cached.close,
                    reader.__next__, reader.close, source.get_yield_op, source.close,
                ):
                    try:
                        call()
                    except tfq.errors.FailedPreconditionError:
                        print("raised")
                sys.exit()
            os.wait()
            writer.write(b"after")
            print(len(list(reader)), len(source.get_yield_op()), os.path.exists("uploaded"))
    """)
    assert result.stdout.split() == ["raised"] * 8 + ["4", "1", "False"], result.stderr
    assert list(TFRecordReader(tmp_path / "output", "GZIP")) == [b"before", b"after"]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_reader_follows_open_writer(path, compression):
    with TFRecordWriter(path, compression) as writer:
        reader = TFRecordReader(path, compression)
        assert list(reader) == []
        for record in b"a", b"", os.urandom(600_000), b"b":
            writer.write(record)
            writer.flush()
            assert list(reader) == [record]
            assert list(reader) == []
    assert list(reader) == []


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_reader_resumes_after_truncated_file_grows(path, compression):
    write_records(path, make_numbered_records(3), compression)
    data = path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        reader = TFRecordReader(path, compression)
        records = [
            outcome for outcome in collect_records_and_errors(reader) if isinstance(outcome, bytes)
        ]
        append_bytes(path, data[size:])
        assert records + list(reader) == make_numbered_records(3)


def test_dataset_reads_records_appended_after_open(path):
    records = [bytes([index]) * 600_000 for index in range(8)]
    with TFRecordWriter(path) as writer:
        for record in records[:4]:
            writer.write(record)
        iterator = iter(tfq.data.TFRecordDataset(path))
        assert next(iterator) == records[0]
        for record in records[4:]:
            writer.write(record)
    assert list(iterator) == records[1:]


def test_unfinished_stream_without_writer_raises_data_loss(path):
    write_records(path, make_numbered_records(3))
    compressor = zlib.compressobj()
    path.write_bytes(compressor.compress(path.read_bytes()) + compressor.flush(zlib.Z_SYNC_FLUSH))
    assert_ends_in_data_loss(TFRecordReader(path, "ZLIB"), make_numbered_records(3))


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_reader_does_not_resume_in_replaced_or_deleted_file(path, compression):
    first, second = (
        TFRecordReader(write_records(path, make_numbered_records(2), compression), compression)
        for _ in "12"
    )
    assert list(first) == list(second) == make_numbered_records(2)
    write_records(path, make_numbered_records(50, "b"), compression)
    assert list(first) == []
    path.unlink()
    assert list(second) == []


@pytest.mark.parametrize(
    "pattern",
    [
        "*/*/*.x",
        "**/*.x",
        "**",
        "data/**.x",
        "*/.*",
        ".*/*",
        "data/[!a]/?.x",
        "data/a/../*",
        "*::*",
    ],
)
def test_local_patterns_match_like_glob(tmp_path, monkeypatch, pattern):
    root = tmp_path / "run[1]"
    for name in "data/a/0.x", "data/1.x", "data/.2.x", ".cache/3.x", "disk/b/4.x", "a::b":
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "data/b").symlink_to(root / "disk/b")
    monkeypatch.chdir(root)
    matches = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    expected = [f"{root}/{match}" for match in matches]
    assert matching_files(pattern) == expected
    assert matching_files(f"{glob.escape(str(root))}/{pattern}") == expected
    with pytest.raises(NotFoundError):
        matching_files(f"{pattern}.missing")


@pytest.mark.parametrize("name", ["a*", "a[1]", "a::b", "data:a", "file:a", "a,b", "~/a", "a?/[b]"])
def test_output_path_is_not_expanded(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    write_records("a1", [b"other"])
    write_records(name, [b"first"])
    assert list(TFRecordReader(tmp_path / name)) == [b"first"]
    tfq.data.write_tfrecord([b"second"], name)
    assert list(tfq.data.TFRecordDataset(name)) == [b"second"]
    with tfq.records.RecordInput(name) as source:
        assert source.get_yield_op().tolist() == [b"second"]
    tfq.save(name, [3])
    assert tfq.load(tmp_path / name) == [3]
    assert list(TFRecordReader("a1")) == [b"other"]


def test_output_url_is_not_expanded(tmp_path):
    url = f"memory:/{tmp_path}/run[1]/a*"
    tfq.data.write_tfrecord([b"record"], url)
    assert list(TFRecordReader(url)) == [b"record"]
