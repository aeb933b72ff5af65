"""Inferring dtypes and the decimal mark from the traits that all cells of a column share."""

import re
from typing import Any

import numpy as np

from tfqueues._specs.dtypes import TEXT, DType
from tfqueues.data._readers.csv import columns
from tfqueues.data._readers.csv.columns import Column, cast_numbers, mask_missing_cells, match_cells
from tfqueues.data._readers.csv.text_reader import import_arrow

Traits = frozenset[str]
"""The patterns that every non-missing cell matches, and flags. Blocks combine by intersection."""

_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
_BOOL_PATTERN = "(?i:true|false)"
# By decimal mark. With None, a point is the decimal mark and there is no thousands separator.
_INTEGER_PATTERNS = {
    mark: columns.make_number_pattern(mark, is_integer=True) for mark in (None, ".", ",")
}
_FLOAT_PATTERNS = {mark: columns.make_number_pattern(mark) for mark in (None, ".", ",")}
_POINT_PATTERNS = frozenset({_FLOAT_PATTERNS[None], _FLOAT_PATTERNS["."]})
_PATTERNS = frozenset({_BOOL_PATTERN, *_INTEGER_PATTERNS.values(), *_FLOAT_PATTERNS.values()})
ALL_TRAITS = _PATTERNS | {"empty", "all_missing", "none_missing", "fits_int64", "fits_float64"}


def find_traits(cells: Any, candidates: Traits, missing: tuple[str, ...]) -> tuple[Traits, Any]:
    """Return the `candidates` that hold for `cells`, and the cells, as numbers if possible."""
    if not candidates or not len(cells):
        return candidates, cells
    masked = integers = mask_missing_cells(cells, missing)
    values, known_patterns = masked.drop_null(), _PATTERNS - {_BOOL_PATTERN}
    if (numbers := cast_numbers(masked, _INT64)) is None:
        numbers = cast_numbers(masked, _FLOAT64)
        known_patterns = frozenset() if numbers is None else _POINT_PATTERNS
    patterns = {
        pattern
        for pattern in candidates & _PATTERNS
        if pattern in known_patterns or _match_all(values, pattern)
    }
    extremes = [0]
    if numbers is not None and numbers.type == import_arrow().int64():
        extremes += filter(None, import_arrow("compute").min_max(numbers).as_py().values())
    elif patterns.intersection(_INTEGER_PATTERNS.values()):
        long_cells = values.filter(match_cells(values, ".{16,}")).to_pylist()
        extremes += [int(re.sub(r"\D", "", cell)[:40]) for cell in long_cells]
    elif numbers is not None:
        floats = numbers.to_numpy(zero_copy_only=False)
        integers = masked.take(np.flatnonzero(floats == np.trunc(floats)))
    if not patterns or (len(integers) and columns.has_leading_zero_integers(integers)):
        return frozenset(), cells
    flags = {
        "empty": not len(values) and mask_missing_cells(cells, ("",)).null_count == len(cells),
        "all_missing": not len(values),
        "none_missing": not masked.null_count,
        "fits_int64": max(extremes) < 2**63,
        "fits_float64": max(map(abs, extremes)) <= 2**53,
    }
    traits = frozenset({*patterns, *filter(flags.get, flags)})
    return traits, cells if numbers is None else numbers


def _match_all(cells: Any, pattern: str) -> bool:
    # Most patterns fail on the first cell, and `re` caches its compiled patterns, unlike Arrow.
    is_rejected = len(cells) and not re.fullmatch(pattern, cells[0].as_py())
    return not is_rejected and not match_cells(cells, pattern).false_count


def infer_decimal(column_traits: list[Traits], delimiter: str) -> str | None:
    """Return the decimal mark that some column requires, or None if none requires one."""
    if delimiter == ",":  # "1,2" and "101,102,103" may be lists, so only a point is conclusive.
        column_traits = [
            traits
            for traits in column_traits
            if _FLOAT_PATTERNS["."] in traits and _INTEGER_PATTERNS["."] not in traits
        ]
    marks = [[mark for mark in ".," if _FLOAT_PATTERNS[mark] in traits] for traits in column_traits]
    return "." if ["."] in marks else "," if [","] in marks else None


def infer_dtype(traits: Traits, delimiter: str, decimal: str | None, default: Any) -> DType:
    has_missing_values = "none_missing" not in traits and default is None
    if "all_missing" in traits:
        return TEXT
    if _INTEGER_PATTERNS[decimal] in traits:
        if has_missing_values or isinstance(default, float | np.floating):
            return _FLOAT64 if "fits_float64" in traits else TEXT
        return _INT64 if "fits_int64" in traits else TEXT
    if delimiter == ";" and not decimal and traits.intersection(_INTEGER_PATTERNS.values()):
        return _INT64  # 1.234 is ambiguous, so such a cell raises an error that asks for decimal.
    if _FLOAT_PATTERNS[decimal] in traits:
        return _FLOAT64
    return np.dtype(bool) if _BOOL_PATTERN in traits and not has_missing_values else TEXT


def adapt_cells(cells: Any, column: Column) -> Any:
    """Return the cells from `find_traits` as input for `column`, or None if it needs their text."""
    pa = import_arrow()
    if cells is None or cells.type == pa.string():
        return cells
    if column.dtype == _FLOAT64 and (cells.type == pa.int64() or column.decimal != ","):
        return cells.cast(pa.float64(), safe=False)
    return cells if column.dtype == _INT64 and cells.type == pa.int64() else None
