from collections.abc import Iterable, Sequence
from typing import Any

from tfqueues._specs.conversion import Array

MAX_EXACT_FLOAT: int

def stack_arrays(items: list[Any]) -> Any: ...
def split_values(values: Array, lengths: list[int]) -> list[Array]: ...
def zip_dicts(
    names: list[str], columns: Sequence[Iterable[Any]], row_count: int
) -> list[dict[str, Any]]: ...
