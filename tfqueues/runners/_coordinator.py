"""TensorFlow's `Coordinator`: a shared stop signal that records the first exception."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

from tfqueues._concurrency.threads import join_threads_blocking
from tfqueues._utils.arguments import as_seconds
from tfqueues._utils.forks import ForkGuard
from tfqueues.errors import OutOfRangeError

STOP_POLL_INTERVAL_SECONDS = 0.05


class Coordinator:
    """Lets threads ask each other to stop, and passes the first exception to `join`.

    In a forked child, every method raises `FailedPreconditionError`.

    Args:
        clean_stop_exception_types: Exception types that request a stop without being recorded.
            The default is `OutOfRangeError`.
    """

    def __init__(
        self, clean_stop_exception_types: Iterable[type[BaseException]] | None = None
    ) -> None:
        self._fork_guard = ForkGuard("The Coordinator")
        types = clean_stop_exception_types
        self._clean_stop_types = (OutOfRangeError,) if types is None else tuple(types)
        # RLock and SimpleQueue are reentrant, so that a signal handler may request a stop.
        self._lock = threading.RLock()
        self._is_stop_requested = False
        self._listeners: set[SimpleQueue[None]] = set()
        self._exception: BaseException | None = None
        self._threads: set[threading.Thread] = set()
        self._is_joined = False

    @property
    def joined(self) -> bool:
        """Whether `join` has finished waiting since the last `clear_stop`."""
        self._fork_guard.check_process()
        return self._is_joined

    def request_stop(self, ex: BaseException | tuple[Any, Any, Any] | None = None) -> None:
        """Ask the threads to stop.

        Args:
            ex: An exception, or a `sys.exc_info()` tuple, for `join` to raise. Only the first
                request records one. After `join`, this method raises the exception itself.

        Raises:
            TypeError: `ex` is not an exception, such a tuple or None.
        """
        self._fork_guard.check_process()
        error = ex[1] if isinstance(ex, tuple) and len(ex) == 3 else ex
        if error is not None and not isinstance(error, BaseException):
            raise TypeError(f"ex must be an exception or an exc_info tuple, got {ex!r}.")
        if isinstance(error, self._clean_stop_types):
            error = None
        with self._lock:
            if self._is_joined and error is not None:
                raise error
            if not self._is_stop_requested:
                self._exception = error
                self._is_stop_requested = True
                for listener in tuple(self._listeners):
                    listener.put(None)

    def should_stop(self) -> bool:
        """Return whether a stop has been requested."""
        self._fork_guard.check_process()
        return self._is_stop_requested

    def wait_for_stop(self, timeout: float | None = None) -> bool:
        """Wait until a stop is requested.

        Args:
            timeout: Maximum seconds to wait, or None for no limit.

        Returns:
            True if a stop was requested, or False if the timeout expired.

        Raises:
            InvalidArgumentError: `timeout` is negative or NaN.
            TypeError: `timeout` is not a number.
        """
        self._fork_guard.check_process()
        if timeout is not None:
            timeout = min(as_seconds(timeout, "timeout"), threading.TIMEOUT_MAX)
        return self._wait_with_listener(SimpleQueue(), timeout)

    def clear_stop(self) -> None:
        """Reset the stop request, the recorded exception and `joined`."""
        self._fork_guard.check_process()
        with self._lock:
            self._is_joined = False
            self._exception = None
            self._is_stop_requested = False

    @contextmanager
    def stop_on_exception(self) -> Iterator[None]:
        """Return a context manager that passes its block's exception to `request_stop`."""
        self._fork_guard.check_process()
        try:
            yield
        except BaseException as error:
            self.request_stop(error)

    def register_thread(self, thread: threading.Thread) -> None:
        """Make the next `join` wait for a thread.

        Args:
            thread: The thread to wait for.
        """
        self._fork_guard.check_process()
        with self._lock:
            self._threads.add(thread)

    def join(
        self,
        threads: Iterable[threading.Thread] | None = None,
        stop_grace_period_secs: float = 120,
        ignore_live_threads: bool = False,
    ) -> None:
        """Wait for the threads to end, and then raise the recorded exception, if there is one.

        Args:
            threads: Threads to wait for, in addition to the registered ones.
            stop_grace_period_secs: Maximum seconds to wait after a stop request.
            ignore_live_threads: Whether to return normally if threads outlive the grace period.

        Raises:
            RuntimeError: Threads outlived the grace period, and no exception was recorded.
        """
        self._fork_guard.check_process()
        grace_seconds = as_seconds(stop_grace_period_secs, "stop_grace_period_secs")
        with self._lock:
            all_threads = self._threads.union(threads or ())
        while not self.should_stop():
            if not join_threads_blocking(all_threads, STOP_POLL_INTERVAL_SECONDS):
                break
        live_thread_names = join_threads_blocking(all_threads, grace_seconds)
        with self._lock:
            self._is_joined = True
            self._threads = set()
        self.raise_requested_exception()
        if live_thread_names and not ignore_live_threads:
            raise RuntimeError(
                f"Still running after the stop request and stop_grace_period_secs="
                f"{grace_seconds:g}: {', '.join(live_thread_names)}."
            )

    def raise_requested_exception(self) -> None:
        """Raise the exception that `request_stop` recorded, if there is one."""
        self._fork_guard.check_process()
        if (error := self._exception) is not None:
            raise error

    def _wait_with_listener(
        self, listener: SimpleQueue[None], timeout: float | None = None
    ) -> bool:
        """Wait for a stop request or for an item in `listener`. Return False on timeout."""
        self._listeners.add(listener)
        try:
            with suppress(Empty):
                return self._is_stop_requested or listener.get(timeout=timeout) is None
            return False
        finally:
            self._listeners.discard(listener)
