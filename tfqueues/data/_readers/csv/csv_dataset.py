"""`CsvDataset`: tuples of the declared dtypes, with TensorFlow's arguments."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfqueues._specs.conversion import as_host_array, is_tensor
from tfqueues._specs.dtypes import BYTES, DType, as_dtype
from tfqueues._utils.arguments import as_count
from tfqueues.data._dataset import Dataset
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.sentinels import REQUIRED
from tfqueues.data._pipeline.stage import Cursor
from tfqueues.data._readers.csv import dialect_detection
from tfqueues.data._readers.csv.block_parser import CsvTable
from tfqueues.data._readers.csv.columns import Column
from tfqueues.data._readers.csv.cursor import CsvCursor, CsvSource, Dialect
from tfqueues.data._readers.csv.row_parser import CsvRow, peek_rows
from tfqueues.data._readers.csv.text_reader import TextFileReader, import_arrow, make_line_error
from tfqueues.errors import InvalidArgumentError
from tfqueues.records._compression import CompressionType, as_compression
from tfqueues.records._files import Patterns, StorageOptions, matching_files


class CsvDataset(Dataset):
    """A dataset of one tuple for each row of CSV files, with TensorFlow's arguments.

    An invalid row raises `InvalidArgumentError` at its position, and iteration can continue after
    it.

    Args:
        filenames: A path, glob or URL, or an iterable of them.
        record_defaults: For each column, its default value, or its dtype if the column is required.
            As in TensorFlow, a Python int means int32, a float float32 and a string bytes.
        compression_type: "GZIP", "ZLIB", or "" for none. If None, the file's suffix decides.
        buffer_size: Accepted for compatibility with TensorFlow. It has no effect.
        header: Whether each file has a header row to skip.
        field_delim: The delimiter, as one ASCII character. If None, it is a comma, unless the rows
            are consistently separated by semicolons, tabs or vertical bars.
        use_quote_delim: Whether double quotes enclose fields, instead of being ordinary text.
        na_value: A string that marks a missing value, in addition to the empty string.
        select_cols: The increasing indices of the columns to read, or None for all columns.
        exclude_cols: The increasing indices of the columns to omit. It excludes `select_cols`.
        header_line: The line number of the header, from 1. It implies `header=True`.
        skip_blank_rows: Whether a row such as `,,` is skipped (True) or is a row of defaults
            (False). If None, such a row is skipped if any column is required, and is an error
            otherwise.
        decimal: The decimal mark, "." or ",". If set, numbers may have thousands separators.
        encoding: The name of the files' text encoding.
        storage_options: Keyword arguments for the fsspec file system.

    Raises:
        InvalidArgumentError: If an option is invalid, or the column selection does not match
            `record_defaults`.
        NotFoundError: If a pattern matches no file.
        TypeError: If `na_value` is not a string.
    """

    def __init__(
        self,
        filenames: Patterns,
        record_defaults: Iterable[Any],
        compression_type: CompressionType = None,
        buffer_size: int | None = None,
        header: bool = False,
        field_delim: str | None = None,
        use_quote_delim: bool = True,
        na_value: str = "",
        select_cols: Iterable[int] | None = None,
        exclude_cols: Iterable[int] | None = None,
        *,
        header_line: int | None = None,
        skip_blank_rows: bool | None = None,
        decimal: str | None = None,
        encoding: str = "utf-8",
        storage_options: StorageOptions = None,
    ) -> None:
        import_arrow()  # First, so that a missing library is reported with the `data` extra.
        if buffer_size is not None:
            as_count(buffer_size, "buffer_size")
        if not isinstance(na_value, str):
            raise TypeError(f"na_value must be a string, got {na_value!r}.")
        declarations = list(map(_parse_record_default, record_defaults))
        indices, field_count = _select_columns(len(declarations), select_cols, exclude_cols)
        columns = tuple(
            Column(index, f"field {index}", dtype, default, ("", na_value), decimal)
            for index, (dtype, default) in zip(indices, declarations, strict=True)
        )
        if skip_blank_rows is None and any(column.default is REQUIRED for column in columns):
            skip_blank_rows = True  # A blank row cannot be a row of defaults.
        source = DeclaredCsv(
            tuple(matching_files(filenames, storage_options)),
            None if compression_type is None else as_compression(compression_type),
            Dialect(field_delim, bool(use_quote_delim), encoding, decimal, header_line),
            storage_options,
            columns,
            field_count,
            bool(header) or header_line is not None,
            skip_blank_rows,
        )
        super().__init__(source)


def _parse_record_default(record_default: Any) -> tuple[DType, Any]:
    """Return the dtype, and the default or `REQUIRED`, of an item of `record_defaults`."""
    if isinstance(record_default, type) or not (
        isinstance(record_default, int | float | str | bytes | list | tuple)
        or is_tensor(record_default)
    ):
        return as_dtype(record_default), REQUIRED
    array = as_host_array(record_default) if is_tensor(record_default) else np.array(record_default)
    default = array.reshape(-1)[0] if array.size else REQUIRED
    if array.size > 1 or (
        array.size and array.dtype == object and not isinstance(default, str | bytes)
    ):
        raise InvalidArgumentError(
            f"An item of record_defaults must be one number or string, got {record_default!r}."
        )
    if array.dtype.kind in "SUO":
        default = default.encode() if isinstance(default, str) else default
        return BYTES, bytes(default) if array.size else REQUIRED
    if is_tensor(record_default) or (
        isinstance(record_default, list | tuple) and record_default and is_tensor(record_default[0])
    ):
        return array.dtype, default
    if array.dtype.kind == "f":
        return np.dtype(np.float32), default
    fits_int32 = array.dtype.kind == "i" and -(2**31) <= default < 2**31
    return np.dtype(np.int32) if fits_int32 else array.dtype, default


def _select_columns(
    column_count: int, selected: Iterable[int] | None, excluded: Iterable[int] | None
) -> tuple[Sequence[int], int | None]:
    """Return the selected column indices, and a row's field count if they determine it."""
    if not column_count:
        raise InvalidArgumentError("record_defaults must declare at least one column.")
    selected, excluded = _as_indices(selected), _as_indices(excluded)
    if selected and excluded:
        raise InvalidArgumentError("Pass select_cols or exclude_cols, not both.")
    field_count = column_count + len(excluded)
    indices = selected or sorted(set(range(field_count)).difference(excluded))
    if len(indices) != column_count:
        option = f"select_cols={selected}" if selected else f"exclude_cols={excluded}"
        raise InvalidArgumentError(f"{option} does not fit {column_count} record_defaults.")
    return indices, None if selected else field_count


