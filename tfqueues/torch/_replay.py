"""`ReadLog`: records what the reads of an iterator depend on, so that they can be repeated.

The iterator is a sampler, or an iterable dataset in the consumer's process. It shares the global
generators with the training step, so its draws are repeatable only from the states that it saw.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from tfqueues.torch._generators import GeneratorSet, GeneratorStates
from tfqueues.torch._sampling import IndexHistory, get_epochs, set_epochs
from tfqueues.torch._stateful import StatefulSource, restart_if_empty

# Bounds the size of a state if the iterator and the step draw alternately from one generator.
MAX_LOGGED_READS = 512
# The read number of the call that creates the iterator.
_OPENING = -1


class ReadLog:
    """The log of one epoch's iterator.

    Args:
        generators: The generators that the iterator may draw from.
        epoch_owners: The objects whose `set_epoch` may affect the iterator.
        source: The stateful objects behind the iterator.
        is_predetermined: Whether reads after the first need no log.
        max_lag: How far a saved position may be behind the reads, and still have a snapshot.
        is_last: Takes a value, and returns whether the source is known to have ended with it.
        index_sampler: The sampler, if the indices that it yields are to be recorded too.
        wrap_iterator: Takes the source's iterator, and returns the iterator that is read.

    Attributes:
        read_count: The number of values that were read.
    """

    def __init__(
        self,
        generators: GeneratorSet,
        epoch_owners: list[Any],
        source: StatefulSource,
        *,
        is_predetermined: bool,
        max_lag: int,
        is_last: Callable[[Any], bool],
        index_sampler: Any = None,
        wrap_iterator: Callable[[Iterator[Any]], Iterator[Any]] = lambda iterator: iterator,
    ) -> None:
        self.read_count = 0
        self._generators, self._epoch_owners, self._source = generators, epoch_owners, source
        self._is_predetermined, self._takes_snapshots = is_predetermined, max_lag > 0
        self._is_last = is_last
        self._index_sampler, self._wrap_iterator = index_sampler, wrap_iterator
        self._history = None if index_sampler is None else IndexHistory()
        self._has_ended = False
        self._failure_count = 0
        # By read number: the states that the read drew from, unless the previous draw left them.
        self._draws: dict[int, GeneratorStates] = {}
        self._epochs: dict[int, list[int | None]] = {}
        self._states_after_draw: GeneratorStates = {}
        self._snapshots: deque[dict[str, Any]] = deque(maxlen=max_lag + 1)

    def start(self, make_iterator: Callable[[], Iterator[Any]], is_loaded: bool) -> Iterator[Any]:
        """Call `make_iterator`, and return an iterator that logs its reads.

        `is_loaded` tells whether the source has just loaded the state of a finished epoch.
        """
        open_iterator = partial(self._source.open_iterator, make_iterator)
        if is_loaded and self._source.has_state:
            open_iterator = partial(restart_if_empty, open_iterator)
        iterator = self._wrap_iterator(self._call(_OPENING, open_iterator))
        return self._iterate(iterator, deque())

    def resume(
        self, make_iterator: Callable[[], Iterator[Any]], state: Mapping[str, Any]
    ) -> Iterator[Any]:
        """Repeat the logged reads, and return an iterator from the saved position on.

        The generators are left unchanged, since their states already reflect those reads.
        """
        position = state["position"]
        with self._generators.preserve_states():
            iterator, buffered = self._replay(make_iterator, state, position)
            history = state["history"]
            if history and self._history and self._history.get_state(position) != history:
                # The sampler has a new order, so the delivered indices are removed from it.
                iterator = self._source.open_iterator(make_iterator)
                self._history = IndexHistory(history)
                iterator = self._history.remove_indices(iterator, self._index_sampler)
                self.read_count, self._has_ended, buffered = position, False, deque()
        return self._iterate(iterator, buffered)

    def _replay(
        self, make_iterator: Callable[[], Iterator[Any]], state: Mapping[str, Any], position: int
    ) -> tuple[Iterator[Any], deque[Any]]:
        """Return the iterator, and the values from `position` on that were read ahead."""
        snapshot = state["snapshot"]

        def prepare_read(read_number: int) -> None:
            set_epochs(self._epoch_owners, state["epochs"].get(read_number, []))
            self._generators.set_states(state["draws"].get(read_number, {}))

        prepare_read(_OPENING)
        open_iterator = partial(
            self._source.open_iterator, make_iterator, snapshot and snapshot["source"]
        )
        iterator = self._wrap_iterator(self._call(_OPENING, open_iterator))
        if snapshot is not None:
            set_epochs(self._epoch_owners, state["epochs"].get(0, []))
            self._generators.set_states(snapshot["generators"])
            self._draws, self._epochs = dict(state["draws"]), dict(state["epochs"])
            self.read_count, self._history = snapshot["read_count"], None
            self._snapshots.append(snapshot)
            if snapshot["has_ended"]:
                iterator, self._has_ended = iter(()), True
        buffered: deque[Any] = deque()
        while self.read_count < state["read_count"] + state["has_ended"] and not self._has_ended:
            prepare_read(self.read_count)
            try:
                value = self._read(iterator)
            except StopIteration:
                break
            except Exception:
                if self._failure_count > state["failure_count"]:
                    raise
                continue  # The saved run has received this exception, and has continued.
            if self.read_count > position:
                buffered.append(copy.copy(value))  # A sampler may reuse its list.
        return iterator, buffered

    def _iterate(self, iterator: Iterator[Any], buffered: deque[Any]) -> Iterator[Any]:
        return _LoggedIterator(partial(self._read, iterator), buffered)

    def _read(self, iterator: Iterator[Any]) -> Any:
        try:
            if self._is_predetermined and self.read_count:
                value = next(iterator)
            else:
                value = self._call(self.read_count, iterator.__next__)
        except StopIteration:
            self._has_ended = True
            raise
        except Exception:
            self._failure_count += 1
            raise
        self.read_count += 1
        if self._history is not None:
            self._history.add_request(value)
        if self._source.has_state:
            # At its end, the source may have reset its state for the next epoch.
            self._has_ended = self._is_last(value)
            if self._takes_snapshots:
                self._add_snapshot(self._source.take_periodic_snapshot())
        return value

    def _call(self, read_number: int, function: Callable[[], Any]) -> Any:
        if read_number <= 0:
            self._epochs[read_number] = get_epochs(self._epoch_owners)
        if not self._generators.generators:
            return function()
        states_before = self._generators.get_states()
        try:
            return function()
        finally:
            if (states := self._generators.get_states()) != states_before:
                for name, state in states_before.items():
                    if states[name] != state:
                        is_implied = self._states_after_draw.get(name) == state
                        if not is_implied and len(self._draws) < MAX_LOGGED_READS:
                            self._draws.setdefault(read_number, {})[name] = state
                        self._states_after_draw[name] = states[name]

    def _add_snapshot(self, source_snapshot: dict[str, Any] | None) -> None:
        if source_snapshot is not None:
            snapshot = {"read_count": self.read_count, "has_ended": self._has_ended}
            self._snapshots.append(
                snapshot | {"source": source_snapshot, "generators": dict(self._states_after_draw)}
            )

    def get_state(self, position: int) -> dict[str, Any]:
        """Return the state from which `resume` continues with the value at `position`."""
        is_current = self._snapshots and self._snapshots[-1]["read_count"] == position
        if position and position == self.read_count and not is_current:
            self._add_snapshot(self._source.take_snapshot())
        snapshots = [entry for entry in self._snapshots if entry["read_count"] <= position]
        return {
            "position": position,
            "read_count": self.read_count,
            "has_ended": self._has_ended,
            "failure_count": self._failure_count,
            "draws": {number: dict(states) for number, states in self._draws.items()},
            "epochs": dict(self._epochs),
            "snapshot": snapshots[-1] if snapshots else None,
            "history": None if self._history is None else self._history.get_state(position),
        }


class _LoggedIterator:
    """Unlike a generator, it continues after an exception, as the wrapped iterator may."""

    def __init__(self, read: Callable[[], Any], buffered: deque[Any]) -> None:
        self._read, self._buffered = read, buffered

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._buffered.popleft() if self._buffered else self._read()
