"""Every array op's handling of malformed, cyclic and None arguments, strings and shared memory."""

import itertools

import numpy as np
import pytest

from array_ops.calls import CALLS, IMAGES, MATRIX, ROW
from tfqueues import array_ops as ops
from tfqueues.errors import InvalidArgumentError

CYCLIC_LIST = []
CYCLIC_LIST += [CYCLIC_LIST, CYCLIC_LIST]
MALFORMED = [1.5, "a", "", b"\1", {0: 1}, [1.5], [[1], [1, 2]], np.array([1.5]), CYCLIC_LIST]
EXTREME = [None, -7, 2**62, 2**63, 10**400, -(10**400), [], [[[1]]], [1] * 70]
IN_PLACE_OPS = {"inplace_add", "inplace_sub", "inplace_update", "strided_slice_assign"}


def iter_replacements(argument, replacement):
    """Yield `replacement`, and then `argument` with each nested list item replaced by it."""
    yield replacement
    if isinstance(argument, list):
        for index, item in enumerate(argument):
            for replaced in iter_replacements(item, replacement):
                yield [*argument[:index], replaced, *argument[index + 1 :]]


def test_calls_cover_every_op():
    assert sorted(CALLS) == ops.__all__


@pytest.mark.parametrize("name", [name for name in CALLS if CALLS[name][1]])
def test_malformed_shape_axis_or_index_raises_invalid_argument(name):
    op, (operands, arguments) = getattr(ops, name), CALLS[name]
    for parameter, argument in arguments.items():
        for replacement in MALFORMED:
            for replaced in iter_replacements(argument, replacement):
                with pytest.raises(InvalidArgumentError):
                    op(**operands, **{**arguments, parameter: replaced})


@pytest.mark.parametrize("name", [name for name in CALLS if CALLS[name][1]])
def test_extreme_shape_axis_or_index_raises_only_invalid_argument(name):
    op, (operands, arguments) = getattr(ops, name), CALLS[name]
    error_types = set()
    for parameter, argument in arguments.items():
        for replacement in EXTREME:
            for replaced in iter_replacements(argument, replacement):
                try:
                    op(**operands, **{**arguments, parameter: replaced})
                except Exception as error:
                    error_types.add(type(error))
    assert error_types
    assert all(issubclass(error_type, InvalidArgumentError) for error_type in error_types)


@pytest.mark.parametrize("name", [name for name in CALLS if CALLS[name][0]])
def test_cyclic_operand_is_rejected(name):
    operands, arguments = CALLS[name]
    for parameter in operands.keys() - {"x", "ref"} if name in IN_PLACE_OPS else operands:
        if not isinstance(operands[parameter], str):
            with pytest.raises(InvalidArgumentError):
                getattr(ops, name)(**{**operands, parameter: CYCLIC_LIST}, **arguments)


@pytest.mark.parametrize("name", sorted(CALLS.keys() - IN_PLACE_OPS))
def test_result_shares_no_memory_with_arguments(name):
    def get_arrays(value):
        if isinstance(value, list | tuple):
            return [array for item in value for array in get_arrays(item)]
        return [value] if isinstance(value, np.ndarray) else []

    arguments = {**CALLS[name][0], **CALLS[name][1]}
    for result in get_arrays(getattr(ops, name)(**arguments)):
        assert not any(
            np.shares_memory(result, array) for array in get_arrays([*arguments.values()])
        )


@pytest.mark.parametrize(
    ("name", "arguments", "parameters"),
    [
        ("gather", (MATRIX, [1]), "axis batch_dims"),
        ("gather_nd", (MATRIX, [[1]]), "batch_dims"),
        ("reverse_sequence", (MATRIX, [1, 2, 3, 4], 1), "batch_axis"),
        ("strided_slice", (MATRIX, [1], [2]), "begin_mask ellipsis_mask shrink_axis_mask"),
        ("space_to_depth", (IMAGES, 2), "data_format"),
        ("matrix_diag", (ROW,), "align"),
        ("unique", (ROW,), "out_idx"),
        (
            "edit_distance",
            (([[0, 0]], [1], [1, 2]), ([[0, 0], [0, 1]], [2, 3], [1, 2])),
            "normalize",
        ),
        ("quantize", (ROW, 0.0, 2.0, "uint8"), "mode round_mode"),
        ("dequantize", (ROW.astype("u1"), 0.0, 2.0), "mode dtype"),
        ("quantize_and_dequantize", (ROW - 1.3,), "signed_input num_bits round_mode"),
        ("fake_quant_with_min_max_args", (ROW,), "min max num_bits"),
    ],
)
def test_none_selects_the_default(name, arguments, parameters):
    op = getattr(ops, name)
    np.testing.assert_equal(op(*arguments, **dict.fromkeys(parameters.split())), op(*arguments))


