"""Histograms and trace spans that are cheap enough to stay enabled.

The C methods may be called under any lock.
"""

from __future__ import annotations

import cython
from cython.cimports.cpython.mem import PyMem_Calloc, PyMem_Free
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_XDECREF, Py_XINCREF
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.waiting.metrics import (
    BUCKET_COUNT,
    PyThread_get_thread_ident,
    fetch_add,
)
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time

from tfqueues._specs.statistics import Histogram

# The upper bound of bucket 0 is 2**MIN_EXPONENT, which is about one nanosecond.
MIN_EXPONENT = cython.declare(cython.int, -30)

Span = cython.struct(
    activity=cython.pointer[PyObject],
    subject=cython.pointer[PyObject],
    start=cython.double,
    end=cython.double,
    process=cython.long,
    thread_id=cython.ulong,
)


@cython.final
@cython.cclass
class TraceBuffer:
    """A fixed-size buffer for the spans of all meters. Spans beyond `capacity` are only counted."""

    spans: cython.pointer[Span]
    capacity: cython.Py_ssize_t
    span_count = cython.declare(cython.Py_ssize_t, visibility="readonly")

    def __init__(self, capacity: cython.Py_ssize_t) -> None:
        self.spans = cython.cast(cython.pointer[Span], PyMem_Calloc(capacity, cython.sizeof(Span)))
        if self.spans == cython.NULL:
            raise MemoryError
        self.capacity = capacity

    def __dealloc__(self) -> None:
        for index in range(min(self.span_count, self.capacity)):
            Py_XDECREF(self.spans[index].activity)
            Py_XDECREF(self.spans[index].subject)
        PyMem_Free(self.spans)

    def start(self) -> bool:
        """Make this the active trace. Return False if another trace is active."""
        global _active_trace
        with cython.critical_section(_trace_lock):
            if _active_trace is None:
                _active_trace = self
        return _active_trace is self

    def stop(self) -> None:
        global _active_trace
        if _active_trace is self:
            _active_trace = None

    def read(self) -> list:
        """Return the spans as (activity, subject, start, end, process ID, thread ID).

        The process ID is 0 for the current process.
        """
        spans: list = []
        for index in range(min(self.span_count, self.capacity)):
            span: Span = self.spans[index]
            if span.activity != cython.NULL:
                activity = cython.cast(object, span.activity)
                subject = cython.cast(object, span.subject)
                spans.append(
                    (activity, subject, span.start, span.end, span.process, span.thread_id)
                )
        return spans


_active_trace = cython.declare(TraceBuffer, None)
_trace_lock = cython.declare(object, object())


@cython.cfunc
@cython.exceptval(check=False)
def _trace_span(
    meter: Meter,
    start: cython.double,
    end: cython.double,
    process_id: cython.long,
    thread_id: cython.ulong,
) -> cython.void:
    trace: TraceBuffer = _active_trace
    if trace is None or not meter.is_traced:
        return
    index: cython.Py_ssize_t = fetch_add(cython.address(trace.span_count), 1, 0)
    if index < trace.capacity:
        span: cython.pointer[Span] = trace.spans + index
        span.start, span.end, span.process, span.thread_id = start, end, process_id, thread_id
        span.subject = cython.cast(cython.pointer[PyObject], meter.subject)
        Py_XINCREF(span.subject)
        span.activity = cython.cast(cython.pointer[PyObject], meter.activity)
        Py_XINCREF(span.activity)


