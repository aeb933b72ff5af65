"""`QueueClient`: calls to a remote queue, with leases on the dequeued elements.

The holder of a lease keeps the dequeued values, and sends them back to restore them.
"""

import copy
from functools import partial
from typing import Any

from tfqueues._kernels.storage.layout import Layout
from tfqueues._kernels.waiting.primitives import run_blocking
from tfqueues._specs.component import Component
from tfqueues._specs.element import ElementSpec
from tfqueues._specs.padding import make_padding
from tfqueues._specs.tree import get_leaves, unflatten_like
from tfqueues._utils.cached_property import cached_property
from tfqueues.errors import UnavailableError
from tfqueues.remote._client.client import ResourceClient
from tfqueues.remote._client.connection import Endpoint
from tfqueues.remote._client.waiters import THREAD_WAITER, ReplyWaiter
from tfqueues.remote._kernels.multiplexer import CallGroup, RemoteCall
from tfqueues.remote._protocol import REQUEUE, RESERVE, WITH_SERIALS, ResourceMetadata
from tfqueues.resources.queues._kernels.recording import get_recorder
from tfqueues.runners._leases import ValueLease


class QueueClient(ResourceClient):
    """The base class of `QueueHandle` that readers and reservations use."""

    def __init__(self, endpoint: Endpoint, metadata: ResourceMetadata) -> None:
        super().__init__(endpoint, metadata)
        assert metadata.queue is not None
        self._queue_metadata = metadata.queue

    @cached_property
    def _layout(self) -> Layout:
        spec = self._queue_metadata.spec
        return Layout(spec, make_padding(spec), object())

    def _call_method(self, method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if get_recorder() is None:
            return ResourceClient._call_method(self, method_name, args, kwargs)
        return run_blocking(self._run_method(THREAD_WAITER, method_name, args, kwargs))

    async def _run_method(
        self, waiter: ReplyWaiter, method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if (recorder := get_recorder()) is not None:
            spec = self._get_method_spec(method_name)
            if spec.enqueues:
                values = args[0] if args else kwargs.get("vals")
                is_batch = method_name != "enqueue"
                recorder.record_enqueue(self._token, self._queue_metadata.spec, values, is_batch)
            elif spec.dequeues and recorder.accepts_queue(self._token):
                value, lease = await self._dequeue_with_lease(waiter, method_name, args, kwargs)
                recorder.add_lease(self._token, lease)
                return copy.deepcopy(value)
        return await self._route_call(waiter, method_name, args, kwargs, 0)

    async def _route_call(
        self,
        waiter: ReplyWaiter,
        method_name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        flags: int,
    ) -> Any:
        """Return the result of a method, without recording it."""
        with self._make_call(method_name, args, kwargs, flags, waiter.loop) as call:
            return await self._complete(waiter, call, method_name, args, kwargs)

    async def _reserve(
        self, waiter: ReplyWaiter, calls: CallGroup, timeout: float | None, shapes: Any
    ) -> tuple["QueueClient", RemoteCall]:
        """Return a queue and its call that holds a reservation until `calls` is closed."""
        args, kwargs = (timeout,), {"shapes": shapes}
        call = calls.send(self._make_call(RESERVE, args, kwargs, 0, waiter.loop))
        await self._complete(waiter, call, RESERVE, args, kwargs)
        return self, call

    async def _dequeue_with_lease(
        self, waiter: ReplyWaiter, method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ValueLease]:
        """Return the result of a dequeue method, and a lease that shares its memory."""
        if method_name == "dequeue":
            element, serials = await self._route_call(
                waiter, method_name, args, kwargs, WITH_SERIALS
            )
            return element, ValueLease(self._requeue, [element].copy, serials or [None])
        (batch, lengths), serials = await self._route_call(
            waiter, method_name, args, {**kwargs, "return_lengths": True}, WITH_SERIALS
        )
        get_elements = partial(split_batch, self._queue_metadata.spec, batch, lengths)
        lease = ValueLease(
            self._requeue, get_elements, serials or [None] * len(get_leaves(batch)[0])
        )
        return ((batch, lengths) if kwargs.get("return_lengths") else batch), lease

    def _requeue(self, elements: list[Any], serials: list[Any]) -> None:
        """Return dequeued `elements` to the head of the queue, unless its owner process is lost."""
        try:
            self._call_method(REQUEUE, (elements, None if None in serials else serials), {})
        except UnavailableError:
            self._has_lost_elements = True
        else:
            self._has_lost_elements |= self._endpoint.has_exited_after_draining(self._token)


def split_batch(spec: ElementSpec, batch: Any, lengths: Any) -> list[Any]:
    """Return the elements of `batch` without padding. `lengths` is from `return_lengths=True`."""
    columns = list(zip(spec.components, get_leaves(batch), get_leaves(lengths), strict=True))

    def build_element(index: int) -> Any:
        return unflatten_like(batch, [_unpad_row(*column, index) for column in columns])

    return [build_element(index) for index in range(len(columns[0][1]))]


def _unpad_row(component: Component, column: Any, lengths: Any, index: int) -> Any:
    if lengths is None or component.shape is None:
        return column[index]
    unpadded_sizes = iter(lengths[index].reshape(-1))
    slices = [slice(next(unpadded_sizes) if size is None else size) for size in component.shape]
    return column[index][tuple(slices)]
