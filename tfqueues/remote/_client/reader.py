"""The iterator over the elements or batches of a remote queue."""

import copy
from typing import Any, Self

from tfqueues._kernels.waiting.primitives import run_blocking
from tfqueues.errors import OutOfRangeError
from tfqueues.remote._client.queue_client import QueueClient
from tfqueues.remote._client.waiters import THREAD_WAITER
from tfqueues.runners._leases import LeaseScope


class RemoteQueueReader:
    """Repeats one dequeue call. It buffers no elements, so threads can share it or drop it."""

    def __init__(self, client: QueueClient, method_name: str, *args: Any, **kwargs: Any) -> None:
        self.client = client
        self.dequeue_request = method_name, args, kwargs

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self.client._call_method(*self.dequeue_request)
        except OutOfRangeError:
            raise StopIteration from None

    def _can_lease(self) -> bool:
        return True

    def _next_into(self, consumer: LeaseScope) -> Any:
        """Return the next element or batch, and add its lease to `consumer`."""
        method_name, args, kwargs = self.dequeue_request
        try:
            value, lease = run_blocking(
                self.client._dequeue_with_lease(THREAD_WAITER, method_name, args, kwargs)
            )
        except OutOfRangeError:
            raise StopIteration from None
        consumer.add_lease(lease)
        return copy.deepcopy(value) if consumer.registry.copies_values else value
