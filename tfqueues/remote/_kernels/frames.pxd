cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint16_t, uint32_t

from tfqueues._kernels.storage.memory cimport BlockPool
from tfqueues.remote._kernels.arena cimport Arena

cdef extern from "Python.h":
    int PyGC_Disable()
    int PyGC_Enable()

cdef enum:
    # The kinds of frames that carry a buffer of the next message.
    INLINE_BUFFER = 1  # `size` bytes follow.
    SHARED_BUFFER = 2  # The bytes are in the arena, at the offset `call_id`.
    # A message whose sender withdrew it after sending some of its buffers.
    WITHDRAWN = 3
    # A flag of a message whose body is its last buffer.
    HAS_LARGE_BODY = 0x8000
    MAX_BODY_BYTES = 48 << 10
    READ_BUFFER_BYTES = 128 << 10

cdef struct Header:
    uint16_t kind
    uint16_t flags
    uint32_t group
    int64_t call_id
    int64_t size

@cython.final
cdef class Frame:
    cdef Header header
    cdef object payload  # The body of a message, or the array of a buffer.
    cdef list buffers  # Of a message: the received arrays, or the frames that were sent.
    cdef readonly Py_ssize_t nbytes  # The size of a message with its buffers.
    cdef bint has_missing_buffer  # The receiver could not allocate one of the buffers.
    cdef BlockPool pool
    cdef char* data  # The `data_size` bytes that are sent after the header.
    cdef Py_ssize_t data_size
    cdef Py_ssize_t unsent_size  # Including the header, which a buffer's later parts lack.
    cdef bint is_spliced  # `data` stays unchanged until the peer has acknowledged the message.
    cdef Frame next

    cpdef object decode(self, bint zero_copy)
    cdef int splice_blocks(self) except -1
    cdef int discard_spliced_blocks(self) except -1

cdef Frame make_message(
    int kind, int flags, int64_t call_id, object value, Arena arena, bint tensors_as_arrays
)

@cython.final
cdef class FrameParser:
    cdef public Arena arena
    cdef BlockPool pool
    cdef char[READ_BUFFER_BYTES] read_buffer
    cdef Py_ssize_t start  # `read_buffer[start:end]` has been received and not parsed.
    cdef Py_ssize_t end
    cdef Frame message  # The message whose buffers are being received, or None.
    cdef char* buffer_position  # NULL if the rest of the buffer is discarded.
    cdef Py_ssize_t remaining_buffer_bytes
    cdef readonly str problem  # Why the input is invalid, or None.

    cdef char* get_target(self, Py_ssize_t* size) noexcept nogil
    cdef void advance(self, char* target, Py_ssize_t size) noexcept nogil
    cdef int parse(self, list messages) except -1
    cdef int add_buffer(self, Header* header) except -1
