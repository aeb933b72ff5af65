"""The `repeat` stage."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tfqueues.data._pipeline.blocks import ElementBlock
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import INFINITE_CARDINALITY, Cursor, StageReader
from tfqueues.data._sources.memory import Reordering


@dataclass(frozen=True, eq=False)
class Repeat(Reordering):
    kind = "repeat"
    shardable = True
    count: int | None
    """The number of epochs, or None to repeat until an epoch is empty."""

    def open(self, context: Context) -> Cursor:
        return RepeatCursor(self, context)

    def cardinality(self) -> int:
        epoch_length = self.input.cardinality()
        if 0 in (epoch_length, self.count):
            return 0
        if self.count is None:
            return INFINITE_CARDINALITY
        return epoch_length if epoch_length < 0 else epoch_length * self.count


class RepeatCursor(Cursor):
    state_attributes = ("epoch", "has_epoch_output", "input")
    state_keys: ClassVar[Mapping[str, str]] = {"has_epoch_output": "gave_any"}

    def __init__(self, stage: Repeat, context: Context) -> None:
        self.stage, self.context = stage, context
        self.epoch_count = 0 if stage.cardinality() == 0 else stage.count
        self._start_epoch(0)

    def _start_epoch(self, epoch: int) -> None:
        self.epoch, self.has_epoch_output = epoch, False
        self.input = StageReader(self.stage.input, self.context.make_child(epoch))

    def read(self, limit: int) -> ElementBlock:
        while self.epoch_count != 0:
            if block := self.input.read(limit):
                self.has_epoch_output = True
                return block
            # Repeating an empty epoch without a limit would loop forever.
            is_endlessly_empty = self.epoch_count is None and not self.has_epoch_output
            if self.epoch + 1 == self.epoch_count or is_endlessly_empty:
                break
            self._start_epoch(self.epoch + 1)
        return []

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start_epoch(state["epoch"])
        super().load_state_dict(state)
