"""The threads and tasks of a `Batcher`, and their shutdown."""

import math
from functools import partial

import anyio
import anyio.abc

from tfqueues._concurrency.threads import (
    SHORT_GRACE_SECONDS,
    WorkerThread,
    iter_backoff_delays,
    join_threads_blocking,
)
from tfqueues.async_._batcher.dispatcher import BatchDispatcher
from tfqueues.async_._bridges import exit_task_group
from tfqueues.async_._threads import join_threads


class BatcherWorkers:
    """Runs the loops of a dispatcher. The caller closes the backlog before it stops them."""

    def __init__(
        self, dispatcher: BatchDispatcher, name: str, fn_workers: int, processing_workers: int
    ) -> None:
        self._dispatcher, self._name = dispatcher, name
        self._fn_workers, self._processing_workers = fn_workers, processing_workers
        self._input_threads: list[WorkerThread] = []
        self._output_threads: list[WorkerThread] = []
        self._task_group: anyio.abc.TaskGroup | None = None

    def start_threads(self) -> None:
        dispatcher = self._dispatcher

        def start_thread(threads: list[WorkerThread], target: partial[None], suffix: str) -> None:
            threads.append(WorkerThread(target, dispatcher.abort, f"{self._name}-{suffix}"))
            threads[-1].start()

        for index in range(0 if dispatcher.has_async_fn else self._fn_workers):
            start_thread(self._input_threads, partial(dispatcher.run_worker), str(index))
        for index in range(self._processing_workers if dispatcher.preprocess else 0):
            target = partial(dispatcher.run_preprocessor)
            start_thread(self._input_threads, target, f"preprocess-{index}")
        for index, output_queue in enumerate(dispatcher.output_queues):
            target = partial(dispatcher.run_postprocessor, output_queue)
            start_thread(self._output_threads, target, f"postprocess-{index}")

    async def start_tasks(self) -> None:
        if self._dispatcher.has_async_fn:
            self._task_group = await anyio.create_task_group().__aenter__()
            for _ in range(self._fn_workers):
                self._task_group.start_soon(self._dispatcher.run_async_worker)

    def _abort(self) -> list[WorkerThread]:
        self._dispatcher.abort()
        threads = self._input_threads + self._output_threads
        for thread in threads:
            thread.stop()
        return threads

    async def stop(self, completes_requests: bool) -> None:
        try:
            if not completes_requests:
                self._abort()
            if self._task_group is not None:
                await exit_task_group(self._task_group, cancel=not completes_requests)
            for threads in (
                (self._input_threads, self._output_threads) if completes_requests else ()
            ):
                # Unlike `join_threads`, this wait can be cancelled.
                for delay_seconds in iter_backoff_delays(threads, math.inf):
                    await anyio.sleep(delay_seconds)
                self._dispatcher.finish_outputs()
        finally:
            await join_threads(self._abort(), SHORT_GRACE_SECONDS)

    def stop_blocking(self, completes_requests: bool) -> None:
        try:
            for threads in (
                (self._input_threads, self._output_threads) if completes_requests else ()
            ):
                join_threads_blocking(threads, math.inf)
                self._dispatcher.finish_outputs()
        finally:
            join_threads_blocking(self._abort(), SHORT_GRACE_SECONDS)
