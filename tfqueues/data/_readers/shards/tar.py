"""`read_tar`: one dict for each group of tar members that share a key, as in WebDataset."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tfqueues.data._dataset import Dataset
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
from tfqueues.data._readers.shards.tar_members import Member, iter_members, read_exactly
from tfqueues.errors import DataLossError, InvalidArgumentError
from tfqueues.records._compression import CorruptStreamError
from tfqueues.records._files import Patterns, StorageOptions, get_file_size

CHUNK_BYTES = 1 << 20
MAX_SAMPLE_BYTES = 1 << 32
_METADATA_NAME = re.compile(r"__[^/]*__($|/)")


def read_tar(
    filenames: Patterns,
    columns: Iterable[str] | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
    workers: int | str = 1,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Return a dataset of the samples in tar archives, which may be compressed.

    Consecutive members whose paths are equal up to the first dot of the file name form a sample.
    A sample has the bytes of each member under its extension in lower case, the common path under
    "__key__", and the archive's path under "__url__". An invalid sample raises an error at its
    position in the iteration, which can continue after it.

    Args:
        filenames: A file, directory, glob or URL, or an iterable of them. Braces, as in
            "{train,test}-{000..127}", are expanded.
        columns: The extensions to read, which every sample must have. None reads all members.
        defaults: The value, by extension, that replaces a missing member.
        workers: The number of threads that read ahead. With 0, the consumer's thread reads.
        storage_options: Keyword arguments for the fsspec file system.

    Returns:
        A `Dataset` of dicts.

    Raises:
        NotFoundError: If a pattern matches no file.
        InvalidArgumentError: If `columns`, `defaults` or `workers` is invalid.
    """
    arguments = make_source_arguments(filenames, columns, defaults, workers, storage_options)
    if arguments["columns"] is not None:
        arguments["columns"] = tuple(dict.fromkeys(["__key__", "__url__", *arguments["columns"]]))
    return Dataset(TarSource(**arguments))


def _split_name(name: str) -> tuple[str, str]:
    """Return a member's key and extension. The extension is "" if the member is in no sample."""
    directory, slash, file_name = name.rpartition("/")
    stem, _, extension = file_name.partition(".")
    if not stem or (name[0] == "_" and _METADATA_NAME.match(name)):
        return name, ""
    return directory + slash + stem, extension.lower()


@dataclass(slots=True)
class _Sample:
    key: str
    offset: int
    fields: dict[str, Any]
    error: Exception | None = None


@dataclass(frozen=True, eq=False)
class TarSource(ShardSource):
    """The unit of a range is the byte. A range finds its first sample by skipping the others."""

    kind = "read_tar"

    def measure_file(self, path: str) -> int | None:
        return get_file_size(path, self.storage_options) or None

    def can_split_file(self, path: str) -> bool:
        return not has_compressed_suffix(path)

    def get_max_part_count(self) -> int:
        # A part reads the earlier headers of its first file, and with them most of the data.
        return len(self.ranges)

    def iter_tasks(self, file_range: FileRange, position: Any) -> Iterator[Task]:
        with open_stream(file_range.path, self.storage_options) as (stream, is_compressed):
            if is_compressed:  # The first range reads the whole file.
                if file_range.start:
                    return
                file_range = FileRange(file_range.path)
            samples = _SampleReader(stream, file_range, self.columns).iter_samples(position or 0)
            yield from map(make_completed_task, self._iter_chunks(file_range.path, samples))

    def _iter_chunks(self, path: str, samples: Iterator[tuple[_Sample, int]]) -> Iterator[Chunk]:
        elements: list[Any] = []
        errors: list[tuple[int, Exception]] = []
        byte_count = end = 0

        def make_chunk() -> Chunk:
            return Chunk(merge_errors(elements, errors), end, byte_count, len(elements))

        try:
            for sample, end in samples:
                byte_count += end - sample.offset
                try:
                    if sample.error is None:
                        elements.append(self.select_fields(sample.fields))
                    else:
                        errors.append((len(elements), sample.error))
                except KeyError as error:
                    errors.append((len(elements), _make_missing_member_error(path, sample, error)))
                if byte_count >= CHUNK_BYTES:
                    yield make_chunk()
                    elements, errors, byte_count = [], [], 0
        except Exception:
            if byte_count:
                yield make_chunk()
            raise
        if byte_count:
            yield make_chunk()


