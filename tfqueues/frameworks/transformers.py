"""A Hugging Face `Trainer` whose loaders run on `tfqueues.torch.DataLoader`."""

from typing import Any

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint, has_length

from tfqueues.errors import InvalidArgumentError
from tfqueues.frameworks._accelerate_loaders import ResumableWrapper, get_state_path
from tfqueues.frameworks.accelerate import Accelerator

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Hugging Face's `Trainer`, whose loaders run on tfqueues.

    Its arguments and its batches are unchanged. A checkpoint also holds the position of each rank's
    training loader, so a resume continues the sampler and the workers' random numbers. To combine
    it with another subclass, list it first: `class MyTrainer(Trainer, Seq2SeqTrainer)`.
    """

    _resumed_checkpoint: str | None = None

    def create_accelerator_and_postprocess(self) -> None:
        """Create the accelerator, which prepares all loaders of this trainer."""
        super().create_accelerator_and_postprocess()
        # The base class has no parameter for the accelerator's class.
        self.accelerator.__class__ = Accelerator

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Run the training loop.

        Args:
            resume_from_checkpoint: A checkpoint directory, or True for the last one.
            *args: As for `transformers.Trainer.train`.
            **kwargs: As for `transformers.Trainer.train`.

        Returns:
            The `TrainOutput`.
        """
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        self._resumed_checkpoint = checkpoint or None
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return a loader for the rest of the epoch in which the checkpoint was saved.

        Args:
            dataloader: The training loader.
            num_batches: The number of batches to skip if the checkpoint has no matching state.

        Returns:
            `dataloader` at the saved position, or else a loader that skips `num_batches`.
        """
        if self._load_loader_state(dataloader, is_mid_epoch=True):
            return dataloader
        return self.accelerator.skip_first_batches(dataloader, num_batches)

    def _get_batch_layout(self) -> list[int]:
        """Return the settings that convert the trainer's step into a position in the data."""
        arguments = self.args
        return [arguments.world_size, self._train_batch_size, arguments.gradient_accumulation_steps]

    def _save_rng_state(self, output_dir: str) -> None:
        """Also save the loader's state. Each rank calls this method for each checkpoint."""
        super()._save_rng_state(output_dir)
        loader = self.callback_handler.train_dataloader
        # The loader has not started while a result of `skip_first_batches` replaces it.
        if not isinstance(loader, ResumableWrapper) or not loader.has_started:
            return
        loader_state = loader.state_dict()
        # Without a length, the trainer counts all steps as part of its first epoch.
        is_mid_epoch = not (has_length(loader) and loader_state["is_last_step"])
        if not is_mid_epoch:
            loader_state.update(is_last_step=False, step_count=0)
        state = {
            "batch_layout": self._get_batch_layout(),
            "is_mid_epoch": is_mid_epoch,
            "loader": loader_state,
        }
        torch.save(state, get_state_path(output_dir, self.args.process_index))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Also load a state from the end of an epoch, where `get_resumed_dataloader` is skipped."""
        self._load_loader_state(self.callback_handler.train_dataloader, is_mid_epoch=False)
        super()._load_rng_state(checkpoint)

    def _load_loader_state(self, loader: Any, is_mid_epoch: bool) -> bool:
        """Return whether the checkpoint has a state that `loader` can continue from."""
        if self._resumed_checkpoint is None or self.args.ignore_data_skip:
            return False
        path = get_state_path(self._resumed_checkpoint, self.args.process_index)
        if not isinstance(loader, ResumableWrapper) or not path.exists():
            return False
        state = torch.load(path)
        if (state["batch_layout"], state["is_mid_epoch"]) != (
            self._get_batch_layout(),
            is_mid_epoch,
        ):
            return False
        try:
            loader.load_state_dict(state["loader"])
        except InvalidArgumentError:
            # The dataset or the workers have changed, which the base class allows.
            return False
        loader.ignores_earlier_epochs = True
        return True
