"""The double buffer of a `Writer`: producers fill one packer while the other is being sent."""

from __future__ import annotations

import cython
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tfqueues._kernels.waiting.resource import (
    Call,
    Resource,
    check_process,
    to_timeout_seconds,
)
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues.resources.queues._kernels.packing import Packer

from tfqueues.errors import CancelledError

# Maximum time that an element waits in the buffer for more elements to be sent with.
LINGER_SECONDS = cython.declare(cython.double, 0.001)


@cython.final
@cython.cclass
class WriteBuffer(Resource):
    """Two packers. The producers are the writer's callers, and the consumer is its sender."""

    active_packer: Packer
    standby_packer: Packer
    max_rows: cython.Py_ssize_t
    max_bytes = cython.declare(cython.Py_ssize_t, visibility="public")
    # A producer is writing into `active_packer`, outside the lock.
    is_writing: cython.bint
    first_write_time: cython.double
    # The total numbers of elements that were written, passed to the sender, and acknowledged.
    accepted = cython.declare(int64_t, visibility="readonly")
    taken_count: int64_t
    acknowledged = cython.declare(int64_t, visibility="readonly")
    # A flush waits for this many elements to be acknowledged, so they are sent without delay.
    flush_target_count: int64_t
    # A caller has received `failure`, with the count of acknowledged elements.
    has_raised = cython.declare(cython.bint, visibility="readonly")

    def __init__(
        self,
        display_name: str,
        first_packer: Packer,
        second_packer: Packer,
        max_rows: int,
        max_bytes: int,
    ) -> None:
        Resource.__init__(self, display_name)
        self.active_packer, self.standby_packer = first_packer, second_packer
        self.max_rows, self.max_bytes = max_rows, max_bytes

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_full(self) -> cython.bint:
        return (
            self.active_packer.count >= self.max_rows or self.active_packer.nbytes >= self.max_bytes
        )

    @cython.cfunc
    def write_when_ready(self, value: object, is_batch: cython.bint, timeout: object) -> object:
        check_process(self)
        if timeout is not None:
            to_timeout_seconds(timeout)
        with cython.critical_section(self.lock):
            is_admitted: cython.bint = (
                not (self.closed or self.is_writing or self.is_full())
                and self.producers.try_barge()
            )
            self.is_writing |= is_admitted
        if is_admitted:
            return self.write(value, is_batch)
        call: WriteCall = WriteCall.__new__(WriteCall)
        call.resource = call.write_buffer = self
        call.wait_queue = self.producers
        call.value, call.is_batch = value, is_batch
        return call.run(timeout)

    @cython.cfunc
    def write(self, value: object, is_batch: cython.bint) -> object:
        """Pack `value`. Only the producer that set `is_writing` calls this."""
        previous_count: cython.Py_ssize_t = self.active_packer.count
        try:
            if is_batch:
                self.active_packer.add_many(value)
            else:
                self.active_packer.add(value)
        finally:
            with cython.critical_section(self.lock):
                self.is_writing = False
                self.accepted += self.active_packer.count - previous_count
                if previous_count == 0:
                    self.first_write_time = get_time()
                self.notify()
            if self.first_to_wake is not None:
                self.send_wakeups()

    def take_packer(self) -> object:
        """Wait for a packer that is due to be sent, and return it, or None after `close`."""
        call: TakePackerCall = TakePackerCall.__new__(TakePackerCall)
        call.resource = call.write_buffer = self
        call.wait_queue = self.consumers
        return call.run(None)

    def acknowledge(self, count: int64_t) -> None:
        with cython.critical_section(self.lock):
            self.acknowledged += count
            self.notify()
        self.send_wakeups()

    def close(self, failure: object) -> None:
        """Stop sending. Only the `failure` of the earliest call is kept."""
        with cython.critical_section(self.lock):
            if not self.closed:
                self.closed, self.failure = True, failure
            self.notify()
        self.send_wakeups()

    @cython.cfunc
    def make_closed_error(self) -> object:
        error = self.failure or CancelledError(f"{self.display_name} is closed.")
        vars(error)["enqueued"] = self.acknowledged
        self.has_raised = True
        return error.with_traceback(None)


