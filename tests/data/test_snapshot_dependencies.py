"""A snapshot is rewritten when a file, a package or an HTTP resource that it used changes."""

import functools
import http.server
import os
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tfqueues.data import Dataset, read_csv
from tfqueues.errors import FailedPreconditionError


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("inputs").mkdir()


def add_nonce(value):
    """Add random bytes, so that equal results of two iterations must come from a snapshot."""
    return value, os.urandom(8)


def assert_snapshot_value(dataset, expected, **options):
    snapshot = dataset.map(add_nonce).snapshot("output[1]*", **options)
    elements = list(snapshot)
    assert [value for value, _ in elements] == [expected]
    assert list(snapshot) == elements


def get_hidden_path(index):
    """Return a path of which no string constant in the pipeline is a part."""
    return f"{index}/stupni"[::-1]


def read_number(index):
    return int(Path(get_hidden_path(index)).read_text())


def read_on_own_thread(index):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(read_number, index).result()


def read_natively(path):
    import pyarrow

    with pyarrow.OSFile(path) as file:
        return int(file.read())


ONE_INDEX = Dataset.range(1)
FILE_READERS = {
    "consumer thread": ONE_INDEX.map(read_number),
    "worker thread": ONE_INDEX.map(read_number, workers=2),
    "worker process": ONE_INDEX.map(read_number, workers=1, processes=True),
    "own thread": ONE_INDEX.map(read_on_own_thread),
    "generator": Dataset.from_generator(lambda: [read_number(0)]).prefetch(1),
    "inner dataset": ONE_INDEX.flat_map(lambda _: ONE_INDEX.map(read_number)),
    "native, from an element": ONE_INDEX.map(get_hidden_path).map(read_natively),
}


@pytest.mark.parametrize("name", FILE_READERS)
def test_file_opened_by_function_is_dependency(name):
    pytest.importorskip("pyarrow")
    for number in (1, 22):
        Path("inputs/0").write_text(str(number))
        assert_snapshot_value(FILE_READERS[name], number)


def test_snapshot_inherits_dependencies_of_upstream_snapshot():
    inner = ONE_INDEX.map(read_number).snapshot("inner")
    for number in (1, 22):
        Path("inputs/0").write_text(str(number))
        assert list(inner) == [number]
        assert_snapshot_value(inner, number)


@pytest.mark.parametrize(
    ("path", "function"),
    [
        ("inputs/part-0.bin", lambda index: read_natively(f"inputs/part-{index}.bin")),
        ("inputs/0.bin", lambda index: read_natively("inputs/%d.bin" % index)),  # noqa: UP031
        ("inputs/x.bin", lambda index: read_natively(f"input{'s' * (index + 1)}/x.bin")),
        ("part-00.bin", lambda index: read_natively(f"part-{index:02}.bin")),
    ],
)
def test_file_opened_natively_through_template_is_dependency(path, function):
    pytest.importorskip("pyarrow")
    for number in (1, 22):
        Path(path).write_text(str(number))
        assert_snapshot_value(ONE_INDEX.map(function), number)


def test_listed_directory_is_dependency():
    dataset = ONE_INDEX.map(lambda index: len(os.listdir(get_hidden_path(index)[:-2])))
    for file_count in (1, 2):
        Path("inputs", str(file_count)).touch()
        assert_snapshot_value(dataset, file_count)


def test_output_files_and_consumer_files_are_not_dependencies():
    def write_files(index):
        with open(f"inputs/log-{index}.txt", "a") as log, tempfile.NamedTemporaryFile() as scratch:
            log.write("called")
            return add_nonce(Path(scratch.name).read_bytes())

    def consume_dataset():
        for element in Dataset.range(2).map(write_files).snapshot("output"):
            Path("progress").write_text(Path("progress").read_text() + ".")
            yield element

    Path("progress").touch()
    assert list(consume_dataset()) == list(consume_dataset())


def import_and_scale(number):
    import example_scaler

    return example_scaler.scale(number + 1)


@pytest.mark.parametrize("distribution", ["example_scaler", "other_name"])
def test_distribution_version_is_dependency(tmp_path, monkeypatch, distribution):
    for version in (1, 2):
        site = tmp_path / str(version) / "site-packages"
        metadata = site / f"{distribution}-{version}.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
        (metadata / "top_level.txt").write_text("example_scaler\n")
        (site / "example_scaler.py").write_text(f"def scale(n): return n * {version}\n")
        # Only this directory is searched for metadata, which keeps the test quick.
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(site), os.path.dirname(os.__file__)])
            assert_snapshot_value(ONE_INDEX.map(import_and_scale), version)
            del sys.modules["example_scaler"]


class FileHandler(http.server.SimpleHTTPRequestHandler):
    def send_header(self, keyword, value):
        if keyword != "Last-Modified" or "undated" not in self.path:
            super().send_header(keyword, value)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server_url(tmp_path):
    for module in ("aiohttp", "fsspec", "pyarrow"):
        pytest.importorskip(module)
    handler = functools.partial(FileHandler, directory=tmp_path / "inputs")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def read_column(url):
    return read_csv(url).map(lambda row: row["n"])


@pytest.mark.parametrize(
    "make_dataset", [read_column, lambda url: Dataset.from_list([url]).flat_map(read_column)]
)
def test_last_modified_header_is_dependency(server_url, make_dataset):
    for number in (1, 2):
        Path("inputs/a.csv").write_text(f"n\n{number}\n")
        os.utime("inputs/a.csv", (1000 * number, 1000 * number))
        assert_snapshot_value(make_dataset(f"{server_url}/a.csv"), number)


def test_url_without_validator_requires_key(server_url):
    Path("inputs/undated.csv").write_text("n\n1\n")
    dataset = read_column(f"{server_url}/undated.csv")
    with pytest.raises(FailedPreconditionError, match="neither ETag nor Last-Modified"):
        list(dataset.snapshot("output"))
    assert_snapshot_value(dataset, 1, key="v1")
