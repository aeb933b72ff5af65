"""Opens a local or remote Parquet file, and describes its row groups."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from tfqueues._utils.imports import import_extra
from tfqueues.data._readers.shards.patterns import get_partition_values
from tfqueues.errors import DataLossError, InvalidArgumentError, NotFoundError
from tfqueues.records._files import StorageOptions, get_local_path, resolve_file_system

# The approximate size of the rows that are decoded at once.
BATCH_BYTES = 1 << 20
_MAX_BATCH_ROWS = 1 << 15
# The metadata counts a repeated string once, so it can understate a batch of strings by any factor.
_MAX_STRING_BATCH_ROWS = 1 << 10
_LOCAL_READ_BYTES = 1 << 18
_REMOTE_READ_BYTES = 1 << 22


@contextmanager
def _mark_file_system_errors() -> Iterator[None]:
    """Change the type of a plain `OSError`, which is also what Arrow raises for corrupt data."""
    try:
        yield
    except OSError as error:
        if not is_format_error(error):
            raise
        raise ConnectionError(*error.args) from error


class _RemoteFile(io.RawIOBase):
    """Fetches exactly the ranges that Arrow reads. An fsspec file would read ahead of each one."""

    def __init__(self, path: str, storage_options: StorageOptions) -> None:
        self._file_system, self._name = resolve_file_system(path, storage_options)
        with _mark_file_system_errors():
            self._size: int = self._file_system.size(self._name)
        self._offset = 0
        if self._size is None:
            raise InvalidArgumentError(f"{path}: the server does not report the size of the file.")

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        start = self._offset
        self._offset = stop = self._size if size < 0 else min(start + size, self._size)
        data: bytes = b""
        if start < stop:
            # fsspec raises `ValueError` for an HTTP server without ranges.
            with _mark_file_system_errors(), suppress(ValueError):
                data = self._file_system.cat_file(self._name, start=start, end=stop)
        if len(data) != max(0, stop - start):
            raise ConnectionError(
                f"Requested {stop - start} bytes, but received {len(data)}. A Parquet file needs a "
                "server that supports range requests, or a URL that starts with 'simplecache::'."
            )
        return data


class RowGroup(NamedTuple):
    group_index: int
    start: int
    """The index in the file of the group's first row."""
    stop: int
    byte_count: int
    """The approximate decoded size of the selected columns."""
    batch_row_count: int


def is_format_error(error: Exception) -> bool:
    """Return whether Arrow rejected the data, as opposed to a failure of the file system."""
    if isinstance(error, import_extra("pyarrow", "data").ArrowException | UnicodeError):
        return not isinstance(error, MemoryError)
    return type(error) is OSError and error.errno is None


class ParquetReader:
    """Reads the selected columns of one file. Threads may read different row groups at once."""

    def __init__(self, path: str, storage_options: StorageOptions) -> None:
        self.path = path
        self._local_path = get_local_path(path)
        self._storage_options = storage_options
        self.partition_values = get_partition_values(path)
        self.metadata: Any = None
        try:
            with self.open_file() as file:
                self.metadata, self.schema = file.metadata, file.schema_arrow
                self.column_paths: list[list[str]] = file.reader.column_paths
        except FileNotFoundError as error:
            raise NotFoundError(f"Cannot open {path!r}: no such file or directory.") from error
        except Exception as error:
            if not is_format_error(error):
                raise
            raise DataLossError(f"{path}: cannot read the Parquet footer: {error}") from None

    @contextmanager
    def open_file(self) -> Iterator[Any]:
        pa = import_extra("pyarrow", "data")
        source: Any = (
            pa.OSFile(self._local_path)
            if self._local_path
            else _RemoteFile(self.path, self._storage_options)
        )
        with source:
            yield import_extra("pyarrow.parquet", "data").ParquetFile(
                source,
                metadata=self.metadata,
                buffer_size=_LOCAL_READ_BYTES if self._local_path else _REMOTE_READ_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )

    def iter_row_groups(self, names: list[str], start: int, stop: int) -> Iterator[RowGroup]:
        """Yield the row groups that overlap the rows from `start` to `stop`."""
        selected = set(names)
        indices = [index for index, path in enumerate(self.column_paths) if path[0] in selected]
        group_stop = 0
        for group_index in range(self.metadata.num_row_groups):
            group = self.metadata.row_group(group_index)
            group_start, group_stop = group_stop, group_stop + group.num_rows
            if max(start, group_start) < min(stop, group_stop):
                columns = list(map(group.column, indices))
                byte_count = sum(
                    max(column.total_uncompressed_size, 4 * column.num_values) for column in columns
                )
                has_strings = any(column.physical_type == "BYTE_ARRAY" for column in columns)
                batch_row_count = min(
                    max(1, BATCH_BYTES * group.num_rows // max(1, byte_count)),
                    _MAX_STRING_BATCH_ROWS if has_strings else _MAX_BATCH_ROWS,
                )
                yield RowGroup(group_index, group_start, group_stop, byte_count, batch_row_count)
