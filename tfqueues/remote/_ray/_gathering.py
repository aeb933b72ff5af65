"""Dequeues a batch from several shards, all of it or nothing.

The parts are held results, which their shards restore unless the batch is complete. While the
shards have too few elements in total, the caller waits at each of them and holds nothing.
"""

import inspect
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.queue_options import QueueOrder, make_queue_options
from tfqueues._specs.tree import get_leaves
from tfqueues._utils.arguments import as_count, as_seconds
from tfqueues.errors import DeadlineExceededError, OutOfRangeError, ProducerError
from tfqueues.remote._client.call_runner import CallRunner
from tfqueues.remote._client.queue_client import QueueClient, split_batch
from tfqueues.remote._kernels.multiplexer import CallGroup, RemoteCall
from tfqueues.remote._protocol import COUNT_AVAILABLE, ERROR, LOST, WAITING, WITH_SERIALS
from tfqueues.resources import QueueBase

_SIGNATURES = {
    name: inspect.signature(getattr(QueueBase, name))
    for name in ("dequeue_many", "dequeue_up_to", "dequeue_batch")
}
_EMPTY_ERRORS = DeadlineExceededError, OutOfRangeError, ProducerError
# The shard of each part of a batch, with the serial numbers of its elements.
Parts = list[tuple[QueueClient, list[int] | None]]


class GatherRequest(NamedTuple):
    max_size: int
    min_size: int
    min_size_when_closed: int
    max_wait: float
    return_lengths: bool


def parse_batch_request(method_name: str, args: Any, kwargs: Any) -> GatherRequest | None:
    """Return the sizes that a call accepts, or None if one shard can handle or reject the call."""
    with suppress(KeyError, TypeError, ValueError):
        values = _SIGNATURES[method_name].bind(None, *args, **kwargs).arguments
        if values.get("timeout") is not None:
            as_seconds(values["timeout"], "timeout")
        max_size = as_count(values.get("n", values.get("max_size")), "n", 2)
        min_size = max_size if "n" in values else as_count(values.get("min_size", 1), "min_size", 1)
        if min_size <= max_size:
            return GatherRequest(
                max_size,
                min_size,
                max_size if method_name == "dequeue_many" else 1,
                as_seconds(values.get("max_wait", 0), "max_wait"),
                bool(values.get("return_lengths")),
            )
    return None


