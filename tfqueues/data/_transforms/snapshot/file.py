"""The snapshot file: an archive of consecutive parts of the elements, and a JSON summary.

A part's values are single elements and nested structures of columns, followed by the list of their
lengths, in which 0 marks a single element.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfqueues.checkpoints._archive import ArchiveFormat, create_archive, open_archive
from tfqueues.checkpoints._decoding import read_trees
from tfqueues.checkpoints._encoding import TreeWriter
from tfqueues.data._pipeline.blocks import ColumnarBlock, ElementBlock
from tfqueues.data._transforms.snapshot.file_stamps import Dependency

SNAPSHOT_FORMAT = ArchiveFormat("tfqueues snapshot", version=1)
PART_BYTES = 1 << 23
_SUMMARY_NAME = "summary.json"


class _WriteAborted(BaseException):
    """Raised inside the context that writes a file, so that the file is not created."""


class SnapshotWriter:
    """Writes a snapshot, which appears at `path` only on `commit`."""

    def __init__(self, path: Path, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._exit_stack = contextlib.ExitStack()
        self._archive = self._exit_stack.enter_context(create_archive(path, SNAPSHOT_FORMAT))
        self._part_lengths: list[int] = []
        self._begin_part()

    def _begin_part(self) -> None:
        self._part_writer = TreeWriter(self._archive, f"part-{len(self._part_lengths)}")
        self._block_lengths: list[int] = []

    def _end_part(self) -> None:
        self._part_lengths.append(sum(length or 1 for length in self._block_lengths))
        self._part_writer.add(self._block_lengths, "")
        self._part_writer.finish()
        self._begin_part()

    def write_block(self, block: ElementBlock) -> None:
        pairs = (
            [(block.arrays, len(block))]
            if isinstance(block, ColumnarBlock)
            else [(element, 0) for element in block]
        )
        for value, length in pairs:
            self._part_writer.add(value, "element")
            self._block_lengths.append(length)
            if self._part_writer.size >= PART_BYTES:
                self._end_part()

    def commit(
        self, sources: dict[str, str], dependencies: list[Dependency], versions: Sequence[str]
    ) -> None:
        """Finish the file. The arguments are the inputs that the fingerprint's name omits."""
        with self._exit_stack:
            if self._block_lengths:
                self._end_part()
            # An unseeded pipeline writes different elements each time, with one fingerprint.
            file_id = os.urandom(16).hex()
            summary = {
                "fingerprint": self._fingerprint,
                "id": file_id,
                "counts": self._part_lengths,
            }
            inputs = {"sources": sources, "dependencies": dependencies, "versions": versions}
            self._archive.write_json(_SUMMARY_NAME, {**summary, **inputs})

    def abort(self) -> None:
        with contextlib.suppress(_WriteAborted), self._exit_stack:
            raise _WriteAborted


class SnapshotReader:
    """Reads a snapshot. The file stays open, so replacing it does not affect this reader."""

    def __init__(self, path: Path) -> None:
        with contextlib.ExitStack() as exit_stack:
            self._archive = exit_stack.enter_context(open_archive(path, SNAPSHOT_FORMAT))
            summary = self._archive.read_json(_SUMMARY_NAME)
            self.fingerprint: str = summary["fingerprint"]
            self.file_id: str = summary["id"]
            self.part_lengths: list[int] = summary["counts"]
            self.sources: dict[str, str] = summary["sources"]
            self.dependencies: list[Dependency] = summary.get("dependencies", [])
            self.versions: list[str] | None = summary.get("versions")
            self._exit_stack = exit_stack.pop_all()

    def read_part(self, part_index: int) -> list[ElementBlock]:
        """Return the blocks of one part. An error closes the reader."""
        blocks: list[ElementBlock] = []
        with self._exit_stack as exit_stack:
            *values, lengths = read_trees(self._archive, f"part-{part_index}")
            for value, length in zip(values, lengths, strict=True):
                last_block: Any = blocks[-1] if blocks else None
                if length:
                    blocks.append(ColumnarBlock(value, length))
                elif isinstance(last_block, list):
                    last_block.append(value)
                else:
                    blocks.append([value])
            self._exit_stack = exit_stack.pop_all()
        return blocks

    def close(self) -> None:
        self._exit_stack.close()
