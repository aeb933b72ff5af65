"""`CallRunner`: the attempts, the deadline and the cancellation of a remote call.

The owner enforces a call's timeout, and its reply says exactly what happened. The client enforces
it too, for an owner that does not respond.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.methods import MethodSpec
from tfqueues._utils.arguments import as_seconds
from tfqueues.errors import DeadlineExceededError, OpError, UnavailableError
from tfqueues.remote._client.connection import Connection, Endpoint
from tfqueues.remote._client.waiters import ReplyWaiter
from tfqueues.remote._kernels.multiplexer import RemoteCall
from tfqueues.remote._protocol import (
    AFTER_ATTEMPT,
    CANCELLED,
    ERROR,
    LOST,
    PENDING,
    PING,
    WAITING,
)

# However short its timeout, a call waits this long for the owner's reply.
MIN_RESPONSE_SECONDS = 0.25
# It waits longer if the owner has to copy large arguments, at this rate at least.
_MIN_BYTES_PER_SECOND = 200e6
# After that, or after its timeout, it ends once the owner is unresponsive for this long.
_UNRESPONSIVE_SECONDS = 0.05
# The same limit for a cancelled call: if it cannot have stored anything, and otherwise.
_CANCEL_UNRESPONSIVE_SECONDS = 0.05
_STORING_CANCEL_UNRESPONSIVE_SECONDS = 0.2
# That time is measured in this many steps, so that a pause of this process counts as only one.
_UNRESPONSIVE_STEP_COUNT = 3
# With more calls in flight, one that is known to have had no effect ends without a round trip once
# it is late or cancelled, since the round trips of simultaneous timeouts would delay each other.
_MAX_UNCONGESTED_CALLS = 256


def get_timeout(spec: MethodSpec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    """Return the timeout of a call in seconds. The owner rejects an invalid one."""
    if spec.timeout_parameter is None:
        return math.inf
    position = spec.timeout_parameter.position
    timeout = args[position] if len(args) > position else kwargs.get("timeout")
    try:
        return math.inf if timeout is None else as_seconds(timeout, "timeout")
    except (TypeError, ValueError, OverflowError):
        return math.inf


def make_ping(connection: Connection) -> RemoteCall:
    return RemoteCall(connection, (None, PING, (), {}), 0, False, None)


def make_lost_error(call: RemoteCall, display_name: str) -> UnavailableError:
    return UnavailableError(
        f"{display_name}: the process that owns the resource has ended or cannot be reached: "
        f"{call.multiplexer.stream.describe_closure()}."
    )


class CallRunner:
    """Runs the `RemoteCall`s of one method call, of which a sharded queue has several.

    Args:
        waiter: Suspends the caller.
        display_name: The name of the resource, for error messages.
        spec: The spec of the method.
        started_at: When the method was called.
        timeout: Its timeout in seconds.
    """

    def __init__(
        self,
        waiter: ReplyWaiter,
        display_name: str,
        spec: MethodSpec,
        started_at: float,
        timeout: float,
    ) -> None:
        self.waiter, self.deadline = waiter, started_at + timeout
        self._display_name, self._spec, self._started_at = display_name, spec, started_at
        # A Batcher's request changes no resource, so its caller needs no reply to end the call.
        self._is_disposable = spec.server_method is not None
        self._is_restorable = spec.dequeues or spec.returns_lease or spec.restore_method is not None
        self._final_attempt_ids: set[int] = set()

    async def complete(self, call: RemoteCall, endpoint: Endpoint) -> Any:
        """Return the value of the final reply, or raise the call's exception."""
        await self.wait_for_reply(call)
        while call.state == WAITING:
            (await self.wait_until_ready([call])).attempt()
            await self.wait_for_reply(call)
        return await self.get_result(call, endpoint)

    async def wait_for_reply(self, call: RemoteCall) -> None:
        """Wait while the state of `call` is `PENDING`."""
        if call.state != PENDING:
            return
        min_seconds = MIN_RESPONSE_SECONDS + call.request_bytes / _MIN_BYTES_PER_SECOND
        earliest_end = 0 if self._is_disposable else call.started_at + min_seconds
        deadline = max(self.deadline, earliest_end)
        try:
            while call.state == PENDING and (now := get_time()) < deadline:
                # As with a local resource, a stopped thread completes a call that need not wait.
                checks_stop = now > earliest_end and not self._spec.is_cleanup
                await self.waiter.wait([call], deadline, checks_stop)
            if not self._is_disposable:
                await self._wait_for_reply(call, (PENDING,), _UNRESPONSIVE_SECONDS, False)
            if call.state == PENDING:
                subject = "the response" if self._is_disposable else "the owner process to respond"
                raise self._make_timeout_error(subject)
        except BaseException as error:
            if not await self._cancel_call(call, error):
                raise

    async def wait_until_ready(self, calls: Sequence[RemoteCall]) -> RemoteCall:
        """Return one of the waiting `calls` that is due for an attempt, or has been lost."""
        # An owner that received the call late has a later deadline than the caller.
        limit = max(self.deadline, self._started_at + MIN_RESPONSE_SECONDS) + _UNRESPONSIVE_SECONDS
        try:
            while True:
                now, call = get_time(), min(calls, key=_get_attempt_time)
                attempt_time = _get_attempt_time(call)
                if now > limit:
                    is_due = attempt_time <= (-math.inf if _is_congested(call) else now)
                    if not is_due or call.call_id in self._final_attempt_ids:
                        raise self._make_timeout_error("the resource")
                    self._final_attempt_ids.add(call.call_id)
                if attempt_time <= now:
                    return call
                await self.waiter.wait(calls, min(call.wake_at, limit), True)
        except BaseException as error:
            for call in calls:
                call.cancel(0)
            for call in calls:
                await self._cancel_call(call, error)
            raise

    async def get_result(self, call: RemoteCall, endpoint: Endpoint) -> Any:
        """Decode the final reply. If that fails, the owner has restored the result."""
        if call.state == LOST:
            error: BaseException = make_lost_error(call, self._display_name)
            self._describe_outcome(call, error)
            if self._is_restorable and call.multiplexer.is_welcomed:
                await self.synchronize(endpoint)
            raise error
        try:
            value = call.decode_reply()
        except Exception as decoding_error:
            call.close(False)
            await self.synchronize(endpoint)
            with suppress(Exception):  # `add_note` fails on a frozen exception.
                decoding_error.add_note(f"while receiving a result from {self._display_name}")
            raise
        if call.state == ERROR:
            raise value.rebuild()
        return value

    async def synchronize(self, endpoint: Endpoint) -> None:
        """Wait until the owner has handled the earlier messages, unless it does not respond."""
        with (
            suppress(OpError),
            make_ping(endpoint.get_connection()) as ping,
        ):
            await self._wait_for_reply(ping, (PENDING,), MIN_RESPONSE_SECONDS, True)
        self.waiter.raise_shielded_cancellation()

    async def _wait_for_reply(
        self, call: RemoteCall, states: tuple[int, ...], seconds: float, is_shielded: bool
    ) -> None:
        """Wait while `call` is in one of `states`, until no reply arrives for `seconds`."""
        step_seconds = seconds / _UNRESPONSIVE_STEP_COUNT
        call.send()
        while call.state in states and seconds:
            remaining_seconds = seconds - call.multiplexer.measure_reply_delay(step_seconds)
            if remaining_seconds <= 0:
                return
            deadline = get_time() + min(remaining_seconds, step_seconds)
            if is_shielded:
                await self.waiter.wait_shielded(call, deadline)
            else:
                await self.waiter.wait([call], deadline, False)

    def start_cancellation(self, call: RemoteCall, is_timeout: bool) -> None:
        """Cancel `call`. A cleanup still runs, unless the caller's own timeout has expired."""
        has_expired = is_timeout and self._spec.timeout_parameter is not None
        call.cancel(AFTER_ATTEMPT if self._spec.is_cleanup and not has_expired else 0)

    async def _cancel_call(self, call: RemoteCall, error: BaseException) -> bool:
        """End a call that `error` interrupted. Return True if its reply replaces `error`."""
        is_timeout = isinstance(error, DeadlineExceededError)
        self.start_cancellation(call, is_timeout)
        seconds = _CANCEL_UNRESPONSIVE_SECONDS
        if self._is_disposable or isinstance(error, GeneratorExit):
            seconds = 0
        elif call.may_have_completed and not self._is_restorable:
            seconds = _STORING_CANCEL_UNRESPONSIVE_SECONDS
        elif not call.may_have_completed and _is_congested(call):
            seconds = 0
        await self._wait_for_reply(call, (PENDING, WAITING), seconds, True)
        if call.state not in (PENDING, WAITING, CANCELLED, LOST) and (
            self.waiter.postpone_cancellation(error) or is_timeout
        ):
            return True
        self._describe_outcome(call, error)
        if is_timeout:
            self.waiter.raise_shielded_cancellation()
        return False

    def _describe_outcome(self, call: RemoteCall, error: BaseException) -> None:
        with suppress(Exception):
            if self._spec.reports_progress:
                vars(error)["enqueued"] = call.enqueued_count
            if call.may_have_completed and not (self._is_restorable or self._is_disposable):
                vars(error)["may_have_completed"] = True
                error.add_note("The call may have completed in the owner process.")

    def _make_timeout_error(self, subject: str) -> DeadlineExceededError:
        return DeadlineExceededError(f"{self._display_name}: timed out waiting for {subject}.")


def _is_congested(call: RemoteCall) -> bool:
    return bool(call.multiplexer.call_count > _MAX_UNCONGESTED_CALLS)


def _get_attempt_time(call: RemoteCall) -> float:
    return -math.inf if call.is_woken or call.state != WAITING else call.wake_at
