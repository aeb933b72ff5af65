"""Converting a column's cells to an array, with an error message for each invalid cell."""

import contextlib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array, to_array
from tfqueues._specs.dtypes import DType, DTypeFamily, get_dtype_name
from tfqueues._utils.cached_property import cached_property
from tfqueues.data._pipeline.sentinels import REQUIRED
from tfqueues.data._readers.csv.text_reader import import_arrow
from tfqueues.errors import InvalidArgumentError

LEADING_ZERO_PATTERN = "0[0-9]+"
_THOUSANDS_SEPARATORS = {".": ",' \u00a0\u202f\u2019", ",": ".' \u00a0\u202f\u2019"}
_GROUPED_NUMBER = re.compile(r"[-+]?[\d., ]*([, ]\d|\.\d{3})[\d.,]*")
_BOOL_VALUES = {"true": True, "false": False, "1": True, "0": False}


def make_number_pattern(decimal: str | None, is_integer: bool = False) -> str:
    """For `re` and RE2. Thousands separators are accepted only if `decimal` is known."""
    digits, decimal_mark = "[0-9]+", re.escape(decimal or ".")
    if decimal:
        separators = _THOUSANDS_SEPARATORS[decimal]
        groups = "|".join(f"(?:[{separator}][0-9]{{3}})+" for separator in separators)
        digits = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{groups}))"
    if is_integer:
        return f"[-+\u2212]?{digits}"
    mantissa = f"(?:{digits}(?:{decimal_mark}[0-9]*)?|{decimal_mark}[0-9]+)"
    finite = f"{mantissa}(?:[eE][-+]?[0-9]+)?"
    return f"[-+\u2212]?(?:{finite}|(?i:inf|infinity|nan))"


def mask_missing_cells(cells: Any, missing: tuple[str, ...], strip: bool = True) -> Any:
    """Return Arrow strings with a null for each cell in `missing`, after any stripping."""
    pa, compute, text = import_arrow(), import_arrow("compute"), cells.buffers()[2].to_pybytes()
    if strip and (b" " in text or b"\t" in text):
        cells = compute.ascii_trim_whitespace(cells)
    if any(byte in text for byte in {marker.encode()[0] for marker in missing if marker}):
        is_missing = compute.is_in(cells, pa.array(missing, pa.string()))
    else:
        lengths = compute.binary_length(cells).to_numpy()
        if lengths.all():
            return cells
        is_missing = pa.array(lengths == 0)
    return compute.if_else(is_missing, pa.scalar(None, pa.string()), cells)


def cast_numbers(cells: Any, dtype: DType, decimal: str | None = None) -> Any:
    """Cast Arrow strings to numbers. Returns None unless each is a plain number or null."""
    text = cells.buffers()[2].to_pybytes()
    # Arrow would convert 0xFFFFFFFF to the int32 -1, and nan(1) to NaN.
    if any(byte in text for byte in b"xX(") or (decimal == "," and b"." in text):
        return None
    if decimal == ",":
        cells = import_arrow("compute").replace_substring(cells, ",", ".")
    with contextlib.suppress(ValueError, NotImplementedError):
        arrow_type = import_arrow().from_numpy_dtype(dtype)
        cells[:16].cast(arrow_type)  # A cast is slow for each invalid cell, so fail early.
        return cells.cast(arrow_type)
    return None


