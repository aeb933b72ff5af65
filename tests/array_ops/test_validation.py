"""Invalid operands of the array ops raise an error that names the cause, and change nothing."""

import numpy as np
import pytest

from tfqueues import array_ops as ops
from tfqueues.errors import InvalidArgumentError

ROW = np.arange(4, dtype=np.float32)
MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)
IMAGES = np.zeros((1, 4, 4, 3), np.float32)
PIXELS = IMAGES.astype(np.uint8)
ONES = [1, 1, 1, 1]
SPARSE_SEQUENCE = [[0, 0]], [7], [1, 1]

INDEXING_CALLS = {
    "gather": lambda i: ops.gather(MATRIX, [0, i]),
    "gather, batched": lambda i: ops.gather(MATRIX.T.copy(), [0, 0, 0, i], batch_dims=1),
    "gather, strided": lambda i: ops.gather(MATRIX[:, ::2], [i]),
    "gather, objects": lambda i: ops.gather([b"a", b"b", b"c"], [i]),
    "gather, empty rows": lambda i: ops.gather(MATRIX[:, :0].copy(), [i]),
    "gather_nd": lambda i: ops.gather_nd(MATRIX.T, [[0, i]]),
    "scatter_nd": lambda i: ops.scatter_nd([[i]], [1.0], [3]),
    "tensor_scatter_update": lambda i: ops.tensor_scatter_update(MATRIX, [[i]], [ROW]),
    "tensor_scatter_add": lambda i: ops.tensor_scatter_add(MATRIX, [[i, 0]], [1]),
    "inplace_sub": lambda i: ops.inplace_sub(MATRIX.copy(), [i], [ROW]),
    "one_hot": lambda i: ops.one_hot([i], 3),
    "invert_permutation": lambda i: ops.invert_permutation([0, 1, i]),
    "reverse_sequence": lambda i: ops.reverse_sequence(MATRIX[:1, :2], [i], 1),
    "edit_distance": lambda i: ops.edit_distance(([[0, i]], [7], [1, 3]), SPARSE_SEQUENCE),
}


@pytest.mark.parametrize("name", INDEXING_CALLS)
@pytest.mark.parametrize("index", [-2, 3, 2**32, -(2**63)])
def test_out_of_range_index_is_rejected(name, index):
    INDEXING_CALLS[name](2)
    with pytest.raises(InvalidArgumentError, match=rf"= {index} is not in \[(0|-1), 3\)"):
        INDEXING_CALLS[name](index)


@pytest.mark.parametrize("name", INDEXING_CALLS)
def test_float_index_is_rejected(name):
    with pytest.raises(TypeError):
        INDEXING_CALLS[name](1.5)


