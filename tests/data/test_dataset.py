"""The behaviour of datasets that the TensorFlow parity tests cannot check."""

import collections
import itertools
import logging
import sys
import tracemalloc
import types
from dataclasses import dataclass

import numpy as np
import pytest
from support.datasets import collect_outcomes, to_comparable
from support.queues import make_int_queue
from support.scripts import run_in_forked_process

import tfqueues as tfq
from tfqueues.data import Dataset, StatsAggregator
from tfqueues.data._pipeline.stage import Stage
from tfqueues.data._sources.memory import TensorSlices
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError, ProducerError
from tfqueues.runners._autotune import has_gil

make_range = Dataset.range
Pair = collections.namedtuple("Pair", ["left", "right"])


def fail_at_three(x):
    return 1 / (int(x) - 3)


def test_pipeline_is_lazy():
    inputs = []
    iterator = iter(make_range(100).map(lambda x: inputs.append(x) or x).batch(3))
    assert inputs == []
    next(iterator)
    assert inputs == [0, 1, 2]


@pytest.mark.parametrize(
    ("tensors", "rows"),
    [
        ([1, 2], [np.int64(1), np.int64(2)]),
        (["a\0", "b"], ["a\0", "b"]),
        (np.array([b"a", b"bc"]), [b"a", b"bc"]),
        ([1, "a"], [1, "a"]),
        ([[1, 2], [3]], [np.array([1, 2]), np.array([3])]),
        ([{"a": 1}, {"a": 2}], [{"a": 1}, {"a": 2}]),
        (
            Pair([[1], []], range(2)),
            [Pair(np.array([1]), np.int64(0)), Pair(np.ones(0), np.int64(1))],
        ),
        (np.array([np.ones(1), np.ones(2)], object), [np.ones(1), np.ones(2)]),
        ([], []),
    ],
)
def test_from_tensor_slices_splits_lists_and_strings(tensors, rows):
    assert to_comparable(list(Dataset.from_tensor_slices(tensors))) == to_comparable(rows)


def test_torch_tensors_are_converted_to_numpy():
    torch = pytest.importorskip("torch")
    data = Dataset.from_tensor_slices(torch.arange(4)).map(lambda x: torch.full((2,), x))
    assert to_comparable(list(data.batch(4))) == to_comparable(
        [np.arange(4).repeat(2).reshape(4, 2)]
    )


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda rows: Dataset.from_tensor_slices(rows),
        lambda rows: Dataset.from_list(list(rows)),
        lambda rows: Dataset.from_tensor_slices(rows).cache(),
        lambda rows: Dataset.from_tensor_slices(rows).batch(3).cache().unbatch().shuffle(1),
        lambda rows: Dataset.from_generator(lambda: rows),
        lambda rows: Dataset.from_tensors(rows).unbatch(),
    ],
)
@pytest.mark.parametrize("width", [2, 5000])
def test_modifying_element_does_not_affect_source_or_later_epoch(make_dataset, width):
    rows = np.ones((6, width))
    for row in make_dataset(rows).repeat(3):
        assert (row == 1).all()
        row *= 2
    assert (rows == 1).all()


def test_generator_may_reuse_its_buffer():
    def generate_rows():
        buffer = np.zeros(1)
        for buffer[0] in range(4):
            yield {"x": buffer}

    (batch,) = Dataset.from_generator(generate_rows).batch(4)
    assert batch["x"].tolist() == [[0], [1], [2], [3]]


def test_generator_is_closed_with_iterator():
    def generate_numbers():
        try:
            yield from range(9)
        finally:
            closed.append(True)

    closed = []
    with iter(Dataset.from_generator(generate_numbers)) as iterator:
        next(iterator)
    assert closed


def test_generator_output_types_convert_and_validate_items():
    data = Dataset.from_generator(lambda: [([1], 2), ([1, 2], 3)], ("f4", "u1"), ([1], []))
    element, (error_type, message, _) = collect_outcomes(iter(data))
    assert element == to_comparable((np.ones(1, "f4"), np.uint8(2)))
    assert error_type is InvalidArgumentError
    assert "expected float32[1]" in message


def test_queue_failure_is_raised_once():
    queue = make_int_queue(9, 1, 2, 3)
    queue.fail(OSError("disk"))
    iterator = iter(Dataset.from_queue(queue).batch(2))
    assert next(iterator).tolist() == [1, 2]
    with pytest.raises(ProducerError):
        next(iterator)
    assert [batch.tolist() for batch in iterator] == [[3]]


