"""The default collation of `Loader`: dtypes, shapes, padding and tensors."""

import collections
import itertools
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.comparison import assert_same

import tfqueues as tfq
from tfqueues._specs.tree import get_leaves
from tfqueues.errors import ProducerError

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


def collate(items, **options):
    [batch] = tfq.Loader(list(items), batch_size=len(items), **options)
    return batch


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 0.5, True], "float64"),
        ([True, 2], "int64"),
        ([1, 2**63], "uint64"),
        ([1, 2j], "complex128"),
        ([0, np.float32(0.1)], "float32"),
        ([0.1, np.float32(0.5)], "float64"),
        ([-1, np.uint8(200)], "int64"),
        ([np.int64(2**60 + 1), np.uint64(2**60 + 3)], "int64"),
        ([np.zeros(2, bool), np.array([3, 7])], "int64"),
        ([np.zeros(2, "f4"), np.array([16777217, 2])], "float64"),
        ([np.zeros(2, "f2"), np.array([70000, 1], "f4")], "float32"),
        ([np.array([1, 2], ">i4"), np.arange(4, dtype="i4")[::2]], "int32"),
        ([[1, 2], [0.5, 3]], "float64"),
        ([[[1], [2]], np.ones((2, 1), "i2")], "int64"),
        (["a", "longer", None], "object"),
        ([np.array(["a"]), np.array(["longer"]), ["list"]], "object"),
        ([Path("a"), None], "object"),
        ([2**70, 2**80], "object"),
    ],
)
def test_dtype_is_promoted_without_loss_in_any_order(values, dtype):
    for items in itertools.permutations(values):
        batch = collate(items)
        assert batch.dtype == dtype
        assert batch.tolist() == [np.asarray(item).tolist() for item in items]


def test_dates_are_promoted_to_the_finer_unit():
    days, seconds = np.datetime64("2020-01-01"), np.datetime64("2020-01-01T00:00:01")
    assert_same(collate([days, seconds]), np.array([days, seconds], "M8[s]"))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([2**53 + 1, 0.5], "cannot represent 9007199254740993 exactly"),
        ([[2**53 + 1, 0.5], [0.5, 0.5]], "cannot represent 9007199254740993 exactly"),
        ([np.array([2**62 + 1]), np.ones(1, "f4")], "cannot represent"),
        ([np.int64(-1), np.uint64(2**63)], "cannot represent"),
        ([1, "1"], "mixes (int64 and str|str and int64) values"),
        ([1.5, None], "NoneType"),
        ([np.ones(2), np.ones(3)], r"expected the shape \[[23]\].*pass pad=True"),
        ([np.ones((2, 2)), np.ones((2, 3))], r"pass pad=\[1\]"),
        ([np.ones(2), np.ones((2, 1))], "expected the rank"),
        ([{"a": 1}, {"b": 1}], "expected a dict with the keys"),
        ([(1, 2), (1, 2, 3)], "expected a list or tuple of"),
        ([np.ma.array([1], mask=[True]), np.ones(1, int)], "would lose its mask"),
    ],
)
def test_items_without_a_lossless_batch_are_rejected(values, message):
    for items in values, values[::-1]:
        with pytest.raises(ProducerError, match=message):
            collate(items)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_batch_has_its_own_structure_dtype_and_shape(workers):
    point = collections.namedtuple("Point", "x y")
    items = [
        *(np.ones(2, "f2"), np.ones((3, 9000), "i1"), {"a": 1, "b": "x"}, {"b": 0.5, "a": [1]}),
        *([b"a", b"b"], [np.ones(1), np.ones(2)], (1, 2), point(1, [2.5])),
    ]
    actual = list(tfq.Loader([item for item in items for _ in range(2)], None, 2, workers=workers))
    assert_same(actual[:-1], [collate([item, item]) for item in items[:-1]])
    assert (list(actual[3]), actual[4].shape, actual[-1].y.shape) == (["b", "a"], (2, 2), (2, 1))


@pytest.mark.parametrize("lengths", [(3, 3, 3), (3, 3, 1)])
def test_fn_may_reuse_its_buffer(lengths):
    buffer = np.empty(3)

    def fill_buffer(index):
        buffer[:] = index
        return buffer[: lengths[index]]

    assert collate(range(3), fn=fill_buffer, pad=True)[:, 0].tolist() == [0, 1, 2]


def test_items_are_released_as_they_are_copied():
    items = weakref.WeakValueDictionary()

    def make_item(index):
        assert len(items) <= 1
        return items.setdefault(index, np.zeros(4))

    assert collate(range(9), fn=make_item).shape == (9, 4)


