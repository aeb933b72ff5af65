"""The ops that copy or add values match TensorFlow exactly, on seeded random operands."""

import math

import numpy as np
import pytest
from support.random_operands import DTYPES, FLOATS, INTEGERS, NUMBERS, make_generators
from support.tensorflow_results import assert_same_arrays

from tfqueues import array_ops as ops
from tfqueues.errors import InvalidArgumentError

tf = pytest.importorskip("tensorflow")
raw_ops = tf.raw_ops
ALIGNMENTS = ["RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT"]
REALS = [*INTEGERS, *FLOATS]


def test_gather():
    for generator in make_generators(200):
        shape = generator.shape(1, 4)
        axis = generator.draw_int(0, len(shape) - 1)
        batch = generator.draw_int(0, axis)
        shape[axis] = shape[axis] or 1
        params = generator.array(shape)
        indices = generator.indices(shape[:batch] + generator.shape(0, 2), shape[axis])
        expected = raw_ops.GatherV2(params=params, indices=indices, axis=axis, batch_dims=batch)
        if batch < indices.ndim:
            batch = generator.randomize_axis_sign(batch, indices.ndim)
        axis = generator.randomize_axis_sign(axis, len(shape))
        assert_same_arrays(ops.gather(params, indices, axis=axis, batch_dims=batch), expected)


def test_gather_nd():
    for generator in make_generators(150):
        batch = generator.shape(0, 2, empty=False)
        sizes = generator.shape(0 if not batch else 1, 3, empty=False)
        params = generator.array(batch + sizes + generator.shape(0 if sizes else 1, 2, empty=False))
        indices = generator.indices(batch + generator.shape(0, 2) + [len(sizes)], sizes or 1)
        expected = tf.gather_nd(params, indices, batch_dims=len(batch))
        assert_same_arrays(ops.gather_nd(params, indices, batch_dims=len(batch)), expected)


def draw_scatter_operands(generator, dtypes):
    sizes = generator.shape(1, 3, empty=False)
    row = generator.shape(0, 2, empty=False)
    outer = generator.shape(1, 2)
    tensor = generator.array(sizes + row, dtypes)
    return (
        tensor,
        generator.indices([*outer, len(sizes)], sizes),
        generator.array(outer + row, tensor.dtype),
    )


def test_scatter_nd():
    for generator in make_generators():
        tensor, indices, updates = draw_scatter_operands(generator, [*NUMBERS, "bool"])
        expected = tf.scatter_nd(indices, updates, np.array(tensor.shape, indices.dtype))
        assert_same_arrays(ops.scatter_nd(indices, updates, tensor.shape), expected)


@pytest.mark.parametrize("action", ["update", "add", "sub"])
def test_tensor_scatter(action):
    for generator in make_generators():
        operands = draw_scatter_operands(generator, DTYPES if action == "update" else NUMBERS)
        result = getattr(ops, f"tensor_scatter_{action}")(*operands)
        assert_same_arrays(result, getattr(tf, f"tensor_scatter_nd_{action}")(*operands))


@pytest.mark.parametrize("action", ["update", "add", "sub"])
def test_inplace(action):
    for generator in make_generators():
        x = generator.array(
            generator.shape(1, 3, empty=False), DTYPES if action == "update" else NUMBERS
        )
        i = generator.indices(generator.shape(1), len(x))
        v = generator.array([len(i), *x.shape[1:]], x.dtype)
        op = getattr(raw_ops, f"Inplace{action.title()}")
        expected = op(x=tf.constant(x.copy()), i=i.astype("i4"), v=v)
        assert getattr(ops, f"inplace_{action}")(x, i, v) is x
        assert_same_arrays(x, expected)


def test_strided_slice_results_and_errors():
    rejected_count = 0
    for generator in make_generators(400):
        array = generator.array(generator.shape(1, 4))
        count = generator.draw_int(1, 4)
        bounds = {
            "begin": generator.draw_ints(count, -4, 3),
            "end": generator.draw_ints(count, -6, 6),
        }
        bounds["strides"] = [generator.choice([1, 1, 1, 2, 3, -1, -2]) for _ in range(count)]
        for name in "begin", "end", "new_axis", "shrink_axis":
            bounds[f"{name}_mask"] = generator.draw_int(0, 2**count - 1) & generator.draw_int(
                0, 2**count - 1
            )
        bounds["ellipsis_mask"] = generator.choice([0, 0, 1 << generator.draw_int(0, count - 1)])
        try:
            part = raw_ops.StridedSlice(input=array, **bounds)
        except tf.errors.InvalidArgumentError:
            rejected_count += 1
            with pytest.raises(InvalidArgumentError):
                ops.strided_slice(array, **bounds)
            continue
        assert_same_arrays(ops.strided_slice(array, **bounds), part)
        dy = generator.array(list(part.shape), array.dtype)
        expected = raw_ops.StridedSliceGrad(shape=array.shape, dy=dy, **bounds)
        assert_same_arrays(ops.strided_slice_grad(array.shape, dy=dy, **bounds), expected)
        value = generator.array(list(part.shape)[generator.draw_int(0, 2) :], array.dtype)
        expected = raw_ops.TensorStridedSliceUpdate(input=array.copy(), value=value, **bounds)
        assert_same_arrays(ops.tensor_strided_slice_update(array, value=value, **bounds), expected)
        assert_same_arrays(ops.strided_slice_assign(array, value=value, **bounds), expected)
    assert 20 < rejected_count < 200


