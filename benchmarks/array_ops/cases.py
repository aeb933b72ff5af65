"""A call of each array op, and the same call of TensorFlow's raw op, at two sizes."""

from functools import cached_property

import numpy as np


class Operands:
    """Operands for one example, or with 10 million elements in the largest operand or result."""

    def __init__(self, large):
        self.rng = np.random.default_rng(0)
        self.select_size = lambda small_value, large_value: large_value if large else small_value

    def make_floats(self, *shape):
        return self.rng.standard_normal(shape, "f4")

    def make_ints(self, limit, *shape):
        return self.rng.integers(0, limit, shape, "i4")

    @cached_property
    def images(self):
        return self.make_floats(*self.select_size((1, 32, 32, 3), (66, 224, 224, 3)))

    @cached_property
    def pixels(self):
        return self.make_ints(256, *self.images.shape).astype("u1")

    @cached_property
    def tokens(self):
        return self.make_ints(30_000, *self.select_size((1, 128), (78_125, 128)))

    @cached_property
    def matrices(self):
        return self.make_floats(*self.select_size((32, 32), (610, 128, 128)))

    @cached_property
    def table(self):
        return self.make_floats(self.select_size(128, 312_500), 32)

    @cached_property
    def rows(self):
        return self.make_ints(len(self.table), len(self.table))

    def make_sentences(self):
        """Return a sparse tensor with 20 tokens in each row."""
        shape = self.select_size(1, 250_000), 20
        return np.argwhere(np.ones(shape)), self.make_ints(30, shape[0] * 20), np.array(shape)


def make_case(op, arguments, *, renamed=None, raw=None):
    """Return a case: the raw op's name, tfqueues' arguments, and how the raw op's differ.

    `renamed` maps parameter names to those of the raw op, and `raw` has the arguments that only the
    raw op takes.
    """
    return op, arguments, renamed or {}, raw or {}


def make_scatter_case(op, operands):
    return make_case(
        op, {"tensor": operands.table, "indices": operands.rows[:, None], "updates": operands.table}
    )


def make_inplace_case(op, operands):
    return make_case(op, {"x": operands.table.copy(), "i": operands.rows, "v": operands.table})


def make_crop_arguments(operands):
    """Return the slice arguments that crop the center of each image and flip it horizontally."""
    side = operands.images.shape[1]
    return {
        "begin": [0, 4, side - 5],
        "end": [len(operands.images), side - 4, 3],
        "strides": [1, 1, -1],
    }


def crop_images(operands):
    return operands.images[:, 4:-4, 4:-4].copy()


def make_bound_case(op, operands):
    rows = np.sort(operands.make_floats(len(operands.tokens), 128))
    return make_case(op, {"sorted_inputs": rows, "values": operands.make_floats(*rows.shape)})


def make_edit_distance_case(operands):
    pair = {"hypothesis": operands.make_sentences(), "truth": operands.make_sentences()}
    parts = "indices", "values", "shape"
    raw = {f"{side}_{part}": pair[side][parts.index(part)] for side in pair for part in parts}
    return make_case("EditDistance", pair, renamed=dict.fromkeys(pair), raw=raw)


def make_fake_quant_case(op, operands, low, high, **extra_arguments):
    return make_case(
        f"FakeQuantWithMinMax{op}",
        {"inputs": operands.images, "min": low, "max": high, **extra_arguments},
    )


def make_stitch_case(op, operands):
    halves = np.array_split(operands.rng.permutation(len(operands.table)).astype("i4"), 2)
    return make_case(op, {"indices": halves, "data": np.array_split(operands.table, 2)})


BORDERS = [[0, 0], [4, 4], [4, 4], [0, 0]]
BLOCKS = {"block_shape": [2, 2]}
NO_MARGINS = [[0, 0], [0, 0]]
RANGE = {"min_range": -3.0, "max_range": 3.0}
LOWS, HIGHS = np.float32([-1, -2, -3]), np.float32([3, 2, 1])

