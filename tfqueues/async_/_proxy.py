"""`AsyncResource`, and the generation of its subclass for a resource class."""

import functools
import inspect
import operator
from typing import Any, Generic, TypeVar

from tfqueues._specs.methods import MethodSpec, get_method_specs, make_proxy_class
from tfqueues.async_._waiting import make_async_method

ResourceT_co = TypeVar("ResourceT_co", covariant=True)


class AsyncResource(Generic[ResourceT_co]):
    """Base class of the async proxies that `wrap` returns.

    A proxy has the methods of its resource as coroutine methods, and its properties unchanged.

    Args:
        resource: The resource to wrap.

    Attributes:
        sync: The wrapped resource, whose methods block.
    """

    __slots__ = ("sync",)

    def __init__(self, resource: ResourceT_co) -> None:
        self.sync = resource

    def __repr__(self) -> str:
        return f"wrap({self.sync!r})"

    def __bool__(self) -> bool:
        return True


def get_sync_length(proxy: AsyncResource[Any]) -> int:
    """Implement `__len__`, which cannot be a coroutine, for the proxy of a sized resource."""
    return len(proxy.sync)


def make_forwarding_property(name: str, doc: str | None = None) -> property:
    """Return a property of an `AsyncResource` that reads the attribute `name` of `sync`."""
    return property(operator.attrgetter(f"sync.{name}"), doc=doc)


@functools.lru_cache(maxsize=256)
def get_async_proxy_class(
    resource_class: type, base_class: type[AsyncResource[Any]]
) -> type[AsyncResource[Any]]:
    """Return the subclass of `base_class` that forwards the public members of `resource_class`."""

    def make_member(name: str, spec: MethodSpec) -> Any:
        if name.startswith("_"):
            return get_sync_length if name == "__len__" else None
        member = inspect.getattr_static(resource_class, name)
        if spec.is_property:
            return make_forwarding_property(name, member.__doc__)
        return make_async_method(member, is_cleanup=spec.is_cleanup)

    return make_proxy_class(
        f"Async{resource_class.__name__}",
        base_class,
        get_method_specs(resource_class),
        make_member,
        module_name="tfqueues.async_",
    )
