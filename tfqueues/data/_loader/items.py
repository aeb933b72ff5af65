"""`ItemReader`: divides the items of an iterable source into the requests of an epoch."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfqueues._specs.state_dict import State
from tfqueues._utils.ranks import JobRank
from tfqueues.data._iterator import DatasetIterator
from tfqueues.data._loader.builder import BatchRequest, BatchResult, ComputedItem
from tfqueues.data._pipeline.blocks import copy_user_value
from tfqueues.resources.queues._kernels.packing import make_state_loader, save_queue
from tfqueues.resources.queues._kernels.queue import QueueReader
from tfqueues.resources.queues._queues import FIFOQueue, RandomShuffleQueue
from tfqueues.runners._leasing_source import LeasingSourceCursor
from tfqueues.runners._source import SourceCursor


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of a `Loader` that determine how an iterable is read.

    Attributes:
        shuffle_buffer: The number of items among which each is chosen, or None.
        partition: The rank whose items are kept, of each `world_size` consecutive ones, or None.
    """

    batch_size: int
    drop_last: bool
    shuffle_buffer: int | None
    shuffle_seed: int
    partition: JobRank | None


class _IndexQueue(FIFOQueue):
    _is_observed = False


class _ShuffledIndexQueue(RandomShuffleQueue):
    _is_observed = False


class ItemReader:
    """Reads `cursor` on one thread at a time. After the end or an error, each read raises that.

    Attributes:
        position: The number of items that were read from the source.
    """

    def __init__(self, cursor: SourceCursor, options: ReadOptions) -> None:
        self.cursor, self._options = cursor, options
        self._offset, self._stride = options.partition or (0, 1)
        self.position = 0
        self._items: Iterator[Any] | None = None
        self._error: Exception | None = None
        self._may_reuse_items = not isinstance(cursor.iterator, QueueReader | DatasetIterator)
        # The buffered items by index, and the queue of those indices that determines their order.
        self._buffer: dict[int, Any] = {}
        self._order: Any = None
        if options.shuffle_buffer is not None:
            self._order = _ShuffledIndexQueue(
                None,
                options.shuffle_buffer - 1,
                "int64",
                [()],
                seed=options.shuffle_seed,
                deterministic=True,
            )

    @property
    def has_buffer(self) -> bool:
        return self._order is not None

    def read_request(self) -> BatchRequest:
        """Return the next request, with items that the source cannot overwrite."""
        options, start = self._options, self.position
        if self._order is not None and (self._buffer or options.shuffle_buffer):
            return self._read_buffered_request()
        items = self._read_copies(options.batch_size)
        self._check_complete(start, len(items))
        return BatchRequest(self._get_indices(start, len(items)), start, items)

    def build_batch(
        self, build: Callable[[BatchRequest], BatchResult], is_lazy: bool
    ) -> BatchResult:
        """Return the next result. With `is_lazy`, `build` must copy each item that it keeps."""
        options, start = self._options, self.position
        if self._order is not None or not is_lazy:
            request = self.read_request()
            result = build(request)
            result.source_indices = request.indices
            return result
        items = self.iter_items(options.batch_size)
        result = build(BatchRequest(self._get_indices(start, options.batch_size), start, items))
        deque(items, 0)
        result.source_indices = range(start + self._offset, self.position, self._stride)
        self._check_complete(start, len(result.source_indices))
        return result

    def _get_indices(self, start: int, count: int) -> range:
        first = start + self._offset
        return range(first, first + count * self._stride, self._stride)

    def iter_items(self, count: int) -> Iterator[Any]:
        """Yield up to `count` items. An exception of the source is stored instead of raised."""
        cursor, stride, offset = self.cursor, self._stride, self._offset
        if self._error is not None or cursor.has_ended:
            return
        if self._items is None:
            is_leasing = isinstance(cursor, LeasingSourceCursor) and cursor.is_leasing
            self._items = cursor.iterate_from(self.position) if is_leasing else cursor.iterator  # type: ignore[attr-defined]
        end = self.position + count * stride
        try:
            for item in itertools.islice(self._items, count * stride):
                self.position += 1
                if stride == 1 or (self.position - 1) % stride == offset:
                    yield item
        except Exception as error:
            self._error = error
        else:
            cursor.has_ended = self.position < end

    def _read_copies(self, count: int) -> list[Any]:
        items = self.iter_items(count)
        return list(map(copy_user_value, items) if self._may_reuse_items else items)

    def _check_complete(self, start: int, item_count: int) -> None:
        """Raise the source's exception, or `StopIteration` if the items form no batch."""
        if self._error is not None:
            raise self._error
        options = self._options
        is_short = self.position - start < options.batch_size * self._stride
        if not item_count or (is_short and options.drop_last):
            raise StopIteration

    def _read_buffered_request(self) -> BatchRequest:
        options, order, buffer = self._options, self._order, self._buffer
        start = self.position
        missing_count = options.batch_size + (options.shuffle_buffer or 1) - 1 - len(buffer)
        items = self._read_copies(max(missing_count, 0))
        if self._error is not None:
            raise self._error
        if options.drop_last:  # Every rank then has the same number of items.
            del items[(self.position - start) // self._stride :]
        indices = self._get_indices(start, len(items))
        buffer.update(zip(indices, items, strict=True))
        if items:
            order.enqueue_many(np.arange(indices.start, indices.stop, indices.step))
        if self.cursor.has_ended:
            order.close()
        count = min(options.batch_size, len(buffer))
        if count < (options.batch_size if options.drop_last else 1):
            raise StopIteration
        selected = order.dequeue_many(count).tolist()
        return BatchRequest(selected, selected[0], list(map(buffer.pop, selected)))

    def get_state(self) -> State:
        """Return the state of the source, and the buffered items in their order in the queue."""
        state = {"source": self.cursor.state_dict(self.position - self.cursor.start_index)}
        if self._order is None:
            return state | {"buffer": None}
        saved_queue = save_queue(self._order._store)
        indices = [index for _, (column,) in saved_queue["runs"] for index in column.tolist()]
        items = [self._buffer[index] for index in indices]
        buffer = {
            "indices": indices,
            "items": [item.value if type(item) is ComputedItem else item for item in items],
            "computed": [type(item) is ComputedItem for item in items],
            "random": saved_queue["random"],
        }
        return state | {"buffer": buffer}

    def load_state(self, state: State, has_fn: bool) -> None:
        """Continue from `state`. Call it before the first read."""
        self.cursor.load_state_dict(state["source"])
        self.position = self.cursor.start_index
        if (buffer := state["buffer"]) is None:
            return
        if self._order is None:
            self._order = _IndexQueue(None, "int64", [()])
        indices: Sequence[int] = buffer["indices"]
        items = [
            ComputedItem(item) if is_computed and has_fn else item
            for item, is_computed in zip(buffer["items"], buffer["computed"], strict=True)
        ]
        self._buffer = dict(zip(indices, items, strict=True))
        runs = [(len(indices), [np.array(indices, np.int64)])] if indices else []
        make_state_loader(self._order._store, {"runs": runs, "random": buffer["random"]})(False)
