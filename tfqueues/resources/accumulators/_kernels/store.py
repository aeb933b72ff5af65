"""Base store and calls of the accumulators: the step, the count, and access to the sum.

One call at a time reads or modifies the sum, without holding the lock. A take blocks new gradients,
waits for the addition in progress, and changes nothing until its result is built.
"""

import time

import cython
from cython.cimports.cpython.pythread import PyThread_get_thread_ident
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import INT64_MAX, int64_t
from cython.cimports.tfqueues._kernels.waiting.resource import (
    Call,
    Resource,
    check_store,
    to_count,
    to_timeout_seconds,
)
from cython.cimports.tfqueues.resources.accumulators._kernels.store import (
    ADMITTED,
    REJECTED,
    STALE,
    UNDECIDED,
    AdmissionResult,
)

from tfqueues.errors import OutOfRangeError, ProducerError
from tfqueues.resources.accumulators._gradients import as_step

# An addition in progress always finishes, so polling is sufficient.
ADDITION_POLL_INTERVAL_SECONDS = 50e-6


@cython.cclass
class AccumulatorStore(Resource):
    """Base store of accumulators. A subclass holds the sum, which is undefined if `count` is 0."""

    def __init__(self, display_name: str, is_mean: bool) -> None:
        Resource.__init__(self, display_name)
        self.is_mean = is_mean

    @cython.cfunc
    @cython.exceptval(-1)
    def add_gradient(self, gradient: tuple) -> cython.int:
        """Add all arrays of `gradient` to the sum. If this raises, the sum is unchanged."""
        raise NotImplementedError

    @cython.cfunc
    def reduce_sum(self, result_type: object) -> object:
        """Return the result of a take. If this raises, the sum is unchanged."""
        raise NotImplementedError

    @cython.cfunc
    @cython.exceptval(check=False)
    def detach_sum(self) -> cython.void:
        """Drop the references to the arrays that the result of a take owns, without the lock."""

    @cython.cfunc
    def copy_sum(self) -> list:
        """Return copies of the arrays of the sum, in the precision of the sum."""
        raise NotImplementedError

    @cython.cfunc
    @cython.exceptval(-1)
    def restore_sum(self, arrays: list) -> cython.int:
        """Replace the sum with the result of `copy_sum`. If this raises, the sum is unchanged."""
        raise NotImplementedError

    @cython.cfunc
    @cython.exceptval(-1)
    def acquire_sum(self) -> cython.int:
        """Get exclusive access to the sum, ahead of the takes that are waiting for gradients."""
        self.check_not_reentered()
        while True:
            with cython.critical_section(self.lock):
                if not self.is_taking:
                    self.is_taking = True
                    self.taking_thread_id = PyThread_get_thread_ident()
                    break
            time.sleep(ADDITION_POLL_INTERVAL_SECONDS)
        try:
            _wait_for_addition(self)
        except BaseException:
            self.release_sum()
            raise
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def release_sum(self) -> cython.int:
        with cython.critical_section(self.lock):
            self.is_taking = False
            self.notify()
        return self.send_wakeups()

    def undo_take(self, gradient: tuple, count: cython.Py_ssize_t) -> None:
        """Add the result of a take as `count` gradients, and return to the step of that take."""
        self.acquire_sum()
        try:
            for index in range(count):
                if self.is_mean or index == 0:
                    self.add_gradient(gradient)
                with cython.critical_section(self.lock):
                    self.count += 1
            with cython.critical_section(self.lock):
                self.step -= 1
                self.take_count -= 1
        finally:
            self.release_sum()

    def save(self) -> dict:
        self.acquire_sum()
        try:
            arrays: list = self.copy_sum() if self.count else []
            return {"step": self.step, "count": self.count, "sum": arrays}
        finally:
            self.release_sum()

    def load(self, state: object) -> None:
        step: int64_t = _convert_step(state["step"], "step")
        count: cython.Py_ssize_t = to_count(state["count"], "count", 0)
        self.acquire_sum()
        try:
            if count:
                self.restore_sum(list(state["sum"]))
            with cython.critical_section(self.lock):
                self.step, self.count = step, count
        finally:
            self.release_sum()

    @cython.cfunc
    @cython.exceptval(-1)
    def free_memory(self) -> cython.int:
        """Free the pools and buffers of a store that is closed and empty."""
        raise NotImplementedError

    @cython.cfunc
    @cython.exceptval(check=False)
    def admit_gradient(self, local_step: int64_t) -> AdmissionResult:
        """Admit a gradient or not. After ADMITTED, call `add_admitted`. Requires the lock."""
        if self.closed:
            return REJECTED
        if local_step < self.step:
            self.dropped_count += 1
            return STALE
        self.is_adding = True
        self.adding_thread_id = PyThread_get_thread_ident()
        return ADMITTED

    @cython.cfunc
    @cython.exceptval(-1)
    def add_admitted(self, gradient: tuple) -> cython.int:
        is_added: cython.bint = False
        try:
            self.add_gradient(gradient)
            is_added = True
        finally:
            with cython.critical_section(self.lock):
                self.count += is_added
                self.applied_count += is_added
                self.is_adding = False
                self.notify()
            if self.first_to_wake is not None:
                self.send_wakeups()
        return 0

    @cython.cfunc
    def finish_apply(self, admission: AdmissionResult, gradient: tuple) -> object:
        """Add `gradient` if it was admitted, and return the result of `apply_grad`."""
        if admission == REJECTED:
            raise self.make_closed_error()
        if admission == STALE:
            return False
        self.add_admitted(gradient)
        return True

    @cython.cfunc
    @cython.exceptval(-1)
    def check_not_reentered(self) -> cython.int:
        """Raise if this thread has access to the sum, because waiting for it would deadlock.

        A call does not await while it has access, so the holder cannot be another task.
        """
        thread_id: cython.long = PyThread_get_thread_ident()
        with cython.critical_section(self.lock):
            is_reentered: cython.bint = (self.is_adding and self.adding_thread_id == thread_id) or (
                self.is_taking and self.taking_thread_id == thread_id
            )
        if is_reentered:
            raise RuntimeError(
                f"{self.display_name}: called from a signal handler or finalizer that interrupted "
                "this thread's own access to the sum."
            )
        return 0

    @cython.cfunc
    def apply_gradient(self, gradient: tuple, local_step: object, timeout: object) -> object:
        step: int64_t = INT64_MAX if local_step is None else _convert_step(local_step, "local_step")
        if timeout is not None:
            to_timeout_seconds(timeout)
        admission: AdmissionResult = UNDECIDED
        with cython.critical_section(self.lock):
            is_order_independent: cython.bint = self.closed or step < self.step
            if is_order_independent or (
                not (self.is_adding or self.is_taking) and self.producers.try_barge()
            ):
                admission = self.admit_gradient(step)
        if admission != UNDECIDED:
            return self.finish_apply(admission, gradient)
        self.check_not_reentered()
        call: AccumulatorApplyCall = AccumulatorApplyCall.__new__(AccumulatorApplyCall)
        call.resource = call.store = self
        call.wait_queue = self.producers
        call.local_step = step
        # New views, whose shapes the user cannot change while the call waits.
        views: list = []
        for array in gradient:
            views.append(array[...])
        call.gradient = tuple(views)
        return call.run(timeout)

    @cython.cfunc
    def take_result(self, num_required: object, result_type: object, timeout: object) -> object:
        call: AccumulatorTakeCall = AccumulatorTakeCall.__new__(AccumulatorTakeCall)
        call.resource = call.store = self
        call.wait_queue = self.consumers
        call.requested_size = to_count(num_required, "num_required", 1)
        call.result_type = result_type
        self.check_not_reentered()
        return call.run(timeout)

    @cython.cfunc
    @cython.exceptval(-1)
    def release_unused_memory(self) -> cython.int:
        with cython.critical_section(self.lock):
            is_finished: cython.bint = self.closed and not (self.count or self.is_adding)
        return self.free_memory() if is_finished else 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def on_close(self, failure: object) -> cython.void:
        """Record `failure` only if the store is still open."""
        if not self.closed:
            self.failure = failure

    @cython.cfunc
    @cython.exceptval(-1)
    def after_close(self) -> cython.int:
        return self.release_unused_memory()

    def get_counts(self) -> dict:
        """Return a consistent snapshot of the counters, as fields of `AccumulatorStatistics`."""
        with cython.critical_section(self.lock):
            count, step, take_count = self.count, self.step, self.take_count
            applied_count, dropped_count = self.applied_count, self.dropped_count
            producer_count, consumer_count = self.producers.count, self.consumers.count
        return {
            "accumulated": count,
            "global_step": step,
            "applied": applied_count,
            "dropped": dropped_count,
            "takes": take_count,
            "producers_waiting": producer_count,
            "consumers_waiting": consumer_count,
        }


