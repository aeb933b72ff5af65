"""Lightning's `Trainer` and Fabric. On two ranks, an epoch has 4 steps."""

import pytest

from frameworks.runs import (
    SAMPLE_COUNT,
    assert_equivalent,
    assert_sharded,
    assert_sharded_and_equivalent,
)

pytestmark = pytest.mark.frameworks

AUGMENTED = {"num_workers": 2, "noise_scale": 0.1}
TRAINER_CASES = {
    "no workers": {"loader_options": {"noise_scale": 0.1}, "resume_steps": [1, 4, 7]},
    "workers": {"loader_options": AUGMENTED, "resume_steps": [5, 8], "uses_hook": True},
    "persistent workers": {
        "loader_options": {"num_workers": 1, "persistent_workers": True},
        "resume_steps": [6],
    },
    "seed for each rank": {
        "loader_options": {"num_workers": 1, "noise_scale": 0.1},
        "seeds_each_rank": True,
        "resume_steps": [6],
    },
    "end of epoch": {
        "loader_options": {"num_workers": 1, "noise_scale": 0.1},
        "checkpoint_options": {},
        "resume_steps": [8],
    },
    "end of epoch, with max_steps": {
        "loader_options": {},
        "checkpoint_options": {},
        "trainer_options": {"max_steps": 12},
        "resume_steps": [4],
    },
    "end of validation": {
        "loader_options": {"noise_scale": 0.1},
        "checkpoint_options": {"save_on_train_epoch_end": False},
        "trainer_options": {"val_check_interval": 2},
        "validates": True,
        "resume_steps": [4, 6],
    },
    "stream": {"loader_options": {"kind": "stream"}, "resume_steps": [1, 3, 4, 6]},
    "seekable stream": {"loader_options": {"kind": "seekable", **AUGMENTED}, "resume_steps": [6]},
    "reloaded loaders": {
        "loader_options": {"noise_scale": 0.1},
        "trainer_options": {"reload_dataloaders_every_n_epochs": 1},
        "uses_hook": True,
        "resume_steps": [6],
    },
    "without the callback": {
        "loader_options": {"num_workers": 1},
        "trainer_options": {"uses_callback": False},
        "resume_steps": [6],
    },
}


@pytest.mark.parametrize("name", TRAINER_CASES)
def test_trainer_shards_and_resumes(run_job, name):
    assert_sharded_and_equivalent(run_job("lightning_trainer.compare", **TRAINER_CASES[name]))


@pytest.mark.parametrize("trainer_options", [{}, {"limit_train_batches": 3}, {"max_steps": 20}])
def test_trainer_resumes_random_sampler_in_one_process(run_job, trainer_options):
    options = {"loader_options": {"noise_scale": 0.1}, "trainer_options": trainer_options}
    assert_equivalent(run_job("lightning_trainer.compare", 1, resume_steps=[3, 8], **options))


@pytest.mark.parametrize(("kind", "first_step"), [("map", 4), ("stream", 5)])
def test_resumed_trainer_saves_resumable_checkpoints(run_job, kind, first_step):
    options = {"first_step": first_step, "second_step": 6, "loader_options": {"kind": kind}}
    for expected, resumed in run_job("lightning_trainer.resume_twice", **options):
        assert (resumed.batches, resumed.weights) == (expected.batches[6:], expected.weights)


@pytest.mark.parametrize(
    ("kind", "step", "options"),
    [
        ("map", 10, {}),
        ("stream", 10, {}),
        ("map", 10, {"is_native": True}),
        ("seekable", 10, {"is_native": True}),
        ("seekable", 15, {"is_native": True, "fails_in_transfer": True}),
    ],
)
def test_batch_that_failed_is_repeated_after_resume(run_job, kind, step, options):
    options = {"failing_step": step, "kind": kind, **options}
    [runs] = run_job("lightning_trainer.resume_after_exception", 1, **options)
    expected, interrupted, resumed = runs
    assert interrupted.batches == expected.batches[:step]
    assert resumed.batches == expected.batches[step:]
    assert resumed.weights == expected.weights


@pytest.mark.parametrize("module_name", ["MultiLoaderModule", "IteratingModule"])
def test_module_that_reads_several_batches_per_step_resumes(run_job, module_name):
    [runs] = run_job("lightning_trainer.resume_module", 1, module_name=module_name, resume_step=2)
    expected, resumed = runs
    assert (resumed.batches, resumed.weights) == (expected.batches[2:], expected.weights)


def test_trainers_of_both_packages_add_callback(run_job):
    [module_names] = run_job("lightning_trainer.list_default_callbacks", 1)
    assert [name for name in module_names if name.startswith("tfqueues")] == [
        "tfqueues.frameworks.lightning",
        "tfqueues.frameworks.pytorch_lightning",
    ]


def test_loader_that_cannot_resume_does_not_prevent_checkpoints(run_job):
    [runs] = run_job("lightning_trainer.train_with_loader", 1, kind="stream", resume_steps=[8])
    assert (runs[8].batches, runs[8].weights) == (runs[None].batches[8:], runs[None].weights)


def test_checkpoint_after_fit_continues_epoch(run_job):
    results = run_job("lightning_trainer.resume_after_max_steps", step=2, max_steps=4)
    batches = [batch for runs in results for run in runs for batch in run.batches]
    assert sorted(index for batch in batches for index in batch) == list(range(SAMPLE_COUNT))


def test_other_batch_size_restarts_epoch_with_warning(run_job):
    [(run, messages)] = run_job("lightning_trainer.resume_with_other_batch_size", 1, resume_step=3)
    assert {len(batch) for batch in run.batches} == {2}
    assert any("restarts its epoch" in message for message in messages)


def test_predict_returns_each_sample_once(run_job):
    batches = [batch for batches in run_job("lightning_trainer.predict") for batch in batches]
    assert sorted(index for batch in batches for index in batch) == list(range(SAMPLE_COUNT))


def test_unsharded_loader_raises(run_job):
    for message in run_job("lightning_trainer.train_with_loader", kind="map"):
        assert "shard=True" in message


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "map", "shard": True, "shuffle": True},
        {"kind": "sampler"},
        {"kind": "seekable", "shard": True},
    ],
    ids=lambda options: options["kind"],
)
def test_sharded_loader_resumes(run_job, options):
    results = run_job("lightning_trainer.train_with_loader", resume_steps=[4, 6], **options)
    assert_sharded([runs[None] for runs in results])
    for runs in results:
        for step in 4, 6:
            assert runs[step].batches == runs[None].batches[step:]
            assert runs[step].weights == runs[None].weights


@pytest.mark.parametrize(
    ("options", "resume_steps"),
    [({}, [2, 4, 6, 8]), ({"num_workers": 2}, [6]), ({"kind": "seekable"}, [6])],
    ids=["no workers", "workers", "seekable stream"],
)
def test_fabric_shards_and_resumes(run_job, options, resume_steps):
    assert_sharded_and_equivalent(
        run_job("fabric_loop.compare", resume_steps=resume_steps, **options)
    )
