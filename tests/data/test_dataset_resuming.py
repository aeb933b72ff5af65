"""A dataset iterator resumes exactly from the state at any position."""

import collections
import dataclasses
import threading

import numpy as np
import pytest
from support.datasets import check_resumes, collect_outcomes, to_comparable
from support.queues import make_int_queue
from support.scripts import run_script
from support.waiting import wait_until

import tfqueues as tfq
from tfqueues.data import Dataset, Reducer, StatsAggregator
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError

Pair = collections.namedtuple("Pair", ["left", "right"])


@dataclasses.dataclass
class Box:
    content: int


class ElementError(Exception):
    def __init__(self, number, *, location):
        super().__init__(f"{number} in {location}")


class Countdown:
    def __init__(self):
        self.remaining_count = 12

    def __iter__(self):
        return self

    def __next__(self):
        if not self.remaining_count:
            raise StopIteration
        self.remaining_count -= 1
        return self.remaining_count

    def state_dict(self):
        return {"remaining_count": self.remaining_count}

    def load_state_dict(self, state):
        self.remaining_count = state["remaining_count"]


def fail_periodically(x):
    if x % 5 == 3:
        raise ElementError(x, location="here")
    return x


def add_noise(x, rng):
    return x + rng.random()


def scale_in_place(example):
    example["x"] *= 2
    return example


def make_table():
    return Dataset.from_tensor_slices(
        {"x": np.arange(40.0).reshape(20, 2), "name": [f"n{i}" for i in range(20)]}
    )


def make_ragged():
    return Dataset.from_list([np.arange(i * 7 % 9) for i in range(20)])


def make_inner_dataset(x):
    return Dataset.range(10 * x, 10 * x + x % 4).shuffle(3)


def generate_letters():
    yield from "abcdefgh"


