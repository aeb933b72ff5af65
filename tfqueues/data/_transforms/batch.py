"""Stages that combine consecutive elements into batches, or split batches into elements."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tfqueues._specs.shapes import Shape, format_shape
from tfqueues.data._pipeline.blocks import (
    ColumnarBlock,
    ElementBlock,
    as_array_if_uniform,
    as_column,
    concatenate_blocks,
    select_elements,
    slice_batch,
)
from tfqueues.data._pipeline.collation import Collator, PaddingOptions
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.sparse import as_sparse, stack_sparse
from tfqueues.data._pipeline.stage import (
    INFINITE_CARDINALITY,
    UNKNOWN_CARDINALITY,
    Cursor,
    LeaseScopedReader,
    ReadResult,
    Stage,
    Transform,
    TransformCursor,
    add_stage_note,
)
from tfqueues.errors import InvalidArgumentError
from tfqueues.runners._leases import TrackedLease


@dataclass(frozen=True, eq=False)
class Batch(Transform):
    kind = "batch"
    shardable = True
    is_aligned: ClassVar[bool] = False
    """Set on an instance if an element's error replaces its batch, and the rest is discarded."""
    sizes: tuple[int, ...]
    """The sizes of consecutive batches, which repeat cyclically."""
    drop_remainder: bool

    def open(self, context: Context) -> Cursor:
        return BatchCursor(self, context, Collator(self.name))

    def cardinality(self) -> int:
        input_count = self.input.cardinality()
        if input_count < 0:
            return input_count
        cycle_count, remainder = divmod(input_count, sum(self.sizes))
        batch_ends = np.cumsum(self.sizes)
        full_count = int(np.searchsorted(batch_ends, remainder, "right"))
        has_partial_batch = remainder > (batch_ends[full_count - 1] if full_count else 0)
        partial_count = int(has_partial_batch and not self.drop_remainder)
        return cycle_count * len(self.sizes) + full_count + partial_count

    def make_batch(self, block: ElementBlock, collator: Collator) -> Any:
        return block.arrays if isinstance(block, ColumnarBlock) else collator(block)


@dataclass(frozen=True, eq=False)
class PaddedBatch(Batch):
    kind = "padded_batch"
    pads: PaddingOptions

    def open(self, context: Context) -> Cursor:
        return BatchCursor(self, context, Collator(self.name, self.pads))

    def make_batch(self, block: ElementBlock, collator: Collator) -> Any:
        return super().make_batch(block if self.pads.shapes is None else list(block), collator)


@dataclass(frozen=True, eq=False)
class DenseToSparseBatch(Batch):
    kind = "dense_to_sparse_batch"
    row_shape: Shape

    def make_batch(self, block: ElementBlock, collator: Collator) -> Any:
        rows = [
            as_column(as_array_if_uniform(row) if isinstance(row, list) else row) for row in block
        ]
        max_sizes = [np.inf if size is None else size for size in self.row_shape]
        for row in rows:
            if row.ndim != len(max_sizes) or any(map(np.greater, row.shape, max_sizes)):
                raise InvalidArgumentError(
                    f"{self.name}: an element of shape {list(row.shape)} does not fit in "
                    f"row_shape={format_shape(self.row_shape)}."
                )
        batch = stack_sparse(list(map(as_sparse, rows)))
        batch.dense_shape[1:] = np.where(np.isinf(max_sizes), batch.dense_shape[1:], max_sizes)
        return batch


class _BatchInputReader(LeaseScopedReader):
    allows_blocks = True


def _keeps_one_lease(stage: Stage) -> bool:
    """Return whether each element or error of `stage` has one lease if that holds for its input."""
    return stage.is_elementwise or stage.kind in ("from_queue", "shuffle")


class BatchCursor(TransformCursor):
    state_attributes = ("input", "blocks", "size_index")
    state_keys: ClassVar[Mapping[str, str]] = {"blocks": "parts", "size_index": "turn"}
    reader_type = _BatchInputReader

    def __init__(self, stage: Batch, context: Context, collator: Collator) -> None:
        super().__init__(stage, context)
        self.stage = stage
        self.collator = collator
        # The elements of the incomplete batch, which are kept if the input raises an error.
        self.blocks: list[ElementBlock] = []
        # The index in `stage.sizes` of the next batch's size.
        self.size_index = 0

    def read(self, limit: int) -> ElementBlock:
        stage, blocks = self.stage, self.blocks
        missing_count = stage.sizes[self.size_index] - sum(map(len, blocks))
        leases = self.input.leases
        try:
            while missing_count and (block := self.input.read(missing_count)):
                blocks.append(block)
                missing_count -= len(block)
                if leases.arrived:
                    leases.hold()
        except Exception:
            if stage.is_aligned:
                self._discard_batch(missing_count - 1)
            if leases.registry.is_used:
                is_one_to_one = all(map(_keeps_one_lease, stage.input.walk()))
                leases.forward_failed(sum(map(len, blocks)) if is_one_to_one else None)
            raise
        self.blocks, self.size_index = [], (self.size_index + 1) % len(stage.sizes)
        if blocks and missing_count and stage.drop_remainder:
            leases.forward_arrived()
            return []
        if leases.registry.is_used:
            leases.forward_held()
        return [stage.make_batch(concatenate_blocks(blocks), self.collator)] if blocks else []

    def _discard_batch(self, missing_count: int) -> None:
        self.blocks, reader = [], self.input
        stop = reader.position + missing_count
        while reader.position < stop and not reader.has_ended:
            with suppress(Exception):
                reader.read(stop - reader.position)


