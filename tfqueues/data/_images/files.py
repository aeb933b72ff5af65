"""Listing and reading the image files of a directory of class directories."""

import os
import posixpath
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import quote, unquote

import numpy as np

from tfqueues.data._images._kernels.local_files import read_local_file
from tfqueues.errors import NotFoundError, OpError, PermissionDeniedError
from tfqueues.records._files import StorageOptions, get_local_path, resolve_file_system

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp"),  # torchvision's.
    *(".jfif", ".gif", ".avif"),
)
# macOS adds this directory of metadata files to the ZIP archives that it writes.
_METADATA_DIRECTORY = "__MACOSX"
_MAX_REPORTED_PATH_COUNT = 8


class Directory:
    """A local directory or the URL of one. A `name` is a path relative to it."""

    def __init__(self, path: str, storage_options: StorageOptions) -> None:
        self.storage_options = storage_options
        local_path = get_local_path(path)
        self.path = path if local_path is None else local_path
        # None for a local directory, since fsspec takes longer to open a file than to read it.
        self._file_system: Any
        self._file_system, root = (
            resolve_file_system(path, storage_options) if local_path is None else (None, local_path)
        )
        self._prefix = posixpath.join(root, "")
        # HTTP paths are percent-encoded. Names are not, so that labels equal those of a local copy.
        self._is_http = root.startswith(("http://", "https://"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Directory, (self.path, self.storage_options)

    @property
    def is_local(self) -> bool:
        return self._file_system is None

    def get_path(self, name: str) -> str:
        """Return the absolute path or the URL of `name`."""
        if self._file_system is None:
            return self._prefix + name
        # In a chain such as "zip://images::s3://bucket/a.zip", the first URL names the directory.
        protocols, separator, remainder = self.path.partition("://")
        directory, chain_separator, chain = remainder.partition("::")
        path = posixpath.join(directory, self._encode_name(name))
        return protocols + separator + path + chain_separator + chain

    def read_file(self, name: str) -> bytes:
        try:
            if self._file_system is not None:
                return bytes(self._file_system.cat_file(self._prefix + self._encode_name(name)))
            return read_local_file(self._prefix + name)
        except Exception as error:
            self._raise_access_error(error, name)

    def get_file_size(self, name: str) -> int | None:
        """Return the size of the file in bytes, or None if it is inaccessible."""
        get_size = os.path.getsize if self._file_system is None else self._file_system.size
        with suppress(OSError):
            return get_size(self._prefix + self._encode_name(name))
        return None

    def get_file_version(self, name: str) -> Hashable:
        """Return a value that changes when a local file is modified. None for a remote file."""
        if self._file_system is None:
            with suppress(OSError):  # Reading the file reports the error.
                status = os.stat(self._prefix + name)
                return status.st_size, status.st_mtime_ns, status.st_ino
        return None

    def list_entries(self, name: str) -> tuple[list[str], list[str]]:
        """Return the sorted base names of the visible directories and images in `name`."""
        try:
            if self._file_system is None:
                with os.scandir(self._prefix + name) as scan:
                    entries = {(entry.name, entry.is_dir()) for entry in scan}
            else:
                path = (self._prefix + self._encode_name(name)).rstrip("/")
                entries = {
                    (self._decode_base_name(info["name"]), info["type"] == "directory")
                    for info in self._file_system.ls(path, detail=True)
                    if info["name"].rstrip("/") != path  # An object store's directory marker.
                }
        except Exception as error:
            self._raise_access_error(error, name)
        directory_names, image_names = [], []
        for base_name, is_directory in entries:
            if base_name.startswith(".") or base_name == _METADATA_DIRECTORY:
                continue
            if is_directory:
                directory_names.append(base_name)
            elif base_name.lower().endswith(IMAGE_EXTENSIONS):
                image_names.append(base_name)
        return sorted(directory_names), sorted(image_names)

    def find_images(self, name: str) -> list[str]:
        """Return the images at any depth in `name`, sorted by directory and then by base name."""
        images_by_directory: dict[str, list[str]] = {}
        # Each directory to list, and the real paths of the directories that lead to it.
        pending = [(name, [self._resolve_links("")])]
        while pending:
            directory, ancestors = pending.pop()
            real_path = self._resolve_links(directory)
            if any(ancestor.startswith(real_path) for ancestor in ancestors):
                continue  # A symbolic link that forms a cycle.
            children, images_by_directory[directory] = self.list_entries(directory)
            pending += [(f"{directory}/{child}", [*ancestors, real_path]) for child in children]
        return [
            f"{directory}/{base_name}"
            for directory, base_names in sorted(images_by_directory.items())
            for base_name in base_names
        ]

    def _encode_name(self, name: str) -> str:
        return quote(name, errors="surrogateescape") if self._is_http else name

    def _decode_base_name(self, path: str) -> str:
        base_name = posixpath.basename(path.rstrip("/"))
        return unquote(base_name, errors="surrogateescape") if self._is_http else base_name

    def _resolve_links(self, name: str) -> str:
        path = self._prefix + name
        return posixpath.join(os.path.realpath(path) if self._file_system is None else path, "")

    def _raise_access_error(self, error: Exception, name: str) -> NoReturn:
        path = self.get_path(name)
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            raise NotFoundError(f"Cannot open {path!r}: no such file or directory.") from error
        if isinstance(error, PermissionError):
            raise PermissionDeniedError(f"Cannot open {path!r}: permission denied.") from error
        error.add_note(f"while reading {path!r}")
        raise error


class ImageFiles:
    """The files of a `read_image_directory` dataset, by index."""

    def __init__(self, directory: Directory, names: Sequence[str]) -> None:
        self.directory, self.names = directory, names
        # The size of each file when it was last read, or -1.
        self._read_sizes = np.full(len(names), -1)

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageFiles, (self.directory, self.names)

    def get_path(self, index: int) -> str:
        return self.directory.get_path(self.names[index])

    def read_file(self, index: int) -> bytes:
        data = self.directory.read_file(self.names[index])
        self._read_sizes[index] = len(data)
        return data

    def get_cache_key(self, index: int) -> Hashable:
        """Return a value that identifies the file's content, without reading the file."""
        return index, self.directory.get_file_version(self.names[index])

    def find_paths(self, data: bytes) -> list[str]:
        """Return the paths of a few files that were read and contain `data`, to report an error."""
        paths = []
        for index in np.flatnonzero(self._read_sizes == len(data)).tolist():
            with suppress(OSError, OpError):
                if self.read_file(index) == data:
                    paths.append(self.get_path(index))
            if len(paths) == _MAX_REPORTED_PATH_COUNT:
                break
        return paths
