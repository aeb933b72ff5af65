"""The wait protocol that every resource and every interface shares.

A blocking method creates a `Call` on a `Resource`. The call commits in its caller's own thread or
task. While it is blocked it holds only a position in a wait queue, so a timeout or cancellation has
nothing to undo. The blocking, async and remote interfaces differ only in how they sleep between
attempts.
"""

from __future__ import annotations

import os

import cython
from cython.cimports.libc.math import INFINITY
from cython.cimports.tfqueues._kernels.waiting.metrics import Meter
from cython.cimports.tfqueues._kernels.waiting.sleeper import (
    Sleeper,
    ThreadSleeper,
    get_thread_sleeper,
    get_time,
)
from cython.cimports.tfqueues._kernels.waiting.wait_queue import (
    DELAYED,
    RESPONSIVE,
    UNRESPONSIVE,
    Waiter,
    WaiterGroup,
    WaitQueue,
)

from tfqueues._kernels.waiting.sleeper import LOOP_CLOSED
from tfqueues._utils.arguments import as_count, as_seconds
from tfqueues.errors import CancelledError, DeadlineExceededError, FailedPreconditionError

# If an event loop does not run a woken waiter within this time, other calls may skip its waiters.
_wakeup_timeout_seconds = cython.declare(cython.double, 0.05)
# The same timeout for exclusive calls, where skipping a waiter makes it fail.
EXCLUSIVE_WAKEUP_TIMEOUT_SECONDS = cython.declare(cython.double, 5.0)
# The number of attempts to wake an event loop while doing so raises MemoryError.
MAX_WAKEUP_ATTEMPTS = cython.declare(cython.int, 1000)

fork_count = 0


def swap_wakeup_timeout(seconds: cython.double) -> float:
    """Set the seconds after which an unresponsive waiter is skipped. Return the previous value."""
    global _wakeup_timeout_seconds
    previous_seconds, _wakeup_timeout_seconds = _wakeup_timeout_seconds, seconds
    return previous_seconds


def _increment_fork_count() -> None:
    global fork_count
    fork_count += 1


os.register_at_fork(after_in_child=_increment_fork_count)


@cython.cfunc
@cython.exceptval(-1, check=False)
def raise_fork_error(resource: Resource) -> cython.int:
    raise FailedPreconditionError(
        f"{resource.display_name} was inherited through a fork, so the owner process cannot see "
        "this copy. Pass tfqueues.share(resource) to the child process instead."
    )


@cython.cfunc
@cython.exceptval(-1, check=False)
def raise_uninitialized_error(noun: str) -> cython.int:
    raise TypeError(f"The {noun}'s __init__ was not called.")


@cython.final
@cython.cclass
class NonBlockingTimeout:
    """Wraps a timeout, and makes a method return its pending `Call` instead of sleeping."""

    def __init__(self, timeout: object) -> None:
        self.timeout = timeout


@cython.final
@cython.cclass
class DeferredTimeout:
    """Wraps a timeout, and makes `Call.run` return the call before its first attempt."""

    timeout: object

    def __init__(self, timeout: object) -> None:
        self.timeout = timeout


@cython.cfunc
@cython.exceptval(-1)
def to_timeout_seconds(timeout: object) -> cython.double:
    """Validate `timeout`, and return it in seconds. None becomes INFINITY."""
    if type(timeout) is NonBlockingTimeout:
        timeout = cython.cast(NonBlockingTimeout, timeout).timeout
    elif type(timeout) is DeferredTimeout:
        timeout = cython.cast(DeferredTimeout, timeout).timeout
    if timeout is None:
        return INFINITY
    if (type(timeout) is float or type(timeout) is int) and timeout >= 0:
        return timeout
    return as_seconds(timeout, "timeout")


@cython.cfunc
@cython.exceptval(-1)
def to_count(value: object, parameter_name: str, minimum: cython.Py_ssize_t) -> cython.Py_ssize_t:
    """Validate a count as `as_count` does, with a fast path for small Python integers."""
    if type(value) is int and minimum <= value < 1 << 30:
        return value
    return as_count(value, parameter_name, minimum)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _may_need_wakeup(wait_queue: WaitQueue) -> cython.bint:
    """Return False if there is no waiter, or one group whose head is already woken.

    A woken thread waits for the GIL during hundreds of small calls, each of which runs this check.
    """
    return wait_queue.count > 0 and (
        wait_queue.waiter_groups.next is not None or not wait_queue.waiter_groups.head.is_woken
    )


