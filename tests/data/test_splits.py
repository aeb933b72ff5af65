"""`shard`, `auto_shard`, `take` and `skip` yield every element once, or raise an error."""

import itertools
import time

import numpy as np
import pytest
from support.queues import make_int_queue

from tfqueues.data import Dataset
from tfqueues.errors import InvalidArgumentError

make_range = Dataset.range
ALL_ELEMENTS = list(range(60))


def flatten_elements(*datasets):
    return [int(value) for part in datasets for element in part for value in np.ravel(element)]


def sleep_randomly(element):
    time.sleep(np.random.default_rng().random() / 2000)
    return element


def make_block(index):
    return make_range(10 * index, 10 * index + 10)


def make_shuffled_block(index):
    return make_block(index).shuffle(10)


VARYING_PIPELINES = {
    "shuffle": lambda: make_range(60).shuffle(60),
    "seeded shuffle": lambda: make_range(60).shuffle(60, seed=1),
    "two shuffles": lambda: make_range(60).shuffle(60, seed=1).shuffle(7),
    "fixed shuffle order": lambda: make_range(60).shuffle(60, reshuffle_each_iteration=False),
    "later stages": lambda: make_range(60).shuffle(60).map(abs).batch(4).prefetch(1),
    "cache": lambda: make_range(60).shuffle(60).cache(),
    "concatenate": lambda: make_range(30).shuffle(30).concatenate(make_range(30, 60).shuffle(30)),
    "sample_from_datasets": lambda: Dataset.sample_from_datasets(
        [make_range(25), make_range(25, 60)]
    ),
    "unordered map": lambda: make_range(60).map(sleep_randomly, 4, deterministic=False),
    "unordered interleave": lambda: make_range(6).interleave(
        lambda index: make_block(index).map(sleep_randomly), 3, 1, 3, deterministic=False
    ),
    "inner shuffle": lambda: make_range(2).flat_map(
        lambda n: make_range(30 * n, 30 * n + 30).shuffle(30)
    ),
}


@pytest.mark.parametrize("method", [Dataset.shard, Dataset.auto_shard])
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("name", VARYING_PIPELINES)
def test_shards_partition_every_epoch(name, is_shared, method):
    make_dataset = VARYING_PIPELINES[name]
    datasets = [make_dataset()] * 3 if is_shared else [make_dataset() for _ in range(3)]
    shards = [method(dataset, 3, index) for index, dataset in enumerate(datasets)]
    for _ in range(2):
        assert sorted(flatten_elements(*shards)) == ALL_ELEMENTS


def test_shards_ignore_cache_filled_out_of_order():
    datasets = [VARYING_PIPELINES["unordered map"]().cache() for _ in range(2)]
    assert sorted(flatten_elements(*datasets)) == sorted(ALL_ELEMENTS * 2)
    assert [list(dataset.shard(2, index)) for index, dataset in enumerate(datasets)] == [
        ALL_ELEMENTS[::2],
        ALL_ELEMENTS[1::2],
    ]


def test_shards_of_unseeded_file_names_are_disjoint(tmp_path):
    for index in range(12):
        (tmp_path / str(index)).touch()
    shards = [Dataset.list_files(tmp_path / "*").shard(3, index) for index in range(3)]
    assert sorted(itertools.chain(*shards)) == sorted(map(str, tmp_path.iterdir()))


def test_shard_created_for_each_epoch_is_reshuffled():
    shuffled = make_range(60).shuffle(60, seed=1)
    reference = make_range(60).shuffle(60, seed=1)
    for _ in range(3):
        assert list(shuffled.shard(2, 1)) == list(reference)[1::2]


def test_random_values_do_not_affect_shard_positions():
    dataset = Dataset.zip(make_range(9).map(lambda n, rng: n), Dataset.random()).shard(3, 1)
    assert [number for number, _ in dataset] == [1, 4, 7]


@pytest.mark.parametrize("method", [Dataset.shard, Dataset.auto_shard])
@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda: make_range(9).shuffle(9).enumerate(),
        lambda: Dataset.choose_from_datasets(
            [make_range(9), make_range(9)], Dataset.random().map(lambda n: n % 2)
        ),
    ],
)
def test_unshardable_unseeded_order_is_rejected(make_dataset, method):
    with pytest.raises(InvalidArgumentError, match="seed=None"):
        method(make_dataset(), 2, 0)