def test_one_hot():
    for generator in make_generators(100):
        depth = generator.draw_int(0, 5)
        indices = np.asarray(generator.indices(generator.shape(0, 3), depth + 1) - 1)
        on = generator.array([])
        values = [on, generator.array([], on.dtype)] if generator.draw_bool() else [None, None]
        axis = generator.draw_int(0, indices.ndim)
        result = ops.one_hot(
            indices, depth, *values, generator.randomize_axis_sign(axis, indices.ndim + 1)
        )
        assert_same_arrays(result, tf.one_hot(indices, depth, *values, axis))


def test_reverse_sequence():
    for generator in make_generators(100):
        array = generator.array(generator.shape(2, 5))
        steps, batch = generator.rng.permutation(array.ndim)[:2].tolist()
        lengths = generator.indices([array.shape[batch]], array.shape[steps] + 1)
        axes = (
            generator.randomize_axis_sign(steps, array.ndim),
            generator.randomize_axis_sign(batch, array.ndim),
        )
        expected = tf.reverse_sequence(array, lengths, steps, batch)
        assert_same_arrays(ops.reverse_sequence(array, lengths, *axes), expected)


def test_edit_distance():
    for generator in make_generators(100):
        rank, dtype = (
            generator.draw_int(2, 3),
            generator.choice(["int32", "int64", "float32", "object"]),
        )
        pair = []
        for _ in range(2):
            shape = [*generator.shape(rank - 1, empty=False), generator.draw_int(1, 9)]
            indices = np.argwhere(generator.rng.random(shape) < generator.choice([0, 0.2, 0.9]))
            pair.append(tf.SparseTensor(indices, generator.array([len(indices)], dtype), shape))
        normalize = generator.draw_bool()
        expected = tf.edit_distance(*pair, normalize)
        assert_same_arrays(ops.edit_distance(*pair, normalize), expected)
        order = generator.rng.permutation(len(indices))
        shuffled = indices[order], pair[1].values.numpy()[order], shape
        assert_same_arrays(ops.edit_distance(pair[0], shuffled, normalize), expected)


def insert_special_floats(generator, array):
    if array.dtype.name in ("float32", "float64"):
        array[array == 1], array[array == 2] = -0.0, generator.choice([np.nan, np.inf])
    return array


def test_unique():
    for generator in make_generators(100):
        x = insert_special_floats(
            generator, generator.array([generator.draw_int(0, 40)], [*REALS, "bool", "object"])
        )
        out_idx = generator.choice([tf.int32, tf.int64])
        assert_same_arrays(ops.unique(x, out_idx), tf.unique(x, out_idx))
        assert_same_arrays(ops.unique_with_counts(x, out_idx), tf.unique_with_counts(x, out_idx))


def test_unique_along_axis():
    for generator in make_generators(100):
        x = insert_special_floats(
            generator, generator.array(generator.shape(2, 3, empty=False), [*REALS, "object"])
        )
        axis = generator.draw_int(0, x.ndim - 1)
        x = generator.randomize_layout(x.take(generator.indices([8], x.shape[axis]), axis))
        result = ops.unique_with_counts(x, axis=[generator.randomize_axis_sign(axis, x.ndim)])
        assert_same_arrays(result, raw_ops.UniqueWithCountsV2(x=x, axis=[axis]))


@pytest.mark.parametrize("distinct_count", [3_000, 200_000])
def test_set_ops_with_hash_table_growth(distinct_count):
    x = np.random.default_rng(0).integers(0, distinct_count, 200_000) << 32
    assert_same_arrays(ops.unique_with_counts(x), tf.unique_with_counts(x))
    assert_same_arrays(ops.list_diff(x, x[:5000]), raw_ops.ListDiff(x=x, y=x[:5000]))


def test_list_diff():
    for generator in make_generators():
        x = insert_special_floats(
            generator, generator.array([generator.draw_int(0, 30)], [*REALS, "object"])
        )
        y = insert_special_floats(generator, generator.array([generator.draw_int(0, 20)], x.dtype))
        assert_same_arrays(ops.list_diff(x, y), raw_ops.ListDiff(x=x, y=y))


