"""Detecting that a Python object was inherited through `fork`.

A child process has a copy of the object, but none of its threads, and its locks may be held
forever. The kernels' `Resource` makes the same check in compiled code.
"""

import os
import threading

from tfqueues.errors import FailedPreconditionError

_fork_count = 0


def _count_fork() -> None:
    global _fork_count
    _fork_count += 1


os.register_at_fork(after_in_child=_count_fork)


class ForkGuard:
    """Records the process that created the object named `display_name`."""

    __slots__ = ("_display_name", "_fork_count")

    def __init__(self, display_name: str) -> None:
        self._display_name = display_name
        self._fork_count = _fork_count

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the creating process. Finalizers then do nothing."""
        return self._fork_count != _fork_count

    def check_process(self) -> None:
        """Raise `FailedPreconditionError` in a forked process. Call it before taking a lock."""
        if self._fork_count != _fork_count:
            raise FailedPreconditionError(
                f"{self._display_name} was inherited through a fork, and works only in the "
                "process that created it. Create a new one in this process."
            )


class ProcessLock:
    """A module's reentrant lock. In a forked child, `current` is a new lock that is not held."""

    def __init__(self) -> None:
        self._replace_lock()
        os.register_at_fork(after_in_child=self._replace_lock)

    def _replace_lock(self) -> None:
        self.current = threading.RLock()
