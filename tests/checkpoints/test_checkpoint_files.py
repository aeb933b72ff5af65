"""`save` and `load`."""

import collections
import enum
import json
import os
import signal
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from support import comparison
from support.callers import run_concurrently
from support.comparison import Point, assert_same, make_object_array, make_value_of_every_type
from support.scripts import run_script
from support.waiting import wait_until

import tfqueues as tfq
from tfqueues import errors

FIXTURES = Path(__file__).parents[1] / "fixtures"
LARGE_SIZE = 1 << 20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state[1].npz"


def save_and_load(path, state):
    tfq.save(path, state)
    return tfq.load(path)


def update_json_member(path, name, updates):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = json.dumps(json.loads(members[name]) | updates)
    with zipfile.ZipFile(path, "w") as archive:
        for member, contents in members.items():
            archive.writestr(member, contents)


def test_every_supported_type_round_trips(path):
    state = [make_value_of_every_type(), 10**5000, -float("nan")]
    assert_same(save_and_load(path, state), state)


def test_version_1_file_is_loaded(monkeypatch):
    # The file records this module name for its named tuple.
    monkeypatch.setitem(sys.modules, "saved_values", comparison)
    state = tfq.load(FIXTURES / "checkpoint-v1.npz")
    assert_same(state, [make_value_of_every_type(), np.zeros((16, 32), np.float32)])


arrays = npst.arrays(npst.nested_dtypes(max_leaves=3), npst.array_shapes(min_dims=0, min_side=0))
keys = st.text() | st.integers()
structures = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | arrays,
    lambda children: (
        st.lists(children) | st.tuples(children, children) | st.dictionaries(keys, children)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(state=structures)
def test_arbitrary_structure_round_trips(tmp_path_factory, state):
    assert_same(save_and_load(tmp_path_factory.getbasetemp() / "nest", state), state)


@pytest.mark.parametrize("dtype", ["u1", ">f4", "M8[s]", "U3", "i1,f8", ml_dtypes.bfloat16])
def test_large_arrays_round_trip_with_any_strides(path, dtype):
    array = (np.arange(2 * LARGE_SIZE) % 251).astype("u1").reshape(2, -1, 512)
    array = array[:, : 2048 // np.dtype(dtype).itemsize + 1].astype(dtype)
    state = [array, array.T, array[::-1, :, ::2], np.broadcast_to(array[0, 0], (2048, 512))]
    assert_same(save_and_load(path, state), state)


def test_small_arrays_are_packed_and_loaded_as_separate_arrays(path):
    rows = np.arange(800_000).reshape(-1, 8)
    loaded = save_and_load(path, list(rows))
    assert np.array_equal(loaded, rows)
    assert all(row.flags.owndata and row.flags.writeable for row in loaded)
    assert path.stat().st_size < 1.5 * rows.nbytes


def test_numpy_loads_checkpoint_file(path):
    weights = np.arange(LARGE_SIZE, dtype=np.float32).reshape(4, -1)
    tfq.save(path, {"weights": weights, "small": np.uint8([1, 2])})
    with np.load(path, allow_pickle=False) as members:
        assert_same(members["state/array-0"], weights)
        assert members["state/packed-0"].tolist() == [1, 2]


def test_dict_subclasses_load_as_plain_dicts(path):
    state = collections.OrderedDict(b=collections.defaultdict(list, a=[1]), a=2)
    assert_same(save_and_load(path, state), {"b": {"a": [1]}, "a": 2})


def test_named_tuple_with_missing_class_keeps_its_fields(path):
    tfq.save(path, Point(1, 2))
    code = f"""
        import sys, tfqueues
        print(tfqueues.load({str(path)!r}), "saved_values" in sys.modules)
    """
    assert run_script(code, cwd=FIXTURES.parent).stdout == "Point(x=1, y=2) False\n"


def test_torch_model_and_optimizer_states_round_trip(path):
    torch = pytest.importorskip("torch")

    def make_model_and_optimizer():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        return model.bfloat16(), torch.optim.Adam(model.parameters())

    def run_training_step(model, optimizer):
        optimizer.zero_grad()
        model(torch.eye(3).bfloat16())[0, 0].backward()
        optimizer.step()
        return model.state_dict()

    first, second = make_model_and_optimizer(), make_model_and_optimizer()
    run_training_step(*first)
    states = save_and_load(path, [component.state_dict() for component in first])
    for component, state in zip(second, states, strict=True):
        component.load_state_dict(state)
    torch.testing.assert_close(
        run_training_step(*second), run_training_step(*first), rtol=0, atol=0
    )
    with pytest.raises(errors.InvalidArgumentError, match=r"state\[0\].*[sS]parse"):
        tfq.save(path, [torch.eye(2).to_sparse()])


def test_jax_arrays_load_as_numpy_arrays(path):
    jax = pytest.importorskip("jax")
    assert_same(save_and_load(path, jax.numpy.ones(2, "bfloat16")), np.ones(2, ml_dtypes.bfloat16))
    with pytest.raises(errors.InvalidArgumentError, match=r"state\['key'\].*key_data"):
        tfq.save(path, {"key": jax.random.key(0)})


def make_cyclic_list():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1, 2}, ": its type is set"),
        (enum.IntEnum("Color", "red").red, ": its type is Color"),
        ({1.5: 0}, ": the key 1.5 is a float"),
        (make_object_array(1, 2, 3, print).reshape(2, 2), r"\[\(1, 1\)\]: its type is builtin"),
        (np.ma.masked_equal([1, 2], 1), ": a masked array"),
        (np.zeros(1, "i4,O"), ": the dtype .* is not supported"),
        (make_cyclic_list(), r"\[0\].*contains itself"),
    ],
)
def test_unsupported_value_raises_with_key_path(path, value, message):
    tfq.save(path, "previous")
    with pytest.raises(errors.InvalidArgumentError, match=r"state\['a'\]\[1\]" + message):
        tfq.save(path, {"z": 0, "a": [np.zeros(LARGE_SIZE), value]})
    assert tfq.load(path) == "previous"
    assert list(path.parent.iterdir()) == [path]


