"""Result allocation and multithreading for the array ops.

Large copies are divided among threads, because one core cannot saturate the memory bandwidth. The
threads exit with the call, so there is no thread pool to shut down or to lose in a fork.
"""

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.libc.string import memset
from cython.cimports.tfqueues._kernels.storage.memory import (
    BlockPool,
    MemoryBlock,
    make_view,
    new_array,
)
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large
from cython.cimports.tfqueues.array_ops._kernels.runtime import (
    MAX_THREADS,
    WorkFunction,
    WorkRange,
    pthread_create,
    pthread_join,
    pthread_t,
)

from tfqueues._specs.shapes import MAX_COMPONENT_BYTES
from tfqueues._utils.cpu_quota import get_core_count
from tfqueues.errors import InvalidArgumentError

cnp.import_array()

ThreadTask = cython.struct(
    function=WorkFunction,
    context=cython.p_void,
    work_range=WorkRange,
    thread=pthread_t,
    has_thread=cython.bint,
    has_succeeded=cython.bint,
)

# Starting a thread takes as long as copying a third of this many bytes.
MIN_BYTES_PER_THREAD = cython.declare(cython.Py_ssize_t, 2 << 20)


@cython.cfunc
@cython.exceptval(check=False)
def _run_task(argument: cython.p_void) -> cython.p_void:
    task = cython.cast(cython.pointer[ThreadTask], argument)
    task.has_succeeded = task.function(task.context, task.work_range)
    return cython.NULL


@cython.cfunc
@cython.exceptval(-1)
def run_parallel(
    function: WorkFunction,
    context: cython.p_void,
    unit_count: cython.Py_ssize_t,
    nbytes: cython.Py_ssize_t,
) -> cython.int:
    """Divide `unit_count` units among threads, and return whether every `function` call succeeded.

    `function` may run without the GIL. `nbytes` estimates the total cost, as the size of a copy
    that would take as long.
    """
    if unit_count == 0:
        return True
    thread_count: cython.Py_ssize_t = max(
        min(nbytes // MIN_BYTES_PER_THREAD, unit_count, MAX_THREADS), 1
    )
    if thread_count > 1:
        thread_count = min(thread_count, get_core_count())
    tasks = cython.declare(ThreadTask[MAX_THREADS])
    has_succeeded: cython.bint = True
    thread_state: cython.p_void = release_gil_if_large(nbytes)
    for thread_index in range(thread_count):
        task: cython.pointer[ThreadTask] = cython.address(tasks[thread_index])
        task.function, task.context = function, context
        task.work_range = WorkRange(
            thread_index,
            unit_count * thread_index // thread_count,
            unit_count * (thread_index + 1) // thread_count,
        )
        task.has_thread = thread_index and not pthread_create(
            cython.address(task.thread), cython.NULL, _run_task, task
        )
    for thread_index in range(thread_count):
        if tasks[thread_index].has_thread:
            pthread_join(tasks[thread_index].thread, cython.NULL)
        else:
            _run_task(cython.address(tasks[thread_index]))
        has_succeeded &= tasks[thread_index].has_succeeded
    reacquire_gil(thread_state)
    return has_succeeded


# Page faults on new memory take longer than a copy, so the memory of freed results is pooled.
MIN_POOLED_BYTES = cython.declare(cython.Py_ssize_t, 256 << 10)
MAX_POOL_BYTES = cython.declare(cython.Py_ssize_t, 160 << 20)
MAX_BYTES = cython.declare(cython.double, MAX_COMPONENT_BYTES)

_pool = cython.declare(BlockPool, BlockPool(object()))


@cython.final
@cython.no_gc
@cython.cclass
class PooledBlock:
    """Owns a block, which returns to the pool only if the pool stays within `MAX_POOL_BYTES`."""

    block: MemoryBlock

    def __dealloc__(self) -> None:
        if self.block is not None and (
            self.block.pool.free_bytes + self.block.size > MAX_POOL_BYTES
        ):
            self.block.buffer = None


@cython.cfunc
@cython.exceptval(-1)
def _read_shape(
    shape: tuple, dtype: cnp.dtype, dims: cython.pointer[cnp.npy_intp]
) -> cython.Py_ssize_t:
    """Validate `shape`, write it to `dims`, and return the array's size in bytes."""
    if len(shape) > 64:
        raise InvalidArgumentError(f"A result can have at most 64 dimensions, got {len(shape)}.")
    size: cython.Py_ssize_t = dtype.itemsize
    # NumPy rejects an overflowing shape even when another dimension makes it empty.
    size_bound: cython.double = max(size, 1)
    for axis in range(len(shape)):
        length: cython.double
        try:
            length = shape[axis]
        except OverflowError:
            length = 2 * MAX_BYTES if shape[axis] > 0 else -1
        size_bound *= max(length, 1)
        if length < 0 or size_bound > MAX_BYTES:
            problem = "has a negative size" if length < 0 else "exceeds the limit of 1 TiB"
            raise InvalidArgumentError(f"The result's shape, {list(shape)}, {problem}.")
        dims[axis] = cython.cast(cnp.npy_intp, length)
        size *= dims[axis]
    return size


@cython.ccall
def allocate_empty(shape: tuple, dtype: cnp.dtype) -> cnp.ndarray:
    dims = cython.declare(cnp.npy_intp[64])
    size: cython.Py_ssize_t = _read_shape(shape, dtype, dims)
    if cnp.PyDataType_FLAGS(dtype) & 1:  # The dtype holds references.
        return np.empty(shape, dtype)
    if not MIN_POOLED_BYTES < size <= MAX_POOL_BYTES:
        return new_array(dtype, len(shape), dims)
    # Sizes are rounded up by an eighth at most, so that similar results share blocks.
    granularity: cython.Py_ssize_t = 1
    while 16 * granularity <= size:
        granularity *= 2
    pooled_block: PooledBlock = PooledBlock.__new__(PooledBlock)
    with cython.critical_section(_pool.lock):
        pooled_block.block = _pool.take(size + (-size & (granularity - 1)))
    _pool.free_evicted()
    return make_view(pooled_block, pooled_block.block.data, dtype, len(shape), dims)


@cython.ccall
def allocate_zeros(shape: tuple, dtype: cnp.dtype) -> cnp.ndarray:
    dims = cython.declare(cnp.npy_intp[64])
    size: cython.Py_ssize_t = _read_shape(shape, dtype, dims)
    if size > MAX_POOL_BYTES or cnp.PyDataType_FLAGS(dtype) & 1:
        return np.zeros(shape, dtype)
    result: cnp.ndarray = allocate_empty(shape, dtype)
    run_parallel(_zero_range, cnp.PyArray_DATA(result), size, size // 2)
    return result


@cython.cfunc
@cython.exceptval(check=False)
def _zero_range(start: cython.p_void, work_range: WorkRange) -> cython.bint:
    memset(
        cython.cast(cython.p_char, start) + work_range.start, 0, work_range.end - work_range.start
    )
    return True
