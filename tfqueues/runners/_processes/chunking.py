"""Groups the items of a source into chunks that amortize the round trip to a worker process."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import numpy as np

from tfqueues._specs.tree import copy_arrays, copy_leaf
from tfqueues._transport.pickling import Encoder, decode
from tfqueues.runners._kernels.element_size import extend_within
from tfqueues.runners._prefetch import Prefetcher
from tfqueues.runners._processes.task import ChunkResult

TARGET_CHUNK_SECONDS = 0.02
TARGET_CHUNK_BYTES = 8 << 20
MAX_CHUNK_ITEMS = 16384
MAX_CHUNK_GROWTH_FACTOR = 8
# How long the first item of a chunk waits for further items from a slow source.
LINGER_SECONDS = 0.002
_IMMUTABLE_TYPES = frozenset([int, float, str, bytes, bool, type(None)])


class _PickledValue:
    """An immutable copy of a value, which unpickles as that value."""

    def __init__(self, data: bytes, buffers: list[memoryview]) -> None:
        self._arguments = data, [np.array(buffer) for buffer in buffers]

    def __reduce__(self) -> Any:
        return decode, self._arguments


def snapshot_item(encoder: Encoder, item: Any) -> Any:
    """Return a copy of `item` for a worker process, because the source may reuse its buffers."""
    if type(item) in _IMMUTABLE_TYPES:
        return item
    return copy_arrays(item, partial(_snapshot_leaf, encoder))


def _snapshot_leaf(encoder: Encoder, leaf: Any) -> Any:
    if type(leaf) in _IMMUTABLE_TYPES:
        return leaf
    if type(leaf) is np.memmap:
        return copy_leaf(leaf)
    if type(leaf) is np.ndarray and not leaf.dtype.hasobject:
        return leaf.copy()
    return _PickledValue(*encoder.encode(leaf))


class AdaptiveChunker:
    """Yields `(index of the first item, items)`. The cost of earlier chunks sets the chunk size.

    Attributes:
        read_count: Number of items in the chunks that were yielded.
    """

    def __init__(self, source: Iterator[Any] | Prefetcher, start_index: int) -> None:
        self._source = source
        self._start_index, self.read_count = start_index, 0
        self._chunk_size = 1
        self._error: BaseException | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, list[Any]]:
        items: list[Any] = []
        if self._error is None:
            try:
                if isinstance(self._source, Prefetcher):
                    items = self._source.read_batch(self._chunk_size, LINGER_SECONDS)
                else:
                    next_items = itertools.islice(self._source, self._chunk_size)
                    extend_within(items, next_items, TARGET_CHUNK_BYTES)
            except Exception as error:
                self._error = error  # Raised after the items that precede it.
        if not items:
            raise self._error or StopIteration
        start_index = self._start_index + self.read_count
        self.read_count += len(items)
        return start_index, items

    def close(self) -> None:
        """Stop the prefetcher, if any. Call this when the feed reads no further chunks."""
        if isinstance(self._source, Prefetcher):
            self._source.stop()

    def update_chunk_size(self, result: ChunkResult, bytes_per_item: float) -> None:
        """Adapt to the time and size of `result`, and to the pickled size of its input items."""
        if item_count := result.item_count:
            size_for_time = TARGET_CHUNK_SECONDS * item_count / max(result.seconds, 1e-9)
            size_for_bytes = TARGET_CHUNK_BYTES / (result.nbytes / item_count + bytes_per_item)
            max_size = min(MAX_CHUNK_GROWTH_FACTOR * item_count, MAX_CHUNK_ITEMS)
            self._chunk_size = max(1, int(min(size_for_time, size_for_bytes, max_size)))
