"""`IndexedReader`: access by index to a sliding window of a stage's output."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.tree import get_leaves
from tfqueues.array_ops._kernels.runtime import allocate_empty
from tfqueues.data._pipeline.blocks import ColumnarBlock, ElementBlock, select_elements
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import ReadResult, Stage, StageReader
from tfqueues.runners._kernels.element_size import estimate_bytes

# Limits one read, so that skipping a long prefix takes little memory.
_MAX_READ_BYTES = 1 << 20
_MIN_ELEMENT_BYTES = 8
_FIRST_READ_LENGTH = 32
_SIZE_SAMPLE_LENGTH = 8


@dataclass
class FailedElement:
    """An error, which occupies an index as an element does."""

    error: Exception


class IndexedReader:
    """Reads a stage, and retains its elements from `start` to `stop`.

    Attributes:
        has_errors: Whether a list block may contain a `FailedElement`.
        element_bytes: A moving average of the size of an element, or 0 before the first read.
    """

    def __init__(self, stage: Stage, context: Context) -> None:
        self._reader = StageReader(stage, context)
        self._blocks: list[ElementBlock] = []
        self._block_starts: list[int] = []
        self.start = self.stop = 0
        self.has_errors = False
        self.element_bytes = 0.0

    @property
    def has_ended(self) -> bool:
        return self._reader.has_ended

    @property
    def max_read_length(self) -> int:
        if not self.element_bytes:
            return _FIRST_READ_LENGTH
        return int(_MAX_READ_BYTES / self.element_bytes) + 1

    def read_toward(self, stop: int) -> bool:
        """Read a bounded number of the elements before `stop`. Return whether any are left."""
        slice_stop, reader = min(stop, self.stop + self.max_read_length), self._reader
        block: ElementBlock = []
        while self.stop < slice_stop and not reader.has_ended:
            try:
                block = reader.read(slice_stop - self.stop)
            except Exception as error:
                block, self.has_errors = [FailedElement(error)], True
            self._append_block(block)
        if block or (self._blocks and not self.element_bytes):
            self._update_element_bytes(self._blocks[-1])
        return self.stop < stop and not reader.has_ended

    def _append_block(self, block: ElementBlock) -> None:
        blocks = self._blocks
        if isinstance(block, list) and blocks and isinstance(last := blocks[-1], list):
            last += block
        elif block:
            blocks.append(block)
            self._block_starts.append(self.stop)
        self.stop += len(block)

    def _update_element_bytes(self, block: ElementBlock) -> None:
        sample = block[-_SIZE_SAMPLE_LENGTH:] if isinstance(block, list) else block
        byte_count = estimate_bytes(sample if isinstance(sample, list) else [sample.arrays])
        size = max(_MIN_ELEMENT_BYTES, byte_count / len(sample))
        self.element_bytes = (self.element_bytes + size) / 2 if self.element_bytes else size

    def discard_before(self, index: int) -> None:
        """Release the retained elements whose indices are below `index`."""
        blocks, starts = self._blocks, self._block_starts
        if index >= self.stop:
            self._blocks, self._block_starts, self.start = [], [], self.stop
        elif index > self.start:
            passed_count = bisect_right(starts, index) - 1
            del blocks[:passed_count], starts[:passed_count]
            if isinstance(first := blocks[0], list):
                del first[: index - starts[0]]
                starts[0] = index
            self.start = index

    def iter_selected_blocks(self, indices: Array) -> Iterator[ElementBlock]:
        """Yield the retained elements at the increasing `indices`. Columns may be views."""
        starts = self._block_starts
        while len(indices):
            first_index = int(indices[0])
            block_index = bisect_right(starts, first_index) - 1
            block, start = self._blocks[block_index], starts[block_index]
            stop = start + len(block)
            count = len(indices) if indices[-1] < stop else int(indices.searchsorted(stop))
            selected, indices = indices[:count], indices[count:]
            if count == len(block) and isinstance(block, ColumnarBlock):
                yield block
            elif selected[-1] - first_index == count - 1:
                yield block[first_index - start : first_index - start + count]
            elif isinstance(block, list):
                yield select_elements(block, (selected - start).tolist())
            else:
                yield select_elements(block, selected - start)

    def state_dict(self) -> dict[str, Any]:
        blocks = self._blocks
        if blocks:
            blocks = [blocks[0][self.start - self._block_starts[0] :], *blocks[1:]]
        return {
            "start": self.start,
            "blocks": blocks,
            "has_errors": self.has_errors,
            "reader": self._reader.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start = self.stop = state["start"]
        self.has_errors = state["has_errors"]
        for block in state["blocks"]:
            self._append_block(block)
        if self._blocks:
            self._update_element_bytes(self._blocks[-1])
        self._reader.load_state_dict(state["reader"])

    def close(self) -> None:
        self._reader.close()


def merge_blocks(blocks: list[ElementBlock], destinations: Array) -> ElementBlock:
    """Return a new block that has the `i`-th element of `blocks` at `destinations[i]`."""
    first, count = blocks[0], len(destinations)
    if isinstance(first, ColumnarBlock) and (leaf_lists := _list_equal_columns(blocks)):
        outputs = [allocate_empty((count, *leaf.shape[1:]), leaf.dtype) for leaf in leaf_lists[0]]
        start = 0
        for block, leaves in zip(blocks, leaf_lists, strict=True):
            rows = destinations[start : start + len(block)]
            for output, leaf in zip(outputs, leaves, strict=True):
                output[rows] = leaf
            start += len(block)
        return first.with_leaves(outputs, count)
    sources = np.empty_like(destinations)
    sources[destinations] = np.arange(count)
    return select_elements(list(chain.from_iterable(blocks)), sources.tolist())


def _list_equal_columns(blocks: list[ElementBlock]) -> list[list[Array]] | None:
    """Return the columns of each block, or None unless all are columnar with the same layout."""
    columnar_blocks = [block for block in blocks if isinstance(block, ColumnarBlock)]
    if len(columnar_blocks) < len(blocks):
        return None
    layout = columnar_blocks[0].get_layout()
    if any(block.get_layout() != layout for block in columnar_blocks[1:]):
        return None
    return [list(get_leaves(block.arrays)) for block in columnar_blocks]


def unwrap_errors(block: ElementBlock) -> ReadResult:
    """Return `block` with the error of each `FailedElement` as a separate part."""
    if isinstance(block, ColumnarBlock):
        return block
    parts: list[ElementBlock | Exception] = []
    start = 0
    for index, element in enumerate(block):
        if type(element) is FailedElement:
            parts += block[start:index], element.error
            start = index + 1
    return (*parts, block[start:]) if parts else block
