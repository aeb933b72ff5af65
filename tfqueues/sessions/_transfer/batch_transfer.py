"""Handles for a staged batch whose copies to a device may still be running."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class BatchTransfer:
    """A staged batch with no pending copy, as on the CPU."""

    __slots__ = ("staged_batch",)

    def __init__(self, staged_batch: Any) -> None:
        self.staged_batch = staged_batch

    def finish(self) -> Any:
        """Wait for the pending copies, and return the staged batch."""
        return self.staged_batch


class DeviceTransfer(BatchTransfer):
    """A batch that is being copied to a device.

    The transfer references the host arrays until no copy reads them, so that their queue does not
    reuse their slabs.

    Attributes:
        fences: Functions that block until the copies have finished reading host memory.
        event_waits: Functions that each thread calls before it uses the batch. See
            `DeviceCopier.record_event`.
        has_engine_tensors: Whether the source supplied a tensor of the engine.
        reads_source_memory: Whether a copy reads memory that the source may overwrite with the
            next batch.
    """

    def __init__(self, host_batches: Any) -> None:
        self.staged_batch = None
        self._host_batches = host_batches
        self._lock = threading.RLock()  # On Python 3.14, Ctrl-C can leave the lock held.
        self.fences: list[Callable[[], object]] = []
        self.event_waits: list[Callable[[], object]] = []
        self.has_engine_tensors = False
        self.reads_source_memory = False

    def finish(self) -> Any:
        # The lock is needed because a step may donate the tensors that a fence waits for.
        with self._lock:
            while self.fences:
                self.fences[-1]()
                self.fences.pop()
            self._host_batches = None
        return self.staged_batch

    def __del__(self) -> None:
        with suppress(Exception):  # The batch has no consumer that could handle an error.
            self.finish()
