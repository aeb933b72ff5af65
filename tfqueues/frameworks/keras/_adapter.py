"""`DataAdapter`: the input of Keras's `fit`, `evaluate` and `predict`.

Keras's public `PyDataset` cannot end an epoch of unknown length, and a generator lasts one epoch,
so this module implements the interface of Keras's own adapters. That interface passes no arguments,
so the adapter finds the `EpochIterator` that calls it on the stack.
"""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras
import numpy as np
from keras.src.trainers.data_adapters import data_adapter, data_adapter_utils
from keras.src.trainers.epoch_iterator import EpochIterator

from tfqueues._utils.ranks import detect_rank
from tfqueues.data._dataset import Dataset
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError
from tfqueues.frameworks.keras._epochs import EpochSource


class DataAdapter(data_adapter.DataAdapter):  # type: ignore[misc]
    """Passes a dataset or loader to `fit`, `evaluate` or `predict`, or as `validation_data`.

    Each epoch is a new iteration over `source`, so a shuffle changes its order. The batches that
    Keras inspects to build the model are not lost, and do not count as an epoch.

    Args:
        source: A `Dataset`, `Loader` or `DataLoader` whose batches are `inputs`,
            `(inputs, targets)` or `(inputs, targets, sample_weights)`.
        shard: Whether to divide the batches of an unsharded `Dataset` among the ranks, with
            `distribute`. None follows `auto_shard_dataset` of the active `keras.distribution`.
        output_signature: A `tf.TensorSpec` for each component of a batch, which is used on the
            TensorFlow backend with a distribution strategy or `steps_per_execution`. By default,
            an axis varies if it is axis 0 or varies in the first 8 batches.

    Raises:
        TypeError: `source` is not a dataset or a loader.
        InvalidArgumentError: The job has several ranks, and nothing specifies how to shard
            `source`; or `source` is to be sharded, but is a loader or `distribute` rejects it.
    """

    def __init__(
        self, source: Any, *, shard: bool | None = None, output_signature: Any = None
    ) -> None:
        if not isinstance(source, Dataset) and not hasattr(source, "load_state_dict"):
            raise TypeError(
                "source must be a Dataset, a Loader or a tfqueues.torch.DataLoader, "
                f"got {type(source).__qualname__}."
            )
        self._epochs = EpochSource(_shard_source(source, shard))
        self._output_signature = output_signature
        self._is_building_model = False
        self._steps_per_epoch: int | None = None
        # The steps of the next epoch that ran before a resume.
        self._completed_step_count = 0

    @property
    def num_batches(self) -> int | None:
        """The number of batches in an epoch, or None if it is unknown or infinite."""
        frame = _find_epoch_iterator_frame()
        if frame is not None and frame.f_code.co_name == "__init__":
            self._check_arguments(frame.f_locals)
            self._steps_per_epoch = frame.f_locals["steps_per_epoch"]
        return self._epochs.batch_count

    @property
    def batch_size(self) -> None:
        """None, since the source chooses the size of each batch."""
        return None

    def _check_arguments(self, arguments: dict[str, Any]) -> None:
        """Reject the arguments of `fit` that Keras would ignore silently for a custom adapter."""
        for name in "y", "sample_weight", "class_weight":
            if arguments.get(name) is not None:
                raise InvalidArgumentError(
                    f"{name} cannot be passed with a DataAdapter. "
                    "Yield batches of (inputs, targets, sample_weights) instead."
                )
        if self._epochs.retains_batches and self._is_used_by_caller():
            raise FailedPreconditionError(
                "BackupAndRestore is tracking the position of this DataAdapter in fit. "
                "Create another DataAdapter for validation_data, evaluate or predict."
            )
        # An exception in an earlier `fit` skips the callback's `on_train_end`.
        self._epochs.stop_retaining()

    def _is_used_by_caller(self) -> bool:
        iterators = (frame.f_locals.get("epoch_iterator") for frame in _iterate_caller_frames())
        return any(getattr(iterator, "data_adapter", None) is self for iterator in iterators)

    def on_epoch_begin(self) -> None:
        """Set the number of steps that Keras runs in this epoch."""
        self._is_building_model = _is_building_model()
        if (frame := _find_epoch_iterator_frame()) is None:
            return
        epoch_iterator, batch_count = frame.f_locals["self"], self._epochs.batch_count
        if batch_count is None:
            # Keras would truncate each epoch to the length of the first.
            epoch_iterator._num_batches = None
        elif not epoch_iterator._steps_seen:
            epoch_iterator._num_batches = batch_count - self._epochs.start_index
        if self._epochs.retains_batches and self._steps_per_epoch:
            epoch_iterator.steps_per_epoch = self._steps_per_epoch - self._completed_step_count
        self._completed_step_count = 0

    def on_epoch_end(self) -> None:
        """End the inspection of batches, if Keras was building the model."""
        self._is_building_model = False

    def _iterate_batches(self) -> Iterator[Any]:
        if self._is_building_model or _is_building_model():
            return map(_check_batch, self._epochs.peek_batches())
        return self._epochs.read_epoch()

    def get_numpy_iterator(self) -> Iterator[Any]:
        """Start an epoch.

        Returns:
            An iterator over batches of NumPy arrays.
        """
        batches: Iterator[Any] = data_adapter_utils.get_numpy_iterator(self._iterate_batches())
        return batches

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Any]:
        """Start an epoch on the JAX backend.

        Args:
            super_batch: The number of batches to stack for `steps_per_execution`, or None.

        Returns:
            An iterator over batches of NumPy or JAX arrays.
        """
        batches: Iterator[Any] = data_adapter_utils.get_jax_iterator(self._iterate_batches())
        if super_batch:
            batches = data_adapter_utils.super_batch_iterator(batches, super_batch)
        return batches

    def get_torch_dataloader(self) -> Iterator[Any]:
        """Start an epoch on the PyTorch backend.

        Returns:
            An iterator over batches of tensors on Keras's device.
        """
        return (
            keras.tree.map_structure(keras.ops.convert_to_tensor, batch, none_is_leaf=False)
            for batch in self._iterate_batches()
        )

    def get_tf_dataset(self) -> Any:
        """Wrap the source for the TensorFlow backend.

        Returns:
            An iterable of tensors for which each iteration is an epoch. It is a `tf.data.Dataset`
            if Keras reads it inside a graph or under a distribution strategy.

        Raises:
            InvalidArgumentError: The source is empty, or is not batched.
        """
        from tfqueues.frameworks.keras import _tensorflow

        if _tensorflow.is_read_eagerly(sys._getframe(1).f_locals.get("self")):
            _check_batch(next(self._epochs.peek_batches(), None))
            return _tensorflow.EagerBatches(self.get_numpy_iterator)
        if self._output_signature is None:
            batches = data_adapter_utils.get_numpy_iterator(
                map(_check_batch, self._epochs.peek_batches())
            )
            self._output_signature = _tensorflow.infer_signature(batches)
        return _tensorflow.make_dataset(self.get_numpy_iterator, self._output_signature)


