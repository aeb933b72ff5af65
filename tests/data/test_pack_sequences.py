"""`pack_sequences`: its rows, fill rate, states, errors and Hugging Face inputs."""

import pickle
from collections import Counter, UserDict

import numpy as np
import pytest
from support.datasets import check_resumes, collect_outcomes, to_comparable
from support.shard_files import read_results

from tfqueues import PaddingFIFOQueue
from tfqueues.data import INFINITE_CARDINALITY, Dataset
from tfqueues.data._pipeline.state_codec import decode_state, encode_state
from tfqueues.errors import InvalidArgumentError

STRATEGIES = ["best_fit", "concatenate"]


def make_documents(lengths):
    """Return documents whose tokens count from 1 through all of them."""
    return np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])


def iter_segments(row):
    for segment_id in range(1, row["segment_ids"].max() + 1):
        yield row["segment_ids"] == segment_id


def test_concatenate():
    dataset = Dataset.from_list([[1, 2], [], [3, 4, 5]])
    (batch,) = dataset.pack_sequences(5, "concatenate", eos_id=9, pad_id=-1).batch(2)
    assert to_comparable(batch) == to_comparable(
        {
            "input_ids": np.array([[1, 2, 9, 9, 3], [4, 5, 9, -1, -1]]),
            "position_ids": np.array([[0, 1, 2, 0, 0], [0, 1, 2, 0, 0]]),
            "segment_ids": np.array([[1, 1, 1, 2, 3], [1, 1, 1, 0, 0]]),
        }
    )


@pytest.mark.parametrize("length", [1, 7, 32])
@pytest.mark.parametrize("buffer_size", [1, 5, 256])
def test_best_fit_splits_only_longer_documents(length, buffer_size):
    documents = make_documents(np.random.default_rng(length).integers(0, 2 * length + 2, 200))
    segments = []
    for row in Dataset.from_list(documents).pack_sequences(length, buffer_size=buffer_size):
        for mask in iter_segments(row):
            assert row["position_ids"][mask].tolist() == list(range(mask.sum()))
            segments.append(row["input_ids"][mask].tolist())
        assert not row["input_ids"][row["segment_ids"] == 0].any()
    assert sorted(segments) == [
        document[start : start + length].tolist()
        for document in documents
        for start in range(0, len(document), length)
    ]


@pytest.mark.parametrize("mean_log_length", [4, 6, 7])
def test_best_fit_is_99_percent_full_with_a_small_state(mean_log_length):
    lengths = np.random.default_rng(0).lognormal(mean_log_length, 1, 5000).astype(int)
    tokens = np.ones(lengths.max(), np.uint16)
    documents = Dataset.from_tensor_slices(lengths).map(lambda length: tokens[:length])
    rows = iter(documents.pack_sequences(2048))
    for _ in range(50):
        next(rows)
    assert len(pickle.dumps(rows.state_dict())) < 1 << 20
    assert lengths.sum() / (2048 * (50 + sum(1 for _ in rows))) > 0.99


def test_document_that_fits_badly_is_not_starved():
    documents = Dataset.from_list([[2] * 7]).concatenate(Dataset.from_list([[1] * 5]).repeat())
    packed = documents.pack_sequences(10)
    assert packed.cardinality() == INFINITE_CARDINALITY
    assert next(iter(packed))["input_ids"][0] == 2


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_resumes_and_does_not_depend_on_block_lengths(strategy):
    tokens = make_documents([3, 20, 0, 5, 8, 1, 7, 2, 6, 4, 4, 16, 3])
    documents = [{"input_ids": item << 8 * (len(item) % 5)} for item in tokens]
    documents[3]["labels"] = -documents[3]["input_ids"]
    documents.insert(6, "not tokens")

    def pack(dataset):
        return dataset.pack_sequences(8, strategy, eos_id=0, buffer_size=3, for_transformers=True)

    source = Dataset.from_list(documents)
    outcomes = check_resumes(lambda: pack(source))
    assert sum(not isinstance(outcome, dict) for outcome in outcomes) == 1
    assert collect_outcomes(iter(pack(source.prefetch(1)))) == outcomes
    assert check_resumes(lambda: pack(source).prefetch(5)) == outcomes


