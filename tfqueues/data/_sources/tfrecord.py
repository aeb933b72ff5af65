"""The stage that reads TFRecord files, and `write_tfrecord`."""

import glob
import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from tfqueues._utils.forks import ForkGuard
from tfqueues.data._pipeline.blocks import BLOCK_LENGTH
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.partitions import split_ranges
from tfqueues.data._pipeline.stage import Cursor, ReadResult, Stage, Transform, TransformCursor
from tfqueues.data._sources.list_files import FileNames
from tfqueues.data._sources.tfrecord_ranges import TFRecordRanges, read_record_block
from tfqueues.errors import InvalidArgumentError
from tfqueues.records import TFRecordOptions, TFRecordWriter, serialize_example
from tfqueues.records._compression import CompressionType
from tfqueues.records._files import (
    Path,
    StorageOptions,
    get_file_size,
    get_local_path,
    resolve_file_system,
)
from tfqueues.records._record_file import RecordFile

_MAX_SPLIT_FILES_PER_PART = 16
_file_sizes: WeakKeyDictionary[FileNames, list[int]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class TFRecords(Transform):
    """Yields the records of the files whose paths its input yields."""

    kind = "TFRecordDataset"
    tuning_fields = ("storage_options",)
    shardable = True
    compression: str
    storage_options: StorageOptions

    def open(self, context: Context) -> Cursor:
        return TFRecordsCursor(self, context)

    def get_read_ahead_count(self) -> int:
        return BLOCK_LENGTH

    def partition(self, count: int, index: int) -> Stage | None:
        names = self.input
        if self.compression or not isinstance(names, FileNames):
            return None
        # Whole files make equal enough parts if there are many, and keep a shuffled file order.
        if len(names.paths) >= count * (1 if names.random else _MAX_SPLIT_FILES_PER_PART):
            return None
        if names not in _file_sizes:
            _file_sizes[names] = [get_file_size(path, self.storage_options) for path in names.paths]
        if not all(sizes := _file_sizes[names]):  # A size may be unknown.
            return None
        ranges = tuple(
            (names.paths[file_index], start, stop, sizes[file_index])
            for file_index, start, stop in split_ranges(sizes, count, index)
        )
        return TFRecordRanges(ranges, self.storage_options, label=self.label)


class TFRecordsCursor(TransformCursor):
    def __init__(self, stage: TFRecords, context: Context) -> None:
        super().__init__(stage, context)
        self.stage, self.context = stage, context
        self.file: RecordFile | None = None

    def read(self, limit: int) -> ReadResult:
        while True:
            if self.file is None or self.file.has_ended:
                if not (names := self.input.read(1)):
                    return []
                (name,) = names
                self.file = self._open_file(os.fsdecode(name), 0)
            if result := read_record_block(self.file, limit):
                return result

    def _open_file(self, path: str, offset: int) -> RecordFile:
        self.context.record_file_read(path, self.stage.storage_options)
        return RecordFile(path, self.stage.compression, self.stage.storage_options, offset)

    def state_dict(self) -> dict[str, Any]:
        file = self.file
        position = None if file is None or file.has_ended else (file.path, file.offset)
        return {**super().state_dict(), "file": position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state["file"] is not None:
            self.file = self._open_file(*state["file"])

    def close(self) -> None:
        if self.file is not None:
            self.file.close()
        super().close()


def write_tfrecord(
    dataset: Iterable[Any],
    path: Path,
    compression_type: TFRecordOptions | CompressionType = None,
    *,
    storage_options: StorageOptions = None,
) -> int:
    """Write each element of a dataset as one record of a TFRecord file.

    The file appears at `path` only when it is complete, because a prefix of its records would be a
    valid file.

    Args:
        dataset: An iterable of `bytes`, `str` or dicts. A dict is serialized as an Example.
        path: A path or URL. An existing file is replaced.
        compression_type: "GZIP", "ZLIB", a `TFRecordOptions`, or None for no compression.
        storage_options: Keyword arguments for the fsspec file system.

    Returns:
        The number of records written.

    Raises:
        InvalidArgumentError: If `path` exists and is not a regular file.
        TypeError: If an element has an unsupported type.
    """
    path = os.fsdecode(path)
    directory, slash, _ = path.rpartition("/")
    temporary_path = f"{directory}{slash}.{secrets.token_hex(8)}.partial"
    file_system, name = resolve_file_system(path, storage_options)
    if file_system.exists(name) and not file_system.isfile(name):
        raise InvalidArgumentError(f"{path!r} exists, and is not a regular file.")
    temporary_name = resolve_file_system(temporary_path, storage_options)[1]
    record_count = 0
    fork_guard = ForkGuard(f"write_tfrecord to {path!r}")
    try:
        with TFRecordWriter(
            temporary_path, compression_type, storage_options=storage_options
        ) as writer:
            for element in dataset:
                is_dict = type(element) is not bytes and isinstance(element, Mapping)
                writer.write(serialize_example(element) if is_dict else element)
                record_count += 1
        fork_guard.check_process()
        if get_local_path(path) is None and glob.escape(name) != name:
            file_system.cp_file(temporary_name, name)  # `mv` would expand the names as patterns.
            file_system.rm_file(temporary_name)
        else:
            file_system.mv(temporary_name, name)
    except BaseException as error:
        error.add_note(f"in writing record {record_count} of {path!r}")
        if not fork_guard.is_inherited:
            with suppress(OSError):
                file_system.rm_file(temporary_name)
        raise
    return record_count
