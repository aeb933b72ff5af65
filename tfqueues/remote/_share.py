"""`share` and `connect`, which give the processes of this machine handles of a resource."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar, overload

from tfqueues._kernels.waiting.primitives import run_blocking, sleep
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.methods import DEFAULT_METHOD_SPEC
from tfqueues._utils.arguments import as_seconds
from tfqueues.async_ import AsyncResource, Batcher
from tfqueues.errors import DeadlineExceededError, InvalidArgumentError, UnavailableError
from tfqueues.remote._client.call_runner import CallRunner
from tfqueues.remote._client.connection import get_local_endpoint
from tfqueues.remote._client.factory import make_handle
from tfqueues.remote._client.handle import BatcherHandle, Handle
from tfqueues.remote._client.queue_handle import QueueHandle
from tfqueues.remote._client.waiters import THREAD_WAITER
from tfqueues.remote._kernels.multiplexer import RemoteCall
from tfqueues.remote._protocol import DESCRIBE
from tfqueues.remote._server.listener import publish_name, start_listener
from tfqueues.remote._server.registry import register_resource
from tfqueues.remote._unix_sockets import make_named_address
from tfqueues.resources import QueueBase

if TYPE_CHECKING:
    from tfqueues.async_._proxy_types import NonQueueResource

# The bound keeps the overloads disjoint. Otherwise mypy infers Any for a `Batcher[Any]`.
ResourceT = TypeVar("ResourceT", bound="NonQueueResource")
ResultT = TypeVar("ResultT")

_CONNECT_INTERVAL_SECONDS = 0.01


@overload
def share(
    resource: QueueBase | AsyncResource[QueueBase], name: str | None = None
) -> QueueHandle: ...
@overload
def share(resource: Batcher[ResultT], name: str | None = None) -> BatcherHandle[ResultT]: ...
@overload
def share(resource: AsyncResource[ResourceT], name: str | None = None) -> ResourceT: ...
@overload
def share(resource: ResourceT, name: str | None = None) -> ResourceT: ...
def share(resource: Any, name: str | None = None) -> Any:
    """Return a picklable handle through which other processes of the same user call `resource`.

    The resource stays in this process, which is its owner process. It remains shared for as long
    as this process keeps a reference to the resource or to the returned handle.

    Args:
        resource: A tfqueues resource, its async proxy, or a `Batcher`. A handle is returned
            unchanged.
        name: A name under which `connect` finds the resource, or None. This process then keeps
            the resource until it ends, or shares another under that name after closing this one.

    Returns:
        A `Handle` with the methods and properties of the resource, or a `QueueHandle` for a queue.
        For type checkers, the handle of any other resource has the type of that resource.

    Raises:
        TypeError: If `resource` is any other object.
        AlreadyExistsError: If another process, or an open resource of this one, has `name`.
        FailedPreconditionError: If `resource` was inherited through a fork.
    """
    if isinstance(resource, AsyncResource):
        resource = resource.sync
    if name is not None:
        _check_name(name)
        if isinstance(resource, Handle):
            raise TypeError(f"Only the owner process can name a resource, got {resource!r}.")
        metadata, address = publish_name(resource, name), make_named_address(name)
    elif isinstance(resource, Handle):
        return resource
    else:
        metadata, address = register_resource(resource), start_listener()
    handle = make_handle(get_local_endpoint(address), metadata)
    handle._retained_resource = resource
    return handle


def connect(name: str, timeout: float | None = None) -> Any:
    """Return a handle of the resource that a process of the same user has shared under `name`.

    If that process ends, the calls in progress raise `UnavailableError`. Later calls reach the next
    process that shares a resource with the same name and declaration.

    Args:
        name: The `name` that was passed to `share`.
        timeout: Maximum seconds to wait for the name to be shared, or None for no limit.

    Returns:
        A `Handle` with the methods and properties of the resource, or a `QueueHandle` for a queue.

    Raises:
        DeadlineExceededError: If `timeout` expires.
        PermissionDeniedError: If another user's process has taken the address of the name.
    """
    _check_name(name)
    seconds = math.inf if timeout is None else as_seconds(timeout, "timeout")
    endpoint = get_local_endpoint(make_named_address(name))
    runner = CallRunner(
        THREAD_WAITER, f"connect({name!r})", DEFAULT_METHOD_SPEC, get_time(), seconds
    )
    request: Any = None, DESCRIBE, (name,), {}
    while True:
        with (
            suppress(UnavailableError),
            RemoteCall(endpoint.get_connection(), request, 0, False, None) as call,
        ):
            if metadata := run_blocking(runner.complete(call, endpoint)):
                return make_handle(endpoint, metadata)
        if get_time() >= runner.deadline:
            raise DeadlineExceededError(
                f"No process of this user has shared a resource with name={name!r} "
                f"within timeout={timeout}."
            )
        sleep(min(_CONNECT_INTERVAL_SECONDS, runner.deadline - get_time()))


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {name!r}.")
    if not name:
        raise InvalidArgumentError("name must not be empty.")
