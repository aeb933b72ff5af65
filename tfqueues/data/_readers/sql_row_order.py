"""Checking that a query returns its rows in the same order on each execution."""

import contextlib
import itertools
import marshal
import operator
import re
import zlib
from collections.abc import Sequence
from typing import Any

Rows = Sequence[tuple[Any, ...]]

_LITERAL_OR_COMMENT = re.compile(r"'[^']*'|--[^\n]*|/\*.*?\*/", re.DOTALL)
_ORDER_BY = re.compile(r"\border\s+by\b(.*?)(?:\b(?:limit|offset|fetch|for)\b|;|$)", re.DOTALL)
_RANDOM_ORDER = re.compile(r"\border\s+by\b.*\b(?:random|rand|newid|\w*uuid)\s*\(\s*\)", re.DOTALL)
_SORT_DIRECTION = re.compile(r"\s+(?:asc|desc|nulls\s+(?:first|last))\b")


def _normalize_query(query: str) -> str:
    return _LITERAL_OR_COMMENT.sub(" ", query.lower())


def has_random_order(query: str) -> bool:
    return bool(_RANDOM_ORDER.search(_normalize_query(query)))


def parse_sort_keys(query: str) -> list[str]:
    """Return the terms of the outermost ORDER BY, without table names, quotes and directions."""
    text, replaced_count = _normalize_query(query), 1
    while replaced_count:
        text, replaced_count = re.subn(r"\([^()]*\)", " ? ", text)
    terms = (
        _SORT_DIRECTION.sub("", match[1]).split(",") if (match := _ORDER_BY.search(text)) else []
    )
    return [re.sub(r"^\S*\.", "", term.strip()).strip('"`[]') for term in terms]


def find_key_columns(query: str, column_names: list[str]) -> list[int]:
    """Return the column index of each sort key, or an empty list if a key is not a column."""
    indices = {str(index + 1): index for index in range(len(column_names))}
    indices |= {name.lower(): index for index, name in enumerate(column_names)}
    keys = parse_sort_keys(query)
    return [indices[key] for key in keys] if set(keys) <= set(indices) else []


def find_tied_key(rows: Rows, key_columns: list[int]) -> list[Any] | None:
    """Return the first sort key that two different adjacent rows have, or None."""
    get_key = operator.itemgetter(*key_columns)
    for previous, row in itertools.pairwise(rows):
        if get_key(previous) == get_key(row) and previous != row:
            return [row[index] for index in key_columns]
    return None


def update_checksum(checksum: int, rows: Rows) -> int:
    """Extend a CRC-32 of rows. It depends on neither the process nor the size of each fetch."""
    return zlib.crc32(b"".join(map(_serialize_value, rows)), checksum)


def _serialize_value(value: Any) -> bytes:
    with contextlib.suppress(ValueError):
        return marshal.dumps(value, 2)  # Later versions encode the identity of objects.
    if isinstance(value, tuple):
        return b"".join(map(_serialize_value, value))
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value)).encode()
