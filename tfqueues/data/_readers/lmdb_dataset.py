"""`LMDBDataset`: the keys and values of LMDB databases."""

import functools
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from tfqueues._utils.imports import import_extra
from tfqueues.data._dataset import Dataset
from tfqueues.data._pipeline.blocks import BLOCK_BYTES, BLOCK_LENGTH, ColumnarBlock, ElementBlock
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import Cursor, OwningCursor, Stage
from tfqueues.data._readers import lmdb_scan
from tfqueues.errors import DataLossError, FailedPreconditionError
from tfqueues.records._files import Patterns, matching_files


class LMDBDataset(Dataset):
    """A dataset of the `(key, value)` pairs of LMDB databases, as bytes, in key order.

    A corrupt or truncated database raises `DataLossError` during iteration.

    Args:
        filenames: A local path or glob, or an iterable of them. Each match is a database directory
            or a database file. Lock files are ignored.

    Raises:
        NotFoundError: If a pattern matches nothing.
    """

    def __init__(self, filenames: Patterns) -> None:
        paths = matching_files(filenames, directories=True)
        files = [os.path.join(path, "data.mdb") if os.path.isdir(path) else path for path in paths]
        super().__init__(
            LmdbSource(tuple(os.path.abspath(file) for file in files if not _is_lock_file(file)))
        )


def _is_lock_file(path: str) -> bool:
    if os.path.basename(path) == "lock.mdb":
        return True
    return path.endswith("-lock") and os.path.isfile(path.removesuffix("-lock"))


@dataclass(frozen=True, eq=False)
class LmdbSource(Stage):
    """The stage of `LMDBDataset`."""

    kind = "LMDBDataset"
    files: tuple[str, ...]

    def open(self, context: Context) -> Cursor:
        return LmdbCursor(self.files, context)

    def get_read_ahead_count(self) -> int:
        return BLOCK_LENGTH

    def list_input_files(self) -> tuple[str, ...]:
        return self.files

    def shard_files(self, count: int, index: int) -> Stage | None:
        return replace(self, files=self.files[index::count]) if len(self.files) >= count else None


# LMDB forbids opening a database twice in one process.
_environments: weakref.WeakValueDictionary[tuple[int, ...], Any] = weakref.WeakValueDictionary()
_environments_lock = threading.Lock()


def _get_environment(lmdb: Any, path: str) -> Any:
    file_status = os.stat(path)
    key = os.getpid(), file_status.st_dev, file_status.st_ino
    with _environments_lock:
        if (environment := _environments.get(key)) is None:
            _environments[key] = environment = lmdb_scan.open_environment(lmdb, path)
    # A valid file can be shorter than its page count, if its last pages were freed before they were
    # written.
    page_count, page_bytes = environment.info()["last_pgno"] + 1, environment.stat()["psize"]
    file_status = os.stat(path)
    if file_status.st_size < page_count * page_bytes and (
        file_status.st_size % page_bytes
        or not _has_all_pages(
            lmdb.__path__[0], path, (file_status.st_size, file_status.st_ctime_ns)
        )
    ):
        raise DataLossError(f"{path} is truncated: it lacks pages that the database uses.")
    return environment


@functools.lru_cache(maxsize=256)
def _has_all_pages(package_directory: str, path: str, version: tuple[int, int]) -> bool:
    """Scan the database in a subprocess, because reading a missing page raises SIGBUS.

    `version` is the file's size and change time, and is only part of the cache key.
    """
    arguments = [path, os.path.dirname(package_directory)]
    command = [sys.executable, "-P", lmdb_scan.__file__, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode not in (0, -signal.SIGBUS, lmdb_scan.CORRUPT_EXIT_CODE):
        raise FailedPreconditionError(f"{path} could not be checked: {result.stderr.strip()}")
    return result.returncode == 0


class LmdbCursor(OwningCursor):
    state_attributes = ("file_index", "last_key")
    state_keys: ClassVar[Mapping[str, str]] = {"file_index": "file_number"}

    def __init__(self, files: tuple[str, ...], context: Context) -> None:
        super().__init__()
        self._files, self._context = files, context
        self.file_index = 0
        self.last_key: bytes | None = None
        self._transaction: Any = None
        self._items: Any = None

    def read_locked(self, limit: int) -> ElementBlock:
        lmdb = import_extra("lmdb", "data")
        while self.file_index < len(self._files):
            path, block = self._files[self.file_index], None
            try:
                block = self._read_block(lmdb, path, limit)
            except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.PageNotFoundError) as error:
                raise DataLossError(
                    f"{path} is corrupt or is not an LMDB database: {error}"
                ) from error
            except lmdb.Error as error:
                raise FailedPreconditionError(f"{path} cannot be read: {error}") from error
            finally:
                if not block:
                    self.release()
                    self.file_index, self.last_key = self.file_index + 1, None
            if block:
                return block
        return []

    def _read_block(self, lmdb: Any, path: str, limit: int) -> ElementBlock:
        if self._items is None:
            self._context.record_file_read(path)
            self._transaction = _get_environment(lmdb, path).begin()
            cursor = self._transaction.cursor()
            # Appending a NUL byte produces the smallest key after `last_key`.
            start_key = b"" if self.last_key is None else self.last_key + b"\0"
            self._items = cursor.iternext() if cursor.set_range(start_key) else iter(())
        keys, values, byte_count = [], [], 0
        for key, value in self._items:
            keys.append(key)
            values.append(value)
            byte_count += len(value)
            if len(keys) == limit or byte_count >= BLOCK_BYTES:
                break
        if not keys:
            return []
        self.last_key = keys[-1]
        return ColumnarBlock((np.array(keys, object), np.array(values, object)), len(keys))

    def release(self) -> None:
        transaction, self._transaction, self._items = self._transaction, None, None
        if transaction is not None:
            transaction.abort()