@pytest.mark.parametrize("side", ["lower", "upper"])
def test_lower_and_upper_bound(side):
    for generator in make_generators():
        rows = generator.array([generator.draw_int(1, 3), generator.draw_int(0, 30)], REALS)
        rows = generator.randomize_layout(np.sort(rows.astype("f8")).astype(rows.dtype))
        values = insert_special_floats(
            generator, generator.array([len(rows), generator.draw_int(0, 40)], rows.dtype)
        )
        out_type = generator.choice([tf.int32, tf.int64])
        op = getattr(raw_ops, f"{side.title()}Bound")
        expected = op(sorted_inputs=rows, values=values, out_type=out_type)
        assert_same_arrays(getattr(ops, f"{side}_bound")(rows, values, out_type), expected)


def test_invert_permutation():
    for generator in make_generators(20):
        x = generator.randomize_layout(
            generator.rng.permutation(generator.draw_int(0, 9)).astype(
                generator.choice(["i4", "i8"])
            )
        )
        assert_same_arrays(ops.invert_permutation(x), raw_ops.InvertPermutation(x=tf.constant(x)))


def test_matrix_band_part():
    for generator in make_generators(100):
        array = generator.array(generator.shape(2, 4), [*NUMBERS, "bool"])
        band = generator.draw_int(-1, array.shape[-2]), generator.draw_int(-1, array.shape[-1])
        assert_same_arrays(ops.matrix_band_part(array, *band), tf.linalg.band_part(array, *band))


def test_matrix_diagonals():
    for generator in make_generators(200):
        rows, columns = generator.shape(2, empty=False)
        array = generator.array([*generator.shape(0, 2), rows, columns], [*NUMBERS, "bool"])
        offsets = sorted(generator.draw_ints(2, 1 - rows, columns - 1))
        band = {
            "k": offsets if generator.draw_bool() else offsets[0],
            "align": generator.choice(ALIGNMENTS),
        }
        padding = {"padding_value": generator.array([], array.dtype)}
        part = raw_ops.MatrixDiagPartV3(input=array, **band, **padding)
        assert_same_arrays(ops.matrix_diag_part(array, **band, **padding), part)
        diagonal = generator.array(list(part.shape), array.dtype)
        expected = raw_ops.MatrixSetDiagV3(input=array.copy(), diagonal=diagonal, **band)
        assert_same_arrays(ops.matrix_set_diag(array, diagonal, **band), expected)
        band |= {
            "num_rows": generator.choice([rows, -1]),
            "num_cols": generator.choice([columns, -1]),
        }
        expected = raw_ops.MatrixDiagV3(diagonal=diagonal, **band, **padding)
        assert_same_arrays(ops.matrix_diag(diagonal, **band, **padding), expected)


def test_diag():
    for generator in make_generators():
        diagonal = generator.array(
            generator.shape(1, 3), ["int32", "int64", "float32", "complex128"]
        )
        assert_same_arrays(ops.diag(diagonal), raw_ops.Diag(diagonal=diagonal))
        array = generator.array(diagonal.shape * 2, diagonal.dtype)
        assert_same_arrays(ops.diag_part(array), raw_ops.DiagPart(input=array))


def test_space_and_batch():
    for generator in make_generators(100):
        block = generator.draw_ints(generator.draw_int(1, 3), 1, 3)
        array = generator.array(generator.shape(1 + len(block), 2 + len(block), empty=False), REALS)
        pairs = []
        for size, multiple in zip(array.shape[1:], block, strict=False):
            before = generator.draw_int(0, 2)
            pairs.append([before, -(size + before) % multiple])
        batches = tf.space_to_batch(array, block, pairs)
        assert_same_arrays(ops.space_to_batch(array, block, pairs), batches)
        batches = generator.array(list(batches.shape), array.dtype)
        expected = tf.batch_to_space(batches, block, pairs)
        assert_same_arrays(ops.batch_to_space(batches, block, pairs), expected)


@pytest.mark.parametrize("name", ["space_to_depth", "depth_to_space"])
def test_space_and_depth(name):
    for generator in make_generators():
        size = generator.draw_int(2, 3)
        factors = [1, size, size, 1] if name == "space_to_depth" else [1, 1, 1, size * size]
        array = generator.array(list(np.multiply(generator.shape(4), factors)))
        expected = getattr(tf.nn, name)(array, size)
        assert_same_arrays(getattr(ops, name)(array, size), expected)
        planes = getattr(ops, name)(array.transpose(0, 3, 1, 2), size, data_format="NCHW")
        assert_same_arrays(planes.transpose(0, 2, 3, 1), expected)


