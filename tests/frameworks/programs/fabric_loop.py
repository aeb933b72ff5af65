"""A training loop on Lightning Fabric."""

from functools import partial

import lightning
from lightning.fabric.strategies import DDPStrategy

from frameworks.programs.torch_data import Regressor, list_weights, make_loader, make_optimizer
from frameworks.runs import EPOCH_COUNT, Run, compare_runs


def train(package, directory, resume_step, **loader_options):
    strategy = DDPStrategy(process_group_backend="gloo")
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    fabric.seed_everything(0, workers=True)
    model, run = Regressor(), Run()
    model, optimizer = fabric.setup(model, make_optimizer(model))
    loader = fabric.setup_dataloaders(make_loader(package, is_sharded=True, **loader_options))
    state = {"model": model, "optimizer": optimizer, "loader": loader, "epoch": 0}
    if resume_step:
        fabric.load(directory / f"{resume_step}.ckpt", state, weights_only=True)
    for epoch in range(state["epoch"], EPOCH_COUNT):
        for batch in loader:
            run.record_batch(batch["index"], loader._dataloader)
            optimizer.zero_grad()
            fabric.backward(model(**batch)["loss"])
            optimizer.step()
            if package == "tfqueues" and not resume_step:
                fabric.save(directory / f"{len(run.batches)}.ckpt", {**state, "epoch": epoch})
        # Every second epoch replaces the checkpoint of its last step with one after the loop.
        if package == "tfqueues" and not resume_step and epoch % 2 == 0:
            fabric.save(directory / f"{len(run.batches)}.ckpt", {**state, "epoch": epoch + 1})
    run.weights = list_weights(model)
    return run


compare = partial(compare_runs, train)
