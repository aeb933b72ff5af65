"""Runs a sequence of tasks ahead of its consumer, on threads that one iteration's sources share."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

Result = TypeVar("Result")

# The threads of a pool exit when its last user drops it.
_pools: WeakValueDictionary[tuple[int, int], ThreadPoolExecutor] = WeakValueDictionary()


class _TaskSequence(Generic[Result]):
    """Assigns the result of each task to the next of `futures`, whichever thread runs the task."""

    def __init__(self, tasks: Iterator[Callable[[], Result]]) -> None:
        self.futures: deque[Future[Result]] = deque()
        self._tasks = tasks
        self._lock = threading.Lock()

    def run_next_task(self) -> None:
        """Run one task, unless no future is waiting. At the end, the error is `StopIteration`."""
        future = None
        try:
            with self._lock:
                future = self.futures.popleft()
                task = next(self._tasks)
            future.set_result(task())
        except BaseException as error:
            if future is not None:
                future.set_exception(error)
        finally:
            del self, future  # The error's traceback refers to this frame.


def run_tasks(
    tasks: Iterator[Callable[[], Result]], worker_count: int, lookahead: int, owner: object
) -> Generator[Result, None, None]:
    """Yield the results of `tasks` in order. The workers also advance `tasks`, one at a time.

    Args:
        tasks: An iterator, which is dropped when the generator and its running tasks have ended.
        worker_count: The number of threads. With 0, the consumer's thread runs the tasks.
        lookahead: The number of tasks that may be running or finished, and not yet yielded.
        owner: Calls with the same `owner` and `worker_count` share their threads.
    """
    if not worker_count:
        yield from (task() for task in tasks)
        return
    new_pool = ThreadPoolExecutor(worker_count, "tfqueues-reader")
    pool = _pools.setdefault((id(owner), worker_count), new_pool)
    sequence = _TaskSequence(tasks)
    pending: deque[Future[Result]] = deque()

    def submit_task() -> None:
        pending.append(future := Future[Result]())
        sequence.futures.append(future)
        try:
            pool.submit(sequence.run_next_task)
        except RuntimeError:  # No thread can start at interpreter exit.
            sequence.run_next_task()

    try:
        for _ in range(lookahead):
            submit_task()
        while not isinstance(pending[0].exception(), StopIteration):
            submit_task()
            yield pending.popleft().result()
    finally:
        sequence.futures.clear()
