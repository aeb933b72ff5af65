"""`Dataset`: a lazy pipeline with the methods of tf.data, which yields NumPy values."""

import copy
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from tfqueues._utils.arguments import as_count
from tfqueues._utils.stored_names import load_pickle
from tfqueues.data._arguments import (
    as_function,
)
from tfqueues.data._dataset_methods.base import Function
from tfqueues.data._dataset_methods.batching import BatchingMethods
from tfqueues.data._dataset_methods.combining import CombiningMethods
from tfqueues.data._dataset_methods.diagnostics import DiagnosticMethods
from tfqueues.data._dataset_methods.mapping import MappingMethods
from tfqueues.data._dataset_methods.ordering import OrderingMethods
from tfqueues.data._dataset_methods.sources import SourceMethods
from tfqueues.data._distributed_iterator import DistributedIterator
from tfqueues.data._iterator import DatasetIterator
from tfqueues.data._pipeline.ranks import get_shard_key, is_distributed, set_pipeline_epoch
from tfqueues.data._pipeline.stage import (
    INFINITE_CARDINALITY,
    get_dataset_stage,
)
from tfqueues.data._sources.tfrecord import write_tfrecord
from tfqueues.data._transforms.choose_fastest import ChooseFastestBranch
from tfqueues.data._transforms.group import (
    GroupByWindow,
)
from tfqueues.data._transforms.interleave import FlatMap
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError

if TYPE_CHECKING:
    from tfqueues.data._async_iterator import AsyncDatasetIterator

Result = TypeVar("Result")

_SERIALIZED_HEADER = b"tfqueues.data.Dataset/1\n"


