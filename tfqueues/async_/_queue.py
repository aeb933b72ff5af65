"""`AsyncQueue`: the async proxy of a queue, with iteration, reservations and feeds."""

from collections.abc import AsyncIterable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, Self

from tfqueues._specs.dtypes import DType
from tfqueues._specs.shapes import Shape
from tfqueues._utils.context_managers import AsyncExitMixin
from tfqueues.async_._feed import AsyncFeed, feed
from tfqueues.async_._proxy import AsyncResource, get_sync_length
from tfqueues.async_._reader import AsyncQueueReader
from tfqueues.async_._waiting import make_async_method
from tfqueues.resources import QueueBase, Reservation, Slot


class AsyncReservation(AsyncResource[Reservation]):
    """Async context manager that waits for capacity on entry, and publishes its slot on exit."""

    __slots__ = ()
    _start = make_async_method(Reservation.start)

    async def __aenter__(self) -> Slot:
        return self.sync.create_slot(await self._start(self.sync.timeout))

    # This is a hot path, so it avoids the additional coroutine of `AsyncExitMixin`.
    async def __aexit__(self, *exception_info: Any) -> None:
        self.sync.__exit__(*exception_info)


class AsyncQueueInterface:
    """The members that the async proxies of a queue and of a queue handle have in common."""

    __slots__ = ()

    if TYPE_CHECKING:  # At run time, `make_proxy_class` generates these members.
        sync: Any
        name: str
        dtypes: list[DType]
        shapes: list[Shape] | None
        names: list[Any] | None
        capacity: int | None
        memory_limit: int | None
        enqueue = make_async_method(QueueBase.enqueue)
        enqueue_many = make_async_method(QueueBase.enqueue_many)
        dequeue = make_async_method(QueueBase.dequeue)
        dequeue_many = make_async_method(QueueBase.dequeue_many)
        dequeue_up_to = make_async_method(QueueBase.dequeue_up_to)
        dequeue_batch = make_async_method(QueueBase.dequeue_batch)
        close = make_async_method(QueueBase.close)
        fail = make_async_method(QueueBase.fail)
        is_closed = make_async_method(QueueBase.is_closed)
        size = make_async_method(QueueBase.size)
        statistics = make_async_method(QueueBase.statistics)
        state_dict = make_async_method(QueueBase.state_dict)
        load_state_dict = make_async_method(QueueBase.load_state_dict)
        __len__ = get_sync_length

    def feed(
        self,
        source: Iterable[Any] | AsyncIterable[Any],
        fn: Callable[[Any], Any] | None = None,
        workers: int | Literal["auto"] = 1,
        **options: Any,
    ) -> AsyncFeed:
        """Create a feed into this queue. `tfqueues.async_.feed` documents the exceptions.

        Args:
            source: Iterable or async iterable of items.
            fn: Function or coroutine function that converts an item to an element, or None.
            workers: Number of concurrent calls of `fn`, or "auto".
            **options: The keyword-only arguments of `tfqueues.async_.feed`.

        Returns:
            An `AsyncFeed`, which starts when its `async with` block is entered.
        """
        return feed(self.sync, source, fn, workers, **options)


class AsyncQueue(AsyncResource[QueueBase], AsyncQueueInterface, AsyncExitMixin):
    """The async proxy that `wrap` returns for a queue.

    `async for` dequeues elements until the queue is closed and empty. Leaving an `async with`
    block closes the queue, or fails it if the block raised an exception.
    """

    __slots__ = ()

    def batches(
        self,
        n: int,
        drop_remainder: bool = False,
        timeout: float | None = None,
        *,
        return_lengths: bool = False,
    ) -> AsyncQueueReader:
        """Return an async iterator over batches, which ends when the queue is closed and empty.

        Args:
            n: Number of elements in each batch.
            drop_remainder: Whether to omit a final batch of fewer than `n` elements.
            timeout: Maximum seconds to wait for each batch, or None for no limit.
            return_lengths: Whether to yield `(batch, lengths)`, with the unpadded lengths.

        Returns:
            The async iterator. It raises `DeadlineExceededError` if `timeout` expires.

        Raises:
            InvalidArgumentError: If `n` is less than 1.
        """
        reader = self.sync.batches(n, drop_remainder, timeout, return_lengths=return_lengths)
        return AsyncQueueReader(reader)

    def reserve(self, timeout: float | None = None, *, shapes: Any = None) -> AsyncReservation:
        """Return an async context manager for writing one element in place.

        Args:
            timeout: Maximum seconds to wait for free capacity, or None for no limit.
            shapes: The shapes of the element's components, if the queue's shapes are not fixed.

        Returns:
            A context manager that waits for capacity and returns a `Slot`. It enqueues the element
            at the end of its block, unless the block raised an exception.

        Raises:
            InvalidArgumentError: If `shapes` is missing or does not match the queue's shapes.
        """
        return AsyncReservation(self.sync.reserve(timeout, shapes=shapes))

    def __aiter__(self) -> AsyncQueueReader:
        return AsyncQueueReader(self.sync.__iter__())

    async def __aenter__(self) -> Self:
        return self

    async def _aexit(self, error: BaseException | None) -> None:
        self.sync.__exit__(None, error, None)
