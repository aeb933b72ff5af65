"""The methods that a client may call, in a form that returns a `Call` instead of sleeping."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tfqueues._kernels.waiting.resource import NonBlockingTimeout
from tfqueues._specs.methods import MethodSpec, get_method_specs
from tfqueues._utils.callables import TimeoutParameter, find_timeout_parameter
from tfqueues.async_._kernels.task_state import start_call
from tfqueues.remote._kernels.queue_calls import count_available, start_leased_dequeue
from tfqueues.remote._protocol import COUNT_AVAILABLE, ENQUEUE_PACKED, REQUEUE
from tfqueues.resources import QueueBase
from tfqueues.resources.queues._kernels.packing import PackedElements, enqueue_packed
from tfqueues.resources.queues._kernels.queue import QueueCore

_NO_TIMEOUT = NonBlockingTimeout(None)


class ServerMethod(NamedTuple):
    """A method of a resource class.

    Attributes:
        start: Takes the resource, `args` and `kwargs`, and returns the result or a call.
        is_leased: Whether the result is a pair of the value and its `Lease`.
        restore: The function that `MethodSpec.restore_method` names, or None.
        is_enqueue: Whether it is `QueueCore.enqueue`, which the server can acknowledge early.
        ends_with_connection: Whether the lease is restored when the connection ends.
    """

    start: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    is_leased: bool = False
    restore: Callable[..., None] | None = None
    is_enqueue: bool = False
    ends_with_connection: bool = False


_QUEUE_METHODS = {
    ENQUEUE_PACKED: ServerMethod(
        lambda queue, args, _: enqueue_packed(queue._store, PackedElements(*args), _NO_TIMEOUT)
    ),
    REQUEUE: ServerMethod(lambda queue, args, _: queue._requeue(*args)),
    COUNT_AVAILABLE: ServerMethod(lambda queue, *_: count_available(queue._store)),
}


@functools.lru_cache(maxsize=256)
def get_server_methods(resource_class: type) -> dict[str, ServerMethod]:
    """Return the only members of `resource_class` that a client may call."""
    methods = {
        name: _make_server_method(resource_class, name, spec)
        for name, spec in get_method_specs(resource_class).items()
    }
    return methods | (_QUEUE_METHODS if issubclass(resource_class, QueueBase) else {})


def _make_server_method(resource_class: type, name: str, spec: MethodSpec) -> ServerMethod:
    timeout_parameter = spec.timeout_parameter
    function: Any = inspect.getattr_static(resource_class, name)
    if spec.is_property:
        function = operator.attrgetter(name)
    elif spec.server_method is not None:
        function = getattr(resource_class, spec.server_method)
        timeout_parameter = find_timeout_parameter(function)
    restore = spec.restore_method and getattr(resource_class, spec.restore_method)
    if timeout_parameter is None:
        start = _call_and_discard_result if spec.returns_argument else _call_function
        return ServerMethod(functools.partial(start, function), restore=restore or None)
    if timeout_parameter.is_opt_in:
        start_opt_in = functools.partial(_start_opt_in_call, function, timeout_parameter)
        return ServerMethod(start_opt_in, restore=restore or None)
    is_leased = spec.dequeues and function is vars(QueueCore).get(name)
    start_blocking = start_leased_dequeue if is_leased else start_call
    return ServerMethod(
        functools.partial(start_blocking, function, timeout_parameter.position),
        is_leased or spec.returns_lease,
        restore or None,
        function is vars(QueueCore)["enqueue"],
        spec.returns_lease,
    )


def _call_function(function: Any, resource: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return function(resource, *args, **kwargs)


def _call_and_discard_result(function: Any, resource: Any, args: Any, kwargs: Any) -> None:
    function(resource, *args, **kwargs)


def _start_opt_in_call(
    function: Any, timeout_parameter: TimeoutParameter, resource: Any, args: Any, kwargs: Any
) -> Any:
    if timeout_parameter.is_passed(args, kwargs):
        return start_call(function, timeout_parameter.position, resource, args, kwargs)
    return function(resource, *args, **kwargs)
