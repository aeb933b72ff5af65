"""One queue over several actors: the handle that routes each call to the shards.

A waiting call holds only a position in a wait queue, so it can wait at every shard at once. It
sends an attempt to one shard at a time, and therefore commits in at most one.
"""

import functools
import itertools
import operator
import secrets
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from tfqueues._kernels.waiting.primitives import run_blocking
from tfqueues._specs.methods import ShardRouting
from tfqueues.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    OpError,
    OutOfRangeError,
    ProducerError,
)
from tfqueues.remote._client.call_runner import CallRunner
from tfqueues.remote._client.client import ResourceClient
from tfqueues.remote._client.connection import Endpoint
from tfqueues.remote._client.factory import make_handle
from tfqueues.remote._client.queue_client import QueueClient
from tfqueues.remote._client.queue_handle import QueueHandle
from tfqueues.remote._client.waiters import THREAD_WAITER, ReplyWaiter
from tfqueues.remote._client.writer import Writer
from tfqueues.remote._kernels.multiplexer import CallGroup, RemoteCall
from tfqueues.remote._protocol import ERROR, RESERVE, WAITING, WITH_SERIALS, ResourceMetadata
from tfqueues.remote._ray._gathering import BatchGatherer, parse_batch_request

# After one of these errors, another shard may still complete the call. If no shard does, the call
# raises the error that is listed first.
_SHARD_LOCAL_ERRORS = DeadlineExceededError, ProducerError, OutOfRangeError


class ShardedEndpoint(Endpoint):
    """The endpoint and the token of each shard. It has no connection of its own."""

    def __init__(self, endpoints: Sequence[Endpoint], tokens: Sequence[str]) -> None:
        super().__init__()
        self.endpoints, self.tokens = endpoints, tokens

    def __reduce__(self) -> Any:
        return ShardedEndpoint, (self.endpoints, self.tokens)


