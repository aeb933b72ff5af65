"""The forms in which sets of shards are named: brace patterns, directories and Hive partitions."""

import glob
import os
import re
from urllib.parse import unquote

from tfqueues.errors import InvalidArgumentError, NotFoundError
from tfqueues.records._files import (
    Patterns,
    StorageOptions,
    as_patterns,
    matching_files,
    resolve_file_system,
)

_MAX_BRACE_COUNT = 10**6
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{},]*,[^{}]*))\}")
_PARTITION_DIRECTORY = re.compile(r"(?:^|(?<=/))([^/=?]+)=([^/]*)/")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def list_shard_files(patterns: Patterns, storage_options: StorageOptions) -> list[str]:
    """Like `matching_files`, but expand braces and directories too."""
    return [
        path
        for pattern in as_patterns(patterns)
        for expanded in ([pattern] if os.path.exists(pattern) else _expand_braces(pattern))
        for path in _match_pattern(expanded, storage_options)
    ]


def _expand_braces(pattern: str) -> list[str]:
    """Expand each list, and each numeric range with the width of its first number."""
    if (match := _BRACES.search(pattern)) is None:
        return [pattern]
    tails = _expand_braces(pattern[match.end() :])
    first, last, alternatives = match.groups()
    count = alternatives.count(",") + 1 if alternatives else int(last) - int(first) + 1
    if not 0 < count * len(tails) <= _MAX_BRACE_COUNT:
        raise InvalidArgumentError(
            f"The ranges in {pattern!r} must ascend, and name at most {_MAX_BRACE_COUNT} files."
        )
    if alternatives:
        items = alternatives.split(",")
    else:
        items = [str(int(first) + index).zfill(len(first)) for index in range(count)]
    return [pattern[: match.start()] + item + tail for item in items for tail in tails]


def _match_pattern(pattern: str, storage_options: StorageOptions) -> list[str]:
    """For a directory, return its files, except for metadata such as Spark's "_SUCCESS"."""
    try:
        return matching_files(pattern, storage_options)
    except NotFoundError:
        file_system, directory = resolve_file_system(pattern, storage_options)
        if not (pattern and file_system.isdir(directory)):
            raise
    prefix = os.path.normpath(directory)
    paths = [
        path
        for path in matching_files(f"{glob.escape(pattern.rstrip('/'))}/**/*", storage_options)
        if "/_"
        not in os.path.normpath(resolve_file_system(path, storage_options)[1])[len(prefix) :]
    ]
    if not paths:
        raise NotFoundError(f"The directory {pattern!r} has only names that start with '_'.")
    return paths


def get_partition_values(path: str) -> dict[str, str | None]:
    """Return the columns that directories such as "lang=en" define for the file `path`."""
    return {
        unquote(name): None if value == _NULL_PARTITION else unquote(value)
        for name, value in _PARTITION_DIRECTORY.findall(path.partition("?")[0])
    }
