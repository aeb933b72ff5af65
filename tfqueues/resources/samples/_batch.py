"""`SampleBatch` and `Admission`, which hold a lease on a `SampleStore` until their block ends."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from tfqueues._specs.component import Component
from tfqueues._specs.conversion import Array
from tfqueues._specs.tensors import get_tensor_converter
from tfqueues._utils.arguments import as_count
from tfqueues._utils.context_managers import AsyncExitMixin, ExitMixin
from tfqueues.errors import AbortedError, FailedPreconditionError
from tfqueues.resources.samples._kernels.columns import unpack_rows
from tfqueues.resources.samples._kernels.leases import SampleLease
from tfqueues.resources.samples._layouts import (
    PackedRows,
    PaddedRows,
    concatenate_rows,
    pad_rows,
    select_rows,
)
from tfqueues.resources.samples._open_batches import BatchUse, TaskId, track_batch
from tfqueues.resources.samples._schema import GroupId, SampleSchema, TaskSpec


class HeldLease(Protocol):
    """The holder's end of a lease. Freeing it returns the rows to their task."""

    def end(self, is_finished: bool) -> bool:
        """Finish or return the rows. Return False if the lease had ended already."""

    async def end_async(self, is_finished: bool) -> bool:
        """As `end`, without blocking the event loop."""


class LocalLease:
    """A lease on a store of this process."""

    def __init__(self, lease: SampleLease) -> None:
        self._lease = lease

    def end(self, is_finished: bool) -> bool:
        return self._lease.end(is_finished)

    async def end_async(self, is_finished: bool) -> bool:
        return self._lease.end(is_finished)

    def __del__(self) -> None:
        with suppress(AttributeError, FailedPreconditionError):  # Interrupted, or forked.
            self._lease.end(False)


class TakenRows(NamedTuple):
    """The value of one take."""

    numbers: Array
    """Three rows: the keys, the versions and the token counts."""
    group_ids: list[GroupId | None]
    blocks: dict[str, Any]
    is_full: bool
    """Whether the take left a ready row behind because of `max_tokens`."""


def merge_taken_rows(parts: Sequence[TakenRows]) -> TakenRows:
    if len(parts) == 1:
        return parts[0]
    blocks: dict[str, Any] = {}
    for name in parts[0].blocks:
        rows = [unpack_rows(part.blocks[name]) for part in parts]
        is_ragged = isinstance(rows[0], list)
        blocks[name] = [row for part in rows for row in part] if is_ragged else np.concatenate(rows)
    group_ids = [group_id for part in parts for group_id in part.group_ids]
    return TakenRows(np.hstack([part.numbers for part in parts]), group_ids, blocks, False)


