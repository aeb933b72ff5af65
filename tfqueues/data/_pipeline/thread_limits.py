"""Limits on the threads that run a pipeline's functions, and on those of BLAS and OpenMP."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tfqueues._kernels.waiting.primitives import Semaphore
from tfqueues._utils.arguments import as_count


class ThreadPool:
    """Limits the concurrent calls of `map` functions, over all datasets that use this pool.

    Attach it with `Dataset.with_thread_pool`.

    Args:
        num_threads: The maximum number of calls that run at once.

    Raises:
        InvalidArgumentError: `num_threads` is less than 1.
    """

    def __init__(self, num_threads: int) -> None:
        self.num_threads = as_count(num_threads, "num_threads", 1)
        self._permits = Semaphore(self.num_threads)

    def __enter__(self) -> None:
        self._permits.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._permits.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadPool, (self.num_threads,)


class _BlasLimit:
    """The process-wide BLAS limit, which the first `acquire` sets and the last `release` resets.

    threadpoolctl requires one thread to set and to reset a limit, so a helper thread does both.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder_count = 0
        self._cleanup = ExitStack()

    def acquire(self, blas: Any, thread_count: int) -> None:
        from concurrent.futures import ThreadPoolExecutor

        with self._lock:
            if not self._holder_count:
                with ExitStack() as cleanup:
                    helper = cleanup.enter_context(ThreadPoolExecutor(1, "blas-limit"))
                    future = helper.submit(lambda: blas.limit(limits=thread_count).__enter__())
                    cleanup.callback(helper.submit, future.result().__exit__, None, None, None)
                    self._cleanup = cleanup.pop_all()
            self._holder_count += 1

    def release(self) -> None:
        with self._lock:
            self._holder_count -= 1
            if not self._holder_count:
                self._cleanup.close()


_blas_limit = _BlasLimit()


@contextmanager
def limit_library_threads(thread_count: int) -> Iterator[None]:
    """Limit BLAS (for the process) and OpenMP (for this thread) to `thread_count` in the block."""
    from tfqueues.runners._processes.thread_limits import find_thread_pools

    pools = find_thread_pools()
    _blas_limit.acquire(pools.select(user_api="blas"), thread_count)
    try:
        with pools.select(user_api="openmp").limit(limits=thread_count):
            yield
    finally:
        _blas_limit.release()
