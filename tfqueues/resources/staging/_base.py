"""Statistics and infrequently called methods that barriers and staging areas share."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tfqueues._specs.dtypes import DType
from tfqueues._specs.shapes import Shape
from tfqueues._specs.state_dict import State
from tfqueues._specs.statistics import (
    ResourceStatistics,
    get_wait_statistics,
    mark_cumulative,
    mark_gauge,
)
from tfqueues._utils.arguments import as_seconds
from tfqueues.resources._base import Failable
from tfqueues.resources.staging._components import StagingLimits
from tfqueues.resources.staging._kernels.keyed_store import KeyedStore
from tfqueues.resources.staging._kernels.store import StagingStore


@dataclass(frozen=True)
class StagingStatistics(ResourceStatistics):
    """Statistics of a barrier or staging area."""

    size: int = field(metadata=mark_gauge("size"))
    """Number of complete elements."""
    incomplete: int
    """Number of incomplete entries."""
    discarded: int = field(metadata=mark_cumulative())
    """Total number of incomplete entries that were expired, cleared or cancelled."""
    nbytes: int
    """Bytes that the complete and incomplete elements count toward `memory_limit`."""
    producers_waiting: int
    """Number of blocked `put` calls."""
    consumers_waiting: int
    """Number of blocked `get`, `peek` and `take_many` calls."""


@dataclass(frozen=True)
class IncompleteEntry:
    """A key that has some, but not all, of its components."""

    key: Any
    """The key, which is `bytes` in a barrier and `int` in a map staging area."""
    age: float
    """Seconds since the first component was stored."""
    missing: list[Any]
    """The names of the missing components, or their indices if they are unnamed."""


@dataclass(frozen=True)
class ExpiredEntry(IncompleteEntry):
    """An incomplete entry that `expire` removed."""

    values: dict[Any, Any]
    """The values of the stored components, by name or by index."""


class StagingResource(Failable):
    """Base class of barriers and staging areas."""

    _name: str
    _limits: StagingLimits

    if TYPE_CHECKING:

        @property
        def _store(self) -> StagingStore: ...

    @property
    def name(self) -> str:
        """The name in error messages and reports."""
        return self._name

    @property
    def dtypes(self) -> list[DType]:
        """The dtype of each component."""
        return [component.dtype for component in self._store.spec.components]

    @property
    def shapes(self) -> list[Shape] | None:
        """The shape of each component, or None if the shapes were not declared."""
        components = self._store.spec.components
        shapes = [component.shape for component in components if component.shape is not None]
        return shapes if len(shapes) == len(components) else None

    def statistics(self) -> StagingStatistics:
        """Return a snapshot of the counters.

        Returns:
            The current sizes and waiter counts, and the totals since construction.
        """
        return StagingStatistics(
            **self._store.check_owner_process().get_counts(), **get_wait_statistics(self._store)
        )

    def _get_declaration(self) -> State:
        return {"elements": str(self._store.spec)}

    def _has_ended(self) -> bool:
        return self._store.closed and not self._store.get_counts()["incomplete"]

    def __repr__(self) -> str:
        store, statistics = self._store, self.statistics()
        state = self._describe_state()
        size_description = f"{statistics.size} stored"
        if statistics.incomplete:
            size_description += f", {statistics.incomplete} incomplete"
        return f"<{type(self).__name__} {self.name!r} of {store.spec}, {size_description}, {state}>"


class KeyedStagingResource(StagingResource):
    """Base class of the resources that join components by key."""

    if TYPE_CHECKING:

        @property
        def _store(self) -> KeyedStore: ...

    @property
    def max_incomplete(self) -> int:
        """The maximum number of incomplete keys, or 0 for no limit."""
        return self._limits.max_incomplete

    def incomplete_size(self) -> int:
        """Count the incomplete keys.

        Returns:
            The number of keys that have some, but not all, of their components.
        """
        return int(self._store.check_owner_process().get_counts()["incomplete"])

    def incomplete(self) -> list[IncompleteEntry]:
        """List the incomplete keys.

        Returns:
            An entry for each key that has some, but not all, of its components, oldest first.
        """
        labels = self._get_component_labels()
        return [
            IncompleteEntry(key, age, [labels[index] for index in missing])
            for key, age, missing in self._store.check_owner_process().list_incomplete()
        ]

    def expire(self, older_than: float) -> list[ExpiredEntry]:
        """Remove the incomplete entries that have reached an age.

        Args:
            older_than: Minimum seconds since the first component of an entry was stored.

        Returns:
            The removed entries with their values, oldest first.

        Raises:
            InvalidArgumentError: `older_than` is negative or NaN.
        """
        seconds, labels = as_seconds(older_than, "older_than"), self._get_component_labels()

        def create_entry(key: Any, age: float, values: dict[int, Any]) -> ExpiredEntry:
            return ExpiredEntry(
                key,
                age,
                [label for index, label in enumerate(labels) if index not in values],
                {labels[index]: value for index, value in values.items()},
            )

        return self._store.check_owner_process().expire(seconds, create_entry)

    def _get_component_labels(self) -> list[Any]:
        """Return the component names, or their indices if they are unnamed."""
        return self._store.spec.names or list(range(len(self._store.spec.components)))
