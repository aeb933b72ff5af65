"""The backlog of requests that wait to be batched, and the counters of their outcomes.

Requests are ordered by priority and then by `order`, a virtual time as in start-time fair queuing.
A call's first request gets the current `clock`, and each further one the next value, so the calls
that follow a large one are interleaved with it.
"""

from __future__ import annotations

import operator

import cython
from cython.cimports.libc.math import INFINITY, ceil, log2
from cython.cimports.tfqueues._kernels.waiting.metrics import Meter
from cython.cimports.tfqueues._kernels.waiting.resource import Call, Resource, check_process
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues._kernels.waiting.wait_queue import WaitQueue
from cython.cimports.tfqueues.resources.batching._kernels.backlog import (
    CANCELLED,
    COMPLETED,
    FAILED,
    LATENCY_BUCKET_COUNT,
    REJECTED,
    TIMED_OUT,
    Outcome,
)
from cython.cimports.tfqueues.resources.batching._kernels.formats import FormatTable, RequestToken
from cython.cimports.tfqueues.resources.batching._kernels.lanes import (
    RequestLane,
    get_work,
    precedes,
)

from tfqueues._specs.statistics import Histogram
from tfqueues._specs.tree import copy_arrays
from tfqueues._utils.arguments import UNBOUNDED
from tfqueues.errors import InvalidArgumentError, OutOfRangeError, ResourceExhaustedError

# Above this number of empty lanes, they are dropped.
MAX_IDLE_LANES = cython.declare(cython.Py_ssize_t, 64)
# The histogram of response times has this many buckets for each doubling, from about 1 µs.
BUCKETS_PER_OCTAVE = cython.declare(cython.int, 8)
MIN_LATENCY_EXPONENT = cython.declare(cython.int, -20)
# Predicted queueing times are multiplied by this factor, since a late request wastes its work.
ADMISSION_MARGIN = cython.declare(cython.double, 1.2)
# A handle's timer starts earlier than the deadline here, by at most about this many seconds.
MAX_TIMER_SKEW_SECONDS = cython.declare(cython.double, 0.02)


