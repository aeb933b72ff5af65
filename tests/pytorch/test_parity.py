"""For equal seeds, the batches and the random draws equal those with PyTorch's `DataLoader`."""

import itertools
import os
import random
from collections import OrderedDict

import numpy as np
import pytest

from pytorch.cases import MapDataset, data, describe, make_arguments, seed_everything, torch, train
from tfqueues import Loader
from tfqueues.torch import DataLoader

CASE_COUNT = int(os.environ.get("TFQUEUES_CASE_COUNT", 30))


@pytest.mark.parametrize("case_number", range(CASE_COUNT))
def test_generated_case(case_number):
    records = []
    for cls in data.DataLoader, DataLoader:
        seed_everything(case_number)
        records.append(train(cls(**make_arguments(case_number)), [2, None, None]))
    assert records[0] == records[1]


def list_batches(cls, *arguments, **options):
    seed_everything(0)
    try:
        return list(map(describe, cls(*arguments, **options)))
    except Exception as error:
        return type(error)


def assert_equal_batches(*arguments, **options):
    expected = list_batches(data.DataLoader, *arguments, **options)
    assert list_batches(DataLoader, *arguments, **options) == expected


class Marked(torch.Tensor):
    pass


MIXED_BATCHES = [
    [1, 2.5, True],
    [True, 2],
    [1.5, 2],
    [2**70, 1],
    [np.float32(1), np.float64(2), 3],
    [np.uint8(1), np.uint8(2)],
    [np.zeros(2, "f4"), np.ones(2, "f8")],
    [np.zeros(2, "u2"), np.ones(2, "u2")],
    [np.zeros(2), np.ones(3)],
    [np.array(["a"]), np.array(["b"])],
    [np.zeros((2, 0)), np.zeros((2, 0))],
    [np.array(1), np.array(2)],
    [torch.zeros(2), torch.ones(2, dtype=torch.int64)],
    [torch.zeros(2), torch.ones(1, 2)],
    [torch.zeros(2, dtype=torch.complex64), torch.full((2,), 1j).conj()],
    [torch.ones(2), torch.full((2,), 1j).conj().imag],
    [torch.ones(1).expand(3), torch.arange(6.0)[::2]],
    [torch.eye(2).to_sparse()] * 2,
    [(1, "a", b"b"), [2, "c", b"d"]],
    [{"a": "b", "c": [{"d": "e"}, "f"]}] * 2,
    [(1, 2), (3,)],
    [{"a": 1}, {"b": 3, "a": 2}],
    [{"a": 1}, {"b": 2}],
    [{1: 1, 2: {}}, {1: 2, 2: {}}],
    [OrderedDict(a=np.ones(2)), OrderedDict(a=np.zeros(2))],
    [list(range(40)), list(range(40))],
    [(None, 1), (None, 2)],
    [[], []],
]


@pytest.mark.parametrize("items", MIXED_BATCHES, ids=range(len(MIXED_BATCHES)))
def test_unusual_items_are_collated_or_rejected_alike(items):
    assert_equal_batches(items, len(items))


def test_unusual_items_in_a_worker():
    batches = [
        x for x in MIXED_BATCHES if list_batches(data.DataLoader, x, len(x)) is not TypeError
    ]
    items = [item for batch in batches for item in batch]
    numbers = itertools.count()
    batch_sampler = [list(itertools.islice(numbers, len(batch))) for batch in batches]
    results = []
    for cls in data.DataLoader, DataLoader:
        iterator = iter(cls(items, batch_sampler=batch_sampler, num_workers=1))
        results.append([list_batches(lambda i=iterator: [next(i)]) for _ in batches])
    assert results[0] == results[1]


@pytest.mark.parametrize("size", [3, 60])
def test_tensors_of_a_custom_collator_keep_their_properties(size):
    def make_batch(_):
        marked = torch.rand(size, 200).as_subclass(Marked)
        marked.label = "label"
        return {
            "channels last": torch.rand(2, 3, size, 40).to(memory_format=torch.channels_last),
            "strided": torch.rand(size, 400)[:, ::2],
            "bfloat16": torch.rand(size, 400).bfloat16(),
            "leaf": torch.rand(size, 200, requires_grad=True),
            "scalar": torch.tensor(1, dtype=torch.bfloat16),
            "empty": torch.empty(0, 3),
            "subclass": marked,
            "parameter": torch.nn.Parameter(torch.rand(size)),
            "array": np.random.rand(size, 200),
        }

    assert_equal_batches([0], collate_fn=make_batch, num_workers=1)
    [batch] = DataLoader([0], collate_fn=make_batch, num_workers=1)
    assert batch["channels last"].is_contiguous(memory_format=torch.channels_last)
    assert batch["subclass"].label == "label"
    assert batch["strided"].data_ptr() % 64 == 0


