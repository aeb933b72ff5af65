"""A training loop on Accelerate."""

import pickle
from functools import partial

import accelerate
import torch

import tfqueues as tfq
from frameworks.programs.torch_data import (
    MapSamples,
    Regressor,
    list_weights,
    make_loader,
    make_optimizer,
)
from frameworks.runs import BATCH_SIZE, EPOCH_COUNT, SAMPLE_COUNT, Run, compare_runs
from tfqueues.frameworks.accelerate import Accelerator


def make_accelerator(package, **configuration):
    accelerator_class = Accelerator if package == "tfqueues" else accelerate.Accelerator
    configuration = accelerate.DataLoaderConfiguration(**configuration)
    return accelerator_class(cpu=True, dataloader_config=configuration)


class Progress:
    def __init__(self):
        self.epoch = self.step = 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def train(package, directory, resume_step, *, loader_options, configuration=(), skips=False):
    """Resume from the loader's state, or with `skips` through `skip_first_batches`."""
    accelerate.utils.set_seed(0)
    is_stateful = package == "tfqueues" and not skips
    accelerator = make_accelerator(
        package, use_stateful_dataloader=is_stateful, **dict(configuration)
    )
    model, run, progress = Regressor(), Run(), Progress()
    loader = make_loader(package, **loader_options)
    model, optimizer, loader = accelerator.prepare(model, make_optimizer(model), loader)
    accelerator.register_for_checkpointing(progress)
    if resume_step:
        accelerator.load_state(directory / str(resume_step))
    for progress.epoch in range(progress.epoch, EPOCH_COUNT):  # noqa: B020
        active_loader = loader
        if skips:
            loader.set_epoch(progress.epoch)
            active_loader = accelerator.skip_first_batches(loader, progress.step)
        for batch in active_loader:
            run.record_batch(batch["index"], active_loader.base_dataloader)
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            progress.step += 1
            if package == "tfqueues" and not resume_step:
                accelerator.save_state(directory / str(len(run.batches)))
        progress.step = 0
    accelerator.wait_for_everyone()
    run.weights = list_weights(model)
    return run


compare = partial(compare_runs, train)


def gather_indices(directory, batch_size):
    """Return the indices of an epoch whose last batches Accelerate pads."""
    accelerator = make_accelerator("tfqueues")
    loader = accelerator.prepare(make_loader("tfqueues", batch_size=batch_size, shuffle=False))
    assert accelerator.prepare(loader) is loader
    assert len(list(pickle.loads(pickle.dumps(loader)))) == len(loader)
    return torch.cat([accelerator.gather_for_metrics(batch["index"]) for batch in loader]).tolist()


def list_batches_of_batch_sampler(directory, package):
    """Iterate over a loader whose `sampler` yields lists of indices, as Hugging Face's docs do."""
    sampler = torch.utils.data.BatchSampler(range(SAMPLE_COUNT), BATCH_SIZE, False)
    loader = tfq.torch.DataLoader(torch.arange(SAMPLE_COUNT), batch_size=None, sampler=sampler)
    return [batch.tolist() for batch in make_accelerator(package).prepare(loader)]


def list_batches_of_unadapted_accelerator(directory):
    loader = make_accelerator("torch").prepare(make_loader("tfqueues"))
    return Run([batch["index"].tolist() for batch in loader])


def resume_from_main_process_checkpoint(directory):
    """Return the batches after a checkpoint, without and with a resume."""
    results = []
    for is_resumed in False, True:
        accelerate.utils.set_seed(0)
        accelerator = make_accelerator("tfqueues", use_stateful_dataloader=True)
        loader = accelerator.prepare(make_loader("tfqueues"))
        if is_resumed:
            accelerator.load_state(directory)
        iterator = iter(loader)
        if not is_resumed:
            next(iterator)
            accelerator.on_main_process(accelerator.save_state)(directory)
            accelerator.wait_for_everyone()
        results.append([batch["index"].tolist() for batch in iterator])
    return results


def load_torchdata_checkpoint(directory):
    """Return the message of the error."""
    accelerator = make_accelerator("tfqueues", use_stateful_dataloader=True)
    torch.save({}, directory / "dl_state_dict.bin")
    try:
        accelerator.load_state(directory)
    except tfq.errors.InvalidArgumentError as error:
        return str(error)


def iterate_over_loader(directory, **options):
    """Return an epoch of a prepared `Loader`, or the message of its error."""
    accelerator = make_accelerator("torch")
    try:
        loader = accelerator.prepare(tfq.Loader(MapSamples(), batch_size=BATCH_SIZE, **options))
        return Run([batch["index"].tolist() for batch in loader])
    except tfq.errors.OpError as error:
        return str(error)
