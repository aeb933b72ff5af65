"""Stages with several inputs: `zip`, `concatenate`, and choosing or sampling from datasets."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

from tfqueues._utils.arguments import as_integer
from tfqueues.data._pipeline.blocks import BLOCK_LENGTH, ElementBlock, zip_blocks
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import (
    END,
    INFINITE_CARDINALITY,
    UNKNOWN_CARDINALITY,
    Cursor,
    ReadResult,
    Stage,
    StageReader,
)
from tfqueues.errors import InvalidArgumentError


@dataclass(frozen=True, eq=False)
class MultiInputStage(Stage):
    datasets: tuple[Stage, ...]

    def list_input_cardinalities(self) -> list[int]:
        return [stage.cardinality() for stage in self.datasets]


class MultiInputCursor(Cursor):
    state_attributes: ClassVar[tuple[str, ...]] = ()

    def __init__(self, stage: MultiInputStage, context: Context) -> None:
        self.readers = [StageReader(dataset, context) for dataset in stage.datasets]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "inlets": [reader.state_dict() for reader in self.readers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for reader, reader_state in zip(self.readers, state["inlets"], strict=True):
            reader.load_state_dict(reader_state)

    def close(self) -> None:
        for reader in self.readers:
            reader.close()
        super().close()


@dataclass(frozen=True, eq=False)
class Zip(MultiInputStage):
    kind = "zip"
    nesting: Any
    """The structure of an output element, with one leaf for each dataset."""

    def open(self, context: Context) -> Cursor:
        return ZipCursor(self, context)

    def cardinality(self) -> int:
        counts = set(self.list_input_cardinalities()) - {INFINITE_CARDINALITY}
        return min(counts, default=INFINITE_CARDINALITY)

    def get_read_ahead_count(self) -> int:
        return min(stage.get_read_ahead_count() for stage in self.datasets)


class ZipCursor(MultiInputCursor):
    """An error from one input replaces a complete element, so that the inputs stay aligned."""

    state_attributes = ("heads",)

    def __init__(self, stage: Zip, context: Context) -> None:
        context = context.with_lease_scope()
        super().__init__(stage, context)
        self._leases = context.leases
        self.template = stage.nesting
        # For each input, the block or error that was read and not yet returned.
        self.heads: list[ElementBlock | Exception] = [[] for _ in self.readers]

    def read(self, limit: int) -> ElementBlock:
        for index, reader in enumerate(self.readers):
            head = self.heads[index]
            if not isinstance(head, Exception) and not head:
                try:
                    head = reader.read(limit)
                    if not head:
                        self._leases.forward_arrived()
                        return []
                except Exception as error:
                    head = error
                self.heads[index] = head
                if self._leases.arrived:
                    self._leases.hold()
            limit = 1 if isinstance(head, Exception) else min(limit, len(head))
        if self._leases.registry.is_used:
            self._leases.forward_held()
        heads = self.heads
        self.heads = [
            [] if isinstance(head, Exception) or len(head) == limit else head[limit:]
            for head in heads
        ]
        blocks = []
        for head in heads:
            if isinstance(head, Exception):
                raise head
            blocks.append(head if len(head) == limit else head[:limit])
        return zip_blocks(blocks, self.template)

    def close(self) -> None:
        super().close()
        self._leases.close()


class Concatenate(MultiInputStage):
    kind = "concatenate"

    def open(self, context: Context) -> Cursor:
        return ConcatenateCursor(self, context)

    def cardinality(self) -> int:
        counts = self.list_input_cardinalities()
        if INFINITE_CARDINALITY in counts:
            return INFINITE_CARDINALITY
        return UNKNOWN_CARDINALITY if UNKNOWN_CARDINALITY in counts else sum(counts)

    def get_read_ahead_count(self) -> int:
        return min(stage.get_read_ahead_count() for stage in self.datasets)


class ConcatenateCursor(MultiInputCursor):
    def read(self, limit: int) -> ElementBlock:
        for reader in self.readers:
            if block := reader.read(limit):
                return block
        return []


@dataclass(frozen=True, eq=False)
class ChooseFromDatasets(MultiInputStage):
    kind = "choose_from_datasets"
    choices: Stage
    stop_on_empty: bool
    weights: tuple[float, ...] | None = None
    """If set, each choice is a random 32-bit number that selects a remaining dataset by weight."""

    def open(self, context: Context) -> Cursor:
        return ChooseFromDatasetsCursor(self, context)

    def cardinality(self) -> int:
        are_inputs_infinite = set(self.list_input_cardinalities()) == {INFINITE_CARDINALITY}
        return self.choices.cardinality() if are_inputs_infinite else UNKNOWN_CARDINALITY


class SampleFromDatasets(ChooseFromDatasets):
    kind = "sample_from_datasets"


class ChooseFromDatasetsCursor(MultiInputCursor):
    state_attributes = ("choices", "active_indices")
    state_keys: ClassVar[Mapping[str, str]] = {"active_indices": "left"}

    def __init__(self, stage: ChooseFromDatasets, context: Context) -> None:
        super().__init__(stage, context)
        self.stage = stage
        self.choices = StageReader(stage.choices, context)
        weights = stage.weights or [1.0] * len(self.readers)
        # The datasets that have a nonzero weight and have not ended.
        self.active_indices = [index for index, weight in enumerate(weights) if weight]
        self._cumulative_weights: list[float] = []
        self._max_block_length = 1 if stage.may_block() else BLOCK_LENGTH

    def read(self, limit: int) -> ReadResult:
        results: list[Any] = []
        try:
            while self.active_indices and len(results) < min(limit, self._max_block_length):
                choice = self.choices.read_element()
                if choice is END:
                    break
                index = self._select_dataset_index(choice)
                element = self.readers[index].read_element()
                if element is not END:
                    results.append(element)
                elif self.stage.stop_on_empty:
                    self.active_indices = []
                else:
                    self.active_indices = [other for other in self.active_indices if other != index]
        except Exception as error:
            return results, error
        return results

    def _select_dataset_index(self, choice: Any) -> int:
        weights, active_indices = self.stage.weights, self.active_indices
        if weights is not None:
            if len(self._cumulative_weights) != len(active_indices):
                self._cumulative_weights = [*accumulate(weights[index] for index in active_indices)]
            threshold = int(choice) / 2**32 * self._cumulative_weights[-1]
            return active_indices[bisect_right(self._cumulative_weights, threshold)]
        index = as_integer(choice, "An element of choice_dataset")
        if not 0 <= index < len(self.readers):
            raise InvalidArgumentError(
                f"An element of choice_dataset must be in [0, {len(self.readers)}), got {index}."
            )
        return index
