"""Hugging Face's `Trainer`."""

from functools import partial

import transformers

from frameworks.programs.torch_data import (
    MapSamples,
    Regressor,
    list_weights,
    make_dataset,
    make_optimizer,
)
from frameworks.runs import BATCH_SIZE, EPOCH_COUNT, Run, compare_runs
from tfqueues.frameworks.transformers import Trainer
from tfqueues.torch import DataLoader


class RecordingTrainer(transformers.Trainer):
    def training_step(self, model, inputs, *args):
        self.run.record_batch(inputs["index"], self.active_loader)
        return super().training_step(model, inputs, *args)

    def get_batch_samples(self, iterator, *args):
        # The generator's frame is cleared when the epoch ends.
        if iterator.gi_frame is not None:
            self.active_loader = iterator.gi_frame.f_locals["self"].base_dataloader
        return super().get_batch_samples(iterator, *args)


class AdaptedTrainer(Trainer, RecordingTrainer):
    pass


def make_trainer(package, directory, dataset=None, **arguments):
    transformers.set_seed(0)
    arguments = transformers.TrainingArguments(
        directory,
        use_cpu=True,
        num_train_epochs=EPOCH_COUNT,
        lr_scheduler_type="constant",
        report_to="none",
        logging_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
        **{"per_device_train_batch_size": BATCH_SIZE, "save_steps": 1, **arguments},
    )
    model = Regressor()
    trainer = (AdaptedTrainer if package == "tfqueues" else RecordingTrainer)(
        model, arguments, train_dataset=dataset, optimizers=(make_optimizer(model), None)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.run = Run()
    return trainer


def run_trainer(trainer, checkpoint=None):
    trainer.train(checkpoint)
    trainer.accelerator.wait_for_everyone()
    trainer.run.weights = list_weights(trainer.model)
    return trainer.run


def train(package, directory, resume_step, *, dataset_options, **arguments):
    if package == "torch" or resume_step:
        arguments["save_strategy"] = "no"
    trainer = make_trainer(package, directory, make_dataset(**dataset_options), **arguments)
    return run_trainer(trainer, resume_step and str(directory / f"checkpoint-{resume_step}"))


compare = partial(compare_runs, train)


def resume_unadapted_checkpoint(directory, first_step, second_step):
    """Return the base class's run, our resume of it, and a resume of our last checkpoint."""
    expected = run_trainer(make_trainer("torch", directory / "torch", MapSamples()))
    trainer = make_trainer("tfqueues", directory, MapSamples(), max_steps=second_step)
    first = run_trainer(trainer, str(directory / "torch" / f"checkpoint-{first_step}"))
    return expected, first, run_trainer(make_trainer("tfqueues", directory, MapSamples()), True)


def resume_with_other_arguments(directory, resume_step, **arguments):
    """Return the base class's resume of our checkpoint, and ours."""
    run_trainer(make_trainer("tfqueues", directory, MapSamples(), max_steps=resume_step))
    return [
        run_trainer(
            make_trainer(package, directory, MapSamples(), save_strategy="no", **arguments), True
        )
        for package in ("torch", "tfqueues")
    ]


def predict(directory):
    """Return the predictions of both classes, for a dataset whose last batches are padded."""
    arguments = {"per_device_eval_batch_size": 5, "dataloader_num_workers": 1}
    trainers = [make_trainer(package, directory, **arguments) for package in ("torch", "tfqueues")]
    assert isinstance(trainers[1].get_test_dataloader(MapSamples()), DataLoader)
    return [trainer.predict(MapSamples()).predictions.tolist() for trainer in trainers]
