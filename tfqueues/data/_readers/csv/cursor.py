"""The base stage and the resumable cursor of both CSV sources."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from tfqueues._utils.arguments import as_count
from tfqueues.data._pipeline.blocks import BLOCK_LENGTH, ColumnarBlock
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import OwningCursor, ReadResult, Stage
from tfqueues.data._readers.csv.block_parser import CsvRowBlock, CsvTable, map_blocks
from tfqueues.data._readers.csv.text_reader import TextFileReader, make_line_error
from tfqueues.errors import InvalidArgumentError
from tfqueues.records._files import StorageOptions, get_file_stamp

_VALID_DELIMITERS = (None, *set(map(chr, range(1, 128))).difference('"\r\n'))


@dataclass(frozen=True)
class Dialect:
    """The user's format options, of which None means "infer". Its `repr` is stored in states."""

    delimiter: str | None
    quoting: bool
    encoding: str
    decimal: str | None
    header_line: int | None

    def __post_init__(self) -> None:
        if self.delimiter not in _VALID_DELIMITERS:
            raise InvalidArgumentError(
                "The delimiter must be an ASCII character other than a quote or a line break, "
                f"got {self.delimiter!r}."
            )
        if self.decimal not in (None, ".", ","):
            raise InvalidArgumentError(f"decimal must be '.' or ',', got {self.decimal!r}.")
        if self.header_line is not None:
            as_count(self.header_line, "header_line", 1)
        try:
            "\n".encode(self.encoding)
        except LookupError:
            raise InvalidArgumentError(
                f"encoding={self.encoding!r} is not a known text encoding."
            ) from None


@dataclass(frozen=True, eq=False)
class CsvSource(Stage):
    """Base class of the CSV stages."""

    tuning_fields = ("storage_options",)
    files: tuple[str, ...]
    compression: str | None
    """If None, the compression is inferred from each file's name."""
    dialect: Dialect
    storage_options: StorageOptions

    def get_read_ahead_count(self) -> int:
        return 4 * BLOCK_LENGTH  # A batch that spans two blocks is copied.

    def get_settings(self) -> dict[str, Any]:
        stamps = [get_file_stamp(path, self.storage_options) for path in self.files]
        options = {name: value for name, value in vars(self).items() if name == "skip_blank_rows"}
        return super().get_settings() | options | {"sizes and times": stamps}

    def list_input_files(self) -> tuple[str, ...]:
        return self.files

    def shard_files(self, count: int, index: int) -> Stage | None:
        files = self.files[index::count]
        return self.with_attributes(files=files) if len(self.files) >= count else None

    def open_text(self, path: str) -> TextFileReader:
        return TextFileReader(path, self.compression, self.dialect.encoding, self.storage_options)


_ReadResults = list[ColumnarBlock | Exception]


def _convert_block(path: str, table: CsvTable, block: CsvRowBlock) -> tuple[int, int, _ReadResults]:
    """Return the block's offset, line and elements, with an error for each invalid row."""
    errors, arrays = dict(block.errors), []
    for column, cells in zip(table.columns, block.cells, strict=True):
        values, reasons = column.read(cells)
        arrays.append(values)
        for row, reason in reasons.items():
            errors.setdefault(int(block.lines[row]), reason)
    tree = dict(zip(table.names, arrays, strict=True)) if table.names else tuple(arrays)
    elements, start = ColumnarBlock(tree, len(block.lines)), 0
    results: _ReadResults = []
    for line in sorted(errors):
        stop = int(block.lines.searchsorted(line))
        results += [elements[start:stop], make_line_error(path, line, errors[line])]
        start = stop + (line not in block.errors)
    return *block.start, list(filter(None, (*results, elements[start:])))


class CsvCursor(OwningCursor):
    """Reads the files block by block.

    The state is a block's offset and line number, and the number of rows and errors yielded from
    that block. `find_table` advances a new file to its first data row, and returns None for an
    empty file.
    """

    state_attributes = ("file_index", "offset", "line")
    state_keys: ClassVar[Mapping[str, str]] = {"file_index": "file_number"}

    def __init__(
        self,
        stage: CsvSource,
        context: Context,
        find_table: Callable[[TextFileReader], CsvTable | None],
    ) -> None:
        super().__init__()
        self._source, self._context, self._find_table = stage, context, find_table
        self.file_index = self.offset = self.line = self.yielded_count = 0
        self._file: TextFileReader | None = None
        self._blocks: Iterator[tuple[int, int, _ReadResults]] = iter(())
        self._results: deque[ColumnarBlock | Exception] = deque()
        self._skip_count = 0

    def read_locked(self, limit: int) -> ReadResult:
        results = self._results
        while self._skip_count or not results:
            if results:
                self._skip_count -= self._pop_result(self._skip_count)[1]
            elif self.file_index == len(self._source.files):
                return []
            else:
                self._load_block()
        result, _ = self._pop_result(limit)
        return (result,)

    def _pop_result(self, limit: int) -> tuple[ColumnarBlock | Exception, int]:
        result = self._results.popleft()
        if isinstance(result, ColumnarBlock) and len(result) > limit:
            self._results.appendleft(result[limit:])
            result = result[:limit]
        count = len(result) if isinstance(result, ColumnarBlock) else 1
        self.yielded_count += count
        return result, count

    def _load_block(self) -> None:
        """Load the next block. After a file-level error, the next call opens the next file."""
        try:
            if self._file is None:
                self._open_file()
            block = next(self._blocks, None)
        except Exception:
            self._advance_to_next_file()
            raise
        if block is None:
            return self._advance_to_next_file()
        (self.offset, self.line, results), self.yielded_count = block, 0
        self._results.extend(results)

    def _open_file(self) -> None:
        path = self._source.files[self.file_index]
        self._context.record_file_read(path, self._source.storage_options)
        self._file = file = self._source.open_text(path)
        if table := self._find_table(file):
            if self.offset > file.offset:
                file.advance(self.offset, self.line)
            self._blocks = map_blocks(file, table, partial(_convert_block, path, table))

    def _advance_to_next_file(self) -> None:
        self.release()
        self.file_index += 1
        self.offset = self.line = self.yielded_count = self._skip_count = 0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"given": self.yielded_count + self._skip_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._skip_count = state["given"]

    def release(self) -> None:
        file, self._file, self._blocks = self._file, None, iter(())
        if file:
            file.close()
