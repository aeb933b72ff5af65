"""Parts of an input that cannot be split. A rank reads it once for all of its partitions.

A part's position is only a count, so sharing a reader never affects the output: a part that no
reader can serve opens another, and skips to its position.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues.data._pipeline.blocks import BLOCK_LENGTH, concatenate_blocks
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import Cursor, ReadResult, Transform
from tfqueues.data._transforms.distribute.indexed_reader import IndexedReader, unwrap_errors

# A reader retains at most this much for the parts that lag, or that have not started.
_MAX_RETAINED_BYTES = 1 << 27
_MAX_IDLE_READER_COUNT = 32
_INDEX_BLOCK_LENGTH = 256
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

# The key of a stage, and the context key of one iteration over it.
_ReaderKey = tuple[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class SharedPart(Transform):
    """Selects one of each `count` consecutive runs of `run_length` elements."""

    kind = "partition"
    key: str
    """Identifies the input within the pipeline, in every process."""
    count: int
    index: int
    input_length: int
    run_length: int = 1
    group_count: int = 1
    """The number of groups of partitions, each of which shares a different input."""
    group_index: int = 0

    def open(self, context: Context) -> Cursor:
        return SharedPartCursor(self, context)

    def cardinality(self) -> int:
        if self.input_length < 0:
            return self.input_length
        run_length = self.run_length
        round_count, remainder = divmod(self.input_length, self.count * run_length)
        return round_count * run_length + min(
            max(0, remainder - self.index * run_length), run_length
        )

    def get_read_ahead_count(self) -> int:
        return max(1, self.input.get_read_ahead_count() // 4)

    def get_input_indices(self, start: int, stop: int) -> Array:
        """Return the indices in the input of this part's elements from `start` to `stop`."""
        positions = np.arange(start, stop)
        rounds = positions // self.run_length
        # A fixed offset would correlate the parts with periodic data, such as alternating labels.
        rotations = (rounds.view(np.uint64) * _HASH_MULTIPLIER >> np.uint64(32)).view(np.int64)
        if self.input_length >= 0:  # The longer parts come first.
            rotations[rounds >= self.input_length // (self.count * self.run_length)] = 0
        rotations += self.index
        # NumPy divides by a scalar much faster than it computes a remainder.
        rotations -= rotations // self.count * self.count
        indices: Array = positions + (rounds * (self.count - 1) + rotations) * self.run_length
        return indices


class SharedReader(IndexedReader):
    """The reader of one iteration over a shared input."""

    def __init__(self, stage: SharedPart, context: Context, expected_part_count: int) -> None:
        super().__init__(stage.input, context)
        self._expected_part_count = expected_part_count
        self.next_indices = [0] * stage.count
        """For each part, the index before which its elements were returned, and may be modified."""
        self.attached_counts = [0] * stage.count
        self.requested_count = 0
        """The most input elements that one read has requested, as `shuffle` does for its buffer."""
        self._started_parts: set[int] = set()

    @property
    def is_awaited(self) -> bool:
        """Whether a partition of this rank has yet to start reading."""
        return len(self._started_parts) < self._expected_part_count

    def can_serve(self, part_index: int, input_index: int) -> bool:
        return max(self.start, self.next_indices[part_index]) <= input_index

    def attach_part(self, part_index: int, input_index: int) -> None:
        self.attached_counts[part_index] += 1
        self.next_indices[part_index] = input_index
        self._started_parts.add(part_index)

    def discard_passed_elements(self, max_index: int) -> None:
        """Discard what no part needs, and any excess over the byte limit, before `max_index`."""
        max_count = int(_MAX_RETAINED_BYTES / max(1, self.element_bytes))
        index = self.stop - max(max_count, self.requested_count)
        if not self.is_awaited:
            pairs = zip(self.next_indices, self.attached_counts, strict=True)
            index = max(index, min(next_index for next_index, count in pairs if count))
        self.discard_before(min(index, max_index))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"next_indices": self.next_indices}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.next_indices = state["next_indices"]


