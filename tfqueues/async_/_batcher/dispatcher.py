"""The workers of a `Batcher`: they preprocess requests, compute batches and postprocess rows."""

import inspect
import queue
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio.lowlevel

from tfqueues._kernels.waiting.metrics import Meter
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._utils.callables import has_function_kind, is_async
from tfqueues.async_._batcher.batch_codec import BatchCodec, RetryPlan
from tfqueues.async_._batcher.latency_model import LatencyModel, count_work
from tfqueues.async_._batcher.output_splitting import (
    END_OF_STREAM,
    AmbiguousOutputError,
)
from tfqueues.async_._kernels.requests import Request, ResponseDispatcher, SharedOutput
from tfqueues.async_._proxy import AsyncResource
from tfqueues.async_._sleepers import call_soon_on
from tfqueues.async_._waiting import make_async_method
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    OutOfRangeError,
)
from tfqueues.resources.batching._kernels.backlog import Backlog


class AsyncBacklog(AsyncResource[Backlog]):
    take_batch = make_async_method(Backlog.take)


class BatchDispatcher:
    """The state that the workers of one `Batcher` share."""

    def __init__(
        self,
        backlog: Backlog,
        fn: Callable[..., Any],
        codec: BatchCodec,
        preprocess: Callable[[Any], Any] | None,
        postprocess: Callable[[Any], Any] | None,
        processing_workers: int,
        latency_model: LatencyModel | None,
    ) -> None:
        self.backlog, self.fn, self.codec = backlog, fn, codec
        self.preprocess, self.postprocess = preprocess, postprocess
        self.latency_model = latency_model
        self.has_async_fn = is_async(fn) or has_function_kind(fn, inspect.isasyncgenfunction)
        self._complete_requests = ResponseDispatcher(call_soon_on).complete_requests
        # The lists of the requests that have left the backlog's lanes, by `id`.
        self._in_flight: dict[int, list[Any]] = {}
        self._is_aborted = False
        self.retried_batch_count = 0
        # The rows of one request go to one queue, which keeps a stream in order.
        self.output_queues: list[queue.SimpleQueue[Any]] = [
            queue.SimpleQueue() for _ in range(processing_workers if postprocess else 0)
        ]
        self.fn_meter = Meter("fn", backlog.display_name)
        self.preprocess_meter = Meter("preprocess", backlog.display_name)
        self.postprocess_meter = Meter("postprocess", backlog.display_name)

    def run_worker(self) -> None:
        """Compute batches on the current thread until the backlog is closed and empty."""
        with suppress(OutOfRangeError, CancelledError):
            while True:
                try:  # noqa: SIM105
                    # With a blocking `fn`, the coroutine never suspends.
                    self._compute_batch(*self.backlog.take(None)).send(None)
                except StopIteration:
                    pass

    async def run_async_worker(self) -> None:
        """Compute batches in the current task until the backlog is closed and empty."""
        backlog = AsyncBacklog(self.backlog)
        with suppress(OutOfRangeError):
            while True:
                await self._compute_batch(*await backlog.take_batch(None))

    def run_preprocessor(self) -> None:
        """Preprocess requests until the backlog is closed and has none that need it."""
        assert self.preprocess is not None
        with suppress(OutOfRangeError, CancelledError):
            while True:
                request = self.backlog.take_raw()
                if self.register_requests(requests := [request]):
                    start_time = self.preprocess_meter.begin()
                    try:
                        self.backlog.add_preprocessed(request, self.preprocess(request.inputs))
                    except BaseException as error:
                        self._complete_requests(requests, None, error)
                    self.preprocess_meter.end(start_time)
                del self._in_flight[id(requests)], request, requests

    def run_postprocessor(self, output_queue: queue.SimpleQueue[Any]) -> None:
        """Postprocess and deliver rows until `finish_outputs` is called."""
        assert self.postprocess is not None
        for requests, row in iter(output_queue.get, None):
            if not (requests[0].is_finished or is_signal(row)):
                start_time = self.postprocess_meter.begin()
                try:
                    row = self.postprocess(row)
                except BaseException as error:
                    row = error
                self.postprocess_meter.end(start_time)
            self._deliver_rows(requests, [row])
            del self._in_flight[id(requests)], requests, row
            self.backlog.add_output_count(-1)

    def finish_outputs(self) -> None:
        for output_queue in self.output_queues:
            output_queue.put(None)

    def abort(self) -> None:
        """Fail every request with `CancelledError`, without waiting for `fn`."""
        self._is_aborted = True
        self.backlog.close()
        # A request can move from a preprocessor to a lane, and from a lane to a worker.
        for _ in range(2):
            for requests in [self.backlog.list_queued(), *self._in_flight.copy().values()]:
                self.cancel_requests(requests.copy())
        self.finish_outputs()

    def register_requests(self, requests: list[Any]) -> bool:
        """Add `requests` to `_in_flight`. After `abort`, cancel them and return False."""
        # In this order, either `abort` sees the requests or this method sees `_is_aborted`.
        self._in_flight[id(requests)] = requests
        if self._is_aborted:
            self.cancel_requests(requests)
        return not self._is_aborted

    def cancel_requests(self, requests: list[Request]) -> None:
        for request in requests:
            self.backlog.withdraw(request)
        error = CancelledError(
            f"{self.backlog.display_name} was shut down before the request was completed."
        )
        self._complete_requests(requests, None, error)

    def expire_requests(self, requests: list[Request]) -> None:
        for request in requests:
            self.backlog.withdraw(request)
            message = f"{self.backlog.display_name}: timed out waiting for the response."
            self._complete_requests([request], None, DeadlineExceededError(message))

    async def _compute_batch(self, requests: list[Any], expired: list[Any]) -> None:
        if expired:
            self.expire_requests(expired)
        if not requests:
            return
        latency_model, work = self.latency_model, 0
        if latency_model is not None:
            work = count_work(requests)
            latency_model.start_batch(work)
        start_time = self.fn_meter.begin()
        try:
            if self.register_requests(requests) and not await self._compute_part(requests):
                self.retried_batch_count += 1
                plan = RetryPlan(requests)
                plan.split_part(requests)
                while part := plan.pop_part():
                    if not await self._compute_part(part, is_retry=True):
                        plan.split_part(part)
        except BaseException as error:
            self._complete_requests(requests, None, error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._in_flight.pop(id(requests), None)
            self.fn_meter.end(start_time)
            if latency_model is not None:
                latency_model.finish_batch(work, len(requests), get_time() - start_time)

    async def _compute_part(
        self, requests: list[Any], min_row_count: int = 1, is_retry: bool = False
    ) -> bool:
        """Call `fn`, and complete `requests`. Return False if they must be retried in parts."""
        codec = self.codec
        rows = codec.add_padding_rows(requests, min_row_count)
        can_split = len(requests) > 1  # Until `fn` has run, a retry is safe.
        try:
            batch, kwargs = codec.gather_arguments(rows)
            # A `fn` that mistakes a tuple's columns for rows succeeds only at this row count.
            if is_retry and can_split and isinstance(batch, tuple) and len(batch) == len(rows):
                return False
            can_split &= codec.retries
            output = self.fn(batch, **kwargs)
            if self.has_async_fn:
                output = await output
        except BaseException as error:
            await self.raise_if_interrupted(error)
            if not can_split:
                self._complete_requests(requests, None, error)
            return not can_split
        try:
            if not self.output_queues and codec.can_share_output(output, len(rows)):
                self._complete_requests(requests, SharedOutput(output), None)
            else:
                self.send_rows(requests, codec.split_output(output, rows, len(requests)))
        except AmbiguousOutputError as error:
            if can_split:
                return False
            if codec.can_retry_with_two_rows(rows):
                return await self._compute_part(requests, 2)
            self._complete_requests(requests, None, InvalidArgumentError(str(error)))
        except Exception as error:
            self._complete_requests(requests, None, error)
        return True

    async def raise_if_interrupted(self, error: BaseException) -> None:
        """Raise if `error`, which came from `fn`, must end the worker's task."""
        if self.has_async_fn and not isinstance(error, Exception):
            if isinstance(error, GeneratorExit | KeyboardInterrupt):
                raise error
            await anyio.lowlevel.checkpoint_if_cancelled()

    def send_rows(self, requests: list[Any], rows: list[Any]) -> None:
        """Deliver `rows`, through the postprocessors if there are any."""
        if not (output_queues := self.output_queues):
            return self._deliver_rows(requests, rows)
        self.backlog.add_output_count(len(requests))
        for request, row in zip(requests, rows, strict=True):
            self.register_requests(single_request := [request])
            output_queues[request.serial % len(output_queues)].put((single_request, row))

    def _deliver_rows(self, requests: list[Any], rows: list[Any]) -> None:
        self._complete_requests(requests, rows, None)


def is_signal(row: Any) -> bool:
    return row is END_OF_STREAM or isinstance(row, BaseException)