def _make_missing_member_error(path: str, sample: _Sample, error: KeyError) -> Exception:
    return InvalidArgumentError(
        f"{path}, byte {sample.offset}: the sample {sample.key!r} has no member with the extension "
        f"{error}. The members of a sample must be adjacent. If the member is optional, pass its "
        "value in defaults."
    )


class _SampleReader:
    """Groups the members of an archive, and reads those of the samples that start in a range."""

    def __init__(
        self, stream: io.BufferedReader, file_range: FileRange, extensions: tuple[str, ...] | None
    ) -> None:
        self._stream, self._extensions = stream, extensions
        self._path, self._start, stop = file_range
        self._stop = math.inf if stop is None else stop

    def iter_samples(self, offset: int) -> Iterator[tuple[_Sample, int]]:
        """Yield each sample from `offset`, with the offset of the next one.

        A corrupt header invalidates the sample that it names. If it names neither of its neighbors,
        either of them may lack a member, so it invalidates both.
        """
        sample: _Sample | None = None
        corrupt: Member | None = None
        try:
            for member in iter_members(self._stream, offset):
                key, extension = _split_name(member.name)
                if member.kind == "corrupt":
                    if sample is not None and key == sample.key:
                        sample.error = self._make_header_error(member, key)
                    else:
                        corrupt = corrupt or member
                    continue
                if member.kind == "file" and not extension:
                    continue
                if corrupt and sample is not None and key != _split_name(corrupt.name)[0]:
                    sample.error = self._make_header_error(corrupt, sample.key)
                if sample is None or key != sample.key:
                    offset = (corrupt or member).offset
                    if sample is not None and sample.offset >= self._start:
                        yield sample, offset
                    if offset >= self._stop:
                        return
                    sample = _Sample(key, offset, {"__key__": key, "__url__": self._path})
                    if corrupt:
                        sample.error = self._make_header_error(corrupt, key or corrupt.name)
                corrupt = None
                if member.kind == "end":
                    if sample.error is not None and offset >= self._start:
                        yield sample, member.offset
                elif sample.error is None and offset >= self._start:
                    self._read_member(sample, member, extension)
        except CorruptStreamError as error:
            if self._start <= offset < self._stop:
                reason = (
                    "the file is not a tar archive" if corrupt and not corrupt.offset else error
                )
                suffix = "" if sample is None else f", in or after the sample {sample.key!r}"
                raise DataLossError(f"{self._path}, byte {offset}: {reason}{suffix}.") from None

    def _read_member(self, sample: _Sample, member: Member, extension: str) -> None:
        if self._extensions is not None and extension not in self._extensions:
            return
        if member.unsupported_type is not None:
            problem = f"is {member.unsupported_type}, and only regular files can be read"
        elif extension in sample.fields:
            problem = f"repeats the extension {extension!r} in its sample"
        elif member.offset + member.size - sample.offset > MAX_SAMPLE_BYTES:
            problem = f"makes its sample larger than {MAX_SAMPLE_BYTES} bytes"
        else:
            sample.fields[extension] = read_exactly(self._stream, member.size)
            return
        sample.error = InvalidArgumentError(
            f"{self._path}, byte {member.offset}: the member {member.name!r} {problem}."
        )

    def _make_header_error(self, member: Member, key: str) -> Exception:
        return DataLossError(
            f"{self._path}, byte {member.offset}: the header is corrupt, so the sample {key!r} may "
            "be incomplete."
        )
