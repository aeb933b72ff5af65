"""What can be known about a pipeline without running it: its length, and whether it reads data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

from tfqueues.data._pipeline.stage import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Stage
from tfqueues.data._sources.list_files import FileNames
from tfqueues.data._sources.memory import Random, Range, Reordering, RowLookup
from tfqueues.data._transforms.batch import Batch
from tfqueues.data._transforms.combine import SampleFromDatasets


@dataclass(frozen=True, eq=False)
class LengthPlaceholder(Stage):
    """Replaces an input when the length of a later stage is computed."""

    kind = "placeholder"
    length: int

    def cardinality(self) -> int:
        return self.length


def infer_length(stage: Stage) -> int:
    """Like `cardinality`, but also know the lengths of mixtures and of filtered infinite inputs."""
    length = stage.cardinality()
    if length != UNKNOWN_CARDINALITY or not stage.inputs:
        return length
    lengths = list(map(infer_length, stage.inputs))
    if isinstance(stage, SampleFromDatasets) and stage.weights is not None:
        sampled = [length for length, weight in zip(lengths, stage.weights, strict=False) if weight]
        if stage.stop_on_empty:
            is_infinite = set(sampled) == {INFINITE_CARDINALITY}
            return INFINITE_CARDINALITY if is_infinite else UNKNOWN_CARDINALITY
        if INFINITE_CARDINALITY in sampled:
            return INFINITE_CARDINALITY
        return UNKNOWN_CARDINALITY if UNKNOWN_CARDINALITY in sampled else sum(sampled)
    if stage.shardable and lengths == [INFINITE_CARDINALITY]:
        return INFINITE_CARDINALITY
    return stage.with_inputs(list(map(LengthPlaceholder, lengths))).cardinality()


def is_index_pipeline(stage: Stage) -> bool:
    """Return whether `stage` only selects and reorders numbers, file names or row indices.

    Every rank runs such a pipeline in full, which is inexpensive, and looks up only its own rows.
    """
    while isinstance(stage, Reordering):
        stage = stage.input
    return not stage.inputs and isinstance(stage.fuse(), Range | Random | FileNames | RowLookup)


def split_row_lookup(stage: Stage) -> tuple[Stage | None, Stage]:
    """Return the row lookup of an index pipeline and its indices, or else None and `stage`."""
    if is_index_pipeline(stage) and isinstance(plan := stage.build_plan(), RowLookup):
        return plan, plan.input
    return None, stage


def is_fixed_batch(stage: Stage) -> TypeGuard[Batch]:
    return isinstance(stage, Batch) and len(stage.sizes) == 1


def find_batch(stages: Sequence[Stage]) -> Batch | None:
    return next((stage for stage in stages if isinstance(stage, Batch)), None)


def split_suffix(stage: Stage) -> tuple[Stage, list[Stage]]:
    """Split off the last stages, which can run on selected elements, and list them in order.

    They are elementwise stages, and at most one `batch`.
    """
    suffix: list[Stage] = []
    while stage.is_elementwise or (is_fixed_batch(stage) and not find_batch(suffix)):
        suffix.insert(0, stage)
        stage = stage.inputs[0]
    return stage, suffix


def are_lengths_regular(lengths: list[int]) -> bool:
    """Return whether a round-robin over parts of these lengths never skips a part."""
    if UNKNOWN_CARDINALITY in lengths:
        return False
    return lengths == sorted(lengths, reverse=True) and lengths[0] - lengths[-1] <= 1
