"""The caller's side of `Batcher.stream`: the buffer of a request, and the iterator over it."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from tfqueues._kernels.waiting.sleeper import Sleeper
from tfqueues._utils.context_managers import AsyncExitMixin, ExitMixin
from tfqueues.async_._batcher.remote_call import BatcherCall
from tfqueues.async_._batcher.stream_states import RetryGroup, RowRecord, State
from tfqueues.async_._kernels.requests import Request, wait_blocking
from tfqueues.async_._kernels.task_state import is_checkpoint_due
from tfqueues.async_._waiting import run_checkpoint, wait_for_call
from tfqueues.resources.batching._kernels.backlog import Backlog

ItemT = TypeVar("ItemT")


class StreamRequest(Request):
    """A request with a buffer of items. Its response marks the end of the items.

    Attributes:
        items: The items that the reader has yet to take.
        capacity: The number of unread items at which the request is paused.
        produced_count: The number of rows that the worker has sent. Only the worker changes it.
        consumed_count: The number of items that the reader has taken.
        is_paused: The buffer became full, and is not yet half empty.
        has_ended: The worker has sent the last row.
        state: The dict that `fn` receives for the request.
        sent_items: Copies of the rows that were sent, if `fn` has a parameter for them.
        record: The rows that `fn` has computed. During a replay, it is behind `produced_count`.
        expected_record: The rows that were sent, from a restart until its replay is verified.
        retry_group: The group of the last restart, until `record` exceeds `retry_end` rows.
    """

    def __init__(self, backlog: Backlog, timeout: float | None, capacity: int) -> None:
        super().__init__(backlog, None, timeout)
        self.capacity, self._wake_worker = capacity, backlog.interrupt
        self.items: deque[Any] = deque()
        self.state: State = {}
        self.sent_items: list[Any] = []
        self.record = RowRecord()
        self.expected_record: RowRecord | None = None
        self.retry_group: RetryGroup | None = None
        self.produced_count = self.consumed_count = self.retry_end = 0
        self.is_paused = self.has_ended = False

    def restart(self) -> None:
        """Start again from an empty dict, after `sent_items` or else with a replay."""
        self.state = {}
        if not self.sent_items:
            self.expected_record, self.record = self.expected_record or self.record, RowRecord()

    def verify_row(self, row: Any, is_end: bool) -> bool:
        """Record the next row of `fn`. Return False if a replay differs from the sent rows."""
        if self.record.row_count < self.produced_count:
            is_valid = not is_end
        else:  # This follows the step, so that a failing request raises its own exception.
            expected_record, self.expected_record = self.expected_record, None
            is_valid = expected_record is None or expected_record.matches(self.record)
        if is_end:
            return is_valid
        if self.sent_items:  # The request is never replayed, so only the count is needed.
            self.record.row_count += 1
        else:
            self.record.add_row(row)
        return is_valid

    def is_completed(self) -> bool:
        """Return whether `take_items` has something to return or raise."""
        return bool(self.items) or super().is_completed()

    def take_items(self, max_count: float) -> list[Any]:
        """Return the next items. After the last, return an empty list or raise the error."""
        if not self.items:
            self.get_response()
        items = [self.items.popleft() for _ in range(int(min(len(self.items), max_count)))]
        self.consumed_count += len(items)
        if self.is_paused and self.produced_count - self.consumed_count <= self.capacity // 2:
            self._wake_worker()
        return items

    def update_pause(self) -> bool:
        """Update and return `is_paused`. Only the worker calls this."""
        if self.produced_count - self.consumed_count >= self.capacity:
            self.is_paused = True
        # The count is read again, in case the reader ran before `is_paused` was set.
        if self.is_paused and self.produced_count - self.consumed_count <= self.capacity // 2:
            self.is_paused = False
        return self.is_paused


class StreamRead(BatcherCall):
    """The call that waits for a stream's next items. It is repeated for each read."""

    _request: StreamRequest
    max_count: float = 1

    def result(self) -> list[Any]:
        return self._request.take_items(self.max_count)


class StreamLease(BatcherCall):
    """A handle's call that never finishes. When it is cancelled or lost, its stream is closed."""

    def __init__(self, close_stream: Callable[[BaseException], None]) -> None:
        self._close_stream, self.wake_at = close_stream, math.inf

    def attempt(self, sleeper: Sleeper) -> bool:
        return False

    def abandon(self, error: BaseException) -> None:
        self._close_stream(error)


class ResponseStream(ExitMixin, AsyncExitMixin, Generic[ItemT]):
    """The items of one request to `Batcher.stream`, for `async for` or, on a thread, `for`.

    The request leaves its batch when the stream is closed or freed, or when a read is cancelled.
    As a context manager of either kind, the stream closes on exit.
    """

    def __init__(self) -> None:
        self._items: deque[ItemT] = deque()
        self._is_closed = False

    def _read_blocking(self) -> list[ItemT]:
        raise NotImplementedError

    async def _read(self) -> list[ItemT]:
        raise NotImplementedError

    def _cancel(self) -> None:
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ItemT:
        if not (self._items or self._is_closed):
            try:
                self._items += self._read_blocking()
            finally:
                if not self._items:
                    self.close()
        if not self._items:
            raise StopIteration
        return self._items.popleft()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ItemT:
        if not (self._items or self._is_closed):
            try:
                if is_checkpoint_due():
                    await run_checkpoint()
                self._items += await self._read()
            finally:
                if not self._items:
                    self.close()
        if not self._items:
            raise StopAsyncIteration
        return self._items.popleft()

    def close(self) -> None:
        """Cancel the request, and discard its unread items. Closing again has no effect."""
        self._items.clear()
        if not self._is_closed:
            self._is_closed = True
            self._cancel()

    async def aclose(self) -> None:
        """The form of `close` that `contextlib.aclosing` calls."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def _exit(self, error: BaseException | None) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def _aexit(self, error: BaseException | None) -> None:
        self.close()

    def __del__(self) -> None:
        with suppress(Exception):
            self.close()


class LocalStream(ResponseStream[ItemT]):
    """A stream in the Batcher's own process."""

    def __init__(self, call: StreamRead) -> None:
        super().__init__()
        self._call: Any = call

    def _read_blocking(self) -> list[ItemT]:
        items: list[ItemT] = wait_blocking(self._call)
        return items

    async def _read(self) -> list[ItemT]:
        items: list[ItemT] = await wait_for_call(self._call)
        return items

    def _cancel(self) -> None:
        self._call.abandon(GeneratorExit())
