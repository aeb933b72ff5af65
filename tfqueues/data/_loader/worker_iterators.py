"""Iterates a PyTorch `IterableDataset` in worker processes, each of which has a copy of it.

Only a dataset that reads its worker's ID or the worker count can divide its items among the copies.
So worker 0 starts alone, and the others start once its dataset has read either value.
"""

import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.state_dict import State
from tfqueues.data._loader.builder import BatchBuilder, BatchRequest
from tfqueues.data._loader.items import ItemReader, ReadOptions
from tfqueues.data._loader.metrics import EpochMetrics
from tfqueues.data._loader.processes import (
    encode_result,
    make_result_decoder,
    set_torch_worker_info,
    start_program,
)
from tfqueues.data._loader.workers import LoaderWorkers
from tfqueues.runners._batches.task import NO_REQUEST
from tfqueues.runners._processes.seeding import GeneratorSeeder
from tfqueues.runners._source import SourceCursor

_READ, _GET_STATE = "read", "get_state"


class _ObservedWorkerInfo:
    """A proxy of a `WorkerInfo`, which records whether its `id` or `num_workers` was read."""

    def __init__(self, worker_info: Any) -> None:
        self._worker_info, self.is_observed = worker_info, False

    def __getattr__(self, name: str) -> Any:
        self.is_observed |= name in ("id", "num_workers")
        return getattr(self._worker_info, name)


@dataclass
class _IteratorProgram:
    """One worker's iteration.

    Attributes:
        is_split: Whether the workers read different items, or None if that is not yet known.
    """

    source: Any
    builder: BatchBuilder
    options: ReadOptions
    worker_id: int
    worker_count: int
    is_split: bool | None
    state: State | None
    _reader: ItemReader | None = None

    def start_in_worker(self, worker_id: int, worker_count: int) -> Callable[[Any], Any]:
        # An inherited program is never freed. Freeing a copy at exit closes the source's generator.
        return replace(self)._compute_response

    def _open_reader(self) -> ItemReader:
        self._set_worker_info()
        worker_module: Any = sys.modules["torch.utils.data._utils.worker"]
        self._info = worker_module._worker_info = _ObservedWorkerInfo(worker_module._worker_info)
        epoch_seed = self.builder.epoch_seed
        stream_key = (
            (*epoch_seed.stream_key, self.worker_id) if self.worker_id else epoch_seed.stream_key
        )
        builder = replace(self.builder, epoch_seed=epoch_seed._replace(stream_key=stream_key))
        self.builder = builder.copy_for_worker_process()
        # The source's own generators are not seeded, since it may shuffle before it divides.
        self._source_seeder = GeneratorSeeder([], [])
        self._seed_source(-1)
        options = replace(self.options, shuffle_seed=self.options.shuffle_seed + self.worker_id)
        reader = ItemReader(SourceCursor(self.source), options)
        if self.state is not None:
            reader.load_state(self.state, self.builder.fn is not None)
        return reader

    def _set_worker_info(self) -> None:
        worker_count = 1 if self.is_split is False else self.worker_count
        set_torch_worker_info(self.worker_id, worker_count, self._get_source_seed(), self.source)

    def _get_source_seed(self) -> Any:
        """Ranks that each keep a part of one sequence of items need the same random numbers."""
        epoch_seed = self.builder.epoch_seed
        return epoch_seed._replace(seed=0, stream_key=()) if self.options.partition else epoch_seed

    def _seed_source(self, position: int) -> None:
        key = self._get_source_seed()[:3], self.worker_id, position
        self._source_seeder.seed_generators(key)

    def _compute_response(self, request: str) -> Any:
        """Return a state, or `is_split` with a request, an encoded result or None at the end."""
        reader = self._reader = self._reader or self._open_reader()
        if request == _GET_STATE:
            return reader.get_state()
        self._seed_source(reader.position)
        builder, started_at = self.builder, get_time()
        try:
            if builder.fn is None and builder.uses_collator:
                result = reader.build_batch(builder.build_batch, is_lazy=True)
            else:
                batch_request = reader.read_request()
                self._detect_split()
                if not self.is_split and self.worker_count > 1:
                    return False, batch_request  # Several other workers will apply the functions.
                result = builder.build_batch(batch_request)
        except StopIteration:
            return self._detect_split(), None
        return self._detect_split(), encode_result(result, get_time() - started_at)

    def _detect_split(self) -> bool:
        if self.is_split is None:
            self.is_split = self._info.is_observed and self.worker_count > 1
            self._set_worker_info()
        return self.is_split


