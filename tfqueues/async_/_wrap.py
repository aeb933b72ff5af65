"""`wrap`, which selects the async proxy for a resource, session or handle."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from tfqueues._kernels.waiting.resource import Resource
from tfqueues.async_._batcher.batcher import Batcher
from tfqueues.async_._proxy import AsyncResource, get_async_proxy_class
from tfqueues.async_._queue import AsyncQueue
from tfqueues.async_._session import AsyncSession
from tfqueues.resources import QueueBase
from tfqueues.sessions import Session

if TYPE_CHECKING:
    import tfqueues
    from tfqueues.async_ import _proxy_types as proxies

ProxyT = TypeVar("ProxyT", bound=AsyncResource[Any])
ProxyT_co = TypeVar("ProxyT_co", covariant=True)


class SupportsAsyncProxy(Protocol[ProxyT_co]):
    """An object that creates its own async proxy. Handles implement this protocol."""

    def _make_async_proxy(self) -> ProxyT_co: ...


@overload
def wrap(resource: SupportsAsyncProxy[ProxyT]) -> ProxyT: ...
@overload
def wrap(resource: ProxyT) -> ProxyT: ...
@overload
def wrap(resource: QueueBase) -> AsyncQueue: ...
@overload
def wrap(resource: Session) -> AsyncSession: ...
@overload
def wrap(resource: tfqueues.Barrier) -> proxies.AsyncBarrier: ...
@overload
def wrap(resource: tfqueues.StagingArea) -> proxies.AsyncStagingArea: ...
@overload
def wrap(resource: tfqueues.MapStagingArea) -> proxies.AsyncMapStagingArea: ...
@overload
def wrap(resource: tfqueues.ConditionalAccumulator) -> proxies.AsyncConditionalAccumulator: ...
@overload
def wrap(
    resource: tfqueues.SparseConditionalAccumulator,
) -> proxies.AsyncSparseConditionalAccumulator: ...
@overload
def wrap(resource: tfqueues.TensorArray) -> proxies.AsyncTensorArray: ...
@overload
def wrap(resource: tfqueues.Stack) -> proxies.AsyncStack: ...
@overload
def wrap(resource: tfqueues.ReplayBuffer) -> proxies.AsyncReplayBuffer: ...
@overload
def wrap(resource: tfqueues.Latest) -> proxies.AsyncLatest: ...
@overload
def wrap(resource: tfqueues.SampleStore) -> proxies.AsyncSampleStore: ...
def wrap(resource: Any) -> Any:
    """Return a proxy of `resource` whose methods are coroutines.

    The proxy is not bound to an event loop: several loops and threads can use the resource
    concurrently. A cancelled call has no effect, except that `enqueue_many` may have enqueued a
    prefix of its rows, and that a session's step continues once it has started.

    Args:
        resource: A tfqueues resource, a `Session` or a handle. An async proxy is returned
            unchanged.

    Returns:
        An `AsyncQueue` for a queue, an `AsyncSession` for a session, and otherwise an
        `AsyncResource`. Its `sync` attribute is `resource`.

    Raises:
        TypeError: If `resource` is any other object. A `Batcher` is already awaitable.
    """
    if isinstance(resource, AsyncResource):
        return resource
    if isinstance(resource, Session):
        return AsyncSession(resource)
    if hasattr(resource, "_make_async_proxy"):
        return resource._make_async_proxy()
    # The methods of any other object would block the event loop.
    if isinstance(resource, Batcher) or not isinstance(getattr(resource, "_store", None), Resource):
        raise TypeError(f"wrap() requires a tfqueues resource, got {resource!r}.")
    base_class = AsyncQueue if isinstance(resource, QueueBase) else AsyncResource
    resource_class: type = type(resource)
    return get_async_proxy_class(resource_class, base_class)(resource)