@cython.cclass
class Resource:
    """State that calls can wait on, with a wait queue for producers and one for consumers.

    Code that changes the state calls `notify` under the lock, and then `send_wakeups` outside it.
    """

    def __init__(self, display_name: str) -> None:
        self.lock = object()
        self.display_name = display_name
        self.created_at = get_time()
        self.producer_waits = Meter("wait for room", display_name)
        self.consumer_waits = Meter("wait for data", display_name)
        self.producers = WaitQueue(self.producer_waits)
        self.consumers = WaitQueue(self.consumer_waits)
        self.fork_count = fork_count

    def check_owner_process(self) -> Resource:
        """Return `self`, or raise `FailedPreconditionError` in a forked child process."""
        if self.fork_count != fork_count:
            raise_fork_error(self)
        return self

    @cython.ccall
    @cython.exceptval(-1)
    def close_immediately(self, failure: object) -> cython.int:
        """Close without waiting for blocked calls, and wake them. Called outside the lock."""
        with cython.critical_section(self.lock):
            self.on_close(failure)
            self.closed = True
            self.notify()
        self.send_wakeups()
        return self.after_close()

    @cython.cfunc
    @cython.exceptval(check=False)
    def on_close(self, failure: object) -> cython.void:
        """Record `failure`, unless there is an earlier one.

        Every `close_immediately` calls this hook under the lock, before it sets `closed`.
        """
        if self.failure is None:
            self.failure = failure

    @cython.cfunc
    @cython.exceptval(-1)
    def after_close(self) -> cython.int:
        """Release memory at the end of `close_immediately`. Called outside the lock."""
        return 0

    def reset(self) -> None:
        """Close immediately, on behalf of `reset_container`."""
        self.close_immediately(None)

    @cython.cfunc
    def make_closed_error(self) -> object:
        """Return the error for a call that the closed resource rejects. Called outside the lock."""
        error = CancelledError(f"{self.display_name} is closed.")
        error.__cause__ = self.failure
        return error

    @cython.cfunc
    def get_wait_queues(self) -> tuple:
        return self.producers, self.consumers

    @cython.cfunc
    @cython.exceptval(check=False)
    def notify(self) -> cython.void:
        """Schedule wake-ups for the waiters that can now finish. Called under the lock."""
        if _may_need_wakeup(self.consumers):
            self.notify_wait_queue(self.consumers)
        if _may_need_wakeup(self.producers):
            self.notify_wait_queue(self.producers)

    @cython.cfunc
    @cython.exceptval(check=False)
    def notify_wait_queue(self, wait_queue: WaitQueue) -> cython.void:
        """Wake the first waiter if it is ready, and any waiter that must monitor its loop."""
        group: WaiterGroup = wait_queue.waiter_groups
        while group is not None:
            head: Call = cython.cast(Call, group.head)
            if not head.is_woken and head.get_ready_time() < head.expected_ready_time:
                blocker: Waiter = wait_queue.find_blocker(head)
                if (
                    blocker is None
                    or (blocker.waiter_group.loop is not None and not head.is_monitoring_blocker)
                    or head.is_order_independent()
                ):
                    self.wake(head)
            group = group.next

    @cython.cfunc
    @cython.exceptval(check=False)
    def wake(self, call: Call) -> cython.void:
        """Schedule a wake-up of `call` for `send_wakeups`. Called under the lock."""
        if not call.is_woken and call.waiter_group.loop is not None:
            call.woken_at = get_time()
        call.is_woken = True
        if call.has_pending_wakeup:
            return
        call.has_pending_wakeup = True
        if self.first_to_wake is None:
            self.first_to_wake = call
        else:
            self.last_to_wake.next_to_wake = call
        self.last_to_wake = call

    @cython.cfunc
    @cython.exceptval(-1)
    def send_wakeups(self) -> cython.int:
        """Send the scheduled wake-ups. Called outside the lock."""
        interruption = None
        call: Call
        sleeper: Sleeper
        status: cython.int = 0
        while self.first_to_wake is not None:
            call = sleeper = None  # Any finalizer runs here, outside the lock.
            with cython.critical_section(self.lock):
                call = self.first_to_wake
                if call is None:
                    break
                self.first_to_wake = call.next_to_wake
                if self.first_to_wake is None:
                    self.last_to_wake = None
                call.next_to_wake = None
                call.has_pending_wakeup = False
                sleeper = call.sleeper
            for _ in range(MAX_WAKEUP_ATTEMPTS):
                try:
                    status = sleeper.request_wakeup()
                    break
                except MemoryError:
                    pass  # The caller's change is committed, so the caller must not see this.
                except BaseException as error:
                    # Waking a loop runs Python code, which Ctrl-C can interrupt. No other call
                    # would resend this wake-up, so retry it before raising.
                    if interruption is not None:
                        raise
                    interruption = error
            else:
                with cython.critical_section(self.lock):
                    if call.waiter_group is not None:
                        self.wake(call)  # The next call on this resource retries the wake-up.
                        break
                continue
            if status:
                self.handle_inactive_loop(call, status)
        if interruption is not None:
            raise interruption
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def handle_inactive_loop(self, call: Call, status: cython.int) -> cython.int:
        """Withdraw `call` if its event loop is closed, or skip its group if the loop is stopped."""
        is_loop_closed: cython.bint = status == LOOP_CLOSED
        with cython.critical_section(self.lock):
            if call.waiter_group is not None and call.is_woken:
                if is_loop_closed:
                    call.withdraw()
                else:
                    call.waiter_group.loop_status = UNRESPONSIVE
                self.notify()
        return 0


