"""The client's calls on one connection, and the routing of each reply to its caller.

One waiting thread at a time, the leader, reads the stream for all calls, so a single caller needs
no thread switch. While tasks wait and no thread does, a background thread leads. No Python code
runs while a thread leads, so a signal handler or a finalizer can itself make calls.
"""

from __future__ import annotations

from collections import deque

import cython
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tfqueues._kernels.waiting.sleeper import ThreadSleeper, get_time
from cython.cimports.tfqueues.remote._kernels.frames import Frame, make_message
from cython.cimports.tfqueues.remote._kernels.stream import NO_SPIN, SPIN_WITH_GIL, Stream

from tfqueues._kernels.waiting.sleeper import SIGNAL_CHECK_SECONDS
from tfqueues.remote import _protocol

CALL = cython.declare(cython.int, _protocol.CALL)
ATTEMPT = cython.declare(cython.int, _protocol.ATTEMPT)
RELEASE = cython.declare(cython.int, _protocol.RELEASE)
WELCOME = cython.declare(cython.int, _protocol.WELCOME)
WAKE = cython.declare(cython.int, _protocol.WAKE)
WAITING = cython.declare(cython.int, _protocol.WAITING)
CANCELLED = cython.declare(cython.int, _protocol.CANCELLED)
EXITING = cython.declare(cython.int, _protocol.EXITING)
PENDING = cython.declare(cython.int, _protocol.PENDING)
LOST = cython.declare(cython.int, _protocol.LOST)
HELD = cython.declare(cython.int, _protocol.HELD)
UNATTENDED = cython.declare(cython.int, _protocol.UNATTENDED)

# A leader checks for signals at this interval, and the background reader retries to lead.
LEADER_CHECK_SECONDS = cython.declare(cython.double, SIGNAL_CHECK_SECONDS)
# A follower retries to lead at this interval, in case a leader did not pass on its role.
FOLLOWER_CHECK_SECONDS = cython.declare(cython.double, 5.0)
# Before a call on a connection that has been idle this long, check that its owner still lives.
IDLE_SECONDS = cython.declare(cython.double, 0.001)
# Messages that can wait for later ones are sent once they have this size.
MAX_DEFERRED_BYTES = cython.declare(cython.Py_ssize_t, 4096)
# A larger result is released at once, instead of with the next request.
MAX_DEFERRED_RELEASE_BYTES = cython.declare(cython.Py_ssize_t, 64 << 10)

# IDs are unique in the process, because an owner keeps held results across reconnections.
_last_call_id = cython.declare(int64_t, 0)
_call_id_lock = cython.declare(object, object())


def _run_wakeups(wakeups: list) -> None:
    remaining = iter(wakeups)
    try:
        for wake in remaining:
            wake()
    except BaseException:  # A task that `wake` runs can raise Ctrl-C or `SystemExit`.
        _run_wakeups(list(remaining))
        raise


