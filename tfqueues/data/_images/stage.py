"""The stage of `decode_images`."""

import multiprocessing
import sys
from dataclasses import dataclass
from typing import Any

from tfqueues.data._images.block_decoder import BlockDecoder
from tfqueues.data._images.crops import CenterCrop, RandomCrop
from tfqueues.data._images.directory import FileLookup
from tfqueues.data._images.files import ImageFiles
from tfqueues.data._images.pixel_cache import PixelCache
from tfqueues.data._pipeline.blocks import ColumnarBlock
from tfqueues.data._pipeline.collation import Collator
from tfqueues.data._pipeline.context import Context, SeedState
from tfqueues.data._pipeline.parallel import ParallelCursor, ParallelOptions
from tfqueues.data._pipeline.stage import UNKNOWN_CARDINALITY, Cursor, ReadResult, Stage, Transform
from tfqueues.data._pipeline.thread_limits import ThreadPool
from tfqueues.data._transforms.batch import Batch
from tfqueues.data._transforms.select import IgnoreErrors
from tfqueues.sessions._transfer.host_arrays import find_memory_block

# The duration of a work item. Each item wakes the consumer, which competes for a core and the GIL.
_ITEM_SECONDS = 0.01
# A larger batch is copied from its images, as its size may far exceed the length of the dataset.
_MAX_SLAB_BYTES = 1 << 30
# Each image acquires the GIL several times, so more threads delay every op of a training step.
_MAX_DEFAULT_THREADS = 4
# An image up to this size holds the GIL for most of its time, so threads do not run in parallel.
MAX_THUMBNAIL_LENGTH = 64
# Fewer thumbnails take less time than starting processes does.
_MIN_FORKED_THUMBNAIL_COUNT = 1024
_MAX_AUTO_PROCESSES = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class DecodeImages(Transform):
    kind = "decode_images"
    tuning_fields = ("workers", "processes", "is_auto", "cache", "max_pixels", "batch_size")
    shardable = True
    has_random_values = True
    key: str
    """The field of an element that contains its image."""
    size: tuple[int, int]
    crop: CenterCrop | RandomCrop
    flip: bool
    random: SeedState | None
    workers: int
    processes: Any
    is_auto: bool
    cache: PixelCache | None
    max_pixels: int
    batch_size: int | None = None
    """The size of the following `batch`, into which the workers write. Set by `build_plan`."""

    def open(self, context: Context) -> Cursor:
        pool: ThreadPool | None = context.options.get("thread_pool")
        worker_count = self.workers if pool is None else min(self.workers, pool.num_threads)
        # A daemon, such as a worker of a DataLoader, cannot start `multiprocessing` children.
        is_daemon = multiprocessing.current_process().daemon
        can_fork = not is_daemon and context.options.get("share_workers") is None
        processes = self._select_processes(worker_count, can_fork)
        decoder = BlockDecoder(self, context, bool(processes))
        if processes == "fork" and can_fork and self._get_local_files():
            # Imported on demand, because the import is slow and works only on Linux.
            from tfqueues.data._images.forked_workers import ForkedWorkersCursor

            worker_count = min(worker_count, _MAX_AUTO_PROCESSES) if self.is_auto else worker_count
            return ForkedWorkersCursor(self, context, decoder, worker_count)
        options = ParallelOptions(
            processes=processes and context.shared.get_worker_pool(processes),
            worker_count=worker_count,
            is_auto=self.is_auto and pool is None,
            item_seconds=_ITEM_SECONDS,
        )
        return DecodeImagesCursor(self, context, decoder, options)

    def cardinality(self) -> int:
        return self.input.cardinality()

    @property
    def is_elementwise(self) -> bool:
        return True

    def build_plan(self, downstream_stages: tuple[Stage, ...] = ()) -> Stage:
        plan = super().build_plan(downstream_stages)
        consumers = (stage for stage in downstream_stages if not isinstance(stage, IgnoreErrors))
        batch = next(consumers, None)
        # A queue element's lease is forwarded when it is read, which must not be a batch early.
        if type(batch) is not Batch or len(batch.sizes) > 1 or self.may_lease():
            return plan
        if batch.sizes[0] * self.size[0] * self.size[1] * 3 > _MAX_SLAB_BYTES:
            return plan
        return plan.with_attributes(batch_size=batch.sizes[0])

    def get_deferred_files(self) -> ImageFiles | None:
        """Return the files that the workers read, or None if the input yields their bytes."""
        lookup = self.input
        return lookup.files if isinstance(lookup, FileLookup) and lookup.defers_reads else None

    def _get_local_files(self) -> ImageFiles | None:
        files = self.get_deferred_files()
        return files if files is not None and files.directory.is_local else None

    def _select_processes(self, worker_count: int, can_fork: bool) -> Any:
        """Return `processes`. By default, only workers that read local files are processes."""
        if self.processes is not None:
            return worker_count > 0 and self.processes
        files = self._get_local_files()
        if files is None or self.cache is not None or worker_count < 2 or sys.platform != "linux":
            return False
        if worker_count > _MAX_DEFAULT_THREADS and not self.is_auto:
            return "fork" if can_fork else True
        length = self.cardinality()
        length = len(files.names) if length == UNKNOWN_CARDINALITY else length
        is_short = 0 <= length < _MIN_FORKED_THUMBNAIL_COUNT
        has_thumbnails = max(self.size) <= MAX_THUMBNAIL_LENGTH
        return "fork" if can_fork and has_thumbnails and not is_short else False

    def fuse(self) -> Stage:
        if isinstance(self.input, FileLookup) and self.key == "image":
            return self.with_inputs([self.input.with_attributes(defers_reads=True)])
        return self


class DecodeImagesCursor(ParallelCursor):
    """Returns the rows of a slab as one columnar block, which `batch` yields without a copy."""

    def __init__(
        self, stage: DecodeImages, context: Context, decoder: BlockDecoder, options: ParallelOptions
    ) -> None:
        super().__init__(stage, context, decoder, options)
        self._key, self._batch_size = stage.key, None if options.processes else stage.batch_size
        self._has_workers = stage.workers > 0
        self._collator = Collator(stage.name)

    def read(self, limit: int) -> ReadResult:
        if limit != self._batch_size:
            return super().read(limit)
        elements: list[Any] = []
        while len(elements) < limit:
            try:
                # With workers, the argument sets how far they read ahead.
                reads_ahead = self._has_workers and not self.input.leases.is_on_demand
                result = super().read(limit if reads_ahead else limit - len(elements))
            except Exception:
                self._unread_elements(elements)
                raise
            if isinstance(result, tuple):
                return elements, *result
            if not result:
                return elements
            elements += result
        self._unread_elements(elements[limit:])
        return self._merge_rows(elements[:limit])

    def _unread_elements(self, elements: list[Any]) -> None:
        if elements:
            self.restored_results.insert(0, elements)

    def _merge_rows(self, elements: list[Any]) -> ReadResult:
        """Return the batch of `elements` if their images are one slab, and otherwise `elements`."""
        key = self._key
        slab = elements[0][key].base
        is_slab = find_memory_block(slab) is not None  # An image from a loaded state has none.
        if not is_slab or any(element[key].base is not slab for element in elements):
            return elements
        try:
            batch = self._collator([{**element, key: 0} for element in elements])
        except Exception:  # `batch` raises the same error under its own name.
            return elements
        batch[key] = slab.reshape(len(elements), *elements[0][key].shape)
        return ColumnarBlock(batch, len(elements))
