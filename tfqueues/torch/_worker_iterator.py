"""The iterator of a `DataLoader` with worker processes."""

import itertools
import multiprocessing
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch.utils.data import dataloader

from tfqueues.runners._batches.workers import BatchWorkers
from tfqueues.torch._device import StagedBatch
from tfqueues.torch._epoch_iterator import DATA_PIPE_TYPES, EpochIterator, draw_base_seed
from tfqueues.torch._sampling import can_read_ahead, shuffles_with_global_generator
from tfqueues.torch._state import find_order_generators
from tfqueues.torch._worker_task import (
    AFTER_BATCH,
    AT_END,
    DataLoaderTask,
    EpochArgument,
    WorkerPosition,
)


class DefaultPrefetchFactor(int):
    """Marks a `prefetch_factor` that the user left unset, even if a framework passes it back."""


class WorkerIterator(EpochIterator):
    """Receives the batches of worker processes. With `persistent_workers`, it is reused."""

    _profile_name = "_MultiProcessingDataLoaderIter"

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if loader.prefetch_factor <= 0:
            raise AssertionError(f"prefetch_factor must be positive, got {loader.prefetch_factor}.")
        loaded = loader._tracker.loaded_state
        self._base_seed = loaded and loaded["base_seed"]
        self._first_shared_seed: int | None = None
        if self._base_seed is None:
            self._first_shared_seed = self._seed_data_pipe(loader, None)
        # PyTorch discards its first iterator over the sampler, whose creation may have effects.
        if self._base_seed is None or (loaded["epoch"] and loaded["epoch"]["has_new_workers"]):
            is_resumed = self._base_seed is not None
            with find_order_generators(loader).preserve_states() if is_resumed else nullcontext():
                iter(self._index_sampler)
        if self._base_seed is None:
            self._base_seed = draw_base_seed(loader.generator)
        worker_init_fn = loader.worker_init_fn
        if isinstance(self._dataset, DATA_PIPE_TYPES):
            settings = dataloader._get_distributed_settings()
            worker_init_fn = partial(dataloader._sharding_worker_init_fn, worker_init_fn, *settings)
        self._task = DataLoaderTask(self._fetch_options, self._base_seed, worker_init_fn)
        self._pool = BatchWorkers(
            self._task,
            loader.num_workers,
            loader.multiprocessing_context or multiprocessing.get_context(),
            "DataLoader",
            keeps_workers=loader.persistent_workers,
            metrics=self._metrics,
        )
        loader._tracker.segment_cache = self._pool.segment_cache
        self._reset(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Start an epoch. PyTorch's `DataLoader.__iter__` calls this for persistent workers."""
        loaded = loader._tracker.pop_loaded_state()
        state = loaded and loaded["epoch"]
        previous_positions = getattr(getattr(self, "_progress", None), "positions", None)
        self._start_progress(loader, state)
        progress = self._progress
        progress.base_seed = self._base_seed
        loaded_positions = progress.positions if state else None
        if state is None:
            if loaded and loaded["worker_snapshots"]:
                snapshots = loaded["worker_snapshots"]
                progress.positions = [WorkerPosition(snapshot=entry) for entry in snapshots]
                loaded_positions = progress.positions
            elif previous_positions is not None:
                progress.positions = [position.start_epoch() for position in previous_positions]
            progress.has_new_workers = previous_positions is None and loaded_positions is None
        if self._fetch_options.is_iterable:
            requests: Iterator[Any] = itertools.repeat(None)
        else:
            requests = self._open_sampler(loader, state, loaded is not None)
        progress.shared_seed = self._seed_data_pipe(loader, state)
        if state is None and progress.has_new_workers:
            progress.shared_seed = self._first_shared_seed
        self._task.shared_seed = progress.shared_seed
        self._start_batches(loader, requests, state, loaded_positions)
        self._discard_batches(state)

    def _start_batches(
        self,
        loader: Any,
        requests: Iterator[Any],
        state: Mapping[str, Any] | None,
        loaded_positions: list[WorkerPosition] | None,
    ) -> None:
        progress, fetch_options = self._progress, self._fetch_options
        early_numbers = set(state["early_numbers"] if state else ())
        first_number = progress.batch_count - len(early_numbers)
        # The numbers of the leading requests, between which the delivered ones are missing.
        self._end_number = max(early_numbers, default=first_number - 1) + 1
        self._leading_numbers = sorted(set(range(first_number, self._end_number)) - early_numbers)
        # Reading further ahead than PyTorch must have no effect, even if the epoch is abandoned.
        groups_requests = (
            type(loader.prefetch_factor) is DefaultPrefetchFactor
            and not fetch_options.is_iterable
            and can_read_ahead(self._index_sampler)
            and (not loader.persistent_workers or fetch_options.is_pure())
        )
        # A sampler may draw, or advance its epoch, during its last few reads.
        remaining_count = len(self._index_sampler) - progress.batch_count if groups_requests else 0
        if groups_requests and shuffles_with_global_generator(self._index_sampler):
            # The threads of `randperm` would otherwise compete with the starting workers, which
            # replace the state of that generator anyway.
            requests = itertools.chain(list(itertools.islice(requests, 1)), requests)
        first_worker_id = progress.next_worker_id if fetch_options.is_iterable else first_number
        self._initial_seconds = self._metrics.calls.total - progress.loading_seconds
        self._batches = self._pool.start_epoch(
            requests,
            EpochArgument(progress.shared_seed, loaded_positions),
            prefetch=int(loader.prefetch_factor),
            groups_requests=groups_requests,
            timeout=loader.timeout or None,
            in_order=loader.in_order,
            first_worker_id=first_worker_id % loader.num_workers,
            groupable_count=remaining_count - 3,
        )
        if self._stager is not None and self._stager.pinner is not None:
            self._batches.prepare_buffers = self._stager.pinner.pin_buffers

    def _next_data(self) -> Any:
        batches, progress, stager = self._batches, self._progress, self._stager
        if stager is not None and stager.pinner is not None:
            stager.pinner.recycle_segments()
        timing = AT_END
        while timing == AT_END:
            request_index = batches.request_index
            try:
                result = next(batches)
            except StopIteration:
                progress.is_finished = True
                raise
            except Exception:
                if batches.request_index != request_index and not batches.is_closed:
                    self._add_result(None, AFTER_BATCH)
                raise
            batch, changes, timing = result[:3]
            self._add_result(changes, timing)
        if stager is None:
            return batch
        if len(result) == 3:
            batch = stager.start_staging(batch)
        # The copy of the next batch overlaps with the step, even if the step ends with a wait.
        batches.prepare_next_batch(self._stage_result)
        return batch.finish() if type(batch) is StagedBatch else batch

    def _stage_result(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        assert self._stager is not None
        return self._stager.start_staging(result[0]), *result[1:], True

    def _add_result(self, changes: dict[str, Any] | None, timing: int) -> None:
        progress, index = self._progress, self._batches.request_index
        if self._fetch_options.is_iterable:
            number = progress.batch_count
        elif index < len(self._leading_numbers):
            number = self._leading_numbers[index]
        else:
            number = self._end_number + index - len(self._leading_numbers)
        progress.add_result(number, self._batches.worker_id, changes, timing)
        progress.loading_seconds = self._metrics.calls.total - self._initial_seconds

    @property
    def has_workers(self) -> bool:
        return bool(self._pool.process_ids)

    def _shutdown_workers(self) -> None:
        self._pool.close()
