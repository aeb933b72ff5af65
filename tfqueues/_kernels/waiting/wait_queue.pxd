from libc.stdint cimport int64_t

from tfqueues._kernels.waiting.metrics cimport Meter
from tfqueues._kernels.waiting.sleeper cimport Sleeper

cdef class WaiterGroup

cdef class Waiter:
    cdef Sleeper sleeper
    cdef WaiterGroup waiter_group  # None unless the waiter is queued.
    cdef Waiter previous_waiter  # The neighbors in `waiter_group`.
    cdef Waiter next_waiter
    cdef int64_t arrival_number  # Negative if the waiter joined at the head.
    cdef double joined_at  # The time of `WaitQueue.join`.
    cdef unsigned long thread_id
    cdef int barging_budget  # When this reaches 0, running calls may no longer barge.
    cdef bint exclusive  # No call may barge past this waiter. Constant while queued.
    cdef bint is_from_feed  # The call enqueues an item of a feed. Constant while queued.
    cdef bint is_woken  # The waiter was woken after its last attempt.
    cdef double woken_at  # Set only for waiters on an event loop.
    cdef Py_ssize_t requested_size  # Elements for a consumer, or bytes for a producer.

cdef class WaiterGroup:
    cdef object loop
    cdef Waiter head
    cdef Waiter tail
    cdef WaiterGroup next
    cdef int loop_status

cdef class WaitQueue:
    cdef WaiterGroup waiter_groups
    cdef readonly Py_ssize_t count
    cdef Py_ssize_t exclusive_count
    cdef Py_ssize_t feed_waiter_count
    cdef bint is_draining_feeds  # A checkpoint is waiting for the feeds' waiters to commit.
    cdef int64_t arrival_count
    cdef Meter waits

    cdef int join(self, Waiter waiter, bint at_head) except? -1
    cdef void leave(self, Waiter waiter) noexcept
    cdef Waiter get_first_waiter(self, int max_loop_status)
    cdef Waiter find_blocker(self, Waiter waiter)
    cdef bint try_barge(self) noexcept
    cdef bint are_limits_suspended(self) noexcept

cdef enum LoopStatus:
    RESPONSIVE
    DELAYED  # A wake-up has been unanswered for `WAKEUP_TIMEOUT_SECONDS`.
    UNRESPONSIVE  # The loop is stopped, or has exceeded `EXCLUSIVE_WAKEUP_TIMEOUT_SECONDS`.
