"""Column layouts, engines, division among ranks, and the validation of arguments."""

import pickle
import random

import numpy as np
import pytest
from numpy.testing import assert_equal

import tfqueues as tfq
from samples.stores import COLUMNS, TASKS, make_responses, make_store, make_train_store
from tfqueues.errors import InvalidArgumentError

ROWS = [[1, 2, 3], [], [4]]
for_each_interface = pytest.mark.parametrize(
    "get_interface", [lambda store: store, tfq.share], ids=["local", "shared"]
)


def make_column_store(dtype, shape):
    return tfq.SampleStore(None, {"x": (dtype, shape)}, {"first": ["x"], "second": ["x"]})


@for_each_interface
@pytest.mark.parametrize(
    "value",
    [
        ROWS,
        tuple(np.array(row, "i2") for row in ROWS),
        np.array(ROWS, object),
        tfq.PaddedRows(np.array([[1, 2, 3], [9, 9, 9], [4, 9, 9]]), [3, 0, 1]),
        tfq.PackedRows(np.arange(1, 5), [0, 3, 3, 4]),
    ],
)
def test_rows_in_any_layout_come_back_in_every_layout(get_interface, value):
    store = get_interface(make_column_store("int64", (None,)))
    store.put_samples({"x": value})
    batch = store.take_samples("first")
    assert [row.tolist() for row in batch["x"]] == ROWS
    assert batch.token_counts.tolist() == [3, 0, 1]
    assert_equal(tuple(batch.get_packed("x")), ([1, 2, 3, 4], [0, 3, 3, 4]))
    values, lengths = batch.get_padded("x", -1, pad_to_multiple=2)
    assert_equal((values, lengths), ([[1, 2, 3, -1], [-1] * 4, [4, -1, -1, -1]], [3, 0, 1]))


@for_each_interface
@pytest.mark.parametrize("size", [3, 200])
@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("count", [1, 70])
def test_store_and_each_task_have_own_copy_of_images(get_interface, size, is_ragged, count):
    store = get_interface(make_column_store("uint8", (None if is_ragged else size, size, 2)))
    expected = np.random.default_rng(0).integers(1, 255, (count, size, size, 2), "uint8")
    for images in expected.copy(), [np.asfortranarray(image) for image in expected]:
        store.put_samples({"x": images})
        for image in images:
            image[...] = 0
        for task in "first", "second":
            with store.take_samples(task) as batch:
                assert np.array_equal(batch["x"], expected)
                if is_ragged:
                    assert np.array_equal(batch.get_packed("x").values, np.vstack(expected))
                for image in batch["x"]:
                    image[...] = 0


@pytest.mark.parametrize("last_value", [2**31 - 1, -(2**31), 2**31, -(2**31) - 1, -(2**63)])
def test_int64_rows_keep_their_dtype_and_values_through_handle(last_value):
    store = tfq.share(make_column_store("int64", (None,)))
    expected = np.arange(-100, 39_900).reshape(100, -1)
    expected[-1, -1] = last_value
    for rows in list(expected), list(np.asfortranarray(expected)):
        store.put_samples({"x": rows})
        with store.take_samples("first") as batch:
            np.testing.assert_array_equal(batch["x"], expected, strict=True)
            assert batch.get_packed("x").values.dtype == np.int64


def test_several_unknown_dimensions_are_padded_and_unpadded():
    store = make_column_store("float32", (None, 2, None))
    rows = [np.ones((1, 2, 3)), np.full((2, 2, 1), 2)]
    store.put_samples({"x": rows})
    with store.take_samples("first") as batch:
        padded = batch.get_padded("x")
        with pytest.raises(InvalidArgumentError, match="only the first dimension"):
            batch.get_packed("x")
    assert (padded.values.shape, padded.values.sum()) == ((2, 2, 2, 3), 14)
    assert padded.lengths.tolist() == [[1, 3], [2, 1]]
    store.put_samples({"x": padded})
    assert_equal(store.take_samples("first")["x"], rows)


@for_each_interface
@pytest.mark.parametrize(
    ("dtype", "rows"), [(str, ["é", ""]), (bytes, [b"\0", b"a"]), (object, [{"a": [1]}, None])]
)
def test_strings_and_objects_round_trip(get_interface, dtype, rows):
    store = get_interface(make_column_store(dtype, ()))
    store.put_samples({"x": rows})
    store.load_state_dict(store.state_dict())
    assert store.take_samples("first")["x"].tolist() == rows