class _LeaseHolder(ExitMixin, AsyncExitMixin):
    """Ends its leases at the end of a `with` or `async with` block."""

    _leases: Sequence[HeldLease] = ()

    def _handle_lost_lease(self) -> None:
        pass

    def _record_use(self) -> None:
        pass

    def _record_end(self) -> None:
        pass

    def _end_leases(self, is_finished: bool) -> None:
        self._record_end()
        were_held = True
        for lease in self._leases:
            were_held &= lease.end(is_finished)
        self._leases = ()
        if is_finished and not were_held:
            self._handle_lost_lease()

    def __enter__(self) -> Self:
        self._record_use()
        return self

    async def __aenter__(self) -> Self:
        return self.__enter__()

    def _exit(self, error: BaseException | None) -> None:
        self._end_leases(error is None)

    async def _aexit(self, error: BaseException | None) -> None:
        self._record_end()
        were_held = True
        for lease in self._leases:
            were_held &= await lease.end_async(error is None)
        self._leases = ()
        if error is None and not were_held:
            self._handle_lost_lease()

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds no lease."""
        return {**vars(self), "_leases": ()}


class Admission(_LeaseHolder):
    """Permission to generate rows. It counts as stored rows until its `with` block ends.

    `SampleStore.admit_samples` creates it.

    Attributes:
        version: The store's version at the time of the admission.
    """

    def __init__(self, version: int, lease: HeldLease) -> None:
        self.version, self._leases = version, [lease]

    def release(self) -> None:
        """End the admission, as leaving its block does. Releasing it again has no effect."""
        self._end_leases(True)


class SampleBatch(_LeaseHolder):
    """The rows that one call of `SampleStore.take_samples` has leased to its caller.

    Leaving a `with` or `async with` block finishes the rows. If the block raises, they return to
    their task. They also return if the batch is freed unfinished, and its user's next take then
    raises `FailedPreconditionError`. The batch has its own copy of the columns, which stays valid
    afterwards. It can be pickled, and the copy holds no lease. Iteration yields the column names.
    """

    _use: BatchUse | None = None

    def __init__(
        self,
        schema: SampleSchema,
        task: TaskSpec,
        engine: str,
        rows: TakenRows,
        leases: Sequence[HeldLease] = (),
        task_id: TaskId | None = None,
    ) -> None:
        self._schema, self._task, self._engine, self._leases = schema, task, engine, leases
        self._numbers, self._group_ids, self._blocks, _ = rows
        self._columns: dict[str, Any] = {}
        self._task_id = task_id  # None after the first use or the end of the lease.

    def _record_use(self) -> None:
        if (task_id := self._task_id) is not None:
            self._task_id, self._use = None, track_batch(task_id, self)

    def _record_end(self) -> None:
        self._task_id = None
        if self._use is not None:
            self._use.close()

    def _get_numbers(self, index: int) -> Array:
        self._record_use()
        numbers: Array = self._numbers[index]
        return numbers

    @property
    def keys(self) -> Array:
        """The key of each row, for `update_samples`, as an int64 NumPy array."""
        return self._get_numbers(0)

    @property
    def versions(self) -> Array:
        """The version of each row, as an int64 NumPy array. A prompt has the store's version."""
        return self._get_numbers(1)

    @property
    def token_counts(self) -> Array:
        """The number of tokens in each row, as an int64 NumPy array."""
        return self._get_numbers(2)

    @property
    def groups(self) -> list[GroupId | None]:
        """The group ID of each row, or None. A grouped task gets each group's rows in sequence."""
        self._record_use()
        return self._group_ids

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[str]:
        return iter(self._blocks)

    def items(self) -> list[tuple[str, Any]]:
        """List the columns, as in `dict(batch.items())`.

        Returns:
            The name of each column that the task reads, and `batch[name]`.
        """
        return [(name, self[name]) for name in self]

    def __contains__(self, name: object) -> bool:
        return name in self._blocks

    def __getitem__(self, name: str) -> Any:
        """Return a column: one array if its shape is fixed, and otherwise a list of rows."""
        self._get_component(name)
        if name not in self._columns:
            rows, convert = unpack_rows(self._blocks[name]), get_tensor_converter(self._engine)
            if self._engine != "numpy":
                rows = list(map(convert, rows)) if isinstance(rows, list) else convert(rows)
            self._columns[name] = rows
        return self._columns[name]

    def _get_component(self, name: str) -> Component:
        self._record_use()
        if name not in self._blocks:
            raise KeyError(
                f"The task {self._task.name!r} reads {list(self._blocks)}, but not {name!r}."
            )
        return self._schema.components[name]

    def get_padded(self, name: str, padding_value: Any = 0, pad_to_multiple: int = 1) -> PaddedRows:
        """Return a ragged column as one array, in which each row is padded at its end.

        Args:
            name: The name of a column with an unknown dimension.
            padding_value: The value that follows each row.
            pad_to_multiple: Padded sizes are rounded up to a multiple of this.

        Returns:
            A named tuple `(values, lengths)`.

        Raises:
            KeyError: The task does not read the column.
            InvalidArgumentError: The column's shape is fixed, or its dtype cannot hold
                `padding_value`.
        """
        component = self._get_component(name)
        if not component.unknown_axes:
            raise self._schema.make_error(
                f"get_padded() requires an unknown dimension, but {name!r} is {component}"
            )
        label = f"{component.label} of padding_value"
        fill = replace(component, label=label, shape=()).convert(padding_value)
        multiple = as_count(pad_to_multiple, "pad_to_multiple", 1)
        padded = pad_rows(component, unpack_rows(self._blocks[name]), fill, multiple)
        return PaddedRows(*map(get_tensor_converter(self._engine), padded))

    def get_packed(self, name: str) -> PackedRows:
        """Return the rows of a ragged column, concatenated along their first dimension.

        Args:
            name: The name of a column whose only unknown dimension is the first.

        Returns:
            A named tuple `(values, offsets)`.

        Raises:
            KeyError: The task does not read the column.
            InvalidArgumentError: The column has any other shape.
        """
        component = self._get_component(name)
        if component.unknown_axes != (0,):
            raise self._schema.make_error(
                "get_packed() requires that only the first dimension is unknown, "
                f"but {name!r} is {component}"
            )
        packed = concatenate_rows(component, self._blocks[name])
        return PackedRows(*map(get_tensor_converter(self._engine), packed))

    def split(self, count: int) -> list["SampleBatch"]:
        """Divide the rows among data-parallel ranks, so that their token counts are balanced.

        In a grouped task, each group stays in one part. The lease stays with this batch.

        Args:
            count: The number of parts.

        Returns:
            `count` picklable batches. A part is empty only if there are too few rows or groups.

        Raises:
            InvalidArgumentError: `count` is less than 1.
            TypeError: `count` is not an integer.
        """
        unit_size = self._schema.get_unit_size(self._task)
        token_counts = self.token_counts.reshape(-1, unit_size).sum(axis=1).tolist()
        columns = {name: unpack_rows(block) for name, block in self._blocks.items()}
        parts = []
        for units in balance_sizes(token_counts, as_count(count, "count", 1)):
            indices = [unit * unit_size + offset for unit in units for offset in range(unit_size)]
            blocks = {name: select_rows(rows, indices) for name, rows in columns.items()}
            group_ids = select_rows(self.groups, indices)
            rows = TakenRows(self._numbers.take(indices, 1), group_ids, blocks, False)
            parts.append(SampleBatch(self._schema, self._task, self._engine, rows))
        return parts

    def finish(self) -> None:
        """Finish the rows for this task. The call has no effect after `finish` or `release`.

        Raises:
            AbortedError: The lease ended earlier, because the connection to the owner process was
                lost or the store loaded a state. Another take may receive the rows.
        """
        self._end_leases(True)

    def release(self) -> None:
        """Return the rows to their task. The call has no effect after `finish` or `release`."""
        self._end_leases(False)

    def _handle_lost_lease(self) -> None:
        raise AbortedError(
            f"{self._schema.spec.display_name}: the rows of the task {self._task.name!r} were not "
            "finished, because the connection was lost or a state was loaded during their lease."
        )

    def __getstate__(self) -> dict[str, Any]:
        self._record_use()
        return {**super().__getstate__(), "_columns": {}, "_use": None}

    def __repr__(self) -> str:
        return f"<SampleBatch of {len(self._group_ids)} rows for the task {self._task.name!r}>"


