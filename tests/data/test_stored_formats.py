"""States, checkpoint files, snapshots and serialized datasets of version 0.1 remain usable."""

import contextlib
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from fixtures import released_cases
from fixtures.released_cases import ROOT, describe_results
from support.comparison import assert_same

import tfqueues as tfq
from tfqueues._utils import stored_names
from tfqueues.data import Dataset

# The archive was written with Python 3.11.
HAS_SAME_BYTECODE = sys.version_info[:2] == (3, 11)
# A snapshot's fingerprint includes the versions of the packages that its functions refer to.
STORED_NUMPY_VERSION = "2.4.6"
SNAPSHOT_STATES = {"snapshot", "file_cache"}
requires_same_bytecode = pytest.mark.skipif(
    not HAS_SAME_BYTECODE, reason="The stored data contains or hashes bytecode."
)
OPTIONAL_MODULES = {
    "read_csv": "pyarrow",
    "csv_dataset": "pyarrow",
    "library_function": "pyarrow",
    "lmdb": "lmdb",
}


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with zipfile.ZipFile(Path(released_cases.__file__).with_name("released-0.1.zip")) as archive:
        archive.extractall(directory)
    with contextlib.chdir(directory):
        released_cases.reset_input_mtimes()
    return directory


@pytest.fixture(scope="module")
def stored_states(archive_directory):
    return tfq.load(archive_directory / "states.npz")


@pytest.fixture(scope="module")
def serialized_datasets(archive_directory):
    return tfq.load(archive_directory / "serialized.npz")


@pytest.fixture(autouse=True)
def working_directory(archive_directory, monkeypatch):
    monkeypatch.chdir(archive_directory)


def skip_if_dependency_is_missing(name):
    if name in OPTIONAL_MODULES:
        pytest.importorskip(OPTIONAL_MODULES[name])


@pytest.mark.parametrize("name", released_cases.RESUMABLE_CASES)
def test_stored_state_resumes_exactly(name, stored_states):
    skip_if_dependency_is_missing(name)
    state, expected = stored_states[name]
    if not HAS_SAME_BYTECODE and (re.search(r"[\w>]#", repr(state)) or name in SNAPSHOT_STATES):
        pytest.skip("The state hashes bytecode.")
    with released_cases.RESUMABLE_CASES[name](state) as (_, iterator):
        assert describe_results(iterator) == expected != []


@requires_same_bytecode
@pytest.mark.parametrize("name", released_cases.PIPELINES)
def test_serialized_dataset_yields_same_elements(name, serialized_datasets):
    skip_if_dependency_is_missing(name)
    data, expected = serialized_datasets[name]
    dataset = Dataset.deserialize(data)
    stages = zip(dataset.stage.walk(), released_cases.PIPELINES[name]().stage.walk(), strict=True)
    for stage, expected_stage in stages:
        assert type(stage) is type(expected_stage)
        assert vars(stage).keys() <= vars(expected_stage).keys()
    assert describe_results(iter(dataset)) == expected


@requires_same_bytecode
@pytest.mark.parametrize("name", released_cases.SNAPSHOT_PIPELINES)
def test_stored_snapshot_is_reused(name):
    if name == "named_tuples" and np.__version__ != STORED_NUMPY_VERSION:
        pytest.skip("The pipeline refers to NumPy, so another version has another snapshot.")
    skip_if_dependency_is_missing(name)
    directory = Path(f"{ROOT}/snapshots/{name}")
    (path,) = directory.iterdir()
    contents = path.read_bytes()
    make_dataset = released_cases.SNAPSHOT_PIPELINES[name]
    elements = describe_results(iter(make_dataset().ignore_errors().snapshot(directory)))
    # `cache` seeds its input as `snapshot` does.
    assert elements == describe_results(iter(make_dataset().ignore_errors().cache()))
    assert list(directory.iterdir()) == [path]
    # Extraction changes the ctime of input files, so their snapshots are replaced in place.
    if name in released_cases.MEMORY_PIPELINES:
        assert path.read_bytes() == contents


def test_checkpoint_restores_library_named_tuples():
    assert_same(tfq.load("values.npz"), released_cases.make_resource_results())


@requires_same_bytecode
def test_state_restores_library_classes(stored_states):
    state, _ = stored_states["library_values"]
    expected_types = list(map(type, released_cases.make_library_values()))
    with released_cases.RESUMABLE_CASES["library_values"](state) as (_, iterator):
        assert [list(map(type, element)) for element in iterator] == [expected_types] * 4


@pytest.mark.parametrize("stored_name", stored_names.STORED_NAMES)
def test_stored_name_maps_to_current_object_and_back(stored_name):
    current = stored_names.import_current_object(stored_name)
    assert ":".join(stored_names.get_stored_name(current)) == f"tfqueues.{stored_name}"
