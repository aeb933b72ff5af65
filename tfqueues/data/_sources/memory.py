"""Sources of generated numbers and of in-memory data, and the fusion of row lookups."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfqueues._specs.conversion import is_tensor
from tfqueues._specs.tree import copy_arrays, copy_leaf
from tfqueues.data._pipeline.blocks import (
    BLOCK_BYTES,
    BLOCK_LENGTH,
    ColumnarBlock,
    ElementBlock,
    copy_block,
    select_elements,
)
from tfqueues.data._pipeline.context import Context, SeedState
from tfqueues.data._pipeline.signature import sample_rows
from tfqueues.data._pipeline.stage import (
    INFINITE_CARDINALITY,
    Cursor,
    Stage,
    Transform,
    TransformCursor,
)

# Bounds the memory of a read with a very large `limit`.
_MAX_BLOCK_LENGTH = 1 << 20
_MAX_COPIED_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class Range(Stage):
    kind = "range"
    numbers: range
    dtype: np.dtype[Any] = np.dtype(np.int64)  # noqa: RUF009

    def open(self, context: Context) -> Cursor:
        return RangeCursor(self)

    def cardinality(self) -> int:
        numbers = self.numbers
        return (numbers[-1] - numbers.start) // numbers.step + 1 if numbers else 0

    def get_read_ahead_count(self) -> int:
        return BLOCK_LENGTH


class Counter(Range):
    kind = "counter"

    def cardinality(self) -> int:
        return INFINITE_CARDINALITY


class RangeCursor(Cursor):
    state_attributes = ("position",)

    def __init__(self, stage: Range) -> None:
        self.stage = stage
        self.position = 0

    def read(self, limit: int) -> ElementBlock:
        block_range = self.stage.numbers[
            self.position : self.position + min(limit, _MAX_BLOCK_LENGTH)
        ]
        self.position += len(block_range)
        # `arange(start, stop, step)` would compute in floats. Unsigned arithmetic wraps around to
        # the correct value.
        numbers = np.arange(len(block_range), dtype=np.uint64)
        numbers *= block_range.step % 2**64
        numbers += block_range.start % 2**64
        return ColumnarBlock(
            numbers.view(np.int64).astype(self.stage.dtype, copy=False), len(block_range)
        )


@dataclass(frozen=True, eq=False)
class Random(Stage):
    kind = "random"
    random: SeedState

    def open(self, context: Context) -> Cursor:
        return RandomCursor(context.make_rng(self.random))

    def cardinality(self) -> int:
        return INFINITE_CARDINALITY

    def get_read_ahead_count(self) -> int:
        return BLOCK_LENGTH


class RandomCursor(Cursor):
    state_attributes = ("rng",)

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng

    def read(self, limit: int) -> ElementBlock:
        numbers = self.rng.integers(2**32, size=min(limit, _MAX_BLOCK_LENGTH))
        return ColumnarBlock(numbers, len(numbers))


def copy_elements(elements: Iterable[Any]) -> list[Any]:
    """Copy `elements`, except memory-mapped arrays and arrays beyond `_MAX_COPIED_BYTES`.

    The size limit does not apply to an iterator, which may reuse one buffer for all its elements.
    """
    remaining_bytes = _MAX_COPIED_BYTES if isinstance(elements, Collection) else math.inf

    def copy_within_limit(leaf: Any) -> Any:
        nonlocal remaining_bytes
        byte_count = leaf.nbytes if is_tensor(leaf) and hasattr(leaf, "nbytes") else 0
        if isinstance(leaf, np.memmap) or byte_count > remaining_bytes:
            return leaf
        remaining_bytes -= byte_count
        return copy_leaf(leaf)

    return [copy_arrays(element, copy_within_limit) for element in elements]


@dataclass(frozen=True, eq=False)
class TensorSlices(Stage):
    """The stage of `from_tensor_slices` and `from_list`, which `fuse` turns into a `RowLookup`."""

    kind = "from_tensor_slices"
    rows: ElementBlock

    def cardinality(self) -> int:
        return len(self.rows)

    def get_settings(self) -> dict[str, Any]:
        rows = self.rows
        return {"length": len(rows), "rows": sample_rows(rows) if isinstance(rows, list) else rows}

    def fuse(self) -> Stage:
        return RowLookup(Range(range(len(self.rows))), self.rows, label=self.label)


@dataclass(frozen=True, eq=False)
class RowLookup(Transform):
    """Yields copies of the rows whose indices its input yields.

    `Reordering` stages are moved before this stage, so that each row is copied once, and so that
    their buffers and states contain indices.
    """

    kind = "from_tensor_slices"
    rows: ElementBlock

    def open(self, context: Context) -> Cursor:
        return RowLookupCursor(self, context)

    def cardinality(self) -> int:
        return self.input.cardinality()

    def get_read_ahead_count(self) -> int:
        if isinstance(self.rows, list):
            return 1
        return max(1, min(BLOCK_LENGTH, BLOCK_BYTES // max(1, self.rows.row_bytes)))


class RowLookupCursor(TransformCursor):
    def __init__(self, stage: RowLookup, context: Context) -> None:
        super().__init__(stage, context)
        self.rows = stage.rows

    def read(self, limit: int) -> ElementBlock:
        block = self.input.read(limit)
        indices = block.arrays if isinstance(block, ColumnarBlock) else np.array(block, np.intp)
        if isinstance(self.rows, list):
            return copy_block(select_elements(self.rows, indices.tolist()))
        return select_elements(self.rows, indices)


@dataclass(frozen=True, eq=False)
class Reordering(Transform):
    """Base class of stages that select and reorder elements without inspecting their values."""

    def get_read_ahead_count(self) -> int:
        return self.input.get_read_ahead_count()

    def fuse(self) -> Stage:
        lookup = self.input
        if isinstance(lookup, RowLookup):
            return lookup.with_inputs([self.with_inputs([lookup.input]).fuse()])
        return self
