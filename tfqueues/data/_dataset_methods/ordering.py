"""The methods of `Dataset` that select, shard, reorder and store elements."""

from tfqueues import data
from tfqueues._utils.arguments import MAX_COUNT, as_count, as_integer
from tfqueues.checkpoints._archive import FilePath
from tfqueues.data._arguments import (
    as_optional_count,
    as_shard_arguments,
)
from tfqueues.data._dataset_methods.base import DatasetBase
from tfqueues.data._images.directory import shuffle_image_files
from tfqueues.data._pipeline.context import SeedState
from tfqueues.data._pipeline.stage import (
    UNKNOWN_CARDINALITY,
)
from tfqueues.data._transforms.cache import Cache
from tfqueues.data._transforms.distribute.stage import make_distribute_stage
from tfqueues.data._transforms.map import Prefetch
from tfqueues.data._transforms.repeat import Repeat
from tfqueues.data._transforms.select import IgnoreErrors, Sample, Skip, Take
from tfqueues.data._transforms.sharding import auto_shard_pipeline, shard_pipeline
from tfqueues.data._transforms.shuffle import Shuffle
from tfqueues.data._transforms.snapshot.stage import FileCache, Snapshot, as_local_path
from tfqueues.data._transforms.split import register_selection
from tfqueues.errors import InvalidArgumentError

_AUTOTUNE_BUFFER_SIZE = 8


