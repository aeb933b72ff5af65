"""What a batch worker runs, and the messages between it and the consumer."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from tfqueues._transport.exceptions import SerializedException
from tfqueues.runners._batches.segments import Extent


class BatchTask(Protocol):
    """The work of a pool. A forked worker inherits the task, and others receive it pickled."""

    def start_worker(self, worker_id: int, worker_count: int) -> None:
        """Prepare this process. The pool seeds no generator and limits no thread pool."""

    def start_epoch(self, argument: Any) -> Callable[[Any], Any]:
        """Return the function that computes the batch of a request, or raises `WorkerExhausted`."""


class WorkerExhausted(Exception):
    """This worker has no further batch in the epoch."""


# An iterator of requests yields this if it has none now, but may have one later.
NO_REQUEST = object()


class EpochStart(NamedTuple):
    """The message that precedes the requests of an epoch, which are sent as lists of pickles."""

    epoch_number: int
    prefetch: int
    pickled_argument: bytes


# A pickled batch with the extents of its large arrays, its exception, or None after exhaustion.
Result = tuple[bytes, list[Extent]] | SerializedException | None
# The epoch number, the results, the IDs of the segments that the worker no longer uses, and the
# start time, duration in seconds and total size in bytes of the results.
Response = tuple[int, list[Result], list[int], float, float, int]
