"""The CSV grammar in Python, for headers and for the blocks that Arrow cannot parse exactly."""

import functools
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tfqueues.data._readers.csv.text_reader import TextFileReader

SAMPLE_ROWS = 100
_UNCLOSED_QUOTE = "a quote is never closed, so the rest of the file is one field"
_TEXT_AFTER_QUOTE = (
    'text follows a closing quote. A quote is missing, or one inside a field is not doubled ("")'
)


class CsvRow(NamedTuple):
    fields: list[bytes]
    """The raw fields, including quotes and padding."""
    width: int
    """The number of fields up to the last non-empty one. It is 0 for a blank row."""
    line: int
    end: tuple[int, int]
    """The offset and line number of the next row."""
    error: str | None


@functools.cache
def _compile_grammar(delimiter: str, quoting: bool) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Return patterns for a row, and for a field with its delimiter."""
    separator, padding = re.escape(delimiter), "" if delimiter == " " else " *"
    opening = f'{padding}"[^"]*(?:""[^"]*)*'
    # A quote that does not begin a field is ordinary text.
    field = rf'(?:{opening}"{padding}|(?!{padding}")[^{separator}\r\n]*)'
    malformed = rf'(?P<malformed>{opening}(?P<closing>"[^\r\n]*)?)'
    row = rf'[^"\r\n]*|(?:{field}{separator})*(?:{field}|{malformed})' if quoting else r"[^\r\n]*"
    patterns = rf"(?!\Z)({row})(\r\n?|\n|\Z)", f"({field}){separator}"
    return re.compile(patterns[0].encode()), re.compile(patterns[1].encode())


def iter_rows(file: TextFileReader, delimiter: str, quoting: bool) -> Iterator[CsvRow]:
    """Yield the complete rows in the file's buffer, without advancing the file."""
    row_pattern, field_pattern = _compile_grammar(delimiter, quoting)
    separator, line = delimiter.encode(), file.line
    empty_fields = (b"", b'""') if quoting else (b"",)
    for match in row_pattern.finditer(file.data):
        if match.end() == len(file.data) and not file.is_at_end and match[match.re.groups] != b"\n":
            return
        text, error, next_line = match[1], None, line + 1
        if quoting and b'"' in text:
            fields = field_pattern.findall(text + separator) if not match["malformed"] else [text]
            next_line = line + len(text.splitlines())
            if match["malformed"]:
                error = _TEXT_AFTER_QUOTE if match["closing"] else _UNCLOSED_QUOTE
        else:
            fields = text.split(separator)
        width = len(fields)
        # Writers use `""` for an empty value in a table of one column, so that row is not blank.
        while width and fields[width - 1].strip(b" \t") in empty_fields and text != b'""':
            width -= 1
        yield CsvRow(fields, width, line, (file.offset + match.end(), next_line), error)
        line = next_line


def peek_rows(
    file: TextFileReader, delimiter: str, quoting: bool, max_rows: int = SAMPLE_ROWS
) -> list[CsvRow]:
    """Return the next rows, without advancing the file. The list is empty only at its end."""
    file.fill_buffer()
    while True:
        rows = list(islice(iter_rows(file, delimiter, quoting), max_rows))
        # A header and two rows are the minimum from which to infer the layout.
        if file.is_at_end or len(rows) >= min(3, max_rows) or not file.grow_buffer(not rows):
            return rows


def unquote_field(field: bytes, strip: bool) -> bytes:
    """Return a field's value. `strip` removes the padding of an unquoted field."""
    if field.lstrip(b" ").startswith(b'"'):
        return field.strip(b" ")[1:-1].replace(b'""', b'"')
    return field.strip(b" \t") if strip else field
