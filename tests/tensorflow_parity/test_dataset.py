"""Each dataset transformation matches tf.data, on seeded inputs."""

import numpy as np
import pytest
from support.datasets import to_comparable

import tfqueues as tfq
from tfqueues.errors import InvalidArgumentError
from tfqueues.records import SparseTensor

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TfqDataset, TfDataset = tfq.data.Dataset, tf.data.Dataset
experimental = tf.data.experimental


class InputFactory:
    """Builds the same seeded inputs and settings for the `Dataset` class of either library."""

    def __init__(self, seed, dataset_class):
        self.rng = np.random.default_rng(seed)
        self.dataset_class = dataset_class
        self.is_tf = dataset_class is TfDataset
        self.length = 0 if seed == 0 else self.draw_size(40)

    def draw_size(self, maximum=6):
        return int(self.rng.integers(1, maximum + 1))

    def draw_flag(self):
        return bool(self.rng.integers(2))

    def make_numbers(self):
        return self.dataset_class.from_tensor_slices(self.rng.integers(0, 12, self.length))

    def make_table(self):
        columns = {
            "x": self.rng.random((self.length, 2, 3), np.float32),
            "pair": (
                self.rng.integers(9, size=self.length),
                np.array([b"a", b"bc"] * 20)[: self.length],
            ),
        }
        return self.dataset_class.from_tensor_slices(columns)

    def make_ragged(self):
        arange = tf.range if self.is_tf else np.arange
        return self.make_numbers().map(lambda n: (arange(n) + 1, n))

    def make_parts(self):
        return [
            self.dataset_class.range(100 * i, 100 * i + self.draw_size(12) - 1) for i in range(3)
        ]


def make_interleave(inputs, workers=None):
    return inputs.make_numbers().interleave(
        lambda n: inputs.dataset_class.range(n, 3 * n),
        inputs.draw_size(),
        inputs.draw_size(3),
        workers,
    )


def make_parallel_interleave(inputs):
    data = inputs.make_numbers()
    settings = (
        lambda n: inputs.dataset_class.range(n, 2 * n),
        inputs.draw_size(),
        inputs.draw_size(3),
    )
    # TensorFlow documents this call as the replacement of its `parallel_interleave`.
    return (
        data.interleave(*settings, settings[1])
        if inputs.is_tf
        else data.parallel_interleave(*settings)
    )


def make_map_and_batch(inputs):
    data = inputs.make_numbers()
    settings = {"batch_size": inputs.draw_size(), "drop_remainder": inputs.draw_flag()}
    if inputs.is_tf:
        return data.apply(experimental.map_and_batch(lambda x: x * 3, **settings))
    return data.map_and_batch(lambda x: x * 3, num_parallel_calls=2, **settings)


def make_group_by_reducer(inputs):
    functions = (
        lambda key: np.int64(0),
        lambda state, x: 2 * state % 97 + x,
        lambda state: state * 5,
    )
    if inputs.is_tf:
        reducer = experimental.Reducer(*functions)
        return inputs.make_numbers().apply(experimental.group_by_reducer(lambda x: x % 5, reducer))
    return inputs.make_numbers().group_by_reducer(lambda x: x % 5, tfq.data.Reducer(*functions))


def make_sliding_window(inputs):
    data, (size, shift, stride) = (
        inputs.make_numbers(),
        (inputs.draw_size(4), inputs.draw_size(9), inputs.draw_size(3)),
    )
    if inputs.is_tf:
        return data.window(size, shift, stride, True).flat_map(lambda w: w.batch(size))
    return data.sliding_window_batch(size, shift, stride)


def make_sparse_batches(inputs):
    ones = tf.ones if inputs.is_tf else np.ones
    data = inputs.make_numbers().map(lambda n: ones([n % 3, n], np.int64) * n)
    settings = inputs.draw_size(), [inputs.draw_size() + 1, 12]
    return data.sparse_batch(*settings) if inputs.is_tf else data.dense_to_sparse_batch(*settings)


def make_ignore_errors(inputs):
    def check_below_nine(x):
        if inputs.is_tf:
            tf.debugging.assert_less(x, np.int64(9))
        else:
            assert x < 9
        return x

    return inputs.dataset_class.zip(
        inputs.make_numbers().map(check_below_nine), inputs.dataset_class.range(30)
    ).ignore_errors()


def make_from_generator(inputs):
    signature = tf.TensorSpec([None], tf.float32), {"k": tf.TensorSpec([], tf.string)}
    return inputs.dataset_class.from_generator(
        lambda n: (([1.5] * i, {"k": "é"}) for i in range(n)),
        args=[inputs.length],
        output_signature=signature,
    )


