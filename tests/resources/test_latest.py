"""`Latest`."""

import multiprocessing
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.callers import Interrupted, run_concurrently
from support.waiting import wait_until

import tfqueues as tfq
from tfqueues._transport import sealed_arrays
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    OutOfRangeError,
    ProducerError,
)


def make_weights(value, width=4):
    return {"layers": [np.full(width, value), np.full(3, value)], "step": value}


@pytest.mark.parametrize("width", [4, 5000])
def test_published_value_is_immutable_snapshot(width):
    latest, published = tfq.Latest(), make_weights(1, width)
    assert latest.publish(published) == 1
    published["layers"][0][:] = -1
    version, first_value = latest.get()
    for value in range(2, 30):
        latest.publish(make_weights(value, width))
    assert (version, set(first_value["layers"][0]), latest.get()[1]["step"]) == (1, {1}, 29)
    with pytest.raises(ValueError, match="read-only"):
        first_value["layers"][0][0] = 0


def test_publish_wakes_all_satisfied_readers(caller):
    latest = tfq.Latest()
    readers = [caller.block(latest, "get", newer_than) for newer_than in (1, 0, 5, 0)]
    caller.call(latest, "publish", 10)
    assert readers[1].result() == readers[3].result() == (1, 10)
    latest.publish(20)
    assert readers[0].result() == (2, 20)
    readers[2].cancel()
    with pytest.raises(Interrupted):
        readers[2].result()
    with pytest.raises(DeadlineExceededError, match="newer than 2"):
        caller.call(latest, "get", 2, timeout=0.001)
    assert latest.statistics().consumers_waiting == 0


@pytest.mark.parametrize("failure", [None, KeyError()])
def test_close_wakes_readers_and_keeps_last_value(caller, failure):
    latest = tfq.Latest()
    latest.publish(1)
    reader = caller.block(latest, "get", 1)
    latest.__exit__(None, failure, None)
    with pytest.raises(OutOfRangeError if failure is None else ProducerError):
        reader.result()
    with pytest.raises(CancelledError):
        latest.publish(2)
    assert latest.get() == (1, 1)


def test_value_with_different_shape_changes_nothing():
    latest = tfq.Latest()
    latest.publish(make_weights(1))
    with pytest.raises(InvalidArgumentError, match=r"'layers'\[0\]: expected int64\[4\]"):
        latest.publish(make_weights(2, 5))
    assert (latest.version, latest.get()[1]["step"]) == (1, 1)


@pytest.mark.usefixtures("frequent_switches")
def test_concurrent_readers_see_consistent_values_and_increasing_versions():
    latest = tfq.Latest()

    def publish_values():
        with latest:
            for value in range(1, 1001):
                latest.publish(make_weights(value, 30_000))

    def read_values():
        version = 0
        while version < 1000:
            new_version, value = latest.get(version)
            assert version < new_version == value["step"]
            assert (value["layers"][0] == new_version).all()
            version = new_version

    run_concurrently(publish_values, read_values, read_values, read_values)


LARGE_WIDTH = 1 << 20


def get_mapped_file_name(array):
    """Return the name of the file whose mapping contains `array`, or "" if there is none."""
    address = array.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return "".join(line.split()[5:6]) if "memfd" in line else ""
    raise AssertionError("The array is not mapped.")


def count_file_references(name):
    """Count this process's mappings and descriptors of the file called `name`."""
    targets = []
    for path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # The descriptor has been closed meanwhile.
            targets.append(os.readlink(path))
    return " ".join([Path("/proc/self/maps").read_text(), *targets]).count(name)


@pytest.mark.parametrize("width", [4, 1024])
def test_torch_model_loads_published_state_dict(caller, width):
    torch = pytest.importorskip("torch")

    def make_model():
        layers = torch.nn.Linear(width, width), torch.nn.BatchNorm1d(4), torch.nn.Linear(width, 2)
        model = torch.nn.Sequential(*layers)
        model[2].bfloat16()
        model.register_buffer("scale", torch.rand((), dtype=torch.bfloat16))
        model.register_buffer("mask", torch.rand(3) > 0.5)
        return model

    latest, reader = tfq.Latest(), make_model()
    for expected_version in (1, 2):
        expected = make_model().state_dict()
        expected["1.num_batches_tracked"] += expected_version
        caller.call(latest, "publish", expected)
        for tensor in caller.call(latest, "get", engine="torch")[1].values():
            tensor.zero_()
        version, weights = caller.call(latest, "get", engine="torch")
        reader.load_state_dict(weights)
        assert version == expected_version
        for actual in weights, reader.state_dict():
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("engine", ["jax", "tensorflow"])
def test_other_engines_get_their_tensors(engine):
    library, latest = pytest.importorskip(engine), tfq.Latest()
    tensor_class = library.Array if engine == "jax" else library.Tensor
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    kernel = np.arange(LARGE_WIDTH, dtype=np.float32)
    latest.publish({"kernel": kernel, "scale": bfloat16(1.5), "name": "policy"})
    for source in latest, tfq.share(latest):
        value = source.get(engine=engine)[1]
        assert isinstance(value["kernel"], tensor_class)
        assert isinstance(value["scale"], tensor_class)
        np.testing.assert_array_equal(value["kernel"], kernel)
        assert (value["scale"].dtype, float(value["scale"])) == (bfloat16, 1.5)
        assert value["name"] == "policy"


