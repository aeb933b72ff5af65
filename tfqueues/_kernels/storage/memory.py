"""Pooled memory blocks, and functions that create arrays over them and copy arrays into them."""

import mmap

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF
from cython.cimports.libc.string import memcpy
from cython.cimports.posix.mman import MADV_DONTNEED, madvise
from cython.cimports.tfqueues._kernels.capi import (
    PyArray_NewFromDescr,
    PyArray_Type,
    get_array_data,
)
from cython.cimports.tfqueues._kernels.storage.free_lists import FreeList
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large

cnp.import_array()

# JAX imports a host array without a copy only at this alignment.
ALIGNMENT = cython.declare(cython.Py_ssize_t, 64)
# A block of at least this size has its own pages, so it can be pinned independently.
MIN_PAGE_ALIGNED_BYTES = cython.declare(cython.Py_ssize_t, 256 << 10)
PAGE_BYTES = cython.declare(cython.Py_ssize_t, mmap.PAGESIZE)
# A pool keeps `MIN_FREE_BLOCKS` free blocks of any size, and more up to the two maximums. The
# process-wide limit in `free_lists` also applies.
MIN_FREE_BLOCKS = cython.declare(cython.Py_ssize_t, 6)
MAX_FREE_BLOCKS = cython.declare(cython.Py_ssize_t, 4096)
MAX_POOL_BYTES = cython.declare(cython.Py_ssize_t, 128 << 20)
# The maximum that one block counts against the process-wide limit, so that a queue whose batches
# exceed that limit can still reuse them.
MAX_COUNTED_BYTES = cython.declare(cython.Py_ssize_t, 64 << 20)

UINT8 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_UINT8))


@cython.final
@cython.no_gc
@cython.cclass
class MemoryBlock:
    """Owns a buffer for as long as any record, array, view or export refers to it."""

    def __dealloc__(self) -> None:
        if self.buffer is None:
            return
        if self.pool is None:
            madvise(self.data, self.size, MADV_DONTNEED)
        else:
            self.pool.release(self.buffer)

    def prevent_reuse(self) -> None:
        """Make a page-aligned block unmap its pages when it is freed, since a socket has them."""
        self.pool = None

    def get_pages(self) -> object:
        """Return (buffer, address, size) of a page-aligned block, or None for a smaller block.

        The memory stays valid for as long as `buffer` is alive.
        """
        if self.size < MIN_PAGE_ALIGNED_BYTES:
            return None
        return self.buffer, cython.cast(cython.size_t, self.data), self.size


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_alignment(size: cython.Py_ssize_t) -> cython.Py_ssize_t:
    return PAGE_BYTES if size >= MIN_PAGE_ALIGNED_BYTES else ALIGNMENT


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _count_usable_bytes(buffer: cnp.ndarray) -> cython.Py_ssize_t:
    length: cython.Py_ssize_t = cnp.PyArray_DIM(buffer, 0)
    return length - _get_alignment(length - ALIGNMENT)


@cython.final
@cython.no_gc
@cython.cclass
class BlockPool(FreeList):
    """Recycles buffers, because a copy into fresh pages takes twice as long."""

    def __init__(self, lock: object) -> None:
        self.lock = lock

    @cython.cfunc
    def take(self, size: cython.Py_ssize_t) -> MemoryBlock:
        """Return a block of at least `size` and under `2 * size` bytes. Called under the lock."""
        block: MemoryBlock = MemoryBlock.__new__(MemoryBlock)
        block.pool = self
        if size >= MIN_PAGE_ALIGNED_BYTES:
            size += -size & (PAGE_BYTES - 1)
        link: cython.pointer[cython.pointer[PyObject]] = cython.address(self.free_buffers)
        for _ in range(min(self.free_count, MIN_FREE_BLOCKS)):
            if size <= _count_usable_bytes(cython.cast(cnp.ndarray, link[0])) < 2 * size:
                block.buffer = _remove_free_buffer(self, link)
                break
            link = _get_next_link(link[0])
        else:
            length: cnp.npy_intp = size + _get_alignment(size)
            block.buffer = new_array(UINT8, 1, cython.address(length))
            if self.free_count:
                # Each miss evicts one buffer, so that sizes that are no longer requested disappear.
                unused: cnp.ndarray = _remove_free_buffer(self, cython.address(self.free_buffers))
                _push_buffer(cython.address(self.evicted), unused)
        start: cython.p_char = cnp.PyArray_BYTES(block.buffer)
        block.size = _count_usable_bytes(block.buffer)
        block.data = start + (-cython.cast(cython.size_t, start) & (_get_alignment(block.size) - 1))
        return block

    @cython.cfunc
    @cython.exceptval(check=False)
    def release(self, buffer: cnp.ndarray) -> cython.void:
        """Keep `buffer` for reuse, unless the pool is full or retired. Called outside the lock."""
        length: cython.Py_ssize_t = cnp.PyArray_DIM(buffer, 0)
        with cython.critical_section(self.lock):
            count: cython.Py_ssize_t = self.free_count
            total: cython.Py_ssize_t = self.free_bytes + length
            if not self.is_retired and (
                count < MIN_FREE_BLOCKS or (count < MAX_FREE_BLOCKS and total <= MAX_POOL_BYTES)
            ):
                _push_buffer(cython.address(self.free_buffers), buffer)
                self.free_count += 1
                self.free_bytes = total
                self.count_bytes(min(length, MAX_COUNTED_BYTES))
        self.free_evicted()
        self.enforce_limit()

    @cython.cfunc
    @cython.exceptval(check=False)
    def free_evicted(self) -> cython.void:
        """Free the evicted buffers. Called outside the lock, since unpinning runs Python code."""
        while self.evicted != cython.NULL:
            with cython.critical_section(self.lock):
                if self.evicted == cython.NULL:
                    return
                buffer = _pop_buffer(cython.address(self.evicted))
            del buffer

    @cython.cfunc
    @cython.exceptval(check=False)
    def evict(self) -> cython.bint:
        with cython.critical_section(self.lock):
            has_free_buffer: cython.bint = self.free_count > 0
            if has_free_buffer:
                _push_buffer(
                    cython.address(self.evicted),
                    _remove_free_buffer(self, cython.address(self.free_buffers)),
                )
        self.free_evicted()
        return has_free_buffer


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_next_link(buffer: cython.pointer[PyObject]) -> cython.pointer[cython.pointer[PyObject]]:
    return cython.cast(cython.pointer[cython.pointer[PyObject]], get_array_data(buffer))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _push_buffer(link: cython.pointer[cython.pointer[PyObject]], buffer: object) -> cython.void:
    Py_INCREF(buffer)
    node = cython.cast(cython.pointer[PyObject], buffer)
    _get_next_link(node)[0] = link[0]
    link[0] = node