@dataclass(frozen=True)
class Column:
    """The position, dtype and default of one column, and the conversion of its cells.

    The class name and the field names are stored: the `repr` is part of the pipeline signature.
    """

    index: int
    label: str
    """The column's name in error messages."""
    dtype: DType
    default: Any
    missing: tuple[str, ...]
    """The cell values that mean "missing". The empty string is always included."""
    decimal: str | None = None
    strip: bool = False
    """Whether spaces around unquoted text are padding. Around other values they always are."""
    advice: str = ""
    """Text that is appended to the error message of an invalid cell."""
    rejects_codes: bool = field(default=False, repr=False)
    """Whether a cell such as 007 is invalid, because the dtype was inferred from a sample."""

    def __post_init__(self) -> None:
        if self.dtype.kind not in "biufM" and not (self.is_text and self.dtype.itemsize == 0):
            raise InvalidArgumentError(
                f"{self.label} cannot be read as {self.dtype}: use a bool, integer, float or "
                "datetime64 dtype, str or bytes."
            )

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "SU"

    @cached_property
    def arrow_type(self) -> Any:
        """The type for Arrow's reader to convert to, or None if `read` needs the text."""
        # Arrow converts a padded marker, such as " -999", to its number instead of a null.
        markers = [marker for marker in self.missing if marker.lower() != str(self.default)]
        is_number = re.compile(make_number_pattern(self.decimal)).fullmatch
        if self.rejects_codes or any(map(is_number, markers)):
            return None
        is_supported = self.dtype.kind in "iu" or self.dtype in (np.float32, np.float64)
        return import_arrow().from_numpy_dtype(self.dtype) if is_supported else None

    def read(self, cells: Any) -> tuple[Array, dict[int, str]]:
        """Return the values of an Arrow array, and an error message by row for invalid cells."""
        pa, converted = import_arrow(), cells
        errors: dict[int, str] = {}
        if cells.type == pa.string():
            # In a text column, an empty cell already equals an empty default.
            if not self.is_text or self.default or any(self.missing):
                converted = cells = mask_missing_cells(cells, self.missing, strip=not self.is_text)
            if self.dtype.kind == "S":
                converted = cells.view(pa.binary())
            elif self.dtype.kind == "M" or (
                self.rejects_codes and has_leading_zero_integers(cells)
            ):
                converted = None
            elif not self.is_text:
                converted = cast_numbers(cells, self.dtype, self.decimal)
        if converted is None:
            values, errors = self._parse_cells(cells.to_pylist())
        else:
            if cells.null_count and not self.is_text:
                converted = converted.fill_null(self.dtype.type(0))
            values = converted.to_numpy(zero_copy_only=False, writable=True)
        if cells.null_count:
            missing_rows = np.flatnonzero(cells.is_null().to_numpy(zero_copy_only=False))
            if self.default is REQUIRED:
                reason = f"{self.label} is missing, and has no default{self.advice}"
                errors.update(dict.fromkeys(missing_rows.tolist(), reason))
            else:
                values[missing_rows] = np.array(self.default, values.dtype)
        return values, errors

    @np.errstate(over="ignore")
    def _parse_cells(self, cells: list[str | None]) -> tuple[Array, dict[int, str]]:
        values, errors = np.zeros(len(cells), self.dtype), {}
        parse_cell = _make_parser(self.dtype, self.decimal, self.rejects_codes)
        for row, cell in enumerate(cells):
            if cell is not None:
                try:
                    values[row] = parse_cell(cell)
                except (KeyError, ValueError, OverflowError):
                    reason = (
                        f"{self.label} is not a valid {get_dtype_name(self.dtype)}: {cell[:60]!r}"
                    )
                    if not self.decimal and _GROUPED_NUMBER.fullmatch(cell):
                        reason += ". Pass decimal='.' or decimal=',' to specify the decimal mark"
                    errors[row] = reason + self.advice
        return values, errors


def match_cells(cells: Any, pattern: str) -> Any:
    return import_arrow("compute").match_substring_regex(cells, f"^(?:{pattern})$")


def has_leading_zero_integers(cells: Any) -> bool:
    """Return whether any cell is an integer with a leading zero."""
    candidates = cells.filter(import_arrow("compute").starts_with(cells, "0"))
    return bool(len(candidates) and match_cells(candidates, LEADING_ZERO_PATTERN).true_count)


def _make_parser(dtype: DType, decimal: str | None, rejects_codes: bool) -> Callable[[str], Any]:
    if dtype.kind == "b":
        return lambda cell: _BOOL_VALUES[cell.lower()]
    if dtype.kind == "M":
        return functools.partial(_parse_time, dtype)
    is_integer = dtype.kind in "iu"
    pattern = re.compile(
        f"(?!{LEADING_ZERO_PATTERN}$)" * rejects_codes + make_number_pattern(decimal, is_integer)
    )
    separators = dict.fromkeys(_THOUSANDS_SEPARATORS[decimal] if decimal else "")
    translation = str.maketrans({**separators, "\u2212": "-", decimal or ".": "."})

    def parse_number(cell: str) -> int | float:
        if not pattern.fullmatch(cell):
            raise ValueError
        # NumPy checks the range on assignment.
        return (int if is_integer else float)(cell.translate(translation))

    return parse_number


def _parse_time(dtype: DType, cell: str) -> Any:
    # NumPy would parse "20240131" as a year, and "today" as a date.
    if not re.fullmatch(r"\d{4}(-\d\d){0,2}([T ][\d:.]+)?Z?", cell):
        raise ValueError
    return to_array(cell.removesuffix("Z"), dtype, DTypeFamily.OTHER, 0)
