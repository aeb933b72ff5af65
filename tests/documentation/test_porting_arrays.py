"""Each array row of docs/porting.md returns the same result as its TensorFlow ops."""

import copy

import numpy as np
import pytest
from support.porting_graphs import call_raw_op, open_session, tf, v1
from support.porting_page import ROWS_BY_NAME, list_section_names, run_row_code
from support.tensorflow_results import assert_same_values


def make_floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def make_uint8s(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, "u1")


X, IMAGES, PAIRS = make_floats(2, 3, 4), make_floats(4, 4, 6, 4), [[1, 0], [2, 1], [0, 3]]
MASKS = {"begin_mask": 1, "end_mask": 4, "shrink_axis_mask": 2}
SLICE = {"begin": [1, 2, 3], "end": [2, 3, 3], "strides": [1, 1, -2], "masks": MASKS, **MASKS}
SCATTER = {"indices": [[1, 2], [0, 1], [1, 2]], "updates": make_floats(3, 4)}
ROWS = {"x": X, "i": [1], "v": make_floats(1, 3, 4)}
BOUNDS = {"sorted_inputs": np.int32([[1, 3, 3], [0, 2, 9]]), "values": np.int32([[3, 0], [9, 2]])}
BAND = {"k": [-1, 2], "padding_value": np.float32(9)}
REPEATS, COLUMNS = np.int32([7, 3, 7, 0, 3, 7]), np.int32([[5, 1, 5], [2, 2, 2]])
FAKE = {"gradients": X + 1, "inputs": X, "min": -0.7, "max": 1.1, "num_bits": 5}
CHANNELS = FAKE | {"min": np.float32([-1, -0.5, -2, 0]), "max": np.float32([1, 0.3, 0.5, 2])}
RANGE = {"min_range": -3.0, "max_range": 4.0, "mode": "SCALED"}
SPARSE = {
    "hypothesis": ([[0, 0], [0, 1], [1, 0]], [1, 2, 3], [2, 2]),
    "truth": ([[0, 0], [1, 0], [1, 1], [1, 2]], [1, 4, 3, 5], [2, 3]),
}

