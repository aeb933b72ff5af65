"""Finding and opening files by path, glob or URL, through fsspec."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import IO, Any, cast

from tfqueues._utils.imports import import_extra
from tfqueues.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError

Path = str | bytes | os.PathLike[str]
Patterns = Path | Iterable[Path]
StorageOptions = Mapping[str, Any] | None

# A scheme and "://", after any chain of fsspec protocols, as in "simplecache::s3://".
_URL_PREFIX = re.compile(r"([a-z][\w+.-]*::)*[a-z][\w+.-]*://", re.IGNORECASE)


def as_patterns(patterns: Patterns) -> list[str]:
    """Convert one or more paths, globs or URLs to a list of strings, without file access."""
    is_iterable = isinstance(patterns, Iterable) and not isinstance(patterns, str | bytes)
    pattern_list: list[Any] = list(patterns) if is_iterable else [patterns]  # type: ignore[arg-type]
    if not pattern_list:
        raise InvalidArgumentError(
            "No files were specified: the list of paths or patterns is empty."
        )
    return [str(os.fsdecode(pattern)) for pattern in pattern_list]


def get_local_path(path: str) -> str | None:
    """Return the absolute path of a local path or `file://` URL, or None for any other URL."""
    if (parts := _split_local_path(path)) is None:
        return None
    return os.path.join(*parts)


def _split_local_path(path: str) -> tuple[str, str] | None:
    """Split `path` into a base directory and a relative part. Return None if it is remote."""
    path = path.removeprefix("file://")
    if _URL_PREFIX.match(path):
        return None
    head, _, tail = path.partition("/")
    if (home := os.path.expanduser(head)) != head and not os.path.lexists(head):
        return home, tail
    return "" if os.path.isabs(path) else os.getcwd(), path.removeprefix("./")


def resolve_file_system(path: str, storage_options: StorageOptions = None) -> tuple[Any, str]:
    """Return the fsspec file system of `path`, and the file's name in that file system."""
    fsspec = import_extra("fsspec", "records")
    # `url_to_fs` would interpret "::" or a prefix such as "data:" in a local path.
    if (local_path := get_local_path(path)) is not None:
        return fsspec.filesystem("file", **(storage_options or {})), local_path
    file_system, name = fsspec.url_to_fs(path, **(storage_options or {}))
    return file_system, name


def matching_files(
    patterns: Patterns, storage_options: StorageOptions = None, *, directories: bool = False
) -> list[str]:
    """Return the files that paths, globs or URLs match.

    An existing name is used literally, even if it contains `[` or `?`. Local patterns match as in
    `glob.glob(pattern, recursive=True)`, so `*` skips hidden files.

    Args:
        patterns: A path, glob or URL, or an iterable of them.
        storage_options: Keyword arguments for the fsspec file system.
        directories: Whether directories match too.

    Returns:
        The matches of each pattern in sorted order, concatenated in the order of `patterns`.

    Raises:
        NotFoundError: If a pattern has no match.
        InvalidArgumentError: If `patterns` is empty.
    """
    return [
        path
        for pattern in as_patterns(patterns)
        for path in _expand_pattern(pattern, storage_options, directories)
    ]


def open_file(path: str, mode: str = "rb", storage_options: StorageOptions = None) -> IO[bytes]:
    """Open the file at the literal `path` in a binary `mode`."""
    file_system, name = resolve_file_system(path, storage_options)
    try:
        file = file_system.open(name, mode)
    except FileNotFoundError as error:
        raise NotFoundError(f"Cannot open {path!r}: no such file or directory.") from error
    except PermissionError as error:
        raise PermissionDeniedError(f"Cannot open {path!r}: permission denied.") from error
    file.file_system = file_system  # A garbage-collected archive closes its members.
    return cast(IO[bytes], file)


def get_file_size(path: str, storage_options: StorageOptions = None) -> int:
    """Return the file's current size in bytes, or 0 if it is missing or its size is unknown."""
    file_system, name = resolve_file_system(path, storage_options)
    try:
        return int(file_system.size(name) or 0)
    except FileNotFoundError:
        return 0


def get_file_stamp(path: str, storage_options: StorageOptions = None) -> tuple[Any, ...] | None:
    """Return the file's size and its modification time or ETag, or None if it is missing."""
    file_system, name = resolve_file_system(path, storage_options)
    try:
        info = file_system.info(name)
    except FileNotFoundError:
        return None
    if "mtime" not in info:
        with suppress(NotImplementedError):
            return info["size"], file_system.modified(name).timestamp()
    return info["size"], info.get("mtime", info.get("ETag"))


def _expand_pattern(pattern: str, storage_options: StorageOptions, directories: bool) -> list[str]:
    file_system, name = resolve_file_system(pattern, storage_options)
    if pattern and (file_system.exists(name) if directories else file_system.isfile(name)):
        return [pattern]
    if (parts := _split_local_path(pattern)) is not None:
        paths = _match_local_pattern(*parts, directories)
    else:
        paths = [
            _make_match_url(pattern, name, match)
            for match, info in sorted(file_system.glob(name, detail=True).items())
            if (directories or info["type"] != "directory")
            and _is_hidden(match) <= _is_hidden(name)
        ]
    if not paths:
        is_directory = pattern and file_system.isdir(name)
        hint = " The path is a directory: add a pattern such as '/*'." if is_directory else ""
        raise NotFoundError(f"No file matches {pattern!r}.{hint}")
    prefix = "file://" if pattern.startswith("file://") else ""
    return [prefix + path for path in paths]


def _match_local_pattern(root_directory: str, pattern: str, directories: bool) -> list[str]:
    matches = glob.iglob(pattern, root_dir=root_directory or None, recursive=True)
    paths = {os.path.join(root_directory, match) for match in matches}
    return sorted(path for path in paths if directories or not os.path.isdir(path))


def _is_hidden(name: str) -> bool:
    return posixpath.basename(name).startswith(".")


def _make_match_url(pattern: str, name: str, match: str) -> str:
    """Return the URL of `match`, with the protocol, host and file system chain of `pattern`."""
    head, found, tail = pattern.partition(name.lstrip("/"))
    if found and ("://" in head or "::" in head):
        return head + match.lstrip("/") + tail
    return match
