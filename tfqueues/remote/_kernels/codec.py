"""The encoding of a message's value as a body and a list of large arrays.

Plain data (scalars, strings, numeric arrays, and tuples, lists and dicts of those) has a tagged
binary form, since pickling one small array takes as long as the rest of a call. A value that
contains anything else, or the same mutable object twice, is pickled.
"""

import pickle

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.cpython.unicode import PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.capi import PyArray_Scalar
from cython.cimports.tfqueues._kernels.storage.memory import make_view, new_array

from tfqueues._kernels.storage.gather import ScatteredRows
from tfqueues._transport.pickling import OUT_OF_BAND_MIN_BYTES, Encoder
from tfqueues.errors import DataLossError

cnp.import_array()

# The first byte of each encoded value. A pickle starts with PICKLE.
NONE = cython.declare(cython.uchar, 0)
FALSE = cython.declare(cython.uchar, 1)
TRUE = cython.declare(cython.uchar, 2)
INTEGER = cython.declare(cython.uchar, 3)
FLOAT = cython.declare(cython.uchar, 4)
TEXT = cython.declare(cython.uchar, 5)
BYTES = cython.declare(cython.uchar, 6)
TUPLE = cython.declare(cython.uchar, 7)
LIST = cython.declare(cython.uchar, 8)
DICT = cython.declare(cython.uchar, 9)
SCALAR = cython.declare(cython.uchar, 10)
ARRAY = cython.declare(cython.uchar, 11)
PICKLE = cython.declare(cython.uchar, pickle.PROTO[0])

MAX_DEPTH = cython.declare(cython.int, 32)
MAX_RANK = cython.declare(cython.int, 32)
MAX_MUTABLE_COUNT = cython.declare(cython.int, 64)
MIN_BUFFER_BYTES = cython.declare(cython.Py_ssize_t, OUT_OF_BAND_MIN_BYTES)

ArrayHeader = cython.struct(
    type_number=cython.uchar, rank=cython.uchar, is_writable=cython.uchar, is_inline=cython.uchar
)
Cursor = cython.struct(
    position=cython.p_char,
    end=cython.p_char,
    # While encoding, the mutable objects so far. While decoding, only the count, of used buffers.
    objects=cython.p_void[64],
    object_count=cython.int,
)

_idle_encoders = cython.declare(list, [])
_scalar_class = cython.declare(object, np.generic)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_numeric(type_number: cython.int) -> cython.bint:
    return type_number <= cnp.NPY_CLONGDOUBLE or type_number == cnp.NPY_FLOAT16


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _write(
    cursor: cython.pointer[Cursor], data: cython.p_const_void, size: cython.Py_ssize_t
) -> cython.bint:
    if size > cursor.end - cursor.position:
        return False
    memcpy(cursor.position, data, size)
    cursor.position += size
    return True


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _write_tag(cursor: cython.pointer[Cursor], tag: cython.uchar) -> cython.bint:
    return _write(cursor, cython.address(tag), 1)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _write_number(
    cursor: cython.pointer[Cursor], tag: cython.uchar, number: cython.longlong
) -> cython.bint:
    return _write_tag(cursor, tag) and _write(cursor, cython.address(number), 8)


@cython.cfunc
@cython.exceptval(check=False)
def _record_mutable(cursor: cython.pointer[Cursor], value: object) -> cython.bint:
    """Return False if `value` has occurred before, or if too many objects have."""
    for index in range(cursor.object_count):
        if cursor.objects[index] == cython.cast(cython.p_void, value):
            return False
    if cursor.object_count == MAX_MUTABLE_COUNT:
        return False
    cursor.objects[cursor.object_count] = cython.cast(cython.p_void, value)
    cursor.object_count += 1
    return True


@cython.cfunc
@cython.exceptval(-1, check=False)
def _write_array(
    cursor: cython.pointer[Cursor], tag: cython.uchar, array: cnp.ndarray, buffers: list
) -> cython.bint:
    dtype: cnp.dtype = array.dtype
    rank: cython.int = cnp.PyArray_NDIM(array)
    if not (
        _is_numeric(dtype.type_num) and cnp.PyArray_IS_C_CONTIGUOUS(array) and rank <= MAX_RANK
    ):
        return False
    if dtype is not cnp.PyArray_DescrFromType(dtype.type_num) and (
        cnp.PyArray_ISBYTESWAPPED(array) or cython.cast(object, dtype).metadata is not None
    ):
        return False
    nbytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(array)
    is_inline: cython.bint = nbytes < MIN_BUFFER_BYTES
    header: ArrayHeader = ArrayHeader(
        dtype.type_num, rank, cnp.PyArray_ISWRITEABLE(array) != 0, is_inline
    )
    if not is_inline:
        buffers.append(array)
    return (
        _write_tag(cursor, tag)
        and _write(cursor, cython.address(header), cython.sizeof(ArrayHeader))
        and (rank == 0 or _write(cursor, cnp.PyArray_DIMS(array), rank * 8))
        and (not is_inline or _write(cursor, cnp.PyArray_DATA(array), nbytes))
    )