@cython.cfunc
@cython.inline
def _pop_buffer(link: cython.pointer[cython.pointer[PyObject]]) -> cnp.ndarray:
    buffer: cnp.ndarray = cython.cast(cnp.ndarray, link[0])
    link[0] = _get_next_link(link[0])[0]
    Py_DECREF(buffer)
    return buffer


@cython.cfunc
@cython.inline
def _remove_free_buffer(
    pool: BlockPool, link: cython.pointer[cython.pointer[PyObject]]
) -> cnp.ndarray:
    """Unlink the buffer that `link` points to from `pool.free_buffers`. Called under the lock."""
    buffer: cnp.ndarray = _pop_buffer(link)
    length: cython.Py_ssize_t = cnp.PyArray_DIM(buffer, 0)
    pool.free_count -= 1
    pool.free_bytes -= length
    pool.count_bytes(-min(length, MAX_COUNTED_BYTES))
    return buffer


@cython.cfunc
def new_array(
    dtype: cnp.dtype, rank: cython.int, dims: cython.pointer[cnp.npy_intp]
) -> cnp.ndarray:
    """Return an uninitialized array. The items of an object array start as NULL."""
    return _make_array(cython.NULL, dtype, rank, dims)


@cython.cfunc
def make_view(
    owner: object,
    data: cython.p_char,
    dtype: cnp.dtype,
    rank: cython.int,
    dims: cython.pointer[cnp.npy_intp],
) -> cnp.ndarray:
    """Return a C-ordered array over `data` that keeps `owner` alive."""
    array: cnp.ndarray = _make_array(data, dtype, rank, dims)
    cnp.set_array_base(array, owner)
    return array


@cython.cfunc
@cython.inline
def _make_array(
    data: cython.p_char, dtype: cnp.dtype, rank: cython.int, dims: cython.pointer[cnp.npy_intp]
) -> cnp.ndarray:
    Py_INCREF(dtype)
    array = PyArray_NewFromDescr(
        cython.address(PyArray_Type),
        cython.cast(cython.pointer[cnp.PyArray_Descr], dtype),
        rank,
        dims,
        cython.NULL,
        data,
        0 if data == cython.NULL else cnp.NPY_ARRAY_CARRAY,
        cython.NULL,
    )
    return cython.cast(cnp.ndarray, array)


@cython.cfunc
@cython.exceptval(check=False)
def is_plain_copy(source: cnp.ndarray, dtype: cnp.dtype) -> cython.bint:
    """Return whether the bytes of `source` already form a C-ordered array of `dtype`."""
    return cnp.PyArray_IS_C_CONTIGUOUS(source) and (
        cnp.PyArray_DESCR(source) == cython.cast(cython.pointer[cnp.PyArray_Descr], dtype)
        or cnp.PyArray_EquivTypes(source.descr, dtype)
    )


@cython.cfunc
@cython.exceptval(-1)
def copy_array(target: cython.p_char, source: cnp.ndarray, dtype: cnp.dtype) -> cython.int:
    """Write `source` to `target` in C order as `dtype`, which must hold no references."""
    if not is_plain_copy(source, dtype):
        return cnp.PyArray_CopyInto(
            _make_array(target, dtype, cnp.PyArray_NDIM(source), cnp.PyArray_DIMS(source)), source
        )
    nbytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(source)
    source_data: cython.p_char = cnp.PyArray_BYTES(source)
    thread_state: cython.p_void = release_gil_if_large(nbytes)
    memcpy(target, source_data, nbytes)
    reacquire_gil(thread_state)
    return 0
