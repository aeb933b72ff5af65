"""The system calls that transfer bytes on a non-blocking socket. None of them needs the GIL.

A spliced vector is not copied: the kernel refers to its pages until the peer has read them.
"""

import cython
from cython.cimports.cpython.time import PyTime_MonotonicRaw
from cython.cimports.libc.errno import EAGAIN, errno
from cython.cimports.libc.signal import SIG_IGN, SIGPIPE
from cython.cimports.libc.string import memset
from cython.cimports.posix.signal import sigaction, sigaction_t
from cython.cimports.posix.time import timespec
from cython.cimports.posix.uio import iovec
from cython.cimports.posix.unistd import close
from cython.cimports.tfqueues.remote._kernels.socket_io import (
    F_SETPIPE_SZ,
    IPPROTO_TCP,
    MSG_DONTWAIT,
    MSG_MORE,
    MSG_NOSIGNAL,
    O_CLOEXEC,
    POLLIN,
    POLLOUT,
    SO_RCVLOWAT,
    SOL_SOCKET,
    SPLICE_F_MORE,
    SPLICE_F_NONBLOCK,
    TCP_NOTSENT_LOWAT,
    VectorList,
    fcntl,
    getsockopt,
    msghdr,
    pipe2,
    pollfd,
    ppoll,
    recv,
    sendmsg,
    setsockopt,
    splice,
    vmsplice,
)

# A transfer returns after this time, even if it is making progress.
MAX_TRANSFER_NANOSECONDS = cython.declare(cython.longlong, 20_000_000)
# In the middle of a buffer, a transfer waits this long for the peer before it returns.
BUFFER_GAP_SECONDS = cython.declare(cython.double, 0.001)
PIPE_BYTES = cython.declare(cython.int, 1 << 20)
# In the middle of a buffer, TCP wakes the receiver for this much input instead of for each packet.
LOW_WATER_BYTES = cython.declare(cython.int, 512 << 10)
# While a sender splices and polls, TCP queues only this much beyond the data in flight. The sender
# then transmits most packets itself, instead of the processing of each acknowledgement.
SPLICED_UNSENT_BYTES = cython.declare(cython.int, 128 << 10)