@cython.cfunc
@cython.exceptval(-1, check=False)
def _write_scattered_rows(
    cursor: cython.pointer[Cursor], rows: object, buffers: list
) -> cython.bint:
    """Write `rows` as the array that it stands for."""
    shape: tuple = rows.shape
    header: ArrayHeader = ArrayHeader(rows.dtype.num, len(shape), True, False)
    is_written: cython.bint = (
        len(shape) <= MAX_RANK
        and _write_tag(cursor, ARRAY)
        and _write(cursor, cython.address(header), cython.sizeof(ArrayHeader))
    )
    length: cnp.npy_intp
    for length in shape:
        is_written = is_written and _write(cursor, cython.address(length), 8)
    buffers.append(rows)
    return is_written


@cython.cfunc
@cython.exceptval(-1, check=False)
def _write_value(
    cursor: cython.pointer[Cursor], value: object, buffers: list, depth: cython.int
) -> cython.bint:
    """Return False if `value` is not plain data, or does not fit."""
    cls = type(value)
    size: cython.Py_ssize_t = 0
    overflow: cython.int = 0
    if value is None:
        return _write_tag(cursor, NONE)
    if cls is str:
        try:
            text: cython.p_const_char = PyUnicode_AsUTF8AndSize(value, cython.address(size))
        except UnicodeEncodeError:
            return False
        return _write_number(cursor, TEXT, size) and _write(cursor, text, size)
    if cls is int:
        integer: cython.longlong = PyLong_AsLongLongAndOverflow(value, cython.address(overflow))
        return not overflow and _write_number(cursor, INTEGER, integer)
    if cls is bool:
        return _write_tag(cursor, TRUE if value else FALSE)
    if cls is float:
        real: cython.double = value
        return _write_tag(cursor, FLOAT) and _write(cursor, cython.address(real), 8)
    if cls is bytes:
        size = len(value)
        return _write_number(cursor, BYTES, size) and _write(cursor, PyBytes_AS_STRING(value), size)
    if depth == MAX_DEPTH or not (cls is tuple or _record_mutable(cursor, value)):
        return False
    if cnp.PyArray_CheckExact(value):
        return _write_array(cursor, ARRAY, value, buffers)
    if cls is tuple or cls is list:
        size = len(value)
        if not _write_number(cursor, TUPLE if cls is tuple else LIST, size):
            return False
        for item in value:
            size -= 1
            if not _write_value(cursor, item, buffers, depth + 1):
                return False
        return size == 0
    if cls is dict:
        if not _write_number(cursor, DICT, len(value)):
            return False
        for key, item in cython.cast(dict, value).items():
            if not (
                _write_value(cursor, key, buffers, depth + 1)
                and _write_value(cursor, item, buffers, depth + 1)
            ):
                return False
        return True
    if cls is ScatteredRows:
        return _write_scattered_rows(cursor, value, buffers)
    if isinstance(value, _scalar_class):
        cursor.object_count -= 1
        array: cnp.ndarray = cnp.PyArray_FROM_O(value)
        return cython.cast(object, array.dtype).type is cls and _write_array(
            cursor, SCALAR, array, buffers
        )
    return False


@cython.cfunc
def encode_value(value: object, buffers: list, tensors_as_arrays: cython.bint) -> bytes:
    """Return the body, and append its contiguous arrays and `ScatteredRows` to `buffers`."""
    body = cython.declare(cython.char[32768])
    cursor = cython.declare(Cursor)
    cursor.position, cursor.end = body, body + cython.sizeof(body)
    cursor.object_count = 0
    if _write_value(cython.address(cursor), value, buffers, 0):
        return PyBytes_FromStringAndSize(body, cursor.position - body)
    del buffers[:]
    try:
        encoder = _idle_encoders.pop()
    except IndexError:
        encoder = Encoder()
    encoder.tensors_as_arrays = tensors_as_arrays
    pickled, views = encoder.encode(value)
    _idle_encoders.append(encoder)
    for view in views:
        buffers.append(np.frombuffer(view, np.uint8))
    return pickled


