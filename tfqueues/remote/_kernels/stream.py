"""`Stream`: messages over a Unix or TCP socket, without a blocking send.

Any thread may send, flush, interrupt or close. One thread at a time waits and receives. Sending and
receiving run no Python code, so Ctrl-C cannot leave a frame half processed.
"""

import os
from weakref import WeakSet

import cython
from cython.cimports.cpython.time import PyTime_MonotonicRaw
from cython.cimports.libc.errno import EAGAIN, EINTR, errno
from cython.cimports.libc.stdint import int64_t
from cython.cimports.posix.unistd import close as close_descriptor
from cython.cimports.tfqueues._kernels.capi import sched_yield
from cython.cimports.tfqueues._kernels.waiting.gil import (
    acquire_gil,
    reacquire_gil,
    record_attempt,
    release_gil,
    release_gil_if_large,
    should_attempt,
)
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues.remote._kernels.frames import (
    READ_BUFFER_BYTES,
    WITHDRAWN,
    Frame,
    FrameParser,
    Header,
    make_message,
)
from cython.cimports.tfqueues.remote._kernels.socket_io import (
    MAX_VECTORS,
    MSG_DONTWAIT,
    POLLIN,
    POLLOUT,
    SHUT_RDWR,
    VectorList,
    add_vector,
    poll_descriptors,
    pollfd,
    receive_buffer,
    recv,
    send_vectors,
    shutdown,
)
from cython.cimports.tfqueues.remote._kernels.stream import (
    NO_SPIN,
    SPIN_WITH_GIL,
    eventfd_read,
    eventfd_t,
    eventfd_write,
)

# Waking a sleeping process takes longer than a small call, so a wait starts by polling.
SPIN_SECONDS = cython.declare(cython.double, 100e-6)
ATTEMPTS_PER_YIELD = cython.declare(cython.int, 8)
# If reacquiring the GIL takes this long, another thread is computing, and a client spins with it.
SLOW_REACQUIRE_SECONDS = cython.declare(cython.double, 0.002)
# `receive` returns after this time, even if more input is arriving.
MAX_RECEIVE_SECONDS = cython.declare(cython.double, 0.02)
MAX_WAIT_SECONDS = cython.declare(cython.double, 86400)

_streams = cython.declare(object, WeakSet())


def _close_inherited_streams() -> None:
    """An inherited socket would hide the parent's exit from the peer."""
    stream: Stream
    for stream in list(_streams):
        close_descriptor(stream.socket)
        close_descriptor(stream.event)
        stream.socket = stream.event = -1
        stream.close_reason = "the connection was inherited through a fork"


os.register_at_fork(after_in_child=_close_inherited_streams)


