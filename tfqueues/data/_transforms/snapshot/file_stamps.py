"""File stamps: sizes and times that reveal a change in a file without reading the file."""

import fnmatch
import glob
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Literal

from tfqueues.records._files import StorageOptions, get_file_stamp, resolve_file_system

SNAPSHOT_SUFFIX = ".snapshot.npz"
MAX_PATH_LENGTH = 4096
_TEMPORARY_FILE_NAME = re.compile(r"[0-9a-f]{16}\.partial$")

DependencyKind = Literal["file", "directory", "pattern", "url"]
Dependency = tuple[DependencyKind, str, str]
"""The kind of a dependency, its path, and the stamp that the path had."""


def compute_stamp(path: str, storage_options: StorageOptions = None) -> str:
    """Return text that changes when the file at the path or URL `path` changes."""
    if "://" in path:
        file_system, name = resolve_file_system(path, storage_options)
        if "file" in file_system.protocol:
            return compute_stamp(name)
        file_system.invalidate_cache(name)
        return ascii(get_file_stamp(path, storage_options))
    try:
        return _format_stat(os.stat(path))
    except OSError:
        return "absent"


def _format_stat(status: os.stat_result) -> str:
    # Unlike mtime, ctime cannot be set to an earlier time.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def are_stamps_unchanged(stamps: dict[str, str]) -> bool:
    """Return whether every path in `stamps` still has its recorded stamp."""
    try:
        return all(compute_stamp(path) == expected for path, expected in stamps.items())
    except Exception:  # Access may require storage options, which snapshots do not store.
        return False


def is_http_url(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def get_http_validator(url: str, storage_options: StorageOptions = None) -> str:
    """Return the headers that change with the content, or "" if the server sends none."""
    file_system, name = resolve_file_system(url, storage_options)
    info = file_system.info(name)
    headers = "ETag", "Last-Modified", "Content-MD5", "Digest"
    return " ".join(info[header] for header in headers if header in info)


def is_generated_file(path: str) -> bool:
    """Return whether `path` is a snapshot, temporary or bytecode file, which is not an input."""
    return path.endswith((SNAPSHOT_SUFFIX, ".pyc", "__pycache__")) or bool(
        _TEMPORARY_FILE_NAME.search(path)
    )


def matches_pattern(path: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(os.path.abspath(path), os.path.abspath(pattern))


def get_dependency_stamp(kind: DependencyKind, path: str) -> str:
    if kind == "file":
        return compute_stamp(path)
    if kind == "url":
        return get_http_validator(path)
    if kind == "pattern":
        matches = glob.glob(path) + glob.glob(f"{path}/**", recursive=True)
        return _compute_digest(map(ascii, _iter_file_stamps(matches)))
    try:
        return _compute_digest(name for name in os.listdir(path) if not is_generated_file(name))
    except OSError:
        return "absent"


def _compute_digest(lines: Iterable[str]) -> str:
    return hashlib.sha256(ascii(sorted(lines)).encode()).hexdigest()[:32]


def are_dependencies_unchanged(dependencies: Iterable[Dependency]) -> bool:
    try:
        return all(
            get_dependency_stamp(kind, path) == expected for kind, path, expected in dependencies
        )
    except OSError:  # Access may require storage options, which snapshots do not store.
        return False


def _iter_file_stamps(paths: list[str]) -> Iterator[tuple[str, str]]:
    for path in sorted(paths):
        if os.path.isfile(path) and not is_generated_file(path):
            yield path, compute_stamp(path)


class PathStringScanner:
    """Treats any string as a possible local file, directory or pattern that a function opens."""

    def __init__(self, searches_directories: bool) -> None:
        self._searches_directories = searches_directories
        self._visited_strings: set[str] = set()

    def iter_stamps(self, string: str | bytes) -> Iterator[tuple[str, str]]:
        """Yield the path and the stamp of each file that `string` names."""
        if len(string) > MAX_PATH_LENGTH:
            return
        text = os.fsdecode(string)
        try:
            status = os.stat(text)
        except ValueError:
            return
        except OSError:
            if "*" in text and " " not in text and self._should_search(text):
                yield from _iter_file_stamps(glob.glob(text, recursive=True))
            return
        if stat.S_ISREG(status.st_mode):
            yield text, _format_stat(status)
        elif stat.S_ISDIR(status.st_mode) and self._should_search(text):
            yield from _iter_file_stamps(glob.glob(f"{glob.escape(text)}/**", recursive=True))

    def _should_search(self, text: str) -> bool:
        """Return True once for each string, except for separators and regexes such as "/", ".*"."""
        is_new = (
            self._searches_directories
            and text not in self._visited_strings
            and bool(re.search(r"\w", text))
        )
        self._visited_strings.add(text)
        return is_new
