"""The methods of `Dataset` that apply a function to each element."""

import copy
from collections.abc import Callable
from typing import Any, Literal

from tfqueues import data
from tfqueues._utils.callables import get_unbound_parameters
from tfqueues._utils.cpu_quota import get_core_count
from tfqueues.data._arguments import (
    as_function,
    get_worker_count,
    is_autotune,
)
from tfqueues.data._dataset_methods.base import DatasetBase, Function
from tfqueues.data._images.arguments import make_decode_images_stage
from tfqueues.data._pipeline.context import SeedState
from tfqueues.data._transforms.elementwise import Filter, Scan, TakeWhile, Unique
from tfqueues.data._transforms.map import Map
from tfqueues.data._transforms.parse_example import make_parse_example_stage
from tfqueues.data._transforms.split import register_filter
from tfqueues.errors import InvalidArgumentError
from tfqueues.records._example_parser import Features


class MappingMethods(DatasetBase):
    """A base class of `Dataset`."""

    def map(
        self,
        map_func: Function,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
        *,
        workers: int | Literal["auto"] | None = None,
        processes: Any = False,
        seed: int | None = None,
    ) -> "data.Dataset":
        """Apply a function to each element.

        Args:
            map_func: Takes an element. A parameter named `rng` receives a NumPy generator that
                depends on `seed`, the epoch and the element's index.
            num_parallel_calls: An alias of `workers`.
            deterministic: Whether results keep the input order. None means True.
            name: The stage's name in errors and statistics.
            workers: The number of threads or processes, or "auto" or `AUTOTUNE` to tune it. By
                default, `map_func` runs on the reading thread, or in one process per core.
            processes: True to use worker processes, or another value that `feed` accepts.
            seed: The seed for `rng`, or None for a random one.

        Returns:
            A dataset of the results.

        Raises:
            InvalidArgumentError: `seed` is set and `map_func` has no `rng` parameter, or the worker
                count is out of range.
            TypeError: `map_func` is not callable or is async, or both `workers` and
                `num_parallel_calls` are set.
        """
        fn = as_function(map_func, "map_func")
        random = SeedState(seed) if "rng" in get_unbound_parameters(fn) else None
        if seed is not None and random is None:
            raise InvalidArgumentError("seed requires a map_func with a parameter named rng.")
        count = get_worker_count(num_parallel_calls, workers) or (
            get_core_count() if processes else 0
        )
        ordered = deterministic is None or bool(deterministic)
        is_auto = is_autotune(workers) or is_autotune(num_parallel_calls)
        stage = Map(self.stage, fn, random, count, processes, ordered, is_auto, label=name)
        return data.Dataset(stage)

    def map_and_batch(
        self, map_func: Function, batch_size: int, drop_remainder: bool = False, **options: Any
    ) -> "data.Dataset":
        """Apply `map` and then `batch`, which also document the exceptions.

        Args:
            map_func: Takes an element.
            batch_size: The number of elements in each batch.
            drop_remainder: Whether to drop a last batch that is smaller.
            **options: Keyword arguments of `map`.

        Returns:
            A dataset of batches.
        """
        return self.map(map_func, **options).batch(batch_size, drop_remainder)

    def parse_example(self, features: Features) -> "data.Dataset":
        """Parse each element, which is one serialized Example or a batch of them.

        Args:
            features: Maps each feature name to its spec, such as a `FixedLenFeature`.

        Returns:
            A dataset of dicts with the keys of `features`.

        Raises:
            InvalidArgumentError: `features` is empty.
            TypeError: `features` is not a dict of feature declarations.
        """
        return data.Dataset(make_parse_example_stage(self.stage, features))

    def decode_images(
        self,
        size: int | tuple[int, int],
        crop: Literal["center", "random"] = "center",
        flip: bool = False,
        *,
        workers: int | Literal["auto"] | None = None,
        processes: Any = None,
        seed: int | None = None,
        cache_bytes: float = 0,
        resize: int | None = None,
        scale: tuple[float, float] | None = None,
        ratio: tuple[float, float] | None = None,
        field: str = "image",
        max_pixels: int = 200_000_000,
    ) -> "data.Dataset":
        """Decode, crop and resize the image file in a field of each element, which is a dict.

        During iteration, a corrupt image raises `DataLossError`, and an image with too many pixels
        raises `ResourceExhaustedError`. Both name the file, and `ignore_errors` skips them.

        Args:
            size: The side of a square output, or its (height, width).
            crop: "center" crops as torchvision's `Resize` and `CenterCrop` do, and "random" as its
                `RandomResizedCrop` does.
            flip: Whether to mirror each image horizontally with probability 0.5.
            workers: The number of workers, or "auto" to tune it. None means one per core, up to 16,
                or "auto" if `size` is at most 64.
            processes: Whether the workers are processes, as in `map`. None means "fork" for a
                local image directory without a cache, if there are more than 4 workers or many
                small images, and otherwise threads.
            seed: The seed of the crops and flips, or None for a random one.
            cache_bytes: The memory for decoded images, which later epochs crop without decoding.
                It does not affect the output.
            resize: For "center", the length to which the shorter side is resized before the crop.
                None is the least that covers `size`.
            scale: For "random", the range of the fraction of the area. None means (0.08, 1).
            ratio: For "random", the range of width divided by height. None means (3/4, 4/3).
            field: The key of the file's bytes, or of a dict with the key "bytes".
            max_pixels: The largest pixel count of an input image.

        Returns:
            A dataset in which `field` is a uint8 RGB array of shape (height, width, 3).

        Raises:
            InvalidArgumentError: An argument is out of range, or does not apply to `crop`.
            NotFoundError: The `image` extra is not installed.
        """
        stage = make_decode_images_stage(
            self.stage,
            size,
            crop,
            flip,
            workers=workers,
            processes=processes,
            seed=seed,
            cache_bytes=cache_bytes,
            resize=resize,
            scale=scale,
            ratio=ratio,
            field=field,
            max_pixels=max_pixels,
        )
        return data.Dataset(stage)

    def filter(self, predicate: Function) -> "data.Dataset":
        """Keep the elements for which a predicate is true.

        Args:
            predicate: Takes an element, and returns whether to keep it.

        Returns:
            A dataset of those elements.

        Raises:
            TypeError: `predicate` is not callable, or is async.
            InvalidArgumentError: This call and an earlier one split a reshuffled dataset by the
                index of `enumerate`.
        """
        selection = Filter(self.stage, as_function(predicate, "predicate"))
        return data.Dataset(register_filter(selection))

    def take_while(self, predicate: Function) -> "data.Dataset":
        """Keep the elements before the first for which a predicate is false.

        Args:
            predicate: Takes an element, and returns whether to continue.

        Returns:
            A dataset of those elements.

        Raises:
            TypeError: `predicate` is not callable, or is async.
        """
        return data.Dataset(TakeWhile(self.stage, as_function(predicate, "predicate")))

    def scan(self, initial_state: Any, scan_func: Callable[[Any, Any], Any]) -> "data.Dataset":
        """Apply a function that passes a state from each element to the next.

        Args:
            initial_state: The first state, which is deep-copied for each iteration.
            scan_func: Takes the state and an element, and returns `(new_state, output)`.

        Returns:
            A dataset of the outputs.

        Raises:
            TypeError: `scan_func` is not callable, or is async.
        """
        fn = as_function(scan_func, "scan_func")
        return data.Dataset(Scan(self.stage, copy.deepcopy(initial_state), fn))

    def unique(self) -> "data.Dataset":
        """Drop the elements that equal an earlier one. Every distinct value is kept in memory.

        Returns:
            A dataset of distinct elements.
        """
        return data.Dataset(Unique(self.stage))