@cython.final
@cython.no_gc
@cython.cclass
class Stream:
    """One end of a connection. Messages that are sent before `attach` are buffered."""

    def __cinit__(self) -> None:
        self.socket = self.event = -1
        self.parser = FrameParser()
        self.event = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        _streams.add(self)

    def __dealloc__(self) -> None:
        close_descriptor(self.socket)
        close_descriptor(self.event)
        while self.first_unsent is not None:  # Freeing the linked list at once would recurse.
            frame: Frame = self.first_unsent
            self.first_unsent, frame.next = frame.next, None

    def attach(self, descriptor: cython.int) -> None:
        """Take ownership of a connected socket."""
        os.set_blocking(descriptor, False)
        with cython.critical_section(self):
            self.socket = descriptor
            if self.close_reason is not None:
                shutdown(descriptor, SHUT_RDWR)
        self.flush()
        self.interrupt()

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def close(self, reason: str) -> cython.int:
        """End the connection. The descriptors stay open, since other threads may be using them."""
        with cython.critical_section(self):
            if self.close_reason is None:
                self.close_reason = reason
                shutdown(self.socket, SHUT_RDWR)
        return self.interrupt()

    def describe_closure(self) -> str:
        detail = f" ({os.strerror(self.error_number)})" if self.error_number else ""
        return f"{self.close_reason}{detail}"

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def interrupt(self) -> cython.int:
        """End the current or next `wait`."""
        with cython.critical_section(self):
            if not self.is_interrupted:
                self.is_interrupted = True
                eventfd_write(self.event, 1)
        return 0

    def send(
        self, kind: cython.int, call_id: int64_t, value: object = None, flags: cython.int = 0
    ) -> Frame:
        """Buffer a message for the next `flush`, and return it."""
        message: Frame = make_message(kind, flags, call_id, value, self.arena, False)
        self.append(message)
        return message

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def append(self, message: Frame) -> cython.int:
        buffer_count: cython.Py_ssize_t = 0 if message.buffers is None else len(message.buffers)
        frame: Frame
        with cython.critical_section(self):
            for index in range(0 if self.close_reason is not None else buffer_count + 1):
                frame = message.buffers[index] if index < buffer_count else message
                if self.first_unsent is None:
                    self.first_unsent = frame
                else:
                    self.last_unsent.next = frame
                self.last_unsent = frame
                self.unsent_bytes += frame.unsent_size
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def withdraw(self, message: Frame) -> cython.bint:
        """Prevent the peer from receiving `message`. Return False if it is too late."""
        frame: Frame
        with cython.critical_section(self):
            header_size: cython.Py_ssize_t = cython.sizeof(Header)
            if self.is_flushing or message.unsent_size < header_size + message.data_size:
                return False
            message.header.kind = WITHDRAWN
            is_unsent: cython.bint = False
            for frame in message.buffers or ():
                if frame.header.kind:  # The later parts of a buffer have no header.
                    is_unsent = frame.unsent_size == header_size + frame.data_size
                if is_unsent:
                    self.unsent_bytes -= frame.unsent_size
                    frame.unsent_size, frame.payload = 0, None
        return True

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def flush(self) -> cython.int:
        """Write as much as the socket accepts. `wait` writes the rest."""
        return self.send_unsent(0)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def send_unsent(self, wait_events: cython.short) -> cython.int:
        """As `flush`. `wait_events` applies to spliced buffers, as in `send_vectors`."""
        output = cython.declare(VectorList)
        while True:
            with cython.critical_section(self):
                if self.first_unsent is None or self.is_flushing or self.socket < 0:
                    return 0
                if self.is_broken or self.close_reason is not None:
                    return 0
                self.is_flushing = True
                self.fill_vectors(cython.address(output))
            size: cython.Py_ssize_t = output.nbytes
            error_number: cython.int = 0
            thread_state: cython.p_void = release_gil_if_large(size)
            count: cython.Py_ssize_t = send_vectors(
                self.socket,
                cython.address(output),
                wait_events if output.has_spliced else 0,
                cython.address(error_number),
            )
            reacquire_gil(thread_state)
            self.remove_sent(count)
            with cython.critical_section(self):
                was_blocked: cython.bint = self.is_blocked
                self.progress_count += was_blocked and count > 0
                self.is_broken = error_number not in (0, EAGAIN, EINTR)
                self.is_blocked = count < size and not self.is_broken
                self.is_flushing = False
            if self.is_broken:
                shutdown(self.socket, SHUT_RDWR)  # `receive` finds the end after the last message.
            if count < size:
                return 0 if was_blocked else self.interrupt()

    @cython.cfunc
    @cython.exceptval(check=False)
    def fill_vectors(self, output: cython.pointer[VectorList]) -> cython.void:
        """Set `output` to the first unsent bytes."""
        output.count, output.nbytes, output.has_spliced = 0, 0, False
        frame: Frame = self.first_unsent
        while frame is not None and output.count < MAX_VECTORS - 1:
            header_size: cython.Py_ssize_t = max(frame.unsent_size - frame.data_size, 0)
            header_end = cython.cast(cython.p_char, cython.address(frame.header) + 1)
            add_vector(output, header_end - header_size, header_size, False)
            size: cython.Py_ssize_t = frame.unsent_size - header_size
            add_vector(output, frame.data + frame.data_size - size, size, frame.is_spliced)
            frame = frame.next

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def remove_sent(self, size: cython.Py_ssize_t) -> cython.int:
        frame: Frame
        while True:
            frame = None  # The last reference to a user's array is dropped outside the lock.
            with cython.critical_section(self):
                frame = self.first_unsent
                if frame is None:
                    return 0
                count: cython.Py_ssize_t = min(size, frame.unsent_size)
                size -= count
                frame.unsent_size -= count
                self.unsent_bytes -= count
                if frame.unsent_size:
                    return 0
                self.first_unsent, frame.next = frame.next, None
                if self.first_unsent is None:
                    self.last_unsent = None

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def spin(self) -> cython.bint:
        """Try to receive for a short time. Return whether input, or its end, has arrived."""
        size: cython.Py_ssize_t = 0
        target: cython.p_char = self.parser.get_target(cython.address(size))
        now: cython.double = PyTime_MonotonicRaw() * 1e-9
        deadline: cython.double = now + SPIN_SECONDS
        attempt_count: cython.int = 0
        while now < deadline and not self.is_interrupted:
            if attempt_count % ATTEMPTS_PER_YIELD == 0:
                sched_yield()  # The peer may be waiting for this core.
            attempt_count += 1
            count: cython.Py_ssize_t = recv(self.socket, target, size, MSG_DONTWAIT)
            if count > 0:
                self.parser.advance(target, count)
                self.progress_count += 1
                self.has_prefetched = count < size
                self.drained_at = now if count < size else self.drained_at
            if count >= 0 or errno != EAGAIN:
                return record_attempt(cython.address(self.spin_backoff), True)
            now = PyTime_MonotonicRaw() * 1e-9
        return record_attempt(cython.address(self.spin_backoff), False)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def wait(
        self, seconds: cython.double, reads: cython.bint, spin_mode: cython.int
    ) -> cython.bint:
        """Flush, and wait for input, buffer space, `interrupt` or a signal.

        Returns whether to call `receive`. Without `reads`, only blocked output makes it wait.
        """
        wait_events: cython.short = (POLLOUT | (POLLIN if reads else 0)) if seconds > 0 else 0
        self.send_unsent(wait_events)
        if self.close_reason is not None or not (reads or self.is_blocked):
            return True
        spins: cython.bint = (
            spin_mode != NO_SPIN
            and reads
            and not (self.is_blocked or self.is_interrupted or self.parser.remaining_buffer_bytes)
            and self.socket >= 0
            and should_attempt(cython.address(self.spin_backoff))
        )
        is_gil_kept: cython.bint = spin_mode == SPIN_WITH_GIL and spins
        if is_gil_kept and not should_attempt(cython.address(self.release_backoff)):
            if self.spin():
                return True
            spins = False
        descriptors = cython.declare(pollfd[2])
        events: cython.short = (POLLIN if reads else 0) | (POLLOUT if self.is_blocked else 0)
        descriptors[0] = pollfd(self.socket, events, 0)
        descriptors[1] = pollfd(self.event, POLLIN, 0)
        thread_state: cython.p_void = release_gil()
        if spins and self.spin():
            descriptors[0].revents = POLLIN
        else:
            poll_descriptors(descriptors, 2, max(0.0, min(seconds, MAX_WAIT_SECONDS)))
        ready_at: cython.double = PyTime_MonotonicRaw() * 1e-9
        acquire_gil(thread_state)
        is_fast: cython.bint = get_time() - ready_at < SLOW_REACQUIRE_SECONDS
        record_attempt(cython.address(self.release_backoff), is_fast)
        if descriptors[1].revents:
            value: eventfd_t = 0
            with cython.critical_section(self):
                eventfd_read(self.event, cython.address(value))
                self.is_interrupted = False
        if descriptors[0].revents & POLLOUT:
            self.send_unsent(wait_events)
        return descriptors[0].revents & ~POLLOUT != 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def receive(self, messages: list) -> cython.int:
        """Append the messages that have arrived. The end of the input closes the stream."""
        parser: FrameParser = self.parser
        size: cython.Py_ssize_t = 0
        count: cython.Py_ssize_t
        now: cython.double = get_time()
        deadline: cython.double = now + MAX_RECEIVE_SECONDS
        has_prefetched: cython.bint = self.has_prefetched
        self.has_prefetched = False
        parser.parse(messages)
        if has_prefetched and parser.problem is None:
            return 0
        while self.socket >= 0 and self.close_reason is None and now < deadline:
            target: cython.p_char = parser.get_target(cython.address(size))
            thread_state: cython.p_void = cython.NULL
            if size > READ_BUFFER_BYTES:
                thread_state = release_gil_if_large(size)
                count = receive_buffer(self.socket, target, size)
            else:
                count = recv(self.socket, target, size, MSG_DONTWAIT)
            error_number: cython.int = errno if count < 0 else 0
            reacquire_gil(thread_state)
            if count > 0:
                self.progress_count += 1
                parser.advance(target, count)
                parser.parse(messages)
            if parser.problem is not None:
                self.close(parser.problem)
            elif count <= 0 and error_number not in (EAGAIN, EINTR):
                self.error_number = error_number
                self.close("the connection was closed")
            elif count < size:
                self.drained_at = now
                break
            now = get_time()
        return 0