def test_structure_at_maximum_depth_round_trips(path):
    state = 0
    for _ in range(100):
        state = {"in": state}
    assert save_and_load(path, state) == state
    with pytest.raises(errors.InvalidArgumentError, match="more than 100 levels"):
        tfq.save(path, [state])


def test_corruption_or_truncation_never_returns_wrong_data(path):
    state = {"a": np.arange(4), "b": b"bytes", "c": 1.5}
    tfq.save(path, state)
    original_bytes, error_count = path.read_bytes(), 0
    for position in range(len(original_bytes)):
        for mask in (1, 8, 255):
            corrupt_bytes = bytearray(original_bytes)
            corrupt_bytes[position] ^= mask
            path.write_bytes(corrupt_bytes)
            try:
                assert_same(tfq.load(path), state)
            except errors.DataLossError:
                error_count += 1
        path.write_bytes(original_bytes[:position])
        with pytest.raises(errors.DataLossError, match="truncated"):
            tfq.load(path)
    assert error_count > len(original_bytes)


def test_corrupt_large_array_error_names_the_member(path):
    tfq.save(path, np.zeros(LARGE_SIZE))
    with path.open("r+b") as file:
        file.seek(LARGE_SIZE)
        file.write(b"\1")
    with pytest.raises(errors.DataLossError, match=r"is corrupt: Bad CRC-32.*array-0"):
        tfq.load(path)


def test_newer_format_version_is_rejected(path):
    tfq.save(path, 1)
    update_json_member(path, "format.json", {"version": 2})
    with pytest.raises(errors.UnimplementedError, match=r"version 2.*Upgrade"):
        tfq.load(path)


@pytest.mark.parametrize(
    "updates",
    [{"dtypes": ["O"]}, {"packs": [2**50]}, {"nests": [["packed", 0, [2**40]]]}, {"nests": [[]]}],
)
def test_invalid_metadata_raises_data_loss(path, updates):
    tfq.save(path, np.arange(2))
    update_json_member(path, "state/nest.json", updates)
    with pytest.raises(errors.DataLossError):
        tfq.load(path)


def test_invalid_paths_raise_descriptive_errors(path):
    for error_type in (errors.NotFoundError, FileNotFoundError):
        with pytest.raises(error_type, match="does not exist"):
            tfq.load(path)
    with pytest.raises(errors.NotFoundError, match="directory"):
        tfq.save(path / "inner", 1)
    with pytest.raises(errors.InvalidArgumentError, match="not a regular file"):
        tfq.save(path.parent, 1)
    np.savez(path, x=make_object_array(print))
    with pytest.raises(errors.DataLossError, match="not a tfqueues checkpoint"):
        tfq.load(path)


def test_save_preserves_symlinks_and_permissions(path):
    tfq.save(path, 1)
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    tfq.save(link, 2)
    assert (link.is_symlink(), tfq.load(path), path.stat().st_mode & 0o777) == (True, 2, 0o600)


def test_killed_save_keeps_previous_file_and_next_save_removes_temporary_file(path):
    tfq.save(path, "previous")
    code = f"""
        import numpy as np, tfqueues
        tfqueues.save({str(path)!r}, np.broadcast_to(np.uint8(1), 2**32))
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)]) as process:
        try:
            wait_until(
                lambda: any(file.stat().st_size > LARGE_SIZE for file in path.parent.iterdir())
            )
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert tfq.load(path) == "previous"
    assert save_and_load(path, "next") == "next"
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("file_size_limit", [100_000, 20_000_000, 2**25 + 400])
def test_failed_write_keeps_previous_file(path, file_size_limit):
    tfq.save(path, "previous")
    result = run_script(f"""
        import resource, numpy as np, tfqueues
        resource.setrlimit(resource.RLIMIT_FSIZE, ({file_size_limit}, {file_size_limit}))
        tfqueues.save({str(path)!r}, np.zeros(2**22))
    """)
    assert "File too large" in result.stderr
    assert (tfq.load(path), os.listdir(path.parent)) == ("previous", [path.name])


def test_concurrent_saves_each_leave_a_complete_file(path):
    def save_repeatedly():
        return {len(set(save_and_load(path, np.full(1000, step)))) for step in range(15)}

    assert run_concurrently(save_repeatedly, save_repeatedly, save_repeatedly) == [{1}] * 3
