"""The indices of each batch of an epoch over a map-style dataset."""

import copy
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from tfqueues._specs.conversion import is_tensor
from tfqueues._specs.state_dict import State
from tfqueues._utils.ranks import JobRank
from tfqueues.data._loader.builder import BatchRequest, RandomKey
from tfqueues.data._loader.seeds import use_shared_random_state
from tfqueues.data._loader.sources import get_torch_class
from tfqueues.errors import FailedPreconditionError

_KeyedBatch = tuple[list[Any], list[RandomKey] | None]

# How many yielded batches a state can return to: that of the step, and one that was prefetched.
MAX_PENDING_BATCHES = 2


@dataclass(frozen=True)
class SamplingOptions:
    """The arguments of a `Loader` that determine its indices.

    Attributes:
        sampler: The `sampler` or the `batch_sampler`, or None.
        batch_size: The number of items in a batch, which is 1 if they are not stacked.
        partition: The rank whose part of the indices is selected, or None.
    """

    sampler: Any
    has_batch_sampler: bool
    batch_size: int
    drop_last: bool
    shuffle: bool
    partition: JobRank | None

    def count_batches(self, length: int) -> int:
        """Return the number of batches that each rank gets of `length` indices or batches."""
        world_size = 1 if self.partition is None else self.partition.world_size
        if self.drop_last:
            return length // world_size // self.batch_size
        return -(-length // (world_size * self.batch_size))


@dataclass(frozen=True)
class EpochOrder:
    """What determines the order of an epoch.

    Attributes:
        seed: With `epoch`, the seed of the permutation.
        partition_epoch: The seed of the division among the ranks, which all of them must share.
    """

    seed: int
    epoch: int
    partition_epoch: int


class IndexSchedule:
    """Yields the requests of an epoch, and knows which of them were delivered.

    Args:
        position: A result of `get_position`, or None to start at the beginning.
        uses_keys: Whether the requests need the random keys of a sampler's indices.

    Attributes:
        delivered_count: The items delivered. Each batch counts as `batch_size` items.
    """

    def __init__(
        self,
        options: SamplingOptions,
        order: EpochOrder,
        uses_keys: bool,
        position: State | None,
        length: int,
    ) -> None:
        self._options = options
        self.delivered_count = self._requested_count = (
            position["delivered_count"] if position else 0
        )
        self._sampler_epoch = position["sampler_epoch"] if position else None
        # A state stores a sampler's remaining indices, because a sampler may not repeat its order.
        self._undelivered: deque[_KeyedBatch] | None = None if options.sampler is None else deque()
        self._unread: deque[_KeyedBatch] = deque()
        # For each of the last yielded batches: `delivered_count` before it, and the sampler's
        # batches from it up to the next yielded one.
        self._yielded: deque[tuple[int, list[_KeyedBatch]]] = deque(maxlen=MAX_PENDING_BATCHES)
        self._batches: Iterator[_KeyedBatch]
        if options.sampler is None:
            batches = _iter_dataset_batches(length, options, order, self.delivered_count)
            self._batches = zip(batches, itertools.repeat(None))
        elif position and position["order"] is not None:
            self._batches = _iter_stored_batches(position, options.batch_size, uses_keys)
        else:
            self._sampler_epoch = getattr(_find_distributed_sampler(options.sampler), "epoch", None)
            self._batches = _add_random_keys(_iter_sampler_batches(options, order), uses_keys)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BatchRequest:
        options = self._options
        batch = self._unread.popleft() if self._unread else next(self._batches)
        if self._undelivered is not None:
            self._undelivered.append(batch)
        if options.drop_last and len(batch[0]) < options.batch_size:
            raise StopIteration
        position = self._requested_count
        self._requested_count += options.batch_size
        return BatchRequest(batch[0], position, None, batch[1])

    def mark_delivered(self, is_yielded: bool) -> None:
        """Advance by one request. `is_yielded` is false if its batch failed or was empty."""
        if is_yielded:
            self._yielded.append((self.delivered_count, []))
        self.delivered_count += self._options.batch_size
        if self._undelivered:
            batch = self._undelivered.popleft()
            if self._yielded:
                self._yielded[-1][1].append(batch)

    def get_position(self, pending_count: int) -> State:
        """Return the position before the last `pending_count` yielded batches."""
        pending = list(self._yielded)[-pending_count:] if pending_count else []
        position = make_index_position(pending[0][0] if pending else self.delivered_count)
        if self._undelivered is None:
            return position
        if not isinstance(self._options.sampler, Sized):
            raise FailedPreconditionError("A sampler without a length cannot be resumed.")
        self._unread.extend(self._batches)
        batches = [batch for _, pending_batches in pending for batch in pending_batches]
        batches += *self._undelivered, *self._unread
        position |= _describe_batches(batches, self._options)
        return position | {"sampler_epoch": self._sampler_epoch}


def make_index_position(delivered_count: int) -> State:
    return {"delivered_count": delivered_count} | dict.fromkeys(
        ["order", "keys", "sizes", "sampler_epoch"]
    )


def _describe_batches(batches: list[_KeyedBatch], options: SamplingOptions) -> State:
    indices = [index for batch, _ in batches for index in batch]
    has_integers = all(type(index) is int or isinstance(index, np.integer) for index in indices)
    keys = [key for _, batch_keys in batches for key in batch_keys or ()]
    has_own_sizes = options.has_batch_sampler or options.partition is not None
    return {
        "order": np.array(indices, np.int64) if has_integers else indices,
        "keys": np.array(keys, np.int64) if keys else None,
        "sizes": [len(batch) for batch, _ in batches] if has_own_sizes else None,
    }


def _iter_stored_batches(
    position: State, batch_size: int, uses_keys: bool
) -> Iterator[_KeyedBatch]:
    def split_values(values: Iterable[Any]) -> Iterator[list[Any]]:
        iterator = iter(_as_list(values))
        if position["sizes"] is None:
            return _iter_chunks(iterator, batch_size)
        return (list(itertools.islice(iterator, size)) for size in position["sizes"])

    if position["keys"] is None:
        return _add_random_keys(split_values(position["order"]), uses_keys)
    keys = map(tuple, _as_list(position["keys"]))
    return zip(split_values(position["order"]), split_values(keys), strict=True)


def _as_list(values: Any) -> list[Any]:
    """Return `values` as a list. The items of an array or a tensor become Python values."""
    return list(values.tolist() if is_tensor(values) and hasattr(values, "tolist") else values)


def _iter_chunks(iterator: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def _make_permutation(length: int, seed: int, *spawn_key: int) -> Any:
    generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))
    return generator.permutation(length)


