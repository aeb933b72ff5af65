"""The interface of `DataLoader`, its failures, and what it leaves behind."""

import copy
import gc
import inspect
import multiprocessing
import os
import pickle
import runpy
import signal
import sys
import threading
from collections import UserDict
from dataclasses import dataclass

import psutil
import pytest
from support.scripts import run_in_forked_process

import tfqueues as tfq
from pytorch.cases import MapDataset, Pair, data, torch
from tfqueues.torch import DataLoader


def test_signature_extends_that_of_pytorch():
    def list_parameters(cls):
        parameters = inspect.signature(cls.__init__).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]

    assert issubclass(DataLoader, data.DataLoader)
    assert list_parameters(DataLoader)[:-1] == list_parameters(data.DataLoader)


@pytest.mark.parametrize("worker_count", [0, 1])
def test_loader_can_be_copied_after_an_iteration(worker_count):
    loader = DataLoader[int](range(3), num_workers=worker_count)
    iterator = iter(loader)
    assert len(iterator) == 3
    with pytest.raises(NotImplementedError):
        pickle.dumps(iterator)
    for duplicate in copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)):
        assert list(duplicate) == [0, 1, 2]


class WorkerDescriptions(data.IterableDataset):
    offset = 0

    def __len__(self):
        return 1

    def __iter__(self):
        info = data.get_worker_info()
        is_seeded = torch.initial_seed() == info.seed
        yield info.id + self.offset, info.num_workers, is_seeded, torch.get_num_threads()


def set_offset(worker_id):
    data.get_worker_info().dataset.offset = 10


def test_worker_info_and_length_warning():
    loader = DataLoader(WorkerDescriptions(), None, num_workers=2, worker_init_fn=set_offset)
    assert len(loader) == 1
    with pytest.warns(UserWarning, match="was reported to be 1"):
        assert list(loader) == [[10, 2, True, 1], [11, 2, True, 1]]
    assert data.get_worker_info() is None


class SampleError(Exception):
    def __init__(self, index, reason):
        super().__init__(f"sample {index}: {reason}")
        self.index = index


def fail_on_one(index):
    if index == 1:
        raise SampleError(index, "corrupt")
    return next(iter([])) if index == 2 else index


@pytest.mark.parametrize("worker_count", [0, 2])
def test_exception_keeps_its_type_and_iteration_continues(worker_count):
    iterator = iter(DataLoader(MapDataset(4, fail_on_one), num_workers=worker_count))
    assert next(iterator) == 0
    with pytest.raises(SampleError, match="sample 1: corrupt") as raised:
        next(iterator)
    assert raised.value.index == 1
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        next(iterator)
    assert list(iterator) == [3]


def test_exception_of_worker_init_fn():
    with pytest.raises(SampleError, match="in DataLoader worker process 1"):
        list(DataLoader(range(4), num_workers=2, worker_init_fn=fail_on_one))


def test_timeout():
    may_finish = multiprocessing.Event()
    dataset = MapDataset(1, lambda _: may_finish.wait(20))
    iterator = iter(DataLoader(dataset, num_workers=1, timeout=0.01))
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0\.01 seconds"):
        next(iterator)
    may_finish.set()


def test_persistent_workers_restart_after_one_dies():
    should_die = multiprocessing.Value("b", True)

    def make_item(index):
        return os.kill(os.getpid(), signal.SIGKILL) if index == 3 and should_die.value else index

    loader = DataLoader(MapDataset(6, make_item), num_workers=2, persistent_workers=True)
    with pytest.raises(RuntimeError, match=r"exited unexpectedly.*SIGKILL"):
        list(loader)
    should_die.value = False
    assert list(loader) == list(range(6))


@pytest.mark.parametrize("is_persistent", [False, True])
def test_abandoned_loader_leaves_no_process_thread_or_descriptor(is_persistent):
    def list_resources():
        process = psutil.Process()
        return set(process.children()), process.num_fds(), set(threading.enumerate())

    initial_resources = list_resources()
    dataset = MapDataset(99, lambda _: torch.zeros(9000))
    loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=is_persistent)
    batch = next(iter(loader))
    if is_persistent:
        del loader
    for current, initial in zip(list_resources(), initial_resources, strict=True):
        assert current <= initial
    assert not batch.any()


def test_kept_batches_survive_later_epochs():
    dataset = MapDataset(24, lambda index: torch.full((9000,), index))
    loader, kept_batches = DataLoader(dataset, 2, shuffle=True, num_workers=2), []
    for _ in range(3):
        kept_batches += [(batch, batch.clone()) for batch in loader][::3]
    assert all(torch.equal(*pair) for pair in kept_batches)


def test_workers_do_not_use_dev_shm():
    def collate(items):
        return data.default_collate(items).is_shared()

    assert list(DataLoader([torch.zeros(9000)] * 2, 2, num_workers=1, collate_fn=collate)) == [
        False
    ]


def test_loader_inside_a_worker_yields_tensors():
    def sum_inner_batch(index):
        return next(iter(DataLoader([index] * 3, 3))).sum()

    assert list(DataLoader(MapDataset(2, sum_inner_batch), num_workers=1)) == [0, 3]