class SharedInputs:
    """The shared readers of one iteration on one rank. One thread uses them at a time.

    Attributes:
        local_partitions: The partitions that the rank reads.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._readers: dict[_ReaderKey, list[SharedReader]] = {}
        self._saved_states: dict[_ReaderKey, list[dict[str, Any]]] = {}
        self.local_partitions: Sequence[int] = ()

    def salt_context(self, context: Context, salt: tuple[int, ...]) -> Context:
        """Return `context` with the pipeline's own seeds, extended by `salt`."""
        seeds = {seed_state: (*seed, *salt) for seed_state, seed in self._context.seeds.items()}
        return replace(context, seeds=seeds, options={**context.options, "inner_salt": salt})

    def find_reader(self, stage: SharedPart, context: Context, input_index: int) -> SharedReader:
        """Return the most advanced reader that has not passed `input_index`, or a new one."""
        key = stage.key, context.key
        readers = self._readers.setdefault(key, [])
        candidates = [reader for reader in readers if reader.can_serve(stage.index, input_index)]
        if candidates:
            return max(candidates, key=lambda reader: reader.stop)
        readers.append(reader := self._open_reader(stage, context))
        # The earliest state can serve the most parts.
        states = self._saved_states.get(key, [])
        for index, state in enumerate(states):
            if max(state["start"], state["next_indices"][stage.index]) <= input_index:
                reader.load_state_dict(states.pop(index))
                break
        return reader

    def _open_reader(self, stage: SharedPart, context: Context) -> SharedReader:
        group_count = stage.group_count
        context = self.salt_context(context, (stage.group_index + 1,) if group_count > 1 else ())
        if group_count == 1:
            context = context.with_options(share_workers=None)
        # The reader outlives the cursor that opens it.
        base = self._context
        context = replace(context, cancellation_token=base.cancellation_token, leases=base.leases)
        # The parts of all partitions are offset alike, so those of this group have its remainder.
        remainder = context.options["partition"] % group_count
        parts = {
            partition % (stage.count * group_count)
            for partition in self.local_partitions
            if partition % group_count == remainder
        }
        return SharedReader(stage, context, len(parts))

    def close_idle_readers(self) -> None:
        """Close the readers that no part uses, except the latest that a part may still need."""
        awaited_count, idle_readers = 0, []
        for key, readers in reversed(list(self._readers.items())):
            for reader in [reader for reader in readers if not any(reader.attached_counts)]:
                awaited_count += reader.is_awaited
                if not reader.is_awaited or awaited_count > _MAX_IDLE_READER_COUNT:
                    readers.remove(reader)
                    idle_readers.append(reader)
            if not readers:
                del self._readers[key]
        # Closing a reader closes the parts in its input, which call this method again.
        for reader in idle_readers:
            reader.close()

    def list_states(self) -> list[Any]:
        return [
            (*key, reader.state_dict())
            for key, readers in self._readers.items()
            for reader in readers
            if any(reader.attached_counts)
        ]

    def set_saved_states(self, entries: list[Any]) -> None:
        """Provide results of `list_states`, from which new readers continue."""
        self._saved_states = {}
        for stage_key, context_key, state in sorted(entries, key=lambda entry: entry[2]["start"]):
            self._saved_states.setdefault((stage_key, tuple(context_key)), []).append(state)

    def close(self) -> None:
        for readers in list(self._readers.values()):
            for reader in list(readers):
                reader.close()


class SharedPartCursor(Cursor):
    state_attributes = ("position",)

    def __init__(self, stage: SharedPart, context: Context) -> None:
        self._stage, self._context = stage, context
        self._shared_inputs: SharedInputs = context.options["shared_inputs"]
        self._reader: SharedReader | None = None
        self._length = math.inf if stage.input_length < 0 else stage.cardinality()
        self.position = 0
        # The input indices of the next elements, which are computed in bulk.
        self._next_indices = np.empty(0, np.int64)

    def _get_next_indices(self, count: int) -> Array:
        if len(self._next_indices) < count:
            stop = self.position + max(count, _INDEX_BLOCK_LENGTH)
            self._next_indices = self._stage.get_input_indices(self.position, stop)
        return self._next_indices[:count]

    def _attach_reader(self) -> SharedReader:
        stage, input_index = self._stage, int(self._get_next_indices(1)[0])
        reader = self._shared_inputs.find_reader(stage, self._context, input_index)
        if reader is not self._reader:
            reader.attach_part(stage.index, input_index)
            self._detach_reader()
            self._reader = reader
        return reader

    def _detach_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.attached_counts[self._stage.index] -= 1
            self._shared_inputs.close_idle_readers()

    def read(self, limit: int) -> ReadResult:
        if self.position >= self._length:
            return []
        stage, reader = self._stage, self._attach_reader()
        if limit != stage.get_read_ahead_count():  # The caller will hold that many elements.
            reader.requested_count = max(reader.requested_count, (limit + 1) * stage.count)
        count = min(limit, BLOCK_LENGTH, reader.max_read_length, self._length - self.position)
        indices = self._get_next_indices(int(count))
        while reader.read_toward(int(indices[-1]) + 1):
            reader.discard_passed_elements(int(indices[0]))
        indices = indices[: indices.searchsorted(reader.stop)]
        if not len(indices):
            return []
        block = concatenate_blocks(list(reader.iter_selected_blocks(indices)))
        self.position += len(indices)
        self._next_indices = self._next_indices[len(indices) :]
        reader.next_indices[stage.index] = next_index = int(self._get_next_indices(1)[0])
        reader.discard_passed_elements(next_index)
        return unwrap_errors(block) if reader.has_errors else block

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.position:
            self._attach_reader()

    def close(self) -> None:
        # After a cancellation, this may be any thread, and `SharedInputs` closes the reader.
        if not self._context.cancellation_token.is_stopped:
            self._detach_reader()
