"""An executor whose calls can be cancelled while they wait on a resource.

`ThreadPoolExecutor` cannot cancel a blocked call, and it joins its threads at exit.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from tfqueues._concurrency.thread_settings import bind_thread_settings
from tfqueues._concurrency.threads import Stoppable, WorkerThread
from tfqueues._kernels.waiting.primitives import Event
from tfqueues._kernels.waiting.sleeper import ThreadSleeper
from tfqueues.errors import CancelledError


class CallFuture:
    """The pending outcome of a call. A cancelled wait for the outcome can be repeated.

    Attributes:
        done: Set when the call has returned, raised or been skipped. Async code awaits this event.
    """

    def __init__(self, function: Callable[[], Any], on_stop: Callable[[], None] | None) -> None:
        self.done = Event()
        self._function: Callable[[], Any] | None = bind_thread_settings(function)
        self._on_stop = on_stop
        self._sleeper = ThreadSleeper()
        self._is_cancelled = False
        self._result: Any = None
        self._error: BaseException | None = None

    def cancel(self) -> None:
        """Skip the call, unless it has started."""
        self._is_cancelled = True

    def stop(self) -> None:
        """Make the call's current wait, and all of its later waits, raise `CancelledError`."""
        if self._on_stop is not None:
            self._on_stop()
        self._sleeper.stop()

    def join(self, timeout: float | None = None) -> None:
        """Wait until the call is done. Raise `DeadlineExceededError` after `timeout` seconds."""
        self.done.wait(timeout)

    def take_result(self) -> Any:
        """Return the result of the finished call, or raise its exception, and release both."""
        result, error, self._result, self._error = self._result, self._error, None, None
        if error is not None:
            raise error
        return result

    def _run(self) -> None:
        try:
            self._sleeper.bind_to_thread()
            if self._is_cancelled or self._function is None:
                raise CancelledError("The call was cancelled before it started.")
            self._result = self._function()
        except BaseException as error:
            self._error = error
        self._function = None


class _Worker:
    """A thread that runs calls in order. After a stop, it still runs the calls that are queued."""

    def __init__(self, name: str) -> None:
        # SimpleQueue and RLock are reentrant, so a finalizer may submit a call or stop the worker.
        self._calls: SimpleQueue[CallFuture | None] = SimpleQueue()
        self._lock = threading.RLock()
        self.pending: set[CallFuture] = set()
        self.is_stopped = False
        self.thread = WorkerThread(self._run_calls, self._stop, name, inherit_settings=False)
        self.thread.start()

    def reserve(self, future: CallFuture) -> None:
        """Make the worker busy with `future`, which `try_start` must queue next."""
        self.pending.add(future)

    def try_start(self, future: CallFuture) -> bool:
        """Queue a reserved call. Return False if the worker has been stopped."""
        with self._lock:
            if self.is_stopped:
                self.pending.discard(future)
                return False
            self._calls.put(future)
            return True

    def _run_calls(self) -> None:
        while future := self._calls.get():
            future._run()
            self.pending.discard(future)
            future.done.set()
            del future  # An idle thread must not keep the result alive.

    def _stop(self) -> None:
        with self._lock:
            self.is_stopped = True
            self._calls.put(None)
        for future in self.pending.copy():
            future.stop()


class _PooledThread:
    """A call on an executor's thread, with the interface of a `WorkerThread`."""

    def __init__(self, worker: _Worker, future: CallFuture, name: str) -> None:
        self.name = name
        self._worker, self._future = worker, future

    def start(self) -> None:
        if not self._worker.try_start(self._future):
            self._future.stop()

    def stop(self) -> None:
        self._future.stop()

    def is_alive(self) -> bool:
        return self._future in self._worker.pending


class CancellableExecutor:
    """Runs calls on reusable threads, which keep their thread-local state between calls.

    Each call has the engine settings of its caller. The threads stop when the executor is dropped.

    Args:
        name: Name of the threads that `submit` uses.
        is_serial: Whether one thread, which starts immediately, runs all calls in order.
            Otherwise a new thread starts whenever all existing threads are busy.
    """

    def __init__(self, name: str = "executor", *, is_serial: bool = False) -> None:
        self._name, self._is_serial = name, is_serial
        self._is_shut_down = False
        self._lock = threading.RLock()
        self._workers = [_Worker(name)] if is_serial else []
        # At exit, all worker threads are stopped anyway.
        weakref.finalize(self, _stop_workers, self._workers).atexit = False

    @property
    def threads(self) -> list[WorkerThread]:
        """The threads, including the stopped ones that may not have exited yet."""
        return [worker.thread for worker in self._workers]

    def submit(self, function: Callable[..., Any], *args: Any) -> CallFuture:
        """Schedule `function(*args)`. Raise `CancelledError` if the executor was shut down."""
        future = CallFuture(partial(function, *args), None)
        if self._is_shut_down or not self._reserve_worker(future, self._name).try_start(future):
            raise CancelledError(f"Executor {self._name!r} was shut down.")
        return future

    def make_thread(
        self, target: Callable[[], None], on_stop: Callable[[], None], name: str
    ) -> Stoppable:
        """Return a substitute for `WorkerThread(target, on_stop, name)` that reuses a thread."""
        future = CallFuture(partial(_call_thread_target, target), on_stop)
        return _PooledThread(self._reserve_worker(future, name), future, name)

    def stop_threads(self) -> list[WorkerThread]:
        """Cancel the waits of all pending calls, and return the threads, which then exit.

        Unless the executor is serial, later calls start new threads.
        """
        with self._lock:
            return _stop_workers(self._workers)

    def shutdown(self) -> None:
        """Stop the threads without waiting for them, and reject further calls."""
        self._is_shut_down = True
        self.stop_threads()

    def _reserve_worker(self, future: CallFuture, thread_name: str) -> _Worker:
        with self._lock:
            workers = self._workers
            if self._is_serial:
                worker = workers[0]
            else:
                # This also removes the threads that were lost in a fork.
                workers[:] = [worker for worker in workers if worker.thread.is_alive()]
                for worker in workers:
                    if not (worker.pending or worker.is_stopped):
                        break
                else:
                    workers.append(worker := _Worker(thread_name))
            worker.reserve(future)
            return worker


def _call_thread_target(target: Callable[[], None]) -> None:
    """Call `target`, and report its exception as a thread would, because nobody collects it."""
    try:
        target()
    except BaseException:
        threading.excepthook(
            threading.ExceptHookArgs((*sys.exc_info(), threading.current_thread()))
        )


def _stop_workers(workers: list[_Worker]) -> list[WorkerThread]:
    threads = [worker.thread for worker in workers if worker.thread.is_alive()]
    for thread in threads:
        thread.stop()
    return threads
