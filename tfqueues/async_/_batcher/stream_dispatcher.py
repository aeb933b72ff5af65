"""The workers of a `Batcher` whose `fn` is a generator function.

A `StreamBatch` is the requests of one call of `fn`. Its generator is never resumed with other
requests, and is never replaced by one that continues from its `yield`. If `fn` takes `states`,
requests join and leave when it returns. A request that must leave a running or failed generator
restarts from an empty dict. A copy of its dict would not restore what `fn` keeps elsewhere, such as
a preallocated cache. The rows that it has already sent are replayed and verified, unless `fn` takes
`sent_items` and continues from them.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from types import AsyncGeneratorType
from typing import Any

import anyio

from tfqueues._concurrency.threads import SHORT_GRACE_SECONDS
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.tree import copy_arrays
from tfqueues._utils.callables import get_unbound_parameters
from tfqueues.async_._batcher.dispatcher import AsyncBacklog, BatchDispatcher, is_signal
from tfqueues.async_._batcher.latency_model import count_work
from tfqueues.async_._batcher.output_splitting import END_OF_STREAM, AmbiguousOutputError
from tfqueues.async_._batcher.stream_states import RetryGroup, State, StateTable
from tfqueues.async_._batcher.streams import StreamRequest
from tfqueues.async_._kernels.task_state import is_checkpoint_due
from tfqueues.async_._waiting import run_checkpoint
from tfqueues.errors import (
    AbortedError,
    CancelledError,
    DeadlineExceededError,
    OutOfRangeError,
    ResourceExhaustedError,
)

# While every stream is paused, deadlines and stalls are checked at this interval.
_POLL_SECONDS = 0.02
# A slow reader leaves its batch once it has delayed the other readers for this long in total.
_MAX_STALL_SECONDS = 0.25
# At shutdown, the remaining streams are cancelled when none has advanced for this long.
_SHUTDOWN_GRACE_SECONDS = 1.0
_RETURNED = object()


@dataclass(eq=False)
class StreamBatch:
    """The requests of one generator, in the order of its rows."""

    requests: list[StreamRequest]
    rows: list[StreamRequest] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    generator: Any = None
    step_count: int = 0
    stall_seconds: float = 0.0
    detached: set[StreamRequest] = field(default_factory=set)

    def is_active(self, request: StreamRequest) -> bool:
        return not (request.has_ended or request.is_finished or request in self.detached)

    def list_active(self) -> list[StreamRequest]:
        return list(filter(self.is_active, self.requests))

    async def close(self) -> None:
        with suppress(Exception):  # No request remains to receive an error of the cleanup.
            if isinstance(self.generator, AsyncGeneratorType):
                with anyio.move_on_after(SHORT_GRACE_SECONDS, shield=True):
                    await self.generator.aclose()
            elif self.generator is not None:
                self.generator.close()


class StreamDispatcher(BatchDispatcher):
    """Runs a `StreamWorker` on each thread or task, and appends rows to the streams' buffers."""

    def __init__(
        self, max_size: int, release_state: Callable[[State], object] | None, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self.max_size, self.release_state = max_size, release_state

    def run_worker(self) -> None:
        with suppress(StopIteration):  # With a blocking `fn`, the coroutine never suspends.
            self.run_async_worker().send(None)

    async def run_async_worker(self) -> None:
        await StreamWorker(self).run_steps()

    def _deliver_rows(self, requests: list[Any], rows: list[Any]) -> None:
        for request, row in zip(requests, rows, strict=True):
            if is_signal(row):
                self._complete_requests([request], [row], None)
            elif not request.is_finished:
                request.items.append(row)
                request.wake_caller()


class StreamWorker:
    """Advances its batches in turn, one step at a time. A request stays with its first worker."""

    def __init__(self, dispatcher: StreamDispatcher) -> None:
        self._dispatcher, self._max_size = dispatcher, dispatcher.max_size
        self._backlog, self._codec = dispatcher.backlog, dispatcher.codec
        self._has_states = "states" in get_unbound_parameters(dispatcher.fn)
        self._has_sent_items = "sent_items" in get_unbound_parameters(dispatcher.fn)
        # With `release_state`, the dicts stand for a limited resource, such as cache slots.
        self._limits_states = dispatcher.release_state is not None and self._codec.retries
        self._states = StateTable(dispatcher.release_state)
        self._requests: list[StreamRequest] = []
        self._batches: list[StreamBatch] = []
        self._last_step_time = 0.0

    async def run_steps(self) -> None:
        """Run steps until the backlog is closed and empty, and every stream has ended."""
        dispatcher = self._dispatcher
        try:
            with suppress(OutOfRangeError, CancelledError):
                while dispatcher.register_requests(self._requests):
                    await self._run_round()
                    if dispatcher.has_async_fn and is_checkpoint_due():
                        await run_checkpoint()
        finally:
            dispatcher.cancel_requests([item for item in self._requests if not item.has_ended])
            for batch in self._batches:
                await batch.close()
            self._states.release_all_except([])

    async def _run_round(self) -> None:
        now, requests, interrupt_count = get_time(), self._requests, self._backlog.interrupt_count
        self._dispatcher.expire_requests([item for item in requests if item.deadline <= now])
        requests[:] = [item for item in requests if not (item.has_ended or item.is_finished)]
        for request in requests:
            request.update_pause()
        for batch in [batch for batch in self._batches if not batch.list_active()]:
            await self._remove_batch(batch)
        runnable = list(filter(self._is_runnable, self._batches))
        if self._has_states and not runnable:
            runnable = self._form_batches(self._collect_ready_requests())
            self._batches += runnable
        for batch in runnable:
            await self._run_step(batch)
        if not runnable:
            self._release_unused_states()
            await self._wait_for_work(interrupt_count)
        self._detach_slow_readers(get_time() - now)

    def _is_runnable(self, batch: StreamBatch) -> bool:
        # A short call runs to its end, so that a slow reader can leave without a replay.
        if self._has_states and 0 < batch.step_count <= batch.requests[0].capacity:
            return True
        return not any(request.is_paused for request in batch.list_active())

    def _list_idle_requests(self) -> list[StreamRequest]:
        running = {request for batch in self._batches for request in batch.list_active()}
        return [request for request in self._requests if request not in running]

    def _collect_ready_requests(self) -> list[StreamRequest]:
        """Return the unpaused requests that are in no batch, and those that can join them."""
        idle = self._list_idle_requests()
        ready = [request for request in idle if not request.is_paused]
        while (free_count := self._count_free_rows(ready)) > 0 and (
            joining := self._admit(*self._backlog.take_available(free_count))
        ):
            ready += joining
        if not self._limits_states:
            return ready
        # Calls in progress keep their dicts. Paused requests keep theirs if no other needs one.
        slot_count = self._max_size - sum(len(batch.requests) for batch in self._batches)
        ready = sorted(ready, key=lambda request: not request.state)[:slot_count]
        paused = [request for request in idle if request.is_paused and request.state]
        for request in paused[slot_count - len(ready) :]:
            request.restart()
        return ready

    def _count_free_rows(self, ready: list[StreamRequest]) -> int:
        """Return how many requests may join `ready`, if they are like its requests."""
        if not ready:
            return 0
        max_count = self._backlog.max_work * len(ready) // count_work(ready)
        return min(self._max_size, max_count) - len(ready)

    def _admit(self, requests: list[Any], expired: list[Any]) -> list[StreamRequest]:
        self._dispatcher.expire_requests(expired)
        self._requests += requests
        return requests

    async def _wait_for_work(self, interrupt_count: int) -> None:
        """Wait for a new batch, or for a paused stream's reader."""
        has_async_fn = self._dispatcher.has_async_fn
        timeout = _POLL_SECONDS if self._requests else None
        try:
            if has_async_fn:
                batch = await AsyncBacklog(self._backlog).take_batch(timeout, interrupt_count)
            else:
                batch = self._backlog.take(timeout, interrupt_count)
        except DeadlineExceededError:
            return
        except OutOfRangeError:
            if not self._requests or get_time() > self._last_step_time + _SHUTDOWN_GRACE_SECONDS:
                raise
            if has_async_fn:
                await anyio.sleep(_POLL_SECONDS / 10)
            else:
                time.sleep(_POLL_SECONDS / 10)
        else:
            self._schedule_batch(self._admit(*batch))

    def _form_batches(self, ready: list[StreamRequest]) -> list[StreamBatch]:
        # An invalid request usually fails in its first step, which must not restart the others.
        groups: defaultdict[Any, list[StreamRequest]] = defaultdict(list)
        for request in ready:
            if request.record.row_count > request.retry_end:
                request.retry_group = None
            is_new = not request.produced_count
            groups[request.key, request.format, request.retry_group, is_new].append(request)
        batches = []
        for group in groups.values():
            batches.append(StreamBatch([]))
            max_size = 0
            for request in group:
                max_size = max(max_size, request.size)
                if len(batches[-1].requests) >= max(request.format.get_max_rows(max_size), 1):
                    batches.append(StreamBatch([]))
                    max_size = request.size
                batches[-1].requests.append(request)
        return batches

    async def _remove_batch(self, batch: StreamBatch) -> None:
        self._batches.remove(batch)
        await batch.close()

    def _detach_slow_readers(self, round_seconds: float) -> None:
        for batch in [batch for batch in self._batches if not self._is_runnable(batch)]:
            paused = [
                item for item in batch.list_active() if item.is_paused and item.update_pause()
            ]
            if not (paused and self._delays_readers(batch)):
                continue
            batch.stall_seconds += min(round_seconds, _POLL_SECONDS)
            if batch.stall_seconds < _MAX_STALL_SECONDS:
                continue
            batch.stall_seconds = 0
            batch.detached.update(paused)
            if self._codec.retries:
                self._restart_requests(paused, 1)
            else:
                message = f"{self._backlog.display_name}: the reader fell behind its batch."
                self._emit_rows(paused, [ResourceExhaustedError(message) for _ in paused])

    def _delays_readers(self, batch: StreamBatch) -> bool:
        """Return whether a reader with no unread item waits for `batch`, or for its slots."""
        requests = batch.list_active()
        if self._limits_states:
            requests += [request for request in self._list_idle_requests() if not request.state]
        return any(request.consumed_count >= request.produced_count for request in requests)

    def _schedule_batch(self, requests: list[StreamRequest]) -> None:
        if requests and not self._limits_states:  # Otherwise they wait for `_form_batches`.
            self._batches.append(StreamBatch(requests))

    def _restart_requests(self, requests: list[StreamRequest], min_row_count: int) -> None:
        """Restart `requests` in a batch of their own."""
        retry_group = RetryGroup(min_row_count)
        for request in requests:
            request.restart()
            # A group lasts as many new steps as it replays, which amortizes repeated failures.
            request.retry_end = 2 * request.produced_count - request.record.row_count
            request.retry_group = retry_group
        self._schedule_batch(requests)

    async def _run_step(self, batch: StreamBatch) -> None:
        dispatcher, work = self._dispatcher, 0
        if batch.generator is None:  # The state of a detached request belongs to another batch.
            batch.requests = [item for item in batch.requests if item not in batch.detached]
        if dispatcher.latency_model is not None:
            dispatcher.latency_model.start_batch(work := count_work(batch.requests))
        start_time = dispatcher.fn_meter.begin()
        try:
            # The code after the `yield` of a one-step call is a part of that step.
            if await self._advance_generator(batch) and self._has_states and batch.step_count == 1:
                await self._advance_generator(batch)
        finally:
            dispatcher.fn_meter.end(start_time)
            self._last_step_time = get_time()
            if dispatcher.latency_model is not None:
                seconds = self._last_step_time - start_time
                dispatcher.latency_model.finish_batch(work, len(batch.requests), seconds)

    async def _advance_generator(self, batch: StreamBatch) -> bool:
        """Run the batch's generator to its next `yield`. Return False if it has ended."""
        has_output = False
        try:
            if batch.generator is None:
                batch.generator = self._start_generator(batch)
            if self._dispatcher.has_async_fn:
                output = await anext(batch.generator, _RETURNED)
            else:
                output = next(batch.generator, _RETURNED)
            has_output = True
            if output is _RETURNED or output is END_OF_STREAM:
                rows = [END_OF_STREAM] * len(batch.requests)
            else:
                rows = self._codec.split_output(output, batch.rows, len(batch.requests))
        except BaseException as error:
            await self._dispatcher.raise_if_interrupted(error)
            await self._remove_batch(batch)
            self._handle_failure(batch, error, has_output)
            return False
        if output is _RETURNED and self._has_states and batch.step_count:
            self._batches.remove(batch)
            return False
        self._accept_rows(batch, rows)
        return output is not _RETURNED

    def _handle_failure(self, batch: StreamBatch, error: BaseException, has_output: bool) -> None:
        """Retry the halves of `batch`, or fail its requests with `error`."""
        codec, active, min_row_count = self._codec, batch.list_active(), 1
        is_ambiguous = has_output and isinstance(error, AmbiguousOutputError)
        if is_ambiguous and codec.can_retry_with_two_rows(batch.rows):
            min_row_count = 2
        elif len(batch.requests) == 1 or not codec.retries or (has_output and not is_ambiguous):
            return self._emit_rows(active, [error] * len(active))
        self._dispatcher.retried_batch_count += batch.requests[0].retry_group is None
        for part in filter(None, (active[: len(active) // 2], active[len(active) // 2 :])):
            self._restart_requests(part, min_row_count)

    def _start_generator(self, batch: StreamBatch) -> Any:
        requests, retry_group = batch.requests, batch.requests[0].retry_group
        min_row_count = 1 if retry_group is None else retry_group.min_row_count
        batch.rows = self._codec.add_padding_rows(requests, min_row_count)
        inputs, kwargs = self._codec.gather_arguments(batch.rows)
        padding_rows = batch.rows[len(requests) :]  # Each is computed as a new request.
        if self._has_states:
            batch.states = [request.state for request in requests] + [{} for _ in padding_rows]
            self._states.add_states(batch.states)
            self._release_unused_states()
            kwargs["states"] = batch.states.copy()
        if self._has_sent_items:
            sent_items = [tuple(request.sent_items) for request in requests]
            kwargs["sent_items"] = sent_items + [()] * len(padding_rows)
        return self._dispatcher.fn(inputs, **kwargs)

    def _release_unused_states(self) -> None:
        used_states = [request.state for request in self._requests if not request.has_ended]
        for batch in self._batches:
            used_states += batch.states
        self._states.release_all_except(used_states)

    def _accept_rows(self, batch: StreamBatch, rows: list[Any]) -> None:
        batch.step_count += 1
        new_rows = {}
        for request, row in zip(batch.requests, rows, strict=True):
            if not batch.is_active(request):
                continue
            is_replayed = request.record.row_count < request.produced_count
            if not request.verify_row(row, is_signal(row)):
                new_rows[request] = AbortedError(
                    f"{self._backlog.display_name}: the request had to be computed again, after a "
                    "failure or a slow read in its batch, and fn did not repeat its earlier items. "
                    "Give fn a `sent_items` parameter to continue from them, or seed its sampling."
                )
            elif not is_replayed:
                new_rows[request] = row
                if self._has_sent_items and not is_signal(row):
                    request.sent_items.append(copy_arrays(row))
        self._emit_rows(list(new_rows), list(new_rows.values()))

    def _emit_rows(self, requests: list[StreamRequest], rows: list[Any]) -> None:
        for request, row in zip(requests, rows, strict=True):
            request.has_ended = is_signal(row)
            request.produced_count += not request.has_ended
        self._dispatcher.send_rows(requests, rows)