@pytest.mark.parametrize(
    ("elements", "batch"),
    [
        ([0, 0.5], np.array([0, 0.5])),
        ([np.float32(1), np.float64(0.1)], np.array([1, 0.1])),
        ([True, np.int64(5)], np.array([1, 5])),
        ([[1, 2], [3, 4.5]], np.array([[1, 2], [3, 4.5]])),
        (
            [{"a": 1, "b": "x"}, {"b": "yy", "a": 2}],
            {"a": np.arange(1, 3), "b": np.array(["x", "yy"], object)},
        ),
    ],
)
def test_batch_promotes_dtypes(elements, batch):
    assert to_comparable(list(Dataset.from_list(elements).batch(2))) == to_comparable([batch])


def test_batch_spec_is_independent_of_previous_batch():
    elements = [0.5, 1.5, 1, 2, np.ones(2), np.ones(2), np.ones(3), np.ones(3)]
    expected = [np.array(elements[i : i + 2]) for i in range(0, 8, 2)]
    assert to_comparable(list(Dataset.from_list(elements).batch(2))) == to_comparable(expected)


def test_padded_batch_pads_lists_and_strings():
    elements = [{"ids": [], "words": ["a"]}, {"ids": [1, 2], "words": ["b", "c"]}]
    (batch,) = Dataset.from_list(elements).padded_batch(2, {"ids": 3, "words": [None]}, {"ids": -1})
    assert batch["ids"].tolist() == [[-1, -1, -1], [1, 2, -1]]
    assert batch["words"].tolist() == [["a", ""], ["b", "c"]]


def test_sparse_batch_infers_unknown_sizes_from_maximum():
    (batch,) = Dataset.from_list([[1], [], [2, 3]]).dense_to_sparse_batch(3, [None])
    assert to_comparable(batch.to_dense()) == to_comparable(np.array([[1, 0], [0, 0], [2, 3]]))


def test_pad_to_bucket_boundary_pads_only_first_axis():
    data = Dataset.from_list([np.ones((2, 80))])
    (batch,) = data.bucket_by_sequence_length(len, [5], [2, 2], pad_to_bucket_boundary=True)
    assert batch.shape == (1, 4, 80)


def test_seeded_shuffle_is_reproducible_and_varies_by_iteration():
    first, second = (make_range(30).shuffle(30, seed=1) for _ in range(2))
    orders = [list(first.map(int)) for _ in range(3)]
    assert orders == [list(second) for _ in range(3)]
    assert len(set(map(tuple, orders))) == 3
    assert all(sorted(order) == list(range(30)) for order in orders)


@pytest.mark.parametrize("reshuffles", [True, False])
def test_repeat_reshuffles_each_epoch_if_enabled(reshuffles):
    first, second = make_range(30).shuffle(30, None, reshuffles).repeat(2).batch(30)
    assert (first.tolist() != second.tolist()) == reshuffles


def test_shuffle_order_is_independent_of_block_lengths():
    sources = [
        make_range(3000),
        make_range(3000).map(int),
        Dataset.from_tensor_slices(np.arange(3000)),
        make_range(3000).batch(7).unbatch(),
        make_range(1000)
        .concatenate(make_range(1000, 2000).map(int))
        .concatenate(make_range(2000, 3000)),
        Dataset.from_generator(lambda: range(3000)).prefetch(9),
    ]
    orders = [
        np.concatenate(list(source.shuffle(100, seed=2).sample(0.9, seed=3).batch(size))).tolist()
        for source, size in zip(sources, itertools.cycle([1, 17, 2000]))
    ]
    assert all(order == orders[0] for order in orders)


def test_shuffle_keeps_components_aligned_and_is_uniform():
    rows = {"a": np.arange(4), "b": np.arange(4).repeat(300).reshape(4, -1), "c": list("0123")}
    counts = collections.Counter()
    for batch in Dataset.from_tensors(rows).unbatch().shuffle(3, seed=0).repeat(900).batch(4):
        assert batch["a"].tolist() == batch["b"][:, -1].tolist() == list(map(int, batch["c"]))
        counts[tuple(batch["a"])] += 1
    assert len(counts) == 3 * 3 * 2
    assert all(25 < count < 80 for count in counts.values())


def test_shuffle_with_unknown_cardinality_buffers_all_elements():
    data = make_range(50).filter(lambda x: x % 2).shuffle(tfq.data.UNKNOWN_CARDINALITY)
    assert sorted(data) == list(range(1, 50, 2))


