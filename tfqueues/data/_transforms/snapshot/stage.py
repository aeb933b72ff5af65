"""`snapshot` and `cache(filename)`: a complete iteration writes a file, which later ones read."""

import os
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

from tfqueues.checkpoints._archive import FilePath
from tfqueues.data._pipeline.blocks import ElementBlock
from tfqueues.data._pipeline.context import Context, IterationCancelled
from tfqueues.data._pipeline.stage import (
    Cursor,
    OwningCursor,
    ReadResult,
    Stage,
    StageReader,
    Transform,
)
from tfqueues.data._transforms.snapshot.dependencies import DependencyTracker
from tfqueues.data._transforms.snapshot.file import SnapshotReader, SnapshotWriter
from tfqueues.data._transforms.snapshot.file_stamps import (
    SNAPSHOT_SUFFIX,
    are_dependencies_unchanged,
    are_stamps_unchanged,
    compute_stamp,
    get_http_validator,
    is_http_url,
)
from tfqueues.data._transforms.snapshot.fingerprint import Fingerprint, compute_fingerprint
from tfqueues.errors import DataLossError, InvalidArgumentError

_MIN_BLOCK_LENGTH = 32


def as_local_path(path: FilePath) -> Path:
    name = os.fsdecode(path)
    if not name or "://" in name:
        raise InvalidArgumentError(f"A snapshot needs a local path, got {name!r}.")
    return Path(name).absolute()


@dataclass(frozen=True, eq=False)
class Snapshot(Transform):
    kind = "snapshot"
    tuning_fields = ("path", "aliases")
    shardable = True
    path: Path
    key: str | None
    aliases: dict[Fingerprint, Fingerprint] = field(default_factory=dict)
    """Maps the fingerprint after an iteration, as changed by a counter, to the initial one."""

    def open(self, context: Context) -> Cursor:
        # With an empty key, the input yields the same elements in every iteration and epoch.
        return SnapshotCursor(self, replace(context, key=()))

    def cardinality(self) -> int:
        return self.input.cardinality()

    def rebuild_on(self, other: Stage) -> Stage:
        return replace(self, input=other, aliases={})

    def get_file_path(self, fingerprint: Fingerprint) -> Path:
        """Return a path without the file stamps, so that a changed source replaces the file."""
        return self.path / f"{fingerprint.values_digest[:32]}{SNAPSHOT_SUFFIX}"


@dataclass(frozen=True, eq=False)
class FileCache(Snapshot):
    kind = "cache"
    shardable = False  # The shards would overwrite each other's file.

    def get_file_path(self, fingerprint: Fingerprint) -> Path:
        return Path(f"{self.path}{SNAPSHOT_SUFFIX}")


class _InnerSourceRecorder:
    """Records the source files that are known only at run time, such as those of inner datasets."""

    def __init__(self, pipeline: Stage, tracker: DependencyTracker) -> None:
        self._tracker = tracker
        self._known_paths = {path for stage in pipeline.walk() for path in stage.list_input_files()}
        self.stamps: dict[str, str] = {}

    def record_file(self, path: str, storage_options: Any) -> None:
        if path not in self._known_paths and path not in self.stamps:
            self.stamps[path] = compute_stamp(path, storage_options)
            if is_http_url(path):
                validator = get_http_validator(path, storage_options)
                self._tracker.add_dependencies([("url", path, validator)])


