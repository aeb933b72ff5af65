"""Loads the CUDA driver, and sets the stream capture mode of the calling thread."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager

CUDA_SUCCESS = 0
_CAPTURE_MODE_RELAXED = 2


@functools.cache
def load_cuda_driver() -> ctypes.CDLL | None:
    """Load and initialize the driver. Return None if there is no driver or no GPU."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return library if library.cuInit(0) == CUDA_SUCCESS else None


@contextmanager
def relax_capture_mode() -> Iterator[None]:
    """Allow this thread to allocate, pin and synchronize during a CUDA graph capture.

    In the default mode, such a call on any thread of the process invalidates the capture.
    """
    library = load_cuda_driver()
    if library is None:
        yield
        return
    # Each call swaps `mode` with the mode of the thread.
    mode = ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))
    library.cuThreadExchangeStreamCaptureMode(mode)
    try:
        yield
    finally:
        library.cuThreadExchangeStreamCaptureMode(mode)