@cython.cfunc
@cython.exceptval(-1, check=False)
def _raise_corrupt(problem: str) -> cython.int:
    raise DataLossError(f"A received message is corrupt: {problem}.")


@cython.cfunc
@cython.inline
def _read(cursor: cython.pointer[Cursor], size: cython.Py_ssize_t) -> cython.p_char:
    if not 0 <= size <= cursor.end - cursor.position:
        _raise_corrupt("a value exceeds its body")
    cursor.position += size
    return cursor.position - size


@cython.cfunc
def _read_array(
    cursor: cython.pointer[Cursor], buffers: list | None, is_scalar: cython.bint
) -> object:
    header = cython.cast(cython.pointer[ArrayHeader], _read(cursor, cython.sizeof(ArrayHeader)))
    if not _is_numeric(header.type_number) or header.rank > MAX_RANK:
        _raise_corrupt("an array has an invalid dtype or rank")
    dtype: cnp.dtype = cnp.PyArray_DescrFromType(header.type_number)
    dims = cython.declare(cnp.npy_intp[32])
    memcpy(dims, _read(cursor, header.rank * 8), header.rank * 8)
    nbytes: cython.double = dtype.itemsize
    for axis in range(cython.cast(cython.int, header.rank)):
        nbytes *= dims[axis]
    array: cnp.ndarray
    if header.is_inline:
        size: cython.Py_ssize_t = -1
        if 0 <= nbytes < MIN_BUFFER_BYTES:
            size = cython.cast(cython.Py_ssize_t, nbytes)
        data: cython.p_char = _read(cursor, size)
        if is_scalar and header.rank == 0:
            descr = cython.cast(cython.pointer[cnp.PyArray_Descr], dtype)
            return PyArray_Scalar(data, descr, cython.NULL)
        array = new_array(dtype, header.rank, dims)
        memcpy(cnp.PyArray_DATA(array), data, size)
    else:
        if buffers is None or cursor.object_count == len(buffers):
            _raise_corrupt("an array has no buffer")
        buffer: cnp.ndarray = buffers[cursor.object_count]
        cursor.object_count += 1
        if cnp.PyArray_NBYTES(buffer) != nbytes:
            _raise_corrupt("an array and its buffer differ in size")
        array = make_view(buffer, cnp.PyArray_BYTES(buffer), dtype, header.rank, dims)
    if not header.is_writable:
        cnp.PyArray_CLEARFLAGS(array, cnp.NPY_ARRAY_WRITEABLE)
    return array


@cython.cfunc
def _read_value(cursor: cython.pointer[Cursor], buffers: list | None, depth: cython.int) -> object:
    tag: cython.uchar = _read(cursor, 1)[0]
    if tag <= TRUE:
        return None if tag == NONE else tag == TRUE
    if tag in (SCALAR, ARRAY):
        return _read_array(cursor, buffers, tag == SCALAR)
    if tag > ARRAY or depth > MAX_DEPTH:
        _raise_corrupt("a value has an unknown tag, or is nested too deeply")
    real: cython.double = 0
    if tag == FLOAT:
        memcpy(cython.address(real), _read(cursor, 8), 8)
        return real
    number: cython.longlong = 0
    memcpy(cython.address(number), _read(cursor, 8), 8)
    if tag == INTEGER:
        return number
    if tag == TEXT:
        return PyUnicode_DecodeUTF8(_read(cursor, number), number, cython.NULL)
    if tag == BYTES:
        return PyBytes_FromStringAndSize(_read(cursor, number), number)
    if tag == DICT:
        mapping: dict = {}
        for _ in range(number):
            key = _read_value(cursor, buffers, depth + 1)
            mapping[key] = _read_value(cursor, buffers, depth + 1)
        return mapping
    items: list = []
    for _ in range(number):
        items.append(_read_value(cursor, buffers, depth + 1))
    return items if tag == LIST else tuple(items)


@cython.ccall
def decode_value(body: bytes, buffers: list | None) -> object:
    """Return the value of a message. Its large arrays are views of `buffers`."""
    cursor = cython.declare(Cursor)
    cursor.position = PyBytes_AS_STRING(body)
    cursor.end = cursor.position + len(body)
    cursor.object_count = 0
    if cython.cast(cython.uchar, cursor.position[0]) == PICKLE:
        return pickle.loads(body, buffers=buffers)
    return _read_value(cython.address(cursor), buffers, 0)
