"""Reads and collates the batch of a request, in a worker or in the consumer's process."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from tfqueues.data._loader.integer_lists import IntegerListCollator
from tfqueues.torch._collation import DefaultCollator, is_default_collation, share_memory
from tfqueues.torch._tables import open_table


class FetchOptions(NamedTuple):
    """The settings of a `DataLoader` that determine the batch of a request.

    Attributes:
        is_batched: Whether a request is a list of indices, instead of one index.
        batch_size: The number of items in a batch of an iterable dataset, or None.
        is_worker: Whether the batches are computed in a worker, and sent to the consumer.
    """

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_iterable: bool
    is_batched: bool
    batch_size: int | None
    drop_last: bool
    is_worker: bool

    def make_collator(self) -> Callable[[Any], Any]:
        if is_default_collation(self.collate_fn):
            return DefaultCollator(self.is_worker)
        return IntegerListCollator(self.collate_fn) if self.is_worker else self.collate_fn

    def is_pure(self) -> bool:
        """Return whether fetching is known to have no state, and to draw no random number."""
        is_default = self.is_batched and is_default_collation(self.collate_fn)
        return is_default and open_table(self.dataset, self.is_worker) is not None

    def make_fetcher(self) -> Callable[[Any], Any]:
        """Return the function from a request to its batch, for a map-style dataset."""
        dataset, collate = self.dataset, self.make_collator()
        if not self.is_batched:
            return lambda index: collate(dataset[index])
        read_items = getattr(dataset, "__getitems__", None) or (
            lambda indices: [dataset[index] for index in indices]
        )
        is_default = isinstance(collate, DefaultCollator)
        if (table := open_table(dataset, self.is_worker)) is None:
            if isinstance(collate, DefaultCollator) and not hasattr(dataset, "__getitems__"):
                return _StreamingFetcher(dataset, collate).fetch_batch
            return lambda indices: collate(read_items(indices))

        def fetch(indices: Any) -> Any:
            if (rows := table.find_rows(indices)) is None:
                return collate(read_items(indices))
            if is_default and (batch := table.read_batch(rows)) is not None:
                return batch
            return collate(table.read_items(rows) or read_items(indices))

        return fetch


class _StreamingFetcher:
    """Copies each item into the batch and frees it, so that the next one reuses cached memory."""

    def __init__(self, dataset: Any, collator: DefaultCollator) -> None:
        self._dataset, self._collator = dataset, collator
        # If the dataset reuses a buffer, PyTorch's batch has the contents after the last item.
        self._reuses_buffers: bool | None = None

    def fetch_batch(self, indices: Any) -> Any:
        dataset, collator = self._dataset, self._collator
        if self._reuses_buffers or not _has_distinct_indices(indices):
            return collator([dataset[index] for index in indices])
        items = [dataset[indices[0]], dataset[indices[1]]]
        if self._reuses_buffers is None:
            self._reuses_buffers = share_memory(*items)
        if self._reuses_buffers:
            return collator(items + [dataset[index] for index in indices[2:]])
        return collator.collate_stream(items, dataset, indices[2:])


def _has_distinct_indices(indices: Any) -> bool:
    """Return whether `indices` lists several keys, and none twice.

    A repeated read may modify the earlier item in place, which PyTorch's batch reflects.
    """
    try:
        return type(indices) is list and 2 <= len(indices) == len(set(indices))
    except TypeError:  # The keys are unhashable.
        return False


def make_fetch_options(loader: Any) -> FetchOptions:
    is_iterable = isinstance(loader.dataset, IterableDataset)
    is_batched = loader.batch_sampler is not None
    batch_size = loader.batch_sampler.batch_size if is_iterable and is_batched else None
    return FetchOptions(
        loader.dataset,
        loader.collate_fn,
        is_iterable,
        is_batched,
        batch_size,
        loader.drop_last,
        loader.num_workers > 0,
    )


class ItemGroups:
    """Groups the items of an iterable dataset as the collator expects them."""

    def __init__(self, items: Iterator[Any], fetch_options: FetchOptions) -> None:
        self.items = items
        self._batch_size = fetch_options.batch_size
        self._drop_last = fetch_options.drop_last
        self.has_ended = False

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._batch_size is None:
            return next(self.items)
        group = [] if self.has_ended else list(islice(self.items, self._batch_size))
        self.has_ended = len(group) < self._batch_size
        if not group or (self.has_ended and self._drop_last):
            raise StopIteration
        return group
