"""Copies between RGB arrays and the resizer's buffers, which have 4 bytes per pixel (RGBX).

NumPy copies a mirrored or padded image 3 bytes at a time, which takes as long as resizing it.
"""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.cpython.pystate import PyThreadState
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.capi import PyEval_RestoreThread, PyEval_SaveThread
from cython.cimports.tfqueues._kernels.storage.memory import BlockPool, MemoryBlock, make_view

cnp.import_array()

UINT8 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_UINT8))
# A smaller copy takes less time than handing the GIL to another thread.
MIN_RELEASE_PIXELS = cython.declare(cython.Py_ssize_t, 1 << 16)

Output = cython.struct(
    source=cython.p_char,
    target=cython.p_char,
    height=cython.Py_ssize_t,
    width=cython.Py_ssize_t,
    flip=cython.bint,
)

_pool = cython.declare(BlockPool, BlockPool(object()))


def allocate_bytes(byte_count: cnp.npy_intp) -> cnp.ndarray:
    """Return an uninitialized vector in pooled memory, which device transfers can pin."""
    with cython.critical_section(_pool.lock):
        block: MemoryBlock = _pool.take(byte_count)
    _pool.free_evicted()
    return make_view(block, block.data, UINT8, 1, cython.address(byte_count))


@cython.final
@cython.cclass
class RgbxConverter:
    """Converts the images of one thread.

    An output is written while the next input is packed, so that the GIL is released once for both.
    """

    output_data: bytes
    target: cnp.ndarray
    flip: cython.bint

    def pack_pixels(self, pixels: cnp.ndarray) -> bytes:
        """Return the RGBX rows of a uint8 array of shape (height, width, 1 or 3)."""
        shape: cython.pointer[cnp.npy_intp] = cnp.PyArray_DIMS(pixels)
        if not _is_uint8_image(pixels) or shape[2] not in (1, 3):
            raise ValueError("pixels must be a uint8 array of shape (height, width, 1 or 3).")
        strides: cython.pointer[cnp.npy_intp] = cnp.PyArray_STRIDES(pixels)
        height: cython.Py_ssize_t = shape[0]
        width: cython.Py_ssize_t = shape[1]
        channel_stride: cython.Py_ssize_t = strides[2] if shape[2] == 3 else 0
        data: bytes = PyBytes_FromStringAndSize(cython.NULL, 4 * height * width)
        source: cython.p_char = cnp.PyArray_BYTES(pixels)
        rows: cython.p_char = PyBytes_AS_STRING(data)
        row: cython.Py_ssize_t
        output: Output = self._get_output()
        thread_state: cython.p_void = _release_gil(height * width + output.height * output.width)
        for row in range(height):
            _pack_row(
                rows + 4 * width * row, source + strides[0] * row, width, strides[1], channel_stride
            )
        _unpack_rows(output)
        _restore_gil(thread_state)
        self.output_data = self.target = None
        return data

    def defer_output(self, data: bytes, target: cnp.ndarray, flip: cython.bint) -> None:
        """Make the next pack or flush write the RGBX `data` to `target`, mirrored if `flip`."""
        shape: cython.pointer[cnp.npy_intp] = cnp.PyArray_DIMS(target)
        if not _is_uint8_image(target) or shape[2] != 3 or not cnp.PyArray_ISCARRAY(target):
            raise ValueError("target must be a contiguous uint8 array of shape (height, width, 3).")
        if len(data) < 4 * shape[0] * shape[1]:
            raise ValueError("data must have 4 bytes for each pixel of target.")
        self.output_data, self.target, self.flip = data, target, flip

    def flush_output(self) -> None:
        """Write the deferred output, if there is one."""
        output: Output = self._get_output()
        thread_state: cython.p_void = _release_gil(output.height * output.width)
        _unpack_rows(output)
        _restore_gil(thread_state)
        self.output_data = self.target = None

    @cython.cfunc
    def _get_output(self) -> Output:
        if self.target is None:
            return Output(cython.NULL, cython.NULL, 0, 0, False)
        shape: cython.pointer[cnp.npy_intp] = cnp.PyArray_DIMS(self.target)
        source: cython.p_char = PyBytes_AS_STRING(self.output_data)
        return Output(source, cnp.PyArray_BYTES(self.target), shape[0], shape[1], self.flip)


@cython.cfunc
@cython.exceptval(check=False)
def _release_gil(pixel_count: cython.Py_ssize_t) -> cython.p_void:
    # `release_gil_if_large` is slower here. It spins until another kernel releases the GIL, and the
    # other workers release it in the decoder and the resizer instead.
    if pixel_count < MIN_RELEASE_PIXELS:
        return cython.NULL
    return PyEval_SaveThread()


@cython.cfunc
@cython.exceptval(check=False)
def _restore_gil(thread_state: cython.p_void) -> cython.void:
    if thread_state != cython.NULL:
        PyEval_RestoreThread(cython.cast(cython.pointer[PyThreadState], thread_state))


@cython.cfunc
@cython.exceptval(check=False)
def _is_uint8_image(array: cnp.ndarray) -> cython.bint:
    is_uint8: cython.bint = cnp.PyArray_TYPE(array) == cnp.NPY_UINT8
    return is_uint8 and cnp.PyArray_NDIM(array) == 3 and cnp.PyArray_SIZE(array) > 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _pack_row(
    target: cython.p_char,
    source: cython.p_char,
    width: cython.Py_ssize_t,
    pixel_stride: cython.Py_ssize_t,
    channel_stride: cython.Py_ssize_t,
) -> cython.void:
    column: cython.Py_ssize_t = 0
    index: cython.int
    if pixel_stride == 3 and channel_stride == 1:
        # The fourth byte of each pixel is the next pixel's first, and is ignored.
        while column + 8 < width:
            for index in range(8):
                memcpy(target + 4 * (column + index), source + 3 * (column + index), 4)
            column += 8
    while column < width:
        pixel: cython.p_char = source + pixel_stride * column
        target[4 * column] = pixel[0]
        target[4 * column + 1] = pixel[channel_stride]
        target[4 * column + 2] = pixel[2 * channel_stride]
        target[4 * column + 3] = 0
        column += 1


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _unpack_row(
    target: cython.p_char, source: cython.p_char, width: cython.Py_ssize_t, step: cython.Py_ssize_t
) -> cython.void:
    column: cython.Py_ssize_t = 0
    index: cython.int
    # The next pixel overwrites the fourth byte of each store.
    while column + 8 < width:
        for index in range(8):
            memcpy(target + 3 * (column + index), source + step * (column + index), 4)
        column += 8
    while column < width:
        memcpy(target + 3 * column, source + step * column, 3)
        column += 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _unpack_rows(output: Output) -> cython.void:
    width: cython.Py_ssize_t = output.width
    row: cython.Py_ssize_t
    for row in range(output.height):
        source: cython.p_char = output.source + 4 * width * row
        if output.flip:
            _unpack_row(output.target + 3 * width * row, source + 4 * (width - 1), width, -4)
        else:
            _unpack_row(output.target + 3 * width * row, source, width, 4)
