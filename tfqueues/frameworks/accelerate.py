"""An `Accelerator` whose prepared loaders run on `tfqueues.torch.DataLoader`."""

from pathlib import Path
from typing import Any

import accelerate
import torch

from tfqueues.errors import InvalidArgumentError
from tfqueues.frameworks._accelerate_loaders import (
    ResumableWrapper,
    get_state_path,
    replace_base_loader,
)

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Accelerate's `Accelerator`, whose `prepare` returns loaders that run on tfqueues.

    Accelerate shards each loader as usual. With `use_stateful_dataloader=True` in its
    `DataLoaderConfiguration`, `save_state` and `load_state` include each rank's position.

    Args:
        *args: As for `accelerate.Accelerator`.
        **kwargs: As for `accelerate.Accelerator`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.dataloader_config.use_stateful_dataloader:
            self.register_save_state_pre_hook(self._save_loader_states)
            self.register_load_state_pre_hook(self._load_loader_states)

    @property
    def use_stateful_dataloader(self) -> bool:
        """False, so that Accelerate neither needs torchdata nor has all ranks write one file."""
        return False

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        """Shard a loader, and move its batches to the device. `prepare` calls this method.

        Args:
            data_loader: A `DataLoader` of PyTorch or of tfqueues.
            device_placement: Whether to move batches to the device. None follows the accelerator.
            slice_fn_for_dispatch: As for `accelerate.Accelerator.prepare_data_loader`.

        Returns:
            Accelerate's wrapper around a `tfqueues.torch.DataLoader`, with `state_dict` and
            `load_state_dict`.
        """
        prepared = super().prepare_data_loader(data_loader, device_placement, slice_fn_for_dispatch)
        if prepared is data_loader:
            return prepared
        device = getattr(data_loader, "_target_device", None)
        self._dataloaders[-1] = replace_base_loader(prepared, device)
        return self._dataloaders[-1]

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """Create a loader for the rest of an epoch.

        Args:
            dataloader: A result of `prepare`.
            num_batches: The number of batches to skip.

        Returns:
            A loader that yields the remaining batches.
        """
        device = getattr(getattr(dataloader, "base_dataloader", None), "_target_device", None)
        return replace_base_loader(super().skip_first_batches(dataloader, num_batches), device)

    def _list_resumable_loaders(self) -> list[Any]:
        return [loader for loader in self._dataloaders if isinstance(loader, ResumableWrapper)]

    def _save_loader_states(self, models: Any, weights: Any, output_directory: str) -> None:
        states = [loader.state_dict() for loader in self._list_resumable_loaders()]
        torch.save(states, get_state_path(output_directory, self.process_index))

    def _load_loader_states(self, models: Any, input_directory: str) -> None:
        # A script may call `save_state` only on the main process.
        paths = [get_state_path(input_directory, rank) for rank in (self.process_index, 0)]
        if (path := next(filter(Path.exists, paths), None)) is not None:
            for loader, state in zip(
                self._list_resumable_loaders(), torch.load(path), strict=False
            ):
                loader.load_state_dict(state)
        elif Path(input_directory, "dl_state_dict.bin").exists():
            raise InvalidArgumentError(
                f"{input_directory} holds the position of torchdata's StatefulDataLoader, which "
                "tfqueues cannot load. Resume it with accelerate.Accelerator, or delete "
                "dl_state_dict.bin to restart the epoch."
            )
