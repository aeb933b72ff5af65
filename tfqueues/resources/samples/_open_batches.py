"""The batches that the current thread or async task has used, and has not finished or released.

The rows of a freed batch return to their task, so a loop that never finishes its batches would
receive the same rows forever. Its next take raises an error instead. A batch counts only from its
first use, since Ctrl-C or a cancellation can free one that its caller never received.
"""

import os
import weakref
from collections.abc import Hashable
from contextlib import suppress
from contextvars import ContextVar, Token

from tfqueues.errors import FailedPreconditionError

TaskId = tuple[Hashable, str]
"""A value that identifies the store, and the name of the task."""

# Only the most recent batches are tracked, so that a take needs constant time.
_MAX_TRACKED_BATCHES = 16

_uses: ContextVar[tuple["BatchUse", ...]] = ContextVar("tfqueues.batch_uses", default=())
_context_probe: ContextVar[None] = ContextVar("tfqueues.context_probe")
os.register_at_fork(after_in_child=lambda: _uses.set(()))


class BatchUse:
    """A weak reference to a batch, and the context that has used it."""

    def __init__(self, task_id: TaskId, batch: object) -> None:
        self.task_id, self.reference, self.is_open = task_id, weakref.ref(batch), True
        self._token: Token[None] | None = _context_probe.set(None)

    def close(self) -> None:
        self.is_open, self._token = False, None  # The token would keep its context alive.

    def is_in_current_context(self) -> bool:
        """Return False in a context that inherited this object, such as that of a child task."""
        if (token := self._token) is not None:
            with suppress(ValueError, RuntimeError):  # Only its own context accepts a token, once.
                _context_probe.reset(token)
                self._token = _context_probe.set(None)
                return True
        return False


def track_batch(task_id: TaskId, batch: object) -> BatchUse:
    """Record that the current thread or async task uses `batch`."""
    new_use = BatchUse(task_id, batch)
    _uses.set((new_use, *[use for use in _uses.get() if use.is_open])[:_MAX_TRACKED_BATCHES])
    return new_use


def check_open_batches(display_name: str, task_id: TaskId) -> bool:
    """Return whether the caller holds a batch of the task. Raise once if it has freed any."""
    holds_batch = has_freed_batch = False
    for use in _uses.get():
        if use.task_id != task_id:
            continue
        if use.reference() is not None:
            holds_batch |= use.is_open and use.is_in_current_context()
        elif use.is_open:
            use.close()
            has_freed_batch = True
    if has_freed_batch:
        raise FailedPreconditionError(
            f"{display_name}: an earlier batch of the task {task_id[1]!r} was freed unfinished, so "
            "its rows have returned to the task. Use `with store.take_samples(...) as batch:`, or "
            "call batch.finish() or batch.release()."
        )
    return holds_batch
