"""`Stream`, the resumable iterator of staged batches or of a step's results."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from tfqueues._kernels.waiting.metrics import Meter
from tfqueues._specs.state_dict import State
from tfqueues._utils.context_managers import ExitMixin
from tfqueues._utils.forks import ForkGuard
from tfqueues.errors import CancelledError, FailedPreconditionError
from tfqueues.resources.queues._kernels.recording import get_recorder
from tfqueues.runners._leases import LeaseScope
from tfqueues.runners._prefetch import Prefetcher
from tfqueues.sessions._batch_source import StagedBatchSource

_END = object()


class Stream(ExitMixin):
    """Iterator of a step's results, or of staged batches.

    `Session.stream` and `prefetch_to_device` create streams. A stream releases its thread and
    buffers when it ends, raises, is closed or is garbage-collected. As a context manager, it closes
    on exit.

    Iteration raises the source's exception after the results of the earlier batches, and the
    step's exception unchanged. It raises `CancelledError` if the session was closed before the end.
    """

    def __init__(
        self,
        source: StagedBatchSource,
        prefetch: int,
        get_result: Callable[[Any], Any],
        input_meter: Meter,
    ) -> None:
        self._source: StagedBatchSource | None = source
        self._prefetch, self._get_result, self._input_meter = prefetch, get_result, input_meter
        self._is_cancelled = False
        self._fork_guard = ForkGuard("The stream")
        self._consumer_lock = threading.Lock()
        self._prefetcher: Prefetcher | None = None
        self._finalizer: weakref.finalize[Any, Stream] | None = None
        source.is_prefetching = prefetch > 0
        self._start_reading(source)

    def _start_reading(self, source: StagedBatchSource) -> None:
        self._transfers: Iterator[Any] | None = iter(source)
        if self._prefetch:
            prefetcher = Prefetcher(self._transfers, self._prefetch, name="staging", is_strict=True)
            self._transfers = self._prefetcher = prefetcher.start()
        if self._prefetch or source.cursor.is_leasing:
            self._finalizer = weakref.finalize(
                self, _close_unreferenced_stream, self._fork_guard, self._prefetcher, source
            )
            self._finalizer.atexit = False

    def _stop_reading(self) -> None:
        prefetcher, self._prefetcher, self._transfers = self._prefetcher, None, None
        if self._finalizer is not None:
            self._finalizer.detach()
        if prefetcher is not None:
            prefetcher.close()

    def state_dict(self) -> State:
        """Return the state from which the stream continues after its last result.

        Call this method between results.

        Returns:
            The staged batches, as host arrays, and the state of the source. For a queue's batches,
            the source's state is that of the queue and its feeds.

        Raises:
            FailedPreconditionError: The stream is closed, or its source has failed or cannot be
                resumed.
        """
        return self._get_open_source().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the stream and its source to the position at which `state` was saved.

        Args:
            state: The result of `state_dict` on a stream with an equivalent source.

        Raises:
            FailedPreconditionError: The stream is closed, or its source cannot be resumed.
            InvalidArgumentError: `state` does not match the stream or its source.
        """
        source = self._get_open_source()
        source.load_state_dict(state)
        self._stop_reading()
        self._start_reading(source)

    def close(self) -> None:
        """Stop the stream. Calling this method again has no effect.

        Staged batches that came from a queue return to that queue. The others are discarded.

        Raises:
            FailedPreconditionError: The stream was inherited through `fork`.
        """
        self._fork_guard.check_process()
        # Replacing `_get_result` releases the session's steps.
        source, self._source, self._get_result = self._source, None, id
        self._stop_reading()
        if source is not None:
            source.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._fork_guard.check_process()
        if (recorder := get_recorder()) is not None:
            return recorder.read_next(self)
        try:
            result = self._compute_next_result()
        except BaseException as error:
            self.close()
            if isinstance(error, StopIteration):  # It would silently end the caller's loop.
                raise RuntimeError("The step raised StopIteration.") from error
            raise
        if result is not _END:
            return result
        self._stop_reading()
        if self._is_cancelled:
            raise CancelledError("The stream was cancelled, because its session was closed.")
        raise StopIteration

    def __enter__(self) -> Self:
        self._fork_guard.check_process()
        return self

    def _exit(self, error: BaseException | None) -> None:
        self.close()

    def _compute_next_result(self) -> Any:
        transfers, source, get_result = self._transfers, self._source, self._get_result
        if transfers is None or source is None:
            return _END
        source.request_batch()
        start_time = self._input_meter.begin()
        try:
            transfer = next(transfers, _END)
        except Exception:
            source.mark_ended()
            raise
        finally:
            self._input_meter.end(start_time)
        if transfer is _END:
            source.mark_ended()
            return _END
        return get_result(transfer) if source.mark_consumed() else _END

    def _get_open_source(self) -> StagedBatchSource:
        self._fork_guard.check_process()
        if self._source is None:
            raise FailedPreconditionError("The stream was closed, or has failed.")
        return self._source

    def _can_lease(self) -> bool:
        return self._source is not None and self._source.cursor.is_leasing

    def _next_into(self, consumer: LeaseScope) -> Any:
        """Return the next result, and move the leases of its batch to `consumer`."""
        if (source := self._source) is None:
            return next(self)
        leases = source.cursor.leases
        leases.registry.copies_values |= source.step_may_write
        with self._consumer_lock:
            return leases.call_with_consumer(consumer, self.__next__)

    def _get_source(self) -> Any:
        """Return the iterable that the stream was created with."""
        return self._get_open_source().cursor.source

    def _cancel(self) -> None:
        """Close the stream for its session. If it has not ended, iteration then raises."""
        if self._fork_guard.is_inherited:
            return
        self._is_cancelled = self._is_cancelled or self._transfers is not None
        self.close()


def _close_unreferenced_stream(
    fork_guard: ForkGuard, prefetcher: Prefetcher | None, source: StagedBatchSource
) -> None:
    if fork_guard.is_inherited:
        return
    if prefetcher is not None:
        prefetcher.close()
    source.close()