def balance_sizes(sizes: list[int], part_count: int) -> list[list[int]]:
    """Partition the indices of `sizes` into parts with similar sums, by largest differencing.

    Each step joins the two partial partitions whose sums are furthest apart, such that the largest
    part of one meets the smallest part of the other (Karmarkar and Karp).
    """
    empty_parts: list[tuple[int, list[int]]] = [(0, [])] * part_count
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    partitions = []
    # Starting from consecutive runs of the sorted sizes also gives the parts equal counts.
    for start in range(0, len(order), part_count):
        parts = [(sizes[index], [index]) for index in order[start : start + part_count]]
        parts += empty_parts[len(parts) :]
        partitions.append((parts[-1][0] - parts[0][0], start, parts))
    heapq.heapify(partitions)
    while len(partitions) > 1:
        (_, start, first), (_, _, second) = heapq.heappop(partitions), heapq.heappop(partitions)
        pairs = zip(first, reversed(second), strict=True)
        parts = [(left[0] + right[0], left[1] + right[1]) for left, right in pairs]
        parts.sort(key=lambda part: -part[0])
        heapq.heappush(partitions, (parts[-1][0] - parts[0][0], start, parts))
    return [sorted(indices) for _, indices in (partitions[0][2] if partitions else empty_parts)]
