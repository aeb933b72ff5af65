"""Adapters between async code and code that does not follow structured concurrency.

`BlockingIteratorAdapter` lets a thread read an async iterator, and `exit_task_group` exits a task
group that was entered in an `__aenter__` method.
"""

import asyncio
import contextvars
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import suppress
from typing import Any, Self

import anyio
import anyio.abc
import anyio.lowlevel

from tfqueues._concurrency.threads import SHORT_GRACE_SECONDS
from tfqueues._kernels.waiting.primitives import Event, Semaphore
from tfqueues.async_._proxy import AsyncResource
from tfqueues.async_._threads import AsyncEvent
from tfqueues.async_._waiting import make_async_method
from tfqueues.errors import CancelledError
from tfqueues.resources.queues._kernels.recording import get_recorder, record_awaitable
from tfqueues.resources.queues._queues import PrivateQueue
from tfqueues.runners._leases import LeaseScope

# asyncio keeps only weak references to its tasks.
_background_tasks: set[asyncio.Task[None]] = set()


async def exit_task_group(task_group: anyio.abc.TaskGroup, *, cancel: bool) -> None:
    """Wait for the tasks of `task_group`, after cancelling them if `cancel` is true.

    The tasks raise only `KeyboardInterrupt`, which is re-raised without an `ExceptionGroup`.
    """
    if cancel:
        task_group.cancel_scope.cancel()
    try:
        await task_group.__aexit__(None, None, None)
    except BaseExceptionGroup as exception_group:
        raise exception_group.exceptions[0] from None


class _AsyncSemaphore(AsyncResource[Semaphore]):
    __slots__ = ()
    acquire = make_async_method(Semaphore.acquire)


class BlockingIteratorAdapter:
    """Blocking iterator over an async iterator. A task reads one item for each `__next__` call.

    The task is dedicated to the adapter, because cancelling a task that waits inside an async
    generator terminates the generator.
    """

    def __init__(self, source: AsyncIterator[Any]) -> None:
        self._source = source
        self._consumer: LeaseScope | None = None
        self._recorder: Any = None
        self._read_requests = Semaphore(0)
        self._replies = PrivateQueue(None, [object, object])
        self._stop_event = Event()

    def start(self) -> None:
        """Start the reading task. The caller runs on the event loop of the source."""
        _spawn_background_task(self._run_until_stopped)

    def stop(self) -> None:
        """Cancel the reading task. Any thread may call this."""
        self._stop_event.set()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._recorder = get_recorder()
        self._read_requests.release()
        item, error = self._replies.dequeue()
        if error is not None:
            raise StopIteration if isinstance(error, StopAsyncIteration) else error
        return item

    def _can_lease(self) -> bool:
        return hasattr(type(self._source), "_anext_into")

    def _next_into(self, consumer: LeaseScope) -> Any:
        """Return the next result of an async stream, and move its leases to `consumer`."""
        self._consumer = consumer
        return next(self)

    async def _read_source(self) -> Any:
        source: Any = self._source
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            return await source._anext_into(consumer)
        return await record_awaitable(anext(source), self._recorder)

    async def _run_until_stopped(self) -> None:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(self._serve_read_requests)
            await AsyncEvent(self._stop_event).wait()
            task_group.cancel_scope.cancel()

    async def _serve_read_requests(self) -> None:
        failure: BaseException = CancelledError("The task that read the async source has ended.")
        read_requests = _AsyncSemaphore(self._read_requests)
        try:
            while True:
                await read_requests.acquire()
                self._replies.enqueue((await self._read_source(), None))
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            failure = error
        finally:
            self._replies.enqueue((None, failure))
            self.stop()
            if isinstance(self._source, AsyncGenerator):
                # No caller can receive an exception, and one in a system task would end trio's run.
                with anyio.move_on_after(SHORT_GRACE_SECONDS, shield=True), suppress(Exception):
                    await self._source.aclose()


def _spawn_background_task(task_fn: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Start a task outside any task group, because `async for` has no block that could own one."""
    loop = anyio.lowlevel.current_token().native_token
    if isinstance(loop, asyncio.AbstractEventLoop):
        task = loop.create_task(task_fn())
        _background_tasks.add(task)
        task.add_done_callback(_background_tasks.discard)
    else:
        sys.modules["trio"].lowlevel.spawn_system_task(task_fn, context=contextvars.copy_context())