def test_sample_from_datasets_continues_after_one_is_exhausted():
    data = Dataset.sample_from_datasets(
        [make_range(2), make_range(10, 13), make_range(20, 30)], [1, 1e-12, 0]
    )
    assert list(data) == [0, 1, 10, 11, 12]


def test_cache_is_filled_once_by_complete_iteration():
    calls = []
    data = make_range(5).map(lambda x: calls.append(x) or x).cache()
    assert list(data.take(2)) == [0, 1]
    assert list(data.repeat(3)) == list(range(5)) * 3
    assert len(calls) == 7


def test_cache_repeats_errors_in_later_iterations():
    data = make_range(5).map(fail_at_three).cache()
    assert collect_outcomes(iter(data)) == collect_outcomes(iter(data))


@pytest.mark.parametrize(
    ("make_dataset", "name"),
    [
        (lambda d: d.map(fail_at_three), "map(fail_at_three)"),
        (lambda d: d.map(fail_at_three, name="decode", workers=2), "decode"),
        (lambda d: d.filter(fail_at_three).named("valid"), "valid"),
        (lambda d: d.flat_map(lambda x: make_range(int(fail_at_three(x)))), "flat_map(<lambda>)"),
        (
            lambda d: d.bucket_by_sequence_length(fail_at_three, [], [1]),
            "bucket_by_sequence_length(fail_at_three)",
        ),
    ],
)
def test_error_keeps_type_and_names_stage_and_element(make_dataset, name):
    with pytest.raises(ZeroDivisionError) as raised:
        list(make_dataset(make_range(9)).shuffle(2).batch(2).prefetch(1))
    assert raised.value.__notes__ == [f"in dataset stage {name!r}, element 3"]


def test_ignore_errors_drops_only_failed_element(caplog):
    data = (
        make_range(7)
        .map(lambda x: (fail_at_three(x), x)[1])
        .batch(4)
        .ignore_errors(log_warning=True)
    )
    iterator = iter(data)
    with caplog.at_level(logging.WARNING):
        assert [batch.tolist() for batch in iterator] == [[0, 1, 2, 4], [5, 6]]
    assert iterator.ignored_errors == 1
    assert "element 3" in caplog.text


def test_stop_iteration_in_function_raises_runtime_error():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(make_range(3).map(lambda _: next(iter(()))))


def test_repeat_ends_if_epoch_has_only_errors():
    assert list(make_range(3, 4).map(fail_at_three).repeat().ignore_errors()) == []


@pytest.mark.parametrize(("start", "step"), [(2**63 - 1, 1), (-(2**63), -1)])
def test_counter_starts_at_int64_limit(start, step):
    assert next(iter(Dataset.counter(np.int64(start), step))) == start


@pytest.mark.parametrize(
    ("make_dataset", "message"),
    [
        (lambda: Dataset.from_tensor_slices((np.ones(2), np.ones(3))), "same first dimension"),
        (lambda: Dataset.from_tensor_slices(3), "first dimension"),
        (lambda: Dataset.from_generator(iter([1])), "must be a function"),
        (lambda: make_range(0, 5, 0), "step"),
        (lambda: make_range(300, output_type="uint8"), "out of range"),
        (lambda: Dataset.counter(2**63), "out of range for int64"),
        (lambda: Dataset.counter(-(2**63) - 1, -1), "out of range for int64"),
        (lambda: make_range(3).enumerate(2**63), "out of range for int64"),
        (lambda: make_range(3).batch(0), "at least 1"),
        (lambda: make_range(3).shuffle(0), "at least 1"),
        (lambda: make_range(3).shard(2, 2), r"in \[0, 2\)"),
        (lambda: make_range(3).take(-2), "at least 0"),
        (lambda: make_range(3).sample(float("nan")), "rate"),
        (lambda: make_range(3).map(3), "callable"),
        (lambda: make_range(3).map(abs, 2, workers=2), "not both"),
        (lambda: make_range(3).map(abs, seed=2), "rng"),
        (lambda: make_range(3).map(abs, processes=4), "workers"),
        (lambda: make_range(3).flat_map(lambda x: [x]), "must be a tfqueues Dataset"),
        (lambda: make_range(3).unbatch(), "first dimension"),
        (lambda: make_range(3).scan(0, lambda s, x: s), "new_state"),
        (lambda: make_range(3).bucket_by_sequence_length(len, [4, 2], [1, 1, 1]), "increase"),
        (lambda: make_range(3).padded_batch(2, [4]), "cannot be padded"),
        (lambda: make_range(3).batch(3).dense_to_sparse_batch(2, [2]), "does not fit"),
        (lambda: Dataset.sample_from_datasets([make_range(1)], [-1]), "weights"),
        (lambda: Dataset.choose_fastest([make_range(1), make_range(2)]), "differ"),
        (lambda: Dataset.zip(make_range(1), [1]), "must be a tfqueues Dataset"),
        (
            lambda: make_range(3).assert_next(["Map", "batch"]).map(abs).take(1),
            r"\['map', 'take'\]",
        ),
        (lambda: make_range(3).assert_next(["map"]), "assert_next"),
    ],
)
def test_invalid_argument_is_rejected(make_dataset, message):
    with pytest.raises((TypeError, InvalidArgumentError), match=message):
        list(make_dataset())