def test_padding_values_and_lengths():
    items = [{"ids": [1, 2, 3], "words": ["a"], "y": 0}, {"ids": [], "words": ["b", "c"], "y": 1}]
    batch, lengths = collate(items, pad=True, padding_values={"ids": -1}, return_lengths=True)
    assert_same(batch["ids"], np.array([[1, 2, 3], [-1, -1, -1]]))
    assert batch["words"].tolist() == [["a", ""], ["b", "c"]]
    assert_same(lengths, {"ids": np.array([3, 0]), "words": np.array([1, 2]), "y": None})
    images = [np.ones((3, 1, 2), "u1"), np.ones((3, 2, 1), "u1")]
    batch, lengths = collate(images, pad=[1, -1], return_lengths=True)
    assert (batch[:, 0].tolist(), lengths.tolist()) == (
        [[[1, 1], [0, 0]], [[1, 0], [1, 0]]],
        [[1, 2], [2, 1]],
    )
    with pytest.raises(ProducerError, match="-1 is out of range for uint8"):
        collate(images, pad=[1, 2], padding_values=-1)


def test_lengths_exist_if_all_sizes_are_equal():
    assert collate([[1, 2], [3, 4]], pad=True, return_lengths=True)[1].tolist() == [2, 2]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("pad", [True, [0]])
def test_only_dimensions_that_vary_are_rounded_up(workers, pad):
    items = [(np.ones((3, 2), "u1"), np.arange(length)) for length in (2, 3, 5, 5, 9)]
    options = {"pad": pad, "pad_to_multiple": 4, "padding_values": -1, "workers": workers}
    first, second = (tfq.Loader(items, batch_size=2, **options) for _ in range(2))
    batches = [next(iterator := iter(first))]
    second.load_state_dict(first.state_dict())
    batches += iterator
    assert [(image.shape[1], ids.shape[1]) for image, ids in batches] == [(3, 4), (3, 8), (3, 12)]
    assert batches[1][1][0].tolist() == [0, 1, 2, 3, 4, -1, -1, -1]
    assert_same(list(second), batches[1:])


def test_listed_axes_of_one_component_are_always_rounded_up():
    images, labels = collate([(np.ones((3, 5, 6)), [1])], pad=[1, 2], pad_to_multiple=4)
    assert (images.shape, labels.shape) == ((1, 3, 8, 8), (1, 1))


class TestTensors:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    @pytest.mark.parametrize("workers", [0, 1])
    def test_batch_matches_default_collate(self, torch, workers):
        items = [
            {
                "transposed": torch.randn(3, 2).T,
                "negated": torch.randn(1, dtype=torch.complex64).conj().imag,
                "conjugated": torch.randn(2, dtype=torch.complex64).conj(),
                "bfloat16": torch.randn(2).bfloat16(),
                "parameter": torch.nn.Parameter(torch.randn(2), requires_grad=False),
                "empty": torch.ones(0, 2),
                "nested": (torch.tensor(index), index, np.float32(index), np.ones(2)),
            }
            for index in range(3)
        ]
        expected = torch.utils.data.default_collate(items)
        torch.testing.assert_close(collate(items, workers=workers), expected, rtol=0, atol=0)

    def test_tensor_sources_yield_tensors_unless_engine_is_set(self, torch):
        tensor = torch.arange(4.0)
        for source in tensor, (tensor, np.arange(4)), {"x": tensor}, iter(tensor):
            [batch] = tfq.Loader(source, batch_size=4)
            assert set(map(type, get_leaves(batch))) == {torch.Tensor}
        assert type(collate(list(tensor), engine="numpy")) is np.ndarray

    @pytest.mark.parametrize("dtype_name", ["float16", "bfloat16"])
    def test_tensors_are_padded_and_promoted(self, torch, dtype_name):
        dtype = getattr(torch, dtype_name)
        items = [torch.ones(2, dtype=dtype), torch.ones(1, dtype=dtype)]
        batch, lengths = collate(items, pad=True, padding_values=-1, return_lengths=True)
        assert (batch.dtype, batch.tolist()) == (dtype, [[1, 1], [1, -1]])
        assert torch.equal(lengths, torch.tensor([2, 1]))
        batch = collate([items[1], torch.tensor([70001.0])])
        assert (batch.dtype, batch.tolist()) == (torch.float32, [[1], [70001]])

    def test_gradient_flows_through_a_batch(self, torch):
        weights = torch.ones(3, 2, requires_grad=True)
        [batch] = tfq.Loader(weights, batch_size=2, sampler=[0, 2])
        batch.sum().backward()
        assert weights.grad[:, 0].tolist() == [1, 0, 1]


@pytest.mark.parametrize("format_name", [None, "torch"])
def test_hugging_face_columns_equal_the_collated_items(format_name):
    datasets, torch = pytest.importorskip("datasets"), pytest.importorskip("torch")
    columns = {
        "ids": np.arange(12, dtype="i4").reshape(6, 2),
        "score": np.linspace(0, 1, 6, dtype="f4"),
        "ragged": [[7] * length for length in (1, 1, 1, 1, 2, 3)],
    }
    dataset = (
        datasets.Dataset.from_dict(columns).select([1, 0, 2, 3, 5, 4]).with_format(format_name)
    )
    for source, options in (dataset, {"pad": True}), (dataset.remove_columns("ragged"), {}):
        actual = list(tfq.Loader(source, batch_size=2, **options))
        expected = list(tfq.Loader(list(source), batch_size=2, **options))
        assert type(actual[0]["ids"]) is type(expected[0]["ids"])
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
