"""The stage of `list_files`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfqueues.data._pipeline.blocks import BLOCK_LENGTH, ColumnarBlock, ElementBlock
from tfqueues.data._pipeline.context import Context, SeedState
from tfqueues.data._pipeline.stage import Cursor, Stage
from tfqueues.records._files import Patterns, StorageOptions, get_file_stamp, matching_files


def make_list_files_stage(
    file_pattern: Patterns,
    shuffle: bool | None = None,
    seed: int | None = None,
    storage_options: StorageOptions = None,
) -> Stage:
    """Return a stage of the paths that match now, shuffled unless `shuffle` is False."""
    paths = tuple(dict.fromkeys(matching_files(file_pattern, storage_options)))
    random = SeedState(seed) if shuffle is None or shuffle else None
    return FileNames(paths, storage_options, random)


@dataclass(frozen=True, eq=False)
class FileNames(Stage):
    """A source of file paths. With `random`, each iteration has a different order."""

    kind = "list_files"
    tuning_fields = ("storage_options",)
    paths: tuple[str, ...]
    storage_options: StorageOptions
    random: SeedState | None = None

    def open(self, context: Context) -> Cursor:
        names = np.array(self.paths, object)
        if self.random is not None:
            context.make_rng(self.random).shuffle(names)
        return FileNamesCursor(names)

    def cardinality(self) -> int:
        return len(self.paths)

    def get_read_ahead_count(self) -> int:
        return BLOCK_LENGTH

    def list_input_files(self) -> tuple[str, ...]:
        return self.paths

    def shard_files(self, count: int, index: int) -> Stage | None:
        return replace(self, paths=self.paths[index::count]) if len(self.paths) >= count else None

    def get_settings(self) -> dict[str, Any]:
        # A state does not apply to files that have been rewritten.
        stamps = [get_file_stamp(path, self.storage_options) for path in self.paths]
        return {**super().get_settings(), "sizes and times": stamps}


class FileNamesCursor(Cursor):
    state_attributes = ("position",)

    def __init__(self, names: np.ndarray[Any, Any]) -> None:
        self.names = names
        self.position = 0

    def read(self, limit: int) -> ElementBlock:
        names = self.names[self.position : self.position + limit]
        self.position += len(names)
        return ColumnarBlock(names, len(names))
