"""The base classes of statistics snapshots, and the registry of objects that provide them."""

import itertools
import math
import os
import time
from collections import Counter
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self
from weakref import WeakValueDictionary

ReportColumn = Literal[
    "throughput", "size", "workers", "busy", "input_wait", "output_wait", "latency"
]
HistogramUnit = Literal["seconds", "elements"]


@dataclass
class Histogram:
    """A distribution of values, in buckets whose upper bounds grow geometrically.

    Histograms can be added, and an earlier snapshot can be subtracted from a later one. The values
    are seconds, except in `batch_sizes`, where they are element counts.
    """

    count: int = 0
    """The number of values."""
    total: float = 0.0
    """The sum of the values."""
    smallest: float = 0.0
    """The minimum value, or 0 if `count` is 0."""
    largest: float = 0.0
    """The maximum value, or 0 if `count` is 0."""
    buckets: dict[float, int] = field(default_factory=dict, repr=False)
    """Maps each upper bound to the number of values between it and the preceding bound."""
    buckets_per_octave: int = field(default=1, repr=False)
    """The number of buckets for each doubling. With 1, the bounds are the powers of two."""

    def _get_lower_bound(self, upper_bound: float) -> float:
        return upper_bound / math.exp2(1 / self.buckets_per_octave)

    @property
    def mean(self) -> float:
        """The arithmetic mean of the values, or 0 if `count` is 0."""
        return self.total / self.count if self.count else 0.0

    def quantile(self, share: float) -> float:
        """Estimate a quantile, by linear interpolation within its bucket.

        Args:
            share: The quantile, in [0, 1]. For example, 0.99 selects the 99th percentile.

        Returns:
            The value that this fraction of the values does not exceed, or 0 if `count` is 0.
        """
        rank = share * self.count
        for bound, count in sorted(self.buckets.items()):
            if rank <= count:
                low, high = (
                    max(self._get_lower_bound(bound), self.smallest),
                    min(bound, self.largest),
                )
                return low + (high - low) * rank / count
            rank -= count
        return self.largest

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(
            self.count + other.count,
            self.total + other.total,
            min(histogram.smallest if histogram.count else math.inf for histogram in (self, other))
            if self.count or other.count
            else 0.0,
            max(self.largest, other.largest),
            dict(Counter(self.buckets) + Counter(other.buckets)),
            max(self.buckets_per_octave, other.buckets_per_octave),
        )

    def __sub__(self, earlier: "Histogram") -> "Histogram":
        """Remove the values of `earlier`. The extremes are then accurate to within one bucket."""
        buckets = dict(Counter(self.buckets) - Counter(earlier.buckets))
        return Histogram(
            self.count - earlier.count,
            self.total - earlier.total,
            max(self.smallest, self._get_lower_bound(min(buckets))) if buckets else 0.0,
            min(self.largest, max(buckets, default=0.0)),
            buckets,
            self.buckets_per_octave,
        )


@dataclass(frozen=True)
class FieldRole:
    """How subtraction and `tfqueues.observe` treat one field of a statistics class.

    Attributes:
        is_cumulative: Whether the value only grows. Subtracting snapshots subtracts such a field,
            and Prometheus exports it as a counter or histogram. Any other field is a gauge.
        column: The column of `observe.report` that shows the value, if any.
        unit: The unit of the values, if the field is a `Histogram`.
    """

    is_cumulative: bool = False
    column: ReportColumn | None = None
    unit: HistogramUnit = "seconds"


def mark_cumulative(
    column: ReportColumn | None = None, *, unit: HistogramUnit = "seconds"
) -> dict[str, FieldRole]:
    """Return the field metadata of a counter, a total of seconds or a `Histogram`."""
    return {"role": FieldRole(is_cumulative=True, column=column, unit=unit)}


def mark_gauge(column: ReportColumn) -> dict[str, FieldRole]:
    """Return the field metadata of a gauge that the report shows. Other gauges need none."""
    return {"role": FieldRole(column=column)}


def get_field_roles(statistics: "Statistics") -> dict[str, FieldRole]:
    """Return the role of every field of `statistics`, by field name."""
    return {item.name: item.metadata.get("role", FieldRole()) for item in fields(statistics)}


def get_column_value(statistics: "Statistics", column: ReportColumn) -> Any:
    """Return the value of the field that is marked for the report's `column`, or None."""
    names = (name for name, role in get_field_roles(statistics).items() if role.column == column)
    return next((getattr(statistics, name) for name in names), None)


@dataclass(frozen=True)
class Statistics:
    """A snapshot of counters and gauges.

    Subtract an earlier snapshot to get the statistics of the interval between the two. Add the
    snapshots of shards to get their sum. Equality ignores durations and histograms.
    """

    seconds: float = field(compare=False, kw_only=True, metadata=mark_cumulative())
    """The length in seconds of the interval that the cumulative fields cover."""

    def __sub__(self, earlier: Self) -> Self:
        names = [name for name, role in get_field_roles(self).items() if role.is_cumulative]
        differences = {name: getattr(self, name) - getattr(earlier, name) for name in names}
        return replace(self, **differences)

    def __add__(self, other: Self) -> Self:
        names = [item.name for item in fields(self)]
        return replace(self, **{name: getattr(self, name) + getattr(other, name) for name in names})


@dataclass(frozen=True)
class ResourceStatistics(Statistics):
    """The statistics that every resource with blocking producers and consumers has."""

    producers_blocked_seconds: float = field(
        compare=False, kw_only=True, metadata=mark_cumulative("output_wait")
    )
    """The seconds during which at least one producer was waiting."""
    consumers_blocked_seconds: float = field(
        compare=False, kw_only=True, metadata=mark_cumulative("input_wait")
    )
    """The seconds during which at least one consumer was waiting."""
    producer_waits: Histogram = field(compare=False, kw_only=True, metadata=mark_cumulative())
    """The duration in seconds of each completed wait of a producer."""
    consumer_waits: Histogram = field(compare=False, kw_only=True, metadata=mark_cumulative())
    """The duration in seconds of each completed wait of a consumer."""


def get_wait_statistics(store: Any) -> dict[str, Any]:
    """Return the fields of `ResourceStatistics` for `store`, as keyword arguments."""
    producers, consumers = store.producer_waits, store.consumer_waits
    return {
        "producers_blocked_seconds": producers.get_covered_seconds(),
        "consumers_blocked_seconds": consumers.get_covered_seconds(),
        "producer_waits": producers.get_histogram(),
        "consumer_waits": consumers.get_histogram(),
        "seconds": time.monotonic() - store.created_at,
    }


_observables: WeakValueDictionary[int, Any] = WeakValueDictionary()
_serial_numbers = itertools.count()
# Thread names by identifier, so that a trace can name threads that have exited. The operating
# system reuses identifiers, which bounds the size.
thread_names: dict[int, str] = {}
os.register_at_fork(after_in_child=_observables.clear)


def register_observable(observable: object) -> None:
    """Make `observable` visible to `tfqueues.observe`, through a weak reference."""
    _observables[next(_serial_numbers)] = observable


def list_observables() -> list[tuple[int, Any]]:
    """Return `(serial_number, observable)` for every live registered object, oldest first."""
    entries = [(reference.key, reference()) for reference in _observables.valuerefs()]
    return [(number, observable) for number, observable in entries if observable is not None]