INVALID_ARGUMENT_CASES = [
    ("gather", (MATRIX, [0]), {"axis": 2}, "axis"),
    ("gather", (MATRIX, [[0]]), {"batch_dims": 1}, "batch_dims"),
    ("gather", (MATRIX, [[0]] * 3), {"axis": 0, "batch_dims": 1}, "batch_dims"),
    ("gather", (MATRIX, np.array([2**63], np.uint64)), {}, "indices"),
    ("gather_nd", (MATRIX, [[0, 0, 0]]), {}, "rank"),
    ("scatter_nd", ([[0]], [1, 2], [3]), {}, "updates"),
    ("scatter_nd", ([[0]], [1], [-3]), {}, "negative"),
    ("scatter_nd", ([[0]], [1], [2**50]), {}, "1 TiB"),
    ("scatter_nd", ([[0, 0]], [1], [3]), {}, "2 coordinates"),
    ("tensor_scatter_update", (PIXELS, [[0, 0, 0, 0]], [300]), {}, "300"),
    ("inplace_add", (np.broadcast_to(ROW, (2, 4)), [0], [ROW]), {}, "read-only"),
    ("strided_slice", (MATRIX, [0], [1], [0]), {}, "strides"),
    ("strided_slice", (MATRIX, [0, 0], [1]), {}, "same length"),
    ("strided_slice", (MATRIX, [3], [4]), {"shrink_axis_mask": 1}, "out of bounds"),
    ("strided_slice", (MATRIX, [0, 0], [1, 1]), {"ellipsis_mask": 3}, "ellipsis_mask"),
    ("strided_slice_grad", ([4], [0], [2], [1], ROW), {}, "dy"),
    ("tensor_strided_slice_update", (MATRIX, [0], [2], [1], MATRIX), {}, "value"),
    ("one_hot", ([0], -1), {}, "depth"),
    ("one_hot", ([0], 2**50), {}, "1 TiB"),
    ("one_hot", ([0], 2, [1, 1]), {}, "scalar"),
    ("reverse_sequence", (MATRIX, [1, 1, 1], 0), {}, "both 0"),
    ("reverse_sequence", (MATRIX, [1], 1), {}, "seq_lengths"),
    ("unique", (MATRIX,), {}, "rank 1"),
    ("list_diff", (ROW, MATRIX), {}, "rank 1"),
    ("lower_bound", (MATRIX, MATRIX[:2]), {}, "values"),
    ("invert_permutation", ([1, 1],), {}, "1 is repeated"),
    ("matrix_band_part", (MATRIX, 4, 0), {}, "band"),
    ("matrix_diag", (ROW,), {"num_rows": 2}, "do not fit"),
    ("matrix_diag", (ROW,), {"k": 2**40}, "1 TiB"),
    ("matrix_diag_part", (MATRIX,), {"k": 4}, "no diagonal 4"),
    ("matrix_diag_part", (MATRIX,), {"k": (1, 0)}, "low, high"),
    ("matrix_set_diag", (MATRIX, ROW), {}, "diagonal"),
    ("matrix_set_diag", (MATRIX, ROW[:3]), {"align": "LEFT"}, "align"),
    ("diag_part", (MATRIX,), {}, "shape"),
    ("space_to_batch", (IMAGES, [3, 3], [[0, 0]] * 2), {}, "multiples"),
    ("space_to_batch", (IMAGES, [2, 0], [[0, 0]] * 2), {}, "block"),
    ("space_to_batch", (IMAGES, [2], [[0, 2**50]]), {}, "1 TiB"),
    ("batch_to_space", (IMAGES, [1], [[3, 2]]), {}, "crops"),
    ("space_to_depth", (IMAGES, 1), {}, "block_size"),
    ("depth_to_space", (IMAGES, 2), {}, "multiples"),
    ("extract_image_patches", (IMAGES, [2, 2], ONES, ONES, "SAME"), {}, "sizes"),
    ("extract_image_patches", (IMAGES, ONES, ONES, ONES, "same"), {}, "padding"),
    ("extract_image_patches", (IMAGES, [1, 2**30, 2**30, 1], ONES, ONES, "SAME"), {}, "1 TiB"),
    ("extract_volume_patches", (IMAGES, [1] * 5, [1] * 5, "SAME"), {}, "rank 5"),
    ("mirror_pad", (ROW, [[4, 0]], "REFLECT"), {}, "REFLECT padding of .* is too large"),
    ("mirror_pad", (ROW, [[-1, 0]], "REFLECT"), {}, "below 0"),
    ("mirror_pad", (ROW, [[1, 0]], "CONSTANT"), {}, "mode"),
    ("mirror_pad_grad", (ROW, [[3, 3]], "SYMMETRIC"), {}, "padding"),
    ("edit_distance", (SPARSE_SEQUENCE, ([[0, 0, 0]], [7], [1, 1, 1])), {}, "same rank"),
    ("edit_distance", (SPARSE_SEQUENCE, ([[0, 0]], [7, 8], [1, 2])), {}, "indices"),
    ("fingerprint", (ROW, "md5"), {}, "method"),
    ("bitcast", (PIXELS, "float32"), {}, "last size must be 4"),
    ("check_numerics", ([1.0, np.nan], "loss"), {}, "loss : Tensor had NaN"),
    ("ensure_shape", (MATRIX, [None, 3]), {}, r"got \[3, 4\]"),
    ("broadcast_gradient_args", ([2], [3]), {}, "cannot be broadcast"),
    ("concat_offset", (0, [[1, 2], [1, 3]]), {}, "cannot be concatenated"),
    ("split_v", (ROW, [1, -1, -1]), {}, "cannot split"),
    ("split_v", (ROW, [5, -1]), {}, "cannot split"),
    ("tile_grad", (ROW, [3]), {}, "tiles"),
    ("quantize", (ROW, 1.0, -1.0, "quint8"), {}, "min <= max"),
    ("quantize", (ROW, 0.0, np.nan, "quint8"), {}, "finite"),
    ("quantize", (MATRIX, [0.0], [1.0], "quint8"), {"axis": 1}, "shape"),
    ("quantize", (ROW, 0.0, 1.0, "quint8"), {"round_mode": "HALF_TO_EVEN"}, "SCALED"),
    ("dequantize", (PIXELS, 0.0, 1.0, "LINEAR"), {}, "mode"),
    ("quantize_and_dequantize", (ROW,), {"num_bits": 62}, "num_bits"),
    ("quantized_concat", (0, [PIXELS, PIXELS[0]], [0.0] * 2, [1.0] * 2), {}, "dimensions"),
    ("quantized_instance_norm", (PIXELS, 1.0, 1.0), {}, "empty"),
    ("fake_quant_with_min_max_args", (ROW, 1.0, 1.0), {}, "less than"),
    ("fake_quant_with_min_max_vars", (ROW, 0.0, 1.0, 17), {}, "num_bits"),
    ("fake_quant_with_min_max_vars_gradient", (MATRIX, ROW, 0.0, 1.0), {}, "gradients"),
]
TYPE_ERROR_CASES = [
    ("gather", (MATRIX, [True, False, True]), {}, "mask"),
    ("tensor_scatter_add", ([b"a"], [[0]], [b"b"]), {}, "numbers"),
    ("tensor_scatter_add", (PIXELS, [[0, 0, 0, 0]], [0.5]), {}, "updates"),
    ("inplace_update", ([1, 2], [0], [3]), {}, "NumPy array"),
    ("strided_slice", (MATRIX, [0.5], [1]), {}, "begin"),
    ("unique", (ROW, "float32"), {}, "out_idx"),
    ("bitcast", ([b"a"], "uint8"), {}, "numbers"),
    ("bitcast", (np.zeros(2, np.int64), object), {}, "numbers"),
    ("check_numerics", (PIXELS, ""), {}, "floats"),
    ("edit_distance", (MATRIX, SPARSE_SEQUENCE), {}, "dense_shape"),
    ("quantize", (ROW, 0.0, 1.0, "int64"), {}, "int32"),
    ("dequantize", ([1, 2], 0.0, 1.0), {}, "dtype"),
]


@pytest.mark.parametrize(
    ("error_type", "name", "arguments", "options", "pattern"),
    [
        pytest.param(error_type, *case, id=f"{case[0]}: {case[-1]}")
        for error_type, cases in (
            (InvalidArgumentError, INVALID_ARGUMENT_CASES),
            (TypeError, TYPE_ERROR_CASES),
        )
        for case in cases
    ],
)
def test_error_message_names_the_invalid_argument(error_type, name, arguments, options, pattern):
    with pytest.raises(error_type, match=pattern):
        getattr(ops, name)(*arguments, **options)


@pytest.mark.parametrize("op", [ops.inplace_update, ops.inplace_add, ops.inplace_sub])
def test_rejected_in_place_op_leaves_target_unchanged(op):
    x = MATRIX.copy()
    with pytest.raises(InvalidArgumentError):
        op(x, [0, 1, 3], MATRIX + 1)
    assert (x == MATRIX).all()
