"""Iterates over the members of ustar, pax and GNU tar archives.

`tarfile` is several times slower, keeps every header in memory, and treats a corrupt header
as the end of the archive.
"""

import io
from collections.abc import Iterator
from typing import Literal, NamedTuple

from tfqueues.data._kernels.tar_headers import parse_header, parse_pax_records
from tfqueues.records._compression import TruncatedStreamError

_BLOCK_BYTES = 512
_ZERO_BLOCK = bytes(_BLOCK_BYTES)
# The flags that indicate another block of a GNU sparse file's map.
_HEADER_CONTINUATION_INDEX, _MAP_CONTINUATION_INDEX = 482, 504
_MAX_EXTENSION_BYTES = 1 << 20
_FILE_TYPES = frozenset([b"0", b"\0", b"7"])
# Links, devices, directories and FIFOs have no data, whatever their size field says.
_EMPTY_TYPES = frozenset([b"1", b"2", b"3", b"4", b"5", b"6"])
_EXTENSION_TYPES = frozenset([b"x", b"X", b"g", b"L", b"K"])
_UNSUPPORTED_TYPES = {b"1": "a hard link", b"2": "a symbolic link", b"S": "a sparse file"}


class Member(NamedTuple):
    """A file in an archive, a corrupt header, or the end of the file."""

    kind: Literal["file", "corrupt", "end"]
    offset: int
    """The offset of the first header, at which parsing can resume."""
    name: str = ""
    size: int = 0
    unsupported_type: str | None = None


def read_exactly(stream: io.BufferedReader, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise TruncatedStreamError("the archive is truncated")
    return data


def iter_members(stream: io.BufferedReader, offset: int) -> Iterator[Member]:
    """Yield the members from `offset`. The caller may read a member's data before the next one.

    After a corrupt header, parsing continues at the next valid one, as it does after an
    end-of-archive marker. Raises `CorruptStreamError` if the archive does not end with a marker.
    """
    first_offset, zero_count, is_resynchronizing = offset, 0, False
    records: dict[bytes, bytes] = {}
    while True:
        stream.seek(offset)
        header = stream.read(_BLOCK_BYTES)
        if len(header) < _BLOCK_BYTES:
            if not zero_count:
                raise TruncatedStreamError("the archive is truncated")
            yield Member("end", offset - _BLOCK_BYTES)
            return
        offset += _BLOCK_BYTES
        if header == _ZERO_BLOCK:
            zero_count += 1
            continue
        if zero_count == 1 and not is_resynchronizing:  # A marker has two blocks.
            yield Member("corrupt", first_offset)
            is_resynchronizing = True
        zero_count = 0
        try:
            name, size, member_type = parse_header(header)
            if member_type in _EXTENSION_TYPES:
                if size > _MAX_EXTENSION_BYTES:
                    raise ValueError("The extended header is too large.")
                data = read_exactly(stream, size)
                if member_type == b"L":
                    records[b"path"] = data.rstrip(b"\0")
                elif member_type in b"xX":
                    parse_pax_records(data, records)
                offset += size + -size % _BLOCK_BYTES
                continue
            has_sparse_map = member_type == b"S" and header[_HEADER_CONTINUATION_INDEX]
            while has_sparse_map:
                has_sparse_map = read_exactly(stream, _BLOCK_BYTES)[_MAP_CONTINUATION_INDEX]
                offset += _BLOCK_BYTES
            if records:
                name = records.get(b"path") or name
                size = abs(int(records.get(b"size") or size))
                if b"GNU.sparse.name" in records or b"GNU.sparse.size" in records:
                    name, member_type = records.get(b"GNU.sparse.name", name), b"S"
        except ValueError:
            if not is_resynchronizing:
                name = records.get(b"path") or header[:100].partition(b"\0")[0]
                yield Member("corrupt", first_offset, name.decode(errors="replace"))
            first_offset, is_resynchronizing, records = offset, True, {}
            continue
        if member_type in _FILE_TYPES or member_type in _UNSUPPORTED_TYPES:
            text = name.decode(errors="surrogateescape")
            yield Member("file", first_offset, text, size, _UNSUPPORTED_TYPES.get(member_type))
        if member_type not in _EMPTY_TYPES:
            offset += size + -size % _BLOCK_BYTES
        first_offset, is_resynchronizing = offset, False
        records.clear()