CASES = {
    "range": lambda inputs: inputs.dataset_class.range(
        inputs.length,
        inputs.draw_size(60) - 20,
        inputs.draw_size() * (1 if inputs.draw_flag() else -1),
    ),
    "from_tensor_slices": lambda inputs: inputs.make_table(),
    "from_tensors": lambda inputs: inputs.dataset_class.from_tensors({"a": inputs.rng.random(3)}),
    "from_generator": make_from_generator,
    "map": lambda inputs: (
        inputs.make_numbers().enumerate(inputs.draw_size()).map(lambda i, x: {"y": i * x}, 3)
    ),
    "filter": lambda inputs: (
        inputs.make_table().filter(lambda e: e["pair"][0] % 2 == 0).batch(inputs.draw_size())
    ),
    "flat_map": lambda inputs: inputs.make_numbers().flat_map(inputs.dataset_class.range),
    "batch": lambda inputs: (
        inputs.make_table().batch(inputs.draw_size(), inputs.draw_flag()).batch(1)
    ),
    "padded_batch": lambda inputs: inputs.make_ragged().padded_batch(
        inputs.draw_size(), drop_remainder=inputs.draw_flag()
    ),
    "padded_shapes": lambda inputs: inputs.make_ragged().padded_batch(
        inputs.draw_size(), ([13], []), np.int64(-1)
    ),
    "repeat, take, skip": lambda inputs: (
        inputs.make_table()
        .repeat(inputs.draw_size(3))
        .skip(inputs.draw_size(9))
        .take(inputs.draw_size(50))
    ),
    "take and skip all": lambda inputs: (
        inputs.make_numbers().take(-1).concatenate(inputs.make_numbers().skip(-1))
    ),
    "infinite": lambda inputs: (
        inputs.make_numbers().repeat().shard(3, 2).take(inputs.draw_size(90))
    ),
    "shard": lambda inputs: inputs.make_numbers().map(lambda x: x).shard(7, inputs.draw_size()),
    "zip": lambda inputs: inputs.dataset_class.zip(
        {
            "a": inputs.make_table(),
            "b": (inputs.dataset_class.range(inputs.draw_size(50)), inputs.make_ragged()),
        }
    ),
    "cache, prefetch": lambda inputs: (
        inputs.make_ragged().cache().repeat(2).prefetch(inputs.draw_size())
    ),
    "interleave": make_interleave,
    "interleave in batches": lambda inputs: make_interleave(inputs).batch(inputs.draw_size(50)),
    "interleave on workers": lambda inputs: make_interleave(inputs, 1).batch(inputs.draw_size(50)),
    "parallel_interleave": make_parallel_interleave,
    "choose_from_datasets": lambda inputs: inputs.dataset_class.choose_from_datasets(
        inputs.make_parts(), inputs.make_numbers().map(lambda x: x % 3), inputs.draw_flag()
    ),
    "map_and_batch": make_map_and_batch,
    "group_by_window": lambda inputs: inputs.make_numbers().group_by_window(
        lambda x: x % 3,
        lambda key, window: window.batch(2).map(lambda b: b + key),
        inputs.draw_size(),
    ),
    "window_size_func": lambda inputs: inputs.make_numbers().group_by_window(
        lambda x: x % 4, lambda _, window: window.batch(9), window_size_func=lambda key: key + 1
    ),
    "group_by_reducer": make_group_by_reducer,
    "bucket_by_sequence_length": lambda inputs: inputs.make_ragged().bucket_by_sequence_length(
        lambda _, n: tf.cast(n, tf.int32) if inputs.is_tf else n,
        [3, 7, 12],
        [inputs.draw_size() for _ in range(4)],
        pad_to_bucket_boundary=inputs.draw_flag(),
        drop_remainder=inputs.draw_flag(),
    ),
    "scan": lambda inputs: inputs.make_numbers().scan(
        np.int64(1), lambda state, x: (state + x, (state, x))
    ),
    "sliding_window_batch": make_sliding_window,
    "take_while": lambda inputs: inputs.make_numbers().take_while(lambda x: x != 11),
    "unique": lambda inputs: inputs.make_numbers().unique(),
    "unbatch": lambda inputs: inputs.make_table().batch(inputs.draw_size()).unbatch(),
    "rebatch": lambda inputs: (
        inputs.make_numbers()
        .batch(inputs.draw_size())
        .rebatch(inputs.draw_size(), inputs.draw_flag())
    ),
    "rebatch in a cycle": lambda inputs: (
        inputs.make_numbers()
        .batch(6)
        .rebatch([inputs.draw_size(), inputs.draw_size()], inputs.draw_flag())
    ),
    "dense_to_sparse_batch": make_sparse_batches,
    "sparse rows": lambda inputs: make_sparse_batches(inputs).unbatch().enumerate(),
    "sparse rows in batches": lambda inputs: (
        make_sparse_batches(inputs).unbatch().enumerate().batch(inputs.draw_size())
    ),
    "ignore_errors": make_ignore_errors,
}


