"""`SourceCursor`: an iterator over a source whose position can be saved and restored."""

from collections.abc import AsyncIterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from tfqueues._specs.state_dict import State
from tfqueues._utils.arguments import as_count
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError
from tfqueues.resources.queues._kernels.queue import QueueReader
from tfqueues.runners._checkpoint import FeedCheckpointer

# The types of source whose iterators never block.
NONBLOCKING_SOURCE_TYPES = (list, tuple, range, set, frozenset, dict, np.ndarray)


class _EmptySource(tuple[Any, ...]):
    """An empty source for both `for` and `async for`."""

    async def __aiter__(self) -> AsyncIterator[Any]:
        for item in self:
            yield item


def load_state_between_iterations(source: Any, state: Any) -> None:
    """Load a `state` from the end of an iteration, so that `iter(source)` starts the next one.

    Some sources first yield the empty remainder of the finished iteration, and others do not.
    """
    source.load_state_dict(state)
    if list(islice(source, 1)):
        source.load_state_dict(state)


class SourceCursor:
    """Resumable iterator over the source of a feed or stream.

    The cursor does not count reads. The caller passes its count to `state_dict`.

    Attributes:
        iterator: Yields the items of the source, beginning at `start_index`.
        start_index: Index of the first item. It is 0 unless a state was loaded.
        has_ended: Whether the caller has read the end of the source. The caller sets it.
    """

    def __init__(self, source: Any, is_async: bool = False) -> None:
        self.source, self.is_async = source, is_async
        self.start_index = 0
        self.has_ended = False
        self._open_iterator(source)

    def _open_iterator(self, source: Any) -> None:
        self.iterator: Any
        if self.is_async:
            self.iterator = aiter(source)
        elif self._is_seekable() and not hasattr(source, "__iter__"):
            # `iter` would mistake an IndexError inside the source for the end of the source.
            self.iterator = map(source.__getitem__, range(len(source)))
        else:
            self.iterator = iter(source)

    def _get_stateful_source(self) -> Any:
        """Return the object that saves and loads the state of the source, or None."""
        iterator = getattr(self.iterator, "sync", self.iterator)
        if isinstance(iterator, QueueReader):
            return FeedCheckpointer(iterator.store)
        for candidate in iterator, self.source:
            if hasattr(candidate, "load_state_dict"):
                return candidate
        return None

    def _is_seekable(self) -> bool:
        source = self.source
        if self.is_async:
            return False
        if isinstance(source, Sequence | np.ndarray):
            return True
        is_indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
        return is_indexed and not hasattr(source, "__iter__")

    def check_resumable(self) -> None:
        if self._get_stateful_source() is None and not self._is_seekable():
            raise FailedPreconditionError(
                f"The source, a {type(self.source).__name__}, cannot be resumed: it is not a "
                "sequence, and has no state_dict and load_state_dict. If it yields the same items "
                "every time, use Dataset.from_generator(..., replay=True)."
            )

    def state_dict(self, read_count: int) -> State:
        """Return the position after `read_count` items of `iterator`."""
        self.check_resumable()
        position = self.start_index + read_count
        if (stateful_source := self._get_stateful_source()) is not None:
            progress = {"position": position, "ended": self.has_ended}
            # A distributed dataset's own state is valid on any rank, but buffered items are not.
            if shard := getattr(stateful_source, "_read_ahead_shard", None):
                progress["shard"] = shard
            return {**progress, "length": None, "state": stateful_source.state_dict()}
        length = len(self.source)
        return {"position": min(position, length), "length": length}

    def load_state_dict(self, state: State) -> None:
        self.check_resumable()
        stateful_source = self._get_stateful_source()
        start_index = as_count(state["position"], "position")
        length = len(self.source) if stateful_source is None else None
        if state["length"] != length:
            raise InvalidArgumentError(
                f"Cannot load state: it is for a source of length {state['length']}, "
                f"but this source has length {length}."
            )
        shard = getattr(stateful_source, "_read_ahead_shard", None)
        if state.get("shard", shard) != shard:
            raise InvalidArgumentError(
                f"Cannot load state: it has buffered items of [world_size, rank]={state['shard']}, "
                f"but this source has {shard}. The state of a Loader is valid on every rank."
            )
        if length is not None:
            self.iterator = map(self.source.__getitem__, range(start_index, length))
        else:
            needs_new_iterator = stateful_source is self.source is not self.iterator
            if needs_new_iterator and state["ended"] and not self.is_async:
                load_state_between_iterations(stateful_source, state["state"])
            else:
                stateful_source.load_state_dict(state["state"])
            self.has_ended = state["ended"]
            if needs_new_iterator:
                # A new iterator over a source that has ended would start its next iteration.
                self._open_iterator(_EmptySource() if self.has_ended else self.source)
        self.start_index = start_index
