"""Glob patterns for the paths that a function may build from a prefix, template or f-string."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tfqueues.data._transforms.snapshot.file_stamps import MAX_PATH_LENGTH

_FIELD = re.compile(r"\{[^{}]*\}|%[-0-9.]*[dis]")
_EXTENSION = re.compile(r"[\w./-]*\.[A-Za-z]\w*")
# Above this count, the prefixes of a directory are merged, to list it only once.
_MAX_PREFIXES_PER_DIRECTORY = 16


class PathTemplates:
    """Collects glob patterns from the strings that a pipeline contains."""

    def __init__(self) -> None:
        self._patterns: set[str] = set()
        self._prefixes_by_directory: defaultdict[str, set[str]] = defaultdict(set)

    def add_string(self, text: str) -> None:
        """Add a pattern if `text` is a prefix ("images/img_") or template ("part-{:05}.h5")."""
        if len(text) > MAX_PATH_LENGTH or not ("/" in text or "{" in text or "%" in text):
            return
        prefix, *literals = _FIELD.split(text)
        if not re.search(r"\w", prefix) or "://" in prefix or "\0" in text:
            return
        directory, name = os.path.split(prefix)
        if directory == "/" or not os.path.isdir(directory or "."):
            return
        if literals and (directory or _EXTENSION.fullmatch(literals[-1])):
            self._patterns.add("*".join(map(glob.escape, [prefix, *literals])))
        elif directory and name and not os.path.exists(prefix):
            self._prefixes_by_directory[directory].add(prefix)

    def add_constants(self, constants: Iterable[Any]) -> None:
        """Add f-strings: `f"part-{index}.h5"` compiles to the constants "part-" and ".h5"."""
        strings = [constant for constant in constants if isinstance(constant, str)]
        for index, suffix in enumerate(strings):
            if _EXTENSION.fullmatch(suffix):
                # A format specification may be between the prefix and the suffix.
                for prefix in strings[max(0, index - 2) : index]:
                    if "/" not in prefix:
                        self.add_string(f"{prefix}{{}}{suffix}")

    def get_patterns(self) -> list[str]:
        patterns = set(self._patterns)
        for prefixes in self._prefixes_by_directory.values():
            is_merged = len(prefixes) > _MAX_PREFIXES_PER_DIRECTORY
            merged = [os.path.commonprefix(list(prefixes))] if is_merged else prefixes  # noqa: RUF071
            patterns |= {f"{glob.escape(prefix)}*" for prefix in merged}
        return sorted(patterns)
