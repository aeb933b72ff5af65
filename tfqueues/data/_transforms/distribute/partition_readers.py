"""`PartitionReaders`: the partitions that a rank has opened, and their snapshots."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues.data._pipeline.blocks import ElementBlock
from tfqueues.data._pipeline.context import Context, IterationCancelled
from tfqueues.data._pipeline.stage import Stage
from tfqueues.data._pipeline.state_codec import decode_state, encode_state
from tfqueues.data._transforms.distribute.indexed_reader import IndexedReader, merge_blocks
from tfqueues.data._transforms.distribute.partitioning import make_part_context
from tfqueues.data._transforms.distribute.shared_input import SharedInputs
from tfqueues.data._transforms.distribute.shared_workers import SharedWorkerRegistry
from tfqueues.errors import FailedPreconditionError


class PartitionReaders:
    """Opens partitions on demand. One without a snapshot is read again from its start.

    Args:
        template: The plan whose meters all partitions use.
        get_plan: Returns the plan of a partition. It is None if `template` is the only partition.
        context: The context of the pipeline.

    Attributes:
        first_indices: For each partition, the index of the first element that must be retained.
    """

    def __init__(
        self, template: Stage, get_plan: Callable[[int], Stage] | None, context: Context
    ) -> None:
        self._template, self._get_plan = template, get_plan
        self.shared_inputs = SharedInputs(context)
        self._shared_workers = SharedWorkerRegistry(context)
        if get_plan is not None:
            context = context.with_options(
                shared_inputs=self.shared_inputs, share_workers=self._shared_workers.make_mapper
            )
        self._context = context
        self.readers: dict[int, IndexedReader] = {}
        self.first_indices: list[int] = []

    def get_reader(self, partition: int) -> IndexedReader:
        if partition not in self.readers:
            plan, context = self._template, self._context
            if self._get_plan is not None:
                plan = self._get_plan(partition)
                context = context.with_options(partition=partition)
                context = make_part_context(context, plan, self._template, partition)
            self.readers[partition] = IndexedReader(plan, context)
        return self.readers[partition]

    def close_reader(self, partition: int) -> None:
        if (reader := self.readers.pop(partition, None)) is not None:
            reader.close()

    def discard_elements(self, first_indices: list[int]) -> None:
        self.first_indices = first_indices
        for partition, reader in self.readers.items():
            reader.discard_before(first_indices[partition])

    def read_toward(self, stops: Mapping[int, int]) -> bool:
        """Advance each partition by a bounded amount. Return whether any is before its stop.

        The partitions advance together, since they may share the reader of an input.
        """
        is_incomplete = False
        for partition, stop in stops.items():
            reader = self.get_reader(partition)
            is_incomplete |= reader.read_toward(stop)
            reader.discard_before(self.first_indices[partition])
        return is_incomplete

    def gather_elements(self, partitions: Array, indices: Array) -> ElementBlock:
        """Return a new block of the elements. The indices within each partition must increase."""
        destinations = np.argsort(partitions, kind="stable")
        indices, ends = indices[destinations], np.bincount(partitions).cumsum().tolist()
        selections = {
            partition: indices[start:end]
            for partition, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
            if start < end
        }
        stops = {partition: int(selected[-1]) + 1 for partition, selected in selections.items()}
        while self.read_toward(stops):
            pass
        blocks: list[ElementBlock] = []
        for partition, selected in selections.items():
            reader = self.readers[partition]
            if reader.stop < stops[partition]:
                raise FailedPreconditionError(
                    f"distribute: partition {partition} ended after {reader.stop} elements, but "
                    f"at least {stops[partition]} were expected. Its input is empty in every "
                    "epoch, is corrupt, or differs between the ranks or from a loaded state's."
                )
            blocks += reader.iter_selected_blocks(selected)
        return merge_blocks(blocks, destinations)

    def take_snapshot(self, partitions: Iterable[int]) -> Any:
        """Return the encoded states of the open `partitions`, or None if they have no state."""
        try:
            states = [
                (partition, self.readers[partition].state_dict())
                for partition in partitions
                if partition in self.readers
            ]
            return encode_state([states, self.shared_inputs.list_states()])
        except (FailedPreconditionError, IterationCancelled):
            return None

    def load_snapshots(self, snapshots: Iterable[Any], max_starts: Mapping[int, int]) -> None:
        """Restore the partitions in `max_starts` whose states contain the element at that index."""
        states: dict[int, dict[str, Any]] = {}
        shared_states: list[Any] = []
        for partition_states, entries in filter(None, snapshots):
            selected = [
                (partition, state)
                for partition, state in partition_states
                if states.get(partition, state)["start"] <= state["start"]
                and state["start"] <= max_starts.get(partition, -1)
            ]
            states.update(selected)
            shared_states += entries if selected else []
        self.shared_inputs.set_saved_states(decode_state(shared_states))
        for partition, state in states.items():
            if partition not in self.readers or self.readers[partition].stop < state["start"]:
                self.close_reader(partition)
                self.get_reader(partition).load_state_dict(decode_state(state))
        self.shared_inputs.set_saved_states([])

    def close(self) -> None:
        for reader in list(self.readers.values()):
            reader.close()
        self.shared_inputs.close()
        self._shared_workers.close()