class Dataset(
    SourceMethods,
    CombiningMethods,
    MappingMethods,
    OrderingMethods,
    BatchingMethods,
    DiagnosticMethods,
):
    """An immutable description of a pipeline. Each iteration runs the pipeline from its start.

    Create one with a source, such as `from_tensor_slices`. A function that is called on an element
    receives the items of a plain tuple as its arguments, and any other element as one argument. The
    output does not depend on the number of workers, unless `deterministic=False`.

    Args:
        stage: The last stage of the pipeline, which the sources and transformations supply.

    Raises:
        TypeError: `stage` is not a stage.
    """

    def __iter__(self) -> DatasetIterator:
        """Start an iteration.

        Returns:
            An iterator over the elements.

        Raises:
            InvalidArgumentError: An `assert_next` check fails, or a stage after `distribute` could
                give the ranks different numbers of steps.
        """
        return (DistributedIterator if is_distributed(self.stage) else DatasetIterator)(self.stage)

    as_numpy_iterator = __iter__

    def __aiter__(self) -> "AsyncDatasetIterator":
        # Imported here so that synchronous programs do not load anyio.
        from tfqueues.data._async_iterator import AsyncDatasetIterator

        return AsyncDatasetIterator(iter(self))

    def cardinality(self) -> int:
        """Compute the number of elements without running the pipeline.

        Returns:
            The count, `INFINITE_CARDINALITY` or `UNKNOWN_CARDINALITY`.
        """
        return self.stage.cardinality()

    def __len__(self) -> int:
        count = self.cardinality()
        if count < 0:
            length = "infinite" if count == INFINITE_CARDINALITY else "unknown"
            raise TypeError(f"The dataset's length is {length}.")
        return count

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Dataset {' > '.join(stage.name for stage in self.stage.walk())}>"

    @property
    def is_sharded(self) -> bool:
        """Whether the pipeline contains `shard`, `auto_shard` or `distribute`."""
        return bool(get_shard_key(self.stage))

    def set_epoch(self, epoch: int) -> None:
        """Set the number of the next iteration, which determines its order and random numbers.

        Each later iteration uses the next number.

        Args:
            epoch: The epoch number, from 0.

        Raises:
            InvalidArgumentError: `epoch` is negative.
        """
        set_pipeline_epoch(self.stage, as_count(epoch, "epoch"))

    def named(self, name: str) -> "Dataset":
        """Name the last stage in errors and statistics.

        Args:
            name: The stage's name.

        Returns:
            A dataset with the same elements.
        """
        return Dataset(self.stage.with_attributes(label=str(name)))

    def apply(self, transformation_func: Callable[["Dataset"], Result]) -> Result:
        """Call a function on this dataset, as part of a method chain.

        Args:
            transformation_func: Takes the dataset.

        Returns:
            The result of `transformation_func`.
        """
        return transformation_func(self)

    def reduce(self, initial_state: Any, reduce_func: Callable[[Any, Any], Any]) -> Any:
        """Fold all elements into one value.

        Args:
            initial_state: The first state, which is deep-copied.
            reduce_func: Takes the state and an element, and returns the next state.

        Returns:
            The final state.

        Raises:
            Exception: Any exception of the pipeline or of `reduce_func`, unchanged.
        """
        state = copy.deepcopy(initial_state)
        with iter(self) as elements:
            for element in elements:
                state = reduce_func(state, element)
        return state

    def serialize(self) -> bytes:
        """Pickle the pipeline with its functions and in-memory data.

        Returns:
            Bytes for `deserialize`.

        Raises:
            FailedPreconditionError: The pipeline cannot be pickled, or is `non_serializable`.
        """
        import cloudpickle

        try:
            data: bytes = cloudpickle.dumps(self.stage)
        except (TypeError, pickle.PicklingError) as error:
            raise FailedPreconditionError(f"The pipeline cannot be serialized: {error}") from error
        return _SERIALIZED_HEADER + data

    @staticmethod
    def deserialize(data: bytes) -> "Dataset":
        """Rebuild a dataset. This runs any code in `data`, so load only trusted data.

        Args:
            data: A result of `serialize`.

        Returns:
            The dataset.

        Raises:
            InvalidArgumentError: `data` is corrupt, or is not from `serialize`.
        """
        if not data.startswith(_SERIALIZED_HEADER):
            raise InvalidArgumentError("data is not from Dataset.serialize.")
        try:
            return Dataset(load_pickle(data, len(_SERIALIZED_HEADER)))
        except (EOFError, pickle.UnpicklingError) as error:
            raise InvalidArgumentError(f"The serialized dataset is corrupt: {error}.") from error

    write_tfrecord = write_tfrecord

    # Transformations that pass a dataset to the caller's functions

    def choose_fastest_branch(
        self,
        functions: Sequence[Callable[["Dataset"], "Dataset"]],
        ratio_numerator: int = 1,
        ratio_denominator: int = 1,
        num_elements_per_branch: int = 10,
    ) -> "Dataset":
        """Time equivalent transformations on successive inputs, and continue with the fastest.

        Args:
            functions: Each takes a dataset, and returns a dataset.
            ratio_numerator: The number of inputs that a branch reads for `ratio_denominator`
                outputs.
            ratio_denominator: See `ratio_numerator`.
            num_elements_per_branch: The number of outputs over which each branch is timed.

        Returns:
            The transformed dataset.

        Raises:
            InvalidArgumentError: `functions` is empty, a count is less than 1, or
                `ratio_denominator` does not divide `num_elements_per_branch`.
            TypeError: A function does not return a dataset.
        """
        branches = tuple(as_function(fn, "A branch") for fn in functions)
        if not branches:
            raise InvalidArgumentError("functions is empty.")
        for branch in branches:  # A branch that failed in its trial would lose that input.
            get_dataset_stage(branch(self), "A branch's result")
        group_count, remainder = divmod(
            as_count(num_elements_per_branch, "num_elements_per_branch", 1),
            as_count(ratio_denominator, "ratio_denominator", 1),
        )
        if remainder:
            raise InvalidArgumentError(
                f"ratio_denominator={ratio_denominator} must divide "
                f"num_elements_per_branch={num_elements_per_branch}."
            )
        size = group_count * as_count(ratio_numerator, "ratio_numerator", 1)
        return Dataset(ChooseFastestBranch(self.stage, branches, size, Dataset))

    def group_by_window(
        self,
        key_func: Function,
        reduce_func: Callable[[Any, "Dataset"], "Dataset"],
        window_size: int | None = None,
        window_size_func: Callable[[Any], int] | None = None,
    ) -> "Dataset":
        """Collect elements with equal keys into windows, and transform each window.

        Args:
            key_func: Takes an element, and returns its hashable key.
            reduce_func: Takes a key and a dataset of its window, and returns a dataset.
            window_size: The number of elements in a complete window.
            window_size_func: Takes a key, and returns its window size.

        Returns:
            A dataset of the elements of the results of `reduce_func`.

        Raises:
            InvalidArgumentError: Not exactly one of `window_size` and `window_size_func` is set, or
                `window_size` is less than 1.
        """
        if (window_size is None) == (window_size_func is None):
            raise InvalidArgumentError("Pass exactly one of window_size and window_size_func.")
        size: Any = (
            as_function(window_size_func, "window_size_func")
            if window_size is None
            else as_count(window_size, "window_size", 1)
        )
        windows = GroupByWindow(self.stage, as_function(key_func, "key_func"), size)
        fn = partial(_reduce_window, as_function(reduce_func, "reduce_func"))
        return Dataset(FlatMap(windows, fn, label="group_by_window(reduce_func)"))


def _reduce_window(
    reduce_func: Callable[[Any, Dataset], Dataset], key: Any, window: Any
) -> Dataset:
    """Return the dataset of `group_by_window` for one window."""
    return reduce_func(key, Dataset.from_list(window))
