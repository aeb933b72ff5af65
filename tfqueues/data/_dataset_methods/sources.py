"""The methods of `Dataset` that create one from values, a generator, a queue or file names."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tfqueues import data
from tfqueues._specs.dtypes import as_dtype
from tfqueues.data._arguments import (
    as_function,
    make_integer_range,
)
from tfqueues.data._dataset_methods.base import DatasetBase
from tfqueues.data._pipeline.blocks import as_array_if_uniform, slice_batch
from tfqueues.data._pipeline.context import SeedState
from tfqueues.data._sources.generators import GeneratorSource, QueueSource, make_output_spec
from tfqueues.data._sources.list_files import make_list_files_stage
from tfqueues.data._sources.memory import Counter, Random, Range, TensorSlices, copy_elements
from tfqueues.records._files import Patterns, StorageOptions
from tfqueues.resources import QueueBase


class SourceMethods(DatasetBase):
    """A base class of `Dataset`."""

    @staticmethod
    def range(*args: int, output_type: Any = np.int64) -> "data.Dataset":
        """Create a dataset of the numbers of Python's `range`.

        Args:
            *args: `stop`, or `start, stop`, or `start, stop, step`.
            output_type: The dtype of the elements.

        Returns:
            A dataset of scalars.

        Raises:
            InvalidArgumentError: The step is 0, or a number does not fit in `output_type`.
            TypeError: `output_type` is not an integer or float dtype.
        """
        dtype = as_dtype(output_type)
        return data.Dataset(Range(make_integer_range(args, dtype), dtype))

    @staticmethod
    def counter(start: int = 0, step: int = 1) -> "data.Dataset":
        """Create a dataset that counts indefinitely.

        Args:
            start: The first number.
            step: The difference between consecutive numbers.

        Returns:
            An infinite dataset of int64 scalars.

        Raises:
            InvalidArgumentError: `step` is 0, or `start` does not fit in int64.
        """
        # The range always contains `start`, so that `make_integer_range` validates it.
        stop = max(2**63, int(start) + 1) if step > 0 else min(-(2**63), int(start) - 1)
        dtype = np.dtype(np.int64)
        return data.Dataset(Counter(make_integer_range((start, stop, step), dtype)))

    @staticmethod
    def random(seed: int | None = None, rerandomize_each_iteration: bool = False) -> "data.Dataset":
        """Create a dataset of uniform random integers.

        Args:
            seed: The random seed, or None for a random one.
            rerandomize_each_iteration: Whether each iteration and epoch uses different random
                numbers.

        Returns:
            An infinite dataset of int64 scalars in `[0, 2**32)`.

        Raises:
            TypeError: `seed` is not an integer or None.
        """
        return data.Dataset(Random(SeedState(seed, rerandomize_each_iteration)))

    @staticmethod
    def from_tensor_slices(tensors: Any) -> "data.Dataset":
        """Create a dataset of the rows of arrays.

        Args:
            tensors: An array or a possibly ragged list, or a tuple, dict or dataclass of them. Rows
                are copied only when they are read, so arrays may be memory-mapped.

        Returns:
            A dataset whose elements have the structure of `tensors`.

        Raises:
            InvalidArgumentError: The first dimensions differ, or a component is a scalar.
        """
        return data.Dataset(TensorSlices(slice_batch(tensors)))

    @staticmethod
    def from_list(elements: Iterable[Any]) -> "data.Dataset":
        """Create a dataset from an iterable, which is read now.

        Args:
            elements: The elements. They are copied, except for memory-mapped arrays and a
                collection's arrays beyond 64 MiB in total.

        Returns:
            A dataset of the elements.
        """
        return data.Dataset(TensorSlices(copy_elements(elements)))

    @staticmethod
    def from_tensors(tensors: Any) -> "data.Dataset":
        """Create a dataset of one element.

        Args:
            tensors: The element. A rectangular list of numbers or strings becomes an array.

        Returns:
            A dataset of length 1.
        """
        return data.Dataset.from_list(
            [as_array_if_uniform(tensors) if isinstance(tensors, list) else tensors]
        )

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]],
        output_types: Any = None,
        output_shapes: Any = None,
        args: Sequence[Any] | None = None,
        output_signature: Any = None,
        *,
        replay: bool = False,
    ) -> "data.Dataset":
        """Create a dataset from a function that returns an iterable.

        To be resumed, the iterator needs `state_dict` and `load_state_dict`, or `replay=True`.

        Args:
            generator: Called as `generator(*args)` for each iteration.
            output_types: A nested structure of dtypes, to which the items are converted.
            output_shapes: A matching structure of shapes, against which the items are checked.
            args: The arguments of `generator`.
            output_signature: A nested structure of objects with `dtype` and `shape`, instead of
                `output_types` and `output_shapes`.
            replay: Whether every call yields the same items, so that resuming can skip those that
                were already returned.

        Returns:
            A dataset of copies of the items.

        Raises:
            TypeError: `generator` is not callable or is async, or `output_shapes` is set without
                `output_types`.
        """
        if isinstance(generator, Iterable) and not callable(generator):
            raise TypeError("generator must be a function, which each iteration calls again.")
        spec = make_output_spec(output_types, output_shapes, output_signature)
        fn = as_function(generator, "generator")
        return data.Dataset(GeneratorSource(fn, () if args is None else tuple(args), spec, replay))

    @staticmethod
    def from_queue(queue: QueueBase) -> "data.Dataset":
        """Create a dataset that dequeues until the queue is closed and empty.

        Args:
            queue: A queue, or a handle to one.

        Returns:
            A dataset that cannot be resumed or sharded.

        Raises:
            TypeError: `queue` is not a queue or a queue handle.
        """
        if not (isinstance(queue, QueueBase) or hasattr(queue, "_requeue")):
            raise TypeError(f"from_queue needs a tfqueues queue or its handle, got {queue!r}.")
        return data.Dataset(QueueSource(queue))

    @staticmethod
    def list_files(
        file_pattern: Patterns,
        shuffle: bool | None = None,
        seed: int | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> "data.Dataset":
        """Create a dataset of the file names that match patterns now.

        Args:
            file_pattern: A path, glob pattern or URL, or several of them.
            shuffle: Whether each iteration shuffles the names. None means True.
            seed: The random seed, or None for a random one.
            storage_options: Options for the fsspec file system.

        Returns:
            A dataset of `str` names.

        Raises:
            NotFoundError: A pattern matches no file.
        """
        return data.Dataset(make_list_files_stage(file_pattern, shuffle, seed, storage_options))