def _iterate_caller_frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _find_epoch_iterator_frame() -> FrameType | None:
    """Return the frame of the innermost method of an `EpochIterator`, if one is running."""
    module_name = EpochIterator.__module__
    frames = _iterate_caller_frames()
    return next((frame for frame in frames if frame.f_globals.get("__name__") == module_name), None)


def _is_building_model() -> bool:
    """Return whether Keras is reading a batch only for its shapes and dtypes."""
    names = (frame.f_code.co_name for frame in _iterate_caller_frames())
    return any(name in ("_symbolic_build", "_maybe_symbolic_build") for name in names)


def _shard_source(source: Any, shard: bool | None) -> Any:
    """Return the part of `source` that this process reads."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        index, shard_count = detect_rank()
    else:
        index, shard_count = distribution.data_shard_id, distribution.num_data_shards
        if shard is None:
            shard = distribution.auto_shard_dataset and shard_count > 1
    if not isinstance(source, Dataset):
        if shard:
            raise InvalidArgumentError(
                "DataAdapter shards only a Dataset. Shard the loader itself, for example with a "
                "DistributedSampler, and pass shard=False."
            )
        return source
    if shard_count == 1 or source.is_sharded or shard is False:
        return source
    if shard is None:
        raise InvalidArgumentError(
            f"The job has {shard_count} ranks, and the dataset is not sharded. Pass shard=True to "
            "give each rank a part of it, or shard=False to give each rank all of it."
        )
    # Unlike `shard`, this gives the ranks equal numbers of steps, so that none waits forever.
    return source.distribute(shard_count, index)


def _check_batch(batch: Any) -> Any:
    if any(leaf is not None and not np.ndim(leaf) for leaf in keras.tree.flatten(batch)):
        raise InvalidArgumentError(
            "The source yields a scalar component, but Keras needs batches. "
            "Call Dataset.batch, or give the loader a batch_size."
        )
    return batch