@cython.cclass
class Call(Waiter):
    """A call that may block. A subclass defines when it is ready and what it commits."""

    @cython.cfunc
    @cython.exceptval(-1)
    def prepare(self) -> cython.int:
        """Do the work that precedes each attempt. Called outside the lock."""
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        """Return when the call can commit if no waiter precedes it. Called under the lock.

        The result is 0 for now, INFINITY for an unknown time, or a `get_time` value.
        """
        return INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        """Return whether earlier waiters cannot affect the outcome. Called under the lock."""
        return False

    @cython.cfunc
    @cython.exceptval(check=False)
    def may_barge(self) -> cython.bint:
        """Return whether a commit ahead of the waiters would finish. Called under the lock."""
        return True

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        """Change the resource, and return whether the call has finished. Called under the lock."""
        return True

    @cython.cfunc
    @cython.exceptval(-1)
    def after_commit(self) -> cython.int:
        """Do the work that follows each attempt. Called outside the lock, before any wake-up."""
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def withdraw(self) -> cython.void:
        """Release everything that the call holds. Called under the lock, possibly repeatedly."""
        self.leave_wait_queue()

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        """Return the unmet condition, as the end of the message "timed out waiting ..."."""
        return "for earlier calls"

    @cython.ccall
    def result(self) -> object:
        """Return or raise the outcome of a finished call."""
        return None

    @cython.ccall
    @cython.exceptval(-1)
    def abandon(self, error: object) -> cython.int:
        """End a call that `error` interrupted, and forward its wake-up to the next waiter."""
        with cython.critical_section(self.resource.lock):
            self.withdraw()
            self.resource.notify()
        return self.resource.send_wakeups()

    @cython.ccall
    @cython.exceptval(-1)
    def attempt(self, sleeper: Sleeper) -> cython.bint:
        """Try to finish the call, and return whether it finished.

        If not, the call is queued, and the caller sleeps on `sleeper` until `wake_at` at the
        latest. Raises `DeadlineExceededError` once the deadline has passed.
        """
        previous_sleeper: Sleeper = self.sleeper  # Defers its finalizer until after the lock.
        with cython.critical_section(self.resource.lock):
            self.sleeper = sleeper
            sleeper.is_wakeup_requested = False
        del previous_sleeper
        self.is_expired = self.deadline < INFINITY and get_time() >= self.deadline
        # The final attempt may discover that only a stopped loop blocks the call, and then repeats.
        if self.try_commit() or (self.is_expired and self.is_woken and self.try_commit()):
            return True
        if self.is_expired:
            raise DeadlineExceededError(
                f"{self.resource.display_name}: timed out waiting {self.describe_wait_condition()}."
            )
        return False

    @cython.cfunc
    @cython.exceptval(-1)
    def try_commit(self) -> cython.bint:
        """Commit if the call is ready and fairness allows it. Return whether it finished."""
        finished: cython.bint = False
        self.prepare()
        with cython.critical_section(self.resource.lock):
            if self.waiter_group is not None:
                self.waiter_group.loop_status = RESPONSIVE
            self.is_woken = self.is_monitoring_blocker = False
            self.expected_ready_time = INFINITY
            self.wake_at = self.deadline
            ready_time: cython.double = self.get_ready_time()
            if ready_time > 0 and (ready_time == INFINITY or ready_time > get_time()):
                self.expected_ready_time = ready_time
                self.wake_at = min(self.wake_at, ready_time)
                if self.waiter_group is None and self.sleeper is not None and not self.is_expired:
                    self.wait_queue.join(self, False)
            elif self.may_commit():
                finished = self.commit()
            if finished:
                self.leave_wait_queue()
            self.resource.notify()
        self.after_commit()
        self.resource.send_wakeups()
        return finished

    @cython.cfunc
    @cython.exceptval(-1)
    def may_commit(self) -> cython.bint:
        """Return whether a ready call may commit. If not, the call joins the wait queue."""
        if self.is_order_independent():
            return True
        is_running: cython.bint = self.waiter_group is None
        if (is_running or self.is_expired) and self.may_barge() and self.wait_queue.try_barge():
            return True
        if self.sleeper is None:
            return False
        if is_running:
            self.wait_queue.join(self, False)
        while True:
            blocker: Call = cython.cast(Call, self.wait_queue.find_blocker(self))
            # A blocker with the same sleeper is a call that this signal handler interrupted.
            if blocker is None or blocker.sleeper is self.sleeper:
                return True
            if blocker.waiter_group.loop is None or blocker.waiter_group is self.waiter_group:
                return False  # The blocker will run, and then wake its successor.
            now: cython.double = get_time()
            unanswered_seconds: cython.double = now - blocker.woken_at if blocker.is_woken else 0.0
            if unanswered_seconds >= EXCLUSIVE_WAKEUP_TIMEOUT_SECONDS:
                blocker.waiter_group.loop_status = UNRESPONSIVE
            elif unanswered_seconds >= _wakeup_timeout_seconds and not (
                self.exclusive or blocker.arrival_number < 0
            ):
                blocker.waiter_group.loop_status = DELAYED
            else:
                # A wake-up tests whether the blocker's loop responds, even if it cannot finish.
                self.resource.wake(blocker)
                self.is_monitoring_blocker = True
                self.wake_at = min(self.wake_at, now + _wakeup_timeout_seconds)
                return False

    @cython.cfunc
    @cython.exceptval(-1)
    def acquire_exclusive_access(self) -> cython.int:
        """Move to the head, and exclude other calls until this one ends. Called under the lock."""
        self.leave_wait_queue()
        self.exclusive = True
        return self.wait_queue.join(self, True)

    @cython.cfunc
    @cython.exceptval(check=False)
    def leave_wait_queue(self) -> cython.void:
        if self.waiter_group is not None:
            self.wait_queue.leave(self)

    @cython.ccall
    def run(self, timeout: object) -> object:
        """Block until the call finishes, and return its result.

        If `timeout` is a `NonBlockingTimeout`, return the call itself instead of sleeping.
        """
        seconds: cython.double = to_timeout_seconds(timeout)
        self.deadline = INFINITY
        self.is_expired = seconds == 0
        try:
            if type(timeout) is DeferredTimeout or not self.try_commit():
                if seconds < INFINITY:
                    self.deadline = get_time() + seconds
                if type(timeout) is NonBlockingTimeout or type(timeout) is DeferredTimeout:
                    return self
                sleeper: ThreadSleeper = get_thread_sleeper()
                while not self.attempt(sleeper):
                    sleeper.sleep(self.wake_at, self.previous_waiter is None)
            return self.result()
        except BaseException as error:
            self.abandon(error)
            raise


