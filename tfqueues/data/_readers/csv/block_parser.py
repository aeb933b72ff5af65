"""Parsing blocks of a CSV file into columns, with Arrow's reader where its result is exact."""

import codecs
import contextlib
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from typing import Any, TypeVar

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues.data._readers.csv.columns import Column
from tfqueues.data._readers.csv.row_parser import CsvRow, peek_rows, unquote_field
from tfqueues.data._readers.csv.text_reader import TextFileReader, import_arrow
from tfqueues.errors import OpError

_PREFETCHED_BLOCKS = 2
_MAX_PYTHON_ROWS = 1 << 15
_AMBIGUOUS_BLANK_ROW = "the row may be blank, or all missing. Pass skip_blank_rows=True or False"
_FLOAT_OR_EMPTY = re.compile(rb"(0|-?\d*\.\d+([eE][-+]?\d+)?)?")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class CsvTable:
    """The format and the selected columns of the rows in one file."""

    delimiter: str
    quoting: bool
    field_count: int
    width: int
    """The fields from this index on must be empty."""
    columns: list[Column]
    names: list[str] | None = None
    """The keys of an element, or None for a tuple."""
    skip_blank_rows: bool | None = True
    """Applies to blank rows of `field_count` fields. None makes them errors."""
    min_field_count: int | None = None
    """If not None, a row with at least this many fields may omit the remaining empty ones."""
    parsed_blocks: dict[int, "CsvRowBlock"] = field(default_factory=dict)
    """Blocks that dtype inference has already parsed, by offset."""


@dataclass(frozen=True)
class CsvRowBlock:
    """The parsed cells and the errors of consecutive rows."""

    cells: list[Any]
    """One Arrow array per column: strings, or numbers with nulls for missing values."""
    lines: Array
    """The line number of each row in `cells`."""
    errors: dict[int, str]
    """The error message of each malformed row, by line number. These rows are not in `cells`."""
    start: tuple[int, int]
    end: tuple[int, int]
    """The offset and line number of the next block."""


def map_blocks(
    file: TextFileReader, table: CsvTable, convert: Callable[[CsvRowBlock], _Result]
) -> Iterator[_Result]:
    """Yield `convert(block)` for the rest of the file, parsing the next blocks on other threads."""

    def parse_block(text: TextFileReader, lines: Array) -> _Result:
        block = _parse_with_arrow(text, table, text.line + lines)
        return convert(block or _parse_with_python(text, table, int(lines[-1])))

    pending: deque[Callable[[], _Result]] = deque()
    pool = ThreadPoolExecutor(_PREFETCHED_BLOCKS, "tfqueues-csv")
    try:
        while file.data or not file.is_at_end:
            if (block := table.parsed_blocks.pop(file.offset, None)) is None:
                file.fill_buffer()
            if not block and (rows := _find_rows(file.data, table)):
                text = file.split_off(rows[0], int(rows[1][-1]))
                pending.append(partial(parse_block, text, rows[1]))
                with contextlib.suppress(RuntimeError):  # No task can start at interpreter exit.
                    pending[-1] = pending[-1] if file.is_at_end else pool.submit(pending[-1]).result
            elif block or file.data or not file.is_at_end:
                block = block or _parse_with_python(file, table, _MAX_PYTHON_ROWS)
                file.advance(*block.end)
                pending.append(partial(convert, block))
            if len(pending) > _PREFETCHED_BLOCKS:
                yield pending.popleft()()
    except (OpError, OSError):  # Yield the preceding rows before raising a read error.
        yield from (get_result() for get_result in pending)
        raise
    finally:
        pool.shutdown(wait=False)
    yield from (get_result() for get_result in pending)


def _find_rows(data: bytes, table: CsvTable) -> tuple[int, Array] | None:
    """Return the size of the complete rows, and the line index of each and of their end.

    Returns None for text that Arrow would misread: it ignores misplaced quotes, drops a
    byte-order mark, can miss a delimiter after a NUL, and keeps blank rows unless they are empty.
    """
    text = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(text == ord("\n")) + 1
    crlf_count = np.count_nonzero(text.take(ends - 2, mode="clip") == ord("\r"))
    if np.count_nonzero(text == ord("\r")) > crlf_count:
        is_line_end = text == ord("\n")
        is_line_end[:-1] |= (text[:-1] == ord("\r")) & ~is_line_end[1:]
        ends = np.flatnonzero(is_line_end) + 1
    line_counts = np.arange(1, len(ends) + 1)
    if table.quoting and b'"' in data:
        quotes = np.flatnonzero(text[: ends.max(initial=0)] == ord('"'))
        before_openings, after_closings = quotes[::2] - 1, quotes[1::2] + 1
        neighbors = text.take(np.concatenate([before_openings, after_closings]), mode="clip")
        misplaced = neighbors.tobytes().translate(None, f'{table.delimiter}"\r\n'.encode())
        if misplaced or table.columns[0].strip:  # Padding is kept within quotes.
            return None
        if (is_quoted := quotes.searchsorted(ends) & 1).any():
            ends, line_counts = ends[is_quoted == 0], line_counts[is_quoted == 0]
    if not len(ends) or b"\0" in data or data.startswith(codecs.BOM_UTF8):
        return None
    is_blank = np.zeros(256, bool)
    is_blank[list(f'{table.delimiter}" \t\r\n'.encode())] = True
    starts = np.concatenate([[0], ends[:-1]])
    lines = np.concatenate([[0], line_counts])
    if table.skip_blank_rows or table.field_count > 1:
        has_text = (text.take(starts) != ord("\r")) & (text.take(starts) != ord("\n"))
        if not has_text.all():
            starts, lines = starts[has_text], lines[np.append(has_text, True)]
    may_be_blank = is_blank.take(text.take(starts)).any()
    if not len(starts) or (
        may_be_blank and np.logical_and.reduceat(is_blank.take(text[: ends[-1]]), starts).any()
    ):
        return None
    return int(ends[-1]), lines


