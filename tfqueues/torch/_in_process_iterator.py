"""The iterator of a `DataLoader` without workers."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch.utils import data
from torch.utils.data import dataloader

from tfqueues.torch._device import StagedBatch
from tfqueues.torch._epoch_iterator import DATA_PIPE_TYPES, EpochIterator, draw_base_seed
from tfqueues.torch._fetching import ItemGroups
from tfqueues.torch._replay import ReadLog
from tfqueues.torch._state import find_order_generators
from tfqueues.torch._stateful import StatefulSource


class InProcessIterator(EpochIterator):
    """Loads each batch during `next`."""

    _profile_name = "_SingleProcessDataLoaderIter"

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        if loader.timeout:
            raise AssertionError(f"timeout={loader.timeout} requires num_workers > 0.")
        loaded = loader._tracker.pop_loaded_state()
        state = loaded and loaded["epoch"]
        self._start_progress(loader, state)
        self._progress.shared_seed = self._seed_data_pipe(loader, state)
        if not self._fetch_options.is_iterable:
            self._requests = self._open_sampler(loader, state, loaded is not None)
            self._fetch: Callable[[Any], Any] | None = self._fetch_options.make_fetcher()
        if state is None:
            draw_base_seed(loader.generator)  # PyTorch draws it even without workers.
        if isinstance(self._dataset, DATA_PIPE_TYPES):
            data.graph_settings.apply_sharding(
                self._dataset, *dataloader._get_distributed_settings()
            )
        if self._fetch_options.is_iterable:
            self._requests, self._fetch = (
                self._open_iterable(loader, state, loaded is not None),
                None,
            )
        self._meter = self._metrics.calls
        self._metrics.start_epoch()
        self._discard_batches(state)

    def _open_iterable(
        self, loader: Any, state: Mapping[str, Any] | None, is_loaded: bool
    ) -> Iterator[Any]:
        fetch_options, collate = self._fetch_options, self._fetch_options.make_collator()
        groups = ItemGroups(iter(()), fetch_options)

        def make_batches(items: Iterator[Any]) -> Iterator[Any]:
            groups.items, groups.has_ended = items, False
            return map(collate, groups)

        self._progress.log = log = ReadLog(
            find_order_generators(loader),
            [fetch_options.dataset],
            StatefulSource([fetch_options.dataset]),
            is_predetermined=False,
            max_lag=loader._tracker.max_pending_count,
            is_last=lambda _: groups.has_ended,
            wrap_iterator=make_batches,
        )
        if state is None or state["log"] is None:
            return log.start(partial(iter, fetch_options.dataset), is_loaded)
        return log.resume(partial(iter, fetch_options.dataset), state["log"])

    def _next_data(self) -> Any:
        progress, meter = self._progress, self._meter
        started_at, batch_count = meter.begin(), 0
        try:
            try:
                batch = next(self._requests)
            except StopIteration:
                progress.is_finished = True
                self._metrics.end_epoch()
                raise
            if self._fetch is not None:
                try:
                    batch = self._fetch(batch)
                except Exception as error:
                    progress.batch_count += 1
                    if isinstance(error, StopIteration):  # It would silently end the caller's loop.
                        raise RuntimeError("Computing a batch raised StopIteration.") from error
                    raise
                except BaseException:  # After Ctrl-C, the batch is still the next one.
                    self._requests = itertools.chain([batch], self._requests)
                    raise
            progress.batch_count += 1
            batch_count = 1
        finally:
            meter.end(started_at, batch_count)
        if self._stager is None:
            return batch
        batch = self._stager.start_staging(batch)
        return batch.finish() if type(batch) is StagedBatch else batch
