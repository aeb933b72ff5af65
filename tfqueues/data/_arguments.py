"""Validation and conversion of the arguments of `Dataset` methods."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from tfqueues._utils.arguments import as_count, as_integer
from tfqueues._utils.callables import is_async
from tfqueues._utils.cpu_quota import get_core_count
from tfqueues.data._pipeline.stage import Stage, get_dataset_stage
from tfqueues.errors import InvalidArgumentError
from tfqueues.runners._executor import MAX_WORKERS

AUTOTUNE: Final = -1


def as_function(fn: Any, parameter_name: str) -> Callable[..., Any]:
    if not callable(fn):
        raise TypeError(f"{parameter_name} must be callable, got {fn!r}.")
    if is_async(fn):
        raise TypeError(f"{parameter_name} must not be async. Use tfqueues.async_.feed.")
    checked: Callable[..., Any] = fn
    return checked


def as_optional_count(count: Any, parameter_name: str) -> int | None:
    """Return `count`, or None if it is None or -1, which means "all" in tf.data."""
    return (
        None
        if count is None or as_integer(count, parameter_name) == -1
        else as_count(count, parameter_name)
    )


def is_autotune(workers: Any) -> bool:
    if workers is None or isinstance(workers, str):
        return bool(workers == "auto")
    return as_integer(workers, "workers") == AUTOTUNE


def get_worker_count(num_parallel_calls: Any, workers: Any) -> int:
    """Return the worker count from either argument: 0 if unset, and the core count for "auto"."""
    if num_parallel_calls is not None and workers is not None:
        raise TypeError("Pass either workers or its alias num_parallel_calls, but not both.")
    requested = num_parallel_calls if workers is None else workers
    count = (
        0
        if requested is None
        else None
        if is_autotune(requested)
        else as_count(requested, "workers")
    )
    if count is not None and count > MAX_WORKERS:
        raise InvalidArgumentError(f"workers must be at most {MAX_WORKERS}, got {count}.")
    return get_core_count() if count is None else count


def as_shard_arguments(num_shards: Any, index: Any) -> tuple[int, int]:
    count, shard_index = as_count(num_shards, "num_shards", 1), as_count(index, "index")
    if shard_index >= count:
        raise InvalidArgumentError(f"index must be in [0, {count}), got {shard_index}.")
    return count, shard_index


def get_dataset_stages(datasets: Any) -> tuple[Stage, ...]:
    if not isinstance(datasets, Sequence) or not datasets:
        raise InvalidArgumentError(f"datasets must be a nonempty list, got {datasets!r}.")
    return tuple(get_dataset_stage(dataset, "Each of the datasets") for dataset in datasets)


def as_weights(weights: Any, count: int) -> tuple[float, ...]:
    """Return `count` weights that sum to 1. None means equal weights."""
    values = np.ones(count) if weights is None else np.asarray(weights, np.float64)
    if values.shape != (count,) or not ((values >= 0).all() and 0 < values.sum() < np.inf):
        raise InvalidArgumentError(
            f"weights must be {count} finite numbers, none negative and not all 0; got {weights}."
        )
    return tuple((values / values.sum()).tolist())


def make_integer_range(args: tuple[Any, ...], dtype: np.dtype[Any]) -> range:
    if len(args) == 3 and args[2] == 0:
        raise InvalidArgumentError("The step of a range cannot be 0.")
    if dtype.kind not in "iuf":
        raise TypeError(f"output_type must be an integer or float type, got {dtype}.")
    numbers = range(*args)
    limits = np.iinfo(np.int64 if dtype.kind == "f" else dtype)
    if numbers and not all(limits.min <= end <= limits.max for end in (numbers[0], numbers[-1])):
        raise InvalidArgumentError(f"{numbers} is out of range for {limits.dtype}.")
    return numbers
