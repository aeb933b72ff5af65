from tfqueues._kernels.waiting.wait_queue cimport WaitQueue, Waiter
from tfqueues._kernels.waiting.metrics cimport Meter
from tfqueues._kernels.waiting.sleeper cimport Sleeper

cdef class Call

cdef class Resource:
    cdef object lock
    cdef readonly str display_name
    cdef int fork_count  # The value of the global `fork_count` when the resource was created.
    cdef readonly WaitQueue producers
    cdef readonly WaitQueue consumers
    cdef readonly double created_at
    cdef readonly Meter producer_waits
    cdef readonly Meter consumer_waits
    cdef object __weakref__
    cdef Call first_to_wake  # Linked list of the wake-ups that `send_wakeups` has yet to send.
    cdef Call last_to_wake
    cdef readonly bint closed
    cdef readonly object failure  # The exception that the resource was closed with, or None.

    cdef tuple get_wait_queues(self)
    cdef void notify(self) noexcept
    cdef void notify_wait_queue(self, WaitQueue wait_queue) noexcept
    cdef void wake(self, Call call) noexcept
    cdef int send_wakeups(self) except? -1
    cdef int handle_inactive_loop(self, Call call, int status) except? -1
    cpdef int close_immediately(self, object failure) except? -1
    cdef void on_close(self, object failure) noexcept
    cdef int after_close(self) except? -1
    cdef object make_closed_error(self)

cdef class Call(Waiter):
    cdef Resource resource
    cdef WaitQueue wait_queue
    cdef Call next_to_wake
    cdef bint has_pending_wakeup
    cdef double deadline
    cdef bint is_expired  # `deadline` has passed, so this is the last attempt.
    cdef double expected_ready_time  # When the call expects to be ready without a wake-up.
    # The call is timing an earlier waiter whose loop may never run.
    cdef bint is_monitoring_blocker
    cdef readonly double wake_at  # The latest time for the next attempt.

    cdef int prepare(self) except? -1
    cdef double get_ready_time(self) noexcept
    cdef bint is_order_independent(self) noexcept
    cdef bint may_barge(self) noexcept
    cdef int commit(self) except? -1
    cdef int after_commit(self) except? -1
    cdef void withdraw(self) noexcept
    cdef str describe_wait_condition(self)
    cpdef object result(self)
    cpdef int abandon(self, object error) except? -1

    cpdef bint attempt(self, Sleeper sleeper) except? -1
    cdef bint try_commit(self) except? -1
    cdef bint may_commit(self) except? -1
    cdef int acquire_exclusive_access(self) except? -1
    cdef void leave_wait_queue(self) noexcept
    cpdef object run(self, object timeout)

cdef class NonBlockingTimeout:
    cdef readonly object timeout

cdef Py_ssize_t to_count(object value, str parameter_name, Py_ssize_t minimum) except? -1
cdef double to_timeout_seconds(object timeout) except? -1

cdef int fork_count
cdef int raise_fork_error(Resource resource) except -1
cdef int raise_uninitialized_error(str noun) except -1

cdef inline int check_process(Resource resource) except -1:
    return 0 if resource.fork_count == fork_count else raise_fork_error(resource)

cdef inline int check_store(Resource store, str noun) except -1:
    return raise_uninitialized_error(noun) if store is None else check_process(store)

cdef class BroadcastResource(Resource):
    pass

cdef class ConditionWait(Call):
    pass
