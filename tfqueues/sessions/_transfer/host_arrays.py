"""Finds the pooled memory of the host arrays that an engine's tensors may share."""

from typing import Any

import numpy as np

from tfqueues._kernels.storage.memory import MemoryBlock
from tfqueues._specs.conversion import Array
from tfqueues.runners._batches.segments import ConsumerView


def find_memory_block(array: Array) -> MemoryBlock | ConsumerView | None:
    """Return the queue's memory block or the worker's segment that `array` is a view of, if any."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, (MemoryBlock, ConsumerView)) else None
