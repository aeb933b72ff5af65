"""Measures the time that the workers of a feed spend in the source and in `fn`."""

from time import thread_time

import cython
from cython.cimports.tfqueues._kernels.waiting.metrics import Meter, PyThread_get_thread_ident
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time

# Clock reads would measurably slow down items faster than this. One in `SAMPLING_PERIOD` is timed.
FAST_ITEM_SECONDS = cython.declare(cython.double, 2e-6)
SAMPLING_PERIOD = cython.declare(cython.int, 17)
# Reading the CPU clock costs a system call.
CPU_POLL_INTERVAL_SECONDS = cython.declare(cython.double, 0.002)


@cython.final
@cython.cclass
class FeedMetrics:
    """The timings of the workers of a feed, or of consecutive feeds."""

    def __init__(self, display_name: str) -> None:
        self.reads = Meter("source", display_name)
        self.calls = Meter("fn", display_name)
        self.cpu = Meter()


@cython.final
@cython.cclass
class WorkerTimer:
    """Records the timings of one worker in `feed_metrics`."""

    def __init__(self, feed_metrics: FeedMetrics) -> None:
        self.feed_metrics = feed_metrics
        self.cpu_seconds = -1

    @cython.cfunc
    @cython.exceptval(check=False)
    def start_item(self) -> cython.void:
        if self.remaining_skip_count:
            self.remaining_skip_count -= 1
            return
        now: cython.double = get_time()
        if self.item_count == 0:
            self.first_item_at = now
        elif (
            self.item_count > 1000
            and now - self.first_item_at < self.item_count * FAST_ITEM_SECONDS
        ):
            self.remaining_skip_count = SAMPLING_PERIOD - 1
        self.sample_weight = self.skipped_count + 1
        self.begin_span(self.feed_metrics.reads, now)

    @cython.cfunc
    @cython.exceptval(check=False)
    def start_call(self) -> cython.void:
        if self.meter is None:
            self.skipped_count += 1
            return
        self.skipped_count = 0
        now: cython.double = self.end_span(self.sample_weight)
        if self.feed_metrics.calls_fn_locally:
            self.begin_span(self.feed_metrics.calls, now)

    @cython.cfunc
    @cython.exceptval(-1)
    def finish_item(self, succeeded: cython.bint) -> cython.int:
        self.item_count += succeeded
        if self.meter is not None:
            now: cython.double = self.end_span(self.sample_weight if succeeded else 0)
            if now > self.cpu_read_at + CPU_POLL_INTERVAL_SECONDS:
                self.cpu_read_at = now
                self.record_cpu_time()
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def bind_thread(self) -> cython.int:
        """Attribute the calling thread's CPU time to this worker from now on."""
        if self.feed_metrics.calls_fn_locally:
            self.cpu_seconds = thread_time()
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def flush(self) -> cython.int:
        """Record the untimed items and the remaining CPU time, when the worker exits."""
        self.finish_item(False)
        meter: Meter
        for meter in (self.feed_metrics.reads, self.feed_metrics.calls):
            if self.skipped_count and meter.count:
                meter.record(meter.total / meter.count, self.skipped_count)
        return self.record_cpu_time()

    @cython.cfunc
    @cython.exceptval(check=False)
    def begin_span(self, meter: Meter, now: cython.double) -> cython.void:
        with cython.critical_section(meter):
            meter.open_span(now)
        self.span_started_at, self.thread_id, self.meter = now, PyThread_get_thread_ident(), meter

    @cython.cfunc
    @cython.exceptval(check=False)
    def end_span(self, weight: cython.int) -> cython.double:
        meter: Meter = self.meter
        self.meter = None
        with cython.critical_section(meter):
            now: cython.double = get_time()
            meter.close_span(self.span_started_at, now, 0, self.thread_id)
            if weight:
                meter.add(now - self.span_started_at, weight)
            else:
                meter.total += now - self.span_started_at
        return now

    @cython.cfunc
    @cython.exceptval(-1)
    def record_cpu_time(self) -> cython.int:
        if self.cpu_seconds >= 0:
            previous_seconds: cython.double = self.cpu_seconds
            self.cpu_seconds = thread_time()
            self.feed_metrics.cpu.record(self.cpu_seconds - previous_seconds)
        return 0
