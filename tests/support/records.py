"""Files and Examples for the tests of records."""

import struct

import numpy as np
from fastcrc import crc32

import tfqueues as tfq

COMPRESSIONS = [None, "GZIP", "ZLIB"]


def write_records(path, records, options=None):
    with tfq.records.TFRecordWriter(path, options) as writer:
        for record in records:
            writer.write(record)
    return str(path)


def make_numbered_records(count, prefix=""):
    return [f"{prefix}{index:04}".encode() for index in range(count)]


def make_random_records(seed, count=300):
    """Return records from empty to longer than a chunk, some with trailing zero bytes."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice(
        [0, 1, 50, 4096, 40_000, 600_000], count, p=[0.1, 0.2, 0.5, 0.15, 0.04, 0.01]
    )
    return [rng.integers(0, 3, size, np.uint8).tobytes() for size in sizes]


def compute_checksum(data):
    crc = crc32.iscsi(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def make_header(length):
    """Return a record header with a valid checksum for any `length`."""
    encoded = struct.pack("<Q", length)
    return encoded + compute_checksum(encoded)


def corrupt_byte(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset, 0 if offset >= 0 else 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 0x55]))