@cython.final
@cython.no_gc
@cython.cclass
class Meter:
    """A histogram of values, usually the durations of spans in seconds.

    The caller of a `cfunc` method holds a lock that guards the meter.
    """

    def __init__(self, activity: object = "", subject: object = "") -> None:
        self.activity, self.subject = str(activity), str(subject)
        self.is_traced = True

    @cython.cfunc
    @cython.exceptval(check=False)
    def add(self, value: cython.double, weight: int64_t) -> cython.void:
        """Count `value` `weight` times."""
        # Use the exponent of the next smaller double, so that bucket bounds are inclusive.
        bits: int64_t = 0
        memcpy(cython.address(bits), cython.address(value), 8)
        exponent: int64_t = ((bits - 1) >> 52) - 1022
        self.buckets[max(0, min(exponent - MIN_EXPONENT, BUCKET_COUNT - 1))] += weight
        if value < self.minimum or self.count == 0:
            self.minimum = value
        self.maximum = max(self.maximum, value)
        self.count += weight
        self.total += value * weight

    @cython.cfunc
    @cython.exceptval(check=False)
    def open_span(self, start: cython.double) -> cython.void:
        """Open a span that starts at `start`."""
        if self.open_span_count == 0:
            self.busy_since = start
            self.open_start_sum = 0
        self.open_span_count += 1
        self.open_start_sum += start
        self.thread_id = PyThread_get_thread_ident()

    @cython.cfunc
    @cython.exceptval(check=False)
    def close_span(
        self,
        start: cython.double,
        end: cython.double,
        process_id: cython.long,
        thread_id: cython.ulong,
    ) -> cython.void:
        """Close and trace a span. The caller adds its duration to the histogram."""
        self.open_span_count -= 1
        self.open_start_sum -= start
        if self.open_span_count == 0:
            self.busy_seconds += end - self.busy_since
        _trace_span(self, start, end, process_id, thread_id)

    @cython.ccall
    @cython.exceptval(check=False)
    def begin(self) -> cython.double:
        """Open a span, and return its start time."""
        with cython.critical_section(self):
            start: cython.double = get_time()
            self.open_span(start)
        return start

    @cython.ccall
    @cython.exceptval(check=False)
    def end(self, start: cython.double, element_count: cython.Py_ssize_t = 1) -> cython.void:
        """Close a span, and divide its duration equally among `element_count` elements."""
        with cython.critical_section(self):
            end: cython.double = get_time()
            self.close_span(start, end, 0, PyThread_get_thread_ident())
            if element_count:
                self.add((end - start) / element_count, element_count)
            else:
                self.total += end - start

    def record(self, value: cython.double, weight: int64_t = 1) -> None:
        with cython.critical_section(self):
            self.add(value, weight)

    def record_remote_span(
        self,
        start: cython.double,
        seconds: cython.double,
        element_count: cython.Py_ssize_t,
        process_id: cython.long,
    ) -> None:
        """Record a span that the process `process_id` spent on `element_count` elements."""
        with cython.critical_section(self):
            if element_count:
                self.add(seconds / element_count, element_count)
            _trace_span(self, start, start + seconds, process_id, 0)

    def read(self, cursor: object, limit: object) -> object:
        """Time `cursor.read(limit)`, which returns a block, or a tuple of blocks and errors."""
        element_count: cython.Py_ssize_t = 0
        start: cython.double = self.begin()
        try:
            outcome = cursor.read(limit)
            if isinstance(outcome, tuple):
                for part in outcome:
                    element_count += 0 if isinstance(part, Exception) else len(part)
            else:
                element_count = len(outcome)
            return outcome
        finally:
            self.end(start, element_count)

    def get_total_seconds(self) -> float:
        """Return the total duration of all spans, counting open spans up to now."""
        with cython.critical_section(self):
            open_seconds: cython.double = (
                self.open_span_count * get_time() - self.open_start_sum
                if self.open_span_count
                else 0.0
            )
            return self.total + open_seconds

    def get_covered_seconds(self) -> float:
        """Return the time during which at least one span was open."""
        with cython.critical_section(self):
            return self.busy_seconds + (
                get_time() - self.busy_since if self.open_span_count else 0.0
            )

    def get_histogram(self) -> object:
        counts = cython.declare(int64_t[BUCKET_COUNT])
        with cython.critical_section(self):
            memcpy(counts, self.buckets, cython.sizeof(counts))
            total, minimum, maximum = self.total, self.minimum, self.maximum
        buckets: dict = {}
        for index in range(BUCKET_COUNT):
            if counts[index]:
                buckets[2.0 ** (index + MIN_EXPONENT)] = counts[index]
        return Histogram(sum(buckets.values()), total, minimum, maximum, buckets)
