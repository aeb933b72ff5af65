"""A dataset's elements share no memory with the caller's input, or with a later epoch."""

import dataclasses
import types

import numpy as np
import pytest

from tfqueues.data import Dataset


@dataclasses.dataclass
class Example:
    pixels: np.ndarray


@pytest.mark.parametrize("make_dataset", [Dataset.from_tensors, lambda e: Dataset.from_list([e])])
def test_modifying_input_does_not_change_dataset(make_dataset):
    element = {"pixels": np.zeros(2), "label": 1}
    dataset = make_dataset(element)
    element["pixels"] += 5
    element["label"] = 2
    (result,) = dataset
    assert (result["pixels"].tolist(), result["label"]) == ([0, 0], 1)


def test_from_list_iterator_may_reuse_its_buffer():
    buffer = np.zeros(1)
    dataset = Dataset.from_list(np.add(buffer, 1, out=buffer) for _ in range(3))
    assert [row.tolist() for row in dataset] == [[1], [2], [3]]


def test_memory_mapped_array_is_not_copied(tmp_path):
    array = np.memmap(tmp_path / "array", np.uint8, "w+", shape=2)
    dataset = Dataset.from_tensors(array)
    array[:] = 7
    (result,) = dataset
    result[0] = 1
    assert (result.tolist(), array.tolist()) == ([1, 7], [7, 7])


def increment_in_place(example):
    example.pixels += 1
    return example.pixels.tolist()


@pytest.mark.parametrize(
    "make_dataset",
    [
        Dataset.from_list,
        Dataset.from_tensor_slices,
        lambda examples: Dataset.from_generator(lambda: examples).cache(),
    ],
)
@pytest.mark.parametrize("example_type", [Example, types.SimpleNamespace])
def test_in_place_map_does_not_change_next_epoch(make_dataset, example_type):
    example = example_type(pixels=np.zeros(1))
    assert list(make_dataset([example]).map(increment_in_place).repeat(3)) == [[1]] * 3
    assert example.pixels.tolist() == [0]
