"""Pickles a batch of any structure, with its large arrays and tensors out of band."""

import pickle
import sys
import types
from typing import Any

import numpy as np

from tfqueues._transport.pickling import Encoder, is_importable
from tfqueues.runners._batches.segments import MIN_SHARED_BYTES


class BatchEncoder(Encoder):
    """Sends only the elements of a view, and makes every array writable for the receiver.

    Args:
        shares_main_module: Whether the receiver has the definitions of this process's `__main__`.
    """

    def __init__(self, shares_main_module: bool) -> None:
        super().__init__(out_of_band_min_bytes=MIN_SHARED_BYTES)
        self._shares_main_module = shares_main_module
        self._tensors: Any = None

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is np.ndarray:
            return _reduce_array(value)
        is_definition = cls is types.FunctionType or isinstance(value, type)
        if (value if is_definition else cls).__module__ in _REBUILDING_MODULES:
            return NotImplemented  # This skips the slower tests, and those of cloudpickle.
        if is_definition and self._shares_main_module and is_importable(value):
            return NotImplemented
        if cls is np.memmap:
            return np.ndarray.view, (value.view(np.ndarray), np.memmap)
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            if self._tensors is None:
                from tfqueues.runners._batches import tensors

                self._tensors = tensors
            return self._tensors.reduce_tensor(value)
        return super().reducer_override(value)


_REBUILDING_MODULES = __name__, "tfqueues.runners._batches.tensors"


def _reduce_array(array: Any) -> Any:
    dtype = array.dtype
    if dtype.hasobject or not array.nbytes:
        return NotImplemented
    flags = array.flags
    if flags.f_contiguous and not flags.c_contiguous:
        return np.transpose, (array.T,)
    if not (flags.c_contiguous and flags.writeable):
        array = array.copy()
    if dtype.isbuiltin == 1 and dtype.kind in "biufc":
        return _rebuild_array, (array.shape, dtype.char, pickle.PickleBuffer(array))
    # The buffer protocol supports neither dates nor the dtypes of other packages.
    buffer = pickle.PickleBuffer(array.reshape(-1).view(np.uint8))
    return _rebuild_array, (array.shape, dtype, buffer)


def _rebuild_array(shape: tuple[int, ...], dtype: Any, buffer: Any) -> Any:
    return np.ndarray(shape, dtype, buffer)