@for_each_interface
def test_torch_tensors_go_in_and_come_out(get_interface):
    torch = pytest.importorskip("torch")
    pytest.importorskip("ml_dtypes")
    store = get_interface(make_column_store(torch.bfloat16, (None,)))
    rows = [torch.tensor(row, dtype=torch.bfloat16, requires_grad=True) for row in ROWS]
    store.put_samples({"x": rows}, group=torch.tensor([7, 7, 8]), version=torch.tensor(2))
    store.put_samples({"x": torch.nested.as_nested_tensor(rows, layout=torch.jagged)})
    batch = store.take_samples("first", engine="torch")
    assert (batch.groups[:3], batch.versions[0]) == ([7, 7, 8], 2)
    assert [(row.dtype, row.tolist()) for row in batch["x"]] == 2 * [
        (torch.bfloat16, row) for row in ROWS
    ]
    values, lengths = batch.get_padded("x")
    assert (values.dtype, lengths.dtype, values[2].tolist()) == (
        torch.bfloat16,
        torch.int64,
        [4, 0, 0],
    )
    assert torch.equal(batch.split(1)[0].get_packed("x").values, torch.cat(rows * 2))


@pytest.mark.parametrize("engine", ["jax", "tensorflow"])
def test_other_engines_get_their_tensors_in_every_layout(engine):
    library, bfloat16 = pytest.importorskip(engine), pytest.importorskip("ml_dtypes").bfloat16
    tensor_class = library.Array if engine == "jax" else library.Tensor
    for dtype, get_interface in (np.int32, tfq.share), (bfloat16, lambda store: store):
        store = get_interface(make_column_store(dtype, (None,)))
        store.put_samples({"x": ROWS})
        with store.take_samples("first", engine=engine) as batch:
            rows, padded, packed = batch["x"], batch.get_padded("x"), batch.get_packed("x")
        assert all(isinstance(tensor, tensor_class) for tensor in (*rows, *padded, *packed))
        assert all(tensor.dtype == dtype for tensor in (*rows, padded.values, packed.values))
        for value in rows, padded, packed:
            store.put_samples({"x": value})
        with store.take_samples("first") as batch:
            assert [row.tolist() for row in dict(batch.items())["x"]] == 3 * ROWS


def test_token_columns_default_to_integer_vectors_that_task_reads():
    ragged = {"prompt": "int32", "response": "int64", "logp": "float32", "mask": "bool"}
    columns = {name: (dtype, (None,)) for name, dtype in ragged.items()}
    values = {"prompt": [[1]], "response": [[1, 2]], "logp": [[0.5] * 4], "mask": [[True] * 8]}
    for token_columns, expected in (None, [3, 2]), (["logp"], [4, 0]):
        tasks = {"all": list(columns), "score": ["response"]}
        store = tfq.SampleStore(1, columns, tasks, token_columns=token_columns)
        store.put_samples(values)
        assert [store.take_samples(task).token_counts[0] for task in tasks] == expected


