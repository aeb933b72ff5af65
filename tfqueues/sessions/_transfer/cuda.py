"""Pinning of queues' slabs in place, so that a GPU reads a batch without a copy on the host.

No engine can pin memory that it did not allocate, so this module calls the CUDA driver.
"""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tfqueues._concurrency.cuda_driver import CUDA_SUCCESS, load_cuda_driver, relax_capture_mode
from tfqueues._specs.conversion import Array
from tfqueues.sessions._transfer.host_arrays import find_memory_block

# Pinned memory cannot be paged out, so the batches that a program keeps must not pin all of it.
MAX_PINNED_BYTES = 2 << 30
# CU_MEMHOSTREGISTER_PORTABLE: the memory is pinned for every context, GPU and engine.
_REGISTER_PORTABLE = 1
_EVENT_DISABLE_TIMING = 2
_ERROR_NOT_READY = 600


def get_gpu_count() -> int:
    library, count = load_cuda_driver(), ctypes.c_int(0)
    if library is not None:
        library.cuDeviceGetCount(ctypes.byref(count))
    return count.value


class CudaContext:
    """A GPU's primary context, which the engines also use."""

    def __init__(self, library: ctypes.CDLL, handle: ctypes.c_void_p) -> None:
        self._library = library
        self._handle = handle
        self._process_id = os.getpid()

    def register_memory(self, address: int, size: int) -> bool:
        """Pin `size` bytes at `address`, and return whether the driver succeeded."""
        with self._make_current():
            status: int = self._library.cuMemHostRegister_v2(
                ctypes.c_void_p(address), ctypes.c_size_t(size), ctypes.c_uint(_REGISTER_PORTABLE)
            )
        return status == CUDA_SUCCESS

    def unregister_memory(self, address: int) -> None:
        if os.getpid() == self._process_id:  # A forked child must not call the driver.
            with self._make_current():
                self._library.cuMemHostUnregister(ctypes.c_void_p(address))

    def synchronize(self) -> None:
        """Wait for all the work that was issued to the GPU."""
        if os.getpid() == self._process_id:
            with self._make_current():
                self._library.cuCtxSynchronize()

    @property
    def can_record_event(self) -> bool:
        """Whether the driver has `cuCtxRecordEvent`, which CUDA 12.5 added."""
        return hasattr(self._library, "cuCtxRecordEvent")

    def record_event(self) -> Callable[[], bool]:
        """Return a test of whether the work issued so far, to any stream, has finished."""
        library, event = self._library, ctypes.c_void_p()
        with self._make_current():
            status = library.cuEventCreate(ctypes.byref(event), _EVENT_DISABLE_TIMING)
            if status == CUDA_SUCCESS:
                status = library.cuCtxRecordEvent(self._handle, event)
        if status != CUDA_SUCCESS:
            self.synchronize()

        def has_finished() -> bool:
            return status != CUDA_SUCCESS or int(library.cuEventQuery(event)) != _ERROR_NOT_READY

        weakref.finalize(has_finished, self._destroy_event, event).atexit = False
        return has_finished

    def _destroy_event(self, event: ctypes.c_void_p) -> None:
        if event and os.getpid() == self._process_id:
            with self._make_current():
                self._library.cuEventDestroy_v2(event)

    @contextmanager
    def _make_current(self) -> Iterator[None]:
        is_pushed = self._library.cuCtxPushCurrent_v2(self._handle) == CUDA_SUCCESS
        try:
            with relax_capture_mode():
                yield
        finally:
            if is_pushed:
                self._library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


@functools.cache
def get_cuda_context(device_index: int) -> CudaContext | None:
    """Return the primary context of a GPU, or None if the driver or the GPU is unavailable."""
    library, device, handle = load_cuda_driver(), ctypes.c_int(), ctypes.c_void_p()
    if (
        library is None
        or library.cuDeviceGet(ctypes.byref(device), device_index) != CUDA_SUCCESS
        or library.cuDevicePrimaryCtxRetain(ctypes.byref(handle), device) != CUDA_SUCCESS
    ):
        return None
    return CudaContext(library, handle)


class PinnedMemoryRegistry:
    """Pins a slab on its first transfer, and unpins it when it is freed or the process forks."""

    def __init__(self, max_bytes: int) -> None:
        self.pinned_bytes = 0
        self._max_bytes = max_bytes
        # Maps the address of each buffer to the function that unpins it.
        self._finalizers: dict[int, weakref.finalize[Any, Any]] = {}
        # The contexts of the GPUs that may be reading a pinned buffer.
        self._active_contexts: set[CudaContext] = set()
        # Re-entrant, because the garbage collector may free a buffer at any point.
        self._lock = threading.RLock()

    def start_copy(
        self, put_array: Callable[[Array], Any], array: Array, context: CudaContext
    ) -> Any:
        """Pin `array` if it is in a slab, and return `put_array(array)`, which starts the copy."""
        if find_memory_block(array) is None:
            return put_array(array)
        with self._lock:  # A fork sees the transfer either not begun or issued.
            self.pin_array(array, context)
            self._active_contexts.add(context)
            return put_array(array)

    def pin_shared_array(self, array: Array, context: CudaContext) -> None:
        """Pin the block of `array`, which the caller's own copies may read at any time."""
        with self._lock:
            self.pin_array(array, context)
            self._active_contexts.add(context)

    def pin_array(self, array: Array, context: CudaContext) -> None:
        """Pin the slab of `array` if possible. Copies from pageable memory are only slower."""
        block = find_memory_block(array)
        pages = None if block is None else block.get_pages()
        if pages is None:
            return
        buffer, address, size = pages
        with self._lock:
            if address in self._finalizers or self.pinned_bytes + size > self._max_bytes:
                return
            # The address is recorded after a failure too, so that later batches do not retry.
            if not context.register_memory(address, size):
                size = 0
            self.pinned_bytes += size
            # NumPy runs the finalizer before it frees the memory.
            finalizer = weakref.finalize(buffer, self._unpin_buffer, context, address, size)
            finalizer.atexit = False
            self._finalizers[address] = finalizer

    def _unpin_buffer(self, context: CudaContext, address: int, size: int) -> None:
        with self._lock:
            if size:
                context.unregister_memory(address)
            del self._finalizers[address]
            self.pinned_bytes -= size

    def prepare_fork(self) -> None:
        """Wait for transfers, unpin every buffer, and pin none until `finish_fork`.

        Depending on the driver and the kernel, a pinned page is missing in the child process, or
        the parent's next write moves it while the GPU continues to read the old page.
        """
        self._lock.acquire()
        while self._finalizers and self._active_contexts:
            self._active_contexts.pop().synchronize()
        for finalizer in self._finalizers.copy().values():
            finalizer()

    def finish_fork(self) -> None:
        self._lock.release()


PINNED_MEMORY = PinnedMemoryRegistry(MAX_PINNED_BYTES)
os.register_at_fork(
    before=PINNED_MEMORY.prepare_fork,
    after_in_parent=PINNED_MEMORY.finish_fork,
    after_in_child=PINNED_MEMORY.finish_fork,
)
