"""In a dataclass, a dict or tuple of arrays is a nested structure, and not an opaque field."""

import dataclasses
from typing import Any

import numpy as np
import pytest

import tfqueues as tfq
from tfqueues.data import Dataset


@dataclasses.dataclass
class Step:
    observation: dict[str, Any]
    hidden_state: tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass
class Wrapper:
    value: Any


@dataclasses.dataclass
class OptionalWrapper:
    value: dict[str, np.ndarray] | None


def make_step(index):
    observation = {"image": np.full((2, 3), index, np.uint8), "joints": {"angle": np.ones(4)}}
    return Step(observation, (np.full(5, index, np.float32), np.zeros(5, np.float32)))


def batch_with_queue(elements):
    queue = tfq.FIFOQueue.like(elements[0], len(elements))
    for element in elements:
        queue.enqueue(element)
    return queue.dequeue_many(len(elements))


def batch_with_loader(elements):
    [batch] = tfq.Loader(elements, batch_size=len(elements))
    return batch


def batch_with_dataset(elements):
    [batch] = Dataset.from_list(elements).batch(len(elements)).unbatch().batch(len(elements))
    return batch


@pytest.mark.parametrize("make_batch", [batch_with_queue, batch_with_loader, batch_with_dataset])
def test_dict_and_tuple_of_arrays_are_stacked(make_batch):
    batch = make_batch([make_step(0), make_step(1)])
    expected_images = np.stack([make_step(index).observation["image"] for index in range(2)])
    np.testing.assert_array_equal(batch.observation["image"], expected_images, strict=True)
    assert batch.observation["joints"]["angle"].shape == (2, 4)
    assert type(batch.hidden_state) is tuple
    assert batch.hidden_state[0].tolist() == [[0] * 5, [1] * 5]


def test_dict_of_torch_tensors_is_stacked():
    torch = pytest.importorskip("torch")
    assert batch_with_queue([Wrapper({"x": torch.ones(3)})] * 2).value["x"].shape == (2, 3)


@pytest.mark.parametrize(
    "element",
    [
        Wrapper({}),
        Wrapper(()),
        Wrapper({0: np.ones(2)}),
        Wrapper({"x": np.ones(2), "count": 1}),
        Wrapper({"x": np.ones(2), "info": {}}),
        Wrapper((np.ones(2), [np.ones(2)])),
        Wrapper([np.ones(2)]),
        OptionalWrapper({"x": np.ones(2)}),
    ],
)
def test_other_containers_remain_opaque(element):
    values = batch_with_queue([element, type(element)(None)]).value
    assert (values.dtype, type(values[0]), values[1]) == (object, type(element.value), None)


def test_cyclic_dict_remains_opaque():
    value = {"x": np.ones(2)}
    value["self"] = value
    [copied] = batch_with_queue([Wrapper(value)]).value
    assert copied["self"] is copied