def test_patches():
    for generator in make_generators(120):
        space = generator.draw_ints(generator.draw_int(2, 3), 5, 8)
        array = generator.array([generator.draw_int(0, 2), *space, generator.draw_int(1, 3)], REALS)
        sizes, strides, rates = (
            [1, *generator.draw_ints(len(space), 1, maximum), 1] for maximum in (3, 3, 2)
        )
        padding = generator.choice(["SAME", "VALID"])
        if len(space) == 2:
            expected = tf.image.extract_patches(array, sizes, strides, rates, padding)
            assert_same_arrays(
                ops.extract_image_patches(array, sizes, strides, rates, padding), expected
            )
        else:
            expected = tf.extract_volume_patches(array, sizes, strides, padding)
            assert_same_arrays(ops.extract_volume_patches(array, sizes, strides, padding), expected)


@pytest.mark.parametrize("mode", ["REFLECT", "SYMMETRIC"])
def test_mirror_pad(mode):
    for generator in make_generators():
        array = generator.array(generator.shape(1, 4, empty=False))
        pairs = [generator.draw_ints(2, 0, size - (mode == "REFLECT")) for size in array.shape]
        padded = raw_ops.MirrorPad(input=array, paddings=pairs, mode=mode)
        assert_same_arrays(ops.mirror_pad(array, pairs, mode), padded)
        gradient = generator.array(list(padded.shape), ["int8", "int64", "float32", "complex64"])
        expected = raw_ops.MirrorPadGrad(input=gradient, paddings=pairs, mode=mode)
        assert_same_arrays(ops.mirror_pad_grad(gradient, pairs, mode), expected)


def test_broadcast_gradient_args():
    for generator in make_generators(150):
        shape = generator.shape(0, 4)
        s0, s1 = (
            np.array(
                [generator.choice([1, size]) for size in shape[generator.draw_int(0, 2) :]], "i4"
            )
            for _ in range(2)
        )
        assert_same_arrays(
            ops.broadcast_gradient_args(s0, s1), raw_ops.BroadcastGradientArgs(s0=s0, s1=s1)
        )


def test_splits_and_offsets():
    for generator in make_generators():
        shape, sizes = generator.shape(1, 4), generator.draw_ints(generator.draw_int(2, 4), 0, 3)
        axis = generator.draw_int(-len(shape), len(shape) - 1)
        shape[axis] = sum(sizes)
        if generator.draw_bool():
            sizes[generator.draw_int(0, len(sizes) - 1)] = -1
        array = generator.array(shape)
        parts = ops.split_v(array, sizes, axis)
        assert_same_arrays(parts, tf.split(array, sizes, axis))
        shapes = [list(part.shape) for part in parts]
        assert_same_arrays(
            ops.concat_offset(axis, shapes), raw_ops.ConcatOffset(concat_dim=axis, shape=shapes)
        )


def test_tile_grad():
    for generator in make_generators():
        tile = tf.zeros(
            generator.shape(1, 3, empty=False), generator.choice(["float32", "float64"])
        )
        multiples = generator.draw_ints(tile.ndim, 1, 3)
        with tf.GradientTape() as tape:
            tape.watch(tile)
            tiled = tf.tile(tile, multiples)
        gradient = generator.array(list(tiled.shape), tile.dtype.name)
        expected = tape.gradient(tiled, tile, tf.constant(gradient))
        assert_same_arrays(ops.tile_grad(gradient, multiples), expected)


def test_bitcast():
    for generator in make_generators(150):
        source, target = (np.dtype(generator.choice(NUMBERS)) for _ in range(2))
        parts = math.ceil(target.itemsize / source.itemsize)
        array = generator.array(generator.shape(0, 3) + [parts] * (parts > 1), source)
        result, expected = ops.bitcast(array, target), tf.bitcast(array, target)
        assert (result.dtype, result.shape) == (target, tuple(expected.shape))
        assert result.tobytes() == np.asarray(expected.numpy()).tobytes()


def test_fingerprint():
    for generator in make_generators(150):
        data = generator.array(
            generator.shape(1, 3, empty=False)
            + [generator.draw_int(1, 40)] * generator.draw_int(0, 1)
        )
        assert_same_arrays(ops.fingerprint(data), tf.fingerprint(data))


def test_check_numerics_and_ensure_shape():
    for generator in make_generators():
        array = generator.array(generator.shape(0, 3), FLOATS)
        shape = [generator.choice([None, size, size, size, 2]) for size in array.shape]
        array[array == 0] = generator.choice([0, np.nan, np.inf, -np.inf])
        for name, argument in ("check_numerics", "loss"), ("ensure_shape", shape):
            try:
                expected = getattr(tf.compat.v1, name)(array, argument)
            except tf.errors.InvalidArgumentError:
                with pytest.raises(InvalidArgumentError):
                    getattr(ops, name)(array, argument)
            else:
                assert_same_arrays(getattr(ops, name)(array, argument), expected)
