"""The closed and empty queues that the owner has freed, whose consumers still end normally."""

import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tfqueues.errors import FailedPreconditionError, OutOfRangeError
from tfqueues.remote._kernels.queue_calls import count_available
from tfqueues.remote._protocol import REQUEUE
from tfqueues.resources._containers import is_in_container
from tfqueues.resources.queues._kernels.store import QueueStore

_MAX_FREED_STORES = 256
# Each entry has a token and its store, to which a held result can still be restored.
_freed_stores: deque[tuple[str, QueueStore]] = deque(maxlen=_MAX_FREED_STORES)


def is_drained(store: QueueStore) -> bool:
    """Return whether this process owns `store`, and it is closed without a failure and empty."""
    try:
        store.check_owner_process()
    except FailedPreconditionError:
        return False
    return count_available(store) == (0, True) and store.failure is None


def list_freed_stores() -> list[tuple[str, QueueStore]]:
    return list(_freed_stores)


def check_freed_queue(token: str, method_name: str) -> None:
    """Raise `OutOfRangeError` for a dequeue from a freed queue that has lost no element."""
    store = dict(list_freed_stores()).get(token)
    if store is None:
        return
    if method_name == REQUEUE:  # The call fails, so its elements are lost.
        with suppress(ValueError):
            _freed_stores.remove((token, store))
    elif method_name.startswith("dequeue") and is_drained(store):
        raise OutOfRangeError(f"{store.display_name} is closed and empty.") from None


class FreedQueueRecorder:
    """An attribute of a shared queue, which records its store if the queue is freed when drained.

    A `weakref.finalize` that refers to the store would prevent the collection of a reference cycle
    through a stored element.
    """

    def __init__(self, token: str, store: QueueStore) -> None:
        self._token, self._store = token, store

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A reference to a store in a container would keep its `shared_name` in use.
        if not is_finalizing() and is_drained(self._store) and not is_in_container(self._store):
            self._store.feed_registry = None
            _freed_stores.append((self._token, self._store))
