cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from tfqueues._kernels.storage.column cimport Column
from tfqueues._kernels.storage.layout cimport TreeLayout

cdef class RequestFormat

cdef class RequestToken:
    cdef readonly RequestFormat format  # None until the request has been preprocessed.
    cdef public object inputs           # The only component, or a list of the components.
    cdef public object key
    cdef public double deadline
    cdef readonly Py_ssize_t length     # The length of the first padded component.
    cdef readonly Py_ssize_t size       # The length of the longest padded component.
    cdef readonly int64_t serial
    cdef readonly bint is_finished      # Its outcome has been counted.
    cdef int64_t priority
    cdef int64_t order                  # Among equal priorities, the lowest value is batched first.
    cdef double submitted_at
    cdef object lane                    # The `RequestLane` that holds the request, or None.
    cdef Py_ssize_t heap_index
    cdef bint is_pending                # Accepted, and not yet in a batch.
    cdef bint uses_capacity

@cython.final
cdef class RequestFormat:
    cdef TreeLayout tree
    cdef tuple columns
    cdef tuple length_axes       # The first unknown axis of each column, or -1.
    cdef bint is_single          # A request is one component, with no container.
    cdef readonly bint has_length
    cdef bint has_shared_length  # The padded components of a request must have equal lengths.
    cdef bint is_sorted          # Batches are formed from requests of similar lengths.
    cdef bint measures_first_component
    cdef bint pads_left
    cdef bint pads_to_bucket
    cdef bint concatenates
    cdef Py_ssize_t multiple
    cdef Py_ssize_t max_size
    cdef Py_ssize_t max_tokens
    cdef Py_ssize_t max_padding  # The limit on the padding tokens of a batch.
    cdef tuple boundaries
    cdef tuple batch_sizes
    cdef object __weakref__

    cdef int store_inputs(self, RequestToken token, object value) except -1
    cdef int measure_inputs(self, RequestToken token, object inputs) except -1
    cdef Py_ssize_t get_bucket_index(self, Py_ssize_t size) noexcept
    cpdef Py_ssize_t get_padded_length(self, Py_ssize_t size) noexcept
    cpdef Py_ssize_t get_max_rows(self, Py_ssize_t size) noexcept
    cdef object get_component(self, object token, Py_ssize_t index)
    cdef object gather_column(self, list tokens, Py_ssize_t index)
    cdef object pad_column(self, list tokens, Py_ssize_t index)

@cython.final
cdef class FormatTable:
    cdef object infer_format
    cdef RequestFormat declared_format
    cdef RequestFormat last_format
    cdef dict formats_by_signature
    cdef tuple padded_axes
    cdef dict axes_by_field

    cdef RequestFormat get_format(self, object value)
    cdef object get_signature(self, object value, tuple axes, int depth)
