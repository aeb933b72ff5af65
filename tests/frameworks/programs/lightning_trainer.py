"""Lightning's `Trainer`."""

import pickle
import warnings
from contextlib import suppress
from functools import partial

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy

import tfqueues as tfq
from frameworks.programs.torch_data import (
    MapSamples,
    Regressor,
    list_weights,
    make_dataset,
    make_loader,
    make_optimizer,
)
from frameworks.runs import BATCH_SIZE, EPOCH_COUNT, Run, compare_runs
from tfqueues._utils.ranks import detect_rank
from tfqueues.frameworks.lightning import ResumeCallback


class Module(lightning.LightningModule):
    def __init__(self, failing_step=None):
        super().__init__()
        self.model, self.run, self.failing_step = Regressor(), Run(), failing_step

    def training_step(self, batch):
        if self.global_step == self.failing_step:
            batch.pop("features").zero_()
            raise MemoryError
        self.run.record_batch(batch["index"], self.trainer.train_dataloader)
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return make_optimizer(self)


class FailingTransferModule(Module):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.global_step == self.failing_step:
            raise MemoryError
        return batch


class ValidatedModule(Module):
    def validation_step(self, batch):
        self.log("loss", self.model(**batch)["loss"], batch_size=BATCH_SIZE)

    def predict_step(self, batch):
        return batch["index"].tolist()


def make_trainer(directory, callbacks=(), uses_callback=True, **options):
    world_size = detect_rank().world_size
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=world_size,
        strategy=DDPStrategy(process_group_backend="gloo") if world_size > 1 else "auto",
        default_root_dir=directory,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": EPOCH_COUNT, **options},
    )
    if not uses_callback:
        trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, ResumeCallback)]
    return trainer


def make_native_loader(kind="map"):
    if kind == "seekable":
        return tfq.Loader(make_dataset(kind), batch_size=BATCH_SIZE)
    return tfq.Loader(MapSamples(), batch_size=BATCH_SIZE, shuffle=True)


def make_checkpoint_callback(directory, **options):
    return ModelCheckpoint(directory, "{step}", save_top_k=-1, **options)


def fit_module(trainer, module, checkpoint_path=None, *loaders):
    trainer.fit(module, *loaders, ckpt_path=checkpoint_path, weights_only=True)
    module.run.weights = list_weights(module)
    return module.run


def train(
    package,
    directory,
    resume_step,
    *,
    loader_options,
    trainer_options=(),
    checkpoint_options=(("every_n_train_steps", 1),),
    uses_hook=False,
    validates=False,
    seeds_each_rank=False,
    saves_when_resumed=False,
):
    lightning.seed_everything(0, workers=True)
    if seeds_each_rank:
        torch.manual_seed(detect_rank().rank)
    module = ValidatedModule() if validates else Module()
    create_loader = partial(make_loader, package, is_sharded=True, **loader_options)
    loaders = [None if uses_hook else create_loader()]
    if uses_hook:
        module.train_dataloader = create_loader
    if validates:
        loaders.append(make_loader(package, shuffle=False, generator=torch.Generator()))
    callbacks = []
    if package == "tfqueues" and (saves_when_resumed or not resume_step):
        output_directory = directory / str(resume_step)
        callbacks.append(make_checkpoint_callback(output_directory, **dict(checkpoint_options)))
    trainer = make_trainer(directory, callbacks, **dict(trainer_options))
    path = resume_step and directory / "None" / f"step={resume_step}.ckpt"
    return fit_module(trainer, module, path, *loaders)


compare = partial(compare_runs, train)


def resume_twice(directory, first_step, second_step, **options):
    """Return the uninterrupted run, and one from a checkpoint that a resumed run saved."""
    expected = train("tfqueues", directory / "first", None, **options)
    train("tfqueues", directory / "first", first_step, saves_when_resumed=True, **options)
    torch.distributed.barrier()
    if detect_rank().rank == 0:
        (directory / "second").mkdir()
        (directory / "first" / str(first_step)).rename(directory / "second" / "None")
    torch.distributed.barrier()
    return expected, train("tfqueues", directory / "second", second_step, **options)


