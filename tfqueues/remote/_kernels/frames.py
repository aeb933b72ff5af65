"""The wire format: a message is a frame for each of its large arrays, and a frame with its body.

A frame is a `Header` and `size` bytes. The parser runs no Python code, so neither a signal handler
nor a finalizer can interrupt it.
"""

import mmap
from contextlib import suppress

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.cpython.version import PY_VERSION_HEX
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memcpy, memmove
from cython.cimports.tfqueues._kernels.storage.memory import BlockPool, MemoryBlock, make_view
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large
from cython.cimports.tfqueues.remote._kernels.arena import Arena
from cython.cimports.tfqueues.remote._kernels.codec import decode_value, encode_value
from cython.cimports.tfqueues.remote._kernels.frames import (
    HAS_LARGE_BODY,
    INLINE_BUFFER,
    MAX_BODY_BYTES,
    READ_BUFFER_BYTES,
    SHARED_BUFFER,
    WITHDRAWN,
    Header,
    PyGC_Disable,
    PyGC_Enable,
)

from tfqueues._kernels.storage.gather import ScatteredRows
from tfqueues._transport.pickling import MAX_ARRAY_BYTES
from tfqueues.errors import ResourceExhaustedError
from tfqueues.remote import _protocol
from tfqueues.resources.queues._kernels.store import ReceivedBlock
from tfqueues.resources.samples._kernels.columns import PageRange

cnp.import_array()

MAX_BUFFER_BYTES = cython.declare(int64_t, MAX_ARRAY_BYTES)
HELD = cython.declare(cython.int, _protocol.HELD)
SPLICED = cython.declare(cython.int, _protocol.SPLICED)
UINT8 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_UINT8))
# Copying a smaller buffer to a socket is faster than opening a pipe for it. A `MemoryBlock` of this
# size is page-aligned, as `prevent_reuse` requires.
MIN_SPLICED_BYTES = cython.declare(cython.Py_ssize_t, 256 << 10)


class _SendMapping(mmap.mmap):
    """Is unmapped when it is freed, so no later allocation can overwrite its spliced pages."""


