from posix.time cimport timespec
from posix.uio cimport iovec

cdef extern from "sys/socket.h" nogil:
    cdef struct msghdr:
        iovec* msg_iov
        size_t msg_iovlen
    enum: MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, SHUT_RDWR, SOL_SOCKET, SO_RCVLOWAT
    int getsockopt(int descriptor, int level, int name, void* value, unsigned int* size)
    int setsockopt(int descriptor, int level, int name, void* value, unsigned int size)
    ssize_t recv(int descriptor, void* target, size_t size, int flags)
    ssize_t sendmsg(int descriptor, msghdr* message, int flags)
    int shutdown(int descriptor, int how)

cdef enum:  # From linux/in.h and linux/tcp.h. Old C libraries lack the second name.
    IPPROTO_TCP = 6
    TCP_NOTSENT_LOWAT = 25

cdef extern from "poll.h" nogil:
    cdef struct pollfd:
        int fd
        short events
        short revents
    enum: POLLIN, POLLOUT
    int ppoll(pollfd* descriptors, unsigned long count, timespec* timeout, void* signal_mask)

cdef extern from "fcntl.h" nogil:
    enum: F_SETPIPE_SZ, O_CLOEXEC, SPLICE_F_MORE, SPLICE_F_NONBLOCK
    int fcntl(int descriptor, int command, int argument)
    ssize_t splice(int source, void* source_offset, int target, void* target_offset, size_t size, unsigned int flags)
    ssize_t vmsplice(int pipe, iovec* vectors, size_t count, unsigned int flags)

cdef extern from "unistd.h" nogil:
    int pipe2(int* descriptors, int flags)

cdef enum:
    MAX_VECTORS = 512

# The bytes of one `send_vectors`.
cdef struct VectorList:
    int count
    Py_ssize_t nbytes
    bint has_spliced
    iovec vectors[MAX_VECTORS]
    char is_spliced[MAX_VECTORS]

cdef bint poll_descriptors(pollfd* descriptors, int count, double seconds) noexcept nogil
cdef Py_ssize_t receive_buffer(int socket, char* target, Py_ssize_t size) noexcept nogil
cdef void add_vector(VectorList* output, char* data, Py_ssize_t size, bint is_spliced) noexcept nogil
cdef Py_ssize_t send_vectors(int socket, VectorList* output, short wait_events, int* error_number) noexcept nogil