@pytest.mark.parametrize(
    "document",
    [
        *(np.array([1, 2, 3], dtype) for dtype in ["i1", "u2", "i4", "u4", ">i4", "i8", "u8"]),
        np.array([1, 0, 2, 0, 3])[::2],
        [1, np.int8(2), 3],
        {"tokens": (1, 2, 3), "text": "dropped"},
        UserDict(tokens=[1, 2, 3]),
    ],
    ids=repr,
)
def test_document_forms(document):
    (row,) = Dataset.range(1).map(lambda _: document).pack_sequences(4, field="tokens")
    assert row["input_ids"].tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("text", "must be a vector of integer tokens, got 'text'"),
        (np.ones((1, 3), int), "got int64[1, 3]"),
        (np.ones(2), "got float64[2]"),
        ([1, None], "got [1, None]"),
        ([2**70], "must be a vector of integer tokens"),
        (np.array([2**63], np.uint64), "does not fit in int64"),
        ({"text": "a"}, "no key 'input_ids', only ['text']"),
        ({"input_ids": None}, "got None"),
        ({"input_ids": [1], "labels": [1, 2]}, "2 labels, but 1 tokens"),
    ],
)
def test_invalid_document_loses_no_other(document, message):
    dataset = Dataset.from_list([[1], document, [2]])
    error, row = read_results(dataset.pack_sequences(2, for_transformers=True))
    assert type(error) is InvalidArgumentError
    assert message in str(error)
    assert error.__notes__ == ["in dataset stage 'pack_sequences', element 1"]
    assert row["input_ids"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "arguments",
    [{"length": 0}, {"strategy": "first"}, {"buffer_size": 10**6}, {"pad_id": 2**63}],
    ids=str,
)
def test_invalid_arguments(arguments):
    with pytest.raises(InvalidArgumentError, match=next(iter(arguments))):
        Dataset.range(1).pack_sequences(**{"length": 4} | arguments)


def test_corrupt_state_is_rejected():
    rows = iter(Dataset.from_list(make_documents([3] * 9)).pack_sequences(4, buffer_size=2))
    next(rows)
    state = decode_state(rows.state_dict())
    state["stages"]["cursor"]["packer"][2][0] = 4000
    with pytest.raises(InvalidArgumentError, match="corrupt"):
        rows.load_state_dict(encode_state(state))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_buffered_documents_return_to_their_queue(strategy):
    queue = PaddingFIFOQueue(20, np.int64, [(None,)])
    queue.enqueue([np.array([], np.int64)])
    for number, length in enumerate([4, 3, 2, 5, 1, 4, 2, 3], 1):
        queue.enqueue([np.full(length, number)])
    with iter(Dataset.from_queue(queue).pack_sequences(6, strategy, buffer_size=4)) as rows:
        received = set(next(rows)["input_ids"].tolist())
    queue.close()
    assert Counter([*received, *(document[0] for document in queue)]) == Counter(range(1, 9))


def test_own_labels_are_packed_with_their_tokens():
    documents = [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}, {"input_ids": [4, 5]}]
    dataset = Dataset.from_list(documents)
    (row,) = dataset.pack_sequences(8, "concatenate", eos_id=9, for_transformers=True)
    assert row["labels"].tolist() == [-100, -100, 3, 9, -100, 5, 9, -100]


def test_batches_have_the_fields_of_the_transformers_collator():
    transformers = pytest.importorskip("transformers")
    documents = make_documents([5, 3, 2, 6, 7, 1])
    packed = Dataset.from_list(documents).pack_sequences(8, "concatenate", for_transformers=True)
    (batch,) = packed.prefetch(2).map(dict).batch(3)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    expected = collate([{"input_ids": document} for document in documents], "np")
    assert batch["use_cache"] is False
    for name, value in expected.items():
        actual = batch[name].reshape(value.shape) if np.ndim(value) else batch[name]
        assert to_comparable(actual) == to_comparable(value), name


@pytest.mark.parametrize("make_batches", [Dataset.batch, Dataset.padded_batch])
def test_padding_is_a_sequence_of_its_own(make_batches):
    dataset = Dataset.from_list([[1] * 3, [2] * 4, [3] * 2]).pack_sequences(
        4, for_transformers=True
    )
    (batch,) = make_batches(dataset, 3)
    assert batch["cu_seq_lens_q"].tolist() == [0, 4, 7, 8, 10, 12]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_model_gives_each_document_the_same_loss_packed_as_alone(attention):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
        attn_implementation=attention,
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    documents = make_documents([5, 9, 3, 12, 2, 7, 4])
    (batch,) = Dataset.from_list(documents).pack_sequences(16, for_transformers=True).batch(8)
    inputs = {
        name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        for name, value in batch.items()
    }
    output = model(**inputs)
    token_losses = torch.nn.functional.cross_entropy(
        output.logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:], reduction="none"
    ).numpy()
    total_loss = 0
    for document in documents:
        tokens = torch.from_numpy(document)[None]
        expected = model(input_ids=tokens, labels=tokens).loss.item() * (len(document) - 1)
        packed_loss = token_losses[np.isin(batch["input_ids"][:, 1:], document)].sum()
        assert packed_loss == pytest.approx(expected, rel=1e-4)
        total_loss += expected
    target_count = sum(map(len, documents)) - len(documents)
    assert output.loss.item() == pytest.approx(total_loss / target_count, rel=1e-4)
    unisolated_loss = model(**inputs | {"position_ids": None}).loss.item()
    assert unisolated_loss != pytest.approx(output.loss.item(), rel=1e-3)
