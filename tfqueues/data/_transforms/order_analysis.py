"""Finding the stages that can change which element is at which position of a pipeline's output."""

from collections.abc import Iterator

from tfqueues.data._pipeline.context import SeedState
from tfqueues.data._pipeline.stage import Stage
from tfqueues.data._sources.memory import Random
from tfqueues.data._transforms.combine import ChooseFromDatasets
from tfqueues.data._transforms.interleave import Interleave
from tfqueues.data._transforms.map import Map


def get_seed_state(stage: Stage) -> SeedState | None:
    return getattr(stage, "random", None)


def is_unseeded(stage: Stage) -> bool:
    seed_state = get_seed_state(stage)
    return seed_state is not None and seed_state.seed is None


def is_unordered(stage: Stage) -> bool:
    return isinstance(stage, Map | Interleave) and bool(stage.workers) and not stage.deterministic


def iter_random_order_stages(stage: Stage, do_values_matter: bool = False) -> Iterator[Stage]:
    """Yield the stages of the pipeline whose random numbers determine the order of its output.

    `map` and `random` produce only random values, which matter if a later stage selects by value.
    """
    has_only_random_values = stage.has_random_values or isinstance(stage, Random)
    if get_seed_state(stage) and (do_values_matter or not has_only_random_values):
        yield stage
    do_values_matter |= stage.selects_by_value
    for upstream in stage.inputs:
        is_selector = isinstance(stage, ChooseFromDatasets) and upstream is stage.choices
        yield from iter_random_order_stages(upstream, do_values_matter or is_selector)
