"""Hugging Face's `Trainer`. On two ranks, an epoch has 4 batches."""

import pytest

from frameworks.runs import SAMPLE_COUNT, assert_sharded_and_equivalent

pytestmark = pytest.mark.frameworks

MAP = {"kind": "map"}
CASES = {
    "no workers": {"dataset_options": MAP, "resume_steps": [1, 4, 7]},
    "workers": {
        "dataset_options": {"kind": "map", "noise_scale": 0.1},
        "dataloader_num_workers": 2,
        "resume_steps": [5],
    },
    "gradient accumulation": {
        "dataset_options": MAP,
        "gradient_accumulation_steps": 2,
        "resume_steps": [3],
    },
    "sampler with a generator": {
        "dataset_options": MAP,
        "accelerator_config": {"use_seedable_sampler": False},
        "resume_steps": [4, 6],
    },
    "stream": {"dataset_options": {"kind": "stream"}, "max_steps": 12, "resume_steps": [2, 4, 6]},
}


@pytest.mark.parametrize("name", CASES)
def test_trainer_shards_and_resumes(run_job, name):
    batches_per_step = CASES[name].get("gradient_accumulation_steps", 1)
    assert_sharded_and_equivalent(run_job("hf_trainer.compare", **CASES[name]), batches_per_step)


def test_checkpoint_of_base_class_resumes(run_job):
    results = run_job("hf_trainer.resume_unadapted_checkpoint", first_step=5, second_step=6)
    for expected, first, second in results:
        assert first.batches + second.batches == expected.batches[5:]
        assert second.weights == expected.weights
        assert first.loader_packages == second.loader_packages == {"tfqueues"}


@pytest.mark.parametrize(
    "arguments",
    [{"ignore_data_skip": True}, {"per_device_train_batch_size": 2}, {"dataloader_num_workers": 1}],
    ids=lambda arguments: next(iter(arguments)),
)
def test_resume_with_other_arguments_equals_base_class(run_job, arguments):
    results = run_job("hf_trainer.resume_with_other_arguments", 1, resume_step=2, **arguments)
    [(expected, actual)] = results
    assert (actual.batches, actual.weights) == (expected.batches, expected.weights)


def test_predictions_equal_those_of_base_class(run_job):
    for expected, actual in run_job("hf_trainer.predict"):
        assert actual == expected
        assert len(actual) == SAMPLE_COUNT
