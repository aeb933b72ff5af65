"""`TFRecordWriter`, `TFRecordReader` and file patterns."""

import gc
import gzip
import http.server
import io
import os
import threading
import tracemalloc
import zipfile
import zlib
from functools import partial

import pytest
from support.callers import run_concurrently
from support.datasets import collect_records_and_errors
from support.records import (
    COMPRESSIONS,
    corrupt_byte,
    make_header,
    make_numbered_records,
    make_random_records,
    write_records,
)
from support.scripts import run_script

from tfqueues.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from tfqueues.records import TFRecordOptions, TFRecordReader, TFRecordWriter, matching_files

FRAMED_RECORD_BYTES = 20  # The size of a `make_numbered_records` record with its frame.


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.tfrecord"


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("records", [[], [b""], make_random_records(0)], ids=len)
def test_records_round_trip(path, compression, records):
    assert list(TFRecordReader(write_records(path, records, compression), compression)) == records


def test_writer_accepts_only_strings_and_buffers(path):
    with TFRecordWriter(path) as writer:
        for record in "é", bytearray(b"a"), memoryview(b"abcd")[::2]:
            writer.write(record)
        with pytest.raises(TypeError, match="serialize_example"):
            writer.write({"x": 1})
        with pytest.raises(TypeError, match="got int"):
            writer.write(3)
    assert list(TFRecordReader(path)) == ["é".encode(), b"a", b"ac"]
    with pytest.raises(FailedPreconditionError, match="closed"):
        writer.write(b"late")


def test_invalid_options_do_not_modify_file(path):
    write_records(path, [b"kept"])
    for options in "snappy", 3, True:
        with pytest.raises(InvalidArgumentError, match="compression_type"):
            TFRecordWriter(path, options)
    with pytest.raises(InvalidArgumentError, match="0 to 9"):
        TFRecordOptions("GZIP", 10)
    with pytest.raises(NotFoundError, match="nowhere"):
        TFRecordWriter(path.parent / "nowhere" / "file")
    assert list(TFRecordReader(path)) == [b"kept"]


def test_compression_level_affects_file_size(path):
    sizes = [
        os.path.getsize(write_records(path, [b"a" * 9999], TFRecordOptions(2, level)))
        for level in (0, 9)
    ]
    assert sizes[0] > 9999 > 200 > sizes[1]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_flush_and_garbage_collection_write_buffered_records(path, compression):
    writer = TFRecordWriter(path, compression)
    writer.write(b"one")
    writer.flush()
    assert next(TFRecordReader(path, compression)) == b"one"
    writer.write(b"two")
    del writer
    gc.collect()
    assert list(TFRecordReader(path, compression)) == [b"one", b"two"]


