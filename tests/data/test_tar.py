"""`read_tar`: grouping, header formats, and corrupt archives."""

import gzip
import shutil
import subprocess
import sys
import tarfile

import pytest
from support.datasets import check_resumes
from support.shard_files import collect_partitions, make_tar, read_results

from tfqueues.data import read_tar
from tfqueues.data._kernels.tar_headers import parse_header, parse_pax_records
from tfqueues.data._readers.shards import tar
from tfqueues.errors import DataLossError, InvalidArgumentError

pytest.importorskip("fsspec")
pytest.importorskip("zlib_ng")

# Each member takes 1024 bytes, and each sample 2048.
MEMBERS = [(f"{key}.{extension}", key.encode()) for key in "abcd" for extension in ("cls", "jpg")]


@pytest.fixture(params=[1, 5000])
def chunk_bytes(request, monkeypatch):
    monkeypatch.setattr(tar, "CHUNK_BYTES", request.param)


def make_member(name, member_type):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = member_type, "a.jpg"
    return info


def read_keys(path):
    """Return the key of each complete sample, and "!" for each error, after checking resumption."""
    dataset = read_tar(path, workers=0)
    check_resumes(lambda: dataset)
    for count in (2, 23):
        assert collect_partitions(dataset, count) == collect_partitions(dataset, 1)
    results = read_results(dataset)
    assert all(len(sample) == 4 for sample in results if isinstance(sample, dict))
    assert all(f"{path}, byte " in str(error) for error in results if not isinstance(error, dict))
    return "".join(sample["__key__"] if isinstance(sample, dict) else "!" for sample in results)


@pytest.mark.parametrize(
    "archive_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
)
def test_samples_agree_with_webdataset(tmp_path, archive_format):
    tar_iterators = pytest.importorskip("webdataset.tariterators")
    long_key = "é" * 60 + "/" + "x" * 80
    members = [
        make_member("v1.0", tarfile.DIRTYPE),
        ("v1.0/a.JPG", b"\xff" * 700),
        ("README", b"no extension"),
        ("v1.0/a.seg.png", b""),
        ("__meta__/a.json", b"{}"),
        (f"{long_key}.txt", bytes(1024)),
        ("v1.0/a.cls", b"3"),
    ]
    (path := tmp_path / "a.tar").write_bytes(make_tar(members, archive_format))
    with path.open("rb") as stream:
        files = tar_iterators.tar_file_expander([{"url": str(path), "stream": stream}])
        expected = list(tar_iterators.group_by_keys(files))
    assert [sample["__key__"] for sample in expected] == ["v1.0/a", long_key, "v1.0/a"]
    assert list(read_tar(path)) == expected


def test_hidden_members_do_not_split_a_sample(tmp_path):
    members = [("d/._a.cls", b"x"), ("d/a.cls", b"1"), ("d/._a.jpg", b"x"), ("d/a.jpg", b"2")]
    (path := tmp_path / "a.tar").write_bytes(make_tar(members))
    assert read_keys(path) == "d/a"


def test_concatenated_compressed_and_empty_archives(tmp_path, chunk_bytes):
    data = make_tar(MEMBERS[:4], tarfile.PAX_FORMAT) + make_tar([]) + make_tar(MEMBERS[4:])
    for name, content in [("plain", data), ("compressed", gzip.compress(data))]:
        (path := tmp_path / name).write_bytes(content)
        assert read_keys(path) == "abcd"


def test_brace_patterns(tmp_path):
    for number in (8, 9, 10):
        (tmp_path / f"s{number:02}.tar").write_bytes(make_tar([(f"{number}.cls", b"")]))
    assert [row["__key__"] for row in read_tar(tmp_path / "s{08..10}.tar")] == ["8", "9", "10"]
    assert [row["__key__"] for row in read_tar(tmp_path / "s{10,09}.tar")] == ["10", "9"]
    literal_path = (tmp_path / "s08.tar").rename(tmp_path / "{a,b}.tar")
    assert [row["__key__"] for row in read_tar(literal_path)] == ["8"]
    with pytest.raises(InvalidArgumentError, match="must ascend"):
        read_tar(tmp_path / "s{10..08}.tar")