def test_assert_next_accepts_matching_stages():
    assert (
        len(list(make_range(4).assert_next(["Map", "PaddedBatch"]).map(abs).padded_batch(2))) == 2
    )


def test_range_supports_64_bit_extremes():
    assert list(make_range(2**63 - 1, -(2**63), -(2**63))) == [2**63 - 1, -1]
    assert list(make_range(2**64 - 2, 2**64, output_type="uint64")) == [2**64 - 2, 2**64 - 1]


def test_len_is_compatible_with_tqdm():
    tqdm = pytest.importorskip("tqdm").tqdm
    assert tqdm(make_range(10).batch(3), disable=True).total == 4
    assert list(tqdm(make_range(4).filter(bool), disable=True)) == [1, 2, 3]
    with pytest.raises(TypeError, match="infinite"):
        len(make_range(1).repeat())


def test_feed_and_session_accept_dataset():
    queue = make_int_queue(4)
    with tfq.feed(queue, make_range(5)):
        assert list(queue) == list(range(5))
    with tfq.Session(np.sum) as session:
        assert list(session.stream(make_range(6).batch(2))) == [1, 5, 9]
    assert iter(make_range(1)).device == tfq.Device("cpu")


@dataclass(frozen=True, eq=False)
class FakeFileSource(Stage):
    kind = "files"
    numbers: tuple

    def fuse(self):
        return TensorSlices([10 * file + row for file in self.numbers for row in range(3)]).fuse()

    def shard_files(self, count, index):
        return FakeFileSource(self.numbers[index::count]) if len(self.numbers) >= count else None


def list_shards(data, count, policy="auto"):
    return [np.hstack(list(data.auto_shard(count, i, policy))).tolist() for i in range(count)]


def test_auto_shard_prefers_sharding_by_file():
    data = Dataset(FakeFileSource((0, 1, 2))).map(abs).cache().batch(2)
    assert list_shards(data, 2) == [[0, 1, 2, 20, 21, 22], [10, 11, 12]]
    assert list_shards(data, 2, "data") == [[0, 1, 11, 12, 22], [2, 10, 20, 21]]
    assert list_shards(data, 4) == [[0, 1, 22], [2, 10], [11, 12], [20, 21]]
    assert list_shards(data.take(2), 2) == [[0, 1], [2, 10]]
    assert list_shards(make_range(3).flat_map(lambda f: make_range(10 * f, 10 * f + 2)), 2) == [
        [0, 1, 20, 21],
        [10, 11],
    ]
    with pytest.raises(InvalidArgumentError, match="at least 4 files"):
        list_shards(data, 4, "file")


def test_auto_shard_is_disjoint_after_unseeded_shuffle():
    parts = [list(make_range(40).shuffle(40).batch(3).auto_shard(3, i).unbatch()) for i in range(3)]
    assert sorted(itertools.chain(*parts)) == list(range(40))
    with pytest.raises(InvalidArgumentError, match="overlap"):
        make_range(40).shuffle(40).take(9).auto_shard(2, 0)


def test_shards_of_seeded_dataset_are_disjoint_in_every_iteration():
    data = make_range(40).shuffle(40, seed=0)
    next(iter(data))
    parts = [data.auto_shard(3, index) for index in range(3)]
    first, second = ([list(part) for part in parts] for _ in range(2))
    assert first != second
    assert sorted(itertools.chain(*first)) == sorted(itertools.chain(*second)) == list(range(40))


def test_invalid_branch_is_rejected_before_reading_input():
    with pytest.raises(TypeError, match="branch's result must be a tfqueues Dataset"):
        make_range(50).choose_fastest_branch([repr, lambda data: data])