make_range = Dataset.range
PIPELINES = {
    "range": lambda workers: make_range(3, 30, 4),
    "random": lambda workers: Dataset.random().take(9),
    "slices": lambda workers: make_table().shuffle(7).repeat(2).batch(3),
    "fixed shuffle order": lambda workers: (
        make_range(6).shuffle(6, reshuffle_each_iteration=False).repeat(3)
    ),
    "shuffled columns": lambda workers: make_table().batch(6).unbatch().shuffle(5).batch(4, True),
    "shuffled objects": lambda workers: (
        make_range(12)
        .map(lambda x: {1: Pair(Box(int(x)), [b"x", None, 2**70, 1j])}, workers)
        .shuffle(4)
    ),
    "map": lambda workers: (
        make_range(15).map(add_noise, workers).repeat(2).batch(4).prefetch(workers)
    ),
    "map in place": lambda workers: make_table().map(scale_in_place, workers).prefetch(3 * workers),
    "errors": lambda workers: (
        make_range(20)
        .map(fail_periodically, workers)
        .shuffle(3)
        .map(add_noise, workers)
        .batch(3)
        .prefetch(workers)
    ),
    "ignore_errors": lambda workers: (
        make_range(20).map(fail_periodically, workers).ignore_errors().batch(3)
    ),
    "filter": lambda workers: (
        make_range(30).filter(lambda x: fail_periodically(x) % 2).take_while(lambda x: x < 22)
    ),
    "strides": lambda workers: (
        make_range(60).map(int, workers).skip(3).shard(3, 1).take(12).sample(0.7)
    ),
    "scan": lambda workers: (
        make_range(12).scan(np.zeros(2), lambda state, x: (state + x, state)).batch(2)
    ),
    "unique": lambda workers: make_range(30).map(lambda x: (x * x % 11, "a"), workers).unique(),
    "flat_map": lambda workers: make_range(9).flat_map(make_inner_dataset).repeat(2),
    "interleave": lambda workers: (
        make_range(14).map(fail_periodically).interleave(make_inner_dataset, 3, 2, workers)
    ),
    "interleave in batches": lambda workers: (
        make_range(7)
        .interleave(lambda x: make_range(x * 5).map(fail_periodically), 3, 1, workers)
        .ignore_errors()
        .batch(7)
    ),
    "zip": lambda workers: Dataset.zip(
        {"a": make_range(20).map(fail_periodically, workers), "b": make_table()}
    ).enumerate(),
    "concatenate": lambda workers: (
        make_range(4).concatenate(make_range(5).map(add_noise, workers)).repeat(2)
    ),
    "choose": lambda workers: Dataset.choose_from_datasets(
        [make_range(3), make_table()], make_range(2).repeat(8), False
    ),
    "sample": lambda workers: Dataset.sample_from_datasets(
        [make_range(5), make_range(9).map(fail_periodically, workers)], [1, 2]
    ),
    "cache": lambda workers: make_range(6).map(add_noise, workers).shuffle(6).cache().repeat(3),
    "padded_batch": lambda workers: make_ragged().shuffle(5).padded_batch(3),
    "buckets": lambda workers: make_ragged().bucket_by_sequence_length(len, [3, 6], [2, 3, 4]),
    "windows": lambda workers: make_range(20).group_by_window(
        lambda x: x % 3, lambda k, dataset: dataset.shuffle(2), 3
    ),
    "reducer": lambda workers: make_range(20).group_by_reducer(
        lambda x: fail_periodically(x) % 4,
        Reducer(lambda key: 0, lambda state, x: state + x, lambda state: state),
    ),
    "sliding": lambda workers: make_range(20).map(fail_periodically).sliding_window_batch(2, 4, 2),
    "overlapping": lambda workers: make_table().sliding_window_batch(4, 2),
    "rebatch": lambda workers: make_table().batch(7).rebatch([2, 3]),
    "sparse": lambda workers: (
        make_ragged().dense_to_sparse_batch(3, [9]).prefetch(workers).rebatch(2)
    ),
    "fastest": lambda workers: Dataset.choose_fastest(
        [make_range(9), make_range(9).map(abs, workers)], 3
    ),
    "fastest branch": lambda workers: make_range(30).choose_fastest_branch(
        [
            lambda dataset: dataset.map(abs, workers).batch(2),
            lambda dataset: dataset.batch(2).map(abs, workers),
        ],
        2,
        1,
        3,
    ),
    "replayed generator": lambda workers: Dataset.from_generator(
        generate_letters, replay=True
    ).prefetch(workers),
    "stateful iterator": lambda workers: (
        Dataset.from_generator(Countdown).map(add_noise, workers).repeat(2)
    ),
    "diagnostics": lambda workers: (
        make_range(6)
        .sleep(1)
        .latency_stats("t")
        .set_stats_aggregator(StatsAggregator())
        .with_thread_pool(2)
    ),
}


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("name", PIPELINES)
def test_resumes_at_every_step_with_any_worker_count(name, workers):
    make_dataset = PIPELINES[name]
    resume_factories = [lambda count=count: make_dataset(count) for count in (0, 1, 4)]
    assert len(check_resumes(lambda: make_dataset(workers), *resume_factories)) > 2


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda: make_range(30).map(fail_periodically, 4, deterministic=False),
        lambda: make_range(6).interleave(
            lambda x: make_range(9 * x, 10 * x), 3, 1, 3, deterministic=False
        ),
    ],
)
def test_unordered_pipeline_resumes_without_duplicates_or_gaps(make_dataset):
    outcomes = check_resumes(make_dataset, ordered=False)
    assert sorted(map(repr, outcomes)) == sorted(map(repr, collect_outcomes(iter(make_dataset()))))


def test_resumes_from_file_in_new_process(tmp_path):
    script = """
        import sys, numpy as np, tfqueues as tfq
        data = tfq.data.Dataset.from_tensor_slices((np.arange(30), [b"a", b"b"] * 15))
        data = data.shuffle(9).map(lambda x, s, rng: (x + rng.integers(9), s), workers={workers})
        batches = iter(data.repeat(2).shuffle(4).batch(4).prefetch(2))
        if {workers} == 2:
            for _ in range(6):
                next(batches)
            tfq.save({path!r}, batches.state_dict())
        else:
            batches.load_state_dict(tfq.load({path!r}))
        print(list(batches))
    """
    path = str(tmp_path / "state.npz")
    first, second = (run_script(script.format(workers=workers, path=path)) for workers in (2, 0))
    assert first.stdout.count("array") == 18, first.stderr
    assert second.stdout == first.stdout, second.stderr


@pytest.mark.parametrize("seed", [None, 5])
def test_later_iterations_continue_from_loaded_state(seed):
    first, second = (make_range(20).shuffle(20, seed) for _ in range(2))
    list(first)
    iterator = iter(first)
    iter(second).load_state_dict(iterator.state_dict())
    assert list(second) == list(first) != list(iterator)


def test_seekable_sources_do_not_replay():
    inputs = []
    data = Dataset.range(10**15).skip(10**14).map(lambda x: inputs.append(x) or x)
    iterator = iter(data)
    for _ in range(5):
        next(iterator)
    inputs.clear()
    resumed = iter(data)
    resumed.load_state_dict(iterator.state_dict())
    assert [next(resumed)] == inputs == [10**14 + 5]


