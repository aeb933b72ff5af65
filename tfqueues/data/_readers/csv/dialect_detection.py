"""Inferring the delimiter, the field count and the header of a CSV file from its first rows."""

import codecs
import re
from collections import Counter
from itertools import islice, takewhile, zip_longest
from typing import NoReturn

import numpy as np

from tfqueues.data._readers.csv.row_parser import (
    SAMPLE_ROWS,
    CsvRow,
    iter_rows,
    peek_rows,
    unquote_field,
)
from tfqueues.data._readers.csv.text_reader import TextFileReader, make_line_error

DELIMITERS = (",", ";", "\t", "|")
_MAX_PREAMBLE_ROWS = 20
_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,]*([eE][-+]?\d+)?|[-+]?inf|true|false", re.IGNORECASE)
_YEAR = re.compile(r"(1[5-9]|2[01])\d\d")
_EXCEL_DELIMITER_LINE = re.compile(rb'"?sep=([^\r\n\x80-\xff])"?(\r\n?|\n)')


def skip_to_header_line(file: TextFileReader, header_line: int | None) -> str | None:
    """Advance a new file to `header_line`. Returns the delimiter that a `sep=;` line declares."""
    file.fill_buffer()
    if file.data.startswith(codecs.BOM_UTF8):
        file.advance(len(codecs.BOM_UTF8), 1)
    if delimiter_match := _EXCEL_DELIMITER_LINE.match(file.data):
        file.advance(file.offset + delimiter_match.end(), 2)
    while header_line and file.line < header_line:
        # The text above a table need not be CSV, so its quotes are ignored.
        if not (rows := peek_rows(file, ",", False, header_line - file.line)):
            raise make_line_error(
                file.path, header_line, "the file ends before this line, its header_line"
            )
        file.advance(*rows[-1].end)
    return delimiter_match[1].decode() if delimiter_match else None


def infer_delimiters(file: TextFileReader, quoting: bool) -> list[str]:
    """Return the delimiters that split the most rows into equally many fields."""
    scores = {}
    for candidate in DELIMITERS:
        if candidate.encode() in file.data:
            rows = list(islice(iter_rows(file, candidate, quoting), SAMPLE_ROWS))
            if (field_count := count_fields(rows)) > 1:
                matches = [len(row.fields) == field_count for row in rows if row.width]
                scores[candidate] = all(matches), sum(matches)
    return [key for key, score in scores.items() if score == max(scores.values())] or [","]


def is_column_of_lists(file: TextFileReader, delimiter: str) -> bool:
    """Return whether `delimiter` only separates list items in a single column, as in `a|b`.

    This holds if the delimiter first occurs directly below a row without it, unless that first
    occurrence is in a row of names above numbers.
    """
    rows = list(islice(iter_rows(file, delimiter, True), SAMPLE_ROWS))
    index = next((index for index, row in enumerate(rows) if len(row.fields) > 1), 0)
    if not index or not rows[index - 1].width or rows[index - 1].fields[0].startswith(b"#"):
        return False
    has_numbers = any(any(map(is_number, decode_cells(row))) for row in rows[index + 1 :])
    return _has_numeric_data(rows[index]) or not has_numbers


def _has_numeric_data(row: CsvRow) -> bool:
    return any(is_number(cell) and not _YEAR.fullmatch(cell) for cell in decode_cells(row))


def sample_rows(file: TextFileReader, delimiter: str, quoting: bool) -> list[CsvRow]:
    """Advance the file to its next non-blank row, and return the rows from there."""
    while (rows := peek_rows(file, delimiter, quoting)) and not rows[0].width:
        file.advance(*list(takewhile(lambda row: not row.width, rows))[-1].end)
    return rows


def count_fields(rows: list[CsvRow], width: int | None = None) -> int:
    """Return the most common field count, or `width` unless only empty fields exceed it."""
    rows = [row for row in rows if row.width and not row.error]
    counts: Counter[int] = Counter()
    for index, row in enumerate(rows):
        # The first rows may be titles.
        counts[len(row.fields)] += min(index + 1, _MAX_PREAMBLE_ROWS)
    common_count = max(counts, key=lambda count: (counts[count], count), default=1)
    if width is None:
        return common_count
    is_extra_empty = all(row.width <= width for row in rows if len(row.fields) == common_count)
    return max(width, common_count) if is_extra_empty else width


def decode_cells(row: CsvRow) -> list[str]:
    fields = [] if row.error else row.fields
    return [(unquote_field(raw, True) if b'"' in raw else raw).decode().strip() for raw in fields]


