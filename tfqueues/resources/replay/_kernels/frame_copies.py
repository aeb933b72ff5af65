"""The copies between separate frames and the stacks that contain them.

Several functions are inlined with constant arguments, so that the compiler unrolls and vectorizes
their loops for each stack size.
"""

import cython
from cython.cimports.cpython.mem import PyMem_Free, PyMem_Malloc
from cython.cimports.libc.stdint import UINT64_MAX, uint64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.capi import PY_LITTLE_ENDIAN, prefetch
from cython.cimports.tfqueues.array_ops._kernels.runtime import WorkRange, copy_row, run_parallel
from cython.cimports.tfqueues.resources.replay._kernels.frame_copies import FrameCopy, StackShape

# Sampled frames are not in any cache, and the hardware cannot predict where the next one starts.
PREFETCH_BYTES = cython.declare(cython.const[cython.Py_ssize_t], 2048)
# Interleaving prefetches this many bytes of each frame at a time.
BLOCK_BYTES = cython.declare(cython.const[cython.Py_ssize_t], 256)

CopyJob = cython.struct(shape=StackShape, copies=cython.pointer[FrameCopy])


@cython.final
@cython.cclass
class FrameCopyList:
    """Copies that are listed under a lock and run outside it. A stack's frames are consecutive."""

    def __dealloc__(self) -> None:
        PyMem_Free(self.copies)

    @cython.cfunc
    @cython.exceptval(check=False)
    def append(self, source: cython.p_char, target: cython.p_char) -> cython.void:
        self.copies[self.count] = FrameCopy(source, target, cython.NULL)
        self.count += 1

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def run(self) -> cython.int:
        job: CopyJob = CopyJob(self.shape, self.copies)
        nbytes: cython.Py_ssize_t = self.count * self.shape.outer_count * self.shape.run_bytes
        if self.shape.outer_count == 1:
            nbytes += nbytes // 2  # Most frames have a second target.
            return run_parallel(_copy_frames, cython.address(job), self.count, nbytes)
        if self.shape.size & (self.shape.size - 1):
            nbytes *= 2  # Only powers of two are interleaved as fast as they are copied.
        stack_count: cython.Py_ssize_t = self.count // self.shape.size
        return run_parallel(_interleave_stacks, cython.address(job), stack_count, nbytes)


@cython.cfunc
def make_copy_list(shape: StackShape, max_count: cython.Py_ssize_t) -> FrameCopyList:
    copy_list: FrameCopyList = FrameCopyList.__new__(FrameCopyList)
    memory: cython.p_void = PyMem_Malloc(max_count * cython.sizeof(FrameCopy))
    if memory == cython.NULL:
        raise MemoryError
    copy_list.shape, copy_list.copies = shape, cython.cast(cython.pointer[FrameCopy], memory)
    return copy_list


@cython.cfunc
@cython.exceptval(check=False)
def _copy_frames(context: cython.p_void, work_range: WorkRange) -> cython.bint:
    """Read each cache line of a frame once, and write it to both targets."""
    job = cython.cast(cython.pointer[CopyJob], context)
    size: cython.Py_ssize_t = job.shape.run_bytes
    frames_ahead: cython.Py_ssize_t = PREFETCH_BYTES // size + 1
    distance: cython.Py_ssize_t = min(PREFETCH_BYTES, size)
    line = cython.declare(cython.char[64])
    for index in range(work_range.start, work_range.end):
        copy: FrameCopy = job.copies[index]
        upcoming: cython.p_char = job.copies[min(index + frames_ahead, work_range.end - 1)].source
        for offset in range(0, size - 63, 64):
            ahead: cython.Py_ssize_t = offset + distance
            prefetch(copy.source + ahead if ahead < size else upcoming + (ahead - size))
            memcpy(line, copy.source + offset, 64)
            memcpy(copy.target + offset, line, 64)
            if copy.second_target != cython.NULL:
                memcpy(copy.second_target + offset, line, 64)
        tail: cython.Py_ssize_t = size & -64
        prefetch(upcoming + distance - 1)
        copy_row(copy.target + tail, copy.source + tail, size - tail)
        if copy.second_target != cython.NULL:
            copy_row(copy.second_target + tail, copy.source + tail, size - tail)
    return True


