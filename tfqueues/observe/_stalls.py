"""Listing of blocked calls and of workers that are slow on one item."""

import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tfqueues._kernels.waiting.resource import list_waiters
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.statistics import list_observables
from tfqueues._utils.arguments import as_seconds
from tfqueues.runners._executor import FeedExecutor

# Frames of these packages are skipped in the search for the user's source location.
_LIBRARY_PACKAGES = {"tfqueues", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Stall:
    """A blocked call, or a worker that is still processing one item."""

    seconds: float
    """The duration so far, in seconds."""
    who: str
    """The thread, task or process that is stalled."""
    subject: str
    """The name of the resource or feed."""
    doing: str
    """The activity: the unmet wait condition, or the part of the feed that is running."""
    where: str | None
    """The path and line number of the thread's user code, joined by a colon, or None."""

    def __str__(self) -> str:
        location = f", at {self.where}" if self.where else ""
        return f"{self.seconds:.1f} s: {self.who} {self.doing}, in {self.subject}{location}"


def stalls(longer_than: float = 1.0) -> list[Stall]:
    """List the calls that are blocked on a resource, and the workers that are slow on one item.

    Args:
        longer_than: The minimum duration to list, in seconds.

    Returns:
        The stalls, longest first.

    Raises:
        InvalidArgumentError: `longer_than` is negative or NaN.
    """
    min_seconds = as_seconds(longer_than, "longer_than")
    seen_store_ids = set()
    all_stalls: list[Stall] = []
    for _, observable in list_observables():
        store = getattr(observable, "_store", None)
        if isinstance(observable, FeedExecutor):
            all_stalls += _iter_busy_workers(observable)
        elif hasattr(observable, "meters"):  # The timings of a Loader or a DataLoader.
            all_stalls += _iter_open_spans(observable)
        elif store is not None and id(store) not in seen_store_ids:
            seen_store_ids.add(id(store))
            all_stalls += _iter_blocked_calls(store)
    long_stalls = (stall for stall in all_stalls if stall.seconds >= min_seconds)
    return sorted(long_stalls, key=lambda stall: -stall.seconds)


def stall_report(longer_than: float = 1.0) -> str:
    """Format the result of `stalls` as text.

    Args:
        longer_than: The minimum duration to list, in seconds.

    Returns:
        One line for each stall, longest first, or a sentence that says that there is none.

    Raises:
        InvalidArgumentError: `longer_than` is negative or NaN.
    """
    lines = map(str, stalls(longer_than))
    return "\n".join(lines) or f"Nothing has been waiting for {longer_than:g} s."


def _iter_blocked_calls(store: Any) -> Iterator[Stall]:
    for start_time, condition, process_id, thread_id, loop in list_waiters(store):
        waiter, location = _describe_thread(thread_id)
        if loop is not None:
            waiter = f"process {process_id}" if process_id else f"a task on {waiter}"
            location = None
        seconds = get_time() - start_time
        yield Stall(seconds, waiter, store.display_name, f"waits {condition}", location)


def _iter_busy_workers(executor: FeedExecutor) -> Iterator[Stall]:
    for worker in executor.sequencer.workers:
        timer = worker.timer
        if (meter := timer.meter) is not None:
            thread_name, location = _describe_thread(timer.thread_id)
            activity = "is in fn" if meter.activity == "fn" else "is reading the source"
            seconds = get_time() - timer.span_started_at
            yield Stall(seconds, thread_name, executor.display_name, activity, location)


def _iter_open_spans(loader: Any) -> Iterator[Stall]:
    activities = {"fn": "is loading a batch", "source": "is reading the source"}
    for meter in loader.meters:
        if meter.open_span_count:
            thread_name, location = _describe_thread(meter.thread_id)
            activity = activities.get(meter.activity, "waits for a batch")
            seconds = get_time() - meter.busy_since
            yield Stall(seconds, thread_name, loader.display_name, activity, location)


def _describe_thread(thread_id: int) -> tuple[str, str | None]:
    """Return the thread's name, and the location of its innermost frame in user code."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frame = sys._current_frames().get(thread_id)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARY_PACKAGES:
        frame = frame.f_back
    location = frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return f"thread {names.get(thread_id, thread_id)!r}", location
