"""`BatchBuilder`: fetches, transforms and collates the items of one batch, in any worker."""

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from tfqueues._utils.callables import get_unbound_parameters
from tfqueues.data._kernels.collate import BatchAllocator, BatchWriter, append_items
from tfqueues.data._loader.collation import ItemCollator, PaddableDimension
from tfqueues.data._loader.gathering import make_row_gatherer
from tfqueues.data._loader.sources import find_batch_getter

if TYPE_CHECKING:
    from tfqueues.runners._processes.seeding import GeneratorSeeder

# An item's index, and the number of its earlier occurrences in the epoch.
RandomKey = tuple[int, int]


class BatchRequest(NamedTuple):
    """The input of one batch.

    Attributes:
        indices: The indices into a map-style dataset, or the positions of `items` in their source.
        position: A number that is unique in the epoch, and equal in a resumed epoch.
        items: The items of an iterable. A lazy iterator may yield fewer than `len(indices)`.
        keys: The random keys, unless each is `(index, 0)`.
    """

    indices: Sequence[Any]
    position: int
    items: Iterable[Any] | None = None
    keys: Sequence[RandomKey] | None = None


class ComputedItem(NamedTuple):
    """An item from a stored state, to which `fn` was already applied."""

    value: Any


class BatchFailure(NamedTuple):
    """The exception that replaces a batch, and the index of the item that raised it, if one did."""

    subject: str
    error: Any
    item_index: Any = None


@dataclass(slots=True)
class BatchResult:
    """The outcome of a `BatchRequest`.

    Attributes:
        item_count: The number of items in `batch`. With 0, there is no batch.
        has_tensors: Whether an item held a PyTorch tensor, which `batch` may hold as an array.
        skipped: A description of each item that failed and was skipped.
        source_indices: The positions in an iterable source of the batch's items.
        transfer: The copy of `batch` to the device, once that has started.
    """

    batch: Any = None
    item_count: int = 0
    has_tensors: bool = False
    dimensions: Sequence[PaddableDimension] = ()
    skipped: Sequence[str] = ()
    failure: BatchFailure | None = None
    source_indices: Sequence[int] = ()
    transfer: Any = None


class EpochSeed(NamedTuple):
    """What determines the random numbers of an epoch.

    Attributes:
        stream_key: Makes the numbers differ among ranks and shards.
        seeds_items: Whether worker processes seed their generators for each item, which is slower
            than for each batch.
    """

    seed: int
    epoch: int
    stream_key: tuple[int, ...]
    seeds_items: bool


def takes_rng(fn: Callable[..., Any] | None) -> bool:
    return fn is not None and "rng" in get_unbound_parameters(fn)


