"""Random pipelines with failing elements have the same outcomes for any workers and restarts."""

import random

import numpy as np
import pytest
from support.datasets import check_resumes, collect_outcomes

from tfqueues.data import Dataset


def fail_periodically(x):
    if x % 7 == 5:
        raise ValueError(int(x))
    return x


def make_inner_dataset(x):
    return Dataset.range(x % 5).map(lambda y: fail_periodically(x + y)).shuffle(2, seed=1)


def make_random_pipeline(structure_rng, tuning_rng, depth=0):
    """`structure_rng` chooses what affects the output, and `tuning_rng` what must not."""
    numbers = np.arange(structure_rng.randrange(14))
    data = structure_rng.choice(
        [
            Dataset.range(len(numbers)),
            Dataset.from_tensor_slices(numbers),
            Dataset.from_list(numbers),
            Dataset.from_generator(lambda: numbers, replay=True),
        ]
    )

    def make_second_input():
        return (
            make_random_pipeline(structure_rng, tuning_rng, depth + 1)
            if depth < 2
            else Dataset.range(9)
        )

    stages = [
        lambda d, a, b, workers: d.map(fail_periodically, workers),
        lambda d, a, b, workers: d.map(lambda x, rng: x + rng.integers(9), workers, seed=a),
        lambda d, a, b, workers: d.shuffle(a + b, a),
        lambda d, a, b, workers: d.repeat(b),
        lambda d, a, b, workers: d.batch(a).unbatch(),
        lambda d, a, b, workers: d.batch(a, b == 1).map(np.sum, workers),
        lambda d, a, b, workers: d.prefetch(2 * workers),
        lambda d, a, b, workers: d.take(4 * a),
        lambda d, a, b, workers: d.skip(b),
        lambda d, a, b, workers: d.shard(b, b - 1),
        lambda d, a, b, workers: d.sample(0.8, a),
        lambda d, a, b, workers: d.filter(lambda x: x % 3),
        lambda d, a, b, workers: d.interleave(
            make_inner_dataset, a, b, workers, prefetch_input_elements=workers
        ),
        lambda d, a, b, workers: d.ignore_errors(),
        lambda d, a, b, workers: d.cache(),
        lambda d, a, b, workers: Dataset.zip(d, make_second_input()).map(np.add, workers),
        lambda d, a, b, workers: d.concatenate(make_second_input()),
        lambda d, a, b, workers: Dataset.sample_from_datasets([d, make_second_input()], seed=a),
        lambda d, a, b, workers: d.sliding_window_batch(b, a).map(np.sum),
        lambda d, a, b, workers: d.group_by_window(lambda x: x % 2, lambda _, window: window, a),
        lambda d, a, b, workers: d.scan(0, lambda s, x: (s + x, s + x)),
        lambda d, a, b, workers: d.bucket_by_sequence_length(
            lambda x: x % 4, [2], [a, b]
        ).unbatch(),
    ]
    for _ in range(structure_rng.randint(1, 2 if depth else 5)):
        settings = (
            structure_rng.randint(1, 4),
            structure_rng.randint(1, 3),
            tuning_rng.choice([0, 1, 3]),
        )
        data = structure_rng.choice(stages)(data, *settings)
    return data


@pytest.mark.parametrize("seed", range(60))
def test_worker_count_and_resuming_do_not_change_outcomes(seed, frequent_switches):
    def make_factory(tuning_seed):
        return lambda: make_random_pipeline(random.Random(seed), random.Random(tuning_seed)).take(
            30
        )

    assert check_resumes(make_factory(0), make_factory(1), make_factory(2)) == collect_outcomes(
        iter(make_factory(3)())
    )