def test_shuffled_slices_are_saved_as_indices(tmp_path):
    images = np.zeros((200, 256, 256), np.uint8)
    iterator = iter(Dataset.from_tensor_slices(images).shuffle(150).batch(8))
    next(iterator)
    tfq.save(tmp_path / "state", iterator.state_dict())
    assert (tmp_path / "state").stat().st_size < images[0].nbytes


def test_state_includes_prefetched_elements_and_keeps_buffer_bounded():
    computed = []
    iterator = iter(make_range(100).map(lambda x: computed.append(x) or x).prefetch(4))
    for _ in range(20):
        next(iterator)
        state = iterator.state_dict()
    wait_until(lambda: len(computed) > 21)
    assert len(computed) <= 20 + 4 + 2
    iterator.load_state_dict(state)
    assert list(iterator) == list(range(20, 100))


def test_state_can_be_loaded_twice():
    iterator = iter(
        make_table().batch(20).unbatch().map(scale_in_place).shuffle(5).map(scale_in_place)
    )
    next(iterator)
    state = iterator.state_dict()
    remaining = collect_outcomes(iterator)
    for _ in range(2):
        iterator.load_state_dict(state)
        assert collect_outcomes(iterator) == remaining


@pytest.mark.parametrize(
    "make_other_dataset",
    [
        lambda: make_range(21).shuffle(5, 1).map(lambda x: x + 1).batch(2),
        lambda: make_range(20).shuffle(5, 2).map(lambda x: x + 1).batch(2),
        lambda: make_range(20).shuffle(5, 1).map(lambda x: x + 2).batch(2),
        lambda: make_range(20).shuffle(5, 1).map(lambda x: x + 1).batch(3),
        lambda: make_range(20).shuffle(5, 1).map(lambda x: x + 1),
    ],
)
def test_state_of_another_pipeline_is_rejected_without_side_effects(make_other_dataset):
    state = iter(make_range(20).shuffle(5, 1).map(lambda x: x + 1).batch(2)).state_dict()
    data, reference = make_other_dataset(), make_other_dataset()
    iterator = iter(data)
    first = to_comparable(next(iterator))
    with pytest.raises(InvalidArgumentError, match="another pipeline"):
        iterator.load_state_dict(state)
    assert [first, *collect_outcomes(iterator)] == collect_outcomes(iter(reference))
    assert collect_outcomes(iter(data)) == collect_outcomes(iter(reference))


def test_state_of_different_data_is_rejected():
    state = iter(Dataset.from_tensor_slices(np.arange(100))).state_dict()
    with pytest.raises(InvalidArgumentError, match="another pipeline"):
        iter(Dataset.from_tensor_slices(np.arange(100) + 1)).load_state_dict(state)


@pytest.mark.parametrize("corrupt_state", [lambda state: state["stages"].pop("cursor"), dict.clear])
def test_corrupt_state_is_rejected(corrupt_state):
    iterator = iter(make_range(3))
    state = iterator.state_dict()
    next(iterator)
    corrupt_state(state)
    with pytest.raises(InvalidArgumentError, match=r"corrupt|not a state"):
        iterator.load_state_dict(state)
    assert list(iterator) == [1, 2]


@pytest.mark.parametrize(
    ("make_dataset", "reason"),
    [
        (lambda: Dataset.from_generator(generate_letters), "replay=True"),
        (lambda: Dataset.from_generator(lambda: iter("abc")), "replay=True"),
        (
            lambda: make_range(2).flat_map(lambda _: Dataset.from_generator(generate_letters)),
            "replay=True",
        ),
        (lambda: Dataset.from_queue(make_int_queue(3, 1, 2)).prefetch(5), "from_queue"),
        (lambda: make_range(5).map(lambda _: threading.Lock()).shuffle(3), "holds a lock"),
    ],
)
def test_unresumable_pipeline_raises_on_state_dict_and_continues(make_dataset, reason):
    with iter(make_dataset()) as iterator:
        next(iterator)
        with pytest.raises(FailedPreconditionError, match=reason):
            iterator.state_dict()
        assert next(iterator) is not None


def test_state_dict_raises_after_interrupt_inside_stage():
    def interrupt(x):
        if x == 5 and not interrupted:
            interrupted.append(x)
            raise KeyboardInterrupt
        return x

    interrupted = []
    iterator = iter(make_range(8).map(interrupt).batch(4))
    next(iterator)
    state = iterator.state_dict()
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    with pytest.raises(FailedPreconditionError, match="interrupted"):
        iterator.state_dict()
    iterator.load_state_dict(state)
    assert next(iterator).tolist() == [4, 5, 6, 7]
