"""The methods of `Dataset` that batch and group elements."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from tfqueues import data
from tfqueues._utils.arguments import as_count
from tfqueues.data._arguments import (
    as_function,
)
from tfqueues.data._dataset_methods.base import DatasetBase, Function
from tfqueues.data._pipeline.collation import PaddingOptions, as_padded_shape
from tfqueues.data._transforms.batch import (
    Batch,
    DenseToSparseBatch,
    SlidingWindow,
    Unbatch,
)
from tfqueues.data._transforms.group import (
    BucketBySequenceLength,
    GroupByReducer,
    Reducer,
)
from tfqueues.data._transforms.pack_sequences import make_batch_stage, make_pack_sequences_stage
from tfqueues.errors import InvalidArgumentError


class BatchingMethods(DatasetBase):
    """A base class of `Dataset`."""

    def batch(self, batch_size: int, drop_remainder: bool = False) -> "data.Dataset":
        """Stack consecutive elements, which must have the same structure and shapes.

        Args:
            batch_size: The number of elements in each batch.
            drop_remainder: Whether to drop a last batch that is smaller.

        Returns:
            A dataset of batches.

        Raises:
            InvalidArgumentError: `batch_size` is less than 1.
        """
        size = as_count(batch_size, "batch_size", 1)
        return data.Dataset(make_batch_stage(self.stage, size, bool(drop_remainder)))

    def pack_sequences(
        self,
        length: int,
        strategy: Literal["best_fit", "concatenate"] = "best_fit",
        *,
        field: str = "input_ids",
        eos_id: int | None = None,
        pad_id: int = 0,
        buffer_size: int = 256,
        for_transformers: bool = False,
    ) -> "data.Dataset":
        """Pack documents of any length into rows of `length` tokens.

        A document is a vector of integers, or a dict that has one under `field`. Every token
        appears once. A document that is longer than a row is split into segments.

        Args:
            length: The number of tokens in each row.
            strategy: "best_fit" reorders the documents to fill the rows, and splits only those that
                are longer than a row. "concatenate" keeps their order, and splits at row ends.
            field: The key of the tokens in a dict. Other keys are dropped.
            eos_id: A token to append to each document, or None.
            pad_id: The token that fills the rest of a row.
            buffer_size: The number of documents among which "best_fit" chooses, at most 16384.
            for_transformers: Whether to add the inputs of a Hugging Face causal language model.
                Rows get `labels`, from a document's own "labels" if it has them. A later `batch`
                adds `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q`, `max_length_k` and
                `use_cache=False`.

        Returns:
            A dataset of dicts of int64 vectors: `input_ids`, `position_ids`, which restart at 0 in
            each segment, and `segment_ids`, which count from 1 and are 0 for padding.

        Raises:
            InvalidArgumentError: `strategy` is unknown, or a number is out of range.
        """
        return data.Dataset(
            make_pack_sequences_stage(
                self.stage,
                length,
                strategy,
                field=field,
                eos_id=eos_id,
                pad_id=pad_id,
                buffer_size=buffer_size,
                for_transformers=for_transformers,
            )
        )

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
    ) -> "data.Dataset":
        """Pad consecutive elements to the same shapes, and stack them.

        Args:
            batch_size: The number of elements in each batch.
            padded_shapes: Each component's padded shape, in which None or -1 is the batch's
                maximum. By default, all dimensions are.
            padding_values: The fill value, or one for each component. The default is 0 or an empty
                string.
            drop_remainder: Whether to drop a last batch that is smaller.

        Returns:
            A dataset of batches.

        Raises:
            InvalidArgumentError: `batch_size` is less than 1.
        """
        size = as_count(batch_size, "batch_size", 1)
        padding = PaddingOptions(padded_shapes, padding_values)
        return data.Dataset(make_batch_stage(self.stage, size, bool(drop_remainder), padding))

    def dense_to_sparse_batch(self, batch_size: int, row_shape: Any) -> "data.Dataset":
        """Batch arrays of different shapes into sparse tensors.

        Args:
            batch_size: The number of elements in each batch.
            row_shape: The maximum shape of an element. None or -1 is the batch's maximum.

        Returns:
            A dataset of `SparseTensor` batches.

        Raises:
            InvalidArgumentError: `batch_size` is less than 1.
        """
        sizes, shape = (as_count(batch_size, "batch_size", 1),), as_padded_shape(row_shape)
        return data.Dataset(DenseToSparseBatch(self.stage, sizes, False, shape))

    def unbatch(self) -> "data.Dataset":
        """Split each element along its first dimension.

        Returns:
            A dataset of the rows.
        """
        return data.Dataset(Unbatch(self.stage))

    def rebatch(
        self, batch_size: int | Sequence[int], drop_remainder: bool = False
    ) -> "data.Dataset":
        """Regroup the rows of batches into batches of another size.

        Args:
            batch_size: The new size, or a sequence of sizes that repeats cyclically.
            drop_remainder: Whether to drop a last batch that is smaller.

        Returns:
            A dataset of batches.

        Raises:
            InvalidArgumentError: `batch_size` is empty, or a size is less than 1.
        """
        requested_sizes = batch_size if isinstance(batch_size, Iterable) else [batch_size]
        sizes = tuple(as_count(size, "batch_size", 1) for size in requested_sizes)
        if not sizes:
            raise InvalidArgumentError("batch_size is empty.")
        return data.Dataset(Batch(self.unbatch().stage, sizes, bool(drop_remainder)))

    def sliding_window_batch(
        self, window_size: int, window_shift: int = 1, window_stride: int = 1
    ) -> "data.Dataset":
        """Stack the elements of a sliding window. Incomplete windows are dropped.

        Args:
            window_size: The number of elements in each window.
            window_shift: The distance between the first elements of consecutive windows.
            window_stride: The distance between consecutive elements of a window.

        Returns:
            A dataset of batches.

        Raises:
            InvalidArgumentError: An argument is less than 1.
        """
        stage = SlidingWindow(
            self.stage,
            as_count(window_size, "window_size", 1),
            as_count(window_shift, "window_shift", 1),
            as_count(window_stride, "window_stride", 1),
        )
        return data.Dataset(stage)

    def bucket_by_sequence_length(
        self,
        element_length_func: Function,
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
    ) -> "data.Dataset":
        """Batch elements of similar lengths together, with padding.

        Args:
            element_length_func: Takes an element, and returns its length.
            bucket_boundaries: Increasing lengths, each of which is the minimum of a bucket.
            bucket_batch_sizes: The batch size of each bucket: one more than there are boundaries.
            padded_shapes: Each component's padded shape, in which None or -1 is the batch's
                maximum. By default, all dimensions are.
            padding_values: The fill value, or one for each component. The default is 0 or an empty
                string.
            pad_to_bucket_boundary: Whether to pad to the bucket's maximum length. Lengths must then
                be less than the last boundary.
            no_padding: Whether to stack the elements without padding.
            drop_remainder: Whether to drop the incomplete batches at the end.

        Returns:
            A dataset of batches.

        Raises:
            InvalidArgumentError: The boundaries do not increase, a value is less than 1, or the
                number of batch sizes is wrong.
        """
        boundaries = tuple(as_count(value, "A bucket boundary", 1) for value in bucket_boundaries)
        sizes = tuple(as_count(value, "A bucket's batch size", 1) for value in bucket_batch_sizes)
        if list(boundaries) != sorted(set(boundaries)) or len(sizes) != len(boundaries) + 1:
            raise InvalidArgumentError(
                "bucket_boundaries must increase, and bucket_batch_sizes be one longer; "
                f"got {list(boundaries)} and {list(sizes)}."
            )
        stage = BucketBySequenceLength(
            self.stage,
            as_function(element_length_func, "element_length_func"),
            boundaries,
            sizes,
            None if no_padding else PaddingOptions(padded_shapes, padding_values),
            bool(pad_to_bucket_boundary and not no_padding),
            bool(drop_remainder),
        )
        return data.Dataset(stage)

    def group_by_reducer(self, key_func: Function, reducer: Reducer) -> "data.Dataset":
        """Reduce the elements of each key to one, after reading the entire input.

        Args:
            key_func: Takes an element, and returns its hashable key.
            reducer: The functions that reduce the elements of a key.

        Returns:
            A dataset with one element for each key.

        Raises:
            TypeError: A function is not callable, or is async.
        """
        functions = [as_function(getattr(reducer, name), name) for name in Reducer._fields]
        fn = as_function(key_func, "key_func")
        return data.Dataset(GroupByReducer(self.stage, fn, Reducer(*functions)))