@cython.final
@cython.cclass
class AccumulatorApplyCall(Call):
    """Waits until no other call has access to the sum, and adds `gradient`."""

    store: AccumulatorStore
    gradient: tuple
    local_step: int64_t
    admission: AdmissionResult

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        is_busy: cython.bint = self.store.is_adding or self.store.is_taking
        return 0 if not is_busy or self.is_order_independent() else INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return self.store.closed or self.local_step < self.store.step

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        self.admission = self.store.admit_gradient(self.local_step)
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def withdraw(self) -> cython.void:
        if self.admission == ADMITTED:
            self.admission = UNDECIDED
            self.store.is_adding = False
        self.leave_wait_queue()

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return "for another call to release the sum; the gradient was not added"

    @cython.ccall
    def result(self) -> object:
        admission: AdmissionResult = self.admission
        self.admission = UNDECIDED
        return self.store.finish_apply(admission, self.gradient)


@cython.final
@cython.cclass
class AccumulatorTakeCall(Call):
    """Waits for `requested_size` gradients, and returns their reduction."""

    store: AccumulatorStore
    result_type: object
    holds_sum: cython.bint
    available_count: cython.Py_ssize_t

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        is_ready: cython.bint = self.store.count >= self.requested_size and not self.store.is_taking
        return 0 if is_ready or self.is_order_independent() else INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        store: AccumulatorStore = self.store
        return (
            store.closed
            and not (store.is_adding or store.is_taking)
            and store.count < self.requested_size
        )

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        self.available_count = self.store.count
        if self.available_count >= self.requested_size:
            self.holds_sum = self.store.is_taking = True
            self.store.taking_thread_id = PyThread_get_thread_ident()
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def withdraw(self) -> cython.void:
        if self.holds_sum:
            self.holds_sum = self.store.is_taking = False
        self.leave_wait_queue()

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return f"for {self.requested_size} gradients ({self.store.count} accumulated)"

    @cython.cfunc
    def raise_end_error(self) -> object:
        store: AccumulatorStore = self.store
        detail = "no gradient remains"
        if self.available_count:
            detail = (
                f"{self.available_count} of the {self.requested_size} requested gradients remain, "
                "and take_grad(1) returns them"
            )
        if store.failure is not None:
            raise ProducerError(
                f"{store.display_name}: a producer failed with {store.failure!r}; {detail}."
            ) from store.failure
        raise OutOfRangeError(f"{store.display_name} is closed; {detail}.")

    @cython.ccall
    def result(self) -> object:
        if not self.holds_sum:
            return self.raise_end_error()
        store: AccumulatorStore = self.store
        _wait_for_addition(store)
        result = store.reduce_sum(self.result_type)
        store.detach_sum()
        with cython.critical_section(store.lock):
            self.holds_sum = store.is_taking = False
            store.count = 0
            store.step += 1
            store.take_count += 1
            store.notify()
        store.send_wakeups()
        store.release_unused_memory()
        return result


