"""`normalize_images`: the conversion of uint8 images to a model's input, on their own device."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfqueues._specs.dtypes import as_dtype
from tfqueues.data._images._kernels.pixels import allocate_bytes
from tfqueues.errors import InvalidArgumentError

# The scales and the offsets of the channels.
_Coefficients = tuple[tuple[float, ...], tuple[float, ...]]
# NumPy converts this many values at a time, so that they stay in the CPU cache between operations.
_CHUNK_VALUE_COUNT = 1 << 17


def normalize_images(
    images: Any,
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    *,
    dtype: Any = "float32",
    channels_first: bool | None = None,
    field: str = "image",
) -> Any:
    """Return `(images / 255 - mean) / std`, computed by the library and on the device of `images`.

    Args:
        images: A uint8 NumPy array, torch tensor or JAX array of shape (..., height, width,
            channels), or a dict that contains one.
        mean: The mean of all channels or of each, on a scale of 0 to 1.
        std: The standard deviation of all channels or of each, on the same scale.
        dtype: The floating-point type of the result, or its name. The arithmetic is in float32.
        channels_first: Whether the result's shape is (..., channels, height, width). None means
            True for a torch tensor, and False for other arrays.
        field: The key of the images, if `images` is a dict.

    Returns:
        A contiguous array of the same library, or a copy of the dict that contains it.

    Raises:
        InvalidArgumentError: `images` is not uint8 or has fewer than 3 dimensions, the dict lacks
            `field`, `mean` or `std` does not match the channels, `std` is not positive, or `dtype`
            is not a floating-point type.
        TypeError: `images` has an unsupported type.
    """
    if isinstance(images, Mapping):
        if field not in images:
            raise InvalidArgumentError(f"field={field!r} is not among the keys {list(images)}.")
        result = normalize_images(
            images[field], mean, std, dtype=dtype, channels_first=channels_first
        )
        return {**images, field: result}
    is_torch = isinstance(images, getattr(sys.modules.get("torch"), "Tensor", ()))
    is_jax = isinstance(images, getattr(sys.modules.get("jax"), "Array", ()))
    if not (is_torch or is_jax or isinstance(images, np.ndarray)):
        raise TypeError(
            f"images must be a NumPy array, torch tensor or JAX array, got {type(images).__name__}."
        )
    if _get_dtype_name(images.dtype) != "uint8" or images.ndim < 3:
        raise InvalidArgumentError(
            "images must be uint8 with the shape (..., height, width, channels), got "
            f"{images.dtype} with the shape {tuple(images.shape)}."
        )
    dtype_name = _get_dtype_name(dtype)
    if dtype_name not in ("float16", "bfloat16", "float32", "float64"):
        raise InvalidArgumentError(f"dtype must be a floating-point type, got {dtype!r}.")
    coefficients = _compute_coefficients(mean, std, images.shape[-1])
    normalize = (
        _normalize_torch if is_torch else _get_jax_function() if is_jax else _normalize_numpy
    )
    return normalize(
        images, coefficients, dtype_name, is_torch if channels_first is None else channels_first
    )


def _get_dtype_name(dtype: Any) -> str:
    return np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def _compute_coefficients(mean: Any, std: Any, channel_count: int) -> _Coefficients:
    means, deviations = np.asarray(mean, np.float64), np.asarray(std, np.float64)
    if {means.shape, deviations.shape} - {(), (1,), (channel_count,)}:
        raise InvalidArgumentError(
            f"mean and std must have 1 or {channel_count} values, which is the last dimension of "
            f"images; got mean={mean!r} and std={std!r}."
        )
    if not (deviations > 0).all():
        raise InvalidArgumentError(f"std must be positive, got {std!r}.")
    deviations = np.broadcast_to(deviations, channel_count)
    return tuple((1 / (255 * deviations)).tolist()), tuple((-means / deviations).tolist())


def _normalize_numpy(
    images: NDArray[np.uint8], coefficients: _Coefficients, dtype_name: str, channels_first: bool
) -> NDArray[Any]:
    scale, offset = np.array(coefficients, np.float32)
    if channels_first:
        images = np.moveaxis(images, -1, -3)
        scale, offset = scale[:, None, None], offset[:, None, None]
    else:  # Broadcasting over the last axis alone would make NumPy's inner loop 3 values long.
        scale, offset = (np.tile(values, (images.shape[-2], 1)) for values in (scale, offset))
    dtype = as_dtype(dtype_name)
    if not images.size:
        return np.empty(images.shape, dtype)
    result = allocate_bytes(images.size * dtype.itemsize).view(dtype).reshape(images.shape)
    sources, targets = (array.reshape(-1, *images.shape[-3:]) for array in (images, result))
    step = max(1, _CHUNK_VALUE_COUNT // targets[0].size)
    for start in range(0, len(targets), step):
        values = sources[start : start + step].astype(np.float32, order="C")
        values *= scale
        np.add(values, offset, out=targets[start : start + step], casting="unsafe")
    return result


def _normalize_torch(
    images: Any, coefficients: _Coefficients, dtype_name: str, channels_first: bool
) -> Any:
    torch = sys.modules["torch"]
    scale, offset = _make_torch_constants(coefficients, images.device)
    if channels_first:
        images = images.movedim(-1, -3)
        scale, offset = scale[:, None, None], offset[:, None, None]
    values = images.contiguous().float()
    return values.mul_(scale).add_(offset).to(getattr(torch, dtype_name))


@functools.lru_cache(16)
def _make_torch_constants(coefficients: _Coefficients, device: Any) -> Any:
    """Return the coefficients on `device`. A copy for each batch would wait for the device."""
    torch = sys.modules["torch"]
    return torch.tensor(coefficients, dtype=torch.float32, device=device).unbind()


@functools.cache
def _get_jax_function() -> Callable[..., Any]:
    def normalize(
        images: Any, coefficients: _Coefficients, dtype_name: str, channels_first: bool
    ) -> Any:
        scale, offset = np.array(coefficients, np.float32)
        values = (images * scale + offset).astype(dtype_name)
        return jax.numpy.moveaxis(values, -1, -3) if channels_first else values

    jax = sys.modules["jax"]
    compiled: Callable[..., Any] = jax.jit(normalize, static_argnums=(1, 2, 3))
    return compiled