# The arguments for each row, under its first name. The cell and the ops get the same ones.
ARGUMENTS = {
    "broadcast_args": {"s0": [2, 1, 4], "s1": [3, 1]},
    "broadcast_to": {"input": make_floats(3, 1), "shape": [2, 3, 4]},
    "concat": {"values": [X, make_floats(2, 1, 4)], "axis": -2, "concat_dim": -2},
    "conjugate_transpose": {"x": X + 1j * X[::-1], "perm": [1, 2, 0]},
    "const": {"value": [[1, 2]], "dtype": np.float16},
    "deep_copy": {"x": X, "input": X},
    "empty": {"shape": [2, 3], "dtype": np.int32, "init": True},
    "expand_dims": {"input": X, "axis": -2},
    "fill": {"dims": [2, 3], "value": np.float32(7)},
    "immutable_const": {"dtype": np.float32, "shape": X.shape, "memory_region_name": "x.bin"},
    "ones_like": {"x": X},
    "pack": {"values": [X, -X], "axis": -2},
    "pad": {"input": X, "paddings": PAIRS},
    "pad_v2": {"input": X, "paddings": PAIRS, "constant_values": 7.0},
    "parallel_concat": {"values": [X[:1], -X[1:]], "shape": X.shape},
    "quantized_reshape": {
        "tensor": make_uint8s(2, 6),
        "shape": [3, -1],
        "input_min": -1.0,
        "input_max": 2.0,
    },
    "rank": {"input": X},
    "reshape": {"tensor": X.T, "shape": [-1, 6]},
    "reverse": {"tensor": X, "dims": [True, False, True]},
    "reverse_v2": {"tensor": X, "axis": [0, -1]},
    "shape": {"input": X},
    "shape_n": {"input": [X, IMAGES]},
    "size": {"input": X},
    "split": {"value": X, "num_split": 2, "axis": -1},
    "squeeze": {"input": make_floats(1, 3, 1, 1), "axis": [0, -1]},
    "tile": {"input": X, "multiples": [2, 1, 3]},
    "transpose": {"x": X, "perm": [1, 2, 0]},
    "unpack": {"value": X, "num": 4, "axis": -1},
    "unravel_index": {"indices": np.int64([5, 23]), "dims": np.int64([2, 3, 4])},
    "where": {"condition": X > 0},
    "zeros_like": {"x": X},
    "batch_to_space": {"input": IMAGES, "block_size": 2, "crops": PAIRS[:2]},
    "batch_to_space_nd": {"input": IMAGES, "block_shape": [1, 2], "crops": PAIRS[:2]},
    "bitcast": {"input": X, "type": np.int16},
    "broadcast_gradient_args": {"s0": [2, 1, 4], "s1": [3, 1]},
    "check_numerics": {"tensor": X, "message": "loss"},
    "concat_offset": {"concat_dim": 1, "shape": [[2, 3], [2, 1], [2, 5]]},
    "depth_to_space": {"input": IMAGES, "block_size": 2},
    "diag": {"diagonal": X[0]},
    "diag_part": {"input": make_floats(2, 3, 2, 3)},
    "edit_distance": {**SPARSE, "normalize": False},
    "ensure_shape": {"input": X, "shape": [2, None, 4]},
    "extract_image_patches": {
        "images": IMAGES,
        "ksizes": [1, 2, 3, 1],
        "strides": [1, 1, 2, 1],
        "rates": [1, 2, 1, 1],
        "padding": "SAME",
    },
    "extract_volume_patches": {
        "input": IMAGES[None],
        "ksizes": [1, 2, 2, 3, 1],
        "strides": [1, 2, 1, 2, 1],
        "padding": "VALID",
    },
    "fingerprint": {"data": X, "method": "farmhash64"},
    "gather": {"params": X, "indices": [[1, 0, 1]]},
    "gather_v2": {"params": X, "indices": [[3, 0], [1, 1]], "axis": 2, "batch_dims": 1},
    "gather_nd": {"params": X, "indices": SCATTER["indices"]},
    "inplace_add": ROWS,
    "inplace_sub": ROWS,
    "inplace_update": ROWS,
    "invert_permutation": {"x": [2, 0, 3, 1]},
    "list_diff": {"x": REPEATS, "y": [3, 4]},
    "lower_bound": BOUNDS,
    "upper_bound": BOUNDS,
    "matrix_band_part": {"input": X, "num_lower": np.int64(0), "num_upper": np.int64(1)},
    "matrix_diag": {"diagonal": X},
    "matrix_diag_v2": {"diagonal": make_floats(2, 4, 3), "num_rows": 3, "num_cols": 4, **BAND},
    "matrix_diag_part": {"input": X},
    "matrix_diag_part_v2": {"input": X, **BAND},
    "matrix_set_diag": {"input": X, "diagonal": make_floats(2, 3)},
    "matrix_set_diag_v2": {"input": X, "diagonal": make_floats(2, 4, 3), **BAND},
    "mirror_pad": {"input": X, "paddings": PAIRS, "mode": "REFLECT"},
    "mirror_pad_grad": {
        "input": make_floats(3, 6, 7).round(),
        "paddings": PAIRS,
        "mode": "SYMMETRIC",
    },
    "one_hot": {"indices": [2, -1, 0], "depth": 4, "on_value": 5.0, "off_value": 1.0, "axis": 0},
    "reverse_sequence": {"input": X, "seq_lengths": [4, 2, 3], "seq_dim": 2, "batch_dim": 1},
    "scatter_nd": {"shape": X.shape, **SCATTER},
    "space_to_batch": {"input": IMAGES, "block_size": 2, "paddings": [[1, 1], [0, 2]]},
    "space_to_batch_nd": {"input": IMAGES, "block_shape": [5, 3], "paddings": PAIRS[:2]},
    "space_to_depth": {"input": IMAGES, "block_size": 2},
    "split_v": {"value": X, "size_splits": [1, -1], "axis": 2, "num_split": 2},
    "strided_slice": {"input": X, **SLICE},
    "strided_slice_assign": {"ref": X, "value": make_floats(2, 2), **SLICE},
    "strided_slice_grad": {"shape": X.shape, "dy": make_floats(2, 2), **SLICE},
    "tensor_scatter_add": {"tensor": X, "input": X, **SCATTER},
    "tensor_scatter_sub": {"tensor": X, **SCATTER},
    "tensor_scatter_update": {"tensor": X, **SCATTER},
    "tensor_strided_slice_update": {"input": X, "value": make_floats(2, 2), **SLICE},
    "tile_grad": {"input": X.round(), "multiples": [2, 1, 2]},
    "unique": {"x": REPEATS},
    "unique_v2": {"x": COLUMNS, "axis": [1]},
    "unique_with_counts": {"x": REPEATS},
    "unique_with_counts_v2": {"x": COLUMNS, "axis": [1]},
    "quantize_v2": {"input": X, "T": tf.qint8, **RANGE},
    "dequantize": {"input": make_uint8s(2, 6), **RANGE},
    "quantize_and_dequantize": {
        "input": X,
        "input_min": -1.0,
        "input_max": 1.5,
        "signed_input": True,
        "num_bits": 4,
        "range_given": True,
    },
    "quantized_concat": {
        "concat_dim": 1,
        "values": [make_uint8s(2, 3), make_uint8s(2, 5)],
        "input_mins": [-1.0, -2.3],
        "input_maxes": [3.1, 2.0],
    },
    "quantized_instance_norm": {"x": make_uint8s(1, 2, 3, 2), "x_min": -1.0, "x_max": 2.0},
    "fake_quant_with_min_max_args": FAKE,
    "fake_quant_with_min_max_args_gradient": FAKE,
    "fake_quant_with_min_max_vars": FAKE,
    "fake_quant_with_min_max_vars_gradient": FAKE,
    "fake_quant_with_min_max_vars_per_channel": CHANNELS,
    "fake_quant_with_min_max_vars_per_channel_gradient": CHANNELS,
    "placeholder": {"value": X, "dtype": np.float32, "shape": X.shape},
    "placeholder_with_default": {"input": X, "shape": X.shape},
    "identity": {"input": X},
    "guarantee_const": {"input": X},
    "stop_gradient": {"input": X},
    "debug_gradient_identity": {"input": X},
}
EXTRAS = {"edit_distance": "rapidfuzz", "fingerprint": "farmhash"}


