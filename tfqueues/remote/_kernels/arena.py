"""The shared memory of a local connection, with one region for each direction.

It is mapped once, when the connection opens, so no message needs a descriptor or a mapping. Pages
that are never written use no memory, and the lowest free pages are reused first.

A table of words decides the race between a request and its cancellation. The client changes a
call's word from 0 to the call ID when it sends a request. Either the owner claims the request by
changing it back, or the client revokes the request by negating it.
"""

import os

import cython
import cython.cimports.numpy as cnp
from cython.cimports.libc.errno import errno
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memchr, memset
from cython.cimports.posix.mman import MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap
from cython.cimports.tfqueues._kernels.storage.memory import make_view
from cython.cimports.tfqueues.remote._kernels.arena import (
    PAGE_BYTES,
    PAGE_COUNT,
    REGION_BYTES,
    REQUEST_WORD_COUNT,
    compare_and_swap,
)

cnp.import_array()

MAPPING_BYTES = cython.declare(cython.Py_ssize_t, 2 * REGION_BYTES + 8 * REQUEST_WORD_COUNT)
ARENA_BYTES = MAPPING_BYTES
UINT8 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_UINT8))


@cython.final
@cython.cclass
class Arena:
    """Maps the file `descriptor`, which the caller may then close."""

    def __cinit__(self, descriptor: cython.int, is_owner: cython.bint) -> None:
        if os.fstat(descriptor).st_size != ARENA_BYTES:
            raise OSError(f"The shared memory does not have {ARENA_BYTES} bytes.")
        address: cython.p_void = mmap(
            cython.NULL, MAPPING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0
        )
        if address == MAP_FAILED:
            error_number: cython.int = errno
            raise OSError(error_number, os.strerror(error_number))
        self.mapping = cython.cast(cython.p_char, address)
        self.local_region = self.mapping + (REGION_BYTES if is_owner else 0)
        self.peer_region = self.mapping + (0 if is_owner else REGION_BYTES)
        self.request_words = cython.cast(cython.pointer[int64_t], self.mapping + 2 * REGION_BYTES)

    def __dealloc__(self) -> None:
        if self.mapping != cython.NULL:
            munmap(self.mapping, MAPPING_BYTES)

    @cython.ccall
    def allocate(self, nbytes: cython.Py_ssize_t) -> cnp.ndarray:
        """Return bytes of the local region, which are freed with their last view, or None."""
        block: ArenaBlock = ArenaBlock.__new__(ArenaBlock)
        block.arena = self
        page_count: cython.Py_ssize_t = (nbytes + PAGE_BYTES - 1) // PAGE_BYTES or 1
        first: cython.p_char = self.is_page_used
        end: cython.p_char = first + PAGE_COUNT
        with cython.critical_section(self):
            while True:
                first = cython.cast(cython.p_char, memchr(first, False, end - first))
                if first == cython.NULL or end - first < page_count:
                    return None
                used = cython.cast(cython.p_char, memchr(first, True, page_count))
                if used == cython.NULL:
                    break
                first = used
            memset(first, True, page_count)
        block.first_page, block.page_count = first, page_count
        data: cython.p_char = self.local_region + (first - self.is_page_used) * PAGE_BYTES
        size: cnp.npy_intp = nbytes
        return make_view(block, data, UINT8, 1, cython.address(size))

    @cython.cfunc
    @cython.exceptval(check=False)
    def find_offset(self, array: cnp.ndarray) -> cython.Py_ssize_t:
        """Return the offset of `array` in the local region, or -1 if it is elsewhere."""
        offset: cython.Py_ssize_t = cnp.PyArray_BYTES(array) - self.local_region
        return offset if 0 <= offset < REGION_BYTES else -1

    @cython.cfunc
    def view_peer_region(self, offset: cython.Py_ssize_t, nbytes: cython.Py_ssize_t) -> cnp.ndarray:
        """Return a view whose base is the arena, or None if the range is out of bounds."""
        if not (0 <= offset <= REGION_BYTES and 0 <= nbytes <= REGION_BYTES - offset):
            return None
        size: cnp.npy_intp = nbytes
        return make_view(self, self.peer_region + offset, UINT8, 1, cython.address(size))

    @cython.cfunc
    @cython.exceptval(check=False)
    def swap_request_word(self, call_id: int64_t, old: int64_t, new: int64_t) -> cython.bint:
        """Atomically set the word of `call_id` to `new` if it is `old`. Return whether it was."""
        index: cython.Py_ssize_t = call_id & (REQUEST_WORD_COUNT - 1)
        return compare_and_swap(self.request_words + index, old, new) == old

    @cython.cfunc
    @cython.exceptval(check=False)
    def claim_request(self, call_id: int64_t) -> cython.bint:
        """Free the word of `call_id`. Return False if the client has revoked the request."""
        if self.swap_request_word(call_id, call_id, 0):
            return True
        return not (call_id and self.swap_request_word(call_id, -call_id, 0))


@cython.final
@cython.no_gc
@cython.cclass
class ArenaBlock:
    """Owns pages of an arena's local region."""

    arena: Arena
    first_page: cython.p_char
    page_count: cython.Py_ssize_t

    def __dealloc__(self) -> None:
        if self.page_count:
            with cython.critical_section(self.arena):
                memset(self.first_page, False, self.page_count)