def test_columns_and_defaults(tmp_path):
    (path := tmp_path / "a.tar").write_bytes(make_tar(MEMBERS[:3]))
    first, error = read_results(read_tar(path, ["jpg"]))
    assert first == {"__key__": "a", "__url__": str(path), "jpg": b"a"}
    assert "byte 2048: the sample 'b' has no member with the extension 'jpg'" in str(error)
    assert [row["jpg"] for row in read_tar(path, defaults={"jpg": b""})] == [b"a", b""]


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (make_member("b.txt", tarfile.LNKTYPE), "is a hard link"),
        (make_member("b.txt", tarfile.SYMTYPE), "is a symbolic link"),
        (("b.JPG", b""), "repeats the extension 'jpg'"),
        (("b.txt", bytes(5000)), "makes its sample larger than 4096 bytes"),
    ],
)
def test_invalid_member_fails_only_its_sample(tmp_path, monkeypatch, member, message):
    monkeypatch.setattr(tar, "MAX_SAMPLE_BYTES", 4096)
    (path := tmp_path / "a.tar").write_bytes(make_tar([*MEMBERS[:4], member, *MEMBERS[4:]]))
    assert read_keys(path) == "a!cd"
    with pytest.raises(InvalidArgumentError, match=f"byte 4096: the member 'b.*' {message}"):
        list(read_tar(path))


@pytest.mark.parametrize(
    ("offset", "expected"),
    [
        (130, "!bcd"),
        (2048 + 130, "a!cd"),
        (3072 + 130, "a!cd"),
        (2048, "!!cd"),
        (3072, "a!!d"),
        (7168 + 130, "abc!"),
        (7168, "abc!!"),
    ],
)
def test_corrupt_header_yields_no_incomplete_sample(tmp_path, chunk_bytes, offset, expected):
    data = bytearray(make_tar(MEMBERS))
    data[offset] ^= 0x10
    (path := tmp_path / "a.tar").write_bytes(data)
    assert read_keys(path) == expected


def test_zeroed_header_is_not_the_end_of_the_archive(tmp_path):
    data = bytearray(make_tar(MEMBERS))
    data[3072:3584] = bytes(512)
    (path := tmp_path / "a.tar").write_bytes(data)
    assert read_keys(path) == "a!!d"


@pytest.mark.parametrize(
    ("size", "expected"), [(0, "!"), (3072, "a!"), (3584, "a!"), (4608, "ab!")]
)
def test_truncated_archive(tmp_path, chunk_bytes, size, expected):
    (path := tmp_path / "a.tar").write_bytes(make_tar(MEMBERS)[:size])
    assert read_keys(path) == expected
    with pytest.raises(DataLossError, match="the archive is truncated"):
        list(read_tar(path))


def test_other_file_is_rejected(tmp_path):
    (path := tmp_path / "a.tar").write_text("<html>Not found</html>" * 100)
    with pytest.raises(DataLossError, match="not a tar archive"):
        list(read_tar(path))


@pytest.mark.parametrize("archive_format", ["gnu", "posix"])
def test_sparse_member_of_gnu_tar_fails_only_its_sample(tmp_path, archive_format):
    for name, data in MEMBERS:
        (tmp_path / name).write_bytes(data)
    with (tmp_path / "b.jpg").open("wb") as file:
        for index in range(30):
            file.seek(index << 16)
            file.write(b"x")
    if not (program := shutil.which("tar")) or sys.platform != "linux":
        pytest.skip("GNU tar is not installed.")
    options = ["--sparse", "--hole-detection=raw", f"--format={archive_format}", "-cf", "all.tar"]
    subprocess.run([program, *options, *dict(MEMBERS)], cwd=tmp_path, check=True)
    assert read_keys(tmp_path / "all.tar") == "a!cd"
    with pytest.raises(InvalidArgumentError, match=r"'b\.jpg' is a sparse file"):
        list(read_tar(tmp_path / "all.tar"))


def test_header_agrees_with_tarfile_for_a_size_in_base_256():
    info = tarfile.TarInfo("video.mp4")
    info.size = 1 << 40
    assert parse_header(info.tobuf(tarfile.GNU_FORMAT)) == (b"video.mp4", 1 << 40, b"0")


@pytest.mark.parametrize("data", [b"0 ", b"2 ", b"9 a=b\n", b"9" * 30, b"path=a\n"])
def test_invalid_pax_record(data):
    with pytest.raises(ValueError, match="pax record"):
        parse_pax_records(data, {})