@cython.cclass
class AccumulatorCore:
    """The compiled methods that both accumulators have."""

    def __init__(self, store: AccumulatorStore) -> None:
        if store is None or self._store is not None:
            raise TypeError("The accumulator can be initialized only once.")
        self._store = store

    @cython.cfunc
    def get_store(self) -> AccumulatorStore:
        check_store(self._store, "accumulator")
        return self._store

    def num_accumulated(self) -> int:
        """Count the gradients in the current sum.

        Returns:
            The number of gradients that were added since the last take.
        """
        return self.get_store().count

    def set_global_step(self, new_global_step: object) -> None:
        """Set the step below which gradients are stale. The accumulated gradients are kept.

        Args:
            new_global_step: The new step, which may be less than the current one. A float is
                truncated.

        Raises:
            InvalidArgumentError: `new_global_step` is NaN, or its magnitude exceeds 2**60.
            TypeError: `new_global_step` is not a number.
        """
        store: AccumulatorStore = self.get_store()
        step: int64_t = _convert_step(new_global_step, "new_global_step")
        with cython.critical_section(store.lock):
            store.step = step
            store.notify()
        store.send_wakeups()


@cython.cfunc
@cython.exceptval(-1, check=True)
def _convert_step(value: object, parameter_name: str) -> int64_t:
    if type(value) is int and 0 <= value < 1 << 30:
        return value
    return as_step(value, parameter_name)


@cython.cfunc
@cython.exceptval(-1)
def _wait_for_addition(store: AccumulatorStore) -> cython.int:
    while True:
        with cython.critical_section(store.lock):
            if not store.is_adding:
                return 0
        time.sleep(ADDITION_POLL_INTERVAL_SECONDS)