@cython.cclass
class Backlog(Resource):
    """Accepts requests, and returns them in batches when those are full or due."""

    def __init__(
        self,
        display_name: str,
        formats: FormatTable,
        max_size: int,
        max_wait: float,
        capacity: object = None,
        rejects_when_full: object = False,
        preprocesses: object = False,
    ) -> None:
        Resource.__init__(self, display_name)
        self.formats, self.max_size, self.max_wait = formats, max_size, max_wait
        self.capacity, self.rejects_when_full = capacity or UNBOUNDED, rejects_when_full
        self.lanes, self.active_lanes = {}, []
        self.raw_lane = RequestLane(None, None, 0) if preprocesses else None
        self.preprocessors = WaitQueue(Meter("wait for data", display_name))
        self.due_time, self.max_work = INFINITY, UNBOUNDED
        self.batch_sizes, self.queue_times, self.response_times = Meter(), Meter(), Meter()

    def get_counts(self) -> dict:
        """Return the counters, as fields of `BatcherStatistics`."""
        buckets: dict = {}
        for index in range(LATENCY_BUCKET_COUNT):
            if self.latency_counts[index]:
                exponent = cython.cast(cython.double, index) / BUCKETS_PER_OCTAVE
                buckets[2.0 ** (exponent + MIN_LATENCY_EXPONENT)] = self.latency_counts[index]
        times = self.response_times.get_histogram()
        return {
            "waiting": self.pending_count,
            "blocked": self.producers.count,
            "requests": self.submitted_count,
            "batches": self.batch_count,
            "batched": self.batched_count,
            "asked": self.batch_count * cython.cast(object, self.max_size),
            "limited_batches": self.limited_batch_count,
            "withdrawn": self.withdrawn_count,
            "completed": self.outcome_counts[cython.cast(cython.int, COMPLETED)],
            "failed": self.outcome_counts[cython.cast(cython.int, FAILED)],
            "timed_out": self.outcome_counts[cython.cast(cython.int, TIMED_OUT)],
            "cancelled": self.outcome_counts[cython.cast(cython.int, CANCELLED)],
            "rejected": self.outcome_counts[cython.cast(cython.int, REJECTED)],
            "fill_wait_seconds": self.fill_wait_seconds,
            "batch_sizes": self.batch_sizes.get_histogram(),
            "latency": self.queue_times.get_histogram(),
            "response_latency": Histogram(
                sum(buckets.values()),
                times.total,
                times.smallest,
                times.largest,
                buckets,
                BUCKETS_PER_OCTAVE,
            ),
        }

    @cython.ccall
    def submit(
        self, token: RequestToken, value: object, key: object, priority: object, timeout: object
    ) -> object:
        """Validate and copy a request, and wait for capacity. If this raises, nothing is stored."""
        check_process(self)
        self.prepare_token(token, value, key, priority)
        token.uses_capacity = True
        lane: RequestLane = self.get_lane(token)
        now: cython.double = token.submitted_at
        is_accepted: cython.bint = False
        with cython.critical_section(self.lock):
            if (
                not (self.closed or self.producers.count or now < self.estimate_expiry)
                and self.used_capacity < self.capacity
            ):
                token.order, token.serial = self.clock, self.submitted_count
                self.accept(token, lane)
                self.clock += 1
                is_accepted = True
                self.notify()
        if is_accepted:
            self.send_wakeups()
            return None
        return _make_submit_call(self, [token], 1).run(timeout)

    def submit_many(
        self, tokens: list, values: list, keys: list, priority: object, timeout: object
    ) -> object:
        """As `submit`, for a nonempty list of requests that are accepted or rejected together."""
        check_process(self)
        weight: cython.Py_ssize_t = len(tokens)
        if weight > self.capacity and not self.rejects_when_full:
            # The list could never fit. It leaves half of the capacity to the calls that follow.
            weight = (self.capacity + 1) // 2
        for index in range(len(tokens)):
            token: RequestToken = tokens[index]
            try:
                self.prepare_token(token, values[index], keys[index], priority)
            except (TypeError, ValueError) as error:
                error.add_note(f"in item {index} of {len(tokens)}")
                raise
            token.uses_capacity = index >= len(tokens) - weight
        return _make_submit_call(self, tokens, weight).run(timeout)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def prepare_token(
        self, token: RequestToken, value: object, key: object, priority: object
    ) -> cython.int:
        try:
            try:
                token.priority = priority if type(priority) is int else operator.index(priority)
            except (TypeError, OverflowError) as error:
                error_type = TypeError if isinstance(error, TypeError) else InvalidArgumentError
                raise error_type(f"priority must be an int64, got {priority!r}.") from None
            if key is not None:
                hash(key)
            if self.raw_lane is None:
                self.formats.get_format(value).store_inputs(token, value)
            else:
                token.inputs = copy_arrays(value)
                token.size = cython.cast(cython.Py_ssize_t, self.mean_length)
        except (TypeError, ValueError):
            self.finish_tokens([token], FAILED)
            raise
        token.key, token.submitted_at = key, get_time()
        return 0

    @cython.cfunc
    def get_lane(self, token: RequestToken) -> RequestLane:
        """Return the lane for `token`, ready for `add`. Called outside the lock."""
        if token.format is None:
            return self.raw_lane
        bucket_index: cython.Py_ssize_t = token.format.get_bucket_index(token.size)
        lane: RequestLane = self.last_lane
        if not (
            lane is not None
            and lane.key is token.key
            and lane.format is token.format
            and lane.bucket_index == bucket_index
        ):
            lane_key = token.key, token.format, bucket_index
            lane = self.lanes.get(lane_key)
            if lane is None:
                if len(self.lanes) >= MAX_IDLE_LANES + 2 * len(self.active_lanes):
                    lanes: dict = {}
                    for lane in self.active_lanes[:]:
                        lanes[lane.key, lane.format, lane.bucket_index] = lane
                    self.lanes = lanes
                lane = self.lanes.setdefault(lane_key, RequestLane(*lane_key))
            self.last_lane = lane
        lane.reserve_heap(token)
        return lane

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def add_to_lane(self, token: RequestToken, lane: RequestLane) -> cython.int:
        """Called under the lock."""
        if not lane.is_active and lane is not self.raw_lane:
            self.active_lanes.append(lane)
            lane.is_active = True
        lane.add(token)
        if lane is not self.raw_lane:
            self.due_time = min(self.due_time, self.get_due_time(lane))
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def accept(self, token: RequestToken, lane: RequestLane) -> cython.int:
        """Make `token` a pending request. Called under the lock."""
        self.add_to_lane(token, lane)
        token.is_pending = True
        self.submitted_count += 1
        self.pending_count += 1
        self.pending_work += get_work(token)
        self.used_capacity += token.uses_capacity
        if self.used_capacity >= self.capacity:
            self.due_time = 0
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def end_pending(self, token: RequestToken) -> cython.void:
        """Free the capacity of a pending request. Called under the lock."""
        if token.lane is not None:
            cython.cast(RequestLane, token.lane).remove(token)
        token.is_pending = False
        self.pending_count -= 1
        self.pending_work -= get_work(token)
        self.used_capacity -= token.uses_capacity

    @cython.cfunc
    @cython.exceptval(check=False)
    def finish(self, token: RequestToken, outcome: Outcome, now: cython.double) -> cython.void:
        """Count the outcome of a request, unless it has one. Called under the lock."""
        if token.is_finished:
            return
        token.is_finished = True
        if token.is_pending:
            self.end_pending(token)
            self.withdrawn_count += outcome in (TIMED_OUT, CANCELLED)
        self.outcome_counts[cython.cast(cython.int, outcome)] += 1
        if outcome == COMPLETED:
            seconds: cython.double = max(now - token.submitted_at, 1e-9)
            index = cython.cast(
                cython.int, ceil((log2(seconds) - MIN_LATENCY_EXPONENT) * BUCKETS_PER_OCTAVE)
            )
            self.latency_counts[max(0, min(index, LATENCY_BUCKET_COUNT - 1))] += 1
            self.response_times.add(seconds, 1)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def finish_tokens(self, tokens: list, outcome: Outcome) -> cython.int:
        now: cython.double = get_time()
        with cython.critical_section(self.lock):
            for index in range(len(tokens)):
                self.finish(cython.cast(RequestToken, tokens[index]), outcome, now)
            self.notify()
        return self.send_wakeups()

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def withdraw(self, token: RequestToken) -> cython.int:
        """Count a request as timed out or cancelled, and exclude it from further batches."""
        now: cython.double = get_time()
        skew: cython.double = min(MAX_TIMER_SKEW_SECONDS, (token.deadline - token.submitted_at) / 4)
        with cython.critical_section(self.lock):
            self.finish(token, TIMED_OUT if now >= token.deadline - skew else CANCELLED, now)
            self.notify()
        return self.send_wakeups()

    @cython.cfunc
    @cython.exceptval(check=False)
    def misses_deadline(
        self, token: RequestToken, work: cython.Py_ssize_t, now: cython.double
    ) -> cython.bint:
        """Predict whether a call of `work` that ends with `token` would complete too late."""
        if now >= self.estimate_expiry or token.deadline == INFINITY:
            return False
        slack: cython.double = token.deadline - max(now, self.busy_until) - self.overhead_seconds
        slack -= work * self.seconds_per_work
        if self.pending_count:
            slack -= self.batch_seconds / 2  # Later requests will join the batch.
        rate: cython.double = ADMISSION_MARGIN * self.seconds_per_work
        if slack < 0 or self.pending_work * rate <= slack:
            return slack < 0
        work = 0 if self.raw_lane is None else self.raw_lane.count_work_before(token)
        for index in range(len(self.active_lanes)):
            work += cython.cast(RequestLane, self.active_lanes[index]).count_work_before(token)
        return work * rate > slack

    def take(self, timeout: object, interrupt_count: cython.longlong = 0) -> object:
        """Return a batch once one is due, or `interrupt_count` is outdated. It may be empty."""
        call = cython.cast(BacklogTakeCall, _make_take_call(self, self.max_size, False))
        call.interrupt_count = interrupt_count
        return call.run(timeout)

    def take_available(self, max_count: cython.Py_ssize_t) -> object:
        """Return a batch of at most `max_count` requests at once, even if none is due."""
        return _make_take_call(self, max_count, True).run(None)

    def take_raw(self) -> object:
        """Wait for a request that needs preprocessing, and return it."""
        call: BacklogRawTakeCall = BacklogRawTakeCall.__new__(BacklogRawTakeCall)
        call.resource = call.backlog = self
        call.wait_queue = self.preprocessors
        return call.run(None)

    def add_preprocessed(self, token: RequestToken, value: object) -> None:
        """Make a result of `take_raw` available to batches, with the inputs `value`."""
        converted: RequestToken = RequestToken()
        self.formats.get_format(value).store_inputs(converted, value)
        converted.key = token.key
        lane: RequestLane = self.get_lane(converted)
        token.inputs = converted.inputs
        with cython.critical_section(self.lock):
            if token.is_pending:
                self.pending_work += get_work(converted) - get_work(token)
                token.format, token.length = converted.format, converted.length
                token.size = converted.size
                self.mean_length += (token.size - self.mean_length) / min(token.serial + 1, 64)
                self.add_to_lane(token, lane)
                self.notify()
        self.send_wakeups()

    def add_output_count(self, count: cython.Py_ssize_t) -> None:
        """Change the number of rows that await postprocessing, which delays `take` if large."""
        with cython.critical_section(self.lock):
            self.output_count += count
            self.notify()
        self.send_wakeups()

    def interrupt(self) -> None:
        """Make every `take` return that was passed the current `interrupt_count`."""
        with cython.critical_section(self.lock):
            self.interrupt_count += 1
            self.notify()
        self.send_wakeups()

    def list_queued(self) -> list:
        """Return the requests that are in a lane."""
        lanes: list = self.active_lanes + ([] if self.raw_lane is None else [self.raw_lane])
        tokens: list = []
        lane: RequestLane
        with cython.critical_section(self.lock):
            for lane in lanes:
                lane.list_tokens(tokens)
        return tokens

    def is_due(self) -> bool:
        return self.due_time <= get_time()

    def close(self) -> None:
        """Reject further requests, and make the pending requests due."""
        self.close_immediately(None)

    @cython.cfunc
    @cython.exceptval(check=False)
    def on_close(self, failure: object) -> cython.void:
        self.due_time = 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def notify(self) -> cython.void:
        Resource.notify(self)
        if self.preprocessors.count:
            self.notify_wait_queue(self.preprocessors)

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_due_time(self, lane: RequestLane) -> cython.double:
        """Return the time at which the next batch of `lane` is due, or 0 for now."""
        # A full backlog accepts no more requests, so waiting would not enlarge the batch.
        if self.closed or self.producers.count or self.used_capacity >= self.capacity:
            return 0
        if lane.is_full() or lane.work >= self.max_work:
            return 0
        return lane.oldest_time + self.max_wait

    @cython.cfunc
    def select_lane(self, now: cython.double) -> RequestLane:
        """Update `due_time`, and return the lane with the most urgent request that is due `now`.

        The caller holds the lock.
        """
        selected: RequestLane = None
        self.due_time = INFINITY
        for index in range(len(self.active_lanes)):
            lane = cython.cast(RequestLane, self.active_lanes[index])
            if lane.count:
                due_time: cython.double = self.get_due_time(lane)
                self.due_time = min(self.due_time, due_time)
                if due_time <= now and (selected is None or precedes(lane.head, selected.head)):
                    selected = lane
        return selected


