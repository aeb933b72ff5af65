"""Keras 3 on datasets and loaders."""

from functools import partial

import numpy as np
import pytest

from frameworks.runs import BATCH_SIZE, EPOCH_COUNT, SAMPLE_COUNT, assert_sharded

pytestmark = pytest.mark.frameworks

STEPS_PER_EPOCH = SAMPLE_COUNT // BATCH_SIZE


@pytest.fixture(params=["jax", "tensorflow", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def call(get_server, backend):
    return lambda name, **arguments: get_server(backend).call(f"keras_dataset.{name}", **arguments)


def assert_resumed(expected, interrupted, resumed):
    assert 0 < len(interrupted.batches) < len(expected.batches)
    assert interrupted.batches + resumed.batches == expected.batches
    assert resumed.weights == expected.weights


@pytest.mark.parametrize("cardinality", ["known", "unknown"])
def test_fit_equals_loop_over_dataset(call, backend, cardinality):
    batches, weights, run = call("compare_with_loop", cardinality=cardinality)
    assert run.batches == batches
    assert batches[:STEPS_PER_EPOCH] != batches[-STEPS_PER_EPOCH:]
    np.testing.assert_allclose(run.weights, weights, rtol=1e-5)
    assert call("is_torch_imported") == (backend == "torch")


def test_validation_and_prediction_equal_those_of_arrays(call):
    for expected, actual in zip(*call("validate_and_predict"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_later_epoch_may_be_longer_than_first(call):
    assert len(call("train_on_epochs_of_lengths", batch_counts=[1, 5, 2]).batches) == 8


def test_fit_loses_no_element_of_queue(call):
    run, remaining_indices = call("train_on_queue", step_count=2)
    assert [*np.ravel(run.batches), *remaining_indices] == list(range(SAMPLE_COUNT))


def test_cache_is_stored_although_keras_stops_at_last_batch(call):
    assert call("count_cached_reads") == SAMPLE_COUNT


def test_shapes_may_vary_between_batches(call):
    assert call("predict_lengths", lengths=[2] * 8 + [3]) == [2] * 8 + [3]


@pytest.mark.parametrize("backend", ["tensorflow"])
def test_axis_that_varies_late_needs_output_signature_in_graph(call):
    predict = partial(call, "predict_lengths", steps_per_execution=2)
    assert predict(lengths=[2, 2, 2, 3]) == [2, 2, 2, 3]
    assert "output_signature=" in predict(lengths=[2] * 8 + [3])
    assert predict(lengths=[2] * 8 + [3], has_signature=True) == [2] * 8 + [3]


RESUME_OPTIONS = {
    "known": {"cardinality": "known", "failing_step": 11},
    "unknown": {"cardinality": "unknown", "failing_step": 7},
    "steps_per_execution": {"cardinality": "known", "failing_step": 5, "steps_per_execution": 2},
    "end of epoch": {"cardinality": "known", "failing_step": 8, "save_freq": "epoch"},
    "infinite": {"cardinality": "infinite", "failing_step": 7, "steps_per_epoch": 5},
    "half epochs": {"cardinality": "known", "failing_step": 5, "steps_per_epoch": 4},
}


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("jax", "known"),
        ("jax", "steps_per_execution"),
        ("tensorflow", "unknown"),
        ("tensorflow", "steps_per_execution"),
        *[("torch", name) for name in RESUME_OPTIONS],
    ],
)
def test_backup_resumes_at_next_batch(call, tmp_path, name):
    runs, remaining_files = call("resume", directory=tmp_path, **RESUME_OPTIONS[name])
    assert_resumed(*runs)
    assert remaining_files == []


@pytest.mark.parametrize("backend", ["torch"])
def test_interrupted_fit_resumes_with_same_model_and_adapter(call, tmp_path):
    assert_resumed(*call("resume_with_same_objects", directory=tmp_path, failing_step=11))


@pytest.mark.parametrize("backend", ["torch"])
def test_invalid_input_raises_descriptive_error(call, tmp_path):
    messages = call("collect_error_messages", directory=tmp_path)
    assert "class_weight cannot be passed" in messages["class_weight"]
    assert "y cannot be passed" in messages["y"]
    assert "Dataset.batch" in messages["scalars"]
    assert "got list" in messages["list"]
    assert "another DataAdapter" in messages["shared adapter"]
    assert "cannot be resumed" in messages["generator"]
    assert "another model or optimizer" in messages["other optimizer"]
    assert "pipeline" in messages["other pipeline"]


@pytest.mark.parametrize("worker_count", [0, 1])
def test_data_loader_trains_to_same_weights_on_two_ranks(run_job, worker_count):
    results = run_job("keras_fit.compare", worker_count=worker_count)
    assert_sharded([actual for _, actual in results])
    for expected, actual in results:
        assert (actual.batches, actual.weights) == (expected.batches, results[0][0].weights)


@pytest.mark.parametrize("source_kind", ["DataLoader", "Loader", "Dataset"])
def test_backup_resumes_on_two_ranks(run_job, source_kind):
    results = run_job("keras_fit.resume", source_kind=source_kind, failing_step=6)
    assert_sharded([runs[0] for runs in results])
    for runs in results:
        assert_resumed(*runs)


def test_ranks_resume_from_last_backup_that_all_have_written(run_job):
    for expected, resumed in run_job("keras_fit.resume_after_failure_on_one_rank", failing_step=3):
        assert (resumed.batches, resumed.weights) == (expected.batches[2:], expected.weights)


def test_unsharded_dataset_needs_shard_argument_or_distribution(run_job):
    train = partial(run_job, "keras_fit.train_on_unsharded_dataset")
    assert all("shard=True" in message for message in train())
    assert_sharded(train(uses_distribution=True))
    assert [len(run.batches) for run in train(shard=True, batch_count=3)] == [EPOCH_COUNT] * 2
    assert [len(run.batches) for run in train(shard=False)] == [EPOCH_COUNT * STEPS_PER_EPOCH] * 2
