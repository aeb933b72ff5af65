cimport cython
from libc.stdint cimport int64_t

from tfqueues._kernels.waiting.gil cimport BackoffState
from tfqueues.remote._kernels.arena cimport Arena
from tfqueues.remote._kernels.frames cimport Frame, FrameParser
from tfqueues.remote._kernels.socket_io cimport VectorList

cdef extern from "sys/eventfd.h" nogil:
    ctypedef unsigned long eventfd_t
    int eventfd_read(int descriptor, eventfd_t* value)
    int eventfd_write(int descriptor, eventfd_t value)

cdef enum SpinMode:
    NO_SPIN
    SPIN
    SPIN_WITH_GIL  # Keep the GIL while spinning if reacquiring it has been slow.

@cython.final
cdef class Stream:
    cdef int socket  # -1 until `attach`.
    cdef int event  # An eventfd that ends `wait`.
    cdef readonly FrameParser parser
    cdef public Arena arena  # The arena, once the peer is known to have mapped it.
    cdef Frame first_unsent
    cdef Frame last_unsent
    cdef readonly Py_ssize_t unsent_bytes
    cdef bint is_flushing
    cdef readonly bint is_blocked  # The socket accepted only part of the output.
    cdef bint is_broken  # A send failed. The input may still have messages.
    cdef bint is_interrupted  # `event` has been signaled.
    cdef readonly str close_reason  # None while the stream is open.
    cdef int error_number
    cdef readonly double drained_at  # When the socket last had no unread input.
    cdef readonly int64_t progress_count  # Increases when the peer sends or reads.
    cdef bint has_prefetched  # `spin` has received all input, which `receive` has yet to parse.
    cdef BackoffState spin_backoff
    cdef BackoffState release_backoff
    cdef object __weakref__

    cpdef int close(self, str reason) except -1
    cpdef int interrupt(self) except -1
    cdef int append(self, Frame message) except -1
    cdef bint withdraw(self, Frame message) except -1
    cpdef int flush(self) except -1
    cdef int send_unsent(self, short wait_events) except -1
    cdef void fill_vectors(self, VectorList* output) noexcept
    cdef int remove_sent(self, Py_ssize_t size) except -1
    cdef bint spin(self) noexcept nogil
    cdef bint wait(self, double seconds, bint reads, int spin_mode) except -1
    cdef int receive(self, list messages) except -1