@cython.cclass
class Multiplexer:
    """The compiled base class of `Connection`."""

    stream = cython.declare(Stream, visibility="readonly")
    # The connection that has replaced this one, or None.
    successor = cython.declare(object, visibility="public")
    # The calls whose `RESTORE` the owner may have missed, if the connection is lost.
    undelivered_ids = cython.declare(object, visibility="readonly")
    is_welcomed = cython.declare(cython.bint, visibility="readonly")
    # The `EXITING` message of the owner process that sent the last `WELCOME`, or None.
    exit_message = cython.declare(object, visibility="public")
    calls: dict  # The calls that have no final reply, by ID.
    background_count: cython.Py_ssize_t  # Those of `calls` for which no thread will lead.
    has_leader: cython.bint
    has_reader: cython.bint
    followers: dict  # The sleepers of the threads that wait to lead, as an ordered set.
    reader_sleeper: ThreadSleeper
    # The owner may still be copying the arguments of the call that it has acknowledged last.
    last_request: Frame
    messages: list
    woken_calls: list
    flushing_loop: cython.p_void  # Identifies the event loop that is about to flush the stream.

    def __init__(self) -> None:
        self.stream = Stream()
        self.undelivered_ids = deque(maxlen=_protocol.MAX_CALLS)
        self.calls, self.followers, self.messages, self.woken_calls = {}, {}, [], []
        self.reader_sleeper = ThreadSleeper()

    @property
    def call_count(self) -> int:
        return len(self.calls)

    def start_reader(self) -> bool:
        """Start a thread that calls `run_reader_step` until the stream is closed, if possible."""
        raise NotImplementedError

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def ensure_reader(self) -> cython.bint:
        """Return whether a reader runs. A race or Ctrl-C can start a second, which is harmless."""
        if not self.has_reader and self.start_reader():
            self.has_reader = True
        return self.has_reader

    def is_open(self) -> bool:
        if not self.calls and get_time() > self.stream.drained_at + IDLE_SECONDS:
            self.try_lead(-1, NO_SPIN)
            self.pass_leadership()
        return self.stream.close_reason is None

    def close(self, reason: str) -> None:
        """Close the stream, and end the calls in progress."""
        self.stream.close(reason)
        self.end_lost_calls()
        self.deliver_wakeups()
        self.reader_sleeper.wake()

    def restore(self, call_id: int) -> None:
        """Make the owner undo the removal of a call's result, if it holds that result."""
        self.undelivered_ids.append(call_id)
        self.stream.send(_protocol.RESTORE, call_id)
        if self.successor is not None:
            self.successor.restore(call_id)

    def run_reader_step(self) -> None:
        if not (self.background_count or self.stream.is_blocked):
            self.pass_leadership()
            self.reader_sleeper.sleep(INFINITY, False)
        elif not self.try_lead(LEADER_CHECK_SECONDS, NO_SPIN):
            self.reader_sleeper.sleep(get_time() + LEADER_CHECK_SECONDS, False)

    def flush_deferred(self) -> None:
        self.flushing_loop = cython.NULL
        self.stream.flush()

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def flush_soon(self, loop: object) -> cython.int:
        """Flush once the tasks of `loop` that are ready have added their requests."""
        if loop is None or len(self.calls) == 1 or self.stream.unsent_bytes > MAX_DEFERRED_BYTES:
            return self.stream.flush()
        if self.flushing_loop != cython.cast(cython.p_void, loop):
            (getattr(loop, "call_soon", None) or loop.run_sync_soon)(self.flush_deferred)
            self.flushing_loop = cython.cast(cython.p_void, loop)
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def try_lead(self, seconds: cython.double, spin_mode: cython.int) -> cython.bint:
        """Route the replies, unless another thread leads. Wait only if `seconds` is at least 0."""
        with cython.critical_section(self):
            if self.has_leader:
                return False
            self.has_leader = True
        try:
            if seconds >= 0:
                self.stream.wait(seconds, True, spin_mode)
            self.stream.receive(self.messages)
            for message in self.messages:
                self.route_message(message)
            del self.messages[:]
        finally:
            with cython.critical_section(self):
                self.has_leader = False
        if self.stream.close_reason is not None:
            self.end_lost_calls()
            self.reader_sleeper.wake()
        if self.woken_calls:
            self.deliver_wakeups()
        return True

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def pass_leadership(self) -> cython.int:
        """If no thread leads, wake one that should."""
        sleeper: ThreadSleeper = None
        with cython.critical_section(self):
            if self.has_leader:
                return 0
            for sleeper in self.followers:  # noqa: B007
                break
        if sleeper is None and (self.background_count or self.stream.is_blocked):
            sleeper = self.reader_sleeper if self.ensure_reader() else None
        return 0 if sleeper is None else sleeper.wake()

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def route_message(self, message: Frame) -> cython.int:
        kind: cython.int = message.header.kind
        if kind == WELCOME:
            self.is_welcomed, self.exit_message = True, None
            self.stream.arena = self.stream.parser.arena if message.decode(False) else None
            return 0
        if kind == EXITING:
            self.exit_message = message
            return 0
        with cython.critical_section(self):
            call: RemoteCall = self.calls.get(message.header.call_id)
            if call is None:
                return 0
            if kind == WAKE:
                call.is_woken = True
            elif kind == WAITING:
                call.state, call.progress, call.replied_at = WAITING, message, get_time()
            else:
                call.reply = message
                self.last_request = call.request if self.stream.arena is not None else None
                return self.finish_call(call, kind)
            return self.notify_call(call)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def notify_call(self, call: RemoteCall) -> cython.int:
        """Called under the lock."""
        call.has_update = True
        if call.wake is not None:
            self.woken_calls.append(call)
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def finish_call(self, call: RemoteCall, state: cython.int) -> cython.int:
        """Called under the lock."""
        self.notify_call(call)
        del self.calls[call.key]
        call.state, call.request = state, None
        self.background_count -= call.is_in_background
        call.is_in_background = False
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def end_lost_calls(self) -> cython.int:
        call: RemoteCall
        for call in list(self.calls.values()):
            with cython.critical_section(self):
                if call.key in self.calls:
                    self.undelivered_ids.append(call.key)
                    call.was_running = call.state == PENDING and not self.stream.withdraw(
                        call.request
                    )
                    self.finish_call(call, LOST)
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def deliver_wakeups(self) -> cython.int:
        """Wake the callers of `woken_calls`, with one callback for each event loop."""
        calls: list = []
        wakeups_by_loop: dict = {}
        with cython.critical_section(self):
            calls.extend(self.woken_calls)
            del self.woken_calls[:]
        call: RemoteCall
        for call in calls:
            with cython.critical_section(self):
                wake, loop, call.wake = call.wake, call.loop, None
            if wake is not None:
                wakeups: list = wakeups_by_loop.get(loop)
                if wakeups is None:
                    wakeups = wakeups_by_loop[loop] = []
                wakeups.append(wake)
        try:
            _schedule_wakeups(wakeups_by_loop)
        except BaseException:
            _schedule_wakeups(wakeups_by_loop)  # Ctrl-C must not leave other callers asleep.
            raise
        return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def _schedule_wakeups(wakeups_by_loop: dict) -> cython.int:
    for loop, wakeups in wakeups_by_loop.items():
        if loop is None:
            _run_wakeups(wakeups)
        else:
            # A process whose callers are all threads does not import asyncio.
            from tfqueues.async_._sleepers import call_soon_on

            call_soon_on(loop, _run_wakeups, wakeups)
    return 0


