"""Validation of the combinations of a `Loader`'s arguments."""

from typing import Any

from tfqueues.data._loader.producers import is_distributed_dataset
from tfqueues.data._loader.sources import is_map_style
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources import QueueBase
from tfqueues.resources.queues._kernels.queue import QueueReader


def check_arguments(
    dataset: Any,
    *,
    fn: Any,
    collate_fn: Any,
    batch_size: int | None,
    sampler: Any,
    batch_sampler: Any,
    shuffle: bool,
    drop_last: bool,
    shard: Any,
    on_error: Any,
    is_padded: bool,
) -> None:
    """Raise `TypeError` or `InvalidArgumentError` for arguments that `Loader` cannot honor."""
    if fn is not None and not callable(fn):
        raise TypeError(
            f"fn must be callable, got {fn!r}. To set the batch size, pass batch_size by keyword."
        )
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn must be callable, got {collate_fn!r}.")
    if not isinstance(shard, bool | None):
        raise TypeError(f"shard must be True, False or None, got {shard!r}.")
    if on_error not in ("raise", "skip"):
        raise InvalidArgumentError(f"on_error must be 'raise' or 'skip', got {on_error!r}.")
    for name, value in ("sampler", sampler), ("batch_sampler", batch_sampler):
        if value is not None and (shuffle or not is_map_style(dataset)):
            raise InvalidArgumentError(
                f"{name} requires a map-style dataset and shuffle=False, got a source of type "
                f"{type(dataset).__name__} and shuffle={shuffle!r}."
            )
    if batch_sampler is not None and (sampler is not None or drop_last or (batch_size or 1) > 1):
        raise InvalidArgumentError(
            "batch_sampler determines the batches, so it excludes batch_size, sampler and "
            "drop_last."
        )
    if batch_size is None and drop_last:
        raise InvalidArgumentError("drop_last=True requires a batch_size, got None.")
    if is_padded and (collate_fn is not None or (batch_size is batch_sampler is None)):
        raise InvalidArgumentError(
            "pad and return_lengths are options of the default collation, so they exclude "
            "collate_fn and batch_size=None."
        )
    if shard and (isinstance(dataset, QueueBase | QueueReader) or hasattr(dataset, "_make_relay")):
        raise InvalidArgumentError(
            "shard=True would discard the elements of a queue that belong to other ranks. If each "
            "rank receives its own elements, pass shard=False."
        )
    if shuffle and is_distributed_dataset(dataset):
        raise InvalidArgumentError(
            "shuffle=True would make the state of a distributed Dataset depend on the rank. "
            "Shuffle the Dataset before `distribute` instead."
        )
