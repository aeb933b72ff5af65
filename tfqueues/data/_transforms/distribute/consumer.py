"""`Consumer`: how far the user has read the global order, whatever later stages have buffered."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tfqueues.data._pipeline.stage import Stage, StageReader
from tfqueues.data._transforms.batch import Batch
from tfqueues.data._transforms.distribute.analysis import is_fixed_batch
from tfqueues.data._transforms.select import Take

# A Loader's batches that are being copied to a device count as received, except in its states.
_MAX_STAGED_BATCH_COUNT = 8


def is_position_known_after(stage: Stage) -> bool:
    """Return whether the number of outputs of `stage` determines the number of inputs consumed."""
    return is_fixed_batch(stage) or stage.is_elementwise or isinstance(stage, Take)


class Consumer:
    """Converts the number of outputs that the user has received to a global position.

    Attributes:
        start_position: The position at which the iteration started or resumed.
        downstream_stages: The stages after `distribute`, last first. It is None if they do not
            allow the conversion. All elements then count as received when they are read.
        may_modify_elements: Whether user code gets elements before they count as received.
    """

    def __init__(
        self, world_size: int, start_position: int, downstream_stages: Sequence[Stage] | None
    ) -> None:
        self._world_size, self.start_position = world_size, start_position
        self.downstream_stages = downstream_stages
        self.may_modify_elements = False
        self.get_batch_count: Callable[[], int] | None = None
        self.batch_size = 1
        # These are weak, since the stages and their threads refer to this object.
        self._get_reader: Callable[[], StageReader | None] = lambda: None
        self.get_cursor: Callable[[], Any] = lambda: None

    def set_reader(self, reader: StageReader) -> None:
        self._get_reader = weakref.ref(reader)

    def set_cursor(self, cursor: Any) -> None:
        self.get_cursor = weakref.ref(cursor)

    def list_output_counts(self, extra_count: int = 0) -> list[int]:
        """Return the received outputs of each downstream stage, and last that of `distribute`.

        With `extra_count`, the counts are those after the user receives that many more outputs.
        """
        reader = self._get_reader()
        count = (0 if reader is None else reader.position) + extra_count
        if self.get_batch_count is not None:
            batch_stop = (self.get_batch_count() + extra_count) * self.batch_size
            count = batch_stop if extra_count else min(count, batch_stop)
        counts = []
        for stage in self.downstream_stages or ():
            if isinstance(stage, Take) and stage.stop is not None:
                count = min(count, stage.stop)
            counts.append(count)
            if isinstance(stage, Batch):
                count *= stage.sizes[0]
        return [*counts, count]

    def get_position(self) -> Any:
        """Return the global position, which is too high after an incomplete last batch."""
        if self.downstream_stages is None:
            return math.inf
        return self.start_position + self._world_size * self.list_output_counts()[-1]

    def get_retained_position(self) -> Any:
        """Return the earliest position of which the user may still request a state."""
        if self.get_batch_count is None or self.downstream_stages is None:
            return self.get_position()
        count = max(0, self.list_output_counts(-_MAX_STAGED_BATCH_COUNT)[-1])
        return min(self.get_position(), self.start_position + self._world_size * count)

    def is_waiting(self, position: int) -> bool:
        """Return whether the user's next output may need elements from `position` on."""
        if self.downstream_stages is None:
            return True
        return self.start_position + self._world_size * self.list_output_counts(1)[-1] > position
