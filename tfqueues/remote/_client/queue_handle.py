"""`QueueHandle`: the handle of a queue, with iteration, reservations and writers."""

from typing import TYPE_CHECKING, Any

from tfqueues._utils.arguments import as_count
from tfqueues.remote._client.feed_relay import WriterRelay
from tfqueues.remote._client.handle import Handle
from tfqueues.remote._client.queue_client import QueueClient
from tfqueues.remote._client.reader import RemoteQueueReader
from tfqueues.remote._client.reservation import RemoteReservation
from tfqueues.remote._client.writer import Writer, make_writer

if TYPE_CHECKING:
    from tfqueues.remote._client.async_queue_handle import AsyncQueueHandle

    # For type checkers, a queue handle is a queue. At run time, its methods are generated.
    from tfqueues.resources import QueueBase as _QueueInterface
else:
    _QueueInterface = object


class QueueHandle(QueueClient, Handle, _QueueInterface):  # type: ignore[misc]
    """Handle of a queue. It has the methods and properties of the queue, and also `writer`.

    Iterating over it dequeues elements until the queue is closed and empty. It can be the
    destination of a `feed`.
    """

    def enqueue(self, vals: Any, timeout: float | None = None) -> None:
        """Enqueue one element, and wait until the owner process has accepted it.

        Args:
            vals: The element, with the structure of the queue's elements.
            timeout: Maximum seconds to wait for free capacity, or None for no limit.

        Raises:
            InvalidArgumentError: If `vals` does not match the queue's structure or shapes.
            DeadlineExceededError: If `timeout` expires.
            CancelledError: If the queue is closed.
            UnavailableError: If the owner process has ended or has freed the queue.
        """
        self._call_method("enqueue", (vals, timeout), {})

    def writer(self) -> Writer:
        """Return a `Writer`, which enqueues without waiting for each acknowledgement.

        Use it as `with handle.writer() as writer:`, which flushes at the end of the block.

        Raises:
            UnavailableError: If the owner process has ended.
        """
        return make_writer(self._endpoint, self._token, self._queue_metadata)

    def batches(  # type: ignore[override]
        self,
        n: int,
        drop_remainder: bool = False,
        timeout: float | None = None,
        *,
        return_lengths: bool = False,
    ) -> RemoteQueueReader:
        """Return an iterator over batches, which ends when the queue is closed and empty.

        Args:
            n: Number of elements in each batch.
            drop_remainder: Whether to omit a final batch of fewer than `n` elements.
            timeout: Maximum seconds to wait for each batch, or None for no limit.
            return_lengths: Whether to yield `(batch, lengths)`, with the unpadded lengths.

        Returns:
            The iterator. It raises `DeadlineExceededError` if `timeout` expires.

        Raises:
            InvalidArgumentError: If `n` is less than 1.
        """
        method_name = "dequeue_many" if drop_remainder else "dequeue_up_to"
        batch_size = as_count(n, "n", 1)
        return RemoteQueueReader(
            self, method_name, batch_size, timeout, return_lengths=return_lengths
        )

    def reserve(  # type: ignore[override]
        self, timeout: float | None = None, *, shapes: Any = None
    ) -> RemoteReservation:
        """Return a context manager that reserves capacity for one element.

        Args:
            timeout: Maximum seconds to wait for free capacity, or None for no limit.
            shapes: The shapes of the element's components, if the queue's shapes are not fixed.

        Returns:
            A context manager that waits for capacity and returns a `Slot`. It sends the element to
            the owner process at the end of its block, unless the block raised an exception.
        """
        return RemoteReservation(self, timeout, shapes)

    def __iter__(self) -> RemoteQueueReader:  # type: ignore[override]
        return RemoteQueueReader(self, "dequeue")

    def _make_async_proxy(self) -> "AsyncQueueHandle":
        from tfqueues.remote._client.async_queue_handle import AsyncQueueHandle

        return AsyncQueueHandle._from_handle(self)

    def _make_relay(self, close: bool) -> WriterRelay:
        """Return the local destination for a feed into this handle. `FeedExecutor` calls this."""
        return WriterRelay(
            self, self._queue_metadata.spec, close, self._queue_metadata.memory_limit
        )
