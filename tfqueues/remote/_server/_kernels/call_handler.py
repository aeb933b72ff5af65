"""The server-side state of one connection's calls. No method of `CallHandler` ever sleeps."""

import itertools
from functools import partial
from weakref import WeakSet

import cython
from cython.cimports.libc.math import INFINITY
from cython.cimports.tfqueues._kernels.waiting.resource import Call, NonBlockingTimeout
from cython.cimports.tfqueues._kernels.waiting.sleeper import Sleeper, get_time
from cython.cimports.tfqueues.remote._kernels.frames import Frame, make_message
from cython.cimports.tfqueues.remote._kernels.stream import Stream

from tfqueues._kernels.waiting.gil import set_gil_kept
from tfqueues._kernels.waiting.sleeper import LOOP_CLOSED
from tfqueues._transport.exceptions import serialize_exception
from tfqueues.async_._batcher.remote_call import BatcherCall
from tfqueues.errors import AbortedError, OpError, ResourceExhaustedError
from tfqueues.remote import _protocol
from tfqueues.remote._kernels.queue_calls import count_enqueued, list_serials
from tfqueues.remote._server.methods import get_server_methods
from tfqueues.remote._server.registry import (
    describe_name,
    get_resource,
    is_resource,
    register_child_resource,
)
from tfqueues.resources.queues._kernels.enqueue import try_enqueue_and_acknowledge

RESULT = cython.declare(cython.int, _protocol.RESULT)
UNATTENDED = cython.declare(cython.int, _protocol.UNATTENDED)
WITH_SERIALS = cython.declare(cython.int, _protocol.WITH_SERIALS)
SPLICED = cython.declare(cython.int, _protocol.SPLICED)
HELD = cython.declare(cython.int, _protocol.HELD)
MAX_CALLS = cython.declare(cython.Py_ssize_t, _protocol.MAX_CALLS)
PUBLISH = cython.declare(object, _protocol.PUBLISH)
RESERVE = cython.declare(object, _protocol.RESERVE)

# Finding the unattended calls that are due takes linear time, so it runs at most this often.
TIMER_RESOLUTION_SECONDS = cython.declare(cython.double, 0.005)
# A larger element is acknowledged before it is copied, so that its producer prepares the next.
MIN_EARLY_ACKNOWLEDGEMENT_BYTES = cython.declare(cython.Py_ssize_t, 12 << 10)
# From this size on, one copy from the socket is faster than two copies through the arena.
MIN_LOCALLY_SPLICED_BYTES = cython.declare(cython.Py_ssize_t, 1 << 20)

# A smaller call is exempt from the limit on bytes, since it may be the one that frees capacity.
MIN_LIMITED_BYTES = cython.declare(cython.Py_ssize_t, 4096)

# Orders the restored results by their removal, ahead of the elements that were never removed.
# Each step leaves room for the rows of a batch.
_restore_serials = cython.declare(object, itertools.count(-(1 << 62), 1 << 20))


@cython.final
@cython.cclass
class ServerCall(Sleeper):
    """A client's call. `loop` identifies its event loop or thread, unless the call is unattended.

    As with a local event loop, other calls may skip a client that is slow to respond.
    """

    @cython.ccall
    @cython.exceptval(-1)
    def wake(self) -> cython.int:
        if self.flags & UNATTENDED:
            self.ready_ids.append(self.call_id)
            return self.stream.interrupt()
        self.stream.send(_protocol.WAKE, self.call_id)
        self.stream.flush()
        return 0 if self.stream.close_reason is None else LOOP_CLOSED

    def acknowledge(self) -> None:
        self.stream.append(make_message(RESULT, 0, self.call_id, None, None, False))
        self.stream.flush()
        set_gil_kept(False)


