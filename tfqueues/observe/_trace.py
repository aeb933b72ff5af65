"""Recording of work and waits in the JSON trace format of Perfetto, and plotting of a trace."""

import json
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tfqueues._kernels.waiting.metrics import TraceBuffer
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.statistics import thread_names
from tfqueues._utils.arguments import as_count
from tfqueues._utils.imports import import_extra
from tfqueues.errors import DataLossError, FailedPreconditionError

# The activity, component name, start time, end time, process ID and thread ID.
Span = tuple[str, str, float, float, int, int]

_COLORS_BY_ACTIVITY = {
    "source": "#56b4e9",
    "read": "#cc79a7",
    "fn": "#0072b2",
    "step": "#009e73",
    "wait for data": "#d55e00",
    "wait for room": "#bbbbbb",
}
_MAX_DRAWN_TRACKS = 64


@contextmanager
def trace(path: str | os.PathLike[str], max_spans: int = 1_000_000) -> Iterator[None]:
    """Record the work and waits of this process's threads and worker processes in a `with` block.

    Args:
        path: The JSON file to write when the block exits, even after an exception. Perfetto and
            `draw_trace` read this format.
        max_spans: The maximum number of spans to record. Later spans are only counted.

    Yields:
        None. Recording stops when the block exits.

    Raises:
        FailedPreconditionError: Another trace is being recorded.
        InvalidArgumentError: `max_spans` is less than 1.
        OSError: `path` cannot be written.
    """
    buffer, origin_time = TraceBuffer(as_count(max_spans, "max_spans", 1)), get_time()
    if not buffer.start():
        raise FailedPreconditionError("Another trace is being recorded in this process.")
    try:
        with open(path, "w", encoding="utf-8") as file:
            try:
                yield
            finally:
                buffer.stop()
                spans = buffer.read()
                metadata = {"spans_left_out": buffer.span_count - len(spans)}
                events = list(_iter_trace_events(spans, origin_time))
                file.write(json.dumps({"traceEvents": events, "otherData": metadata}))
    finally:
        buffer.stop()


class _Track(NamedTuple):
    """One row of the timeline. Its spans must be properly nested."""

    track_id: int
    open_span_ends: list[int]
    """The stack of end times of the enclosing spans, in nanoseconds."""

    def can_nest_span(self, start_ns: int, end_ns: int) -> bool:
        """Close the spans that end by `start_ns`, and return whether the new span then nests."""
        while self.open_span_ends and self.open_span_ends[-1] <= start_ns:
            self.open_span_ends.pop()
        return not self.open_span_ends or end_ns <= self.open_span_ends[-1]


def _iter_trace_events(spans: list[Span], origin_time: float) -> Iterator[dict[str, Any]]:
    names = thread_names | {thread.ident: thread.name for thread in threading.enumerate()}
    main_process_id = os.getpid()
    # The spans of one thread's tasks may overlap without nesting, so a thread has several tracks.
    tracks_by_thread: defaultdict[tuple[int, int], list[_Track]] = defaultdict(list)
    track_count = 0
    for span in sorted(spans, key=lambda span: (span[2], -span[3])):
        activity, component_name, start_time, end_time, process_id, thread_id = span
        process_id = process_id or main_process_id
        is_main = process_id == main_process_id
        start_ns, end_ns = (
            round(max(time - origin_time, 0) * 1e9) for time in (start_time, end_time)
        )
        tracks = tracks_by_thread[process_id, thread_id if is_main else 0]
        track = next((track for track in tracks if track.can_nest_span(start_ns, end_ns)), None)
        if track is None:
            track_count += 1
            tracks.append(track := _Track(track_count, []))
            thread_name = names.get(thread_id, f"thread {thread_id}")
            track_name = thread_name if is_main else f"process {process_id}"
            process_name = "main" if is_main else "worker"
            yield _make_name_event("thread_name", process_id, track_count, track_name)
            yield _make_name_event("process_name", process_id, track_count, process_name)
        track.open_span_ends.append(end_ns)
        yield {
            "ph": "X",
            "name": f"{activity}: {component_name}",
            "cat": activity,
            "pid": process_id,
            "tid": track.track_id,
            "ts": start_ns / 1e3,
            "dur": (end_ns - start_ns) / 1e3,
        }


def _make_name_event(event_name: str, process_id: int, track_id: int, name: str) -> dict[str, Any]:
    args = {"name": name}
    return {"ph": "M", "name": event_name, "pid": process_id, "tid": track_id, "args": args}


def draw_trace(
    trace: str | os.PathLike[str],
    picture: str | os.PathLike[str],
    start: float = 0.0,
    end: float | None = None,
) -> None:
    """Plot a trace as a timeline, with a row for each of the first 64 tracks in order of name.

    Args:
        trace: The path of a file that `observe.trace` wrote.
        picture: The output path of the PNG file.
        start: The left limit of the plot, in seconds from the start of the trace.
        end: The right limit in seconds. None selects the end of the last span.

    Raises:
        DataLossError: The file at `trace` is truncated, or is not a trace.
        NotFoundError: `matplotlib` is not installed.
        OSError: `trace` cannot be read, or `picture` cannot be written.
    """
    try:
        names, intervals = _parse_tracks(json.loads(Path(trace).read_bytes())["traceEvents"])
    except (LookupError, TypeError, ValueError) as error:
        raise DataLossError(f"{trace} is not a complete tfqueues trace: {error!r}.") from error
    track_ids = sorted(names, key=lambda track_id: (names[track_id], track_id))[:_MAX_DRAWN_TRACKS]
    figure = import_extra("matplotlib.figure", "observe").Figure(
        (10, 1.3 + 0.3 * len(track_ids)), layout="constrained"
    )
    axes, legend = figure.subplots(), {}
    for activity, color in _COLORS_BY_ACTIVITY.items():
        for row, track_id in enumerate(track_ids):
            if bars := intervals[track_id, activity]:
                legend[activity] = axes.broken_barh(
                    bars, (row - 0.4, 0.8), facecolors=color, linewidth=0
                )
    labels = [names[track_id] for track_id in track_ids]
    axes.set_yticks(range(len(track_ids)), labels, parse_math=False)
    axes.set(xlabel="seconds", xlim=(start, end), ylim=(max(len(track_ids), 1) - 0.5, -0.5))
    if legend:
        figure.legend(legend.values(), legend, loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(picture, format="png", dpi=110)


def _parse_tracks(events: list[Any]) -> tuple[dict[int, str], dict[Any, list[tuple[float, float]]]]:
    """Return the track names, and the (start, duration) seconds by track ID and activity."""
    names, intervals = {}, defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            intervals[event["tid"], event["cat"]].append((event["ts"] / 1e6, event["dur"] / 1e6))
        elif event["name"] == "thread_name":
            names[event["tid"]] = event["args"]["name"]
    return names, intervals
