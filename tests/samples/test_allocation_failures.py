"""Each call on a `SampleStore` is atomic, whichever allocation fails."""

import numpy as np
import pytest
from support.allocation_faults import check_allocation_failures

from samples.stores import make_responses, make_store

KEYS = (1 << 59) + np.arange(5)
NEW_ROWS = {"response": [np.arange(3), np.arange(9000), np.arange(0)] * 2, "reward": np.ones(6)}
NEW_GROUPS = ["c", "d", "e", "e", "f", "g"]
REWARDS = {"reward": np.ones(5, "f4")}


def make_state():
    """Return a state whose keys are above those of a new store, so that later keys are fixed."""
    store = make_store()
    keys = store.put_samples(make_responses(*range(5)), ["a", "a", "b", "b", "c"], [0, 0, 1, 1, 1])
    store.update_samples(keys[:2], {"reward": [1, 2]})
    state = store.state_dict()
    state["contents"]["rows"][:, 0] = KEYS
    return state


STATE = make_state()


def create_store():
    store = make_store(max_staleness=0)
    store.load_state_dict(STATE)
    store.batch = None  # Assigning it again allocates nothing.
    return store


def get_state(store):
    statistics = store.statistics()
    counts = statistics.size, statistics.nbytes, statistics.incomplete, statistics.admitted
    return store.state_dict(), counts, store.ready_size("score"), store.ready_size("train")


def finish_batch(store):
    store.batch.finish()


def create_store_with_batch():
    store = create_store()
    store.take_samples("score").finish()
    store.batch = store.take_samples("train")
    return store


def take_batch(store):
    store.batch = store.take_samples("score")
    return store.batch._numbers  # The public attributes allocate.


def admit_rows(store):
    store.batch = store.admit_samples(2)


CALLS = {
    "put": lambda store: store.put_samples(NEW_ROWS, NEW_GROUPS),
    "update": lambda store: store.update_samples(KEYS, REWARDS),
    "take": take_batch,
    "admit": admit_rows,
    "set_version": lambda store: store.set_version(1),
    "discard": lambda store: store.discard_group("b"),
    "close": lambda store: store.close(),
}


@pytest.mark.parametrize("name", CALLS)
def test_call_is_atomic(name):
    check_allocation_failures(create_store, CALLS[name], get_state)


def test_finish_is_atomic():
    check_allocation_failures(create_store_with_batch, finish_batch, get_state)


def test_load_is_atomic():
    def load_state(store):
        store.load_state_dict(STATE)

    assert check_allocation_failures(make_store, load_state, get_state, (1,))
