"""The suppliers that read an iterable source in this process: in the caller's thread, or ahead."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from tfqueues._concurrency.executor import CallFuture, CancellableExecutor
from tfqueues._concurrency.threads import SHORT_GRACE_SECONDS, join_threads_blocking
from tfqueues._kernels.waiting.metrics import Meter
from tfqueues._specs.state_dict import State
from tfqueues.data._loader.builder import BatchRequest, BatchResult
from tfqueues.data._loader.items import ItemReader
from tfqueues.errors import DeadlineExceededError
from tfqueues.runners._batches.task import NO_REQUEST
from tfqueues.runners._leases import LeaseScope

# While workers have requests, the consumer waits for a source that yields an item in this time.
STALL_TIMEOUT_SECONDS = 0.1
# The consumer waits this long for each request if the source may run beside the consumer's code.
CONCURRENT_READ_TIMEOUT_SECONDS = 0.001


class Supplier(Protocol):
    """Supplies the requests or the finished results of an epoch over an iterable."""

    @property
    def is_idle(self) -> bool:
        """Whether everything that was read from the source has been returned by `read`."""

    def start(self) -> bool:
        """Return whether `read` returns requests, and not results."""

    def read(self, pending_count: int, may_read_ahead: bool) -> Any:
        """Return the next request or result, or raise `StopIteration` or the source's exception.

        `pending_count` requests are in progress. If any are, the result may be `NO_REQUEST`.
        """

    def get_state(self) -> State:
        """Return the position of an idle supplier."""

    def close(self) -> None: ...


def make_single_reader_state(reader_state: State) -> State:
    return {"readers": [reader_state], "next_reader": 0, "is_split": False}


class DirectSupplier:
    """Reads and builds each batch in the consumer's thread."""

    is_idle = True

    def __init__(
        self, reader: ItemReader, build: Callable[[BatchRequest], BatchResult], is_lazy: bool
    ) -> None:
        self._reader, self._build, self._is_lazy = reader, build, is_lazy

    def start(self) -> bool:
        return False

    def read(self, pending_count: int, may_read_ahead: bool) -> BatchResult:
        return self._reader.build_batch(self._build, self._is_lazy)

    def get_state(self) -> State:
        return make_single_reader_state(self._reader.get_state())

    def close(self) -> None:
        pass


class ThreadSupplier:
    """Reads requests on a thread, so that a blocked source does not delay finished batches.

    Args:
        get_depth: Returns the number of requests that the workers accept.
        is_concurrent: Whether the source may run while the consumer runs its own code. Otherwise
            the consumer waits for each read, unless the source stalls, so that the two do not
            draw from a global random generator at the same time.
    """

    def __init__(
        self,
        reader: ItemReader,
        leases: LeaseScope,
        meter: Meter,
        get_depth: Callable[[], int],
        is_concurrent: bool,
    ) -> None:
        self._reader, self._leases, self._meter = reader, leases, meter
        self._get_depth, self._is_concurrent = get_depth, is_concurrent
        self._executor: CancellableExecutor | None = None
        self._reads: deque[CallFuture] = deque()
        self._stalled_position = -1

    @property
    def is_idle(self) -> bool:
        return not self._reads

    def start(self) -> bool:
        return True

    def read(self, pending_count: int, may_read_ahead: bool) -> Any:
        reads = self._reads
        if self._executor is None:
            self._executor = CancellableExecutor("loader source", is_serial=True)
        if not (pending_count or reads):
            reads.append(self._executor.submit(self._read_request))
        if may_read_ahead and not self._leases.is_on_demand:
            for _ in range(max(self._get_depth() - pending_count, 1) - len(reads)):
                reads.append(self._executor.submit(self._read_ahead))
        if pending_count and not (reads and self._wait_unless_stalled(reads[0])):
            return NO_REQUEST
        reads[0].join()
        try:
            request = reads.popleft().take_result()
        except Exception:
            self._reads = deque()  # These only repeat the exception.
            raise
        if request is NO_REQUEST:  # The other prefetched reads are skipped too.
            reads.clear()
            return self.read(pending_count, may_read_ahead)
        return request

    def _read_ahead(self) -> Any:
        return NO_REQUEST if self._leases.is_on_demand else self._read_request()

    def _read_request(self) -> BatchRequest:
        started_at, position = self._meter.begin(), self._reader.position
        try:
            return self._reader.read_request()
        finally:
            self._meter.end(started_at, self._reader.position - position)

    def _wait_unless_stalled(self, read: CallFuture) -> bool:
        """Return whether `read` has finished."""
        timeout = CONCURRENT_READ_TIMEOUT_SECONDS if self._is_concurrent else STALL_TIMEOUT_SECONDS
        while True:
            position = self._reader.position
            with suppress(DeadlineExceededError):
                read.join(0 if position == self._stalled_position else timeout)
                return True
            if self._is_concurrent or self._reader.position == position:
                self._stalled_position = position
                return False

    def get_state(self) -> State:
        return make_single_reader_state(self._reader.get_state())

    def close(self) -> None:
        if self._executor is not None:
            for read in list(self._reads):
                read.cancel()
            threads = self._executor.threads
            self._executor.shutdown()
            join_threads_blocking(threads, SHORT_GRACE_SECONDS)
