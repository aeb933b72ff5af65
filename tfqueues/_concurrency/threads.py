"""Worker threads that can be stopped in any tfqueues wait, and that stop at program exit."""

import atexit
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Protocol

from tfqueues._concurrency.thread_settings import bind_thread_settings
from tfqueues._kernels.waiting.sleeper import ThreadSleeper
from tfqueues._specs.statistics import thread_names

# How long to wait for workers that are in user code, at program exit or after an exception.
SHORT_GRACE_SECONDS = 1.0


class ThreadLike(Protocol):
    @property
    def name(self) -> str: ...
    def is_alive(self) -> bool: ...


class Stoppable(ThreadLike, Protocol):
    def start(self) -> None: ...
    def stop(self) -> None: ...


class WorkerThread(threading.Thread):
    """A thread whose waits on resources can be cancelled.

    Args:
        target: The function that the thread runs.
        on_stop: Called before the waits are cancelled, so that `target` can tell the cancellation
            from a failure. It may be called more than once.
        name: Name of the thread.
        daemon: Whether it is a daemon thread.
        inherit_settings: Whether `target` runs with the engine settings of the constructing
            thread. A thread that serves several callers binds each call separately instead.
    """

    def __init__(
        self,
        target: Callable[[], None],
        on_stop: Callable[[], None],
        name: str,
        daemon: bool = True,
        *,
        inherit_settings: bool = True,
    ) -> None:
        target = bind_thread_settings(target) if inherit_settings else target
        super().__init__(target=target, name=name, daemon=daemon)
        self._on_stop = on_stop
        self._sleeper = ThreadSleeper()

    def run(self) -> None:
        self._sleeper.bind_to_thread()
        thread_names[threading.get_ident()] = self.name
        super().run()

    def stop(self) -> None:
        """Make the thread's current wait, and all of its later waits, raise `CancelledError`."""
        self._on_stop()
        self._sleeper.stop()


def iter_backoff_delays(threads: Collection[ThreadLike], timeout: float) -> Iterator[float]:
    """Yield increasing seconds to sleep, until `threads` have ended or `timeout` has expired."""
    # Before Python 3.13, Ctrl-C in `Thread.join` marks a running thread as ended.
    deadline, delay = time.monotonic() + timeout, 20e-6
    while _list_live_thread_names(threads) and time.monotonic() < deadline:
        yield delay
        delay = min(2 * delay, 0.01)


def join_threads_blocking(threads: Collection[ThreadLike], timeout: float) -> list[str]:
    """Wait up to `timeout` seconds in total. Return the names of the threads that are alive."""
    for delay in iter_backoff_delays(threads, timeout):
        time.sleep(delay)
    return _list_live_thread_names(threads)


def _list_live_thread_names(threads: Collection[ThreadLike]) -> list[str]:
    current_thread = threading.current_thread()
    return [thread.name for thread in threads if thread is not current_thread and thread.is_alive()]


@atexit.register
def _stop_workers() -> None:
    # A daemon thread that is still in native code when the interpreter ends can abort the process.
    workers = [thread for thread in threading.enumerate() if isinstance(thread, WorkerThread)]
    for worker in workers:
        worker._on_stop()
    for worker in workers:
        worker.stop()
    join_threads_blocking(workers, SHORT_GRACE_SECONDS)