@dataclass(frozen=True, eq=False)
class Unbatch(Transform):
    kind = "unbatch"
    shardable = True

    def open(self, context: Context) -> Cursor:
        return UnbatchCursor(self, context)

    def cardinality(self) -> int:
        upstream = self.input
        if type(upstream) in (Batch, PaddedBatch) and isinstance(upstream, Batch):
            row_count = upstream.input.cardinality()
            if row_count < 0 or not upstream.drop_remainder:
                return row_count
            cycle_count, extra_count = divmod(upstream.cardinality(), len(upstream.sizes))
            return cycle_count * sum(upstream.sizes) + sum(upstream.sizes[:extra_count])
        is_infinite = upstream.cardinality() == INFINITE_CARDINALITY
        return INFINITE_CARDINALITY if is_infinite else UNKNOWN_CARDINALITY


class UnbatchCursor(TransformCursor):
    """Splits batches. A queue element counts as received with its first row.

    If an upstream stage batched several queue elements, each row is returned with its own lease.
    """

    reader_type = LeaseScopedReader

    def __init__(self, stage: Unbatch, context: Context) -> None:
        super().__init__(stage, context)
        self.name = stage.name
        self._input_stage = stage.input
        self._leased_rows: deque[tuple[Any, TrackedLease]] = deque()

    def read(self, limit: int) -> ReadResult:
        leases = self.input.leases
        if self._leased_rows:
            row, lease = self._leased_rows.popleft()
            leases.forward([lease])
            return [row]
        try:
            for batch in self.input.read(1):
                try:
                    rows = slice_batch(batch)
                except Exception as error:
                    return (add_stage_note(error, self.name, self.input.position - 1),)
                if leases.arrived and self._has_lease_per_row(rows):
                    self._leased_rows.extend(zip(rows, leases.pop_arrived(), strict=True))
                    return self.read(limit)
                return (rows,)
            return []
        finally:
            if leases.arrived:
                leases.forward_arrived()

    def _has_lease_per_row(self, rows: ElementBlock) -> bool:
        self.input.leases.split_arrived()
        if not 1 < len(self.input.leases.arrived) == len(rows):
            return False
        return any(isinstance(stage, Batch) for stage in self._input_stage.walk())


@dataclass(frozen=True, eq=False)
class SlidingWindow(Transform):
    kind = "sliding_window_batch"
    size: int
    shift: int
    stride: int

    def open(self, context: Context) -> Cursor:
        return SlidingWindowCursor(self, context)

    @property
    def span(self) -> int:
        """The number of input elements from the first to the last element of a window."""
        return (self.size - 1) * self.stride + 1

    def cardinality(self) -> int:
        count = self.input.cardinality()
        return count if count < 0 else max(0, (count - self.span) // self.shift + 1)


class SlidingWindowCursor(TransformCursor):
    state_attributes = ("input", "blocks", "skip_count")
    state_keys: ClassVar[Mapping[str, str]] = {"blocks": "parts", "skip_count": "gap"}
    reader_type = LeaseScopedReader

    def __init__(self, stage: SlidingWindow, context: Context) -> None:
        super().__init__(stage, context)
        self.stage = stage
        self.collator = Collator(stage.name)
        # The buffered elements of the next window's span.
        self.blocks: list[ElementBlock] = []
        # The number of input elements to discard before the next window starts.
        self.skip_count = 0

    def read(self, limit: int) -> ElementBlock:
        stage, leases = self.stage, self.input.leases
        try:
            while self.skip_count and (block := self.input.read_small_block(self.skip_count)):
                self.skip_count -= len(block)
            missing_count = stage.span - sum(map(len, self.blocks))
            while missing_count and (block := self.input.read(missing_count)):
                self.blocks.append(block)
                missing_count -= len(block)
                if leases.arrived:
                    leases.hold()
        finally:
            leases.forward_arrived()
        if missing_count:
            return []
        if leases.registry.is_used:
            leases.forward_held()
        buffered = concatenate_blocks(self.blocks)
        self.blocks = [buffered[stage.shift :]] if stage.shift < stage.span else []
        self.skip_count = max(0, stage.shift - stage.span)
        window = select_elements(buffered, np.arange(0, stage.span, stage.stride))
        return [window.arrays if isinstance(window, ColumnarBlock) else self.collator(window)]
