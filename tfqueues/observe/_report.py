"""The pipeline report: a table of statistics as text, as HTML, or live in a terminal."""

import html
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tfqueues._specs.statistics import ReportColumn, Statistics, get_column_value
from tfqueues._utils.arguments import as_seconds
from tfqueues._utils.imports import import_extra
from tfqueues.errors import InvalidArgumentError
from tfqueues.observe._bottleneck import compute_utilization, describe_bottleneck
from tfqueues.observe._readings import Reading, collect_readings

_HEADINGS = "Part", "Per second", "Holds", "Workers", "Busy", "Starved", "Blocked", "p99"


@dataclass(frozen=True)
class Report:
    """The result of `report`. It prints as a table, in a terminal or in a notebook."""

    readings: list[Reading]
    """The statistics of each component over the report's interval, oldest component first."""
    verdict: str
    """The bottleneck summary: a sentence that names the bottleneck and the setting to change."""
    # The statistics since each component's creation, by key. A later report subtracts them.
    _totals: dict[str, Any] = field(repr=False)

    def rows(self) -> list[list[str]]:
        """Format the rows of the table.

        Returns:
            For each component: its name, items per second, size, worker count, the percentages of
            time spent busy, waiting for input and waiting for capacity, and its 99th percentile
            latency. A cell that does not apply is an empty string.
        """
        return [[reading.title, *_format_cells(reading.statistics)] for reading in self.readings]

    def __str__(self) -> str:
        table = [list(_HEADINGS), *self.rows()]
        title_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = [
            "  ".join([title.ljust(title_width), *map(str.rjust, cells, widths)]).rstrip()
            for title, *cells in table
        ]
        return "\n".join([*lines, "", self.verdict])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        rows = [_format_html_row("th", _HEADINGS)]
        rows += (_format_html_row("td", cells) for cells in self.rows())
        # The classes prevent a notebook from rendering dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table>{"".join(rows)}</table>'
            f"<p>{html.escape(self.verdict)}</p></div>"
        )

    def __rich__(self) -> Any:
        text_class = import_extra("rich.text", "observe").Text
        table = import_extra("rich.table", "observe").Table(
            caption=text_class(self.verdict), caption_justify="left", box=None
        )
        for heading in _HEADINGS:
            table.add_column(heading, justify="left" if heading == _HEADINGS[0] else "right")
        for cells in self.rows():
            table.add_row(*map(text_class, cells))
        return table


def report(since: Report | None = None) -> Report:
    """Report on each live resource, feed, dataset stage, Session and Batcher of this process.

    Args:
        since: An earlier report, at which the new report's interval starts. With None, the
            interval is each component's lifetime.

    Returns:
        The statistics of each component, and a summary of the bottleneck.
    """
    readings, earlier_totals = collect_readings(), {} if since is None else since._totals
    interval_readings = [_subtract_totals(reading, earlier_totals) for reading in readings]
    totals = {reading.key: reading.statistics for reading in readings}
    return Report(interval_readings, describe_bottleneck(interval_readings), totals)


@contextmanager
def live(seconds: float = 1.0, console: Any = None) -> Iterator[None]:
    """Display a report that refreshes in the terminal, below the output of the `with` block.

    Args:
        seconds: The time between refreshes, which is also the interval of each report.
        console: The `rich.console.Console` to draw on. None selects rich's global console.

    Yields:
        None. The display stops when the block exits.

    Raises:
        InvalidArgumentError: `seconds` is not positive and finite.
        NotFoundError: `rich` is not installed.
    """
    if not 0 < as_seconds(seconds, "seconds") < math.inf:
        raise InvalidArgumentError(f"seconds must be positive and finite, got {seconds}.")
    live_class = import_extra("rich.live", "observe").Live
    get_report = _ReportCache(seconds).get_report
    with live_class(console=console, refresh_per_second=1 / seconds, get_renderable=get_report):
        yield


class _ReportCache:
    """Holds the report that `live` displays."""

    def __init__(self, refresh_seconds: float) -> None:
        self._refresh_seconds = refresh_seconds
        self._report = report()
        self._updated_at = time.monotonic()

    def get_report(self) -> Report:
        # rich also calls this at each print, and so short an interval would show only noise.
        if time.monotonic() - self._updated_at > self._refresh_seconds / 2:
            self._report, self._updated_at = report(self._report), time.monotonic()
        return self._report


def _subtract_totals(reading: Reading, earlier_totals: dict[str, Any]) -> Reading:
    earlier = earlier_totals.get(reading.key)
    # Loading a state into an iterator resets its statistics, including `seconds`.
    if earlier is None or earlier.seconds > reading.statistics.seconds:
        return reading
    return replace(reading, statistics=reading.statistics - earlier)


def _format_cells(statistics: Statistics) -> list[str]:
    def format_percentage(column: ReportColumn, worker_count: int = 1) -> str:
        if (seconds := get_column_value(statistics, column)) is None:
            return ""
        return f"{compute_utilization(seconds, statistics, worker_count):.0%}"

    item_count = get_column_value(statistics, "throughput")
    size = get_column_value(statistics, "size")
    worker_count = get_column_value(statistics, "workers")
    latency = get_column_value(statistics, "latency")
    return [
        "" if item_count is None else f"{item_count / max(statistics.seconds, 1e-9):,.0f}",
        "" if size is None else f"{size:,}",
        str(worker_count or ""),
        format_percentage("busy", worker_count or 1),
        format_percentage("input_wait"),
        format_percentage("output_wait"),
        _format_duration(latency.quantile(0.99)) if latency and latency.count else "",
    ]


def _format_duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def _format_html_row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
