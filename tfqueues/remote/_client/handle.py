"""`Handle`, `BatcherHandle`, and the generation of the handle class for a resource class."""

import functools
from collections.abc import Hashable, Iterable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from tfqueues._specs.methods import MethodSpec, make_proxy_class
from tfqueues._specs.statistics import register_observable
from tfqueues._utils.cached_property import cached_property
from tfqueues._utils.context_managers import ExitMixin
from tfqueues.errors import DeadlineExceededError, UnavailableError
from tfqueues.remote._client.client import ResourceClient, get_only_argument
from tfqueues.remote._client.connection import Endpoint
from tfqueues.remote._protocol import RESULT, ResourceInterface, ResourceMetadata

if TYPE_CHECKING:
    from tfqueues.async_ import BatcherStatistics, ResponseStream
    from tfqueues.remote._client.async_handle import AsyncBatcherHandle, AsyncHandle

ResultT = TypeVar("ResultT")


class Handle(ResourceClient, ExitMixin):
    """Picklable proxy of a resource in another process. `share` and `on_ray` create handles.

    A handle has the methods and properties of its resource, which run in the owner process. They
    raise `UnavailableError` if that process has ended or has freed the resource. Leaving a `with`
    block has the same effect as leaving the resource's own block. Threads can share a handle.
    """

    def _make_async_proxy(self) -> "AsyncHandle":
        """Return the result of `wrap`. The import is deferred, because it loads anyio."""
        from tfqueues.remote._client.async_handle import AsyncHandle

        return AsyncHandle._from_handle(self)

    def __enter__(self) -> Self:
        return self

    def _exit(self, error: BaseException | None) -> None:
        with suppress(UnavailableError, DeadlineExceededError) if error else nullcontext():
            self._call_method("__exit__", (None, error, None), {})

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<handle of {self._metadata.display_name}>"

    def __reduce__(self) -> Any:
        # The class of a handle is generated, so only its base class can be pickled by name.
        return instantiate_handle, (type(self).__base__, self._endpoint, self._metadata)


class BatcherHandle(Handle, Generic[ResultT]):
    """Handle of a `Batcher`. Only the owner process can start and shut down the Batcher."""

    if TYPE_CHECKING:  # At run time, `make_proxy_class` generates these members.

        def call(
            self,
            request: Any,
            *,
            key: Hashable = None,
            priority: int = 0,
            timeout: float | None = None,
        ) -> ResultT: ...
        def statistics(self) -> BatcherStatistics: ...

    def __init__(self, endpoint: Endpoint, metadata: ResourceMetadata) -> None:
        super().__init__(endpoint, metadata)
        register_observable(self)

    async def __call__(self, request: Any, **options: Any) -> ResultT:
        """Submit `request` with the options of `Batcher.__call__`, and return its result."""
        result: ResultT = await _import_call_batcher()(self, request, options)
        return result

    async def map(self, items: Iterable[Any], **options: Any) -> list[ResultT]:
        """Submit `items` in one message, as `Batcher.map` does, and return their results."""
        return await self._async_proxy.map(items, **options)

    def call_many(self, items: Iterable[Any], **options: Any) -> list[ResultT]:
        """The form of `map` for threads, which blocks until all results are available."""
        from tfqueues.async_._batcher.arguments import as_item_list

        results: list[ResultT] = self._call_method("call_many", (as_item_list(items),), options)
        return results

    def stream(
        self, request: Any, *, key: Hashable = None, priority: int = 0, timeout: float | None = None
    ) -> "ResponseStream[ResultT]":
        """As `Batcher.stream`, but an invalid or rejected request raises at its first read."""
        from tfqueues.remote._client.batcher_stream import RemoteStream

        return RemoteStream(self, request, key, priority, timeout)

    def _poll_statistics(self, timeout: float) -> "BatcherStatistics | None":
        """Return the statistics, or None if the owner process does not send them in time."""
        with suppress(UnavailableError), self._make_call("statistics", (), {}) as call:
            if call.wait(timeout) and call.state == RESULT:
                statistics: BatcherStatistics = call.decode_reply()
                return statistics
        return None

    @cached_property
    def _async_proxy(self) -> "AsyncBatcherHandle[ResultT]":
        # The proxy has a separate handle, since a reference cycle would keep the connection open.
        return type(self)(self._endpoint, self._metadata)._make_async_proxy()

    def _make_async_proxy(self) -> "AsyncBatcherHandle[ResultT]":
        from tfqueues.remote._client.async_handle import AsyncBatcherHandle

        return AsyncBatcherHandle._from_handle(self)

    def __enter__(self) -> Self:
        raise TypeError("A Batcher must be entered by its owner process, not through a handle.")


@functools.cache
def _import_call_batcher() -> Any:
    from tfqueues.remote._client.async_handle import call_batcher

    return call_batcher


def instantiate_handle(
    base_class: type[Handle], endpoint: Endpoint, metadata: ResourceMetadata
) -> Handle:
    """Return an instance of the subclass of `base_class` that has the resource's members."""
    cache_key: type = base_class  # mypy does not accept `type[Handle]` as hashable.
    return _get_handle_class(cache_key, metadata.interface)(endpoint, metadata)


@functools.lru_cache(maxsize=256)
def _get_handle_class(base_class: type[Handle], interface: ResourceInterface) -> type[Handle]:
    method_specs = dict(interface.method_specs)
    handle_class = make_proxy_class(
        f"{interface.class_name}Handle",
        base_class,
        method_specs,
        _make_handle_member,
        module_name="tfqueues.remote",
    )
    handle_class._resource_method_specs = method_specs
    return handle_class


def _make_handle_member(name: str, spec: MethodSpec) -> Any:
    def call_method(self: Handle, /, *args: Any, **kwargs: Any) -> Any:
        return self._call_method(name, args, kwargs)

    def call_and_return_argument(self: Handle, /, *args: Any, **kwargs: Any) -> Any:
        self._call_method(name, args, kwargs)
        return get_only_argument(args, kwargs)

    def run_client_method(self: Handle, /, *args: Any, **kwargs: Any) -> Any:
        assert spec.client_method is not None
        steps, result = spec.client_method(*args, **kwargs), None
        while True:
            try:
                method_name, arguments = steps.send(result)
            except StopIteration as stop:
                return stop.value
            result = self._call_method(method_name, arguments, {})

    method = call_and_return_argument if spec.returns_argument else call_method
    if spec.client_method is not None:
        method = run_client_method
    method.__name__ = method.__qualname__ = name
    return property(method) if spec.is_property else method