CALLS = {
    "batch_to_space": lambda operands: make_case(
        "BatchToSpaceND",
        {
            "input": operands.images.reshape(
                4 * len(operands.images), *[operands.images.shape[1] // 2] * 2, 3
            ),
            **BLOCKS,
            "crops": NO_MARGINS,
        },
    ),
    "bitcast": lambda operands: make_case("Bitcast", {"input": operands.images, "type": np.uint8}),
    "broadcast_gradient_args": lambda operands: make_case(
        "BroadcastGradientArgs", {"s0": operands.images.shape, "s1": [3]}
    ),
    "check_numerics": lambda operands: make_case(
        "CheckNumerics", {"tensor": operands.images, "message": "images"}
    ),
    "concat_offset": lambda operands: make_case(
        "ConcatOffset", {"concat_dim": 0, "shape": [operands.images.shape] * 2}
    ),
    "depth_to_space": lambda operands: make_case(
        "DepthToSpace",
        {
            "input": operands.images.reshape(
                len(operands.images), -1, operands.images.shape[2] // 2, 12
            ),
            "block_size": 2,
        },
    ),
    "dequantize": lambda operands: make_case("Dequantize", {"input": operands.pixels, **RANGE}),
    "diag": lambda operands: make_case(
        "Diag", {"diagonal": operands.make_floats(operands.select_size(32, 3162))}
    ),
    "diag_part": lambda operands: make_case(
        "DiagPart", {"input": operands.make_floats(*[operands.select_size(32, 3162)] * 2)}
    ),
    "dynamic_partition": lambda operands: make_case(
        "DynamicPartition",
        {"data": operands.table, "partitions": operands.rows % 2, "num_partitions": 2},
    ),
    "dynamic_stitch": lambda operands: make_stitch_case("DynamicStitch", operands),
    "edit_distance": make_edit_distance_case,
    "ensure_shape": lambda operands: make_case(
        "EnsureShape",
        {"x": operands.images, "shape": [None, None, None, 3]},
        renamed={"x": "input"},
    ),
    "extract_image_patches": lambda operands: make_case(
        "ExtractImagePatches",
        {
            "images": operands.images,
            "sizes": [1, 4, 4, 1],
            "strides": [1, 4, 4, 1],
            "rates": [1, 1, 1, 1],
            "padding": "VALID",
        },
        renamed={"sizes": "ksizes"},
    ),
    "extract_volume_patches": lambda operands: make_case(
        "ExtractVolumePatches",
        {
            "input": operands.images.reshape(-1, 2, *operands.select_size((16, 32), (224, 224)), 3),
            "ksizes": [1, 2, 4, 4, 1],
            "strides": [1, 2, 4, 4, 1],
            "padding": "VALID",
        },
    ),
    "fake_quant_with_min_max_args": lambda operands: make_fake_quant_case(
        "Args", operands, -2.0, 2.0
    ),
    "fake_quant_with_min_max_args_gradient": lambda operands: make_fake_quant_case(
        "ArgsGradient", operands, -2.0, 2.0, gradients=-operands.images
    ),
    "fake_quant_with_min_max_vars": lambda operands: make_fake_quant_case(
        "Vars", operands, -2.0, 2.0
    ),
    "fake_quant_with_min_max_vars_gradient": lambda operands: make_fake_quant_case(
        "VarsGradient", operands, -2.0, 2.0, gradients=-operands.images
    ),
    "fake_quant_with_min_max_vars_per_channel": lambda operands: make_fake_quant_case(
        "VarsPerChannel", operands, LOWS, HIGHS
    ),
    "fake_quant_with_min_max_vars_per_channel_gradient": lambda operands: make_fake_quant_case(
        "VarsPerChannelGradient", operands, LOWS, HIGHS, gradients=-operands.images
    ),
    "fingerprint": lambda operands: make_case(
        "Fingerprint", {"data": operands.images, "method": "farmhash64"}
    ),
    "gather": lambda operands: make_case(
        "GatherV2", {"params": operands.table, "indices": operands.rows, "axis": 0}
    ),
    "gather_nd": lambda operands: make_case(
        "GatherNd",
        {
            "params": operands.table.reshape(-1, 4, 32),
            "indices": np.stack(divmod(operands.rows, 4), 1),
        },
    ),
    "inplace_add": lambda operands: make_inplace_case("InplaceAdd", operands),
    "inplace_sub": lambda operands: make_inplace_case("InplaceSub", operands),
    "inplace_update": lambda operands: make_inplace_case("InplaceUpdate", operands),
    "invert_permutation": lambda operands: make_case(
        "InvertPermutation", {"x": operands.rng.permutation(operands.tokens.size).astype("i4")}
    ),
    "list_diff": lambda operands: make_case(
        "ListDiff",
        {
            "x": operands.tokens.ravel(),
            "y": operands.make_ints(30_000, operands.select_size(16, 10_000)),
        },
    ),
    "lower_bound": lambda operands: make_bound_case("LowerBound", operands),
    "matrix_band_part": lambda operands: make_case(
        "MatrixBandPart", {"input": operands.matrices, "num_lower": -1, "num_upper": 0}
    ),
    "matrix_diag": lambda operands: make_case(
        "MatrixDiag", {"diagonal": operands.matrices[..., 0].copy()}
    ),
    "matrix_diag_part": lambda operands: make_case("MatrixDiagPart", {"input": operands.matrices}),
    "matrix_set_diag": lambda operands: make_case(
        "MatrixSetDiag", {"input": operands.matrices, "diagonal": operands.matrices[..., 0].copy()}
    ),
    "mirror_pad": lambda operands: make_case(
        "MirrorPad", {"input": operands.images, "paddings": BORDERS, "mode": "REFLECT"}
    ),
    "mirror_pad_grad": lambda operands: make_case(
        "MirrorPadGrad", {"input": operands.images, "paddings": BORDERS, "mode": "REFLECT"}
    ),
    "one_hot": lambda operands: make_case(
        "OneHot",
        {"indices": operands.rows % 32, "depth": 32},
        raw={"on_value": 1.0, "off_value": 0.0},
    ),
    "parallel_dynamic_stitch": lambda operands: make_stitch_case("ParallelDynamicStitch", operands),
    "quantize": lambda operands: make_case(
        "QuantizeV2", {"input": operands.images, **RANGE, "T": "quint8"}
    ),
    "quantize_and_dequantize": lambda operands: make_case(
        "QuantizeAndDequantizeV2",
        {"input": operands.images, "input_min": -3.0, "input_max": 3.0, "range_given": True},
    ),
    "quantized_concat": lambda operands: make_case(
        "QuantizedConcat",
        {
            "concat_dim": 1,
            "values": [half.copy() for half in np.split(operands.pixels, 2, 1)],
            "input_mins": [-1.0, -2.0],
            "input_maxes": [2.0, 1.0],
        },
    ),
    "quantized_instance_norm": lambda operands: make_case(
        "QuantizedInstanceNorm", {"x": operands.pixels, "x_min": 0.0, "x_max": 1.0}
    ),
    "reverse_sequence": lambda operands: make_case(
        "ReverseSequence",
        {
            "input": operands.tokens,
            "seq_lengths": operands.make_ints(129, len(operands.tokens)),
            "seq_axis": 1,
        },
        renamed={"seq_axis": "seq_dim"},
    ),
    "scatter_nd": lambda operands: make_case(
        "ScatterNd",
        {
            "indices": operands.rows[:, None],
            "updates": operands.table,
            "shape": operands.table.shape,
        },
    ),
    "space_to_batch": lambda operands: make_case(
        "SpaceToBatchND", {"input": operands.images, **BLOCKS, "paddings": NO_MARGINS}
    ),
    "space_to_depth": lambda operands: make_case(
        "SpaceToDepth", {"input": operands.images, "block_size": 2}
    ),
    "split_v": lambda operands: make_case(
        "SplitV",
        {"value": operands.table, "size_splits": [8, 8, -1], "axis": 1},
        raw={"num_split": 3},
    ),
    "strided_slice": lambda operands: make_case(
        "StridedSlice",
        {"input_": operands.images, **make_crop_arguments(operands)},
        renamed={"input_": "input"},
    ),
    "strided_slice_assign": lambda operands: make_case(
        "ResourceStridedSliceAssign",
        {
            "ref": operands.images.copy(),
            **make_crop_arguments(operands),
            "value": crop_images(operands),
        },
    ),
    "strided_slice_grad": lambda operands: make_case(
        "StridedSliceGrad",
        {
            "shape": operands.images.shape,
            **make_crop_arguments(operands),
            "dy": crop_images(operands),
        },
    ),
    "tensor_scatter_add": lambda operands: make_scatter_case("TensorScatterAdd", operands),
    "tensor_scatter_sub": lambda operands: make_scatter_case("TensorScatterSub", operands),
    "tensor_scatter_update": lambda operands: make_scatter_case("TensorScatterUpdate", operands),
    "tensor_strided_slice_update": lambda operands: make_case(
        "TensorStridedSliceUpdate",
        {"input": operands.images, **make_crop_arguments(operands), "value": crop_images(operands)},
    ),
    # TensorFlow has removed TileGrad, and computes the gradient of a tile as a sum.
    "tile_grad": lambda operands: make_case(
        "Sum",
        {"input": operands.table, "multiples": [4, 1]},
        renamed={"multiples": None},
        raw={"input": operands.table.reshape(4, -1, 32), "axis": 0},
    ),
    "unique": lambda operands: make_case("Unique", {"x": operands.tokens.ravel()}),
    "unique_with_counts": lambda operands: make_case(
        "UniqueWithCounts", {"x": operands.tokens.ravel()}
    ),
    "upper_bound": lambda operands: make_bound_case("UpperBound", operands),
}
