"""A versioned `.npz` file: an uncompressed ZIP of `.npy` arrays and JSON, each with its CRC-32."""

import contextlib
import errno
import io
import json
import math
import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import DType
from tfqueues.checkpoints._atomic import replace_atomically
from tfqueues.checkpoints._file_writer import FileWriter
from tfqueues.errors import (
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    UnimplementedError,
)

FilePath: TypeAlias = str | os.PathLike[str]

_FORMAT_MEMBER = "format.json"
_CHUNK_BYTES = 1 << 20
_SMALL_WRITE_BYTES = 1 << 16  # Below this size, a system call costs more than a copy.
# The exceptions that zipfile, json and NumPy raise for corrupt input.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


class ArchiveFormat(NamedTuple):
    """The name of a file format, and the newest version that this library reads and writes."""

    name: str
    version: int


class MissingFileError(NotFoundError, FileNotFoundError):
    """A missing file. Handlers for either base class catch this error."""


def iter_array_chunks(array: Array) -> Iterator[bytes]:
    """Return an iterator over the bytes of a non-empty `array`, in C order."""
    chunks: Any = np.nditer(
        array.view(f"V{array.itemsize}"),
        ["external_loop", "buffered"],
        buffersize=max(1, _CHUNK_BYTES // array.itemsize),
        order="C",
    )
    return map(np.ndarray.tobytes, chunks)


class ArchiveWriter:
    """Writes JSON and array members to an open ZIP file."""

    def __init__(self, zip_file: zipfile.ZipFile) -> None:
        self._zip_file = zip_file

    def _open_member(self, name: str) -> IO[bytes]:
        return self._zip_file.open(zipfile.ZipInfo(name), "w", force_zip64=True)

    def write_json(self, name: str, value: Any) -> None:
        text = json.dumps(value, ensure_ascii=False, check_circular=False, separators=(",", ":"))
        with self._open_member(name) as member:
            member.write(text.encode(errors="surrogatepass"))

    def write_array(self, name: str, array: Array) -> None:
        # A .npy header can describe only NumPy's built-in dtypes.
        is_builtin_dtype = array.dtype.kind in "biufcmMSU" and array.dtype.isbuiltin != 2
        dtype = array.dtype.str if is_builtin_dtype else f"|V{array.itemsize}"
        # The chunks are copies, so the checksum is valid even if another thread writes to `array`.
        self._write_npy(name, dtype, array.shape, iter_array_chunks(array))

    def write_bytes(self, name: str, byte_strings: list[bytes]) -> None:
        """Write the concatenation of `byte_strings` as an array of uint8."""
        size = sum(map(len, byte_strings))
        are_small = size < len(byte_strings) * _SMALL_WRITE_BYTES
        self._write_npy(
            name, "|u1", (size,), [b"".join(byte_strings)] if are_small else byte_strings
        )

    def _write_npy(
        self, name: str, dtype: str, shape: tuple[int, ...], chunks: Iterable[bytes]
    ) -> None:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        with self._open_member(name) as member:
            np.lib.format.write_array_header_1_0(member, header)
            member.writelines(chunks)


class ArchiveReader:
    """Reads JSON and array members from an open ZIP file, and verifies their checksums."""

    def __init__(self, zip_file: zipfile.ZipFile, file_size: int) -> None:
        self._zip_file, self._file_size = zip_file, file_size

    def _get_member_info(self, name: str) -> zipfile.ZipInfo:
        info = self._zip_file.getinfo(name)
        is_stored = info.compress_type == zipfile.ZIP_STORED
        if not (is_stored and info.compress_size == info.file_size <= self._file_size):
            raise ValueError(f"the ZIP entry of {name} has an invalid size or compression type")
        return info

    def read_json(self, name: str) -> Any:
        return json.loads(
            self._zip_file.read(self._get_member_info(name)).decode(errors="surrogatepass")
        )

    def read_array(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Array:
        """Read the member `name` as an array of the specified `dtype` and `shape`.

        The .npy header is ignored, because the checksum that covers the header can be verified only
        after the array has been allocated.
        """
        info, size = self._get_member_info(name), math.prod(shape) * dtype.itemsize
        if not 0 <= size < info.file_size:
            raise ValueError(f"{name} has {info.file_size} bytes, too few for {size} bytes of data")
        raw_bytes = np.empty(size, np.uint8)
        with self._zip_file.open(info) as member:
            member.read(info.file_size - size)
            for start in range(0, size, _CHUNK_BYTES):
                raw_bytes.data[start : start + _CHUNK_BYTES] = member.read(_CHUNK_BYTES)
        return raw_bytes.view(dtype).reshape(shape)


@contextlib.contextmanager
def create_archive(
    path: FilePath, archive_format: ArchiveFormat, writer_type: type[FileWriter] = FileWriter
) -> Iterator[ArchiveWriter]:
    """Yield a writer whose archive replaces `path` only if the block exits without an error."""
    with replace_atomically(Path(path)) as file:
        file_writer = writer_type(file.fileno())
        zip_file = zipfile.ZipFile(file_writer, "w")  # type: ignore[call-overload]
        try:
            archive = ArchiveWriter(zip_file)
            archive.write_json(
                _FORMAT_MEMBER, {"format": archive_format.name, "version": archive_format.version}
            )
            yield archive
            zip_file.close()
            file_writer.finish()
        except BaseException:
            file_writer.is_abandoned = True  # `close` would write to a disk that may be full.
            with contextlib.suppress(ValueError):  # Ctrl-C may have left a member open.
                zip_file.close()
            file_writer.finish()
            raise


@contextlib.contextmanager
def open_archive(path: FilePath, archive_format: ArchiveFormat) -> Iterator[ArchiveReader]:
    """Yield a reader of `path`, and convert corruption errors in the block to `DataLossError`."""
    path = Path(path)
    if not path.exists():
        raise MissingFileError(f"{path} does not exist.")
    if not path.is_file():
        raise InvalidArgumentError(
            f"{path} is not a {archive_format.name}: the path is not a regular file."
        )
    with open(path, "rb") as file:
        try:
            archive = _make_reader(file, path, archive_format)
            yield archive
        except OpError:
            raise
        except (*_CORRUPTION_ERRORS, OSError) as error:
            # A corrupt offset makes zipfile seek to a negative position.
            if isinstance(error, OSError) and error.errno != errno.EINVAL:
                raise
            raise DataLossError(
                f"{path} is corrupt: {str(error) or 'unexpected end of file'}."
            ) from error


def _make_reader(
    file: io.BufferedReader, path: Path, archive_format: ArchiveFormat
) -> ArchiveReader:
    if not zipfile.is_zipfile(file):
        raise DataLossError(
            f"{path} is truncated, or is not a {archive_format.name}: the ZIP index is missing."
        )
    zip_file = zipfile.ZipFile(file)
    if _FORMAT_MEMBER not in zip_file.namelist():
        raise DataLossError(
            f"{path} is corrupt, or is not a {archive_format.name}: {_FORMAT_MEMBER} is missing."
        )
    archive = ArchiveReader(zip_file, os.fstat(file.fileno()).st_size)
    stored_format = archive.read_json(_FORMAT_MEMBER)
    if stored_format["format"] != archive_format.name:
        raise InvalidArgumentError(
            f"{path} is a {stored_format['format']}, not a {archive_format.name}."
        )
    if stored_format["version"] > archive_format.version:
        raise UnimplementedError(
            f"{path} has format version {stored_format['version']}, and this tfqueues reads up to "
            f"version {archive_format.version}. Upgrade tfqueues."
        )
    return archive
