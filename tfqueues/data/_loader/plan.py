"""`EpochPlan`: assembles the producer and the output options of one epoch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tfqueues._specs.state_dict import State
from tfqueues.data._dataset import Dataset
from tfqueues.data._images.directory import shuffle_image_files
from tfqueues.data._iterator import DatasetIterator
from tfqueues.data._loader.builder import BatchBuilder, takes_rng
from tfqueues.data._loader.items import ReadOptions
from tfqueues.data._loader.iterator import Epoch, OutputOptions
from tfqueues.data._loader.metrics import EpochMetrics
from tfqueues.data._loader.producers import (
    IndexProducer,
    IterableProducer,
    is_distributed_dataset,
)
from tfqueues.data._loader.sampling import EpochOrder, IndexSchedule, SamplingOptions
from tfqueues.data._loader.sources import is_torch_data
from tfqueues.data._loader.workers import LoaderWorkers
from tfqueues.data._pipeline.context import SeedState
from tfqueues.data._transforms.pack_sequences import (
    add_attention_arguments,
    yields_rows_for_transformers,
)
from tfqueues.resources import QueueBase
from tfqueues.runners._leases import LeaseScope
from tfqueues.sessions._placement import Placement
from tfqueues.sessions._transfer.copy_policy import COPY_BEFORE_REUSE, COPY_NOTHING


@dataclass(frozen=True)
class EpochPlan:
    """The parts of an epoch that every type of source has.

    Attributes:
        position: Where the epoch resumes, or None to start at its beginning.
    """

    builder: BatchBuilder
    sampling: SamplingOptions
    workers: LoaderWorkers
    placement: Placement | None
    position: State | None

    def make_indexed_epoch(self, partition_epoch: int) -> Epoch:
        """Return an epoch over the builder's map-style dataset."""
        builder, workers = self.builder, self.workers
        seed, epoch, _, is_seed_explicit = builder.epoch_seed
        # One rank's state must determine the others' order, and their drawn seeds may differ.
        order_seed = seed if is_seed_explicit or not self.sampling.partition else 0
        order = EpochOrder(order_seed, epoch, partition_epoch)
        uses_keys = takes_rng(builder.fn) or (is_seed_explicit and workers.are_processes)
        make_schedule = partial(IndexSchedule, self.sampling, order, uses_keys, self.position)
        metrics = EpochMetrics(relays=False)
        make_producer = partial(IndexProducer, make_schedule, builder, workers, metrics)
        output = self._make_output_options(builder.dataset, workers.are_processes, None)
        return Epoch(make_producer, self.position, output, metrics, None)

    def make_iterable_epoch(self, source: Any, shuffle_buffer: int) -> Epoch:
        """Return an epoch over `source`. A `Dataset` must already be this rank's shard."""
        builder, sampling = self.builder, self.sampling
        seed, epoch, stream_key, _ = builder.epoch_seed
        sequence = np.random.SeedSequence(seed, spawn_key=(epoch, *stream_key))
        shuffle_seed = int(sequence.generate_state(1)[0])
        partition, uses_buffer, finish_batch = sampling.partition, sampling.shuffle, None
        if isinstance(source, Dataset):
            partition, seed_state = None, SeedState(shuffle_seed)
            if uses_buffer and (stage := shuffle_image_files(source.stage, 2, seed_state)):
                source, uses_buffer = Dataset(stage), False
            if builder.uses_collator and yields_rows_for_transformers(source.stage):
                finish_batch = add_attention_arguments
            # Dropping an element after `distribute` would give the ranks unequal counts.
            if builder.skips_errors and not is_distributed_dataset(source):
                source = source.ignore_errors(log_warning=True)
        buffer_size = shuffle_buffer if uses_buffer else None
        options = ReadOptions(
            sampling.batch_size, sampling.drop_last, buffer_size, shuffle_seed, partition
        )
        is_observed = isinstance(source, Dataset | DatasetIterator | QueueBase)
        metrics = EpochMetrics(relays=is_observed or hasattr(type(source), "_get_source"))
        leases = LeaseScope()
        make_producer = partial(
            IterableProducer, source, options, builder, self.workers, metrics, leases, self.position
        )
        output = self._make_output_options(source, False, finish_batch)
        return Epoch(make_producer, self.position, output, metrics, leases)

    def _make_output_options(
        self, source: Any, are_batches_copies: bool, finish_batch: Callable[[Any], Any] | None
    ) -> OutputOptions:
        builder = self.builder
        return OutputOptions(
            self.placement,
            COPY_NOTHING if builder.uses_collator or are_batches_copies else COPY_BEFORE_REUSE,
            builder.collate_fn is None and is_torch_data(source),
            builder.collator.padding.multiple,
            self.sampling.batch_size,
            finish_batch,
        )
