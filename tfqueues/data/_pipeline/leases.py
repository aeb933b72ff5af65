"""Tracking queue leases through a stage that reorders elements. See `runners._leases`."""

from collections import deque
from dataclasses import dataclass
from itertools import repeat, starmap
from typing import Any

from tfqueues.data._pipeline.blocks import ElementBlock
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import (
    LeaseScopedReader,
    Stage,
    StageReader,
    Transform,
    TransformCursor,
)
from tfqueues.runners._leases import TrackedLease


@dataclass(slots=True)
class _LeasedElement:
    element: Any
    leases: list[TrackedLease]


class _LeaseTaggingReader(LeaseScopedReader):
    """Wraps an element that arrives with leases in a `_LeasedElement`."""

    def read(self, limit: int) -> ElementBlock:
        try:
            block = StageReader.read(self, limit)
            if not (block and self.leases.arrived):
                return block
            elements = list(block)
            elements[0] = _LeasedElement(elements[0], self.leases.pop_arrived())
            return elements
        finally:
            if self.leases.arrived:
                self.leases.forward_arrived()


class _QueuePairingReader(LeaseScopedReader):
    """Reads a queue directly, and returns a pair of each element and its lease."""

    allows_blocks = True

    def __init__(self, stage: Stage, context: Context) -> None:
        super().__init__(stage, context.with_options(needs_element_leases=True))

    def read(self, limit: int) -> ElementBlock:
        return list(zip(StageReader.read(self, limit), self.leases.pop_arrived(), strict=False))


class LeaseReorderingCursor(TransformCursor):
    """A mixin for a cursor that buffers and reorders elements without inspecting them."""

    def __init__(self, stage: Transform, context: Context) -> None:
        self._has_pairs = stage.input.kind == "from_queue"
        self.reader_type = _QueuePairingReader if self._has_pairs else _LeaseTaggingReader
        super().__init__(stage, context)
        self._returns_blocks = context.leases.allows_blocks
        self._reordered: deque[Any] = deque()

    def read(self, limit: int) -> ElementBlock:
        leases, reordered = self.input.leases, self._reordered
        if not reordered:
            block: ElementBlock = super().read(limit)  # type: ignore[assignment]
            if not (block and leases.registry.is_used):
                return block
            reordered.extend(block)
        count = min(limit, len(reordered)) if self._returns_blocks else 1
        elements = list(starmap(reordered.popleft, repeat((), count)))
        if self._has_pairs:
            values, forwarded = zip(*elements, strict=True)
            leases.forward(forwarded)
            return list(values)
        tagged = [element for element in elements if type(element) is _LeasedElement]
        leases.forward([lease for element in tagged for lease in element.leases])
        return [item.element if type(item) is _LeasedElement else item for item in elements]
