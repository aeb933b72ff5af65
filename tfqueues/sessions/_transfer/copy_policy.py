"""Policies that select the leaves to copy when a staged tensor would share their memory."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from tfqueues.resources.queues._kernels.queue import QueueReader

# Sources whose batches all exist already, so that reading one batch cannot overwrite another.
_IN_MEMORY_SOURCE_TYPES = (
    *(list, tuple, deque, np.ndarray),
    *map(type, (iter([]), iter(()), reversed([]))),
)


class CopyPolicy(NamedTuple):
    copies_arrays: bool = False
    """Copy host arrays and other mutable buffers, except those in a queue's slabs."""
    copies_slabs: bool = False
    """Copy host arrays in a queue's slabs."""
    copies_tensors: bool = False
    """Copy the engine's own tensors."""
    is_source_reused: bool = False
    """The source may overwrite the batch, so a transfer ends before the next batch is read."""


COPY_NOTHING = CopyPolicy()
COPY_HOST_ARRAYS = CopyPolicy(copies_arrays=True, copies_slabs=True)
COPY_EVERYTHING = COPY_HOST_ARRAYS._replace(copies_tensors=True)
COPY_BEFORE_REUSE = COPY_EVERYTHING._replace(is_source_reused=True)


def choose_copy_policy(
    source: Any, iterator: Any, is_prefetching: bool, default_policy: CopyPolicy
) -> CopyPolicy:
    """Return a stream's policy. `default_policy` applies to batches that the caller keeps."""
    if isinstance(iterator, QueueReader):
        return COPY_NOTHING  # No other code has a reference to a reader's batches.
    may_overwrite_batches = is_prefetching and not isinstance(source, _IN_MEMORY_SOURCE_TYPES)
    policy = COPY_BEFORE_REUSE if may_overwrite_batches else default_policy
    # A Dataset or a Loader collates each batch into a slab that it does not use again.
    collates_batches = type(source).__module__.startswith("tfqueues.data.")
    return policy._replace(copies_slabs=False) if collates_batches else policy
