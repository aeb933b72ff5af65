"""One `SampleStore` over several actors, each of which has the groups whose IDs hash to it.

A key is the shard's own key times the number of shards, plus the index of the shard. No call holds
rows or capacity at one shard while it waits for another.
"""

import itertools
import math
import secrets
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.conversion import Array
from tfqueues._specs.methods import ShardRouting
from tfqueues._utils.arguments import UNBOUNDED, as_seconds
from tfqueues.errors import DeadlineExceededError
from tfqueues.remote._client.factory import make_handle
from tfqueues.remote._client.sample_handle import (
    PutArguments,
    RemoteLease,
    SampleStoreHandle,
    UpdateArguments,
)
from tfqueues.remote._client.waiters import ReplyWaiter
from tfqueues.remote._kernels.multiplexer import CallGroup
from tfqueues.remote._protocol import PENDING, UNATTENDED, ResourceMetadata
from tfqueues.remote._ray._shards import (
    ShardedEndpoint,
    call_shards,
    combine_results,
    get_shard_routing,
)
from tfqueues.resources.samples._batch import Admission, TakenRows, merge_taken_rows
from tfqueues.resources.samples._kernels.columns import count_column_bytes
from tfqueues.resources.samples._layouts import select_rows
from tfqueues.resources.samples._schema import TakeRequest


class TaskStatus(NamedTuple):
    """The state of a task in one shard."""

    ready_count: int
    may_gain_rows: bool
    has_ended: bool


