"""The stages of `read_image_directory`."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfqueues.data._images.files import ImageFiles
from tfqueues.data._pipeline.blocks import ColumnarBlock, ElementBlock
from tfqueues.data._pipeline.context import Context, SeedState
from tfqueues.data._pipeline.signature import sample_rows
from tfqueues.data._pipeline.stage import Cursor, ReadResult, Stage, TransformCursor
from tfqueues.data._sources.memory import Range, Reordering, RowLookup
from tfqueues.data._transforms.select import Shard
from tfqueues.data._transforms.shuffle import Shuffle
from tfqueues.records._files import StorageOptions

# The stages that yield the same samples whether a shuffle precedes or follows them.
_ORDER_INDEPENDENT_KINDS = ("decode_images", "map", "filter", "ignore_errors", "prefetch")


@dataclass(frozen=True, eq=False)
class ImageDirectory(Stage):
    """A source of encoded images and labels, which `fuse` turns into a `FileLookup`."""

    kind = "read_image_directory"
    files: ImageFiles
    labels: NDArray[np.int64]

    @property
    def storage_options(self) -> StorageOptions:
        return self.files.directory.storage_options

    def cardinality(self) -> int:
        return len(self.labels)

    def list_input_files(self) -> Sequence[str]:
        return list(map(self.files.get_path, range(len(self.labels))))

    def shard_files(self, count: int, index: int) -> Stage | None:
        return Shard(self, index, None, count) if len(self.labels) >= count else None

    def get_settings(self) -> dict[str, Any]:
        # The settings omit the directory's path and the files' times, so that a state is valid for
        # a copy of the directory on another machine.
        names = self.files.names
        digest = hashlib.sha256(os.fsencode("\0".join(names)) + self.labels.tobytes())
        return {
            "length": len(names),
            "names and labels": digest.hexdigest()[:12],
            "sizes": list(map(self.files.directory.get_file_size, sample_rows(names))),
        }

    def fuse(self) -> Stage:
        count = len(self.labels)
        rows = ColumnarBlock(self.labels, count)
        return FileLookup(Range(range(count)), rows, self.files, label=self.label)


@dataclass(frozen=True, eq=False)
class FileLookup(RowLookup):
    """Reads the files whose indices its input yields. `rows` contains the labels."""

    kind = "read_image_directory"
    files: ImageFiles
    defers_reads: bool = False
    """Whether to yield a file's index instead of its bytes, for the next stage to read."""

    def open(self, context: Context) -> Cursor:
        return FileLookupCursor(self, context)

    def get_read_ahead_count(self) -> int:
        return 1


class FileLookupCursor(TransformCursor):
    def __init__(self, stage: FileLookup, context: Context) -> None:
        super().__init__(stage, context)
        assert isinstance(stage.rows, ColumnarBlock)
        self._labels = stage.rows.arrays
        self._get_image = int if stage.defers_reads else stage.files.read_file

    def read(self, limit: int) -> ReadResult:
        parts: list[ElementBlock | Exception] = []
        elements: list[Any] = []
        for index in self.input.read(limit):
            try:
                image = self._get_image(index)
            except Exception as error:
                parts += elements, error
                elements = []
            else:
                elements.append({"image": image, "label": self._labels.item(index)})
        return (*parts, elements) if parts else elements


def shuffle_image_files(stage: Stage, buffer_size: int, random: SeedState) -> Stage | None:
    """Return `stage` with a full shuffle of its file indices, or None if it has no such indices.

    An image directory is sorted by class, so a buffer of `buffer_size` elements would give batches
    of a few classes. A buffer of indices can hold the whole directory.
    """
    if stage.kind in _ORDER_INDEPENDENT_KINDS:
        shuffled = shuffle_image_files(stage.inputs[0], buffer_size, random)
        return shuffled and stage.with_inputs([shuffled])
    source = stage
    while isinstance(source, Reordering):
        source = source.input
    if not isinstance(source, ImageDirectory) or buffer_size == 1:
        return None
    return Shuffle(stage, max(buffer_size, source.cardinality()), random)
