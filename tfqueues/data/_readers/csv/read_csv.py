"""`read_csv`: dict elements whose names and dtypes are inferred from the files."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tfqueues._specs.conversion import to_array
from tfqueues._specs.dtypes import TEXT, DType, as_dtype, get_dtype_family
from tfqueues.data._dataset import Dataset
from tfqueues.data._pipeline.context import Context, IterationCancelled
from tfqueues.data._pipeline.sentinels import REQUIRED
from tfqueues.data._pipeline.stage import Cursor, Stage
from tfqueues.data._readers.csv import dialect_detection, dtype_inference
from tfqueues.data._readers.csv.block_parser import CsvRowBlock, CsvTable, map_blocks
from tfqueues.data._readers.csv.columns import Column
from tfqueues.data._readers.csv.cursor import CsvCursor, CsvSource, Dialect
from tfqueues.data._readers.csv.dtype_inference import ALL_TRAITS, Traits
from tfqueues.data._readers.csv.text_reader import TextFileReader, import_arrow, make_line_error
from tfqueues.errors import InvalidArgumentError, OpError
from tfqueues.records import _files
from tfqueues.records._compression import CompressionType, as_compression
from tfqueues.records._files import Patterns, StorageOptions, matching_files

NA_VALUES = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None")
_MAX_SAMPLED_FILES = 16
_MIN_SAMPLE_BYTES = 1 << 19
_MAX_CACHED_BYTES = 40 << 20
_ARRAY_OVERHEAD_BYTES = 1024
_MISSING_VALUES = {"f": np.nan, "M": "NaT", "S": b"", "U": ""}


def read_csv(
    path: Patterns,
    *,
    columns: Iterable[str] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    na_values: Iterable[str] = NA_VALUES,
    column_names: Iterable[str] | None = None,
    header_line: int | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    skip_blank_rows: bool | None = None,
    encoding: str = "utf-8",
    compression_type: CompressionType = None,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Return a dataset of one dict for each row of CSV files, keyed by the header's names.

    Columns that `dtypes` omits are bool, int64, float64 or str, as inferred from all rows of local
    files or from the first MiB of remote files. An invalid row or an ambiguous format raises
    `InvalidArgumentError` during iteration.

    Args:
        path: A path, glob or URL, or an iterable of them. The files share their dtypes, and their
            columns are matched by name.
        columns: The names of the columns to read, or None for all columns.
        dtypes: The dtype of each column that is not inferred, by name.
        defaults: The value that replaces a missing cell, by column name.
        na_values: The strings that mark a missing value outside text columns, in addition to the
            empty string.
        column_names: The column names of files that have no header. With `header_line`, they
            replace the header's names.
        header_line: The line number of the header, from 1. If None, it is inferred.
        delimiter: The delimiter, as one ASCII character. If None, it is inferred.
        decimal: The decimal mark, "." or ",". If None, it is inferred.
        skip_blank_rows: Whether a row such as `,,` is skipped (True) or has missing values (False).
            If None, it is an error where both are plausible.
        encoding: The name of the files' text encoding.
        compression_type: "GZIP", "ZLIB", or "" for none. If None, the file's suffix decides.
        storage_options: Keyword arguments for the fsspec file system.

    Returns:
        A `Dataset` of dicts.

    Raises:
        InvalidArgumentError: If an option is invalid.
        NotFoundError: If a pattern matches no file.
    """
    import_arrow()  # First, so that a missing library is reported with the `data` extra.
    files = tuple(matching_files(path, storage_options))
    source = InferredCsv(
        files,
        None if compression_type is None else as_compression(compression_type),
        Dialect(delimiter, True, encoding, decimal, header_line),
        storage_options,
        None if columns is None else _as_column_names(columns, "columns"),
        None if column_names is None else _as_column_names(column_names, "column_names"),
        {name: as_dtype(dtype) for name, dtype in (dtypes or {}).items()},
        dict(defaults or {}),
        ("", *([na_values] if isinstance(na_values, str) else map(str, na_values))),
        files,
    )
    if skip_blank_rows is not None:
        source = source.with_attributes(skip_blank_rows=bool(skip_blank_rows))
    return Dataset(source)


def _as_column_names(values: Iterable[str], parameter_name: str) -> tuple[str, ...]:
    names = (values,) if isinstance(values, str) else tuple(values)
    if not names or len({name for name in names if isinstance(name, str)}) < len(names):
        raise InvalidArgumentError(
            f"{parameter_name} must be one or more distinct strings, got {names}."
        )
    return names


@dataclass(frozen=True, eq=False)
class InferredCsv(CsvSource):
    """The stage of `read_csv`."""

    kind = "read_csv"
    columns: tuple[str, ...] | None
    column_names: tuple[str, ...] | None
    dtypes: dict[str, DType]
    defaults: dict[str, Any]
    missing: tuple[str, ...]
    all_files: tuple[str, ...]
    """The files of all shards, so that every shard infers the same dtypes."""
    skip_blank_rows: ClassVar[bool | None] = None  # An instance sets it only if it is not None.

    def open(self, context: Context) -> Cursor:
        return CsvCursor(self, context, _TableFinder(self, context).find_table)


