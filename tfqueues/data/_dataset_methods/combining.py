"""The methods of `Dataset` that read several datasets."""

from collections.abc import Callable, Sequence
from typing import Any

from tfqueues import data
from tfqueues._specs.tree import get_leaves, map_leaves
from tfqueues._utils.arguments import as_count
from tfqueues.data._arguments import (
    as_function,
    as_optional_count,
    as_weights,
    get_dataset_stages,
    get_worker_count,
)
from tfqueues.data._dataset_methods.base import DatasetBase
from tfqueues.data._pipeline.stage import (
    UNKNOWN_CARDINALITY,
    get_dataset_stage,
)
from tfqueues.data._transforms.choose_fastest import ChooseFastest
from tfqueues.data._transforms.combine import (
    ChooseFromDatasets,
    Concatenate,
    SampleFromDatasets,
    Zip,
)
from tfqueues.data._transforms.interleave import FlatMap, Interleave
from tfqueues.errors import InvalidArgumentError


class CombiningMethods(DatasetBase):
    """A base class of `Dataset`."""

    @staticmethod
    def zip(*datasets: Any) -> "data.Dataset":
        """Combine the corresponding elements of datasets, until the shortest ends.

        Args:
            *datasets: Several datasets, or one nested structure of datasets.

        Returns:
            A dataset whose elements have the structure of `datasets`.

        Raises:
            TypeError: A leaf is not a dataset.
            InvalidArgumentError: There is no dataset.
        """
        structure = datasets[0] if len(datasets) == 1 else datasets
        structure = tuple(structure) if isinstance(structure, list) else structure
        return data.Dataset(
            Zip(get_dataset_stages(get_leaves(structure)), map_leaves(lambda _: 0, structure))
        )

    def enumerate(self, start: int = 0) -> "data.Dataset":
        """Pair each element with its index.

        Args:
            start: The first index.

        Returns:
            A dataset of `(index, element)` tuples.

        Raises:
            InvalidArgumentError: `start` does not fit in int64.
        """
        return data.Dataset.zip(data.Dataset.counter(start), self)

    def concatenate(self, dataset: "data.Dataset") -> "data.Dataset":
        """Append another dataset.

        Args:
            dataset: The dataset to read after this one.

        Returns:
            A dataset of the elements of both.

        Raises:
            TypeError: `dataset` is not a dataset.
        """
        return data.Dataset(Concatenate(get_dataset_stages([self, dataset])))

    @staticmethod
    def choose_from_datasets(
        datasets: Sequence["data.Dataset"],
        choice_dataset: "data.Dataset",
        stop_on_empty_dataset: bool = True,
    ) -> "data.Dataset":
        """Take each element from the dataset that an index selects.

        Args:
            datasets: A nonempty sequence of datasets.
            choice_dataset: A dataset of indices into `datasets`.
            stop_on_empty_dataset: Whether to end when a selected dataset is exhausted, instead of
                skipping that dataset.

        Returns:
            A dataset of the selected elements.

        Raises:
            InvalidArgumentError: `datasets` is empty.
        """
        choices = get_dataset_stage(choice_dataset, "choice_dataset")
        return data.Dataset(
            ChooseFromDatasets(get_dataset_stages(datasets), choices, stop_on_empty_dataset)
        )

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence["data.Dataset"],
        weights: Sequence[float] | None = None,
        seed: int | None = None,
        stop_on_empty_dataset: bool = False,
        rerandomize_each_iteration: bool = False,
    ) -> "data.Dataset":
        """Take each element from a dataset that is selected at random.

        Args:
            datasets: A nonempty sequence of datasets.
            weights: The relative probability of each dataset. The default is uniform.
            seed: The random seed, or None for a random one.
            stop_on_empty_dataset: Whether to end when a selected dataset is exhausted, instead of
                skipping that dataset.
            rerandomize_each_iteration: Whether each iteration and epoch uses different random
                numbers.

        Returns:
            A dataset of the selected elements.

        Raises:
            InvalidArgumentError: `datasets` is empty, or `weights` has the wrong length, has a
                negative or non-finite value, or sums to 0.
        """
        stages = get_dataset_stages(datasets)
        choices = data.Dataset.random(seed, rerandomize_each_iteration).stage
        probabilities = as_weights(weights, len(stages))
        return data.Dataset(
            SampleFromDatasets(stages, choices, stop_on_empty_dataset, probabilities)
        )

    @staticmethod
    def choose_fastest(
        datasets: Sequence["data.Dataset"], num_experiments: int = 10
    ) -> "data.Dataset":
        """Time datasets that have the same elements, and continue with the fastest.

        Args:
            datasets: A nonempty sequence of datasets.
            num_experiments: The number of elements to read from every dataset before choosing.

        Returns:
            A dataset with the same elements.

        Raises:
            InvalidArgumentError: `datasets` is empty, the cardinalities differ, or
                `num_experiments` is less than 1.
        """
        stages = get_dataset_stages(datasets)
        if len(counts := {stage.cardinality() for stage in stages} - {UNKNOWN_CARDINALITY}) > 1:
            raise InvalidArgumentError(f"The datasets' cardinalities differ: {sorted(counts)}.")
        return data.Dataset(ChooseFastest(stages, as_count(num_experiments, "num_experiments", 1)))

    def flat_map(self, map_func: Callable[..., "data.Dataset"]) -> "data.Dataset":
        """Map each element to a dataset, and concatenate those datasets.

        Args:
            map_func: Takes an element, and returns a dataset.

        Returns:
            A dataset of the inner datasets' elements.

        Raises:
            TypeError: `map_func` is not callable, or is async.
        """
        return data.Dataset(FlatMap(self.stage, as_function(map_func, "map_func")))

    def interleave(
        self,
        map_func: Callable[..., "data.Dataset"],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        workers: int | None = None,
        buffer_output_elements: int | None = None,
        prefetch_input_elements: int = 0,
    ) -> "data.Dataset":
        """Map each element to a dataset, and read several of those datasets round-robin.

        Args:
            map_func: Takes an element, and returns a dataset.
            cycle_length: The number of open datasets. The default is 16.
            block_length: The number of consecutive elements from each dataset. The default is 1.
            num_parallel_calls: An alias of `workers`.
            deterministic: If False, and with workers, a dataset that is not ready is skipped.
            workers: The number of datasets that threads read at once. The default is no threads.
            buffer_output_elements: With workers, the number of elements to read ahead from each
                dataset. By default it adapts to their size.
            prefetch_input_elements: With workers, the number of further datasets to start early.

        Returns:
            A dataset of the inner datasets' elements.

        Raises:
            InvalidArgumentError: A count is out of range.
            TypeError: `map_func` is not callable or is async, or both `workers` and
                `num_parallel_calls` are set.
        """
        size = as_optional_count(buffer_output_elements, "buffer_output_elements")
        stage = Interleave(
            self.stage,
            as_function(map_func, "map_func"),
            as_count(16 if cycle_length in (None, -1) else cycle_length, "cycle_length", 1),
            as_count(1 if block_length is None else block_length, "block_length", 1),
            get_worker_count(num_parallel_calls, workers),
            deterministic is None or bool(deterministic),
            size,
            as_count(prefetch_input_elements, "prefetch_input_elements"),
        )
        return data.Dataset(stage)

    def parallel_interleave(
        self,
        map_func: Callable[..., "data.Dataset"],
        cycle_length: int,
        block_length: int = 1,
        sloppy: bool = False,
        **buffers: Any,
    ) -> "data.Dataset":
        """Apply `interleave` with one worker for each open dataset.

        Args:
            map_func: Takes an element, and returns a dataset.
            cycle_length: The number of open datasets, and of workers.
            block_length: The number of consecutive elements from each dataset.
            sloppy: Whether a dataset that is not ready is skipped.
            **buffers: `buffer_output_elements` and `prefetch_input_elements`, as for `interleave`.

        Returns:
            A dataset of the inner datasets' elements.

        Raises:
            InvalidArgumentError: `cycle_length` or `block_length` is less than 1.
        """
        return self.interleave(
            map_func, cycle_length, block_length, cycle_length, not sloppy, **buffers
        )
