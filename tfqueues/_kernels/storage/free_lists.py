"""One limit for the memory that all free lists of the process keep for reuse.

Eviction uses the second-chance algorithm, so idle resources release memory before busy ones.
The registry is a circular linked list, so no operation allocates.
"""

from __future__ import annotations

import cython
from cython.cimports.tfqueues._kernels.waiting.metrics import fetch_add

MAX_FREE_BYTES = cython.declare(cython.Py_ssize_t, 256 << 20)

_free_bytes = cython.declare(cython.Py_ssize_t, 0)


@cython.no_gc
@cython.cclass
class FreeList:
    """Base class of the pools. The registry keeps a pool alive until its owner calls `retire`."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def count_bytes(self, nbytes: cython.Py_ssize_t) -> cython.void:
        """Add `nbytes`, which may be negative, to the process total. Safe under any lock."""
        fetch_add(cython.address(_free_bytes), nbytes, 0)

    @cython.cfunc
    @cython.exceptval(check=False)
    def enforce_limit(self) -> cython.void:
        """Register this list, and evict until the process is within the limit. Outside the lock."""
        self.was_used = True
        if self.next is None:
            with cython.critical_section(_sentinel):
                _link_before(self, _sentinel)
        while _free_bytes > MAX_FREE_BYTES and _evict_next():
            pass

    @cython.cfunc
    @cython.exceptval(check=False)
    def evict(self) -> cython.bint:
        """Free some memory, or return False if the list is empty. Outside the lock."""
        return False

    @cython.cfunc
    @cython.exceptval(check=False)
    def retire(self) -> cython.void:
        """Free all memory, and keep none from now on. Outside the lock."""
        with cython.critical_section(self.lock):
            self.is_retired = True
        while self.evict():
            pass
        if self.next is not None:
            with cython.critical_section(_sentinel):
                _unlink(self)


# The sentinel's critical section guards every `previous` and `next` link.
_sentinel = cython.declare(FreeList, FreeList())
_sentinel.previous = _sentinel.next = _sentinel


@cython.cfunc
@cython.exceptval(check=False)
def _link_before(free_list: FreeList, successor: FreeList) -> cython.void:
    if free_list.next is None and not free_list.is_retired:
        free_list.previous, free_list.next = successor.previous, successor
        successor.previous.next = free_list
        successor.previous = free_list


@cython.cfunc
@cython.exceptval(check=False)
def _unlink(free_list: FreeList) -> cython.void:
    if free_list.next is not None:
        free_list.previous.next = free_list.next
        free_list.next.previous = free_list.previous
        free_list.previous = free_list.next = None


@cython.cfunc
@cython.exceptval(check=False)
def _evict_next() -> cython.bint:
    """Advance the eviction scan by one step. Return False if no list is registered."""
    with cython.critical_section(_sentinel):
        candidate: FreeList = _sentinel.next
        if candidate is _sentinel:
            return False
        _unlink(candidate)
        if candidate.was_used:
            candidate.was_used = False
            _link_before(candidate, _sentinel)
            return True
    if candidate.evict():
        with cython.critical_section(_sentinel):
            _link_before(candidate, _sentinel.next)
    return True
