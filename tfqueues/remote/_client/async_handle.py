"""The async proxies that `wrap` returns for handles."""

import functools
from collections.abc import Hashable, Iterable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from tfqueues._specs.methods import MethodSpec, make_proxy_class
from tfqueues._utils.context_managers import AsyncExitMixin
from tfqueues.async_ import AsyncResource, BatcherStatistics
from tfqueues.async_._batcher.arguments import as_item_list
from tfqueues.async_._batcher.streams import ResponseStream
from tfqueues.async_._kernels.request_future import ReplyFuture
from tfqueues.async_._kernels.task_state import get_task_state
from tfqueues.async_._proxy import get_sync_length, make_forwarding_property
from tfqueues.async_._waiting import run_checkpoint
from tfqueues.errors import DeadlineExceededError, UnavailableError
from tfqueues.remote._client.client import ResourceClient, get_only_argument
from tfqueues.remote._client.task_waiter import TaskWaiter, needs_checkpoint
from tfqueues.remote._kernels.multiplexer import RemoteCall
from tfqueues.remote._protocol import RESULT, UNATTENDED

ResultT = TypeVar("ResultT")

_PLAIN_TIMEOUTS = type(None), float, int


async def call_method(
    client: ResourceClient, method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The async form of `ResourceClient._call_method`."""
    if needs_checkpoint() and not client._get_method_spec(method_name).is_cleanup:
        await run_checkpoint()
    return await client._run_method(TaskWaiter(), method_name, args, kwargs)


async def call_batcher(client: ResourceClient, request: Any, options: dict[str, Any]) -> Any:
    """`call_method` for a Batcher. On asyncio, a request that succeeds needs no `CallRunner`."""
    task, timeout, args = get_task_state(), options.get("timeout"), (request,)
    if (
        not task.is_asyncio
        or task.has_pending_cancellation()
        or not isinstance(timeout, _PLAIN_TIMEOUTS)
    ):
        return await call_method(client, "call", args, options)
    loop, message = task.loop, (client._token, "call", args, options)
    with RemoteCall(client._endpoint.get_connection(), message, UNATTENDED, True, loop) as call:
        future = ReplyFuture(loop)
        wake = future.wake_caller
        if not call.watch(wake, loop):
            # The owner rejects a negative timeout or NaN.
            timer = loop.call_later(timeout, wake) if timeout is not None and timeout >= 0 else None
            try:
                await future
            finally:
                if timer is not None:
                    timer.cancel()
        if call.state == RESULT:
            return call.decode_reply()
        return await client._complete(TaskWaiter(), call, "call", args, options)


class AsyncHandle(AsyncResource[Any], AsyncExitMixin):
    """Base class of the async proxies of handles."""

    __slots__ = ()

    @classmethod
    def _from_handle(cls, handle: ResourceClient) -> Self:
        handle_class: type = type(handle)
        proxy: Self = _get_async_handle_class(cls, handle_class)(handle)  # type: ignore[arg-type]
        return proxy

    async def __aenter__(self) -> Self:
        self.sync.__enter__()
        return self

    async def _aexit(self, error: BaseException | None) -> None:
        with suppress(UnavailableError, DeadlineExceededError) if error else nullcontext():
            await call_method(self.sync, "__exit__", (None, error, None), {})


class AsyncBatcherHandle(AsyncHandle, Generic[ResultT]):
    """Async proxy of the handle of a `Batcher`."""

    __slots__ = ()

    if TYPE_CHECKING:  # At run time, `make_proxy_class` generates these members.

        async def call(
            self,
            request: Any,
            *,
            key: Hashable = None,
            priority: int = 0,
            timeout: float | None = None,
        ) -> ResultT: ...
        async def statistics(self) -> BatcherStatistics: ...

    async def __call__(self, request: Any, **options: Any) -> ResultT:
        """Submit `request` with the options of `Batcher.__call__`, and return its result."""
        result: ResultT = await call_batcher(self.sync, request, options)
        return result

    async def map(self, items: Iterable[Any], **options: Any) -> list[ResultT]:
        """Submit `items` in one message, as `Batcher.map` does, and return their results."""
        results: list[ResultT] = await call_method(
            self.sync, "map", (as_item_list(items),), options
        )
        return results

    call_many = map

    def stream(self, request: Any, **options: Any) -> ResponseStream[ResultT]:
        """Submit `request` with the options of `Batcher.stream`, and return its items."""
        items: ResponseStream[ResultT] = self.sync.stream(request, **options)
        return items


@functools.lru_cache(maxsize=256)
def _get_async_handle_class(
    base_class: type[AsyncHandle], handle_class: type[ResourceClient]
) -> Any:
    return make_proxy_class(
        f"Async{handle_class.__name__}",
        base_class,
        handle_class._resource_method_specs,
        _make_async_handle_member,
        module_name="tfqueues.remote",
    )


def _make_async_handle_member(name: str, spec: MethodSpec) -> Any:
    if name.startswith("_"):
        return get_sync_length if name == "__len__" else None
    if spec.is_property:
        return make_forwarding_property(name)

    async def forward_call(self: AsyncHandle, /, *args: Any, **kwargs: Any) -> Any:
        result = await call_method(self.sync, name, args, kwargs)
        return get_only_argument(args, kwargs) if spec.returns_argument else result

    async def run_client_method(self: AsyncHandle, /, *args: Any, **kwargs: Any) -> Any:
        assert spec.client_method is not None
        steps, result = spec.client_method(*args, **kwargs), None
        while True:
            try:
                method_name, arguments = steps.send(result)
            except StopIteration as stop:
                return stop.value
            result = await call_method(self.sync, method_name, arguments, {})

    method = forward_call if spec.client_method is None else run_client_method
    method.__name__ = method.__qualname__ = name
    return method
