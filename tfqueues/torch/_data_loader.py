"""`DataLoader`: PyTorch's class, on the batch workers of this package."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch.utils import data

from tfqueues._specs.state_dict import State
from tfqueues.torch._fabric import restore_fabric_epoch
from tfqueues.torch._in_process_iterator import InProcessIterator
from tfqueues.torch._state import LoaderTracker, load_state, save_state
from tfqueues.torch._worker_iterator import DefaultPrefetchFactor, WorkerIterator

Item_co = TypeVar("Item_co", covariant=True)


class DataLoader(data.DataLoader[Item_co]):  # type: ignore[misc]
    """A faster `torch.utils.data.DataLoader` with equal batches, which can resume an epoch.

    Every argument except `device` has the meaning that it has in PyTorch.

    Args:
        dataset: A map-style or iterable dataset.
        batch_size: The number of samples in a batch. None disables batching.
        shuffle: Whether each epoch has a new random order.
        sampler: Yields the indices of the samples.
        batch_sampler: Yields the indices of each batch.
        num_workers: The number of worker processes. With 0, `next` loads each batch.
        collate_fn: Makes a batch from a list of samples.
        pin_memory: Whether the tensors of a batch are in pinned memory.
        drop_last: Whether an incomplete last batch is dropped.
        timeout: The maximum seconds to wait for a worker's batch, or 0 for no limit.
        worker_init_fn: Called in each worker with its ID, after the worker is seeded.
        multiprocessing_context: A start method or a `multiprocessing` context.
        generator: The generator for shuffling and for the workers' seeds.
        prefetch_factor: The number of batches that each worker loads in advance. None means 2, or
            more if batches are small and cheap, and loading more changes no result.
        persistent_workers: Whether the workers stay alive between epochs.
        pin_memory_device: Deprecated in PyTorch, and ignored.
        in_order: Whether batches are delivered in the order of the sampler.
        device: The device to which the tensors of each batch are moved. A copy to a GPU overlaps
            with the step on the previous batch.

    Raises:
        TypeError: `dataset` is a `tfqueues.data.Dataset`, which `tfqueues.Loader` reads.
        ValueError: An argument is invalid, or conflicts with another.
        RuntimeError: `device` does not name a device.
    """

    _iterator: WorkerIterator | None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: Any = None,
    ) -> None:
        if isinstance(dataset, getattr(sys.modules.get("tfqueues.data._dataset"), "Dataset", ())):
            raise TypeError(
                "DataLoader: dataset is a tfqueues Dataset, which is neither map-style nor an "
                "IterableDataset. Use tfqueues.Loader(dataset, engine='torch') instead."
            )
        # Private, because subclasses of PyTorch's class use the name `device` for themselves.
        self._target_device = None if device is None else torch.device(device)
        if device is not None:
            self.device = device  # Lightning rebuilds a loader from its public attributes.
        if prefetch_factor is None and num_workers > 0:
            prefetch_factor = DefaultPrefetchFactor(2)
        self._tracker = LoaderTracker()
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )

    def __iter__(self) -> Any:
        """Start an epoch, or continue the one whose state was loaded.

        Returns:
            An iterator over the batches.
        """
        if self._iterator is not None and not self._iterator.has_workers:
            self._iterator = None  # A persistent worker has died, so new ones are needed.
        return super().__iter__()

    def _get_iterator(self) -> Any:
        restore_fabric_epoch(self)
        if not self.num_workers:
            return InProcessIterator(self)
        self.check_worker_number_rationality()
        return WorkerIterator(self)

    def state_dict(self) -> State:
        """Return the position after the latest batch of the latest iteration.

        Returns:
            Plain data, which `torch.load` reads with its defaults.
        """
        return self._get_state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration continue from a saved position.

        This also restores the random generators of this process on which later batches depend.

        Args:
            state_dict: A result of `state_dict`, from any rank. An empty one is ignored.

        Raises:
            InvalidArgumentError: The state is corrupt, or its position has no meaning with this
                loader's dataset length, batch size or world size.
        """
        if state_dict != {}:
            load_state(self, state_dict)
            self._iterator = None

    def _get_state(self, pending_count: int = 0, finished: bool = False) -> State:
        """Return the state before the last `pending_count` batches, or at the next epoch."""
        return save_state(self, pending_count, finished)

    def _get_position(self) -> int:
        """Return the number of batches of the latest iteration, including any before a resume."""
        if (loaded := self._tracker.loaded_state) is not None:
            return int(loaded["original"]["epoch"]["batch_count"]) if loaded["epoch"] else 0
        return 0 if self._tracker.progress is None else self._tracker.progress.batch_count
