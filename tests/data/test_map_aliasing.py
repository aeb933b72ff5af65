"""`map` copies the results that its function retains, and no others."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest

from tfqueues.data import Dataset


@dataclass
class Sample:
    values: np.ndarray


def make_reusing_function(wrap_buffer):
    buffer = np.zeros(4, np.int64)

    def fill_buffer(value):
        buffer[:] = value
        return wrap_buffer(buffer)

    return fill_buffer


@pytest.mark.parametrize("options", [{}, {"workers": 1}])
@pytest.mark.parametrize(
    ("wrap_buffer", "get_array"),
    [
        (lambda buffer: buffer, lambda batch: batch),
        (lambda buffer: buffer[1:3], lambda batch: batch),
        (lambda buffer: (1, {"x": buffer.reshape(2, 2)[0]}), lambda batch: batch[1]["x"]),
        (Sample, lambda batch: batch.values),
        (lambda buffer: OrderedDict(x=buffer), lambda batch: batch["x"]),
        (lambda buffer: np.frombuffer(buffer.data, np.int64), lambda batch: batch),
    ],
)
def test_function_may_reuse_a_buffer(wrap_buffer, get_array, options):
    dataset = Dataset.range(40).map(make_reusing_function(wrap_buffer), **options)
    [batch] = dataset.batch(40)
    assert get_array(batch)[:, 0].tolist() == list(range(40))


@pytest.mark.parametrize(
    "make_result",
    [
        lambda torch, tensor, array: tensor,
        lambda torch, tensor, array: tensor[1:],
        lambda torch, tensor, array: tensor.detach(),
        lambda torch, tensor, array: tensor.numpy(),
        lambda torch, tensor, array: torch.from_numpy(array),
        lambda torch, tensor, array: torch.from_numpy(array)[1:].numpy(),
    ],
)
def test_function_may_reuse_a_tensor(make_result):
    torch = pytest.importorskip("torch")
    tensor, array = torch.zeros(2), np.zeros(2)

    def fill_buffers(value):
        tensor[:] = array[:] = int(value)
        return {"x": make_result(torch, tensor, array)}

    elements = list(Dataset.range(5).map(fill_buffers))
    assert [int(element["x"][0]) for element in elements] == list(range(5))


def test_new_tensors_and_tensors_of_the_input_are_not_copied():
    torch = pytest.importorskip("torch")
    addresses = []

    def transform(row):
        tensors = torch.from_numpy(row), torch.ones(2)
        addresses.extend(tensor.data_ptr() for tensor in tensors)
        return tensors

    rows = Dataset.from_tensor_slices(np.ones((3, 4))).map(transform)
    elements = list(rows.map(lambda first, second: (first.view(2, 2), second)))
    assert [tensor.data_ptr() for element in elements for tensor in element] == addresses


def test_function_may_reuse_a_container():
    result = {"values": [0]}

    def update_result(value):
        result["values"][0] = int(value)
        return result

    elements = list(Dataset.range(3).map(update_result))
    assert elements == [{"values": [0]}, {"values": [1]}, {"values": [2]}]


@pytest.mark.parametrize(
    "make_array",
    [lambda row: row, lambda row: row[1:], lambda row: row + 1, lambda row: (-row)[1:]],
)
def test_new_arrays_and_views_of_the_input_are_not_copied(make_array):
    addresses = []

    def transform(element):
        element["y"] = make_array(element["x"])
        addresses.append(element["y"].ctypes.data)
        return element

    elements = list(Dataset.from_tensor_slices({"x": np.ones((3, 4))}).map(transform))
    assert [element["y"].ctypes.data for element in elements] == addresses