def test_writer_is_closed_at_exit_only_by_owner_process(path):
    result = run_script(f"""
        import os, sys, tfqueues as tfq
        writer = tfq.records.TFRecordWriter({str(path)!r}, "GZIP")
        writer.write(b"once")
        if os.fork():
            os.wait()
    """)
    assert result.returncode == 0, result.stderr
    assert list(TFRecordReader(path, "GZIP")) == [b"once"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a full disk")
def test_writer_rejects_writes_after_failure():
    writer = TFRecordWriter("/dev/full")
    with pytest.raises(OSError, match="No space"):
        writer.write(bytes(1 << 20))
    with pytest.raises(FailedPreconditionError, match="incomplete"):
        writer.write(b"next")
    with pytest.raises(FailedPreconditionError, match="incomplete"):
        writer.close()


def test_writer_and_reader_are_thread_safe(path):
    parts = [make_numbered_records(9000, name) for name in "abc"]
    with TFRecordWriter(path, "GZIP") as writer:
        run_concurrently(*[partial(list, map(writer.write, part)) for part in parts])
    reader = TFRecordReader(path, "GZIP")
    results = run_concurrently(*[partial(list, reader)] * 3)
    assert sorted(record for part in results for record in part) == [
        record for p in parts for record in p
    ]


def test_patterns_match_files_in_sorted_order(tmp_path):
    (tmp_path / "directory.x").mkdir()
    path_b, path_a, bracketed, hidden = (
        write_records(tmp_path / name, [name]) for name in ("b.x", "a.x", "c[1].y", "._a.x")
    )
    assert matching_files(tmp_path / ".*") == [hidden]
    assert matching_files(tmp_path / "*.x") == [path_a, path_b]
    assert list(TFRecordReader([bracketed, tmp_path / "?.x"])) == [b"c[1].y", b"a.x", b"b.x"]
    assert matching_files(f"file://{tmp_path}/a*") == [f"file://{path_a}"]
    with pytest.raises(NotFoundError, match=r"\*\.z"):
        TFRecordReader([path_a, tmp_path / "*.z"])
    with pytest.raises(NotFoundError, match="is a directory"):
        TFRecordReader(tmp_path)
    with pytest.raises(InvalidArgumentError, match="No files"):
        TFRecordReader([])


def test_reader_accepts_memory_and_zip_urls(path):
    records = make_random_records(1)
    write_records(f"memory:/{path}", records, "GZIP")
    assert list(TFRecordReader(f"memory:/{path.parent}/*", "GZIP")) == records
    with zipfile.ZipFile(path.with_suffix(".zip"), "w") as archive:
        archive.write(write_records(path, records), "inner/part-0")
    assert list(TFRecordReader(f"zip://inner/part-*::{archive.filename}")) == records


def test_reader_accepts_http_urls(path):
    pytest.importorskip("aiohttp")
    records = make_random_records(2)
    write_records(path, records)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=path.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/*.tfrecord"
            assert list(TFRecordReader(url, storage_options={"block_size": 0})) == records
        finally:
            server.shutdown()


def test_reader_accepts_named_and_concatenated_gzip_streams(path):
    plain_path = write_records(path, make_numbered_records(5))
    buffer = io.BytesIO()
    with gzip.GzipFile(plain_path, "wb", fileobj=buffer) as file:
        file.write(path.read_bytes())
    path.write_bytes(buffer.getvalue() + gzip.compress(b"") + gzip.compress(path.read_bytes()))
    assert list(TFRecordReader(path, "gzip")) == make_numbered_records(5) * 2


def test_corrupt_payload_loses_one_record(path):
    records = make_numbered_records(5)
    corrupt_byte(write_records(path, records), 2 * FRAMED_RECORD_BYTES + 13)
    *before, error, third, fourth = collect_records_and_errors(TFRecordReader(path))
    assert [*before, third, fourth] == records[:2] + records[3:]
    assert isinstance(error, DataLossError)
    assert f"{str(path)!r}, offset 40: the record fails" in str(error)


def test_corrupt_length_loses_rest_of_file(tmp_path):
    corrupt_byte(write_records(tmp_path / "a", make_numbered_records(5)), 2 * FRAMED_RECORD_BYTES)
    corrupt_byte(write_records(tmp_path / "b", make_numbered_records(2, "b")), -1)
    reader = TFRecordReader(tmp_path / "*", ignore_errors=True)
    assert list(reader) == [*make_numbered_records(2), b"b0000"]
    assert reader.ignored_errors == 2


def test_truncated_file_yields_its_complete_records(path):
    write_records(path, make_numbered_records(3))
    file_bytes = path.read_bytes()
    for size in range(len(file_bytes)):
        path.write_bytes(file_bytes[:size])
        actual = collect_records_and_errors(TFRecordReader(path))
        if size % FRAMED_RECORD_BYTES:
            assert (
                f"offset {size // FRAMED_RECORD_BYTES * FRAMED_RECORD_BYTES}: the file ends"
                in str(actual.pop())
            )
        assert actual == make_numbered_records(size // FRAMED_RECORD_BYTES)


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_corrupt_stream_yields_preceding_records(path, compression):
    records = make_numbered_records(2000)
    corrupt_byte(write_records(path, records, compression), -1)
    *valid_records, error = collect_records_and_errors(TFRecordReader(path, compression))
    assert valid_records == records
    assert "offset 40000 of the uncompressed data" in str(error)
    file_bytes = path.read_bytes()
    for size in 1, len(file_bytes) // 2, len(file_bytes) - 1:
        path.write_bytes(file_bytes[:size])
        *valid_records, error = collect_records_and_errors(TFRecordReader(path, compression))
        assert (
            valid_records
            == records[
                : len(zlib.decompressobj(47).decompress(file_bytes[:size])) // FRAMED_RECORD_BYTES
            ]
        )
        assert "truncated" in str(error)


@pytest.mark.parametrize("actual_compression", COMPRESSIONS)
def test_wrong_compression_error_suggests_correct_type(path, actual_compression):
    write_records(path, make_numbered_records(3), actual_compression)
    for requested_compression in set(COMPRESSIONS) - {actual_compression}:
        with pytest.raises(
            DataLossError, match=f"offset 0.*pass compression_type={actual_compression!r}"
        ):
            next(TFRecordReader(path, requested_compression))


def test_error_identifies_non_tfrecord_file(path):
    path.write_text("name,label\ncat,1\n")
    with pytest.raises(DataLossError, match="may not be a TFRecord file"):
        next(TFRecordReader(path))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("length", [2**30, 2**31, 2**63, 2**64 - 1, 2**64 - 16])
def test_invalid_length_causes_no_large_allocation(path, compress, length):
    path.write_bytes(compress(make_header(length) + bytes(100)))
    reader = TFRecordReader(path, None if compress is bytes else "GZIP")
    tracemalloc.start()
    try:
        with pytest.raises(DataLossError, match=f"record of {length} bytes"):
            next(reader)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_dependencies_load_lazily_and_import_error_names_extra():
    result = run_script("""
        import sys
        import tfqueues as tfq
        assert not {"fsspec", "fastcrc", "zlib_ng"} & set(sys.modules)
        sys.modules["fsspec"] = None
        assert tfq.records.decode_example(tfq.records.serialize_example({"a": 1}))["a"] == 1
        tfq.records.TFRecordReader("file")
    """)
    assert "pip install 'tfqueues[records]'" in result.stderr
