"""What a job of several ranks needs to know about a pipeline: its shard and its epoch."""

import copy
from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakMethod

from tfqueues.data._pipeline.context import SeedState
from tfqueues.data._pipeline.stage import Stage

# The copy of a seed state for each count and index of a shard.
_shard_seed_states: WeakKeyDictionary[SeedState, dict[tuple[int, int], SeedState]] = (
    WeakKeyDictionary()
)
_explicit_epochs: WeakKeyDictionary[SeedState, int] = WeakKeyDictionary()
# For each seed state of a sharded pipeline, the `is_peek` method of its latest iteration.
_peek_checks: WeakKeyDictionary[SeedState, WeakMethod[Callable[[], bool]]] = WeakKeyDictionary()


def get_shard_key(pipeline: Stage) -> tuple[int, ...]:
    """Return the count and the index of each shard selection, or `()` if there is none."""
    return tuple(number for stage in pipeline.walk() for number in stage.shard_key)


def is_distributed(pipeline: Stage) -> bool:
    """Return whether `pipeline` has a `distribute` stage, whose states are valid on any rank."""
    return any(stage.kind == "distribute" for stage in pipeline.walk())


def set_pipeline_epoch(pipeline: Stage, epoch: int) -> None:
    """Make the next iteration over `pipeline`, or a shard of it, use the numbers of `epoch`."""
    seed_states = pipeline.list_seed_states()
    while seed_states:
        seed_state = seed_states.pop()
        seed_state.iteration_count = _explicit_epochs[seed_state] = epoch
        _peek_checks.pop(seed_state, None)
        seed_states += _shard_seed_states.get(seed_state, {}).values()


def get_shard_seed_state(seed_state: SeedState, count: int, index: int) -> SeedState:
    """Return the copy of `seed_state` that counts only the iterations of one shard."""
    initial = copy.copy(seed_state)
    initial.iteration_count = _explicit_epochs.get(seed_state, 0)
    return _shard_seed_states.setdefault(seed_state, {}).setdefault((count, index), initial)


def register_peek_check(seed_states: list[SeedState], is_peek: Callable[[], bool]) -> None:
    """Record the bound method that tells whether the iteration that just started is a peek."""
    for seed_state in seed_states:
        _peek_checks[seed_state] = WeakMethod(is_peek)


def discount_peek(seed_states: list[SeedState], is_peek: Callable[[], bool] | None = None) -> None:
    """Remove the latest iteration from the iteration counts if it is a peek.

    The shards of a reshuffled pipeline are disjoint only if their counts are equal, and often only
    one rank peeks. With `is_peek`, only the iteration that registered that method is considered.
    """
    for seed_state in seed_states:
        check = _peek_checks.get(seed_state)
        latest = check() if check else None
        if is_peek is None or latest in (is_peek, None):
            _peek_checks.pop(seed_state, None)
            if check and (latest := latest or is_peek) and latest():
                seed_state.iteration_count -= 1
