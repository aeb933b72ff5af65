"""`Inbox`: reads ahead of a client's requests, so that a cancellation can overtake them."""

from collections import deque

import cython
from cython.cimports.libc.math import INFINITY
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues.remote._kernels.frames import Frame
from cython.cimports.tfqueues.remote._kernels.stream import NO_SPIN, SPIN, Stream
from cython.cimports.tfqueues.remote._server._kernels.call_handler import CallHandler

from tfqueues._kernels.waiting.gil import set_gil_kept
from tfqueues.remote import _protocol

CALL = cython.declare(cython.int, _protocol.CALL)
ATTEMPT = cython.declare(cython.int, _protocol.ATTEMPT)
CANCEL = cython.declare(cython.int, _protocol.CANCEL)
RELEASE = cython.declare(cython.int, _protocol.RELEASE)
RESTORE = cython.declare(cython.int, _protocol.RESTORE)
UNATTENDED = cython.declare(cython.int, _protocol.UNATTENDED)
ABANDONED = cython.declare(cython.int, _protocol.ABANDONED)
ZERO_COPY = cython.declare(cython.int, _protocol.ZERO_COPY)

# While this many bytes of replies are unsent, the owner neither reads nor starts requests.
MAX_UNSENT_BYTES = cython.declare(cython.Py_ssize_t, 8 << 20)
# The owner reads ahead until it has this many bytes, counting at least the minimum per message.
MAX_INBOX_BYTES = cython.declare(cython.Py_ssize_t, 64 << 20)
MIN_MESSAGE_BYTES = cython.declare(cython.Py_ssize_t, 256)
# A call commits only if the socket was drained within this time. A client waits far longer after
# it has sent `CANCEL`, so an owner that was suspended meanwhile finds that message first.
MAX_INPUT_AGE_SECONDS = cython.declare(cython.double, 0.002)
# After this many messages, other threads can take the GIL.
MAX_MESSAGES_PER_STEP = cython.declare(cython.Py_ssize_t, 128)


@cython.final
@cython.cclass
class Inbox:
    """Passes the messages of one connection to its `CallHandler`. One thread uses it."""

    stream: Stream
    handler: CallHandler
    messages: object
    received: list
    nbytes: cython.Py_ssize_t
    cancelled_ids: set  # The calls whose `CANCEL` is in `messages`.

    def __init__(self, stream: Stream) -> None:
        self.stream, self.messages, self.received, self.cancelled_ids = stream, deque(), [], set()

    def wait_for_message(self) -> object:
        """Remove and return the next message, or return None if the connection ends first."""
        while not self.nbytes and self.stream.close_reason is None:
            self.stream.wait(INFINITY, True, NO_SPIN)
            self.receive_messages()
        return self.pop_message() if self.nbytes else None

    def start(self, process_id: int, restorers: dict) -> None:
        self.handler = CallHandler(self.stream, process_id, restorers)

    def close(self) -> None:
        self.handler.close()

    def handle_messages(self) -> bool:
        """Wait for work and do some of it. Return False once the connection has ended."""
        stream, handler = self.stream, self.handler
        is_open: cython.bint = stream.close_reason is None
        is_reading: cython.bint = stream.unsent_bytes < MAX_UNSENT_BYTES or not is_open
        if (self.nbytes and is_reading) or handler.ready_ids:
            self.refresh_input()
        else:
            # An unattended call waits for another thread, which may need this thread's core.
            spin_mode: cython.int = NO_SPIN if handler.unattended_count else SPIN
            if stream.wait(handler.wake_at - get_time(), is_reading, spin_mode):
                self.receive_messages()
        for _ in range(MAX_MESSAGES_PER_STEP):
            if not self.nbytes or (stream.unsent_bytes >= MAX_UNSENT_BYTES and is_open):
                break
            message: Frame = self.pop_message()
            if message.header.kind == ATTEMPT or (
                message.buffers is not None and not message.header.flags & UNATTENDED
            ):
                self.handle_without_gil_release(message)
            else:
                self.handle_message(message)
        handler.run_unattended_calls()
        stream.flush()
        return self.nbytes > 0 or stream.close_reason is None

    @cython.cfunc
    def pop_message(self) -> Frame:
        message: Frame = self.messages.popleft()
        self.nbytes -= max(message.nbytes, MIN_MESSAGE_BYTES)
        return message

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def receive_messages(self) -> cython.int:
        self.stream.receive(self.received)
        message: Frame
        for message in self.received:
            self.messages.append(message)
            self.nbytes += max(message.nbytes, MIN_MESSAGE_BYTES)
            if message.header.kind == CANCEL and not message.header.flags & _protocol.AFTER_ATTEMPT:
                self.cancelled_ids.add(message.header.call_id)
        del self.received[:]
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def refresh_input(self) -> cython.int:
        """Send the replies so far, and look for cancellations, unless that was done just now."""
        if get_time() > self.stream.drained_at + MAX_INPUT_AGE_SECONDS:
            self.stream.flush()
            if self.nbytes < MAX_INBOX_BYTES:
                self.receive_messages()
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def claim_request(self, message: Frame, call_id: object) -> cython.bint:
        """Return whether a `CALL` or an `ATTEMPT` may run, because it has not been cancelled."""
        self.refresh_input()
        is_revocable = self.stream.arena is not None and not message.header.flags & UNATTENDED
        if is_revocable and not self.stream.arena.claim_request(message.header.call_id):
            return False
        return not (message.header.flags & ABANDONED or call_id in self.cancelled_ids)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def handle_without_gil_release(self, message: Frame) -> cython.int:
        """Keep the GIL from the commit to the reply, or the client might time out in between."""
        set_gil_kept(True)
        try:
            self.handle_message(message)
        finally:
            set_gil_kept(False)
        return self.stream.flush()

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def handle_message(self, message: Frame) -> cython.int:
        kind: cython.int = message.header.kind
        call_id: object = message.header.call_id
        if kind == CALL:
            try:
                request = message.decode(message.header.flags & ZERO_COPY)
            except BaseException as error:
                self.claim_request(message, call_id)
                return self.handler.fail_call(call_id, error)
            if not self.claim_request(message, call_id):
                return self.handler.reply(call_id, _protocol.CANCELLED, None, False)
            return self.handler.start_call(message, call_id, request)
        if kind == RELEASE and not message.header.call_id:
            self.handler.restorers.clear()
        if kind in (RELEASE, RESTORE):
            return self.handler.end_hold(call_id, kind == RELEASE)
        if kind == ATTEMPT:
            return self.claim_request(message, call_id) and self.handler.attempt_call(
                call_id, False
            )
        if kind != CANCEL:
            raise ConnectionAbortedError(f"A message has the unknown kind {kind}.")
        self.cancelled_ids.discard(call_id)
        return self.handler.cancel_call(call_id)