def test_dataset_methods_write_and_parse_record_files(tmp_path):
    pytest.importorskip("fsspec")
    for file in range(2):
        examples = make_range(3 * file, 3 * file + 3).map(lambda n: {"ids": np.arange(n) + 1})
        assert examples.write_tfrecord(tmp_path / f"{file}.tfrecord") == 3
    records = Dataset.list_files(tmp_path / "*").interleave(tfq.data.TFRecordDataset)
    parsed = records.parse_example({"ids": tfq.records.VarLenFeature("int64")}).batch(3)
    (batch,) = parsed.auto_shard(2, 0)
    assert batch["ids"].to_dense().tolist() == [[0, 0], [1, 0], [1, 2]]


def test_choose_fastest_stops_reading_slow_datasets():
    def make_slow_branch(data):
        return data.map(lambda x: slow_calls.append(x) or x).sleep(20_000)

    for make_dataset in (
        lambda: Dataset.choose_fastest(
            [make_slow_branch(make_range(50)), make_range(50), make_slow_branch(make_range(50))], 3
        ),
        lambda: make_range(50).choose_fastest_branch(
            [make_slow_branch, lambda d: d, make_slow_branch], num_elements_per_branch=3
        ),
    ):
        slow_calls = []
        assert list(make_dataset()) == list(range(50))
        assert len(slow_calls) == 6


def test_deserialize_rebuilds_pipeline():
    offset = 5
    data = (
        make_range(20).map(lambda x: x + offset, 2).cache().shuffle(5).with_thread_pool(2).batch(3)
    )
    restored = Dataset.deserialize(data.serialize())
    assert collect_outcomes(iter(restored)) == collect_outcomes(iter(data))
    for unserializable in data.non_serializable().take(1), Dataset.from_queue(make_int_queue(1)):
        with pytest.raises(FailedPreconditionError, match="serializ"):
            unserializable.serialize()
    assert len(list(data.non_serializable())) == 7
    for corrupt_data in b"junk", data.serialize()[:-9]:
        with pytest.raises(InvalidArgumentError):
            Dataset.deserialize(corrupt_data)


def test_stats_stages_record_latency_and_bytes():
    aggregator = StatsAggregator()
    data = make_range(4).map(lambda n: (np.zeros(n, "f4"), b"ab")).sleep(2000).latency_stats("wait")
    assert len(list(data.bytes_produced_stats("size").set_stats_aggregator(aggregator, "a"))) == 4
    assert len(list(data)) == 4
    wait, size = aggregator.summary()["a/wait"], aggregator.summary()["a/size"]
    assert (wait.count, size.count, size.total, size.smallest, size.largest) == (4, 4, 32, 2, 14)
    assert size.buckets == {2: 1, 8: 1, 16: 2}
    assert wait.smallest >= 0.002


def test_statistics_are_written_to_tensorboard(tmp_path, monkeypatch):
    # This marker module makes TensorBoard skip its import of TensorFlow, which takes seconds.
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", types.ModuleType("notf"))
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    aggregator = StatsAggregator()
    with pytest.importorskip("torch.utils.tensorboard").SummaryWriter(tmp_path) as writer:
        aggregator.set_summary_writer(writer, every=2)
        list(make_range(5).bytes_produced_stats("size").set_stats_aggregator(aggregator))
    scalars = events.EventAccumulator(str(tmp_path)).Reload().Scalars("size")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(2, 8), (4, 8)]


@pytest.mark.skipif(not has_gil(), reason="each live thread counts for hundreds of KB")
@run_in_forked_process
def test_memory_is_bounded_across_epochs():
    data = make_range(20).interleave(
        lambda x: make_range(5).map(lambda y: np.ones(99) * fail_at_three(y)), 2, 1, 2
    )
    iterator = iter(data.ignore_errors().shuffle(9).map(abs, 2).repeat().batch(80))
    tracemalloc.start()
    try:
        sizes = []
        for _ in range(2):
            collections.deque(itertools.islice(iterator, 15), 0)
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 200_000


@pytest.mark.parametrize("other", [0.5, np.uint64(3)])
@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: {"id": np.array([value])}])
def test_batch_rejects_promotion_that_rounds_an_integer(other, wrap):
    def make_batches(value):
        return Dataset.from_generator(lambda: [wrap(value), wrap(other)]).batch(2)

    assert len(list(make_batches(2**60))) == 1
    with pytest.raises(InvalidArgumentError, match=f"cannot represent {2**60 + 1} exactly"):
        list(make_batches(2**60 + 1))