# `size` is the number of bytes in the pipe, or -1 if the pipe cannot be used.
Pipe = cython.struct(descriptors=cython.int[2], size=cython.Py_ssize_t)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def poll_descriptors(
    descriptors: cython.pointer[pollfd], count: cython.int, seconds: cython.double
) -> cython.bint:
    timeout = cython.declare(timespec)
    timeout.tv_sec = cython.cast(cython.long, seconds)
    timeout.tv_nsec = cython.cast(cython.long, (seconds - timeout.tv_sec) * 1e9)
    return ppoll(descriptors, count, cython.address(timeout), cython.NULL) != 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def receive_buffer(
    socket: cython.int, target: cython.p_char, size: cython.Py_ssize_t
) -> cython.Py_ssize_t:
    """Receive up to `size` bytes for as long as they keep arriving. Return their count."""
    descriptor: pollfd = pollfd(socket, POLLIN, 0)
    deadline: cython.longlong = PyTime_MonotonicRaw() + MAX_TRANSFER_NANOSECONDS
    total: cython.Py_ssize_t = 0
    while True:
        count: cython.Py_ssize_t = recv(socket, target + total, size - total, MSG_DONTWAIT)
        if count <= 0:
            return total or count
        total += count
        if total == size or PyTime_MonotonicRaw() > deadline:
            return total
        _set_low_water_mark(socket, min(size - total, LOW_WATER_BYTES))
        poll_descriptors(cython.address(descriptor), 1, BUFFER_GAP_SECONDS)
        _set_low_water_mark(socket, 1)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _set_low_water_mark(socket: cython.int, size: cython.int) -> cython.void:
    setsockopt(socket, SOL_SOCKET, SO_RCVLOWAT, cython.address(size), cython.sizeof(size))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def add_vector(
    output: cython.pointer[VectorList],
    data: cython.p_char,
    size: cython.Py_ssize_t,
    is_spliced: cython.bint,
) -> cython.void:
    if size > 0:
        output.vectors[output.count] = iovec(data, size)
        output.is_spliced[output.count] = is_spliced
        output.count += 1
        output.nbytes += size
        output.has_spliced |= is_spliced


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def send_vectors(
    socket: cython.int,
    output: cython.pointer[VectorList],
    wait_events: cython.short,
    error_number: cython.p_int,
) -> cython.Py_ssize_t:
    """Send a prefix of `output`, and return its size. A failed send sets `error_number`.

    With `wait_events`, continue for as long as the peer keeps reading and no other event occurs.
    """
    pipe = cython.declare(Pipe)
    has_pipe: cython.bint = output.has_spliced and _open_pipe(cython.address(pipe))
    pipe.size = 0 if has_pipe else -1
    descriptor: pollfd = pollfd(socket, wait_events, 0)
    deadline: cython.longlong = wait_events and PyTime_MonotonicRaw() + MAX_TRANSFER_NANOSECONDS
    unsent_limit: cython.int = (
        _swap_unsent_limit(socket, SPLICED_UNSENT_BYTES) if wait_events else -1
    )
    total: cython.Py_ssize_t = 0
    index: cython.int = 0
    while index < output.count and not (total and deadline and PyTime_MonotonicRaw() > deadline):
        size: cython.Py_ssize_t = _send_next_vectors(socket, output, index, cython.address(pipe))
        if size < 0:
            error_number[0] = errno
            if error_number[0] != EAGAIN or not wait_events:
                break
            poll_descriptors(cython.address(descriptor), 1, BUFFER_GAP_SECONDS)
            if descriptor.revents != POLLOUT or PyTime_MonotonicRaw() > deadline:
                break
        while size > 0:
            vector: cython.pointer[iovec] = output.vectors + index
            sent_size: cython.Py_ssize_t = min(size, cython.cast(cython.Py_ssize_t, vector.iov_len))
            vector.iov_base = cython.cast(cython.p_char, vector.iov_base) + sent_size
            vector.iov_len -= sent_size
            index += vector.iov_len == 0
            size -= sent_size
            total += sent_size
    if has_pipe:  # The next call splices the bytes that remain in the pipe again.
        close(pipe.descriptors[0])
        close(pipe.descriptors[1])
    if unsent_limit >= 0:
        _swap_unsent_limit(socket, unsent_limit)
    return total


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _swap_unsent_limit(socket: cython.int, size: cython.int) -> cython.int:
    """Set `TCP_NOTSENT_LOWAT`, and return its previous value, or -1 for a Unix socket."""
    previous_size: cython.int = -1
    length: cython.uint = cython.sizeof(size)
    getsockopt(
        socket,
        IPPROTO_TCP,
        TCP_NOTSENT_LOWAT,
        cython.address(previous_size),
        cython.address(length),
    )
    setsockopt(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, cython.address(size), length)
    return previous_size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _open_pipe(pipe: cython.pointer[Pipe]) -> cython.bint:
    """Return False if there are no descriptors, or if `splice` could raise a fatal `SIGPIPE`."""
    action = cython.declare(sigaction_t)
    sigaction(SIGPIPE, cython.NULL, cython.address(action))
    if action.sa_handler != SIG_IGN or pipe2(pipe.descriptors, O_CLOEXEC) != 0:
        return False
    fcntl(pipe.descriptors[1], F_SETPIPE_SZ, PIPE_BYTES)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _send_next_vectors(
    socket: cython.int,
    output: cython.pointer[VectorList],
    index: cython.int,
    pipe: cython.pointer[Pipe],
) -> cython.Py_ssize_t:
    """Send the vectors from `index` on that use the same system call. Return as `sendmsg` does."""
    end: cython.int = index + 1 if pipe.size >= 0 else output.count
    while end < output.count and output.is_spliced[end] == output.is_spliced[index]:
        end += 1
    has_more: cython.bint = end < output.count
    if pipe.size >= 0 and output.is_spliced[index]:
        if pipe.size == 0:
            pipe.size = vmsplice(
                pipe.descriptors[1], output.vectors + index, end - index, SPLICE_F_NONBLOCK
            )
        if pipe.size > 0:
            flags: cython.int = SPLICE_F_NONBLOCK | (SPLICE_F_MORE if has_more else 0)
            size: cython.Py_ssize_t = splice(
                pipe.descriptors[0], cython.NULL, socket, cython.NULL, pipe.size, flags
            )
            if size > 0 or (size < 0 and errno == EAGAIN):
                pipe.size -= max(size, 0)
                return size
        pipe.size = -1  # A sandbox rejects these calls, or `sendmsg` will find the socket broken.
    request = cython.declare(msghdr)
    memset(cython.address(request), 0, cython.sizeof(msghdr))
    request.msg_iov, request.msg_iovlen = output.vectors + index, end - index
    return sendmsg(
        socket, cython.address(request), MSG_DONTWAIT | MSG_NOSIGNAL | (MSG_MORE if has_more else 0)
    )
