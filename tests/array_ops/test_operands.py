"""The array ops on dtypes and operands that TensorFlow lacks, and the ownership of results."""

import numpy as np
import pytest

from tfqueues import array_ops as ops

NUMBERS = np.arange(1, 17).reshape(1, 4, 4, 1)
ONES = [1, 1, 1, 1]
COPYING_OPS = {
    "gather": lambda x: ops.gather(x, [[3, 0]], axis=2, batch_dims=1),
    "gather_nd": lambda x: ops.gather_nd(x, [[0, 2], [0, 1]]),
    "tensor_scatter_update": lambda x: ops.tensor_scatter_update(x, [[0, 1]] * 2, x[0, 2:]),
    "strided_slice": lambda x: ops.strided_slice(x, [0], [1]),
    "strided_slice_grad": lambda x: ops.strided_slice_grad([2, 4, 4, 1], [1], [2], [1], x),
    "reverse_sequence": lambda x: ops.reverse_sequence(x, [3], 1),
    "unique": lambda x: ops.unique(x[0, [1, 0, 1]], axis=0)[0],
    "list_diff": lambda x: ops.list_diff(x.ravel(), x[0, 1, :, 0])[0],
    "matrix_band_part": lambda x: ops.matrix_band_part(x[..., 0], 1, 0),
    "matrix_diag": lambda x: ops.matrix_diag(x[..., 0], k=1),
    "matrix_diag_part": lambda x: ops.matrix_diag_part(x[..., 0], k=(-1, 1)),
    "matrix_set_diag": lambda x: ops.matrix_set_diag(x[..., 0], x[:, 0, :, 0]),
    "diag": lambda x: ops.diag(x[0, 0]),
    "space_to_batch": lambda x: ops.space_to_batch(x, 2, [[1, 1], [0, 0]]),
    "batch_to_space": lambda x: ops.batch_to_space(x, [1], [[0, 0]]),
    "space_to_depth": lambda x: ops.space_to_depth(x, 4),
    "extract_image_patches": lambda x: ops.extract_image_patches(
        x, [1, 2, 2, 1], ONES, ONES, "SAME"
    ),
    "mirror_pad": lambda x: ops.mirror_pad(x, [[0, 0], [1, 2], [0, 0], [0, 0]], "REFLECT"),
    "split_v": lambda x: ops.split_v(x, [-1])[0],
}


def convert_numbers(numbers, dtype):
    """Convert `numbers` to `dtype`. For a string dtype, 0 becomes the empty string."""
    if np.dtype(dtype).kind in "OSTU":
        return np.where(numbers, numbers.astype("U2"), "").astype(dtype)
    return numbers.astype(dtype)


@pytest.mark.parametrize("name", COPYING_OPS)
@pytest.mark.parametrize("dtype", [">i4", "u8", "g", "M8[s]", "S3", "U5", "T", "O", "i2,f4"])
def test_ops_rearrange_every_dtype_like_integers(name, dtype):
    x = convert_numbers(NUMBERS, dtype)
    result = COPYING_OPS[name](x)
    assert result.tolist() == convert_numbers(COPYING_OPS[name](NUMBERS), dtype).tolist()
    assert result.flags.writeable
    assert not np.shares_memory(result, x)


@pytest.mark.parametrize("name", COPYING_OPS)
def test_ops_accept_torch_tensors(name):
    torch = pytest.importorskip("torch")
    np.testing.assert_array_equal(
        COPYING_OPS[name](torch.from_numpy(NUMBERS)), COPYING_OPS[name](NUMBERS), strict=True
    )


def test_python_values_use_tensorflow_default_dtypes():
    assert ops.gather([1, 2], [0]).dtype == np.int32
    assert ops.gather([1, 2**40], [1]).tolist() == [2**40]
    assert ops.matrix_diag([0.5]).dtype == np.float32
    assert ops.unique(["b", "a", "b"])[0].tolist() == [b"b", b"a"]
    assert ops.one_hot([1, -1], 2, "on", "off").tolist() == [[b"off", b"on"], [b"off", b"off"]]
    assert ops.gather([1, 2], []).shape == (0,)


def test_in_place_ops_support_operands_that_alias_the_target():
    x = np.arange(4)
    assert ops.inplace_update(x, [1, 2, 3], x[:3]).tolist() == [0, 0, 1, 2]
    assert ops.inplace_add(x, x, [1, 1, 1, 1]).tolist() == [2, 1, 2, 2]
    assert ops.strided_slice_assign(x, [3], [-5], [-1], x).tolist() == [2, 2, 1, 2]


def test_edit_distance_supports_more_distinct_tokens_than_code_points():
    tokens = np.arange(1_200_000)
    indices = np.stack(divmod(tokens, 40), 1)
    changed = np.where(tokens % 40 == 7, -tokens, tokens)
    sparse_tensors = [(indices, values, [30_000, 40]) for values in (tokens, changed)]
    assert (ops.edit_distance(*sparse_tensors, normalize=False) == 1).all()