def _iter_dataset_batches(
    length: int, options: SamplingOptions, order: EpochOrder, start: int
) -> Iterator[list[int]]:
    """Return the batches of `range(length)` from the item `start` on."""
    indices: Any = range(length)
    if (partition := options.partition) is None:
        if options.shuffle:
            indices = _make_permutation(length, order.seed, order.epoch)
        return _iter_slices(indices[start:], options.batch_size)
    # The partition depends on no seed, so it is disjoint even if the ranks' seeds differ.
    if options.shuffle:
        indices = _make_permutation(length, 0, order.partition_epoch)
    own_indices = indices[partition.rank :: partition.world_size]
    if options.shuffle:
        permutation = _make_permutation(len(own_indices), order.seed, order.epoch, partition.rank)
        own_indices = own_indices[permutation]
    batches = _equalize_batch_count(
        _iter_slices(own_indices, options.batch_size),
        options.count_batches(length),
        _as_list(indices[:1]),
    )
    return itertools.islice(batches, start // options.batch_size, None)


def _iter_slices(indices: Any, size: int) -> Iterator[list[Any]]:
    convert = np.ndarray.tolist if isinstance(indices, np.ndarray) else list
    for start in range(0, len(indices), size):
        yield convert(indices[start : start + size])


def _iter_sampler_batches(options: SamplingOptions, order: EpochOrder) -> Iterator[list[Any]]:
    sampler, partition = options.sampler, options.partition
    if partition is not None and isinstance(sampler, Sized):
        with use_shared_random_state(order.epoch):
            values = _as_list(sampler)
        return _select_sampled_batches(values, options, partition)
    iterator = iter(_as_list(sampler) if is_tensor(sampler) else sampler)
    if partition is not None:
        iterator = itertools.islice(iterator, partition.rank, None, partition.world_size)
    if options.has_batch_sampler:
        return map(_as_list, iterator)
    return _iter_chunks(iterator, options.batch_size)


def _select_sampled_batches(
    values: list[Any], options: SamplingOptions, partition: JobRank
) -> Iterator[list[Any]]:
    """Return this rank's batches, of all the indices or batches that a sampler has yielded."""
    rank, world_size = partition
    batch_count = options.count_batches(len(values))
    if options.has_batch_sampler:
        batches = list(map(_as_list, values))
        return _equalize_batch_count(iter(batches[rank::world_size]), batch_count, *batches[:1])
    positions: Sequence[int] = range(rank, len(values), world_size)
    if all(type(value) is int for value in values):
        # Selecting by value is disjoint even if each rank's sampler has its own order.
        positions = np.sort(np.argsort(values, kind="stable")[rank::world_size]).tolist()
    own_batches = _iter_slices([values[position] for position in positions], options.batch_size)
    return _equalize_batch_count(own_batches, batch_count, values[:1])


def _equalize_batch_count(
    batches: Iterator[list[Any]], batch_count: int, repeated_batch: Sequence[Any] = ()
) -> Iterator[list[Any]]:
    """Yield exactly `batch_count` batches, since a rank with fewer would block the other ranks.

    `batches` has at most one too few. Its last batch is then split, or if that has only one item,
    `repeated_batch` is repeated.
    """
    yield from itertools.islice(batches, max(batch_count - 2, 0))
    last_batches = list(itertools.islice(batches, min(batch_count, 2)))
    if len(last_batches) < min(batch_count, 2):
        if last_batches and (middle := len(last_batches[0]) // 2):
            last_batches = [last_batches[0][:-middle], last_batches[0][-middle:]]
        else:
            last_batches.append(list(repeated_batch))
    yield from last_batches


def _add_random_keys(batches: Iterator[list[Any]], uses_keys: bool) -> Iterator[_KeyedBatch]:
    """Pair each batch with its keys. The occurrence makes the keys of a repeated index differ."""
    if not uses_keys:
        yield from zip(batches, itertools.repeat(None))
        return
    occurrence_counts: Counter[int] = Counter()
    positions = itertools.count()
    for batch in batches:
        keys = []
        for index, position in zip(batch, positions, strict=False):
            is_valid = (type(index) is int or isinstance(index, Integral)) and int(index) >= 0
            key_index = int(index) if is_valid else position
            keys.append((key_index, occurrence_counts[key_index]))
            occurrence_counts[key_index] += 1
        yield batch, keys


def _find_distributed_sampler(sampler: Any) -> Any:
    """Return the `DistributedSampler` that `sampler` is or wraps, or None."""
    candidates = sampler, getattr(sampler, "sampler", None)
    sampler_class = get_torch_class("DistributedSampler")
    return next((item for item in candidates if isinstance(item, sampler_class)), None)


def has_distributed_sampler(options: SamplingOptions) -> bool:
    return _find_distributed_sampler(options.sampler) is not None


def translate_position(
    position: State, options: SamplingOptions, saved_ranks: list[int], epochs: list[Any]
) -> State | None:
    """Return the position of this rank's `DistributedSampler` that corresponds to another rank's.

    Returns None unless the sampler yields the stored indices as one of `saved_ranks`, in one of
    `epochs` or in its current epoch.
    """
    own_sampler = _find_distributed_sampler(options.sampler)

    def describe_remainder(rank: int, epoch: int) -> State:
        sampler = clone = copy.copy(own_sampler)
        clone.rank, clone.epoch = rank, epoch
        if own_sampler is not options.sampler:
            sampler = copy.copy(options.sampler)
            sampler.sampler = clone
        batches = _iter_sampler_batches(replace(options, sampler=sampler), EpochOrder(0, 0, 0))
        keyed_batches = _add_random_keys(batches, position["keys"] is not None)
        skipped_count = position["delivered_count"] // options.batch_size
        return _describe_batches(list(keyed_batches)[skipped_count:], options)

    if own_sampler is None:
        return None
    epochs = [epoch for epoch in dict.fromkeys([*epochs, own_sampler.epoch]) if epoch is not None]
    for rank, epoch in itertools.product(saved_ranks, epochs):
        if np.array_equal(describe_remainder(rank, epoch)["order"], position["order"]):
            return position | describe_remainder(own_sampler.rank, epoch) | {"sampler_epoch": epoch}
    return None