def _as_indices(columns: Iterable[int] | None) -> list[int]:
    indices = [as_count(index, "A column index") for index in (() if columns is None else columns)]
    if indices != sorted(set(indices)):
        raise InvalidArgumentError(f"The column indices must be increasing, got {indices}.")
    return indices


@dataclass(frozen=True, eq=False)
class DeclaredCsv(CsvSource):
    """The stage of `CsvDataset`. `fields` is a row's field count, if it is known."""

    kind = "CsvDataset"
    columns: tuple[Column, ...]
    fields: int | None
    header: bool
    skip_blank_rows: bool | None

    def open(self, context: Context) -> Cursor:
        return CsvCursor(self, context, self._find_table)

    def _find_table(self, file: TextFileReader) -> CsvTable:
        quoting, header_line = self.dialect.quoting, self.dialect.header_line
        declared_delimiter = dialect_detection.skip_to_header_line(file, header_line)
        delimiter = (
            self.dialect.delimiter or declared_delimiter or ("," if self.fields == 1 else None)
        )
        delimiter = delimiter or dialect_detection.infer_delimiters(file, quoting)[0]
        if self.header:
            if not (rows := dialect_detection.sample_rows(file, delimiter, quoting)):
                raise make_line_error(file.path, file.line, "the file ends before its header")
            if rows[0].error:
                raise make_line_error(file.path, rows[0].line, rows[0].error)
            file.advance(*(rows[0] if header_line else self._find_header(file.path, rows)).end)
        field_count = dialect_detection.count_fields(
            peek_rows(file, delimiter, quoting), self.fields
        )
        field_count = max(field_count, self.columns[-1].index + 1)
        width, columns = self.fields or field_count, list(self.columns)
        return CsvTable(delimiter, quoting, field_count, width, columns, None, self.skip_blank_rows)

    def _find_header(self, path: str, rows: list[CsvRow]) -> CsvRow:
        """Return the first row, as TensorFlow does, unless it is a title above a row of names."""
        row = rows[dialect_detection.skip_titles(rows)]
        numeric_indices = {column.index for column in self.columns if not column.is_text}
        if not numeric_indices and row is not rows[0]:
            dialect_detection.raise_ambiguous_header(path, rows[0], row)
        cells = {
            cell
            for index, cell in enumerate(dialect_detection.decode_cells(row))
            if index in numeric_indices
        }
        names = cells.difference(self.columns[0].missing)
        return row if names and not any(map(dialect_detection.is_number, names)) else rows[0]
