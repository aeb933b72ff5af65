"""A dataset's state loads only if the pipeline's functions refer to the same constants."""

import argparse
import collections
import dataclasses
import functools
import itertools
import logging
import threading

import numpy as np
import pytest

from tfqueues.data import Dataset
from tfqueues.errors import InvalidArgumentError

SCALE = 1


def scale_by_global(number):
    return number * SCALE


def multiply(scale, number):
    return number * scale[0]


@dataclasses.dataclass(slots=True)
class Scaler:
    scale: int
    call_count: int = 0

    def __call__(self, number):
        self.call_count += 1
        return self.apply_scale(number)

    def apply_scale(self, number):
        return number * self.scale


def make_closure(value, get_scale):
    return lambda number: number * get_scale(value)


def make_dataset(function):
    return Dataset.range(1, 7).map(function).cache().repeat(2)


def get_state(dataset, position=7):
    iterator = iter(dataset)
    for _ in range(position):
        next(iterator)
    return iterator.state_dict()


def resume_dataset(dataset, state):
    iterator = iter(dataset)
    iterator.load_state_dict(state)
    return list(iterator)


FUNCTION_FACTORIES = {
    "closure": lambda scale: lambda number: number * scale,
    "default": lambda scale: lambda number, factor=scale: number * factor,
    "keyword default": lambda scale: lambda number, *, factor=scale: number * factor,
    "partial": lambda scale: functools.partial(multiply, [scale]),
    "callable object": Scaler,
    "bound method": lambda scale: Scaler(scale).apply_scale,
    "list of objects": lambda scale: make_closure([Scaler(scale)], lambda steps: steps[0](1)),
    "dict": lambda scale: make_closure({"scale": scale}, lambda config: config["scale"]),
    "long dict": lambda scale: make_closure(
        dict.fromkeys(range(99), scale), lambda table: table[0]
    ),
    "dict keys": lambda scale: make_closure({scale: None}, max),
    "list length": lambda scale: make_closure([0] * 30 * scale, lambda items: len(items) // 30),
    "set": lambda scale: make_closure({scale}, max),
    "namespace": lambda scale: make_closure(argparse.Namespace(scale=scale), lambda a: a.scale),
    "large array": lambda scale: make_closure(np.full(200_000, scale), np.max),
    "decorated": lambda scale: functools.cache(lambda number: number * scale),
    "vectorized": lambda scale: np.vectorize(lambda number: number * scale),
}


@pytest.mark.parametrize("name", FUNCTION_FACTORIES)
def test_state_requires_equal_captured_values(name):
    make_function = FUNCTION_FACTORIES[name]
    state = get_state(make_dataset(make_function(2)))
    assert resume_dataset(make_dataset(make_function(2)), state) == [4, 6, 8, 10, 12]
    with pytest.raises(InvalidArgumentError, match="another pipeline"):
        resume_dataset(make_dataset(make_function(3)), state)


def test_changed_global_is_reported_and_check_can_be_disabled(monkeypatch):
    dataset = make_dataset(lambda number: scale_by_global(number))
    state = get_state(dataset)
    monkeypatch.setitem(globals(), "SCALE", 100)
    with pytest.raises(InvalidArgumentError, match="SCALE = 1, but this pipeline has 100"):
        resume_dataset(dataset, state)
    del state["captured_values"]
    assert resume_dataset(dataset, state) == [2, 3, 4, 5, 6]


def make_instrumented_function(run_name):
    logger, lock, rng = logging.getLogger(run_name), threading.Lock(), np.random.default_rng()
    options = argparse.Namespace(scale=2, run_name=run_name)
    config = {"offset": 0, "run_name": run_name}
    call_count, seen, histogram, ticks = 0, [], collections.Counter(), itertools.count()

    def transform(number):
        nonlocal call_count
        with lock:
            call_count += 1
            seen.append(number)
            histogram[number] += 1
        logger.debug("%s %s", next(ticks), rng.random())
        return number * options.scale + config["offset"]

    return transform


@pytest.mark.parametrize("position", [0, 3, 7])
def test_counters_loggers_and_unused_options_do_not_prevent_resuming(position):
    used_function = make_instrumented_function("first")
    used_function(1)
    state = get_state(make_dataset(used_function), position)
    expected = ([2, 4, 6, 8, 10, 12] * 2)[position:]
    assert resume_dataset(make_dataset(make_instrumented_function("second")), state) == expected
    assert resume_dataset(make_dataset(used_function), state) == expected


def test_inner_dataset_worker_count_may_differ():
    def make_nested_dataset(worker_count, scale):
        return Dataset.range(1, 4).flat_map(
            lambda count: (
                Dataset.range(count)
                .map(lambda number: number * scale, workers=worker_count)
                .prefetch(2 * worker_count)
            )
        )

    state = get_state(make_nested_dataset(1, 10), 2)
    assert resume_dataset(make_nested_dataset(2, 10), state) == [10, 0, 10, 20]
    with pytest.raises(InvalidArgumentError, match="scale = 10, but this pipeline has 20"):
        resume_dataset(make_nested_dataset(1, 20), state)


def test_value_modified_by_consumer_is_not_compared():
    progress = {"step": 0}
    dataset = Dataset.range(4).map(lambda number: (number, progress["step"]))
    list(dataset)
    progress["step"] = 5
    state = get_state(dataset, 3)
    progress["step"] = 0
    assert resume_dataset(dataset, state) == [(3, 0)]
