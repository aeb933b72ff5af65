"""Splitting the rows of a batch among several devices."""

from functools import partial
from itertools import pairwise
from typing import Any

from tfqueues._specs.tree import get_leaves, map_leaves
from tfqueues.errors import InvalidArgumentError


def split_rows(batch: Any, max_shard_count: int) -> list[Any]:
    """Return shards whose sizes differ by at most 1. No shard is empty unless `batch` is."""
    row_counts = {int(leaf.shape[0]) for leaf in get_leaves(batch) if _has_rows(leaf)}
    if len(row_counts) != 1:
        raise InvalidArgumentError(
            "To be split over devices, a batch needs arrays with the same number of rows, "
            f"got {sorted(row_counts) or 'no array of rank 1 or more'}."
        )
    row_count = row_counts.pop()
    shard_count = max(1, min(max_shard_count, row_count))
    offsets = [-(-row_count * index // shard_count) for index in range(shard_count + 1)]
    return [map_leaves(partial(_slice_leaf, slice(*bounds)), batch) for bounds in pairwise(offsets)]


def _has_rows(leaf: Any) -> bool:
    return len(getattr(leaf, "shape", ())) > 0


def _slice_leaf(rows: slice, leaf: Any) -> Any:
    return leaf[rows] if _has_rows(leaf) else leaf
