"""One epoch of a `Loader`: delivers a producer's results, on their device, or their exceptions."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from tfqueues._specs.state_dict import State
from tfqueues._utils.forks import ForkGuard
from tfqueues.data._loader.builder import BatchFailure, BatchResult
from tfqueues.data._loader.collation import DISPLAY_NAME, PaddingHistory, convert_to_tensors
from tfqueues.data._loader.metrics import EpochMetrics
from tfqueues.data._loader.producers import Producer, describe_result
from tfqueues.errors import CancelledError, FailedPreconditionError, OutOfRangeError, ProducerError
from tfqueues.resources.queues._kernels.recording import get_recorder
from tfqueues.runners._leases import LeaseScope
from tfqueues.sessions._placement import Placement
from tfqueues.sessions._transfer.copy_policy import CopyPolicy

_CLOSED_MESSAGE = "The Loader was closed during an epoch."


@dataclass(frozen=True)
class OutputOptions:
    """How results become the batches that the consumer receives.

    Attributes:
        placement: Stages the batches, if the user chose a device or an engine.
        copy_policy: The leaves that staging copies.
        returns_tensors: Without a placement, whether arrays become PyTorch tensors even if no item
            held a tensor.
        finish_batch: Adds the fields that the source defines for a whole batch, if any.
    """

    placement: Placement | None
    copy_policy: CopyPolicy
    returns_tensors: bool
    pad_to_multiple: int
    batch_size: int
    finish_batch: Callable[[Any], Any] | None


class Epoch:
    """The state of one epoch, which starts at the first read.

    Args:
        make_producer: Creates the producer, at `position` if that is not None.
        leases: The root scope of an iterable source, or None for a map-style dataset.

    Attributes:
        is_started: Whether the source was opened.
        has_ended: Whether the consumer has received the end of the batches.
    """

    def __init__(
        self,
        make_producer: Callable[[], Producer],
        position: State | None,
        output: OutputOptions,
        metrics: EpochMetrics,
        leases: LeaseScope | None,
    ) -> None:
        self._make_producer, self._start_position = make_producer, position
        self._output, self.metrics, self.leases = output, metrics, leases
        self.fork_guard = ForkGuard("The Loader's iterator")
        self.is_started = self.has_ended = self._is_closed = False
        self._producer: Producer | None = None
        self._padding_history = PaddingHistory(output.pad_to_multiple)
        if position is not None:
            self._padding_history.sizes = dict(position.get("padded_sizes", ()))
        placement = output.placement
        self._overlaps_transfers = placement is not None and any(
            device.kind != "cpu" for device in placement.devices
        )
        # Whether the oldest result is a failure that was raised. A state retries its batch.
        self._has_raised = False
        # The end or the exception that follows the ready results.
        self._final_error: Exception | None = None
        # Once set, every read raises it.
        self._failure: BatchFailure | None = None

    def _get_producer(self) -> Producer:
        if self._producer is None:
            self._producer, self.is_started = self._make_producer(), True
        return self._producer

    def read_batch(self) -> Any:
        """Return the next batch. Raise `StopIteration` at the end."""
        if self._is_closed:
            self._raise_end()
        try:
            producer = self._producer or self._get_producer()
            if (queue_batches := producer.queue_batches) is not None:
                try:
                    return self._read_queue_batch(queue_batches)
                except (StopIteration, OutOfRangeError, ProducerError):
                    producer.queue_batches = None  # The producer reads the remaining elements.
            result = self._read_result(producer)
            if result is not None and result.failure is None:
                batch = self._convert_batch(producer, result)
                if producer.deliver(result):
                    producer.ready.popleft()
                    self.metrics.item_count += result.item_count
                    return batch
        except BaseException as error:
            if not (self._is_closed and isinstance(error, Exception)):
                self.close(BatchFailure("the epoch", error))
                raise
            result = None
        if result is not None and (failure := result.failure) is not None:
            self._has_raised = True
            if not producer.deliver_failure(result):
                self.close(failure)
            raise _make_producer_error(failure) from failure.error
        self._raise_end()

    def _read_queue_batch(self, queue_batches: Any) -> Any:
        assert self.leases is not None
        consumer = self.leases.consumer
        batch = next(queue_batches) if consumer is None else consumer.read_next(queue_batches)
        output = self._output
        self.metrics.item_count += output.batch_size
        if output.placement is None:
            return batch
        return output.placement.stage_batch(batch, output.copy_policy)

    def _read_result(self, producer: Producer) -> BatchResult | None:
        """Return the oldest result that has a batch or a failure, or end the epoch."""
        ready = producer.ready
        if self._has_raised:
            self._has_raised = False
            producer.deliver(ready.popleft())
        while ready or self._receive_result(producer, True):
            result = ready[0]
            if result.skipped:
                self._report_skipped_items(result)
            if result.item_count or result.failure is not None:
                return result
            producer.deliver(ready.popleft())
        error, self._final_error = self._final_error, None
        if not isinstance(error, CancelledError):
            producer.deliver_end()
        if not self._is_closed:
            self.has_ended = isinstance(error, StopIteration)
            self.close(None if self.has_ended else BatchFailure("the epoch", error))
        return None

    def _receive_result(self, producer: Producer, may_read_ahead: bool) -> bool:
        """Append a result to `producer.ready`, or return False if no further result exists."""
        if self._final_error is not None:
            return False
        try:
            result = producer.receive(may_read_ahead)
        except Exception as error:
            self._final_error = StopIteration() if isinstance(error, StopIteration) else error
            return False
        if result.dimensions:
            result.batch = self._padding_history.round_batch(result.batch, result.dimensions)
        if (finish_batch := self._output.finish_batch) is not None:
            result.batch = finish_batch(result.batch)
        producer.ready.append(result)
        return True

    def _report_skipped_items(self, result: BatchResult) -> None:
        skipped, result.skipped = result.skipped, ()
        self.metrics.skipped_count += len(skipped)
        for description in skipped:
            logging.getLogger("tfqueues.data").warning("The Loader skipped %s.", description)

    def _convert_batch(self, producer: Producer, result: BatchResult) -> Any:
        output = self._output
        if (placement := output.placement) is None:
            returns_tensors = output.returns_tensors or result.has_tensors
            return convert_to_tensors(result.batch) if returns_tensors else result.batch
        if not self._overlaps_transfers:
            return placement.stage_batch(result.batch, output.copy_policy)
        result.transfer = result.transfer or placement.send_batch(result.batch, output.copy_policy)
        ready = producer.ready
        # The next batch is then copied during the step. The first batch does not wait for that.
        if len(ready) == 1 and self.metrics.item_count and producer.can_read_ahead:
            self._receive_result(producer, True)
        if len(ready) > 1 and ready[1].item_count and ready[1].transfer is None:
            ready[1].transfer = placement.send_batch(ready[1].batch, output.copy_policy)
        return placement.receive_batch(result.transfer)

    def _raise_end(self) -> NoReturn:
        if (failure := self._failure) is None:
            raise StopIteration
        raise _make_producer_error(failure) from failure.error

    def get_position(self, pending_batches: Sequence[Any] = ()) -> State | None:
        """Return the position before `pending_batches`, or None at the start of the epoch."""
        self.fork_guard.check_process()
        is_iterable = self.leases is not None
        if not self.is_started and (is_iterable or self._start_position is not None):
            return self._start_position
        if is_iterable and self.has_ended:
            ready = [describe_result(BatchResult(batch, 1)) for batch in pending_batches]
            return {"readers": [None], "next_reader": 0, "is_split": False, "ready": ready}
        if is_iterable and self._is_closed:
            raise_abandoned_epoch()
        producer = self._get_producer()
        while producer.must_drain() and self._receive_result(producer, False):
            pass
        if is_iterable and not isinstance(self._final_error, StopIteration | None):
            raise FailedPreconditionError(
                f"The Loader has no state, because its epoch failed with {self._final_error!r}."
            )
        sizes = list(self._padding_history.sizes.items())
        return producer.get_position(pending_batches) | {"padded_sizes": sizes}

    def close(self, failure: BatchFailure | None = None) -> None:
        """Stop the workers, and return unused elements to a source queue, from any thread."""
        if self._is_closed or self.fork_guard.is_inherited:
            return
        self._failure, self._is_closed = failure, True
        self.metrics.end_epoch()
        if (producer := self._producer) is not None:
            if self.leases is not None:
                self._producer = None  # This releases the source's iterator.
            producer.close()
            producer.ready = deque()

    def cancel(self) -> None:
        """Close the epoch for its `Loader`, so that later reads raise `ProducerError`."""
        self.close(BatchFailure("the epoch", CancelledError(_CLOSED_MESSAGE)))


def _make_producer_error(failure: BatchFailure) -> ProducerError:
    return ProducerError(f"{DISPLAY_NAME}: {failure.subject} failed with {failure.error!r}.")


def raise_abandoned_epoch() -> NoReturn:
    raise FailedPreconditionError(
        "An abandoned epoch over an iterable has no state. Call state_dict() before the `break`."
    )


class LoaderIterator:
    """An iterator over the batches of one epoch.

    Closing or garbage-collecting the iterator stops the workers, and returns unused elements to a
    source queue.

    Args:
        epoch: The epoch to read.
        runs_user_code: Whether `next` calls a dataset or a sampler. A `Stream` then calls `next` in
            its consumer's thread.
    """

    def __init__(self, epoch: Epoch, runs_user_code: bool) -> None:
        self._epoch, self._runs_user_code = epoch, runs_user_code
        self._check_process = epoch.fork_guard.check_process

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._check_process()
        if (recorder := get_recorder()) is not None:
            return recorder.read_next(self)
        try:
            return self._epoch.read_batch()
        finally:
            del self  # A traceback that the caller keeps must not keep the workers.

    def close(self) -> None:
        self._check_process()
        self._epoch.close()

    def __del__(self) -> None:
        self._epoch.close()

    def _can_lease(self) -> bool:
        return self._epoch.leases is not None

    def _next_into(self, consumer: LeaseScope) -> Any:
        assert self._epoch.leases is not None
        return self._epoch.leases.call_with_consumer(consumer, self.__next__)
