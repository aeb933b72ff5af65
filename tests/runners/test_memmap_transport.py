"""A memmap that crosses to another process is the same file or a copy."""

import os

import numpy as np
import pytest

import tfqueues as tfq
from tfqueues._transport.pickling import Encoder, decode


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "my data.npy", np.asfortranarray([[0, 1], [2, 3]]))
    return tmp_path / "my data.npy"


def replace_file(path):
    np.save(path.with_name("new.npy"), np.full((2, 2), -1))
    os.replace(path.with_name("new.npy"), path)


def rename_file(path):
    path.rename(path.with_name("old.npy"))
    np.save(path, np.full((2, 2), -1))


def encode_for_worker(value):
    encoder = Encoder()
    encoder.shares_files = True
    return encoder.encode(value)


@pytest.mark.parametrize("change_file", [replace_file, rename_file, os.remove])
def test_memmap_keeps_values_when_path_changes(path, change_file):
    mapped_array = np.load(path, mmap_mode="r")
    encoded_before = encode_for_worker(mapped_array)
    change_file(path)
    for encoded in encoded_before, encode_for_worker(mapped_array):
        assert decode(*encoded).tolist() == [[0, 1], [2, 3]]


def test_copy_on_write_memmap_and_views_keep_values(path):
    private_array, shared_array = np.load(path, mmap_mode="c"), np.load(path, mmap_mode="r")
    private_array[0] = 7
    decoded = decode(*encode_for_worker([private_array, shared_array[1], shared_array.T]))
    assert [array.tolist() for array in decoded] == [[[7, 7], [2, 3]], [2, 3], [[0, 2], [1, 3]]]


@pytest.mark.parametrize("make_view", [np.asarray, lambda array: array[::-1, 3:].T.view("u4")])
def test_large_view_is_sent_as_a_file_reference(tmp_path, make_view):
    np.save(tmp_path / "large.npy", np.arange(1 << 20, dtype="i4").reshape(1024, -1))
    view = make_view(np.load(tmp_path / "large.npy", mmap_mode="r"))
    data, buffers = encode_for_worker(view)
    assert len(data) < 2000
    assert not buffers
    assert type(decode(data)) is type(view)
    np.testing.assert_array_equal(decode(data), view, strict=True)


def test_worker_process_writes_to_same_file_after_chdir(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    mapped_array = np.load(path.name, mmap_mode="r+")
    monkeypatch.chdir("..")
    rename_file(path)

    def negate_row(index):
        mapped_array[index] *= -1
        return index

    queue = tfq.FIFOQueue(2, "int64", [()])
    with tfq.feed(queue, range(2), negate_row, processes=True) as feed:
        feed.join()
    assert mapped_array.tolist() == [[0, -1], [-2, -3]]


def test_handle_sends_copy_of_memmap(path):
    mapped_array, queue = np.load(path, mmap_mode="r+"), tfq.FIFOQueue(1, object)
    replace_file(path)
    tfq.share(queue).enqueue(mapped_array)
    mapped_array[:] = 9
    assert queue.dequeue().tolist() == [[0, 1], [2, 3]]