def test_scatter_nd_concatenates_strings():
    indices = [[0], [2], [0]]
    assert ops.scatter_nd(indices, ["a", "b", "c"], [4]).tolist() == [b"ac", b"", b"b", b""]
    for dtype in object, "U1", np.dtypes.StringDType():
        updates = np.array(["a", "b", "c"], dtype)
        assert ops.scatter_nd(indices, updates, [3]).tolist() == ["ac", "", "b"]
    assert ops.scatter_nd([[1]], np.array([[b"a", b"bc"]]), [2, 2]).tolist() == [
        [b"", b""],
        [b"a", b"bc"],
    ]


def test_str_written_to_bytes_array_is_encoded():
    assert ops.tensor_scatter_update(["a", "b"], [[0]], ["é"]).tolist() == ["é".encode(), b"b"]
    assert ops.tensor_strided_slice_update(["a", "b"], [0], [1], [1], "c").tolist() == [b"c", b"b"]
    assert ops.matrix_set_diag([["a"]], ["c"]).tolist() == [[b"c"]]
    assert ops.matrix_diag(["a", "b"], padding_value="-").tolist() == [[b"a", b"-"], [b"-", b"b"]]
    strings = np.array([b"a"], object)
    assert ops.dynamic_stitch([[0], [1]], [strings, ["c"]]).tolist() == [b"a", b"c"]
    assert ops.inplace_update(strings, [0], ["c"]).tolist() == [b"c"]


def test_shape_ops_keep_int64():
    for shape, dtype in (
        ([2, 1], np.int32),
        (np.array([2, 1], np.int32), np.int32),
        (np.array([2, 1], np.int64), np.int64),
        ([2**40, 1], np.int64),
    ):
        axes = ops.broadcast_gradient_args(shape, [1, 3])
        np.testing.assert_array_equal(axes, np.array([[1], [0]], dtype), strict=True)
        offsets = ops.concat_offset(0, [shape, shape])
        np.testing.assert_array_equal(
            offsets, np.array([[0, 0], [shape[0], 0]], dtype), strict=True
        )


def test_results_match_tensorflow():
    tf = pytest.importorskip("tensorflow")
    arguments = [[0], [2], [0]], tf.constant(["a", "b", "c"]), [4]
    assert ops.scatter_nd(*arguments).tolist() == tf.scatter_nd(*arguments).numpy().tolist()
    options = {"axis": 1, "batch_dims": None}
    assert (ops.gather(MATRIX, [1], **options) == tf.gather(MATRIX, [1], **options).numpy()).all()
    for dtype in tf.int32, tf.int64:
        s0, s1 = tf.constant([2, 1], dtype), tf.constant([1, 3], dtype)
        results = *ops.broadcast_gradient_args(s0, s1), *ops.concat_offset(0, [s0, s0])
        expected = (
            *tf.raw_ops.BroadcastGradientArgs(s0=s0, s1=s1),
            *tf.raw_ops.ConcatOffset(concat_dim=0, shape=[s0, s0]),
        )
        for result, tensor in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, tensor.numpy(), strict=True)


@pytest.mark.parametrize(
    ("dtype", "size"), [*itertools.product(["f2", "f4", "f8", "g"], [1, 7, 8]), ("f4", 2**20 + 1)]
)
def test_check_numerics_copies_extreme_values_and_finds_every_non_finite_one(dtype, size):
    limits = np.finfo(dtype)
    values = np.array([limits.max, limits.min, limits.smallest_subnormal, 0], dtype)
    array = np.tile(values, size // 4 + 1)[:size]
    assert np.array_equal(ops.check_numerics(array, ""), array)
    for index, value in (0, np.inf), (size // 2, -np.inf), (size - 1, np.nan):
        array[index] = value
        with pytest.raises(InvalidArgumentError, match="Tensor had"):
            ops.check_numerics(array, "")
        array[index] = 0


def test_large_inplace_update_keeps_the_last_row_of_each_index():
    indices = np.random.default_rng(0).integers(0, 30_000, 40_000)
    updates = np.arange(40_000 * 64, dtype=np.float32).reshape(-1, 64)
    expected = np.zeros((30_001, 64), np.float32)
    result = ops.inplace_update(expected.copy(), indices, updates)
    for index, row in zip(indices, updates, strict=True):
        expected[index] = row
    assert np.array_equal(result, expected)