@cython.cfunc
def _make_submit_call(backlog: Backlog, tokens: list, weight: cython.Py_ssize_t) -> Call:
    call: BacklogSubmitCall = BacklogSubmitCall.__new__(BacklogSubmitCall)
    call.resource = call.backlog = backlog
    call.wait_queue, call.tokens, call.weight = backlog.producers, tokens, weight
    return call


@cython.final
@cython.cclass
class BacklogSubmitCall(Call):
    """Waits until the backlog has capacity for `weight` requests, and adds all of `tokens`."""

    backlog: Backlog
    tokens: list
    lanes: list
    weight: cython.Py_ssize_t
    is_accepted: cython.bint
    is_late: cython.bint

    @cython.cfunc
    @cython.exceptval(-1)
    def prepare(self) -> cython.int:
        self.lanes = []
        for token in self.tokens:
            self.lanes.append(self.backlog.get_lane(token))
        if self.backlog.used_capacity + self.weight > self.backlog.capacity:
            with cython.critical_section(self.backlog.lock):
                self.backlog.due_time = 0
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        fits: cython.bint = self.backlog.used_capacity + self.weight <= self.backlog.capacity
        return 0 if fits or self.is_order_independent() else INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return self.backlog.closed or self.backlog.rejects_when_full

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        backlog: Backlog = self.backlog
        now: cython.double = get_time()
        work: cython.Py_ssize_t = 0
        token: RequestToken = None
        for index in range(len(self.tokens)):
            token = self.tokens[index]
            token.order, token.serial = backlog.clock + index, backlog.submitted_count + index
            work += get_work(token)
        if not backlog.closed and backlog.used_capacity + self.weight <= backlog.capacity:
            self.is_late = backlog.misses_deadline(token, work, now)
            self.is_accepted = not self.is_late
        for index in range(len(self.tokens)):
            if self.is_accepted:
                backlog.accept(self.tokens[index], self.lanes[index])
            else:
                backlog.finish(self.tokens[index], CANCELLED if backlog.closed else REJECTED, now)
        backlog.clock += self.is_accepted
        return True

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return f"for capacity in the backlog of {self.backlog.capacity} requests"

    @cython.ccall
    def result(self) -> object:
        if self.is_accepted:
            return None
        if self.backlog.closed:
            raise self.backlog.make_closed_error()
        problem = f"the backlog of {self.backlog.capacity} requests is full"
        if self.is_late:
            problem = "the request was rejected, because it cannot complete within its timeout"
        elif self.weight > self.backlog.capacity:
            problem = f"{self.weight} items exceed backlog={self.backlog.capacity}"
        raise ResourceExhaustedError(f"{self.backlog.display_name}: {problem}.")