@dataclass(frozen=True)
class Record:
    tensor: object


def test_device_moves_every_tensor_and_keeps_the_containers():
    def collate(_):
        tensor = torch.zeros(2)
        return UserDict(pair=Pair(tensor, "text"), others=[Record(tensor), None])

    for worker_count in 0, 1:
        for batch in DataLoader(
            range(3), num_workers=worker_count, collate_fn=collate, device="meta"
        ):
            assert type(batch) is UserDict
            assert batch["pair"].first.is_meta
            assert batch["others"][0].tensor.is_meta
            assert (batch["pair"].second, batch["others"][1]) == ("text", None)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="There is an accelerator.")
def test_pin_memory_warns_without_an_accelerator():
    with pytest.warns(UserWarning, match="no accelerator is found"):
        assert list(DataLoader(range(2), pin_memory=True)) == [0, 1]


@pytest.mark.parametrize("worker_count", [0, 1])
def test_report_lists_the_loader_after_its_epochs(worker_count):
    loader = DataLoader(range(10), 2, num_workers=worker_count)
    assert len([*loader, *loader]) == 10
    reading = tfq.observe.report().readings[-1]
    assert reading.title == "DataLoader"
    assert (reading.statistics.items, reading.statistics.workers) == (10, worker_count)


def test_profiler_records_each_batch():
    with torch.autograd.profiler.profile() as profile:
        next(iter(DataLoader(range(2))))
    assert any("enumerate(DataLoader)" in event.name for event in profile.function_events)


@run_in_forked_process
def run_as_main(path, output_directory):
    """Write the output to files, which the threads and processes of other tests do not have."""
    gc.freeze()  # Finalizers of other tests' garbage could write warnings.
    for descriptor, name in enumerate(["stdout", "stderr"], 1):
        with open(output_directory / name, "a") as file:
            os.dup2(file.fileno(), descriptor)
        setattr(sys, name, os.fdopen(descriptor, "w", buffering=1, closefd=False))
    runpy.run_path(str(path), run_name="__main__")


def test_script_with_spawn_its_own_classes_and_ctrl_c(tmp_path):
    (tmp_path / "script.py").write_text(
        inspect.cleandoc("""
        import collections, multiprocessing, os, signal, sys, time
        import torch
        from tfqueues.torch import DataLoader

        Item = collections.namedtuple("Item", ["value"])
        class OwnError(Exception): pass

        class Items:
            def __init__(self): self.value = multiprocessing.get_context("spawn").Value("i", 7)
            def __len__(self): return 3
            def __getitem__(self, index):
                if index == 1: raise OwnError
                if index == 2 and self.value.value == 8:
                    os.killpg(0, signal.SIGINT)
                    time.sleep(60)
                return Item(torch.full((9000,), self.value.value))

        if __name__ == "__main__":
            sys.modules["__mp_main__"] = sys.modules["__main__"]  # As in a new interpreter.
            os.setpgid(0, 0)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            for context in "fork", "spawn":
                batches = iter(DataLoader(Items(), num_workers=1, multiprocessing_context=context))
                batch = next(batches)
                try: next(batches)
                except OwnError: print(type(batch) is Item, int(batch.value.max()), len([*batches]))
            (items := Items()).value.value = 8
            try: list(DataLoader(items, sampler=[2], num_workers=1))
            except KeyboardInterrupt: pass
            print(multiprocessing.active_children())
        """)
    )
    # A fork has already imported PyTorch.
    run_as_main(tmp_path / "script.py", tmp_path)
    output = (tmp_path / "stdout").read_text(), (tmp_path / "stderr").read_text()
    assert output == ("True 7 1\nTrue 7 1\n[]\n", "")


def test_subclass_can_have_its_own_device_attribute():
    class DeviceLoader(DataLoader):
        def __init__(self, dataset, device):
            self.device = device
            super().__init__(dataset)

    loader = DeviceLoader(range(2), "meta")
    assert loader.device == "meta"
    assert [batch.device.type for batch in loader] == ["cpu", "cpu"]


def test_repeated_item_that_is_modified_in_place_matches_pytorch():
    def load_batch(cls):
        rows = torch.zeros(3, 2000)
        [batch] = cls(MapDataset(3, lambda index: rows[index].add_(1)), 4, sampler=[0, 1, 2, 0])
        return batch

    assert torch.equal(load_batch(DataLoader), load_batch(data.DataLoader))


def test_tensors_that_are_replaced_during_an_epoch_take_effect():
    dataset = data.TensorDataset(torch.zeros(2))
    iterator = iter(DataLoader(dataset))
    next(iterator)
    dataset.tensors = (torch.ones(2),)
    assert next(iterator)[0].tolist() == [1]


def test_tfqueues_dataset_raises_error_that_names_loader():
    with pytest.raises(TypeError, match=r"Use tfqueues\.Loader"):
        DataLoader(tfq.data.Dataset.range(9).filter(bool))
