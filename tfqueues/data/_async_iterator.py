"""`AsyncDatasetIterator`, which implements `async for` over a dataset."""

from collections.abc import Callable, Mapping
from typing import Any

import anyio.lowlevel

from tfqueues.async_._threads import ThreadedAsyncIterator
from tfqueues.data._iterator import DatasetIterator
from tfqueues.data._pipeline.stage import END


class AsyncDatasetIterator(ThreadedAsyncIterator):
    """Runs a pipeline on a thread.

    The thread only buffers the next element, and the task takes it, so cancellation loses nothing.

    Args:
        iterator: The blocking iterator, which is available as `sync`.
    """

    def __init__(self, iterator: DatasetIterator) -> None:
        super().__init__(iterator._fork_guard)
        self.sync = iterator
        self._lock = anyio.Lock(fast_acquire=True)
        self._start_thread("dataset", iterator.close, closes_at_exit=True)

    @property
    def ignored_errors(self) -> int:
        """The number of errors that `ignore_errors` skipped."""
        return self.sync.ignored_errors

    async def __anext__(self) -> Any:
        self._fork_guard.check_process()
        await anyio.lowlevel.checkpoint()
        async with self._lock:
            await self._finish_pending_call()
            if self._is_thread_running and not self.sync._reader.is_ready:
                self._submit_call(self.sync.prepare)
                await self._finish_pending_call()
            element = next(self.sync, END)
        if element is END:
            raise StopAsyncIteration
        return element

    async def _run_on_thread(self, fn: Callable[..., Any], *args: Any) -> Any:
        self._fork_guard.check_process()
        async with self._lock:
            await self._finish_pending_call()
            if not self._is_thread_running:
                return fn(*args)
            self._submit_call(fn, *args)
            return await self._finish_pending_call()

    async def state_dict(self) -> dict[str, Any]:
        """Return the state after the last element that was returned.

        Returns:
            The result of `DatasetIterator.state_dict`.

        Raises:
            FailedPreconditionError: The pipeline cannot be resumed.
        """
        self.sync._reader.stage.check_resumable()
        state: dict[str, Any] = await self._run_on_thread(self.sync.state_dict)
        return state

    async def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state.

        Args:
            state: A result of `state_dict` for the same pipeline.

        Raises:
            InvalidArgumentError: `state` is corrupt or belongs to another pipeline.
        """
        await self._run_on_thread(self.sync.load_state_dict, state)