def _parse_with_arrow(text: TextFileReader, table: CsvTable, lines: Array) -> CsvRowBlock | None:
    """Return None unless each row of `text` has the table's fields."""
    pa, csv, size = import_arrow(), import_arrow("csv"), len(text.data)
    # Arrow's I/O thread may release its input during interpreter exit, so Python must not own it.
    buffer = pa.allocate_buffer(size)
    memoryview(buffer).cast("B")[:] = text.data
    names = list(map(str, range(table.field_count)))
    selected = [names[column.index] for column in table.columns]
    types = dict.fromkeys(selected + names[table.width :], pa.string())
    if may_have_hex := b"x" in text.data or b"X" in text.data:  # Arrow reads 0xFF as the int8 -1.
        codes = np.frombuffer(text.data, np.uint8)
        may_have_hex = bool(((codes[:-1] == ord("0")) & (codes[1:] | 32 == ord("x"))).any())
    options = csv.ConvertOptions(check_utf8=False, include_columns=list(types))
    for column in table.columns:
        if column.arrow_type and (column.dtype.kind == "f" or not may_have_hex):
            types[names[column.index]] = column.arrow_type
            options.null_values, options.decimal_point = column.missing, column.decimal or "."
    options.column_types = types
    read_options = csv.ReadOptions(use_threads=False, block_size=size + 1, column_names=names)
    # Arrow is faster without support for quotes and for line breaks within them.
    quote = table.quoting and b'"' in text.data and '"'
    parse_options = csv.ParseOptions(delimiter=table.delimiter, quote_char=quote)
    parse_options.newlines_in_values = bool(quote and lines[-1] - lines[0] >= len(lines))
    try:
        parsed = csv.read_csv(buffer, read_options, parse_options, options).combine_chunks()
    except pa.ArrowInvalid:
        return None
    if any(parsed[name].unique().to_pylist() != [""] for name in names[table.width :]):
        return None
    cells = [parsed[name].chunk(0) for name in selected]
    if table.columns[0].strip:
        cells = [
            import_arrow("compute").ascii_trim(array, " \t") if array.type == pa.string() else array
            for array in cells
        ]
    end = text.offset + size, int(lines[-1])
    return CsvRowBlock(cells, lines[:-1], {}, (text.offset, text.line), end)


def _parse_with_python(file: TextFileReader, table: CsvTable, max_rows: int) -> CsvRowBlock:
    rows = peek_rows(file, table.delimiter, table.quoting, max_rows)
    valid_rows, errors, end = [], {}, rows[-1].end
    if table.names and table.skip_blank_rows is None:
        rows, end = _resolve_blank_rows(rows)
    for row in rows:
        if (table.min_field_count or table.field_count) <= len(row.fields):
            row.fields.extend([b""] * (table.field_count - len(row.fields)))
        has_all_fields = len(row.fields) == table.field_count
        if not row.width and (table.skip_blank_rows or not has_all_fields):
            continue
        if not row.width and table.skip_blank_rows is None:
            errors[row.line] = _AMBIGUOUS_BLANK_ROW
        elif row.error or not has_all_fields or row.width > table.width:
            errors[row.line] = _describe_malformed_row(row, table)
        else:
            valid_rows.append(row)
    pa, cells = import_arrow(), []
    for column in table.columns:
        fields = [row.fields[column.index] for row in valid_rows]
        if column.strip or (table.quoting and b'"' in b"".join(fields)):
            fields = [unquote_field(text, column.strip) for text in fields]
        cells.append(pa.array(fields, pa.binary()).view(pa.string()))
    lines = np.array([row.line for row in valid_rows], np.int64)
    return CsvRowBlock(cells, lines, errors, (file.offset, file.line), end)


def _resolve_blank_rows(rows: list[CsvRow]) -> tuple[list[CsvRow], tuple[int, int]]:
    """Return the rows and their end, with only those blank rows that are ambiguous."""
    runs = [list(run) for _, run in groupby(rows, lambda row: not row.width)]
    if len(runs) > 1 and not rows[-1].width:
        runs.pop()  # The next block shows whether data follows.
    resolved: list[CsvRow] = []
    for run, next_run in pairwise([*runs, []]):
        if run[0].width or (next_run and all(len(row.fields) > 1 for row in run)):
            # Among floats, a row such as `,,` is how pandas and Stata write NaNs.
            is_data = not run[0].width and all(map(_FLOAT_OR_EMPTY.fullmatch, next_run[0].fields))
            resolved += [row._replace(width=1) for row in run] if is_data else run
    return resolved, runs[-1][-1].end


def _describe_malformed_row(row: CsvRow, table: CsvTable) -> str:
    last_line = row.end[1] - 1
    line_range_note = f" (the row continues to line {last_line})" if last_line > row.line else ""
    if row.error:
        return row.error + line_range_note
    expected, actual = table.field_count, len(row.fields)
    if actual == expected:
        expected, actual = table.width, row.width
    text = table.delimiter.encode().join(row.fields).decode()
    reason = f"expected {expected} fields separated by {table.delimiter!r}, found {actual}"
    return f"{reason}{line_range_note}: {text[:60]!r}"