class ShardedSampleStoreHandle(SampleStoreHandle):
    """Routes rows by group, and gathers each batch from all shards."""

    def __init__(self, endpoint: ShardedEndpoint, metadata: ResourceMetadata) -> None:
        super().__init__(endpoint, metadata)
        self._shards = [
            cast(SampleStoreHandle, make_handle(shard_endpoint, replace(metadata, token=token)))
            for shard_endpoint, token in zip(endpoint.endpoints, endpoint.tokens, strict=True)
        ]
        self._put_indices = itertools.count(secrets.randbelow(len(self._shards)))
        self._take_indices = itertools.count(secrets.randbelow(len(self._shards)))

    async def _call_shards(
        self, waiter: ReplyWaiter, method_name: str, args_by_index: dict[int, tuple[Any, ...]]
    ) -> list[Any]:
        requests: list[tuple[SampleStoreHandle, Any]] = [
            (self._shards[index], (method_name, args, {})) for index, args in args_by_index.items()
        ]
        if not requests:
            return []
        return await call_shards(self._make_runner(waiter, *requests[0][1]), requests)

    async def _forward_call(
        self, waiter: ReplyWaiter, method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        routing = get_shard_routing(self, method_name, "store")
        request = method_name, args, kwargs
        runner = self._make_runner(waiter, method_name, args, kwargs)
        requests = [(shard, request) for shard in self._shards]
        if method_name == "set_version":
            # The first shard is last, so no admission is for a version that another shard lacks.
            await call_shards(runner, requests[1:])
        if routing is ShardRouting.HOME:
            return await self._shards[0]._forward_call(waiter, method_name, args, kwargs)
        return combine_results(await call_shards(runner, requests))

    async def _put_rows(self, waiter: ReplyWaiter, arguments: PutArguments) -> Array:
        values, group, version, timeout = arguments
        row_count, columns = self._convert_columns(values)
        group_ids = self._schema.list_group_ids(group, row_count)
        versions = self._schema.list_versions(version, row_count)
        shard_count = len(self._shards)
        if group is None or not row_count:
            positions = {next(self._put_indices) % shard_count: list(range(row_count))}
        else:
            hashes = {group_id: zlib.crc32(repr(group_id).encode()) for group_id in set(group_ids)}
            positions = _group_positions(hashes[group_id] % shard_count for group_id in group_ids)
        puts: dict[int, tuple[Any, ...]] = {}
        waits: dict[int, tuple[Any, ...]] = {}
        for index, selection in positions.items():
            selected = columns if len(positions) == 1 else _select_columns(columns, selection)
            shard_groups = None if group is None else select_rows(group_ids, selection)
            shard_versions = None if version is None else select_rows(versions, selection)
            puts[index] = self._pack_columns(selected), shard_groups, shard_versions
            waits[index] = shard_groups, count_column_bytes(selected), timeout
        if len(puts) == 1:
            results = await self._call_shards(
                waiter, "_put_blocks", {index: (*puts[index], timeout)}
            )
        else:
            # Waiting at every shard first keeps a timeout from storing only some of the rows.
            await self._call_shards(waiter, "_wait_for_capacity", waits)
            results = await self._call_shards(waiter, "_force_put", puts)
        keys = np.empty(row_count, np.int64)
        for (index, selection), shard_keys in zip(positions.items(), results, strict=True):
            keys[selection] = shard_keys * shard_count + index
        return keys

    async def _update_rows(self, waiter: ReplyWaiter, arguments: UpdateArguments) -> None:
        keys, values, version = arguments
        row_count, columns = self._convert_columns(values)
        key_array = np.array(self._schema.list_keys(keys, row_count), np.int64)
        shard_keys, indices = np.divmod(key_array, len(self._shards))
        versions = self._schema.list_versions(version, row_count)
        updates = {
            index: (
                shard_keys[selection],
                self._pack_columns(_select_columns(columns, selection)),
                None if version is None else select_rows(versions, selection),
            )
            for index, selection in _group_positions(indices.tolist()).items()
        }
        await self._call_shards(waiter, "_update_blocks", updates)

    async def _take_rows(
        self, waiter: ReplyWaiter, request: TakeRequest, timeout: float | None
    ) -> tuple[TakenRows, Sequence[RemoteLease]]:
        deadline = _get_deadline(timeout)
        while True:
            args = request.task_index, request.min_size, None, _get_remaining_seconds(deadline)
            polls = dict.fromkeys(range(len(self._shards)), args)
            replies = await self._call_shards(waiter, "_watch_task", polls)
            statuses = list(map(TaskStatus._make, replies))
            may_gain_rows = any(status.may_gain_rows for status in statuses)
            min_size = request.min_size if may_gain_rows else 1
            ready_count = sum(status.ready_count for status in statuses)
            if not (may_gain_rows or ready_count) and (
                request.holds_batch or all(status.has_ended for status in statuses)
            ):
                # The shard raises the error, unless a lease has just returned rows.
                for lease in (await self._shards[0]._take_rows(waiter, request, 0))[1]:
                    await lease.end_with(waiter, False)
                continue
            if ready_count >= min_size and (
                result := await self._gather_rows(waiter, request, statuses, min_size)
            ):
                return result
            if get_time() >= deadline:
                raise DeadlineExceededError(
                    f"{self._metadata.display_name}: timed out waiting for {min_size} rows of the "
                    f"task {list(self._schema.tasks)[request.task_index]!r} ({ready_count} ready)."
                )
            if ready_count < min_size:
                await self._wait_for_change(waiter, request, statuses, deadline)

    async def _gather_rows(
        self, waiter: ReplyWaiter, request: TakeRequest, statuses: list[TaskStatus], min_size: int
    ) -> tuple[TakenRows, list[RemoteLease]] | None:
        """Lease the ready rows of each shard. If other takers leave too few, return them."""
        parts: list[TakenRows] = []
        leases: list[RemoteLease] = []
        remaining, first_index = request._replace(min_size=0), next(self._take_indices)
        try:
            for offset in range(len(self._shards)):
                index = (first_index + offset) % len(self._shards)
                if not (statuses[index].ready_count and remaining.max_size):
                    continue
                part, shard_leases = await self._shards[index]._take_rows(waiter, remaining, 0)
                leases += shard_leases
                parts.append(part)
                keys, _, token_counts = part.numbers
                keys[:] = keys * len(self._shards) + index
                remaining = remaining._replace(
                    max_size=remaining.max_size - len(keys),
                    max_tokens=remaining.max_tokens - int(token_counts.sum()),
                    allows_excess=remaining.allows_excess and not len(keys),
                )
                if part.is_full:
                    break
            if parts[-1].is_full or request.max_size - remaining.max_size >= min_size:
                result, leases = (merge_taken_rows(parts), leases), []
                return result
            return None
        finally:
            for lease in leases:
                await lease.end_with(waiter, False)

    async def _wait_for_change(
        self, waiter: ReplyWaiter, request: TakeRequest, statuses: list[TaskStatus], deadline: float
    ) -> None:
        """Return when the status of a shard differs, a connection is lost, or at `deadline`."""
        with CallGroup() as group:
            calls = []
            for shard, status in zip(self._shards, statuses, strict=True):
                args = request.task_index, request.min_size, tuple(status), None
                call = shard._make_call("_watch_task", args, {}, UNATTENDED, waiter.loop)
                calls.append(group.send(call))
            while all(call.state == PENDING for call in calls) and get_time() < deadline:
                await waiter.wait(calls, deadline, True)

    async def _admit_rows(
        self, waiter: ReplyWaiter, count: int, timeout: float | None
    ) -> Admission:
        """The first shard admits, knowing the usage of the others at its current version."""
        deadline = _get_deadline(timeout)
        first_shard, others = self._shards[0], dict.fromkeys(range(1, len(self._shards)), ())
        while True:
            known_version, _ = await first_shard._forward_call(waiter, "_get_usage", (), {})
            usages = [usage for _, usage in await self._call_shards(waiter, "_get_usage", others)]
            totals = tuple(min(sum(counts), UNBOUNDED) for counts in zip(*usages, strict=True))
            args = count, (known_version, totals), _get_remaining_seconds(deadline)
            version, lease = await first_shard._acquire_lease(waiter, "_lease_admission", args)
            if version is not None:
                return Admission(version, lease)


def _get_deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else get_time() + as_seconds(timeout, "timeout")


def _get_remaining_seconds(deadline: float) -> float:
    return max(deadline - get_time(), 0)


def _group_positions(shard_indices: Iterable[int]) -> dict[int, list[int]]:
    positions: dict[int, list[int]] = {}
    for position, index in enumerate(shard_indices):
        positions.setdefault(index, []).append(position)
    return positions


def _select_columns(columns: dict[str, Any], positions: list[int]) -> dict[str, Any]:
    return {name: select_rows(rows, positions) for name, rows in columns.items()}
