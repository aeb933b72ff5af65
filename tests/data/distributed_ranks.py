"""Running the ranks of a distributed dataset in one process."""

import threading
from concurrent.futures import ThreadPoolExecutor

from support.datasets import get_next_outcome
from support.waiting import TIMEOUT_SECONDS


def open_ranks(make_dataset, world_size, state=None):
    """Return an iterator over `make_dataset(world_size, rank)` for each rank."""
    iterators = [iter(make_dataset(world_size, rank)) for rank in range(world_size)]
    for iterator in iterators if state is not None else ():
        iterator.load_state_dict(state)
    return iterators


def sort_steps(outcomes, world_size):
    """Return each step's outcomes in an order that does not depend on their ranks."""
    starts = range(0, len(outcomes), world_size)
    return [sorted(map(repr, outcomes[start : start + world_size])) for start in starts]


def read_steps(iterators, step_count=None, uses_threads=False):
    """Return the outcomes of the next steps, in rank order. All ranks must end at the same step.

    With `uses_threads`, each rank has a thread, and waits for the others after each step.
    """
    outcomes = []
    barrier = threading.Barrier(len(iterators) if uses_threads else 1, timeout=TIMEOUT_SECONDS)

    def read_rank(iterator):
        rank_outcomes = []
        while len(rank_outcomes) != step_count:
            outcome = get_next_outcome(iterator)
            barrier.wait()
            if outcome is StopIteration:
                break
            rank_outcomes.append(outcome)
        return rank_outcomes

    with ThreadPoolExecutor(barrier.parties) as pool:
        for step in zip(*pool.map(read_rank, iterators), strict=True):
            outcomes += step
    return outcomes
