"""`GlobalOrder`: which element of which partition is at each position of the global order."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues.data._pipeline.stage import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY
from tfqueues.data._transforms.distribute.analysis import are_lengths_regular

_INFINITE_LENGTH = 1 << 62


class _Segment(NamedTuple):
    """Consecutive rounds in which the same partitions take part."""

    start: int
    stop: int
    first_round: int
    partitions: list[int]


class GlobalOrder:
    """A round-robin over the partitions that have not ended, as far as their lengths are known.

    A position is a run of `run_length` elements of one partition, which form one batch. The runs
    that are incomplete at the end of the partitions are concatenated, and come last.

    Attributes:
        min_lengths: A lower bound on the number of elements of each partition.
        is_final: Whether each bound is the exact length.
        is_regular: Whether position `i` is known to belong to the partition `i % partition_count`.
        known_count: The number of positions that the bounds determine.
    """

    def __init__(self, lengths: Sequence[int], run_length: int, drops_remainder: bool) -> None:
        self.min_lengths = [
            _INFINITE_LENGTH if length == INFINITE_CARDINALITY else max(0, length)
            for length in lengths
        ]
        self.is_final = [length != UNKNOWN_CARDINALITY for length in lengths]
        self._run_length, self._drops_remainder = run_length, drops_remainder
        self.is_regular = (
            len(lengths) == 1
            or set(lengths) == {INFINITE_CARDINALITY}
            or (run_length == 1 and are_lengths_regular(list(lengths)))
        )
        self._compute_segments()

    @property
    def is_complete(self) -> bool:
        return all(self.is_final)

    def update_bounds(self, bounds: Sequence[tuple[int, int, bool]]) -> None:
        """Record `(partition, min_length, is_final)` for some partitions."""
        has_changed = False
        for partition, min_length, is_final in bounds:
            if not self.is_final[partition] and (
                is_final or min_length > self.min_lengths[partition]
            ):
                self.min_lengths[partition], self.is_final[partition] = min_length, is_final
                has_changed = True
        if has_changed:
            self._compute_segments()

    def list_bounds(self, partitions: Iterable[int]) -> list[tuple[int, int, bool]]:
        return [(index, self.min_lengths[index], self.is_final[index]) for index in partitions]

    def _compute_segments(self) -> None:
        self._run_counts = run_counts = [length // self._run_length for length in self.min_lengths]
        open_counts = [
            count for count, is_final in zip(run_counts, self.is_final, strict=True) if not is_final
        ]
        self._known_round_count = min(open_counts, default=max(run_counts))
        self._segments: list[_Segment] = []
        start = first_round = 0
        for stop_round in sorted({min(count, self._known_round_count) for count in run_counts}):
            partitions = [index for index, count in enumerate(run_counts) if count >= stop_round]
            stop = start + len(partitions) * (stop_round - first_round)
            self._segments.append(_Segment(start, stop, first_round, partitions))
            start, first_round = stop, stop_round
        self.known_count = start
        if not open_counts:
            remainder = sum(length % self._run_length for length in self.min_lengths)
            rounding = 0 if self._drops_remainder else self._run_length - 1
            self.known_count += (remainder + rounding) // self._run_length

    def count_aligned_positions(self) -> float:
        """Return the number of positions before the first round without some partition."""
        pairs = zip(self._run_counts, self.is_final, strict=True)
        final_counts = [count for count, is_final in pairs if is_final and not self.is_regular]
        return len(self.is_final) * min(final_counts, default=float("inf"))

    def get_required_length(self, stop: int) -> int:
        """Return the length to which partitions must be read to determine the first `stop`."""
        round_count = self._known_round_count
        if stop <= self.known_count:
            return 0
        pairs = zip(self._run_counts, self.is_final, strict=True)
        active_count = sum(count > round_count or not is_final for count, is_final in pairs)
        round_count -= (self.known_count - stop) // max(1, active_count)
        return round_count * self._run_length

    def list_first_indices(self, position: int) -> list[int]:
        """Return for each partition an index before which no element is at `position` or later."""
        round_index = self._known_round_count
        for segment in self._segments:
            if position < segment.stop:
                offset = position - segment.start
                round_index = segment.first_round + offset // len(segment.partitions)
                break
        return [min(count, round_index) * self._run_length for count in self._run_counts]

    def locate_elements(self, positions: Array) -> tuple[Array, Array]:
        """Return the partition and the index of each element at the increasing `positions`.

        The partitions are uint16, which NumPy sorts in linear time.
        """
        run_length, partition_parts, index_parts = self._run_length, [], []
        for segment in self._segments:
            if len(positions) and positions[0] < segment.stop:
                count = positions.searchsorted(segment.stop)
                offsets, positions = positions[:count] - segment.start, positions[count:]
                rounds = offsets // len(segment.partitions)
                slots = offsets - rounds * len(segment.partitions)
                partitions = np.array(segment.partitions, np.uint16)[slots]
                indices = rounds + segment.first_round
                if run_length > 1:
                    partitions = partitions.repeat(run_length)
                    indices = (indices[:, None] * run_length + np.arange(run_length)).reshape(-1)
                partition_parts.append(partitions)
                index_parts.append(indices)
        if len(positions):
            counts = np.array(self.min_lengths) % run_length
            partitions = np.arange(len(counts), dtype=np.uint16).repeat(counts)
            offsets = np.arange(len(partitions))
            indices = offsets + (self.min_lengths - counts.cumsum())[partitions]
            is_selected = np.isin(self._segments[-1].stop + offsets // run_length, positions)
            partition_parts.append(partitions[is_selected])
            index_parts.append(indices[is_selected])
        return np.concatenate(partition_parts), np.concatenate(index_parts)
