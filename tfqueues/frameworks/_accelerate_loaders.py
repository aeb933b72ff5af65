"""Accelerate's loader wrappers, rebuilt around `tfqueues.torch.DataLoader`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

from tfqueues.torch import DataLoader

_WORKER_OPTION_NAMES = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers", "in_order"),
)


def get_state_path(checkpoint_directory: str | os.PathLike[str], rank: int) -> Path:
    """Return the file that holds the loader states of `rank`."""
    return Path(checkpoint_directory, f"tfqueues_loaders_{rank}.pt")


class ResumableWrapper:
    """Gives a wrapper of Accelerate, which reads ahead, the state after the batches it yielded."""

    base_dataloader: "DataLoader[Any]"
    iteration: int
    skip_batches: int
    end_of_dataloader: bool

    # For a caller that counts epochs from 0 again after a resume.
    ignores_earlier_epochs = False
    has_started = False
    # The batches of the current epoch that were yielded, or None between epochs.
    _step_count: int | None = None
    _loaded_state: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        state, self._loaded_state = self._loaded_state, None
        self.has_started = True
        if state is not None and state["is_last_step"]:
            # The dispatcher rejects an empty epoch, and the base loader is at the next one.
            self.iteration += 1
            return
        self._step_count = step_count = 0 if state is None else state["step_count"]
        for batch in super().__iter__():  # type: ignore[misc]
            self._step_count = step_count = step_count + 1
            yield batch
        self._step_count = None

    def set_epoch(self, epoch: int) -> None:
        """Select the epoch of the next iteration."""
        if self.ignores_earlier_epochs:
            epoch = max(epoch, self.iteration)
        super().set_epoch(epoch)  # type: ignore[misc]

    def _update_state_dict(self) -> None:
        """Do nothing, where Accelerate would take a state for each batch."""

    def _count_batches_per_step(self) -> int:
        return 1

    def state_dict(self) -> dict[str, Any]:
        """Return the state after the last batch that was yielded."""
        if self._loaded_state is not None:
            return self._loaded_state
        base_loader = self.base_dataloader
        is_last_step = self._step_count is not None and self.end_of_dataloader
        if self._step_count is None or is_last_step:
            base_state = base_loader._get_state(finished=True)
        else:
            used_count = (self.skip_batches + self._step_count) * self._count_batches_per_step()
            base_state = base_loader._get_state(max(0, base_loader._get_position() - used_count))
        return {
            "loader": base_state,
            "epoch": self.iteration,
            "step_count": self._step_count or 0,
            "is_last_step": is_last_step,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a result of `state_dict` in the next iteration."""
        self.base_dataloader.load_state_dict(state_dict["loader"])
        self.iteration, self._loaded_state = state_dict["epoch"], state_dict
        self._step_count = None


class _ResumableShard(ResumableWrapper, DataLoaderShard):  # type: ignore[misc]
    """Each rank loads its own batches."""


class _ResumableDispatcher(ResumableWrapper, DataLoaderDispatcher):  # type: ignore[misc]
    """Rank 0 loads the batches of all ranks."""

    def _count_batches_per_step(self) -> int:
        return 1 if self.split_batches or self.submesh_tp else int(self.state.num_processes)


_RESUMABLE_CLASSES = {DataLoaderShard: _ResumableShard, DataLoaderDispatcher: _ResumableDispatcher}


def replace_base_loader(prepared: Any, device: Any) -> Any:
    """Return a copy of Accelerate's wrapper `prepared` around a `tfqueues.torch.DataLoader`."""
    # XLA's wrapper has a prefetcher of its own.
    if (wrapper_class := _RESUMABLE_CLASSES.get(type(prepared))) is None:
        return prepared
    base_loader = prepared.base_dataloader
    options = {name: getattr(base_loader, name) for name in _WORKER_OPTION_NAMES}
    if base_loader.batch_size is None and base_loader.batch_sampler is not None:
        options["batch_sampler"] = base_loader.batch_sampler
    else:
        options.update(batch_size=base_loader.batch_size, drop_last=base_loader.drop_last)
        if not isinstance(base_loader.dataset, torch.utils.data.IterableDataset):
            options["sampler"] = base_loader.sampler
    if device is None and (target := vars(prepared).get("device")) and target.type == "cuda":
        device = target
    wrapper = object.__new__(wrapper_class)
    vars(wrapper).update(vars(prepared))
    wrapper.base_dataloader = DataLoader(base_loader.dataset, device=device, **options)
    wrapper.base_dataloader._tracker.max_pending_count = wrapper._count_batches_per_step()
    return wrapper
