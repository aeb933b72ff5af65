"""Accelerate. On two ranks, an epoch has 4 steps."""

import pytest

from frameworks.runs import (
    SAMPLE_COUNT,
    assert_equivalent,
    assert_sharded,
    assert_sharded_and_equivalent,
)

pytestmark = pytest.mark.frameworks

CASES = {
    "no workers": {"loader_options": {}, "resume_steps": [1, 4, 7]},
    "workers": {"loader_options": {"num_workers": 2, "noise_scale": 0.1}, "resume_steps": [5]},
    "seedable sampler": {
        "loader_options": {"num_workers": 1},
        "configuration": {"use_seedable_sampler": True},
        "resume_steps": [7, 8],
    },
    "dispatched stream": {"loader_options": {"kind": "stream"}, "resume_steps": [1, 3, 4, 6]},
    "dispatched seekable stream": {
        "loader_options": {"kind": "seekable", "num_workers": 2, "noise_scale": 0.1},
        "resume_steps": [5],
    },
    "split batches": {
        "loader_options": {"kind": "seekable", "batch_size": 8},
        "configuration": {"split_batches": True},
        "resume_steps": [6],
    },
    "sharded stream": {
        "loader_options": {"kind": "stream"},
        "configuration": {"dispatch_batches": False},
        "resume_steps": [6],
    },
    "skip_first_batches": {
        "loader_options": {},
        "configuration": {"use_seedable_sampler": True},
        "skips": True,
        "resume_steps": [6],
    },
}


@pytest.mark.parametrize("name", CASES)
def test_accelerator_shards_and_resumes(run_job, name):
    assert_sharded_and_equivalent(run_job("accelerate_loop.compare", **CASES[name]))


def test_accelerator_resumes_in_one_process(run_job):
    options = {"loader_options": {}, "resume_steps": [3, 8, 15]}
    assert_equivalent(run_job("accelerate_loop.compare", 1, **options))


def test_gather_for_metrics_drops_padding(run_job):
    assert run_job("accelerate_loop.gather_indices", batch_size=5) == [[*range(SAMPLE_COUNT)]] * 2


def test_batch_sampler_as_sampler_is_sharded(run_job):
    actual = run_job("accelerate_loop.list_batches_of_batch_sampler", package="tfqueues")
    assert actual == run_job("accelerate_loop.list_batches_of_batch_sampler", package="torch")
    assert [batches[0] for batches in actual] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_unadapted_accelerator_shards_data_loader(run_job):
    assert_sharded(run_job("accelerate_loop.list_batches_of_unadapted_accelerator"), 1)


def test_state_of_main_process_resumes_all_ranks(run_job):
    for expected, resumed in run_job("accelerate_loop.resume_from_main_process_checkpoint"):
        assert resumed == expected
        assert len(resumed) == 3


def test_checkpoint_of_torchdata_is_rejected(run_job):
    assert "StatefulDataLoader" in run_job("accelerate_loop.load_torchdata_checkpoint", 1)[0]


def test_loader_raises_unless_it_is_sharded(run_job):
    assert all(
        "shard=True" in message for message in run_job("accelerate_loop.iterate_over_loader")
    )
    assert_sharded(run_job("accelerate_loop.iterate_over_loader", shard=True, shuffle=True), 1)
