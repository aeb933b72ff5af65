"""The `interleave` stage, and `flat_map`, which interleaves one dataset at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from tfqueues._kernels.waiting.primitives import Event, Semaphore
from tfqueues.data._pipeline.blocks import BLOCK_LENGTH, ElementBlock, copy_element
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.inner_datasets import InnerDataset, InnerDatasetFactory
from tfqueues.data._pipeline.parallel import ParallelCursor, ParallelOptions
from tfqueues.data._pipeline.stage import (
    END,
    Cursor,
    LeaseScopedReader,
    ReadResult,
    Stage,
    Transform,
    TransformCursor,
    add_stage_note,
)
from tfqueues.data._sources.generators import QueueSource
from tfqueues.data._transforms.elementwise import call_with_element


@dataclass(frozen=True, eq=False)
class Interleave(Transform):
    kind = "interleave"
    tuning_fields = ("workers", "deterministic", "buffer_size", "prefetch_count")
    shardable = True
    selects_by_value = True
    fn: Callable[..., Any]
    cycle_length: int = 1
    block_length: int = 1
    workers: int = 0
    deterministic: bool = True
    buffer_size: int | None = None
    """The number of elements to read ahead from each inner dataset."""
    prefetch_count: int = 0
    """The number of inner datasets that are read ahead before they have a slot in the cycle."""

    def open(self, context: Context) -> Cursor:
        return InterleaveCursor(self, context)

    def may_lease(self) -> bool:
        return True

    def scale_to_partition(self, count: int) -> Stage:
        cycle_length = -(-self.cycle_length // count)
        workers = min(self.workers, cycle_length)
        prefetch_count = self.prefetch_count // count
        return replace(
            self, cycle_length=cycle_length, workers=workers, prefetch_count=prefetch_count
        )


class FlatMap(Interleave):
    kind = "flat_map"


@dataclass(frozen=True, eq=False)
class InterleaveInput(Transform):
    """Wraps an inner dataset, and prefetches it on a thread if the interleave has workers."""

    kind = "interleave"
    options: ParallelOptions

    def open(self, context: Context) -> Cursor:
        return ParallelCursor(self, context, None, self.options)

    def get_read_ahead_count(self) -> int:
        return self.input.get_read_ahead_count()


def _make_inner_dataset(fn: Callable[..., Any], element: Any) -> Any:
    return call_with_element(fn, copy_element(element))


def _wrap_inner_plan(options: ParallelOptions, block_length: int, plan: Stage) -> Stage:
    buffer_size = options.buffer_size or 2 * max(block_length, plan.get_read_ahead_count())
    if options.worker_count and any(isinstance(stage, QueueSource) for stage in plan.walk()):
        # A thread blocked on an empty queue must not hold a permit that the next dataset needs.
        options = replace(options, read_permit=nullcontext())
    options = replace(options, buffer_size=buffer_size, is_buffer_adaptive=not options.buffer_size)
    return InterleaveInput(plan, options)


def _get_parallel_cursor(inner: InnerDataset) -> ParallelCursor:
    assert isinstance(inner.reader.cursor, ParallelCursor)
    return inner.reader.cursor


class InterleaveCursor(TransformCursor):
    """Reads `block_length` elements from each slot of a cycle of inner datasets, round-robin."""

    state_attributes = ("input", "slot_index", "block_offset")
    state_keys: ClassVar[Mapping[str, str]] = {"slot_index": "turn", "block_offset": "given"}
    reader_type = LeaseScopedReader

    def __init__(self, stage: Interleave, context: Context) -> None:
        super().__init__(stage, context)
        self.stage = stage
        is_unordered = stage.workers and not stage.deterministic
        self._result_ready = Event(auto_reset=True) if is_unordered else None
        if stage.workers:
            options = ParallelOptions(
                worker_count=1,
                buffer_size=stage.buffer_size,
                read_permit=Semaphore(stage.workers),
                on_result=None if self._result_ready is None else self._result_ready.set,
            )
        else:
            options = ParallelOptions(worker_count=0)
        self._factory = InnerDatasetFactory(
            partial(_make_inner_dataset, stage.fn),
            context,
            partial(_wrap_inner_plan, options, stage.block_length),
        )
        self._prefetches_datasets = bool(stage.workers) and not stage.input.may_block()
        # The cycle grows to `cycle_length` as datasets open. A slot is None if its dataset ended.
        self._cycle: list[InnerDataset | None] = []
        # The datasets that wait for a slot, and the errors of those that failed to open.
        self._upcoming: deque[InnerDataset | Exception] = deque()
        self._is_input_exhausted = False
        self._is_started = False
        self.slot_index = 0
        # The number of elements that the current slot has yielded of its `block_length`.
        self.block_offset = 0

    def read(self, limit: int) -> ReadResult:
        if not self._is_started:
            self._is_started = True
            self._prefetch_datasets()
        results: list[Any] = []
        cycle_length, block_length = self.stage.cycle_length, self.stage.block_length
        registry = self.input.leases.registry
        while len(results) < limit:
            if self._result_ready is not None and not self._select_ready_slot(wait=not results):
                break
            inner = self._cycle[self.slot_index] if self.slot_index < len(self._cycle) else None
            if inner is None:
                # Return any results first, because opening a dataset may block or fail.
                if results or not self._fill_slot():
                    break
                continue
            if registry.is_used:
                if results:  # Leases arrive with the first element of a block.
                    break
                self.input.leases.forward(inner.argument_leases)
                inner.argument_leases = []
            elif cycle_length > 1 and not self.block_offset and self._read_rounds(results, limit):
                continue
            try:
                if cycle_length == 1:
                    if block := inner.reader.read(limit):
                        return block
                    element = END
                else:
                    element = inner.reader.read_element()
            except Exception as error:
                self._count_output(block_length)
                return results, error
            if element is END:
                self._cycle[self.slot_index] = None
                self._advance_slot()
                self._prefetch_datasets()
            else:
                results.append(element)
                self._count_output(block_length)
        return results

    def _count_output(self, block_length: int) -> None:
        self.block_offset += 1
        if self.block_offset == block_length:
            self._advance_slot()

    def _advance_slot(self) -> None:
        self.slot_index, self.block_offset = (self.slot_index + 1) % self.stage.cycle_length, 0

    def _read_rounds(self, results: list[Any], limit: int) -> bool:
        """Append complete rounds of the cycle from buffered elements. Return whether any were."""
        is_cycle_growing = (
            len(self._cycle) < self.stage.cycle_length and not self._is_input_exhausted
        )
        if self.slot_index or is_cycle_growing:
            return False
        readers = [inner.reader for inner in self._cycle if inner is not None]
        if len(readers) < len(self._cycle) and (self._upcoming or not self._is_input_exhausted):
            return False
        block_length = self.stage.block_length
        round_length = block_length * len(readers)
        needed_rounds = -((len(results) - min(limit, BLOCK_LENGTH)) // round_length)
        buffered_rounds = min(len(reader.rows) for reader in readers) // block_length
        round_count = min(needed_rounds, buffered_rounds)
        if round_count < 1:
            return False
        start = len(results)
        results += [None] * (round_count * round_length)
        for index, reader in enumerate(readers):
            elements: ElementBlock = reader.read(round_count * block_length)
            for offset in range(block_length):
                first_index = start + index * block_length + offset
                results[first_index::round_length] = elements[offset::block_length]
        return True

    def _fill_slot(self) -> bool:
        """Put a dataset in the current slot, or skip the slot. Return False once all have ended."""
        if not self._upcoming and not self._open_next_dataset():
            if not any(self._cycle):
                return False
            if self.slot_index < len(self._cycle):
                self._advance_slot()
            else:
                self.slot_index = 0
            return True
        inner = self._upcoming.popleft()
        if isinstance(inner, Exception):
            raise inner
        self._cycle[self.slot_index : self.slot_index + 1] = [inner]
        return True

    def _open_next_dataset(self) -> bool:
        """Append a dataset or its error to `_upcoming`. Return False at the end of the input."""
        index = self.input.position
        try:
            for element in self.input.read(1):
                self._upcoming.append(inner := self._factory.open_dataset(element, index))
                inner.argument_leases = self.input.leases.pop_arrived()
                return True
        except Exception as error:
            self._upcoming.append(add_stage_note(error, self.stage.name, index))
            return True
        finally:
            self.input.leases.forward_arrived()
        self._is_input_exhausted = True
        return False

    def _prefetch_datasets(self) -> None:
        """Open datasets for the free slots and `prefetch_count` more, and start their threads."""
        if self._prefetches_datasets:
            free_slot_count = self.stage.cycle_length - sum(map(bool, self._cycle))
            target_count = free_slot_count + self.stage.prefetch_count
            while len(self._upcoming) < target_count and self._open_next_dataset():
                pass
            for inner in self._list_open_datasets():
                _get_parallel_cursor(inner).start_workers()

    def _select_ready_slot(self, wait: bool) -> bool:
        """Move to a slot that can be read or filled without blocking. Return False if none can."""
        assert self._result_ready is not None
        while True:
            cycle = self._cycle
            has_more_datasets = bool(self._upcoming) or not self._is_input_exhausted
            slot_count = len(cycle) + (has_more_datasets and len(cycle) < self.stage.cycle_length)
            for distance in range(slot_count):
                index = (min(self.slot_index, slot_count) + distance) % slot_count
                inner = cycle[index] if index < len(cycle) else None
                if inner is None:
                    is_ready = has_more_datasets
                else:
                    cursor = _get_parallel_cursor(inner)
                    cursor.start_workers()
                    is_ready = inner.reader.is_ready or cursor.is_ready
                if is_ready:
                    self.slot_index, self.block_offset = index, 0 if distance else self.block_offset
                    return True
            if not wait or not any(cycle):
                return False
            self._result_ready.wait()

    def _list_open_datasets(self) -> list[InnerDataset]:
        entries = (*self._cycle, *self._upcoming)
        return [entry for entry in entries if isinstance(entry, InnerDataset)]

    def state_dict(self) -> dict[str, Any]:
        def save_entries(entries: Iterable[Any]) -> list[Any]:
            return [
                entry.state_dict() if isinstance(entry, InnerDataset) else entry
                for entry in entries
            ]

        cycle, upcoming = save_entries(self._cycle), save_entries(self._upcoming)
        return {**super().state_dict(), "cycle": cycle, "upcoming": upcoming}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def restore_entries(entries: list[Any]) -> list[Any]:
            return [
                self._factory.restore_dataset(entry) if isinstance(entry, dict) else entry
                for entry in entries
            ]

        super().load_state_dict(state)
        self._cycle = restore_entries(state["cycle"])
        self._upcoming = deque(restore_entries(state["upcoming"]))

    def close(self) -> None:
        for inner in self._list_open_datasets():
            inner.reader.close()
        super().close()
