"""`AsyncStream`: the async iterator over the results of `Session.stream`."""

from collections.abc import Iterable
from typing import Any, Self

import anyio.lowlevel

from tfqueues._utils.context_managers import AsyncExitMixin
from tfqueues._utils.forks import ForkGuard
from tfqueues.async_._bridges import BlockingIteratorAdapter
from tfqueues.async_._threads import ThreadedAsyncIterator, run_in_executor
from tfqueues.errors import CancelledError, FailedPreconditionError
from tfqueues.runners._leases import LeaseScope, can_lease
from tfqueues.sessions import Session, Stream

_END = object()


class _StreamReader:
    """Opens, reads and closes a blocking `Stream`. Its methods run on the stream's thread."""

    def __init__(self, session: Session, batches: Iterable[Any], state: Any) -> None:
        self._session, self._state = session, state
        self._batches: Iterable[Any] | None = batches
        self._stream: Stream | None = None
        # Holds the leases of a result until a task receives the result.
        self.leases = LeaseScope()

    def read_result(self) -> tuple[Any, BaseException | None]:
        """Return the next result or `_END`, and the exception that ended the stream or None."""
        try:
            if self._stream is None:
                batches, self._batches = self._batches, None
                if batches is None:
                    return _END, None
                self._stream = self._session.stream(batches, state=self._state)
                self._state = None
            if can_lease(self._stream):
                return self.leases.read_next(self._stream), None
            return next(self._stream), None
        except StopIteration:
            return _END, None
        except BaseException as error:
            return _END, error

    def state_dict(self) -> Any:
        assert self._stream is not None
        return self._stream.state_dict()

    def close(self) -> None:
        self._batches = None
        self.leases.registry.close()
        if self._stream is not None:
            self._stream.close()
        self.leases.registry.restore_abandoned()


class AsyncStream(ThreadedAsyncIterator, AsyncExitMixin):
    """Async iterator over a session's results, which a dedicated thread computes.

    If a task is cancelled while it waits for a result, the next wait returns that result. Only one
    task at a time may wait. Leaving an `async with` block calls `aclose`.
    """

    def __init__(self, session: Session, batches: Iterable[Any], state: Any) -> None:
        super().__init__(ForkGuard("The stream"))
        # The arguments of the reader, until the first `__anext__` call starts it.
        self._reader_arguments: tuple[Session, Iterable[Any], Any] | None = session, batches, state
        self._reader: _StreamReader | None = None
        self._has_waiter = self._has_ended = self._is_cancelled = False

    async def __anext__(self) -> Any:
        return await self._anext_into(None)

    async def _anext_into(self, consumer: LeaseScope | None) -> Any:
        """Return the next result, and move its leases to `consumer`, or else release them."""
        self._fork_guard.check_process()
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._has_waiter:
            raise FailedPreconditionError("Another task is already waiting for this stream.")
        result, error = (_END, None) if self._has_ended else await self._read_result(consumer)
        if result is not _END:
            return result
        was_closed = self._has_ended
        self._end_stream()
        if self._is_cancelled:
            raise CancelledError("The stream was cancelled, because its session was closed.")
        raise StopAsyncIteration if error is None or was_closed else error

    async def _read_result(self, consumer: LeaseScope | None) -> Any:
        if (reader_arguments := self._reader_arguments) is not None:
            self._reader_arguments = None
            self._start_reader(*reader_arguments)
        if self._reader is None:
            return _END, None
        leases = self._reader.leases
        leases.consumer = consumer
        if consumer is not None:
            leases.registry.copies_values |= consumer.registry.copies_values
        if self._pending_call is None:
            self._submit_call(self._reader.read_result)
        self._has_waiter = True
        try:
            outcome = await self._finish_pending_call()
        finally:
            self._has_waiter = False
        return (
            (_END, None) if leases.arrived and not leases.deliver(leases.pop_arrived()) else outcome
        )

    def _start_reader(self, session: Session, batches: Iterable[Any], state: Any) -> None:
        self._reader = _StreamReader(session, batches, state)
        stop_adapter = None
        if isinstance(batches, BlockingIteratorAdapter):
            batches.start()
            stop_adapter = batches.stop
        self._start_thread("session-stream", self._reader.close, on_stop=stop_adapter)
        if self._has_ended:  # Another thread closed the session concurrently.
            self._stop_thread()

    async def state_dict(self) -> Any:
        """Return the position of the stream, like `Stream.state_dict`.

        Returns:
            A state. To resume, pass it to `AsyncSession.stream` as `state`.

        Raises:
            FailedPreconditionError: If no result was received yet, the stream has ended, or a
                cancelled wait left a result pending.
        """
        self._fork_guard.check_process()
        if self._executor is None or self._has_ended or self._pending_call is not None:
            raise FailedPreconditionError(
                "An async stream has a state only immediately after it has returned a result."
            )
        assert self._reader is not None
        return await run_in_executor(self._executor, self._reader.state_dict)

    async def aclose(self) -> None:
        """Close the stream, like `Stream.close`. A result that no task received is unconsumed."""
        self._fork_guard.check_process()
        self._end_stream()
        self._pending_call = None
        await self._join_thread()

    def _end_stream(self) -> None:
        self._has_ended, self._reader_arguments = True, None
        self._stop_thread()

    def _cancel(self) -> None:
        """End the stream with `CancelledError`. `Session.close` calls this."""
        self._is_cancelled = self._is_cancelled or not self._has_ended
        self._end_stream()

    async def __aenter__(self) -> Self:
        self._fork_guard.check_process()
        return self

    async def _aexit(self, error: BaseException | None) -> None:
        await self.aclose()
