"""Export of statistics to Prometheus and TensorBoard."""

import itertools
from collections.abc import Iterator
from typing import Any

from tfqueues._specs.statistics import FieldRole, Histogram, get_field_roles
from tfqueues._utils.imports import import_extra
from tfqueues.observe._readings import Reading, collect_readings

# A Prometheus series must have the same buckets at every scrape.
_SECONDS_BUCKET_BOUNDS = [2.0**exponent for exponent in range(-20, 7, 2)]  # 1 µs to 1 minute.
# For a histogram with several buckets per octave: 0.1 ms to 2 minutes, in steps of 19%.
_FINE_BUCKET_BOUNDS = [2.0 ** (quarter / 4) for quarter in range(-53, 29)]
_SIZE_BUCKET_BOUNDS = [2.0**exponent for exponent in range(13)]


def _iter_numeric_fields(reading: Reading) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each number and histogram in the statistics."""
    for name, value in vars(reading.statistics).items():
        if not isinstance(value, str | bool):
            yield name, value


class PrometheusCollector:
    """Exports the statistics of every live component as `tfqueues_*` metrics.

    Pass an instance to `prometheus_client.REGISTRY.register`. Each sample has the labels `part`
    (the component's name) and `id` (its unique key).

    Raises:
        NotFoundError: `prometheus_client` is not installed.
    """

    def __init__(self) -> None:
        self._client = import_extra("prometheus_client.core", "observe")

    def collect(self) -> list[Any]:
        """Take a snapshot of all statistics. The registry calls this method at each scrape.

        Returns:
            One metric family for each statistics field.
        """
        families: dict[str, Any] = {}
        for reading in collect_readings():
            roles = get_field_roles(reading.statistics)
            for field_name, value in _iter_numeric_fields(reading):
                role = roles[field_name]
                family_class, metric_name = self._choose_metric_family(field_name, value, role)
                if metric_name not in families:
                    help_text = f"{field_name} in tfqueues' statistics"
                    family = family_class(metric_name, help_text, labels=["part", "id"])
                    families[metric_name] = family
                is_histogram = isinstance(value, Histogram)
                sample = (
                    (_accumulate_buckets(value, role), value.total) if is_histogram else [value]
                )
                families[metric_name].add_metric([reading.title, reading.key], *sample)
        return list(families.values())

    def _choose_metric_family(
        self, field_name: str, value: Any, role: FieldRole
    ) -> tuple[Any, str]:
        """Return the metric family class and the metric name for a statistics field."""
        client, name = self._client, f"tfqueues_{field_name}"
        if isinstance(value, Histogram):
            suffix = "" if role.unit == "elements" else "_seconds"
            return client.HistogramMetricFamily, name + suffix
        return client.CounterMetricFamily if role.is_cumulative else client.GaugeMetricFamily, name


def _accumulate_buckets(histogram: Histogram, role: FieldRole) -> list[tuple[str, int]]:
    """Return each upper bound with the number of values that do not exceed it."""
    bounds = _SIZE_BUCKET_BOUNDS if role.unit == "elements" else _SECONDS_BUCKET_BOUNDS
    bounds = _FINE_BUCKET_BOUNDS if histogram.buckets_per_octave > 1 else bounds
    buckets = histogram.buckets.items()
    finite_buckets = [
        (repr(bound), sum(count for upper_bound, count in buckets if upper_bound <= bound))
        for bound in bounds
    ]
    return [*finite_buckets, ("+Inf", histogram.count)]


def write_summaries(writer: Any, step: int) -> None:
    """Write the scalars and non-empty histograms of every live component to TensorBoard.

    Args:
        writer: A `SummaryWriter` of PyTorch or tensorboardX.
        step: The global step to record with each value.
    """
    used_prefixes: set[str] = set()
    for reading in collect_readings():
        # Tags use the title, so that a new epoch's queue continues the previous queue's curves.
        numbered_titles = (f"{reading.title} ({number})" for number in itertools.count(2))
        titles = itertools.chain([reading.title], numbered_titles)
        prefix = next(title for title in titles if title not in used_prefixes)
        used_prefixes.add(prefix)
        for field_name, value in _iter_numeric_fields(reading):
            tag = f"{prefix}/{field_name}"
            if not isinstance(value, Histogram):
                writer.add_scalar(tag, value, step)
            elif value.count:
                _write_histogram(writer, tag, value, step)


def _write_histogram(writer: Any, tag: str, histogram: Histogram, step: int) -> None:
    buckets = sorted(histogram.buckets.items())
    bounds, counts = zip(*buckets, strict=True)
    # The midpoint of a bucket, 0.75 times its upper bound, approximates its values.
    sum_of_squares = sum(count * (0.75 * bound) ** 2 for bound, count in buckets)
    extremes = histogram.smallest, histogram.largest
    writer.add_histogram_raw(
        tag, *extremes, histogram.count, histogram.total, sum_of_squares, bounds, counts, step
    )
