"""Stages that time several pipelines with the same output, and keep the fastest."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tfqueues.data._pipeline.blocks import ElementBlock, copy_element
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.inner_datasets import InnerDataset, InnerDatasetFactory
from tfqueues.data._pipeline.stage import (
    UNKNOWN_CARDINALITY,
    Cursor,
    LeaseScopedReader,
    ReadResult,
    Stage,
    StageReader,
    Transform,
    TransformCursor,
)
from tfqueues.data._sources.memory import TensorSlices
from tfqueues.data._transforms.combine import MultiInputCursor, MultiInputStage
from tfqueues.runners._leases import LeaseScope, TrackedLease

# A branch's index, and the elements of its trial, or None if it reads the rest of the input.
_BranchArgument = tuple[int, list[Any] | None]


def _find_fastest_index(timings: list[list[float]]) -> int:
    """Return the index of the list with the lowest 90th percentile, which ignores startup costs."""
    percentiles = [np.percentile(seconds or [np.inf], 90, method="lower") for seconds in timings]
    return int(np.argmin(percentiles))


@dataclass(frozen=True, eq=False)
class ChooseFastest(MultiInputStage):
    kind = "choose_fastest"
    experiments: int
    """The number of elements over which the inputs are timed."""

    def open(self, context: Context) -> Cursor:
        return ChooseFastestCursor(self, context)

    def cardinality(self) -> int:
        counts = self.list_input_cardinalities()
        known_counts = (count for count in counts if count != UNKNOWN_CARDINALITY)
        return next(known_counts, UNKNOWN_CARDINALITY)


class ChooseFastestCursor(MultiInputCursor):
    state_attributes = ("timings", "fastest_index")
    state_keys: ClassVar[Mapping[str, str]] = {"fastest_index": "winner"}

    def __init__(self, stage: ChooseFastest, context: Context) -> None:
        super().__init__(stage, context)
        self.experiment_count = stage.experiments
        self.timings: list[list[float]] = [[] for _ in self.readers]
        self.fastest_index: int | None = None

    def read(self, limit: int) -> ReadResult:
        if self.fastest_index is None and len(self.timings[0]) == self.experiment_count:
            self._select_input(_find_fastest_index(self.timings))
        if self.fastest_index is not None:
            return self.readers[0].read(limit)
        results: list[ReadResult] = []
        for reader, timings in zip(self.readers, self.timings, strict=True):
            started_at = time.perf_counter()
            try:
                results.append(reader.read(1))
            except Exception as error:
                results.append((error,))
            timings.append(time.perf_counter() - started_at)
        return results[0]

    def _select_input(self, index: int) -> None:
        """Keep only the reader at `index`, and close the others."""
        readers, self.readers, self.fastest_index = self.readers, [self.readers[index]], index
        for reader in readers[:index] + readers[index + 1 :]:
            reader.close()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["winner"] is not None:
            self._select_input(state["winner"])
        super().load_state_dict(state)


@dataclass(frozen=True, eq=False)
class RemainingInput(Stage):
    """A source that yields the remaining elements of an open reader."""

    kind = "rest"
    tuning_fields = ("reader",)
    reader: StageReader

    def open(self, context: Context) -> Cursor:
        self.reader.leases.parent = context.leases
        return RemainingInputCursor(self.reader)

    def may_block(self) -> bool:
        return self.reader.stage.may_block()

    def may_lease(self) -> bool:
        return self.reader.stage.may_lease()


class RemainingInputCursor(Cursor):
    state_attributes = ("input",)

    def __init__(self, reader: StageReader) -> None:
        self.input = reader

    def read(self, limit: int) -> ElementBlock:
        try:
            return self.input.read(limit)
        finally:
            self.input.leases.forward_arrived()


@dataclass(frozen=True, eq=False)
class LeasedTrial(Stage):
    """A source of the elements of a trial that come from a queue, with their leases by index."""

    kind = "trial"
    tuning_fields = ("elements", "leases")
    elements: list[Any]
    leases: dict[int, list[TrackedLease]]

    def open(self, context: Context) -> Cursor:
        return LeasedTrialCursor(self, LeaseScope(context.leases))

    def cardinality(self) -> int:
        return len(self.elements)

    def may_lease(self) -> bool:
        return True


class LeasedTrialCursor(Cursor):
    def __init__(self, stage: LeasedTrial, scope: LeaseScope) -> None:
        self._stage, self._scope = stage, scope
        self._index = 0

    def read(self, limit: int) -> ElementBlock:
        index, self._index = self._index, self._index + 1
        self._scope.forward(self._stage.leases.pop(index, ()))
        return [copy_element(element) for element in self._stage.elements[index : index + 1]]


@dataclass(frozen=True, eq=False)
class ChooseFastestBranch(Transform):
    kind = "choose_fastest_branch"
    tuning_fields = ("as_dataset",)
    functions: tuple[Callable[[Any], Any], ...]
    trial_size: int
    """The number of input elements on which each branch is timed."""
    as_dataset: Callable[[Stage], Any]
    """The `Dataset` class, whose module imports this one."""

    def open(self, context: Context) -> Cursor:
        return ChooseFastestBranchCursor(self, context)

    @property
    def runs_user_code(self) -> bool:
        return True


class ChooseFastestBranchCursor(TransformCursor):
    """Runs one trial per branch. The fastest branch then owns the input, and saves its state."""

    state_attributes = ("timings", "trial_elements")
    state_keys: ClassVar[Mapping[str, str]] = {"trial_elements": "trial"}
    reader_type = LeaseScopedReader

    def __init__(self, stage: ChooseFastestBranch, context: Context) -> None:
        super().__init__(stage, context)
        self.stage = stage
        # The seconds of each read, for every branch that was opened.
        self.timings: list[list[float]] = []
        self.trial_elements: list[Any] = []
        self._trial_leases: dict[int, list[TrackedLease]] = {}
        self._factory = InnerDatasetFactory(self._make_branch_dataset, context)
        self._branch: InnerDataset | None = None

    def _make_branch_dataset(self, argument: _BranchArgument) -> Any:
        index, elements = argument
        leases, self._trial_leases = self._trial_leases, {}
        source: Stage
        if elements is None:
            source = RemainingInput(self.input)
        else:
            source = LeasedTrial(elements, leases) if leases else TensorSlices(elements)
        return self.stage.functions[index](self.stage.as_dataset(source))

    @property
    def _is_branch_selected(self) -> bool:
        return self._branch is not None and self._branch.argument[1] is None

    def read(self, limit: int) -> ElementBlock:
        while True:
            branch = self._branch or self._open_next_branch()
            if branch is None:
                return []
            if self._is_branch_selected:
                return branch.reader.read(limit)
            started_at = time.perf_counter()
            if block := branch.reader.read(1):
                self.timings[-1].append(time.perf_counter() - started_at)
                return block
            self._branch = None

    def _open_next_branch(self) -> InnerDataset | None:
        """Open the next trial, or the fastest branch after the trials. Return None at the end."""
        index = len(self.timings)
        argument: _BranchArgument
        if index > len(self.stage.functions):
            return None  # The fastest branch failed to open, and its error was the last output.
        if index == len(self.stage.functions):
            argument = _find_fastest_index(self.timings), None
        else:
            self._read_trial_elements()
            if not self.trial_elements:
                return None
            argument, self.trial_elements = (index, self.trial_elements), []
        self.timings.append([])
        self._branch = self._factory.open_dataset(argument, index)
        return self._branch

    def _read_trial_elements(self) -> None:
        while (missing_count := self.stage.trial_size - len(self.trial_elements)) and (
            block := self.input.read(missing_count)
        ):
            if self.input.leases.arrived:
                self._trial_leases[len(self.trial_elements)] = self.input.leases.pop_arrived()
            self.trial_elements += block
        self.input.leases.forward_arrived()

    def state_dict(self) -> dict[str, Any]:
        return {
            **super().state_dict(),
            "inner": self._branch and self._branch.state_dict(),
            "input": None if self._is_branch_selected else self.input.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state["input"] is not None:
            self.input.load_state_dict(state["input"])
        self._branch = state["inner"] and self._factory.restore_dataset(state["inner"])

    def close(self) -> None:
        if self._branch is not None:
            self._branch.reader.close()
        super().close()
