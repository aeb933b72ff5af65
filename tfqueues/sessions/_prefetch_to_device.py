"""`prefetch_to_device`: a stream that stages batches on a device and runs no step."""

from collections.abc import Iterable
from typing import Any

from tfqueues.sessions._placement import make_placement
from tfqueues.sessions._stream import Stream


def prefetch_to_device(
    batches: Iterable[Any], device: Any = None, engine: str | None = None, prefetch: int = 2
) -> Stream:
    """Return a stream of `batches` in which each array is an engine's tensor on `device`.

    Args:
        batches: An iterable of batches. A batch is an array or a nested structure of arrays.
        device: A device name such as `"cuda:1"`, a `Device`, an engine's device object, or a list
            of these. With a list, JAX shards each array, and the other engines yield a list of
            per-device slices. None selects the engine's default device.
        engine: `"numpy"`, `"torch"`, `"jax"`, `"tensorflow"` or `"onnxruntime"`. None selects the
            engine of the device object, or else the only imported engine, or else NumPy.
        prefetch: The maximum number of batches that a thread stages in advance. With 0, the
            consumer's thread stages each batch.

    Returns:
        A `Stream` that yields the staged batches in order.

    Raises:
        InvalidArgumentError: An argument is invalid, or `engine` is None and is ambiguous.
        NotFoundError: The engine is not installed, or has no such device.
        TypeError: `batches` is not iterable, or `device` has an unsupported type.
    """
    return make_placement(device, engine).stream(batches, prefetch)
