from collections.abc import Callable
from typing import Any, TypeVar

from tfqueues._specs.conversion import Array
from tfqueues.resources.samples._kernels.leases import SampleLease
from tfqueues.resources.samples._kernels.table import SampleTable
from tfqueues.resources.samples._schema import GroupId

_ResultT = TypeVar("_ResultT")

def put_rows(
    table: SampleTable,
    columns: dict[str, Any],
    group_ids: list[GroupId | None],
    versions: list[int | None],
    is_forced: bool,
    timeout: float | None,
) -> Array: ...
def wait_for_capacity(
    table: SampleTable, group_ids: list[GroupId], nbytes: int, timeout: float | None
) -> object: ...
def update_rows(
    table: SampleTable, keys: list[int], columns: dict[str, Any], versions: list[int | None]
) -> None: ...
def get_usage(table: SampleTable) -> tuple[int, tuple[int, ...]]: ...
def admit_rows(
    table: SampleTable,
    row_count: int,
    other_usage: tuple[int, tuple[int, ...]] | None,
    make_result: Callable[[Any, SampleLease], _ResultT],
    timeout: float | None,
) -> _ResultT: ...
