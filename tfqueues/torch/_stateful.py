"""Snapshots of the datasets, samplers and iterators that define `state_dict`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues.torch._plain_data import from_plain_data, to_plain_data

# Periodic snapshots take at most this initial time plus this fraction of the elapsed time.
INITIAL_SNAPSHOT_SECONDS = 0.02
SNAPSHOT_TIME_FRACTION = 0.02


def is_stateful(value: Any) -> bool:
    """Return whether `value` can resume from its own state without losing a sample."""
    cls = type(value)
    if not (hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")):
        return False
    # A Hugging Face dataset omits its shuffle buffer from its state.
    stages = [getattr(value, "_ex_iterable", None)]
    while stages:
        if (stage := stages.pop()) is not None:
            if type(stage).__name__ == "BufferShuffledExamplesIterable":
                return False
            stages += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return True


class StatefulSource:
    """The stateful objects behind an iterator, following the conventions of `torchdata`.

    Args:
        owners: The dataset, or the chain of samplers. The first stateful one has the state.
    """

    def __init__(self, owners: Iterable[Any]) -> None:
        self._owner = next(filter(is_stateful, owners), None)
        self._iterator: Any = None
        self._started_at = get_time() - INITIAL_SNAPSHOT_SECONDS / SNAPSHOT_TIME_FRACTION
        self._snapshot_seconds = 0.0
        self.has_state = self._owner is not None

    def open_iterator(
        self, make_iterator: Callable[[], Iterator[Any]], snapshot: Mapping[str, Any] | None = None
    ) -> Iterator[Any]:
        """Return `make_iterator()`, positioned at `snapshot`."""
        self.load_owner_state(snapshot)
        iterator = make_iterator()
        if iterator is not self._owner and is_stateful(iterator):
            self._iterator, self.has_state = iterator, True
            if snapshot is not None and "iterator" in snapshot:
                self._iterator.load_state_dict(from_plain_data(snapshot["iterator"]))
        return iterator

    def load_owner_state(self, snapshot: Mapping[str, Any] | None) -> None:
        if snapshot is not None and self._owner is not None and "owner" in snapshot:
            self._owner.load_state_dict(from_plain_data(snapshot["owner"]))

    def take_snapshot(self) -> dict[str, Any] | None:
        """Return the present state, or None if there is none, so that resuming has to replay."""
        if not self.has_state:
            return None
        started_at = get_time()
        try:
            sources = {"owner": self._owner, "iterator": self._iterator}
            return {
                name: to_plain_data(source.state_dict())
                for name, source in sources.items()
                if source is not None
            }
        except Exception:
            # PyTorch never calls `state_dict`, so its failure must not end the epoch.
            return None
        finally:
            self._snapshot_seconds += get_time() - started_at

    def take_periodic_snapshot(self) -> dict[str, Any] | None:
        """Return `take_snapshot()`, or None if snapshots have used up their share of the time."""
        allowed_seconds = SNAPSHOT_TIME_FRACTION * (get_time() - self._started_at)
        return self.take_snapshot() if self._snapshot_seconds < allowed_seconds else None


def restart_if_empty(make_iterator: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Iterate over a source that has loaded the state of a finished epoch.

    Some sources then start their next epoch, and others first finish the saved one.
    """
    iterator = make_iterator()

    def iter_parts() -> Iterator[Iterable[Any]]:
        first_items = list(islice(iterator, 1))
        yield from (first_items, iterator) if first_items else [make_iterator()]

    return chain.from_iterable(iter_parts())
