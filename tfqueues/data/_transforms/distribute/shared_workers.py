"""One set of workers for all copies of a parallel stage in the partitions of a rank."""

import itertools
import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tfqueues.data._pipeline.blocks import ElementBlock
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.parallel import (
    BlockFunction,
    ParallelCursor,
    ParallelOptions,
    choose_item_length,
)
from tfqueues.data._pipeline.stage import Cursor, ReadResult, Stage, StageReader, Transform
from tfqueues.data._pipeline.statistics import StageMeter
from tfqueues.errors import OutOfRangeError
from tfqueues.resources.queues._queues import PrivateQueue

_TASKS_PER_WORKER = 3


@dataclass
class _Task:
    element_count: int
    result: ReadResult | None = None


@dataclass(frozen=True, eq=False)
class _TaskSource(Stage):
    kind = "tasks"
    queue: PrivateQueue

    def open(self, context: Context) -> Cursor:
        return _TaskCursor(self.queue)

    def may_block(self) -> bool:
        return True


class _TaskRunner(Transform):
    kind = "map"


class _TaskCursor(Cursor):
    def __init__(self, queue: PrivateQueue) -> None:
        self._queue = queue

    def read(self, limit: int) -> ElementBlock:
        try:
            return [self._queue.dequeue()]
        except OutOfRangeError:
            return []

    def close(self) -> None:
        self._queue.close()


def _run_task(mapper: Any, position: int, requests: Iterator[Any], max_bytes: float) -> ReadResult:
    """Return a block with the task's number and duration, followed by the parts of its result.

    A worker process has `mapper`, and a request then contains only the partition's seed sequence.
    """
    ((number, fn, position, block),) = requests
    if mapper is not None:
        fn = mapper.with_seed_sequence(fn)
    started_at = time.perf_counter()
    result = fn(position, iter(block), math.inf)
    header = [number, time.perf_counter() - started_at]
    return header, *(result if isinstance(result, tuple) else [result])


class SharedWorkers:
    """Runs the blocks of all partitions, in any order. One thread uses it at a time."""

    def __init__(
        self,
        name: str,
        meter: StageMeter,
        context: Context,
        fn: BlockFunction,
        options: ParallelOptions,
    ) -> None:
        self._options, self._meter = options, meter
        self._queue = PrivateQueue(None, [object] * 4, name=name)
        self._numbers = itertools.count()
        self._unfinished: dict[int, _Task] = {}
        self.item_length = 1
        mapper = fn if options.processes else None
        stage = _TaskRunner(_TaskSource(self._queue), label=name)
        context.shared.meters[stage] = meter
        self._cursor = ParallelCursor(
            stage, context, partial(_run_task, mapper), replace(options, ordered=False)
        )

    @property
    def max_unfinished_count(self) -> int:
        return _TASKS_PER_WORKER * self._meter.worker_count

    @property
    def needs_tasks(self) -> bool:
        return len(self._unfinished) < self.max_unfinished_count

    def submit_block(self, fn: Any, position: int, block: ElementBlock) -> _Task:
        number = next(self._numbers)
        task = self._unfinished[number] = _Task(len(block))
        self._cursor.start_workers()
        request = number, fn.seed_sequence if self._options.processes else fn, position, block
        self._queue.enqueue(request)
        return task

    def collect_result(self) -> None:
        """Wait until any task finishes, and store its result in it."""
        parts: Any = self._cursor.read(1)
        number, seconds = parts[0]
        task = self._unfinished.pop(number)
        task.result = parts[1:]
        self.item_length = choose_item_length(self._options, parts[1:], task.element_count, seconds)

    def close(self) -> None:
        self._cursor.close()


class PartitionMapper:
    """Submits the input of one partition's stage to the shared workers, and orders the results."""

    def __init__(self, workers: SharedWorkers, fn: BlockFunction, reader: StageReader) -> None:
        self._workers, self._fn, self._reader = workers, fn, reader
        self._tasks: deque[_Task] = deque()

    def _submit_next_block(self) -> bool:
        position = self._reader.position
        try:
            block = self._reader.read(self._workers.item_length)
        except Exception as error:
            self._tasks.append(_Task(1, (error,)))
            return False
        if block:
            self._tasks.append(self._workers.submit_block(self._fn, position, block))
        return bool(block)

    def read_result(self) -> ReadResult:
        tasks, workers = self._tasks, self._workers
        if not tasks:
            self._submit_next_block()
        if not tasks:
            return []
        while (result := tasks[0].result) is None:
            # The limit bounds the results that accumulate behind a slow task.
            max_task_count = 2 * workers.max_unfinished_count
            while workers.needs_tasks and len(tasks) < max_task_count and self._submit_next_block():
                pass
            workers.collect_result()
        tasks.popleft()
        if not tasks:  # The workers compute this block while the other partitions are read.
            self._submit_next_block()
        return result

    def list_results(self) -> list[Any]:
        """Wait for the submitted blocks, and return the results that have not been read."""
        for task in self._tasks:
            while task.result is None:
                self._workers.collect_result()
        return [task.result for task in self._tasks]


class SharedWorkerRegistry:
    """The shared workers of each stage. The copies of a stage have the same meter."""

    def __init__(self, context: Context) -> None:
        self._context = context.with_options(share_workers=None)
        self._workers: dict[StageMeter, SharedWorkers] = {}

    def make_mapper(
        self, stage: Stage, fn: BlockFunction, options: ParallelOptions, reader: StageReader
    ) -> PartitionMapper:
        meter = self._context.shared.meters[stage]
        if meter not in self._workers:
            self._workers[meter] = SharedWorkers(stage.name, meter, self._context, fn, options)
        return PartitionMapper(self._workers[meter], fn, reader)

    def close(self) -> None:
        for workers in list(self._workers.values()):
            workers.close()
