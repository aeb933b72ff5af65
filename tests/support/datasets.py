"""Comparing the outcomes of dataset iterators, and checking that they resume exactly."""

import numpy as np

from support.comparison import to_comparable
from tfqueues.errors import OpError

PLAIN_TYPES = (type(None), bool, int, float, str, bytes, np.generic)


def iter_elements_and_errors(elements, error_type=OpError):
    """Yield the remaining elements, with each raised `error_type` at its position."""
    iterator = iter(elements)
    while True:
        try:
            yield next(iterator)
        except StopIteration:
            return
        except error_type as error:
            yield error


def collect_records_and_errors(elements):
    return list(iter_elements_and_errors(elements))


def collect_elements_and_errors(elements):
    """Return all elements, with the text of each `OpError` at its position."""
    return [
        f"{type(outcome).__name__}: {outcome}" if isinstance(outcome, OpError) else outcome
        for outcome in iter_elements_and_errors(elements)
    ]


def get_next_outcome(iterator):
    """Return the next element or error in comparable form, or the class `StopIteration`."""
    return next(map(to_comparable, iter_elements_and_errors(iterator, Exception)), StopIteration)


def collect_outcomes(iterator):
    """Return all remaining elements and errors of `iterator` in comparable form."""
    return list(map(to_comparable, iter_elements_and_errors(iterator, Exception)))


def assert_plain(state):
    """Assert that `state` contains only plain data."""
    if type(state) is dict:
        assert all(type(key) is str for key in state)
        state = list(state.values())
    if type(state) in (list, tuple):
        for item in state:
            assert_plain(item)
    elif type(state) is np.ndarray:
        assert not state.dtype.hasobject
    else:
        assert isinstance(state, PLAIN_TYPES), type(state)


def check_resumes(make_dataset, *resume_factories, ordered=True):
    """Take a state after every outcome of `make_dataset()`, and check that each one resumes.

    `resume_factories` build the pipeline with other worker counts. Returns the elements and errors
    of the complete iteration.
    """
    iterator = iter(make_dataset())
    states, outcomes = [iterator.state_dict()], []
    while not outcomes or outcomes[-1] is not StopIteration:
        outcomes.append(get_next_outcome(iterator))
        states.append(iterator.state_dict())
    outcomes.pop()
    factories = resume_factories or (make_dataset,)
    normalize = list if ordered else lambda items: sorted(map(repr, items))
    for position, state in enumerate(states):
        assert_plain(state)
        with iter(factories[position % len(factories)]()) as resumed:
            resumed.load_state_dict(state)
            if position % 2:  # A state taken directly after loading must also be valid.
                resumed.load_state_dict(resumed.state_dict())
            assert normalize(collect_outcomes(resumed)) == normalize(outcomes[position:]), (
                f"from {position}"
            )
    return outcomes