def test_unknown_engine_is_rejected_before_waiting():
    for latest in tfq.Latest(), tfq.share(tfq.Latest()):
        with pytest.raises(InvalidArgumentError, match=r"engine must be one of .*'pytorch'"):
            latest.get(engine="pytorch")


def test_readers_map_one_file_that_is_freed_with_its_last_user():
    latest = tfq.Latest()
    handle = tfq.share(latest)
    for version in (1, 2):  # The first value is moved to its file, and the second written there.
        latest.publish(make_weights(version, LARGE_WIDTH))
        arrays = [source.get()[1]["layers"][0] for source in (handle, handle, latest)]
        [name] = set(map(get_mapped_file_name, arrays))
        assert name.startswith("/memfd:tfqueues-")
        assert not any(array.flags.writeable for array in arrays)
    latest.publish({"layers": [np.arange(2 * LARGE_WIDTH, dtype="i4")[::2], [3] * 3], "step": 3})
    assert all((array == 2).all() for array in arrays)
    del arrays
    assert handle.get()[1]["layers"][0][-1] == 2 * LARGE_WIDTH - 2
    latest.close()
    wait_until(lambda: count_file_references(name) == 0)
    restored = tfq.Latest()
    restored.load_state_dict(handle.state_dict())
    assert restored.get(2)[1]["layers"][0][1] == 2


def test_file_is_reused_only_if_no_process_maps_it():
    def make_file(value, superseded=None):
        return sealed_arrays.SealedArrays({0: np.full(4, value)}, superseded)

    def wait_and_check():
        has_published.wait()
        assert (views[0] == 2).all()

    first = make_file(1)
    second = make_file(2, first)
    assert second.location.name == first.location.name
    assert sealed_arrays.try_map_file(first.location) is None
    views, context = second.make_views(), multiprocessing.get_context("fork")
    assert make_file(3, second).location.name != second.location.name
    has_published = context.Event()
    child = context.Process(target=wait_and_check, daemon=True)
    child.start()
    views.clear()
    name = make_file(4, second).location.name
    has_published.set()
    child.join()
    assert (child.exitcode, name != second.location.name) == (0, True)
    assert make_file(5, second).location.name == second.location.name


def test_kept_values_never_change_while_other_files_are_reused():
    latest, kept_values, names = tfq.Latest(), {}, set()
    handle = tfq.share(latest)
    for version in range(1, 11):
        latest.publish(np.full(LARGE_WIDTH, version))
        value = handle.get()[1]
        assert value[0] == value[-1] == version
        names.add(get_mapped_file_name(value))
        if version in (2, 5):
            kept_values[version] = value if version == 2 else latest.get()[1]
    assert all((value == version).all() for version, value in kept_values.items())
    assert len(names) < 10


def test_file_cannot_be_changed_through_its_descriptor():
    file = sealed_arrays.SealedArrays({0: np.ones(4)})
    with open(file.location.path, "r+b", buffering=0) as writer:
        for change in partial(writer.write, b"x"), writer.truncate:
            with pytest.raises(PermissionError):
                change()


@pytest.mark.parametrize("publish_count", [1, 2])
def test_reader_whose_file_is_superseded_gets_newer_version(monkeypatch, publish_count):
    latest, try_map_file = tfq.Latest(), sealed_arrays.try_map_file
    latest.publish(np.full(LARGE_WIDTH, 1))
    handle, superseded_locations = tfq.share(latest), []
    handle.get()

    def publish_and_map(location):
        if len(superseded_locations) < publish_count:
            with monkeypatch.context() as patch:  # The owner maps its own files too.
                patch.setattr(sealed_arrays, "try_map_file", try_map_file)
                while try_map_file(location) is not None:
                    latest.publish(np.full(LARGE_WIDTH, latest.version + 1))
            superseded_locations.append(location)
        return try_map_file(location)

    monkeypatch.setattr(sealed_arrays, "try_map_file", publish_and_map)
    version, value = handle.get()
    assert version == latest.version > publish_count
    assert (value == version).all()
    assert bool(get_mapped_file_name(value)) == (publish_count == 1)


def test_reader_on_another_machine_gets_copy_without_file():
    latest = tfq.Latest()
    latest.publish(np.ones(LARGE_WIDTH))
    _, value, location = tfq.share(latest)._export(0, None, "another machine")
    assert (value.sum(), location, get_mapped_file_name(latest.get()[1])) == (LARGE_WIDTH, None, "")
