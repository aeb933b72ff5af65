"""TFRecord framing: a length, the length's checksum, the payload and the payload's checksum."""

import cython
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memcpy

HEADER_BYTES = cython.declare(cython.Py_ssize_t, 12)
FRAME_BYTES = cython.declare(cython.Py_ssize_t, 16)
LENGTH_CACHE_SIZE = cython.declare(uint64_t, 4096)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _load_uint32(pointer: cython.p_uchar) -> uint32_t:
    return pointer[0] | pointer[1] << 8 | pointer[2] << 16 | cython.cast(uint32_t, pointer[3]) << 24


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _store_little_endian(pointer: cython.p_uchar, value: uint64_t, size: cython.int) -> cython.void:
    byte_index: cython.int
    for byte_index in range(size):
        pointer[byte_index] = (value >> 8 * byte_index) & 0xFF


@cython.final
@cython.cclass
class RecordFramer:
    """Adds and verifies record frames with the function `crc32c`. It is not thread-safe."""

    crc32c: object
    # Caches the checksums of recent lengths, which saves one call for most records. A key is length
    # + 1.
    cache_keys: uint64_t[4096]
    cached_checksums: uint32_t[4096]

    def __init__(self, crc32c: object) -> None:
        self.crc32c = crc32c

    @cython.cfunc
    def _compute_masked_crc(self, data: object) -> uint32_t:
        crc: uint32_t = self.crc32c(data)
        mask: uint32_t = 0xA282EAD8
        return (crc >> 15 | crc << 17) + mask

    @cython.cfunc
    def _get_length_checksum(self, length: uint64_t) -> uint32_t:
        slot: uint64_t = length % LENGTH_CACHE_SIZE
        encoded = cython.declare(cython.uchar[8])
        if self.cache_keys[slot] != length + 1:
            _store_little_endian(encoded, length, 8)
            self.cached_checksums[slot] = self._compute_masked_crc(
                PyBytes_FromStringAndSize(cython.cast(cython.p_char, encoded), 8)
            )
            self.cache_keys[slot] = length + 1
        return self.cached_checksums[slot]

    def compute_checksum(self, data: object) -> int:
        """Return the CRC-32C of `data`, rotated and masked as the format stores it."""
        return self._compute_masked_crc(data)

    def frame_record(self, payload: bytes) -> bytes:
        length: cython.Py_ssize_t = len(payload)
        framed = PyBytes_FromStringAndSize(cython.NULL, length + FRAME_BYTES)
        pointer = cython.cast(cython.p_uchar, PyBytes_AS_STRING(framed))
        _store_little_endian(pointer, length, 8)
        _store_little_endian(pointer + 8, self._get_length_checksum(length), 4)
        memcpy(pointer + HEADER_BYTES, PyBytes_AS_STRING(payload), length)
        _store_little_endian(pointer + HEADER_BYTES + length, self._compute_masked_crc(payload), 4)
        return framed

    def split_records(
        self, data: bytes, start: cython.size_t, max_records: cython.Py_ssize_t
    ) -> tuple:
        """Return up to `max_records` complete, valid records from `start`, and their end offset."""
        size: cython.size_t = len(data)
        base = cython.cast(cython.p_uchar, PyBytes_AS_STRING(data))
        records = []
        while len(records) < max_records and start < size and start + FRAME_BYTES <= size:
            pointer = base + start
            length: uint64_t = (
                _load_uint32(pointer) | cython.cast(uint64_t, _load_uint32(pointer + 4)) << 32
            )
            if length > size - start - FRAME_BYTES or _load_uint32(
                pointer + 8
            ) != self._get_length_checksum(length):
                break
            payload = PyBytes_FromStringAndSize(
                cython.cast(cython.p_char, pointer + HEADER_BYTES), length
            )
            if _load_uint32(pointer + HEADER_BYTES + length) != self._compute_masked_crc(payload):
                break
            records.append(payload)
            start += length + FRAME_BYTES
        return records, start