@cython.final
@cython.cclass
class CallHandler:
    """Runs the calls of one client, and sends their replies. One thread uses it."""

    def __init__(self, stream: Stream, process_id: int, restorers: dict) -> None:
        self.stream, self.process_id, self.restorers = stream, process_id, restorers
        self.ready_ids, self.wake_at, self.leases = [], INFINITY, WeakSet()
        self.waiting_calls, self.waiter_groups, self.replies, self.reservations = {}, {}, {}, {}

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def start_call(self, message: Frame, call_id: object, request: object) -> cython.int:
        args: tuple
        kwargs: dict
        try:
            token, method_name, args, kwargs = request
            if token is None:
                result = describe_name(*args) if method_name == _protocol.DESCRIBE else None
                return self.reply(call_id, RESULT, result, False)
            entry: ServerCall = ServerCall.__new__(ServerCall)
            entry.stream, entry.call_id, entry.flags = self.stream, call_id, message.header.flags
            entry.nbytes, entry.resource = message.nbytes, get_resource(token, method_name)
            if method_name == PUBLISH:
                _publish_reservation(self.reservations, args[0], args[1:])
                return self.reply(call_id, RESULT, None, False)
            if len(self.replies) >= MAX_CALLS:
                raise _make_limit_error(f"{MAX_CALLS} results that it has not received")
            if method_name == RESERVE:
                reservation = entry.resource.reserve(*args, **kwargs)
                outcome = reservation.start(NonBlockingTimeout(reservation.timeout))
                self.reservations[call_id], entry.is_reservation = (reservation, []), True
            else:
                method: tuple = cython.cast(
                    tuple, get_server_methods(type(entry.resource))[method_name]
                )
                entry.is_leased, entry.ends_with_connection = method[1], method[4]
                if method[2] is not None:
                    entry.restore = method[2], args, kwargs.copy()
                if method[3] and self.try_early_acknowledgement(entry, args, kwargs):
                    return 0
                outcome = method[0](entry.resource, args, kwargs)
            if not isinstance(outcome, (Call, BatcherCall)):
                return self.send_result(entry, outcome)
            entry.call, entry.process_id, entry.ready_ids = outcome, self.process_id, self.ready_ids
            if not entry.flags & UNATTENDED:
                entry.loop = object()  # Each of the client's threads has its own waiter group.
                if message.header.group:
                    entry.loop = self.waiter_groups.setdefault(message.header.group, entry.loop)
            self.waiting_calls[call_id] = entry
            self.waiting_bytes += entry.nbytes
            self.unattended_count += entry.flags & UNATTENDED != 0
        except BaseException as error:
            return self.fail_call(call_id, error)
        if message.header.flags & SPLICED:
            return self.reply(call_id, _protocol.WAITING, (0.0, 0), False)
        return self.attempt_call(call_id, True)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def try_early_acknowledgement(
        self, entry: ServerCall, args: tuple, kwargs: dict
    ) -> cython.bint:
        """Complete a large `enqueue` if it need not wait. The client keeps its memory unchanged."""
        if entry.nbytes < MIN_EARLY_ACKNOWLEDGEMENT_BYTES or kwargs or len(args) != 2:
            return False
        element, timeout = args
        is_valid = timeout is None or (type(timeout) in (int, float) and timeout >= 0)
        return is_valid and try_enqueue_and_acknowledge(
            entry.resource._store, element, entry.acknowledge
        )

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def attempt_call(self, call_id: object, is_new: cython.bint) -> cython.int:
        entry: ServerCall = self.waiting_calls.get(call_id)
        if entry is None:
            return 0
        call = entry.call
        is_new = is_new or entry.flags & SPLICED
        entry.flags &= ~SPLICED
        try:
            if call.attempt(entry):
                result = call.result()
                self.remove_waiting_call(entry)
                return self.send_result(entry, result)
            if is_new and len(self.waiting_calls) > MAX_CALLS:
                raise _make_limit_error(f"{MAX_CALLS} waiting calls")
            if is_new and self.waiting_bytes > entry.nbytes >= MIN_LIMITED_BYTES:
                max_bytes: cython.Py_ssize_t = _protocol.MAX_WAITING_BYTES
                if self.waiting_bytes > max_bytes:
                    raise _make_limit_error(f"{max_bytes} bytes of arguments in waiting calls")
            if entry.flags & UNATTENDED:
                self.wake_at = min(self.wake_at, call.wake_at)
            else:
                progress = call.wake_at - get_time(), count_enqueued(call)
                self.reply(call_id, _protocol.WAITING, progress, False)
        except BaseException as error:
            self.fail_call(call_id, error)
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def run_unattended_calls(self) -> cython.int:
        """Make an attempt for each unattended call that has been woken or is due."""
        entry: ServerCall
        if self.wake_at < INFINITY and get_time() >= self.wake_at:
            now: cython.double = get_time()
            self.wake_at = INFINITY
            for entry in self.waiting_calls.values():
                if entry.flags & UNATTENDED and entry.call.wake_at <= now:
                    self.ready_ids.append(entry.call_id)
                elif entry.flags & UNATTENDED:
                    self.wake_at = min(self.wake_at, entry.call.wake_at)
            self.wake_at = max(self.wake_at, now + TIMER_RESOLUTION_SECONDS)
        if self.ready_ids:
            call_ids: list = self.ready_ids.copy()
            del self.ready_ids[: len(call_ids)]
            for call_id in call_ids:
                self.attempt_call(call_id, False)
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def send_result(self, entry: ServerCall, result: object) -> cython.int:
        call_id, kind = entry.call_id, RESULT
        if entry.is_reservation:
            reservation, arrays = self.reservations[call_id]
            arrays += result
            reservation.create_slot(result)
            result = list(map(_get_shape, arrays))
        elif entry.is_leased:
            return self.send_leased_result(entry, result[0], result[1])
        elif entry.flags & WITH_SERIALS:
            result = result, None
        elif entry.restore is not None:
            function, args, kwargs = entry.restore
            self.restorers[call_id] = partial(
                function, entry.resource, result, next(_restore_serials), *args, **kwargs
            )
        elif result is entry.resource:
            kind, result = _protocol.RESOURCE, None
        elif type(result) is type(entry.resource) and is_resource(result):
            kind, result = _protocol.RESOURCE, register_child_resource(entry.resource, result)
        is_held: cython.bint = entry.is_reservation or entry.restore is not None
        return self.reply(call_id, kind, result, is_held)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def send_leased_result(self, entry: ServerCall, value: object, lease: object) -> cython.int:
        self.restorers[entry.call_id] = lease.restore
        if entry.ends_with_connection:
            self.leases.add(lease)
        if entry.flags & WITH_SERIALS:
            value = value, list_serials(lease)
        arena = None if lease.nbytes >= MIN_LOCALLY_SPLICED_BYTES else self.stream.arena
        message: Frame = make_message(RESULT, HELD, entry.call_id, value, arena, False)
        message.splice_blocks()
        self.replies[entry.call_id] = message
        return self.stream.append(message)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def reply(
        self, call_id: object, kind: cython.int, value: object, is_held: cython.bint
    ) -> cython.int:
        message: Frame = make_message(
            kind, HELD if is_held else 0, call_id, value, self.stream.arena, False
        )
        if message.header.flags & HELD:
            self.replies[call_id] = message
        return self.stream.append(message)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def fail_call(self, call_id: object, error: object) -> cython.int:
        """Undo whatever the call has done, and reply with `error`."""
        self.abandon_call(call_id, error)
        self.end_hold(call_id, False)
        # The traceback of a resource's own error has no information for the client.
        serialized = serialize_exception(error, not isinstance(error, OpError))
        return self.reply(call_id, _protocol.ERROR, serialized, False)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def cancel_call(self, call_id: object) -> cython.int:
        if self.abandon_call(call_id, AbortedError()):
            self.end_hold(call_id, False)
            self.reply(call_id, _protocol.CANCELLED, None, False)
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def abandon_call(self, call_id: object, error: object) -> cython.bint:
        entry: ServerCall = self.waiting_calls.get(call_id)
        if entry is not None:
            entry.call.abandon(error)
            self.remove_waiting_call(entry)
        return entry is not None

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def remove_waiting_call(self, entry: ServerCall) -> cython.int:
        del self.waiting_calls[entry.call_id]
        self.waiting_bytes -= entry.nbytes
        self.unattended_count -= entry.flags & UNATTENDED != 0
        entry.call = None  # The call refers to its sleeper.
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def end_hold(self, call_id: object, is_delivered: cython.bint) -> cython.int:
        """Free what a call's reply holds, and restore its result unless it was delivered."""
        self.replies.pop(call_id, None)
        restore = self.restorers.pop(call_id, None)
        if restore is not None and not is_delivered:
            restore()
        if call_id in self.reservations:
            self.reservations.pop(call_id)[0].__exit__(None, AbortedError(), None)
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def close(self) -> cython.int:
        """End the calls, reservations and leases, and restore the results that were not sent."""
        for call_id in list(self.waiting_calls):
            self.abandon_call(call_id, AbortedError())
        for call_id in list(reversed(self.replies)):
            message: Frame = self.replies[call_id]
            message.discard_spliced_blocks()
            if message.unsent_size:
                self.end_hold(call_id, False)
        for call_id in list(self.reservations):
            self.end_hold(call_id, False)
        for lease in list(self.leases):
            lease.restore()
        self.replies.clear()
        return 0


def _get_shape(array: object) -> object:
    return array.shape


def _publish_reservation(reservations: dict, call_id: object, values: tuple) -> None:
    if call_id not in reservations:
        raise AbortedError("The connection was lost, which released the reservation.")
    reservation, arrays = reservations[call_id]
    for index, value in enumerate(values):
        arrays[index][...] = value
    arrays.clear()
    del reservations[call_id]
    reservation.__exit__(None, None, None)


def _make_limit_error(usage: str) -> object:
    return ResourceExhaustedError(f"This process has reached its owner's limit of {usage}.")
