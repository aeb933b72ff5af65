"""The segments of ended workers, which the next forked workers inherit.

Allocating and freeing a segment takes several times as long as filling it, and workers that are
forked for each epoch would do both for every batch in flight.
"""

import os
import threading
import weakref
from collections.abc import Iterable

from tfqueues.runners._batches.segments import BatchSegment

MAX_CACHED_BYTES = 1 << 30


class SegmentCache:
    """Shared by all loaders of a process, and freed with the last of them."""

    def __init__(self) -> None:
        self._segments: list[BatchSegment] = []
        # Re-entrant, because the garbage collector may end a pool at any point.
        self._lock = threading.RLock()

    def add_segments(self, segments: Iterable[BatchSegment]) -> None:
        """Keep the free segments of a worker that has exited, up to `MAX_CACHED_BYTES` in all."""
        with self._lock:
            total_bytes = sum(segment.capacity for segment in self._segments)
            for segment in segments:
                # A pinned segment is released by its pinner, which ends with the epoch.
                is_free = not segment.mark and segment.on_release is None
                if is_free and total_bytes + segment.capacity <= MAX_CACHED_BYTES:
                    self._segments.append(segment)
                    total_bytes += segment.capacity

    def pop_share(self, worker_count: int) -> list[BatchSegment]:
        """Remove and return the share of one of `worker_count` workers."""
        with self._lock:
            segments = sorted(self._segments, key=lambda segment: segment.capacity)
            share = segments[::worker_count]
            del segments[::worker_count]
            self._segments = segments
        return share

    def reset_after_fork(self) -> None:
        self._segments, self._lock = [], threading.RLock()


_instances: weakref.WeakSet[SegmentCache] = weakref.WeakSet()


def get_segment_cache() -> SegmentCache:
    for instance in _instances:
        return instance
    _instances.add(instance := SegmentCache())
    return instance


def _drop_inherited_segments() -> None:
    for instance in _instances:
        instance.reset_after_fork()


os.register_at_fork(after_in_child=_drop_inherited_segments)