@cython.cclass
class BroadcastResource(Resource):
    """A resource whose consumers each wait for their own condition, in no particular order."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def notify(self) -> cython.void:
        """Wake every waiter that can finish, regardless of its position."""
        group: WaiterGroup = self.consumers.waiter_groups
        while group is not None:
            call: Call = cython.cast(Call, group.head)
            while call is not None:
                if not call.is_woken and call.get_ready_time() == 0:
                    self.wake(call)
                call = cython.cast(Call, call.next_waiter)
            group = group.next


@cython.cclass
class ConditionWait(Call):
    """Waits for a condition that then stays true, so `result` can do all of the work."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return True


def list_waiters(resource: Resource) -> list:
    """Return (start time, wait condition, process ID, thread ID, loop or None) for each waiter."""
    wait_queues: tuple = resource.get_wait_queues()
    calls: list = []
    wait_queue: WaitQueue
    with cython.critical_section(resource.lock):
        for wait_queue in wait_queues:
            group: WaiterGroup = wait_queue.waiter_groups
            while group is not None:
                waiter: Waiter = group.head
                while waiter is not None:
                    calls.append(waiter)
                    waiter = waiter.next_waiter
                group = group.next
    waiters: list = []
    call: Call
    for call in calls:
        sleeper = call.sleeper
        waiters.append(
            (
                call.joined_at,
                call.describe_wait_condition(),
                sleeper.process_id,
                call.thread_id,
                sleeper.loop,
            )
        )
    return waiters
