"""The `shuffle` stage."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from tfqueues._specs.tree import get_leaves
from tfqueues.data._kernels.blocks import swap_items, swap_rows
from tfqueues.data._pipeline.blocks import (
    ColumnarBlock,
    ElementBlock,
    concatenate_blocks,
    select_elements,
)
from tfqueues.data._pipeline.context import Context, SeedState
from tfqueues.data._pipeline.leases import LeaseReorderingCursor
from tfqueues.data._pipeline.stage import Cursor, Stage, TransformCursor
from tfqueues.data._sources.memory import Reordering

_MIN_PARTITION_BUFFER_SIZE = 32


@dataclass(frozen=True, eq=False)
class Shuffle(Reordering):
    kind = "shuffle"
    shardable = True
    buffer_size: int
    random: SeedState

    def open(self, context: Context) -> Cursor:
        return (LeasingShuffleCursor if self.may_lease() else ShuffleCursor)(self, context)

    def cardinality(self) -> int:
        return self.input.cardinality()

    def scale_to_partition(self, count: int) -> Stage:
        min_size = min(self.buffer_size, _MIN_PARTITION_BUFFER_SIZE)
        return replace(self, buffer_size=max(min_size, -(-self.buffer_size // count)))


class ShuffleCursor(TransformCursor):
    """Buffers `buffer_size - 1` elements. The incoming element is the last candidate for output.

    Each incoming element uses one random number, so the order is independent of block lengths.
    """

    state_attributes = ("input", "rng", "blocks", "missing_count")
    state_keys: ClassVar[Mapping[str, str]] = {"blocks": "parts", "missing_count": "missing"}

    def __init__(self, stage: Shuffle, context: Context) -> None:
        super().__init__(stage, context)
        self.buffer_size = stage.buffer_size
        self.rng = context.make_rng(stage.random)
        self.blocks: list[ElementBlock] = []
        self.missing_count = stage.buffer_size - 1
        # Once the buffer is full, `blocks` is `[_buffer]`.
        self._buffer: ElementBlock | None = None
        self._buffer_layout: Any = None

    def read(self, limit: int) -> ElementBlock:
        while self.missing_count and (block := self.input.read(self.missing_count)):
            self.blocks.append(block)
            self.missing_count -= len(block)
        block = self.input.read(limit)
        if block:
            return self._swap_with_buffer(block) if self.blocks else block
        blocks, self.blocks, self._buffer = self.blocks, [], None
        if not blocks:
            return []
        remaining = concatenate_blocks(blocks)
        return select_elements(remaining, self.rng.permutation(len(remaining)))

    def _swap_with_buffer(self, block: ElementBlock) -> ElementBlock:
        """Swap each element of `block` with a random candidate, and return those swapped out."""
        buffer = self._buffer
        if buffer is None:
            buffer = concatenate_blocks(self.blocks)
            if isinstance(buffer, ColumnarBlock):
                buffer = _copy_contiguous(buffer)
                self._buffer_layout = buffer.get_layout()
            self._buffer, self.blocks = buffer, [buffer]
        slots = (self.rng.random(len(block)) * self.buffer_size).astype(np.int64)
        if isinstance(buffer, ColumnarBlock):
            if isinstance(block, ColumnarBlock) and block.get_layout() == self._buffer_layout:
                block = _copy_contiguous(block)
                columns = zip(get_leaves(buffer.arrays), get_leaves(block.arrays), strict=True)
                for buffer_column, block_column in columns:
                    swap_rows(buffer_column, slots, block_column)
                return block
            buffer = self._buffer = self.blocks[0] = list(buffer)
        items = list(block)
        swap_items(buffer, slots, items)
        return items


class LeasingShuffleCursor(LeaseReorderingCursor, ShuffleCursor):
    """Shuffles elements that may come from a queue."""


def _copy_contiguous(block: ColumnarBlock) -> ColumnarBlock:
    return block.with_leaves([array.copy() for array in get_leaves(block.arrays)], len(block))