TENSOR_ARGUMENTS = [
    *(([1, -2],), ([[1, 2], [3, 4]],), ([[1], [2]],), ([[[1]]],), ([],), ([[], []],), (7,)),
    *(([1, 2.5],), ([1, True],), ([[1], [2.5]],), ([[1], (2,)],), ([[1, 2], [3]],), ([[1], 2],)),
    *(([2**63],), ([[1], [np.int8(2)]],), ([2**40], torch.int32), ([2**53 + 1], torch.float32)),
    *(([[1, 2]], torch.int64), ([-1], torch.uint8)),
]


def convert_lists(items):
    """Return the tensor, or the type of the exception, for each of `TENSOR_ARGUMENTS`."""
    results = [torch.tensor(items).resize_(len(items) + 1, 2)[:-1], torch.tensor(data=[1])]
    for values, *dtype in TENSOR_ARGUMENTS:
        try:
            results.append(torch.tensor(values, dtype=dtype[0] if dtype else None))
        except Exception as error:
            results.append(type(error))
    return results


def test_custom_collator_converts_lists_alike():
    items = [[1, 2], [3, 4]]
    expected = describe([convert_lists(items)])
    for loader in (
        DataLoader(items, 2, collate_fn=convert_lists, num_workers=1),
        Loader(items, batch_size=2, collate_fn=convert_lists, workers=1),
    ):
        assert describe(list(loader)) == expected


def test_list_conversion_is_active_only_while_it_saves_time():
    def collate(items):
        [item] = items
        return torch.overrides.has_torch_function([torch.tensor(item["ids"])])

    items = [{"ids": [0.5]}, {"ids": [1] * 40}, {"ids": [1]}, {"ids": [1] * 40}]
    loader = DataLoader(items, collate_fn=collate, num_workers=1)
    assert list(loader) == [False, True, True, False]


def test_transformer_in_a_collator_keeps_its_kernels():
    layer = torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)

    def collate(items):  # Only the fused kernels return zeros for the padding.
        return encoder(torch.ones(1, 2, 4), src_key_padding_mask=torch.tensor(items) == 0)

    [batch] = DataLoader([[1, 0]], collate_fn=collate, num_workers=1)
    assert not batch[0, 1].any()


def test_items_keep_their_memory_format_and_gradient_without_workers():
    images = [torch.rand(4, 5, 3).permute(2, 0, 1) for _ in range(2)]
    [expected], [actual] = data.DataLoader(images, 2), DataLoader(images, 2)
    assert actual.stride() == expected.stride()
    assert_equal_batches([torch.ones(2, requires_grad=True)] * 2, 2)


def test_dataset_that_reuses_its_buffer():
    buffer = torch.zeros(3)
    assert_equal_batches(MapDataset(8, lambda index: {"x": buffer.fill_(index)[:2]}), 4)


def test_registered_collation_rule_applies(monkeypatch):
    rules = data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(rules, int, lambda batch, collate_fn_map: sum(batch))
    assert list(DataLoader(range(4), 2)) == [1, 5]


@pytest.mark.parametrize("is_persistent", [False, True])
def test_long_abandoned_epoch_has_no_other_effect(is_persistent):
    records = []
    for cls in data.DataLoader, DataLoader:
        seed_everything(0)
        generator = torch.Generator().manual_seed(0)
        dataset = MapDataset(120, lambda index: (index, random.random()))
        options = {"num_workers": 2, "persistent_workers": is_persistent, "generator": generator}
        loader = cls(dataset, shuffle=True, **options)
        records.append([list(map(describe, itertools.islice(loader, n))) for n in (112, 2)])
    assert records[0] == records[1]


@pytest.mark.parametrize("worker_count", [0, 2])
def test_data_pipe_is_shuffled_and_sharded(worker_count):
    def make_loader(cls):
        pipe = data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        options = {"num_workers": worker_count, "persistent_workers": worker_count > 0}
        seed_everything(0)
        return cls(pipe, 4, shuffle=True, **options)

    assert train(make_loader(DataLoader), [None] * 2) == train(
        make_loader(data.DataLoader), [None] * 2
    )


@pytest.mark.parametrize("format_type", [None, "torch", "numpy"])
@pytest.mark.parametrize("collate_fn", [None, list])
def test_hugging_face_dataset(format_type, collate_fn):
    datasets = pytest.importorskip("datasets")
    columns = {
        "tokens": np.arange(60, dtype="i2").reshape(20, 3),
        "ragged": [[0.5] * (index % 3) for index in range(20)],
        "label": np.arange(20) % 2 == 0,
        "score": np.linspace(0, 1, 20),
        "optional": [1] * 19 + [None],
        "text": ["text"] * 20,
    }
    complete = datasets.Dataset.from_dict(columns)
    chunked = datasets.concatenate_datasets([complete.select(range(3, 20)), complete])
    for names in ["tokens", "label", "score"], ["ragged"], ["optional"], ["text", "label"]:
        for dataset in chunked, chunked.shuffle(seed=0):
            dataset = dataset.with_format(format_type, names)
            assert_equal_batches(dataset, 4, shuffle=True, collate_fn=collate_fn)