@cython.final
@cython.cclass
class RemoteCall:
    """A context manager, in whose block `send` or the first wait sends the request.

    Leaving the block cancels an unfinished call. It releases the result, or if the block raised,
    makes the owner restore it. The class is compiled so that Ctrl-C cannot skip that. Entering has
    no effect, because CPython 3.14 can run a signal handler between `__enter__` and the block.
    """

    multiplexer = cython.declare(Multiplexer, visibility="readonly")
    call_id = cython.declare(int64_t, visibility="readonly")
    key: object  # `call_id` as an object.
    # `PENDING`, `LOST`, or the kind of the owner's reply to the last request or attempt.
    state = cython.declare(cython.int, visibility="readonly")
    is_woken = cython.declare(cython.bint, visibility="readonly")
    started_at = cython.declare(cython.double, visibility="readonly")
    request_bytes = cython.declare(cython.Py_ssize_t, visibility="readonly")
    request: Frame  # Keeps the arguments in the arena until the owner has finished with them.
    reply: Frame
    progress: Frame  # The last `WAITING`, which arrived at `replied_at`.
    replied_at: cython.double
    has_update: cython.bint  # A message has arrived since the last wait.
    wake: object
    loop: object
    is_in_background: cython.bint
    was_running: cython.bint  # The owner could commit the call when the connection was lost.
    is_sent: cython.bint
    is_cancelled: cython.bint
    is_revoked: cython.bint  # The owner will not run the pending request or attempt.
    is_closed: cython.bint

    def __cinit__(
        self,
        multiplexer: Multiplexer,
        request: tuple,
        flags: cython.int,
        tensors_as_arrays: cython.bint,
        loop: object,
    ) -> None:
        global _last_call_id
        with cython.critical_section(_call_id_lock):
            _last_call_id += 1
            self.call_id = _last_call_id
        self.multiplexer, self.key, self.loop, self.state = multiplexer, self.call_id, loop, PENDING
        self.request = make_message(
            CALL, flags, self.call_id, request, multiplexer.stream.arena, tensors_as_arrays
        )
        if loop is not None:  # The owner groups the waiters of each loop, as for local calls.
            address = cython.cast(cython.size_t, cython.cast(cython.p_void, loop))
            self.request.header.group = 1 + address % 65521
        self.request_bytes, self.started_at = self.request.nbytes, get_time()

    @property
    def wake_at(self) -> float:
        """In the state `WAITING`, the latest time for the next attempt."""
        return self.replied_at + self.decode_progress()[0]

    @cython.cfunc
    def decode_progress(self) -> tuple:
        with cython.critical_section(self.multiplexer):
            progress: Frame = self.progress
        return (0.0, 0) if progress is None else progress.decode(False)

    @property
    def may_have_completed(self) -> bool:
        if self.is_revoked:
            return False
        return self.was_running if self.state == LOST else self.state not in (WAITING, CANCELLED)

    @property
    def enqueued_count(self) -> int:
        return self.decode_progress()[1]

    def __enter__(self) -> RemoteCall:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self.close(error_type is None)

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def send(self) -> cython.int:
        """Send the request, unless it has been sent or the call has been closed."""
        if self.is_sent or self.is_closed:
            return 0
        multiplexer: Multiplexer = self.multiplexer
        request: Frame = self.request
        multiplexer.calls[self.key] = self
        self.is_sent = True
        if not request.header.flags & UNATTENDED:
            self.swap_request_word(0, self.call_id)
        multiplexer.stream.append(request)
        multiplexer.flush_soon(self.loop)
        if multiplexer.stream.close_reason is not None:
            multiplexer.end_lost_calls()
            multiplexer.deliver_wakeups()
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def swap_request_word(self, old: int64_t, new: int64_t) -> cython.bint:
        """A request cannot be revoked without an arena, or while another call uses its word."""
        stream: Stream = self.multiplexer.stream
        return stream.arena is not None and stream.arena.swap_request_word(self.call_id, old, new)

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def close(self, is_delivered: cython.bint) -> cython.int:
        """Leave the block. Only the first call has an effect."""
        if self.is_closed:
            return 0
        multiplexer: Multiplexer = self.multiplexer
        stream: Stream = multiplexer.stream
        with cython.critical_section(multiplexer):
            self.is_closed, self.wake = True, None
            state: cython.int = self.state
        if not self.is_sent:
            self.state, self.request = CANCELLED, None
            return 0
        if state in (PENDING, WAITING):
            self.cancel(0)
            multiplexer.restore(self.key)
            self.move_to_background()
        elif state == LOST or not self.reply.header.flags & HELD:
            return 0
        elif not is_delivered:
            multiplexer.restore(self.key)
        else:
            stream.append(make_message(RELEASE, 0, self.call_id, None, None, False))
            if (
                stream.unsent_bytes <= MAX_DEFERRED_BYTES
                and self.reply.nbytes <= MAX_DEFERRED_RELEASE_BYTES
            ):
                return 0
        while multiplexer.successor is not None:
            multiplexer = multiplexer.successor
        multiplexer.stream.flush()
        return multiplexer.pass_leadership()

    def attempt(self) -> None:
        """Ask the owner to retry a call in the state `WAITING`."""
        with cython.critical_section(self.multiplexer):
            if self.state != WAITING:
                return
            self.state, self.is_woken = PENDING, False
        self.swap_request_word(0, self.call_id)
        self.multiplexer.stream.append(make_message(ATTEMPT, 0, self.call_id, None, None, False))
        self.multiplexer.flush_soon(self.loop)

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def cancel(self, flags: cython.int) -> cython.int:
        """Ask the owner to end the call, unless it has finished. After `send`, any thread may."""
        multiplexer: Multiplexer = self.multiplexer
        if not (self.is_sent or flags):
            return self.close(False)
        self.send()
        with cython.critical_section(multiplexer):
            request: Frame = self.request
            if request is None or self.is_cancelled:
                return 0
            self.is_cancelled = True
        if flags or not multiplexer.stream.withdraw(request):
            if not flags:
                self.is_revoked = self.swap_request_word(self.call_id, -self.call_id)
                # Another thread may be sending the caller's arrays. This header follows them, so
                # the owner sees the flag if the caller goes on to overwrite an unsent byte.
                request.header.flags |= _protocol.ABANDONED
            multiplexer.stream.send(_protocol.CANCEL, self.key, None, flags)
            return multiplexer.stream.flush()
        self.swap_request_word(self.call_id, 0)
        with cython.critical_section(multiplexer):
            if self.key in multiplexer.calls:
                multiplexer.finish_call(self, CANCELLED)
                self.is_closed = True
        return multiplexer.deliver_wakeups()

    def decode_reply(self) -> object:
        """Return the value of the final reply."""
        return self.reply.decode(False)

    @cython.cfunc
    @cython.exceptval(check=False)
    def take_update(self) -> cython.bint:
        with cython.critical_section(self.multiplexer):
            has_update: cython.bint = self.has_update
            self.has_update = False
        return has_update

    @cython.cfunc
    @cython.exceptval(check=False)
    def move_to_background(self) -> cython.void:
        with cython.critical_section(self.multiplexer):
            if self.request is not None and not self.is_in_background:
                self.is_in_background = True
                self.multiplexer.background_count += 1

    def wait(self, seconds: cython.double) -> bool:
        """Block until a message for the call has arrived, and return False after `seconds`."""
        multiplexer: Multiplexer = self.multiplexer
        deadline: cython.double = get_time() + seconds
        sleeper: ThreadSleeper = None
        try:
            self.send()
            while not self.take_update():
                if seconds <= 0:
                    return False
                if not multiplexer.try_lead(min(seconds, LEADER_CHECK_SECONDS), SPIN_WITH_GIL):
                    sleeper = sleeper or ThreadSleeper()
                    self.follow(sleeper, min(seconds, FOLLOWER_CHECK_SECONDS))
                if not self.has_update:
                    PyErr_CheckSignals()
                    seconds = deadline - get_time()
            return True
        finally:
            multiplexer.pass_leadership()

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def follow(self, sleeper: ThreadSleeper, seconds: cython.double) -> cython.int:
        """Sleep until the leader has routed a message to this call, or has left."""
        multiplexer: Multiplexer = self.multiplexer
        wake = cython.cast(object, sleeper).wake
        with cython.critical_section(multiplexer):
            if self.has_update or not multiplexer.has_leader:
                return 0
            multiplexer.followers[sleeper] = None
            self.wake, self.loop = wake, None
        try:
            return sleeper.sleep(get_time() + seconds, False)
        finally:
            with cython.critical_section(multiplexer):
                self.wake = None
                del multiplexer.followers[sleeper]

    def spin(self) -> bool:
        """Poll briefly for the reply to the only call. Return whether a message has arrived."""
        self.send()
        if self.state == PENDING and len(self.multiplexer.calls) == 1 and not self.has_update:
            self.multiplexer.try_lead(0, SPIN_WITH_GIL)
            self.multiplexer.pass_leadership()
        return self.take_update()

    def watch(self, wake: object, loop: object) -> bool:
        """Return True if a message has arrived. Otherwise call `wake`, on `loop`, when one does.

        `wake` may be called more than once. Without a `loop`, any thread calls it.
        """
        self.send()
        with cython.critical_section(self.multiplexer):
            if self.has_update:
                self.has_update = False
                return True
            self.wake, self.loop = wake, loop
        self.move_to_background()
        if not self.multiplexer.ensure_reader():
            self.multiplexer.close("no thread could be started to receive replies")
        self.multiplexer.pass_leadership()
        return False


@cython.final
@cython.cclass
class CallGroup:
    """One block for several calls. Unlike an `ExitStack`, it has no code that Ctrl-C can skip."""

    calls: list

    def __cinit__(self) -> None:
        self.calls = []

    def __enter__(self) -> CallGroup:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        interruption = None
        call: RemoteCall
        for call in reversed(self.calls):
            try:
                call.close(error_type is None)
            except BaseException as closing_error:
                interruption = closing_error
        if interruption is not None:
            raise interruption

    def send(self, call: RemoteCall) -> RemoteCall:
        """Send `call` and return it. It is closed at the end of the block."""
        self.calls.append(call)
        call.send()
        return call

    def detach(self, call: RemoteCall) -> None:
        """Leave `call` open at the end of the block."""
        self.calls.remove(call)