def resume_after_exception(directory, failing_step, kind, is_native=False, fails_in_transfer=False):
    """Return the runs without a failure, up to the failure, and after it."""
    runs = []
    for step, path in (None, None), (failing_step, None), (None, directory / "on_exception.ckpt"):
        lightning.seed_everything(0)
        module = (FailingTransferModule if fails_in_transfer else Module)(step)
        trainer = make_trainer(directory, [OnExceptionCheckpoint(directory)])
        with suppress(MemoryError):
            loader = make_native_loader(kind) if is_native else make_loader("tfqueues", kind)
            fit_module(trainer, module, path, loader)
        runs.append(module.run)
    return runs


def resume_after_max_steps(directory, step, max_steps):
    """Return the runs before and after a checkpoint that is saved once `fit` has returned."""
    runs = []
    for limit, path in (step, None), (max_steps, directory / "last.ckpt"):
        lightning.seed_everything(0)
        trainer = make_trainer(directory, max_steps=limit, max_epochs=-1)
        loader = make_loader("tfqueues", "stream", is_sharded=True, num_workers=1)
        runs.append(fit_module(trainer, Module(), path, loader))
        trainer.save_checkpoint(directory / "last.ckpt")
    return runs


def resume_with_other_batch_size(directory, resume_step):
    """Return the resumed run and the messages of its warnings."""
    train("tfqueues", directory, None, loader_options={})
    with warnings.catch_warnings(record=True, action="always") as records:
        run = train("tfqueues", directory, resume_step, loader_options={"batch_size": 2})
    return run, [str(record.message) for record in records]


class MultiLoaderModule(Module):
    def training_step(self, batch):
        return super().training_step(
            {name: torch.cat([part[name] for part in batch.values()]) for name in batch["map"]}
        )


class IteratingModule(Module):
    def training_step(self, dataloader_iter):
        first, second = next(dataloader_iter)[0], next(dataloader_iter)[0]
        return super().training_step(
            {name: torch.cat([first[name], second[name]]) for name in first}
        )


def resume_module(directory, module_name, resume_step):
    """Return the uninterrupted run and the resumed run of a module that reads in a special way."""
    runs = []
    for step in None, resume_step:
        lightning.seed_everything(0)
        loaders = make_loader("tfqueues", "seekable")
        if module_name == "MultiLoaderModule":
            map_loader = make_loader("tfqueues", num_workers=1)
            loaders = {"stream": loaders, "map": map_loader, "native": make_native_loader()}
        callback = make_checkpoint_callback(directory / str(step), every_n_train_steps=1)
        path = step and directory / "None" / f"step={step}.ckpt"
        module = globals()[module_name]()
        runs.append(fit_module(make_trainer(directory, [callback]), module, path, loaders))
    return runs


def list_default_callbacks(directory):
    """Return the modules of the callbacks of each package's `Trainer`, after pickling them."""
    import pytorch_lightning

    trainers = [package.Trainer(logger=False) for package in (lightning, pytorch_lightning)]
    callbacks = [callback for trainer in trainers for callback in trainer.callbacks]
    return [type(callback).__module__ for callback in pickle.loads(pickle.dumps(callbacks))]


def predict(directory):
    loader = make_loader("tfqueues", shuffle=False, num_workers=1)
    return make_trainer(directory).predict(ValidatedModule(), loader)


def train_with_loader(directory, kind, resume_steps=(), **options):
    """Return the run with a `Loader`, and the run from each step. An error gives its message."""
    runs = {}
    for step in None, *resume_steps:
        lightning.seed_everything(0)
        if kind == "sampler":
            source = MapSamples()
            options["sampler"] = torch.utils.data.DistributedSampler(source)
        else:
            source = make_dataset(kind)
        loader = tfq.Loader(source, batch_size=BATCH_SIZE, **options)
        callback = make_checkpoint_callback(directory / str(step), every_n_train_steps=1)
        path = step and directory / "None" / f"step={step}.ckpt"
        try:
            runs[step] = fit_module(make_trainer(directory, [callback]), Module(), path, loader)
        except tfq.errors.OpError as error:
            return str(error)
    return runs
