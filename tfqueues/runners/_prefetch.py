"""`Prefetcher`: reads an iterator ahead of its consumer, on a thread of its own."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import Any, Self

from tfqueues._kernels.waiting.primitives import Semaphore
from tfqueues._utils.context_managers import ExitMixin
from tfqueues.errors import OutOfRangeError, ProducerError
from tfqueues.resources.queues._queues import PrivateQueue
from tfqueues.runners._executor import FeedExecutor, FeedOptions
from tfqueues.runners._kernels.sequencer import Sequencer, Worker
from tfqueues.runners._kernels.worker_timer import FeedMetrics


class Prefetcher(ExitMixin):
    """Yields the items of `iterator`, and then raises its exception, if any, unchanged.

    Call `start`, or run the result of `make_thread_target`, or run `worker` as a task that applies
    `pack_item` to each item.

    Args:
        iterator: The source of the items.
        buffer_size: Maximum number of buffered items. A waiting `read_batch` admits more.
        name: Name of the buffer, which is also part of the name of the thread.
        is_strict: Whether the item that is being read counts toward `buffer_size`.
        copy_item: Applied to each item before `iterator` is advanced again.
        feed_metrics: Where to record the time spent in `iterator`.
    """

    def __init__(
        self,
        iterator: Iterator[Any],
        buffer_size: int,
        *,
        name: str,
        is_strict: bool = False,
        copy_item: Callable[[Any], Any] | None = None,
        feed_metrics: FeedMetrics | None = None,
    ) -> None:
        self._buffer_slots = Semaphore(buffer_size) if is_strict else None
        if self._buffer_slots is not None:
            iterator = map(partial(_read_into_slot, self._buffer_slots), repeat(iterator))
        self._iterator = iterator
        self.pack_item = _pack_item if copy_item is None else lambda item: (copy_item(item),)
        buffer = PrivateQueue(None if is_strict else buffer_size, "object", name=name)
        # The executor opens no source, because its worker receives `iterator` directly.
        executor = FeedExecutor(buffer, None, FeedOptions(feed_metrics=feed_metrics))
        executor.sequencer.annotates_errors = False
        self._executor: FeedExecutor | None = executor

    @property
    def sequencer(self) -> Sequencer:
        return self._get_executor().sequencer

    @property
    def worker(self) -> Worker:
        return self.sequencer.workers[0]

    def _get_executor(self) -> FeedExecutor:
        assert self._executor is not None, "The prefetcher is closed."
        return self._executor

    def start(self) -> Self:
        """Start the thread that reads the iterator."""
        self._get_executor().start_threads([self.make_thread_target()])
        return self

    def make_thread_target(self) -> Callable[[], None]:
        """Return the function that reads the iterator. Only that function keeps the iterator."""
        iterator, self._iterator = self._iterator, iter(())
        return partial(self.worker.run_loop, iterator, self.pack_item)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (executor := self._executor) is None:
            raise StopIteration
        try:
            item = executor.queue.dequeue()
        except OutOfRangeError:
            raise StopIteration from None
        except ProducerError as wrapper:
            error = wrapper.__cause__ or wrapper
        else:
            if self._executor is None:  # `close` is emptying the buffer, and may have taken items.
                raise StopIteration
            if self._buffer_slots is not None:
                self._buffer_slots.release()
            return item
        try:
            raise error  # Outside the handler, so that the wrapper does not become its context.
        finally:
            del error, executor  # Each would form a reference cycle with the traceback.

    def read_batch(self, max_count: int, linger_seconds: float) -> list[Any]:
        """Wait for one item, and up to `linger_seconds` for more. At the end, return no items."""
        try:
            return list(self._get_executor().queue.dequeue_batch(max_count, linger_seconds))
        except OutOfRangeError:
            return []
        except ProducerError as wrapper:
            error = wrapper.__cause__ or wrapper
        raise error

    def is_drained(self, blocked_read_count: int) -> bool:
        """Return whether the consumer has received the item of every read that is not blocked."""
        is_busy = self.sequencer.count_busy_workers() > blocked_read_count
        return not (is_busy or len(self._get_executor().queue))

    def has_waiting_consumer(self) -> bool:
        buffer = self._get_executor().queue
        return buffer._store.consumer_waits.open_span_count > 0 and not buffer.is_closed()

    def stop(self) -> None:
        """Stop reading the iterator, without waiting. The buffered items remain."""
        self._get_executor().stop(None)

    def close(self) -> None:
        """Stop reading, wait briefly for the thread, and drop the buffered items."""
        executor, self._executor = self._executor, None
        if executor is None or executor.fork_guard.is_inherited:
            return
        executor.cancel()
        # A traceback that the caller keeps may still refer to the buffer.
        with suppress(ProducerError):
            for _ in executor.queue:
                pass

    def __enter__(self) -> Self:
        return self

    def _exit(self, error: BaseException | None) -> None:
        self.close()


def _pack_item(item: Any) -> tuple[Any]:
    """Wrap `item`, so that the queue does not take a sequence for a list of components."""
    return (item,)


def _read_into_slot(buffer_slots: Semaphore, iterator: Iterator[Any]) -> Any:
    buffer_slots.acquire()
    return next(iterator)
