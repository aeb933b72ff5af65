"""`EpochIterator`: the base of the iterators of a `DataLoader`.

They consume the random generators and iterate over the sampler exactly when PyTorch's do.
"""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self

import torch
from torch.autograd import profiler
from torch.utils import data
from torch.utils.data import dataloader

from tfqueues.runners._batches.connection import BatchTimeoutError, WorkerExitError
from tfqueues.torch._device import BatchStager
from tfqueues.torch._fetching import make_fetch_options
from tfqueues.torch._progress import EpochProgress
from tfqueues.torch._replay import ReadLog
from tfqueues.torch._sampling import (
    get_epochs,
    is_predetermined,
    list_samplers,
    make_fast_iterator,
    set_epochs,
)
from tfqueues.torch._state import find_order_generators
from tfqueues.torch._stateful import StatefulSource

DATA_PIPE_TYPES = data.IterDataPipe, data.MapDataPipe


class EpochIterator(dataloader._BaseDataLoaderIter):  # type: ignore[misc]
    """What both iterators share. It does not refer to the loader, which may own it."""

    def __init__(self, loader: Any) -> None:
        self._fetch_options = make_fetch_options(loader)
        self._dataset, self._index_sampler = loader.dataset, loader._index_sampler
        self._metrics = loader._tracker.get_metrics(loader.num_workers)
        self._process_group = None
        if isinstance(self._dataset, data.IterDataPipe) and _is_distributed():
            self._process_group = torch.distributed.new_group(backend="gloo")
        if loader.pin_memory and loader.pin_memory_device:
            warnings.warn("pin_memory_device is deprecated, and is ignored.", stacklevel=2)
        self._stager = None
        if loader.pin_memory or loader._target_device is not None:
            stager = BatchStager(loader.pin_memory, loader._target_device)
            self._stager = stager if stager.is_needed else None
        self._reported_length: int | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not profiler._is_profiler_enabled:
            batch = self._next_data()
        else:
            with profiler.record_function(f"enumerate(DataLoader)#{self._profile_name}.__next__"):
                batch = self._next_data()
        if self._reported_length is not None and self._num_yielded > self._reported_length:
            warnings.warn(
                f"Length of IterableDataset {self._dataset} was reported to be "
                f"{self._reported_length}, but {self._num_yielded} samples have been fetched. With "
                "workers, each worker's copy of the dataset has to yield only its own shard.",
                stacklevel=2,
            )
        return batch

    @property
    def _num_yielded(self) -> int:
        return self._progress.batch_count

    def _start_progress(self, loader: Any, state: Mapping[str, Any] | None) -> None:
        self._progress = loader._tracker.progress = EpochProgress(loader.num_workers)
        self._reported_length = loader._IterableDataset_len_called
        if state is not None:
            self._progress.load_state(state)
            set_epochs([self._dataset], state["dataset_epochs"])
        self._progress.dataset_epochs = get_epochs([self._dataset])

    def _seed_data_pipe(self, loader: Any, state: Mapping[str, Any] | None) -> int | None:
        if not isinstance(self._dataset, data.IterDataPipe):
            return None
        if state is None:
            seed: int = dataloader._share_dist_seed(loader.generator, self._process_group)
        else:
            seed = state["shared_seed"]
        data.graph_settings.apply_random_seed(self._dataset, torch.Generator().manual_seed(seed))
        return seed

    def _open_sampler(
        self, loader: Any, state: Mapping[str, Any] | None, is_loaded: bool
    ) -> Iterator[Any]:
        """Return the requests of a map-style dataset from the position of `state` on."""
        index_sampler, samplers = self._index_sampler, list_samplers(self._index_sampler)
        is_fixed = is_predetermined(index_sampler)
        batch_size = index_sampler.batch_size if type(index_sampler) is data.BatchSampler else 0
        read_ahead_count = loader.num_workers * (loader.prefetch_factor or 0)
        self._progress.log = log = ReadLog(
            find_order_generators(loader),
            samplers,
            StatefulSource(samplers),
            is_predetermined=is_fixed,
            max_lag=read_ahead_count + loader._tracker.max_pending_count,
            is_last=lambda request: bool(batch_size) and len(request) < batch_size,
            index_sampler=None if is_fixed else index_sampler,
        )

        def make_iterator() -> Iterator[Any]:
            return make_fast_iterator(index_sampler) or iter(index_sampler)

        if state is None or state["log"] is None:
            return log.start(make_iterator, is_loaded)
        requests = log.resume(make_iterator, state["log"])
        if early_numbers := set(state["early_numbers"]):
            numbered = enumerate(requests, state["log"]["position"])
            return (request for number, request in numbered if number not in early_numbers)
        return requests

    def _discard_batches(self, state: Mapping[str, Any] | None) -> None:
        """Resume by repeating the batches that `state` cannot skip."""
        for _ in range(state["replayed_count"] if state else 0):
            try:
                self._next_data()
            except StopIteration:
                self._progress.is_finished = False
                return
            except (WorkerExitError, BatchTimeoutError):
                raise
            except Exception:  # The saved run has already received this exception.
                continue

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} cannot be pickled.")


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def draw_base_seed(generator: Any) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))
