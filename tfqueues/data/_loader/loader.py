"""`Loader`: batches from a dataset, computed in the caller's thread or by workers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self
from weakref import WeakSet

from tfqueues._specs.state_dict import State, make_state, read_state_contents
from tfqueues._utils.arguments import as_count
from tfqueues._utils.context_managers import ExitMixin
from tfqueues.data._dataset import Dataset
from tfqueues.data._kernels.collate import BatchAllocator
from tfqueues.data._loader.arguments import check_arguments
from tfqueues.data._loader.builder import BatchBuilder, EpochSeed, takes_rng
from tfqueues.data._loader.collation import DISPLAY_NAME, ItemCollator, make_padding_options
from tfqueues.data._loader.iterator import (
    Epoch,
    LoaderIterator,
    raise_abandoned_epoch,
)
from tfqueues.data._loader.metrics import EpochMetrics
from tfqueues.data._loader.plan import EpochPlan
from tfqueues.data._loader.producers import (
    is_read_by_workers,
)
from tfqueues.data._loader.sampling import SamplingOptions
from tfqueues.data._loader.seeds import LoaderSeed
from tfqueues.data._loader.sharding import LoaderShard, find_shard, make_unsharded_error
from tfqueues.data._loader.sources import as_dataset, is_map_style, is_torch_data
from tfqueues.data._loader.state import (
    LoaderState,
    adapt_to_shard,
    decode_contents,
    encode_contents,
    get_source_history,
    get_source_signature,
    has_own_state,
    load_source_history,
)
from tfqueues.data._loader.workers import LoaderWorkers
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError
from tfqueues.runners._executor import FeedStatistics
from tfqueues.sessions._placement import make_placement


class Loader(ExitMixin):
    """Iterates over batches of `fn(item)` for the items of `source`.

    Each `iter(loader)` starts the next epoch. Batches are PyTorch tensors if the items hold tensors
    or `source` is a PyTorch dataset, and otherwise NumPy arrays. If an item fails, the iterator
    raises `ProducerError` in place of its batch.

    Args:
        source: A map-style dataset (with `__len__` and `__getitem__`), a table, a tuple or dict of
            columns with equal lengths, or an iterable. An iterator provides only one epoch.
        fn: A function that is applied to each item, or None. If it has a parameter named `rng`,
            that receives a NumPy generator determined by the seed, the epoch, the shard and the
            item's index.
        batch_size: The number of items in a batch, or None to yield each item as it is.
        workers: The number of workers, or "auto". With 0, batches are computed in the caller's
            thread. The default is 0, or 1 if `processes` selects a type of process.
        processes: The type of the workers: True or None for forked processes, False for threads,
            the name of a `multiprocessing` start method, or `RayWorkers()`.
        shuffle: Whether to shuffle each epoch. A map-style dataset is permuted, and an iterable is
            shuffled in a buffer of `shuffle_buffer` items.
        seed: The seed of the order, of `rng`, and of the generators in worker processes. If None,
            it is drawn from PyTorch's generator if PyTorch is imported, and is otherwise random.
        shard: In a job of several ranks, whether each rank reads only its part of the items. It is
            required unless the sampler or the source shows that it is sharded.
        device: The device to which batches are copied, or None.
        engine: The library whose tensors are returned, such as "torch" or "jax". If None, it is
            inferred from `device` and `source`.
        sampler: An iterable of indices into a map-style dataset, which is iterated once in each
            epoch. It requires `shuffle=False`.
        batch_sampler: An iterable of the lists of indices of each batch. It replaces `batch_size`,
            `shuffle`, `sampler` and `drop_last`.
        collate_fn: A function that turns the list of a batch's items into the batch, or None.
        drop_last: Whether to omit a last batch with fewer than `batch_size` items.
        on_error: "raise", or "skip" to omit a failing item from its batch, log it, and count it in
            `skipped_count`.
        pad: Whether items may differ in shape and are padded to the largest in their batch, or a
            sequence of the axes that may differ. True means axis 0.
        padding_values: The value to pad with, either one scalar or one for each component. If None,
            it is zero or the empty string.
        pad_to_multiple: If not None, dimensions that vary are rounded up to a multiple of this.
        return_lengths: Whether to yield `(batch, lengths)`, with the unpadded lengths.
        prefetch: The number of batches that each worker prepares ahead. Processes prepare more if
            the batches are small and cheap.
        shuffle_buffer: The number of items in the shuffle buffer of an iterable source.

    Raises:
        TypeError: If `source` is neither map-style nor iterable, or a function is not callable.
        InvalidArgumentError: If a count is out of range, the columns in `source` differ in length,
            or two arguments exclude each other.
    """

    def __init__(
        self,
        source: Any,
        fn: Callable[..., Any] | None = None,
        batch_size: int | None = 1,
        *,
        workers: int | Literal["auto"] | None = None,
        processes: Any = None,
        shuffle: bool = False,
        seed: int | None = None,
        shard: bool | None = None,
        device: Any = None,
        engine: str | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        pad: bool | Sequence[int] = False,
        padding_values: Any = None,
        pad_to_multiple: int | None = None,
        return_lengths: bool = False,
        prefetch: int = 2,
        shuffle_buffer: int = 1024,
    ) -> None:
        self.dataset = as_dataset(source)
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.batch_size = None if batch_size is None else as_count(batch_size, "batch_size", 1)
        self.drop_last = drop_last
        self.epoch = 0
        """The number of the epoch that the next `iter(loader)` starts."""
        self._is_map_style = is_map_style(self.dataset)
        self._fn, self._collate_fn, self._shuffle, self._shard = fn, collate_fn, shuffle, shard
        self._skips_errors = on_error == "skip"
        self._padding = make_padding_options(pad, padding_values, pad_to_multiple, return_lengths)
        check_arguments(
            self.dataset,
            fn=fn,
            collate_fn=collate_fn,
            batch_size=self.batch_size,
            sampler=sampler,
            batch_sampler=batch_sampler,
            shuffle=shuffle,
            drop_last=drop_last,
            shard=shard,
            on_error=on_error,
            is_padded=bool(self._padding.axes or return_lengths),
        )
        self._seed = LoaderSeed(seed)
        self._shuffle_buffer = as_count(shuffle_buffer, "shuffle_buffer", 1)
        reader = getattr(self.dataset, "__getitem__" if self._is_map_style else "__iter__")
        self._workers = LoaderWorkers(workers, processes, prefetch, [fn, collate_fn, reader])
        if engine is None and device is not None and is_torch_data(self.dataset):
            engine = "torch" if isinstance(device, str) else None
        self._placement = None if device is engine is None else make_placement(device, engine)
        self._collator = ItemCollator(self._padding, BatchAllocator())
        self._sharded_datasets: dict[Any, Dataset] = {}
        self._epochs: WeakSet[Epoch] = WeakSet()
        self._metrics: EpochMetrics | None = None
        # The most recent epoch with the state at its start, unless the next epoch was chosen since.
        self._current: tuple[Epoch, LoaderState] | None = None
        self._latest_epoch: Epoch | None = None
        self._forwarded_epoch: int | None = None
        self._loaded_state: LoaderState | None = None
        self._has_loaded_history = self._has_used_iterator = False

    @property
    def seed(self) -> int:
        """The seed of the order and of the random numbers."""
        return self._seed.get_value(self._uses_seed())

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = LoaderSeed(seed)

    @property
    def skipped_count(self) -> int:
        """The number of items that `on_error="skip"` has omitted in the most recent epoch."""
        metrics = self._metrics
        return 0 if metrics is None else metrics.skipped_count + metrics.ignored_count

    def __len__(self) -> int:
        """Return the number of batches in an epoch on this rank."""
        shard = self._find_shard() or LoaderShard()
        sampling = self._get_sampling_options(shard)
        index_source: Any = self.dataset if sampling.sampler is None else sampling.sampler
        return sampling.count_batches(len(index_source))

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Set the number of the next epoch, which determines its order and random numbers.

        The number is also passed to the `set_epoch` method of the sampler and of the source, if
        they have one. Without this call, each iteration uses the next number.

        Args:
            epoch: The epoch number, from 0.

        Raises:
            InvalidArgumentError: If `epoch` is negative.
        """
        self.epoch, self._current = as_count(epoch, "epoch"), None
        self._forward_epoch(self.epoch)

    def _forward_epoch(self, epoch: int) -> None:
        self._forwarded_epoch = epoch
        # Only explicit calls are forwarded. If each iteration also advanced a distributed sampler,
        # an extra iteration on one rank would desynchronize the ranks.
        inner_sampler = getattr(self.batch_sampler, "sampler", None)
        sources = self.dataset, *self._sharded_datasets.values()
        for target in self.sampler, self.batch_sampler, inner_sampler, *sources:
            if set_epoch := getattr(target, "set_epoch", None):
                set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        shard = self._get_shard()
        sampler = self._get_sampling_options(shard).sampler
        if isinstance(self.dataset if sampler is None else sampler, Iterator):
            if self._has_used_iterator:
                raise FailedPreconditionError(
                    "The Loader's source or sampler is an iterator, which provides only one epoch."
                )
            self._has_used_iterator = True
        position = stream_key = None
        if (loaded := self._loaded_state) is not None and loaded.epoch == self.epoch:
            loaded = self._adapt_state(loaded, shard)
            position, stream_key = loaded.position, loaded.stream_key
        self._seed.start_epoch(self.epoch, is_resumed=position is not None)
        start_state = self._make_state(shard, position, stream_key)
        epoch = self._make_epoch(shard, start_state)
        self._current, self._latest_epoch, self._metrics = (
            (epoch, start_state),
            epoch,
            epoch.metrics,
        )
        self._epochs.add(epoch)
        self.epoch, self._loaded_state, self._has_loaded_history = self.epoch + 1, None, False
        return LoaderIterator(epoch, sampler is not None or self._reads_source_in_caller())

    def _reads_source_in_caller(self) -> bool:
        """Return whether the source or `fn` runs only while the caller is in `next`."""
        source, workers = self.dataset, self._workers
        if not workers.count:
            return True
        is_read_in_caller = not (self._is_map_style or is_read_by_workers(source, workers))
        return workers.are_processes and is_read_in_caller

    def _make_epoch(self, shard: LoaderShard, state: LoaderState) -> Epoch:
        seed = self._seed
        # Without `set_epoch`, seeding PyTorch again repeats the epochs.
        number = max(state.epoch - seed.first_epoch * (self._forwarded_epoch is None), 0)
        stream_key = shard.key if state.stream_key is None else state.stream_key
        builder = BatchBuilder(
            self.dataset if self._is_map_style else None,
            self._fn,
            self._collate_fn,
            self._collator,
            self.batch_size is not None or self.batch_sampler is not None,
            self._skips_errors,
            EpochSeed(state.seed, number, stream_key, seed.is_explicit),
        )
        sampling = self._get_sampling_options(shard)
        plan = EpochPlan(builder, sampling, self._workers, self._placement, state.position)
        if self._is_map_style:
            return plan.make_indexed_epoch(self._forwarded_epoch or 0)
        return plan.make_iterable_epoch(self._get_sharded_source(shard), self._shuffle_buffer)

    def _get_sampling_options(self, shard: LoaderShard) -> SamplingOptions:
        has_batch_sampler = self.batch_sampler is not None
        return SamplingOptions(
            self.batch_sampler if has_batch_sampler else self.sampler,
            has_batch_sampler,
            self.batch_size or 1,
            bool(self.drop_last),
            bool(self._shuffle),
            shard.partition,
        )

    def _uses_seed(self) -> bool:
        return bool(self._shuffle) or self._workers.are_processes or takes_rng(self._fn)

    def _find_shard(self) -> LoaderShard | None:
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        return find_shard(self._shard, None if self._is_map_style else self.dataset, sampler)

    def _get_shard(self) -> LoaderShard:
        if (shard := self._find_shard()) is None:
            raise make_unsharded_error()
        return shard

    def _get_sharded_source(self, shard: LoaderShard) -> Any:
        """Return the source, or this rank's shard of a `Dataset`, which skips the others' work."""
        if shard.partition is None or not isinstance(self.dataset, Dataset):
            return self.dataset
        if shard.partition not in self._sharded_datasets:
            self._sharded_datasets[shard.partition] = self.dataset.shard(*shard.key)
        return self._sharded_datasets[shard.partition]

    def _get_source(self) -> Any:
        return self.dataset

    def statistics(self) -> FeedStatistics:
        """Return the statistics of the most recent epoch.

        Returns:
            A snapshot of that epoch's counters, in which `items` counts the yielded items.

        Raises:
            FailedPreconditionError: If no epoch has started.
        """
        if self._metrics is None:
            raise FailedPreconditionError(
                "The Loader has no statistics, because no epoch has started."
            )
        return self._metrics.statistics()

    def state_dict(self) -> State:
        """Return the position after the last yielded batch.

        Returns:
            A state for `load_state_dict`, which `tfqueues.save` can store and `torch.load` reads
            with its defaults.

        Raises:
            FailedPreconditionError: If the source or the sampler cannot be resumed, or if an epoch
                over an iterable has failed or was abandoned before this call.
        """
        return self._get_state()

    def _get_state(self, pending_batches: Sequence[Any] = (), finished: bool = False) -> State:
        """Return a state for a consumer that reads an iterable ahead or stops before its end.

        Args:
            pending_batches: The last yielded batches, which a resumed epoch yields again. Over a
                map-style dataset, only their number matters.
            finished: Whether the state is for the start of the next epoch.
        """
        shard = self._find_shard() or LoaderShard()
        epoch, state = self._current or (None, self._loaded_state)
        if epoch and state and not finished and (pending_batches or not epoch.has_ended):
            state = replace(state, position=epoch.get_position(pending_batches))
        elif epoch or state is None or state.epoch != self.epoch:
            state = self._make_state(shard, None, None)
        state = replace(state, forwarded_epoch=self._forwarded_epoch, history=None)
        if state.position is None and not self._is_map_style:
            state = replace(state, history=self._get_history(shard, finished))
        return make_state(DISPLAY_NAME, self._get_declaration(), encode_contents(state))

    def _make_state(
        self, shard: LoaderShard, position: State | None, stream_key: tuple[int, ...] | None
    ) -> LoaderState:
        header = self.epoch, position, self._forwarded_epoch, self.seed, self._seed.get_state()
        return LoaderState(*header, None, shard.key, stream_key, self.batch_size or 1)

    def _get_history(self, shard: LoaderShard, finished: bool) -> Any:
        source, latest = self._get_sharded_source(shard), self._latest_epoch
        if is_read_by_workers(source, self._workers):
            return None
        if has_own_state(source) and not (finished or self._has_loaded_history):
            if latest is None:
                return None
            if latest.is_started and not latest.has_ended:
                raise_abandoned_epoch()
        return get_source_history(source)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration resume the epoch in which `state` was taken.

        Args:
            state: A result of `state_dict`, from a Loader with the same source, `shuffle` setting
                and use of a sampler.

        Raises:
            InvalidArgumentError: If `state` is malformed, belongs to a different Loader
                configuration, or is another rank's and determines no position for this rank.
        """
        declaration, shard = self._get_declaration(), self._find_shard() or LoaderShard()
        with read_state_contents(state, DISPLAY_NAME, declaration, DISPLAY_NAME) as contents:
            loaded = decode_contents(contents, self._is_map_style)
            self._check_reader_count(loaded.position)
            seed = self._seed.copy_with_state(loaded.seed, loaded.seed_details)
            # Without a key, the process group may not exist yet, so `__iter__` adapts the state.
            if shard.key:
                if loaded.shard_key not in (None, shard.key) and not self._shares_seed(
                    loaded, shard
                ):
                    seed = self._seed
                loaded = self._adapt_state(loaded, shard)
            if loaded.forwarded_epoch is not None:
                self._forward_epoch(loaded.forwarded_epoch)
            if loaded.history is not None:
                load_source_history(self._get_sharded_source(shard), loaded.history)
        self._seed, self.epoch, self._loaded_state = seed, loaded.epoch, loaded
        self._current = self._latest_epoch = None
        self._has_loaded_history, self._has_used_iterator = loaded.history is not None, False
        self._forwarded_epoch = loaded.forwarded_epoch

    def _shares_seed(self, state: LoaderState, shard: LoaderShard) -> bool:
        """Return whether this rank can continue with the seed in another rank's `state`."""
        return self.seed == state.seed if self._seed.is_explicit else shard.is_disjoint

    def _adapt_state(self, state: LoaderState, shard: LoaderShard) -> LoaderState:
        sampling = self._get_sampling_options(shard) if self._is_map_style else None
        return adapt_to_shard(state, shard, self.dataset, sampling, self._shares_seed(state, shard))

    def _check_reader_count(self, position: State | None) -> None:
        if position is None or not position.get("is_split"):
            return
        workers, reader_count = self._workers, len(position["readers"])
        if not is_read_by_workers(self.dataset, workers) or workers.count != reader_count:
            raise InvalidArgumentError(
                f"Loader: cannot load state: its dataset is divided among {reader_count} worker "
                f"processes, so it requires workers={reader_count}."
            )

    def _get_declaration(self) -> State:
        return {
            "length": len(self.dataset) if self._is_map_style else None,
            "shuffle": bool(self._shuffle),
            "sampler": "batches" if self.batch_sampler is not None else self.sampler is not None,
            "pipeline": get_source_signature(self.dataset),
        }

    def close(self) -> None:
        """Stop the workers now, instead of at garbage collection.

        An epoch in progress raises `ProducerError`. A later epoch starts new workers.
        """
        for epoch in list(self._epochs):
            epoch.cancel()
        self._workers.close()
        self._collator = ItemCollator(self._padding, BatchAllocator())

    def __enter__(self) -> Self:
        return self

    def _exit(self, error: BaseException | None) -> None:
        self.close()
