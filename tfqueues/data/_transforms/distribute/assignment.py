"""`StepAssignment`: which rank takes which position of each step.

A step is `world_size` consecutive positions, and position `i` belongs to the input `i % modulus`.
If rank `r` always took the offset `r`, it would read `modulus / gcd(world_size, modulus)` inputs,
which is all of them for coprime numbers. Instead, the offsets rotate by `modulus` whenever the
steps pass a multiple of `modulus`, which returns a rank to the inputs that it has read before. It
then reads at most `ceil(modulus / world_size) + 1` inputs.
"""

import math
from dataclasses import dataclass

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues.data._pipeline.context import IndexMap


@dataclass(frozen=True)
class StepAssignment:
    """The positions of one rank, in the steps from `start_position` on."""

    world_size: int
    rank: int
    start_position: int
    modulus: int = 1

    def _get_offsets(self, step_starts: Array, ranks: Array | int) -> Array:
        """Return the offset in its step at which each rank takes its position."""
        world_size, modulus = self.world_size, self.modulus
        divisor = math.gcd(world_size, modulus)
        rotations = (step_starts - step_starts % world_size) // modulus
        offsets: Array = (ranks % divisor + (ranks // divisor + rotations) * modulus) % world_size
        return offsets

    def list_positions(self, start: int, step_count: int) -> Array:
        """Return the rank's positions in `step_count` steps, the first of which is at `start`."""
        step_starts = np.arange(start, start + step_count * self.world_size, self.world_size)
        if self.modulus % self.world_size == 0 or self.world_size % self.modulus == 0:
            return step_starts + self.rank
        return step_starts + self._get_offsets(step_starts, self.rank)

    def list_partitions(self, partition_count: int) -> list[int]:
        """Return the partitions that the rank reads. `modulus` divides `partition_count`."""
        positions = self.list_positions(self.start_position, partition_count)
        return sorted(set((positions % partition_count).tolist()))

    def list_owners(self, partition_count: int) -> list[int]:
        """Return for each partition one of the ranks that read it. All ranks get the same list."""
        world_size = self.world_size
        first_start = self.start_position % world_size
        step_starts = np.arange(first_start, first_start + partition_count, world_size)
        offsets = self._get_offsets(step_starts[:, None], np.arange(world_size))
        ranks = offsets.argsort().reshape(-1)[:partition_count]
        owners: list[int] = np.roll(ranks, first_start).tolist()
        return owners

    def make_index_map(self, run_length: int = 1, step_count: int = 1) -> IndexMap:
        """Return the map from a stage's input positions to indices in the global order.

        The stage has `run_length` inputs for each step, or one for each `step_count` steps.
        """
        stride = self.world_size * step_count
        distances = np.arange(self.modulus) * stride
        offsets = self._get_offsets(self.start_position + distances, self.rank)
        first_indices = (self.start_position + offsets) * run_length
        return IndexMap(tuple(first_indices.tolist()), stride * run_length, run_length)


def choose_modulus(world_size: int, partition_count: int, group_count: int) -> int:
    """Return the modulus with which a rank reads the fewest of `group_count` groups of files.

    The partition `i` reads the group `i % group_count`.
    """

    def count_inputs(modulus: int) -> int:
        return math.ceil((modulus - math.gcd(modulus, world_size)) / world_size) + 1

    strided_count = group_count // math.gcd(group_count, world_size)
    reads_fewer_groups = count_inputs(group_count) < min(
        count_inputs(partition_count), strided_count
    )
    return group_count if reads_fewer_groups else partition_count