@cython.cfunc
def _make_take_call(backlog: Backlog, max_count: cython.Py_ssize_t, is_eager: cython.bint) -> Call:
    call: BacklogTakeCall = BacklogTakeCall.__new__(BacklogTakeCall)
    call.resource = call.backlog = backlog
    call.wait_queue, call.max_count, call.is_eager = backlog.consumers, max_count, is_eager
    call.batch, call.empty_lanes, call.started_at = ([], []), [], get_time()
    return call


@cython.final
@cython.cclass
class BacklogTakeCall(Call):
    """Waits until a batch is due, and returns its requests and those that have expired."""

    backlog: Backlog
    max_count: cython.Py_ssize_t
    is_eager: cython.bint
    is_drained: cython.bint
    interrupt_count: cython.longlong
    started_at: cython.double
    batch: tuple  # Allocated before the commit, so that `result` cannot fail after it.
    empty_lanes: list  # The last reference to a lane must not be dropped under the lock.

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        backlog: Backlog = self.backlog
        if (
            self.is_eager
            or backlog.interrupt_count != self.interrupt_count
            or (backlog.closed and not backlog.pending_count)
        ):
            return 0
        return INFINITY if backlog.output_count > backlog.max_size else backlog.due_time

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        backlog: Backlog = self.backlog
        return self.is_eager or backlog.closed or backlog.interrupt_count != self.interrupt_count

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        backlog: Backlog = self.backlog
        lane: RequestLane
        for index in range(len(backlog.active_lanes) - 1, -1, -1):
            lane = backlog.active_lanes[index]
            if lane.count == 0:
                self.empty_lanes.append(lane)
                del backlog.active_lanes[index]
                lane.is_active = False
        self.is_drained = backlog.closed and not backlog.pending_count and not self.is_eager
        now: cython.double = get_time()
        lane = backlog.select_lane(INFINITY if self.is_eager else now)
        if lane is not None:
            self.pop_batch(lane, now)
            backlog.select_lane(now)
        return True

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def pop_batch(self, lane: RequestLane, now: cython.double) -> cython.int:
        backlog: Backlog = self.backlog
        tokens: list = self.batch[0]
        expired: list = self.batch[1]
        if backlog.get_due_time(lane) and not self.is_eager:
            backlog.fill_wait_seconds += now - max(self.started_at, lane.oldest_time)
        expiry: cython.double = now
        if now < backlog.estimate_expiry:
            expiry += min(
                backlog.batch_seconds,
                backlog.overhead_seconds + lane.work * backlog.seconds_per_work,
            )
        backlog.clock = max(backlog.clock, lane.head.order)
        try:
            lane.pop_batch(tokens, expired, self.max_count, backlog.max_work, expiry)
        except MemoryError:
            if not (tokens or expired):
                raise
        lane.update_bounds()
        token: RequestToken
        for token in expired:
            backlog.finish(token, TIMED_OUT, now)
        for token in tokens:
            backlog.end_pending(token)
            backlog.queue_times.add(now - token.submitted_at, 1)
        if tokens:
            backlog.batch_sizes.add(len(tokens), 1)
            backlog.batch_count += 1
            backlog.batched_count += len(tokens)
            backlog.limited_batch_count += lane.count > 0 and len(tokens) < self.max_count
        return 0

    @cython.ccall
    def result(self) -> object:
        if self.is_drained:
            raise OutOfRangeError(f"{self.backlog.display_name} is closed and empty.")
        return self.batch


@cython.final
@cython.cclass
class BacklogRawTakeCall(Call):
    """Waits for a request that needs preprocessing. The request remains pending."""

    backlog: Backlog
    token: RequestToken

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        return 0 if self.backlog.closed or self.backlog.raw_lane.count else INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return self.backlog.closed

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        self.token = self.backlog.raw_lane.head
        if self.token is not None:
            self.backlog.raw_lane.remove(self.token)
        return True

    @cython.ccall
    def result(self) -> object:
        if self.token is None:
            raise OutOfRangeError(f"{self.backlog.display_name} is closed and empty.")
        return self.token
