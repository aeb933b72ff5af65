"""Validation of the arguments of `Dataset.decode_images`."""

import math
from typing import Any

from tfqueues._utils.arguments import as_count
from tfqueues._utils.cpu_quota import get_core_count
from tfqueues._utils.imports import import_extra
from tfqueues.data._arguments import get_worker_count, is_autotune
from tfqueues.data._images.crops import CenterCrop, RandomCrop
from tfqueues.data._images.pixel_cache import PixelCache
from tfqueues.data._pipeline.context import SeedState
from tfqueues.data._pipeline.stage import Stage
from tfqueues.errors import InvalidArgumentError

_MAX_OUTPUT_LENGTH = 1 << 14
# The consumer's process handles each image, so more workers would add little.
_MAX_DEFAULT_WORKERS = 16
_DEFAULT_SCALE, _DEFAULT_RATIO = (0.08, 1.0), (3 / 4, 4 / 3)


def make_decode_images_stage(
    input_stage: Stage,
    size: Any,
    crop: str,
    flip: bool,
    *,
    workers: Any,
    processes: Any,
    seed: int | None,
    cache_bytes: float,
    resize: int | None,
    scale: Any,
    ratio: Any,
    field: str,
    max_pixels: int,
) -> Stage:
    """Return the stage for the arguments of `Dataset.decode_images`."""
    for module_name in ("PIL", "simplejpeg", "cykooz_resizer"):
        import_extra(module_name, "image")
    # Imported here because it imports those packages.
    from tfqueues.data._images.stage import MAX_THUMBNAIL_LENGTH, DecodeImages

    output_size = _as_output_size(size)
    cache_size = _as_integral_count(cache_bytes, "cache_bytes", 0)
    if processes and cache_size:
        raise InvalidArgumentError(
            f"cache_bytes requires threads, which share the cache, got processes={processes!r}."
        )
    if workers is None:
        is_thumbnail = max(output_size) <= MAX_THUMBNAIL_LENGTH
        workers = "auto" if is_thumbnail else min(get_core_count(), _MAX_DEFAULT_WORKERS)
    return DecodeImages(
        input_stage,
        key=field,
        size=output_size,
        crop=_make_crop(crop, output_size, resize, scale, ratio),
        flip=bool(flip),
        random=SeedState(seed) if crop == "random" or flip else None,
        workers=get_worker_count(None, workers),
        processes=processes,
        is_auto=is_autotune(workers),
        cache=PixelCache(cache_size) if cache_size else None,
        max_pixels=_as_integral_count(max_pixels, "max_pixels", 1),
    )


def _as_integral_count(value: Any, parameter_name: str, minimum: int) -> int:
    """Like `as_count`, but also accept a finite float such as 8e9."""
    is_float = isinstance(value, float) and math.isfinite(value)
    return as_count(int(value) if is_float else value, parameter_name, minimum)


def _as_output_size(size: Any) -> tuple[int, int]:
    lengths = list(size) if isinstance(size, tuple | list) else [size, size]
    if len(lengths) != 2:
        raise InvalidArgumentError(f"size must be an integer or (height, width), got {size!r}.")
    height, width = (as_count(length, "size", 1) for length in lengths)
    if max(height, width) > _MAX_OUTPUT_LENGTH:
        raise InvalidArgumentError(f"size must be at most {_MAX_OUTPUT_LENGTH}, got {size!r}.")
    return height, width


def _make_crop(
    crop: str, size: tuple[int, int], resize: int | None, scale: Any, ratio: Any
) -> CenterCrop | RandomCrop:
    if crop == "center":
        if scale is not None or ratio is not None:
            raise InvalidArgumentError("scale and ratio require crop='random', got crop='center'.")
        return CenterCrop(size, None if resize is None else as_count(resize, "resize", max(size)))
    if crop != "random":
        raise InvalidArgumentError(f"crop must be 'center' or 'random', got {crop!r}.")
    if resize is not None:
        raise InvalidArgumentError("resize requires crop='center', got crop='random'.")
    return RandomCrop(
        _DEFAULT_SCALE if scale is None else _as_range(scale, "scale"),
        _DEFAULT_RATIO if ratio is None else _as_range(ratio, "ratio"),
    )


def _as_range(value: Any, parameter_name: str) -> tuple[float, float]:
    bounds = list(map(float, value)) if isinstance(value, tuple | list) else []
    if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1] < math.inf:
        raise InvalidArgumentError(
            f"{parameter_name} must be (min, max) with 0 < min <= max, got {value!r}."
        )
    return bounds[0], bounds[1]