@cython.cfunc
@cython.exceptval(check=False)
def _interleave_stacks(context: cython.p_void, work_range: WorkRange) -> cython.bint:
    job = cython.cast(cython.pointer[CopyJob], context)
    size, run_bytes = job.shape.size, job.shape.run_bytes
    block_count: cython.Py_ssize_t = max(BLOCK_BYTES // run_bytes, 1)
    frames = cython.declare(cython.p_char[256])
    for index in range(work_range.start, work_range.end):
        copies: cython.pointer[FrameCopy] = job.copies + index * size
        upcoming = job.copies + min(index + 2, work_range.end - 1) * size
        start: cython.Py_ssize_t = 0
        while start < job.shape.outer_count:
            count: cython.Py_ssize_t = min(block_count, job.shape.outer_count - start)
            for position in range(size):
                frames[position] = copies[position].source + start * run_bytes
                for offset in range(start * run_bytes, (start + count) * run_bytes, 64):
                    prefetch(upcoming[position].source + offset)
            stack: cython.p_char = copies[0].target + start * size * run_bytes
            _interleave_frames(stack, frames, StackShape(count, size, run_bytes))
            start += count
    return True


@cython.cfunc
@cython.exceptval(check=False)
def split_stack(frames: cython.p_char, stack: cython.p_char, shape: StackShape) -> cython.void:
    """Write the frames of `stack` to `frames`, one after another."""
    count: cython.Py_ssize_t = shape.outer_count
    pointers = cython.declare(cython.p_char[256])
    for position in range(shape.size):
        pointers[position] = frames + position * count * shape.run_bytes
    if shape.size == 4 and shape.run_bytes == 1:
        for index in range(count):
            frames[index], frames[count + index] = stack[4 * index], stack[4 * index + 1]
            frames[2 * count + index] = stack[4 * index + 2]
            frames[3 * count + index] = stack[4 * index + 3]
    else:
        _transpose_runs(stack, pointers, shape, True)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _interleave_frames(
    stack: cython.p_char, frames: cython.pp_char, shape: StackShape
) -> cython.void:
    if shape.run_bytes == 1 and shape.size == 2:
        _interleave_items(stack, frames, shape.outer_count, 2, 1)
    elif shape.run_bytes == 1 and shape.size == 4:
        _interleave_items(stack, frames, shape.outer_count, 4, 1)
    elif shape.run_bytes == 1 and shape.size == 8:
        _interleave_items(stack, frames, shape.outer_count, 8, 1)
    elif shape.run_bytes == 4 and shape.size == 3:
        _interleave_items(stack, frames, shape.outer_count, 3, 4)
    elif shape.run_bytes == 4 and shape.size == 4:
        _interleave_items(stack, frames, shape.outer_count, 4, 4)
    elif shape.run_bytes == 4 and shape.size == 5:
        _interleave_items(stack, frames, shape.outer_count, 5, 4)
    else:
        _transpose_runs(stack, frames, shape, False)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _interleave_items(
    stack: cython.p_char,
    frames: cython.pp_char,
    count: cython.Py_ssize_t,
    size: cython.Py_ssize_t,
    item_bytes: cython.Py_ssize_t,
) -> cython.void:
    """Interleave with vector shuffles, which SSE2 has for bytes only if `size` is a power of 2."""
    sources = cython.declare(cython.p_char[8])  # Unlike `frames`, it cannot overlap `stack`.
    for position in range(size):
        sources[position] = frames[position]
    for index in range(count):
        for position in range(size):
            target: cython.p_char = stack + (index * size + position) * item_bytes
            memcpy(target, sources[position] + index * item_bytes, item_bytes)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _transpose_runs(
    stack: cython.p_char, frames: cython.pp_char, shape: StackShape, is_split: cython.bint
) -> cython.void:
    """Copy `frames` of any shape into `stack`, or with `is_split`, `stack` into `frames`."""
    size, run_bytes = shape.size, shape.run_bytes
    start: cython.Py_ssize_t = 0
    if run_bytes == 1 and 2 <= size <= 8 and PY_LITTLE_ENDIAN:
        start = shape.outer_count & -8
        if size == 2:
            _transpose_words(stack, frames, start, 2, is_split)
        elif size == 3:
            _transpose_words(stack, frames, start, 3, is_split)
        elif size == 5:
            _transpose_words(stack, frames, start, 5, is_split)
        elif size == 6:
            _transpose_words(stack, frames, start, 6, is_split)
        elif size == 8:
            _transpose_words(stack, frames, start, 8, is_split)
        else:
            start = 0
    count: cython.Py_ssize_t = shape.outer_count - start
    for position in range(size):
        frame: cython.p_char = frames[position] + start * run_bytes
        run: cython.p_char = stack + (start * size + position) * run_bytes
        if is_split:
            _copy_runs(frame, run_bytes, run, size * run_bytes, count, run_bytes)
        else:
            _copy_runs(run, size * run_bytes, frame, run_bytes, count, run_bytes)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _transpose_words(
    stack: cython.p_char,
    frames: cython.pp_char,
    count: cython.Py_ssize_t,
    size: cython.Py_ssize_t,
    is_split: cython.bint,
) -> cython.void:
    """Transpose `count` bytes of each frame, 8 at a time, with only shifts and masks."""
    pointers = cython.declare(cython.p_char[8])
    words = cython.declare(uint64_t[8])
    shuffled = cython.declare(uint64_t[8])
    for position in range(size):
        pointers[position] = frames[position]
    for index in range(count >> 3):
        for position in range(size):
            source = stack + 8 * (index * size + position)
            memcpy(words + position, source if is_split else pointers[position] + 8 * index, 8)
        _shuffle_lanes(shuffled, words, size, 32 if is_split else 8, is_split)
        _shuffle_lanes(words, shuffled, size, 16, is_split)
        _shuffle_lanes(shuffled, words, size, 8 if is_split else 32, is_split)
        for position in range(size):
            target = stack + 8 * (index * size + position)
            memcpy(pointers[position] + 8 * index if is_split else target, shuffled + position, 8)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _shuffle_lanes(
    targets: cython.pointer[uint64_t],
    sources: cython.pointer[uint64_t],
    size: cython.Py_ssize_t,
    lane_bits: cython.int,
    is_inverse: cython.bint,
) -> cython.void:
    """Pair the lanes of `size` words, so that interleaving them needs lanes twice as wide.

    In the sequence of each word's even lane and then each word's odd lane, target `i` gets items
    `2 * i` and `2 * i + 1`.
    """
    even_lanes: uint64_t = UINT64_MAX // ((cython.cast(uint64_t, 1) << lane_bits) + 1)
    for index in range(size):
        if is_inverse:
            low: uint64_t = sources[index >> 1] >> lane_bits * (index & 1)
            high: uint64_t = sources[(size + index) >> 1] << lane_bits * (~(size + index) & 1)
        else:
            low = sources[2 * index % size] >> lane_bits * (2 * index >= size)
            high = sources[(2 * index + 1) % size] << lane_bits * (2 * index + 1 < size)
        targets[index] = (low & even_lanes) | (high & ~even_lanes)


@cython.cfunc
@cython.exceptval(check=False)
def _copy_runs(
    target: cython.p_char,
    target_stride: cython.Py_ssize_t,
    source: cython.p_char,
    source_stride: cython.Py_ssize_t,
    count: cython.Py_ssize_t,
    run_bytes: cython.Py_ssize_t,
) -> cython.void:
    if run_bytes == 1:
        for index in range(count):
            target[index * target_stride] = source[index * source_stride]
    elif run_bytes == 4:
        for index in range(count):
            memcpy(target + index * target_stride, source + index * source_stride, 4)
    else:
        for index in range(count):
            copy_row(target + index * target_stride, source + index * source_stride, run_bytes)