@pytest.mark.parametrize("group_size", [None, 4])
@pytest.mark.parametrize("part_count", [1, 3, 4])
def test_split_balances_tokens_and_keeps_groups_whole(group_size, part_count):
    rng, store = random.Random(0), make_train_store(None, group_size)
    rows = [np.full(rng.randint(64, 1024), index) for index in range(192)]
    keys = store.put_samples({"response": rows}, [index // 4 for index in range(192)])
    with store.take_samples("train") as batch:
        parts = pickle.loads(pickle.dumps(batch.split(part_count)))
    assert sorted(key for part in parts for key in part.keys) == keys.tolist()
    for part in parts:
        assert len(part) == 192 // part_count
        assert_equal(part["response"], [rows[key - keys[0]] for key in part.keys])
        assert not group_size or all(part.groups.count(group) == 4 for group in part.groups)
        assert part.token_counts.sum() < 1.01 * batch.token_counts.sum() / part_count


def test_split_with_too_few_groups_has_empty_parts():
    store = make_train_store()
    store.put_samples(make_responses(1, 2))
    full, empty = store.take_samples("train").split(2)
    assert (len(full), len(empty), empty["response"]) == (2, 0, [])
    assert empty.get_padded("response").values.shape == (0, 0)
    assert empty.get_packed("response").offsets.tolist() == [0]


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"capacity": 0}, ValueError, "capacity must be at least 1"),
        ({"columns": {}}, ValueError, "columns must not be empty"),
        ({"columns": {"response": "int64"}}, TypeError, r"must be \(dtype, shape\)"),
        ({"columns": {"response": (str, (None,))}}, ValueError, "need a fixed shape"),
        ({"tasks": {"score": "response"}}, TypeError, "list of column names"),
        ({"tasks": {"score": ["answer"]}}, ValueError, "has the column 'answer'"),
        ({"group_size": {"test": 2}}, ValueError, "has the task 'test'"),
        ({"group_size": {"score": 2, "train": 4}}, ValueError, "the same for all"),
        ({"token_columns": ["reward"]}, ValueError, "unknown first dimension"),
        ({"group_timeout": 0}, ValueError, "must be positive"),
        ({"max_staleness": -1}, ValueError, "max_staleness must be at least 0"),
    ],
)
def test_invalid_declaration_names_its_cause(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        tfq.SampleStore(**{"capacity": 4, "columns": COLUMNS, "tasks": TASKS, **arguments})


INVALID_CALLS = [
    ("put_samples", [[1]], {}, "must map column names"),
    ("put_samples", {}, {}, "at least one column"),
    ("put_samples", {"answer": [1]}, {}, "has the column 'answer'"),
    ("put_samples", {"response": [1, 2]}, {}, r"'response': expected int64\[None\]"),
    ("put_samples", {"response": 1}, {}, "expected a list of rows"),
    ("put_samples", {"response": [[0.5], []]}, {}, "cannot become int64"),
    ("put_samples", {"response": ROWS, "reward": [1]}, {}, "expected 3 rows"),
    ("put_samples", {"response": tfq.PackedRows([1], [0, 2])}, {}, "offsets must rise"),
    ("put_samples", {"response": tfq.PaddedRows([[1]], [2])}, {}, "lengths must fit"),
    ("put_samples", {"response": ROWS}, {}, "whole groups of 2 rows"),
    ("put_samples", {"response": ROWS}, {"group": ["a"]}, "each of the 3 rows"),
    ("put_samples", {"response": ROWS}, {"group": 0.5}, "group must be a string"),
    ("put_samples", {"response": ROWS}, {"group": (0, 1, 7)}, "got the tuple"),
    ("put_samples", {"response": ROWS}, {"group": 1, "version": -1}, "at least 0"),
    ("update_samples", [0], {"values": {"reward": [1]}}, "keys must come from"),
    ("update_samples", [], {"values": {"reward": [1]}}, "expected 1 keys"),
    ("take_samples", "test", {}, "task must be one of"),
    ("take_samples", "train", {"max_size": 3, "min_size": 3}, "at least 4.*groups of 2"),
    ("take_samples", "score", {"engine": "caffe"}, "engine must be one of"),
    ("admit_samples", 0, {}, "count must be at least 1"),
]


@for_each_interface
def test_invalid_call_names_its_cause_and_changes_nothing(get_interface):
    store = get_interface(make_store())
    store.put_samples(make_responses(1, 2))
    statistics = store.statistics()
    for method, argument, kwargs, message in INVALID_CALLS:
        with pytest.raises((TypeError, InvalidArgumentError), match=message):
            getattr(store, method)(argument, **kwargs)
    assert store.statistics() == statistics


def test_report_shows_store():
    store = make_store(name="rollouts")
    store.put_samples(make_responses(1, 2))
    assert "SampleStore 'rollouts'" in str(tfq.observe.report())
    assert "2 stored, at version 0, open" in repr(store)


@for_each_interface
def test_put_above_pool_limit_keeps_rows_intact(get_interface):
    store = get_interface(make_column_store("int64", (None,)))
    values = np.arange(1 << 21)
    rows = [values[index:] for index in range(9)]
    store.put_samples({"x": rows})
    for row in rows:
        with store.take_samples("first", 1) as batch:
            assert np.array_equal(batch["x"][0], row)
