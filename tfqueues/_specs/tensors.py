"""Conversion of host arrays to the tensors of an engine, without a copy where that is safe."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import DTypeFamily, get_dtype_family, is_from_ml_dtypes
from tfqueues._utils.imports import import_extra
from tfqueues.errors import InvalidArgumentError

# With a smaller alignment, TensorFlow aborts the process and JAX copies the array.
ALIGNMENT_BYTES = 64

_NUMERIC_FAMILIES = (DTypeFamily.BOOL, DTypeFamily.INTEGER, DTypeFamily.FLOAT, DTypeFamily.COMPLEX)


def is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biufc" or get_dtype_family(array.dtype) in _NUMERIC_FAMILIES


def make_aligned_copy(array: Array) -> Array:
    """Return a contiguous, aligned copy in native byte order, which every engine can share."""
    if not is_numeric(array):
        return array.copy()
    memory = np.empty(array.nbytes + ALIGNMENT_BYTES, np.uint8)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    copy: Array = np.ndarray(array.shape, dtype, memory, -memory.ctypes.data % ALIGNMENT_BYTES)
    copy[...] = array
    return copy


def is_shareable(array: Array) -> bool:
    """Return whether DLPack can describe `array`, and an engine may write to its memory."""
    flags = array.flags
    return flags.writeable and flags.aligned and array.dtype.isnative


def share_with_torch(array: Array) -> Any:
    """Return a CPU tensor of the numeric `array`, which shares its memory if possible."""
    torch = sys.modules["torch"]
    # torch aborts on a negative stride, and would write to memory that is read-only.
    if not is_shareable(array) or any(
        stride < 0 or stride % array.itemsize for stride in array.strides
    ):
        array = make_aligned_copy(array)
    if not is_from_ml_dtypes(array.dtype):
        return torch.from_dlpack(array.__dlpack__())
    if not hasattr(torch, array.dtype.name):
        raise TypeError(f"torch has no dtype {array.dtype.name}.")
    # NumPy cannot export bfloat16 through DLPack, so the array is exported as integers.
    return share_with_torch(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def share_with_tensorflow(array: Array) -> Any:
    """Return a CPU tensor of the numeric `array`, which shares its memory if possible."""
    tf = sys.modules["tensorflow"]
    if array.size == 0 or is_from_ml_dtypes(array.dtype):  # NumPy cannot export bfloat16.
        with tf.device("/device:CPU:0"):
            return tf.constant(make_aligned_copy(array))
    # A kernel that receives a misaligned tensor aborts the process.
    is_misaligned = array.ctypes.data % ALIGNMENT_BYTES
    if is_misaligned or not (is_shareable(array) and array.flags.c_contiguous):
        array = make_aligned_copy(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def check_jax_integer_range(array: Array) -> None:
    """Raise `InvalidArgumentError` if JAX would wrap a value of the integer `array` around."""
    narrowed_dtype = sys.modules["jax"].dtypes.canonicalize_dtype(array.dtype)
    if narrowed_dtype == array.dtype or array.size == 0:
        return
    limits = np.iinfo(narrowed_dtype)
    for value in (int(array.min()), int(array.max())):
        if not limits.min <= value <= limits.max:
            raise InvalidArgumentError(
                f"{value} is out of range for {narrowed_dtype}, "
                f"to which JAX narrows {array.dtype}. "
                'Call jax.config.update("jax_enable_x64", True) to use 64 bits.'
            )


def _share_with_jax(array: Array) -> Any:
    if array.dtype.kind in "iu":
        check_jax_integer_range(array)
    return sys.modules["jax"].device_put(array)


_SHARING_FUNCTIONS = {
    "torch": share_with_torch,
    "jax": _share_with_jax,
    "tensorflow": share_with_tensorflow,
}


def get_tensor_converter(engine: str) -> Callable[[Any], Any]:
    """Import `engine`, and return a function that converts a numeric array or scalar to a tensor.

    The function returns any other value unchanged. A tensor may share a writable array's memory.
    """
    if engine == "numpy":
        return lambda leaf: leaf
    if not isinstance(engine, str) or engine not in _SHARING_FUNCTIONS:
        raise InvalidArgumentError(
            f"engine must be one of numpy, {', '.join(_SHARING_FUNCTIONS)}; got {engine!r}."
        )
    import_extra(engine, engine)
    return partial(_convert_leaf, _SHARING_FUNCTIONS[engine])


def _convert_leaf(share_array: Callable[[Array], Any], leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic) and is_numeric(array := np.asarray(leaf)):
        return share_array(array)
    return leaf