class BatchGatherer:
    """Runs one batch dequeue on `shards`, which it prefers in that order."""

    def __init__(
        self, runner: CallRunner, shards: Sequence[QueueClient], request: GatherRequest
    ) -> None:
        self._runner, self._shards, self._request = runner, shards, request
        self._metadata = shards[0]._queue_metadata

    async def gather_batch(self) -> tuple[Any, Parts]:
        request, runner = self._request, self._runner
        # Usually the first shard has a whole batch, which then takes one round trip.
        if outcome := await self._take_parts({self._shards[0]: request.max_size}, request.max_size):
            return outcome
        partial_batch_time = math.inf
        while True:
            counts, closed_flags = zip(*await self._count_available(), strict=True)
            total, now = sum(counts), get_time()
            if total:
                partial_batch_time = min(partial_batch_time, now + request.max_wait)
            is_due = now >= min(partial_batch_time, runner.deadline)
            required_size = request.min_size if is_due else request.max_size
            if all(closed_flags):
                required_size = request.min_size_when_closed
            if total >= required_size:
                sizes = _distribute_size(request.max_size, self._shards, counts)
                if outcome := await self._take_parts(sizes, required_size):
                    return outcome
            elif all(closed_flags):
                await self._raise_end_error(counts)
            elif now >= runner.deadline:
                raise DeadlineExceededError(
                    f"{self._metadata.spec.display_name}: timed out waiting for {required_size} "
                    f"elements ({total} stored)."
                )
            else:
                # The total cannot reach its target before some open shard has gained its share.
                awaits_first = not total and request.min_size < request.max_size
                missing_count = 1 if awaits_first else required_size - total
                share = -(-missing_count // closed_flags.count(False))
                sizes = {
                    shard: count + share
                    for shard, count, is_closed in zip(
                        self._shards, counts, closed_flags, strict=True
                    )
                    if not is_closed
                }
                end_time = runner.deadline if is_due else min(partial_batch_time, runner.deadline)
                await self._wait_for_any(sizes, end_time - now)

    def _start_call(
        self, calls: CallGroup, shard: QueueClient, method_name: str, *args: Any, **kwargs: Any
    ) -> RemoteCall:
        loop = self._runner.waiter.loop
        return calls.send(shard._make_call(method_name, args, kwargs, WITH_SERIALS, loop))

    async def _count_available(self) -> list[tuple[int, bool]]:
        with CallGroup() as calls:
            started = [
                (self._start_call(calls, shard, COUNT_AVAILABLE), shard) for shard in self._shards
            ]
            return [
                (await self._runner.complete(call, shard._endpoint))[0] for call, shard in started
            ]

    async def _take_parts(
        self, sizes: dict[QueueClient, int], required_size: int
    ) -> tuple[Any, Parts] | None:
        """Dequeue `sizes[shard]` elements of each shard. Return None if too few were there."""
        return_lengths = self._request.return_lengths or len(sizes) > 1
        values, parts, total = [], [], 0
        with CallGroup() as calls:
            started = {
                shard: self._start_call(
                    calls, shard, "dequeue_many", size, 0, return_lengths=return_lengths
                )
                for shard, size in sizes.items()
            }
            for shard, call in started.items():
                try:
                    value, serials = await self._runner.complete(call, shard._endpoint)
                except _EMPTY_ERRORS:
                    call.close(False)
                else:
                    values.append(value)
                    parts.append((shard, serials))
                    total += sizes[shard]
            if total < required_size:
                for call in started.values():
                    call.close(False)
                return None
            return (values[0] if len(sizes) == 1 else self._join_parts(values, total)), parts

    def _join_parts(self, values: list[Any], size: int) -> Any:
        """Stack and pad the parts as a single queue would."""
        spec = self._metadata.spec
        options = make_queue_options(spec.display_name, QueueOrder.ARRIVAL, None, None)
        queue = _GatherQueue(spec, self._metadata.padding, options, "gathered", None)
        is_bare = spec.structure.container is None
        for batch, lengths in values:
            if all(column is None for column in get_leaves(lengths)):
                queue.enqueue_many([batch] if is_bare else batch)
            else:
                for element in split_batch(spec, batch, lengths):
                    queue.enqueue([element] if is_bare else element)
        return queue.dequeue_many(size, 0, return_lengths=self._request.return_lengths)

    async def _wait_for_any(self, sizes: dict[QueueClient, int], timeout: float) -> None:
        """Return when a shard has its size or is closed, after `timeout` seconds, or spuriously."""
        with CallGroup() as calls:
            started = [
                self._start_call(calls, shard, "dequeue_many", size, max(timeout, 0))
                for shard, size in sizes.items()
            ]
            for call in started:
                await self._runner.wait_for_reply(call)
            if all(call.state == WAITING for call in started):
                await self._runner.wait_until_ready(started)
            for call, shard in zip(started, sizes, strict=True):
                if call.state in (ERROR, LOST):
                    with suppress(*_EMPTY_ERRORS):
                        await self._runner.get_result(call, shard._endpoint)
                call.close(False)

    async def _raise_end_error(self, counts: Sequence[int]) -> None:
        """Raise the `ProducerError` of a failed shard, or else `OutOfRangeError`."""
        for shard, count in zip(self._shards, counts, strict=True):
            with CallGroup() as calls, suppress(OutOfRangeError):
                call = self._start_call(calls, shard, "dequeue_many", count + 1, 0)
                await self._runner.complete(call, shard._endpoint)
                call.close(False)
        remainder = f"; {sum(counts)} of the {self._request.max_size} requested elements remain"
        detail = remainder if sum(counts) else " and empty"
        raise OutOfRangeError(f"{self._metadata.spec.display_name} is closed{detail}.")


class _GatherQueue(QueueBase):
    _is_observed = False


def _distribute_size(
    size: int, shards: Sequence[QueueClient], counts: Sequence[int]
) -> dict[QueueClient, int]:
    """Return how many elements to take from each shard. Fuller shards are used first."""
    sizes = {}
    for shard, count in sorted(zip(shards, counts, strict=True), key=lambda pair: -pair[1]):
        if count and size:
            sizes[shard] = min(count, size)
            size -= sizes[shard]
    return sizes
