"""The async proxies of a queue handle and of its readers, reservations and writers."""

from contextlib import suppress
from typing import Any, Self

import anyio

from tfqueues._concurrency.threads import SHORT_GRACE_SECONDS
from tfqueues._utils.context_managers import AsyncExitMixin
from tfqueues.async_._proxy import AsyncResource
from tfqueues.async_._queue import AsyncQueueInterface
from tfqueues.async_._waiting import make_async_method
from tfqueues.errors import OpError, OutOfRangeError
from tfqueues.remote._client.async_handle import AsyncHandle, call_method
from tfqueues.remote._client.reader import RemoteQueueReader
from tfqueues.remote._client.reservation import RemoteReservation
from tfqueues.remote._client.task_waiter import TaskWaiter, run_checkpoint_if_due
from tfqueues.remote._client.writer import Writer
from tfqueues.resources import Slot


class AsyncRemoteQueueReader(AsyncResource[RemoteQueueReader]):
    """Async iterator over the elements or batches of a remote queue."""

    __slots__ = ()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await call_method(self.sync.client, *self.sync.dequeue_request)
        except OutOfRangeError:
            raise StopAsyncIteration from None


class AsyncRemoteReservation(AsyncResource[RemoteReservation], AsyncExitMixin):
    """Async context manager that waits for capacity on entry, and sends its slot on exit."""

    __slots__ = ()

    async def __aenter__(self) -> Slot:
        await run_checkpoint_if_due()
        return await self.sync.reserve_slot(TaskWaiter())

    async def _aexit(self, error: BaseException | None) -> None:
        await self.sync.publish_slot(TaskWaiter(), error)


class AsyncWriter(AsyncResource[Writer], AsyncExitMixin):
    """Async proxy of a `Writer`. Leaving an `async with` block flushes it."""

    __slots__ = ()
    enqueue = make_async_method(Writer.enqueue)
    enqueue_many = make_async_method(Writer.enqueue_many)
    flush = make_async_method(Writer.flush)

    async def __aenter__(self) -> Self:
        self.sync.__enter__()
        return self

    async def _aexit(self, error: BaseException | None) -> None:
        try:
            if error is None:
                await self.flush()
            elif not isinstance(error, GeneratorExit):
                with suppress(OpError), anyio.CancelScope(shield=True):
                    await self.flush(SHORT_GRACE_SECONDS)
        finally:
            self.sync._stop_sender(error)


class AsyncQueueHandle(AsyncHandle, AsyncQueueInterface):
    """The async proxy that `wrap` returns for a `QueueHandle`."""

    __slots__ = ()

    def batches(
        self,
        n: int,
        drop_remainder: bool = False,
        timeout: float | None = None,
        *,
        return_lengths: bool = False,
    ) -> AsyncRemoteQueueReader:
        """Return `QueueHandle.batches` with the same arguments, for `async for`."""
        reader = self.sync.batches(n, drop_remainder, timeout, return_lengths=return_lengths)
        return AsyncRemoteQueueReader(reader)

    def reserve(
        self, timeout: float | None = None, *, shapes: Any = None
    ) -> AsyncRemoteReservation:
        """Return `QueueHandle.reserve` with the same arguments, for `async with`."""
        return AsyncRemoteReservation(self.sync.reserve(timeout, shapes=shapes))

    def writer(self) -> AsyncWriter:
        """Return `QueueHandle.writer` with coroutine methods, for `async with`."""
        return AsyncWriter(self.sync.writer())

    def __aiter__(self) -> AsyncRemoteQueueReader:
        return AsyncRemoteQueueReader(iter(self.sync))
