"""`Batcher.stream` gives each request the same items, however `fn` keeps and updates its states."""

import itertools
import random
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from support.waiting import wait_until

from tfqueues.async_ import END_OF_STREAM, Batcher
from tfqueues.async_._batcher import stream_dispatcher
from tfqueues.errors import AbortedError, InvalidArgumentError

from .batcher_calls import UNLIMITED_WAIT

NEVER = -1
FAILING_STEP = 3


@dataclass
class DataclassCounter:
    value: int = 0

    def add(self, amount):
        self.value += amount


class ObjectCounter:
    value = 0
    add = DataclassCounter.add


def add_in_place(array, amount):
    array[0] += amount


# For each way to store a counter: its constructor, its getter and a function that adds to it.
STORAGES = {
    "list": (list, len, lambda items, amount: items.extend([0] * amount)),
    "nested": (lambda: [[0]], lambda rows: rows[0][0], lambda rows, n: add_in_place(rows[0], n)),
    "array": (partial(np.zeros, 1, int), lambda array: int(array[0]), add_in_place),
    "large array": (partial(np.zeros, 2**16, int), lambda array: int(array[0]), add_in_place),
    "dataclass": (DataclassCounter, lambda counter: counter.value, DataclassCounter.add),
    "object": (ObjectCounter, lambda counter: counter.value, ObjectCounter.add),
}
# What a step adds to the counter before its `yield`, after it, and at the end of the call.
UPDATES = {"before": (2, 0, 0), "after": (0, 2, 0), "both": (1, 1, 0), "at the end": (0, 0, 2)}


