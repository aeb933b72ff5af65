"""One valid call of each array op, with every shape, axis and index argument passed by keyword."""

import numpy as np

ROW = np.arange(4, dtype=np.float32)
MATRIX = np.arange(16, dtype=np.float32).reshape(4, 4)
IMAGES = np.arange(256, dtype=np.float32).reshape(4, 4, 4, 4)
PIXELS = IMAGES.astype(np.uint8)
ONES = [1, 1, 1, 1]
PAIRS = [[0, 0], [0, 0]]
MASK_NAMES = "begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"
SLICE = {"begin": [0], "end": [4], "strides": [1], **dict.fromkeys(MASK_NAMES, 0)}
SPARSE = np.array([[0, 0]]), np.array([7]), np.array([1, 1])
RANGE = {"min_range": -1.0, "max_range": 1.0}
SCALAR_BOUNDS = {"inputs": MATRIX, "min": np.array(-1, "f4"), "max": np.array(1, "f4")}
VECTOR_BOUNDS = {"inputs": MATRIX, "min": -1 - ROW, "max": 1 + ROW}


def make_calls(names, operands, **integer_arguments):
    return dict.fromkeys(names.split(), (operands, integer_arguments))


# For each op: its other operands, and its shapes, axes and indices. Where it can, the call leaves
# the values unchanged, which is when a result is most likely to be a view of an operand.
CALLS = {
    **make_calls("batch_to_space", {"input": IMAGES}, block_shape=[1, 1], crops=PAIRS),
    **make_calls("space_to_batch", {"input": IMAGES}, block_shape=[1, 1], paddings=PAIRS),
    **make_calls("space_to_depth depth_to_space", {"input": IMAGES}, block_size=2),
    **make_calls("bitcast", {"input": MATRIX, "type": "int32"}),
    **make_calls("broadcast_gradient_args", {}, s0=[4, 1], s1=[1]),
    **make_calls("check_numerics", {"tensor": MATRIX, "message": "loss"}),
    **make_calls("concat_offset", {}, concat_dim=0, shape=[[1, 2], [3, 2]]),
    **make_calls("diag", {"diagonal": ROW[:1]}),
    **make_calls("diag_part", {"input": MATRIX[:1, :1]}),
    **make_calls("dynamic_partition", {"data": ROW}, partitions=[0] * 4, num_partitions=1),
    **make_calls("dynamic_stitch parallel_dynamic_stitch", {"data": [ROW]}, indices=[[0, 1, 2, 3]]),
    **make_calls("edit_distance", {}, hypothesis=SPARSE, truth=SPARSE),
    **make_calls("ensure_shape", {"x": MATRIX}, shape=[4, None]),
    **make_calls(
        "extract_image_patches",
        {"images": IMAGES, "padding": "SAME"},
        sizes=ONES,
        strides=ONES,
        rates=ONES,
    ),
    **make_calls(
        "extract_volume_patches",
        {"input": IMAGES[None], "padding": "SAME"},
        ksizes=[1] * 5,
        strides=[1] * 5,
    ),
    **make_calls(
        "fake_quant_with_min_max_args fake_quant_with_min_max_vars", SCALAR_BOUNDS, num_bits=8
    ),
    **make_calls(
        "fake_quant_with_min_max_args_gradient fake_quant_with_min_max_vars_gradient",
        {"gradients": MATRIX, **SCALAR_BOUNDS},
        num_bits=8,
    ),
    **make_calls("fake_quant_with_min_max_vars_per_channel", VECTOR_BOUNDS, num_bits=8),
    **make_calls(
        "fake_quant_with_min_max_vars_per_channel_gradient",
        {"gradients": MATRIX, **VECTOR_BOUNDS},
        num_bits=8,
    ),
    **make_calls("fingerprint", {"data": MATRIX}),
    **make_calls("gather", {"params": MATRIX}, indices=[0, 1, 2, 3], axis=0, batch_dims=0),
    **make_calls("gather_nd", {"params": MATRIX}, indices=[[0], [1]], batch_dims=0),
    **make_calls("inplace_add inplace_sub inplace_update", {"x": ROW.copy(), "v": ROW[:1]}, i=[0]),
    **make_calls("invert_permutation", {}, x=np.arange(4)),
    **make_calls("list_diff", {"x": ROW, "y": ROW[:0]}),
    **make_calls("lower_bound upper_bound", {"sorted_inputs": MATRIX, "values": MATRIX}),
    **make_calls("matrix_band_part", {"input": MATRIX}, num_lower=-1, num_upper=-1),
    **make_calls("matrix_diag", {"diagonal": ROW}, k=0, num_rows=4, num_cols=4),
    **make_calls("matrix_diag_part", {"input": MATRIX}, k=0),
    **make_calls("matrix_set_diag", {"input": MATRIX, "diagonal": ROW}, k=0),
    **make_calls(
        "mirror_pad mirror_pad_grad", {"input": MATRIX, "mode": "REFLECT"}, paddings=PAIRS
    ),
    **make_calls("one_hot", {}, indices=[0, 1], depth=2, axis=0),
    **make_calls("quantize", {"input": MATRIX, "T": "uint8", **RANGE}, axis=None),
    **make_calls("dequantize", {"input": PIXELS, **RANGE}, axis=None),
    **make_calls("quantize_and_dequantize", {"input": MATRIX}, num_bits=8, axis=0),
    **make_calls(
        "quantized_concat",
        {"values": [PIXELS], "input_mins": [0.0], "input_maxes": [1.0]},
        concat_dim=0,
    ),
    **make_calls("quantized_instance_norm", {"x": PIXELS, "x_min": 0.0, "x_max": 1.0}),
    **make_calls("reverse_sequence", {"input": MATRIX}, seq_lengths=ONES, seq_axis=1, batch_axis=0),
    **make_calls("scatter_nd", {"updates": ROW}, indices=[[0], [1], [2], [3]], shape=[4]),
    **make_calls("split_v", {"value": MATRIX}, size_splits=[4], axis=0),
    **make_calls("strided_slice", {"input_": MATRIX}, **SLICE),
    **make_calls("strided_slice_assign", {"ref": MATRIX.copy(), "value": MATRIX}, **SLICE),
    **make_calls("strided_slice_grad", {"dy": MATRIX}, shape=[4, 4], **SLICE),
    **make_calls("tensor_strided_slice_update", {"input": MATRIX, "value": MATRIX}, **SLICE),
    **make_calls(
        "tensor_scatter_add tensor_scatter_sub tensor_scatter_update",
        {"tensor": ROW, "updates": ROW[:1]},
        indices=[[0]],
    ),
    **make_calls("tile_grad", {"input": MATRIX}, multiples=[1, 1]),
    **make_calls("unique unique_with_counts", {"x": ROW}, axis=0),
}
