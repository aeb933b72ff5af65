"""Stages that group elements by a key. Groups that remain at the end are output in key order."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfqueues._utils.arguments import as_count
from tfqueues.data._pipeline.blocks import BLOCK_LENGTH, ElementBlock
from tfqueues.data._pipeline.collation import Collator, PaddingOptions
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import Cursor, LeaseScopedReader, Transform
from tfqueues.data._transforms.elementwise import ElementwiseCursor, as_key, call_with_element
from tfqueues.errors import InvalidArgumentError
from tfqueues.runners._leases import TrackedLease


class GroupingCursor(ElementwiseCursor):
    """Base class of the cursors that keep one incomplete group for each key."""

    state_attributes = ("input", "groups")
    reader_type = LeaseScopedReader

    def __init__(self, stage: Transform, context: Context) -> None:
        super().__init__(stage, context)
        self.groups: dict[Any, Any] = {}
        # After the end of the input, the keys that remain to be output, in reverse order.
        self._unflushed_keys: list[Any] | None = None
        self._group_leases: dict[Any, list[TrackedLease]] = {}

    def hold_leases(self, key: Any) -> None:
        """Assign the leases of the current element to the group `key`."""
        self._group_leases.setdefault(key, []).extend(self.input.leases.pop_arrived())

    def forward_leases(self, key: Any) -> None:
        """Forward the leases of the group `key`, which is the next output."""
        if key in self._group_leases:
            self.input.leases.forward(self._group_leases.pop(key))

    def finalize_group(self, key: Any, group: Any) -> ElementBlock:
        """Return the outputs for a `group` that receives no more elements."""
        raise NotImplementedError

    def flush_outputs(self) -> ElementBlock:
        if self._unflushed_keys is None:
            self._unflushed_keys = list(self.groups)[::-1]
            with suppress(TypeError):  # Keys that cannot be sorted stay in insertion order.
                self._unflushed_keys = sorted(self.groups, reverse=True)
        while self._unflushed_keys:
            key = self._unflushed_keys.pop()
            if block := self.finalize_group(key, self.groups.pop(key)):
                self.forward_leases(key)
                return block
        self.input.leases.forward_arrived()
        return []


@dataclass(frozen=True, eq=False)
class GroupByWindow(Transform):
    """Yields (key, list of elements) pairs, from which `group_by_window` creates datasets."""

    kind = "group_by_window"
    selects_by_value = True
    shardable = True
    fn: Callable[..., Any]
    size: int | Callable[[Any], int]

    def open(self, context: Context) -> Cursor:
        return GroupByWindowCursor(self, context)


class GroupByWindowCursor(GroupingCursor):
    """Each group is a pair of the window's size and its elements."""

    def __init__(self, stage: GroupByWindow, context: Context) -> None:
        super().__init__(stage, context)
        self.stage = stage

    def process_element(self, element: Any, results: list[Any]) -> None:
        key = as_key(call_with_element(self.stage.fn, element))
        if key not in self.groups:
            size = self.stage.size
            self.groups[key] = as_count(size(key) if callable(size) else size, "window_size", 1), []
        size, window = self.groups[key]
        window.append(element)
        if self.input.leases.arrived:
            self.hold_leases(key)
        if len(window) == size:
            self.forward_leases(key)
            results += self.finalize_group(key, self.groups.pop(key))

    def finalize_group(self, key: Any, group: Any) -> ElementBlock:
        return [(key, group[1])]


class Reducer(NamedTuple):
    """The functions with which `Dataset.group_by_reducer` reduces the elements of each key."""

    init_func: Callable[[Any], Any]
    """Takes a key, and returns the initial state."""
    reduce_func: Callable[[Any, Any], Any]
    """Takes a state and an element, and returns the next state."""
    finalize_func: Callable[..., Any]
    """Takes the final state, unpacked if it is a plain tuple, and returns the output."""


@dataclass(frozen=True, eq=False)
class GroupByReducer(Transform):
    kind = "group_by_reducer"
    selects_by_value = True
    fn: Callable[..., Any]
    reducer: Reducer

    def open(self, context: Context) -> Cursor:
        return GroupByReducerCursor(self, context)


class GroupByReducerCursor(GroupingCursor):
    """Releases leases immediately, because holding them would keep the entire input in memory."""

    def __init__(self, stage: GroupByReducer, context: Context) -> None:
        super().__init__(stage, context)
        self.fn, self.reducer = stage.fn, stage.reducer

    def get_read_size(self, limit: int) -> int:
        return BLOCK_LENGTH

    def process_element(self, element: Any, results: list[Any]) -> None:
        key = as_key(call_with_element(self.fn, element))
        state = self.groups[key] if key in self.groups else self.reducer.init_func(key)
        self.groups[key] = self.reducer.reduce_func(state, element)
        if self.input.leases.arrived:
            self.input.leases.release_arrived()

    def finalize_group(self, key: Any, group: Any) -> ElementBlock:
        return [call_with_element(self.reducer.finalize_func, group)]


@dataclass(frozen=True, eq=False)
class BucketBySequenceLength(Transform):
    kind = "bucket_by_sequence_length"
    selects_by_value = True
    shardable = True
    fn: Callable[..., Any]
    boundaries: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    pads: PaddingOptions | None
    pad_to_boundary: bool
    drop_remainder: bool

    def open(self, context: Context) -> Cursor:
        return BucketBySequenceLengthCursor(self, context)


class BucketBySequenceLengthCursor(GroupingCursor):
    """Each key is the index of a bucket, and each group is a list of elements."""

    def __init__(self, stage: BucketBySequenceLength, context: Context) -> None:
        super().__init__(stage, context)
        self.stage = stage
        if stage.pad_to_boundary:  # The last bucket has no boundary, and so has no collator.
            self._collators = [
                Collator(stage.name, stage.pads, boundary - 1) for boundary in stage.boundaries
            ]
        else:
            self._collators = [Collator(stage.name, stage.pads)] * len(stage.batch_sizes)
        self._read_size = 1 if stage.may_block() else max(stage.batch_sizes)

    def get_read_size(self, limit: int) -> int:
        return self._read_size

    def process_element(self, element: Any, results: list[Any]) -> None:
        stage = self.stage
        length = call_with_element(stage.fn, element)
        bucket_index = bisect_right(stage.boundaries, length)
        group = self.groups.get(bucket_index)
        if group is None:
            if bucket_index == len(self._collators):
                raise InvalidArgumentError(
                    "With pad_to_bucket_boundary, lengths must be less than the last boundary, "
                    f"{stage.boundaries[-1]}; got {length}."
                )
            group = self.groups[bucket_index] = []
        group.append(element)
        if self.input.leases.arrived:
            self.hold_leases(bucket_index)
        if len(group) == stage.batch_sizes[bucket_index]:
            self.forward_leases(bucket_index)
            results.append(self._collators[bucket_index](self.groups.pop(bucket_index)))

    def finalize_group(self, key: Any, group: Any) -> ElementBlock:
        return [] if self.stage.drop_remainder else [self._collators[key](group)]