@cython.final
@cython.cclass
class WriteCall(Call):
    """Waits for exclusive access to a packer that is not full."""

    write_buffer: WriteBuffer
    value: object
    is_batch: cython.bint
    is_admitted: cython.bint

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        write_buffer: WriteBuffer = self.write_buffer
        return (
            0
            if write_buffer.closed or not (write_buffer.is_writing or write_buffer.is_full())
            else INFINITY
        )

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return self.write_buffer.closed

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        self.is_admitted = not self.write_buffer.closed
        self.write_buffer.is_writing |= self.is_admitted
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def withdraw(self) -> cython.void:
        if self.is_admitted:
            self.is_admitted = self.write_buffer.is_writing = False
        self.leave_wait_queue()

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return "for free capacity in the queue"

    @cython.ccall
    def result(self) -> object:
        if not self.is_admitted:
            raise self.write_buffer.make_closed_error()
        self.is_admitted = False
        return self.write_buffer.write(self.value, self.is_batch)


@cython.final
@cython.cclass
class TakePackerCall(Call):
    """Waits until the elements being buffered are due, and then swaps the packers."""

    write_buffer: WriteBuffer
    packer: Packer

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        write_buffer: WriteBuffer = self.write_buffer
        if write_buffer.closed:
            return 0
        if write_buffer.is_writing or write_buffer.active_packer.count == 0:
            return INFINITY
        return (
            0
            if write_buffer.is_full() or write_buffer.flush_target_count > write_buffer.taken_count
            else write_buffer.first_write_time + LINGER_SECONDS
        )

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        write_buffer: WriteBuffer = self.write_buffer
        if not write_buffer.closed:
            self.packer = write_buffer.active_packer
            write_buffer.active_packer, write_buffer.standby_packer = (
                write_buffer.standby_packer,
                write_buffer.active_packer,
            )
            write_buffer.taken_count = write_buffer.accepted
        return True

    @cython.ccall
    def result(self) -> object:
        return self.packer


@cython.final
@cython.cclass
class FlushCall(Call):
    """Waits until `count` elements in total have been acknowledged."""

    write_buffer: WriteBuffer
    count: int64_t

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        return (
            0
            if self.write_buffer.closed or self.write_buffer.acknowledged >= self.count
            else INFINITY
        )

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return True

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        pending_count: int64_t = self.count - self.write_buffer.acknowledged
        return f"for the queue to accept its last {pending_count} elements"

    @cython.ccall
    def result(self) -> object:
        if self.write_buffer.acknowledged < self.count:
            raise self.write_buffer.make_closed_error()


@cython.cclass
class WriterCore:
    """The compiled methods of `Writer`."""

    _store = cython.declare(WriteBuffer, visibility="readonly")

    def __cinit__(self, write_buffer: WriteBuffer, *subclass_args: object) -> None:
        self._store = write_buffer

    def enqueue(self, vals: object, timeout: object = None) -> object:
        """Validate one element, and copy it into the writer's buffer.

        The call blocks only while the buffer is full or another thread is writing to it.

        Args:
            vals: The element, with the structure of the queue's elements.
            timeout: Maximum seconds to wait for the buffer, or None for no limit.

        Raises:
            InvalidArgumentError: If `vals` does not match the queue's structure or shapes.
            DeadlineExceededError: If `timeout` expires.
            CancelledError: If the writer is closed, or an earlier element met a closed queue.
            UnavailableError: If the owner process was lost while earlier elements were sent.
        """
        return self._store.write_when_ready(vals, False, timeout)

    def enqueue_many(self, vals: object, timeout: object = None) -> object:
        """Validate a batch, and copy either all its rows or none into the writer's buffer.

        Args:
            vals: The elements, stacked along the leading axis of each component.
            timeout: Maximum seconds to wait for the buffer, or None for no limit.

        Raises:
            InvalidArgumentError: If `vals` does not match the queue's structure or shapes.
            DeadlineExceededError: If `timeout` expires.
            CancelledError: If the writer is closed, or an earlier element met a closed queue.
            UnavailableError: If the owner process was lost while earlier elements were sent.
        """
        return self._store.write_when_ready(vals, True, timeout)

    def flush(self, timeout: object = None) -> object:
        """Wait until the queue has accepted every element that was written before this call.

        Args:
            timeout: Maximum seconds to wait, or None for no limit.

        Raises:
            DeadlineExceededError: If `timeout` expires. The writer continues to send.
            CancelledError: If the queue or the writer was closed before that.
            UnavailableError: If the owner process has ended or has freed the queue.
        """
        write_buffer: WriteBuffer = self._store
        check_process(write_buffer)
        call: FlushCall = FlushCall.__new__(FlushCall)
        call.resource = call.write_buffer = write_buffer
        call.wait_queue = write_buffer.producers
        with cython.critical_section(write_buffer.lock):
            call.count = write_buffer.flush_target_count = write_buffer.accepted
        return call.run(timeout)
