"""Identification of the bottleneck, which is the component with the highest utilization."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from tfqueues._specs.statistics import ResourceStatistics, Statistics
from tfqueues._utils.cpu_quota import get_core_count
from tfqueues.async_ import BatcherStatistics
from tfqueues.data import StageStatistics
from tfqueues.observe._readings import Reading
from tfqueues.runners import FeedStatistics
from tfqueues.runners._autotune import has_gil, is_gil_held
from tfqueues.sessions import SessionStatistics

# The utilization of uninstrumented code is inferred from the waits that it causes. It is scaled
# by this factor, so that a measured component with a similar utilization is preferred.
_INFERRED_WEIGHT = 0.75
_MIN_UTILIZATION = 0.2
_GIL_PROBE_COUNT = 3
_GIL_PROBE_SECONDS = 0.0002


class BottleneckCandidate(NamedTuple):
    utilization: float
    description: str
    advice: str | FeedStatistics | StageStatistics
    """The text, or the statistics of workers, for which `_recommend_workers` must probe the GIL."""


def compute_utilization(seconds: float, statistics: Statistics, worker_count: int = 1) -> float:
    """Return `seconds` as a fraction of the time that the workers had, at most 1."""
    return float(min(seconds / max(statistics.seconds * max(worker_count, 1), 1e-9), 1.0))


def describe_bottleneck(readings: list[Reading]) -> str:
    """Return a sentence that names the bottleneck and the setting to change."""
    active_readings = [reading for reading in readings if not reading.has_ended]
    if any(isinstance(reading.statistics, FeedStatistics) for reading in active_readings):
        readings = active_readings
    candidates = (candidate for reading in readings for candidate in _iter_candidates(reading))
    bottleneck = max(candidates, key=lambda candidate: candidate.utilization, default=None)
    if bottleneck is None or bottleneck.utilization < _MIN_UTILIZATION:
        return "There is no bottleneck: no component is busy or waiting for long."
    _, description, advice = bottleneck
    advice = advice if isinstance(advice, str) else _recommend_workers(advice)
    return f"The bottleneck is {description}: {advice}."


def _make_measured_candidate(
    name: str, utilization: float, advice: str | FeedStatistics | StageStatistics
) -> BottleneckCandidate:
    return BottleneckCandidate(utilization, f"{name}, busy {utilization:.0%} of the time", advice)


def _iter_candidates(reading: Reading) -> Iterator[BottleneckCandidate]:
    statistics, title = reading.statistics, reading.title
    if isinstance(statistics, FeedStatistics) and reading.is_last:
        yield from _iter_loader_candidates(reading, statistics)
    elif isinstance(statistics, FeedStatistics):
        feed_name = title[0].lower() + title[1:]
        utilization = compute_utilization(statistics.fn_seconds, statistics, statistics.workers)
        yield _make_measured_candidate(f"fn in {feed_name}", utilization, statistics)
        yield _make_measured_candidate(
            f"the source of {feed_name}",
            0 if reading.relays else compute_utilization(statistics.source_seconds, statistics),
            "one worker reads the source at a time, so move its work into fn and raise workers",
        )
    elif isinstance(statistics, StageStatistics):
        yield from _iter_stage_candidates(reading, statistics)
    elif isinstance(statistics, SessionStatistics):
        yield _make_measured_candidate(
            f"the step of {title}",
            compute_utilization(statistics.step_seconds, statistics),
            "the input is fast enough, so only a faster step or device will help",
        )
    elif isinstance(statistics, BatcherStatistics):
        yield from _iter_batcher_candidates(title, statistics)
    elif isinstance(statistics, ResourceStatistics):
        blocked_fraction = compute_utilization(statistics.producers_blocked_seconds, statistics)
        yield BottleneckCandidate(
            _INFERRED_WEIGHT * blocked_fraction,
            f"the consumer of {title}, whose producers wait {blocked_fraction:.0%} of the time",
            "the input is fast enough; make the consumer faster, or add another consumer",
        )
        blocked_fraction = compute_utilization(statistics.consumers_blocked_seconds, statistics)
        yield BottleneckCandidate(
            _INFERRED_WEIGHT**2 * blocked_fraction,
            f"the producer of {title}, whose consumers wait {blocked_fraction:.0%} of the time",
            "make the producer faster, or run it in a feed with several workers",
        )


def _iter_batcher_candidates(
    title: str, batcher: BatcherStatistics
) -> Iterator[BottleneckCandidate]:
    finished_count = batcher.failed + batcher.completed
    if batcher.failed > batcher.completed:
        # Failures take precedence, since no setting helps until they are fixed.
        yield BottleneckCandidate(
            2.0,
            f"{title}, where {batcher.failed} of {finished_count} requests fail",
            "fix the exception that its callers receive",
        )
    if batcher.batch_fill > 0.9:
        advice = "raise max_batch_size or concurrency"
    elif 2 * batcher.limited_batches > batcher.batches:
        advice = "raise max_tokens, latency_target or concurrency, unless fn saturates its device"
    else:
        advice = "its batches are not full, so only a faster fn or more concurrent calls will help"
    utilization = compute_utilization(batcher.fn_seconds, batcher, batcher.workers)
    yield _make_measured_candidate(f"fn in {title}", utilization, advice)
    idle_fraction = compute_utilization(batcher.fill_wait_seconds, batcher, batcher.workers)
    yield BottleneckCandidate(
        idle_fraction,
        f"max_wait in {title}, which holds back partial batches {idle_fraction:.0%} of the time",
        "lower max_wait",
    )
    stages = {"preprocess": batcher.preprocess_seconds, "postprocess": batcher.postprocess_seconds}
    for stage_name, seconds in stages.items():
        yield _make_measured_candidate(
            f"{stage_name} in {title}",
            compute_utilization(seconds, batcher, batcher.processing_workers),
            f"raise processing_workers from {batcher.processing_workers}",
        )


def _iter_loader_candidates(
    reading: Reading, loader: FeedStatistics
) -> Iterator[BottleneckCandidate]:
    utilization = compute_utilization(loader.fn_seconds, loader, loader.workers)
    advice = loader if loader.workers else "load in worker processes"
    yield _make_measured_candidate(f"loading in {reading.title}", utilization, advice)
    source_utilization = compute_utilization(loader.source_seconds, loader)
    yield _make_measured_candidate(
        f"the source of {reading.title}",
        0 if reading.relays else source_utilization,
        "the source is read serially, so move its work into fn and raise workers",
    )
    if loader.items:
        yield BottleneckCandidate(
            _INFERRED_WEIGHT**2 * (1 - max(utilization, source_utilization)),
            f"the code that reads {reading.title}, which is {1 - utilization:.0%} idle",
            "the input is fast enough",
        )


def _iter_stage_candidates(
    reading: Reading, stage: StageStatistics
) -> Iterator[BottleneckCandidate]:
    advice: str | StageStatistics
    if stage.kind == "map":
        advice = stage if stage.workers else 'pass workers="auto"'
    elif stage.kind in ("interleave", "flat_map"):
        advice = "use interleave with more workers, or make the inner datasets faster"
    else:
        advice = "add prefetch after the stage, or move its work into a map with workers"
    utilization = compute_utilization(stage.own_seconds, stage, stage.workers)
    yield _make_measured_candidate(
        f"the stage {stage.name!r}", 0 if reading.relays else utilization, advice
    )
    if reading.is_last and stage.elements:
        consumer_fraction = 1 - compute_utilization(stage.read_seconds, stage)
        yield BottleneckCandidate(
            _INFERRED_WEIGHT**2 * consumer_fraction,
            f"the code that reads {stage.name!r}, which takes {consumer_fraction:.0%} of the time",
            "the dataset is fast enough",
        )


def _recommend_workers(statistics: FeedStatistics | StageStatistics) -> str:
    core_count = get_core_count()
    raise_workers = f"raise workers from {statistics.workers}"
    if statistics.in_processes:
        if statistics.workers < core_count:
            return raise_workers
        return f"{raise_workers} if fn waits for I/O; otherwise fn needs more cores"
    busy_cores = statistics.cpu_seconds / max(statistics.seconds, 1e-9)
    # Several threads that are always in `fn` and together use one core are serialized.
    is_serialized = 0.8 < busy_cores < min(1.2, 0.7 * statistics.workers, 0.7 * core_count)
    if (is_serialized and has_gil()) or (busy_cores > 0.15 and _is_gil_contended()):
        return "these threads are bound by the GIL; use processes=True"
    if busy_cores > 0.85 * core_count:
        return "the workers use every core, so only a faster fn or more cores will help"
    if busy_cores < 0.5:
        return raise_workers
    return f"{raise_workers}, with processes=True if fn is Python code"


def _is_gil_contended() -> bool:
    """Time a few short sleeps, which last longer if another thread holds the GIL."""
    sleep_durations = []
    for _ in range(_GIL_PROBE_COUNT):
        start_time = time.perf_counter()
        time.sleep(_GIL_PROBE_SECONDS)
        sleep_durations.append(time.perf_counter() - start_time)
    return is_gil_held(sleep_durations)