@dataclass
class BatchBuilder:
    """Computes the batches of one epoch. Several threads may call one builder.

    Attributes:
        dataset: The map-style dataset, or None if requests hold items.
        is_batched: If false, a request has one item, which is not stacked.
        seeder: Seeds the random generators. Only a worker process has one.
    """

    dataset: Any
    fn: Callable[..., Any] | None
    collate_fn: Callable[[Any], Any] | None
    collator: ItemCollator
    is_batched: bool
    skips_errors: bool
    epoch_seed: EpochSeed
    seeder: "GeneratorSeeder | None" = field(default=None, repr=False)

    def __post_init__(self) -> None:
        dataset, padding = self.dataset, self.collator.padding
        self.uses_collator = self.is_batched and self.collate_fn is None
        self._takes_rng = takes_rng(self.fn)
        self._get_items = self._gatherer = None
        is_padded = padding.axes or padding.returns_lengths
        self._gathers_batches = self.uses_collator and self.fn is None and not is_padded
        if dataset is not None and self.is_batched:
            self._get_items = find_batch_getter(dataset)
            if self._gathers_batches or self._get_items is not None:
                self._gatherer = make_row_gatherer(dataset)

    def __reduce__(self) -> Any:
        options = self.collator, self.is_batched, self.skips_errors, self.epoch_seed
        return BatchBuilder, (self.dataset, self.fn, self.collate_fn, *options)

    def copy_for_worker_process(self) -> Self:
        """Return a builder that collates into shared memory, and seeds the generators."""
        from tfqueues.runners._batches.segments import allocate_array
        from tfqueues.runners._processes.seeding import GeneratorSeeder, find_generators

        # A dataset that has a gatherer draws no random numbers.
        dataset = self.dataset if self._gatherer is None else None
        roots = [root for root in (self.fn, dataset, self.collate_fn) if root is not None]
        seeder = GeneratorSeeder(*find_generators(roots)) if roots else None
        collator = ItemCollator(self.collator.padding, BatchAllocator(allocate_array))
        collate_fn = self.collate_fn
        if collate_fn is not None and "torch" in sys.modules:
            from tfqueues.data._loader.integer_lists import IntegerListCollator

            collate_fn = IntegerListCollator(collate_fn)
        return replace(self, collate_fn=collate_fn, collator=collator, seeder=seeder)

    def build_batch(self, request: BatchRequest) -> BatchResult:
        """Return the batch, or the exception of an item or of the collation as a failure."""
        indices, position, items, keys = request
        if (gatherer := self._gatherer) and (rows := gatherer.find_rows(indices)) is not None:
            if self._gathers_batches:
                batch = gatherer.read_arrays(rows, self.collator.allocator)
                if batch is not None:
                    return BatchResult(batch, len(indices), gatherer.has_tensors)
            items = None if gatherer.read_items is None else gatherer.read_items(rows)
        fetch = None
        if items is None:
            items, fetch = indices, self.dataset.__getitem__
        if self.seeder is not None:
            self.seeder.seed_generators((self.epoch_seed[:3], position), writes_numpy_state=True)
        if fetch is not None and self._get_items is not None:
            try:
                items, fetch = self._fetch_items(list(indices)), None
            except Exception as error:
                if not self.skips_errors:
                    subject = f"__getitems__({_format_indices(indices)})"
                    return BatchResult(failure=BatchFailure(subject, error))
        try:
            if self._get_items is not None and fetch is self.fn is None and self.collate_fn:
                return BatchResult(self.collate_fn(items), len(indices))
            return self._collate_items(items, indices, self._make_compute(fetch, indices, keys))
        except Exception as error:
            subject = f"the collation of the items {_format_indices(indices)}"
            return BatchResult(failure=BatchFailure(subject, error))

    def _fetch_items(self, indices: list[Any]) -> Any:
        assert self._get_items is not None
        items = self._get_items(indices)
        # A `collate_fn` may expect a batch that the dataset has already collated.
        if self.fn is None and self.collate_fn is not None:
            return items
        if not isinstance(items, list | tuple) or len(items) != len(indices):
            size = f" of length {len(items)}" if isinstance(items, list | tuple) else ""
            raise TypeError(
                f"__getitems__ must return a list of {len(indices)} items, got a "
                f"{type(items).__name__}{size}. If that is the batch, pass collate_fn=lambda x: x."
            )
        return items

    def _make_compute(
        self,
        fetch: Callable[[Any], Any] | None,
        indices: Sequence[Any],
        keys: Sequence[RandomKey] | None,
    ) -> Callable[[Any], Any] | None:
        """Return the function to apply to each index or item of a request in order, if any."""
        fn, takes_rng = self.fn, self._takes_rng
        seed, epoch, stream_key, seeds_items = self.epoch_seed
        seeder = self.seeder if seeds_items and (fetch or fn) else None
        if fn is None and seeder is None:
            return fetch
        if fn is not None and seeder is None and not takes_rng:
            if fetch is not None:
                return lambda index: fn(fetch(index))
            return lambda item: item.value if type(item) is ComputedItem else fn(item)
        key_iterator = iter(keys or [(index, 0) for index in indices])

        def compute_keyed(item: Any) -> Any:
            key = next(key_iterator)
            if type(item) is ComputedItem:
                return item.value
            if seeder is not None:
                seeder.seed_generators((seed, epoch, (*key, *stream_key)))
            item = item if fetch is None else fetch(item)
            if fn is None or not takes_rng:
                return item if fn is None else fn(item)
            sequence = np.random.SeedSequence(seed, spawn_key=(epoch, *key, *stream_key))
            return fn(item, rng=np.random.default_rng(sequence))

        return compute_keyed

    def _collate_items(
        self, items: Iterable[Any], indices: Sequence[Any], compute: Callable[[Any], Any] | None
    ) -> BatchResult:
        collator, iterator, read_count = self.collator, iter(items), 0
        skipped: list[str] = []
        values: list[Any] = []
        writer = layout = None
        while True:
            if writer is not None:
                count, error = writer.add_items(iterator, compute)
            else:
                # The default collation needs one item first, which determines the structure.
                limit = 1 if self.uses_collator else None
                count, error = append_items(values, itertools.islice(iterator, limit), compute)
                if count and limit:
                    layout = collator.get_layout(values[0])
                    writer = BatchWriter(layout, len(indices), collator.allocator)
                    # `values` keeps this item. PyTorch acquires the GIL whenever a tensor gains
                    # its first view or loses its last, which each later item would otherwise cause.
                    writer.add_item(values[0])
                    read_count += 1
                    continue
            if error is None:
                break
            index, read_count = indices[read_count + count], read_count + count + 1
            if not self.skips_errors:
                return BatchResult(failure=BatchFailure(f"item {index!r}", error, index))
            skipped.append(f"item {index!r}, which failed with {error!r}")
        if writer is not None and layout is not None:
            batch, dimensions = collator.finish_batch(layout, writer)
            return BatchResult(batch, writer.row_count, writer.has_tensors, dimensions, skipped)
        if not values:
            return BatchResult(skipped=skipped)
        batch = values if self.is_batched else values[0]
        batch = batch if self.collate_fn is None else self.collate_fn(batch)
        return BatchResult(batch, len(values), skipped=skipped)


def _format_indices(indices: Sequence[Any]) -> str:
    shown = ", ".join(map(repr, indices[:8]))
    return f"[{shown}, ...]" if len(indices) > 8 else f"[{shown}]"
