"""Pickling that keeps large arrays out of band, and supports lambdas and closures."""

import bisect
import io
import mmap
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from tfqueues._specs.conversion import as_host_array
from tfqueues._transport.memmaps import reduce_to_file, reduce_view_to_file
from tfqueues.errors import ResourceExhaustedError

# A smaller array is copied into the pickle, which then still fits in one packet of a channel.
OUT_OF_BAND_MIN_BYTES = 12 << 10
MAX_ARRAY_BYTES = 1 << 40
_ENGINE_MODULES = ("torch", "jax", "tensorflow")

Pickled = tuple[bytes, list[memoryview]]


class Encoder(cloudpickle.Pickler):  # type: ignore[misc]
    """A reusable pickler, for one thread at a time.

    Attributes:
        tensors_as_arrays: Whether tensors are sent as NumPy arrays, so that the receiver need not
            import their engine.
        shares_files: Whether a memmap, or a large view of one, is sent as a reference to its file
            instead of a copy. The receiver must be on this machine, and the sender must keep the
            memmap until the receiver has decoded it.
    """

    shares_files = False

    def __init__(
        self, tensors_as_arrays: bool = False, out_of_band_min_bytes: int = OUT_OF_BAND_MIN_BYTES
    ) -> None:
        self.tensors_as_arrays = tensors_as_arrays
        self._stream = stream = io.BytesIO()
        out_of_band_buffers: list[memoryview] = []
        self._out_of_band_buffers = out_of_band_buffers

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes < out_of_band_min_bytes:
                return True
            out_of_band_buffers.append(raw)
            return False

        super().__init__(stream, 5, is_in_band)

    def encode(self, value: Any) -> Pickled:
        try:
            pickle.Pickler.dump(self, value)
            return self._stream.getvalue(), self._out_of_band_buffers[:]
        finally:
            self._stream.seek(0)
            self._stream.truncate()
            self._out_of_band_buffers.clear()
            self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        may_be_view = self.shares_files and (cls is np.ndarray or cls is np.memmap)
        if may_be_view and (reduced := reduce_view_to_file(value)):
            return reduced
        if cls is np.ndarray:
            return _reduce_array(value)
        if value is np.ndarray:
            return NotImplemented
        if cls is np.memmap and isinstance(value.base, mmap.mmap):
            reduced = reduce_to_file(value) if self.shares_files else None
            return reduced or (np.ndarray.view, (value.view(np.ndarray), np.memmap))
        if cls.__name__ == "ObjectRef" and cls.__module__.startswith("ray"):
            raise TypeError(
                "Cannot send a ray.ObjectRef, because Ray counts only the references in its own "
                "calls and could free the object. Send ray.get(reference) instead."
            )
        is_tensor = cls.__module__.startswith(_ENGINE_MODULES) and hasattr(cls, "__array__")
        if is_tensor and self.tensors_as_arrays:
            return np.asarray, (as_host_array(value),)
        return super().reducer_override(value)


def is_importable(value: Any) -> bool:
    """Return whether a class or function can be found by its name, even in `__main__`.

    cloudpickle copies the definitions of `__main__`. Between a `multiprocessing` child and its
    parent, which share that module, the copy of a class would not be the class.
    """
    target = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        target = getattr(target, name, None)
    return target is value


def _reduce_array(array: Any) -> Any:
    """Reduce a numeric array. NumPy's `__reduce_ex__` would dominate the time of a small call."""
    dtype = array.dtype
    if dtype.isbuiltin != 1 or dtype.kind not in "biufc" or not array.size:
        return NotImplemented
    if not array.flags.c_contiguous:
        if array.nbytes > MAX_ARRAY_BYTES:
            raise ResourceExhaustedError(
                f"Cannot send an array of {array.nbytes} bytes: the limit is 1 TiB."
            )
        array = array.copy()
    return np.ndarray, (array.shape, dtype.char, pickle.PickleBuffer(array))


def decode(data: bytes, buffers: Any = ()) -> Any:
    return pickle.loads(data, buffers=buffers)


def find_picklable_prefix(count: int, encode: Callable[[int], Pickled]) -> tuple[int, Exception]:
    """Return the number of leading values that can be pickled, and the next value's exception.

    `encode(length)` pickles the first `length` values, and `encode(count)` must raise.
    """
    errors: dict[int, Exception] = {}

    def is_unpicklable(length: int) -> bool:
        try:
            encode(length)
        except Exception as error:
            errors[length] = error
        return length in errors

    length = bisect.bisect_left(range(1, count + 1), True, key=is_unpicklable)
    return length, errors[length + 1]
