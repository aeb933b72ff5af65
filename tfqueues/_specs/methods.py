"""The method table of a resource class, and the generator of proxy classes.

A resource class declares the properties of its methods in a `_method_specs` class attribute. The
async proxies, the handles and the server read the resulting table, so none of them depends on the
name of a resource's method.
"""

import enum
import functools
import inspect
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeVar

from tfqueues._utils.callables import TimeoutParameter, find_timeout_parameter

ProxyT = TypeVar("ProxyT")
ClientSteps = Generator[tuple[str, tuple[Any, ...]], Any, Any]


class ShardRouting(enum.Enum):
    """The shards of a sharded resource that receive a call."""

    HOME = enum.auto()
    """Only the home shard of the calling thread."""
    ANY_FROM_HOME = enum.auto()
    """The first shard that can complete the call, starting at the home shard."""
    ANY_ROUND_ROBIN = enum.auto()
    """The first shard that can complete the call, starting at a different shard for each call."""
    ALL = enum.auto()
    """Every shard. Boolean results are combined with `all`, and other results are summed."""
    UNSUPPORTED = enum.auto()
    """No shard: the call raises `FailedPreconditionError`."""


class MethodSpec(NamedTuple):
    """The properties of one method or property of a resource class.

    Attributes:
        copies_arguments: The method copies its numeric arguments before it returns, so the server
            may pass it views of a transport buffer.
        is_cleanup: The method must also run in a cancelled task, so an async proxy does not check
            for cancellation first.
        accepts_exceptions: An argument may be an exception, which a handle must make picklable.
        reports_progress: A cancelled call sets attributes such as `enqueued` on the exception, so
            a handle does the same.
        returns_argument: The method returns its only argument, so the server does not send it back.
        enqueues: The method adds elements to a queue.
        dequeues: The method removes elements from a queue and returns them.
        shard_routing: The shards of a sharded resource that receive the call.
        server_method: Name of the method that the server calls instead. A method that blocks
            without using a `Call` needs one.
        client_method: A generator function that a handle runs instead, with the call's arguments.
            It yields the name and the arguments of each remote call, is sent that call's result,
            and returns the method's result. It may call private methods that declare a spec.
        restore_method: For a method that removes its result from a resource other than a queue,
            name of the method that undoes that if a handle does not receive the result. It takes
            the result, a negative serial number that orders the results, and the call's arguments.
        returns_lease: The result is a pair of the value to send and a lease. The server calls the
            lease's `restore` if the value is not delivered, or when the connection ends.
        timeout_parameter: The `timeout` parameter of a method that can block, or None.
            `get_method_specs` derives it from the signature.
        is_property: The member is a property. `get_method_specs` derives it from the class.
    """

    copies_arguments: bool = False
    is_cleanup: bool = False
    accepts_exceptions: bool = False
    reports_progress: bool = False
    returns_argument: bool = False
    enqueues: bool = False
    dequeues: bool = False
    shard_routing: ShardRouting = ShardRouting.HOME
    server_method: str | None = None
    client_method: Callable[..., ClientSteps] | None = None
    restore_method: str | None = None
    returns_lease: bool = False
    timeout_parameter: TimeoutParameter | None = None
    is_property: bool = False


MethodTable = Mapping[str, MethodSpec]
DEFAULT_METHOD_SPEC = MethodSpec()

_FORWARDED_SPECIAL_METHODS = ("__len__", "__exit__")


@functools.lru_cache(maxsize=256)
def get_method_specs(resource_class: type) -> MethodTable:
    """Return the spec of every method and property that a proxy of `resource_class` forwards.

    The `_method_specs` of all base classes are merged, and the most derived declaration of a name
    is used. A member without a declaration has the default spec.
    """
    declared_specs: dict[str, MethodSpec] = {}
    for base_class in reversed(resource_class.__mro__):
        declared_specs |= vars(base_class).get("_method_specs", {})
    specs = {}
    for name in dir(resource_class):
        if name.startswith("_") and name not in (*_FORWARDED_SPECIAL_METHODS, *declared_specs):
            continue
        member = inspect.getattr_static(resource_class, name)
        spec = declared_specs.get(name, DEFAULT_METHOD_SPEC)
        if inspect.isdatadescriptor(member):
            specs[name] = spec._replace(is_property=True)
        elif name in _FORWARDED_SPECIAL_METHODS:
            specs[name] = spec
        elif callable(member) and not isinstance(member, staticmethod | type):
            specs[name] = spec._replace(timeout_parameter=find_timeout_parameter(member))
    return specs


def make_proxy_class(
    class_name: str,
    base_class: type[ProxyT],
    method_specs: MethodTable,
    make_member: Callable[[str, MethodSpec], Any],
    *,
    module_name: str,
) -> type[ProxyT]:
    """Return a subclass of `base_class` with the members of `method_specs` that it lacks.

    `make_member(name, spec)` returns the method or property, or None to omit the member.
    """
    namespace: dict[str, Any] = {"__slots__": (), "__module__": module_name}
    for name, spec in method_specs.items():
        if not hasattr(base_class, name) and (member := make_member(name, spec)) is not None:
            namespace[name] = member
    return type(class_name, (base_class,), namespace)