class _Commands:
    """The requests for one worker, and the number of them that have no response yet."""

    def __init__(self) -> None:
        self.queued: deque[str] = deque()
        self.reads_ahead = True
        self.pending_count = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not (self.queued or self.reads_ahead):
            return NO_REQUEST
        self.pending_count += 1
        return self.queued.popleft() if self.queued else _READ


class _IteratorWorker:
    def __init__(
        self,
        program: _IteratorProgram,
        workers: LoaderWorkers,
        metrics: EpochMetrics,
        reads_ahead: bool,
    ) -> None:
        assert workers.start_method is not None
        self.worker_id, self.commands = program.worker_id, _Commands()
        self.commands.reads_ahead = reads_ahead
        self._pool, self._responses = start_program(
            program,
            self.commands,
            1,
            workers.start_method,
            metrics,
            prefetch=workers.prefetch,
            groups_requests=False,
        )

    def receive_response(self, command: str, may_read_ahead: bool) -> Any:
        commands = self.commands
        commands.reads_ahead = may_read_ahead
        if not commands.pending_count:
            commands.queued.append(command)
        try:
            return next(self._responses)
        finally:
            commands.pending_count -= 1

    def close(self) -> None:
        self._responses.close()
        self._pool.close()


class WorkerSupplier:
    """Supplies the batches of the workers' iterators, in round-robin order."""

    def __init__(
        self,
        source: Any,
        builder: BatchBuilder,
        options: ReadOptions,
        workers: LoaderWorkers,
        metrics: EpochMetrics,
        state: State | None,
    ) -> None:
        self._program = _IteratorProgram(source, builder, options, 0, workers.count, None, None)
        self._loader_workers, self._metrics = workers, metrics
        self._decode_result = make_result_decoder(metrics)
        # The workers that have not ended. The first one supplies the next batch.
        self._workers: deque[_IteratorWorker] = deque()
        self._peeked: list[Any] = []
        self._next_new_id = 1
        self._is_split: bool | None = None
        if state is None:
            self._start_worker(0, None, True)
            return
        self._is_split, self._next_new_id = state["is_split"], workers.count
        reader_count = len(state["readers"])
        for offset in range(reader_count):
            worker_id = (state["next_reader"] + offset) % reader_count
            if state["readers"][worker_id] is not None:
                self._start_worker(worker_id, state["readers"][worker_id], True)

    def _start_worker(self, worker_id: int, state: State | None, reads_ahead: bool) -> None:
        program = replace(self._program, worker_id=worker_id, is_split=self._is_split, state=state)
        self._workers.append(
            _IteratorWorker(program, self._loader_workers, self._metrics, reads_ahead)
        )
        self._metrics.worker_count, self._metrics.in_processes = len(self._workers), True

    def _start_other_workers(self, reads_ahead: bool) -> None:
        """Start the other workers, which precede the second batch of worker 0."""
        if self._is_split and self._next_new_id < self._program.worker_count:
            earlier_count = len(self._workers)
            for worker_id in range(self._next_new_id, self._program.worker_count):
                self._start_worker(worker_id, None, reads_ahead)
            self._next_new_id = self._program.worker_count
            self._workers.rotate(-earlier_count)

    @property
    def is_idle(self) -> bool:
        return not (self._peeked or any(worker.commands.pending_count for worker in self._workers))

    def start(self) -> bool:
        self._peeked.append(self.read(0, True))
        return type(self._peeked[0]) is BatchRequest

    def read(self, pending_count: int, may_read_ahead: bool) -> Any:
        if self._peeked:
            return self._peeked.pop()
        if pending_count and not may_read_ahead and self.is_idle:
            return NO_REQUEST
        self._start_other_workers(may_read_ahead)
        while self._workers:
            worker = self._workers[0]
            self._is_split, response = worker.receive_response(_READ, may_read_ahead)
            if response is not None:
                self._workers.rotate(-1)
                is_request = type(response) is BatchRequest
                return response if is_request else self._decode_result(response)
            self._workers.popleft().close()
            self._start_other_workers(may_read_ahead)
        raise StopIteration

    def get_state(self) -> State:
        self._start_other_workers(reads_ahead=False)
        states: list[State | None] = [None] * (self._program.worker_count if self._is_split else 1)
        for worker in self._workers:
            states[worker.worker_id] = worker.receive_response(_GET_STATE, False)
        next_reader = self._workers[0].worker_id if self._workers else 0
        return {"readers": states, "next_reader": next_reader, "is_split": bool(self._is_split)}

    def close(self) -> None:
        for worker in list(self._workers):
            worker.close()
