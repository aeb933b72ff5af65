"""`read_jsonl`: one dict for each line of JSON Lines files."""

import io
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tfqueues._utils.imports import import_extra
from tfqueues.data._dataset import Dataset
from tfqueues.data._kernels.json_lines import count_line_breaks, parse_lines
from tfqueues.data._readers.shards.source import (
    Chunk,
    FileRange,
    ShardSource,
    Task,
    make_completed_task,
    make_source_arguments,
    merge_errors,
)
from tfqueues.data._readers.shards.streams import has_compressed_suffix, open_stream
from tfqueues.errors import DataLossError, InvalidArgumentError
from tfqueues.records._compression import CorruptStreamError
from tfqueues.records._files import Patterns, StorageOptions, get_file_size

CHUNK_BYTES = 1 << 20
MAX_LINE_BYTES = 1 << 28
MAX_DEPTH = 64
_MIN_READ_BYTES = 1 << 16
_LINE_BREAK = re.compile(rb"\r\n?|\n")


def read_jsonl(
    filenames: Patterns,
    columns: Iterable[str] | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
    workers: int | str = 2,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Return a dataset of the objects in JSON Lines files, which may be compressed.

    A row depends only on its own line. Its values are those of `json.loads`, except that a list of
    numbers is an int64 or float64 array. An invalid line raises `InvalidArgumentError` at its
    position in the iteration, which can continue after it.

    Args:
        filenames: A file, directory, glob or URL, or an iterable of them. Braces, as in
            "{train,test}-{000..127}", are expanded.
        columns: The keys to keep, which every line must have. None keeps each line's own keys.
        defaults: The value, by key, that replaces a missing key or a null.
        workers: The number of threads that read ahead. With 0, the consumer's thread reads.
        storage_options: Keyword arguments for the fsspec file system.

    Returns:
        A `Dataset` of dicts.

    Raises:
        NotFoundError: If a pattern matches no file.
        InvalidArgumentError: If `columns`, `defaults` or `workers` is invalid.
    """
    arguments = make_source_arguments(filenames, columns, defaults, workers, storage_options)
    _make_json_decoder()  # Reports a missing package now.
    return Dataset(JsonLinesSource(**arguments))


def _make_json_decoder() -> Any:
    return import_extra("msgspec.json", "data").Decoder().decode


class _Position(NamedTuple):
    offset: int
    """The offset of a line in the decompressed file."""
    line: int | None
    """The line number, or None in a range that starts inside the file."""

    def advance(self, byte_count: int, line_count: int) -> "_Position":
        return _Position(self.offset + byte_count, self.line and self.line + line_count)

    def describe(self, path: str) -> str:
        return f"{path}, line {self.line}" if self.line else f"{path}, byte {self.offset}"


@dataclass(frozen=True, eq=False)
class JsonLinesSource(ShardSource):
    """The unit of a range is the byte."""

    kind = "read_jsonl"

    def measure_file(self, path: str) -> int | None:
        return get_file_size(path, self.storage_options) or None

    def can_split_file(self, path: str) -> bool:
        return not has_compressed_suffix(path)

    def iter_tasks(self, file_range: FileRange, position: Any) -> Iterator[Task]:
        path, start, stop = file_range
        position = _Position(*(position or (start, None if start else 1)))
        try:
            with open_stream(path, self.storage_options) as (stream, is_compressed):
                if is_compressed:  # The first range reads the whole file.
                    stop = 0 if start else None
                if stop is not None and position.offset >= stop:
                    return
                if not start:
                    _check_encoding(path, stream.peek()[:8])
                if start and position.offset == start:
                    position = _Position(_find_line_start(stream, start, stop), None)
                else:
                    stream.seek(position.offset)
                for data, byte_count in _iter_line_blocks(stream, position.offset, stop):
                    end = position.advance(byte_count, count_line_breaks(data) if data else 1)
                    if data:
                        yield partial(self._parse_block, path, data, position, end)
                    else:
                        reason = f"the line is longer than {MAX_LINE_BYTES} bytes"
                        error = InvalidArgumentError(f"{position.describe(path)}: {reason}.")
                        yield make_completed_task(Chunk([error], tuple(end)))
                    position = end
        except CorruptStreamError as error:
            raise DataLossError(f"{position.describe(path)}: {error}.") from None

    def _parse_block(self, path: str, data: bytes, start: _Position, end: _Position) -> list[Chunk]:
        has_selection = self.columns is not None or bool(self.defaults)
        rows, invalid_lines = parse_lines(
            data, MAX_DEPTH, _make_json_decoder(), has_selection and self.select_fields
        )
        errors = []
        for row_count, line_index, line_start, line_end, depth in invalid_lines:
            location = start.advance(line_start, line_index).describe(path)
            reason = self._describe_invalid_line(data[line_start:line_end], depth)
            errors.append((row_count, InvalidArgumentError(f"{location}: {reason}.")))
        return [Chunk(merge_errors(rows, errors), tuple(end), len(data), len(rows))]

    def _describe_invalid_line(self, line: bytes, depth: int) -> str:
        hint = "Each line must be one complete JSON object"
        try:
            text = line.decode("utf-8-sig")
            if not (content := text.lstrip(" \t")).startswith("{"):
                hint += ", and not part of an array" if content.startswith("[") else ""
                return f"the line starts with {text[:40]!r}. {hint}"
            if depth > MAX_DEPTH:
                return f"the object is nested {depth} levels deep, and the limit is {MAX_DEPTH}"
            keys = list(json.loads(text))
        except UnicodeDecodeError as error:
            return f"the line is not UTF-8 ({error.reason} in column {error.start + 1})"
        except json.JSONDecodeError as error:
            context = text[max(0, error.pos - 20) : error.pos + 20]
            problem = error.msg.removesuffix(" at")
            return f"{problem} at column {error.colno}, in {context!r}. {hint}"
        except ValueError as error:  # Python limits the digits of an integer.
            return str(error).partition(";")[0]
        missing = [name for name in self.columns or () if name not in (*keys, *self.defaults)]
        return (
            f"the object has no key {missing[0]!r}, only {reprlib.repr(keys)}. If the key is "
            "optional, pass its value in defaults"
        )


def _check_encoding(path: str, first_bytes: bytes) -> None:
    """Reject a whole file that would otherwise cause an error for each line."""
    if b"\0" in first_bytes:
        raise InvalidArgumentError(
            f"{path}: the file starts with {first_bytes!r}, so it is binary or UTF-16. JSON Lines "
            "must be UTF-8, and may be compressed with gzip, zstd, bzip2 or xz."
        )


def _find_line_start(stream: io.BufferedReader, start: int, stop: int | None) -> int:
    """Move to the first line that starts at or after `start`, or past `stop`. Return the offset."""
    offset = stream.seek(start - 1)
    while (stop is None or offset < stop) and (data := stream.peek()):
        if match := _LINE_BREAK.search(data):
            return stream.seek(offset + match.end())
        offset = stream.seek(offset + len(data))
    return offset


def _iter_pieces(stream: io.BufferedReader, offset: int, stop: int | None) -> Iterator[bytes]:
    """Yield the rest of `stream`, reading little past `stop`. No piece ends inside a CRLF."""
    prefix = b""
    while True:
        size = (
            CHUNK_BYTES if stop is None else min(CHUNK_BYTES, max(stop - offset, _MIN_READ_BYTES))
        )
        if not (data := stream.read1(size)):
            break
        offset += len(data)
        data, prefix = prefix + data, b""
        if data.endswith(b"\r"):
            data, prefix = data[:-1], b"\r"
        yield data
    yield prefix


def _iter_line_blocks(
    stream: io.BufferedReader, offset: int, stop: int | None
) -> Iterator[tuple[bytes, int]]:
    """Yield the lines that start before `stop` in blocks, each with its size in the file.

    A line that exceeds `MAX_LINE_BYTES` is a block of its own, without the data.
    """
    # The start of the incomplete line at `offset`.
    parts: list[bytes | memoryview] = []
    size = 0
    if stop is not None and offset >= stop:
        return
    for piece in _iter_pieces(stream, offset, stop):
        start, end = 0, max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1
        is_last = end > 0 and stop is not None and offset + size + end >= stop
        if is_last and stop is not None:
            end = _find_line_end(piece, stop - 1 - offset - size)[1]
        if end and size + len(piece) > MAX_LINE_BYTES:
            line_size, line_end = _find_line_end(piece, 0)
            if size + line_size > MAX_LINE_BYTES:
                yield b"", size + line_end
                parts, offset, size, start = [], offset + size + line_end, 0, line_end
        if end > start:
            block = b"".join([*parts, memoryview(piece)[start:end]])
            parts, offset, size = [], offset + len(block), 0
            yield block, len(block)
        if is_last:
            return
        size += len(piece) - end
        if size > MAX_LINE_BYTES:
            parts.clear()
        else:
            parts.append(piece[end:])
    if size:
        yield b"".join(parts), size


def _find_line_end(data: bytes, start: int) -> tuple[int, int]:
    """Return the span of the first line break that ends after `start`, which must exist."""
    match = _LINE_BREAK.search(data, max(0, start))
    assert match is not None
    return match.span()