class _CsvHeader(NamedTuple):
    table: CsvTable
    """Reads the file's selected columns as text."""
    indices: dict[str, int]
    """The index of every column, by name."""
    required_names: list[str]
    """All names except those of trailing unnamed columns, which are omitted if they are empty."""
    line: int
    end: tuple[int, int]
    """The offset and line number of the first data row."""


# Later epochs reuse a scan while the sizes and times of its local files are unchanged.
_scan_cache: WeakKeyDictionary[Stage, tuple[Any, dict[str, Traits], _CsvHeader]] = (
    WeakKeyDictionary()
)


class _TableFinder:
    """Reads each file's header, and infers the dtypes of all files when the first is opened."""

    def __init__(self, stage: InferredCsv, context: Context) -> None:
        self._stage, self._cancellation_token = stage, context.cancellation_token
        self._first_header: _CsvHeader | None = None
        self._columns: dict[str, Column] = {}
        # The blocks of small inputs, so that they are parsed once: path, offset, cells by name.
        self._parsed_blocks: dict[str, dict[int, tuple[CsvRowBlock, dict[str, Any]]]] = {}
        self._parsed_headers: dict[str, _CsvHeader] = {}

    def find_table(self, file: TextFileReader) -> CsvTable | None:
        if header := self._parsed_headers.pop(file.path, None):
            file.fill_buffer()
            file.advance(*header.end)
        elif (header := self._read_header(file)) is None:
            return None
        self._columns = self._columns or self._infer_columns(header)
        self._check_header(file.path, header)
        table = header.table
        columns = [
            replace(column, index=header.indices[name], strip=table.columns[0].strip)
            for name, column in self._columns.items()
        ]
        blocks = {}
        for offset, (block, cells_by_name) in self._parsed_blocks.pop(file.path, {}).items():
            cells = [
                dtype_inference.adapt_cells(cells_by_name.get(name), column)
                for name, column in self._columns.items()
            ]
            if all(array is not None for array in cells):
                blocks[offset] = replace(block, cells=cells)
        width = table.width if self._stage.columns else max(column.index for column in columns) + 1
        names = list(self._columns)
        return replace(table, width=width, columns=columns, names=names, parsed_blocks=blocks)

    def _read_header(self, file: TextFileReader) -> _CsvHeader | None:
        """Advance a new file to its first data row. Returns None if all its rows are blank."""
        stage, header_line = self._stage, self._stage.dialect.header_line
        declared_delimiter = dialect_detection.skip_to_header_line(file, header_line)
        delimiter = stage.dialect.delimiter or declared_delimiter or _infer_delimiter(file)
        if not (rows := dialect_detection.sample_rows(file, delimiter, True)):
            return None
        names = list(stage.column_names or ())
        line, width, strip = file.line, len(names), False
        if header_line or not names:
            index = (
                0 if header_line else dialect_detection.find_header(file.path, rows, stage.missing)
            )
            row = rows[index or 0]
            if row.error:
                raise make_line_error(file.path, row.line, row.error)
            line, width, strip = row.line, width or row.width, dialect_detection.is_padded(row)
            if index is None:
                names = _make_unique_names([""] * len(row.fields))
            else:
                names = names or _make_unique_names(dialect_detection.decode_cells(row))
                rows = rows[index + 1 :]
                file.advance(*row.end)
        field_count = max(width, dialect_detection.count_fields(rows))
        if field_count > len(names):
            field_count = dialect_detection.count_fields(rows, len(names))
        indices = {name: index for index, name in enumerate(names[:field_count])}
        selected = [name for name in stage.columns or indices if name in indices]
        columns = [Column(indices[name], name, TEXT, "", ("",), strip=strip) for name in selected]
        # A row that lacks a named field is an error, because any of its fields may be the one that
        # is missing. Only the unnamed columns at the right may be omitted.
        skips = stage.skip_blank_rows
        table = CsvTable(
            delimiter, True, field_count, len(indices), columns, selected, skips, width
        )
        return _CsvHeader(table, indices, names[:width], line, (file.offset, file.line))

    def _check_header(self, path: str, header: _CsvHeader) -> None:
        stage, first_header = self._stage, self._first_header or header
        expected = set(stage.columns or (*first_header.required_names, *header.required_names))
        referenced_names = expected.union(self._columns, stage.dtypes, stage.defaults)
        if absent_names := sorted(referenced_names - {*header.indices}):
            reason = f"there is no column {absent_names[0]!r} among {list(header.indices)}"
        elif extra_names := sorted(expected - {*first_header.indices}):
            reason = f"the first file has no column {extra_names[0]!r}. Pass columns to omit it"
        elif header.table.delimiter != first_header.table.delimiter and not stage.dialect.decimal:
            reason = "the first file has another delimiter, so its decimal mark may differ too"
        else:
            self._first_header = first_header
            return
        raise make_line_error(path, header.line, reason)

    def _scan_files(self, is_local: bool) -> dict[str, Traits]:
        """Scan the files of all shards in order, so that each iterator finds the same traits."""
        stage, text_bytes, cached_bytes = self._stage, 0, 0
        traits: dict[str, Traits] = {}

        def scan_block(table: CsvTable, block: CsvRowBlock) -> tuple[CsvRowBlock, dict[str, Any]]:
            return block, {
                name: dtype_inference.find_traits(
                    cells, traits.get(name, ALL_TRAITS), stage.missing
                )
                for name, cells in zip(table.names or (), block.cells, strict=True)
            }

        for path in stage.all_files[: None if is_local else _MAX_SAMPLED_FILES]:
            # A file's error is raised when the iteration reaches that file.
            with suppress(OpError, FileNotFoundError), closing(stage.open_text(path)) as file:
                if (header := self._read_header(file)) is None:
                    continue
                self._check_header(path, header)
                table = header.table
                for block, results in map_blocks(file, table, partial(scan_block, table)):
                    if self._cancellation_token.is_stopped:
                        raise IterationCancelled
                    for name, (column_traits, cells) in results.items():
                        traits[name] = traits.get(name, column_traits) & column_traits
                        results[name] = cells
                        cached_bytes += cells.nbytes + _ARRAY_OVERHEAD_BYTES
                    if cached_bytes < _MAX_CACHED_BYTES:
                        self._parsed_headers[path] = header
                        entry = replace(block, cells=[]), results
                        self._parsed_blocks.setdefault(path, {})[block.start[0]] = entry
                    text_bytes += block.end[0] - block.start[0]
                    is_undecided = any(traits[name] for name in traits.keys() - stage.dtypes)
                    if text_bytes >= _MIN_SAMPLE_BYTES and not (is_local and is_undecided):
                        return traits
        return traits

    def _infer_columns(self, header: _CsvHeader) -> dict[str, Column]:
        stage, columns = self._stage, {}
        is_local = all(map(_files.get_local_path, stage.all_files))
        stamps = list(map(_files.get_file_stamp, stage.all_files)) if is_local else None
        if not stamps or stage not in _scan_cache or _scan_cache[stage][0] != stamps:
            traits = self._scan_files(is_local)
            _scan_cache[stage] = stamps, traits, self._first_header or header
        _, traits, first_header = _scan_cache[stage]
        self._first_header = first_header
        numeric_traits = [
            traits[name] for name in traits if stage.dtypes.get(name, np.dtype(int)).kind in "iuf"
        ]
        delimiter = first_header.table.delimiter
        decimal = stage.dialect.decimal or dtype_inference.infer_decimal(numeric_traits, delimiter)
        required = [*(stage.columns or first_header.required_names), *stage.dtypes, *stage.defaults]
        names = list(stage.columns or first_header.indices)
        while names[-1] not in required and "empty" in traits.get(names[-1], ALL_TRAITS):
            names.pop()
        for name in names:
            column_traits, default = traits.get(name, ALL_TRAITS), stage.defaults.get(name)
            dtype = stage.dtypes.get(
                name, dtype_inference.infer_dtype(column_traits, delimiter, decimal, default)
            )
            missing = ("",) if dtype.kind in "SU" else stage.missing
            default = _convert_default(name, stage.defaults, dtype)
            columns[name] = Column(0, f"column {name!r}", dtype, default, missing, decimal)
            if not is_local and name not in stage.dtypes and dtype.kind != "U":
                advice = ". The dtypes of a remote file are those of its first rows. Pass dtypes"
                columns[name] = replace(columns[name], advice=advice, rejects_codes=True)
        return columns