class OrderingMethods(DatasetBase):
    """A base class of `Dataset`."""

    def take(self, count: int) -> "data.Dataset":
        """Keep the first elements.

        Args:
            count: The number of elements to keep, or -1 for all.

        Returns:
            A dataset of at most `count` elements.

        Raises:
            InvalidArgumentError: `count` is less than -1, or this call and an earlier one split a
                dataset whose order varies between iterations.
        """
        stage = Take(self.stage, stop=as_optional_count(count, "count"))
        return data.Dataset(register_selection(stage))

    def skip(self, count: int) -> "data.Dataset":
        """Drop the first elements.

        Args:
            count: The number of elements to drop, or -1 for all.

        Returns:
            A dataset of the remaining elements.

        Raises:
            InvalidArgumentError: `count` is less than -1, or this call and an earlier one split a
                dataset whose order varies between iterations.
        """
        start = as_optional_count(count, "count")
        stage = Skip(self.stage, start or 0, 0 if start is None else None)
        return data.Dataset(register_selection(stage))

    def shard(self, num_shards: int, index: int) -> "data.Dataset":
        """Keep every `num_shards`-th element, counted before any unseeded shuffle.

        Elements are also counted before a `decode_images` that only `map`, `prefetch` and
        `ignore_errors` follow, so that a shard decodes only its own images.

        Args:
            num_shards: The number of shards.
            index: The index of this shard, in `[0, num_shards)`.

        Returns:
            One of `num_shards` disjoint datasets.

        Raises:
            InvalidArgumentError: `index` is out of range, the pipeline reads a queue, or it needs a
                seed to keep the shards disjoint.
        """
        return data.Dataset(shard_pipeline(self.stage, *as_shard_arguments(num_shards, index)))

    def auto_shard(self, num_shards: int, index: int, policy: str = "auto") -> "data.Dataset":
        """Shard by file if possible, and otherwise by element.

        Args:
            num_shards: The number of shards.
            index: The index of this shard, in `[0, num_shards)`.
            policy: "auto", "file" to require sharding by file, or "data" to shard by element.

        Returns:
            One of `num_shards` disjoint datasets.

        Raises:
            InvalidArgumentError: As for `shard`, or `policy` is unknown, or it is "file" and the
                pipeline cannot be sharded by file.
        """
        return data.Dataset(
            auto_shard_pipeline(self.stage, *as_shard_arguments(num_shards, index), policy)
        )

    def distribute(self, world_size: int, rank: int, *, partitions: int = 24) -> "data.Dataset":
        """Keep one of each `world_size` elements of an order that is the same on any world size.

        Every rank gets the same number of elements, so up to `world_size - 1` at the end of the
        order are dropped. An iterator's state resumes on any rank of any world size.

        Args:
            world_size: The number of data-parallel ranks.
            rank: The index of this rank, in `[0, world_size)`.
            partitions: The number of parts into which files, filters, mixtures and packing are
                divided. The order depends on it. A rank reads about `partitions / world_size` of
                the parts, and at least one.

        Returns:
            This rank's elements.

        Raises:
            InvalidArgumentError: An argument is out of range, a stage that determines the order has
                no seed, or the pipeline is already sharded or reads a queue.
        """
        return data.Dataset(make_distribute_stage(self.stage, world_size, rank, partitions))

    def sample(self, rate: float, seed: int | None = None) -> "data.Dataset":
        """Keep each element independently at random.

        Args:
            rate: The probability of keeping an element.
            seed: The random seed, or None for a random one.

        Returns:
            A dataset of the kept elements.

        Raises:
            InvalidArgumentError: `rate` is not in [0, 1].
        """
        if not 0 <= rate <= 1:
            raise InvalidArgumentError(f"rate must be in [0, 1], got {rate}.")
        return data.Dataset(Sample(self.stage, float(rate), SeedState(seed)))

    def shuffle(
        self, buffer_size: int, seed: int | None = None, reshuffle_each_iteration: bool = True
    ) -> "data.Dataset":
        """Yield each element at random from a buffer of the next `buffer_size` elements.

        Args:
            buffer_size: The size of the buffer, or `UNKNOWN_CARDINALITY` to buffer all elements.
                After `read_image_directory`, any size above 1 shuffles all files.
            seed: The random seed, or None for a random one.
            reshuffle_each_iteration: Whether each iteration and epoch has a different order.

        Returns:
            A shuffled dataset.

        Raises:
            InvalidArgumentError: `buffer_size` is less than 1.
        """
        buffers_all = as_integer(buffer_size, "buffer_size") == UNKNOWN_CARDINALITY
        size = MAX_COUNT if buffers_all else as_count(buffer_size, "buffer_size", 1)
        random = SeedState(seed, reshuffle_each_iteration)
        shuffled_files = shuffle_image_files(self.stage, size, random)
        return data.Dataset(shuffled_files or Shuffle(self.stage, size, random))

    def repeat(self, count: int | None = None) -> "data.Dataset":
        """Repeat the dataset.

        Args:
            count: The number of epochs. None or -1 repeats until an epoch is empty.

        Returns:
            A dataset of the consecutive epochs.

        Raises:
            InvalidArgumentError: `count` is less than -1.
        """
        return data.Dataset(Repeat(self.stage, as_optional_count(count, "count")))

    def cache(self, filename: FilePath = "") -> "data.Dataset":
        """Store the elements, once an iteration has read them all without an error.

        Args:
            filename: The path prefix of a snapshot file, which a different pipeline replaces. By
                default, the elements are stored in memory.

        Returns:
            A dataset with the same elements.

        Raises:
            InvalidArgumentError: `filename` is a URL.
        """
        if filename:
            return data.Dataset(FileCache(self.stage, as_local_path(filename), None))
        return data.Dataset(Cache(self.stage))

    def snapshot(self, path: FilePath, *, key: str | None = None) -> "data.Dataset":
        """Store the elements in a file, for later iterations of the same pipeline and data.

        Args:
            path: The local directory of the snapshot files.
            key: A version for inputs whose changes cannot be detected, such as a database server.

        Returns:
            A dataset with the same elements.

        Raises:
            InvalidArgumentError: `path` is empty or is a URL.
        """
        return data.Dataset(Snapshot(self.stage, as_local_path(path), key))

    def prefetch(self, buffer_size: int) -> "data.Dataset":
        """Run the earlier stages on a thread, ahead of the consumer.

        Args:
            buffer_size: The maximum number of elements to read ahead. `AUTOTUNE` means 8.

        Returns:
            A dataset with the same elements.

        Raises:
            InvalidArgumentError: `buffer_size` is less than -1.
        """
        size = as_optional_count(buffer_size, "buffer_size")
        return data.Dataset(Prefetch(self.stage, _AUTOTUNE_BUFFER_SIZE if size is None else size))

    def ignore_errors(self, log_warning: bool = False) -> "data.Dataset":
        """Drop the elements that fail. The iterator's `ignored_errors` counts them.

        Args:
            log_warning: Whether to log each error to the "tfqueues.data" logger.

        Returns:
            A dataset of the other elements.
        """
        return data.Dataset(IgnoreErrors(self.stage, log_warning))