def make_step_function(storage, update, steps_per_call, fails_after_yield):
    """Return a `fn` whose request `[stop, failing_step]` has the items `range(stop)`."""
    make_counter, get_value, add_value = STORAGES[storage]
    before, after, at_end = UPDATES[update]

    def fn(batch, states):
        def update_counters(amount, may_fail):
            for counter, step, failing_step in zip(counters, steps, batch[:, 1], strict=True):
                add_value(counter, amount)
                if may_fail and step == failing_step:
                    raise ValueError(step)

        counters = [state.setdefault("counter", make_counter()) for state in states]
        for index in itertools.islice(itertools.count(), steps_per_call):
            steps = [(get_value(counter) + index * at_end) // 2 for counter in counters]
            update_counters(before, not fails_after_yield)
            pairs = zip(steps, batch[:, 0], strict=True)
            yield [step if step < stop else END_OF_STREAM for step, stop in pairs]
            update_counters(after, fails_after_yield)
        update_counters(at_end * steps_per_call, False)

    return fn


def read_beside_failing_request(fn, **options):
    """Return the first 8 items of the request `NEVER`, in a batch with `FAILING_STEP`."""
    with (
        Batcher(fn, 2, UNLIMITED_WAIT, **options) as batcher,
        batcher.stream(NEVER) as healthy,
        batcher.stream(FAILING_STEP) as failing,
    ):
        with pytest.raises(ValueError, match="failing step"):
            list(failing)
        return list(itertools.islice(healthy, 8))


def read_item(stream):
    try:
        return next(stream, END_OF_STREAM)
    except ValueError as error:
        return f"failed in step {error}"


@pytest.mark.parametrize("steps_per_call", [1, 3, None])
@pytest.mark.parametrize("update", UPDATES)
def test_items_do_not_depend_on_other_requests(update, steps_per_call, monkeypatch):
    monkeypatch.setattr(stream_dispatcher, "_MAX_STALL_SECONDS", 0)
    monkeypatch.setattr(stream_dispatcher, "_POLL_SECONDS", 0.001)
    for storage in STORAGES:
        rng = random.Random(f"{storage} {update} {steps_per_call}")
        fails_after_yield = rng.random() < 0.5
        fn = make_step_function(storage, update, steps_per_call, fails_after_yield)
        options = {"batch_sizes": rng.choice([None, [2, 4]]), "stream_buffer": rng.choice([2, 64])}
        with Batcher(fn, 4, concurrency=rng.choice([1, 2]), **options) as batcher:
            readers, unsent_count = [], 10
            while readers or unsent_count:
                if unsent_count and (not readers or rng.random() < 0.5):
                    stop = rng.randrange(12)
                    failing_step = rng.randrange(stop) if stop and rng.random() < 0.3 else NEVER
                    expected = [*range(stop), END_OF_STREAM]
                    if failing_step != NEVER:
                        item_count = failing_step + fails_after_yield
                        expected[item_count:] = [f"failed in step {failing_step}"]
                    readers.append((batcher.stream([stop, failing_step]), expected))
                    unsent_count -= 1
                    continue
                stream, expected = reader = rng.choice(readers)
                assert read_item(stream) == expected.pop(0), storage
                if not expected or rng.random() < 0.05:
                    stream.close()
                    readers.remove(reader)


class SlotCounter:
    """A `fn` that counts in a preallocated array. A request is the step in which it fails."""

    def __init__(self, slot_count):
        self.counts, self.free_slots = np.zeros(slot_count, int), list(range(slot_count))

    def count_steps(self, failing_steps, states):
        for state in states:
            if not state:
                state["slot"] = self.free_slots.pop()
                self.counts[state["slot"]] = -1
            self.counts[state["slot"]] += 1
        steps = self.counts[[state["slot"] for state in states]]
        if (failing_steps == steps).any():
            raise ValueError("failing step")
        yield steps

    def release_slot(self, state):
        self.free_slots.append(state["slot"])


@pytest.mark.parametrize("batch_sizes", [None, [2]])
def test_restart_recomputes_memory_outside_states(batch_sizes):
    counter = SlotCounter(4 if batch_sizes else 2)
    options = {"release_state": counter.release_slot, "batch_sizes": batch_sizes}
    assert read_beside_failing_request(counter.count_steps, **options) == list(range(8))
    assert sorted(counter.free_slots) == list(range(len(counter.counts)))


@pytest.mark.parametrize("steps_per_call", [1, 3, 7])
@pytest.mark.parametrize("seed", range(2))
def test_slots_suffice_despite_failures_and_slow_readers(seed, steps_per_call, monkeypatch):
    monkeypatch.setattr(stream_dispatcher, "_MAX_STALL_SECONDS", 0)
    monkeypatch.setattr(stream_dispatcher, "_POLL_SECONDS", 0.001)

    def fn(failing_steps, states):
        for _ in range(steps_per_call):
            yield from counter.count_steps(failing_steps, states)

    rng, counter, readers = random.Random(seed), SlotCounter(3), []
    options = {"release_state": counter.release_slot, "stream_buffer": 4}
    with Batcher(fn, 3, 0, **options) as batcher:
        for _ in range(200):
            if not readers or rng.random() < 0.2:
                failing_step = rng.choice([NEVER, NEVER, 0, 5])
                readers.append((batcher.stream(failing_step), failing_step, itertools.count()))
            stream, failing_step, steps = reader = rng.choice(readers)
            if (step := next(steps)) == failing_step:
                with pytest.raises(ValueError, match="failing step"):
                    next(stream)
            else:
                assert next(stream) == step
            if step == failing_step or rng.random() < 0.05:
                stream.close()
                readers.remove(reader)
        for stream, _, _ in readers:
            stream.close()
        wait_until(lambda: sorted(counter.free_slots) == [0, 1, 2])


def test_values_of_a_state_are_freed_once_when_its_request_ends():
    freed_values = []

    @dataclass
    class Lease:
        value: int

        def __del__(self):
            freed_values.append(self.value)

    def fn(batch, states):
        if states[0]:
            raise ValueError("failing step")
        states[0]["lease"] = Lease(int(batch[0]))
        yield batch

    with Batcher(fn, 1) as batcher, batcher.stream(7) as stream:
        with pytest.raises(ValueError, match="failing step"):
            list(stream)
        wait_until(lambda: freed_values)
    assert freed_values == [7]


def test_failure_of_release_state_is_logged(caplog):
    counter = SlotCounter(8)
    items = read_beside_failing_request(counter.count_steps, release_state=lambda state: 1 / 0)
    assert items == list(range(8))
    assert "ZeroDivisionError" in caplog.text


def test_release_state_requires_states():
    with pytest.raises(InvalidArgumentError, match="`states` parameter"):
        Batcher(abs, 1, release_state=print)


def test_sampled_stream_continues_from_sent_items():
    rng = np.random.default_rng(0)

    def fn(failing_steps, states, sent_items):
        for state, items in zip(states, sent_items, strict=True):
            state.setdefault("samples", [int(item[-1]) for item in items])
        if (failing_steps == [len(state["samples"]) for state in states]).any():
            raise ValueError("failing step")
        for state in states:
            state["samples"].append(int(rng.integers(10**9)))
        yield [np.array(state["samples"]) for state in states]

    def take_and_overwrite(item):
        samples, item[:] = item.tolist(), 0
        return samples

    items = read_beside_failing_request(fn, postprocess=take_and_overwrite)
    assert items == [items[-1][:length] for length in range(1, 9)]


ROW_FACTORIES = {
    "float": float,
    "float32": np.float32,
    "dict": lambda value: {"token": "a", "scores": [-np.inf, np.nan, value]},
    "array": lambda value: np.full((30, 30), value),
    "tensor": lambda value: pytest.importorskip("torch").full((3,), value),
}


@pytest.mark.parametrize("row_name", ROW_FACTORIES)
@pytest.mark.parametrize("error_per_row", [1e-6, 0.1])
def test_replay_tolerates_only_rounding(row_name, error_per_row):
    make_row = ROW_FACTORIES[row_name]
    make_row(0.0)

    def fn(failing_steps):
        for step in itertools.count():
            if step in failing_steps:
                raise ValueError("failing step")
            yield [make_row(1 + error_per_row * len(failing_steps)) for _ in failing_steps]

    with pytest.raises(AbortedError, match="sent_items") if error_per_row == 0.1 else nullcontext():
        assert len(read_beside_failing_request(fn)) == 8


def test_call_that_yields_nothing_ends_its_requests():
    def fn(batch, states):
        while not states[0].setdefault("is_done", False):
            yield batch
            states[0]["is_done"] = True

    with Batcher(fn, 1, UNLIMITED_WAIT) as batcher:
        assert list(batcher.stream(7)) == [7]
