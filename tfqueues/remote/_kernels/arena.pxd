cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

cdef extern from * nogil:
    int64_t compare_and_swap "__sync_val_compare_and_swap" (int64_t* word, int64_t old, int64_t new)

cdef enum:
    PAGE_COUNT = 4096
    PAGE_BYTES = 16 << 10
    REGION_BYTES = PAGE_COUNT * PAGE_BYTES
    REQUEST_WORD_COUNT = 1 << 14

@cython.final
cdef class Arena:
    cdef char* mapping
    cdef char* local_region  # This process writes it.
    cdef char* peer_region
    cdef int64_t* request_words
    cdef char[PAGE_COUNT] is_page_used

    cpdef cnp.ndarray allocate(self, Py_ssize_t nbytes)
    cdef Py_ssize_t find_offset(self, cnp.ndarray array) noexcept
    cdef cnp.ndarray view_peer_region(self, Py_ssize_t offset, Py_ssize_t nbytes)
    cdef bint swap_request_word(self, int64_t call_id, int64_t old, int64_t new) noexcept
    cdef bint claim_request(self, int64_t call_id) noexcept