class SnapshotCursor(OwningCursor):
    state_attributes = ("input", "file_id", "replayed_count")
    state_keys: ClassVar[Mapping[str, str]] = {"file_id": "identity", "replayed_count": "given"}

    def __init__(self, stage: Snapshot, context: Context) -> None:
        super().__init__()
        self._stage, self._cancellation_token = stage, context.cancellation_token
        self._tracker = DependencyTracker(tracks_directories=stage.key is None)
        self._sources = _InnerSourceRecorder(stage.input, self._tracker)
        self._outer_trackers = context.options.get("dependency_trackers", ())
        self._outer_callbacks = callbacks = context.options.get("file_callbacks", ())
        wrappers = context.options.get("function_wrappers", ())
        input_context = context.with_options(
            file_callbacks=(*callbacks, self._sources.record_file),
            dependency_trackers=(*self._outer_trackers, self._tracker),
            function_wrappers=(*wrappers, self._tracker.wrap_function),
        )
        self.input = StageReader(stage.input, input_context)
        self.file_id: str | None = None
        """The id of the file that the cursor reads, or None if it reads the input."""
        self.replayed_count = 0
        self._initial_fingerprint: Fingerprint | None = None
        self._is_started = self._has_failed = False
        self._reader: SnapshotReader | None = None
        self._writer: SnapshotWriter | None = None
        self._blocks: deque[ElementBlock] = deque()
        self._next_part_index = self._part_start = 0

    def read_locked(self, limit: int) -> ReadResult:
        if self._has_failed:
            return []
        try:
            if not self._is_started:
                self._open_or_create_file()
            if self._reader is not None:
                return self._replay_block(self._reader, limit)
        except Exception as error:
            self._has_failed = True
            if isinstance(error, DataLossError):
                error.add_note("If this is a snapshot, delete it. The next iteration rewrites it.")
            raise
        return self._record_block(limit)

    def _open_or_create_file(self) -> None:
        self._is_started = True
        if self.file_id is not None:
            self._reopen_file()
        elif not self.input.position:  # A resumed iteration lacks the first elements.
            self._initial_fingerprint = fingerprint = self._compute_fingerprint()
            if self._open_matching_file(fingerprint):
                return
            path = self._stage.get_file_path(fingerprint)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = SnapshotWriter(path, fingerprint.name)
            for pattern in fingerprint.patterns:
                self._tracker.record_access("pattern", pattern)
            self._tracker.start_tracking()

    def _compute_fingerprint(self) -> Fingerprint:
        return compute_fingerprint(self._stage.input, self._stage.key)

    def _open_matching_file(self, fingerprint: Fingerprint) -> bool:
        """Open the file for `fingerprint` or its alias, and return whether there is one."""
        alias = self._stage.aliases.get(fingerprint, fingerprint)
        return self._try_open_file(alias) or self._try_open_file(fingerprint)

    def _try_open_file(self, expected: Fingerprint) -> bool:
        if not (path := self._stage.get_file_path(expected)).exists():
            return False
        reader = SnapshotReader(path)
        if (
            reader.fingerprint == expected.name
            and self.file_id in (None, reader.file_id)
            and reader.versions in (None, list(expected.versions))
            and are_stamps_unchanged(reader.sources)
            and are_dependencies_unchanged(reader.dependencies)
        ):
            self._reader, self.file_id = reader, reader.file_id
            for callback, source in product(self._outer_callbacks, reader.sources):
                callback(source, None)
            for tracker in self._outer_trackers:
                tracker.add_dependencies(reader.dependencies)
            return True
        reader.close()
        return False

    def _reopen_file(self) -> None:
        if not self._open_matching_file(self._compute_fingerprint()):
            raise InvalidArgumentError(
                f"The state was reading a snapshot at {self._stage.path}. That snapshot has "
                "since been deleted or rewritten, or the pipeline has changed."
            )

    def _replay_block(self, reader: SnapshotReader, limit: int) -> ElementBlock:
        while not self._blocks:
            if self._next_part_index == len(reader.part_lengths):
                return []
            part_index, skip_count = self._next_part_index, self.replayed_count - self._part_start
            if skip_count < reader.part_lengths[part_index]:
                for block in reader.read_part(part_index):
                    if skip_count < len(block):
                        self._blocks.append(block[skip_count:] if skip_count > 0 else block)
                    skip_count -= len(block)
            self._next_part_index, self._part_start = (
                part_index + 1,
                self._part_start + reader.part_lengths[part_index],
            )
        # Elements beyond `limit` are buffered by the reader, and so become part of a state.
        block, limit = self._blocks.popleft(), max(limit, _MIN_BLOCK_LENGTH)
        if len(block) > limit:
            self._blocks.extendleft(
                block[start : start + limit] for start in reversed(range(limit, len(block), limit))
            )
            block = block[:limit]
        self.replayed_count += len(block)
        return block

    def _record_block(self, limit: int) -> ReadResult:
        block: ElementBlock = []
        try:
            block = self._read_input(limit)
            if self._writer is not None and block:
                self._writer.write_block(block)
            elif self._writer is not None:
                self._commit_file(self._writer)
        except BaseException as error:
            # Abort the file, or later iterations would silently omit the failed element.
            self.release()
            if block and isinstance(error, Exception):
                return error, block
            raise
        return block

    def _read_input(self, limit: int) -> ElementBlock:
        self._tracker.reading_thread_id = threading.get_ident()
        try:
            return self.input.read(limit)
        finally:
            self._tracker.reading_thread_id = None

    def _commit_file(self, writer: SnapshotWriter) -> None:
        if (
            self.is_closed or self._cancellation_token.is_stopped
        ):  # Closing may have ended the input.
            raise IterationCancelled
        self._tracker.stop_tracking()
        initial, final = self._initial_fingerprint, self._compute_fingerprint()
        assert initial is not None
        dependencies = self._tracker.get_dependencies()
        writer.commit(dict(self._sources.stamps), dependencies, initial.versions)
        self._stage.aliases.clear()
        if initial.files_digest == final.files_digest:
            self._stage.aliases[final] = initial

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.file_id is not None:
            self._reopen_file()
            self.release()

    def release(self) -> None:
        reader, writer, self._reader, self._writer = self._reader, self._writer, None, None
        self._tracker.close()
        if reader is not None:
            reader.close()
        if writer is not None:
            writer.abort()
