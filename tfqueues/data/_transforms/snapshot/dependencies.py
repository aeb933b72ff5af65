"""Tracks the files and directories that a pipeline accesses while its snapshot is written.

An audit hook records what Python opens and lists. Native code raises no audit event, so its files
are inferred from the paths in the arguments of `map` functions, and from path templates.
"""

import functools
import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfqueues._specs.tree import get_leaves
from tfqueues._utils.code_references import is_installed
from tfqueues.data._transforms.snapshot.file_stamps import (
    MAX_PATH_LENGTH,
    Dependency,
    DependencyKind,
    get_dependency_stamp,
    is_generated_file,
    matches_pattern,
)

_EVENT_KINDS: dict[str, DependencyKind] = {
    "open": "file",
    "sqlite3.connect": "file",
    "os.listdir": "directory",
    "os.scandir": "directory",
}
_SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/")
_SHARED_MEMORY_DIRECTORY = "/dev/shm/"

# The audit hook copies this set instead of locking, as a forked child could inherit a held lock.
_active_trackers: set["DependencyTracker"] = set()


class _ThreadState(threading.local):
    is_recording = False


_thread_state = _ThreadState()


class DependencyTracker:
    """Records file accesses on every thread, except those made by the consumer's own code.

    Stages and user functions may run on any thread, and a spurious dependency only costs a rewrite.
    """

    def __init__(self, tracks_directories: bool) -> None:
        self.reading_thread_id: int | None = None
        """The thread that is now inside the upstream stages, if any."""
        self._consumer_thread_ids = {threading.get_ident(), threading.main_thread().ident}
        self._tracks_directories = tracks_directories
        # The first access decides. None marks a file that the pipeline created, which is no input.
        self._stamps: dict[tuple[DependencyKind, str], str | None] = {}
        self._journal: Any = None
        self._journal_lock = threading.Lock()

    def start_tracking(self) -> None:
        _install_audit_hook()
        _active_trackers.add(self)

    def stop_tracking(self) -> None:
        _active_trackers.discard(self)

    def is_tracking_thread(self, thread_id: int) -> bool:
        return thread_id == self.reading_thread_id or thread_id not in self._consumer_thread_ids

    def record_access(self, kind: DependencyKind, path: str, is_output: bool = False) -> None:
        is_tracked = self._tracks_directories or kind not in ("directory", "pattern")
        if is_tracked and (kind, path) not in self._stamps:
            self._store_stamp(kind, path, None if is_output else get_dependency_stamp(kind, path))

    def _store_stamp(self, kind: DependencyKind, path: str, stamp: str | None) -> None:
        self._stamps.setdefault((kind, path), stamp)

    def add_dependencies(self, dependencies: Iterable[Dependency]) -> None:
        for dependency in dependencies:
            self._store_stamp(*dependency)

    def get_dependencies(self) -> list[Dependency]:
        if self._journal is not None:
            self._journal.seek(0)
            self.add_dependencies(map(json.loads, self._journal))
        stamps = dict(self._stamps)
        outputs = [path for (_, path), stamp in stamps.items() if stamp is None]
        return [
            (kind, path, stamp)
            for (kind, path), stamp in stamps.items()
            if stamp is not None
            and not (kind == "pattern" and any(matches_pattern(output, path) for output in outputs))
        ]

    def wrap_function(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return _TrackedFunction(fn, self)

    def close(self) -> None:
        self.stop_tracking()
        if self._journal is not None:
            self._journal.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a tracker for a worker process, which reports through a temporary file."""
        with self._journal_lock:
            if self._journal is None:
                self._journal = tempfile.NamedTemporaryFile("r", prefix="tfqueues-")  # noqa: SIM115
        return _WorkerTracker, (self._tracks_directories, self._journal.name)


class _WorkerTracker(DependencyTracker):
    def __init__(self, tracks_directories: bool, journal_path: str) -> None:
        super().__init__(tracks_directories)
        self._journal_path = journal_path
        self._consumer_thread_ids.clear()

    def _store_stamp(self, kind: DependencyKind, path: str, stamp: str | None) -> None:
        super()._store_stamp(kind, path, stamp)
        # The journal does not exist after the iteration ends, or on another machine.
        with suppress(FileNotFoundError):
            descriptor = os.open(self._journal_path, os.O_WRONLY | os.O_APPEND)
            with open(descriptor, "w") as journal:
                journal.write(json.dumps([kind, path, stamp]) + "\n")


@dataclass(frozen=True)
class _TrackedFunction:
    fn: Callable[..., Any]
    tracker: DependencyTracker

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracker = self.tracker
        is_in_worker = isinstance(tracker, _WorkerTracker)
        if is_in_worker:
            tracker.start_tracking()
        try:
            if tracker in _active_trackers:
                for path in _iter_file_paths(args):
                    _record_path([tracker], "file", path)
            return self.fn(*args, **kwargs)
        finally:
            if is_in_worker:
                tracker.stop_tracking()


def _iter_file_paths(arguments: tuple[Any, ...]) -> Iterator[str]:
    for leaf in get_leaves(arguments):
        is_string_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU"
        for value in leaf.flat if is_string_array else [leaf]:
            if isinstance(value, str | bytes | os.PathLike):
                path = os.fspath(value)
                if len(path) <= MAX_PATH_LENGTH and os.path.isfile(path):
                    yield os.fsdecode(path)


@functools.cache
def _install_audit_hook() -> None:
    """Install the hook once. It cannot be removed, so this waits until a snapshot is written."""
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENT_KINDS or not _active_trackers or _thread_state.is_recording:
        return
    path = "." if arguments[0] is None else arguments[0]
    caller = sys._getframe().f_back
    is_import = caller is not None and "importlib" in caller.f_code.co_filename
    if is_import or not isinstance(path, str | bytes | os.PathLike):
        return
    thread_id = threading.get_ident()
    trackers = [
        tracker for tracker in _active_trackers.copy() if tracker.is_tracking_thread(thread_id)
    ]
    flags = arguments[2] if event == "open" else 0
    is_output = bool(flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND))
    _record_path(trackers, _EVENT_KINDS[event], os.fsdecode(path), is_output)


def _record_path(
    trackers: list[DependencyTracker], kind: DependencyKind, path: str, is_output: bool = False
) -> None:
    is_system_file = path.startswith(_SYSTEM_DIRECTORIES) and not path.startswith(
        _SHARED_MEMORY_DIRECTORY
    )
    if is_system_file or is_generated_file(path) or "://" in path or "\0" in path:
        return
    _thread_state.is_recording = True
    try:
        # `tempfile` opens the directory itself. A package's version identifies its files.
        if not (kind == "file" and os.path.isdir(path)) and not is_installed(os.path.dirname(path)):
            for tracker in trackers:
                tracker.record_access(kind, path, is_output)
    finally:
        _thread_state.is_recording = False
