"""A FIFO wait queue that an unresponsive event loop cannot block.

Waiters are grouped: one group holds all threads, and each event loop has its own. If a loop runs
one waiter of its group it can run all of them, so an unresponsive group is skipped as a unit. Its
waiters keep their positions in case the loop resumes. Callers hold the resource's lock throughout.
"""

import cython
from cython.cimports.cpython.object import PyObject, visitproc
from cython.cimports.tfqueues._kernels.storage.traversal import replace_traverse
from cython.cimports.tfqueues._kernels.waiting.metrics import Meter
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues._kernels.waiting.wait_queue import DELAYED, RESPONSIVE

# Each barging call charges the first waiter's budget. Barging past a woken waiter only saves a
# thread switch, and costs 1. Barging past a waiter that cannot finish yet takes what it is waiting
# for, and costs `UNREADY_WAITER_COST`.
BARGING_BUDGET = cython.declare(cython.int, 4096)
UNREADY_WAITER_COST = cython.declare(cython.int, 256)


@cython.cclass
class Waiter:
    """A node of a `WaitQueue`."""


@cython.final
@cython.no_gc
@cython.cclass
class WaiterGroup:
    """The waiters of one event loop, or of all threads, in arrival order. It is never empty."""


@cython.final
@cython.cclass
class WaitQueue:
    """The blocked calls on one side of a resource. `waits` records how long they block."""

    def __init__(self, waits: Meter) -> None:
        self.waits = waits

    @cython.cfunc
    @cython.exceptval(-1)
    def join(self, waiter: Waiter, at_head: cython.bint) -> cython.int:
        """Add `waiter` at the tail, or with `at_head`, ahead of all other waiters."""
        group: WaiterGroup = self.waiter_groups
        while group is not None and group.loop is not waiter.sleeper.loop:
            group = group.next
        if group is None:
            group = WaiterGroup.__new__(WaiterGroup)
            group.loop = waiter.sleeper.loop
            group.next = self.waiter_groups
            self.waiter_groups = group
            group.head = group.tail = waiter
        elif at_head:
            waiter.next_waiter = group.head
            group.head.previous_waiter = waiter
            group.head = waiter
        else:
            waiter.previous_waiter = group.tail
            group.tail.next_waiter = waiter
            group.tail = waiter
        group.loop_status = RESPONSIVE
        self.arrival_count += 1
        waiter.waiter_group = group
        waiter.arrival_number = -self.arrival_count if at_head else self.arrival_count
        waiter.barging_budget = BARGING_BUDGET
        self.count += 1
        self.exclusive_count += waiter.exclusive
        self.feed_waiter_count += waiter.is_from_feed
        waiter.joined_at = get_time()
        self.waits.open_span(waiter.joined_at)
        waiter.thread_id = self.waits.thread_id
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def leave(self, waiter: Waiter) -> cython.void:
        """Remove `waiter`, which must be queued, and record the duration of its wait."""
        group: WaiterGroup = waiter.waiter_group
        if waiter.previous_waiter is None:
            group.head = waiter.next_waiter
        else:
            waiter.previous_waiter.next_waiter = waiter.next_waiter
        if waiter.next_waiter is None:
            group.tail = waiter.previous_waiter
        else:
            waiter.next_waiter.previous_waiter = waiter.previous_waiter
        waiter.waiter_group = None
        waiter.previous_waiter = waiter.next_waiter = None
        self.count -= 1
        self.exclusive_count -= waiter.exclusive
        self.feed_waiter_count -= waiter.is_from_feed
        left_at: cython.double = get_time()
        self.waits.close_span(
            waiter.joined_at, left_at, waiter.sleeper.process_id, waiter.thread_id
        )
        self.waits.add(left_at - waiter.joined_at, 1)
        # Only a group's head has an unanswered wake-up, so a new head resets the status.
        group.loop_status = RESPONSIVE
        if group.head is not None:
            return
        if group is self.waiter_groups:
            self.waiter_groups = group.next
        else:
            previous: WaiterGroup = self.waiter_groups
            while previous.next is not group:
                previous = previous.next
            previous.next = group.next

    @cython.cfunc
    def get_first_waiter(self, max_loop_status: cython.int) -> Waiter:
        """Return the first waiter of the groups whose status is at most `max_loop_status`."""
        return cython.cast(Waiter, _find_first_waiter(self, max_loop_status))

    @cython.cfunc
    def find_blocker(self, waiter: Waiter) -> Waiter:
        """Return the waiter that must commit before `waiter`, or None if there is none."""
        first: Waiter = self.get_first_waiter(DELAYED if waiter.exclusive else RESPONSIVE)
        return None if first is waiter else first

    @cython.cfunc
    @cython.exceptval(check=False)
    def try_barge(self) -> cython.bint:
        """Return whether a running call may commit now. If so, charge the first waiter's budget."""
        if self.count == 0:
            return True
        if self.are_limits_suspended():
            return False
        first: cython.p_void = _find_first_waiter(self, RESPONSIVE)
        if first == cython.cast(cython.p_void, None):
            return True
        return not self.exclusive_count and _try_charge_budget(cython.cast(Waiter, first))

    @cython.cfunc
    @cython.exceptval(check=False)
    def are_limits_suspended(self) -> cython.bint:
        """Return whether a checkpoint is draining the feeds, which suspends the capacity limits.

        While they are suspended, any other producer commits at most one call per feed waiter.
        """
        return self.is_draining_feeds and self.feed_waiter_count > 0


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _find_first_waiter(wait_queue: WaitQueue, max_loop_status: cython.int) -> cython.p_void:
    """Return the result of `WaitQueue.get_first_waiter` as a borrowed reference.

    Reference counting would cost more than the search, which every barging call runs.
    """
    none: cython.p_void = cython.cast(cython.p_void, None)
    first: cython.p_void = none
    node: cython.p_void = cython.cast(cython.p_void, wait_queue.waiter_groups)
    while node != none:
        head: cython.p_void = cython.cast(cython.p_void, cython.cast(WaiterGroup, node).head)
        if cython.cast(WaiterGroup, node).loop_status <= max_loop_status and (
            first == none
            or cython.cast(Waiter, head).arrival_number < cython.cast(Waiter, first).arrival_number
        ):
            first = head
        node = cython.cast(cython.p_void, cython.cast(WaiterGroup, node).next)
    return first


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _try_charge_budget(waiter: Waiter) -> cython.bint:
    if waiter.barging_budget <= 0:
        return False
    waiter.barging_budget -= 1 if waiter.is_woken else UNREADY_WAITER_COST
    return True


@cython.cfunc
@cython.exceptval(-1, check=False)
def _traverse_wait_queue(
    wait_queue: cython.pointer[PyObject], visit: visitproc, argument: cython.p_void
) -> cython.int:
    """Visit the groups' references. Groups are untracked, since `join` allocates under the lock."""
    group = cython.cast(cython.pointer[PyObject], cython.cast(WaitQueue, wait_queue).waiter_groups)
    status: cython.int = 0
    while status == 0 and group != cython.NULL and cython.cast(object, group) is not None:
        loop = cython.cast(cython.pointer[PyObject], cython.cast(WaiterGroup, group).loop)
        head = cython.cast(cython.pointer[PyObject], cython.cast(WaiterGroup, group).head)
        tail = cython.cast(cython.pointer[PyObject], cython.cast(WaiterGroup, group).tail)
        status = visit(loop, argument) or visit(head, argument) or visit(tail, argument)
        group = cython.cast(cython.pointer[PyObject], cython.cast(WaiterGroup, group).next)
    return status


replace_traverse(WaitQueue, _traverse_wait_queue)