def is_padded(row: CsvRow) -> bool:
    """Return whether a space follows each delimiter."""
    return row.width > 1 and all(field.startswith(b" ") for field in row.fields[1 : row.width])


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def skip_titles(rows: list[CsvRow]) -> int:
    """Return the index of the first row that is not part of a title or preamble."""
    field_count = count_fields(rows)
    body_rows = [row for row in rows if len(row.fields) == field_count and row.width]
    width = max((row.width for row in body_rows[len(body_rows) // 2 :]), default=1)

    def is_title(row: CsvRow) -> bool:
        is_sentence = row.width > field_count and (is_padded(row) or row.fields[0][:1] == b"#")
        is_one_cell = row.width < width and sum(map(bool, decode_cells(row))) <= 1
        return bool(row.error) or len(row.fields) < width or is_sentence or is_one_cell

    index = next((index for index, row in enumerate(rows) if not is_title(row)), 0)
    # Rows with empty cells are a preamble if a complete row of words follows, and either a blank
    # row precedes that row or the numbers begin below it.
    cells = [decode_cells(row)[:width] for row in rows[:_MAX_PREAMBLE_ROWS]]
    has_number = [any(map(is_number, texts)) for texts in cells]
    is_complete = [sum(map(bool, texts[1:])) == width - 1 for texts in cells]
    candidate = is_complete.index(True) if any(is_complete) else 0
    if candidate > index and cells[candidate][0] and not has_number[candidate]:
        has_numbers_below = any(has_number[candidate + 1 : candidate + 2])
        if (has_numbers_below and not any(has_number[:candidate])) or not rows[candidate - 1].width:
            index = candidate
    is_data = index == 1 and len(rows[0].fields) == field_count and _has_numeric_data(rows[1])
    return 0 if is_data else index


def find_header(path: str, rows: list[CsvRow], missing: tuple[str, ...]) -> int | None:
    """Return the header's index, or None if there is none. Raise if that is ambiguous."""
    index = skip_titles(rows)
    row, previous_row = rows[index], rows[max(0, index - 1)]
    following_rows = [other for other in rows[index + 1 :] if other.width][:_MAX_PREAMBLE_ROWS]
    names = decode_cells(row)
    label_names: list[str] = []  # Words and years above columns of numbers.
    numeric_names: list[str] = []  # Other numbers above columns of numbers.
    for name, *cells in zip_longest(names, *map(decode_cells, following_rows), fillvalue=""):
        numbers = list(filter(is_number, cells))
        if name not in missing and 2 * len(numbers) > sum(cell not in missing for cell in cells):
            is_year = _YEAR.fullmatch(name) and not all(map(_YEAR.fullmatch, numbers))
            (numeric_names if is_number(name) and not is_year else label_names).append(name)
    # A title with a delimiter, such as "Sales, May", shows at least two of these signs.
    next_row = following_rows[0] if following_rows else row
    title_sign_count = (
        (is_padded(row) > is_padded(next_row)) + bool(label_names) + (next_row.line > row.end[1])
    )
    has_data_below = any(cell in missing or is_number(cell) for cell in decode_cells(next_row))
    if title_sign_count > 1 and not has_data_below:
        raise_ambiguous_header(path, row, next_row)
    if not all(map(is_number, label_names)) or (label_names and not numeric_names):
        return index
    if previous_row.error:
        raise make_line_error(path, previous_row.line, previous_row.error)
    if (
        index
        and previous_row.width
        and len(previous_row.fields) != len(row.fields)
        and previous_row.fields[0][:1] != b"#"
    ):
        raise_ambiguous_header(path, previous_row, row)
    if not (index or label_names) and _is_typical_row(names, following_rows):
        return None
    # The index column of a data frame has no name.
    if numeric_names and names[0] and not _are_column_numbers(names, following_rows):
        reason = (
            f"the first row of {len(names)} fields has the number {numeric_names[0]} for a name"
        )
        advice = "Pass header_line if the file has a header, or column_names if it has none"
        raise make_line_error(path, row.line, f"{reason}. {advice}")
    return index


@np.errstate(all="ignore")
def _is_typical_row(cells: list[str], following_rows: list[CsvRow]) -> bool:
    """Return whether `cells` are numbers that resemble the rows below them, and not names.

    Numbers that are names, such as wavelengths or quantiles, are sorted or of another magnitude.
    """
    try:
        first, *others = np.array([cells, *map(decode_cells, following_rows)], float)
        low, high = np.min(others, 0), np.max(others, 0)
    except ValueError:
        return False
    is_near = (2 * low - high <= first) & (first <= 2 * high - low)
    is_unsorted = {-1, 1} <= set(np.sign(np.diff(first)))
    return is_unsorted and bool(is_near.mean() > 0.75)


def _are_column_numbers(names: list[str], following_rows: list[CsvRow]) -> bool:
    """Return whether `names` count from 0 or 1, above rows that contain no integers.

    pandas writes such a header for a matrix. Two numbers, such as `0,1`, could well be data.
    """
    numberings = ([str(start + index) for index in range(len(names))] for start in (0, 1))
    cells = [cell for row in following_rows for cell in decode_cells(row)]
    has_integers = any(cell.lstrip("+-").isdigit() for cell in cells)
    return len(names) > 2 and names in numberings and not has_integers


def raise_ambiguous_header(path: str, first: CsvRow, second: CsvRow) -> NoReturn:
    reason = f"either this line or line {second.line} may be the header. Pass header_line"
    raise make_line_error(path, first.line, reason)
