cimport cython
from libc.stdint cimport int64_t

from tfqueues._kernels.waiting.sleeper cimport Sleeper
from tfqueues.remote._kernels.frames cimport Frame
from tfqueues.remote._kernels.stream cimport Stream

@cython.final
cdef class ServerCall(Sleeper):
    cdef Stream stream
    cdef list ready_ids
    cdef object call_id
    cdef int flags
    cdef Py_ssize_t nbytes
    cdef object resource
    cdef object call  # A `Call`, or a `BatcherCall`, which has the same methods.
    cdef bint is_reservation
    cdef bint is_leased
    cdef bint ends_with_connection
    cdef tuple restore  # The `restore` of its `ServerMethod`, `args` and `kwargs`, or None.

@cython.final
cdef class CallHandler:
    cdef Stream stream
    cdef long process_id
    cdef dict waiting_calls
    cdef Py_ssize_t waiting_bytes
    cdef Py_ssize_t unattended_count
    cdef list ready_ids  # The unattended calls that any thread has woken.
    cdef double wake_at  # The latest time for the next `run_unattended_calls`.
    cdef dict waiter_groups
    cdef dict replies  # The held replies, which own their blocks of the arena.
    cdef dict restorers  # What undoes the removal of each held result.
    cdef dict reservations
    cdef object leases  # A `WeakSet` of the leases that end with the connection.

    cdef int start_call(self, Frame message, object call_id, object request) except -1
    cdef bint try_early_acknowledgement(self, ServerCall entry, tuple args, dict kwargs) except -1
    cdef int attempt_call(self, object call_id, bint is_new) except -1
    cdef int run_unattended_calls(self) except -1
    cdef int send_result(self, ServerCall entry, object result) except -1
    cdef int send_leased_result(self, ServerCall entry, object value, object lease) except -1
    cdef int reply(self, object call_id, int kind, object value, bint is_held) except -1
    cdef int fail_call(self, object call_id, object error) except -1
    cdef int cancel_call(self, object call_id) except -1
    cdef bint abandon_call(self, object call_id, object error) except -1
    cdef int remove_waiting_call(self, ServerCall entry) except -1
    cdef int end_hold(self, object call_id, bint is_delivered) except -1
    cdef int close(self) except -1
