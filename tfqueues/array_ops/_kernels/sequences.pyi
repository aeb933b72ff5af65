from collections.abc import Callable, Sequence
from typing import Any

from tfqueues._specs.conversion import Array

def reverse_prefixes(array: Array, lengths: Array, seq_axis: int, batch_axis: int) -> Array: ...
def search_rows(rows: Array, values: Array, result: Array, is_upper_bound: bool) -> None: ...
def is_sorted(offsets: Array) -> bool: ...
def fill_distances(
    result: Array,
    distance: Callable[[Any, Any], int],
    tokens: Sequence[Any],
    hypothesis_offsets: Array,
    truth_offsets: Array,
    width: int,
    normalize: bool,
) -> None: ...