def disable_tuning(tf_dataset):
    """Turn off graph optimizations and autotuning, which are slow to start and change no output."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return tf_dataset.with_options(options)


def as_numpy(leaf):
    if isinstance(leaf, tf.SparseTensor):
        parts = leaf.indices, leaf.values, leaf.dense_shape
        return SparseTensor(*[part.numpy() for part in parts])
    return leaf.numpy()


@pytest.mark.parametrize("name", CASES)
def test_output_and_cardinality_match(name):
    # No case needs AutoGraph, which would double the time to trace its functions.
    make_dataset = tf.autograph.experimental.do_not_convert(CASES[name])
    for seed in range(8):
        tfq_dataset, tf_dataset = (
            make_dataset(InputFactory(seed, dataset_class))
            for dataset_class in (TfqDataset, TfDataset)
        )
        expected = [
            tf.nest.map_structure(as_numpy, element) for element in disable_tuning(tf_dataset)
        ]
        assert to_comparable(list(tfq_dataset)) == to_comparable(expected), seed
        assert tfq_dataset.cardinality() in (len(expected), tfq.data.UNKNOWN_CARDINALITY)
        if tf_dataset.cardinality() >= 0:
            assert tfq_dataset.cardinality() == tf_dataset.cardinality(), seed


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda dataset_class: dataset_class.range(3).repeat().batch(2).skip(4),
        lambda dataset_class: dataset_class.range(0).repeat(),
        lambda dataset_class: dataset_class.range(3).filter(lambda x: True).repeat(2),
        lambda dataset_class: dataset_class.range(3).filter(lambda x: True).repeat(),
        lambda dataset_class: dataset_class.zip(dataset_class.random(1), dataset_class.range(4)),
        lambda dataset_class: dataset_class.zip(
            dataset_class.random(1), dataset_class.range(4).flat_map(dataset_class.range)
        ),
        lambda dataset_class: dataset_class.range(3).concatenate(dataset_class.counter()),
    ],
)
def test_infinite_and_unknown_cardinalities_match(make_dataset):
    assert make_dataset(TfqDataset).cardinality() == make_dataset(TfDataset).cardinality()


def test_shuffle_displacements_match():
    def compute_displacements(dataset_class):
        order = np.concatenate(list(dataset_class.range(40_000).shuffle(50, seed=1).batch(999)))
        return np.percentile(order - np.arange(len(order)), [10, 50, 90, 100])

    np.testing.assert_allclose(
        compute_displacements(TfqDataset), compute_displacements(TfDataset), atol=3
    )


def test_random_numbers_and_samples_have_the_same_distributions():
    def compute_frequencies(dataset_class):
        parts = [dataset_class.from_tensors(np.int64(i)).repeat() for i in range(3)]
        mixed = dataset_class.sample_from_datasets(parts, [0.2, 0.0, 0.8], seed=3)
        numbers, choices = (
            next(iter(dataset.batch(20_000))) for dataset in (dataset_class.random(4), mixed)
        )
        return [np.mean(numbers) / 2**32, *np.bincount(choices) / 20_000]

    np.testing.assert_allclose(
        compute_frequencies(TfqDataset), compute_frequencies(TfDataset), atol=0.015
    )


def test_sample_rate_matches():
    data = TfDataset.range(20_000)
    handle = tf.raw_ops.SamplingDataset(
        input_dataset=data._variant_tensor, rate=0.3, seed=1, seed2=2, **data._flat_structure
    )
    (tf_batch,) = experimental.from_variant(handle, data.element_spec).batch(20_000)
    assert abs(len(list(TfqDataset.range(20_000).sample(0.3, seed=1))) - len(tf_batch)) < 300


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda inputs: inputs.make_ragged().batch(20),
        lambda inputs: inputs.make_ragged().padded_batch(20, ([2], [])),
        lambda inputs: inputs.dataset_class.choose_from_datasets(
            inputs.make_parts(), inputs.dataset_class.range(3, 5)
        ),
        lambda inputs: inputs.make_ragged().bucket_by_sequence_length(
            lambda v, _: tf.size(v) if inputs.is_tf else len(v),
            [3],
            [2, 2],
            pad_to_bucket_boundary=True,
        ),
    ],
)
def test_both_libraries_reject_invalid_pipeline(make_dataset):
    with pytest.raises(tf.errors.OpError):
        list(make_dataset(InputFactory(1, TfDataset)))
    with pytest.raises(InvalidArgumentError):
        list(make_dataset(InputFactory(1, TfqDataset)))