def as_quantized(value):
    if isinstance(value, list):
        return [as_quantized(item) for item in value]
    return tf.bitcast(value, tf.quint8) if getattr(value, "dtype", None) == np.uint8 else value


def make_variable(session, value, *, use_resource=False):
    variable = v1.Variable(value, use_resource=use_resource)
    session.run(variable.initializer)
    return variable


def run_tensorflow_op(session, name, arguments):
    arguments = {key: as_quantized(value) for key, value in arguments.items()}
    match name:
        case "const":
            arguments["value"] = tf.make_tensor_proto(arguments["value"], arguments["dtype"])
        case "edit_distance":
            for side, parts in SPARSE.items():
                keys = (f"{side}_{part}" for part in ("indices", "values", "shape"))
                arguments.update(zip(keys, parts, strict=True))
        case "identity_n":
            return session.run(call_raw_op(name, input=[arguments["input"]]))[0]
        case "placeholder" | "placeholder_v2":
            x = call_raw_op(name, **arguments)
            return session.run(2 * x, {x: arguments["value"]})
        case "placeholder_with_default":
            return session.run(2 * call_raw_op(name, **arguments))
        case "tile_grad":
            tile = tf.zeros(np.floor_divide(arguments["input"].shape, arguments["multiples"]))
            tiled = tf.tile(tile, arguments["multiples"])
            return session.run(tf.gradients(tiled, tile, tf.constant(arguments["input"]))[0])
        case "ref_identity" | "debug_gradient_ref_identity":
            arguments["input"] = make_variable(session, arguments["input"])
        case "strided_slice_assign":
            arguments["ref"] = make_variable(session, arguments["ref"])
        case "resource_strided_slice_assign":
            ref = make_variable(session, arguments.pop("ref"), use_resource=True)
            session.run(call_raw_op(name, ref=ref.handle, **arguments))
            return session.run(ref)
    return session.run(call_raw_op(name, **arguments))


@pytest.mark.parametrize("name", list_section_names("Arrays"))
def test_row_matches_tensorflow_op(name, tmp_path, monkeypatch):
    assert ROWS_BY_NAME[name].is_compared
    if name in EXTRAS:
        pytest.importorskip(EXTRAS[name])
    if name == "immutable_const":
        monkeypatch.chdir(tmp_path)
        X.tofile("x.bin")
    arguments = ARGUMENTS[ROWS_BY_NAME[name].names[0]]
    with open_session(name) as session:
        expected = run_tensorflow_op(session, name, arguments)
    tolerance = {"rtol": 1e-5, "atol": 1e-5} if "quant" in name else {}
    # A copy, for the ops that write in place.
    assert_same_values(run_row_code(name, **copy.deepcopy(arguments)), expected, **tolerance)