def allocate_send_buffer(nbytes: int) -> object:
    """Return bytes that are sent to a socket without a copy.

    The caller must not change them from a send until the peer's reply, if that ever arrives.
    """
    if nbytes < MIN_SPLICED_BYTES:
        return np.empty(nbytes, np.uint8)
    mapping = _SendMapping(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel has no transparent huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


@cython.cfunc
def _find_memory_owner(array: object) -> object:
    """Return the object that owns the memory of `array`, or None if an array does."""
    while cnp.PyArray_CheckExact(array) or type(array) is memoryview:
        array = array.obj if type(array) is memoryview else cnp.get_array_base(array)
    return array.block if type(array) is PageRange else array


@cython.cfunc
def _allocate_buffer(pool: BlockPool, size: cnp.npy_intp) -> cnp.ndarray:
    with cython.critical_section(pool.lock):
        block: MemoryBlock = pool.take(size)
    return make_view(block, block.data, UINT8, 1, cython.address(size))


@cython.cfunc
@cython.exceptval(check=False)
def _copy_bytes(target: cython.p_char, source: cnp.ndarray) -> cython.void:
    source_data: cython.p_void = cnp.PyArray_DATA(source)
    nbytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(source)
    thread_state: cython.p_void = release_gil_if_large(nbytes)
    memcpy(target, source_data, nbytes)
    reacquire_gil(thread_state)


@cython.final
@cython.no_gc
@cython.cclass
class Frame:
    """A message, or one buffer of a message that is being sent."""

    @property
    def kind(self) -> int:
        return self.header.kind

    @property
    def flags(self) -> int:
        return self.header.flags

    @property
    def group(self) -> int:
        return self.header.group

    @property
    def call_id(self) -> int:
        return self.header.call_id

    @property
    def is_sent(self) -> bool:
        return self.unsent_size == 0

    @cython.ccall
    def decode(self, zero_copy: cython.bint) -> object:
        """Return the value of a received message.

        With `zero_copy`, its arrays may be views of the arena, which the peer will overwrite, and
        a queue may adopt the other arrays' memory.
        """
        if self.has_missing_buffer:
            raise ResourceExhaustedError(
                f"There is not enough memory to receive a message of {self.nbytes} bytes."
            )
        body = self.payload
        buffers: list = self.buffers
        if buffers is None:
            return decode_value(body, None) if body else None
        if self.header.flags & HAS_LARGE_BODY:
            buffers = list(buffers)
            body = buffers.pop().tobytes()
        elif zero_copy:
            buffers = list(buffers)
        buffer: cnp.ndarray
        for index in range(len(buffers)):
            buffer = buffers[index]
            size: cnp.npy_intp = cnp.PyArray_NBYTES(buffer)
            owner = cnp.get_array_base(buffer)
            if zero_copy and type(owner) is MemoryBlock:
                buffers[index] = make_view(
                    ReceivedBlock(owner), cnp.PyArray_BYTES(buffer), UINT8, 1, cython.address(size)
                )
            elif not zero_copy and type(owner) is Arena:
                copy: cnp.ndarray = _allocate_buffer(self.pool, size)
                _copy_bytes(cnp.PyArray_BYTES(copy), buffer)
                buffers[index] = copy
        return decode_value(body, buffers)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def splice_blocks(self) -> cython.int:
        """Send the pooled blocks of a message without a copy. A lease keeps them unchanged."""
        frame: Frame
        for frame in self.buffers or ():
            if frame.data_size >= MIN_SPLICED_BYTES:
                frame.is_spliced = type(_find_memory_owner(frame.payload)) is MemoryBlock
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def discard_spliced_blocks(self) -> cython.int:
        """Prevent the reuse of blocks that the peer may still read, but will not acknowledge."""
        frame: Frame
        for frame in self.buffers or ():
            if frame.is_spliced:
                _find_memory_owner(frame.payload).prevent_reuse()
        return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def _add_buffer_frames(
    message: Frame, parts: list, arena: Arena | None, is_spliced: cython.bint
) -> cython.int:
    """Add a buffer, which is the concatenation of the arrays `parts`, to `message`."""
    part: cnp.ndarray
    size: cython.Py_ssize_t = 0
    for part in parts:
        size += cnp.PyArray_NBYTES(part)
    frame: Frame = Frame.__new__(Frame)
    frame.header.kind, frame.header.size = INLINE_BUFFER, size
    frame.unsent_size = cython.sizeof(Header)
    message.nbytes += size
    if arena is not None:
        block: cnp.ndarray = parts[0]
        if arena.find_offset(block) < 0:
            block = arena.allocate(size)
            offset: cython.Py_ssize_t = 0
            for part in parts if block is not None else ():
                _copy_bytes(cnp.PyArray_BYTES(block) + offset, part)
                offset += cnp.PyArray_NBYTES(part)
        if block is not None:
            frame.header.kind, frame.header.call_id = SHARED_BUFFER, arena.find_offset(block)
            frame.payload = block
            message.buffers.append(frame)
            return 0
    for part in parts:
        if frame.payload is not None:
            frame = Frame.__new__(Frame)
        frame.payload, frame.data = part, cnp.PyArray_BYTES(part)
        frame.data_size = cnp.PyArray_NBYTES(part)
        frame.unsent_size += frame.data_size
        if size >= MIN_SPLICED_BYTES:
            frame.is_spliced = is_spliced or type(_find_memory_owner(part)) is _SendMapping
        message.buffers.append(frame)
    return 0


@cython.cfunc
def make_message(
    kind: cython.int,
    flags: cython.int,
    call_id: int64_t,
    value: object,
    arena: Arena | None,
    tensors_as_arrays: cython.bint,
) -> Frame:
    """Return a message to send. It owns its blocks of `arena`, so it must outlive their use."""
    message: Frame = Frame.__new__(Frame)
    if value is not None:
        arrays: list = []
        body: bytes = encode_value(value, arrays, tensors_as_arrays)
        if len(body) > MAX_BODY_BYTES:
            arrays.append(np.frombuffer(body, np.uint8))
            flags |= HAS_LARGE_BODY
        else:
            message.payload, message.data = body, PyBytes_AS_STRING(body)
            message.nbytes = message.data_size = len(body)
        if arrays:
            message.buffers, arena = [], None if flags & SPLICED else arena
            flags |= HELD if arena is not None else 0
        for array in arrays:
            parts: list = array.parts if type(array) is ScatteredRows else [array]
            _add_buffer_frames(message, parts, arena, flags & SPLICED)
    message.header = Header(kind, flags, 0, call_id, message.data_size)
    message.unsent_size = cython.sizeof(Header) + message.data_size
    return message


@cython.cfunc
def _make_list_without_collection() -> list:
    """Return a new list. Before Python 3.12, its allocation could run finalizers."""
    was_enabled: cython.bint = PY_VERSION_HEX < 0x030C0000 and PyGC_Disable()
    try:
        return []
    finally:
        if was_enabled:
            PyGC_Enable()


@cython.final
@cython.no_gc
@cython.cclass
class FrameParser:
    """Splits a byte stream into messages. One thread uses it at a time.

    A buffer is received directly into the pooled memory that its arrays will use. After a
    `MemoryError`, the next `parse` continues at the same frame.
    """

    def __cinit__(self) -> None:
        self.pool = BlockPool(object())

    def __dealloc__(self) -> None:
        if self.pool is not None:
            self.pool.retire()

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def get_target(self, size: cython.pointer[cython.Py_ssize_t]) -> cython.p_char:
        """Return where to write the next input, and set `size` to its maximum length."""
        if self.remaining_buffer_bytes and self.buffer_position and self.start == self.end:
            size[0] = self.remaining_buffer_bytes
            return self.buffer_position
        if self.start:
            memmove(self.read_buffer, self.read_buffer + self.start, self.end - self.start)
            self.start, self.end = 0, self.end - self.start
        size[0] = READ_BUFFER_BYTES - self.end
        return self.read_buffer + self.end

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def advance(self, target: cython.p_char, size: cython.Py_ssize_t) -> cython.void:
        """Record that `size` bytes were written at `target`, the result of `get_target`."""
        if target == self.read_buffer + self.end:
            self.end += size
        else:
            self.buffer_position += size
            self.remaining_buffer_bytes -= size

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def parse(self, messages: list) -> cython.int:
        """Append the complete messages to `messages`. Invalid input sets `problem`."""
        header = cython.declare(Header)
        while self.problem is None:
            size: cython.Py_ssize_t = min(self.remaining_buffer_bytes, self.end - self.start)
            if size and self.buffer_position:
                memcpy(self.buffer_position, self.read_buffer + self.start, size)
                self.buffer_position += size
            self.start += size
            self.remaining_buffer_bytes -= size
            size = self.end - self.start - cython.cast(cython.Py_ssize_t, cython.sizeof(Header))
            if size < 0:
                break
            memcpy(cython.address(header), self.read_buffer + self.start, cython.sizeof(Header))
            if self.message is None:
                self.message = Frame.__new__(Frame)
                self.message.pool = self.pool
            if header.kind in (INLINE_BUFFER, SHARED_BUFFER):
                self.add_buffer(cython.address(header))
                self.start += cython.sizeof(Header)
            elif not 0 <= header.size <= MAX_BODY_BYTES:
                self.problem = "a frame exceeds the maximum size"
            elif header.size > size:
                break
            else:
                body: cython.p_char = self.read_buffer + self.start + cython.sizeof(Header)
                self.message.payload = PyBytes_FromStringAndSize(body, header.size)
                self.message.header = header
                if header.kind != WITHDRAWN:
                    messages.append(self.message)
                self.message.nbytes += header.size
                self.message = None
                self.start += cython.sizeof(Header) + header.size
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def add_buffer(self, header: cython.pointer[Header]) -> cython.int:
        message: Frame = self.message
        buffer: cnp.ndarray = None
        if not 0 < header.size <= MAX_BUFFER_BYTES - message.nbytes:
            self.problem = "a message exceeds the maximum size"
            return 0
        if header.kind == SHARED_BUFFER:
            if self.arena is not None:
                buffer = self.arena.view_peer_region(header.call_id, header.size)
            if buffer is None:
                self.problem = "a buffer is outside the shared memory"
                return 0
        elif not message.has_missing_buffer:
            try:
                buffer = _allocate_buffer(self.pool, header.size)
            except MemoryError:
                message.has_missing_buffer = True
        if buffer is not None:
            if message.buffers is None:
                message.buffers = _make_list_without_collection()
            message.buffers.append(buffer)
        message.nbytes += header.size
        if header.kind == INLINE_BUFFER:
            self.buffer_position = cython.NULL if buffer is None else cnp.PyArray_BYTES(buffer)
            self.remaining_buffer_bytes = header.size
        return 0

    def feed(self, data: bytes) -> list:
        """Parse `data` as a stream would, and return the messages that it completes."""
        messages: list = []
        offset: cython.Py_ssize_t = 0
        size: cython.Py_ssize_t = 0
        while offset < len(data) and self.problem is None:
            target: cython.p_char = self.get_target(cython.address(size))
            size = min(size, len(data) - offset)
            memcpy(target, PyBytes_AS_STRING(data) + offset, size)
            offset += size
            self.advance(target, size)
            self.parse(messages)
        return messages