class ShardedQueueHandle(QueueHandle):
    """Routes each call as the `shard_routing` of its `MethodSpec` declares."""

    def __init__(self, endpoint: ShardedEndpoint, metadata: ResourceMetadata) -> None:
        super().__init__(endpoint, metadata)
        self._shards = [
            cast(QueueHandle, make_handle(shard_endpoint, replace(metadata, token=token)))
            for shard_endpoint, token in zip(endpoint.endpoints, endpoint.tokens, strict=True)
        ]
        first_index = secrets.randbelow(len(self._shards))
        self._home_indices = itertools.count(first_index)
        # Consumers rotate, so that the elements of every shard are dequeued.
        self._round_robin_indices = itertools.count(first_index)
        self._thread_state = threading.local()

    def writer(self) -> Writer:
        return self._rotate_shards(next(self._home_indices))[0].writer()

    def _rotate_shards(self, first_index: int) -> list[QueueHandle]:
        first_index %= len(self._shards)
        return self._shards[first_index:] + self._shards[:first_index]

    def _list_shards_from_home(self) -> list[QueueHandle]:
        if not hasattr(self._thread_state, "home_index"):
            self._thread_state.home_index = next(self._home_indices)
        return self._rotate_shards(self._thread_state.home_index)

    def _call_method(self, method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return run_blocking(self._run_method(THREAD_WAITER, method_name, args, kwargs))

    async def _route_call(
        self,
        waiter: ReplyWaiter,
        method_name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        flags: int,
    ) -> Any:
        routing = get_shard_routing(self, method_name, "queue")
        request = method_name, args, kwargs
        if routing is ShardRouting.HOME:
            home_shard = self._list_shards_from_home()[0]
            return await home_shard._route_call(waiter, method_name, args, kwargs, flags)
        runner = self._make_runner(waiter, *request)
        if routing is ShardRouting.ALL:
            requests = [(shard, request) for shard in self._shards]
            return combine_results(await call_shards(runner, requests))
        if routing is ShardRouting.ANY_FROM_HOME:
            shards = self._list_shards_from_home()
        else:
            shards = self._rotate_shards(next(self._round_robin_indices))
        if (batch_request := parse_batch_request(*request)) is not None:
            value, parts = await BatchGatherer(runner, shards, batch_request).gather_batch()
        else:
            with CallGroup() as calls:
                shard, call = await _call_any_shard(runner, calls, shards, request, flags)
                value, parts = await runner.get_result(call, shard._endpoint), []
            if flags & WITH_SERIALS:
                value, serials = value
                parts = [(shard, serials)]
        return (value, self._encode_serials(parts)) if flags & WITH_SERIALS else value

    def _encode_serials(self, parts: list[tuple[Any, list[int] | None]]) -> list[int] | None:
        """Return a number for each element that has both its shard and its serial number."""
        if any(serials is None for _, serials in parts):
            return None
        return [
            serial * len(self._shards) + self._shards.index(shard)
            for shard, serials in parts
            for serial in serials or ()
        ]

    def _requeue(self, elements: list[Any], serials: list[Any]) -> None:  # type: ignore[override]
        if None in serials:
            return self._list_shards_from_home()[0]._requeue(elements, serials)
        parts: dict[int, tuple[list[Any], list[int]]] = {}
        for element, encoded_serial in zip(elements, serials, strict=True):
            serial, shard_index = divmod(encoded_serial, len(self._shards))
            shard_elements, shard_serials = parts.setdefault(shard_index, ([], []))
            shard_elements.append(element)
            shard_serials.append(serial)
        for shard_index, part in parts.items():
            self._shards[shard_index]._requeue(*part)

    async def _reserve(
        self, waiter: ReplyWaiter, calls: CallGroup, timeout: float | None, shapes: Any
    ) -> tuple[QueueClient, RemoteCall]:
        request = RESERVE, (timeout,), {"shapes": shapes}
        runner = self._make_runner(waiter, *request)
        shard, call = await _call_any_shard(
            runner, calls, self._list_shards_from_home(), request, 0
        )
        await runner.get_result(call, shard._endpoint)
        return shard, call


async def call_shards(
    runner: CallRunner, requests: Sequence[tuple[ResourceClient, Any]]
) -> list[Any]:
    """Return the result of each shard's request. A failure of one does not skip the others."""
    results, errors = [], []
    with CallGroup() as group:
        calls = []
        for shard, request in requests:
            try:
                calls.append((shard, group.send(shard._make_call(*request))))
            except OpError as error:
                errors.append(error)
        for shard, call in calls:
            try:
                results.append(await runner.complete(call, shard._endpoint))
            except OpError as error:
                errors.append(error)
            except BaseException:
                for _, other_call in calls:
                    runner.start_cancellation(other_call, False)
                raise
    if errors:
        raise errors[0]
    return results


def combine_results(results: list[Any]) -> Any:
    """Combine the results of all shards, as `ShardRouting.ALL` specifies."""
    if results[0] is None or isinstance(results[0], bool):
        return results[0] and all(results)
    return functools.reduce(operator.add, results)


async def _call_any_shard(
    runner: CallRunner, calls: CallGroup, shards: list[QueueHandle], request: Any, flags: int
) -> tuple[QueueHandle, RemoteCall]:
    """Return the shard and the call whose reply is the outcome. `calls` keeps that call open."""
    name, args, kwargs = request
    untried_shards = shards[::-1]
    waiting_calls: dict[RemoteCall, QueueHandle] = {}
    failures: list[tuple[int, int, QueueHandle, RemoteCall]] = []
    while untried_shards or waiting_calls:
        if untried_shards:
            shard = untried_shards.pop()
            call = calls.send(shard._make_call(name, args, kwargs, flags, runner.waiter.loop))
        else:
            call = await runner.wait_until_ready(list(waiting_calls))
            shard = waiting_calls.pop(call)
            call.attempt()
        await runner.wait_for_reply(call)
        if call.state == WAITING:
            waiting_calls[call] = shard
            continue
        error = call.decode_reply().rebuild() if call.state == ERROR else None
        ranks = [rank for rank, cls in enumerate(_SHARD_LOCAL_ERRORS) if isinstance(error, cls)]
        if not ranks:
            for other_call in waiting_calls:
                other_call.close(False)
            return shard, call
        failures.append((ranks[0], len(failures), shard, call))
    return min(failures)[2:]


def get_shard_routing(client: ResourceClient, method_name: str, resource_name: str) -> ShardRouting:
    """Return how a method reaches the shards, or raise if a sharded resource does not have it."""
    routing = client._get_method_spec(method_name).shard_routing
    if routing is ShardRouting.UNSUPPORTED:
        raise FailedPreconditionError(
            f"A sharded {resource_name} does not support {method_name}(). "
            f"Call it on each handle of shards_of({resource_name})."
        )
    return routing
