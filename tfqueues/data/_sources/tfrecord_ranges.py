"""Reading byte ranges of uncompressed TFRecord files, whose checksums mark where records start."""

import math
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfqueues.data._pipeline.blocks import BLOCK_LENGTH, ColumnarBlock
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import Cursor, ReadResult, Stage
from tfqueues.errors import DataLossError
from tfqueues.records._files import StorageOptions, open_file
from tfqueues.records._record_file import CHUNK_BYTES, FRAME_BYTES, RecordFile, make_framer

_MAX_BLOCK_BYTES = 1 << 20
_HEADER_BYTES = 12
_SCAN_BYTES = 1 << 16
# A length below 2**32, and a checksum that is not zero.
_HEADER_PATTERN = re.compile(rb"(?=(.{4}\0{4})(?!\0{4})(.{4}))", re.DOTALL)


def read_record_block(file: RecordFile, limit: int, stop_offset: float = math.inf) -> ReadResult:
    """Return up to `limit` records that start before `stop_offset`, and then any error."""
    records: list[bytes] = []
    block_stop_offset = min(stop_offset, file.offset + _MAX_BLOCK_BYTES)
    try:
        while len(records) < limit and file.offset < block_stop_offset and not file.has_ended:
            records += file.read(limit - len(records))
    except Exception as error:
        return records, error
    offset = file.offset
    while offset > stop_offset and records:
        offset -= len(records.pop()) + FRAME_BYTES
        if offset < stop_offset:
            return records, DataLossError(
                f"File {file.path!r} cannot be split at offset {stop_offset}, because the record "
                f"at offset {offset} contains TFRecord data. Pass partitions=1 to distribute."
            )
    return ColumnarBlock(np.fromiter(records, object, len(records)), len(records))


def _iter_header_offsets(path: str, storage_options: StorageOptions, offset: int) -> Iterator[int]:
    """Yield the offsets from `offset` on at which a length is followed by its checksum."""
    compute_checksum = make_framer().compute_checksum
    with open_file(path, "rb", storage_options) as file:
        while True:
            file.seek(offset)
            data = file.read(_SCAN_BYTES + _HEADER_BYTES - 1)
            for match in _HEADER_PATTERN.finditer(data):
                if compute_checksum(match[1]) == int.from_bytes(match[2], "little"):
                    yield offset + match.start()
            if len(data) <= _SCAN_BYTES:
                return
            offset += _SCAN_BYTES


def find_record_start(path: str, storage_options: StorageOptions, offset: int) -> float:
    """Return the first offset from `offset` on at which valid records follow, or infinity.

    Corrupt records are skipped, so that the reader of the preceding range reports them.
    """
    for start in _iter_header_offsets(path, storage_options, offset):
        if start < offset:
            continue
        with closing(RecordFile(path, "", storage_options, start)) as file:
            try:
                while file.offset < start + CHUNK_BYTES // 2 and file.read(BLOCK_LENGTH):
                    pass
            except DataLossError:
                offset = file.offset
            else:
                return start
    return math.inf


@dataclass(frozen=True, eq=False)
class TFRecordRanges(Stage):
    """Yields the records that start in each `(path, start, stop, file_size)` of `ranges`."""

    kind = "TFRecordDataset"
    ranges: tuple[tuple[str, int, int, int], ...]
    storage_options: StorageOptions

    def open(self, context: Context) -> Cursor:
        return TFRecordRangesCursor(self)

    def get_read_ahead_count(self) -> int:
        return BLOCK_LENGTH


class TFRecordRangesCursor(Cursor):
    state_attributes = ("started_count", "stop_offset")

    def __init__(self, stage: TFRecordRanges) -> None:
        self._stage = stage
        self._file: RecordFile | None = None
        self.started_count = 0
        self.stop_offset = math.inf

    def _get_unfinished_file(self) -> RecordFile | None:
        file = self._file
        return None if file is None or file.has_ended or file.offset >= self.stop_offset else file

    def read(self, limit: int) -> ReadResult:
        while True:
            if (file := self._get_unfinished_file()) is not None:
                if result := read_record_block(file, limit, self.stop_offset):
                    return result
            elif self.started_count < len(self._stage.ranges):
                self._start_next_range()
            else:
                return []

    def _start_next_range(self) -> None:
        self.close()
        path, start, stop, file_size = self._stage.ranges[self.started_count]
        self._file, options = None, self._stage.storage_options
        self.started_count += 1
        offset = find_record_start(path, options, start) if start else 0
        self.stop_offset = find_record_start(path, options, stop) if stop < file_size else math.inf
        if offset < self.stop_offset:
            self._file = RecordFile(path, "", options, int(offset))

    def state_dict(self) -> dict[str, Any]:
        file = self._get_unfinished_file()
        return super().state_dict() | {"offset": None if file is None else file.offset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state["offset"] is not None:
            path = self._stage.ranges[self.started_count - 1][0]
            self._file = RecordFile(path, "", self._stage.storage_options, state["offset"])

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
