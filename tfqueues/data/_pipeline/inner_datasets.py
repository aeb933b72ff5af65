"""Inner datasets: those that a user's function creates during an iteration, as in `interleave`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tfqueues.data._pipeline.context import Context, SeedState
from tfqueues.data._pipeline.signature import check_pipeline_signature, get_pipeline_signature
from tfqueues.data._pipeline.stage import Stage, StageReader, get_dataset_stage
from tfqueues.runners._leases import TrackedLease


@dataclass
class InnerDataset:
    """An open inner dataset."""

    argument: Any
    """The argument of the function, which is called with it again when a state is loaded."""
    index: int
    """The index of the dataset within the iteration, on which its seeds depend."""
    pipeline: Stage
    reader: StageReader
    argument_leases: list[TrackedLease] = field(default_factory=list)
    """The leases of `argument`, until the dataset is first read."""

    def state_dict(self) -> dict[str, Any]:
        self.pipeline.check_resumable()
        return {
            "origin": self.argument,
            "number": self.index,
            "pipeline": get_pipeline_signature(self.pipeline),
            "inlet": self.reader.state_dict(),
        }


def _list_random_value_states(pipeline: Stage) -> list[SeedState]:
    seed_states = [vars(stage)["random"] for stage in pipeline.walk() if stage.has_random_values]
    return list(filter(None, seed_states))


@dataclass(frozen=True)
class InnerDatasetFactory:
    """Opens and restores the inner datasets of one cursor."""

    make_dataset: Callable[[Any], Any]
    """Returns the dataset for an argument, and does not modify the argument."""
    context: Context
    wrap_plan: Callable[[Stage], Stage] | None = None
    """Appends a stage that is not part of the inner dataset's signature."""

    def open_dataset(self, argument: Any, index: int) -> InnerDataset:
        pipeline = get_dataset_stage(self.make_dataset(argument), "The function's result")
        for rewrite_pipeline in self.context.options.get("inner_rewriters", ()):
            pipeline = rewrite_pipeline(pipeline)
        plan = pipeline.build_plan()
        seed_states = pipeline.list_seed_states()
        salted_states = _list_random_value_states(pipeline) if seed_states else ()
        context = self.context.make_child(index, seed_states, salted_states)
        reader = StageReader(plan if self.wrap_plan is None else self.wrap_plan(plan), context)
        return InnerDataset(argument, index, pipeline, reader)

    def restore_dataset(self, state: dict[str, Any]) -> InnerDataset:
        inner = self.open_dataset(state["origin"], state["number"])
        check_pipeline_signature(state["pipeline"], get_pipeline_signature(inner.pipeline))
        inner.reader.load_state_dict(state["inlet"])
        return inner
