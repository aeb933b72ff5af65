"""The async iterator over the elements or batches of a queue."""

from typing import Any, Self

from tfqueues._kernels.waiting.resource import Call, NonBlockingTimeout
from tfqueues.async_._kernels.task_state import is_checkpoint_due
from tfqueues.async_._waiting import run_checkpoint, wait_for_call
from tfqueues.errors import OutOfRangeError
from tfqueues.resources.queues._kernels.queue import QueueReader


class AsyncQueueReader:
    """Async proxy of a `QueueReader`. It buffers no elements, so it does not need to be closed."""

    __slots__ = ("_read", "_timeout", "sync")

    def __init__(self, reader: QueueReader) -> None:
        self.sync = reader
        self._read = reader.read
        self._timeout = NonBlockingTimeout(reader.timeout)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if is_checkpoint_due():
            await run_checkpoint()
        try:
            outcome = self._read(self._timeout)
            return await wait_for_call(outcome) if isinstance(outcome, Call) else outcome
        except OutOfRangeError:
            raise StopAsyncIteration from None