@pytest.mark.parametrize("method", [Dataset.shard, Dataset.auto_shard])
def test_sharding_queue_is_rejected_without_dequeuing(method):
    queue = make_int_queue(9, 1, 2, 3)
    queue.close()
    with pytest.raises(InvalidArgumentError, match="from_queue"):
        method(Dataset.from_queue(queue).map(abs).batch(2), 2, 0)
    with pytest.raises(InvalidArgumentError, match="reads a queue"):
        method(Dataset.from_generator(lambda: queue), 2, 0)
    inner_queue = make_range(1).flat_map(lambda _: Dataset.from_queue(queue)).ignore_errors()
    with pytest.raises(InvalidArgumentError, match="from_queue"):
        list(method(inner_queue, 2, 0))
    assert len(queue) == 3


SPLITS = [
    (lambda dataset: dataset.take(20), lambda dataset: dataset.skip(20)),
    (lambda dataset: dataset.map(abs).take(20), lambda dataset: dataset.prefetch(1).skip(20)),
    (lambda dataset: dataset.take(20), lambda dataset: dataset.batch(10).skip(2)),
    (lambda dataset: dataset.batch(7).unbatch().take(20), lambda dataset: dataset.skip(20)),
    (lambda dataset: dataset.take(20).repeat(), lambda dataset: dataset.skip(10).skip(20).take(5)),
]


@pytest.mark.parametrize("name", ["shuffle", "seeded shuffle", "unordered map"])
@pytest.mark.parametrize("split", SPLITS + [split[::-1] for split in SPLITS])
def test_splitting_varying_order_is_rejected(name, split):
    dataset = VARYING_PIPELINES[name]()
    select_first, select_second = split
    next(iter(select_first(dataset)))
    with pytest.raises(InvalidArgumentError, match="would overlap"):
        select_second(dataset)


def select_fold(dataset, is_validation):
    pairs = dataset.enumerate().filter(lambda index, _: (index % 4 == 0) == is_validation)
    return pairs.map(lambda _, element: element)


@pytest.mark.parametrize("name", ["shuffle", "seeded shuffle", "unordered map"])
def test_splitting_varying_order_by_index_is_rejected(name):
    dataset = VARYING_PIPELINES[name]()
    for _ in range(2):  # The same selection, and a selection by value, are no split.
        assert len(list(select_fold(dataset, True))) == 15
        assert len(list(dataset.enumerate().filter(lambda _, element: element < 9))) == 9
    with pytest.raises(InvalidArgumentError, match=r"enumerate split .* would overlap"):
        select_fold(dataset, False)


def test_splitting_shuffled_file_names_is_rejected(tmp_path):
    (tmp_path / "a").touch()
    names = Dataset.list_files(tmp_path / "*")
    names.take(1)
    with pytest.raises(InvalidArgumentError, match="'list_files' changes"):
        names.skip(1)


def test_splitting_shuffled_inner_datasets_is_rejected():
    dataset = make_range(6).flat_map(make_shuffled_block)
    head = dataset.take(15)
    assert len(list(head)) == 15
    with pytest.raises(InvalidArgumentError, match="would overlap"):
        list(dataset.skip(15))


@pytest.mark.parametrize(
    "make_dataset",
    [
        VARYING_PIPELINES["fixed shuffle order"],
        VARYING_PIPELINES["cache"],
        lambda: make_range(60).map(lambda n, rng: n),
        lambda: make_range(6).flat_map(make_block),
    ],
)
def test_fixed_order_splits_identically_in_every_epoch(make_dataset):
    dataset = make_dataset()
    validation, training = dataset.take(15), dataset.skip(15).shuffle(45)
    validation_elements = flatten_elements(validation)
    for _ in range(2):
        assert sorted(validation_elements + flatten_elements(training)) == ALL_ELEMENTS
    folds = select_fold(dataset, True), select_fold(dataset, False)
    assert sorted(flatten_elements(*folds)) == ALL_ELEMENTS


def test_overlapping_selections_follow_reshuffled_order():
    shuffled, reference = make_range(60).shuffle(60, seed=1), make_range(60).shuffle(60, seed=1)
    assert list(shuffled.take(30)) == list(reference)[:30]
    assert list(shuffled.take(40)) == list(reference)[:40]
    assert list(shuffled.skip(10).take(5)) == list(reference)[10:15]
    infinite = make_range(60).shuffle(60).repeat()
    assert len(list(infinite.take(1))) == len(list(infinite.skip(100).take(1))) == 1
