"""TensorFlow's array ops that NumPy lacks or defines differently, as functions on arrays.

An array operand can be a NumPy array, a host tensor of PyTorch, JAX or TensorFlow, or Python
numbers and lists. Python values get TensorFlow's default dtypes: int32, float32 and bytes. A result
is a new NumPy array unless the op's documentation says otherwise. An operand that cannot be
converted to the required dtype raises `TypeError`. A shape, axis or index of the wrong type raises
an `InvalidArgumentError` that is also a `TypeError`.
"""

from typing import TYPE_CHECKING

from tfqueues._exports import make_lazy_exports

if TYPE_CHECKING:
    from tfqueues.array_ops._assertions import *  # noqa: F403
    from tfqueues.array_ops._bits import *  # noqa: F403
    from tfqueues.array_ops._blocks import *  # noqa: F403
    from tfqueues.array_ops._edit_distance import *  # noqa: F403
    from tfqueues.array_ops._fake_quantization import *  # noqa: F403
    from tfqueues.array_ops._gather import *  # noqa: F403
    from tfqueues.array_ops._matrices import *  # noqa: F403
    from tfqueues.array_ops._padding import *  # noqa: F403
    from tfqueues.array_ops._partition import *  # noqa: F403
    from tfqueues.array_ops._patches import *  # noqa: F403
    from tfqueues.array_ops._quantization import *  # noqa: F403
    from tfqueues.array_ops._scatter import *  # noqa: F403
    from tfqueues.array_ops._search import *  # noqa: F403
    from tfqueues.array_ops._sequences import *  # noqa: F403
    from tfqueues.array_ops._sets import *  # noqa: F403
    from tfqueues.array_ops._shapes import *  # noqa: F403
    from tfqueues.array_ops._slicing import *  # noqa: F403
else:
    __getattr__, __dir__, __all__ = make_lazy_exports(
        globals(),
        {
            "_assertions": ["check_numerics", "ensure_shape"],
            "_bits": ["bitcast", "fingerprint"],
            "_blocks": ["batch_to_space", "depth_to_space", "space_to_batch", "space_to_depth"],
            "_edit_distance": ["edit_distance"],
            "_fake_quantization": [
                "fake_quant_with_min_max_args",
                "fake_quant_with_min_max_args_gradient",
                "fake_quant_with_min_max_vars",
                "fake_quant_with_min_max_vars_gradient",
                "fake_quant_with_min_max_vars_per_channel",
                "fake_quant_with_min_max_vars_per_channel_gradient",
            ],
            "_gather": ["gather", "gather_nd"],
            "_matrices": [
                "diag",
                "diag_part",
                "matrix_band_part",
                "matrix_diag",
                "matrix_diag_part",
                "matrix_set_diag",
            ],
            "_padding": ["mirror_pad", "mirror_pad_grad"],
            "_partition": ["dynamic_partition", "dynamic_stitch", "parallel_dynamic_stitch"],
            "_patches": ["extract_image_patches", "extract_volume_patches"],
            "_quantization": [
                "dequantize",
                "quantize",
                "quantize_and_dequantize",
                "quantized_concat",
                "quantized_instance_norm",
            ],
            "_scatter": [
                "inplace_add",
                "inplace_sub",
                "inplace_update",
                "scatter_nd",
                "tensor_scatter_add",
                "tensor_scatter_sub",
                "tensor_scatter_update",
            ],
            "_search": ["invert_permutation", "lower_bound", "upper_bound"],
            "_sequences": ["one_hot", "reverse_sequence"],
            "_sets": ["list_diff", "unique", "unique_with_counts"],
            "_shapes": ["broadcast_gradient_args", "concat_offset", "split_v", "tile_grad"],
            "_slicing": [
                "strided_slice",
                "strided_slice_assign",
                "strided_slice_grad",
                "tensor_strided_slice_update",
            ],
        },
    )
