from collections.abc import Callable
from typing import Any, TypeVar, final

from tfqueues.resources.samples._kernels.table import SampleTable

_ResultT = TypeVar("_ResultT")

@final
class SampleLease:
    @property
    def lease_id(self) -> int | None: ...
    @property
    def nbytes(self) -> int: ...
    def end(self, is_finished: bool) -> bool: ...
    def restore(self) -> None: ...

def end_lease(table: SampleTable, lease_id: int, is_finished: bool) -> bool: ...
def take_rows(
    table: SampleTable,
    request: tuple[Any, ...],
    may_share: bool,
    make_result: Callable[[Any, SampleLease], _ResultT],
    timeout: float | None,
) -> _ResultT: ...
def watch_task(
    table: SampleTable,
    task_index: int,
    min_size: int,
    known_status: tuple[int, bool, bool] | None,
    timeout: float | None,
) -> tuple[int, bool, bool]: ...
