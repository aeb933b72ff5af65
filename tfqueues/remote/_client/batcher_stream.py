"""The stream of a `Batcher`'s handle."""

import secrets
from collections.abc import Hashable
from typing import Any, TypeVar

from tfqueues._kernels.waiting.primitives import run_blocking
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._utils.arguments import as_seconds
from tfqueues.async_._batcher.streams import ResponseStream
from tfqueues.remote._client.client import ResourceClient
from tfqueues.remote._client.task_waiter import TaskWaiter
from tfqueues.remote._client.waiters import THREAD_WAITER, ReplyWaiter

ItemT = TypeVar("ItemT")


class RemoteStream(ResponseStream[ItemT]):
    """Reads all buffered items with each call.

    The call that opens the stream stays pending. The owner process closes the stream when that call
    is cancelled, or when the connection is lost.
    """

    def __init__(
        self,
        client: ResourceClient,
        request: Any,
        key: Hashable,
        priority: int,
        timeout: float | None,
    ) -> None:
        super().__init__()
        self._client, self._args = client, (secrets.token_bytes(16),)
        self._deadline = None if timeout is None else get_time() + as_seconds(timeout, "timeout")
        kwargs = {"arguments": (request, key, priority), "timeout": timeout}
        self._opening_call = client._make_call("stream", self._args, kwargs)
        self._opening_call.send()

    async def _read_with(self, waiter: ReplyWaiter) -> list[ItemT]:
        client, deadline = self._client, self._deadline
        kwargs = {"timeout": None if deadline is None else max(deadline - get_time(), 0)}
        items: list[ItemT] | None = await client._run_method(waiter, "stream", self._args, kwargs)
        if items is None:  # The opening call has failed, and this raises its exception.
            await client._complete(waiter, self._opening_call, "stream", self._args, {})
        return items or []

    def _read_blocking(self) -> list[ItemT]:
        return run_blocking(self._read_with(THREAD_WAITER))

    async def _read(self) -> list[ItemT]:
        return await self._read_with(TaskWaiter())

    def _cancel(self) -> None:
        self._opening_call.close(True)
