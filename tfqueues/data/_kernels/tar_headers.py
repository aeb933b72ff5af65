"""Parses the fields of tar headers."""

import cython
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memchr, memcmp

BLOCK_BYTES = cython.declare(cython.int, 512)
SIZE_OFFSET = cython.declare(cython.int, 124)
CHECKSUM_OFFSET = cython.declare(cython.int, 148)
TYPE_OFFSET = cython.declare(cython.int, 156)
MAGIC_OFFSET = cython.declare(cython.int, 257)
PREFIX_OFFSET = cython.declare(cython.int, 345)


@cython.cfunc
def _parse_text(field: cython.p_char, size: cython.Py_ssize_t) -> bytes:
    terminator = cython.cast(cython.p_char, memchr(field, 0, size))
    return PyBytes_FromStringAndSize(field, terminator - field if terminator else size)


@cython.cfunc
@cython.exceptval(-1)
def _parse_octal(field: cython.p_char, size: cython.int) -> int64_t:
    value: int64_t = 0
    index: cython.int
    for index in range(size):
        if field[index] == 0:
            break
        if ord("0") <= field[index] <= ord("7"):
            value = 8 * value + field[index] - ord("0")
        elif field[index] != ord(" "):
            raise ValueError("The field is not an octal number.")
    return value


def parse_header(header: bytes) -> tuple:
    """Return the name, the size and the type flag, or raise `ValueError`."""
    if len(header) != BLOCK_BYTES:
        raise ValueError(f"A header has {BLOCK_BYTES} bytes, got {len(header)}.")
    data: cython.p_char = PyBytes_AS_STRING(header)
    total: cython.int = 0
    index: cython.int
    for index in range(BLOCK_BYTES):
        total += cython.cast(cython.uchar, data[index])
    for index in range(8):  # The checksum's own field counts as spaces.
        total += ord(" ") - cython.cast(cython.uchar, data[CHECKSUM_OFFSET + index])
    if total != _parse_octal(data + CHECKSUM_OFFSET, 8):
        raise ValueError("The checksum does not match.")
    name = _parse_text(data, 100)
    if data[PREFIX_OFFSET] and memcmp(data + MAGIC_OFFSET, b"ustar", 6) == 0:
        name = _parse_text(data + PREFIX_OFFSET, 155) + b"/" + name
    size: object
    if cython.cast(cython.uchar, data[SIZE_OFFSET]) == 0x80:  # A large size is in base 256.
        size = int.from_bytes(header[SIZE_OFFSET + 1 : SIZE_OFFSET + 12], "big")
    else:
        size = _parse_octal(data + SIZE_OFFSET, 12)
    return name, size, header[TYPE_OFFSET : TYPE_OFFSET + 1]


def parse_pax_records(data: bytes, records: dict) -> None:
    """Add the records of the form "length key=value" to `records`, or raise `ValueError`."""
    text: cython.p_char = PyBytes_AS_STRING(data)
    size: cython.Py_ssize_t = len(data)
    start: cython.Py_ssize_t = 0
    while start < size and text[start]:
        length: cython.Py_ssize_t = 0
        space: cython.Py_ssize_t = start
        while ord("0") <= text[space] <= ord("9") and length <= size:
            length = 10 * length + text[space] - ord("0")
            space += 1
        end: cython.Py_ssize_t = start + length
        if text[space] != ord(" ") or not space + 1 < end <= size:
            raise ValueError("The length of a pax record is invalid.")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        records[key], start = value, end
