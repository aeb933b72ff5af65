"""Batches of NumPy arrays as input to Keras's TensorFlow backend."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import keras
import tensorflow as tf

from tfqueues.errors import InvalidArgumentError

# A signature is inferred from this number of batches.
_SIGNATURE_BATCH_COUNT = 8

StartEpoch = Callable[[], Iterator[Any]]


def is_read_eagerly(epoch_iterator: Any) -> bool:
    """Return whether Keras's `TFEpochIterator` passes each batch from Python to the step."""
    return (
        getattr(epoch_iterator, "steps_per_execution", None) == 1
        and not tf.distribute.has_strategy()
        and epoch_iterator._distribute_strategy is tf.distribute.get_strategy()
    )


class EagerBatches:
    """Yields tensors without the overhead and the fixed signature of `from_generator`."""

    def __init__(self, start_epoch: StartEpoch) -> None:
        self._start_epoch = start_epoch

    def __iter__(self) -> Iterator[Any]:
        for batch in self._start_epoch():
            yield keras.tree.map_structure(tf.convert_to_tensor, batch, none_is_leaf=False)
        # Keras's step function does not propagate `StopIteration`.
        raise tf.errors.OutOfRangeError(None, None, "The epoch has ended.")


def infer_signature(batches: Iterator[Any]) -> Any:
    """Return the `tf.TensorSpec` of each component, from the first of `batches`."""

    def infer_spec(*arrays: Any) -> Any:
        sizes_by_axis = list(zip(*(array.shape for array in arrays), strict=True))
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in sizes_by_axis[1:]]
        return tf.TensorSpec([None, *shape], tf.as_dtype(arrays[0].dtype))

    samples = list(map(keras.tree.lists_to_tuples, islice(batches, _SIGNATURE_BATCH_COUNT)))
    if not samples:
        raise InvalidArgumentError("The source yields no batches.")
    return keras.tree.map_structure(infer_spec, *samples)


def make_dataset(start_epoch: StartEpoch, signature: Any) -> Any:
    """Return a `tf.data.Dataset` that calls `start_epoch` for each iteration."""

    def generate_batches() -> Iterator[Any]:
        for batch in map(keras.tree.lists_to_tuples, start_epoch()):
            keras.tree.map_structure(_check_shape, batch, signature)
            yield batch

    options = tf.data.Options()
    # Batches that TensorFlow reads ahead are lost when `fit` returns.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    dataset = tf.data.Dataset.from_generator(generate_batches, output_signature=signature)
    return dataset.with_options(options)


def _check_shape(array: Any, spec: Any) -> None:
    if not spec.shape.is_compatible_with(array.shape):
        raise InvalidArgumentError(
            f"A batch has a component of shape {array.shape}, but the TensorFlow backend expects "
            f"{spec.shape}. Pass output_signature= to DataAdapter, with None for axes that vary."
        )