def _convert_default(name: str, defaults: dict[str, Any], dtype: DType) -> Any:
    if (default := defaults.get(name, _MISSING_VALUES.get(dtype.kind))) is None:
        return REQUIRED
    try:
        return to_array(default, dtype, get_dtype_family(dtype), 0)[()]
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"defaults[{name!r}]: {error}.") from None


def _infer_delimiter(file: TextFileReader) -> str:
    delimiter, *alternatives = dialect_detection.infer_delimiters(file, True)
    if alternatives:
        reason = (
            f"either {delimiter!r} or {alternatives[0]!r} may separate the fields. Pass delimiter"
        )
        raise make_line_error(file.path, file.line, reason)
    is_one_column = delimiter in ";|" and dialect_detection.is_column_of_lists(file, delimiter)
    return "," if is_one_column else delimiter


def _make_unique_names(cells: list[str]) -> list[str]:
    """Name an empty cell `column_<index>`, and add `_1`, `_2` and so on to a repeated name."""
    names: dict[str, None] = {}
    reserved = set(cells)
    for index, cell in enumerate(cells):
        stem = name = cell or f"column_{index}"
        suffixes = itertools.count(1)
        while name in names or (name != cell and name in reserved):
            name = f"{stem}_{next(suffixes)}"
        names[name] = None
    return list(names)
