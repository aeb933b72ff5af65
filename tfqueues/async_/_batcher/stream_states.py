"""The state dicts of a stream worker, and the record with which a restart is verified."""

import io
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tfqueues._specs.conversion import as_host_array, is_tensor

State: TypeAlias = dict[Any, Any]

# Floats are compared in this many of the latest rows, and at this many indices of each array.
_COMPARED_ROW_COUNT = 64
_COMPARED_VALUE_COUNT = 64
# A replay has another batch size, which changes the rounding of matrix products.
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-5


@dataclass(eq=False)
class RetryGroup:
    """Identifies requests that were restarted together, and share no call with other requests."""

    min_row_count: int


class StateTable:
    """The dicts that `fn` has received from one worker, and that have not been released."""

    def __init__(self, release_state: Callable[[State], object] | None) -> None:
        self._release_state = release_state
        self._states_by_id: dict[int, State] = {}

    def add_states(self, states: list[State]) -> None:
        self._states_by_id.update(zip(map(id, states), states, strict=True))

    def release_all_except(self, used_states: Iterable[State]) -> None:
        for state_id in self._states_by_id.keys() - map(id, used_states):
            state = self._states_by_id.pop(state_id)
            try:
                if state and self._release_state is not None:
                    self._release_state(state)
            except Exception:  # The request may have ended, and the others are not at fault.
                logging.getLogger("tfqueues.async_").exception("release_state failed.")
            state.clear()  # A traceback can refer to the dict for much longer.


class RowRecord:
    """A summary of a request's rows, in constant memory.

    Attributes:
        row_count: The number of rows so far.
    """

    def __init__(self) -> None:
        self.row_count = self._digest = 0
        self._recent_floats: deque[list[Any]] = deque(maxlen=_COMPARED_ROW_COUNT)

    def add_row(self, row: Any) -> None:
        self.row_count += 1
        try:
            if isinstance(row, int | str | np.integer):  # A token needs no pickler.
                self._digest = hash((self._digest, repr(row)))
                return
            pickler = _FloatExtractor(buffer := io.BytesIO())
            pickler.dump(row)
            self._digest = hash((self._digest, buffer.getvalue()))
            self._recent_floats.append(pickler.floats)
        except Exception:  # A row that cannot be compared makes any replay fail.
            self._digest = hash((self._digest, time.perf_counter_ns()))

    def matches(self, other: "RowRecord") -> bool:
        """Return whether the rows of `other` are the same, apart from rounding."""
        return self._digest == other._digest and all(
            all(map(_is_close, floats, other_floats))
            for floats, other_floats in zip(self._recent_floats, other._recent_floats, strict=True)
        )


class _FloatExtractor(pickle.Pickler):
    """Pickles a row without its floats, and collects a sample of those in `floats`."""

    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer)
        self.floats: list[Any] = []

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, float):
            self.floats.append(value)
            return "float"
        if isinstance(value, type) or not is_tensor(value):
            return None
        # The pickle of a PyTorch tensor contains its address.
        array = as_host_array(value)
        if array.dtype.kind in "OT":
            return array.shape, array.tolist()
        if array.dtype.kind in "biuSUmM" or array.dtype.names:
            return array.shape, array.tobytes()
        step = array.size // _COMPARED_VALUE_COUNT | 1
        self.floats.append(array.flat[::step].astype(complex))
        return array.shape


def _is_close(values: Any, other_values: Any) -> bool:
    scale = np.max(np.abs(values), initial=0, where=np.isfinite(values))
    tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * scale
    return bool(np.allclose(values, other_values, rtol=0, atol=tolerance, equal_nan=True))
