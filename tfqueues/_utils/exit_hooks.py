"""Finalizers that also run when a `multiprocessing` child exits, which skips `atexit`."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

# The callbacks whose owners are alive, by process, because a forked child inherits this dict.
_callbacks_by_pid: dict[int, dict[Callable[[bool], None], None]] = {}


def register_finalizer(
    owner: object, callback: Callable[[bool], None]
) -> "weakref.finalize[Any, Any]":
    """Call `callback(has_failed)` once, when `owner` is collected or this process exits.

    `has_failed` is true if an uncaught exception is ending the process. `callback` must hold no
    reference to `owner`. A forked child never calls it. The returned function calls it early.
    Setting its `atexit` to false defers the call at exit until every `atexit` handler has run.
    """
    pid = os.getpid()
    if pid not in _callbacks_by_pid and multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _exit_child, (sys.exception(),), exitpriority=-1000)
    _callbacks_by_pid.setdefault(pid, {})[callback] = None
    return weakref.finalize(owner, _finalize, callback)


def _finalize(callback: Callable[[bool], None]) -> None:
    # The interpreter sets `last_value` for an uncaught exception, and `ps1` if it is interactive.
    has_uncaught_exception = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    is_exiting = not threading.main_thread().is_alive()
    _call_once(callback, is_exiting and has_uncaught_exception)


class _LastExitHook:
    """`atexit` releases the arguments of its handlers only after it has called all of them."""

    def __del__(self) -> None:
        with ExitStack() as stack:  # An exception from one callback does not skip the others.
            for callback in list(_callbacks_by_pid.get(os.getpid(), ())):
                stack.callback(_finalize, callback)


atexit.register(id, _LastExitHook())


def _exit_child(earlier_error: BaseException | None) -> None:
    """Run the callbacks. `earlier_error` may be one that the parent was handling at the fork."""
    error = sys.exception()
    has_failed = error is not earlier_error and isinstance(error, Exception | KeyboardInterrupt)
    # Join the non-daemon threads, which may use the owners. `multiprocessing` does so only later.
    threading._shutdown()  # type: ignore[attr-defined]
    for callback in list(_callbacks_by_pid[os.getpid()]):
        _call_once(callback, has_failed)


def _call_once(callback: Callable[[bool], None], has_failed: bool) -> None:
    try:
        del _callbacks_by_pid[os.getpid()][callback]
    except KeyError:
        return
    callback(has_failed)
