"""`ResourceClient`: the client side of the protocol, and the base class of `Handle`."""

from typing import Any, ClassVar

from tfqueues._kernels.waiting.primitives import run_blocking
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.methods import DEFAULT_METHOD_SPEC, MethodSpec, MethodTable
from tfqueues._transport.exceptions import PicklableException
from tfqueues.errors import OutOfRangeError, UnavailableError
from tfqueues.remote._client.call_runner import CallRunner, get_timeout
from tfqueues.remote._client.connection import Endpoint
from tfqueues.remote._client.waiters import THREAD_WAITER, ReplyWaiter
from tfqueues.remote._kernels.multiplexer import RemoteCall
from tfqueues.remote._protocol import (
    PUBLISH,
    REQUEUE,
    RESOURCE,
    RESULT,
    UNATTENDED,
    ZERO_COPY,
    ResourceMetadata,
)

# Most replies arrive within this time, and then need no `CallRunner`.
_FAST_PATH_SECONDS = 0.001
_INTERNAL_METHOD_SPECS = {
    PUBLISH: MethodSpec(copies_arguments=True, is_cleanup=True),
    REQUEUE: MethodSpec(is_cleanup=True),
}


class ResourceClient:
    """Calls the methods of one remote resource.

    Its members are private, so that they cannot hide the public methods of the resource.
    """

    # The method table of the resource. Each generated handle class sets it.
    _resource_method_specs: ClassVar[MethodTable] = {}
    # Whether elements that this handle returned to its queue were lost with the owner process.
    _has_lost_elements = False

    def __init__(self, endpoint: Endpoint, metadata: ResourceMetadata) -> None:
        self._endpoint = endpoint
        self._metadata = metadata
        self._token = metadata.token
        self._sends_arrays = not metadata.holds_objects
        # In the owner process, the handle that `share` returns keeps the resource alive.
        self._retained_resource: object = None

    def _get_method_spec(self, method_name: str) -> MethodSpec:
        return self._resource_method_specs.get(method_name) or _INTERNAL_METHOD_SPECS.get(
            method_name, DEFAULT_METHOD_SPEC
        )

    def _make_call(
        self,
        method_name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        flags: int = 0,
        loop: Any = None,
    ) -> RemoteCall:
        """Return the call, which is sent by `send` or by the first wait in its block."""
        spec = self._get_method_spec(method_name)
        if spec.accepts_exceptions:
            args = tuple(map(PicklableException.wrap_if_exception, args))
            kwargs = {
                key: PicklableException.wrap_if_exception(value) for key, value in kwargs.items()
            }
        # A resource that holds objects stores references to its arguments instead of copies.
        if spec.copies_arguments and self._sends_arrays:
            flags |= ZERO_COPY
        elif spec.server_method is not None or spec.returns_lease:
            flags |= UNATTENDED
        try:
            connection = self._endpoint.get_connection()
        except UnavailableError as error:
            self._raise_if_drained(method_name)
            error.add_note(f"while calling {self._metadata.display_name}")
            raise
        request = self._token, method_name, args, kwargs
        return RemoteCall(connection, request, flags, self._sends_arrays, loop)

    def _make_runner(
        self,
        waiter: ReplyWaiter,
        method_name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        started_at: float | None = None,
    ) -> CallRunner:
        spec = self._get_method_spec(method_name)
        # An unresponsive owner must not delay the exception of a `with` block.
        is_unwinding = method_name == "__exit__" and args[1] is not None
        timeout = 0 if is_unwinding else get_timeout(spec, args, kwargs)
        return CallRunner(
            waiter, self._metadata.display_name, spec, started_at or get_time(), timeout
        )

    def _call_method(self, method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The blocking form of `_run_method`."""
        with self._make_call(method_name, args, kwargs) as call:
            if call.wait(_FAST_PATH_SECONDS) and call.state == RESULT:
                try:
                    return call.decode_reply()
                except Exception:
                    pass  # `complete` decodes the reply again, and handles the failure.
            return run_blocking(self._complete(THREAD_WAITER, call, method_name, args, kwargs))

    async def _run_method(
        self, waiter: ReplyWaiter, method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Return the result of a method of the resource, or raise its exception."""
        with self._make_call(method_name, args, kwargs, 0, waiter.loop) as call:
            return await self._complete(waiter, call, method_name, args, kwargs)

    async def _complete(
        self,
        waiter: ReplyWaiter,
        call: RemoteCall,
        method_name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        runner = self._make_runner(waiter, method_name, args, kwargs, call.started_at)
        try:
            value = await runner.complete(call, self._endpoint)
        except UnavailableError:
            self._raise_if_drained(method_name)
            raise
        if call.state == RESOURCE:
            return self if value is None else type(self)(self._endpoint, value)
        return value

    def _raise_if_drained(self, method_name: str) -> None:
        """End a dequeue normally if the owner process has exited without losing an element."""
        if (
            self._get_method_spec(method_name).dequeues
            and not self._has_lost_elements
            and self._endpoint.has_exited_after_draining(self._token)
        ):
            raise OutOfRangeError(f"{self._metadata.display_name} is closed and empty.") from None


def get_only_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the result of a successful call whose `MethodSpec` has `returns_argument`."""
    return next(iter(args or kwargs.values()))
